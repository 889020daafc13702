/* Packets that wait for room in a btl. */
#include "core/peer.h"

/* A receiver that keeps up must not let one stream hold the lock for long. */
enum { PACKETS_AT_ONCE = 16 };

void outbox_explain(struct peer *peer)
{
    handshake_decline(peer);
}

bool outbox_lend(struct op *op, struct packet packet, const void *data, size_t size)
{
    struct peer *peer = op->peer;
    if (!peer->btl->ops->lend || size < peer->connection.lend_threshold || op->gpu)
        return outbox_emit(peer, op->lane, packet, data, size);
    mcax_btl_header_t header = packet_encode(packet);
    op->loans++;
    bool is_taken =
        outbox_count(peer, peer->btl->ops->lend(peer->connection.endpoint, op->lane, &header, data, size, op));
    op->loans -= !is_taken;

    return is_taken;
}

char *outbox_reserve(struct peer *peer, unsigned lane, size_t size)
{
    const mcax_btl_ops_t *ops = peer->btl->ops;
    return ops->reserve ? ops->reserve(peer->connection.endpoint, lane, size) : peer->mcax->scratch;
}

void outbox_push(struct op *op, bool (*emit)(struct op *op))
{
    op->emit = emit;
    op_enqueue(&op->peer->ordered, op);
    peer_touch(op->peer);
}

void outbox_stream(struct op *op, bool (*emit)(struct op *op))
{
    op->emit = emit;
    op_enqueue(&op->peer->streams, op);
    peer_touch(op->peer);
}

static void abandon_reply(struct op *op)
{
    if (op->peer->state == PEER_GONE)
        op_succeed(op);
}

static bool emit_reply(struct op *op)
{
    if (!outbox_emit(op->peer, op->lane, op->packet, NULL, 0))
        return false;
    op_succeed(op);
    return true;
}

void outbox_reply(struct peer *peer, struct packet packet)
{
    static const struct op_type reply_type = {.abandon = abandon_reply};
    struct op *op = op_create(peer->mcax, &reply_type, peer);
    if (unlikely(!op)) {
        peer_fail_memory(peer);
        return;
    }
    op->packet = packet;
    outbox_push(op, emit_reply);
}

bool outbox_flush(struct peer *peer)
{
    int sent = 0;
    for (; sent < PACKETS_AT_ONCE; sent++) {
        struct op *op = peer->ordered ? peer->ordered : peer->streams;
        if (!op || !op->emit(op))
            break;
        if (peer->streams == op && op->next && !op->gpu) /* one that is staged keeps its turn, and so few hold chunks */
            op_enqueue(&peer->streams, op);
    }
    if (peer->ordered || peer->streams)
        peer_stall(peer);
    return sent > 0;
}
