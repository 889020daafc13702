/*
 * mcax_send. A small message is sent eagerly, if the receiver's budget has room for it. Any other goes by rendezvous:
 * an RTS announces it, and its bytes stay here until a receive matches. The receiver then either reads them with the
 * RTS's rkey and answers FIN, or answers CTS and gets them as DATA packets.
 *
 * A buffer that has yet to be registered is announced without its rkey, and the receiver asks for that once a receive
 * has matched. So later messages do not wait for the registration, and a message that is never received pins nothing.
 */
#include "core/msg/send.h"

#include "core/dispatch.h"
#include "core/mem/gpu_stream_wait.h"
#include "core/mem/heap.h"
#include "core/mem/known_memory.h"
#include "core/mem/registration_cache.h"
#include "core/peer/btl_glue.h"
#include "core/peer/send_queue.h"

#include <stdlib.h>

/* ---- Choosing the protocol ---- */

/* Above this, importing the sender's GPU memory and copying once is faster than two copies through the host. */
enum { GPU_EAGER_LIMIT = 8 << 10 };

enum send_path {
    SEND_PATH_SHORT,     /* eager, as one packet that the btl copies. That can leave with no operation */
    SEND_PATH_EAGER,     /* eager, but fragmented, staged or zero-copy */
    SEND_PATH_RNDV_RKEY, /* rendezvous, with an rkey if the btl can make one */
    SEND_PATH_RNDV,      /* rendezvous in DATA packets */
    SEND_PATH_NO_CREDIT, /* the same, for a message that only lacks credit. The receiver fetches it when it has room */
    SEND_PATH_RNDV_STAGED, /* in DATA packets, from GPU memory through host buffers */
    SEND_PATH_REFUSED,     /* it would have to be staged, which require_direct forbids */
};

static inline bool has_credit(const struct peer *peer, size_t size)
{
    return size + ENVELOPE_COST <= peer->eager_budget - peer_msg(peer)->credit_used;
}

/*
 * Every send's path is chosen here, when its first packet is about to leave. It is chosen again with `has_no_rkey` set
 * if the btl makes no rkey, or the receiver answers CTS instead of using it.
 */
static inline enum send_path send_choose_path(const struct peer *peer, size_t size, bool is_gpu, bool has_no_rkey)
{
    if (has_no_rkey && is_gpu)
        return peer->mcax->config.require_direct ? SEND_PATH_REFUSED : SEND_PATH_RNDV_STAGED;
    if (has_no_rkey)
        return SEND_PATH_RNDV;
    if (size > peer->transport.connection.eager_limit)
        return SEND_PATH_RNDV_RKEY;
    if (is_gpu && (size > GPU_EAGER_LIMIT || peer->mcax->config.require_direct))
        return SEND_PATH_RNDV_RKEY;
    if (!has_credit(peer, size))
        return is_gpu || peer->is_self ? SEND_PATH_RNDV_RKEY : SEND_PATH_NO_CREDIT;
    return !is_gpu && size <= peer->transport.largest_copied ? SEND_PATH_SHORT : SEND_PATH_EAGER;
}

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

static const struct op_type send_type;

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

static void unexpose_buffer(struct op *op)
{
    struct send_state *send = send_state(op);
    btl_unexpose(op->peer, send->rkey.exposure);
    registration_release(send->rkey.registration);
    free(send->rkey.unsent);
    send->rkey = (struct send_rkey){.is_on_request = send->rkey.is_on_request};
    send->is_exposed = false;
}

static bool emit_abort(struct op *op)
{
    const struct send_state *send = send_state(op);
    const struct packet packet = send->stage == SEND_EAGER_MORE
                                     ? (struct packet){PACKET_EAGER_ABORT, .op = op->lane}
                                     : (struct packet){PACKET_DATA_ABORT, (uint16_t)-send->status, .op = send->recv_id};
    unexpose_buffer(op);
    if (!btl_send(op->peer, op->lane, packet, NULL, 0))
        return false;
    op_finish(op);
    return true;
}

/* Fails a send that is in the send queue. A receiver that is waiting for more of its bytes has to be told. */
static void break_off_send(struct op *op, mcax_status_t status, const char *error)
{
    if (send_state(op)->stage == SEND_QUEUED) {
        op_fail(op, status, "%s", error);
    } else if (op->emit != emit_abort) {
        op_record_failure(op, status, error);
        send_state(op)->status = (int8_t)status;
        op->emit = emit_abort;
    }
}

/* Sends the message's next bytes in the packet that its stage calls for, and finishes the send after the last. */
static bool emit_bytes(struct op *op)
{
    struct send_state *send = send_state(op);
    struct fragment fragment;
    mcax_status_t status = payload_peek(op, &send->payload, PACK_BYTES, &fragment);
    if (status == MCAX_BUSY)
        return false;
    if (unlikely(status != MCAX_OK)) {
        break_off_send(op, status, mcax_last_error());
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
        op->emit = emit_bytes;
    }
    if (is_last)
        op_finish(op);
    return true;
}

/* ---- Rendezvous ---- */

#define REFUSED_ERROR "the receiver aborted its receive in mid-message"
#define STAGING_REFUSED_FORMAT "require_direct refuses to stage the message through the host: %s"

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
    unexpose_buffer(op);
    reason_set(why_not, "no memory is left to record which peers import the buffer");
}

/* Sends an RTS or an RKEY, with the flags that describe the buffer added, and then awaits the receiver's answer. */
static bool send_with_rkey(struct op *op, struct packet packet, const void *rkey)
{
    struct send_state *send = send_state(op);
    packet.detail |= (send->is_exposed ? RTS_HAS_RKEY : 0) | (op->gpu ? RTS_IS_GPU : 0) |
                     (send->is_exposed && send->rkey.registration ? RTS_WANTS_CONFIRMATION : 0);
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
            unexpose_buffer(op);
    }
    return false;
}

/* For a message that has no rkey. Returns false if it may not go in packets either. */
static bool may_go_in_packets(const struct op *op, const struct reason *why_not)
{
    const enum send_path path = send_choose_path(op->peer, op->size, op->gpu != NULL, true);
    if (path == SEND_PATH_RNDV_STAGED)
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

static bool emit_rts(struct op *op, enum send_path path)
{
    struct send_state *send = send_state(op);
    char rkey[MCAX_BTL_MAX_TICKET];
    struct reason why_not;
    send->rkey.is_on_request = path == SEND_PATH_RNDV_RKEY && must_register_later(op);
    if (path == SEND_PATH_RNDV_RKEY && !send->rkey.is_on_request) {
        expose_buffer(op, rkey, &why_not);
        if (!send->is_exposed)
            unexpose_buffer(op);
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
    break_off_send(op, MCAX_UNSUPPORTED, mcax_last_error());
    return true;
}

static void queue_rkey(struct op *op)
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
        queue_rkey(op);
        break_off_send(op, MCAX_CANCELLED, ABORTED_ERROR);
        return;
    }
    send->rkey.registration = choose_registration(op);
    registrations_start(op->mcax);
    if (!registration_await(send->rkey.registration, op, queue_rkey))
        queue_rkey(op);
}

static bool emit_rts_cancel(struct op *op)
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
    unexpose_buffer(op);
    op->emit = emit_bytes;
    if (op->is_aborted)
        break_off_send(op, MCAX_CANCELLED, ABORTED_ERROR);
    else if (send_choose_path(op->peer, op->size, op->gpu != NULL, true) == SEND_PATH_REFUSED)
        break_off_send(op, MCAX_UNSUPPORTED,
                       "require_direct refuses to stage the message through the host, and its receiver cannot open "
                       "the buffer");
    return op->emit(op);
}

static void finish_after_fin(struct op *op)
{
    const struct send_state *send = send_state(op);
    if (op->gpu && send->is_exposed) /* the receiver keeps its import for a while, and that time starts only now */
        dispatch_gpu_exported(op->peer, &op->gpu->memory);
    unexpose_buffer(op);
    if (send->status == MCAX_UNSUPPORTED)
        op_fail(op, MCAX_UNSUPPORTED, "the receiver's require_direct refuses to stage the message through the host");
    else if (send->status != MCAX_OK && send->is_cancelled)
        op_fail_cancelled(op);
    else if (send->status != MCAX_OK)
        op_fail(op, MCAX_CANCELLED, REFUSED_ERROR);
    else
        op_finish(op);
}

/* ---- The operation ---- */

static bool emit_first_packet(struct op *op)
{
    if (unlikely(is_paused(op->peer, send_state(op)->tag))) {
        op_enqueue(&peer_msg(op->peer)->held, op);
        return true;
    }
    enum send_path path =
        send_state(op)->is_exposed ? SEND_PATH_RNDV_RKEY : send_choose_path(op->peer, op->size, op->gpu != NULL, false);
    return path == SEND_PATH_SHORT || path == SEND_PATH_EAGER ? emit_bytes(op) : emit_rts(op, path);
}

/* Only the receiver knows whether an RTS has been matched, so cancelling one asks it, and waits for its answer. */
static void cancel_send(struct op *op)
{
    struct send_state *send = send_state(op);
    if (send->stage == SEND_AWAITING_EARLIER)
        notify_stop_waiting(op);
    if (send->stage == SEND_QUEUED) {
        unexpose_buffer(op);
        op_fail_cancelled(op);
    } else if (send->stage == SEND_RTS_SENT && !send->is_cancelled && !peer_is_lost(op->peer)) {
        send->is_cancelled = true;
        sendq_push_ordered(op, emit_rts_cancel);
    }
}

/* Only a buffer that the receiver may be reading with its rkey cannot be given back at once. */
static void abort_send(struct op *op)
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
        if (send->stage == SEND_RKEY_REQUESTED && op->emit != emit_abort) /* it may be waiting for its registration */
            queue_rkey(op);
        unexpose_buffer(op);
        break_off_send(op, MCAX_CANCELLED, ABORTED_ERROR);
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
    unexpose_buffer(op);
    op_fail_peer_lost(op);
}

static bool send_follows(const struct op *op, const struct op *earlier)
{
    return op->peer == earlier->peer && op->lane == earlier->lane && send_state(op)->tag == send_state(earlier)->tag;
}

static const struct op_type send_type = {.cancel = cancel_send,
                                         .abort = abort_send,
                                         .abandon = abandon_send,
                                         .recall = btl_recall_op,
                                         .release = gpu_buffer_release,
                                         .on_oldest = notify_on_oldest,
                                         .follows = send_follows};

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
    abort_send(op);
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
    send->recv_id = (uint32_t)packet.a;
    payload_init(&send->payload, &(mcax_span_t){.size = packet.b}, 1, false); /* less, if the receive truncates */
    if (unlikely(op->is_aborted) && op->done)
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
    op_defer(op, finish_after_fin);
    return true;
}

/* A refusal that finds no send has crossed that one's last packet. */
bool send_on_data_refusal(struct peer *peer, struct packet packet)
{
    struct op *op = peer_find_op(peer, packet.op, &send_type);
    if (op && send_state(op)->stage == SEND_CTS_RECEIVED && send_state(op)->recv_id == packet.a)
        break_off_send(op, MCAX_CANCELLED, REFUSED_ERROR);
    return true;
}

bool send_on_eager_refusal(struct peer *peer, struct packet packet)
{
    struct op *op = find_fragmented(peer);
    if (op && op->lane == packet.op && peer_msg(peer)->fragmented == packet.detail)
        break_off_send(op, MCAX_CANCELLED, REFUSED_ERROR);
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
    if (unlikely(gpu_ops(op->mcax)) && stream_wait_must_defer(op))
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
        if (gpu || stream_wait_has_deferred_ops(mcax) || stream_wait_is_pending(done))
            return send_with_operation(mcax, to, tag, data, size, gpu, done);
    } else {
        progress_enter_as(mcax, thread);
    }

    struct peer *peer = peer_find(mcax, to);
    if (unlikely(peer && (peer_msg(peer)->credit_since_poll >= CREDIT_PER_POLL || !has_credit(peer, size)))) {
        poll_for_flow_control(peer);
        peer = peer_find(mcax, to);
    }

    /* The usual message is one packet that the btl has room for, and needs no operation. */
    if (unlikely(!peer || !sendq_may_bypass(peer) || is_paused(peer, tag) ||
                 send_choose_path(peer, size, false, false) != SEND_PATH_SHORT ||
                 !btl_send(peer, thread->lane, (struct packet){.type = PACKET_EAGER, .a = tag, .b = size}, data, size)))
        return send_with_operation(mcax, to, tag, data, size, NULL, done);
    use_credit(peer, size);
    if (done) {
        if (unlikely(progress_has_deferred(mcax)))
            progress_run_posted(mcax, done);
        progress_signal_eventfd(mcax);
    }
    return progress_leave(mcax, thread, MCAX_OK);
}
