/* The life of a zero-copy transfer: starting it on a path, halting it, and reporting its end. */
#include "core/mem/transfer.h"

#include "core/mem/gpu_relay.h"
#include "core/mem/registration.h"
#include "core/util/memcheck.h"

#include <stdlib.h>

bool mcax_btl_proceed(mcax_transfer_t *transfer)
{
    atomic_int *phase = &container_of(transfer, struct transfer, request)->phase;
    int seen = atomic_load_explicit(phase, memory_order_relaxed);
    return (seen == TRANSFER_WAITING && atomic_compare_exchange_strong(phase, &seen, TRANSFER_MOVING)) ||
           seen == TRANSFER_MOVING;
}

/*
 * A halted transfer does not wait for its registrations, which can take seconds, for a relay's answers, or for its turn
 * behind another GPU copy.
 */
static void stop_waiting(struct transfer *transfer)
{
    if (transfer->is_in_line && atomic_load(&transfer->phase) < TRANSFER_WAITING)
        gpu_copy_on_halt(transfer);
    if (transfer->relay)
        relay_on_halt(transfer);
    if (!transfer->awaits_cover)
        return;
    transfer_set_result(transfer, MCAX_CANCELLED, NULL);
    transfer_end_soon(transfer);
}

void zcopy_cancel(struct op *op)
{
    if (atomic_compare_exchange_strong(&op->transfer->phase, &(int){TRANSFER_WAITING}, MCAX_CANCELLED))
        btl_withdraw(op->peer, &op->transfer->request);
    stop_waiting(op->transfer);
}

static void halt_transfer(struct transfer *transfer, mcax_status_t status)
{
    if (atomic_load(&transfer->phase) >= TRANSFER_WAITING)
        atomic_store(&transfer->phase, status);
    stop_waiting(transfer);
}

void zcopy_stop(struct op *op, mcax_status_t status)
{
    halt_transfer(op->transfer, status);
    if (status == MCAX_CANCELLED) /* by the application. Any other halt may come from inside the btl's own call */
        btl_withdraw(op->peer, &op->transfer->request);
    progress_need_polling(op->mcax); /* a btl that waits for its peer learns of the halt when it is next polled */
}

void zcopy_halt(struct peer *peer, mcax_status_t status, bool (*is_affected)(const struct op *op, const void *arg),
                const void *arg)
{
    struct transfer *transfer;
    DL_FOREACH(peer_mem(peer)->transfers, transfer)
        if (!is_affected || is_affected(transfer->op, arg))
            halt_transfer(transfer, status);
}

/* btl.h gives these two statuses of `transfer` that meaning. */
static bool is_btl_decline(mcax_status_t status)
{
    return status == MCAX_UNSUPPORTED || status == MCAX_UNREACHABLE;
}

static void recycle_transfer(struct mem *mem, struct transfer *transfer)
{
    if (mem->spare_transfer)
        free(transfer);
    else
        mem->spare_transfer = transfer;
}

/* A rendezvous counts its own traffic, since it also has to tell the sender the path. */
static void count_moved(const struct transfer *transfer)
{
    struct op *op = transfer->op;
    if (transfer->path != PATH_GPU_RELAY &&
        !op->type->is_part_of_relay) /* inline copies count there without the lock */
        mcax_count(&op->mcax->counters[COUNT_ZERO_COPY_BYTES], (int64_t)transfer->request.bytes);
    if (!op->type->is_one_sided)
        return;
    const mcax_btl_attachment_t *attachment = transfer->attachments ? *transfer->attachments : transfer->attachment;
    traffic_count_piece(traffic_by_constant(op->peer, attachment->method),
                        transfer->request.is_put ? ACTIVITY_PUT : ACTIVITY_GET, op, transfer->request.bytes);
}

/* The transfer is recycled before its callback runs, since that may start another. */
static void end_transfer(struct op *op)
{
    struct peer *peer = op->peer;
    struct transfer *transfer = op->transfer;
    const struct zcopy_callbacks *callbacks = transfer->callbacks;
    const mcax_status_t status = transfer->status;
    const int phase = atomic_load(&transfer->phase);
    const enum path path = transfer->path;
    const bool is_declined = (path & (PATH_BTL_TRANSFER | PATH_GPU_RELAY)) && is_btl_decline(status);
    const bool has_declined_repeats = transfer->repeats && status == MCAX_UNSUPPORTED;
    char *error = transfer->error;

    if (status == MCAX_OK)
        count_moved(transfer);
    DL_DELETE(peer_mem(peer)->transfers, transfer);
    op->transfer = NULL;
    if (transfer->cover.held)
        cover_close(&transfer->cover);
    recycle_transfer(mem_of(op->mcax), transfer);
    if (peer_is_lost(peer)) /* its teardown waits for the last transfer */
        peer_schedule(peer);

    if (status == MCAX_OK)
        callbacks->on_end(op, MCAX_OK, NULL);
    else if (phase < TRANSFER_WAITING)
        callbacks->on_end(op, phase, NULL);
    else if (has_declined_repeats)
        callbacks->on_decline(op, (struct zcopy_decline){.path = PATH_GPU_COPY});
    else if (is_declined)
        callbacks->on_decline(op, (struct zcopy_decline){path, status == MCAX_UNREACHABLE, phase == TRANSFER_MOVING});
    else
        callbacks->on_end(op, status, error ? error : "the transport failed");
    if (unlikely(error))
        free(error);
}

void transfer_set_result(struct transfer *transfer, mcax_status_t status, const char *error)
{
    transfer->status = status;
    if (error)
        transfer->error = strdup(error);
}

void transfer_end_soon(struct transfer *transfer)
{
    op_defer(transfer->op, end_transfer);
}

static void set_btl_result(struct transfer *transfer, mcax_status_t status)
{
    bool has_message = status != MCAX_OK && status != MCAX_CANCELLED && !is_btl_decline(status);
    transfer_set_result(transfer, status, has_message ? mcax_last_error() : NULL);
}

void mcax_btl_complete(mcax_transfer_t *transfer, mcax_status_t status)
{
    struct transfer *whole = container_of(transfer, struct transfer, request);
    if (unlikely(is_under_valgrind) && status == MCAX_OK && !transfer->is_put && !transfer->gpu)
        memcheck_define_spans(transfer->base, transfer->spans, transfer->count); /* a helper or an adapter wrote them */
    set_btl_result(whole, status);
    transfer_end_soon(whole);
}

void mcax_btl_note_fault(mcax_transfer_t *transfer)
{
    mcax_btl_proceed(transfer); /* the bytes before the fault have moved, so it is too late to cancel */
    container_of(transfer, struct transfer, request)->op->is_guarded = true;
}

static inline void pass_to_btl(struct op *op)
{
    struct transfer *transfer = op->transfer;
    mcax_status_t status = transfer->attachments
                               ? btl_transfer_ranges(op->peer, transfer->attachments, &transfer->request)
                               : btl_transfer(op->peer, transfer->attachment, &transfer->request);
    if (status == MCAX_BUSY) {
        progress_need_polling(op->mcax);
        if (transfer->request.bytes > LONG_OP_BYTES)
            op_note_long(op);
        return;
    }
    set_btl_result(transfer, status);
    end_transfer(op);
}

static void pass_to_btl_once_covered(struct op *op)
{
    struct transfer *transfer = op->transfer;
    transfer->awaits_cover = cover_await(&transfer->cover, op, pass_to_btl_once_covered);
    if (transfer->awaits_cover)
        return;
    if (cover_apply(&transfer->cover, &transfer->request)) {
        pass_to_btl(op);
        return;
    }
    transfer_set_result(transfer, MCAX_UNSUPPORTED, NULL);
    end_transfer(op);
}

/* `attachments` is NULL if all the spans are in `attachment`. */
static inline void start_transfer(struct op *op, enum path path, const mcax_btl_attachment_t *attachment,
                                  const mcax_btl_attachment_t *const *attachments, const mcax_transfer_t *request,
                                  const mcax_gpu_repeats_t *repeats, const struct zcopy_callbacks *callbacks)
{
    struct mem *mem = mem_of(op->mcax);
    struct transfer *transfer = mem->spare_transfer ? mem->spare_transfer : malloc(sizeof *transfer);
    struct gpu_channel *behind_stream = op->channel;
    mem->spare_transfer = NULL;
    op->channel = NULL;
    if (!transfer) { /* packets need no memory of their own */
        callbacks->on_decline(op, (struct zcopy_decline){.path = path});
        return;
    }
    *transfer = (struct transfer){
        .request = *request, .path = path, .op = op, .attachment = attachment, .callbacks = callbacks};
    transfer->attachments = attachments;
    transfer->repeats = repeats;
    transfer->request.lane = op->lane;
    if (op->gpu)
        transfer->request.gpu = op->gpu->memory.queue;
    DL_APPEND(peer_mem(op->peer)->transfers, transfer);
    op->transfer = transfer;

    if (path == PATH_GPU_COPY) {
        gpu_copy_start(transfer, behind_stream);
    } else if (path == PATH_GPU_RELAY) {
        relay_start(transfer);
    } else if (path == PATH_CPU_COPY) {
        cpu_copy_start(transfer);
    } else if (peer_needs_registrations(op->peer)) {
        cover_open(&transfer->cover, op->peer, &transfer->request);
        pass_to_btl_once_covered(op);
    } else {
        pass_to_btl(op);
    }
}

void zcopy_start(struct op *op, enum path path, const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request,
                 const struct zcopy_callbacks *callbacks)
{
    start_transfer(op, path, attachment, NULL, request, NULL, callbacks);
}

void zcopy_start_ranges(struct op *op, enum path path, const mcax_btl_attachment_t *const *attachments,
                        const mcax_transfer_t *request, const struct zcopy_callbacks *callbacks)
{
    start_transfer(op, path, NULL, attachments, request, NULL, callbacks);
}

void zcopy_start_repeats(struct op *op, const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request,
                         const mcax_gpu_repeats_t *repeats, const struct zcopy_callbacks *callbacks)
{
    start_transfer(op, PATH_GPU_COPY, attachment, NULL, request, repeats, callbacks);
}
