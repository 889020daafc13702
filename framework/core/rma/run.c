/* Describing a run to its target, and then sending or receiving its bytes. `op->owned` is its struct pieces. */
#include "core/rma/run.h"

#include "core/peer/send_queue.h"
#include "core/rma/path.h"
#include "core/rma/pieces.h"
#include "core/rma/region.h"
#include "core/rma/request.h"

#include <stdlib.h>

size_t run_max_spans(const struct peer *peer)
{
    const size_t fixed = sizeof(struct run_description) + MCAX_MAX_STRIDES * sizeof(mcax_stride_t);
    return smaller((btl_max_reserve(peer) - fixed) / sizeof(mcax_span_t), MAX_RUN_SPANS);
}

static bool emit_put_data(struct op *op)
{
    const mcax_remote_t *remote = request_of(op)->remote;
    if (unlikely(remote->status != MCAX_OK)) {
        request_give_up(op, remote->status, remote_error(remote, remote->status));
        return true;
    }
    bool is_last;
    const mcax_status_t status = pieces_send(op, op, PACKET_RUN_PUT_DATA, op->id, &is_last);
    if (status == MCAX_BUSY)
        return false;
    if (status != MCAX_OK) {
        request_give_up(op, status, mcax_last_error());
        return true;
    }
    request_on_sent(op, is_last, is_last);
    if (is_last) { /* it only waits for the ACK, so the next run can have this memory */
        free(op->owned);
        op->owned = NULL;
    }
    return true;
}

static bool emit_description(struct op *op)
{
    const struct walker *walker = &((struct pieces *)op->owned)->walker;
    const struct pattern *pattern = &walker->pattern;
    const struct run_description description = {walker->passed, op->size, pattern->stride_count, pattern->outer};
    const size_t strides_size = pattern->stride_count * sizeof(mcax_stride_t);
    const size_t spans_size = pattern->span_count * sizeof(mcax_span_t);
    const size_t size = sizeof description + strides_size + spans_size;
    char *data = btl_reserve(op->peer, op->lane, size);
    if (!data)
        return false;
    char *strides = mempcpy(data, &description, sizeof description);
    memcpy(mempcpy(strides, pattern->strides, strides_size), pattern->spans, spans_size);

    const bool is_put = request_of(op)->kind == REQUEST_PUT_RUN;
    const uint16_t detail = (is_put ? 1 : op->gpu ? WANTS_WINDOW : 0) | guard_flag(op);
    if (!btl_send(op->peer, op->lane, request_header(op, PACKET_RUN, detail, 0), data, size))
        return false;
    context_count(op->mcax, COUNT_DESCRIBED_BYTES, (int64_t)size);
    if (!request_of(op)->has_begun)
        batch_mark_begun(op);
    op->emit = emit_put_data;
    op->keeps_turn = is_put && pieces_go_in_one_turn(op->owned);
    if (!is_put && op->size > LONG_OP_BYTES / peer_rma(op->peer)->runs) /* it is large, or one of many */
        op_note_long(op);
    request_on_sent(op, !is_put, !is_put);
    peer_rma(op->peer)->unsent_runs--;
    batches_admit_waiting(op->peer);
    return true;
}

bool run_start(const struct part *part, const struct walker *at, uint64_t length)
{
    const bool is_put = part->batch->is_put;
    /* A read needs a GPU buffer only for its writer, which every staged write of the run shares. */
    const bool is_staged_read = !is_put && part->local->has_gpu;
    struct gpu_buffer *gpu = is_staged_read ? gpu_buffer_create(&(mcax_gpu_memory_t){0}) : NULL;
    struct pieces *pieces = gpu || !is_staged_read ? pieces_create(&at->pattern, at->pattern.spans, is_put) : NULL;
    struct op *op = pieces ? op_create_sibling(part->batch->op, &request_type) : NULL;
    if (!op) {
        free(gpu);
        free(pieces);
        return false;
    }
    request_init(op, part->remote, is_put ? REQUEST_PUT_RUN : REQUEST_GET_RUN);
    pieces_select(pieces, part->local, false, at->passed, length);
    op->is_guarded = pieces->guards_all = part->batch->op->is_guarded;
    op->owned = pieces;
    op->gpu = gpu;
    op->size = length;
    op->uncounted = part->batch->op->uncounted;
    part->batch->op->uncounted = 0;
    op->is_windowed = is_put && part->remote->shape.gpu != REGION_ON_HOST;
    op->has_hold = part->region != NULL;
    region_hold(part->region);
    request_of(op)->local = part->region;
    request_of(op)->has_begun = part->batch->has_begun;
    peer_rma(op->peer)->runs++;
    peer_rma(op->peer)->unsent_runs++;
    rma_log_staging(part->remote, part->local->has_gpu && !part->remote->is_mapped);
    sendq_start_interleaved(op, emit_description);
    return true;
}

bool run_place_get_data(struct peer *peer, struct packet packet, struct placement *placement)
{
    struct op *op = placement->op = request_find(peer, packet.op, REQUEST_GET_RUN);
    return op && !request_of(op)->is_withdrawn && pieces_place(op->owned, placement);
}

bool run_on_get_data(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    struct op *op = request_find(peer, packet.op, REQUEST_GET_RUN);
    if (unlikely(!op || request_of(op)->is_withdrawn))
        return op != NULL;
    struct pieces *pieces = op->owned;
    if (!pieces_store(op, op->gpu ? gpu_buffer_writer(op) : NULL, data, size) ||
        (packet.detail != 0) != (pieces->left == 0))
        return false;
    if (op->is_long)
        op_note_long(op);
    if (packet.detail)
        request_count_answer(op);
    return true;
}
