/*
 * Questions about two GPUs. The exporter's memory is on GPU 0. This process has its buffer on GPU 1, and a stray
 * context on GPU 0, as a library that forgets to choose a device leaves behind. With one GPU, each question only says
 * so.
 */
#include "probe.h"

/* A copy through the host shows only in its speed, so the copies are large. */
#define COPY_SIZE (getenv("PROBE_SMALL") ? 4 * MIB : 256 * MIB)

static CUcontext stray;
static CUstream stray_stream;

/* Returns the exporter, and leaves GPU 1's context current. */
static struct peer start_on_second_gpu(void)
{
    struct peer peer = start_with_peer();
    int count, can_access;
    MUST(cu.DeviceGetCount(&count));
    answer("gpus", "%s", count < 2 ? "one" : "several");
    if (count < 2)
        _exit(EXIT_SUCCESS);
    stray = context;
    stray_stream = stream;
    gpu_start_on(1);
    MUST(cu.DeviceCanAccessPeer(&can_access, device, 0));
    answer_whether("can_access", can_access);
    return peer;
}

/* Copies in the context `runner` and its stream `on`. The first copy warms up, and the second is timed. */
static void answer_copy(const char *name, CUcontext runner, CUstream on, CUdeviceptr local, CUdeviceptr source)
{
    fill(local, COPY_SIZE, BLANK);
    MUST(cu.CtxSetCurrent(runner));
    CUresult result = CUDA_SUCCESS;
    double took_us = 0;
    for (int round = 0; round < 2 && result == CUDA_SUCCESS; round++) {
        double start = now_us();
        result = cu.MemcpyDtoDAsync(local, source, COPY_SIZE, on);
        result = result == CUDA_SUCCESS ? cu.StreamSynchronize(on) : result;
        took_us = now_us() - start;
    }
    MUST(cu.CtxSetCurrent(context));
    set_topic("%s", name);
    answer("gives", "%s", result == CUDA_SUCCESS ? byte_name_at(local + COPY_SIZE - 1) : result_text(result));
    if (result == CUDA_SUCCESS)
        answer("time", "%.1f GB/s", (double)COPY_SIZE / took_us / 1e3);
    clear_topic();
}

/* A fault makes every later call fail, so this is the last step of a question. */
static void answer_kernel_reads(CUdeviceptr local, CUdeviceptr source)
{
    MUST(load_kernels());
    fill(local, KIB, BLANK);
    struct spans spans = new_spans(1);
    spans_add(&spans, local, source, KIB);
    MUST(copy_by_kernel(&spans, stream));
    CUresult result = cu.StreamSynchronize(stream);
    answer("kernel_reads", "%s", result == CUDA_SUCCESS ? byte_name_at(local) : result_text(result));
}

static CUdeviceptr open_in_stray_context(CUipcMemHandle handle)
{
    MUST(cu.CtxSetCurrent(stray));
    CUdeviceptr imported = open_handle(handle);
    MUST(cu.CtxSetCurrent(context));
    return imported;
}

static void ask_import_in_stray_context(void)
{
    struct peer peer = start_on_second_gpu();
    CUdeviceptr local = new_device_memory(COPY_SIZE, BLANK);
    CUdeviceptr imported = open_in_stray_context(peer_export(peer, COPY_SIZE, OLD).handle);

    answer_copy("copy_in_stray", stray, stray_stream, local, imported);
    answer_copy("copy_in_local", context, stream, local, imported);
    answer_result("enable_access_to_stray", cu.CtxEnablePeerAccess(stray, 0));
    answer_copy("copy_in_local_with_access", context, stream, local, imported);
    answer_kernel_reads(local, imported);
}

static void ask_import_in_local_context(void)
{
    struct peer peer = start_on_second_gpu();
    CUdeviceptr local = new_device_memory(COPY_SIZE, BLANK), imported;
    CUipcMemHandle handle = peer_export(peer, COPY_SIZE, OLD).handle;
    CUdeviceptr in_stray = open_in_stray_context(handle);
    if (answer_result("open_on_both_gpus", try_open(&imported, handle)) != CUDA_SUCCESS)
        return;

    answer_whether("same_address", imported == in_stray);
    answer_copy("copy_in_local", context, stream, local, imported);
    answer_result("enable_access_after_open", cu.CtxEnablePeerAccess(stray, 0));
    answer_kernel_reads(local, imported);
}

static void ask_within_process(void)
{
    start_on_second_gpu();
    CUdeviceptr local = new_device_memory(COPY_SIZE, BLANK), source;
    MUST(cu.CtxSetCurrent(stray));
    MUST(cu.MemAlloc(&source, COPY_SIZE));
    MUST(cu.MemsetD8Async(source, OLD, COPY_SIZE, stray_stream));
    MUST(cu.StreamSynchronize(stray_stream));
    MUST(cu.CtxSetCurrent(context));

    answer_copy("without_access", context, stream, local, source);
    MUST(load_kernels());
    stall_in_kernel(stream);
    answer_waited("enable_access", cu.CtxEnablePeerAccess(stray, 0));
    answer_result("enable_access_again", cu.CtxEnablePeerAccess(stray, 0));
    answer_copy("with_access", context, stream, local, source);
    answer_copy("with_access_the_other_way", stray, stray_stream, local, source);
    answer_kernel_reads(local, source);
}

const struct question peer_questions[] = {
    {"peers.import_in_stray_context", .ask = ask_import_in_stray_context},
    {"peers.import_in_local_context", .ask = ask_import_in_local_context},
    {"peers.within_process", .ask = ask_within_process},
    {0},
};
