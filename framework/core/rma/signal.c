/*
 * mcax_put_signal. The word must change only after the bytes are in place. Bytes in packets need no answer for that,
 * since PACKET_SIGNAL follows them on their lane. A zero-copy transfer has to end first. Where the word is mapped and
 * no packet is ahead of it, the initiator changes it itself, and then wakes the owner.
 */
#include "core/mem/payload.h"
#include "core/peer/send_queue.h"
#include "core/rma/access.h"
#include "core/rma/request.h"

#include <stdlib.h>

/* `op->data` and `op->size` are the bytes to put. They go one extent at a time. */
struct signal_state {
    struct request request;
    /* Its one span is the current stretch of the bytes. That span's `remote` counts from the start of the extent,
     * except in a relay. */
    struct payload payload;
    uint64_t offset, signal_offset, value;
    mcax_atomic_op_t op;
};
DEFINE_OP_STATE(signal_state, struct signal_state);

static void run_signal(struct op *op);

static struct atomic atomic_of(mcax_atomic_op_t op, uint64_t value)
{
    return (struct atomic){.value = value, .op = op, .width = sizeof value};
}

/* ---- The word ---- */

static bool emit_signal(struct op *op)
{
    const struct signal_state *state = signal_state(op);
    const struct atomic atomic = atomic_of(state->op, state->value);
    if (!btl_send(op->peer, op->lane, request_header(op, PACKET_SIGNAL, 0, state->signal_offset), &atomic,
                  sizeof atomic))
        return false;
    request_on_sent(op, true, true);
    return true;
}

static void change_word(struct op *op)
{
    const struct signal_state *state = signal_state(op);
    char *word = state->request.has_sent ? NULL : atomic_mapped_word(state->request.remote, state->signal_offset);
    if (!word) {
        sendq_start_interleaved(op, emit_signal);
        return;
    }
    region_atomic(word, atomic_of(state->op, state->value));
    remote_count_mapped_atomic(state->request.remote, state->signal_offset);
    btl_wake_peer(op->peer, op->lane);
    request_finish(op, MCAX_OK, NULL);
}

/* ---- The bytes ---- */

static void pass_stretch(struct signal_state *state)
{
    state->payload.only_span.local += state->payload.only_span.size;
}

static bool emit_bytes(struct op *op)
{
    struct signal_state *state = signal_state(op);
    struct payload *payload = &state->payload;
    struct fragment fragment;
    const mcax_status_t status = payload_peek(op, payload, PACK_BYTES, &fragment);
    if (status == MCAX_BUSY)
        return false;
    if (unlikely(status != MCAX_OK)) {
        request_give_up(op, status, mcax_last_error());
        return true;
    }
    const uint64_t offset = state->offset + payload->only_span.local + payload->next.offset;
    if (!payload_send(op, payload, request_header(op, PACKET_PUT, guard_flag(op), offset), &fragment))
        return false;
    request_on_sent(op, false, false);
    traffic_count_piece(request_packet_traffic(op), ACTIVITY_PUT, op, fragment.size);
    context_count(op->mcax, COUNT_PACKET_BYTES, (int64_t)fragment.size);
    if (cursor_is_at_end(&payload->next) || state->request.remote->status != MCAX_OK) {
        pass_stretch(state);
        op_defer(op, run_signal);
    }
    return true;
}

static void on_transfer_ended(struct op *op, mcax_status_t status, const char *error)
{
    request_end_transfer(op, NULL);
    if (status != MCAX_OK) {
        request_give_up(op, status, error);
        return;
    }
    pass_stretch(signal_state(op));
    op_defer(op, run_signal);
}

static void on_transfer_declined(struct op *op, struct zcopy_decline decline)
{
    request_end_transfer(op, &decline);
    run_signal(op);
}

static void move_stretch(struct op *op)
{
    static const struct zcopy_callbacks callbacks = {on_transfer_ended, on_transfer_declined};
    struct signal_state *state = signal_state(op);
    const mcax_remote_t *remote = state->request.remote;
    const uint64_t moved = state->payload.only_span.local, offset = state->offset + moved;
    const struct extent *extent = layout_find(&remote->layout, offset);
    const struct remote_range *range = remote_range_for(remote_range_of(remote, extent), request_queue(op));
    const mcax_span_t stretch = {moved, offset - extent->start, smaller(op->size - moved, extent->end - offset)};
    payload_init(&state->payload, &stretch, 1, false);

    struct rma_facts facts = {op->size, op->gpu != NULL, state->request.excluded_paths};
    if (signal_carries_bytes(remote, range, facts, state->signal_offset))
        facts.excluded_paths |= PATH_BTL_TRANSFER;
    const enum path path = rma_choose_path(remote, range, facts);
    if (path == PATH_GPU_RELAY)
        state->payload.only_span.remote = offset;
    const mcax_transfer_t transfer = {true, op->data, &state->payload.only_span, 1, .bytes = stretch.size};
    if (!state->request.has_begun && stream_wait_holds_copy(op, path, &range->attachment, &transfer, run_signal))
        return;
    if (path & PATHS_ZCOPY) {
        request_start_transfer(op, path, range, &transfer, &callbacks);
    } else if (path == PATH_REFUSED) {
        request_give_up(op, MCAX_UNSUPPORTED, rma_word_refusal(remote, &(struct reason){0}));
    } else {
        rma_log_staging(remote, op->gpu != NULL);
        op->is_windowed = range->gpu != REGION_ON_HOST;
        sendq_start_interleaved(op, emit_bytes);
    }
}

static void run_signal(struct op *op)
{
    if (!request_may_proceed(op, run_signal))
        return;
    const struct signal_state *state = signal_state(op);
    const mcax_status_t status = remote_check_word(state->request.remote, state->signal_offset, sizeof(uint64_t));
    if (status != MCAX_OK)
        request_finish(op, status, mcax_last_error());
    else if (state->payload.only_span.local < op->size)
        move_stretch(op);
    else
        change_word(op);
}

/* ---- The call ---- */

/* Takes over `gpu`. */
static mcax_status_t start_signal(mcax_remote_t *remote, const void *data, size_t size, struct gpu_buffer *gpu,
                                  struct signal_state *state, mcax_completion_t *done)
{
    struct call call;
    call_begin(&call, remote->mcax, progress_enter(remote->mcax), done);
    mcax_status_t status = remote_check_word(remote, state->signal_offset, sizeof(uint64_t));
    struct op *op = status == MCAX_OK ? request_start(&call, remote, REQUEST_SIGNAL, &status) : NULL;
    if (!op) {
        free(gpu);
        return call_end(&call, status);
    }
    op->data = (char *)data;
    op->size = size;
    op->gpu = gpu;
    state->request = *request_of(op);
    *signal_state(op) = *state;
    if (size > 0) /* its bytes wait for the completion's streams, and its word for them */
        run_signal(op);
    else
        request_submit(op, run_signal);
    return call_end(&call, MCAX_OK);
}

static mcax_status_t check_arguments(const mcax_remote_t *remote, uint64_t offset, size_t size, uint64_t signal_offset,
                                     mcax_atomic_op_t op)
{
    if ((unsigned)op > MCAX_SWAP)
        return fail_atomic_op(op);
    if (!remote_allows(remote, MCAX_READ | MCAX_WRITE, signal_offset, sizeof(uint64_t)))
        return fail_denied(remote, MCAX_READ | MCAX_WRITE, signal_offset, sizeof(uint64_t));
    if (!remote_allows(remote, MCAX_WRITE, offset, size))
        return fail_denied(remote, MCAX_WRITE, offset, size);
    if (size > 0 && offset < signal_offset + sizeof(uint64_t) && signal_offset < offset + size)
        return mcax_fail(MCAX_INVALID,
                         "the bytes cover the signal's own word, which would then change before they have all "
                         "arrived; keep the word outside them");
    return MCAX_OK;
}

mcax_status_t mcax_put_signal(mcax_remote_t *remote, uint64_t offset, const void *data, size_t size,
                              uint64_t signal_offset, mcax_atomic_op_t op, uint64_t value, mcax_completion_t *done)
{
    struct thread *thread = thread_self();
    if (!remote || (!data && size > 0))
        return call_refuse(done, fail_null(remote ? "data" : "remote"));
    if (!call_may_use(remote->mcax, thread, done))
        return call_refuse_completion(done);
    struct gpu_buffer *gpu = NULL;
    mcax_status_t status = check_arguments(remote, offset, size, signal_offset, op);
    if (status == MCAX_OK && remote->has_accelerator)
        status = gpu_buffer_for(remote->mcax, data, size, &gpu);
    if (status != MCAX_OK)
        return call_refuse(done, status);

    const bool may_be_inline = size <= MAX_INLINE_BYTES && !gpu && !stream_wait_is_pending(done) &&
                               remote_is_flat(remote) &&
                               is_word_aligned(remote->shape.misalignment, signal_offset, sizeof value);
    if (!may_be_inline || !acquire_mapping(remote, thread)) {
        struct signal_state state = {.offset = offset, .signal_offset = signal_offset, .value = value, .op = op};
        return start_signal(remote, data, size, gpu, &state, done);
    }
    region_store(flat_mapping(remote) + offset, data, size);
    region_atomic(flat_mapping(remote) + signal_offset, atomic_of(op, value));
    traffic_count_block(remote->lanes, thread->lane, true, size);
    traffic_count_word(remote->lanes, thread->lane, ACTIVITY_ATOMIC);
    release_mapping(done, thread);
    progress_enter_as(remote->mcax, thread);
    btl_wake_peer(remote->peer, thread->lane);
    return progress_leave(remote->mcax, thread, MCAX_OK);
}
