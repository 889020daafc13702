/* The life of a request: its start, its answers, its end, and cancelling or aborting it. */
#include "core/rma/request.h"

#include "core/mem/gpu.h"
#include "core/mem/guard.h"
#include "core/peer/send_queue.h"
#include "core/rma/attach.h"
#include "core/rma/batch.h"
#include "core/rma/region.h"

/* ---- Starting ---- */

struct op *request_start(struct call *call, mcax_remote_t *remote, enum request_kind kind, mcax_status_t *status)
{
    *status = remote_prepare(remote);
    if (unlikely(*status != MCAX_OK))
        return NULL;
    struct op *op = request_init(call_start(call, &request_type), remote, kind);
    *status = op ? MCAX_OK : MCAX_NO_RESOURCE;
    return op;
}

bool request_may_proceed(struct op *op, op_fn *resume)
{
    const struct request *request = request_of(op);
    if (unlikely(op->is_aborted || request->remote->status != MCAX_OK)) {
        request_give_up(op, op->is_aborted ? MCAX_CANCELLED : request->remote->status, NULL);
        return false;
    }
    return !remote_await_attach(request->remote, op, resume) &&
           !remote_await_views(request->remote, request_queue(op), op, resume);
}

/* ---- Ending ---- */

/* A place in the peer's window for gets may be free, so the next get in line tries for it. */
static void admit_waiting_get(struct peer *peer)
{
    struct op *next = peer_rma(peer)->waiting_gets;
    if (next && peer_rma(peer)->gets_in_flight < GET_WINDOW && !peer_is_lost(peer))
        sendq_push_interleaved(next, next->emit);
}

/* Frees the request's places in the peer's windows. A get may also have been admitted, and leave its place unused. */
static void leave_windows(struct peer *peer, const struct request *request)
{
    if (request->kind == REQUEST_GET) {
        peer_rma(peer)->gets_in_flight -= request->answers_due;
        admit_waiting_get(peer);
    } else if (request->kind == REQUEST_PUT_RUN || request->kind == REQUEST_GET_RUN) {
        peer_rma(peer)->runs--;
        peer_rma(peer)->unsent_runs -= !request->has_sent;
        batches_admit_waiting(peer);
    }
}

void request_finish(struct op *op, mcax_status_t status, const char *error)
{
    const struct request *request = request_of(op);
    mcax_remote_t *remote = request->remote;
    op_dequeue(op);
    leave_windows(op->peer, request);
    if (likely(status == MCAX_OK))
        op_finish(op);
    else if (status == MCAX_CANCELLED && op->is_aborted)
        op_fail(op, status, ABORTED_ERROR);
    else
        op_fail(op, status, "%s", error ? error : remote_error(remote, status));
    remote_end_op(remote);
}

static void release_buffer(struct op *op)
{
    if (op->gpu)
        gpu_buffer_release(op);
    if (op->has_hold)
        region_release(request_of(op)->local);
    op->has_hold = false;
}

/* ---- Taking it back ---- */

static bool emit_withdrawal(struct op *op)
{
    if (!btl_send(op->peer, op->lane, request_header(op, PACKET_WITHDRAW, 0, 0), NULL, 0))
        return false;
    op_dequeue(op);
    op_note_long(op); /* nobody may be waiting for the answer, and what comes before that must not clog the btl */
    return true;
}

static void withdraw(struct op *op, mcax_status_t status, const char *error)
{
    op_record_failure(op, status, error);
    if (request_of(op)->is_withdrawn)
        return;
    request_of(op)->is_withdrawn = true;
    op->keeps_turn = false;
    sendq_push_interleaved(op, emit_withdrawal);
    admit_waiting_get(op->peer);
}

void request_give_up(struct op *op, mcax_status_t status, const char *error)
{
    const struct request *request = request_of(op);
    if (!request->has_sent || peer_is_lost(op->peer) || (!error && request->remote->status != MCAX_OK)) {
        request_finish(op, status, error);
    } else if (op->is_aborted) {
        withdraw(op, MCAX_CANCELLED, ABORTED_ERROR);
        op_disown(op);
    } else {
        withdraw(op, status, error ? error : remote_error(request->remote, status));
    }
}

static void cancel_request(struct op *op)
{
    if (request_of(op)->has_begun)
        return;
    if (op->transfer)
        zcopy_cancel(op);
    else
        request_finish(op, MCAX_CANCELLED, NULL);
}

static void abort_request(struct op *op)
{
    if (op->transfer) {
        zcopy_stop(op, MCAX_CANCELLED);
    } else if (request_of(op)->has_sent) {
        withdraw(op, MCAX_CANCELLED, ABORTED_ERROR);
        op_disown(op);
    } else {
        request_finish(op, MCAX_CANCELLED, NULL);
    }
}

/* A transfer has been halted by now, and ends its operation itself. */
static void abandon_request(struct op *op)
{
    if (!op->transfer)
        request_finish(op, op->peer->teardown.status, peer_reason(op->peer));
}

static void describe_request(const struct op *op, struct op_description *description)
{
    static const char *const names[] = {
        [REQUEST_PUT] = "put",     [REQUEST_GET] = "get",       [REQUEST_PUT_RUN] = "put",
        [REQUEST_GET_RUN] = "get", [REQUEST_ATOMIC] = "atomic", [REQUEST_SIGNAL] = "put with signal"};
    const struct request *request = request_of(op);
    description->name = names[request->kind];
    description->bytes = op->size;
    description->awaits = request->remote->stage != ATTACH_DONE ? "its attach"
                          : op->transfer                        ? "the copy"
                          : request->has_sent                   ? "the peer to serve it"
                                                                : "its turn";
}

const struct op_type request_type = {.name = "one-sided operation",
                                     .describe = describe_request,
                                     .cancel = cancel_request,
                                     .abort = abort_request,
                                     .abandon = abandon_request,
                                     .recall = btl_recall_op,
                                     .release = release_buffer,
                                     .is_one_sided = true};

/* ---- Answers ---- */

/* A signal's bytes have been counted as they left. */
static void count_answered(struct op *op, enum request_kind kind)
{
    if (kind == REQUEST_ATOMIC || kind == REQUEST_SIGNAL) {
        traffic_count(&op->peer->traffic, ACTIVITY_ATOMIC, 1, 0);
        return;
    }
    const bool is_put = kind == REQUEST_PUT || kind == REQUEST_PUT_RUN;
    traffic_count_piece(request_packet_traffic(op), is_put ? ACTIVITY_PUT : ACTIVITY_GET, op, op->size);
    context_count(op->mcax, COUNT_PACKET_BYTES, (int64_t)op->size);
}

/*
 * Packets have moved the bytes on which the btl's transfer had faulted, so later ones would fault too. In a batch or a
 * region of several ranges the fault may have been in another part, which is no reason to give up the transfers.
 */
static __attribute__((cold)) void note_fallback(const struct op *op)
{
    const struct request *request = request_of(op);
    guard_log_fallback(op->peer);
    if (request->kind == REQUEST_PUT_RUN || request->kind == REQUEST_GET_RUN || !remote_is_flat(request->remote))
        return;
    remote_keep_reason(request->remote, UNPINNABLE_REASON);
    remote_exclude_path(request->remote, PATH_BTL_TRANSFER);
}

static __attribute__((cold)) void finish_faulted(struct op *op)
{
    const bool is_local = op->fault != FAULT_NONE;
    const enum fault fault = is_local ? op->fault : request_of(op)->target_fault;
    request_finish(op, MCAX_SYSTEM, fault_error(fault, is_local));
}

static void finish_answered(struct op *op)
{
    const struct request *request = request_of(op);
    if (unlikely(op->fault != FAULT_NONE || request->target_fault != FAULT_NONE)) {
        finish_faulted(op);
        return;
    }
    if (unlikely(op->is_guarded) && request->status == MCAX_OK)
        note_fallback(op);
    if (likely(request->status == MCAX_OK))
        count_answered(op, request->kind);
    request_finish(op, request->status, NULL);
}

/* This runs inside a btl's call, so an end that might release the remote has to be deferred. */
static void end_after_answer(struct op *op)
{
    if (likely(remote_is_in_service(request_of(op)->remote)))
        finish_answered(op);
    else
        op_defer(op, finish_answered);
}

void request_count_answer(struct op *op)
{
    struct request *request = request_of(op);
    if (request->kind == REQUEST_GET) {
        peer_rma(op->peer)->gets_in_flight--;
        admit_waiting_get(op->peer);
    }
    if (--request->answers_due == 0 && !op->queue) /* it is in a queue while it has more to send */
        end_after_answer(op);
}

static struct op *find_awaiting_answer(struct peer *peer, uint32_t id)
{
    struct op *op = peer_find_op(peer, id, &request_type);
    return op && (request_of(op)->answers_due > 0 || request_of(op)->is_withdrawn) ? op : NULL;
}

struct op *request_find(struct peer *peer, uint32_t id, enum request_kind kind)
{
    struct op *op = find_awaiting_answer(peer, id);
    return op && request_of(op)->kind == kind ? op : NULL;
}

bool request_on_ack(struct peer *peer, struct packet packet)
{
    struct op *op = find_awaiting_answer(peer, packet.op);
    if (!op)
        return false;
    struct request *request = request_of(op);
    if (unlikely(request->is_withdrawn)) {
        request->status = MCAX_CANCELLED;
        if (-packet.detail == MCAX_CANCELLED)
            end_after_answer(op);
        return true;
    }
    if (packet.detail != 0 && packet.a != FAULT_NONE && packet.a < FAULTS)
        request->target_fault = packet.a;
    else if (packet.detail != 0)
        request->status = -packet.detail == MCAX_REVOKED ? MCAX_REVOKED : MCAX_SYSTEM;
    else if (request->kind == REQUEST_ATOMIC && op->data)
        memcpy(op->data, &packet.a, sizeof packet.a);
    request_count_answer(op);
    return true;
}

/* ---- Zero-copy transfers ---- */

void request_start_transfer(struct op *op, enum path path, const struct remote_range *range,
                            const mcax_transfer_t *transfer, const struct zcopy_callbacks *callbacks)
{
    request_of(op)->remote->transfers++;
    zcopy_start(op, path, path == PATH_GPU_RELAY ? &request_of(op)->remote->relay : &range->attachment, transfer,
                callbacks);
}

void request_end_transfer(struct op *op, const struct zcopy_decline *decline)
{
    struct request *request = request_of(op);
    request->remote->transfers--;
    request->has_begun |= !decline || decline->has_begun;
    if (!decline)
        return;
    request->excluded_paths |= decline->path;
    if (decline->is_for_good)
        remote_exclude_path(request->remote, decline->path);
}

static bool is_request_on(const struct op *op, const void *remote)
{
    return op->type == &request_type && request_of(op)->remote == remote;
}

void requests_halt_transfers(const mcax_remote_t *remote)
{
    zcopy_halt(remote->peer, remote->status, is_request_on, remote);
}
