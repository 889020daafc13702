/*
 * mcax_send, and eager messages. A small message is sent eagerly, if the receiver's budget has room for it. Any other
 * goes by rendezvous (rndv_send.c).
 */
#include "core/msg/send.h"

#include "core/mem/gpu_stream_wait.h"
#include "core/mem/known_memory.h"
#include "core/msg/rndv_send.h"
#include "core/msg/send_line.h"
#include "core/peer/btl_glue.h"
#include "core/peer/send_queue.h"

#include <stdlib.h>

/* ---- Flow control; flow.h explains it ---- */

/* A thread that only sends would never see credit or a pause. So it polls each time it has used this much credit, and
 * when it has too little left. */
enum { CREDIT_PER_POLL = 32 << 10 };

static __attribute__((noinline)) void poll_for_flow_control(struct peer *peer)
{
    peer_msg(peer)->credit_since_poll = 0;
    progress_poll(peer->mcax);
}

static inline void use_credit(struct peer *peer, size_t size)
{
    peer_msg(peer)->credit_used += size + ENVELOPE_COST;
    peer_msg(peer)->credit_since_poll += size + ENVELOPE_COST;
}

bool send_on_credit(struct peer *peer, struct packet packet)
{
    peer_msg(peer)->credit_used -= packet.a;
    return true;
}

static inline bool is_paused(const struct peer *peer, uint64_t tag)
{
    return tag == ~peer_msg(peer)->paused_tag;
}

/* The eager message of which only some fragments have left, or NULL. It stays first in its queue until all have. */
static struct op *find_fragmented(const struct peer *peer)
{
    struct op *first = peer->sendq.ordered;
    return first && first->type == &send_type && send_state(first)->stage == SEND_EAGER_MORE ? first : NULL;
}

/*
 * The held sends are older than any that is queued, so they go back in front. Only a message whose first fragment has
 * left stays ahead of them, since a lane carries one fragmented message at a time.
 */
bool send_on_pause(struct peer *peer, struct packet packet)
{
    peer_msg(peer)->paused_tag = ~packet.a;
    sendq_requeue_ordered(peer, &peer_msg(peer)->held, find_fragmented(peer));
    return true;
}

/* ---- Bytes in packets ---- */

bool send_emit_abort(struct op *op)
{
    const struct send_state *send = send_state(op);
    const struct packet packet = send->stage == SEND_EAGER_MORE
                                     ? (struct packet){PACKET_EAGER_ABORT, .op = op->lane}
                                     : (struct packet){PACKET_DATA_ABORT, (uint16_t)-send->status, .op = send->recv_id};
    rndv_unexpose(op);
    if (!btl_send(op->peer, op->lane, packet, NULL, 0))
        return false;
    op_finish(op);
    return true;
}

void send_break_off(struct op *op, mcax_status_t status, const char *error)
{
    if (send_state(op)->stage == SEND_QUEUED) {
        op_fail(op, status, "%s", error);
    } else if (op->emit != send_emit_abort) {
        op_record_failure(op, status, error);
        send_state(op)->status = (int8_t)status;
        op->emit = send_emit_abort;
        staging_resume(op);
    }
}

bool send_emit_bytes(struct op *op)
{
    struct send_state *send = send_state(op);
    struct fragment fragment;
    mcax_status_t status = payload_peek(op, &send->payload, PACK_BYTES, &fragment);
    if (status == MCAX_BUSY)
        return false;
    if (unlikely(status != MCAX_OK)) {
        send_break_off(op, status, mcax_last_error());
        return true;
    }

    bool is_first = send->stage == SEND_QUEUED, is_last = cursor_is_at_end(&fragment.after);
    struct packet header = {.type = PACKET_DATA, .op = send->recv_id};
    if (is_first && is_last)
        header = (struct packet){.type = PACKET_EAGER, .a = send->tag, .b = op->size};
    else if (is_first)
        header = (struct packet){PACKET_EAGER, (uint16_t)(peer_msg(op->peer)->fragmented + 1), op->lane, send->tag,
                                 op->size};
    else if (send->stage == SEND_EAGER_MORE)
        header = (struct packet){.type = PACKET_EAGER_MORE, .op = op->lane};
    if (!payload_send(op, &send->payload, header, &fragment))
        return false;

    if (is_first) {
        use_credit(op->peer, op->size);
        peer_msg(op->peer)->fragmented += !is_last;
        send->stage = SEND_EAGER_MORE;
        op->emit = send_emit_bytes;
    }
    if (is_last) {
        traffic_count(traffic_in_packets(op->peer, op->gpu || op->is_windowed), ACTIVITY_SEND, 1, op->size);
        op_finish(op);
    }
    return true;
}

/* ---- The operation ---- */

static inline enum send_path first_path(const struct op *op)
{
    return send_state(op)->is_exposed ? SEND_PATH_RNDV_RKEY
                                      : send_choose_path(op->peer, op->size, op->gpu != NULL, false);
}

static inline bool hold_if_paused(struct op *op)
{
    if (likely(!is_paused(op->peer, send_state(op)->tag)))
        return false;
    op_enqueue(&peer_msg(op->peer)->held, op);
    return true;
}

static inline bool emit_eager_or_rts(struct op *op)
{
    const enum send_path path = first_path(op);
    return path == SEND_PATH_SHORT || path == SEND_PATH_EAGER ? send_emit_bytes(op) : rndv_emit_rts(op, path);
}

/*
 * An eager message from GPU memory first becomes one from host memory. So it can neither fail nor have to wait between
 * its fragments. Returns false if it is not there yet, and so has left the send queue, or has failed.
 */
static bool bring_to_host(struct op *op, bool has_line)
{
    mcax_status_t status = payload_move_to_host(op, &send_state(op)->payload);
    if (status == MCAX_BUSY && !has_line && !send_line_start(op))
        status = mcax_fail(MCAX_NO_RESOURCE, "no memory is left to keep messages in order");
    if (status != MCAX_OK && status != MCAX_BUSY) {
        send_line_leave(op);
        op_fail(op, status, "%s", mcax_last_error());
    }
    return status == MCAX_OK;
}

/* A line never starts while its tag is paused, since the messages that are held are older. */
static __attribute__((noinline)) bool emit_first_in_line(struct op *op)
{
    struct peer *peer = op->peer;
    struct send_line *line = send_line_find(op);
    if (line ? send_line_join(line, op) : hold_if_paused(op))
        return true;
    const bool is_staged = op->gpu && (op->gpu->reader.slots || first_path(op) == SEND_PATH_EAGER);
    if ((is_staged && !bring_to_host(op, line != NULL)) || hold_if_paused(op))
        return true;
    if (!emit_eager_or_rts(op))
        return false;
    if (line)
        send_line_advance(peer, line);
    return true;
}

static bool emit_first_packet(struct op *op)
{
    if (unlikely(op->gpu || peer_msg(op->peer)->lines))
        return emit_first_in_line(op);
    return hold_if_paused(op) || emit_eager_or_rts(op);
}

/* Only the receiver knows whether an RTS has been matched, so cancelling one asks it, and waits for its answer. */
static void cancel_send(struct op *op)
{
    struct send_state *send = send_state(op);
    if (send->stage == SEND_AWAITING_EARLIER)
        notify_stop_waiting(op);
    if (send->stage == SEND_QUEUED) {
        send_line_leave(op);
        rndv_unexpose(op);
        op_fail_cancelled(op);
    } else if (send->stage == SEND_RTS_SENT && !send->is_cancelled && !peer_is_lost(op->peer)) {
        send->is_cancelled = true;
        sendq_push_ordered(op, rndv_emit_cancel);
    }
}

/* Only a buffer that the receiver may be reading with its rkey cannot be given back at once. */
void send_abort(struct op *op)
{
    struct send_state *send = send_state(op);
    if (send->stage <= SEND_QUEUED) {
        cancel_send(op);
        return;
    }
    if (send->stage == SEND_RTS_SENT) {
        cancel_send(op);
        if (send->is_exposed)
            return;
        op_record_failure(op, MCAX_CANCELLED, ABORTED_ERROR);
    } else {
        if (send->stage == SEND_RKEY_REQUESTED &&
            op->emit != send_emit_abort) /* it may be waiting for its registration */
            rndv_queue_rkey(op);
        rndv_unexpose(op);
        send_break_off(op, MCAX_CANCELLED, ABORTED_ERROR);
    }
    op_disown(op);
}

/* If the receiver may be reading the buffer with its rkey, the send must not complete until that peer is gone. */
static void abandon_send(struct op *op)
{
    const struct send_state *send = send_state(op);
    if (send->stage == SEND_AWAITING_EARLIER)
        notify_stop_waiting(op);
    bool may_be_read = send->is_exposed && send->stage == SEND_RTS_SENT;
    if (may_be_read && op->peer->state != PEER_GONE) {
        op_dequeue(op);
        return;
    }
    send_line_leave(op);
    rndv_unexpose(op);
    op_fail_peer_lost(op);
}

static bool send_follows(const struct op *op, const struct op *earlier)
{
    return op->peer == earlier->peer && op->lane == earlier->lane && send_state(op)->tag == send_state(earlier)->tag;
}

static void describe_send(const struct op *op, struct op_description *description)
{
    static const char *const awaited[] = {[SEND_AWAITING_EARLIER] = "the operations before it",
                                          [SEND_QUEUED] = "its turn",
                                          [SEND_EAGER_MORE] = "the peer to take its bytes",
                                          [SEND_RTS_SENT] = "the peer to receive it",
                                          [SEND_RKEY_REQUESTED] = "the registration of its buffer",
                                          [SEND_CTS_RECEIVED] = "the peer to take its bytes",
                                          [SEND_FIN_RECEIVED] = NULL};
    description->bytes = op->size;
    description->tag = send_state(op)->tag;
    description->has_tag = true;
    description->awaits = awaited[send_state(op)->stage];
}

const struct op_type send_type = {.name = "send",
                                  .describe = describe_send,
                                  .cancel = cancel_send,
                                  .abort = send_abort,
                                  .abandon = abandon_send,
                                  .recall = btl_recall_op,
                                  .release = gpu_buffer_release,
                                  .on_oldest = notify_on_oldest,
                                  .follows = send_follows};

bool send_on_eager_refusal(struct peer *peer, struct packet packet)
{
    struct op *op = find_fragmented(peer);
    if (op && op->lane == packet.op && peer_msg(peer)->fragmented == packet.detail)
        send_break_off(op, MCAX_CANCELLED, REFUSED_ERROR);
    return true;
}

struct op *send_create(struct call *call, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                       mcax_status_t *status)
{
    struct peer *peer = peer_find(call->mcax, to);
    struct op *op = peer ? peer_adopt_op(peer, call_start(call, &send_type)) : NULL;
    *status = op ? MCAX_OK : peer ? MCAX_NO_RESOURCE : peer_fail_lookup(call->mcax, to);
    if (!op)
        return NULL;
    op->data = (char *)data;
    op->size = size;
    *send_state(op) = (struct send_state){.tag = tag, .stage = SEND_QUEUED};
    payload_init(&send_state(op)->payload, &(mcax_span_t){.size = size}, size > 0, false);
    return op;
}

static void enqueue_send(struct op *op)
{
    sendq_push_ordered(op, emit_first_packet);
}

void send_submit(struct op *op)
{
    if (unlikely(stream_wait_is_pending(op->done) || stream_wait_has_deferred_ops(op->mcax)) &&
        stream_wait_must_defer(op))
        stream_wait_defer(op, enqueue_send);
    else
        enqueue_send(op);
}

/* The caller has entered the core, and this leaves it. Takes over `gpu`. */
static __attribute__((noinline)) mcax_status_t send_with_operation(mcax_t *mcax, mcax_peer_t to, uint64_t tag,
                                                                   const void *data, size_t size,
                                                                   struct gpu_buffer *gpu, mcax_completion_t *done)
{
    struct call call;
    call_begin(&call, mcax, thread_self(), done);
    mcax_status_t status;
    struct op *op = send_create(&call, to, tag, data, size, &status);
    if (!op) {
        free(gpu);
        return call_end(&call, status);
    }
    op->gpu = gpu;
    send_submit(op);
    return call_end(&call, MCAX_OK);
}

mcax_status_t mcax_send(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                        mcax_completion_t *done)
{
    if (unlikely(!msg_arguments_are_valid(mcax, tag, data, size)))
        return call_refuse(done, msg_fail_arguments(mcax, tag, size));
    struct thread *thread = thread_self();
    if (unlikely(!call_may_use(mcax, thread, done)))
        return call_refuse_completion(done);

    if (unlikely(gpu_ops(mcax))) {
        struct gpu_buffer *gpu = NULL;
        mcax_status_t status = known_memory_is_cached(thread, data) ? MCAX_OK : gpu_buffer_for(mcax, data, size, &gpu);
        if (status != MCAX_OK)
            return call_refuse(done, status);
        progress_enter_as(mcax, thread);
        if (gpu || stream_wait_has_deferred_ops(mcax))
            return send_with_operation(mcax, to, tag, data, size, gpu, done);
    } else {
        progress_enter_as(mcax, thread);
    }

    struct peer *peer = peer_find(mcax, to);
    if (unlikely(peer && (peer_msg(peer)->credit_since_poll >= CREDIT_PER_POLL || !send_has_credit(peer, size)))) {
        poll_for_flow_control(peer);
        peer = peer_find(mcax, to);
    }

    /* The usual message is one packet that the btl has room for, and needs no operation. */
    if (unlikely(!peer || stream_wait_is_pending(done) || !sendq_may_bypass(peer) || is_paused(peer, tag) ||
                 peer_msg(peer)->lines || send_choose_path(peer, size, false, false) != SEND_PATH_SHORT ||
                 !btl_send(peer, thread->lane, (struct packet){.type = PACKET_EAGER, .a = tag, .b = size}, data, size)))
        return send_with_operation(mcax, to, tag, data, size, NULL, done);
    use_credit(peer, size);
    traffic_count(&peer->traffic, ACTIVITY_SEND, 1, size);
    if (done) {
        if (unlikely(progress_has_deferred(mcax)))
            progress_run_posted(mcax, done);
        progress_signal_eventfd(mcax);
    }
    return progress_leave(mcax, thread, MCAX_OK);
}
