/*
 * Questions about symbols and contexts: which symbols the driver has, and what each call returns before cuInit, with no
 * current context or another one, after fork, after the primary context's last release or its reset,
 * after cuCtxDestroy, and at exit.
 */
#include "probe.h"

#include <malloc.h>

static void answer_proc_address(const char *name, const char *symbol, int version)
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
    answer_proc_address("batch_at_12000", "cuMemcpyBatchAsync", 12000);
    answer_proc_address("batch_at_12080", "cuMemcpyBatchAsync", 12080);
    answer_proc_address("batch_at_13000", "cuMemcpyBatchAsync", 13000);
    answer_proc_address("batch_at_99000", "cuMemcpyBatchAsync", 99000);
    answer_proc_address("unknown_name", "cuNoSuchCall", 12000);
}

/* Objects in the primary context, which try_every_call passes to the driver. All are null before cuInit. */
static struct {
    CUdeviceptr memory, spare, imported;
    CUipcMemHandle unopened;
    CUevent event;
    char *pinned, *registered;
    struct spans spans;
} objects;

static void create_objects(void)
{
    struct peer peer = start_with_peer();
    objects.memory = new_device_memory(BLOCK, OLD);
    objects.spare = new_device_memory(BLOCK, OLD);
    objects.imported = open_handle(peer_export(peer, BLOCK, OLD).handle);
    objects.unopened = peer_export(peer, BLOCK, OLD).handle;
    objects.event = new_event(0);
    objects.pinned = new_pinned_memory(BLOCK, OLD);
    objects.registered = new_pageable_memory(BLOCK, OLD);
    MUST(cu.MemHostRegister(objects.registered, BLOCK, CU_MEMHOSTREGISTER_PORTABLE));
    objects.spans = new_spans(1);
    spans_add(&objects.spans, objects.memory, objects.memory + KIB, KIB);
}

static void do_nothing(void *unused)
{
    (void)unused;
}

static void answer_memory_type(const char *name, CUdeviceptr pointer)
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
    answer_memory_type("cuPointerGetAttributes.host", address(pageable));
    answer_memory_type("cuPointerGetAttributes.device", objects.memory);
    TRY(PointerGetAttribute, &pointer, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, objects.memory);
    TRY(PointerSetAttribute, &(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, objects.memory);
    TRY(MemGetAddressRange, &pointer, &size, objects.memory);
    TRY(MemGetInfo, &size, &(size_t){0});
    TRY(MemAlloc, &pointer, BLOCK);
    TRY(MemHostAlloc, &(void *){0}, BLOCK, CU_MEMHOSTALLOC_PORTABLE);
    TRY(MemHostRegister, pageable, BLOCK, CU_MEMHOSTREGISTER_PORTABLE);
    TRY(IpcGetMemHandle, &(CUipcMemHandle){0}, objects.memory);
    TRY(IpcOpenMemHandle, &pointer, objects.unopened, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    TRY(StreamCreate, &(CUstream){0}, CU_STREAM_NON_BLOCKING);
    TRY(EventCreate, &(CUevent){0}, CU_EVENT_DISABLE_TIMING);
    TRY(Memcpy, objects.memory, objects.memory + KIB, KIB);
    TRY(MemcpyAsync, objects.memory, objects.imported, KIB, stream);
    TRY(MemcpyDtoDAsync, objects.memory, objects.imported, KIB, stream);
    answer_result("cuMemcpyAsync.legacy_stream", cu.MemcpyAsync(objects.memory, objects.spare, KIB, CU_STREAM_LEGACY));
    answer_result("cuMemcpyBatchAsync", copy_by_batch_v2(&objects.spans, stream));
    answer_result("cuLaunchKernel", launch_spin(1, stream));
    TRY(LaunchHostFunc, stream, do_nothing, NULL);
    TRY(EventRecord, objects.event, stream);
    answer_result("cuEventRecord.legacy_stream", cu.EventRecord(objects.event, CU_STREAM_LEGACY));
    TRY(StreamWaitEvent, stream, objects.event, 0);
    TRY(EventSynchronize, objects.event);
    TRY(StreamSynchronize, stream);
    TRY(EventQuery, objects.event);
    TRY(StreamQuery, stream);
    answer_result("cuCtxSynchronize", cu.CtxSynchronize());
    answer_result("cuModuleLoadData", load_kernels());
    TRY(IpcCloseMemHandle, objects.imported);
    TRY(MemHostUnregister, objects.registered);
    TRY(MemFreeHost, objects.pinned);
    TRY(MemFree, objects.spare);
    TRY(EventDestroy, objects.event);
    TRY(StreamDestroy, stream);
}

static void rpc_try_init(struct rpc_args *args)
{
    args->result = cu.Init(0);
}

static void rpc_try_every_call(struct rpc_args *args)
{
    (void)args;
    try_every_call();
}

static void ask_before_init(void)
{
    try_every_call();
    answer_result("child_cuInit", peer_call(peer_fork(), rpc_try_init, (struct rpc_args){0}).result);

    set_topic("after_cuInit");
    int active;
    MUST(cu.Init(0));
    answer_memory_type("cuPointerGetAttributes.host", address(&active));
    MUST(cu.DevicePrimaryCtxGetState(0, &(unsigned){0}, &active));
    answer_whether("primary_active", active);
    answer_result("child_cuInit", peer_call(peer_fork(), rpc_try_init, (struct rpc_args){0}).result);
}

static void ask_no_context(void)
{
    create_objects();
    MUST(load_kernels());
    MUST(cu.CtxSetCurrent(NULL));
    try_every_call();
}

static void ask_other_context(void)
{
    create_objects();
    MUST(load_kernels());
    MUST(cu.CtxCreate(&(CUcontext){0}, 0, device));
    try_every_call();
}

static void ask_after_fork(void)
{
    create_objects();
    MUST(load_kernels());
    struct peer child = peer_fork();
    answer_result("cuInit", peer_call(child, rpc_try_init, (struct rpc_args){0}).result);
    peer_call(child, rpc_try_every_call, (struct rpc_args){0});
    peer_kill(child);
    answer("parent_reads_import", "%s", byte_name_at(objects.imported));
}

static void ask_last_release(void)
{
    unsigned long long old_id, new_id;
    CUcontext again;

    create_objects();
    MUST(cu.CtxGetId(context, &old_id));
    MUST(cu.DevicePrimaryCtxRelease(device));
    answer_memory_type("device_pointer", objects.memory);
    answer_memory_type("imported_pointer", objects.imported);
    answer_memory_type("registered_pointer", address(objects.registered));
    TRY(CtxGetId, context, &new_id);
    TRY(MemAlloc, &(CUdeviceptr){0}, BLOCK);

    set_topic("retained_again");
    MUST(cu.DevicePrimaryCtxRetain(&again, device));
    MUST(cu.CtxGetId(again, &new_id));
    answer_whether("same_context_pointer", again == context);
    answer_whether("same_context_id", new_id == old_id);
    TRY(IpcCloseMemHandle, objects.imported);
    answer_result("query_old_stream", cu.StreamQuery(stream));
}

static void ask_reset(void)
{
    unsigned long long old_id, new_id;
    int active;
    gpu_start();
    MUST(cu.CtxGetId(context, &old_id));
    MUST(cu.DevicePrimaryCtxReset(device));
    MUST(cu.DevicePrimaryCtxGetState(device, &(unsigned){0}, &active));
    answer_whether("primary_active", active);
    TRY(CtxGetId, context, &new_id);
    MUST(cu.DevicePrimaryCtxRetain(&(CUcontext){0}, device));
    MUST(cu.CtxGetId(context, &new_id));
    answer_whether("same_context_id_when_retained_again", new_id == old_id);
}

/* cuda.h calls these uses undefined. Freed memory is overwritten here, so that a use after free is likely to crash. */
static void ask_destroyed(void)
{
    CUcontext destroyed, next;
    unsigned long long id;
    mallopt(M_PERTURB, 0xa5);
    gpu_start();
    MUST(cu.CtxCreate(&destroyed, 0, device));
    MUST(cu.CtxDestroy(destroyed));
    TRY(CtxGetId, destroyed, &id);
    TRY(CtxPushCurrent, destroyed);
    MUST(cu.CtxCreate(&next, 0, device));
    answer_whether("handle_reused", next == destroyed);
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
    {"context.reset", .ask = ask_reset},
    {"context.destroyed", .ask = ask_destroyed},
    {"context.at_exit", .ask = ask_at_exit},
    {0},
};
