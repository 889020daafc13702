/*
 * A batch's operation. It waits for its attaches, and then takes one window after another through expansion and
 * transfer. It ends when the last has moved or been handed to a run; runs are operations of their own on the same
 * completion.
 */
#include "core/rma/batch.h"

#include "core/mem/gpu_stream_wait.h"
#include "core/rma/attach.h"
#include "core/rma/path.h"
#include "core/rma/region.h"
#include "core/rma/request.h"
#include "core/rma/run.h"

#include <stdlib.h>

/* A window up to this size takes a few microseconds to expand, which is less than a task would cost. */
enum { QUICK_WINDOW = 1024 };

DEFINE_OP_STATE(batch_of, struct batch_op *);

static void advance(struct op *op);

/* ---- Ending ---- */

static const char *explain(const struct batch_op *batch, mcax_status_t status)
{
    if (status == MCAX_CANCELLED && batch->op->is_aborted)
        return ABORTED_ERROR;
    return remote_error(batch->culprit ? batch->culprit : batch->parts->remote, status);
}

/* With `error` NULL, the message follows from the status. */
static void end_batch(struct batch_op *batch, mcax_status_t status, const char *error)
{
    struct peer *peer = batch->op->peer;
    if (status == MCAX_OK)
        op_finish(batch->op);
    else
        op_fail(batch->op, status, "%s", error ? error : explain(batch, status));
    batches_admit_waiting(peer); /* this one may have been admitted, and leave its place unused */
    for (struct part *part = batch->parts; part < batch->parts + batch->part_count; part++) {
        region_release(part->region);
        DL_DELETE(part->remote->parts, part);
        remote_end_op(part->remote);
    }
    free(batch->window.spans);
    free(batch);
}

/* It never ends the batch itself, since that could free a remote that the caller is working on. */
static void halt(struct batch_op *batch, mcax_status_t status, const mcax_remote_t *culprit)
{
    if (batch->status != MCAX_OK)
        return;
    batch->status = status;
    batch->culprit = culprit;
    if (batch->op->transfer)
        zcopy_stop(batch->op, status);
    else if (!batch->is_expanding)
        op_defer(batch->op, advance);
}

void batches_halt(const mcax_remote_t *remote)
{
    for (const struct part *part = remote->parts; part; part = part->next)
        halt(part->batch, remote->status, remote);
}

void batch_mark_begun(struct op *op)
{
    const uint64_t serial = op->serial;
    for (op = op_first_sibling(op); op && op->serial == serial; op = op->done_next) {
        if (op->type == &request_type)
            request_of(op)->has_begun = true;
        else
            (*batch_of(op))->has_begun = true;
    }
}

static void cancel_batch(struct op *op)
{
    struct batch_op *batch = *batch_of(op);
    if (batch->has_begun)
        return;
    if (op->transfer)
        zcopy_cancel(op);
    else
        halt(batch, MCAX_CANCELLED, NULL);
}

static void abort_batch(struct op *op)
{
    halt(*batch_of(op), MCAX_CANCELLED, NULL);
}

static void abandon_batch(struct op *op)
{
    halt(*batch_of(op), op->peer->teardown.status, NULL);
}

/* ---- The application's streams ---- */

/* Returns whether the batch has been deferred, to go on from `at`. A batch that has begun is past its streams. */
static bool defer_for_streams(struct batch_op *batch, const struct position *at, enum path path)
{
    const struct window *window = &batch->window;
    if (batch->has_begun || !stream_wait_holds_copy(batch->op, path, window->attachment, &window->transfer, advance))
        return false;
    batch->next = *at;
    return true;
}

/* ---- Runs ---- */

void batches_admit_waiting(struct peer *peer)
{
    if (peer_rma(peer)->waiting_batches && runs_have_room(peer))
        op_defer(peer_rma(peer)->waiting_batches, advance);
}

/* Hands `length` bytes from this position to a run. Returns false if the batch has to wait, or has failed. */
static bool start_run(struct batch_op *batch, const struct position *at, uint64_t length)
{
    struct op *op = batch->op;
    if (defer_for_streams(batch, at, PATH_PACKETS))
        return false;
    if (!runs_have_room(op->peer)) {
        batch->next = *at;
        op_enqueue(&peer_rma(op->peer)->waiting_batches, op);
        op_note_long(op);
        return false;
    }
    if (!run_start(&batch->parts[at->part], &at->walker, length)) {
        end_batch(batch, MCAX_NO_RESOURCE, "no memory is left for a part of the batch; some of it may have moved");
        return false;
    }
    batch->has_runs = true;
    return true;
}

/* ---- Windows ---- */

static void on_transfer_ended(struct op *op, mcax_status_t status, const char *error)
{
    struct batch_op *batch = *batch_of(op);
    batch->has_begun = true;
    if (status != MCAX_OK || walker_is_at_end(&batch->next.walker))
        end_batch(batch, status, error);
    else
        advance(op);
}

/*
 * The path is ruled out for every part that the window has pieces of, so that it is not offered the same again. If the
 * window ended exactly where a part begins, that part is not among them. Paths that were ruled out only for earlier
 * parts get a new chance.
 */
static void on_transfer_declined(struct op *op, struct zcopy_decline decline)
{
    struct batch_op *batch = *batch_of(op);
    const struct position *start = &batch->window.start, *end = &batch->next;
    const bool ends_at_part = end->walker.passed == 0 && end->walker.span == batch->parts[end->part].pattern.spans;
    const size_t until = ends_at_part ? end->part : end->part + 1;
    for (size_t i = start->part; decline.is_for_good && i < until; i++)
        if (batch->parts[i].pattern.span_count > 0)
            remote_exclude_path(batch->parts[i].remote, decline.path);
    batch->excluded_paths = (start->part < batch->excluded_until ? batch->excluded_paths : 0) | decline.path;
    batch->excluded_until = larger(batch->excluded_until, until);
    batch->has_begun |= decline.has_begun;
    batch->next = *start;
    advance(op);
}

/* No byte of the window has moved, and the application's streams may still be running. */
static void on_repeats_declined(struct op *op, struct zcopy_decline decline)
{
    (void)decline;
    struct batch_op *batch = *batch_of(op);
    batch->may_repeat = false;
    batch->next = batch->window.start;
    advance(op);
}

static void send_window(struct batch_op *batch)
{
    if (start_run(batch, &batch->window.start, batch->window.transfer.bytes))
        advance(batch->op);
}

static void move_window(struct batch_op *batch)
{
    static const struct zcopy_callbacks callbacks = {on_transfer_ended, on_transfer_declined};
    static const struct zcopy_callbacks repeats_callbacks = {on_transfer_ended, on_repeats_declined};
    const struct window *window = &batch->window;
    if (defer_for_streams(batch, &window->start, window->route.path))
        return;
    if (batch->has_runs && !batch->has_begun && (window->route.path & PATHS_ZCOPY)) /* they cannot see it begin */
        batch_mark_begun(batch->op);
    if (window->route.path == PATH_REFUSED)
        end_batch(batch, MCAX_UNSUPPORTED, rma_word_refusal(batch->parts->remote, &(struct reason){0}));
    else if (window->route.path == PATH_PACKETS)
        send_window(batch);
    else if (window->has_repeats)
        zcopy_start_repeats(batch->op, window->attachment, &window->transfer, &window->repeats, &repeats_callbacks);
    else if (window->attachment)
        zcopy_start(batch->op, window->route.path, window->attachment, &window->transfer, &callbacks);
    else
        zcopy_start_ranges(batch->op, window->route.path, window->attachments, &window->transfer, &callbacks);
}

static bool run_expansion(mcax_task_t *task)
{
    batch_fill_window(container_of(task, struct batch_op, task));
    return false;
}

/* If the peer is lost, this comes with no expansion before it. The batch has been halted by then. */
static void finish_expansion(mcax_task_t *task)
{
    struct batch_op *batch = container_of(task, struct batch_op, task);
    batch->is_expanding = false;
    if (batch->status == MCAX_OK)
        move_window(batch);
    else
        end_batch(batch, batch->status, NULL);
}

static void expand_window(struct batch_op *batch)
{
    struct window *window = &batch->window;
    if (window->transfer.count == batch->window_size && batch->window_size < HOST_WINDOW) { /* the guess was too low */
        batch->window_size = smaller(8 * batch->window_size, HOST_WINDOW);
        free(window->spans);
        window->spans = NULL;
    }
    if (!window->spans)
        window->spans = reallocarray(NULL, batch->window_size, sizeof *window->spans + sizeof(void *));
    if (!window->spans) {
        end_batch(batch, MCAX_NO_RESOURCE, "no memory is left to expand the batch");
        return;
    }
    window->attachments = (const mcax_btl_attachment_t **)(window->spans + batch->window_size);
    if (batch->quick_windows > 0 && batch->window_size <= QUICK_WINDOW) {
        batch->quick_windows--;
        batch_fill_window(batch);
        move_window(batch);
        return;
    }
    batch->is_expanding = true;
    batch->task = (mcax_task_t){.run = run_expansion, .finish = finish_expansion};
    task_submit(batch->op->mcax, &batch->op->peer->handle, &batch->task);
}

/* ---- Going on ---- */

/* Whether the operation has to wait until the part's remote is imported for each GPU of its local side. */
static bool await_views(const struct batch_op *batch, const struct part *part)
{
    const struct layout *local = part->local;
    if (!local->has_several_queues || !part->remote->imports)
        return remote_await_views(part->remote, local->queue, batch->op, advance);
    for (const struct extent *extent = local->list; extent < local->list + local->count; extent++)
        if (remote_await_views(part->remote, extent->queue, batch->op, advance))
            return true;
    return false;
}

/* Returns false if the operation waits for one. A remote whose attach fails halts the batch. */
static bool await_attaches(struct batch_op *batch)
{
    for (; batch->attached < batch->part_count; batch->attached++) {
        const struct part *part = &batch->parts[batch->attached];
        if (remote_await_attach(part->remote, batch->op, advance) || await_views(batch, part))
            return false;
    }
    batch->group_size = run_max_spans(batch->op->peer);
    batch_start_next_group(batch);
    return true;
}

static void advance(struct op *op)
{
    struct batch_op *batch = *batch_of(op);
    if (batch->status != MCAX_OK) {
        end_batch(batch, batch->status, NULL);
        return;
    }
    if (batch->group_size == 0 && !await_attaches(batch))
        return;
    const struct walker *walker = &batch->next.walker;
    for (; !walker_is_at_end(walker) && batch_group_needs_packets(batch); batch_start_next_group(batch))
        if (!start_run(batch, &batch->next, walker->bytes - walker->passed))
            return;
    if (walker_is_at_end(walker))
        end_batch(batch, MCAX_OK, NULL);
    else
        expand_window(batch);
}

static void describe_batch(const struct op *op, struct op_description *description)
{
    const struct batch_op *batch = *batch_of(op);
    description->name = batch->is_put ? "batch of puts" : "batch of gets";
    description->bytes = batch->bytes;
    description->awaits = batch->group_size == 0 ? "its attach" : op->transfer ? "the copy" : "its turn";
}

bool batch_join_call(struct batch_op *batch, struct call *call)
{
    static const struct op_type batch_type = {.name = "batch",
                                              .describe = describe_batch,
                                              .cancel = cancel_batch,
                                              .abort = abort_batch,
                                              .abandon = abandon_batch,
                                              .is_one_sided = true};
    batch->op = peer_adopt_op(batch->parts->remote->peer, call_start(call, &batch_type));
    return batch->op != NULL;
}

void batch_submit(struct batch_op *batch)
{
    struct op *op = batch->op;
    *batch_of(op) = batch;
    op->uncounted = (uint32_t)batch->part_count;
    batch->quick_windows = 2; /* the second follows a decline */
    for (struct part *part = batch->parts; part < batch->parts + batch->part_count; part++) {
        region_hold(part->region);
        part->remote->ops++;
        DL_APPEND(part->remote->parts, part);
    }
    advance(op);
}
