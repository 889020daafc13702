/*
 * The sender's side of a rendezvous. An RTS announces the message, and its bytes stay here until a receive matches. The
 * receiver then either reads them with the RTS's rkey and answers FIN, or answers CTS and gets them as DATA packets.
 *
 * A buffer that has yet to be registered is announced without its rkey, and the receiver asks for that once a receive
 * has matched. So later messages do not wait for the registration, and a message that is never received pins nothing.
 */
#include "core/msg/rndv_send.h"

#include "core/dispatch.h"
#include "core/mem/gpu.h"
#include "core/mem/gpu_relay.h"
#include "core/mem/heap.h"
#include "core/mem/registration_cache.h"
#include "core/peer/btl_glue.h"
#include "core/peer/send_queue.h"

#include <stdlib.h>

#define STAGING_REFUSED_FORMAT "require_direct refuses to stage the message: %s"

/* ---- The rkey ---- */

void rndv_unexpose(struct op *op)
{
    struct send_state *send = send_state(op);
    btl_unexpose(op->peer, send->rkey.exposure);
    registration_release(send->rkey.registration);
    free(send->rkey.unsent);
    send->rkey = (struct send_rkey){.is_on_request = send->rkey.is_on_request};
    send->is_exposed = false;
}

static struct need need_of(const struct op *op)
{
    return (struct need){op->data, op->size, op->size, op->gpu != NULL, .is_only_read = true, .is_message = true};
}

/*
 * Sets `is_exposed`, and fills `rkey`. A buffer is exposed only once, however often its packet has to be retried.
 * `why_not` is filled only for a GPU buffer.
 */
static void expose_buffer(struct op *op, void *rkey, struct reason *why_not)
{
    struct send_state *send = send_state(op);
    if (send->is_exposed) {
        memcpy(rkey, send->rkey.unsent, send->rkey.size);
        return;
    }
    const mcax_btl_memory_t memory = {.base = op->data,
                                      .size = op->size,
                                      .segment = heap_segment_of(op->mcax, op->data, op->size),
                                      .is_message = true,
                                      .gpu = op->gpu ? &op->gpu->memory : NULL};
    size_t size;
    send->is_exposed = registration_pack_rkey(op->peer, send->rkey.registration, memory, rkey, &size,
                                              &send->rkey.exposure, op->gpu ? why_not : NULL);
    send->rkey.size = (uint16_t)size;
    if (!send->is_exposed || !op->gpu || dispatch_gpu_exported(op->peer, memory.gpu))
        return;
    rndv_unexpose(op);
    reason_set(why_not, "no memory is left to record which peers import the buffer");
}

static enum relay_offer offer_relay(const struct op *op)
{
    return op->gpu ? relay_make_offer(op->peer, &op->gpu->memory, send_state(op)->is_exposed) : RELAY_NOT_OFFERED;
}

/* Sends an RTS or an RKEY, with the flags that describe the buffer added, and then awaits the receiver's answer. */
static bool send_with_rkey(struct op *op, struct packet packet, const void *rkey)
{
    struct send_state *send = send_state(op);
    packet.detail |= (send->is_exposed ? RTS_HAS_RKEY : 0) | (op->gpu ? RTS_IS_GPU : 0) |
                     (send->is_exposed && send->rkey.registration ? RTS_WANTS_CONFIRMATION : 0) |
                     offer_relay(op) << RTS_RELAY_SHIFT;
    if (btl_send(op->peer, op->lane, packet, rkey, send->rkey.size)) {
        send->stage = SEND_RTS_SENT;
        op_dequeue(op);
        return true;
    }
    if (send->is_exposed && !send->rkey.unsent) {
        send->rkey.unsent = malloc(send->rkey.size + 1);
        if (send->rkey.unsent)
            memcpy(send->rkey.unsent, rkey, send->rkey.size);
        else
            rndv_unexpose(op);
    }
    return false;
}

/* For a message that has no rkey. Returns false if it may not go in packets either. */
static bool may_go_in_packets(const struct op *op, const struct reason *why_not)
{
    const enum send_path path = send_choose_path(op->peer, op->size, op->gpu != NULL, true);
    if (path == SEND_PATH_RNDV_STAGED && offer_relay(op) == RELAY_NOT_OFFERED) /* else that is known only at the CTS */
        gpu_log_staging(op->peer, why_not->text);
    return path != SEND_PATH_REFUSED;
}

/* Takes a registration that is ready. If there is none, it says whether to make one when a receive has matched. */
static bool must_register_later(struct op *op)
{
    struct send_state *send = send_state(op);
    if (!peer_needs_registrations(op->peer) || send->rkey.registration ||
        !btl_may_expose(op->peer, op->size, op->gpu != NULL))
        return false;
    const struct need need = need_of(op);
    send->rkey.registration = registration_find_ready(op->peer, &need);
    return !send->rkey.registration && registration_is_possible(op->peer, &need);
}

bool rndv_emit_rts(struct op *op, enum send_path path)
{
    struct send_state *send = send_state(op);
    char rkey[MCAX_BTL_MAX_TICKET];
    struct reason why_not;
    send->rkey.is_on_request = path == SEND_PATH_RNDV_RKEY && must_register_later(op);
    if (path == SEND_PATH_RNDV_RKEY && !send->rkey.is_on_request) {
        expose_buffer(op, rkey, &why_not);
        if (!send->is_exposed)
            rndv_unexpose(op);
        if (!send->is_exposed && !may_go_in_packets(op, &why_not)) {
            op_fail(op, MCAX_UNSUPPORTED, STAGING_REFUSED_FORMAT, why_not.text);
            return true;
        }
    }

    const uint16_t flags =
        (send->rkey.is_on_request ? RTS_RKEY_ON_REQUEST : 0) | (path == SEND_PATH_NO_CREDIT ? RTS_LACKS_CREDIT : 0);
    if (!send_with_rkey(op, (struct packet){PACKET_RTS, flags, op->id, send->tag, op->size}, rkey))
        return false;
    context_count(op->mcax, COUNT_OFFERED_MESSAGES, 1);
    if (op->size > LONG_OP_BYTES) /* its CTS should not have to wait for a lease to end */
        op_note_long(op);
    return true;
}

static bool emit_rkey(struct op *op)
{
    char rkey[MCAX_BTL_MAX_TICKET];
    struct reason why_not;
    expose_buffer(op, rkey, &why_not);
    if (send_state(op)->is_exposed || may_go_in_packets(op, &why_not))
        return send_with_rkey(op, (struct packet){.type = PACKET_RKEY, .op = send_state(op)->recv_id}, rkey);
    mcax_fail(MCAX_UNSUPPORTED, STAGING_REFUSED_FORMAT, why_not.text);
    send_break_off(op, MCAX_UNSUPPORTED, mcax_last_error());
    return true;
}

void rndv_queue_rkey(struct op *op)
{
    sendq_push_interleaved(op, emit_rkey);
}

static struct registration *choose_registration(const struct op *op)
{
    const struct need need = need_of(op);
    struct registration *registration = registration_find_or_cache(op->peer, &need);
    if (!registration)
        return registration_for_once(op->peer, &need);
    if (registration->state != REGISTRATION_PENDING || registration_is_worth_awaiting(&need, registration->view.size))
        return registration;
    registration_release(registration); /* it goes on in the background, for later messages */
    return NULL;
}

/* The receiver has asked for the rkey. */
static void register_buffer(struct op *op)
{
    struct send_state *send = send_state(op);
    if (op->is_aborted) {
        rndv_queue_rkey(op);
        send_break_off(op, MCAX_CANCELLED, ABORTED_ERROR);
        return;
    }
    send->rkey.registration = choose_registration(op);
    registrations_start(op->mcax);
    if (!registration_await(send->rkey.registration, op, rndv_queue_rkey))
        rndv_queue_rkey(op);
}

bool rndv_emit_cancel(struct op *op)
{
    const struct packet packet = {.type = PACKET_RTS_CANCEL, .op = op->id, .a = send_state(op)->tag};
    if (!btl_send(op->peer, op->lane, packet, NULL, 0))
        return false;
    op_dequeue(op);
    return true;
}

/* The first step after a CTS, which means that the receiver will not use the rkey. */
static bool emit_first_data(struct op *op)
{
    if (!op->is_aborted && !send_state(op)->is_exposed && offer_relay(op) != RELAY_NOT_OFFERED)
        gpu_log_staging(op->peer, op->gpu->memory.unshareable);
    rndv_unexpose(op);
    op->emit = send_emit_bytes;
    if (op->is_aborted)
        send_break_off(op, MCAX_CANCELLED, ABORTED_ERROR);
    else if (send_choose_path(op->peer, op->size, op->gpu != NULL, true) == SEND_PATH_REFUSED)
        send_break_off(
            op, MCAX_UNSUPPORTED,
            "require_direct refuses to stage the message: its receiver cannot import the buffer, and logs why");
    return op->emit(op);
}

static void finish_after_fin(struct op *op)
{
    const struct send_state *send = send_state(op);
    if (op->gpu && send->is_exposed) /* the receiver keeps its import for a while, and that time starts only now */
        dispatch_gpu_exported(op->peer, &op->gpu->memory);
    rndv_unexpose(op);
    if (send->status == MCAX_UNSUPPORTED)
        op_fail(op, MCAX_UNSUPPORTED, "the receiver's require_direct refuses to stage the message; its error says why");
    else if (send->status != MCAX_OK && send->is_cancelled)
        op_fail_cancelled(op);
    else if (send->status != MCAX_OK)
        op_fail(op, MCAX_CANCELLED, REFUSED_ERROR);
    else
        op_finish(op);
}

/* ---- The receiver's answers ---- */

/* The send that the receiver answers, or NULL if there is no such send. */
static struct op *find_rts(struct peer *peer, uint32_t id)
{
    struct op *op = peer_find_op(peer, id, &send_type);
    return op && send_state(op)->stage == SEND_RTS_SENT ? op : NULL;
}

/* Only its rkey had kept the buffer from being given back, and the receiver will not use that. */
static void abort_after_cts(struct op *op)
{
    sendq_push_interleaved(op, emit_first_data);
    send_abort(op);
}

/*
 * The receiver has read the buffer, and will report the message only once it knows that this send was still waiting.
 * The send goes on waiting for the FIN, or else it could succeed although this answer never arrives.
 */
static bool confirm_read(struct op *op, uint32_t recv_id)
{
    struct send_state *send = send_state(op);
    if (!send->is_exposed || !send->rkey.registration || send->rkey.is_confirmed)
        return false;
    send->rkey.is_confirmed = true;
    sendq_reply(op->peer, (struct packet){.type = PACKET_DATA, .op = recv_id});
    return true;
}

bool send_on_rkey_request(struct peer *peer, struct packet packet)
{
    struct op *op = find_rts(peer, packet.op);
    if (!op || !send_state(op)->rkey.is_on_request)
        return false;
    struct send_state *send = send_state(op);
    send->rkey.is_on_request = false;
    send->stage = SEND_RKEY_REQUESTED;
    send->recv_id = (uint32_t)packet.a;
    op_defer(op, register_buffer);
    return true;
}

bool send_on_cts(struct peer *peer, struct packet packet)
{
    struct op *op = find_rts(peer, packet.op);
    if (!op || packet.b > op->size)
        return false;
    if (packet.b == 0)
        return confirm_read(op, (uint32_t)packet.a);
    struct send_state *send = send_state(op);
    send->stage = SEND_CTS_RECEIVED;
    op->is_windowed = packet.detail & WANTS_WINDOW;
    op->is_guarded = packet.detail & WANTS_GUARD;
    send->recv_id = (uint32_t)packet.a;
    payload_init(&send->payload, &(mcax_span_t){.size = packet.b}, 1, false); /* less, if the receive truncates */
    if (unlikely(op->is_aborted) && op->done && !op->is_disown_pending)
        op_defer(op, abort_after_cts);
    else
        sendq_push_interleaved(op, emit_first_data);
    return true;
}

bool send_on_fin(struct peer *peer, struct packet packet)
{
    struct op *op = find_rts(peer, packet.op);
    if (!op)
        return false;
    send_state(op)->stage = SEND_FIN_RECEIVED;
    send_state(op)->status = (int8_t)-packet.detail;
    if (packet.detail == MCAX_OK) {
        struct method method;
        memcpy(&method, (uint64_t[]){packet.a, packet.b}, sizeof method);
        traffic_count(traffic_by_method(peer, method), ACTIVITY_SEND, 1, op->size);
    }
    op_defer(op, finish_after_fin);
    return true;
}

/* A refusal that finds no send has crossed that one's last packet. */
bool send_on_data_refusal(struct peer *peer, struct packet packet)
{
    struct op *op = peer_find_op(peer, packet.op, &send_type);
    if (op && send_state(op)->stage == SEND_CTS_RECEIVED && send_state(op)->recv_id == packet.a)
        send_break_off(op, MCAX_CANCELLED, REFUSED_ERROR);
    return true;
}
