/*
 * A layout turns an offset in a region into an address. A region's ranges that are not empty are its extents, and they
 * follow each other with no gaps. A layout never changes once it is complete, so it can be read without the lock.
 */
#ifndef CORE_RMA_LAYOUT_H
#define CORE_RMA_LAYOUT_H

#include "core/util/base.h"

#include <mcax/accelerator.h>

struct extent {
    uint64_t start, end;     /* offsets in the region */
    char *base;              /* in this process. In a remote's layout it is NULL unless the range is mapped */
    mcax_gpu_queue_t *queue; /* NULL unless `base` is GPU memory */
    bool is_guarded;         /* in a region: a peer's access to it may fault; see mem/guard.h */
};

/* A copy by value is valid for as long as `list` is. */
struct layout {
    size_t count;        /* at least 1 once it is complete: an empty region has one empty extent */
    struct extent *list; /* room that its owner provides, or NULL if there will be only one extent */
    struct extent only;
    uint64_t size;
    uint64_t uniform_size;   /* of every extent, or 0 if they differ */
    char *lowest;            /* the lowest base */
    mcax_gpu_queue_t *queue; /* of the latest extent that is on a GPU */
    bool has_host, has_gpu, has_several_queues, has_guarded;
};

void layout_append(struct layout *layout, uint64_t size, void *base, mcax_gpu_queue_t *queue);
/* For a remote's layout, whose extents are appended before they are mapped. It leaves the layout's summary alone. */
void layout_set_base(struct layout *layout, size_t index, void *base, mcax_gpu_queue_t *queue);

void layout_set_guarded(struct layout *layout, size_t index);

static inline const struct extent *layout_extents(const struct layout *layout)
{
    return layout->list ? layout->list : &layout->only;
}

const struct extent *layout_search(const struct layout *layout, uint64_t offset) __attribute__((returns_nonnull));

/* The extent that holds the byte at `offset`, which must be in the region. */
static inline const struct extent *layout_find(const struct layout *layout, uint64_t offset)
{
    return layout->count == 1 ? layout_extents(layout) : layout_search(layout, offset);
}

static inline uint64_t extent_size(const struct extent *extent)
{
    return extent->end - extent->start;
}

static inline bool extent_has(const struct extent *extent, uint64_t offset)
{
    return offset >= extent->start && offset < extent->end;
}

static inline char *extent_address(const struct extent *extent, uint64_t offset)
{
    return extent->base + (offset - extent->start);
}

#endif
