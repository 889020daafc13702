/* Tests of what is registered for the path ucx:rma, how often, and what happens when that fails. */
#include "core/peer/wire.h"
#include "messages.h"
#include "ucx_shim.h"

#include <sys/mman.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define NATIVE "btl_ucx_rma=native"
#define MADE(side) counter_of(side, "registrations_made")
#define PINNED(side) counter_of(side, "registered_bytes")
#define BOUNCED(side) counter_of(side, "btl_ucx_bounced_bytes")

enum { TAG = 1 };

static __typeof__(ucp_mem_map) *real_mem_map;

static mcax_remote_t *attach_by_rma(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    EXPECT_TEXT("ucx:rma", mcax_remote_path(remote));
    EXPECT_TEXT("", mcax_remote_path_reason(remote));
    return remote;
}

static void get_and_put_back(mcax_remote_t *remote, struct buffer *local, size_t offset, size_t size)
{
    fill_part(local, offset, size, BLANK);
    OK(mcax_get(remote, offset, local->data + offset, size, NULL));
    EXPECT(part_has_pattern(local, offset, size, TARGET_SEED, offset));
    OK(mcax_put(remote, offset, local->data + offset, size, NULL));
}

/* ---- Registrations that are kept ---- */

static void use_region_and_block(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    struct buffer *plain = buffer_new(side, MIB, BLANK), *block = buffer_of(side, &library_memory, MIB, BLANK);
    mcax_region_t *region, *inner;
    OK(mcax_register(side->mcax, plain->data, MIB, READ_WRITE, &region));
    EXPECT_EQUAL(0, MADE(side));
    for (size_t offset = 0; offset < MIB; offset += MIB / 8) {
        OK(mcax_register(side->mcax, block->data + offset, MIB / 8, READ_WRITE, &inner));
        get_and_put_back(remote, plain, offset, MIB / 8);
        get_and_put_back(remote, block, offset, MIB / 8);
        OK(mcax_deregister(inner, 0));
        EXPECT_EQUAL(2, MADE(side));
    }
    EXPECT_EQUAL(0, BOUNCED(side));

    const uint64_t pinned = PINNED(side);
    OK(mcax_deregister(region, patience_ms()));
    EXPECT_EQUAL(pinned - MIB, PINNED(side));
    buffer_free(block);
    EXPECT_EQUAL(0, PINNED(side));
    EXPECT_EQUAL(0, counter_of(side, "registrations"));
}

static void share_with_second_region(struct side *side)
{
    struct buffer *block = buffer_of(side, &library_memory, LARGE, TARGET_SEED);
    mcax_region_t *first = publish_region(side, block->data, LARGE, READ_WRITE);
    publish_region(side, block->data, LARGE, READ_WRITE);
    channel_barrier(side);
    EXPECT_EQUAL(2, MADE(side));
    OK(mcax_deregister(first, patience_ms()));
    EXPECT_EQUAL(LARGE, PINNED(side));
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_EQUAL(2, MADE(side));
}

static void attach_again_and_again(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote;
    channel_recv_text(side, key);
    for (unsigned i = 0; i < 5; i++) {
        OK(mcax_attach(side->mcax, key, &remote, NULL));
        mcax_detach(remote);
    }
    remote = attach_by_rma(side);
    channel_barrier(side);
    channel_barrier(side);
    read_and_write(side, remote);
    channel_barrier(side);
}

/* The ranges overlap, and are not in the order of their addresses. */
static void use_overlapping_ranges(struct side *side)
{
    const size_t unit = 64 * KIB;
    mcax_remote_t *remote = attach_by_rma(side);
    struct buffer *local = buffer_new(side, 8 * unit, BLANK);
    const mcax_range_t ranges[] = {
        {local->data + 5 * unit, 3 * unit}, {local->data, 4 * unit}, {local->data + 3 * unit, 3 * unit}};
    const mcax_span_t spans[] = {{0, 5 * unit, 3 * unit}, {3 * unit, 0, 4 * unit}, {7 * unit, 3 * unit, 3 * unit}};
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), 0, &region));
    for (unsigned i = 0; i < 2; i++) {
        fill(local, BLANK);
        OK(mcax_read(&(mcax_batch_t){region, remote, spans, .span_count = COUNT_OF(spans)}, 1, NULL));
        EXPECT(has_pattern(local, TARGET_SEED));
    }
    EXPECT_EQUAL(COUNT_OF(ranges), MADE(side));
    EXPECT_EQUAL(0, BOUNCED(side));
}

enum { MANY_RANGES = 5000, RANGE_SIZE = 256 };
static const struct side *watching_side;
static atomic_uint hand_overs;

/* The counter moves only when a helper thread has taken the context's lock again. */
static ucs_status_t count_hand_overs(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memh)
{
    static _Atomic uint64_t seen;
    const uint64_t made = MADE(watching_side);
    hand_overs += atomic_exchange(&seen, made) != made;
    return real_mem_map(context, params, memh);
}

static void share_many_ranges(struct side *side)
{
    static mcax_range_t ranges[MANY_RANGES];
    struct buffer *buffer = buffer_new(side, (size_t)MANY_RANGES * RANGE_SIZE, TARGET_SEED);
    for (size_t i = 0; i < MANY_RANGES; i++)
        ranges[i] = (mcax_range_t){buffer->data + i * RANGE_SIZE, RANGE_SIZE};
    watching_side = side;
    real_mem_map = shim_ucx_call("ucp_mem_map", count_hand_overs);
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, ranges, MANY_RANGES, READ_WRITE, &region));
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    EXPECT_EQUAL(MANY_RANGES, MADE(side));
    EXPECT_EQUAL(1, hand_overs);
    OK(mcax_deregister(region, patience_ms()));
    EXPECT_EQUAL(0, PINNED(side));
}

static void read_all(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    struct buffer *local = buffer_new(side, mcax_remote_size(remote), BLANK);
    get_and_put_back(remote, local, 0, local->size);
    channel_barrier(side);
}

/* ---- Other buffers ---- */

static void use_plain_buffers(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    struct buffer *local = buffer_new(side, LARGE, BLANK);
    get_and_put_back(remote, local, 0, 256 * KIB);
    EXPECT_EQUAL(0, MADE(side));
    EXPECT_EQUAL(512 * KIB, BOUNCED(side));

    const mcax_span_t sparse[] = {{0, 0, MIB}, {4 * MIB, 4 * MIB, MIB}};
    OK(mcax_getv(remote, local->data, sparse, COUNT_OF(sparse), NULL));
    EXPECT(part_has_pattern(local, 4 * MIB, MIB, TARGET_SEED, 4 * MIB));
    EXPECT_EQUAL(0, MADE(side));

    const uint64_t bounced = BOUNCED(side);
    const mcax_span_t dense[] = {{2 * MIB + KIB, 0, 2 * MIB}, {0, 2 * MIB, 2 * MIB}};
    OK(mcax_getv(remote, local->data, dense, COUNT_OF(dense), NULL));
    EXPECT(part_has_pattern(local, 0, 2 * MIB, TARGET_SEED, 2 * MIB));
    EXPECT_EQUAL(1, MADE(side));
    get_and_put_back(remote, local, 0, LARGE);
    EXPECT_EQUAL(3, MADE(side));
    EXPECT_EQUAL(bounced, BOUNCED(side));
    EXPECT_SOON(PINNED(side) == 0);
}

/* ---- Messages ---- */

enum { EAGER_SENDS = 8 };

/* The receiver is stopped, so the large message's announcement finds no room, and is retried. */
static void send_behind_others(struct side *side)
{
    stop_peer(side);
    for (unsigned i = 0; i < EAGER_SENDS; i++)
        start_send(side, TAG, 256 * KIB, i);
    start_send(side, TAG, 4 * MIB, EAGER_SENDS);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    EXPECT_EQUAL(0, MADE(side));
    resume_peer(side);
    channel_barrier(side);
    OK(await(side->done));
    EXPECT_EQUAL(1, MADE(side));
    EXPECT_SOON(PINNED(side) == 0);
}

static void receive_behind_others(struct side *side)
{
    channel_barrier(side);
    for (unsigned i = 0; i < EAGER_SENDS; i++)
        recv_pattern(side, TAG, 256 * KIB, i);
    recv_pattern(side, TAG, 4 * MIB, EAGER_SENDS);
    EXPECT_EQUAL(4 * MIB, counter_of(side, "zero_copy_bytes"));
}

enum { MESSAGES = 4, MESSAGE_SIZE = 512 << 10 };

/* The last message is received only after its region has been deregistered. */
static void send_from_region(struct side *side)
{
    struct buffer *buffer = buffer_new(side, MESSAGE_SIZE, BLANK);
    mcax_region_t *region;
    OK(mcax_register(side->mcax, buffer->data, MESSAGE_SIZE, READ_WRITE, &region));
    for (unsigned i = 0; i < MESSAGES; i++) {
        OK(await(side->done));
        fill(buffer, i);
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MESSAGE_SIZE, side->done));
    }
    channel_barrier(side);
    OK(mcax_deregister(region, 0));
    channel_barrier(side);
    OK(await(side->done));
    EXPECT_EQUAL(1, MADE(side));
    EXPECT_SOON(PINNED(side) == 0);
}

static void receive_into_block(struct side *side)
{
    struct buffer *block = buffer_of(side, &library_memory, MESSAGE_SIZE, BLANK);
    for (unsigned i = 0; i < MESSAGES; i++) {
        if (i == MESSAGES - 1) {
            await_arrival(side, TAG);
            channel_barrier(side);
            channel_barrier(side);
        }
        OK(mcax_recv(side->mcax, side->peer, TAG, block->data, MESSAGE_SIZE, NULL, NULL));
        EXPECT(has_pattern(block, i));
    }
    EXPECT_EQUAL(1, MADE(side));
    EXPECT_EQUAL(MESSAGES * MESSAGE_SIZE, counter_of(side, "zero_copy_bytes"));
    EXPECT_EQUAL(0, BOUNCED(side));
}

/* ---- The confirmation of a read ---- */

/* What happens while the confirmation is on its way; a case's `variant`. */
enum { SENDER_EXITS, RECEIVER_ABORTS, RECEIVER_DISCONNECTS, RECEIVER_IS_IDLE };

static __typeof__(ucp_am_send_nbx) *real_send;
static struct side *confirming_side;

/* A packet with no data is one piece, which begins with the core's header. */
static ucs_status_ptr_t hold_confirmation(ucp_ep_h ep, unsigned id, const void *header, size_t header_size,
                                          const void *data, size_t size, const ucp_request_param_t *params)
{
    if (header_size == 0 && confirming_side && packet_decode(data).type == PACKET_DATA) {
        if (this_case->variant == SENDER_EXITS)
            return NULL; /* as if it were still in the adapter's queue at the exit */
        channel_barrier(confirming_side);
        channel_barrier(confirming_side);
        confirming_side = NULL;
    }
    return real_send(ep, id, header, header_size, data, size, params);
}

static void send_and_confirm(struct side *side)
{
    const struct buffer *buffer = buffer_new(side, MIB, INITIATOR_SEED);
    confirming_side = side;
    real_send = shim_ucx_call("ucp_am_send_nbx", hold_confirmation);
    OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MIB, side->done));
    if (this_case->variant == SENDER_EXITS) {
        channel_barrier(side);
        channel_send(side, (uint64_t)-mcax_wait(side->done, MOMENT_MS));
        stand_by(side);
    } else {
        EXPECT_STATUS(this_case->variant == RECEIVER_ABORTS        ? MCAX_CANCELLED
                      : this_case->variant == RECEIVER_DISCONNECTS ? MCAX_PEER_LOST
                                                                   : MCAX_OK,
                      await(side->done));
        channel_barrier(side);
    }
}

static void lose_confirmation(struct side *side)
{
    start_recv(side, TAG, MIB);
    EXPECT_SOON(counter_of(side, "zero_copy_bytes") == MIB);
    channel_barrier(side);
    EXPECT_EQUAL(-MCAX_TIMEOUT, channel_recv(side));
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
}

static void act_before_confirmation(struct side *side)
{
    start_recv(side, TAG, MIB);
    channel_barrier(side);
    if (this_case->variant == RECEIVER_ABORTS) {
        EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    } else if (this_case->variant == RECEIVER_DISCONNECTS) {
        OK(mcax_disconnect(side->mcax, side->peer));
        EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    }
    channel_barrier(side);
    channel_barrier(side);
    if (this_case->variant == RECEIVER_IS_IDLE)
        OK(mcax_wait(side->done, 0));
}

/* ---- Failures ---- */

static atomic_bool refuses;

static ucs_status_t refuse_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memh)
{
    return refuses && params->length == LARGE ? UCS_ERR_IO_ERROR : real_mem_map(context, params, memh);
}

static void work_without_registrations(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    refuses = true;
    real_mem_map = shim_ucx_call("ucp_mem_map", refuse_mem_map);
    begin_log_capture();
    get_and_put_back(remote, buffer_new(side, LARGE, BLANK), 0, LARGE);
    send_pattern(side, TAG, LARGE, INITIATOR_SEED);
    publish_new_region(side, LARGE, READ_WRITE);
    channel_barrier(side);
    expect_log("are copied, and not moved by RDMA");
    EXPECT_EQUAL(0, MADE(side));
    EXPECT_EQUAL(0, counter_of(side, "peers_lost"));
    refuses = false;
    channel_barrier(side);
}

static bool attaches_by_rma(struct side *side, const char *key)
{
    mcax_remote_t *remote;
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    const bool is_rma = strcmp(mcax_remote_path(remote), "ucx:rma") == 0;
    EXPECT_EQUAL(is_rma, *mcax_remote_path_reason(remote) == '\0');
    if (!is_rma)
        sleep_ms(100);
    mcax_detach(remote);
    return is_rma;
}

static void meet_peer_without_registrations(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote;
    own_region(side);
    recv_pattern(side, TAG, LARGE, INITIATOR_SEED);
    EXPECT_EQUAL(LARGE, counter_of(side, "packet_bytes"));
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT_TEXT("ucx:messages", mcax_remote_path(remote));
    EXPECT(strstr(mcax_remote_path_reason(remote), "regist"));
    read_and_write(side, remote);
    channel_barrier(side);
    EXPECT_SOON(attaches_by_rma(side, key));
    channel_barrier(side);
}

static void share_private_mapping(struct side *side)
{
    const struct buffer *contents = buffer_new(side, MIB, TARGET_SEED);
    const int file = memfd_create("weights", MFD_CLOEXEC);
    EXPECT_EQUAL(MIB, write(file, contents->data, MIB));
    char *mapping = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    EXPECT(mapping != MAP_FAILED && close(file) == 0);
    begin_log_capture();
    publish_region(side, mapping, MIB, MCAX_READ);
    channel_barrier(side);
    expect_log("private mapping of a file");
    EXPECT_EQUAL(0, MADE(side));
    publish_region(side, mapping, MIB, READ_WRITE);
    channel_barrier(side);
}

static void read_private_mapping(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    EXPECT_TEXT("ucx:messages", mcax_remote_path(remote));
    EXPECT(strstr(mcax_remote_path_reason(remote), "private mapping of a file"));
    struct buffer *local = buffer_new(side, MIB, BLANK);
    OK(mcax_get(remote, 0, local->data, MIB, NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    channel_barrier(side);
    read_all(side);
}

static void learn_owners_setting(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    EXPECT_TEXT("ucx:messages", mcax_remote_path(remote));
    EXPECT(strstr(mcax_remote_path_reason(remote), "btl_ucx_rma=messages"));
}

const struct test_case registration_cases[] = {
    {"local_region_is_registered_once", "A region or a block is registered at its first transfer, and until its end.",
     use_region_and_block, own_region, .settings = {NATIVE}},
    {"region_has_registration_of_its_own", "A region's registration outlasts its attaches, and is no other region's.",
     share_with_second_region, attach_again_and_again, .settings = {NATIVE}},
    {"overlapping_ranges_are_all_covered",
     "A batch uses the registration of each local range, even where they overlap.", use_overlapping_ranges, own_region,
     .settings = {NATIVE}},
    {"many_ranges_share_a_job", "Thousands of ranges are registered with no change of thread between them.",
     share_many_ranges, read_all, .settings = {NATIVE}},
    {"plain_buffer_is_registered_or_copied", "A large, dense buffer is registered for one transfer; others are copied.",
     use_plain_buffers, own_region, .settings = {NATIVE}},
    {"waiting_message_is_registered_once", "A message is registered once, and only when a receive has matched it.",
     send_behind_others, receive_behind_others, .settings = {NATIVE}},
    {"messages_keep_their_registration",
     "Messages from a region share a registration that no deregistration waits for.", send_from_region,
     receive_into_block, .settings = {NATIVE}},
    {"send_outlasts_its_confirmation",
     "A send is pending until its receiver has the message, so its process may exit after it.",
     lose_confirmation,
     send_and_confirm,
     0,
     SENDER_EXITS,
     {NATIVE}},
    {"send_fails_with_aborted_receive",
     "A send does not succeed if its receive is aborted after the read.",
     act_before_confirmation,
     send_and_confirm,
     0,
     RECEIVER_ABORTS,
     {NATIVE}},
    {"send_fails_with_disconnected_receive",
     "A send does not succeed if its receiver disconnects after the read.",
     act_before_confirmation,
     send_and_confirm,
     0,
     RECEIVER_DISCONNECTS,
     {NATIVE}},
    {"send_succeeds_with_idle_receiver",
     "A send succeeds after its receive has, though the receiver makes no call.",
     act_before_confirmation,
     send_and_confirm,
     0,
     RECEIVER_IS_IDLE,
     {NATIVE}},
    {"failed_registration_loses_no_peer", "Memory that UCX refuses is copied, with one warning, and is tried again.",
     work_without_registrations, meet_peer_without_registrations, .settings = {NATIVE}},
    {"private_mapping_is_not_pinned", "A private mapping of a file is registered only if it is going to be written.",
     share_private_mapping, read_private_mapping, .settings = {NATIVE}},
    {"holder_learns_of_owners_setting", "A holder is told which setting keeps its region in packets.",
     learn_owners_setting, own_region, .settings = {"btl_ucx_rma=messages"}},
    {0},
};
