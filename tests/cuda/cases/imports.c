/*
 * Opening and closing a peer's allocation can wait for the application's kernels, and nothing else may wait with it.
 * Also mcax_evict_gpu_imports, and a third party's cache of imports.
 */
#include "gpu.h"

#include <mcax/rcache.h>
#include <stdlib.h>

enum { HOST_TAG = TAG + 1 };

/* From here to mock_release, every driver call that can wait for the device does. */
static void run_endless_kernel(void)
{
    CUstream stream;
    use_primary_context();
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    mock_hold_stream(stream);
}

/* Both sides call it. */
static void exchange_host_messages(struct side *side)
{
    struct side host = *side;
    host.memory = &malloc_memory;
    host.done = new_completion(side);
    start_send(&host, HOST_TAG, MEDIUM, 7);
    recv_pattern(&host, HOST_TAG, MEDIUM, 7);
    OK(await(host.done));
}

/* ---- A region ---- */

static void deregister_during_stall(struct side *side)
{
    const struct published_region published = publish_new_region(side, MEDIUM, MCAX_READ);
    exchange_host_messages(side);
    channel_barrier(side);
    OK(mcax_revoke(published.region, side->done));
    exchange_host_messages(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    channel_barrier(side);
    OK(await(side->done));
    channel_barrier(side);
}

enum { STALL_AT_CLOSE, REVOKE_DURING_OPEN, CANCEL_DURING_OPEN };

static void attach_during_stall(struct side *side)
{
    require_mock();
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    run_endless_kernel();
    OK(mcax_attach(side->mcax, key, &remote, side->done));
    EXPECT_SOON(mock_count("blocked") > 0);
    exchange_host_messages(side);
    if (this_case->variant == STALL_AT_CLOSE) {
        mock_release();
        OK(await(side->done));
        EXPECT_TEXT("smcuda:cuda_ipc", mcax_remote_path(remote));
        run_endless_kernel();
    } else if (this_case->variant == CANCEL_DURING_OPEN) {
        mcax_cancel(side->done);
        EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    }

    channel_barrier(side);
    if (this_case->variant == REVOKE_DURING_OPEN)
        EXPECT_STATUS(MCAX_REVOKED, await(side->done));
    EXPECT_SOON(mock_count("blocked") > 0);
    exchange_host_messages(side);
    channel_barrier(side);
    mock_release();
    channel_barrier(side);
    EXPECT_EQUAL(1, mock_count("cuIpcOpenMemHandle_v2"));
    EXPECT_EQUAL(0, mock_count("imports"));
}

/* ---- A region of many allocations, which is deregistered while they are being imported ---- */

enum { ALLOCATIONS = 150 };

static void deregister_amid_imports(struct side *side)
{
    size_t sizes[ALLOCATIONS];
    for (size_t i = 0; i < ALLOCATIONS; i++)
        sizes[i] = SMALL;
    struct range_set set = range_set_new(side, sizes, ALLOCATIONS, ONE_KIND, TARGET_SEED, MCAX_READ);
    for (unsigned round = 0; round < rounds(3); round++) {
        channel_send_text(side, mcax_region_key(set.region));
        channel_barrier(side);
        OK(mcax_deregister(set.region, patience_ms()));
        range_set_register(side, &set, MCAX_READ);
        channel_barrier(side);
    }
    range_set_free(&set);
}

static void attach_many_allocations(struct side *side)
{
    require_mock();
    for (unsigned round = 0; round < rounds(3); round++) {
        char key[MAX_TEXT];
        mcax_remote_t *remote = NULL;
        channel_recv_text(side, key);
        run_endless_kernel();
        OK(mcax_attach(side->mcax, key, &remote, side->done));
        EXPECT_SOON(mock_count("blocked") > 0);
        channel_barrier(side);
        mock_release();
        EXPECT_EITHER(MCAX_OK, MCAX_REVOKED, await(side->done));
        channel_barrier(side);
        EXPECT_EQUAL(0, mock_count("imports"));
        mcax_detach(remote);
    }
}

/* ---- A message ---- */

enum { RECEIVE, ABORT, KILL_SENDER };

static void send_into_stall(struct side *side)
{
    start_send(side, TAG, MEDIUM, 1);
    exchange_host_messages(side);
    EXPECT_STATUS(this_case->variant == RECEIVE ? MCAX_OK : MCAX_CANCELLED, await(side->done));
}

static void receive_during_stall(struct side *side)
{
    require_mock();
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    run_endless_kernel();
    OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL, side->done));
    EXPECT_SOON(mock_count("blocked") > 0);
    exchange_host_messages(side);
    if (this_case->variant == ABORT)
        EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    if (this_case->variant == KILL_SENDER) {
        kill_peer(side);
        await_loss(side);
    }
    mock_release();
    EXPECT_STATUS(this_case->variant == KILL_SENDER ? MCAX_PEER_LOST : MCAX_OK, await(side->done));
    EXPECT_SOON(mock_count("blocked") == 0 && (this_case->variant != KILL_SENDER || mock_count("imports") == 0));
    EXPECT(has_pattern(buffer, this_case->variant == RECEIVE ? 1 : BLANK));
}

static void fail_callback(void *arg, const mcax_message_t *message, const void *data)
{
    (void)arg, (void)message, (void)data;
    EXPECT(!"a message arrived from a sender that died before it was fetched");
}

/* The library fetches the message by itself, and the application's receive then takes it over. */
static void fetch_for_callback_during_stall(struct side *side)
{
    require_mock();
    run_endless_kernel();
    OK(mcax_on_message(side->mcax, TAG, fail_callback, NULL));
    EXPECT_SOON((mcax_progress(side->mcax, 0), mock_count("blocked") > 0));
    exchange_host_messages(side);
    OK(mcax_on_message(side->mcax, TAG, NULL, NULL));
    struct buffer *buffer = buffer_of(side, &malloc_memory, MEDIUM, BLANK);
    OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL, side->done));
    if (this_case->variant == ABORT)
        EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    if (this_case->variant == KILL_SENDER) {
        kill_peer(side);
        EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_close(side->mcax, MOMENT_MS));
    }
    mock_release();
    if (this_case->variant == KILL_SENDER) {
        close_context(side);
        EXPECT_EQUAL(0, mock_count("imports"));
    }
    EXPECT(has_pattern(buffer, BLANK));
}

/* ---- mcax_evict_gpu_imports ---- */

static void evict_after_message(struct side *side)
{
    require_mock();
    OK(mcax_evict_gpu_imports(side->mcax, NULL));
    const struct published_region published = publish_new_region(side, 3 * MIB, MCAX_READ);
    struct buffer *buffer = buffer_new(side, 3 * MIB, 1);
    OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, NULL));
    OK(mcax_evict_gpu_imports(side->mcax, NULL));
    buffer_free(buffer);
    EXPECT_EQUAL(0, mock_count("freed_imported_bytes"));
    channel_barrier(side);
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));

    stop_peer(side);
    OK(mcax_evict_gpu_imports(side->mcax, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    kill_peer(side);
    OK(await(side->done));
}

static void use_region_after_eviction(struct side *side)
{
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:cuda_ipc");
    recv_pattern(side, TAG, 3 * MIB, 1);
    channel_barrier(side);
    EXPECT_EQUAL(1, mock_count("imports"));
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    OK(mcax_get(remote, 0, buffer->data, MEDIUM, NULL));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    channel_barrier(side);
}

/* ---- A third party's cache, which keeps nothing and has no optional operation ---- */

static mcax_module_t accelerator;
static _Atomic unsigned acquired, released;
static atomic_bool is_release_held;

static mcax_status_t plain_acquire(void *module, const mcax_rcache_entry_t *request, const mcax_rcache_entry_t **entry)
{
    (void)module;
    const mcax_accelerator_ops_t *gpu = accelerator.ops;
    mcax_rcache_entry_t *made = malloc(sizeof *made);
    EXPECT(made);
    *made = *request;
    OK(gpu->open(accelerator.module, made->memory.queue, &made->handle, &made->memory.base));
    *entry = made;
    acquired++;
    return MCAX_OK;
}

static void plain_release(void *module, const mcax_rcache_entry_t *entry)
{
    (void)module;
    const mcax_accelerator_ops_t *gpu = accelerator.ops;
    EXPECT_SOON(!is_release_held);
    gpu->close(accelerator.module, entry->memory.queue, entry->memory.base);
    free((void *)entry);
    released++;
}

static void plain_invalidate(void *module, const void *owner, uint64_t address, uint64_t size)
{
    (void)module, (void)owner, (void)address, (void)size;
}

static bool plain_trim(void *module, const void *owner)
{
    (void)module, (void)owner;
    return false;
}

static mcax_status_t plain_open(mcax_instance_t *instance, const void *config, void **module)
{
    (void)config;
    accelerator = mcax_find_module(instance, "accelerator", NULL);
    *module = &accelerator;
    return MCAX_OK;
}

static void plain_close(void *module)
{
    (void)module;
}

enum { HIGH_PRIORITY, LOW_PRIORITY, NO_ROLE, ABORT_IN_OPEN, ABORT_IN_COPY };

static void add_plain_cache(void)
{
    static mcax_rcache_ops_t ops = {sizeof ops, plain_acquire, plain_release, plain_invalidate, .trim = plain_trim};
    static mcax_component_t component = {MCAX_RCACHE_COMPONENT("plain"), .version = "1", .ops = &ops,
                                         .open = plain_open, .close = plain_close};
    ops.role = this_case->variant == NO_ROLE ? 0 : MCAX_RCACHE_IMPORTS;
    component.priority = this_case->variant == LOW_PRIORITY ? 10 : 90;
    OK(mcax_add_component(&component));
}

static void send_twice(struct side *side)
{
    start_gpu();
    open_and_connect(side, NULL);
    struct buffer *buffer = buffer_new(side, MEDIUM, 1);
    for (int i = 0; i < 2; i++)
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL));
}

static void receive_through_cache(struct side *side)
{
    start_gpu(); /* first, since that opens a context of its own */
    add_plain_cache();
    capture_log();
    open_and_connect(side, "verbose=1");
    EXPECT_EQUAL(this_case->variant == NO_ROLE, captured_log_contains("the rcache plain is passed over"));
    for (int i = 0; i < 2; i++)
        recv_pattern(side, TAG, MEDIUM, 1);
    const unsigned expected = this_case->variant == HIGH_PRIORITY ? 2 : 0;
    EXPECT_EQUAL(expected, acquired);
    EXPECT_EQUAL(expected, released);
    EXPECT_EQUAL(2 - expected, counter_of(side, "rcache_rgpusm_hits") + counter_of(side, "rcache_rgpusm_misses"));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
}

/* The sender may free its buffer when the send has ended, so that has to wait for the close. The abort must not. */
static void send_until_closed(struct side *side)
{
    start_gpu();
    open_and_connect(side, NULL);
    start_send(side, TAG, MEDIUM, 1);
    channel_barrier(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    channel_barrier(side);
    EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done));
}

static void abort_before_slow_close(struct side *side)
{
    require_mock();
    start_gpu();
    add_plain_cache();
    open_and_connect(side, NULL);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    const bool is_in_open = this_case->variant == ABORT_IN_OPEN;
    is_release_held = true;
    if (is_in_open)
        run_endless_kernel();
    else
        mock_hold_copies(MEDIUM);
    OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL, side->done));
    EXPECT_SOON(mock_count(is_in_open ? "blocked" : "held") > 0);
    OK(mcax_abort(side->done));
    mock_release();
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    channel_barrier(side);
    channel_barrier(side);
    is_release_held = false;
    EXPECT_SOON(released == 1);
}

const struct test_case import_cases[] = {
    {"host_messages_pass_open_and_close",
     "Host messages pass while an open or a close waits. Revocation awaits the close.", attach_during_stall,
     deregister_during_stall, THREADED, .variant = STALL_AT_CLOSE},
    {"revocation_during_open", "The attach fails at once, and the revocation ends once the import is closed again.",
     attach_during_stall, deregister_during_stall, THREADED, .variant = REVOKE_DURING_OPEN},
    {"cancel_during_open", "An attach can be cancelled while its open waits, and leaves nothing open.",
     attach_during_stall, deregister_during_stall, THREADED, .variant = CANCEL_DURING_OPEN},
    {"deregistration_amid_imports",
     "An allocation that has been evicted is not imported again behind the owner's back.", attach_many_allocations,
     deregister_amid_imports, .flags = THREADED},
    {"host_messages_pass_open_for_message", "Host messages pass while the import of a sender's buffer waits.",
     receive_during_stall, send_into_stall, THREADED, .variant = RECEIVE},
    {"abort_during_open_for_message", "Such a receive can be aborted at once, and its buffer stays as it was.",
     receive_during_stall, send_into_stall, THREADED, .variant = ABORT},
    {"sender_dies_during_open", "Such a receive fails if its sender dies, and leaves nothing open.",
     receive_during_stall, send_into_stall, THREADED, .variant = KILL_SENDER},
    {"abort_during_open_for_callback", "A receive that took over a callback's message can be aborted at once too.",
     fetch_for_callback_during_stall, send_into_stall, THREADED, .variant = ABORT},
    {"close_during_open_for_callback", "If its sender dies it fails at once, and mcax_close waits for the open.",
     fetch_for_callback_during_stall, send_into_stall, THREADED, .variant = KILL_SENDER},
    {"eviction_closes_idle_imports", "mcax_evict_gpu_imports lets a free release its memory, and leaves regions alone.",
     evict_after_message, use_region_after_eviction, .flags = THREADED},
    {"cache_is_chosen_by_role", "A cache of imports with a higher priority is used, whatever its name.",
     receive_through_cache, send_twice, BARE | THREADED, .variant = HIGH_PRIORITY},
    {"cache_of_low_priority_is_passed_over", "One with a lower priority is not.", receive_through_cache, send_twice,
     BARE | THREADED, .variant = LOW_PRIORITY},
    {"cache_without_role_is_passed_over", "Nor is one that has no role.", receive_through_cache, send_twice,
     BARE | THREADED, .variant = NO_ROLE},
    {"send_awaits_close_after_abort_in_open", "The send of an aborted message ends only once its import is closed.",
     abort_before_slow_close, send_until_closed, BARE | THREADED, .variant = ABORT_IN_OPEN},
    {"abort_in_copy_does_not_await_close", "The aborted receive itself waits only for its copy.",
     abort_before_slow_close, send_until_closed, BARE | THREADED, .variant = ABORT_IN_COPY},
    {0},
};
