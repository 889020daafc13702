/* Internal receives, and the reassembly of messages from packets. */
#include "core/msg/recv_data.h"

#include "core/mem/zcopy.h"
#include "core/peer/send_queue.h"

bool recv_create_internal(struct peer *peer, struct unexpected *message)
{
    struct op *op = peer_adopt_op(peer, op_create(peer->mcax, &recv_type));
    if (!op)
        return false;
    op->data = message->data;
    op->size = message->size;
    *recv_state(op) = (struct recv_state){.message = message,
                                          .sent_size = message->size,
                                          .send_id = message->send_id,
                                          .stage = RECV_MATCHED,
                                          .is_internal = true};
    message->internal_recv = op;
    return true;
}

bool recv_store_next(struct op *op, uint64_t total, const void *data, size_t size)
{
    struct recv_state *recv = recv_state(op);
    if (size > total - recv->received)
        return false;
    const bool is_wanted = data && recv->received < op->size && !recv->is_aborted;
    size_t fitting = is_wanted ? smaller(size, op->size - recv->received) : 0;
    if (total >= mcax_caches().share && !op->gpu && fitting > 0) { /* it would only flush the caches */
        mcax_stream(op->data + recv->received, data, fitting, NULL);
        mcax_stream_end();
    } else if (fitting > 0) {
        recv_store(op, recv->received, data, fitting);
    }
    recv->received += size;
    if (recv->received == total)
        match_on_filled(op);
    else if (total > LONG_OP_BYTES)
        op_note_long(op);
    return true;
}

void recv_start_eager(struct op *op, struct packet first, const void *data, size_t size)
{
    recv_state(op)->fragmented = first.detail;
    op_enqueue(&peer_msg(op->peer)->reassembling, op);
    recv_store_next(op, recv_state(op)->sent_size, data, size);
}

static struct op *find_reassembling(struct peer *peer, uint32_t lane)
{
    struct op *op = peer_msg(peer)->reassembling;
    while (op && recv_state(op)->send_id != lane)
        op = op->next;
    return op;
}

bool recv_on_eager_more(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct op *op = find_reassembling(peer, packet.op);
    return op && recv_store_next(op, recv_state(op)->sent_size, data, size);
}

bool recv_on_eager_abort(struct peer *peer, struct packet packet)
{
    struct op *op = find_reassembling(peer, packet.op);
    if (op)
        match_on_broken_off(op, MCAX_CANCELLED, SENDER_ABORTED_ERROR);
    return op != NULL;
}

void recv_refuse_rest(struct op *op)
{
    recv_state(op)->is_aborted = true;
    if (!recv_state(op)->is_internal && recv_state(op)->message)
        op = recv_state(op)->message->internal_recv;

    struct recv_state *recv = recv_state(op);
    recv->is_aborted = true;
    if (op->transfer)
        zcopy_stop(op, MCAX_CANCELLED);
    else if (recv->stage == RECV_CTS_SENT)
        sendq_reply(op->peer, (struct packet){.type = PACKET_DATA_REFUSAL, .op = recv->send_id, .a = op->id});
    else if (recv->stage != RECV_RKEY_REQUESTED && recv->stage != RECV_IMPORTING) /* those answer at their end */
        sendq_reply(op->peer, (struct packet){PACKET_EAGER_REFUSAL, recv->fragmented, .op = recv->send_id});
}

void recv_abandon(struct op *op)
{
    if (op->transfer || recv_state(op)->stage == RECV_IMPORTING)
        return;
    if (recv_state(op)->is_internal)
        unexpected_destroy(recv_state(op)->message);
    op_fail_peer_lost(op);
}
