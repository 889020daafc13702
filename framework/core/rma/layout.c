/* Building a layout, and searching one that has many extents. */
#include "core/rma/layout.h"

void layout_append(struct layout *layout, uint64_t size, void *base, mcax_gpu_queue_t *queue)
{
    const bool is_first = layout->count == 0;
    *(layout->list ? &layout->list[layout->count] : &layout->only) =
        (struct extent){layout->size, layout->size + size, base, .queue = queue};
    layout->count++;
    layout->size += size;
    layout->uniform_size = is_first || size == layout->uniform_size ? size : 0;
    if (is_first || (uintptr_t)base < (uintptr_t)layout->lowest)
        layout->lowest = base;
    layout->has_several_queues |= queue && layout->queue && queue != layout->queue;
    layout->queue = queue ? queue : layout->queue;
    *(queue ? &layout->has_gpu : &layout->has_host) = true;
}

void layout_set_base(struct layout *layout, size_t index, void *base, mcax_gpu_queue_t *queue)
{
    struct extent *extent = layout->list ? &layout->list[index] : &layout->only;
    extent->base = base;
    extent->queue = queue;
}

void layout_set_guarded(struct layout *layout, size_t index)
{
    (layout->list ? &layout->list[index] : &layout->only)->is_guarded = true;
    layout->has_guarded = true;
}

const struct extent *layout_search(const struct layout *layout, uint64_t offset)
{
    if (layout->uniform_size > 0) /* as the layers of a KV cache are */
        return &layout->list[offset / layout->uniform_size];
    size_t low = 0, high = layout->count - 1;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (offset < layout->list[middle].end)
            high = middle;
        else
            low = middle + 1;
    }
    return &layout->list[low];
}
