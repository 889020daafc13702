/*
 * The core's own copies by the CPU, through a mapping of the peer's memory. Each is a task that copies one slice at a
 * time without the lock, and checks before each that it is not halted. gpu_copy.c has those by the accelerator.
 *
 * They run only where the btl has no `transfer` for that memory, or declines it.
 */
#include "core/mem/transfer.h"

/* Each span counts as SPAN_COST more bytes, so that a slice of tiny spans is short too. */
enum { CPU_SLICE_BYTES = 256 << 10, SPAN_COST = 64 };

void core_copy_end(struct transfer *transfer)
{
    if (transfer->status == MCAX_OK && transfer_has_spans_left(transfer))
        transfer_set_result(transfer, MCAX_CANCELLED, NULL);
    transfer_end_soon(transfer);
}

static bool run_cpu_slice(mcax_task_t *task)
{
    struct transfer *transfer = container_of(task, struct transfer, task);
    const mcax_transfer_t *request = &transfer->request;
    if (!mcax_btl_proceed(&transfer->request))
        return false;
    for (size_t spent = 0; spent < CPU_SLICE_BYTES && transfer_has_spans_left(transfer);) {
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
    return transfer_has_spans_left(transfer);
}

static void finish_cpu_copy(mcax_task_t *task)
{
    core_copy_end(container_of(task, struct transfer, task));
}

void cpu_copy_start(struct transfer *transfer)
{
    transfer->task = (mcax_task_t){.run = run_cpu_slice, .finish = finish_cpu_copy};
    task_submit(transfer->op->mcax, &transfer->op->peer->handle, &transfer->task);
}
