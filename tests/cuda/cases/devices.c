/*
 * Several GPUs. A copy runs on the local buffer's GPU, and one that would pass through the host says so. The mock
 * driver's GPUs 0 and 1 have peer access to each other, as have 2 and 3, and it counts where each byte went.
 */
#include "gpu.h"

#include <dlfcn.h>
#include <mcax/btl.h>
#include <stdlib.h>

enum { SPANS = 16, SPAN = 8192, SIZE = SPANS * SPAN, RANGES = 130 };

static struct buffer *buffer_on(struct side *side, CUdevice device, const struct memory_kind *kind, uint64_t seed)
{
    use_device(device);
    return buffer_of(side, kind, SIZE, seed);
}

static void begin_with_four_gpus(struct side *side)
{
    setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3", 1);
    require_mock();
    open_and_connect(side, NULL);
}

/* A get, a vector, a batch and a put with a signal, of SIZE bytes each, on a region from register_with_word. */
static void use_each_operation(struct side *side, mcax_remote_t *remote, struct buffer *buffer)
{
    mcax_span_t spans[SPANS];
    for (uint64_t i = 0; i < SPANS; i++)
        spans[SPANS - 1 - i] = (mcax_span_t){i * SPAN, i * SPAN, SPAN};
    OK(mcax_get(remote, 0, buffer->data, SIZE, NULL));
    OK(mcax_putv(remote, buffer->data, spans, SPANS, NULL));

    mcax_region_t *local = NULL;
    OK(mcax_register(side->mcax, buffer->data, SIZE, MCAX_READ, &local));
    const mcax_batch_t batch = {local, remote, &(mcax_span_t){0, 0, SPAN / 2}, 1, &(mcax_stride_t){SPANS, SPAN, SPAN},
                                1};
    const mcax_batch_t rest = {local, remote, &(mcax_span_t){SPAN / 2, SPAN / 2, SPAN / 2}, 1, batch.strides, 1};
    OK(mcax_read((mcax_batch_t[]){batch, rest}, 2, NULL));
    OK(mcax_deregister(local, patience_ms()));
    OK(mcax_put_signal(remote, 0, buffer->data, SIZE, SIZE, MCAX_ADD, 1, NULL));
}

static mcax_region_t *register_with_word(struct side *side, const struct buffer *buffer)
{
    static uint64_t word;
    const mcax_range_t ranges[] = {{buffer->data, SIZE}, {&word, sizeof word}};
    mcax_region_t *region = NULL;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), READ_WRITE, &region));
    return region;
}

/* ---- Between processes. The owner's memory is on the GPU that the case's variant names ---- */

static void own_and_send(struct side *side)
{
    begin_with_four_gpus(side);
    struct buffer *buffer = buffer_on(side, (CUdevice)this_case->variant, &device_memory, TARGET_SEED);
    mcax_region_t *region = register_with_word(side, buffer);
    channel_send_text(side, mcax_region_key(region));
    OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, SIZE, NULL));
    channel_barrier(side);
    OK(mcax_deregister(region, patience_ms()));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    channel_barrier(side);
}

static void end_as_holder(struct side *side)
{
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_EQUAL(0, mock_count("imports"));
    EXPECT_EQUAL(0, mock_count("bytes_through_host"));
}

/*
 * The buffer is on the owner's partner GPU. The stray context is on GPU 0, which is the owner's own in one variant, and
 * out of its reach in the other. mcax has seen no GPU buffer when it attaches.
 */
static void hold_with_stray_context(struct side *side)
{
    begin_with_four_gpus(side);
    use_device(0);
    const CUdevice device = (CUdevice)this_case->variant + 1;
    struct buffer *buffer = buffer_on(side, device, &device_memory, BLANK);
    use_device(0);
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:cuda_ipc");
    const char *by_device = device == 1 ? "bytes_by_device_1" : "bytes_by_device_3";
    const uint64_t before = mock_count(by_device), by_stray = mock_count("bytes_by_device_0");
    use_each_operation(side, remote, buffer);
    OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, SIZE, NULL, NULL));

    EXPECT_EQUAL(5 * SIZE, mock_count("bytes_between_gpus"));
    EXPECT_EQUAL(before + 5 * SIZE, mock_count(by_device));
    EXPECT_EQUAL(by_stray, mock_count("bytes_by_device_0"));
    EXPECT_EQUAL(2, counter_of(side, "accelerator_cuda_launches"));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    EXPECT_TEXT("smcuda:cuda_ipc", mcax_remote_path(remote));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    end_as_holder(side);
}

/* GPUs 0 and 1 reach the owner's, and each imports it once. GPU 2 does not. */
static void hold_on_three_gpus(struct side *side)
{
    begin_with_four_gpus(side);
    struct buffer *buffers[3];
    for (CUdevice device = 0; device < 3; device++)
        buffers[device] = buffer_on(side, device, &device_memory, BLANK);
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:cuda_ipc");
    for (unsigned i = 0; i < 4; i++)
        use_each_operation(side, remote, buffers[i % 2]);
    EXPECT_EQUAL(2, mock_count("cuIpcOpenMemHandle_v2"));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    EXPECT_TEXT("smcuda:cuda_ipc", mcax_remote_path(remote));

    use_each_operation(side, remote, buffers[2]);
    EXPECT_TEXT("smcuda:staged", mcax_remote_path(remote));
    EXPECT(strstr(mcax_remote_path_reason(remote), "reach"));
    OK(mcax_recv(side->mcax, side->peer, TAG, buffers[2]->data, SIZE, NULL, NULL));
    EXPECT_EQUAL(5 * SIZE, counter_of(side, "staged_bytes"));

    use_each_operation(side, remote, buffers[1]);
    EXPECT_EQUAL(5 * SIZE, counter_of(side, "staged_bytes"));
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        EXPECT(has_pattern(buffers[i], TARGET_SEED));
    end_as_holder(side);
}

/* The latest buffer is on the GPU that cannot reach the owner's, which must not fail the attach. */
static void hold_with_require_direct(struct side *side)
{
    begin_with_four_gpus(side);
    struct buffer *near = buffer_on(side, 1, &device_memory, BLANK), *far = buffer_on(side, 2, &device_memory, BLANK);
    OK(mcax_check_gpu_memory(side->mcax, far->data));
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:cuda_ipc");
    capture_log();
    EXPECT_STATUS(MCAX_UNSUPPORTED, mcax_get(remote, 0, far->data, SIZE, NULL));
    EXPECT(!captured_log_contains("is staged") && strstr(mcax_last_error(), "reach"));
    use_each_operation(side, remote, near);
    OK(mcax_recv(side->mcax, side->peer, TAG, near->data, SIZE, NULL, NULL));
    EXPECT(has_pattern(near, TARGET_SEED) && has_pattern(far, BLANK));
    end_as_holder(side);
}

/* ---- A local region on two GPUs, and more ranges than one step of a pass imports ---- */

static void own_many_ranges(struct side *side)
{
    begin_with_four_gpus(side);
    struct buffer *buffer = buffer_on(side, 0, &device_memory, TARGET_SEED);
    mcax_range_t ranges[RANGES];
    for (size_t i = 0; i < RANGES; i++)
        ranges[i] = (mcax_range_t){buffer->data, SIZE};
    mcax_region_t *region = NULL;
    OK(mcax_register_ranges(side->mcax, ranges, RANGES, MCAX_READ, &region));
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    OK(mcax_deregister(region, patience_ms()));
    channel_barrier(side);
}

static void read_into_two_gpus(struct side *side)
{
    begin_with_four_gpus(side);
    struct buffer *first = buffer_on(side, 0, &device_memory, BLANK),
                  *second = buffer_on(side, 1, &device_memory, BLANK);
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:cuda_ipc");
    mcax_region_t *local = NULL;
    OK(mcax_register_ranges(side->mcax, (mcax_range_t[]){{first->data, SIZE}, {second->data, SIZE}}, 2, 0, &local));
    const mcax_span_t last_two = {0, (RANGES - 2) * (uint64_t)SIZE, 2 * SIZE};
    OK(mcax_read(&(mcax_batch_t){.local = local, .remote = remote, .spans = &last_two, .span_count = 1}, 1, NULL));
    EXPECT_EQUAL(SIZE, mock_count("bytes_between_gpus"));
    EXPECT_EQUAL(2, mock_count("cuIpcOpenMemHandle_v2"));
    EXPECT(has_pattern(first, TARGET_SEED) && has_pattern(second, TARGET_SEED));
    end_as_holder(side);
}

static void lose_region_during_second_import(struct side *side)
{
    begin_with_four_gpus(side);
    struct buffer *second = buffer_on(side, 1, &device_memory, BLANK);
    use_device(0);
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:cuda_ipc");
    CUstream stream;
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    mock_hold_stream(stream);
    mcax_region_t *local = NULL;
    OK(mcax_register_ranges(side->mcax, &(mcax_range_t){second->data, SIZE}, 1, 0, &local));
    const mcax_span_t all = {0, 0, SIZE};
    OK(mcax_read(&(mcax_batch_t){.local = local, .remote = remote, .spans = &all, .span_count = 1}, 1, side->done));
    EXPECT_SOON(mock_count("blocked") > 0);
    channel_barrier(side);
    EXPECT_STATUS(MCAX_REVOKED, await(side->done));
    mcax_detach(remote);
    mock_release();
    channel_barrier(side);
    EXPECT_EQUAL(2, mock_count("cuIpcOpenMemHandle_v2"));
    EXPECT_EQUAL(0, mock_count("imports"));
    EXPECT(has_pattern(second, BLANK));
}

/* ---- Within one process ---- */

enum { FROM_MALLOC, FROM_VMM };

static void copy_within_process(struct side *side)
{
    setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3", 1);
    require_mock();
    open_context(side, NULL);
    struct buffer *owned =
        buffer_on(side, 0, this_case->variant == FROM_VMM ? &vmm_memory : &device_memory, TARGET_SEED);
    struct buffer *near = buffer_on(side, 1, &device_memory, BLANK), *far = buffer_on(side, 2, &device_memory, BLANK);
    mcax_remote_t *remote = NULL;
    OK(mcax_attach(side->mcax, mcax_region_key(register_with_word(side, owned)), &remote, NULL));
    use_each_operation(side, remote, near);
    EXPECT_TEXT("self:mapped", mcax_remote_path(remote));
    EXPECT_EQUAL(4 * SIZE, mock_count("bytes_between_gpus"));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));

    use_each_operation(side, remote, far);
    EXPECT_TEXT("self:staged", mcax_remote_path(remote));
    EXPECT(strstr(mcax_remote_path_reason(remote), "GPU 2 has no peer access to GPU 0"));
    EXPECT_EQUAL(0, mock_count("bytes_through_host"));
    EXPECT(has_pattern(near, TARGET_SEED) && has_pattern(far, TARGET_SEED));
}

/* In round N, the Nth driver call of a get between two GPUs fails. */
static void fail_each_call_within_process(struct side *side)
{
    require_mock();
    struct buffer *owned =
        buffer_on(side, 0, this_case->variant == FROM_VMM ? &vmm_memory : &device_memory, TARGET_SEED);
    struct buffer *buffer = buffer_on(side, 1, &device_memory, BLANK);
    uint64_t nth = 0;
    for (bool was_injected = true; was_injected;) {
        set_failure_note("call %d", (int)++nth);
        fill(buffer, BLANK);
        const uint64_t objects = mock_count("objects"), faults = mock_count("faults");
        open_context(side, NULL);
        mcax_remote_t *remote = NULL;
        OK(mcax_attach(side->mcax, mcax_region_key(register_with_word(side, owned)), &remote, NULL));
        mock_fail(NULL, nth, CUDA_ERROR_UNKNOWN);
        const mcax_status_t status = mcax_get(remote, 0, buffer->data, SIZE, NULL);
        mock_fail(NULL, 0, CUDA_SUCCESS);
        close_context(side);
        was_injected = mock_count("faults") > faults;
        EXPECT(status == MCAX_OK ? has_pattern(buffer, TARGET_SEED) : was_injected);
        EXPECT_EQUAL(objects, mock_count("objects"));
        EXPECT_EQUAL(0, mock_count("bytes_through_host"));
    }
    EXPECT(nth > 10 && mock_count("cuDeviceCanAccessPeer") > 1);
}

/* ---- A btl that has no `import_gpu`, and so maps GPU memory for a GPU of its own choice ---- */

static const mcax_btl_ops_t *smcuda_ops;

/* Within one process, smcuda's import ends at once. */
static mcax_status_t attach_gpu_memory(void *endpoint, const void *ticket, size_t ticket_size, size_t size,
                                       mcax_btl_attachment_t *attachment)
{
    if (smcuda_ops->attach(endpoint, ticket, ticket_size, size, attachment) == MCAX_OK)
        return MCAX_OK;
    mcax_btl_import_t import = {.ticket = ticket, .ticket_size = ticket_size, .size = size};
    const mcax_status_t status = smcuda_ops->import_gpu(endpoint, &import);
    *attachment = import.attachment;
    return status;
}

/* Replaces smcuda, which an open context has loaded, by a copy whose table ends before `import_gpu`. */
static void add_attach_only_btl(void)
{
    static mcax_component_t component;
    static mcax_btl_ops_t ops;
    void *plugin = dlopen("mcax_btl_smcuda.so", RTLD_NOW | RTLD_NOLOAD);
    EXPECT(plugin);
    component = *(const mcax_component_t *)dlsym(plugin, "mcax_btl_smcuda_component");
    smcuda_ops = component.ops;
    ops = *smcuda_ops;
    ops.size = offsetof(mcax_btl_ops_t, import_gpu);
    ops.attach = attach_gpu_memory;
    component.ops = &ops;
    OK(mcax_add_component(&component));
}

static void copy_through_attach_only_btl(struct side *side)
{
    require_mock();
    open_context(side, NULL);
    add_attach_only_btl();
    close_context(side);
    struct side owner = *side;
    open_context(&owner, NULL);
    open_context(side, NULL);
    struct buffer *owned = buffer_on(side, 0, &device_memory, TARGET_SEED);
    struct buffer *buffers[] = {buffer_on(side, 0, &device_memory, BLANK), buffer_on(side, 1, &device_memory, BLANK)};
    mcax_remote_t *remote = NULL;
    OK(mcax_attach(side->mcax, mcax_region_key(register_with_word(&owner, owned)), &remote, NULL));
    OK(mcax_connect(owner.mcax, mcax_address(side->mcax), &owner.peer, NULL));

    for (size_t device = 0; device < COUNT_OF(buffers); device++) {
        use_each_operation(side, remote, buffers[device]);
        EXPECT_TEXT(device == 0 ? "smcuda:mapped" : "smcuda:staged", mcax_remote_path(remote));
        fill(buffers[device], BLANK);
        OK(mcax_send(owner.mcax, owner.peer, TAG, owned->data, SIZE, owner.done));
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, buffers[device]->data, SIZE, NULL, NULL));
        OK(await(owner.done));
        EXPECT(has_pattern(buffers[device], TARGET_SEED));
        EXPECT_EQUAL(device * 5 * SIZE, counter_of(side, "staged_bytes"));
        EXPECT_EQUAL(0, mock_count("bytes_through_host"));
    }
    close_context(&owner);
}

const struct test_case device_cases[] = {
    {"stray_context_on_owners_gpu_changes_nothing", "Copies run on the local buffer's GPU, with the kernel.",
     hold_with_stray_context, own_and_send, BARE | NO_GPU_INIT | THREADED, .variant = 0},
    {"stray_context_out_of_reach_changes_nothing",
     "The attach passes over a context that cannot reach the owner's GPU.", hold_with_stray_context, own_and_send,
     BARE | NO_GPU_INIT | THREADED, .variant = 2},
    {"each_gpu_imports_for_itself", "Each GPU imports a region once. One with no peer access stages, under that name.",
     hold_on_three_gpus, own_and_send, .flags = BARE | NO_GPU_INIT | THREADED},
    {"require_direct_refuses_gpu_out_of_reach", "require_direct refuses the buffers of a GPU that has no peer access.",
     hold_with_require_direct, own_and_send, BARE | NO_GPU_INIT | THREADED, .settings = {"require_direct=true"}},
    {"batch_reads_into_two_gpus", "Each range of a local region is copied by its own GPU.", read_into_two_gpus,
     own_many_ranges, .flags = BARE | NO_GPU_INIT | THREADED},
    {"revocation_during_second_import", "A batch that waits for its GPU's import fails, and nothing stays open.",
     lose_region_during_second_import, own_many_ranges, .flags = BARE | NO_GPU_INIT | THREADED},
    {"peer_access_within_process", "Two GPUs of one process get peer access, or else stage under that name.",
     copy_within_process, NULL, BARE | NO_GPU_INIT | THREADED, .variant = FROM_MALLOC},
    {"peer_access_to_vmm_within_process", "The same holds for memory from cuMemMap.", copy_within_process, NULL,
     BARE | NO_GPU_INIT | THREADED, .variant = FROM_VMM},
    {"driver_fails_in_peer_access", "Any failed driver call leads to an error or to staging, and leaks nothing.",
     fail_each_call_within_process, NULL, BARE | NO_GPU_INIT, .variant = FROM_MALLOC},
    {"driver_fails_in_peer_access_to_vmm", "The same holds for memory from cuMemMap.", fail_each_call_within_process,
     NULL, BARE | NO_GPU_INIT | THREADED, .variant = FROM_VMM},
    {"btl_without_import_gpu_serves_one_gpu", "Its mapping serves its own GPU. Any other stages, under that name.",
     copy_through_attach_only_btl, NULL, .flags = BARE | NO_GPU_INIT | THREADED},
    {0},
};
