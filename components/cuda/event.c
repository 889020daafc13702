/*
 * Events, which mark the end of a copy or of the work on an application's stream. Each queue keeps finished events for
 * reuse.
 */
#include "accelerator.h"

#include <stdlib.h>

enum { SPARE_EVENTS = 64 };

mcax_status_t event_acquire(struct module *module, mcax_gpu_queue_t *queue, mcax_gpu_event_t **event)
{
    pthread_mutex_lock(&module->mutex);
    *event = queue->spare_events;
    if (*event) {
        queue->spare_events = (*event)->next;
        queue->spare_count--;
    }
    pthread_mutex_unlock(&module->mutex);
    if (*event)
        return MCAX_OK;

    CUevent created;
    mcax_status_t status =
        driver_check(&module->cu, MAY_OPEN_FILES(module->cu.EventCreate(&created, CU_EVENT_DISABLE_TIMING)),
                     "cannot create a CUDA event");
    if (status != MCAX_OK)
        return status;
    *event = malloc(sizeof **event);
    if (!*event) {
        module->cu.EventDestroy(created);
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a CUDA event");
        return MCAX_NO_RESOURCE;
    }
    **event = (mcax_gpu_event_t){.queue = queue, .event = created};
    return MCAX_OK;
}

void event_destroy(const struct module *module, mcax_gpu_event_t *event, bool is_alive)
{
    gather_release(event->queue, &event->table);
    if (is_alive)
        module->cu.EventDestroy(event->event);
    free(event);
}

void event_release(struct module *module, mcax_gpu_event_t *event)
{
    mcax_gpu_queue_t *queue = event->queue;
    gather_release(queue, &event->table);
    pthread_mutex_lock(&module->mutex);
    bool is_kept = queue->spare_count < SPARE_EVENTS;
    if (is_kept) {
        LL_PREPEND(queue->spare_events, event);
        queue->spare_count++;
    }
    pthread_mutex_unlock(&module->mutex);
    if (!is_kept)
        event_destroy(module, event, true);
}

/*
 * Work on a stream that is being captured runs only when its graph is launched, so there is nothing to wait for. Asking
 * is harmless, whereas querying an event that was recorded there would invalidate the application's capture.
 */
static mcax_status_t check_not_capturing(const struct driver *cu, CUstream stream)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = cu->StreamIsCapturing(stream, &capture);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        return mcax_fail(MCAX_INVALID, "the legacy default stream cannot be used while a blocking stream is being "
                                       "captured into a CUDA graph; end the capture first");
    if (result == CUDA_SUCCESS && capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return mcax_fail(MCAX_INVALID, "the stream is being captured into a CUDA graph, and mcax cannot be part of "
                                       "one; end the capture, and call mcax after launching the graph");
    return driver_check(cu, result, "cannot tell whether the CUDA stream is being captured");
}

/* `queue` is that of the stream's own context. */
static mcax_status_t record_event(struct module *module, mcax_gpu_queue_t *queue, CUstream stream,
                                  mcax_gpu_event_t **event)
{
    const struct driver *cu = &module->cu;
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;

    unsigned long long id = 0;
    status = check_not_capturing(cu, stream);
    if (status == MCAX_OK)
        status = driver_check(cu, cu->StreamGetId(stream, &id), "cannot identify the CUDA stream");
    if (status == MCAX_OK)
        status = event_acquire(module, queue, event);
    if (status == MCAX_OK) {
        (*event)->stream = NULL;
        (*event)->stream_id = id;
        status =
            driver_check(cu, cu->EventRecord((*event)->event, stream), "cannot record an event on the CUDA stream");
        if (status != MCAX_OK)
            event_release(module, *event);
    }
    queue_leave(module);
    return status;
}

mcax_status_t cuda_record_event(void *opaque, void *stream, mcax_gpu_event_t **event)
{
    struct module *module = opaque;
    const struct driver *cu = &module->cu;
    CUstream recorded_stream = stream ? stream : LEGACY_STREAM;
    CUcontext context;
    mcax_gpu_queue_t *queue;
    if (driver_check(cu, cu->StreamGetCtx(recorded_stream, &context), "cannot find the stream's CUDA context") !=
        MCAX_OK)
        return mcax_fail(MCAX_INVALID, "%s; pass a CUstream, or NULL from a thread with a current context",
                         mcax_last_error());
    mcax_status_t status = queue_of_context(module, context, &queue);
    return status == MCAX_OK ? record_event(module, queue, recorded_stream, event) : status;
}

/* A default stream's handle is the same in every context, and means the current one's. Any other knows its context. */
mcax_status_t cuda_record_event_on(void *module, mcax_gpu_queue_t *queue, void *stream, mcax_gpu_event_t **event)
{
    if (stream && stream != LEGACY_STREAM && stream != PER_THREAD_STREAM)
        return cuda_record_event(module, stream, event);
    return record_event(module, queue, stream ? stream : LEGACY_STREAM, event);
}

uint64_t cuda_stream_of(void *module, const mcax_gpu_event_t *event, mcax_gpu_queue_t **queue)
{
    (void)module;
    *queue = event->queue;
    return event->stream_id;
}

mcax_status_t cuda_follow(void *opaque, mcax_gpu_event_t *event, unsigned channel)
{
    const struct module *module = opaque;
    mcax_status_t status = queue_enter(module, event->queue);
    if (status != MCAX_OK)
        return status;
    CUresult result = module->cu.StreamWaitEvent(event->queue->streams[channel], event->event, 0);
    queue_leave(module);
    return driver_check(&module->cu, result, "cannot make mcax's CUDA stream wait for the application's");
}

void event_record_after_copy(const struct module *module, mcax_gpu_event_t *event, CUresult failure)
{
    event->failure = failure;
    event->is_recorded = module->cu.EventRecord(event->event, event->stream) == CUDA_SUCCESS;
}

/*
 * If a copy's event cannot be recorded or queried, the copy may still be running, so the whole stream is asked. An
 * error from that too is the context's sticky one, after which nothing runs.
 */
static CUresult query_copy(const struct module *module, mcax_gpu_event_t *event, bool waits)
{
    const struct driver *cu = &module->cu;
    CUresult result = CUDA_SUCCESS;
    if (!event->is_recorded)
        event_record_after_copy(module, event, event->failure);
    if (event->is_recorded)
        result = (waits ? cu->EventSynchronize : cu->EventQuery)(event->event);
    if (!event->is_recorded || (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY))
        result = (waits ? cu->StreamSynchronize : cu->StreamQuery)(event->stream);
    return result == CUDA_SUCCESS ? event->failure : result;
}

static mcax_status_t query_event(struct module *module, mcax_gpu_event_t *event, bool waits)
{
    const struct driver *cu = &module->cu;
    mcax_status_t status = queue_enter_with_retry(module, event->queue);
    if (status != MCAX_OK) { /* the context is gone, so none of its copies is running */
        event_destroy(module, event, false);
        return status;
    }
    const CUresult result = event->stream ? query_copy(module, event, waits)
                                          : (waits ? cu->EventSynchronize : cu->EventQuery)(event->event);
    status = MCAX_BUSY;
    if (result != CUDA_ERROR_NOT_READY) {
        status = driver_check(cu, result, event->stream ? "a GPU copy failed" : "the work on a CUDA stream failed");
        event_release(module, event);
    }
    queue_leave(module);
    return status;
}

mcax_status_t cuda_poll(void *module, mcax_gpu_event_t *event)
{
    return query_event(module, event, false);
}

mcax_status_t cuda_wait(void *module, mcax_gpu_event_t *event)
{
    return query_event(module, event, true);
}

void cuda_discard(void *module, mcax_gpu_event_t *event)
{
    if (queue_enter_with_retry(module, event->queue) != MCAX_OK) {
        event_destroy(module, event, false);
        return;
    }
    event_release(module, event);
    queue_leave(module);
}
