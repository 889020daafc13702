/*
 * Questions about cost. The answers are medians of wall-clock time. A copy is timed from the call until the host knows
 * that it is complete.
 */
#include "probe.h"

#include <math.h>
#include <semaphore.h>

enum { MAX_ROUNDS = 201, PAGES = 10000 };

struct samples {
    size_t count;
    double us[MAX_ROUNDS];
};

#define SAMPLE(samples, work)                                \
    do {                                                     \
        double start_ = now_us();                            \
        work;                                                \
        (samples).us[(samples).count++] = now_us() - start_; \
    } while (0)

/* Prints the median time of one run of `work`. Each sample times `repeats` runs, which amortises reading the clock. */
#define TIME(name, rounds, repeats, work)                                    \
    do {                                                                     \
        struct samples samples_ = {0};                                       \
        while (samples_.count < (rounds))                                    \
            SAMPLE(                                                          \
                samples_, for (int i_ = 0; i_ < (repeats); i_++) { work; }); \
        answer(name, "%.3f us", median(&samples_) / (repeats));              \
    } while (0)

static int ascending(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(struct samples *samples)
{
    qsort(samples->us, samples->count, sizeof samples->us[0], ascending);
    return samples->us[samples->count / 2];
}

static void answer_median(const char *name, struct samples *samples)
{
    answer(name, "%.1f us", median(samples));
}

static void ask_start(void)
{
    setenv("CUDA_CACHE_DISABLE", "1", 1);
    TIME("cuInit", 1, 1, MUST(cu.Init(0)));
    TIME("primary_context", 1, 1, gpu_start());
    TIME("first_jit_and_load", 1, 1, MUST(load_kernels()));
    TIME("first_launch", 1, 1, MUST(launch_spin(0, stream)); sync_stream());
    TIME("later_jit_and_load", 3, 1, MUST(load_kernels()));
}

static CUresult query_pointer(CUdeviceptr pointer)
{
    CUpointer_attribute codes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_CONTEXT,          CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    };
    uint64_t values[COUNT(codes)];
    void *outputs[] = {values, values + 1, values + 2, values + 3, values + 4, values + 5};
    return cu.PointerGetAttributes(COUNT(codes), codes, outputs, pointer);
}

static void poll_event(CUevent event)
{
    MUST(cu.EventRecord(event, stream));
    while (cu.EventQuery(event) == CUDA_ERROR_NOT_READY)
        continue;
}

static void post_semaphore(void *semaphore)
{
    sem_post(semaphore);
}

static void sleep_until_done(sem_t *semaphore)
{
    MUST(cu.LaunchHostFunc(stream, post_semaphore, semaphore));
    MUST_BE_TRUE(sem_wait(semaphore) == 0);
}

static void ask_calls(void)
{
    char *pageable = new_pageable_memory(8 * MIB, OLD);
    TIME("classify_before_cuInit", 21, 1000, query_pointer(address(pageable)));
    gpu_start();
    CUdeviceptr local = new_device_memory(BLOCK, OLD);
    void *pinned = new_pinned_memory(MIB, OLD), *spare;
    CUevent event = new_event(0), blocking = new_event(CU_EVENT_BLOCKING_SYNC);
    sem_t done;
    sem_init(&done, 0, 0);

    TIME("classify_host", 21, 1000, MUST(query_pointer(address(pageable))));
    TIME("classify_device", 21, 1000, MUST(query_pointer(local)));
    TIME("push_and_pop", 21, 1000, MUST(cu.CtxPushCurrent(context)); MUST(cu.CtxPopCurrent(&(CUcontext){0})));
    TIME("stream_create", 21, 1, new_stream());
    TIME("event_create", 21, 10, new_event(0));
    TIME("event_record", 21, 10, MUST(cu.EventRecord(event, stream)));
    sync_stream();
    TIME("event_query_complete", 21, 100, MUST(cu.EventQuery(event)));
    TIME("event_record_and_poll", 201, 1, poll_event(event));
    stall(stream);
    TIME("event_query_pending", 21, 100, is_stall_over());
    sync_stream();
    TIME("pinned_alloc_and_free_8m", 5, 1, MUST(cu.MemHostAlloc(&spare, 8 * MIB, 0)); MUST(cu.MemFreeHost(spare)));
    TIME("register_and_unregister_8m", 5, 1, MUST(cu.MemHostRegister(pageable, 8 * MIB, 0));
         MUST(cu.MemHostUnregister(pageable)));

    set_topic("copy_64");
#define COPY MUST(cu.MemcpyAsync(local, local + KIB, 64, stream))
    TIME("dtod_call", 21, 10, COPY);
    sync_stream();
    TIME("dtod_synchronize", 201, 1, COPY; sync_stream());
    TIME("dtod_poll_event", 201, 1, COPY; poll_event(event));
    TIME("dtod_blocking_event", 201, 1, COPY; MUST(cu.EventRecord(blocking, stream));
         MUST(cu.EventSynchronize(blocking)));
    TIME("dtod_host_function", 201, 1, COPY; sleep_until_done(&done));
#undef COPY
    TIME("htod_pinned", 201, 1, MUST(copy_and_wait(local, address(pinned), 64)));
    TIME("dtoh_pinned", 201, 1, MUST(copy_and_wait(address(pinned), local, 64)));
    TIME("htod_pageable", 201, 1, MUST(copy_and_wait(local, address(pageable), 64)));
    TIME("dtoh_pageable", 201, 1, MUST(copy_and_wait(address(pageable), local, 64)));
}

static void time_handles(struct peer peer, size_t size)
{
    struct samples exports = {0}, repeats = {0}, opens = {0}, reopens = {0}, closes = {0};
    CUipcMemHandle handle;

    set_topic("%zuk", size / KIB);
    for (int round = 0; round < 11; round++) {
        CUdeviceptr pointer = new_device_memory(size, OLD);
        SAMPLE(exports, MUST(cu.IpcGetMemHandle(&handle, pointer)));
        SAMPLE(repeats, MUST(cu.IpcGetMemHandle(&handle, pointer)));
        MUST(cu.MemFree(pointer));

        struct rpc_args exported = peer_export(peer, size, OLD);
        SAMPLE(opens, pointer = open_handle(exported.handle));
        SAMPLE(reopens, open_handle(exported.handle));
        MUST(cu.IpcCloseMemHandle(pointer));
        SAMPLE(closes, MUST(cu.IpcCloseMemHandle(pointer)));
        MUST(peer_call(peer, rpc_free, exported).result);
    }
    answer_median("export", &exports);
    answer_median("export_again", &repeats);
    answer_median("open", &opens);
    answer_median("open_again", &reopens);
    answer_median("close", &closes);
}

static void ask_handles(void)
{
    struct peer peer = start_with_peer();
    time_handles(peer, 4 * KIB);
    time_handles(peer, BLOCK);
    time_handles(peer, 256 * MIB);
    time_handles(peer, 4 * GIB);
}

static void time_pieces(const char *name, CUdeviceptr to, CUdeviceptr from, size_t total, size_t piece)
{
    struct samples samples = {0};
    while (samples.count < 9)
        SAMPLE(samples,
               for (size_t at = 0; at < total; at += piece) MUST(cu.MemcpyAsync(to + at, from + at, piece, stream));
               sync_stream());
    double us = median(&samples);
    answer(name, "%.1f us, %.1f GB/s", us, (double)total / us / 1e3);
}

static void ask_bandwidth(void)
{
    const size_t whole = 256 * MIB, staged = 32 * MIB;
    struct peer peer = start_with_peer();
    CUdeviceptr local = new_device_memory(whole, OLD), other = new_device_memory(whole, OLD);
    CUdeviceptr imported = open_handle(peer_export(peer, whole, OLD).handle);
    CUdeviceptr pinned = address(new_pinned_memory(staged, OLD)), pageable = address(new_pageable_memory(staged, OLD));

    set_topic("256m");
    time_pieces("local", local, other, whole, whole);
    time_pieces("from_imported", local, imported, whole, whole);
    time_pieces("to_imported", imported, local, whole, whole);
    for (size_t piece = 16 * KIB; piece <= 16 * MIB; piece *= 4) {
        set_topic("32m_pinned_by_%zuk", piece / KIB);
        time_pieces("htod", local, pinned, staged, piece);
        time_pieces("dtoh", pinned, local, staged, piece);
    }
    set_topic("32m_pageable");
    time_pieces("htod", local, pageable, staged, staged);
    time_pieces("dtoh", pageable, local, staged, staged);
}

static void copy_spans_and_wait(copy_method_fn *method, const struct spans *spans)
{
    MUST(method(spans, stream));
    sync_stream();
}

/* Returns the median time in microseconds, or NAN if the driver refuses this method of copying. */
static double time_method(copy_method_fn *method, const struct spans *spans)
{
    struct samples samples = {0};
    if (method(spans, stream) != CUDA_SUCCESS)
        return NAN;
    sync_stream();
    while (samples.count < (spans->count == PAGES ? 5 : 31))
        SAMPLE(samples, copy_spans_and_wait(method, spans));
    return median(&samples);
}

static void time_pages(struct spans *spans, CUdeviceptr to, CUdeviceptr from, size_t count, size_t page)
{
    enum { SHUFFLE = 7919 }; /* a prime, so that no two spans can merge */
    char name[32];

    spans_clear(spans);
    for (size_t i = 0; i < count; i++)
        spans_add(spans, to + i * page, from + i * SHUFFLE % PAGES * page, page);
    double loop = time_method(copy_by_loop, spans), batch = time_method(copy_by_batch_v2, spans);
    snprintf(name, sizeof name, "%zux%zu", count, page);
    answer(name, "loop %.1f us, batch %.1f us, kernel %.1f us", loop, batch, time_method(copy_by_kernel, spans));
}

static void ask_pages(void)
{
    static const size_t pages[] = {512, 4 * KIB, 32 * KIB, 256 * KIB}, counts[] = {1, 2, 4, 8, 16, 32, 64, PAGES};
    const size_t room = 256 * KIB * PAGES;
    struct peer peer = start_with_peer();
    MUST(load_kernels());
    CUdeviceptr local = new_device_memory(room, BLANK), imported = open_handle(peer_export(peer, room, OLD).handle);
    CUdeviceptr pinned = address(new_pinned_memory(32 * KIB * PAGES, OLD));
    struct spans spans = new_spans(PAGES);

    set_topic("from_imported");
    for (size_t i = 0; i < COUNT(pages); i++)
        for (size_t j = 0; j < COUNT(counts); j++)
            time_pages(&spans, local, imported, counts[j], pages[i]);
    set_topic("misaligned");
    time_pages(&spans, local + 1, imported, PAGES, 4 * KIB);
    time_pages(&spans, local + 1, imported, PAGES, 32 * KIB);
    for (size_t page = 4 * KIB; page <= 32 * KIB; page *= 8) {
        set_topic("from_pinned");
        time_pages(&spans, local, pinned, PAGES, page);
        set_topic("to_pinned");
        time_pages(&spans, pinned, imported, PAGES, page);
    }
}

/*
 * Small copies, each timed while the peer is idle, alternates with this process, or runs kernels. The differences show
 * what the GPU's time slicing between processes costs.
 */
static struct workload {
    const char *name;
    copy_method_fn *method;
    struct spans spans;
} workloads[] = {
    {"dtod", .method = copy_by_loop}, {"dtod_batch", .method = copy_by_batch_v2}, {"kernel", .method = copy_by_kernel},
    {"htod", .method = copy_by_loop}, {"dtoh", .method = copy_by_loop},
};

static void rpc_prepare_workloads(struct rpc_args *args)
{
    MUST(load_kernels());
    CUdeviceptr local = new_device_memory(BLOCK, OLD), imported = open_handle(args->handle);
    CUdeviceptr pinned = address(new_pinned_memory(BLOCK, OLD));
    CUdeviceptr ends[COUNT(workloads)][2] = {
        {local, imported}, {local, imported}, {local, imported}, {local, pinned}, {pinned, local}};
    for (size_t i = 0; i < COUNT(workloads); i++) {
        workloads[i].spans = new_spans(1);
        spans_add(&workloads[i].spans, ends[i][0], ends[i][1], 4 * KIB);
    }
}

static void rpc_run_workload(struct rpc_args *args)
{
    copy_spans_and_wait(workloads[args->value].method, &workloads[args->value].spans);
}

static void rpc_keep_busy(struct rpc_args *args)
{
    (void)args;
    for (int i = 0; i < 250; i++)
        MUST(launch_spin(1000, stream));
}

static void rpc_sync_stream(struct rpc_args *args)
{
    args->result = cu.StreamQuery(stream);
    sync_stream();
}

static void ask_time_slices(void)
{
    struct peer peer = start_with_peer();
    struct rpc_args mine = {.size = BLOCK}, theirs = peer_export(peer, BLOCK, OLD);
    rpc_export(&mine);
    peer_call(peer, rpc_prepare_workloads, mine);
    rpc_prepare_workloads(&theirs);

    for (int i = 0; i < (int)COUNT(workloads); i++) {
        struct rpc_args workload = {.value = i};
        struct samples alternating = {0}, contended = {0};

        set_topic("%s", workloads[i].name);
        TIME("peer_idle", 101, 1, rpc_run_workload(&workload));
        while (alternating.count < 101) {
            peer_call(peer, rpc_run_workload, workload);
            SAMPLE(alternating, rpc_run_workload(&workload));
        }
        answer_median("alternating", &alternating);

        peer_call(peer, rpc_keep_busy, workload);
        while (contended.count < 21) {
            usleep(500);
            SAMPLE(contended, rpc_run_workload(&workload));
        }
        bool outlasted = peer_call(peer, rpc_sync_stream, workload).result == CUDA_SUCCESS;
        answer("peer_computing", "%.1f us%s", median(&contended), outlasted ? " (the peer finished first)" : "");
    }
}

const struct question timing_questions[] = {
    {"time.start", .ask = ask_start},
    {"time.call", .ask = ask_calls},
    {"time.handle", .ask = ask_handles},
    {"time.bandwidth", .ask = ask_bandwidth},
    {"time.pages", .ask = ask_pages},
    {"time.slice", .ask = ask_time_slices},
    {0},
};
