/* The pool of operations, and the end of an operation's life. */
#include "core/progress/op.h"

#include "core/progress/queue.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { OP_INDEXES = 1 << OP_INDEX_BITS };

/* Adds one slab. Slabs are freed only with the context, so an id from a packet never leads to freed memory. */
bool op_pool_grow(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    size_t count = progress->op_slab_count;
    if (count == OP_INDEXES / OP_SLAB_SIZE)
        return false;
    if ((count & (count - 1)) == 0) { /* the array of slabs is full at each power of two */
        void *slabs = reallocarray((void *)progress->op_slabs, count ? 2 * count : 1, sizeof(void *));
        if (!slabs)
            return false;
        progress->op_slabs = slabs;
    }
    struct op *slab = calloc(OP_SLAB_SIZE, sizeof *slab);
    if (!slab)
        return false;

    progress->op_slabs[progress->op_slab_count++] = slab;
    for (size_t i = OP_SLAB_SIZE; i-- > 0;) {
        slab[i].mcax = mcax;
        slab[i].id = (uint32_t)(count * OP_SLAB_SIZE + i);
        LL_PREPEND(progress->free_ops, &slab[i]);
    }
    return true;
}

void op_pool_destroy(mcax_t *mcax)
{
    for (size_t i = 0; i < progress_of(mcax)->op_slab_count; i++)
        free(progress_of(mcax)->op_slabs[i]);
    free((void *)progress_of(mcax)->op_slabs);
}

struct op *op_find(mcax_t *mcax, uint32_t id, const struct op_type *type)
{
    size_t index = id % OP_INDEXES;
    if (index >= op_pool_size(mcax))
        return NULL;
    struct op *op = op_pool_at(mcax, index);
    return op->id == id && op->type == type && !op->is_finished ? op : NULL;
}

struct op_description op_describe(const struct op *op)
{
    struct op_description description = {.name = op->type->name ? op->type->name : "operation"};
    if (op->is_finished)
        description.awaits = "the transport or the GPU to release its buffer";
    else if (op->type->describe)
        op->type->describe(op, &description);
    return description;
}

struct peer_label op_peer_label(const struct op *op)
{
    return dispatch_peer_label(op->is_finished && op->pins == op->gpu_pins ? NULL : op->peer);
}

static inline void remove_from_completion(struct op *op)
{
    mcax_t *mcax = op->mcax;
    mcax_completion_t *done = op->done;
    bool was_oldest = done->ops == op;
    progress_of(mcax)->unfinished--;
    DL_DELETE2(done->ops, op, done_prev, done_next);
    if (done->ops) {
        if (was_oldest && done->ops->type->on_oldest)
            done->ops->type->on_oldest(done->ops);
        return;
    }
    bool is_applications = done->is_applications;
    if (unlikely(done->watch.queue))
        queue_on_finished(done);
    atomic_store_explicit(&done->is_busy, false, memory_order_release); /* its owner may reuse it from here on */
    progress_wake_waiters(mcax);
    if (is_applications)
        progress_signal_eventfd(mcax);
}

/*
 * Returns false if the operation has to stay: it has finished, but a zero-copy send or a staged copy still uses its
 * buffer. op_unpin then frees it when the last of those completes.
 */
static __attribute__((noinline)) bool release_resources(struct op *op)
{
    if (op->peer_list)
        DL_DELETE2(*op->peer_list, op, peer_prev, peer_next);
    op->peer_list = NULL;
    op->is_finished = op->pins > 0;
    if (op->is_finished)
        return false;
    progress_of(op->mcax)->long_ops -= op->is_long;
    op->is_long = false;
    if (op->gpu || op->has_hold)
        op->type->release(op);
    free(op->owned);
    op->owned = NULL;
    return true;
}

inline void op_finish(struct op *op)
{
    bool has_resources = op->peer_list || op->pins > 0 || op->gpu || op->has_hold || op->owned || op->is_long;
    op_dequeue(op);
    if (has_resources && !release_resources(op))
        return;
    if (op->done)
        remove_from_completion(op);
    op->type = NULL;
    op->id += OP_INDEXES;
    LL_PREPEND(progress_of(op->mcax)->free_ops, op);
}

static void leave_completion(struct op *op)
{
    if (op->gpu || op->has_hold)
        op->type->release(op);
    remove_from_completion(op);
    op->done = NULL;
    op->data = NULL;
}

void op_disown(struct op *op)
{
    op->is_disown_pending = op->pins > 0;
    if (!op->is_disown_pending)
        leave_completion(op);
}

void op_unpin(struct op *op)
{
    if (--op->pins > 0)
        return;
    if (op->is_disown_pending)
        leave_completion(op);
    op->is_disown_pending = false;
    if (!op->is_finished)
        return;
    op->is_finished = false;
    op_finish(op);
}

struct op *op_create_sibling(struct op *op, const struct op_type *type)
{
    struct op *sibling = op_create(op->mcax, type);
    if (!sibling)
        return NULL;
    progress_of(op->mcax)->unfinished++;
    sibling->serial = op->serial;
    sibling->started_at = op->started_at;
    sibling->failed_serial = op->failed_serial;
    sibling->overdue_serial = op->overdue_serial;
    sibling->lane = op->lane;
    sibling->done = op->done;
    DL_APPEND_ELEM2(op->done->ops, op, sibling, done_prev, done_next);
    return sibling;
}

struct op *op_first_sibling(struct op *op)
{
    while (op != op->done->ops && op->done_prev->serial == op->serial)
        op = op->done_prev;
    return op;
}

/* Takes over `error`. An operation and its siblings count as one failure, and a cancellation as none. */
static void record_failure(struct op *op, mcax_status_t status, char *error)
{
    const mcax_peer_t peer = op_peer_label(op).id;
    completion_record(op->done, op->serial, status, peer, error);
    if (status == MCAX_CANCELLED || op->failed_serial == op->serial)
        return;
    for (struct op *part = op_first_sibling(op); part && part->serial == op->serial; part = part->done_next)
        part->failed_serial = op->serial;
    progress_of(op->mcax)->failures++;
    dispatch_count_failure(op->mcax, peer);
}

void op_fail(struct op *op, mcax_status_t status, const char *format, ...)
{
    if (op->done) {
        char *error = NULL;
        va_list arguments;
        va_start(arguments, format);
        if (op->done->status == MCAX_OK && vasprintf(&error, format, arguments) < 0)
            error = NULL;
        va_end(arguments);
        record_failure(op, status, error);
    }
    op_finish(op);
}

void op_fail_cancelled(struct op *op)
{
    op_fail(op, MCAX_CANCELLED, "%s withdrew the operation", op->is_aborted ? "mcax_abort" : "mcax_cancel");
}

void op_record_failure(struct op *op, mcax_status_t status, const char *error)
{
    if (op->done)
        record_failure(op, status, strdup(error));
}
