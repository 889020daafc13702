/* Queueing packets, and handing them to the btl as it has room. */
#include "core/peer/send_queue.h"

#include "core/peer/btl_glue.h"
#include "core/peer/state.h"

/* If the receiver keeps up, the btl never runs out of room. This bounds how long one large transfer holds the lock. */
enum { PACKETS_AT_ONCE = 16 };
/* When the two queues share a connection, a packet counts as this many bytes besides its data. */
enum { PACKET_COST = 256 };
enum { MAX_BUNDLED = 256 };

void sendq_push_ordered(struct op *op, emit_fn *emit)
{
    op->emit = emit;
    op_enqueue(&op->peer->sendq.ordered, op);
    peer_schedule(op->peer);
}

void sendq_push_interleaved(struct op *op, emit_fn *emit)
{
    op->emit = emit;
    op_enqueue(&op->peer->sendq.interleaved, op);
    peer_schedule(op->peer);
}

void sendq_requeue_ordered(struct peer *peer, struct op **list, struct op *after)
{
    for (struct op *op; (op = *list) != NULL; after = op) {
        op_dequeue(op);
        op->queue = &peer->sendq.ordered;
        DL_APPEND_ELEM(peer->sendq.ordered, after, op);
    }
    peer_schedule(peer);
}

void sendq_start_interleaved(struct op *op, emit_fn *emit)
{
    struct peer *peer = op->peer;
    bool is_first = sendq_may_bypass(peer);
    op->emit = emit;
    op_enqueue(&peer->sendq.interleaved, op);
    if (!is_first || !emit(op) || op->queue)
        peer_schedule(peer);
}

DEFINE_OP_STATE(reply_packet, struct packet);

/* A reply outlasts the loss of its peer, which may still be waiting for it; see peer_can_send. */
static void abandon_reply(struct op *op)
{
    if (op->peer->state == PEER_GONE)
        op_finish(op);
}

static bool emit_reply(struct op *op);

static bool is_urgent_reply(struct op *op)
{
    return op && op->emit == emit_reply && (reply_packet(op)->type & URGENT);
}

/* Sends the urgent replies at the front of the queue, such as the CTS for each message of a batch, as one packet. */
static __attribute__((noinline)) bool emit_bundle(struct peer *peer)
{
    mcax_btl_header_t headers[MAX_BUNDLED];
    const size_t most = smaller(MAX_BUNDLED, peer->transport.connection.max_send_size / sizeof *headers);
    size_t count = 0;
    struct op *op = peer->sendq.ordered;
    do {
        headers[count++] = packet_encode(*reply_packet(op));
        op = op->next;
    } while (count < most && is_urgent_reply(op));
    if (!btl_send(peer, 0, (struct packet){.type = PACKET_BUNDLE}, headers, count * sizeof *headers))
        return false;
    while (count-- > 0)
        op_finish(peer->sendq.ordered);
    return true;
}

static bool emit_reply(struct op *op)
{
    if (unlikely(is_urgent_reply(op) && is_urgent_reply(op->next)))
        return emit_bundle(op->peer);
    if (!btl_send(op->peer, op->lane, *reply_packet(op), NULL, 0))
        return false;
    op_finish(op);
    return true;
}

void sendq_reply(struct peer *peer, struct packet packet)
{
    static const struct op_type reply_type = {.abandon = abandon_reply};
    struct op *op = peer_adopt_op(peer, op_create(peer->mcax, &reply_type));
    if (unlikely(!op)) {
        peer_fail_no_memory(peer);
        return;
    }
    op->size = 0;
    *reply_packet(op) = packet;
    sendq_push_ordered(op, emit_reply);
}

/*
 * The operation that sends next. The turn passes only once a packet has left. Otherwise small packets, for which there
 * is room sooner, could keep out large ones for ever.
 */
static struct op *next_to_emit(const struct peer *peer)
{
    const struct send_queue *sendq = &peer->sendq;
    bool is_turn_over = sendq->ordered_bytes >= peer->transport.connection.max_send_size;
    return sendq->interleaved && (is_turn_over || !sendq->ordered) ? sendq->interleaved : sendq->ordered;
}

static bool emit_next(struct peer *peer)
{
    struct send_queue *sendq = &peer->sendq;
    struct op *op = next_to_emit(peer);
    if (!op)
        return false;
    const bool is_ordered = op == sendq->ordered;
    const size_t cost = PACKET_COST + smaller(op->size, peer->transport.connection.max_send_size);
    if (!op->emit(op)) /* if it has stepped out of the queue, the next one may send */
        return op != (is_ordered ? sendq->ordered : sendq->interleaved);
    sendq->ordered_bytes = is_ordered && sendq->interleaved ? sendq->ordered_bytes + cost : 0;
    if (sendq->interleaved == op && op->next && !op->keeps_turn)
        op_enqueue(&sendq->interleaved, op);
    return true;
}

bool sendq_flush(struct peer *peer)
{
    struct send_queue *sendq = &peer->sendq;
    int sent = 0;
    while (sent < PACKETS_AT_ONCE && emit_next(peer))
        sent++;
    const bool was_blocked = sendq->is_blocked;
    sendq->is_blocked = sendq->ordered || sendq->interleaved;
    if (sendq->is_blocked)
        peer_block(peer);
    if (sendq->is_blocked && (sent > 0 || !was_blocked))
        progress_note_bulk(peer->mcax);
    return sent > 0;
}
