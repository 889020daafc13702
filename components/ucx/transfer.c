/* The core's side of a put or get on the path ucx:rma: accepting a transfer, and completing it. */
#include "rma.h"
#include "ucx.h"

#include <stdlib.h>

/* With fewer pages than this, waking the target costs more than packets save. */
enum { MIN_PAGES_FOR_PACKETS = 256 };

/*
 * An RDMA operation covers one run of the target's memory, and an adapter takes some millions of them in a second. So
 * many small pages that lie apart in the target move faster in packets, which the target's CPU gathers or scatters.
 * The first and the last span are enough to tell that case from one run, which rma_op.c packs instead.
 */
static bool is_faster_in_packets(const struct rma_request *request)
{
    const mcax_transfer_t *transfer = request->transfer;
    const size_t last = transfer->count - 1;
    if (transfer->count < MIN_PAGES_FOR_PACKETS ||
        transfer->bytes / transfer->count > request->endpoint->pool->config->pack_limit || transfer->gpu ||
        rma_request_remote(request, 0)->is_gpu || rma_request_remote(request, last)->is_gpu)
        return false;
    return rma_request_remote(request, 0) != rma_request_remote(request, last) ||
           transfer->spans[last].remote + transfer->spans[last].size - transfer->spans[0].remote != transfer->bytes;
}

/*
 * On a failed connection, MCAX_UNSUPPORTED makes the core repeat the transfer in packets. That fails when the peer is
 * reported lost, so the caller gets the reason for the loss.
 */
static mcax_status_t submit(struct rma_request model)
{
    struct endpoint *endpoint = model.endpoint;
    if (endpoint->error != UCS_OK || is_faster_in_packets(&model))
        return MCAX_UNSUPPORTED;
    /* Nothing may fail once there is a worker: the core calls `drive` only after a transfer has been accepted. */
    struct rma_request *request = malloc(sizeof *request);
    struct worker *worker = request ? worker_for_lane(endpoint, model.transfer->lane) : NULL;
    if (!worker) {
        free(request);
        return MCAX_UNSUPPORTED;
    }
    *request = model;
    request->transfer->btl_state = request;
    endpoint->workers.transfers++;
    worker_submit(worker, request);
    return MCAX_BUSY;
}

mcax_status_t ucx_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer)
{
    return submit((struct rma_request){transfer, endpoint, .remote = handle});
}

mcax_status_t ucx_transfer_ranges(void *endpoint, const mcax_btl_attachment_t *const *attachments,
                                  mcax_transfer_t *transfer)
{
    return submit((struct rma_request){transfer, endpoint, .attachments = attachments});
}

void rma_request_complete(struct rma_request *request, mcax_status_t status)
{
    if (request->worker)
        request->worker->transfers--;
    request->endpoint->workers.transfers--;
    request->transfer->btl_state = NULL;
    mcax_btl_complete(request->transfer, status);
    free(request);
}

/* It leaves the worker's mutex alone, since that may be held for long. */
void ucx_withdraw(void *opaque, mcax_transfer_t *transfer)
{
    const struct endpoint *endpoint = opaque;
    struct rma_request *request = transfer->btl_state;
    struct worker *worker = request->worker;
    if (worker->started_for) {
        DL_DELETE(worker->early, request); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
        rma_request_complete(request, MCAX_CANCELLED);
        return;
    }
    request->is_withdrawn = true;
    worker->has_withdrawn = true;
    mcax_btl_need_progress(endpoint->peer);
}

/*
 * Closes the eps, which fails the operations in flight. A request ends only when UCX has ended all of its operations,
 * however long that takes, so some may be left for later polls. ucx_trim_idle asks for those.
 */
void ucx_abort_transfers(void *opaque)
{
    struct endpoint *endpoint = opaque;
    ucx_close_endpoint(endpoint);
    if (endpoint->workers.transfers > 0)
        mcax_btl_tidy_later(endpoint->peer);
}
