/* Tests that the mock driver enforces the rules of graph capture that cuda.h gives. */
#include "mock_rules.h"

#define GLOBAL CU_STREAM_CAPTURE_MODE_GLOBAL
#define THREAD_LOCAL CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
#define RELAXED CU_STREAM_CAPTURE_MODE_RELAXED

static void capture_and_drop(struct side *side)
{
    (void)side;
    require_mock();
    use_primary_context();
    CUdeviceptr source = allocate_filled(KIB, 1), target = allocate_filled(KIB, 2);
    CUstream stream = new_stream();
    CU(cuStreamBeginCapture, stream, GLOBAL);
    CU(cuMemcpyDtoDAsync, target, source, KIB, stream);
    CU(cuStreamEndCapture, stream, &(CUgraph){NULL});
    CU(cuStreamSynchronize, stream);
    EXPECT_EQUAL(2, byte_at(target));
}

/* Each of these conflicts with a capture even in the relaxed mode. */
static void conflict_with_capture(struct side *side)
{
    (void)side;
    require_mock();
    use_primary_context();
    CUdeviceptr memory = allocate_filled(KIB, 1);
    CUstream stream = NULL, other = new_stream();
    CU(cuStreamCreate, &stream, CU_STREAM_DEFAULT);
    CUevent outside = record_event(other);
#define BREAKS(error, name, ...)                                                \
    CU(cuStreamBeginCapture, stream, RELAXED);                                  \
    EXPECT_VIOLATION("captur", FAILS(error, name, __VA_ARGS__));                \
    FAILS(STREAM_CAPTURE_INVALIDATED, cuMemsetD8Async, memory, 0, KIB, stream); \
    FAILS(STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture, stream, &(CUgraph){NULL})
    BREAKS(STREAM_CAPTURE_UNSUPPORTED, cuStreamQuery, stream);
    BREAKS(STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize, stream);
    BREAKS(STREAM_CAPTURE_UNSUPPORTED, cuCtxSynchronize, );
    BREAKS(STREAM_CAPTURE_IMPLICIT, cuMemsetD8, memory, 0, KIB);
    BREAKS(STREAM_CAPTURE_ISOLATION, cuStreamWaitEvent, stream, outside, 0);
    BREAKS(CAPTURED_EVENT, cuEventQuery, record_event(stream));
    BREAKS(CAPTURED_EVENT, cuStreamWaitEvent, other, record_event(stream), 0);
#undef BREAKS

    CU(cuStreamBeginCapture, stream, GLOBAL);
    FAILS(STREAM_CAPTURE_IMPLICIT, cuStreamIsCapturing, CU_STREAM_LEGACY, &(CUstreamCaptureStatus){0});
    CU(cuStreamEndCapture, stream, &(CUgraph){NULL});
}

static const struct trial {
    CUstreamCaptureMode capture, caller;
    bool is_other_thread, is_forbidden;
} * trial,
    trials[] = {
        {GLOBAL, GLOBAL, false, true},       {GLOBAL, GLOBAL, true, true},        {GLOBAL, THREAD_LOCAL, false, true},
        {GLOBAL, THREAD_LOCAL, true, false}, {GLOBAL, RELAXED, false, false},     {GLOBAL, RELAXED, true, false},
        {THREAD_LOCAL, GLOBAL, false, true}, {THREAD_LOCAL, GLOBAL, true, false}, {RELAXED, GLOBAL, false, false},
};

static void allocate_in_callers_mode(struct side *side)
{
    (void)side;
    CUstreamCaptureMode mode = trial->caller;
    use_primary_context();
    CU(cuThreadExchangeStreamCaptureMode, &mode);
    if (trial->is_forbidden)
        EXPECT_VIOLATION("cuMemAlloc", FAILS(STREAM_CAPTURE_UNSUPPORTED, cuMemAlloc, &(CUdeviceptr){0}, KIB));
    else
        CU(cuMemAlloc, &(CUdeviceptr){0}, KIB);
    CU(cuThreadExchangeStreamCaptureMode, &mode);
}

static void allocate_during_captures(struct side *side)
{
    require_mock();
    use_primary_context();
    CUstream stream = new_stream();
    for (trial = trials; trial < trials + COUNT_OF(trials); trial++) {
        set_failure_note("trial %td", trial - trials);
        CU(cuStreamBeginCapture, stream, trial->capture);
        if (trial->is_other_thread)
            in_threads(side, 1, allocate_in_callers_mode);
        else
            allocate_in_callers_mode(side);
        EXPECT_EQUAL(trial->is_forbidden ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS,
                     DRIVER(cuStreamEndCapture)(stream, &(CUgraph){NULL}));
    }
}

const struct test_case mock_capture_cases[] = {
    {"mock_drops_captured_work", "Work that is queued on a captured stream does not run.", capture_and_drop},
    {"mock_invalidates_captures", "A call that conflicts with a capture fails, and invalidates it.",
     conflict_with_capture},
    {"mock_obeys_capture_modes", "The modes of the capture and of the calling thread decide whether it may allocate.",
     allocate_during_captures},
    {0},
};
