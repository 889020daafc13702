/* Questions about graph capture: which calls a capture refuses, and which of them invalidate it. */
#include "probe.h"

#include <pthread.h>

static CUstream captured;
static CUevent finished; /* recorded and complete before the capture */
static CUdeviceptr memory;

static CUevent record_in_capture(void)
{
    CUevent event = new_event(0);
    MUST(cu.EventRecord(event, captured));
    return event;
}

static CUresult ask_status(void)
{
    return cu.StreamIsCapturing(captured, &(CUstreamCaptureStatus){0});
}

static CUresult ask_legacy_status(void)
{
    return cu.StreamIsCapturing(CU_STREAM_LEGACY, &(CUstreamCaptureStatus){0});
}

static CUresult ask_context(void)
{
    return cu.StreamGetCtx(captured, &(CUcontext){0});
}

static CUresult ask_id(void)
{
    return cu.StreamGetId(captured, &(unsigned long long){0});
}

static CUresult query_captured_event(void)
{
    return cu.EventQuery(record_in_capture());
}

static CUresult query_other_event(void)
{
    return cu.EventQuery(finished);
}

static CUresult copy_on_other_stream(void)
{
    return copy_and_wait(memory, memory + KIB, KIB);
}

static CUresult classify(void)
{
    return cu.PointerGetAttribute(&(unsigned){0}, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, memory);
}

static CUresult allocate_and_free(void)
{
    CUdeviceptr pointer;
    CUresult result = cu.MemAlloc(&pointer, BLOCK);
    return result == CUDA_SUCCESS ? cu.MemFree(pointer) : result;
}

static CUresult pin_and_unpin(void)
{
    void *pageable = new_pageable_memory(BLOCK, OLD);
    CUresult result = cu.MemHostRegister(pageable, BLOCK, 0);
    return result == CUDA_SUCCESS ? cu.MemHostUnregister(pageable) : result;
}

static const struct attempt {
    const char *name;
    CUresult (*call)(void);
} attempts[] = {
    {"status", ask_status},
    {"legacy_status", ask_legacy_status},
    {"stream_context", ask_context},
    {"stream_id", ask_id},
    {"query_captured_event", query_captured_event},
    {"query_other_event", query_other_event},
    {"copy_on_other_stream", copy_on_other_stream},
    {"classify", classify},
    {"alloc_and_free", allocate_and_free},
    {"register_and_unregister", pin_and_unpin},
    {"load_kernels", load_kernels},
};

struct caller {
    bool is_other_thread;
    CUstreamCaptureMode mode;
};

static CUresult outcome;

static void *make_attempt(void *attempt)
{
    CUstreamCaptureMode mode = ((const struct caller *)question->variant)->mode;
    MUST(cu.CtxSetCurrent(context));
    MUST(cu.ThreadExchangeStreamCaptureMode(&mode));
    outcome = ((const struct attempt *)attempt)->call();
    MUST(cu.ThreadExchangeStreamCaptureMode(&mode));
    return NULL;
}

/* Each attempt gets a new capture of a blocking stream, in the global mode, which is PyTorch's default. */
static void ask_during_capture(void)
{
    const struct caller *caller = question->variant;
    gpu_start();
    memory = new_device_memory(BLOCK, OLD);
    finished = new_event(0);
    MUST(cu.EventRecord(finished, stream));
    sync_stream();

    for (size_t i = 0; i < COUNT(attempts); i++) {
        MUST(cu.StreamCreate(&captured, CU_STREAM_DEFAULT));
        MUST(cu.StreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
        pthread_t thread;
        if (caller->is_other_thread)
            MUST_BE_TRUE(pthread_create(&thread, NULL, make_attempt, (void *)&attempts[i]) == 0 &&
                         pthread_join(thread, NULL) == 0);
        else
            make_attempt((void *)&attempts[i]);
        bool has_survived = cu.StreamEndCapture(captured, &(CUgraph){0}) == CUDA_SUCCESS;
        answer(attempts[i].name, "%s, capture %s", result_text(outcome), has_survived ? "survives" : "invalidated");
    }
}

const struct question capture_questions[] = {
    {"capture.same_thread", ask_during_capture, &(struct caller){false, CU_STREAM_CAPTURE_MODE_GLOBAL}},
    {"capture.same_thread_relaxed", ask_during_capture, &(struct caller){false, CU_STREAM_CAPTURE_MODE_RELAXED}},
    {"capture.other_thread", ask_during_capture, &(struct caller){true, CU_STREAM_CAPTURE_MODE_GLOBAL}},
    {"capture.other_thread_relaxed", ask_during_capture, &(struct caller){true, CU_STREAM_CAPTURE_MODE_RELAXED}},
    {0},
};
