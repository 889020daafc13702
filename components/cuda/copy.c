/*
 * Copies a list of spans with as few driver calls as possible: by one launch of the gather kernel (gather.c), by
 * cuMemcpyBatchAsync, or else with one call for each span.
 */
#include "accelerator.h"

#include <stdlib.h>
#include <sys/param.h>

struct row {
    CUdeviceptr from, to;
    uint64_t size;
};

static struct row row_at(const mcax_gpu_copy_t *copy, size_t index)
{
    const mcax_span_t *span = &copy->spans[index];
    CUdeviceptr local = device_pointer(copy->local) + span->local, remote = device_pointer(copy->remote) + span->remote;
    return copy->is_put ? (struct row){local, remote, span->size} : (struct row){remote, local, span->size};
}

static CUresult copy_by_loop(const struct module *module, const mcax_gpu_copy_t *copy, CUstream stream)
{
    CUresult (*call)(CUdeviceptr, CUdeviceptr, size_t, CUstream) =
        copy->local_queue && copy->remote_queue ? module->cu.MemcpyDtoDAsync : module->cu.MemcpyAsync;
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < copy->count && result == CUDA_SUCCESS; i++) {
        struct row row = row_at(copy, i);
        result = call(row.to, row.from, row.size, stream);
    }
    mcax_count(&module->counters[COUNT_COPIES], (int64_t)copy->count);
    return result;
}

static CUresult copy_by_batches(const struct module *module, const mcax_gpu_copy_t *copy, CUstream stream)
{
    const struct driver *cu = &module->cu;
    size_t limit = MIN(copy->count, (size_t)module->config->batch_limit);
    CUdeviceptr *to = calloc(limit, 2 * sizeof *to + sizeof(size_t));
    if (!to)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUdeviceptr *from = to + limit;
    size_t *sizes = (size_t *)(from + limit);
    struct batch_attributes attributes = {.source_access_order = ACCESS_IN_STREAM_ORDER};

    CUresult result = CUDA_SUCCESS;
    for (size_t first = 0; first < copy->count && result == CUDA_SUCCESS; first += limit) {
        size_t count = MIN(limit, copy->count - first);
        for (size_t i = 0; i < count; i++) {
            struct row row = row_at(copy, first + i);
            to[i] = row.to;
            from[i] = row.from;
            sizes[i] = row.size;
        }
        result = cu->batch_13
                     ? cu->batch_13(to, from, sizes, count, &attributes, &(size_t){0}, 1, stream)
                     : cu->batch_12(to, from, sizes, count, &attributes, &(size_t){0}, 1, &(size_t){0}, stream);
        mcax_count(&module->counters[COUNT_BATCHES], 1);
    }
    free(to);
    return result;
}

/* If the batch call fails, the loop copies everything again. */
static CUresult copy_without_kernel(const struct module *module, const mcax_gpu_copy_t *copy, CUstream stream)
{
    const bool is_batch = !copy->is_plain && copy->count > FEW_SPANS && module->config->batch != BATCH_LOOP;
    if (is_batch && (module->cu.batch_12 || module->cu.batch_13) &&
        copy_by_batches(module, copy, stream) == CUDA_SUCCESS)
        return CUDA_SUCCESS;
    return copy_by_loop(module, copy, stream);
}

/* Queues the work by the first method that applies, or releases the event. */
static mcax_status_t queue_work(struct module *module, const mcax_gpu_work_t *work, mcax_gpu_event_t *event)
{
    if (gather_launch(module, event->queue, work, event->stream, &event->table)) {
        event_record_after_copy(module, event, CUDA_SUCCESS);
    } else if (!work->repeats) {
        event_record_after_copy(module, event, copy_without_kernel(module, &work->copy, event->stream));
    } else {
        event_release(module, event);
        return mcax_fail(MCAX_UNSUPPORTED, "only the gather kernel can repeat spans, and it does not take this copy");
    }
    return MCAX_OK;
}

mcax_status_t cuda_submit(void *opaque, const mcax_gpu_work_t *work, mcax_gpu_event_t **event)
{
    struct module *module = opaque;
    const mcax_gpu_copy_t *copy = &work->copy;
    mcax_gpu_queue_t *queue = copy->remote_queue ? copy->remote_queue : copy->local_queue;
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;

    status = event_acquire(module, queue, event);
    if (status == MCAX_OK) {
        (*event)->stream = queue->streams[work->channel];
        status = queue_work(module, work, *event);
    }
    queue_leave(module);
    return status;
}

/* The core uses this only for its blocking copies, such as that of a notification's bytes. */
mcax_status_t cuda_copy(void *module, const mcax_gpu_copy_t *copy, mcax_gpu_event_t **event)
{
    return cuda_submit(module, &(mcax_gpu_work_t){.copy = *copy, .channel = MCAX_GPU_STAGING_CHANNEL}, event);
}
