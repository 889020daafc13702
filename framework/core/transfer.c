#include "core/transfer.h"

#include "core/gpu.h"
#include "core/region.h"

#include <stdlib.h>

enum { SLICE_BYTES = 256 << 10, SPAN_COST = 64 };
/* A copy between a GPU and memory that is not pinned blocks its caller. */
enum { HOST_SLICE_BYTES = 4 << 20, HOST_SLICE_SPANS = 256 };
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
    struct gpu_watch watch; /* of the latest slice, where that is the accelerator's copy */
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

static void note_result(struct transfer *transfer, mcax_status_t status);
static void conclude(struct op *op);

/* Takes spans from the transfer's place on. `part` receives the one span of a slice that holds less than a whole. */
static void cut_gpu_slice(struct transfer *transfer, mcax_gpu_copy_t *copy, mcax_span_t *part)
{
    const mcax_transfer_t *request = &transfer->request;
    const mcax_span_t *first = &request->spans[transfer->index];
    bool is_between_gpus = copy->local_queue && copy->remote_queue;
    if (!is_between_gpus && first->size > HOST_SLICE_BYTES) {
        *part = (mcax_span_t){first->local + transfer->offset, first->remote + transfer->offset,
                              smaller(first->size - transfer->offset, HOST_SLICE_BYTES)};
        copy->spans = part;
        copy->count = 1;
        transfer->offset = (transfer->offset + part->size) % first->size;
        transfer->index += transfer->offset == 0;
        return;
    }
    copy->spans = first;
    copy->count = is_between_gpus ? request->count : 0;
    for (uint64_t bytes = 0; transfer->index + copy->count < request->count && copy->count < HOST_SLICE_SPANS;
         copy->count++)
        if ((bytes += first[copy->count].size) > HOST_SLICE_BYTES)
            break;
    transfer->index += copy->count;
}

static bool copy_gpu_slice(mcax_task_t *task)
{
    struct transfer *transfer = container_of(task, struct transfer, task);
    const mcax_transfer_t *request = &transfer->request;
    const mcax_t *mcax = transfer->op->mcax;
    mcax_gpu_event_t *earlier = transfer->watch.event;
    transfer->watch.event = NULL;
    mcax_status_t status = earlier ? mcax->accelerator->wait(mcax->gpu.module, earlier) : MCAX_OK;
    if (status == MCAX_OK && !mcax_btl_proceed(&transfer->request))
        status = MCAX_CANCELLED;
    if (status == MCAX_OK) {
        mcax_span_t part;
        mcax_gpu_copy_t copy = {request->base, transfer->attachment->mapped, request->gpu, transfer->attachment->gpu,
                                .is_put = request->is_put};
        cut_gpu_slice(transfer, &copy, &part);
        status = mcax->accelerator->copy(mcax->gpu.module, &copy, &transfer->watch.event);
    }
    if (status != MCAX_OK)
        transfer->watch.event = NULL;
    note_result(transfer, status);
    return status == MCAX_OK && transfer->index < request->count;
}

static void gpu_copy_ended(struct gpu_watch *watch, mcax_status_t status)
{
    struct transfer *transfer = container_of(watch, struct transfer, watch);
    bool is_cut_short = status == MCAX_OK && transfer->index < transfer->request.count;
    mcax_btl_complete(&transfer->request, is_cut_short ? MCAX_CANCELLED : status);
}

static void gpu_slices_ended(mcax_task_t *task)
{
    struct transfer *transfer = container_of(task, struct transfer, task);
    if (transfer->watch.event)
        gpu_watch(transfer->op->mcax, &transfer->watch);
    else if (transfer->error)
        op_soon(transfer->op, conclude);
    else
        mcax_btl_complete(&transfer->request, MCAX_CANCELLED);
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
        transfer->watch = (struct gpu_watch){.end = gpu_copy_ended, .is_copy = true};
        transfer->task = transfer->request.gpu || transfer->attachment->gpu
                             ? (mcax_task_t){.run = copy_gpu_slice, .finish = gpu_slices_ended}
                             : (mcax_task_t){.run = copy_slice, .finish = copy_ended};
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
    transfer->request.gpu = op->gpu ? op->gpu->memory.queue : NULL;
    DL_APPEND(peer->transfers, transfer);
    op->transfer = transfer;

    const mcax_btl_ops_t *ops = peer->btl->ops;
    bool is_offered = ops->transfer && !attachment->gpu && (!op->gpu || peer->connection.takes_gpu_memory);
    mcax_status_t status = is_offered ? ops->transfer(peer->connection.endpoint, attachment->handle, &transfer->request)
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
    if (memory->gpu && (!ops->expose || !peer->connection.takes_gpu_memory)) {
        mcax_fail(MCAX_UNSUPPORTED, "the btl %s carries only host memory here", peer->btl->name);

    } else if (ops->expose && memory->size > 0 &&
               ops->expose(peer->connection.endpoint, memory, ticket, ticket_size, exposure) == MCAX_OK) {
        peer->has_gpu_access |= memory->gpu != NULL;
        if (!memory->gpu || loan_record(peer, memory->gpu))
            return true;
        peer_unexpose(peer, *exposure);
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left to record who has it open");
    }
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
