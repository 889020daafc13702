/*
 * Tests of the two GPU registration caches: gpusm, which caches this process's exported IPC handles, and rgpusm, which
 * keeps peers' allocations open (imports).
 */
#include "gpu.h"

#include <unistd.h>

#define IMPORT_COUNTER(side, name) counter_of(side, "rcache_rgpusm_" name)
#define BIG (3 * MIB)

static void send_buffer(struct side *side, struct buffer *buffer, uint64_t seed)
{
    fill(buffer, seed);
    OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, NULL));
}

/* ---- Hits ---- */

enum { TRANSFERS = 1000, PART = 20000 };

static void send_parts(struct side *side)
{
    struct buffer *buffer = buffer_new(side, MEDIUM, 1), *neighbour = buffer_new(side, MEDIUM, 2);
    for (size_t i = 0; i < TRANSFERS; i++)
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data + i, PART, NULL));
    EXPECT_EQUAL(1, counter_of(side, "rcache_gpusm_misses"));
    EXPECT(!is_mock() || mock_count("cuIpcGetMemHandle") == 1);
    channel_barrier(side);
    send_buffer(side, neighbour, 2);
}

static void receive_parts(struct side *side)
{
    struct buffer *buffer = buffer_new(side, PART, BLANK);
    for (size_t i = 0; i < TRANSFERS; i++) {
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, PART, NULL, NULL));
        EXPECT(part_has_pattern(buffer, 0, PART, 1, i));
    }
    EXPECT_EQUAL(TRANSFERS - 1, IMPORT_COUNTER(side, "hits"));
    EXPECT(!is_mock() || mock_count("cuIpcOpenMemHandle_v2") == 1);
    channel_barrier(side);
    recv_pattern(side, TAG, MEDIUM, 2);
    EXPECT_EQUAL(2, IMPORT_COUNTER(side, "misses"));
    EXPECT_SOON(IMPORT_COUNTER(side, "entries") == 0);
}

/* ---- Stale entries ---- */

/*
 * Makes two kinds of stale import in the receiver. First, one new allocation covers the addresses of two freed ones.
 * Then a freed allocation shares a block with a live one: their ranges do not overlap, so only the driver reports the
 * conflict.
 */
static void reuse_addresses(struct side *side)
{
    struct buffer *first = buffer_new(side, BIG, 0), *second = buffer_new(side, BIG, 0);
    send_buffer(side, first, 1);
    send_buffer(side, second, 2);
    buffer_free(first);
    buffer_free(second);
    send_pattern(side, TAG, 2 * BIG, 3);

    first = buffer_new(side, MEDIUM, 0);
    second = buffer_new(side, MEDIUM, 0);
    send_buffer(side, first, 4);
    buffer_free(first);
    send_buffer(side, second, 5);
}

static void receive_from_reused_addresses(struct side *side)
{
    const size_t sizes[] = {BIG, BIG, 2 * BIG, MEDIUM, MEDIUM};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        recv_pattern(side, TAG, sizes[i], i + 1);
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    if (!is_mock())
        return;
    EXPECT_EQUAL(2, IMPORT_COUNTER(side, "stale"));
    EXPECT_EQUAL(COUNT_OF(sizes) + 1, mock_count("cuIpcOpenMemHandle_v2"));
}

/* ---- size_limit, set so that three BIG allocations fit ---- */

/* Most rounds leave a 2 MiB allocation behind, so that the next round's buffer gets a new address. */
static void allocate_send_and_free(struct side *side)
{
    for (unsigned round = 0; round < TRANSFERS; round++) {
        void *memory = NULL;
        OK(mcax_gpu_alloc(side->mcax, BIG, &memory));
        OK(mcax_send(side->mcax, side->peer, TAG, memory, PART, NULL));
        OK(mcax_gpu_free(side->mcax, memory));
        if (round % 4 != 0)
            OK(mcax_gpu_alloc(side->mcax, 2 * MIB, &memory));
        EXPECT(!is_mock() || mock_count("freed_imported_bytes") <= 10 * MIB);
    }
}

static void receive_within_limit(struct side *side)
{
    struct buffer *buffer = buffer_new(side, PART, BLANK);
    for (unsigned round = 0; round < TRANSFERS; round++) {
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, PART, NULL, NULL));
        EXPECT_BELOW(10 * MIB + 1, IMPORT_COUNTER(side, "bytes"));
    }
    EXPECT_EQUAL(TRANSFERS, IMPORT_COUNTER(side, "misses"));
}

/* The allocations to send from, and what the import cache must then count in each variant of the case. */
static const unsigned order[] = {0, 1, 2, 0, 3, 0, 2, 1};
static const struct {
    unsigned hits, entries;
} outcomes[] = {{3, 3}, {1, 1}, {0, 0}}; /* the default LRU eviction; empty_cache=true; leave_pinned=false */

static void send_in_order(struct side *side)
{
    void *memory[4];
    for (size_t i = 0; i < COUNT_OF(memory); i++)
        OK(mcax_gpu_alloc(side->mcax, BIG, &memory[i]));
    for (size_t i = 0; i < COUNT_OF(order); i++)
        OK(mcax_send(side->mcax, side->peer, TAG, memory[order[i]], PART, NULL));
}

static void count_hits(struct side *side)
{
    struct buffer *buffer = buffer_new(side, PART, BLANK);
    for (size_t i = 0; i < COUNT_OF(order); i++)
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, PART, NULL, NULL));
    EXPECT_EQUAL(outcomes[this_case->variant].hits, IMPORT_COUNTER(side, "hits"));
    EXPECT_EQUAL(outcomes[this_case->variant].entries, IMPORT_COUNTER(side, "entries"));
}

enum { REGIONS = 5 };

static void register_several(struct side *side)
{
    for (int i = 0; i < REGIONS; i++)
        publish_new_region(side, BIG - KIB, READ_WRITE);
}

/* Attaches more than size_limit allows, and detaches each remote while its gets are still in flight. */
static void use_more_than_limit(struct side *side)
{
    mcax_remote_t *remotes[REGIONS];
    struct buffer *buffers[REGIONS];
    for (int i = 0; i < REGIONS; i++) {
        remotes[i] = attach_published(side);
        buffers[i] = buffer_new(side, 2 * MIB, BLANK);
    }
    EXPECT_EQUAL(REGIONS, IMPORT_COUNTER(side, "entries"));
    for (int i = 0; i < REGIONS; i++) {
        OK(mcax_get(remotes[i], 0, buffers[i]->data, MIB, side->done));
        OK(mcax_get(remotes[i], MIB, buffers[i]->data + MIB, MIB, side->done));
        mcax_detach(remotes[i]);
    }
    OK(await(side->done));
    for (int i = 0; i < REGIONS; i++)
        EXPECT(has_pattern(buffers[i], TARGET_SEED));
    EXPECT_SOON(IMPORT_COUNTER(side, "bytes") <= 10 * MIB); /* a helper thread closes them */
    EXPECT(IMPORT_COUNTER(side, "bytes") > 0);              /* the idle timer would have closed all */
}

/* ---- Deregistration ---- */

/* The initiator's state when the target deregisters. */
enum { ATTACHED, DETACHED, DISCONNECTED, COPYING };

/* In strict mode the mock driver's cuMemFree fails if any peer still has the allocation open. */
static void deregister_and_free(struct side *side)
{
    setenv("CUDA_DOUBLE_STRICT", "1", 1);
    struct published_region published = publish_new_region(side, LARGE, READ_WRITE);
    mcax_region_t *unattached = NULL;
    OK(mcax_register(side->mcax, published.buffer->data + 8, 8, MCAX_READ, &unattached));
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
    channel_barrier(side);
    channel_barrier(side);
    OK(mcax_deregister(unattached, patience_ms()));
    buffer_free(published.buffer);
    channel_barrier(side);
}

static void import_until_deregistered(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    OK(mcax_get(remote, 0, buffer->data, LARGE, NULL));
    if (this_case->variant == DETACHED)
        mcax_detach(remote);
    if (this_case->variant == DISCONNECTED)
        OK(mcax_disconnect(side->mcax, side->peer));
    channel_barrier(side);
    while (this_case->variant == COPYING && mcax_get(remote, 0, buffer->data, LARGE, NULL) == MCAX_OK)
        continue;
    channel_barrier(side);
    EXPECT_EQUAL(1, IMPORT_COUNTER(side, "misses"));
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_EQUAL(0, IMPORT_COUNTER(side, "entries"));
}

static void send_then_register(struct side *side)
{
    setenv("CUDA_DOUBLE_STRICT", "1", 1);
    struct buffer *buffer = buffer_new(side, LARGE, 0);
    mcax_region_t *region = NULL;
    send_buffer(side, buffer, 1);
    OK(mcax_register(side->mcax, buffer->data, LARGE, MCAX_READ, &region));
    OK(mcax_deregister(region, patience_ms()));
    buffer_free(buffer);
}

static void receive_once(struct side *side)
{
    recv_pattern(side, TAG, LARGE, 1);
}

/* ---- An application that opens the same IPC handle as mcax ---- */

static void export_handle_directly(struct side *side)
{
    use_primary_context();
    side->memory = &device_memory;
    struct published_region published = publish_new_region(side, LARGE, READ_WRITE);
    CUipcMemHandle handle;
    CUdeviceptr base = 0;
    CU(cuMemGetAddressRange, &base, NULL, address_of(published.buffer->data));
    CU(cuIpcGetMemHandle, &handle, base);
    EXPECT(write(side->channel, &handle, sizeof handle) == sizeof handle);
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
    channel_barrier(side);
}

static void open_handle_directly(struct side *side)
{
    char key[MAX_TEXT];
    CUipcMemHandle handle;
    CUdeviceptr opened = 0;
    mcax_remote_t *remote = NULL;
    use_primary_context();
    channel_recv_text(side, key);
    EXPECT(read(side->channel, &handle, sizeof handle) == sizeof handle);
    CU(cuIpcOpenMemHandle, &opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT_TEXT("smcuda:cuda_ipc", mcax_remote_path(remote));
    read_and_write(side, remote);
    channel_barrier(side);
    channel_barrier(side);
    CU(cuMemcpyDtoH, &(char){0}, opened, 1);
    CU(cuIpcCloseMemHandle, opened);
    EXPECT(!is_mock() || mock_count("imports") == 0);
}

static void log_handles(struct side *side)
{
    capture_log();
    open_context(side, "verbose=3");
    if (is_lead(side)) {
        EXPECT(captured_log_contains("using rcache rgpusm"));
        *side = start_peer(side, 0);
        capture_log();
    }
    connect_sides(side);
    exchange_messages(side, MEDIUM);
    channel_barrier(side);
    close_context(side);
    EXPECT(captured_log_contains(is_lead(side) ? "rgpusm: opened " : "gpusm: exported "));
}

#define LIMITED "rcache_rgpusm_size_limit=10m"

const struct test_case cache_cases[] = {
    {"one_allocation_opens_one_handle",
     "A thousand messages from within one allocation open it once. It is closed when idle.", receive_parts, send_parts},
    {"reused_address_gives_new_bytes",
     "Stale imports are dropped, whether the cache sees their ranges overlap or the driver reports a conflict.",
     receive_from_reused_addresses, reuse_addresses},
    {"imports_stay_within_limit", "A thousand rounds of allocate, send and free stay within size_limit.",
     receive_within_limit, allocate_send_and_free, .settings = {LIMITED}},
    {"least_recently_used_goes_first", "At size_limit the least recently used import is closed.", count_hits,
     send_in_order, .settings = {LIMITED}},
    {"empty_cache_closes_all", "With empty_cache, reaching size_limit closes every idle import.", count_hits,
     send_in_order, .variant = 1, .settings = {LIMITED, "rcache_rgpusm_empty_cache=true"}},
    {"imports_need_not_be_left_open", "Without leave_pinned, each import is closed after its use.", count_hits,
     send_in_order, .variant = 2, .settings = {"rcache_rgpusm_leave_pinned=false"}},
    {"imports_in_use_are_never_closed", "An import that is attached or being copied stays open, even above size_limit.",
     use_more_than_limit, register_several, .settings = {LIMITED}},
    {"deregister_closes_import_of_attached_peer",
     "Deregistering an allocation's last region closes it in a peer that is attached.", deregister_and_free,
     import_until_deregistered, .variant = ATTACHED},
    {"deregister_closes_import_of_detached_peer",
     "Deregistering an allocation's last region closes it in a peer that has detached.", deregister_and_free,
     import_until_deregistered, .variant = DETACHED},
    {"deregister_closes_import_of_disconnected_peer",
     "Deregistering an allocation's last region closes it in a peer that has disconnected.", deregister_and_free,
     import_until_deregistered, .variant = DISCONNECTED},
    {"deregister_closes_import_of_copying_peer",
     "Deregistering an allocation's last region closes it in a peer that is copying from it.", deregister_and_free,
     import_until_deregistered, .variant = COPYING},
    {"deregister_closes_import_of_receiver",
     "Deregistering an allocation's last region closes it in a peer that opened it for an earlier message.",
     send_then_register, receive_once},
    {"application_may_open_the_same_handle",
     "A handle that the application opened stays open after mcax has closed it.", open_handle_directly,
     export_handle_directly},
    {"handles_are_logged", "verbose=3 shows each export and import.", log_handles, log_handles, BARE},
    {0},
};
