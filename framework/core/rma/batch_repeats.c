/*
 * A window that is not expanded: some of a part's spans, for the accelerator to repeat by itself. Ranges lie at
 * unrelated addresses, so the strides that step from one range to another become a table of bases, and only the others
 * remain strides. The work here grows with the spans plus the bases. Nothing here needs the lock.
 */
#include "core/rma/batch.h"
#include "core/rma/remote_import.h"

enum {
    /* With fewer pieces, expanding costs less than ending the window early, which is another launch to wait for. */
    MANY_PIECES = 4096,
    /* Even where that costs no further launch, so few pieces are best left to merge and to the driver's own calls. */
    FEW_PIECES = 4,
    /* Like GPU_WINDOW_BYTES, this lets the copy end soon after an abort. */
    MOST_PIECES = 16 << 20,
};

/* The spans that the window takes, and their bounds: no repeat of them may cross from one extent into another. */
struct selection {
    const mcax_span_t *spans;
    size_t count;
    uint64_t bytes, pieces; /* with all of one part's repeats */
    uint64_t local_start, local_end, remote_start, remote_end;
};

static bool is_inside(const struct extent *extent, uint64_t offset, uint64_t size)
{
    return offset >= extent->start && offset + size <= extent->end;
}

/* Takes spans from `next` on, for as long as they lie in the extents of the first, and the window has room. */
static struct selection select_spans(const struct batch_op *batch)
{
    const struct part *part = &batch->parts[batch->next.part];
    const mcax_span_t *first = batch->next.walker.span, *end = part->pattern.spans + part->pattern.span_count;
    const struct extent *local = layout_find(part->local, first->local);
    const struct extent *remote = layout_find(&part->remote->layout, first->remote);
    const uint64_t repeats = part->pieces / part->pattern.span_count;
    struct selection taken = {first, .local_start = UINT64_MAX, .remote_start = UINT64_MAX};
    for (const mcax_span_t *span = first; span < end && taken.count < MCAX_GPU_MAX_SPANS; span++, taken.count++) {
        if (!is_inside(local, span->local, span->size) || !is_inside(remote, span->remote, span->size) ||
            repeats > MOST_PIECES - taken.pieces || span->size * repeats > GPU_WINDOW_BYTES - taken.bytes)
            break;
        taken.pieces += repeats;
        taken.bytes += span->size * repeats;
        taken.local_start = smaller(taken.local_start, span->local);
        taken.local_end = larger(taken.local_end, span->local + span->size);
        taken.remote_start = smaller(taken.remote_start, span->remote);
        taken.remote_end = larger(taken.remote_end, span->remote + span->size);
    }
    return taken;
}

/*
 * Adds a base for each repeat of `steps`, whose one span stands for the selected ones. Returns false, having added
 * none, unless each repeat lies within one pair of extents, and all take the window's route.
 */
static bool add_bases(struct batch_op *batch, size_t part_index, const struct pattern *steps,
                      const struct selection *bounds)
{
    struct window *window = &batch->window;
    const struct part *part = &batch->parts[part_index];
    mcax_gpu_base_t *bases = (mcax_gpu_base_t *)window->spans;
    size_t count = window->repeats.base_count;
    struct walker walker;
    for (walker_init(&walker, steps, 0); !walker_is_at_end(&walker); walker_step(&walker, 1)) {
        const uint64_t local_start = bounds->local_start + walker.local;
        const uint64_t remote_start = bounds->remote_start + walker.remote;
        const struct extent *local = layout_find(part->local, local_start);
        const struct extent *remote = layout_find(&part->remote->layout, remote_start);
        const struct remote_range *range = remote_range_for(remote_range_of(part->remote, remote), local->queue);
        const struct route route = batch_choose_route(batch, part_index, local, range);
        if (count == 0)
            window->route = route;
        if (count == smaller(batch->window_size, MCAX_GPU_MAX_BASES) || route.path != PATH_GPU_COPY ||
            !are_same_route(&route, &window->route) || bounds->local_end + walker.local > local->end ||
            bounds->remote_end + walker.remote > remote->end)
            return false;
        bases[count++] = (mcax_gpu_base_t){(uintptr_t)local->base - local->start + walker.local,
                                           (uintptr_t)range->attachment.mapped - remote->start + walker.remote};
    }
    window->repeats.base_count = count;
    return true;
}

/* Bit i of `in_table` says that stride i becomes bases. The others go into the window, and widen the bounds. */
static struct pattern divide_strides(const struct pattern *pattern, unsigned in_table, mcax_gpu_repeats_t *repeats,
                                     struct selection *bounds)
{
    static const mcax_span_t one_byte = {.size = 1};
    struct pattern steps = {&one_byte, .span_count = 1};
    for (uint32_t i = 0; i < pattern->stride_count; i++) {
        const mcax_stride_t stride = pattern->strides[i];
        if (in_table & 1U << i) {
            steps.strides[steps.stride_count++] = stride;
            continue;
        }
        repeats->strides[repeats->stride_count++] = stride;
        bounds->local_end += (stride.count - 1) * stride.local;
        bounds->remote_end += (stride.count - 1) * stride.remote;
    }
    return steps;
}

/*
 * Finds strides to turn into bases, trying none first and then the widest. Then it adds the bases of the parts that
 * follow with the same pattern. Returns how many parts the window has, which is 0 if no choice fits the ranges.
 */
static size_t make_bases(struct batch_op *batch, const struct selection *taken)
{
    const size_t first = batch->next.part;
    const struct pattern *pattern = &batch->parts[first].pattern;
    for (unsigned in_table = 0; in_table < 1U << pattern->stride_count; in_table++) {
        struct selection bounds = *taken;
        batch->window.repeats = (mcax_gpu_repeats_t){.bases = (mcax_gpu_base_t *)batch->window.spans};
        const struct pattern steps = divide_strides(pattern, in_table, &batch->window.repeats, &bounds);
        if (!add_bases(batch, first, &steps, &bounds))
            continue;
        const size_t most = taken->count < pattern->span_count
                                ? 1
                                : smaller(MOST_PIECES / taken->pieces, GPU_WINDOW_BYTES / taken->bytes);
        size_t count = 1;
        while (count < most && first + count < batch->part_count &&
               batch->parts[first + count].pattern.spans == pattern->spans &&
               add_bases(batch, first + count, &steps, &bounds))
            count++;
        return count;
    }
    return 0;
}

/* Returns the first base, and subtracts it from each. */
static mcax_gpu_base_t count_bases_from_first(struct window *window)
{
    mcax_gpu_base_t *bases = (mcax_gpu_base_t *)window->spans;
    const mcax_gpu_base_t first = bases[0];
    for (size_t i = 0; i < window->repeats.base_count; i++)
        bases[i] = (mcax_gpu_base_t){bases[i].local - first.local, bases[i].remote - first.remote};
    return first;
}

bool batch_part_has_many_repeats(const struct batch_op *batch)
{
    const struct part *part = &batch->parts[batch->next.part];
    return batch->may_repeat && part->pattern.stride_count > 0 && part->pieces >= MANY_PIECES;
}

bool batch_fill_with_repeats(struct batch_op *batch)
{
    struct window *window = &batch->window;
    struct position *next = &batch->next;
    const struct part *part = &batch->parts[next->part];
    const bool has_twin = next->part + 1 < batch->part_count && part[1].pattern.spans == part->pattern.spans;
    if (!batch->may_repeat || next->walker.passed > 0 || (part->pattern.stride_count == 0 && !has_twin))
        return false;
    const struct selection taken = select_spans(batch);
    const size_t parts = taken.count > 0 ? make_bases(batch, &taken) : 0;
    const size_t next_span = (size_t)(taken.spans - part->pattern.spans) + taken.count;
    const bool is_last = next->part + parts == batch->part_count && next_span == part->pattern.span_count;
    const uint64_t pieces = parts * taken.pieces;
    if (pieces == taken.count || pieces <= (is_last ? FEW_PIECES : MANY_PIECES - 1))
        return false;

    const mcax_gpu_base_t origin = count_bases_from_first(window);
    window->start = *next;
    window->transfer = (mcax_transfer_t){.is_put = batch->is_put,
                                         .base = (char *)(uintptr_t)origin.local,
                                         .spans = taken.spans,
                                         .count = taken.count,
                                         .bytes = parts * taken.bytes,
                                         .gpu = window->route.local_queue};
    window->mapping =
        (mcax_btl_attachment_t){.mapped = (void *)(uintptr_t)origin.remote, .gpu = window->route.remote_queue};
    window->attachment = &window->mapping;
    next->part += parts - 1;
    next->next_span = next_span;
    batch_start_next_group(batch);
    return true;
}
