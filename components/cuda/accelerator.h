/* The cuda accelerator. The module's mutex covers its lists; no copy is started or awaited under it. */
#ifndef CUDA_ACCELERATOR_H
#define CUDA_ACCELERATOR_H

#include "driver.h"

#include <mcax/accelerator.h>
#include <pthread.h>
#include <stdatomic.h>
#include <utlist.h>

enum batch_method { BATCH_AUTO, BATCH_KERNEL, BATCH_MEMCPY, BATCH_LOOP };

struct config {
    int batch, batch_limit;
};

enum counter { COUNT_COPIES, COUNT_BATCHES, COUNT_LAUNCHES, COUNTERS };

struct module {
    struct driver cu;
    mcax_instance_t *instance;
    const struct config *config;
    uint64_t *counters;
    pthread_mutex_t mutex;
    struct mcax_gpu_queue *queues; /* oldest first */
};

/* One of the application's contexts, and a stream of ours in it. */
struct mcax_gpu_queue {
    CUcontext context;
    unsigned long long context_id; /* a reset or a new context can reuse the pointer, but not this */
    CUdevice device;
    mcax_gpu_uuid_t uuid;
    bool is_retained; /* by us, as its device's primary */
    atomic_bool is_dead;
    CUstream stream;

    struct mcax_gpu_event *spare_events;
    size_t spare_count;
    atomic_bool has_tried_kernel;
    CUmodule kernels;
    _Atomic(CUfunction) gather; /* NULL until it is compiled */
    struct mcax_gpu_queue *next;
};

/* What the gather kernel reads. */
struct row {
    CUdeviceptr from, to;
    uint64_t size;
};

struct mcax_gpu_event {
    mcax_gpu_queue_t *queue;
    CUevent event;
    bool is_copy;
    struct row *rows; /* pinned; the kernel may read them until the event has passed */
    size_t row_capacity;
    struct mcax_gpu_event *next;
};

/* ---- queue.c ---- */

mcax_status_t queue_of_context(struct module *module, CUcontext context, mcax_gpu_queue_t **queue);
/* Starts that context where it is not running. */
mcax_status_t queue_of_primary(struct module *module, CUdevice device, mcax_gpu_queue_t **queue);
/* Makes its context this thread's current one, until queue_leave. */
mcax_status_t queue_enter(const struct module *module, mcax_gpu_queue_t *queue);
/* For ending things. A failure is taken to mean that the context is gone, so it is believed only the second time. */
mcax_status_t queue_reenter(const struct module *module, mcax_gpu_queue_t *queue);
void queue_leave(const struct module *module);
void queues_destroy(struct module *module);
mcax_status_t cuda_queue_for(void *module, const mcax_gpu_uuid_t *device, mcax_gpu_queue_t **queue,
                             mcax_gpu_uuid_t *own_device);

/* ---- event.c. The first three run inside the queue's context ---- */

mcax_status_t event_take(struct module *module, mcax_gpu_queue_t *queue, mcax_gpu_event_t **event);
void event_return(struct module *module, mcax_gpu_event_t *event);
/* With `is_alive` false its context is gone, and has taken the driver's objects with it. */
void event_destroy(const struct module *module, mcax_gpu_event_t *event, bool is_alive);
mcax_status_t cuda_mark(void *module, void *stream, mcax_gpu_event_t **event);
mcax_status_t cuda_poll(void *module, mcax_gpu_event_t *event);
mcax_status_t cuda_wait(void *module, mcax_gpu_event_t *event);
void cuda_discard(void *module, mcax_gpu_event_t *event);

/* ---- copy.c ---- */

mcax_status_t cuda_copy(void *module, const mcax_gpu_copy_t *copy, mcax_gpu_event_t **event);

/* ---- memory.c ---- */

/* False for memory from cuMemMap, whose reservation may be mapped only in part. */
bool memory_has_no_holes(const struct module *module, CUdeviceptr pointer);
mcax_status_t cuda_classify(void *module, const void *pointer, mcax_gpu_memory_t *memory);
mcax_status_t cuda_pin(void *module, mcax_gpu_queue_t *queue, void *base, size_t size);
void cuda_unpin(void *module, mcax_gpu_queue_t *queue, void *base);
mcax_status_t cuda_share(void *module, const mcax_gpu_memory_t *memory, mcax_gpu_handle_t *handle);
mcax_status_t cuda_open(void *module, mcax_gpu_queue_t *queue, const mcax_gpu_handle_t *handle, char **base);
void cuda_close(void *module, mcax_gpu_queue_t *queue, char *base);
mcax_status_t cuda_allocate(void *module, size_t size, void **memory);
mcax_status_t cuda_deallocate(void *module, void *memory);

#endif
