/* Events. One that crosses processes is two counts in a header of its exporter's. */
#include "double.h"

#include <unistd.h>

struct CUevent_st {
    CUcontext context;
    unsigned long long context_id;
    unsigned flags;
    CUstream stream; /* NULL until it is recorded */
    uint64_t count, time;
    char *shared;
    struct handle handle;
    struct CUevent_st *prev, *next;
};

static CUevent events; /* keeps those within reach that end with their context */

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

static bool is_pending_elsewhere(CUevent event)
{
    return header_of(event->shared)->completed != header_of(event->shared)->recorded;
}

#define CALL_WITH(event, needs)                      \
    CALL(needs);                                     \
    if ((event)->context_id != (event)->context->id) \
    return violation(CUDA_ERROR_INVALID_HANDLE, "an event was used after its context's end")

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    CALL(CONTEXT);
    REQUIRE(!(flags & CU_EVENT_INTERPROCESS) || (flags & CU_EVENT_DISABLE_TIMING), INVALID_VALUE);
    *event = add_event(flags);
    if (flags & CU_EVENT_INTERPROCESS)
        (*event)->shared = backing_create(1, &(*event)->handle);
    return CUDA_SUCCESS;
}

/* A shared one's header stays, since a queued record or wait may still name it. */
CUresult cuEventDestroy(CUevent event)
{
    CALL_WITH(event, STARTED | ENDS);
    event->context->objects--;
    DL_DELETE(events, event); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    free(event);
    return ended();
}

static void complete_shared(void *header)
{
    ((struct header *)header)->completed++;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    CALL_ON(stream);
    REQUIRE(event->context_id == stream->context_id, INVALID_HANDLE);
    if (event->shared) {
        header_of(event->shared)->recorded++;
        stream_call(stream, complete_shared, header_of(event->shared));
    } else if (stream == stream->context->legacy || stream->is_blocking) {
        stream_add(stream, (struct command){.type = AWAIT_TIME}); /* for the waits that come with it */
    }
    event->stream = stream;
    event->count = stream->queued;
    event->time = now_ns();
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    CALL_WITH(event, STARTED);
    if (is_imported(event))
        return is_pending_elsewhere(event) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
    return event->stream ? stream_poll(event->stream, event->count) : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event)
{
    CALL_WITH(event, STARTED);
    while (is_imported(event) && is_pending_elsewhere(event))
        pause_unlocked();
    return event->stream ? stream_await(event->stream, event->count) : CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    CALL_WITH(start, STARTED);
    REQUIRE(start->stream && end->stream && !((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
    *milliseconds = (float)(int64_t)(end->time - start->time) / 1e6F;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    CALL_ON(stream);
    REQUIRE(flags == 0, INVALID_VALUE);
    if (is_imported(event))
        stream_add(stream, (struct command){AWAIT_WORD, .word = &header_of(event->shared)->completed,
                                            .value = header_of(event->shared)->recorded});
    else if (event->stream)
        stream_add(stream, (struct command){AWAIT_STREAM, .other = event->stream, .value = event->count});
    return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event)
{
    CALL_WITH(event, CONTEXT);
    REQUIRE(event->shared, INVALID_VALUE);
    *handle = (CUipcEventHandle){0};
    memcpy(handle, &event->handle, sizeof event->handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle given)
{
    CALL(CONTEXT);
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    REQUIRE(handle.pid != getpid(), INVALID_CONTEXT);
    char *shared = backing_open(&handle);
    REQUIRE(shared, INVALID_HANDLE);
    *event = add_event(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    (*event)->shared = shared;
    (*event)->handle = handle;
    return CUDA_SUCCESS;
}
