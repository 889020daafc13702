/* Expanding a batch's next pieces into the spans of one transfer. Nothing here needs the lock. */
#include "core/rma/batch.h"

#include "core/rma/path.h"
#include "core/rma/remote_import.h"
#include "core/rma/span_list.h"

/* ---- Groups and routes ---- */

void batch_start_next_group(struct batch_op *batch)
{
    struct position *next = &batch->next;
    while (next->next_span == batch->parts[next->part].pattern.span_count) {
        if (next->part + 1 == batch->part_count) {
            next->walker.passed = next->walker.bytes;
            return;
        }
        next->part++;
        next->next_span = 0;
    }
    struct pattern group = batch->parts[next->part].pattern;
    group.spans += next->next_span;
    group.span_count = smaller(group.span_count - next->next_span, batch->group_size);
    next->next_span += group.span_count;
    walker_init(&next->walker, &group, 0);
}

/* For a range of that part's remote. */
static enum path choose_path(const struct batch_op *batch, size_t part, const struct remote_range *range,
                             bool is_local_gpu)
{
    const struct rma_facts facts = {batch->bytes, is_local_gpu,
                                    part < batch->excluded_until ? batch->excluded_paths : 0};
    const enum path path = rma_choose_path(batch->parts[part].remote, range, facts);
    return path == PATH_STAGED ? PATH_PACKETS : path;
}

bool batch_group_needs_packets(const struct batch_op *batch)
{
    const struct part *part = &batch->parts[batch->next.part];
    if (part->remote->imports && part->local->has_several_queues)
        return false;
    for (size_t i = 0; i < part->remote->kind_count; i++) {
        const struct remote_range *range = part->remote->kinds[i].example;
        const struct remote_range *view = remote_range_for(range, part->local->queue);
        if ((part->local->has_host && choose_path(batch, batch->next.part, range, false) != PATH_PACKETS) ||
            (part->local->has_gpu && choose_path(batch, batch->next.part, view, true) != PATH_PACKETS))
            return false;
    }
    return true;
}

struct route batch_choose_route(const struct batch_op *batch, size_t part, const struct extent *local,
                                const struct remote_range *range)
{
    const mcax_btl_attachment_t *attachment = &range->attachment;
    const enum path path = choose_path(batch, part, range, local->queue != NULL);
    if (!(path & PATHS_ZCOPY))
        return (struct route){.path = path};
    if (path == PATH_GPU_RELAY)
        return (struct route){.path = path, .local_queue = local->queue};
    return (struct route){path, local->queue, attachment->gpu, attachment->method, attachment->mapped != NULL};
}

/* ---- Filling ---- */

/*
 * Spans are written as offsets from the first pair's bases. Those offsets wrap around for an extent that lies lower,
 * so a last pass makes them count from the lowest bases.
 */
struct filling {
    struct batch_op *batch;
    size_t count, pieces_left;
    uint64_t bytes_left;
    const struct extent *local, *remote; /* the pair of extents that the latest piece lay in */
    const mcax_btl_attachment_t *attachment;
    uint64_t local_shift, remote_shift; /* from an offset in the region to one in the span */
    size_t first_of_pair;               /* spans merge only within one pair */
    uintptr_t local_base, remote_base, lowest_local, lowest_remote;
};

static void open_window(struct filling *filling, const struct route *route, const struct extent *local,
                        const mcax_btl_attachment_t *attachment)
{
    struct window *window = &filling->batch->window;
    window->route = *route;
    window->attachment = attachment;
    filling->bytes_left = route->local_queue || route->remote_queue ? GPU_WINDOW_BYTES : HOST_WINDOW_BYTES;
    filling->local_base = filling->lowest_local = (uintptr_t)local->base;
    filling->remote_base = filling->lowest_remote = (uintptr_t)attachment->mapped;
}

/* Turns to the extents that the piece begins in. Returns false if that pair cannot be in this window. */
static bool turn_to_pair(struct filling *filling, mcax_span_t piece)
{
    struct batch_op *batch = filling->batch;
    struct window *window = &batch->window;
    const struct part *part = &batch->parts[batch->next.part];
    const struct extent *local = layout_find(part->local, piece.local);
    const struct extent *remote = layout_find(&part->remote->layout, piece.remote);
    if (filling->count > 0 && local == filling->local && remote == filling->remote)
        return true;

    const struct remote_range *range = remote_range_for(remote_range_of(part->remote, remote), local->queue);
    const struct route route = batch_choose_route(batch, batch->next.part, local, range);
    const bool is_btls = route.path == PATH_BTL_TRANSFER, is_relayed = route.path == PATH_GPU_RELAY;
    const mcax_btl_attachment_t *attachment = is_relayed ? &part->remote->relay : &range->attachment;
    if (filling->count == 0)
        open_window(filling, &route, local, attachment);
    else if (!are_same_route(&route, &window->route) || (is_btls && !btl_can_transfer_ranges(part->remote->peer)))
        return false;
    else
        window->attachment = NULL;

    const uintptr_t remote_base = (uintptr_t)range->attachment.mapped;
    filling->local = local;
    filling->remote = remote;
    filling->attachment = attachment;
    filling->local_shift = (uintptr_t)local->base - filling->local_base - local->start;
    filling->remote_shift = is_relayed ? 0 : (is_btls ? 0 : remote_base - filling->remote_base) - remote->start;
    filling->first_of_pair = filling->count;
    filling->lowest_local = smaller(filling->lowest_local, (uintptr_t)local->base);
    if (!is_btls && !is_relayed)
        filling->lowest_remote = smaller(filling->lowest_remote, remote_base);
    return true;
}

/*
 * The inner loop: adds pieces for as long as they begin in the current pair of extents. It works on copies, which the
 * compiler can keep in registers.
 */
static void fill_from_pair(struct filling *shared)
{
    struct batch_op *batch = shared->batch;
    mcax_span_t *spans = batch->window.spans;
    const mcax_btl_attachment_t **attachments = batch->window.attachments;
    const struct extent local = *shared->local, remote = *shared->remote;
    struct filling filling = *shared;
    struct walker walker = batch->next.walker;
    for (; filling.pieces_left > 0 && filling.bytes_left > 0 && !walker_is_at_end(&walker); filling.pieces_left--) {
        const mcax_span_t piece = walker_piece(&walker);
        if (!extent_has(&local, piece.local) || !extent_has(&remote, piece.remote))
            break;
        const uint64_t room = smaller(smaller(local.end - piece.local, remote.end - piece.remote), filling.bytes_left);
        const mcax_span_t span = {piece.local + filling.local_shift, piece.remote + filling.remote_shift,
                                  smaller(piece.size, room)};
        if (filling.count > filling.first_of_pair && spans_are_contiguous(spans[filling.count - 1], span)) {
            spans[filling.count - 1].size += span.size;
        } else {
            attachments[filling.count] = filling.attachment;
            spans[filling.count++] = span;
        }
        filling.bytes_left -= span.size;
        walker_step(&walker, span.size);
    }
    batch->window.transfer.bytes += walker.passed - batch->next.walker.passed;
    batch->next.walker = walker;
    *shared = filling;
}

static void close_window(const struct filling *filling)
{
    struct window *window = &filling->batch->window;
    const uint64_t local_shift = filling->local_base - filling->lowest_local;
    const uint64_t remote_shift = filling->remote_base - filling->lowest_remote;
    for (size_t i = 0; i < filling->count && (local_shift != 0 || remote_shift != 0); i++) {
        window->spans[i].local += local_shift;
        window->spans[i].remote += remote_shift;
    }
    window->transfer.base = (char *)filling->lowest_local;
    window->transfer.count = filling->count;
    window->transfer.gpu = window->route.local_queue;
    if (!(window->route.path & (PATH_BTL_TRANSFER | PATH_GPU_RELAY))) {
        window->mapping = (mcax_btl_attachment_t){.mapped = (void *)filling->lowest_remote,
                                                  .method = window->route.method,
                                                  .gpu = window->route.remote_queue};
        window->attachment = &window->mapping;
    }
}

void batch_fill_window(struct batch_op *batch)
{
    struct window *window = &batch->window;
    struct walker *walker = &batch->next.walker;
    struct filling filling = {batch, .pieces_left = batch->window_size, .bytes_left = 1};
    window->has_repeats = batch_fill_with_repeats(batch);
    if (window->has_repeats)
        return;
    window->start = batch->next;
    window->transfer = (mcax_transfer_t){.is_put = batch->is_put, .spans = window->spans};
    while (filling.pieces_left > 0 && filling.bytes_left > 0 && turn_to_pair(&filling, walker_piece(walker))) {
        fill_from_pair(&filling);
        if (!walker_is_at_end(walker))
            continue;
        const size_t part = batch->next.part;
        batch_start_next_group(batch);
        if (walker_is_at_end(walker) || !(window->route.path & PATHS_ZCOPY) ||
            (window->route.path == PATH_GPU_COPY && batch->next.part != part && batch_part_has_many_repeats(batch)))
            break;
    }
    close_window(&filling);
}
