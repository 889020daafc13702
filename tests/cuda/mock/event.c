/*
 * The mock driver's events. An ordinary event is a position in a stream. An IPC event also has a shared struct header,
 * which counts the records that were queued and those that have run.
 */
#include "mock.h"

#include <unistd.h>

struct CUevent_st {
    CUcontext context;
    unsigned long long context_id;
    unsigned flags;
    CUstream stream;      /* NULL until the event is recorded */
    bool is_captured;     /* `stream` was being captured at the latest record */
    uint64_t count, time; /* stream->queued and now_ns() at the latest record */
    char *shared;         /* the backing storage of an IPC event; otherwise NULL */
    struct handle handle;
    struct CUevent_st *prev, *next;
};

/* Keeps the events of a destroyed context reachable, so that a leak checker does not report them. */
static CUevent events;

static CUevent add_event(unsigned flags)
{
    CUevent event = new_object(sizeof *event);
    *event = (struct CUevent_st){.context = current_context(), .context_id = current_context()->id, .flags = flags};
    event->context->objects++;
    DL_APPEND(events, event);
    return event;
}

static bool is_imported(CUevent event)
{
    return event->shared && event->handle.pid != getpid();
}

static bool is_pending_in_exporter(CUevent event)
{
    return header_of(event->shared)->completed != header_of(event->shared)->recorded;
}

static CUresult report_dead_event(void)
{
    return report_violation(CUDA_ERROR_INVALID_HANDLE, "an event was used after its context was destroyed");
}

/* CALL for a function that takes an event. The event's context must still be alive. */
#define CALL_WITH(event, call_flags)                 \
    CALL(call_flags);                                \
    if ((event)->context_id != (event)->context->id) \
    return report_dead_event()

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    CALL(NEEDS_CONTEXT);
    REQUIRE(!(flags & CU_EVENT_INTERPROCESS) || (flags & CU_EVENT_DISABLE_TIMING), INVALID_VALUE);
    *event = add_event(flags);
    if (flags & CU_EVENT_INTERPROCESS)
        (*event)->shared = backing_create(1, &(*event)->handle);
    return CUDA_SUCCESS;
}

/* An IPC event's header is never unmapped, because a queued record or wait may still point to it. */
CUresult cuEventDestroy(CUevent event)
{
    CALL_WITH(event, NEEDS_INIT | RELEASES);
    event->context->objects--;
    DL_DELETE(events, event); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    free(event);
    return release_result();
}

static void complete_ipc_event(void *header)
{
    ((struct header *)header)->completed++;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    CALL_ON(stream);
    if (event->context_id != event->context->id)
        return report_dead_event();
    REQUIRE(event->context_id == stream->context_id, INVALID_HANDLE);
    event->is_captured = stream_is_captured(stream);
    if (event->shared && !event->is_captured) {
        header_of(event->shared)->recorded++;
        stream_add_host_function(stream, complete_ipc_event, header_of(event->shared));
    } else if (stream == stream->context->legacy || stream->is_blocking) {
        /* A no-op, so that the event inherits the implicit waits between the legacy and blocking streams. */
        stream_add(stream, (struct command){.type = AWAIT_TIME});
    }
    event->stream = stream;
    event->count = stream->queued;
    event->time = now_ns();
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    CALL_WITH(event, NEEDS_INIT | UNSAFE_IN_CAPTURE);
    if (event->is_captured)
        return capture_break(event->stream, CUDA_ERROR_CAPTURED_EVENT, "a captured event was queried");
    if (is_imported(event))
        return is_pending_in_exporter(event) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
    return event->stream ? stream_poll(event->stream, event->count) : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event)
{
    CALL_WITH(event, NEEDS_INIT | UNSAFE_IN_CAPTURE);
    check_may_block();
    if (event->is_captured)
        return capture_break(event->stream, CUDA_ERROR_CAPTURED_EVENT, "a captured event was awaited");
    while (is_imported(event) && is_pending_in_exporter(event))
        sleep_unlocked();
    return event->stream ? stream_await(event->stream, event->count) : CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    CALL_WITH(start, NEEDS_INIT);
    REQUIRE(start->stream && end->stream && !((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
    *milliseconds = (float)(int64_t)(end->time - start->time) / 1e6F;
    return CUDA_SUCCESS;
}

/* A real driver lets another stream join a capture by waiting for a captured event. The mock does not model that. */
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    CALL_ON(stream);
    REQUIRE(flags == 0, INVALID_VALUE);
    if (event->context_id != event->context->id)
        return report_dead_event();
    if (event->is_captured && (event->stream != stream || !stream_is_captured(stream)))
        return capture_break(event->stream, CUDA_ERROR_CAPTURED_EVENT,
                             "a stream outside a capture waited for an event that was recorded in it");
    if (!event->is_captured && event->stream && stream_is_captured(stream))
        return capture_break(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                             "a captured stream waited for an event that was recorded outside the capture");
    if (is_imported(event))
        stream_add(stream, (struct command){AWAIT_WORD, .word = &header_of(event->shared)->completed,
                                            .value = header_of(event->shared)->recorded});
    else if (event->stream)
        stream_add(stream, (struct command){AWAIT_STREAM, .other = event->stream, .value = event->count});
    return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event)
{
    CALL_WITH(event, NEEDS_CONTEXT);
    REQUIRE(event->shared, INVALID_VALUE);
    *handle = (CUipcEventHandle){0};
    memcpy(handle, &event->handle, sizeof event->handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle given)
{
    CALL(NEEDS_CONTEXT);
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    REQUIRE(!backing_is_ours(&handle), INVALID_CONTEXT);
    char *shared = backing_open(&handle);
    REQUIRE(shared, INVALID_HANDLE);
    *event = add_event(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    (*event)->shared = shared;
    (*event)->handle = handle;
    return CUDA_SUCCESS;
}
