/* Tests of what goes on while UCX is still registering or deregistering memory. A shim holds up the real call. */
#include "ucx_shim.h"
#include "verify/harness.h"

#include <ucp/api/ucp.h>
#include <unistd.h>

#define NATIVE "btl_ucx_rma=native"
#define PINNED(side) counter_of(side, "registered_bytes")

enum { TAG = 1, OTHER_TAG };

/* How a case ends the wait; its `variant`. */
enum ending { BY_CANCEL, BY_ABORT, BY_PEERS_ABORT, BY_REVOCATION, BY_KILL, BY_PATIENCE, BY_FREE, BY_CLOSE };

/* ---- The shim ---- */

static __typeof__(ucp_mem_map) *real_mem_map;
static __typeof__(ucp_mem_unmap) *real_mem_unmap;
static atomic_bool is_held, is_let_go;

static void hold(void)
{
    is_held = true;
    EXPECT_SOON(is_let_go);
}

/* UCX's other memory, such as the btl's bounce buffers, is smaller. */
static ucs_status_t hold_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memh)
{
    if (params->length >= LARGE)
        hold();
    return real_mem_map(context, params, memh);
}

static ucs_status_t hold_mem_unmap(ucp_context_h context, ucp_mem_h memh)
{
    hold();
    return real_mem_unmap(context, memh);
}

static void hold_registrations(void)
{
    real_mem_map = shim_ucx_call("ucp_mem_map", hold_mem_map);
}

/* For a registration that nobody wants any more. */
static void expect_it_destroyed(struct side *side)
{
    is_let_go = true;
    EXPECT_SOON(counter_of(side, "registrations_made") == 1 && PINNED(side) == 0);
}

/* ---- An attach waits ---- */

static mcax_region_t *share_slowly(struct side *side)
{
    hold_registrations();
    mcax_region_t *region = publish_new_region(side, LARGE, READ_WRITE).region;
    EXPECT_SOON(is_held);
    return region;
}

static void start_attach(struct side *side, mcax_remote_t **remote, mcax_completion_t *done)
{
    char key[MAX_TEXT];
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, remote, done));
}

static void serve_others_meanwhile(struct side *side)
{
    share_slowly(side);
    publish_new_region(side, MIB, READ_WRITE);
    exchange_messages(side, SMALL);
    channel_barrier(side);
    is_let_go = true;
    channel_barrier(side);
    EXPECT_EQUAL(0, counter_of(side, "peers_lost"));
}

static void work_while_attaching(struct side *side)
{
    mcax_remote_t *slow;
    mcax_completion_t *attached = new_completion(side);
    start_attach(side, &slow, attached);
    read_and_write(side, attach_on_any_path(side));
    exchange_messages(side, SMALL);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(attached, this_case->variant == BY_PATIENCE ? 5000 : MOMENT_MS));
    channel_barrier(side);
    OK(await(attached));
    EXPECT_TEXT("ucx:rma", mcax_remote_path(slow));
    read_and_write(side, slow);
    channel_barrier(side);
}

static void end_attach_meanwhile(struct side *side)
{
    mcax_region_t *region = share_slowly(side);
    if (this_case->variant == BY_KILL) {
        kill_peer(side);
        await_loss(side);
    }
    OK(mcax_revoke(region, side->done));
    if (this_case->variant == BY_REVOCATION)
        channel_barrier(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    is_let_go = true;
    OK(await(side->done));
    EXPECT_EQUAL(0, PINNED(side));
    EXPECT_EQUAL(1, counter_of(side, "registrations_made"));
    OK(mcax_deregister(region, 0));
}

static void attach_in_vain(struct side *side)
{
    mcax_remote_t *remote;
    start_attach(side, &remote, side->done);
    EXPECT_STATUS(MCAX_REVOKED, await(side->done));
    channel_barrier(side);
}

/* ---- A transfer waits ---- */

/* One get is a request of its own, and the other a batch. They wait for the same registration. */
static void end_gets_meanwhile(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    struct buffer *local = buffer_new(side, LARGE, BLANK);
    mcax_completion_t *batch_done = new_completion(side);
    mcax_region_t *region;
    OK(mcax_register(side->mcax, local->data, LARGE, MCAX_READ, &region));
    hold_registrations();
    OK(mcax_get(remote, 0, local->data, LARGE, side->done));
    OK(mcax_read(&(mcax_batch_t){region, remote, &(mcax_span_t){.size = LARGE}, .span_count = 1}, 1, batch_done));
    EXPECT_SOON(is_held);

    mcax_status_t expected = MCAX_CANCELLED;
    if (this_case->variant == BY_REVOCATION) {
        expected = MCAX_REVOKED;
        channel_barrier(side);
        channel_barrier(side);
    } else if (this_case->variant == BY_KILL) {
        expected = MCAX_PEER_LOST;
        kill_peer(side);
    } else {
        __typeof__(mcax_cancel) *end = this_case->variant == BY_CANCEL ? mcax_cancel : mcax_abort;
        OK(end(side->done));
        OK(end(batch_done));
    }
    EXPECT_STATUS(expected, await(side->done));
    EXPECT_STATUS(expected, await(batch_done));
    is_let_go = true;
    OK(mcax_deregister(region, patience_ms()));
    expect_it_destroyed(side);
    EXPECT(has_pattern(local, BLANK));
}

static void revoke_when_told(struct side *side)
{
    mcax_region_t *region = publish_new_region(side, LARGE, READ_WRITE).region;
    channel_barrier(side);
    OK(mcax_deregister(region, patience_ms()));
    channel_barrier(side);
}

static void use_part_of_large_block(struct side *side)
{
    const size_t size = 300 * KIB;
    mcax_remote_t *remote = attach_on_any_path(side);
    struct buffer *block = buffer_of(side, &library_memory, 2 * LARGE, BLANK);
    hold_registrations();
    OK(mcax_get(remote, 0, block->data, size, NULL));
    EXPECT(part_has_pattern(block, 0, size, TARGET_SEED, 0));
    OK(mcax_send(side->mcax, side->peer, TAG, block->data, size, NULL));
    EXPECT_SOON(is_held);
    EXPECT_EQUAL(size, counter_of(side, "btl_ucx_bounced_bytes"));

    is_let_go = true;
    EXPECT_SOON(PINNED(side) > 0);
    OK(mcax_get(remote, 0, block->data, size, NULL));
    EXPECT_EQUAL(size, counter_of(side, "btl_ucx_bounced_bytes"));
    EXPECT_EQUAL(1, counter_of(side, "registrations_made"));
}

static void own_region_and_receive(struct side *side)
{
    own_region(side);
    recv_pattern(side, TAG, 300 * KIB, TARGET_SEED);
}

/* ---- A message waits ---- */

static void end_send_meanwhile(struct side *side)
{
    const enum ending ending = this_case->variant;
    hold_registrations();
    start_send(side, TAG, LARGE, INITIATOR_SEED);
    EXPECT_SOON(is_held);
    send_pattern(side, OTHER_TAG, SMALL, INITIATOR_SEED);
    channel_barrier(side);
    if (ending == BY_KILL)
        kill_peer(side);
    else if (ending != BY_PEERS_ABORT)
        OK((ending == BY_CANCEL ? mcax_cancel : mcax_abort)(side->done));
    is_let_go = ending == BY_CANCEL || ending == BY_PEERS_ABORT; /* a message that has been matched is not cancelled */
    EXPECT_STATUS(ending == BY_KILL     ? MCAX_PEER_LOST
                  : ending == BY_CANCEL ? MCAX_OK
                                        : MCAX_CANCELLED,
                  await(side->done));
    expect_it_destroyed(side);
    if (ending != BY_KILL)
        send_pattern(side, TAG, LARGE, TARGET_SEED);
}

static void receive_meanwhile(struct side *side)
{
    const enum ending ending = this_case->variant;
    struct buffer *buffer = start_recv(side, TAG, LARGE);
    recv_pattern(side, OTHER_TAG, SMALL, INITIATOR_SEED);
    if (ending == BY_PEERS_ABORT)
        EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    channel_barrier(side);
    if (ending != BY_PEERS_ABORT)
        EXPECT_STATUS(ending == BY_CANCEL ? MCAX_OK : MCAX_CANCELLED, await(side->done));
    recv_pattern(side, TAG, LARGE, TARGET_SEED);
    EXPECT(has_pattern(buffer, ending == BY_CANCEL ? INITIATOR_SEED : BLANK));
}

/* ---- Deregistration ---- */

/* Messages still flow, so the lock is free. */
static void let_go_after_exchange(struct side *side)
{
    EXPECT_SOON(is_held);
    if (this_case->variant != BY_CLOSE)
        exchange_messages(side, SMALL);
    sleep_ms(MOMENT_MS);
    is_let_go = true;
}

static void wait_for_deregistration(struct side *side)
{
    const enum ending ending = this_case->variant;
    struct buffer *local = buffer_of(side, ending == BY_REVOCATION ? &malloc_memory : &library_memory, MIB, BLANK);
    mcax_region_t *region = NULL;
    if (ending == BY_REVOCATION)
        OK(mcax_register(side->mcax, local->data, MIB, READ_WRITE, &region));
    OK(mcax_get(attach_on_any_path(side), 0, local->data, MIB, NULL));
    real_mem_unmap = shim_ucx_call("ucp_mem_unmap", hold_mem_unmap);

    struct threads threads;
    start_threads(&threads, side, 1, let_go_after_exchange);
    if (ending == BY_REVOCATION)
        OK(mcax_deregister(region, patience_ms()));
    else if (ending == BY_FREE)
        buffer_free(local);
    else
        OK(mcax_shutdown(side->mcax, patience_ms()));
    EXPECT(is_let_go);
    EXPECT_EQUAL(0, PINNED(side));
    join_threads(&threads);
}

static void own_region_and_exchange(struct side *side)
{
    own_region(side);
    exchange_messages(side, SMALL);
}

/* ---- Messages that end at any step ---- */

enum { PLAIN, IN_BLOCK, IN_OPEN_REGION, IN_LOCAL_REGION, PLACES };
enum { LONGEST_PAUSE_US = 3000 };

static ucs_status_t delay_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memh)
{
    usleep(LONGEST_PAUSE_US / 3);
    return real_mem_map(context, params, memh);
}

/* The first side ends its operation, or awaits it. The other gives up only if that one has failed. */
static mcax_status_t settle(struct side *side, bool is_first, bool aborts)
{
    if (!is_first)
        aborts = channel_recv(side) != MCAX_OK;
    const mcax_status_t status = aborts ? abort_and_wait(side->done) : await(side->done);
    EXPECT_EITHER(MCAX_OK, aborts ? MCAX_CANCELLED : MCAX_OK, status);
    if (is_first)
        channel_send(side, (uint64_t)status);
    return status;
}

/* Both sides draw the same numbers from `common`. */
static void race_one_message(struct side *side, uint64_t tag, uint64_t *common, uint64_t *own)
{
    const size_t size = random_below(common, 2) ? MIB : 300 * KIB;
    const bool is_first = random_below(common, 2) == is_lead(side), aborts = random_below(common, 4) > 0;
    const uint64_t place = random_below(own, PLACES);
    struct buffer *buffer =
        buffer_of(side, place == IN_BLOCK ? &library_memory : &malloc_memory, size, is_lead(side) ? tag : BLANK);
    mcax_region_t *region = NULL;
    if (place >= IN_OPEN_REGION)
        OK(mcax_register_ranges(side->mcax, &(mcax_range_t){buffer->data, size}, 1,
                                place == IN_OPEN_REGION ? READ_WRITE : 0, &region));
    channel_barrier(side);
    OK(is_lead(side) ? mcax_send(side->mcax, side->peer, tag, buffer->data, size, side->done)
                     : mcax_recv(side->mcax, side->peer, tag, buffer->data, size, NULL, side->done));
    usleep((unsigned)random_below(own, LONGEST_PAUSE_US));
    if (region && random_below(own, 2)) {
        OK(mcax_deregister(region, patience_ms()));
        region = NULL;
    }

    const mcax_status_t status = settle(side, is_first, aborts);
    if (!is_lead(side) && status == MCAX_OK)
        EXPECT(has_pattern(buffer, tag));
    if (region)
        OK(mcax_deregister(region, patience_ms()));
    buffer_free(buffer);
}

static void race_messages(struct side *side)
{
    uint64_t common = 1, own = 2 + is_lead(side);
    real_mem_map = shim_ucx_call("ucp_mem_map", delay_mem_map);
    for (unsigned i = 0; i < rounds(60); i++)
        race_one_message(side, OTHER_TAG + i, &common, &own);
    EXPECT(counter_of(side, "registrations_made") > 0);
    EXPECT_SOON(PINNED(side) == 0);
    EXPECT_EQUAL(0, counter_of(side, "peers_lost"));
    channel_barrier(side);
}

const struct test_case slow_registration_cases[] = {
    {"slow_attach_delays_nothing_else", "Messages and other attaches go on while a region is being registered.",
     serve_others_meanwhile, work_while_attaching, .settings = {NATIVE}},
    {"slow_attach_outlasts_peer_timeout",
     "Heartbeats go on while a region is being registered.",
     serve_others_meanwhile,
     work_while_attaching,
     FAR_PEERS | FULL_ONLY,
     BY_PATIENCE,
     {NATIVE, "peer_timeout=2s"}},
    {"slow_attach_is_revoked",
     "A revocation fails the attach at once, and ends after the registration has.",
     end_attach_meanwhile,
     attach_in_vain,
     0,
     BY_REVOCATION,
     {NATIVE}},
    {"slow_attach_loses_its_holder",
     "A holder may die while the region is being registered for it.",
     end_attach_meanwhile,
     attach_in_vain,
     0,
     BY_KILL,
     {NATIVE}},
    {"unregistered_get_is_cancelled",
     "mcax_cancel does not wait for a get's registration.",
     end_gets_meanwhile,
     own_region,
     0,
     BY_CANCEL,
     {NATIVE}},
    {"unregistered_get_is_aborted",
     "mcax_abort does not wait for a get's registration.",
     end_gets_meanwhile,
     own_region,
     0,
     BY_ABORT,
     {NATIVE}},
    {"unregistered_get_is_revoked",
     "An owner's revocation does not wait for a holder's registration.",
     end_gets_meanwhile,
     revoke_when_told,
     0,
     BY_REVOCATION,
     {NATIVE}},
    {"unregistered_get_loses_its_owner",
     "A get fails with its peer, without waiting for its registration.",
     end_gets_meanwhile,
     own_region,
     0,
     BY_KILL,
     {NATIVE}},
    {"small_transfer_passes_large_block", "A small transfer is copied while its large block is being registered.",
     use_part_of_large_block, own_region_and_receive, .settings = {NATIVE}},
    {"unregistered_send_survives_cancel",
     "A matched message arrives after its registration, and delays no other.",
     end_send_meanwhile,
     receive_meanwhile,
     0,
     BY_CANCEL,
     {NATIVE}},
    {"unregistered_send_is_aborted",
     "mcax_abort does not wait for a send's registration.",
     end_send_meanwhile,
     receive_meanwhile,
     0,
     BY_ABORT,
     {NATIVE}},
    {"unregistered_send_is_refused",
     "A receiver's mcax_abort does not wait for the sender's registration.",
     end_send_meanwhile,
     receive_meanwhile,
     0,
     BY_PEERS_ABORT,
     {NATIVE}},
    {"unregistered_send_loses_its_peer",
     "A send fails with its peer, without waiting for its registration.",
     end_send_meanwhile,
     receive_meanwhile,
     0,
     BY_KILL,
     {NATIVE}},
    {"deregister_waits_for_unpinning",
     "mcax_deregister returns after UCX has deregistered, which takes no lock.",
     wait_for_deregistration,
     own_region_and_exchange,
     THREADED,
     BY_REVOCATION,
     {NATIVE}},
    {"free_waits_for_unpinning",
     "mcax_free returns after UCX has deregistered, which takes no lock.",
     wait_for_deregistration,
     own_region_and_exchange,
     THREADED,
     BY_FREE,
     {NATIVE}},
    {"shutdown_waits_for_unpinning",
     "mcax_shutdown returns after UCX has deregistered.",
     wait_for_deregistration,
     own_region,
     THREADED,
     BY_CLOSE,
     {NATIVE}},
    {"messages_end_at_any_step",
     "Aborts and deregistrations at random moments leave no wrong byte and no registration.", race_messages,
     race_messages, THREADED, .settings = {NATIVE}},
    {0},
};
