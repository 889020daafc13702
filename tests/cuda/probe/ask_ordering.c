/*
 * Questions about ordering: which calls wait for pending work, how events and host functions behave, and what still
 * works after a kernel fault.
 */
#include "probe.h"

#include <pthread.h>
#include <stdatomic.h>

/*
 * Asks which calls wait for a stalled stream. Only the first close and the exporter's free at the end concern memory
 * that the stalled work uses.
 */
static void try_calls_during_stall(void (*start_stall)(CUstream))
{
    struct peer peer = start_with_peer();
    MUST(load_kernels());
    struct rpc_args exported = peer_export(peer, BLOCK, OLD);
    CUdeviceptr local = new_device_memory(BLOCK, BLANK), imported = open_handle(exported.handle), spare;
    void *pageable = new_pageable_memory(MIB, OLD), *pinned;
    CUstream other = new_stream();

#define BEHIND(name, call) (start_stall(stream), answer_waited(name, call))
    start_stall(stream);
    MUST(cu.MemcpyAsync(local, imported, BLOCK, stream));
    answer_waited("close_under_a_copy", cu.IpcCloseMemHandle(imported));
    answer("that_copy_gives", "%s", byte_name_at(local + BLOCK - 1));
    BEHIND("open", try_open(&imported, exported.handle));
    open_handle(exported.handle);
    BEHIND("close_not_last", cu.IpcCloseMemHandle(imported));
    BEHIND("close_last", cu.IpcCloseMemHandle(imported));
    BEHIND("alloc", cu.MemAlloc(&spare, BLOCK));
    BEHIND("export", cu.IpcGetMemHandle(&(CUipcMemHandle){0}, spare));
    BEHIND("free", cu.MemFree(spare));
    BEHIND("host_alloc", cu.MemHostAlloc(&pinned, BLOCK, 0));
    BEHIND("host_free", cu.MemFreeHost(pinned));
    BEHIND("register", cu.MemHostRegister(pageable, MIB, 0));
    BEHIND("unregister", cu.MemHostUnregister(pageable));
    BEHIND("stream_create", cu.StreamCreate(&(CUstream){0}, CU_STREAM_NON_BLOCKING));
    BEHIND("load_kernels", load_kernels());
    start_stall(other);
    answer_waited("destroy_busy_stream", cu.StreamDestroy(other));

    imported = open_handle(exported.handle);
    fill(local, BLOCK, BLANK);
    start_stall(stream);
    MUST(cu.MemcpyAsync(local, imported, BLOCK, stream));
    answer_waited("exporters_free_under_a_copy", peer_call(peer, rpc_free, exported).result);
    answer("that_copy_then_gives", "%s", byte_name_at(local + BLOCK - 1));
#undef BEHIND
}

static void ask_behind_kernel(void)
{
    try_calls_during_stall(stall_in_kernel);
}

static void ask_behind_host_function(void)
{
    try_calls_during_stall(stall);
}

static void *close_import(void *imported)
{
    MUST(cu.CtxSetCurrent(context));
    MUST(cu.IpcCloseMemHandle(*(CUdeviceptr *)imported));
    return NULL;
}

/*
 * Asks whether a cuIpcCloseMemHandle that is waiting in one thread blocks other threads' calls. This uses the clock
 * instead of answer_waited, whose cuEventQuery might itself be blocked.
 */
static void ask_beside_close(void)
{
    static const char *const names[] = {"classify", "query_stream", "copy", "launch"};
    struct peer peer = start_with_peer();
    MUST(load_kernels());
    CUipcMemHandle handle = peer_export(peer, BLOCK, OLD).handle;
    CUdeviceptr local = new_device_memory(BLOCK, BLANK);
    CUstream busy = new_stream();

    for (size_t call = 0; call < COUNT(names); call++) {
        CUdeviceptr imported = open_handle(handle);
        pthread_t closer;
        stall_in_kernel(busy);
        MUST_BE_TRUE(pthread_create(&closer, NULL, close_import, &imported) == 0);
        usleep(STALL_US / 5);
        double start = now_us();
        MUST(call == 0   ? cu.PointerGetAttribute(&(unsigned){0}, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, local)
             : call == 1 ? cu.StreamQuery(stream)
             : call == 2 ? cu.MemcpyAsync(local, local + KIB, KIB, stream)
                         : launch_spin(1, stream));
        answer(names[call], "%s", 2 * (now_us() - start) > STALL_US ? "waits" : "returns early");
        pthread_join(closer, NULL);
        MUST(cu.CtxSynchronize());
    }
}

static void pageable_copies(const char *name, CUdeviceptr memory, char *pageable, size_t size)
{
    set_topic("%s.%zuk", name, size / KIB);
    memset(pageable, OLD, size);
    stall(stream);
    CUresult result = cu.MemcpyAsync(memory, address(pageable), size, stream);
    pageable[size - 1] = NEW;
    answer_waited("htod", result);
    answer_whether("htod_source_read_by_return", byte_at(memory + size - 1) == OLD);
    stall(stream);
    answer_waited("dtoh", cu.MemcpyAsync(address(pageable), memory, size, stream));
}

static void ask_async_copies(void)
{
    static const size_t sizes[] = {4 * KIB, 256 * KIB, MIB, 16 * MIB};
    struct peer peer = start_with_peer();
    CUdeviceptr local = new_device_memory(16 * MIB, BLANK);
    CUdeviceptr imported = open_handle(peer_export(peer, 16 * MIB, BLANK).handle);
    char *pageable = new_pageable_memory(16 * MIB, OLD), *pinned = new_pinned_memory(2 * MIB, OLD);

    for (size_t i = 0; i < COUNT(sizes); i++) {
        pageable_copies("pageable.local", local, pageable, sizes[i]);
        pageable_copies("pageable.imported", imported, pageable, sizes[i]);
    }
    set_topic("pinned");
    stall(stream);
    CUresult result = cu.MemcpyAsync(imported, address(pinned), 64, stream);
    pinned[0] = NEW;
    answer_waited("htod_imported", result);
    answer_whether("htod_source_read_by_return", byte_at(imported) == OLD);
    stall(stream);
    answer_waited("dtoh_imported", cu.MemcpyAsync(address(pinned), imported, MIB, stream));
    stall(stream);
    answer_waited("htoh", cu.MemcpyAsync(address(pinned), address(pinned + MIB), MIB, stream));

    clear_topic();
    stall(new_stream());
    answer_waited("pageable_dtoh_beside_busy_stream", copy_and_wait(address(pageable), local, MIB));
}

static void ask_synchronous_copies(void)
{
    gpu_start();
    CUdeviceptr local = new_device_memory(BLOCK, OLD);
    char *pageable = new_pageable_memory(KIB, OLD);

    stall(CU_STREAM_LEGACY);
    answer_waited("dtod", cu.Memcpy(local, local + KIB, KIB));
    stall(CU_STREAM_LEGACY);
    answer_waited("pageable_htod", cu.Memcpy(local, address(pageable), KIB));
    stall(CU_STREAM_LEGACY);
    answer_waited("non_blocking_stream_beside_legacy", copy_and_wait(local, local + KIB, KIB));
    MUST(cu.PointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, local));
    stall(CU_STREAM_LEGACY);
    answer_waited("dtod_with_sync_memops", cu.Memcpy(local, local + KIB, KIB));
    stall(stream);
    answer_waited("async_dtod_with_sync_memops", cu.MemcpyAsync(local, local + KIB, KIB, stream));
}

static void rpc_write_after_stall(struct rpc_args *args)
{
    CUevent event = new_event(CU_EVENT_INTERPROCESS);
    MUST(cu.IpcGetEventHandle(&args->event, event));
    stall(stream);
    MUST(cu.MemsetD8Async(args->pointer, NEW, args->size, stream));
    MUST(cu.EventRecord(event, stream));
}

static void ask_events(void)
{
    struct peer peer = start_with_peer();
    CUevent event = new_event(0), theirs;
    CUstream idle = new_stream(), waiter = new_stream();

    answer_result("query_unrecorded", cu.EventQuery(event));
    stall(stream);
    MUST(cu.EventRecord(event, stream));
    answer_result("query_pending", cu.EventQuery(event));
    MUST(cu.EventRecord(event, idle));
    answer_waited("synchronize_after_second_record", cu.EventSynchronize(event));
    stall(stream);
    MUST(cu.EventRecord(event, stream));
    MUST(cu.StreamWaitEvent(waiter, event, 0));
    MUST(cu.EventRecord(event, idle));
    answer_waited("stream_waiting_on_first_record", cu.StreamSynchronize(waiter));
    answer_result("export_without_flag", cu.IpcGetEventHandle(&(CUipcEventHandle){0}, event));
    stall(stream);
    MUST(cu.EventRecord(event, stream));
    answer_waited("destroy_pending", cu.EventDestroy(event));

    set_topic("ipc");
    struct rpc_args exported = peer_export(peer, BLOCK, OLD);
    CUdeviceptr imported = open_handle(exported.handle);
    MUST(cu.IpcOpenEventHandle(&theirs, peer_call(peer, rpc_write_after_stall, exported).event));
    answer_result("query_pending", cu.EventQuery(theirs));
    answer("read_without_waiting", "%s", byte_name_at(imported));
    MUST(cu.StreamWaitEvent(stream, theirs, 0));
    answer("read_after_waiting", "%s", byte_name_at(imported));
    peer_kill(peer);
    answer_result("query_after_exporter_death", cu.EventQuery(theirs));
    answer_result("destroy_after_exporter_death", cu.EventDestroy(theirs));
}

struct callback {
    const char *pinned;
    pthread_t thread;
    char saw;
    CUresult query, alloc;
    atomic_bool ran;
};

static void record_callback(void *argument)
{
    struct callback *callback = argument;
    callback->thread = pthread_self();
    callback->saw = *callback->pinned;
    callback->ran = true;
}

static void call_driver(void *argument)
{
    struct callback *callback = argument;
    callback->query = cu.StreamQuery(stream);
    callback->alloc = cu.MemAlloc(&(CUdeviceptr){0}, BLOCK);
}

static void ask_host_functions(void)
{
    gpu_start();
    struct callback callback = {.pinned = new_pinned_memory(MIB, OLD)};

    MUST(cu.MemcpyAsync(address(callback.pinned), new_device_memory(MIB, NEW), MIB, stream));
    MUST(cu.LaunchHostFunc(stream, record_callback, &callback));
    usleep(STALL_US);
    answer_whether("runs_without_further_calls", callback.ran);
    sync_stream();
    answer_whether("runs_on_callers_thread", pthread_equal(callback.thread, pthread_self()));
    answer_whether("sees_earlier_copy", callback.saw == NEW);

    CUstream other = new_stream();
    stall(other);
    usleep(STALL_US / 5);
    MUST(cu.LaunchHostFunc(stream, record_callback, &callback));
    sync_stream();
    usleep(STALL_US / 5); /* if the stall's host function has returned, let its event complete too */
    answer_waited("beside_another_streams_function", CUDA_SUCCESS);

    MUST(cu.LaunchHostFunc(stream, call_driver, &callback));
    sync_stream();
    answer_result("cuStreamQuery_inside", callback.query);
    answer_result("cuMemAlloc_inside", callback.alloc);
}

static void ask_kernel_fault(void)
{
    struct peer peer = start_with_peer();
    MUST(load_kernels());
    struct rpc_args exported = peer_export(peer, BLOCK, OLD);
    CUdeviceptr imported = open_handle(exported.handle);
    struct callback callback = {.pinned = new_pinned_memory(1, OLD)};
    CUevent event = new_event(0);
    struct spans spans = new_spans(1);
    spans_add(&spans, imported, 0, 1);

    MUST(launch_spin(STALL_US / 5, stream)); /* so that the rest is queued before the fault */
    answer_result("launch", copy_by_kernel(&spans, stream));
    MUST(cu.LaunchHostFunc(stream, record_callback, &callback));
    MUST(cu.EventRecord(event, stream));
    answer_result("synchronize", cu.StreamSynchronize(stream));
    answer_result("query_event", cu.EventQuery(event));
    usleep(STALL_US);
    answer_whether("later_host_function_ran", callback.ran);
    answer_result("classify", cu.PointerGetAttribute(&(unsigned){0}, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, imported));
    answer_result("alloc", cu.MemAlloc(&(CUdeviceptr){0}, BLOCK));
    answer_result("close", cu.IpcCloseMemHandle(imported));
    answer_whether("exporter_unharmed", peer_call(peer, rpc_read, exported).value == OLD);
}

const struct question ordering_questions[] = {
    {"order.behind_kernel", .ask = ask_behind_kernel},
    {"order.behind_host_function", .ask = ask_behind_host_function},
    {"order.beside_waiting_close", .ask = ask_beside_close},
    {"order.async_copy", .ask = ask_async_copies},
    {"order.sync_copy", .ask = ask_synchronous_copies},
    {"order.event", .ask = ask_events},
    {"order.host_function", .ask = ask_host_functions},
    {"order.kernel_fault", .ask = ask_kernel_fault},
    {0},
};
