/*
 * A small message leaves at once, on credit from the receiver's budget. Any other is offered: the receiver then reads
 * it directly with the offer's ticket, or pulls it in packets.
 */
#include "core/send.h"

#include "core/gpu.h"
#include "core/memory.h"
#include "core/region.h"
#include "core/transfer.h"
#include "mca/error.h"

#include <stdlib.h>

/* Past this, opening the sender's memory and one copy beat two copies through the host. */
enum { GPU_EAGER_LIMIT = 8 << 10 };

mcax_status_t message_arguments_fail(const mcax_t *mcax, uint64_t tag, size_t size)
{
    if (mcax && tag == UINT64_MAX)
        return mcax_fail(MCAX_INVALID, "the tag UINT64_MAX is reserved; use any other");
    if (mcax && size > PTRDIFF_MAX)
        return mcax_fail(MCAX_INVALID, "no buffer has %zu bytes; was a negative number passed as its size?", size);
    return fail_null(mcax ? "data" : "mcax");
}

static bool is_eager(const struct peer *peer, size_t size)
{
    return size <= peer->connection.eager_limit && size + ENVELOPE_COST <= peer->credit;
}

static void withdraw_exposure(struct op *op)
{
    peer_unexpose(op->peer, op->send.exposure);
    op->send.exposure = NULL;
    op->send.is_exposed = false;
}

/* Tells a receiver that has pulled the message that no more of it will come. */
static bool emit_failure(struct op *op)
{
    const struct packet packet = {PACKET_FAILED, (uint16_t)-op->send.status, .op = op->send.receive};
    if (!outbox_emit(op->peer, op->lane, packet, NULL, 0))
        return false;
    op_succeed(op);
    return true;
}

static bool give_up(struct op *op, mcax_status_t status, const char *reason)
{
    if (op->send.stage != SEND_PULLED) {
        op_fail(op, status, "%s", reason);
        return true;
    }
    op_spoil(op, status, reason);
    op->send.status = (int8_t)status;
    op->emit = emit_failure;
    return true;
}

/* NULL with mcax_last_error set. */
static const char *next_staged_bytes(struct op *op, size_t *size)
{
    const mcax_span_t all = {.size = op->size};
    return stage_peek(op->mcax, op->gpu, (struct cursor){&all, &all + 1, 0},
                      (struct side){op->data, .is_remote = false}, size);
}

static bool emit_piece(struct op *op, struct packet packet)
{
    size_t size = smaller(op->size - op->moved, op->peer->connection.max_send_size);
    const char *data = size > 0 ? op->data + op->moved : NULL;
    if (unlikely(op->gpu) && !(data = next_staged_bytes(op, &size)))
        return give_up(op, MCAX_SYSTEM, mcax_last_error());
    if (!outbox_lend(op, packet, data, size))
        return false;
    if (packet.type == PACKET_EAGER)
        op->peer->credit -= op->size + ENVELOPE_COST;
    if (unlikely(op->gpu))
        stage_consume(op->gpu, size);
    op->moved += size;
    if (op->moved == op->size)
        op_succeed(op);
    return true;
}

static bool emit_more(struct op *op)
{
    return emit_piece(op, (struct packet){.type = PACKET_MORE, .op = op->lane});
}

static bool emit_payload(struct op *op)
{
    withdraw_exposure(op);
    if (unlikely(op->gpu) && op->mcax->config.require_direct)
        return give_up(
            op, MCAX_UNSUPPORTED,
            "require_direct refuses to stage the message through the host, and its receiver cannot open the buffer");
    return emit_piece(op, (struct packet){.type = PACKET_PAYLOAD, .op = op->send.receive});
}

static bool emit_eager(struct op *op)
{
    struct peer *peer = op->peer;

    if (!emit_piece(op, (struct packet){.type = PACKET_EAGER, .op = op->lane, .a = op->send.tag, .b = op->size}))
        return false;

    if (peer->ordered == op) {
        op->send.stage = SEND_EAGER;
        op->emit = emit_more;
    }
    return true;
}

static bool emit_offer(struct op *op)
{
    struct peer *peer = op->peer;
    char ticket[MCAX_BTL_MAX_TICKET];
    size_t ticket_size = 0;

    if (op->size > peer->connection.eager_limit || peer->is_self || op->gpu) {
        const mcax_btl_memory_t memory = {op->data,
                                          op->size,
                                          memory_segment_of(op->mcax, op->data, op->size),
                                          true,
                                          op->gpu ? &op->gpu->memory : NULL,
                                          op->send.is_attended};
        op->send.is_exposed = peer_expose(peer, &memory, ticket, &ticket_size, &op->send.exposure);
    }
    if (op->gpu && !op->send.is_exposed && op->mcax->config.require_direct) {
        op_fail(op, MCAX_UNSUPPORTED, "require_direct refuses to stage the message through the host: %s",
                mcax_last_error());
        return true;
    }
    if (op->gpu && !op->send.is_exposed)
        gpu_log_staging(op->mcax, peer, mcax_last_error());
    const uint16_t flags = (op->send.is_exposed ? OFFER_IS_EXPOSED : 0) | (op->gpu ? OFFER_IS_GPU : 0);
    const struct packet offer = {PACKET_OFFER, flags, op->id, op->send.tag, op->size};
    if (!outbox_emit(peer, op->lane, offer, ticket, ticket_size)) {
        withdraw_exposure(op);
        return false;
    }
    op->send.stage = SEND_OFFERED;
    op_dequeue(op);
    context_count(op->mcax, COUNT_OFFERS, 1);
    return true;
}

static bool emit_first(struct op *op)
{
    if (likely(!op->gpu))
        return is_eager(op->peer, op->size) ? emit_eager(op) : emit_offer(op);
    bool may_be_eager = op->size <= GPU_EAGER_LIMIT && !op->mcax->config.require_direct;
    char *kept = mca_error_keep();
    bool is_emitted = may_be_eager && is_eager(op->peer, op->size) ? emit_eager(op) : emit_offer(op);
    mca_error_restore(kept);
    return is_emitted;
}

static bool emit_withdrawal(struct op *op)
{
    if (!outbox_emit(op->peer, op->lane, (struct packet){.type = PACKET_WITHDRAW, .op = op->id, .a = op->send.tag},
                     NULL, 0))
        return false;
    op_dequeue(op);
    return true;
}

/* Only the receiver knows whether an offer has been matched. */
static void cancel_send(struct op *op)
{
    if (op->send.stage == SEND_NEW) {
        op_fail_cancelled(op);
    } else if (op->send.stage == SEND_OFFERED && !peer_is_lost(op->peer)) {
        op->send.stage = SEND_WITHDRAWN;
        outbox_push(op, emit_withdrawal);
    }
}

static void abandon_send(struct op *op)
{
    bool may_be_read = op->send.is_exposed && op->send.stage != SEND_PULLED && op->send.stage != SEND_ANSWERED;
    if (may_be_read && op->peer->state != PEER_GONE) {
        op_dequeue(op);
        return;
    }
    withdraw_exposure(op);
    op_fail_lost(op);
}

static bool send_follows(const struct op *op, const struct op *earlier)
{
    return op->peer == earlier->peer && op->lane == earlier->lane && op->send.tag == earlier->send.tag;
}

static const struct op_type send_type = {cancel_send, abandon_send, send_follows};

static void begin_send(struct op *op)
{
    outbox_push(op, emit_first);
}

static void begin_or_hold(struct op *op)
{
    if (unlikely(op->mcax->accelerator) && gate_holds(op))
        gate_hold(op, begin_send);
    else
        begin_send(op);
}

static struct op *find_offer(struct peer *peer, uint32_t id)
{
    struct op *op = op_find(peer, id, &send_type);
    return op && (op->send.stage == SEND_OFFERED || op->send.stage == SEND_WITHDRAWN) ? op : NULL;
}

bool send_on_pull(struct peer *peer, struct packet packet)
{
    struct op *op = find_offer(peer, packet.op);
    if (!op || packet.b == 0 || packet.b > op->size)
        return false;
    op->send.stage = SEND_PULLED;
    op->send.receive = (uint32_t)packet.a;
    op->size = packet.b;
    outbox_stream(op, emit_payload);
    return true;
}

static void take_answer(struct op *op)
{
    if (op->gpu && op->send.is_exposed) /* the receiver's idle time begins only now */
        loan_record(op->peer, &op->gpu->memory);
    withdraw_exposure(op);
    if (op->send.status == MCAX_UNSUPPORTED)
        op_fail(op, MCAX_UNSUPPORTED, "the receiver's require_direct refuses to stage the message through the host");
    else if (op->send.status != MCAX_OK)
        op_fail_cancelled(op);
    else
        op_succeed(op);
}

bool send_on_received(struct peer *peer, struct packet packet)
{
    struct op *op = find_offer(peer, packet.op);
    if (!op)
        return false;
    op->send.stage = SEND_ANSWERED;
    op->send.status = (int8_t)-packet.detail;
    op_soon(op, take_answer);
    return true;
}

static void describe(struct op *op, uint64_t tag, const void *data, size_t size)
{
    op->data = (char *)data;
    op->size = size;
    op->send = (struct send_state){.tag = tag};
}

/* The caller holds the lock. */
static __attribute__((noinline)) mcax_status_t queue_send(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data,
                                                          size_t size, struct gpu_buffer *gpu, mcax_completion_t *done)
{
    struct call call;
    call_begin(&call, mcax, thread_self(), done);
    struct peer *peer = peer_find(mcax, to);
    struct op *op = peer ? call_start(&call, &send_type, peer) : NULL;
    if (!op) {
        free(gpu);
        return call_end(&call, peer ? MCAX_NO_RESOURCE : peer_explain(mcax, to));
    }
    describe(op, tag, data, size);
    op->gpu = gpu;
    op->send.is_attended = !done && !call.thread->shares_core;
    begin_or_hold(op);
    return call_end(&call, MCAX_OK);
}

mcax_status_t mcax_send(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                        mcax_completion_t *done)
{
    if (unlikely(!message_arguments_hold(mcax, tag, data, size)))
        return call_refuse(done, message_arguments_fail(mcax, tag, size));
    struct thread *thread = thread_self();
    if (unlikely(!call_may_use(mcax, thread, done)))
        return call_refuse_completion(done);

    if (unlikely(mcax->accelerator)) {
        struct gpu_buffer *gpu;
        mcax_status_t status = gpu_buffer_for(mcax, data, size, &gpu);
        if (status != MCAX_OK)
            return call_refuse(done, status);
        lock_take(&mcax->lock, thread);
        if (gpu || mcax->held || gate_is_shut(done))
            return queue_send(mcax, to, tag, data, size, gpu, done);
    } else {
        lock_take(&mcax->lock, thread);
    }

    /* The usual message is one packet that the btl has room for, and needs no operation. */
    struct peer *peer = peer_find(mcax, to);
    if (unlikely(
            !peer || peer->ordered || peer->heard_goodbye || size > peer->largest_copied || !is_eager(peer, size) ||
            !outbox_emit(peer, thread->lane, (struct packet){.type = PACKET_EAGER, .a = tag, .b = size}, data, size)))
        return queue_send(mcax, to, tag, data, size, NULL, done);
    peer->credit -= size + ENVELOPE_COST;
    if (done)
        engine_signal(mcax);
    engine_leave(mcax, thread);
    return MCAX_OK;
}

/* ---- Notifications: sends that wait until they are the oldest operation on their completion ---- */

static void cancel_notification(struct op *op)
{
    op->mcax->pending_notifications--;
    op_fail_cancelled(op);
}

static void abandon_notification(struct op *op)
{
    op->mcax->pending_notifications--;
    op_fail_lost(op);
}

const struct op_type notify_type = {.cancel = cancel_notification, .abandon = abandon_notification};

static void send_notification(struct op *op)
{
    if (op->done->status != MCAX_OK && op->done->first_failed < op->serial) {
        cancel_notification(op);
        return;
    }
    op->mcax->pending_notifications--;
    op->type = &send_type;
    begin_or_hold(op);
}

void notify_release(struct op *op)
{
    op_soon(op, send_notification);
}

mcax_status_t mcax_notify(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                          mcax_completion_t *done)
{
    if (!done)
        return mcax_send(mcax, to, tag, data, size, NULL);
    if (!message_arguments_hold(mcax, tag, data, size))
        return call_refuse(done, message_arguments_fail(mcax, tag, size));
    if (done->mcax != mcax)
        return call_refuse_completion(done);
    void *copy = malloc(size + 1);
    if (!copy)
        return call_refuse(done, mcax_fail_errno("cannot copy a notification of %zu bytes", size));
    mcax_status_t status = mcax_gpu_copy(mcax, copy, data, &(mcax_span_t){.size = size}, size > 0);
    if (status != MCAX_OK) {
        free(copy);
        return call_refuse(done, status);
    }

    struct call call;
    call_begin(&call, mcax, engine_enter(mcax), done);
    struct peer *peer = peer_find(mcax, to);
    struct op *op = peer ? call_start(&call, &notify_type, peer) : NULL;
    if (!op) {
        free(copy);
        return call_end(&call, peer ? MCAX_NO_RESOURCE : peer_explain(mcax, to));
    }
    describe(op, tag, copy, size);
    op->owned = copy;
    mcax->pending_notifications++;
    if (done->ops == op)
        notify_release(op);
    else
        engine_need_driver(mcax); /* any packet can now be the one that releases it */
    return call_end(&call, MCAX_OK);
}
