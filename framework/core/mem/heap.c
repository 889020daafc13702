/* mcax_alloc and mcax_free, and the record of the blocks. Their memory comes from heap_space.c. */
#include "core/mem/heap.h"

#include "core/mem/gpu_pin.h"
#include "core/mem/known_memory.h"
#include "core/mem/registration_cache.h"
#include "core/peer/btl_glue.h"
#include "core/progress/wait.h"
#include "link/mapping.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE /* glibc 2.37 */
#define MADV_COLLAPSE 25
#endif

/* While a block is made resident, the memory cgroup is read again after each step of this size. */
enum { POPULATE_STEP = 8 * HUGE_PAGE_SIZE };

struct block {
    mcax_segment_t segment;
    struct slab *slab;
    ptrdiff_t regions; /* that overlap it, and so forbid mcax_free */
    mcax_t *mcax;
    struct known_range known;
    struct pinnable pinnable;
    struct registrable registrable;
    struct registration_owner owner;
};

/* Overlapping ranges compare equal, so tfind finds a block that overlaps a range. */
static int compare_ranges(const void *left, const void *right)
{
    const mcax_segment_t *a = left, *b = right;
    uintptr_t a_start = (uintptr_t)a->base, b_start = (uintptr_t)b->base;
    return a_start + a->size <= b_start ? -1 : b_start + b->size <= a_start;
}

static struct block *find_overlap(mcax_t *mcax, const void *base, size_t size)
{
    const mcax_segment_t range = {.base = (void *)base, .size = size};
    struct block **found = size > 0 ? tfind(&range, &mem_of(mcax)->heap.segments, compare_ranges) : NULL;
    return found ? *found : NULL;
}

const mcax_segment_t *heap_segment_of(mcax_t *mcax, const void *base, size_t size)
{
    const struct block *block = find_overlap(mcax, base, size);
    return block && fits((uintptr_t)base - (uintptr_t)block->segment.base, size, block->segment.size) ? &block->segment
                                                                                                      : NULL;
}

struct registrable *heap_registrable_of(mcax_t *mcax, const void *base, size_t size)
{
    const mcax_segment_t *segment = heap_segment_of(mcax, base, size);
    return segment ? &container_of(segment, struct block, segment)->registrable : NULL;
}

mcax_status_t heap_check_range(mcax_t *mcax, const void *base, size_t size)
{
    const struct block *block = find_overlap(mcax, base, smaller(size, 1));
    const size_t left = block ? block->segment.size - ((uintptr_t)base - (uintptr_t)block->segment.base) : size;
    if (size <= left)
        return MCAX_OK;
    return mcax_fail(MCAX_INVALID,
                     "the %zu bytes at %p run %zu bytes past the end of their mcax_alloc block; to make one region of "
                     "several blocks, give mcax_register_ranges a range for each",
                     size, base, size - left);
}

/* The lowest block that the range overlaps. */
static struct block *first_overlap(mcax_t *mcax, const char *base, size_t size)
{
    struct block *first = NULL;
    for (struct block *block; (block = find_overlap(mcax, base, size)) != NULL; first = block)
        size = (uintptr_t)block->segment.base > (uintptr_t)base ? (uintptr_t)block->segment.base - (uintptr_t)base : 0;
    return first;
}

void heap_count_region(mcax_t *mcax, const void *base, size_t size, uint64_t newest_id, int change)
{
    uintptr_t end = (uintptr_t)base + size;
    for (struct block *block; (block = first_overlap(mcax, base, size)) != NULL;) {
        if (block->segment.id <= newest_id)
            block->regions += change;
        base = (char *)block->segment.base + block->segment.size;
        size = (uintptr_t)base < end ? end - (uintptr_t)base : 0;
    }
}

/* The kernel never refuses to size shared memory, but kills a process that touches too much. So refuse that here. */
static mcax_status_t check_size(size_t size)
{
    struct sysinfo machine;
    if (size == 0)
        return mcax_fail(MCAX_INVALID, "mcax_alloc needs a size above 0");
    if (sysinfo(&machine) == 0 && size / machine.mem_unit > machine.totalram + machine.totalswap)
        return mcax_fail(MCAX_NO_RESOURCE, "%zu bytes are more than this machine's memory and swap together", size);
    return MCAX_OK;
}

static void on_unpinned(mcax_t *mcax, struct registration_owner *owner)
{
    (void)owner;
    progress_wake_waiters(mcax);
}

static mcax_status_t add_block(mcax_t *mcax, struct block *block)
{
    mcax_segment_t *segment = &block->segment;
    if (!tsearch(block, &mem_of(mcax)->heap.segments, compare_ranges))
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to record an allocation");
    segment->id = ++mem_of(mcax)->heap.newest_id;
    known_memory_add(mcax, &block->known, segment->base, segment->size, NULL);
    pinnable_add(mcax, &block->pinnable, segment->base, segment->size);
    block->owner.on_released = on_unpinned;
    registrable_init(&block->registrable, segment->base, segment->size, NULL, &block->owner);
    return MCAX_OK;
}

/* Without the lock. */
static void release_block(void *item)
{
    struct block *block = item;
    known_memory_remove(block->mcax, &block->known);
    pinnable_remove(block->mcax, &block->pinnable);
    heap_space_give_back(&mem_of(block->mcax)->heap.space, &block->segment, block->slab);
    free(block);
}

/*
 * Page walks dominate the cost of scattered reads, so huge pages pay. Few machines give them to shared memory by
 * default, but since Linux 6.1 MADV_COLLAPSE makes one from any range that has at least one page present. This fails
 * only if others in the memory cgroup take the room meanwhile, as when all ranks of a job allocate their pools at once.
 */
static mcax_status_t use_huge_pages(mcax_t *mcax, char *base, size_t size)
{
    mcax_status_t status = MCAX_OK;
    for (size_t at = 0; status == MCAX_OK && at + HUGE_PAGE_SIZE <= size; at += HUGE_PAGE_SIZE) {
        if (madvise(base + at, 1, MADV_POPULATE_WRITE) < 0 || madvise(base + at, HUGE_PAGE_SIZE, MADV_COLLAPSE) < 0)
            break;
        if (at > 0 && at % POPULATE_STEP == 0)
            status = heap_space_check_room(&mem_of(mcax)->heap.space, size);
    }
    return status;
}

mcax_status_t mcax_alloc(mcax_t *mcax, size_t size, void **memory)
{
    if (!mcax || !memory)
        return fail_null(mcax ? "memory" : "mcax");
    *memory = NULL;
    mcax_status_t status = check_size(size);
    if (status != MCAX_OK)
        return status;
    struct block *block = malloc(sizeof *block);
    if (!block)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to record an allocation");
    *block = (struct block){.segment.size = size + -size % (size_t)getpagesize(), .mcax = mcax};
    status = heap_space_take(&mem_of(mcax)->heap.space, &block->segment, &block->slab);
    if (status != MCAX_OK) {
        free(block);
        return status;
    }

    char *base = block->segment.base;
    if (mcax->config.alloc_huge_pages)
        status = use_huge_pages(mcax, base, size);
    if (status == MCAX_OK) {
        struct thread *thread = progress_enter(mcax);
        status = progress_leave(mcax, thread, add_block(mcax, block));
    }
    if (status == MCAX_OK)
        *memory = base;
    else
        release_block(block);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): the tree has it */
}

static mcax_status_t remove_block(mcax_t *mcax, const void *memory, struct block **removed)
{
    struct block *block = find_overlap(mcax, memory, 1);
    if (!block || block->segment.base != memory)
        return mcax_fail(MCAX_INVALID, "%p did not come from this context's mcax_alloc, or is already freed", memory);
    if (block->regions > 0)
        return mcax_fail(MCAX_BUSY, "a region still covers the memory; deregister it first");

    tdelete(block, &mem_of(mcax)->heap.segments, compare_ranges);
    btls_segment_freed(mcax, &block->segment);
    *removed = block;
    return MCAX_OK;
}

static bool is_unpinned(void *block)
{
    return ((const struct block *)block)->owner.registrations == 0;
}

/* Pinned pages would outlive the block. This waits only for jobs, and never for a peer. */
static void unpin_block(mcax_t *mcax, struct thread *thread, struct block *block)
{
    registrable_evict(&block->registrable);
    if (!is_unpinned(block))
        progress_wait(mcax, thread, &(struct wait){is_unpinned, block, NEVER, .is_for_link = true});
}

mcax_status_t mcax_free(mcax_t *mcax, void *memory)
{
    if (!memory)
        return MCAX_OK;
    if (!mcax)
        return fail_null("mcax");
    struct block *block = NULL;
    struct thread *thread = progress_enter(mcax);
    mcax_status_t status = remove_block(mcax, memory, &block);
    if (block)
        unpin_block(mcax, thread, block);
    progress_leave(mcax, thread, status);
    if (block)
        release_block(block);
    return status;
}

void heap_destroy(mcax_t *mcax)
{
    tdestroy(mem_of(mcax)->heap.segments, release_block);
    heap_space_destroy(&mem_of(mcax)->heap.space);
}
