/*
 * Copies a list of spans with as few driver calls as possible: by one launch of the gather kernel (gather.ptx), by
 * cuMemcpyBatchAsync, or else with one call for each span.
 */
#include "accelerator.h"

#include <search.h>
#include <stdlib.h>
#include <sys/param.h>

/* Embeds gather.ptx as a string, for the driver to compile. */
__asm__(".pushsection .rodata\n"
        ".hidden gather_ptx\n"
        ".globl gather_ptx\n"
        "gather_ptx: .incbin \"" SOURCE_DIR "/components/cuda/gather.ptx\"\n"
        ".byte 0\n"
        ".popsection");
extern const char gather_ptx[];

enum {
    FEW_SPANS = 4,               /* for this many or fewer, one call each is as cheap as setting up a batch */
    SMALL_SPAN = 1 << 20,        /* above this average size the copy engines are as fast, and they use no SMs */
    THREADS = 256,               /* in each block of the kernel */
    BYTES_PER_BLOCK = 32 << 10,  /* the average span's size, divided by this, gives the blocks for each span */
    MAX_BLOCKS_PER_SPAN = 65535, /* CUDA's limit on a grid's y dimension */
    FIRST_ROWS = 4096,           /* the least capacity of an event's list */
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

/*
 * Whether the gather kernel is ready in this queue's context. The first call has the driver compile it, which fails
 * where JIT compilation is turned off. That is tried only once for each context.
 */
static bool load_kernel_once(const struct module *module, mcax_gpu_queue_t *queue)
{
    const struct driver *cu = &module->cu;
    if (queue->gather || atomic_exchange(&queue->has_tried_kernel, true))
        return queue->gather != NULL;
    CUfunction gather = NULL;
    CUresult result = cu->ModuleLoadData(&queue->kernels, gather_ptx);
    if (result != CUDA_SUCCESS)
        queue->kernels = NULL;
    else if ((result = cu->ModuleGetFunction(&gather, queue->kernels, "gather")) == CUDA_SUCCESS)
        queue->gather = gather;
    if (driver_check(cu, result, "cannot load the gather kernel") != MCAX_OK)
        mcax_log(module->instance, MCAX_LOG_INFO, "%s", mcax_last_error());
    return result == CUDA_SUCCESS;
}

static CUresult make_room_for_rows(const struct driver *cu, mcax_gpu_event_t *event, size_t count)
{
    if (count <= event->row_capacity)
        return CUDA_SUCCESS;
    size_t capacity = MAX(count, MAX(FIRST_ROWS, 2 * event->row_capacity));
    void *rows;
    CUresult result = cu->MemHostAlloc(&rows, capacity * sizeof *event->rows, CU_MEMHOSTALLOC_DEVICEMAP);
    if (result != CUDA_SUCCESS)
        return result;
    if (event->rows)
        cu->MemFreeHost(event->rows);
    event->rows = rows;
    event->row_capacity = capacity;
    return CUDA_SUCCESS;
}

static CUresult copy_by_kernel(const struct module *module, const mcax_gpu_copy_t *copy, uint64_t average,
                               mcax_gpu_event_t *event)
{
    CUresult result = make_room_for_rows(&module->cu, event, copy->count);
    if (result != CUDA_SUCCESS)
        return result;
    for (size_t i = 0; i < copy->count; i++)
        event->rows[i] = row_at(copy, i);
    CUdeviceptr rows = device_pointer(event->rows);
    mcax_count(&module->counters[COUNT_LAUNCHES], 1);
    return module->cu.LaunchKernel(event->queue->gather, (unsigned)copy->count,
                                   (unsigned)MIN(MAX_BLOCKS_PER_SPAN, howmany(average, BYTES_PER_BLOCK)), 1, THREADS, 1,
                                   1, 0, event->stream, (void *[]){&rows}, NULL);
}

static uint64_t average_size(const mcax_gpu_copy_t *copy)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < copy->count; i++)
        bytes += copy->spans[i].size;
    return howmany(bytes, copy->count);
}

/* The allocations that are known to be mapped throughout, so that a copy asks the driver about each only once. */
struct mapped_allocations {
    struct address_range latest; /* of the previous span, which the next one usually shares */
    void *earlier;               /* a tsearch tree of the others */
};

static bool range_contains(const struct address_range *range, CUdeviceptr address)
{
    return address - range->base < range->size;
}

/* Overlapping ranges compare equal. */
static int compare_ranges(const void *left, const void *right)
{
    const struct address_range *a = left, *b = right;
    return range_contains(a, b->base) || range_contains(b, a->base) ? 0 : a->base < b->base ? -1 : 1;
}

/* Without memory for it, the allocation is only asked about again. */
static void remember_latest(struct mapped_allocations *known)
{
    if (known->latest.size == 0 || tfind(&known->latest, &known->earlier, compare_ranges))
        return;
    struct address_range *kept = malloc(sizeof *kept);
    if (kept)
        *kept = known->latest;
    if (kept && !tsearch(kept, &known->earlier, compare_ranges))
        free(kept);
}

static bool is_in_mapped_allocation(const struct module *module, struct mapped_allocations *known, CUdeviceptr address)
{
    if (range_contains(&known->latest, address))
        return true;
    remember_latest(known);
    struct address_range **found = tfind(&(struct address_range){address, 1}, &known->earlier, compare_ranges);
    if (!found)
        return memory_is_fully_mapped(module, address, &known->latest);
    known->latest = **found;
    return true;
}

/* Whether both ends of every span are in such allocations. The core has checked that no span leaves its own. */
static bool is_mapped_throughout(const struct module *module, const mcax_gpu_copy_t *copy)
{
    struct mapped_allocations sources = {0}, destinations = {0};
    bool is_mapped = true;
    for (size_t i = 0; is_mapped && i < copy->count; i++) {
        struct row row = row_at(copy, i);
        is_mapped = is_in_mapped_allocation(module, &sources, row.from) &&
                    is_in_mapped_allocation(module, &destinations, row.to);
    }
    tdestroy(sources.earlier, free);
    tdestroy(destinations.earlier, free);
    return is_mapped;
}

/* Queues the copy by the first method that applies. If one fails, the next copies everything again. */
static CUresult queue_copy(struct module *module, const mcax_gpu_copy_t *copy, mcax_gpu_event_t *event)
{
    mcax_gpu_queue_t *queue = event->queue;
    enum batch_method method = copy->is_plain || copy->count <= FEW_SPANS ? BATCH_LOOP : module->config->batch;
    bool has_batch = module->cu.batch_12 || module->cu.batch_13;
    /*
     * A kernel can access only memory of its own context, and a fault in a kernel makes all later CUDA calls in the
     * process fail. So it is used only within one context, and on memory that is mapped throughout.
     */
    bool can_reach = copy->local_queue == copy->remote_queue && copy->count <= INT32_MAX;
    if (can_reach && (method == BATCH_KERNEL || method == BATCH_AUTO)) {
        uint64_t average = average_size(copy);
        if ((method == BATCH_KERNEL || average <= SMALL_SPAN) && is_mapped_throughout(module, copy) &&
            load_kernel_once(module, queue) && copy_by_kernel(module, copy, average, event) == CUDA_SUCCESS)
            return CUDA_SUCCESS;
    }
    if (has_batch && method != BATCH_LOOP && copy_by_batches(module, copy, event->stream) == CUDA_SUCCESS)
        return CUDA_SUCCESS;
    return copy_by_loop(module, copy, event->stream);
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
        event_record_after_copy(module, *event, queue_copy(module, copy, *event));
    }
    queue_leave(module);
    return status;
}

/* The core uses this only for its blocking copies, such as that of a notification's bytes. */
mcax_status_t cuda_copy(void *module, const mcax_gpu_copy_t *copy, mcax_gpu_event_t **event)
{
    return cuda_submit(module, &(mcax_gpu_work_t){.copy = *copy, .channel = MCAX_GPU_STAGING_CHANNEL}, event);
}
