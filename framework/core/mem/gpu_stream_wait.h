/*
 * Stream dependencies, from mcax_after_stream. Each is an operation on the completion that ends with the stream's work.
 * Later operations on that completion are deferred until then. So is any message, on whatever completion, that must not
 * overtake a deferred one.
 *
 * The exception is a put or get that the accelerator copies. That can be queued behind the stream on the GPU. It has
 * then begun, as any other queued copy has: nothing withdraws it, and its transfer ends only after the stream's work.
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

bool stream_wait_defer_or_follow(struct op *op, enum path path, const mcax_btl_attachment_t *attachment,
                                 const mcax_transfer_t *request, op_fn *resume);

/*
 * For a put or get that has moved nothing yet, and has chosen its path. Returns whether it has been deferred, as by
 * stream_wait_defer. If not, start it at once: its streams have finished, or the GPU will wait for them. `attachment`
 * and `request` are as for zcopy_start, and matter only for PATH_GPU_COPY.
 */
static inline bool stream_wait_holds_copy(struct op *op, enum path path, const mcax_btl_attachment_t *attachment,
                                          const mcax_transfer_t *request, op_fn *resume)
{
    return unlikely(stream_wait_is_pending(op->done)) &&
           stream_wait_defer_or_follow(op, path, attachment, request, resume);
}

/* Just before such a copy is submitted: has its channel wait for the operation's stream, unless that has finished. */
mcax_status_t stream_wait_follow(const struct op *op, const mcax_gpu_queue_t *queue, struct gpu_channel *channel);

/* For mcax_shutdown: cancels every dependency and every deferred operation. */
void stream_waits_cancel_all(mcax_t *mcax);

#endif
