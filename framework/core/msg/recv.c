/* mcax_recv and mcax_recv_probed: finding a receive's match queue, and posting it there. */
#include "core/mem/gpu.h"
#include "core/mem/gpu_stream_wait.h"
#include "core/mem/known_memory.h"
#include "core/msg/flow.h"
#include "core/msg/probe.h"
#include "core/msg/recv_data.h"
#include "core/peer/btl_glue.h"
#include "core/progress/progress_thread.h"

#include <stdlib.h>

enum { INLINE_TRIES = 256, BLOCKING_RECVS_PER_POLL = 32 };

/* ---- Finding the queue ---- */

/* For a receive from MCAX_ANY_PEER, or from a lost peer, which is allowed only while it has a message left. */
static struct match_queue *queue_without_peer(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_status_t *status)
{
    if (from == MCAX_ANY_PEER && mcax->is_closing) {
        *status = fail_closing();
        return NULL;
    }
    if (from == MCAX_ANY_PEER)
        return match_queue_open(mcax, NULL, tag);
    const struct unexpected *message = probe_next_message(mcax, from, tag);
    if (!message)
        *status = peer_fail_lookup(mcax, from);
    return message ? message->queue : NULL;
}

static __attribute__((noinline)) mcax_status_t check_probed(mcax_t *mcax, mcax_peer_t from, uint64_t tag, size_t size)
{
    const struct unexpected *next = probe_next_message(mcax, from, tag);
    return next && next->size == size
               ? MCAX_OK
               : mcax_fail(MCAX_BUSY, "the probed message was received or cancelled meanwhile; probe again");
}

/* Returns NULL, with the failure in *status, if the receive cannot be posted. */
static inline struct match_queue *queue_for_recv(mcax_t *mcax, mcax_peer_t from, uint64_t tag, size_t capacity,
                                                 bool is_probed, mcax_status_t *status)
{
    *status = is_probed ? check_probed(mcax, from, tag, capacity) : MCAX_OK;
    if (*status != MCAX_OK)
        return NULL;
    struct peer *peer = peer_find(mcax, from);
    struct match_queue *queue = likely(peer) ? match_queue_of(peer, tag) : queue_without_peer(mcax, from, tag, status);
    if (unlikely(!queue) && *status == MCAX_OK)
        *status = mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a receive");
    return queue;
}

/* ---- The operation ---- */

static void cancel_recv(struct op *op)
{
    if (recv_state(op)->stage >= RECV_MATCHED)
        return;
    mcax_t *mcax = op->mcax;
    struct match_queue *queue = recv_state(op)->queue;
    op_fail_cancelled(op);
    if (queue)
        match_queue_free_if_idle(mcax, queue);
}

static void abort_recv(struct op *op)
{
    const struct recv_state *recv = recv_state(op);
    if (recv->stage < RECV_MATCHED) {
        cancel_recv(op);
    } else if (op->transfer) { /* it ends with that transfer, which needs nothing from the sender */
        recv_refuse_rest(op);
    } else if (recv->stage == RECV_FILLED) {
        match_finish_early(op);
    } else {
        recv_refuse_rest(op);
        op_record_failure(op, MCAX_CANCELLED, ABORTED_ERROR);
        op_disown(op);
    }
}

/* Two receives that can match the same message must be posted in the order of their calls. */
static bool recv_follows(const struct op *op, const struct op *earlier)
{
    const struct recv_state *a = recv_state(op), *b = recv_state(earlier);
    return a->tag == b->tag && (a->from == b->from || a->from == MCAX_ANY_PEER || b->from == MCAX_ANY_PEER);
}

static void describe_recv(const struct op *op, struct op_description *description)
{
    const struct recv_state *recv = recv_state(op);
    description->bytes = recv->stage >= RECV_MATCHED ? recv->sent_size : op->size;
    description->tag = recv->stage == RECV_POSTED ? recv->queue->key.tag : recv->tag;
    description->has_tag = recv->stage < RECV_MATCHED || !recv->is_internal;
    description->may_wait_long = recv->stage == RECV_POSTED && !op->peer;
    if (recv->stage == RECV_DEFERRED)
        description->peer = peer_find_any(op->mcax, recv->from);
    description->awaits = recv->stage == RECV_DEFERRED ? "a CUDA stream"
                          : recv->stage == RECV_POSTED ? "a matching send"
                          : recv->stage == RECV_FILLED ? "an earlier receive, or the GPU"
                                                       : "the message's bytes";
}

/* It has no `abandon` hook, because match_on_peer_lost fails a lost peer's receives, in their order. */
const struct op_type recv_type = {.name = "receive",
                                  .describe = describe_recv,
                                  .cancel = cancel_recv,
                                  .abort = abort_recv,
                                  .recall = btl_recall_op,
                                  .release = match_release_gpu,
                                  .follows = recv_follows};

static void post_deferred_recv(struct op *op)
{
    const struct recv_state *recv = recv_state(op);
    mcax_status_t status;
    struct match_queue *queue = queue_for_recv(op->mcax, recv->from, recv->tag, op->size, recv->is_probed, &status);
    if (queue) {
        match_post(op, queue, recv->result);
        return;
    }
    completion_record(op->done, op->serial, status, mcax_last_error_peer(), strdup(mcax_last_error()));
    op_finish(op);
}

/* Returns whether the receive has to wait for a stream. It then finds its queue anew when that is over. */
static __attribute__((noinline)) bool defer_recv(struct op *op, mcax_peer_t from, uint64_t tag, mcax_message_t *result,
                                                 bool is_probed)
{
    *recv_state(op) =
        (struct recv_state){.stage = RECV_DEFERRED, .result = result, .is_probed = is_probed, .from = from, .tag = tag};
    if (!stream_wait_must_defer(op))
        return false;
    stream_wait_defer(op, post_deferred_recv);
    return true;
}

/* The caller has entered the core, and this leaves it. Takes over `gpu`. */
static inline __attribute__((always_inline)) mcax_status_t
post_recv(mcax_t *mcax, struct thread *thread, mcax_peer_t from, uint64_t tag, void *data, size_t capacity,
          mcax_message_t *message, mcax_completion_t *done, struct gpu_buffer *gpu, bool is_probed)
{
    struct call call;
    call_begin(&call, mcax, thread, done);
    mcax_status_t status;
    struct match_queue *queue = queue_for_recv(mcax, from, tag, capacity, is_probed, &status);
    struct op *op = likely(queue) ? call_start(&call, &recv_type) : NULL;
    if (unlikely(!op)) {
        free(gpu);
        if (queue)
            match_queue_free_if_idle(mcax, queue);
        return call_end(&call, queue ? MCAX_NO_RESOURCE : status);
    }

    op->data = data;
    op->size = capacity;
    op->gpu = gpu;
    if (unlikely(stream_wait_is_pending(done) || stream_wait_has_deferred_ops(mcax)) &&
        defer_recv(op, from, tag, message, is_probed))
        match_queue_free_if_idle(mcax, queue);
    else
        match_post(op, queue, message);
    return call_end(&call, MCAX_OK);
}

/* ---- The calls. Each of the three forms is a function of its own, so that the compiler specialises post_recv ---- */

/*
 * If nothing is ahead of a receive, the peer's next packet is the one that it would match. So it can take a small
 * message straight from the btl, with no operation. It spins for one briefly, but only while no other thread wants the
 * lock. Returns the message's size, or a negative number.
 */
static inline __attribute__((always_inline)) ptrdiff_t try_recv_inline(struct peer *peer, struct thread *thread,
                                                                       uint64_t tag, void *data, size_t capacity)
{
    mcax_t *mcax = peer->mcax;
    const struct match_queue *queue = peer_msg(peer)->latest_queue;
    if (!btl_has_recv_inline(peer) || !peer_can_receive(peer) || !queue || queue->key.tag != tag || queue->posted ||
        queue->unexpected || queue->matched || queue->wildcard->posted || queue->wildcard->callback ||
        tasks_are_queued(mcax) || stream_wait_has_deferred_ops(mcax))
        return MCAX_BTL_OTHER_PACKET;
    ptrdiff_t size = btl_recv_inline(peer, tag, data, capacity);
    if (size != MCAX_BTL_NO_PACKET || !backoff_expects_spin(&thread->backoff))
        return size;
    for (int tries = 1; size == MCAX_BTL_NO_PACKET && tries < INLINE_TRIES && lock_is_biased_to(&mcax->lock, thread);
         tries++)
        size = btl_recv_inline(peer, tag, data, capacity);
    if (size >= 0)
        backoff_on_spin_paid(&thread->backoff);
    return size;
}

static __attribute__((noinline)) mcax_status_t recv_blocking(mcax_t *mcax, mcax_peer_t from, uint64_t tag, void *data,
                                                             size_t capacity, mcax_message_t *message)
{
    struct thread *thread = progress_enter(mcax);

    /* An inline receive does not poll. But a thread that holds the lease must serve the other peers too. */
    if (++msg_of(mcax)->blocking_recvs % BLOCKING_RECVS_PER_POLL == 0) {
        lease_renew_in_passing(mcax);
        if (unlikely(progress_of(mcax)->needs_driving))
            progress_drive(mcax, thread);
        progress_poll(mcax);
    }
    struct peer *peer = peer_find(mcax, from);
    ptrdiff_t size = peer ? try_recv_inline(peer, thread, tag, data, capacity) : MCAX_BTL_OTHER_PACKET;
    if (size == MCAX_BTL_NO_PACKET && backoff_takes_turns(&thread->backoff)) { /* the sender needs this core first */
        progress_unlock(mcax, thread);
        backoff_pass_turn(&thread->backoff);
        lock_take(&mcax->lock, thread);
        peer = peer_find(mcax, from);
        size = peer ? try_recv_inline(peer, thread, tag, data, capacity) : MCAX_BTL_OTHER_PACKET;
    }
    if (size < 0)
        return post_recv(mcax, thread, from, tag, data, capacity, message, NULL, NULL, false);
    if (message)
        *message = (mcax_message_t){from, (size_t)size, tag};
    traffic_count(&peer->traffic, ACTIVITY_RECEIVE, 1, (size_t)size);
    flow_free_credit(peer, (size_t)size);
    return progress_leave(mcax, thread, MCAX_OK);
}

/* It never tries inline: reading a ring close behind its writer takes cache lines from the sender, and slows it. */
static __attribute__((noinline, nonnull(7))) mcax_status_t recv_nonblocking(mcax_t *mcax, mcax_peer_t from,
                                                                            uint64_t tag, void *data, size_t capacity,
                                                                            mcax_message_t *message,
                                                                            mcax_completion_t *done)
{
    return post_recv(mcax, progress_enter(mcax), from, tag, data, capacity, message, done, NULL, false);
}

static __attribute__((noinline)) mcax_status_t recv_general(mcax_t *mcax, mcax_peer_t from, uint64_t tag, void *data,
                                                            size_t capacity, mcax_message_t *message,
                                                            mcax_completion_t *done, bool is_probed)
{
    if (!msg_arguments_are_valid(mcax, tag, data, capacity))
        return call_refuse(done, msg_fail_arguments(mcax, tag, capacity));
    if (!call_may_use(mcax, thread_self(), done))
        return call_refuse_completion(done);
    struct gpu_buffer *gpu = NULL;
    mcax_status_t status = gpu_ops(mcax) ? gpu_buffer_for(mcax, data, capacity, &gpu) : MCAX_OK;
    if (status != MCAX_OK)
        return call_refuse(done, status);
    if (!gpu && !done && !is_probed)
        return recv_blocking(mcax, from, tag, data, capacity, message);
    return post_recv(mcax, progress_enter(mcax), from, tag, data, capacity, message, done, gpu, is_probed);
}

mcax_status_t mcax_recv(mcax_t *mcax, mcax_peer_t from, uint64_t tag, void *data, size_t capacity,
                        mcax_message_t *message, mcax_completion_t *done)
{
    if (unlikely(!this_thread || !msg_arguments_are_valid(mcax, tag, data, capacity) ||
                 (gpu_ops(mcax) && !known_memory_is_cached(this_thread, data)) ||
                 !call_may_use(mcax, this_thread, done)))
        return recv_general(mcax, from, tag, data, capacity, message, done, false);
    return done ? recv_nonblocking(mcax, from, tag, data, capacity, message, done)
                : recv_blocking(mcax, from, tag, data, capacity, message);
}

mcax_status_t mcax_recv_probed(mcax_t *mcax, const mcax_message_t *probed, void *data, mcax_completion_t *done)
{
    return probed ? recv_general(mcax, probed->from, probed->tag, data, probed->size, NULL, done, true)
                  : call_refuse(done, fail_null("probed"));
}
