#include "core/transfer.h"

#include <stdlib.h>

enum { SLICE_BYTES = 256 << 10, SPAN_COST = 64 };
enum { WAITING = 0, MOVING = 1 }; /* a negative course is the status that it was halted with */

struct transfer {
    mcax_transfer_t request;
    atomic_int course; /* tasks read it without the lock */
    struct op *op;
    const mcax_btl_attachment_t *attachment;
    transfer_end_fn *end;
    mcax_status_t status;
    char *error;
    struct transfer *prev, *next;

    mcax_task_t task; /* the core's own copy, through the mapping */
    size_t index, offset;
};

bool mcax_btl_proceed(mcax_transfer_t *transfer)
{
    atomic_int *course = &container_of(transfer, struct transfer, request)->course;
    int seen = atomic_load_explicit(course, memory_order_relaxed);
    return (seen == WAITING && atomic_compare_exchange_strong(course, &seen, MOVING)) || seen == MOVING;
}

void transfer_cancel(struct transfer *transfer)
{
    atomic_compare_exchange_strong(&transfer->course, &(int){WAITING}, MCAX_CANCELLED);
}

void transfers_halt(struct peer *peer, const mcax_btl_attachment_t *attachment, mcax_status_t status)
{
    struct transfer *transfer;
    DL_FOREACH(peer->transfers, transfer)
        if ((!attachment || transfer->attachment == attachment) && atomic_load(&transfer->course) >= WAITING)
            atomic_store(&transfer->course, status);
}

static bool copy_slice(mcax_task_t *task)
{
    struct transfer *transfer = container_of(task, struct transfer, task);
    const mcax_transfer_t *request = &transfer->request;
    if (!mcax_btl_proceed(&transfer->request))
        return false;
    for (size_t spent = 0; spent < SLICE_BYTES && transfer->index < request->count;) {
        const mcax_span_t *span = &request->spans[transfer->index];
        size_t size = smaller(span->size - transfer->offset, SLICE_BYTES);
        char *local = request->base + span->local + transfer->offset;
        char *remote = (char *)transfer->attachment->mapped + span->remote + transfer->offset;
        memmove(request->is_put ? remote : local, request->is_put ? local : remote, size);
        spent += size + SPAN_COST;
        transfer->offset += size;
        if (transfer->offset == span->size) {
            transfer->index++;
            transfer->offset = 0;
        }
    }
    return transfer->index < request->count;
}

static void copy_ended(mcax_task_t *task)
{
    struct transfer *transfer = container_of(task, struct transfer, task);
    mcax_btl_complete(&transfer->request, transfer->index == transfer->request.count ? MCAX_OK : MCAX_CANCELLED);
}

static bool is_declined(mcax_status_t status)
{
    return status == MCAX_UNSUPPORTED || status == MCAX_UNREACHABLE;
}

static void conclude(struct op *op)
{
    mcax_t *mcax = op->mcax;
    struct transfer *transfer = op->transfer;
    mcax_status_t status = transfer->status;
    const char *error = transfer->error ? transfer->error : "the transport failed";
    int course = atomic_load(&transfer->course);
    if (status != MCAX_OK && course < WAITING) {
        status = course;
        error = NULL;
    } else if (is_declined(status) && transfer->attachment->mapped) {
        transfer->task = (mcax_task_t){.run = copy_slice, .finish = copy_ended};
        engine_defer(op->peer, &transfer->task);
        return;
    }

    DL_DELETE(op->peer->transfers, transfer);
    if (peer_is_lost(op->peer))
        peer_touch(op->peer);
    op->transfer = NULL;
    transfer->end(op, status, error);
    if (transfer->error)
        free(transfer->error);
    if (mcax->spare_transfer)
        free(transfer);
    else
        mcax->spare_transfer = transfer;
}

static void note_result(struct transfer *transfer, mcax_status_t status)
{
    transfer->status = status;
    if (status != MCAX_OK && status != MCAX_CANCELLED && !is_declined(status))
        transfer->error = strdup(mcax_last_error());
}

void mcax_btl_complete(mcax_transfer_t *transfer, mcax_status_t status)
{
    struct transfer *whole = container_of(transfer, struct transfer, request);
    note_result(whole, status);
    op_soon(whole->op, conclude);
}

void transfer_start(struct op *op, const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request,
                    transfer_end_fn *end)
{
    struct peer *peer = op->peer;
    struct transfer *transfer = op->mcax->spare_transfer ? op->mcax->spare_transfer : malloc(sizeof *transfer);
    op->mcax->spare_transfer = NULL;
    if (!transfer) {
        end(op, MCAX_UNSUPPORTED, NULL);
        return;
    }
    *transfer = (struct transfer){.request = *request, .op = op, .attachment = attachment, .end = end};
    transfer->request.lane = op->lane;
    DL_APPEND(peer->transfers, transfer);
    op->transfer = transfer;

    const mcax_btl_ops_t *ops = peer->btl->ops;
    mcax_status_t status = ops->transfer
                               ? ops->transfer(peer->connection.endpoint, attachment->handle, &transfer->request)
                               : MCAX_UNSUPPORTED;
    if (status == MCAX_BUSY) {
        engine_need_driver(peer->mcax);
        return;
    }
    note_result(transfer, status);
    conclude(op);
}

bool peer_expose(struct peer *peer, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size, void **exposure)
{
    const mcax_btl_ops_t *ops = peer->btl->ops;
    *ticket_size = 0;
    *exposure = NULL;
    if (ops->expose && memory->size > 0 &&
        ops->expose(peer->connection.endpoint, memory, ticket, ticket_size, exposure) == MCAX_OK)
        return true;
    *ticket_size = 0;
    *exposure = NULL;
    return false;
}

void peer_unexpose(struct peer *peer, void *exposure)
{
    if (exposure)
        peer->btl->ops->unexpose(peer->connection.endpoint, exposure);
}

bool peer_attach(struct peer *peer, const void *ticket, size_t ticket_size, size_t size,
                 mcax_btl_attachment_t *attachment)
{
    const mcax_btl_ops_t *ops = peer->btl->ops;
    *attachment = (mcax_btl_attachment_t){0};
    return ops->attach && ops->attach(peer->connection.endpoint, ticket, ticket_size, size, attachment) == MCAX_OK;
}

void peer_detach(struct peer *peer, const mcax_btl_attachment_t *attachment)
{
    if (peer->btl->ops->detach)
        peer->btl->ops->detach(peer->connection.endpoint, attachment->handle);
}
