/*
 * One-sided operations that take time: as a zero-copy transfer, or as packets for the target to serve. An operation in
 * packets stays until every answer that it is owed has come, even if it has failed, so that none arrives unexpected.
 */
#include "core/rma/initiator.h"

#include "core/mem/gpu_stream_wait.h"
#include "core/mem/payload.h"
#include "core/peer/send_queue.h"
#include "core/rma/path.h"
#include "core/rma/span_list.h"

#include <stdlib.h>

enum rma_kind { RMA_PUT, RMA_GET, RMA_ATOMIC };

/* For a put or a get, `op->data` is the local base and `op->size` the total. For an atomic, `data` is `old` or NULL. */
struct rma_state {
    mcax_remote_t *remote;
    union {
        struct {
            const mcax_span_t *spans; /* the whole list */
            struct payload payload;   /* a put's bytes, or a get's spans, that are still to be sent */
        };
        struct {
            struct atomic atomic;
            uint64_t offset;
        };
    };
    uint32_t answers_due;
    uint8_t kind; /* enum rma_kind */
    uint8_t excluded_paths;
    int8_t status;  /* of an ACK that reported a failure */
    bool has_begun; /* a packet has left, or a transfer has moved bytes and then declined: too late to cancel */
};
DEFINE_OP_STATE(rma_state, struct rma_state);

/* ---- Ending ---- */

/* With `error` NULL, the message follows from the status. It may call the btl if the remote is no longer usable. */
static void finish_rma(struct op *op, mcax_status_t status, const char *error)
{
    mcax_remote_t *remote = rma_state(op)->remote;
    if (likely(status == MCAX_OK))
        op_finish(op);
    else
        op_fail(op, status, "%s", error ? error : remote_error(remote, status));
    remote->ops--;
    if (unlikely(remote->status != MCAX_OK || remote->is_detached))
        remote_release_unused(remote);
}

/* A place in the peer's window for gets may be free, so the next get in line tries for it. */
static void admit_waiting_get(struct peer *peer)
{
    struct op *next = peer_rma(peer)->waiting_gets;
    if (next && peer_rma(peer)->gets_in_flight < GET_WINDOW)
        sendq_push_interleaved(next, next->emit);
}

static void cancel_rma(struct op *op)
{
    if (rma_state(op)->has_begun)
        return;
    if (op->transfer) {
        zcopy_cancel(op);
        return;
    }
    op_dequeue(op);
    admit_waiting_get(op->peer); /* this one may have been admitted, and leaves its place unused */
    finish_rma(op, MCAX_CANCELLED, NULL);
}

/* A transfer has been halted by now, and ends its operation itself. */
static void abandon_rma(struct op *op)
{
    if (!op->transfer)
        finish_rma(op, MCAX_PEER_LOST, NULL);
}

static const struct op_type rma_type = {.cancel = cancel_rma, .abandon = abandon_rma, .release = gpu_buffer_release};

/* ---- Sending requests ---- */

static struct packet request_header(const struct op *op, enum packet_type type, bool is_last, uint64_t b)
{
    return (struct packet){type, is_last, op->id, rma_state(op)->remote->grant, b};
}

/* The target answers each PACKET_GET, but only the last packet of a put. */
static void on_request_sent(struct op *op, bool is_last)
{
    struct rma_state *rma = rma_state(op);
    rma->has_begun = true;
    rma->answers_due += is_last || rma->kind == RMA_GET;
    if (is_last)
        op_dequeue(op);
}

/* Ends a put whose bytes could not be read. The empty last packet gets the ACK that lets the operation finish. */
static bool emit_empty_put(struct op *op)
{
    if (!btl_send(op->peer, op->lane, request_header(op, PACKET_PUTV, true, 0), NULL, 0))
        return false;
    on_request_sent(op, true);
    return true;
}

static bool emit_put(struct op *op)
{
    struct rma_state *rma = rma_state(op);
    struct fragment fragment;
    mcax_status_t status = payload_peek(op, &rma->payload, PACK_WITH_OFFSETS, &fragment);
    if (status == MCAX_BUSY)
        return false;
    if (unlikely(status != MCAX_OK)) {
        op_record_failure(op, status, mcax_last_error());
        op->emit = emit_empty_put;
        return true;
    }

    /* After a revocation the put will fail anyway, so it ends early. */
    const bool is_last = cursor_is_at_end(&fragment.after) || rma->remote->status != MCAX_OK;
    const struct cursor *at = &rma->payload.next;
    const struct packet header = fragment.entries > 0
                                     ? request_header(op, PACKET_PUTV, is_last, fragment.entries)
                                     : request_header(op, PACKET_PUT, is_last, at->span->remote + at->offset);
    if (!payload_send(op, &rma->payload, header, &fragment))
        return false;
    on_request_sent(op, is_last);
    return true;
}

static bool emit_get(struct op *op)
{
    struct rma_state *rma = rma_state(op);
    struct peer_rma *window = peer_rma(op->peer);
    if (window->gets_in_flight == GET_WINDOW) {
        op_enqueue(&window->waiting_gets, op);
        op_note_long(op);
        return true;
    }

    struct cursor *next = &rma->payload.next;
    size_t left = next->end - next->span;
    size_t count =
        smaller(smaller(left, MAX_GET_SPANS), op->peer->transport.connection.max_send_size / sizeof(mcax_span_t));
    const struct packet header = request_header(op, PACKET_GET, count == left, next->span - rma->spans);
    if (!btl_send(op->peer, op->lane, header, next->span, count * sizeof(mcax_span_t)))
        return false;
    next->span += count;
    if (++window->gets_in_flight * op->size > LONG_OP_BYTES) /* it is large, or one of many */
        op_note_long(op);
    on_request_sent(op, count == left);
    return true;
}

static bool emit_atomic(struct op *op)
{
    const struct rma_state *rma = rma_state(op);
    if (!btl_send(op->peer, op->lane, request_header(op, PACKET_ATOMIC, true, rma->offset), &rma->atomic,
                  sizeof rma->atomic))
        return false;
    on_request_sent(op, true);
    return true;
}

/* ---- Receiving answers ---- */

static void finish_answered(struct op *op)
{
    if (unlikely(op->gpu))
        gpu_buffer_finish_writes(op);
    if (rma_state(op)->status == MCAX_OK && rma_state(op)->kind != RMA_ATOMIC)
        context_count(op->mcax, COUNT_PACKET_BYTES, (int64_t)op->size);
    finish_rma(op, rma_state(op)->status, NULL);
}

/* This runs inside a btl's call, so an end that might release the remote has to be deferred. */
static void count_answer(struct op *op)
{
    struct rma_state *rma = rma_state(op);
    if (rma->kind == RMA_GET) {
        peer_rma(op->peer)->gets_in_flight--;
        admit_waiting_get(op->peer);
    }
    if (--rma->answers_due > 0 || op->queue) /* it is in a queue while it has more requests to send */
        return;
    if (likely(rma->remote->status == MCAX_OK && !rma->remote->is_detached))
        finish_answered(op);
    else
        op_defer(op, finish_answered);
}

/* The operation that an answer names, or NULL if none awaits one. */
static struct op *find_awaiting_answer(struct peer *peer, uint32_t id)
{
    struct op *op = peer_find_op(peer, id, &rma_type);
    return op && rma_state(op)->answers_due > 0 ? op : NULL;
}

bool initiator_on_get_data(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct op *op = find_awaiting_answer(peer, packet.op);
    if (!op || rma_state(op)->kind != RMA_GET)
        return false;
    const mcax_span_t *spans = rma_state(op)->spans, *end = rma_state(op)->payload.next.end;
    if (packet.a >= (uint64_t)(end - spans) || packet.b >= spans[packet.a].size)
        return false;

    struct sink sink = {.side = {op->data, .bypasses_cache = op->size >= 2 * mcax_caches().private_size}};
    if (unlikely(op->gpu)) {
        sink.queue = op->gpu->memory.queue;
        sink.has_failed = &op->gpu->has_failed;
    }
    if (!payload_store(op->mcax, sink, (struct cursor){spans + packet.a, end, packet.b}, data, size))
        return false;
    if (op->is_long)
        op_note_long(op);
    if (packet.detail)
        count_answer(op);
    return true;
}

bool initiator_on_ack(struct peer *peer, struct packet packet)
{
    struct op *op = find_awaiting_answer(peer, packet.op);
    if (!op)
        return false;
    if (packet.detail != 0)
        rma_state(op)->status = -packet.detail == MCAX_REVOKED ? MCAX_REVOKED : MCAX_SYSTEM;
    else if (rma_state(op)->kind == RMA_ATOMIC && op->data)
        memcpy(op->data, &packet.a, sizeof packet.a);
    count_answer(op);
    return true;
}

/* ---- Running the chosen path ---- */

static void run_chosen_path(struct op *op);

static void on_transfer_ended(struct op *op, mcax_status_t status, const char *error)
{
    rma_state(op)->remote->transfers--;
    finish_rma(op, status, error);
}

static void on_transfer_declined(struct op *op, struct zcopy_decline decline)
{
    struct rma_state *rma = rma_state(op);
    rma->remote->transfers--;
    rma->excluded_paths |= decline.path;
    rma->has_begun |= decline.has_begun;
    if (decline.is_for_good)
        remote_exclude_path(rma->remote, decline.path);
    run_chosen_path(op);
}

static void run_chosen_path(struct op *op)
{
    static const struct zcopy_callbacks callbacks = {on_transfer_ended, on_transfer_declined};
    struct rma_state *rma = rma_state(op);
    mcax_remote_t *remote = rma->remote;
    const size_t count = rma->payload.next.end - rma->spans;
    const enum path path = rma_choose_path(remote, (struct rma_facts){.bytes = op->size,
                                                                      .spans = count,
                                                                      .is_local_gpu = op->gpu != NULL,
                                                                      .has_lock = true,
                                                                      .excluded_paths = rma->excluded_paths});
    if (path & PATHS_ZCOPY) {
        const mcax_transfer_t request = {rma->kind == RMA_PUT, op->data, rma->spans, count, .bytes = op->size};
        remote->transfers++;
        zcopy_start(op, path, &remote->attachment, &request, &callbacks);
    } else if (path == PATH_REFUSED) {
        finish_rma(op, MCAX_UNSUPPORTED,
                   "require_direct refuses to stage the GPU buffer through the host; the region has to be GPU memory "
                   "too, or from mcax_alloc");
    } else {
        if (path == PATH_STAGED && remote->gpu == REGION_ON_HOST) /* a staged region was logged at its attach */
            gpu_log_staging(op->peer, "the region is host memory that this process cannot map");
        sendq_start_interleaved(op, rma->kind == RMA_PUT ? emit_put : emit_get);
    }
}

/* ---- Starting ---- */

static void begin_rma(struct op *op)
{
    const struct rma_state *rma = rma_state(op);
    if (unlikely(rma->remote->status != MCAX_OK)) /* it was revoked while the operation waited for a stream */
        finish_rma(op, rma->remote->status, NULL);
    else if (rma->kind == RMA_ATOMIC)
        sendq_start_interleaved(op, emit_atomic);
    else if (op->size == 0)
        finish_rma(op, MCAX_OK, NULL);
    else
        run_chosen_path(op);
}

static void submit_rma(struct op *op)
{
    if (unlikely(stream_wait_is_pending(op->done)))
        stream_wait_defer(op, begin_rma);
    else
        begin_rma(op);
}

/* Starts the call's operation. Returns NULL, with *status set, if the call must fail. */
static struct op *create_rma(struct call *call, mcax_remote_t *remote, enum rma_kind kind, mcax_status_t *status)
{
    if (remote->status != MCAX_OK) {
        *status = mcax_fail(remote->status, "%s", remote_error(remote, remote->status));
        return NULL;
    }
    struct op *op = peer_adopt_op(remote->peer, call_start(call, &rma_type));
    *status = op ? MCAX_OK : MCAX_NO_RESOURCE;
    if (op) {
        *rma_state(op) = (struct rma_state){.remote = remote, .kind = kind};
        remote->ops++;
    }
    return op;
}

mcax_status_t initiator_move(mcax_remote_t *remote, bool is_put, void *base, const mcax_span_t *spans, size_t count,
                             struct gpu_buffer *gpu, mcax_completion_t *done)
{
    /* A blocking call outlasts its operation, and an operation stores a single span itself. Neither needs a copy. */
    struct span_list list;
    if (!span_list_make(&list, spans, count, !done || count == 1)) {
        free(gpu);
        return call_refuse(done, mcax_fail_errno("cannot copy a list of %zu spans", count));
    }

    struct call call;
    call_begin(&call, remote->mcax, progress_enter(remote->mcax), done);
    mcax_status_t status;
    struct op *op = create_rma(&call, remote, is_put ? RMA_PUT : RMA_GET, &status);
    if (!op) {
        free(gpu);
        free(list.copy);
        return call_end(&call, status);
    }
    op->data = base;
    op->size = list.bytes;
    op->owned = list.copy;
    op->gpu = gpu;
    struct rma_state *rma = rma_state(op);
    payload_init(&rma->payload, list.spans, list.count, false);
    rma->spans = rma->payload.next.span;
    submit_rma(op);
    return call_end(&call, MCAX_OK);
}

/* The remote was invalidated under the lock, so its status is set by the time this has that. */
mcax_status_t initiator_fail_midway(mcax_remote_t *remote, mcax_completion_t *done)
{
    mcax_t *mcax = remote->mcax;
    struct thread *thread = progress_enter(mcax);
    const char *error = remote_error(remote, remote->status);
    if (!done)
        return progress_leave(mcax, thread, mcax_fail(remote->status, "%s", error));
    completion_record(done, progress_next_serial(mcax), remote->status, strdup(error));
    progress_signal_eventfd(mcax);
    return progress_leave(mcax, thread, MCAX_OK);
}

mcax_status_t initiator_atomic(mcax_remote_t *remote, enum path path, uint64_t offset, struct atomic atomic,
                               uint64_t *old, mcax_completion_t *done)
{
    struct call call;
    call_begin(&call, remote->mcax, progress_enter(remote->mcax), done);
    if (unlikely(path == PATH_REFUSED) && remote->status == MCAX_OK)
        return call_end(&call,
                        mcax_fail(MCAX_UNSUPPORTED, "the region is GPU memory; atomics need a region of host memory"));
    mcax_status_t status;
    struct op *op = create_rma(&call, remote, RMA_ATOMIC, &status);
    if (op) {
        op->data = (char *)old;
        rma_state(op)->atomic = atomic;
        rma_state(op)->offset = offset;
        submit_rma(op);
    }
    return call_end(&call, status);
}
