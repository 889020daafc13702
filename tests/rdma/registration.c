/* Tests of registration on verbs. They check mcax's counters against the calls that reach libibverbs, and the kernel.
 */
#include "../cluster/messages.h"
#include "../cluster/ucx_shim.h"
#include "verbs.h"

#include <dlfcn.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define MADE(side) counter_of(side, "registrations_made")

enum { TAG = 1 };

/* ---- Watching libibverbs. The program exports these two, so UCX's calls come here first ---- */

static _Atomic(const struct buffer *) watched;
static atomic_uint watched_registrations, all_registrations;

struct ibv_pd;
struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *base, size_t size, int access);
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *base, size_t size, uint64_t iova, unsigned access);

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *base, size_t size, uint64_t iova, unsigned access)
{
    const struct buffer *buffer = watched;
    if (buffer && (char *)base < buffer->data + buffer->size && (char *)base + size > buffer->data)
        watched_registrations++;
    all_registrations++;
    __typeof__(ibv_reg_mr_iova2) *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), "ibv_reg_mr_iova2");
    return real(domain, base, size, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *base, size_t size, int access)
{
    return ibv_reg_mr_iova2(domain, base, size, (uintptr_t)base, (unsigned)access);
}

unsigned count_verbs_registrations(void)
{
    return all_registrations;
}

static size_t pinned_bytes(void)
{
    return (size_t)process_status("VmPin") * KIB;
}

/* ---- Once ---- */

static void transfer_a_thousand_times(struct side *side)
{
    const size_t sizes[] = {256 * KIB, 8, 20 * KIB, 4 * KIB, 1000};
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, MIB, BLANK);
    mcax_region_t *region;
    watched = local;
    OK(mcax_register(side->mcax, local->data, MIB, READ_WRITE, &region));
    for (size_t i = 0; i < 1000; i++) {
        const size_t size = i % 100 == 0 ? sizes[0] : sizes[1 + i / 2 % 4], offset = i * 701;
        const mcax_batch_t batch = {region, remote, &(mcax_span_t){offset, offset, size}, .span_count = 1};
        if (i == 0)
            OK(mcax_get(remote, 0, local->data, MIB, NULL));
        else if (i % 3 == 0)
            OK((i % 2 ? mcax_write : mcax_read)(&batch, 1, NULL));
        else if (i % 2)
            OK(mcax_put(remote, offset, local->data + offset, size, NULL));
        else
            OK(mcax_get(remote, offset, local->data + offset, size, NULL));
        EXPECT_EQUAL(1, watched_registrations);
    }
    EXPECT(has_pattern(local, TARGET_SEED));
    EXPECT_EQUAL(1, MADE(side));
    EXPECT_EQUAL(0, counter_of(side, "btl_ucx_bounced_bytes") + counter_of(side, "packet_bytes"));
    channel_barrier(side);
}

static void own_watched_region(struct side *side)
{
    struct buffer *buffer = buffer_new(side, MIB, TARGET_SEED);
    watched = buffer;
    publish_region(side, buffer->data, MIB, READ_WRITE);
    channel_barrier(side);
    EXPECT(has_pattern(buffer, TARGET_SEED));
    EXPECT_EQUAL(1, watched_registrations);
    EXPECT_EQUAL(1, MADE(side));
}

static void register_once_for_each_transfer(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, 3 * MIB, BLANK);
    watched = local;
    OK(mcax_get(remote, 0, local->data, 512 * KIB, NULL));
    OK(mcax_put(remote, 0, local->data, 512 * KIB, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG, local->data, 512 * KIB, NULL));
    EXPECT_EQUAL(0, watched_registrations);
    OK(mcax_get(remote, 0, local->data, 3 * MIB, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG, local->data, 3 * MIB, NULL));
    EXPECT_EQUAL(2, watched_registrations);
}

static void own_region_and_receive(struct side *side)
{
    own_region(side);
    recv_pattern(side, TAG, 512 * KIB, TARGET_SEED);
    recv_pattern(side, TAG, 3 * MIB, TARGET_SEED);
}

static void share_with_four_holders(struct side *side)
{
    enum { HOLDERS = 4 };
    struct side holders[HOLDERS] = {*side};
    for (unsigned i = 1; i < HOLDERS; i++)
        holders[i] = start_peer(side, i);
    struct buffer *buffer = buffer_new(side, 8 * MIB, TARGET_SEED);
    const size_t before = pinned_bytes();
    mcax_region_t *region;
    watched = buffer;
    OK(mcax_register(side->mcax, buffer->data, buffer->size, MCAX_READ, &region));
    for (unsigned i = 0; i < HOLDERS; i++)
        channel_send_text(&holders[i], mcax_region_key(region));
    for (unsigned i = 0; i < HOLDERS; i++)
        channel_barrier(&holders[i]);

    const size_t with_holders = pinned_bytes();
    EXPECT(with_holders - before >= buffer->size);
    EXPECT_BELOW(2 * buffer->size, with_holders - before);
    EXPECT_EQUAL(1, watched_registrations);
    EXPECT_EQUAL(buffer->size, counter_of(side, "registered_bytes"));
    OK(mcax_deregister(region, patience_ms()));
    EXPECT(with_holders - pinned_bytes() >= buffer->size);
    for (unsigned i = 1; i < HOLDERS; i++)
        dismiss_peer(&holders[i]);
}

static void read_a_little(struct side *side)
{
    struct buffer *local = buffer_new(side, 4 * KIB, BLANK);
    OK(mcax_get(attach_published(side), 0, local->data, local->size, NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    channel_barrier(side);
}

/* ---- Memory that cannot be registered ---- */

static const size_t read_only_sizes[] = {256 * KIB, MIB};

static void use_read_only_file(struct side *side)
{
    const struct buffer *contents = buffer_new(side, MIB, INITIATOR_SEED);
    const int file = memfd_create("weights", MFD_CLOEXEC);
    EXPECT_EQUAL(MIB, write(file, contents->data, MIB));
    char *mapping = mmap(NULL, MIB, PROT_READ, MAP_PRIVATE, file, 0);
    EXPECT(mapping != MAP_FAILED);
    mcax_remote_t *remote = attach_published(side);

    begin_log_capture();
    for (size_t i = 0; i < COUNT_OF(read_only_sizes); i++) {
        OK(mcax_put(remote, 0, mapping, read_only_sizes[i], NULL));
        OK(mcax_send(side->mcax, side->peer, TAG, mapping, read_only_sizes[i], NULL));
        channel_barrier(side);
    }
    publish_region(side, mapping, MIB, MCAX_READ);
    channel_barrier(side);
    expect_log("the memory is read-only");
    EXPECT_EQUAL(0, MADE(side) + counter_of(side, "peers_lost"));

    /* A page that had been copied would no longer follow the file. */
    EXPECT_EQUAL(0, ftruncate(file, 0) + ftruncate(file, MIB) + close(file));
    EXPECT(memcmp(mapping, mapping + 1, MIB - 1) == 0);
}

static void read_in_packets(struct side *side, const char *reason, uint64_t seed)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    EXPECT_TEXT("ucx:messages", mcax_remote_path(remote));
    set_failure_note("the reason is: %s", mcax_remote_path_reason(remote));
    EXPECT(strstr(mcax_remote_path_reason(remote), reason));
    struct buffer *local = buffer_new(side, MIB, BLANK);
    OK(mcax_get(remote, 0, local->data, MIB, NULL));
    EXPECT(has_pattern(local, seed));
    channel_barrier(side);
}

static void meet_read_only_file(struct side *side)
{
    const struct buffer *target = publish_new_region(side, MIB, READ_WRITE).buffer;
    for (size_t i = 0; i < COUNT_OF(read_only_sizes); i++) {
        recv_pattern(side, TAG, read_only_sizes[i], INITIATOR_SEED);
        EXPECT(part_has_pattern(target, 0, read_only_sizes[i], INITIATOR_SEED, 0));
        channel_barrier(side);
    }
    read_in_packets(side, "read-only", INITIATOR_SEED);
}

/* An empty file stands for one whose disk is full: the adapter cannot pin either. */
static void own_unwritable_memory(struct side *side)
{
    const int file = memfd_create("empty", MFD_CLOEXEC);
    publish_region(side, mmap(NULL, MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), MIB, READ_WRITE);
    publish_region(side, mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), MIB, READ_WRITE);
    close(file);
}

static void put_in_vain(struct side *side)
{
    static const char *const causes[] = {"read-only", "fallocate"};
    const struct buffer *local = buffer_new(side, 64 * KIB, INITIATOR_SEED);
    for (size_t i = 0; i < COUNT_OF(causes); i++) {
        EXPECT_STATUS(MCAX_SYSTEM, mcax_put(attach_on_any_path(side), 0, local->data, local->size, NULL));
        EXPECT(strstr(mcax_last_error(), causes[i]));
    }
}

/* The guest's user is root, whom the limit does not bind. Threads that start later inherit this. */
static void give_up_unlimited_pinning(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    EXPECT_EQUAL(0, syscall(SYS_capget, &header, sets));
    sets[0].effective &= ~(1U << CAP_IPC_LOCK);
    EXPECT_EQUAL(0, syscall(SYS_capset, &header, sets));
}

/* The limit leaves room for UCX's own buffers to grow a little, but not for LARGE. */
static void exceed_locked_memory(struct side *side)
{
    give_up_unlimited_pinning();
    open_and_connect(side, NULL);
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, LARGE, BLANK);
    OK(mcax_get(remote, 0, local->data, 64 * KIB, NULL));
    EXPECT_EQUAL(0, setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){pinned_bytes() + 4 * MIB, RLIM_INFINITY}));

    begin_log_capture();
    OK(mcax_get(remote, 0, local->data, LARGE, NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    publish_region(side, local->data, LARGE, MCAX_READ);
    channel_barrier(side);
    expect_log("would exceed `ulimit -l`");
    EXPECT_EQUAL(0, MADE(side) + counter_of(side, "peers_lost"));
    dismiss_peer(side);
}

static void meet_limited_peer(struct side *side)
{
    open_and_connect(side, NULL);
    own_region(side);
    read_in_packets(side, "would exceed `ulimit -l`", TARGET_SEED);
}

/* ---- A holder that is cut off ---- */

enum { CUT_OFF_SIZE = 64 << 10 };

static __typeof__(ucp_put_nbx) *real_put;
static atomic_bool is_held, is_let_go;
static mcax_remote_t *cut_off_remote;

static void connect_with_cache_on(struct side *side, const char *setting)
{
    EXPECT(setenv("UCX_RCACHE_ENABLE", "y", 1) == 0 && setenv("UCX_IB_REG_METHODS", "rcache,direct", 1) == 0);
    EXPECT(setenv("UCX_MEM_EVENTS", "y", 1) == 0); /* UCX's cache needs them */
    open_and_connect(side, setting);
}

static ucs_status_t refuse_ep(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep)
{
    (void)worker, (void)params, (void)ep;
    return UCS_ERR_NO_MEMORY;
}

/*
 * The owner would also close its end of the second thread's connection. So it is kept from making one, and UCX makes
 * one that nobody closes. Then only the deregistration stands in the put's way. A second region keeps the same
 * pages registered.
 */
static void cut_holder_off(struct side *side)
{
    connect_with_cache_on(side, "peer_timeout=4s");
    shim_ucx_call("ucp_ep_create", refuse_ep);
    const struct published_region published = publish_new_region(side, CUT_OFF_SIZE, READ_WRITE);
    publish_region(side, published.buffer->data, CUT_OFF_SIZE, READ_WRITE);
    channel_barrier(side);
    EXPECT(has_pattern(published.buffer, INITIATOR_SEED));
    stop_peer(side);
    OK(mcax_deregister(published.region, patience_ms()));
    fill(published.buffer, TARGET_SEED);
    resume_peer(side);
    channel_barrier(side);
    channel_barrier(side);
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
    dismiss_peer(side);
}

/* The thread stays here until the put has had time to arrive, so that nothing can close its ep before that. */
static ucs_status_ptr_t put_late(ucp_ep_h ep, const void *data, size_t size, uint64_t address, ucp_rkey_h rkey,
                                 const ucp_request_param_t *params)
{
    is_held = true;
    EXPECT_SOON(is_let_go);
    const uint64_t sent = device_counter(0, "sent_pkts");
    ucs_status_ptr_t request = real_put(ep, data, size, address, rkey, params);
    EXPECT_SOON(device_counter(0, "sent_pkts") > sent);
    sleep_ms(10 * MOMENT_MS);
    return request;
}

static void put_before_and_after(struct side *side)
{
    const struct buffer *source = buffer_of(side, &library_memory, CUT_OFF_SIZE, INITIATOR_SEED);
    OK(mcax_put(cut_off_remote, 0, source->data, CUT_OFF_SIZE, NULL));
    real_put = shim_ucx_call("ucp_put_nbx", put_late);
    EXPECT_EITHER(MCAX_REVOKED, MCAX_PEER_LOST, mcax_put(cut_off_remote, 0, source->data, CUT_OFF_SIZE, NULL));
}

static void write_from_second_thread(struct side *side)
{
    connect_with_cache_on(side, NULL);
    cut_off_remote = attach_published(side);
    OK(mcax_get(attach_published(side), 0, &(char){0}, 1, NULL));
    struct threads threads;
    start_threads(&threads, side, 1, put_before_and_after);
    EXPECT_SOON(is_held);
    channel_barrier(side);
    channel_barrier(side);
    is_let_go = true;
    join_threads(&threads);
    channel_barrier(side);
}

/* ---- New pages at an old address. A registration that had been kept would move the old pages' bytes ---- */

enum { REMAPPINGS = 4 };

/* The even rounds have a region, and the odd ones have none. */
static void remap_between_transfers(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    char *memory = NULL;
    for (unsigned i = 0; i < REMAPPINGS; i++) {
        memory =
            mmap(memory, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (memory ? MAP_FIXED : 0), -1, 0);
        EXPECT(memory != MAP_FAILED);
        mcax_region_t *region = NULL;
        if (i % 2 == 0)
            OK(mcax_register(side->mcax, memory, MIB, READ_WRITE, &region));
        OK(mcax_get(remote, 0, memory, MIB, NULL));
        EXPECT(host_has_pattern(memory, MIB, TARGET_SEED));
        memcpy(memory, buffer_new(side, MIB, i)->data, MIB);
        OK(mcax_send(side->mcax, side->peer, TAG, memory, MIB, NULL));
        if (region)
            OK(mcax_deregister(region, patience_ms()));
    }
    EXPECT_EQUAL(0, counter_of(side, "btl_ucx_bounced_bytes"));
}

static void receive_from_new_pages(struct side *side)
{
    publish_new_region(side, MIB, MCAX_READ);
    for (unsigned i = 0; i < REMAPPINGS; i++)
        recv_pattern(side, TAG, MIB, i);
    EXPECT_EQUAL(REMAPPINGS * MIB, counter_of(side, "zero_copy_bytes"));
}

/* ---- A receiver that may have been cut off ---- */

enum { MESSAGE_SIZE = 300 << 10 };

/* The first message registers the block, so the others are announced with its rkey, which outlives their sends. */
static void send_from_block(struct side *side)
{
    const struct buffer *block = buffer_of(side, &library_memory, MESSAGE_SIZE, INITIATOR_SEED);
    for (unsigned i = 0; i < 3; i++)
        OK(mcax_send(side->mcax, side->peer, TAG, block->data, MESSAGE_SIZE, NULL));
}

static void read_from_stopped_sender(struct side *side)
{
    const uint64_t before = counter_of(side, "zero_copy_bytes");
    await_arrival(side, TAG);
    stop_peer(side);
    const struct buffer *buffer = start_recv(side, TAG, MESSAGE_SIZE);
    EXPECT_SOON(counter_of(side, "zero_copy_bytes") == before + MESSAGE_SIZE);
    EXPECT(has_pattern(buffer, INITIATOR_SEED));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
}

static void await_senders_confirmation(struct side *side)
{
    recv_pattern(side, TAG, MESSAGE_SIZE, INITIATOR_SEED);
    read_from_stopped_sender(side);
    resume_peer(side);
    OK(await(side->done));
    read_from_stopped_sender(side);
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
}

const struct test_case verbs_registration_cases[] = {
    {"thousand_transfers_register_once", "1,000 transfers between two regions make no registration after the first.",
     transfer_a_thousand_times, own_watched_region},
    {"plain_buffer_reaches_verbs_once", "A large buffer is registered once for a transfer, and a small one never.",
     register_once_for_each_transfer, own_region_and_receive, FULL_ONLY},
    {"four_holders_pin_once", "A region with four holders is pinned once, and no longer after its deregistration.",
     share_with_four_holders, read_a_little},
    {"read_only_memory_works", "Sends, puts and regions work on a read-only mapping, and say once why they are copied.",
     use_read_only_file, meet_read_only_file},
    {"unwritable_memory_is_an_error", "A put into read-only memory or past a file's end fails, and harms nobody.",
     put_in_vain, own_unwritable_memory, .settings = {"verbose=-1"}},
    {"memory_past_the_limit_works", "Buffers and regions past `ulimit -l` are copied, and the limit is named.",
     exceed_locked_memory, meet_limited_peer, BARE | FULL_ONLY},
    {"cut_off_holder_writes_nothing", "No byte lands after a deregistration, even with UCX_RCACHE_ENABLE=y.",
     cut_holder_off, write_from_second_thread, BARE | FAR_PEERS},
    {"new_pages_are_registered_anew", "No registration outlives its region or its transfer, to serve new pages.",
     remap_between_transfers, receive_from_new_pages, FULL_ONLY},
    {"read_message_awaits_its_sender", "Bytes that were read count as a message only if its send was still waiting.",
     await_senders_confirmation, send_from_block, FULL_ONLY},
    {0},
};
