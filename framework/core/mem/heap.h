/* The shared heap: the blocks that mcax_alloc has given out. A btl knows each block as a segment. */
#ifndef CORE_MEM_HEAP_H
#define CORE_MEM_HEAP_H

#include "core/mem/mem.h"

/* The segment that holds all of these bytes, or NULL. */
const mcax_segment_t *heap_segment_of(mcax_t *mcax, const void *base, size_t size);
/* The same block, for the cache of registrations. */
struct registrable *heap_registrable_of(mcax_t *mcax, const void *base, size_t size);

/* Fails with MCAX_INVALID for a range that starts in a block and runs past its last page. */
mcax_status_t heap_check_range(mcax_t *mcax, const void *base, size_t size);

static inline uint64_t heap_newest_segment(const mcax_t *mcax)
{
    return mem_of(mcax)->heap.newest_id;
}

/*
 * Adds `change` to the count of regions on each segment that overlaps these bytes. Segments newer than `newest_id` are
 * left out: they were allocated after the region was registered, so it was never counted on them.
 */
void heap_count_region(mcax_t *mcax, const void *base, size_t size, uint64_t newest_id, int change);
void heap_destroy(mcax_t *mcax);

#endif
