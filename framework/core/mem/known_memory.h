/*
 * Memory whose kind is known without asking the accelerator's driver, a query that costs more than a small message: the
 * calling thread's stack, the blocks of mcax_alloc, and regions. Nothing else is remembered, since an address that was
 * host memory can be unmapped, and then become a GPU's.
 *
 * Buffers are classified before the context's lock is taken, so the tree of ranges has a lock of its own. Each thread
 * also caches the host ranges that it found last. Those entries hold while `known_memory_epoch` stays the same, and any
 * removal changes that. A context with no accelerator records nothing.
 */
#ifndef CORE_MEM_KNOWN_MEMORY_H
#define CORE_MEM_KNOWN_MEMORY_H

#include "core/mem/mem.h"

/* Part of a block or a region. */
struct known_range {
    struct range_node node;        /* `end` is 0 while it is not in the tree */
    const mcax_gpu_memory_t *gpu;  /* NULL for host memory */
    struct gpu_mappings *mappings; /* of its region, or NULL. The region sets it before the range is recorded */
};

/* It is global, as the threads' caches are: they serve every context. */
extern _Atomic uint64_t known_memory_epoch;

/* `range` starts as zeroes. `gpu` must last until the removal, which does nothing for a range that is not recorded. */
void known_memory_add(mcax_t *mcax, struct known_range *range, const void *base, size_t size,
                      const mcax_gpu_memory_t *gpu);
void known_memory_remove(mcax_t *mcax, struct known_range *range);

/* Returns whether the bytes are known, and then describes them as the accelerator's `classify` would. */
bool known_memory_find(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory);

/*
 * The bytes from `start` to `end` lie in the mapping `id` of VMM memory, or in none if that is 0. Returns the mappings
 * of some region that has other memory there, or NULL. Only a caller that has the lock may use that pointer.
 */
struct gpu_mappings *known_memory_find_stale(const mcax_t *mcax, uintptr_t start, uintptr_t end, uint64_t id);

/* Whether the thread's own record shows this to be host memory. It takes no lock, and calls no function. */
static inline bool known_memory_is_cached(const struct thread *thread, const void *data)
{
    const struct host_cache *cache = &thread->host_cache;
    if ((uintptr_t)data - cache->stack.start < cache->stack.size)
        return true;
    if (cache->epoch != atomic_load_explicit(&known_memory_epoch, memory_order_relaxed))
        return false;
    for (size_t i = 0; i < CACHED_HOST_RANGES; i++)
        if ((uintptr_t)data - cache->ranges[i].start < cache->ranges[i].size)
            return true;
    return false;
}

#endif
