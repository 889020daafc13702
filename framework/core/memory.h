/* What mcax_alloc has given out. */
#ifndef CORE_MEMORY_H
#define CORE_MEMORY_H

#include "core/context.h"

/* The segment that holds all of these bytes, or NULL. */
const mcax_segment_t *memory_segment_of(mcax_t *mcax, const void *base, size_t size);
/* Counts a region on, or off, each segment that it overlaps and that is no newer than `newest_id`. */
void memory_cover(mcax_t *mcax, const void *base, size_t size, uint64_t newest_id, int change);
void memory_destroy(mcax_t *mcax);

#endif
