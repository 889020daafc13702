/* Queueing packets, and handing them to the btl as it has room. */
#include "core/peer/send_queue.h"

#include "core/peer/btl_glue.h"
#include "core/peer/state.h"

/* If the receiver keeps up, the btl never runs out of room. This bounds how long one large transfer holds the lock. */
enum { PACKETS_AT_ONCE = 16 };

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

void sendq_start_interleaved(struct op *op, emit_fn *emit)
{
    struct peer *peer = op->peer;
    bool is_first = sendq_may_bypass(peer) && !peer->sendq.interleaved;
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

static bool emit_reply(struct op *op)
{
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
    *reply_packet(op) = packet;
    sendq_push_ordered(op, emit_reply);
}

bool sendq_flush(struct peer *peer)
{
    struct send_queue *sendq = &peer->sendq;
    int sent = 0;
    for (; sent < PACKETS_AT_ONCE; sent++) {
        struct op *op = sendq->ordered ? sendq->ordered : sendq->interleaved;
        if (!op || !op->emit(op))
            break;
        if (sendq->interleaved == op && op->next && !op->keeps_turn)
            op_enqueue(&sendq->interleaved, op);
    }
    if (sendq->ordered || sendq->interleaved)
        peer_block(peer);
    return sent > 0;
}
