/*
 * Fetches the bytes of a matched RTS. If the RTS has an rkey, the receiver reads the sender's buffer itself and then
 * sends FIN. If it has none, or the read fails, the receiver sends CTS, and the bytes come as DATA packets. A
 * sender that has yet to register its buffer is asked for the rkey first.
 */
#include "core/msg/rndv_recv.h"

#include "core/mem/gpu_import.h"
#include "core/mem/gpu_relay.h"
#include "core/mem/guard.h"
#include "core/mem/zcopy.h"
#include "core/msg/recv_data.h"
#include "core/peer/fallback.h"
#include "core/peer/send_queue.h"
#include "core/peer/state.h"

#include <stdlib.h>

#define UNSHARED_REASON "the sender cannot share its buffer; its log says why"

/* What a zero-copy read needs. It is the operation's `owned`. */
struct rndv_read {
    mcax_btl_attachment_t attachment;
    bool is_attached;
    const char *method; /* of the latest read */
    mcax_span_t span;
    uint64_t send_id;            /* for the next */
    mcax_btl_attachment_t relay; /* what the relay takes in place of `attachment` */
    struct op *op;
    mcax_ordered_job_t close_fence;
    mcax_status_t status; /* of the read, while that fence is queued */
    size_t rkey_size;
    _Alignas(uint64_t) char rkey[];
};

static void fetch_bytes(struct op *op, const char *why_not_direct);
static void send_cts(struct op *op);

static uint64_t wanted_size(const struct op *op)
{
    return smaller(recv_state(op)->sent_size, op->size);
}

static bool may_relay(const struct op *op)
{
    const struct recv_state *recv = recv_state(op);
    return op->gpu && !(recv->excluded_paths & PATH_GPU_RELAY) &&
           relay_accepts_offer(op->peer, recv->rts_flags >> RTS_RELAY_SHIFT);
}

/* The path of every rendezvous is chosen here, and chosen again whenever a zero-copy path has been ruled out. */
static enum path rndv_choose_path(const struct op *op)
{
    const struct recv_state *recv = recv_state(op);
    const struct rndv_read *read = op->owned;
    if (read && read->is_attached) {
        enum path path = zcopy_best_path(op->peer, &read->attachment, op->gpu != NULL, recv->excluded_paths);
        if (path != PATH_PACKETS)
            return path;
    }
    if (read && may_relay(op))
        return PATH_GPU_RELAY;

    /* A small message from host memory does not count as staged: it would pass through a btl's buffer anyway. */
    bool is_large = recv->sent_size > op->peer->transport.connection.eager_limit;
    if (!(recv->rts_flags & RTS_IS_GPU) && !(op->gpu && is_large))
        return PATH_PACKETS;
    /* An internal receive is exempt from require_direct, since it can only store into host memory. */
    return op->mcax->config.require_direct && !recv->is_internal ? PATH_REFUSED : PATH_STAGED;
}

/* Only the receiver knows how it has read a message, so the FIN names the method, for the sender's counts. */
static void send_fin(struct op *op, mcax_status_t status)
{
    uint64_t method[2] = {0};
    if (status == MCAX_OK) {
        const struct rndv_read *read = op->owned;
        struct path_traffic *path = read ? traffic_by_constant(op->peer, read->method) : &op->peer->traffic;
        traffic_count(path, ACTIVITY_RECEIVE, 1, wanted_size(op));
        memcpy(method, &path->method, sizeof method);
    }
    sendq_reply(op->peer,
                (struct packet){PACKET_FIN, (uint16_t)-status, recv_state(op)->send_id, method[0], method[1]});
}

/* An internal receive cannot report a failure. So if its message cannot be fetched, the peer is dropped instead. */
static void fail_rndv(struct op *op, mcax_status_t status, const char *error)
{
    if (recv_state(op)->is_internal)
        peer_fail(op->peer, status, "a message could not be fetched for a callback or a later receive: %s", error);
    else
        match_on_broken_off(op, status, error);
}

/* ---- With the rkey ---- */

static void detach_sender(struct op *op)
{
    struct rndv_read *read = op->owned;
    if (!read || !read->is_attached)
        return;
    btl_detach(op->peer, &read->attachment);
    read->is_attached = false;
}

/* It asks for no bytes, so the empty DATA that answers it fills the receive. The FIN comes after that. */
static void ask_for_confirmation(struct op *op)
{
    struct recv_state *recv = recv_state(op);
    recv->stage = RECV_CTS_SENT;
    recv->received = wanted_size(op);
    op_note_long(op); /* so that the DATA wakes the progress thread */
    sendq_reply(op->peer, (struct packet){.type = PACKET_CTS, .op = recv->send_id, .a = op->id});
}

/*
 * A sender keeps its buffer until our FIN, so what was read is what it sent. But a sender on another machine may have
 * given up on us before we know it, and have reused the buffer, while the rkey still works because its registration is
 * cached. So the bytes count only once such a sender has confirmed that it was still waiting after the read.
 */
static void finish_read(struct op *op, mcax_status_t status, const char *error)
{
    const bool needs_confirmation = recv_state(op)->rts_flags & RTS_WANTS_CONFIRMATION;
    detach_sender(op);
    if (peer_is_lost(op->peer)) {
        recv_abandon(op);
    } else if (status == MCAX_OK && needs_confirmation && !recv_state(op)->is_aborted) {
        ask_for_confirmation(op);
    } else if (status == MCAX_OK && !needs_confirmation) {
        send_fin(op, MCAX_OK);
        match_on_filled(op);
    } else if (recv_state(op)->is_aborted) {
        send_fin(op, MCAX_CANCELLED);
        match_on_broken_off(op, MCAX_CANCELLED, ABORTED_ERROR);
    } else if (status == MCAX_REVOKED && may_relay(op)) { /* the sender has aborted, and its DATA_ABORT will say so */
        send_cts(op);
    } else {
        recv_state(op)->excluded_paths |= PATH_GPU_RELAY;
        fetch_bytes(op, error);
    }
}

static void on_import_closed(mcax_ordered_job_t *job)
{
    const struct rndv_read *read = container_of(job, struct rndv_read, close_fence);
    recv_state(read->op)->stage = RECV_MATCHED;
    finish_read(read->op, read->status, NULL);
}

/*
 * If the btl closes an import at its detach, the FIN waits for that, since the sender may then free the buffer. An
 * aborted receive gives its own buffer back meanwhile. A read that has failed goes on in packets, with no FIN.
 */
static void on_read_ended(struct op *op, mcax_status_t status, const char *error)
{
    struct rndv_read *read = op->owned;
    const size_t jobs_before = op->peer->transport.ordered_jobs;
    detach_sender(op);
    if (likely(op->peer->transport.ordered_jobs == jobs_before) || error || peer_is_lost(op->peer)) {
        finish_read(op, status, error);
        return;
    }
    recv_state(op)->stage = RECV_IMPORTING;
    read->status = status;
    read->close_fence = (mcax_ordered_job_t){.finish = on_import_closed};
    mcax_btl_offload_ordered(&op->peer->handle, &read->close_fence);
    if (op->is_aborted && op->done) {
        op_record_failure(op, MCAX_CANCELLED, ABORTED_ERROR);
        op_disown(op);
    }
}

static void on_read_declined(struct op *op, struct zcopy_decline decline)
{
    recv_state(op)->excluded_paths |= decline.path;
    fetch_bytes(op, NULL);
}

static void start_read(struct op *op, enum path path)
{
    static const struct zcopy_callbacks callbacks = {on_read_ended, on_read_declined};
    struct rndv_read *read = op->owned;
    read->span = (mcax_span_t){.size = wanted_size(op)};
    const mcax_transfer_t request = {.base = op->data, .spans = &read->span, .count = 1, .bytes = read->span.size};
    read->send_id = recv_state(op)->send_id;
    read->relay = relay_attachment(&read->send_id);
    const mcax_btl_attachment_t *attachment = path == PATH_GPU_RELAY ? &read->relay : &read->attachment;
    read->method = attachment->method;
    zcopy_start(op, path, attachment, &request, &callbacks);
}

static void on_sender_imported(void *arg, const mcax_btl_attachment_t *attachment, const char *error)
{
    struct op *op = arg;
    struct rndv_read *read = op->owned;
    recv_state(op)->stage = RECV_MATCHED;
    read->is_attached = attachment != NULL;
    if (attachment)
        read->attachment = *attachment;
    if (peer_is_lost(op->peer) || recv_state(op)->is_aborted)
        on_read_ended(op, MCAX_CANCELLED, NULL);
    else
        fetch_bytes(op, error);
}

static void import_sender(struct op *op)
{
    const struct rndv_read *read = op->owned;
    const struct gpu_import_request request = {read->rkey,
                                               read->rkey_size,
                                               recv_state(op)->sent_size,
                                               op->gpu ? op->gpu->memory.queue : NULL,
                                               on_sender_imported,
                                               op};
    if (gpu_import_start(op->peer, &request))
        recv_state(op)->stage = RECV_IMPORTING;
    else
        fetch_bytes(op, "no memory is left to import the sender's buffer");
}

static void attach_sender(struct op *op)
{
    struct rndv_read *read = op->owned;
    if (!(recv_state(op)->rts_flags & RTS_HAS_RKEY)) {
        fetch_bytes(op, NULL);
        return;
    }
    struct reason why_not;
    bool is_gpu = recv_state(op)->rts_flags & RTS_IS_GPU;
    if (is_gpu && gpu_import_is_needed(op->peer)) {
        import_sender(op);
        return;
    }
    read->is_attached = btl_unpack_rkey(op->peer, read->rkey, read->rkey_size, recv_state(op)->sent_size,
                                        &read->attachment, is_gpu ? &why_not : NULL);
    if (read->is_attached && op->gpu && !gpu_import_serves(op->mcax, &read->attachment, op->gpu->memory.queue)) {
        detach_sender(op);
        fetch_bytes(op, OTHER_GPU_REASON);
        return;
    }
    fetch_bytes(op, is_gpu && !read->is_attached ? why_not.text : NULL);
}

/* ---- In packets ---- */

static const char *why_staged(const struct op *op, const char *why_not_direct)
{
    if (!why_not_direct && op->gpu)
        why_not_direct = gpu_why_btl_declines(op->peer);
    if (why_not_direct)
        return why_not_direct;
    return recv_state(op)->rts_flags & RTS_IS_GPU
               ? UNSHARED_REASON
               : "the sender's buffer is host memory that this process cannot map; take it from mcax_alloc";
}

static void send_cts(struct op *op)
{
    struct recv_state *recv = recv_state(op);
    recv->stage = RECV_CTS_SENT;
    if (wanted_size(op) > LONG_OP_BYTES)
        op_note_long(op);
    sendq_reply(op->peer, (struct packet){PACKET_CTS, (op->gpu ? WANTS_WINDOW : 0) | guard_flag(op), recv->send_id,
                                          op->id, wanted_size(op)});
}

/* The receive that has asked for a packet, or NULL. */
static struct op *find_in_stage(struct peer *peer, uint32_t id, enum recv_stage stage)
{
    struct op *op = peer_find_op(peer, id, &recv_type);
    return op && recv_state(op)->stage == stage ? op : NULL;
}

static struct op *find_cts(struct peer *peer, uint32_t id)
{
    return find_in_stage(peer, id, RECV_CTS_SENT);
}

bool rndv_place_data(struct peer *peer, struct packet packet, struct placement *placement)
{
    struct op *op = placement->op = find_cts(peer, packet.op);
    const size_t size = placement->data->size;
    return op && !op->gpu && !recv_state(op)->is_aborted && size <= wanted_size(op) - recv_state(op)->received &&
           placement_add(placement, op->data + recv_state(op)->received, size);
}

/* After a fault the receive has failed. It drops the rest, and finishes when all has come. */
static __attribute__((cold)) void store_guarded(struct op *op, const void *data, size_t size)
{
    const struct recv_state *recv = recv_state(op);
    const uint64_t left = wanted_size(op) - recv->received;
    if (size > left || recv->is_aborted || op->fault != FAULT_NONE)
        return;
    op->fault = guard_store(op->data + recv->received, data, size);
    if (op->fault != FAULT_NONE)
        op_record_failure(op, MCAX_SYSTEM, fault_error(op->fault, true));
    else if (size == left)
        guard_log_fallback(op->peer);
}

bool rndv_on_data(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct op *op = find_cts(peer, packet.op);
    context_count(peer->mcax, COUNT_PACKET_BYTES, (int64_t)size);
    if (op && size == 0 && recv_state(op)->received == wanted_size(op)) /* see ask_for_confirmation */
        send_fin(op, recv_state(op)->is_aborted ? MCAX_CANCELLED : MCAX_OK);
    else if (op)
        traffic_count(traffic_in_packets(peer, op->gpu || (recv_state(op)->rts_flags & RTS_IS_GPU)), ACTIVITY_RECEIVE,
                      recv_state(op)->received == 0, size);
    if (op && unlikely(op->is_guarded) && data && !op->gpu) {
        store_guarded(op, data, size);
        data = NULL;
    }
    return op && recv_store_next(op, wanted_size(op), data, size);
}

bool rndv_on_data_abort(struct peer *peer, struct packet packet)
{
    struct op *op = find_cts(peer, packet.op);
    if (!op && !(op = find_in_stage(peer, packet.op, RECV_RKEY_REQUESTED)))
        return false;
    recv_state(op)->stage = RECV_MATCHED;
    if (-packet.detail == MCAX_CANCELLED)
        match_on_broken_off(op, MCAX_CANCELLED, SENDER_ABORTED_ERROR);
    else if (-packet.detail == MCAX_UNSUPPORTED)
        fail_rndv(op, MCAX_UNSUPPORTED, "the sender's require_direct refuses to stage the message");
    else if (op->is_guarded)
        fail_rndv(op, MCAX_SYSTEM,
                  "the sender cannot read its buffer, which may be unmapped or in a file that has shrunk; its error "
                  "says why");
    else
        fail_rndv(op, MCAX_SYSTEM, "the sender's GPU failed to read the message");
    return true;
}

/* ---- Starting ---- */

/* Runs the path that is chosen now. It calls the btl only if the sender's buffer is attached. */
static void fetch_bytes(struct op *op, const char *why_not_direct)
{
    enum path path = rndv_choose_path(op);
    if (path == PATH_GPU_RELAY)
        relay_log(op->peer, why_not_direct ? why_not_direct : UNSHARED_REASON,
                  recv_state(op)->rts_flags & RTS_HAS_RKEY);
    if (path & PATHS_ZCOPY) {
        start_read(op, path);
        return;
    }
    detach_sender(op);
    if (path == PATH_REFUSED) {
        struct reason error;
        reason_set(&error, "require_direct refuses to stage the message: %s", why_staged(op, why_not_direct));
        send_fin(op, MCAX_UNSUPPORTED);
        fail_rndv(op, MCAX_UNSUPPORTED, error.text);
        return;
    }
    if (path == PATH_STAGED)
        gpu_log_staging(op->peer, why_staged(op, why_not_direct));
    send_cts(op);
}

void rndv_start(struct op *op, uint8_t rts_flags, const void *rkey, size_t rkey_size)
{
    recv_state(op)->rts_flags = rts_flags;
    op->is_guarded = false; /* the application's receives do not pass through peer_adopt_op */
    op->fault = FAULT_NONE;
    if (wanted_size(op) == 0) {
        send_fin(op, MCAX_OK);
        match_on_filled(op);
        return;
    }
    if (rts_flags & RTS_RKEY_ON_REQUEST) {
        recv_state(op)->stage = RECV_RKEY_REQUESTED;
        sendq_reply(op->peer, (struct packet){.type = PACKET_RKEY_REQUEST, .op = recv_state(op)->send_id, .a = op->id});
        return;
    }
    if (!(rts_flags & (RTS_HAS_RKEY | RTS_IS_GPU)))
        fallback_note_copy(op->peer, wanted_size(op));
    struct rndv_read *read = (rts_flags & RTS_HAS_RKEY) || may_relay(op) ? malloc(sizeof *read + rkey_size) : NULL;
    if (!read) {
        fetch_bytes(op, NULL);
        return;
    }
    read->op = op;
    read->is_attached = false;
    read->method = NULL;
    read->rkey_size = rkey_size;
    copy_bytes(read->rkey, rkey, rkey_size);
    op->owned = read;
    op_defer(op, attach_sender); /* unpacking the rkey calls the btl, which may be the caller here */
}

bool rndv_on_rkey(struct peer *peer, struct packet packet, const void *rkey, size_t rkey_size)
{
    struct op *op = find_in_stage(peer, packet.op, RECV_RKEY_REQUESTED);
    if (!op || rkey_size > MCAX_BTL_MAX_TICKET || (packet.detail & RTS_RKEY_ON_REQUEST))
        return false;
    recv_state(op)->stage = RECV_MATCHED;
    if (recv_state(op)->is_aborted) {
        send_fin(op, MCAX_CANCELLED);
        match_on_broken_off(op, MCAX_CANCELLED, ABORTED_ERROR);
    } else {
        rndv_start(op, (uint8_t)packet.detail, rkey, rkey_size);
    }
    return true;
}
