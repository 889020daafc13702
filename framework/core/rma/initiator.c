/* Puts and gets on a flat remote, as a zero-copy transfer or as packets for the target to serve; and atomics. */
#include "core/rma/initiator.h"

#include "core/mem/payload.h"
#include "core/peer/send_queue.h"
#include "core/rma/access.h"
#include "core/rma/attach.h"
#include "core/rma/request.h"
#include "core/rma/span_list.h"

#include <stdlib.h>

/* `op->data` is the local base, and `op->size` the total. */
struct move_state {
    struct request request;
    const mcax_span_t *spans; /* the whole list */
    struct payload payload;   /* a put's bytes, or a get's spans, that are still to be sent */
};
DEFINE_OP_STATE(move_state, struct move_state);

/* ---- In packets. The target answers each PACKET_GET, but only the last packet of a put ---- */

static bool emit_put(struct op *op)
{
    struct payload *payload = &move_state(op)->payload;
    struct fragment fragment;
    mcax_status_t status = payload_peek(op, payload, PACK_WITH_OFFSETS, &fragment);
    if (status == MCAX_BUSY)
        return false;
    if (unlikely(status != MCAX_OK)) {
        request_give_up(op, status, mcax_last_error());
        return true;
    }

    /* After a revocation the put will fail anyway, so it ends early. */
    const bool is_last = cursor_is_at_end(&fragment.after) || request_of(op)->remote->status != MCAX_OK;
    const struct cursor *at = &payload->next;
    const uint16_t detail = is_last | guard_flag(op);
    const struct packet header = fragment.entries > 0
                                     ? request_header(op, PACKET_PUTV, detail, fragment.entries)
                                     : request_header(op, PACKET_PUT, detail, at->span->remote + at->offset);
    if (!payload_send(op, payload, header, &fragment))
        return false;
    request_on_sent(op, is_last, is_last);
    return true;
}

static bool emit_get(struct op *op)
{
    struct move_state *move = move_state(op);
    struct peer_rma *window = peer_rma(op->peer);
    if (window->gets_in_flight == GET_WINDOW) {
        op_enqueue(&window->waiting_gets, op);
        op_note_long(op);
        return true;
    }

    struct cursor *next = &move->payload.next;
    size_t left = next->end - next->span;
    size_t count =
        smaller(smaller(left, MAX_GET_SPANS), op->peer->transport.connection.max_send_size / sizeof(mcax_span_t));
    const struct packet header =
        request_header(op, PACKET_GET, (op->gpu ? WANTS_WINDOW : 0) | guard_flag(op), next->span - move->spans);
    if (!btl_send(op->peer, op->lane, header, next->span, count * sizeof(mcax_span_t)))
        return false;
    next->span += count;
    if (++window->gets_in_flight * op->size > LONG_OP_BYTES) /* it is large, or one of many */
        op_note_long(op);
    request_on_sent(op, true, count == left);
    return true;
}

/* Finds the position in the get's spans that a PACKET_GET_DATA names. Returns false if there is none. */
static bool find_position(const struct op *op, struct packet packet, struct cursor *at)
{
    const mcax_span_t *spans = move_state(op)->spans, *end = move_state(op)->payload.next.end;
    if (packet.a >= (uint64_t)(end - spans) || packet.b >= spans[packet.a].size)
        return false;
    *at = (struct cursor){spans + packet.a, end, packet.b};
    return true;
}

bool initiator_place_get_data(struct peer *peer, struct packet packet, struct placement *placement)
{
    struct op *op = placement->op = request_find(peer, packet.op, REQUEST_GET);
    struct cursor at;
    return op && !request_of(op)->is_withdrawn && !op->gpu && find_position(op, packet, &at) &&
           payload_place(placement, (struct side){.base = op->data}, at);
}

bool initiator_on_get_data(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct op *op = request_find(peer, packet.op, REQUEST_GET);
    if (unlikely(!op || request_of(op)->is_withdrawn))
        return op != NULL;
    struct sink sink = {.side = {op->data, .bypasses_cache = payload_exceeds_cache(op->size)},
                        .fault = op->is_guarded ? &op->fault : NULL};
    if (unlikely(op->gpu)) {
        sink.queue = op->gpu->memory.queue;
        sink.writer = gpu_buffer_writer(op);
    }
    struct cursor at;
    if (!find_position(op, packet, &at) || (data && !payload_store(sink, at, data, size)))
        return false;
    if (op->is_long)
        op_note_long(op);
    if (packet.detail)
        request_count_answer(op);
    return true;
}

/* ---- Running the chosen path ---- */

static void run_move(struct op *op);

static void on_transfer_ended(struct op *op, mcax_status_t status, const char *error)
{
    request_end_transfer(op, NULL);
    request_finish(op, status, error);
}

static void on_transfer_declined(struct op *op, struct zcopy_decline decline)
{
    request_end_transfer(op, &decline);
    run_move(op);
}

static void run_move(struct op *op)
{
    static const struct zcopy_callbacks callbacks = {on_transfer_ended, on_transfer_declined};
    if (!request_may_proceed(op, run_move))
        return;
    const struct move_state *move = move_state(op);
    const mcax_remote_t *remote = move->request.remote;
    const struct remote_range *range = remote_range_for(remote->ranges, request_queue(op));
    const bool is_put = move->request.kind == REQUEST_PUT;
    const enum path path =
        rma_choose_path(remote, range, (struct rma_facts){op->size, op->gpu != NULL, move->request.excluded_paths});
    const mcax_transfer_t transfer = {is_put, op->data, move->spans, move->payload.next.end - move->spans,
                                      .bytes = op->size};
    if (!move->request.has_begun && stream_wait_holds_copy(op, path, &range->attachment, &transfer, run_move))
        return;
    if (op->size == 0) {
        request_finish(op, MCAX_OK, NULL);
    } else if (path & PATHS_ZCOPY) {
        request_start_transfer(op, path, range, &transfer, &callbacks);
    } else if (path == PATH_REFUSED) {
        request_finish(op, MCAX_UNSUPPORTED, rma_word_refusal(remote, &(struct reason){0}));
    } else {
        rma_log_staging(remote, op->gpu != NULL);
        op->is_windowed = is_put && remote->ranges->gpu != REGION_ON_HOST;
        sendq_start_interleaved(op, is_put ? emit_put : emit_get);
    }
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
    struct op *op = request_start(&call, remote, is_put ? REQUEST_PUT : REQUEST_GET, &status);
    if (!op) {
        free(gpu);
        free(list.copy);
        return call_end(&call, status);
    }
    op->data = base;
    op->size = list.bytes;
    op->owned = list.copy;
    op->gpu = gpu;
    struct move_state *move = move_state(op);
    payload_init(&move->payload, list.spans, list.count, false);
    move->spans = move->payload.next.span;
    run_move(op);
    return call_end(&call, MCAX_OK);
}

bool initiator_resume_inline(mcax_remote_t *remote, mcax_completion_t *done, mcax_status_t *status)
{
    mcax_t *mcax = remote->mcax;
    struct thread *thread = progress_enter(mcax);
    const mcax_status_t failure = remote_prepare(remote);
    if (failure != MCAX_OK && done) {
        completion_record(done, progress_next_serial(mcax), failure, mcax_last_error_peer(), strdup(mcax_last_error()));
        progress_signal_eventfd(mcax);
    }
    *status = progress_leave(mcax, thread, done ? MCAX_OK : failure);
    return failure == MCAX_OK;
}

/* ---- Atomics ---- */

/* `op->data` is where the old value goes, or NULL. */
struct atomic_state {
    struct request request;
    struct atomic atomic;
    uint64_t offset;
};
DEFINE_OP_STATE(atomic_state, struct atomic_state);

static bool emit_atomic(struct op *op)
{
    const struct atomic_state *state = atomic_state(op);
    if (!btl_send(op->peer, op->lane, request_header(op, PACKET_ATOMIC, 0, state->offset), &state->atomic,
                  sizeof state->atomic))
        return false;
    request_on_sent(op, true, true);
    return true;
}

static void run_atomic(struct op *op)
{
    if (!request_may_proceed(op, run_atomic))
        return;
    const struct atomic_state *state = atomic_state(op);
    const mcax_remote_t *remote = state->request.remote;
    const mcax_status_t status = remote_check_word(remote, state->offset, state->atomic.width);
    if (unlikely(status != MCAX_OK)) {
        request_finish(op, status, mcax_last_error());
        return;
    }
    char *word = atomic_mapped_word(remote, state->offset);
    if (!word) {
        sendq_start_interleaved(op, emit_atomic);
        return;
    }
    const uint64_t old = region_atomic(word, state->atomic);
    remote_count_mapped_atomic(remote, state->offset);
    if (op->data)
        memcpy(op->data, &old, sizeof old);
    request_finish(op, MCAX_OK, NULL);
}

mcax_status_t initiator_atomic(mcax_remote_t *remote, uint64_t offset, struct atomic atomic, uint64_t *old,
                               mcax_completion_t *done)
{
    struct call call;
    call_begin(&call, remote->mcax, progress_enter(remote->mcax), done);
    mcax_status_t status = remote_check_word(remote, offset, atomic.width);
    struct op *op = status == MCAX_OK ? request_start(&call, remote, REQUEST_ATOMIC, &status) : NULL;
    if (op) {
        op->data = (char *)old;
        op->size = 0;
        atomic_state(op)->atomic = atomic;
        atomic_state(op)->offset = offset;
        request_submit(op, run_atomic);
    }
    return call_end(&call, status);
}
