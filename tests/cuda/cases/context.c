/*
 * mcax must work with whatever CUDA contexts the application has, must leave each thread's current context unchanged,
 * and must never initialise CUDA itself.
 */
#include "gpu.h"

#include <sys/wait.h>
#include <unistd.h>

static void transfer_both_ways(struct side *side)
{
    exchange_messages(side, SMALL);
    exchange_messages(side, LARGE);
    struct published_region published = publish_new_region(side, MEDIUM, READ_WRITE);
    mcax_remote_t *remote = attach_expecting_path(side, NULL);
    read_and_write(side, remote);
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
    mcax_detach(remote);
    buffer_free(published.buffer);
}

static bool is_cuda_initialized(void)
{
    return DRIVER(cuCtxGetCurrent)(&(CUcontext){0}) != CUDA_ERROR_NOT_INITIALIZED;
}

static void initialize_cuda_late(struct side *side)
{
    side->memory = &malloc_memory;
    transfer_both_ways(side);
    EXPECT(!is_cuda_initialized());
    use_primary_context();
    side->memory = &device_memory;
    channel_barrier(side);
    transfer_both_ways(side);
    EXPECT(counter_of(side, "rcache_rgpusm_misses") > 0);
}

static void register_and_send(struct side *side)
{
    start_gpu();
    own_region(side);
    send_pattern(side, TAG, LARGE, 1);
}

static void read_without_cuda(struct side *side)
{
    side->memory = &malloc_memory;
    read_and_write(side, attach_expecting_path(side, "smcuda:staged"));
    recv_pattern(side, TAG, LARGE, 1);
    EXPECT(!is_cuda_initialized());
}

static void expect_current(CUcontext expected)
{
    CUcontext current = NULL;
    CU(cuCtxGetCurrent, &current);
    EXPECT(current == expected);
}

static mcax_remote_t *shared_remote;

/* Odd threads create a CUDA context of their own. Even threads have no current context. */
static void work_in_own_context(struct side *side)
{
    CUcontext own = NULL;
    if (side->thread % 2)
        CU(cuCtxCreate, &own, NULL, 0, 0);
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    OK(mcax_get(shared_remote, 0, buffer->data, LARGE, NULL));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    expect_current(own);
    if (!own)
        return;
    side->memory = &device_memory;
    buffer = buffer_new(side, LARGE, BLANK);
    OK(mcax_get(shared_remote, 0, buffer->data, LARGE, NULL));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    expect_current(own);
}

static void work_in_threads(struct side *side)
{
    shared_remote = attach_published(side);
    in_threads(side, 4, work_in_own_context);
    expect_current(NULL);
}

/* mcax has met the first context's memory, so that one has to outlive it. It has never met the second's. */
static void destroy_unrelated_context(struct side *side)
{
    CUcontext met = NULL, unrelated = NULL;
    mcax_region_t *region = NULL;
    CU(cuCtxCreate, &met, NULL, 0, 0);
    OK(mcax_register(side->mcax, device_memory.allocate(NULL, KIB), KIB, MCAX_READ, &region));
    OK(mcax_deregister(region, patience_ms()));
    CU(cuCtxCreate, &unrelated, NULL, 0, 0);
    mcax_remote_t *remote = attach_published(side);
    CU(cuCtxDestroy, unrelated);
    read_and_write(side, remote);
    close_context(side);
    CU(cuCtxDestroy, met);
}

static void reset_between_uses(struct side *side)
{
    side->memory = &device_memory;
    for (int round = 0; round < 2; round++) {
        use_primary_context();
        channel_barrier(side);
        transfer_both_ways(side);
        EXPECT_SOON(counter_of(side, "rcache_rgpusm_entries") == 0);
        channel_barrier(side);
        CU(cuDevicePrimaryCtxReset, 0);
    }
}

/* mcax's own reference keeps the context, and with it mcax's streams, until mcax_close. */
static void release_primary_early(struct side *side)
{
    int is_active = 0;
    use_primary_context();
    open_context(side, NULL);
    OK(mcax_check_gpu_memory(side->mcax, device_memory.allocate(NULL, KIB)));
    CU(cuCtxSetCurrent, NULL);
    CU(cuDevicePrimaryCtxRelease, 0);
    CU(cuDevicePrimaryCtxGetState, 0, &(unsigned){0}, &is_active);
    EXPECT(is_active);
    close_context(side);
    CU(cuDevicePrimaryCtxGetState, 0, &(unsigned){0}, &is_active);
    EXPECT(!is_active);
}

static void retain_only_once(struct side *side)
{
    require_mock();
    use_primary_context();
    const char *pooled = buffer_of(side, &pooled_memory, SMALL, BLANK)->data;
    const char *mapped = buffer_of(side, &vmm_memory, SMALL, BLANK)->data;
    OK(mcax_check_gpu_memory(side->mcax, pooled));
    const uint64_t retains = mock_count("cuDevicePrimaryCtxRetain");
    OK(mcax_check_gpu_memory(side->mcax, pooled));
    OK(mcax_check_gpu_memory(side->mcax, mapped));
    EXPECT_EQUAL(retains, mock_count("cuDevicePrimaryCtxRetain"));
}

static const CUresult query_errors[] = {CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_INVALID_CONTEXT,
                                        CUDA_ERROR_DEINITIALIZED};

static void send_while_queries_fail(struct side *side)
{
    require_mock();
    const char *on_gpu = buffer_new(side, SMALL, BLANK)->data;
    for (size_t i = 0; i < COUNT_OF(query_errors); i++) {
        const char *on_host = buffer_of(side, &malloc_memory, SMALL, i)->data;
        mock_fail("cuPointerGetAttributes", 1, query_errors[i]);
        EXPECT_ERROR(side, MCAX_SYSTEM, mcax_send(side->mcax, side->peer, TAG, on_gpu, SMALL, NULL));
        mock_fail("cuPointerGetAttributes", 1, query_errors[i]);
        OK(mcax_send(side->mcax, side->peer, TAG, on_host, SMALL, NULL));
        EXPECT_EQUAL(2 * (i + 1), mock_count("faults"));
    }
}

static void receive_after_each_error(struct side *side)
{
    for (size_t i = 0; i < COUNT_OF(query_errors); i++)
        recv_pattern(side, TAG, SMALL, i);
}

static void open_in_child(struct side *side)
{
    (void)side;
    pid_t child = fork();
    if (child == 0) {
        mcax_t *mcax = NULL;
        OK(mcax_open(NULL, &mcax));
        EXPECT_STATUS(MCAX_UNSUPPORTED, mcax_gpu_alloc(mcax, 1, &(void *){0}));
        EXPECT(strstr(mcax_last_error(), "fork"));
        _exit(EXIT_SUCCESS);
    }
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static void copy_between_own_contexts(struct side *side)
{
    use_primary_context();
    struct side other = *side;
    open_context(&other, NULL);
    const struct memory_kind *kinds[] = {&device_memory, &pooled_memory};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        struct buffer *owned = buffer_of(side, kinds[i], LARGE, TARGET_SEED);
        mcax_region_t *region = NULL;
        mcax_remote_t *remote = NULL;
        OK(mcax_register(side->mcax, owned->data, LARGE, READ_WRITE, &region));
        OK(mcax_attach(other.mcax, mcax_region_key(region), &remote, NULL));
        EXPECT_TEXT("smcuda:mapped", mcax_remote_path(remote));
        read_and_write(&other, remote);
    }
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes") + counter_of(&other, "staged_bytes") +
                        counter_of(side, "rcache_gpusm_misses"));
    close_context(&other);
}

/* Shares a buffer as torch.multiprocessing does, without mcax. */
static void share_by_own_handle(struct side *side)
{
    use_primary_context();
    struct buffer *shared = buffer_of(side, &device_memory, LARGE, 1);
    CUipcMemHandle handle;
    CUdeviceptr base = 0;
    CU(cuMemGetAddressRange, &base, NULL, address_of(shared->data));
    CU(cuIpcGetMemHandle, &handle, base);
    EXPECT(write(side->channel, &handle, sizeof handle) == sizeof handle);
    channel_send(side, address_of(shared->data) - base);

    recv_pattern(side, TAG, LARGE, 1);
    send_pattern(side, TAG, LARGE, 2);
    channel_barrier(side);
    EXPECT(has_pattern(shared, 2));
}

static void transfer_applications_import(struct side *side)
{
    use_primary_context();
    CUipcMemHandle handle;
    CUdeviceptr opened = 0;
    EXPECT(read(side->channel, &handle, sizeof handle) == sizeof handle);
    CU(cuIpcOpenMemHandle, &opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    char *data = (char *)(uintptr_t)(opened + channel_recv(side));
    OK(mcax_send(side->mcax, side->peer, TAG, data, LARGE, NULL));
    OK(mcax_recv(side->mcax, side->peer, TAG, data, LARGE, NULL, NULL));
    CU(cuIpcCloseMemHandle, opened);
    channel_barrier(side);
}

const struct test_case context_cases[] = {
    {"applications_import_is_a_buffer", "Memory that the application has imported itself can be sent and received.",
     transfer_applications_import, share_by_own_handle},
    {"cuda_may_start_late", "mcax does not start CUDA, and works once the application has.", initialize_cuda_late,
     initialize_cuda_late, NO_GPU_INIT},
    {"process_without_cuda_reads_gpu_memory", "Accessing a peer's GPU memory does not initialise CUDA in this process.",
     read_without_cuda, register_and_send, NO_GPU_INIT},
    {"threads_keep_their_contexts", "Threads work with any current context or none, and keep it.", work_in_threads,
     own_region, THREADED},
    {"imports_live_in_the_primary", "Destroying a CUDA context whose memory mcax has not met does not break a remote.",
     destroy_unrelated_context, own_region},
    {"context_may_be_reset", "mcax works again after cudaDeviceReset.", reset_between_uses, reset_between_uses,
     NO_GPU_INIT},
    {"primary_context_is_retained", "A primary context that mcax has met lives until mcax_close, and no longer.",
     release_primary_early, NULL, BARE | NO_GPU_INIT},
    {"primary_context_is_retained_once", "Memory of no context costs no further reference to the primary one.",
     retain_only_once},
    {"host_messages_survive_the_driver",
     "When the driver cannot describe a pointer, host memory is still sent, and GPU memory is refused.",
     send_while_queries_fail, receive_after_each_error},
    {"cuda_declines_after_fork",
     "In the child of a process that uses CUDA, GPU calls fail with an error that names the fork.", open_in_child},
    {"contexts_of_one_process_copy_directly",
     "Two mcax contexts in one process copy GPU memory without IPC handles or staging.", copy_between_own_contexts},
    {0},
};
