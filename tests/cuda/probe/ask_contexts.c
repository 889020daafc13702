/* Loading, and what each call does before cuInit, without its context, after fork and at exit. */
#include "probe.h"

static void look_up(const char *name, const char *symbol, int version)
{
    void *found = NULL;
    CUdriverProcAddressQueryResult status;
    CUresult result = cu.GetProcAddress(symbol, &found, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status);
    answer(name, "%s, %s", result_text(result),
           !found                                    ? "null"
           : found == (void *)cu.MemcpyBatchAsync_v1 ? "the bare symbol"
           : found == (void *)cu.MemcpyBatchAsync_v2 ? "the _v2 symbol"
                                                     : "another address");
}

static void ask_symbols(void)
{
    int missing = 0;
#define REPORT(field, symbol, type) \
    if (!cu.field) {                \
        answer(symbol, "missing");  \
        missing++;                  \
    }
    DRIVER_CALLS(REPORT)
#undef REPORT
    answer("missing", "%d", missing);
    look_up("batch_at_12000", "cuMemcpyBatchAsync", 12000);
    look_up("batch_at_12080", "cuMemcpyBatchAsync", 12080);
    look_up("batch_at_13000", "cuMemcpyBatchAsync", 13000);
    look_up("batch_at_99000", "cuMemcpyBatchAsync", 99000);
    look_up("unknown_name", "cuNoSuchCall", 12000);
}

/* Made in the primary context, for try_every_call to use. All null before cuInit. */
static struct {
    CUdeviceptr memory, spare, imported;
    CUipcMemHandle unopened;
    CUevent event;
    char *pinned, *registered;
    struct spans spans;
} made;

static void make_everything(void)
{
    struct peer peer = start_with_peer();
    made.memory = new_device_memory(BLOCK, OLD);
    made.spare = new_device_memory(BLOCK, OLD);
    made.imported = open_handle(peer_export(peer, BLOCK, OLD).handle);
    made.unopened = peer_export(peer, BLOCK, OLD).handle;
    made.event = new_event(0);
    made.pinned = new_pinned_memory(BLOCK, OLD);
    made.registered = new_pageable_memory(BLOCK, OLD);
    MUST(cu.MemHostRegister(made.registered, BLOCK, CU_MEMHOSTREGISTER_PORTABLE));
    made.spans = new_spans(1);
    spans_add(&made.spans, made.memory, made.memory + KIB, KIB);
}

static void do_nothing(void *unused)
{
    (void)unused;
}

static void classify(const char *name, CUdeviceptr pointer)
{
    unsigned type = 99;
    CUresult result = cu.PointerGetAttributes(1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_MEMORY_TYPE},
                                              (void *[]){&type}, pointer);
    answer(name, type == 99 ? "%s, unwritten" : "%s, type %u", result_text(result), type);
}

#define TRY(call, ...) answer_result("cu" #call, cu.call(__VA_ARGS__))

static void try_every_call(void)
{
    char *pageable = new_pageable_memory(BLOCK, OLD);
    CUdeviceptr pointer;
    size_t size;

    TRY(DriverGetVersion, &(int){0});
    TRY(CtxGetCurrent, &(CUcontext){0});
    TRY(DeviceGetUuid, &(CUuuid){0}, device);
    TRY(DevicePrimaryCtxGetState, device, &(unsigned){0}, &(int){0});
    classify("cuPointerGetAttributes.host", address(pageable));
    classify("cuPointerGetAttributes.device", made.memory);
    TRY(PointerGetAttribute, &pointer, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, made.memory);
    TRY(PointerSetAttribute, &(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, made.memory);
    TRY(MemGetAddressRange, &pointer, &size, made.memory);
    TRY(MemGetInfo, &size, &(size_t){0});
    TRY(MemAlloc, &pointer, BLOCK);
    TRY(MemHostAlloc, &(void *){0}, BLOCK, CU_MEMHOSTALLOC_PORTABLE);
    TRY(MemHostRegister, pageable, BLOCK, CU_MEMHOSTREGISTER_PORTABLE);
    TRY(IpcGetMemHandle, &(CUipcMemHandle){0}, made.memory);
    TRY(IpcOpenMemHandle, &pointer, made.unopened, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    TRY(StreamCreate, &(CUstream){0}, CU_STREAM_NON_BLOCKING);
    TRY(EventCreate, &(CUevent){0}, CU_EVENT_DISABLE_TIMING);
    TRY(Memcpy, made.memory, made.memory + KIB, KIB);
    TRY(MemcpyAsync, made.memory, made.imported, KIB, stream);
    TRY(MemcpyDtoDAsync, made.memory, made.imported, KIB, stream);
    answer_result("cuMemcpyAsync.legacy_stream", cu.MemcpyAsync(made.memory, made.spare, KIB, CU_STREAM_LEGACY));
    answer_result("cuMemcpyBatchAsync", move_by_batch_v2(&made.spans, stream));
    answer_result("cuLaunchKernel", launch_spin(1, stream));
    TRY(LaunchHostFunc, stream, do_nothing, NULL);
    TRY(EventRecord, made.event, stream);
    answer_result("cuEventRecord.legacy_stream", cu.EventRecord(made.event, CU_STREAM_LEGACY));
    TRY(StreamWaitEvent, stream, made.event, 0);
    TRY(EventSynchronize, made.event);
    TRY(StreamSynchronize, stream);
    TRY(EventQuery, made.event);
    TRY(StreamQuery, stream);
    answer_result("cuCtxSynchronize", cu.CtxSynchronize());
    answer_result("cuModuleLoadData", load_kernels());
    TRY(IpcCloseMemHandle, made.imported);
    TRY(MemHostUnregister, made.registered);
    TRY(MemFreeHost, made.pinned);
    TRY(MemFree, made.spare);
    TRY(EventDestroy, made.event);
    TRY(StreamDestroy, stream);
}

static void errand_try_start(struct note *note)
{
    note->result = cu.Init(0);
}

static void errand_try_every_call(struct note *note)
{
    (void)note;
    try_every_call();
}

static void ask_before_init(void)
{
    try_every_call();
    answer_result("child_cuInit", peer_run(peer_fork(), errand_try_start, (struct note){0}).result);

    topic("after_cuInit");
    int active;
    MUST(cu.Init(0));
    classify("cuPointerGetAttributes.host", address(&active));
    MUST(cu.DevicePrimaryCtxGetState(0, &(unsigned){0}, &active));
    answer_whether("primary_active", active);
    answer_result("child_cuInit", peer_run(peer_fork(), errand_try_start, (struct note){0}).result);
}

static void ask_no_context(void)
{
    make_everything();
    MUST(load_kernels());
    MUST(cu.CtxSetCurrent(NULL));
    try_every_call();
}

static void ask_other_context(void)
{
    make_everything();
    MUST(load_kernels());
    MUST(cu.CtxCreate(&(CUcontext){0}, 0, device));
    try_every_call();
}

static void ask_after_fork(void)
{
    make_everything();
    MUST(load_kernels());
    struct peer child = peer_fork();
    answer_result("cuInit", peer_run(child, errand_try_start, (struct note){0}).result);
    peer_run(child, errand_try_every_call, (struct note){0});
    peer_kill(child);
    answer("parent_reads_import", "%s", text_at(made.imported));
}

static void ask_last_release(void)
{
    unsigned long long old_id, new_id;
    CUcontext again;

    make_everything();
    MUST(cu.CtxGetId(context, &old_id));
    MUST(cu.DevicePrimaryCtxRelease(device));
    classify("device_pointer", made.memory);
    classify("imported_pointer", made.imported);
    classify("registered_pointer", address(made.registered));
    TRY(CtxGetId, context, &new_id);
    TRY(MemAlloc, &(CUdeviceptr){0}, BLOCK);

    topic("retained_again");
    MUST(cu.DevicePrimaryCtxRetain(&again, device));
    MUST(cu.CtxGetId(again, &new_id));
    answer_whether("same_context_pointer", again == context);
    answer_whether("same_context_id", new_id == old_id);
    TRY(IpcCloseMemHandle, made.imported);
    answer_result("query_old_stream", cu.StreamQuery(stream));
}

static void query_after_driver(void)
{
    answer_result("handler_set_before_cuInit", cu.StreamQuery(stream));
}

static void query_before_driver(void)
{
    answer_result("handler_set_after_cuInit", cu.StreamQuery(stream));
}

static void ask_at_exit(void)
{
    atexit(query_after_driver);
    gpu_start();
    atexit(query_before_driver);
    exit(EXIT_SUCCESS);
}

const struct question context_questions[] = {
    {"symbols", .ask = ask_symbols},
    {"context.before_init", .ask = ask_before_init},
    {"context.none", .ask = ask_no_context},
    {"context.other", .ask = ask_other_context},
    {"context.after_fork", .ask = ask_after_fork},
    {"context.last_release", .ask = ask_last_release},
    {"context.at_exit", .ask = ask_at_exit},
    {0},
};
