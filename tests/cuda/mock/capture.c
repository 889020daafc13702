/*
 * Graph capture. The mock builds no graph: it drops the work that is captured, and enforces cuda.h's rules about what
 * else may be called meanwhile. A call that breaks them invalidates the capture, and is reported as a violation.
 */
#include "mock.h"

#include <stdio.h>

static unsigned open_captures;
static _Thread_local CUstreamCaptureMode thread_mode;

bool stream_is_captured(CUstream stream)
{
    return stream->capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUresult capture_break(CUstream stream, CUresult error, const char *what)
{
    if (stream_is_captured(stream))
        stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return report_violation(error, what);
}

/* If `stream` is a legacy stream, returns a captured stream that it would implicitly wait for. Otherwise NULL. */
static CUstream capture_behind_legacy(CUstream stream)
{
    for (CUstream other = streams; other && open_captures > 0 && stream == stream->context->legacy; other = other->next)
        if (stream_is_captured(other) && other->is_blocking && other->context_id == stream->context_id)
            return other;
    return NULL;
}

CUresult capture_check_stream(CUstream stream)
{
    REQUIRE(stream->capture != CU_STREAM_CAPTURE_STATUS_INVALIDATED, STREAM_CAPTURE_INVALIDATED);
    CUstream captured = capture_behind_legacy(stream);
    return captured ? capture_break(captured, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                                    "the legacy stream was used while a blocking stream was being captured")
                    : CUDA_SUCCESS;
}

CUresult capture_check_context(CUcontext context)
{
    for (CUstream stream = streams; stream && open_captures > 0; stream = stream->next)
        if (stream_is_captured(stream) && stream->context_id == context->id)
            return capture_break(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                                 "a context was synchronised while one of its streams was being captured");
    return CUDA_SUCCESS;
}

static bool is_bound_by_capture(CUstream stream)
{
    if (!stream_is_captured(stream) || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (stream->capturing_thread == thread_number())
        return stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && stream->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult capture_check_unsafe_call(const char *name)
{
    for (CUstream stream = streams; stream && open_captures > 0; stream = stream->next) {
        if (is_bound_by_capture(stream)) {
            char what[160];
            snprintf(what, sizeof what, "%s was called during a capture, by a thread that is not in the relaxed mode",
                     name);
            return capture_break(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, what);
        }
    }
    return CUDA_SUCCESS;
}

void capture_end(CUstream stream)
{
    open_captures -= stream_is_captured(stream);
    stream->capture = CU_STREAM_CAPTURE_STATUS_NONE;
    struct command *command, *next;
    DL_FOREACH_SAFE(stream->captured, command, next)
        command_free(command);
    stream->captured = NULL;
}

/* ---- Driver API ---- */

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    CALL_ABOUT(stream);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    REQUIRE(stream != stream->context->legacy, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream_is_captured(stream), ILLEGAL_STATE);
    stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    stream->capture_mode = mode;
    stream->capturing_thread = thread_number();
    open_captures++;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
    CALL_ABOUT(stream);
    REQUIRE(stream_is_captured(stream), ILLEGAL_STATE);
    REQUIRE(stream->capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED || stream->capturing_thread == thread_number(),
            STREAM_CAPTURE_WRONG_THREAD);
    bool is_valid = stream->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    capture_end(stream);
    *graph = NULL;
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    CALL_ABOUT(stream);
    REQUIRE(!capture_behind_legacy(stream), STREAM_CAPTURE_IMPLICIT);
    *status = stream->capture;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CALL(NEEDS_INIT | RELEASES);
    REQUIRE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return release_result();
}
