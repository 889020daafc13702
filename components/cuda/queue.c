/*
 * The queues: one for each of the application's CUDA contexts that mcax has met. mcax creates no context of its own. It
 * always restores each thread's current context.
 *
 * The driver cannot say whether a context still exists, since asking about a destroyed one is a use after free. So a
 * queue retains its context if that is a device's primary one, which can then only be reset. Any other context has to
 * outlive the module.
 */
#include "accelerator.h"

#include <stdlib.h>
#include <string.h>

/*
 * While one thread captures a CUDA graph, a synchronising call in another thread invalidates the capture, unless that
 * other thread is in the relaxed capture mode. So queue_enter switches to that mode, and saves the caller's here for
 * queue_leave.
 */
static _Thread_local CUstreamCaptureMode callers_mode;

/* After a reset, a primary context is inactive, or has been started again under a new id. */
static bool context_is_alive(const struct module *module, mcax_gpu_queue_t *queue)
{
    const struct driver *cu = &module->cu;
    if (!queue->is_retained || queue->is_dead)
        return !queue->is_dead;
    int is_active = 0;
    unsigned long long id = 0;
    CUresult result = cu->DevicePrimaryCtxGetState(queue->device, &(unsigned){0}, &is_active);
    if (result == CUDA_SUCCESS && is_active)
        result = cu->CtxGetId(queue->context, &id);
    if (result == CUDA_SUCCESS && (!is_active || id != queue->context_id))
        queue->is_dead = true;
    return result == CUDA_SUCCESS && !queue->is_dead;
}

/* A query that fails does not prove a reset. */
bool cuda_is_alive(void *module, mcax_gpu_queue_t *queue)
{
    return context_is_alive(module, queue) || !queue->is_dead;
}

mcax_status_t queue_enter(const struct module *module, mcax_gpu_queue_t *queue)
{
    const struct driver *cu = &module->cu;
    if (!context_is_alive(module, queue))
        return mcax_fail(MCAX_SYSTEM, "the memory's CUDA context has been reset, or the driver has shut down");
    mcax_status_t status =
        driver_check(cu, cu->CtxPushCurrent(queue->context), "cannot make the memory's CUDA context current");
    callers_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (status == MCAX_OK)
        cu->ThreadExchangeStreamCaptureMode(&callers_mode);
    return status;
}

mcax_status_t queue_enter_with_retry(const struct module *module, mcax_gpu_queue_t *queue)
{
    return queue_enter(module, queue) == MCAX_OK ? MCAX_OK : queue_enter(module, queue);
}

void queue_leave(const struct module *module)
{
    module->cu.ThreadExchangeStreamCaptureMode(&callers_mode);
    module->cu.CtxPopCurrent(&(CUcontext){0});
}

/* ---- Creating ---- */

/* Asks first whether the primary context is running, since retaining it would start it. */
static CUresult retain_if_primary(const struct driver *cu, mcax_gpu_queue_t *queue)
{
    int is_active = 0;
    CUcontext primary = NULL;
    CUresult result = cu->DevicePrimaryCtxGetState(queue->device, &(unsigned){0}, &is_active);
    if (result == CUDA_SUCCESS && is_active)
        result = MAY_OPEN_FILES(cu->DevicePrimaryCtxRetain(&primary, queue->device));
    if (result != CUDA_SUCCESS || !is_active)
        return result;
    queue->is_retained = primary == queue->context;
    if (!queue->is_retained)
        cu->DevicePrimaryCtxRelease(queue->device);
    return CUDA_SUCCESS;
}

/*
 * The streams are non-blocking, so that copies do not wait for work on the legacy stream. Their high priority lets the
 * gather kernel's blocks start ahead of the application's. All are made now, because the first copy on one may be
 * started under the core's lock.
 */
static CUresult create_streams(const struct driver *cu, mcax_gpu_queue_t *queue)
{
    int greatest = 0;
    CUresult result = cu->CtxGetStreamPriorityRange(&(int){0}, &greatest);
    for (size_t i = 0; i < MCAX_GPU_CHANNELS && result == CUDA_SUCCESS; i++) {
        CUstream stream;
        result = MAY_OPEN_FILES(cu->StreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, greatest));
        if (result == CUDA_SUCCESS)
            queue->streams[i] = stream;
    }
    return result;
}

static mcax_status_t queue_init(const struct module *module, mcax_gpu_queue_t *queue)
{
    const struct driver *cu = &module->cu;
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    CUresult result = cu->CtxGetDevice(&queue->device);
    if (result == CUDA_SUCCESS)
        result = cu->DeviceGetUuid((CUuuid *)&queue->uuid, queue->device);
    if (result == CUDA_SUCCESS)
        result = retain_if_primary(cu, queue);
    if (result == CUDA_SUCCESS)
        result = create_streams(cu, queue);
    queue_leave(module);
    return driver_check(cu, result, "cannot create mcax's streams in a CUDA context");
}

static void queue_destroy(const struct module *module, mcax_gpu_queue_t *queue);

/* Returns the queue of the context with this id, if there is one. Otherwise lists `fresh`, unless NULL, and returns it.
 */
static mcax_gpu_queue_t *find_or_list(struct module *module, unsigned long long id, mcax_gpu_queue_t *fresh)
{
    mcax_gpu_queue_t *queue;
    pthread_mutex_lock(&module->mutex);
    LL_SEARCH_SCALAR(module->queues, queue, context_id, id);
    if (!queue && fresh)
        LL_APPEND(module->queues, fresh);
    pthread_mutex_unlock(&module->mutex);
    return queue ? queue : fresh;
}

/* A queue is set up without the mutex, which polling needs. If two threads do that at once, one queue is dropped. */
mcax_status_t queue_of_context(struct module *module, CUcontext context, mcax_gpu_queue_t **queue)
{
    unsigned long long id;
    mcax_status_t status =
        driver_check(&module->cu, module->cu.CtxGetId(context, &id), "cannot identify a CUDA context");
    *queue = status == MCAX_OK ? find_or_list(module, id, NULL) : NULL;
    if (status != MCAX_OK || *queue)
        return status;

    mcax_gpu_queue_t *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return mcax_fail_errno("cannot allocate a queue for a CUDA context");
    *fresh = (mcax_gpu_queue_t){.context = context, .context_id = id};
    driver_record_initialised();
    status = queue_init(module, fresh);
    *queue = status == MCAX_OK ? find_or_list(module, id, fresh) : NULL;
    if (*queue != fresh)
        queue_destroy(module, fresh);
    return status;
}

mcax_status_t queue_of_primary(struct module *module, CUdevice device, mcax_gpu_queue_t **queue)
{
    const struct driver *cu = &module->cu;
    pthread_mutex_lock(&module->mutex);
    LL_FOREACH(module->queues, *queue)
        if ((*queue)->is_retained && (*queue)->device == device && context_is_alive(module, *queue))
            break;
    pthread_mutex_unlock(&module->mutex);
    if (*queue)
        return MCAX_OK;

    CUcontext context;
    mcax_status_t status = driver_check(cu, MAY_OPEN_FILES(cu->DevicePrimaryCtxRetain(&context, device)),
                                        "cannot use the primary CUDA context");
    if (status != MCAX_OK)
        return status;
    status = queue_of_context(module, context, queue);
    cu->DevicePrimaryCtxRelease(device); /* the queue has a reference of its own */
    return status;
}

/* ---- Choosing one for an import ---- */

static bool identify_device(const struct driver *cu, int ordinal, CUdevice *device, mcax_gpu_uuid_t *uuid)
{
    return cu->DeviceGet(device, ordinal) == CUDA_SUCCESS && cu->DeviceGetUuid((CUuuid *)uuid, *device) == CUDA_SUCCESS;
}

/* In the next three functions, a NULL `device` matches any GPU. */
static mcax_gpu_queue_t *find_known_queue(struct module *module, const mcax_gpu_uuid_t *device, bool is_primary)
{
    mcax_gpu_queue_t *queue;
    pthread_mutex_lock(&module->mutex);
    LL_FOREACH(module->queues, queue)
        if (queue->is_retained == is_primary && (!device || memcmp(&queue->uuid, device, sizeof *device) == 0) &&
            context_is_alive(module, queue))
            break;
    pthread_mutex_unlock(&module->mutex);
    return queue;
}

static mcax_gpu_queue_t *find_running_primary(struct module *module, const mcax_gpu_uuid_t *device)
{
    const struct driver *cu = &module->cu;
    int count = 0;
    if (cu->DeviceGetCount(&count) != CUDA_SUCCESS)
        return NULL;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUdevice candidate;
        mcax_gpu_uuid_t uuid;
        int is_running = 0;
        mcax_gpu_queue_t *queue = NULL;
        if (identify_device(cu, ordinal, &candidate, &uuid) && (!device || memcmp(&uuid, device, sizeof uuid) == 0) &&
            cu->DevicePrimaryCtxGetState(candidate, &(unsigned){0}, &is_running) == CUDA_SUCCESS && is_running &&
            queue_of_primary(module, candidate, &queue) == MCAX_OK)
            return queue;
    }
    return NULL;
}

/* Prefers a primary context, because mcax can retain it and so keep its imports valid. */
static mcax_gpu_queue_t *find_queue_on(struct module *module, const mcax_gpu_uuid_t *device)
{
    mcax_gpu_queue_t *queue = find_known_queue(module, device, true);
    queue = queue ? queue : find_running_primary(module, device);
    return queue ? queue : find_known_queue(module, device, false);
}

/* A queue on a GPU that has peer access to `device`. NULL too if this process cannot see that GPU. */
static mcax_gpu_queue_t *find_queue_near(struct module *module, const mcax_gpu_uuid_t *device)
{
    const struct driver *cu = &module->cu;
    int count = 0;
    if (cu->DeviceGetCount(&count) != CUDA_SUCCESS)
        return NULL;
    CUdevice holder = 0, candidate;
    mcax_gpu_uuid_t uuid;
    bool is_visible = false;
    for (int ordinal = 0; ordinal < count && !is_visible; ordinal++)
        is_visible = identify_device(cu, ordinal, &holder, &uuid) && memcmp(&uuid, device, sizeof uuid) == 0;

    mcax_gpu_queue_t *queue = NULL;
    for (int ordinal = 0, has_access = 0; is_visible && !queue && ordinal < count; ordinal++)
        if (identify_device(cu, ordinal, &candidate, &uuid) &&
            cu->DeviceCanAccessPeer(&has_access, candidate, holder) == CUDA_SUCCESS && has_access)
            queue = find_queue_on(module, &uuid);
    return queue;
}

/*
 * CUDA lets only one context on each device open a given IPC handle, so this must choose the same context every time.
 * It prefers one on the memory's own GPU, and then one that has peer access to that.
 */
mcax_status_t cuda_queue_for(void *module, const mcax_gpu_uuid_t *device, mcax_gpu_queue_t **queue,
                             mcax_gpu_uuid_t *own_device)
{
    if (!(*queue = find_queue_on(module, device)) && !(*queue = find_queue_near(module, device)) &&
        !(*queue = find_queue_on(module, NULL)))
        return mcax_fail(MCAX_UNSUPPORTED, "this process has no CUDA context in which to open the peer's GPU memory, "
                                           "and mcax does not initialise CUDA");
    *own_device = (*queue)->uuid;
    return MCAX_OK;
}

/* ---- Destroying ---- */

static void queue_destroy(const struct module *module, mcax_gpu_queue_t *queue)
{
    bool has_entered = queue_enter_with_retry(module, queue) == MCAX_OK;
    mcax_gpu_event_t *event, *next;
    LL_FOREACH_SAFE(queue->spare_events, event, next)
        event_destroy(module, event, has_entered);
    if (has_entered) {
        gather_unload(module, queue);
        for (size_t i = 0; i < MCAX_GPU_CHANNELS && queue->streams[i]; i++)
            module->cu.StreamDestroy(queue->streams[i]);
        queue_leave(module);
    }
    if (queue->is_retained)
        module->cu.DevicePrimaryCtxRelease(queue->device);
    free(queue);
}

void queues_destroy(struct module *module)
{
    mcax_gpu_queue_t *queue, *next;
    LL_FOREACH_SAFE(module->queues, queue, next)
        queue_destroy(module, queue);
}
