#include "core/op.h"

#include "core/gpu.h"
#include "core/peer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { OP_INDEXES = 1 << OP_INDEX_BITS };

/* Operations never move, and their memory stays with the context for the next ones. */
bool op_pool_grow(mcax_t *mcax)
{
    size_t count = mcax->op_slab_count;
    if (count == OP_INDEXES / OP_SLAB_SIZE)
        return false;
    if ((count & (count - 1)) == 0) {
        void *slabs = reallocarray((void *)mcax->op_slabs, count ? 2 * count : 1, sizeof(void *));
        if (!slabs)
            return false;
        mcax->op_slabs = slabs;
    }
    struct op *slab = calloc(OP_SLAB_SIZE, sizeof *slab);
    if (!slab)
        return false;

    mcax->op_slabs[mcax->op_slab_count++] = slab;
    for (size_t i = OP_SLAB_SIZE; i-- > 0;) {
        slab[i].mcax = mcax;
        slab[i].id = (uint32_t)(count * OP_SLAB_SIZE + i);
        LL_PREPEND(mcax->free_ops, &slab[i]);
    }
    return true;
}

void op_pool_destroy(mcax_t *mcax)
{
    for (size_t i = 0; i < mcax->op_slab_count; i++) {
        for (size_t j = 0; j < OP_SLAB_SIZE; j++) /* receives from any peer are still posted */
            free(mcax->op_slabs[i][j].gpu);
        free(mcax->op_slabs[i]);
    }
    free((void *)mcax->op_slabs);
}

void op_join_peer(struct op *op)
{
    DL_APPEND2(op->peer->ops, op, peer_prev, peer_next);
}

struct op *op_find(struct peer *peer, uint32_t id, const struct op_type *type)
{
    size_t index = id % OP_INDEXES;
    if (index / OP_SLAB_SIZE >= peer->mcax->op_slab_count)
        return NULL;
    struct op *op = &peer->mcax->op_slabs[index / OP_SLAB_SIZE][index % OP_SLAB_SIZE];
    return op->id == id && op->type == type && op->peer == peer ? op : NULL;
}

static void leave_completion(struct op *op)
{
    mcax_t *mcax = op->mcax;
    mcax_completion_t *done = op->done;
    bool was_oldest = done->ops == op;
    mcax->unfinished--;
    DL_DELETE2(done->ops, op, done_prev, done_next);
    if (done->ops) {
        if (was_oldest && unlikely(done->ops->type == &notify_type))
            notify_release(done->ops);
        return;
    }
    bool is_shared = done->is_shared;
    atomic_store_explicit(&done->is_busy, false, memory_order_release);
    engine_announce(mcax);
    if (is_shared)
        engine_signal(mcax);
}

/* It is over but for its loans. */
static const struct op_type lending_type = {0};

static __attribute__((noinline)) bool release_extras(struct op *op)
{
    if (op->type->abandon)
        DL_DELETE2(op->peer->ops, op, peer_prev, peer_next);
    if (op->loans > 0) {
        op->type = &lending_type;
        return false;
    }
    if (op->gpu)
        gpu_buffer_destroy(op->mcax, op->gpu);
    free(op->owned);
    op->gpu = op->owned = NULL;
    return true;
}

inline void op_succeed(struct op *op)
{
    mcax_t *mcax = op->mcax;
    bool has_extras = op->type->abandon || op->loans > 0 || op->gpu || op->owned;
    op_dequeue(op);
    if (has_extras && !release_extras(op))
        return;
    if (op->done)
        leave_completion(op);
    op->type = NULL;
    op->id += OP_INDEXES;
    LL_PREPEND(mcax->free_ops, op);
}

void mcax_btl_return(void *loan)
{
    struct op *op = loan;
    if (--op->loans == 0 && op->type == &lending_type)
        op_succeed(op);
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
        completion_record(op->done, op->serial, status, error);
    }
    op_succeed(op);
}

void op_fail_cancelled(struct op *op)
{
    op_fail(op, MCAX_CANCELLED, "mcax_cancel withdrew the operation");
}

void op_fail_lost(struct op *op)
{
    op_fail(op, op->peer->was_ready ? MCAX_PEER_LOST : op->peer->failure, "%s", peer_reason(op->peer));
}

void op_spoil(struct op *op, mcax_status_t status, const char *reason)
{
    completion_record(op->done, op->serial, status, strdup(reason));
}
