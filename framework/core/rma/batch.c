/* mcax_read and mcax_write: checking their batches, copying small ones inline, and making operations of the rest. */
#include "core/rma/batch.h"

#include "core/mem/gpu_stream_wait.h"
#include "core/rma/access.h"
#include "core/rma/attach.h"
#include "core/rma/remap.h"

#include <inttypes.h>
#include <stdlib.h>

/* One call. A batch whose `local` is NULL refers to `buffer`. */
struct batch_call {
    mcax_t *mcax;
    const mcax_batch_t *batches;
    size_t count;
    bool is_put;
    struct layout buffer;
    struct reach total; /* only its `bytes` and `pieces` */
    uint64_t number;    /* for remap_check_batch */
};

static const struct layout *local_layout(const struct batch_call *call, const mcax_batch_t *batch)
{
    return batch->local ? &batch->local->layout : &call->buffer;
}

static struct pattern pattern_of(const mcax_batch_t *batch)
{
    struct pattern pattern = {batch->spans, batch->span_count, .stride_count = (uint32_t)batch->stride_count};
    for (size_t i = 0; i < batch->stride_count; i++)
        pattern.strides[i] = batch->strides[i];
    return pattern;
}

/*
 * Whether a batch has the same list of spans as the one before it, and equal strides. A caller with a region for each
 * tensor passes such twins. Their list is measured and copied only once.
 */
static bool is_twin(const mcax_batch_t *batch, const mcax_batch_t *first)
{
    return batch > first && batch->spans == batch[-1].spans && batch->span_count == batch[-1].span_count &&
           batch->stride_count == batch[-1].stride_count &&
           (batch->stride_count == 0 ||
            memcmp(batch->strides, batch[-1].strides, batch->stride_count * sizeof *batch->strides) == 0);
}

/* ---- Checks ---- */

static mcax_status_t check_fields(const mcax_t *mcax, const mcax_batch_t *batch)
{
    if (!batch->local || !batch->remote)
        return fail_null(batch->local ? "remote" : "local");
    if ((!batch->spans && batch->span_count > 0) || (!batch->strides && batch->stride_count > 0))
        return fail_null(batch->spans || batch->span_count == 0 ? "strides" : "spans");
    if (batch->local->mcax != mcax || batch->remote->mcax != mcax)
        return mcax_fail(MCAX_INVALID, "the regions and remotes of one call must all belong to one context");
    if (batch->local->is_remapped)
        return remap_fail_local();
    if (batch->local->is_revoked)
        return mcax_fail(MCAX_INVALID, "the local region is being deregistered; register its memory again");
    if (batch->stride_count > MCAX_MAX_STRIDES)
        return mcax_fail(MCAX_INVALID, "%zu strides are more than the %d that a batch takes; make several batches",
                         batch->stride_count, MCAX_MAX_STRIDES);
    return batch->span_count <= MAX_SPANS ? MCAX_OK : fail_too_many_spans(batch->span_count);
}

static mcax_status_t fail_outside(mcax_status_t status, const char *side, uint64_t end, uint64_t size)
{
    return mcax_fail(
        status, "its spans and strides reach up to offset %" PRIu64 " in the %s region, which has %" PRIu64 " bytes",
        end, side, size);
}

/* Adds the batch to the call's total. *reach is that of the batch before it, and becomes its own. */
static mcax_status_t check_bounds(struct batch_call *call, const mcax_batch_t *batch, struct reach *reach)
{
    const unsigned access = call->is_put ? MCAX_WRITE : MCAX_READ;
    const struct pattern pattern = pattern_of(batch);
    if (!remote_allows(batch->remote, access, 0, 0))
        return fail_denied(batch->remote, access, 0, 0);
    if ((!is_twin(batch, call->batches) && !pattern_measure(&pattern, reach)) ||
        __builtin_add_overflow(call->total.bytes, reach->bytes, &call->total.bytes))
        return mcax_fail(MCAX_INVALID, "its offsets or its number of bytes overflow 64 bits; is a stride negative?");
    if (reach->remote_end > batch->remote->shape.size)
        return fail_outside(MCAX_DENIED, "remote", reach->remote_end, batch->remote->shape.size);
    if (reach->local_end > batch->local->layout.size)
        return fail_outside(MCAX_INVALID, "local", reach->local_end, batch->local->layout.size);
    call->total.pieces += smaller(reach->pieces, UINT64_MAX - call->total.pieces);
    return region_has_vmm(batch->local) ? remap_check_batch(batch->local, &pattern, call->total.pieces, &call->number)
                                        : MCAX_OK;
}

static mcax_status_t check_batches(struct batch_call *call)
{
    struct reach reach = {0};
    for (size_t i = 0; i < call->count; i++) {
        mcax_status_t status = check_fields(call->mcax, &call->batches[i]);
        if (status == MCAX_OK)
            status = check_bounds(call, &call->batches[i], &reach);
        if (status != MCAX_OK)
            return mcax_fail(status, "batch %zu: %s", i, mcax_last_error());
    }
    return MCAX_OK;
}

/* ---- Inline ---- */

static bool may_be_inline(const struct batch_call *call, const mcax_completion_t *done)
{
    if (!rma_is_small_batch(call->total.bytes, call->total.pieces) || stream_wait_is_pending(done))
        return false;
    for (const mcax_batch_t *batch = call->batches; batch < call->batches + call->count; batch++)
        if (local_layout(call, batch)->has_gpu ||
            !atomic_load_explicit(&batch->remote->is_visible, memory_order_relaxed))
            return false;
    return true;
}

/* Returns how many bytes that was. */
static uint64_t copy_pieces(const struct batch_call *call, const mcax_batch_t *batch)
{
    struct pattern pattern = pattern_of(batch);
    pattern.outer = pattern.stride_count;
    struct walker walker;
    for (walker_init(&walker, &pattern, 0); !walker_is_at_end(&walker);) {
        mcax_span_t piece = walker_piece(&walker);
        if (piece.size > 0) {
            const struct extent *local = layout_find(local_layout(call, batch), piece.local);
            const struct extent *remote = layout_find(&batch->remote->layout, piece.remote);
            piece.size = smaller(piece.size, smaller(local->end - piece.local, remote->end - piece.remote));
            copy_span(call->is_put, extent_address(local, piece.local), extent_address(remote, piece.remote),
                      piece.size);
        }
        walker_step(&walker, piece.size);
    }
    return walker.passed;
}

/* Takes the batches that it has copied off the call. It stops at a remote that has just been hidden. */
static void copy_inline(struct batch_call *call, struct thread *thread)
{
    for (; call->count > 0 && acquire_mapping(call->batches->remote, thread); call->batches++, call->count--) {
        const uint64_t bytes = copy_pieces(call, call->batches);
        traffic_count_block(call->batches->remote->lanes, thread->lane, call->is_put, bytes);
        release_mapping(NULL, thread);
    }
}

/* ---- As operations ---- */

/* About how often a walk through so many bytes passes from one extent into the next. */
static uint64_t count_crossings(uint64_t bytes, uint64_t size, uint64_t extents)
{
    return extents > 1 ? smaller(bytes / larger(size / extents, 1), GPU_WINDOW) + 1 : 0;
}

/* Copies the spans to *room, and advances that. */
static void simplify_part(struct part *part, mcax_span_t **room)
{
    part->bytes = pattern_simplify(&part->pattern, *room);
    *room += part->pattern.span_count;
    part->pieces = part->pattern.span_count;
    for (uint32_t i = 0; i < part->pattern.stride_count; i++)
        part->pieces *= part->pattern.strides[i].count;
}

/* Returns how many pieces to expect, or just more than any window takes. */
static uint64_t add_part(struct batch_op *batch, const mcax_batch_t *given, bool is_twin, mcax_span_t **room)
{
    const struct region_shape *shape = &given->remote->shape;
    struct part *part = &batch->parts[batch->part_count++];
    *part = is_twin ? part[-1] : (struct part){.pattern = pattern_of(given), .batch = batch};
    part->remote = given->remote;
    part->region = given->local;
    part->local = given->local ? &given->local->layout : &batch->buffer;
    if (!is_twin)
        simplify_part(part, room);
    if (part->bytes == 0)
        return 0;
    batch->bytes += part->bytes;
    return smaller(part->pieces, GPU_WINDOW) + count_crossings(part->bytes, part->local->size, part->local->count) +
           count_crossings(part->bytes, shape->size, shape->range_count);
}

/* For `count` of the call's batches. NULL when out of memory. */
static struct batch_op *create_batch_op(const struct batch_call *call, const mcax_batch_t *given, size_t count)
{
    size_t span_count = 0;
    for (size_t i = 0; i < count; i++)
        span_count += is_twin(&given[i], given) ? 0 : given[i].span_count;
    struct batch_op *batch = malloc(sizeof *batch + count * sizeof(struct part) + span_count * sizeof(mcax_span_t));
    if (!batch)
        return NULL;
    *batch = (struct batch_op){.is_put = call->is_put, .buffer = call->buffer};

    mcax_span_t *spans = (mcax_span_t *)&batch->parts[count];
    uint64_t pieces = 0;
    bool has_gpu = false;
    for (size_t i = 0; i < count; i++) {
        pieces += add_part(batch, &given[i], is_twin(&given[i], given), &spans);
        has_gpu |= batch->parts[i].local->has_gpu || given[i].remote->shape.gpu != REGION_ON_HOST;
    }
    batch->may_repeat = has_gpu && gpu_ops(call->mcax) && gpu_ops(call->mcax)->submit;
    batch->window_size = smaller(pieces, has_gpu ? GPU_WINDOW : HOST_WINDOW);
    return batch;
}

static void free_batch_ops(struct batch_op *list)
{
    for (struct batch_op *next; list; list = next) {
        next = list->next_in_call;
        free(list);
    }
}

/* One for each stretch of the call's batches that have the same owner, in a list. NULL when out of memory. */
static struct batch_op *create_batch_ops(const struct batch_call *call)
{
    struct batch_op *list = NULL, **tail = &list;
    for (const mcax_batch_t *first = call->batches, *end = first + call->count, *next; first < end; first = next) {
        for (next = first + 1; next < end && next->remote->owner_context == first->remote->owner_context;)
            next++;
        *tail = create_batch_op(call, first, (size_t)(next - first));
        if (!*tail) {
            free_batch_ops(list);
            return NULL;
        }
        tail = &(*tail)->next_in_call;
    }
    return list;
}

/* Either every batch gets its operation, or none does. */
static mcax_status_t adopt_in_call(const struct batch_call *given, struct batch_op *list, struct call *call)
{
    for (const mcax_batch_t *batch = given->batches; batch < given->batches + given->count; batch++) {
        if (batch->local && batch->local->is_revoked) /* by another thread, since the check */
            return check_fields(given->mcax, batch);
        mcax_status_t status = remote_prepare(batch->remote);
        if (status != MCAX_OK)
            return status;
    }
    for (struct batch_op *batch = list; batch; batch = batch->next_in_call) {
        if (batch_join_call(batch, call))
            continue;
        for (; list != batch; list = list->next_in_call)
            op_finish(list->op);
        return MCAX_NO_RESOURCE;
    }
    return MCAX_OK;
}

static mcax_status_t start_ops(const struct batch_call *given, mcax_completion_t *done)
{
    struct batch_op *list = create_batch_ops(given);
    if (!list)
        return call_refuse(done, mcax_fail(MCAX_NO_RESOURCE, "no memory is left to copy the lists of spans"));

    struct call call;
    call_begin(&call, given->mcax, progress_enter(given->mcax), done);
    const mcax_status_t status = adopt_in_call(given, list, &call);
    if (status != MCAX_OK) {
        free_batch_ops(list);
        return call_end(&call, status);
    }
    for (struct batch_op *next; list; list = next) {
        next = list->next_in_call;
        batch_submit(list);
    }
    return call_end(&call, MCAX_OK);
}

/* ---- The calls ---- */

static mcax_status_t move_checked(struct batch_call *call, mcax_completion_t *done)
{
    const size_t count = call->count;
    if (may_be_inline(call, done))
        copy_inline(call, thread_self());
    if (call->count > 0) {
        const mcax_status_t status = start_ops(call, done);
        return done && call->count < count ? MCAX_OK
                                           : status; /* once bytes have moved, only `done` reports a failure */
    }
    if (call->total.bytes > MAX_INLINE_BYTES)
        mcax_count(&call->mcax->counters[COUNT_ZERO_COPY_BYTES], (int64_t)call->total.bytes);
    return finish_inline(done);
}

mcax_status_t batch_move_buffer(mcax_remote_t *remote, bool is_put, void *base, const mcax_span_t *spans, size_t count,
                                struct gpu_buffer *gpu, mcax_completion_t *done)
{
    const mcax_batch_t batch = {.remote = remote, spans, count};
    const struct pattern pattern = pattern_of(&batch);
    struct batch_call call = {remote->mcax, &batch, 1, .is_put = is_put};
    pattern_measure(&pattern, &call.total);
    layout_append(&call.buffer, call.total.local_end, base, gpu ? gpu->memory.queue : NULL);
    free(gpu);
    return move_checked(&call, done);
}

static mcax_status_t move_batches(const mcax_batch_t *batches, size_t count, bool is_put, mcax_completion_t *done)
{
    if (count == 0)
        return finish_inline(done);
    if (!batches || !batches->remote)
        return call_refuse(done, fail_null(batches ? "remote" : "batches"));
    struct batch_call call = {batches->remote->mcax, batches, count, .is_put = is_put};
    if (!call_may_use(call.mcax, thread_self(), done))
        return call_refuse_completion(done);
    const mcax_status_t status = check_batches(&call);
    return status == MCAX_OK ? move_checked(&call, done) : call_refuse(done, status);
}

mcax_status_t mcax_read(const mcax_batch_t *batches, size_t count, mcax_completion_t *done)
{
    return move_batches(batches, count, false, done);
}

mcax_status_t mcax_write(const mcax_batch_t *batches, size_t count, mcax_completion_t *done)
{
    return move_batches(batches, count, true, done);
}
