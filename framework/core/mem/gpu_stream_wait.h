/*
 * Stream dependencies, from mcax_after_stream. Each is an operation on the completion that ends with the stream's work.
 * Later operations on that completion are deferred until then. So is any message, on whatever completion, that must not
 * overtake a deferred one.
 */
#ifndef CORE_MEM_GPU_STREAM_WAIT_H
#define CORE_MEM_GPU_STREAM_WAIT_H

#include "core/mem/mem.h"

/* Whether a new operation on `done`, which may be NULL, has to wait for a stream. Needs no lock. */
static inline bool stream_wait_is_pending(const mcax_completion_t *done)
{
    return done && atomic_load_explicit(&done->streams.count, memory_order_acquire) > 0;
}

/* Whether any operation in the context is deferred, so that a new message may have to wait behind it. */
static inline bool stream_wait_has_deferred_ops(const mcax_t *mcax)
{
    return mem_of(mcax)->deferred_ops != NULL;
}

/* Whether a new operation has to be deferred: for a stream, or behind a deferred operation that it `follows`. */
bool stream_wait_must_defer(const struct op *op);
/* Has `resume` called once it need wait no longer. Until then its `cancel` hook must finish it at once. */
void stream_wait_defer(struct op *op, op_fn *resume);
/* For mcax_shutdown: cancels every dependency and every deferred operation. */
void stream_waits_cancel_all(mcax_t *mcax);

#endif
