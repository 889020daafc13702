/*
 * Loads and launches the gather kernel (gather.ptx). The kernel reads its tables from pinned host memory while it runs.
 * Allocating and freeing such memory can wait for the device, so each queue allocates it once, with the kernel.
 */
#include "accelerator.h"
#include "gather_abi.h"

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
    SMALL_SPAN = 1 << 20, /* above this average size the copy engines are as fast, and they use no SMs */
    LEAST_ROW = 8 << 10,  /* a span up to this size is never cut */
    MAX_CUTS = 8 << 10,   /* the most rows that cutting adds: several for each warp of a full grid */
    ROW_UNIT = 2 << 10,   /* what a warp copies in one round of its loop. Cuts fall on multiples of it */
    TABLE_UNIT = 128,     /* tables share no cache line of the GPU's */
    LARGEST_TABLE = 2 << 20,
    DIRECT_ARENA = 3 * LARGEST_TABLE,
    ALL_ARENAS = DIRECT_ARENA + (1 + MCAX_GPU_WAITING_CHANNELS) * LARGEST_TABLE,
};

_Static_assert((MCAX_GPU_MAX_SPANS + MAX_CUTS) * sizeof(struct gather_row) +
                       MCAX_GPU_MAX_BASES * sizeof(struct gather_base) <=
                   LARGEST_TABLE,
               "any work fits an empty arena");
_Static_assert((int)GATHER_MAX_STRIDES == (int)MCAX_MAX_STRIDES, "the kernel takes all of a batch's strides");

/* ---- Loading ---- */

static CUresult load(const struct driver *cu, struct gather *gather)
{
    CUmodule kernels;
    CUfunction function;
    void *memory;
    CUresult result = MAY_OPEN_FILES(cu->ModuleLoadData(&kernels, gather_ptx));
    if (result != CUDA_SUCCESS)
        return result;
    gather->kernels = kernels;
    result = MAY_OPEN_FILES(cu->ModuleGetFunction(&function, kernels, "gather"));
    if (result == CUDA_SUCCESS) /* with unified addressing, the device uses this memory by its host address */
        result = MAY_OPEN_FILES(cu->MemHostAlloc(&memory, ALL_ARENAS, CU_MEMHOSTALLOC_DEVICEMAP));
    if (result != CUDA_SUCCESS)
        return result;
    gather->memory = memory;
    gather->direct = (struct gather_arena){.base = memory, .size = DIRECT_ARENA};
    gather->staging = (struct gather_arena){.base = (char *)memory + DIRECT_ARENA, .size = LARGEST_TABLE};
    for (size_t i = 0; i < MCAX_GPU_WAITING_CHANNELS; i++)
        gather->waiting[i] =
            (struct gather_arena){.base = gather->staging.base + (i + 1) * LARGEST_TABLE, .size = LARGEST_TABLE};
    gather->function = function;
    return CUDA_SUCCESS;
}

/* It fails where JIT compilation is turned off, so it is tried only once for each context. */
static void load_once(const struct module *module, struct gather *gather)
{
    pthread_mutex_lock(&gather->loading);
    if (!gather->has_tried &&
        driver_check(&module->cu, load(&module->cu, gather), "cannot load the gather kernel") != MCAX_OK)
        mcax_log(module->instance, MCAX_LOG_WARNING,
                 "%s; lists of small spans are copied more slowly. Set accelerator_cuda_batch=memcpy to accept that",
                 mcax_last_error());
    gather->has_tried = true;
    pthread_mutex_unlock(&gather->loading);
}

void gather_unload(const struct module *module, mcax_gpu_queue_t *queue)
{
    if (queue->gather.memory)
        module->cu.MemFreeHost(queue->gather.memory);
    if (queue->gather.kernels)
        module->cu.ModuleUnload(queue->gather.kernels);
}

/* ---- Room for tables ---- */

static struct gather_arena *arena_of(struct gather *gather, unsigned channel)
{
    enum { FIRST_WAITING = MCAX_GPU_CHANNELS - MCAX_GPU_WAITING_CHANNELS };
    if (channel >= FIRST_WAITING)
        return &gather->waiting[channel - FIRST_WAITING];
    return channel == MCAX_GPU_STAGING_CHANNEL ? &gather->staging : &gather->direct;
}

/* Takes the first gap that is large enough. */
static bool try_place_table(struct gather_arena *arena, struct gather_table *table, size_t size)
{
    struct gather_table **next = &arena->tables;
    size_t offset = 0;
    for (; *next && (*next)->offset - offset < size; next = &(*next)->next)
        offset = (*next)->offset + (*next)->size;
    if (arena->size - offset < size)
        return false;
    *table = (struct gather_table){arena, offset, size, *next};
    *next = table;
    return true;
}

/* Room returns when another thread polls the event of an earlier launch. */
static void *acquire_table(struct gather *gather, struct gather_arena *arena, struct gather_table *table, size_t size)
{
    pthread_mutex_lock(&gather->mutex);
    while (!try_place_table(arena, table, roundup(size, TABLE_UNIT)))
        pthread_cond_wait(&gather->has_room, &gather->mutex);
    pthread_mutex_unlock(&gather->mutex);
    return arena->base + table->offset;
}

void gather_release(mcax_gpu_queue_t *queue, struct gather_table *table)
{
    if (!table->arena)
        return;
    pthread_mutex_lock(&queue->gather.mutex);
    LL_DELETE(table->arena->tables, table);
    pthread_cond_broadcast(&queue->gather.has_room);
    pthread_mutex_unlock(&queue->gather.mutex);
    *table = (struct gather_table){0};
}

/* ---- Planning ---- */

/* The work in the kernel's terms. A plain list has one base, which adds nothing. */
struct plan {
    const mcax_gpu_copy_t *copy;
    mcax_gpu_repeats_t repeats;
    uint64_t longest_row;
    size_t row_count;
    uint64_t pieces;
};

/*
 * A warp copies a piece alone, so long spans are cut into rows, and one huge span among tiny ones still occupies the
 * whole grid. Returns false if the kernel should not take the work, or cannot count its pieces.
 */
static bool make_plan(const struct module *module, const mcax_gpu_work_t *work, struct plan *plan)
{
    static const mcax_gpu_base_t no_base;
    const mcax_gpu_copy_t *copy = &work->copy;
    *plan = (struct plan){.copy = copy,
                          .repeats = work->repeats ? *work->repeats : (mcax_gpu_repeats_t){&no_base, .base_count = 1}};
    uint64_t bytes = 0;
    for (size_t i = 0; i < copy->count; i++)
        bytes += copy->spans[i].size;
    if (module->config->batch == BATCH_AUTO && bytes > copy->count * SMALL_SPAN)
        return false;

    plan->longest_row = MAX(LEAST_ROW, roundup(howmany(bytes, MAX_CUTS), ROW_UNIT));
    /* It must equal what fill_tables writes, or the kernel would copy a row that an earlier launch has left. */
    for (const mcax_span_t *span = copy->spans; span < copy->spans + copy->count; span++)
        plan->row_count += span->size <= plan->longest_row ? span->size > 0 : howmany(span->size, plan->longest_row);
    plan->pieces = plan->row_count * plan->repeats.base_count;
    for (size_t i = 0; i < plan->repeats.stride_count; i++)
        if (__builtin_mul_overflow(plan->pieces, plan->repeats.strides[i].count, &plan->pieces))
            return false;
    return plan->pieces <= INT32_MAX;
}

static struct gather_base in_direction(const mcax_gpu_copy_t *copy, uint64_t local, uint64_t remote)
{
    return copy->is_put ? (struct gather_base){local, remote} : (struct gather_base){remote, local};
}

static void fill_tables(const struct plan *plan, struct gather_row *rows, struct gather_base *bases)
{
    const mcax_gpu_copy_t *copy = plan->copy;
    for (const mcax_span_t *span = copy->spans; span < copy->spans + copy->count; span++) {
        const struct gather_base start =
            in_direction(copy, device_pointer(copy->local) + span->local, device_pointer(copy->remote) + span->remote);
        for (uint64_t at = 0; at < span->size; at += plan->longest_row)
            *rows++ = (struct gather_row){start.from + at, start.to + at, MIN(span->size - at, plan->longest_row)};
    }
    for (size_t i = 0; i < plan->repeats.base_count; i++)
        bases[i] = in_direction(copy, plan->repeats.bases[i].local, plan->repeats.bases[i].remote);
}

/*
 * A kernel must use registered host memory by its device pointer. Usually that is the host address, and whether it is
 * depends only on the machine's GPUs, so one question settles it. Otherwise each registration has an offset of its own.
 * Then every base is translated, or in a plain list every row.
 */
static CUresult translate_host_side(const struct driver *cu, const struct plan *plan, struct gather_row *rows,
                                    struct gather_base *bases)
{
    const bool is_source = plan->copy->is_put == !plan->copy->local_queue, is_by_base = plan->pieces > plan->row_count;
    for (size_t i = 0; i < (is_by_base ? plan->repeats.base_count : plan->row_count); i++) {
        struct gather_row *row = &rows[is_by_base ? 0 : i];
        struct gather_base *base = &bases[is_by_base ? i : 0];
        uint64_t *in_row = is_source ? &row->from : &row->to, *in_base = is_source ? &base->from : &base->to;
        const uint64_t on_host = *in_row + *in_base;
        CUdeviceptr on_device;
        const CUresult result = cu->MemHostGetDevicePointer(&on_device, (void *)(uintptr_t)on_host, 0);
        if (result != CUDA_SUCCESS || (i == 0 && on_device == on_host))
            return result;
        *(is_by_base ? in_base : in_row) += on_device - on_host;
    }
    return CUDA_SUCCESS;
}

/* ---- Launching ---- */

/* The narrowest stride comes last in the work. The kernel gets it first, so that neighbouring warps copy neighbours. */
static CUresult launch(const struct module *module, CUfunction function, const struct plan *plan, void *table,
                       CUstream stream)
{
    const mcax_gpu_repeats_t *repeats = &plan->repeats;
    struct gather_base *bases = table;
    struct gather_row *rows = (struct gather_row *)(bases + repeats->base_count);
    fill_tables(plan, rows, bases);
    if (!plan->copy->local_queue || !plan->copy->remote_queue) {
        const CUresult result = translate_host_side(&module->cu, plan, rows, bases);
        if (result != CUDA_SUCCESS)
            return result;
    }

    struct gather_launch parameter = {device_pointer(rows), device_pointer(bases), (uint32_t)plan->pieces,
                                      (uint32_t)repeats->base_count, .stride_count = (uint32_t)repeats->stride_count};
    for (size_t i = 0; i < repeats->stride_count; i++) {
        const mcax_stride_t *stride = &repeats->strides[repeats->stride_count - 1 - i];
        const struct gather_base step = in_direction(plan->copy, stride->local, stride->remote);
        parameter.strides[i] = (struct gather_stride){step.from, step.to, (uint32_t)stride->count};
    }
    const uint64_t blocks = howmany(plan->pieces, GATHER_THREADS / GATHER_WARP);
    return module->cu.LaunchKernel(function, (unsigned)MIN(blocks, (uint64_t)module->config->kernel_blocks), 1, 1,
                                   GATHER_THREADS, 1, 1, 0, stream, (void *[]){&parameter}, NULL);
}

static void report_failed_launch(const struct module *module, struct gather *gather, CUresult result)
{
    driver_check(&module->cu, result, "cannot launch the gather kernel");
    mcax_log(module->instance, atomic_exchange(&gather->has_warned, true) ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "%s; this list of spans is copied more slowly", mcax_last_error());
}

/*
 * A kernel can access only the memory of its own context, and pinned host memory. A fault in it would make all later
 * CUDA calls in the process fail. The core has made sure that every span is mapped.
 */
static bool can_reach(const mcax_gpu_work_t *work)
{
    const mcax_gpu_copy_t *copy = &work->copy;
    return copy->local_queue && copy->remote_queue ? copy->local_queue == copy->remote_queue : work->is_host_pinned;
}

bool gather_launch(struct module *module, mcax_gpu_queue_t *queue, const mcax_gpu_work_t *work, CUstream stream,
                   struct gather_table *table)
{
    struct gather *gather = &queue->gather;
    const bool is_allowed = module->config->batch == BATCH_AUTO || module->config->batch == BATCH_KERNEL;
    const bool is_list = work->repeats || (!work->copy.is_plain && work->copy.count > FEW_SPANS);
    struct plan plan;
    if (!is_list || work->copy.count > MCAX_GPU_MAX_SPANS || !is_allowed || !can_reach(work) ||
        !make_plan(module, work, &plan))
        return false;
    if (!gather->function)
        load_once(module, gather);
    if (!gather->function)
        return false;

    const size_t size =
        plan.repeats.base_count * sizeof(struct gather_base) + plan.row_count * sizeof(struct gather_row);
    struct gather_arena *arena = arena_of(gather, work->channel);
    const CUresult result = launch(module, gather->function, &plan, acquire_table(gather, arena, table, size), stream);
    if (result != CUDA_SUCCESS) {
        gather_release(queue, table);
        report_failed_launch(module, gather, result);
        return false;
    }
    mcax_count(&module->counters[COUNT_LAUNCHES], 1);
    mcax_count(&module->counters[COUNT_STRIDED_LAUNCHES], work->repeats != NULL);
    return true;
}
