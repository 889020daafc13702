/*
 * The core's own copies through a mapping of the peer's memory: by the CPU, or by the accelerator if either end is on a
 * GPU. Each is a task that copies one slice at a time without the lock, and checks before each that it is not halted.
 *
 * They run only where the btl has no `transfer` for that memory, or declines it. smcuda copies between host buffers
 * itself, so with smcuda only GPU copies come here.
 */
#include "core/mem/transfer.h"

/* Each span counts as SPAN_COST more bytes, so that a slice of tiny spans is short too. */
enum { CPU_SLICE_BYTES = 256 << 10, SPAN_COST = 64 };
/* A copy between a GPU and host memory that is not pinned blocks its caller, so those are sliced. Others are not. */
enum { HOST_SLICE_BYTES = 4 << 20, HOST_SLICE_SPANS = 256 };

static bool has_spans_left(const struct transfer *transfer)
{
    return transfer->index < transfer->request.count;
}

/* No copy is under way any more. If spans are left, it was halted. */
static void end_core_copy(struct transfer *transfer)
{
    if (transfer->status == MCAX_OK && has_spans_left(transfer))
        transfer_set_result(transfer, MCAX_CANCELLED, NULL);
    transfer_end_soon(transfer);
}

/* ---- By the CPU ---- */

static bool run_cpu_slice(mcax_task_t *task)
{
    struct transfer *transfer = container_of(task, struct transfer, task);
    const mcax_transfer_t *request = &transfer->request;
    if (!mcax_btl_proceed(&transfer->request))
        return false;
    for (size_t spent = 0; spent < CPU_SLICE_BYTES && has_spans_left(transfer);) {
        const mcax_span_t *span = &request->spans[transfer->index];
        size_t size = smaller(span->size - transfer->offset, CPU_SLICE_BYTES);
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
    return has_spans_left(transfer);
}

static void finish_cpu_copy(mcax_task_t *task)
{
    end_core_copy(container_of(task, struct transfer, task));
}

/* ---- By the accelerator ---- */

/* Sets the spans of `copy` to the next slice, and advances. If the slice is part of one span, `part` stores that. */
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

/* Waits for the previous slice, and starts the next. The last one's event is left in `watch`. */
static bool run_gpu_slice(mcax_task_t *task)
{
    struct transfer *transfer = container_of(task, struct transfer, task);
    const mcax_transfer_t *request = &transfer->request;
    const mcax_t *mcax = transfer->op->mcax;
    mcax_gpu_event_t *previous = transfer->watch.event;
    transfer->watch.event = NULL;
    mcax_status_t status = previous ? gpu_ops(mcax)->wait(gpu_module(mcax), previous) : MCAX_OK;
    if (status == MCAX_OK && !mcax_btl_proceed(&transfer->request))
        return false;
    if (status == MCAX_OK) {
        mcax_span_t part;
        mcax_gpu_copy_t copy = {request->base, transfer->attachment->mapped, request->gpu, transfer->attachment->gpu,
                                .is_put = request->is_put};
        cut_gpu_slice(transfer, &copy, &part);
        status = gpu_ops(mcax)->copy(gpu_module(mcax), &copy, &transfer->watch.event);
    }
    if (status == MCAX_OK)
        return has_spans_left(transfer);
    transfer->watch.event = NULL;
    transfer_set_result(transfer, status, mcax_last_error());
    return false;
}

static void on_last_gpu_slice_ended(struct gpu_watch *watch, mcax_status_t status, const char *error)
{
    struct transfer *transfer = container_of(watch, struct transfer, watch);
    transfer_set_result(transfer, status, error);
    end_core_copy(transfer);
}

/* A slice that is still under way must end before the transfer does, even if that was halted. */
static void finish_gpu_copy(mcax_task_t *task)
{
    struct transfer *transfer = container_of(task, struct transfer, task);
    if (transfer->watch.event)
        gpu_watch_start(transfer->op->mcax, &transfer->watch);
    else
        end_core_copy(transfer);
}

void core_copy_start(struct transfer *transfer)
{
    if (transfer->path == PATH_GPU_COPY) {
        transfer->watch = (struct gpu_watch){.on_end = on_last_gpu_slice_ended, .is_copy = true};
        transfer->task = (mcax_task_t){.run = run_gpu_slice, .finish = finish_gpu_copy};
    } else {
        transfer->task = (mcax_task_t){.run = run_cpu_slice, .finish = finish_cpu_copy};
    }
    task_submit(transfer->op->mcax, &transfer->op->peer->handle, &transfer->task);
}
