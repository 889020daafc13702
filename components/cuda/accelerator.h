/*
 * The cuda accelerator's private state, and the functions that its files share.
 *
 * Any thread may call any operation. The module's mutex protects the list of queues, and each queue's spare events. It
 * is taken under the core's lock, so no driver call that can wait is made while it is held.
 */
#ifndef CUDA_ACCELERATOR_H
#define CUDA_ACCELERATOR_H

#include "driver.h"
#include "gather.h"

#include <mcax/accelerator.h>
#include <pthread.h>
#include <stdatomic.h>
#include <utlist.h>

enum batch_method { BATCH_AUTO, BATCH_KERNEL, BATCH_MEMCPY, BATCH_LOOP };

enum { FEW_SPANS = 4 }; /* for this many or fewer, one call each is as cheap as a launch or a batch */

struct config {
    int batch, batch_limit, kernel_blocks;
};

enum counter { COUNT_COPIES, COUNT_BATCHES, COUNT_LAUNCHES, COUNT_STRIDED_LAUNCHES, COUNTERS };

struct module {
    struct driver cu;
    mcax_instance_t *instance;
    const struct config *config;
    uint64_t *counters;
    pthread_mutex_t mutex;
    struct mcax_gpu_queue *queues; /* oldest first */
};

/* A queue: one of the application's CUDA contexts, and the streams that mcax has created in it for its copies. */
struct mcax_gpu_queue {
    CUcontext context;
    /* Identifies the context. The pointer cannot, since a reset or a new context may reuse it. */
    unsigned long long context_id;
    CUdevice device;
    mcax_gpu_uuid_t uuid;
    bool is_retained;    /* mcax holds a reference to it, as the device's primary context */
    atomic_bool is_dead; /* the context was reset, which has destroyed all of the queue's objects */
    CUstream streams[MCAX_GPU_CHANNELS];

    struct mcax_gpu_event *spare_events;
    size_t spare_count;
    struct gather gather;
    struct mcax_gpu_queue *next;
};

struct mcax_gpu_event {
    mcax_gpu_queue_t *queue;
    CUevent event;
    CUstream stream;              /* of the copy that it follows; NULL if it marks an application's stream */
    unsigned long long stream_id; /* of the application's stream */
    CUresult failure;             /* why the copy was queued only in part, or CUDA_SUCCESS */
    bool is_recorded;             /* for a copy */
    struct gather_table table;    /* which the gather kernel may read until the event completes */
    struct mcax_gpu_event *next;
};

/* ---- queue.c ---- */

/* Finds the queue of a CUDA context, or creates it. */
mcax_status_t queue_of_context(struct module *module, CUcontext context, mcax_gpu_queue_t **queue);
/* Finds or creates the queue of a device's primary context, and starts that context if it is not running. */
mcax_status_t queue_of_primary(struct module *module, CUdevice device, mcax_gpu_queue_t **queue);
/* Makes the queue's context this thread's current one, until queue_leave. Calls do not nest. */
mcax_status_t queue_enter(const struct module *module, mcax_gpu_queue_t *queue);
/*
 * queue_enter for code that frees or completes something. Such callers take a failure to mean that the context is gone
 * and has freed its objects, so this tries twice before it reports one.
 */
mcax_status_t queue_enter_with_retry(const struct module *module, mcax_gpu_queue_t *queue);
void queue_leave(const struct module *module);
void queues_destroy(struct module *module);
bool cuda_is_alive(void *module, mcax_gpu_queue_t *queue);
mcax_status_t cuda_queue_for(void *module, const mcax_gpu_uuid_t *device, mcax_gpu_queue_t **queue,
                             mcax_gpu_uuid_t *own_device);

/* ---- event.c. Call the event_* functions with the queue's context current ---- */

/* Takes one of the queue's spare events, or creates one. event_release keeps it as a spare, or destroys it. */
mcax_status_t event_acquire(struct module *module, mcax_gpu_queue_t *queue, mcax_gpu_event_t **event);
void event_release(struct module *module, mcax_gpu_event_t *event);
/* Pass `is_alive` as false if the event's context is gone. The driver has then freed its own objects already. */
void event_destroy(const struct module *module, mcax_gpu_event_t *event, bool is_alive);
/* Ends the queueing of a copy on `event->stream`. Polling reports `failure` once all that was queued has run. */
void event_record_after_copy(const struct module *module, mcax_gpu_event_t *event, CUresult failure);
mcax_status_t cuda_record_event(void *module, void *stream, mcax_gpu_event_t **event);
mcax_status_t cuda_record_event_on(void *module, mcax_gpu_queue_t *queue, void *stream, mcax_gpu_event_t **event);
uint64_t cuda_stream_of(void *module, const mcax_gpu_event_t *event, mcax_gpu_queue_t **queue);
mcax_status_t cuda_follow(void *module, mcax_gpu_event_t *event, unsigned channel);
mcax_status_t cuda_poll(void *module, mcax_gpu_event_t *event);
mcax_status_t cuda_wait(void *module, mcax_gpu_event_t *event);
void cuda_discard(void *module, mcax_gpu_event_t *event);

/* ---- copy.c ---- */

mcax_status_t cuda_submit(void *module, const mcax_gpu_work_t *work, mcax_gpu_event_t **event);
mcax_status_t cuda_copy(void *module, const mcax_gpu_copy_t *copy, mcax_gpu_event_t **event);

/* ---- shareable.c ---- */

mcax_status_t cuda_allocate_shareable(void *module, mcax_gpu_queue_t *queue, size_t size, void **base, void **handle);
void cuda_free_shareable(void *module, void *handle);

/* ---- peer_access.c ---- */

mcax_gpu_uuid_t cuda_device_of(void *module, const mcax_gpu_queue_t *queue);
mcax_status_t cuda_reach(void *module, mcax_gpu_queue_t *queue, mcax_gpu_queue_t *holder, char *base, size_t size);

/* ---- memory.c ---- */

/* Whether it is from cuMemAllocAsync. */
bool memory_is_pooled(const struct module *module, const void *pointer);
mcax_status_t cuda_classify(void *module, const void *pointer, mcax_gpu_memory_t *memory);
mcax_status_t cuda_pin(void *module, mcax_gpu_queue_t *queue, void *base, size_t size);
void cuda_unpin(void *module, mcax_gpu_queue_t *queue, void *base);
mcax_status_t cuda_export(void *module, const mcax_gpu_memory_t *memory, mcax_gpu_handle_t *handle);
mcax_status_t cuda_import(void *module, mcax_gpu_queue_t *queue, const mcax_gpu_handle_t *handle, char **base);
void cuda_close_import(void *module, mcax_gpu_queue_t *queue, char *base);
mcax_status_t cuda_allocate(void *module, size_t size, void **memory);
mcax_status_t cuda_deallocate(void *module, void *memory);

#endif
