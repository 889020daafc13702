/*
 * Puts and gets on the path ucx:rma.
 *
 * Each of the core's transfers becomes an RMA request, which works through the transfer's spans one window at a time.
 * It posts a window of ucp_put_nbx or ucp_get_nbx calls, and the next when all of those have completed. A put ends with
 * a flush of the ep, so that its completion means that the data has reached the target.
 *
 * Spans in several ranges each have their own rkey. A lane unpacks all its rkeys for one ep, so one flush covers them.
 */
#include "ucx.h"

#include <stdlib.h>

/* A window is kept small because a revocation has to wait for the one that is in flight. */
enum { MAX_WINDOW_OPS = 64, MAX_OP_SIZE = 1 << 20, MAX_WINDOW_BYTES = 8 << 20 };

/*
 * The most RMA requests that are active on one endpoint. Each flush takes a reference to the ucp_ep, which UCX counts
 * in only eight bits, and each window takes memory.
 */
enum { MAX_ACTIVE_RMA = 32 };

struct rma_request {
    struct endpoint *endpoint;
    struct worker_ep *ep;
    mcax_transfer_t *transfer;
    size_t index, offset; /* the next byte to post: its span, and its offset in that span */
    size_t ucx_requests;  /* unfinished UCX requests */
    bool is_cancelled;    /* mcax_btl_proceed has refused, so nothing more is posted */
    bool needs_flush;
    ucs_status_t error; /* the first */
    struct rma_request *prev, *next;
    /* The rkey entry of each span, or one for all spans. The request holds a reference for each element. */
    size_t entry_count;
    struct rkey_entry *entries[];
};

static void record_first_error(struct rma_request *rma, ucs_status_t result)
{
    if (rma->error == UCS_OK)
        rma->error = result;
}

static void rma_op_completed(void *request, ucs_status_t result, void *arg)
{
    struct rma_request *rma = arg;
    ucp.request_free(request);
    ep_count_request(rma->ep, -1);
    rma->ucx_requests--;
    record_first_error(rma, result);
}

static ucp_request_param_t rma_op_params(struct rma_request *rma)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                 .cb.send = rma_op_completed,
                                 .user_data = rma};
}

static void track_rma_op(struct rma_request *rma, ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_PTR(request)) {
        ep_count_request(rma->ep, 1);
        rma->ucx_requests++;
    } else {
        record_first_error(rma, UCS_PTR_STATUS(request));
    }
}

/* Posts one put or get, and returns its size. */
static size_t post_next_rma_op(struct rma_request *rma)
{
    const mcax_transfer_t *transfer = rma->transfer;
    const struct rkey_entry *entry = rma->entries[rma->entry_count > 1 ? rma->index : 0];
    const mcax_span_t *span = &transfer->spans[rma->index];
    const ucp_request_param_t params = rma_op_params(rma);
    size_t size = span->size - rma->offset < MAX_OP_SIZE ? span->size - rma->offset : MAX_OP_SIZE;
    char *local = transfer->base + span->local + rma->offset;
    uint64_t remote = entry->remote->address + span->remote + rma->offset;
    track_rma_op(rma, transfer->is_put ? ucp.put_nbx(entry->ep->handle, local, size, remote, entry->rkey, &params)
                                       : ucp.get_nbx(entry->ep->handle, local, size, remote, entry->rkey, &params));
    update_counter(rma->endpoint->pool, COUNT_RMA_BYTES, (int64_t)size);
    rma->needs_flush = transfer->is_put;
    rma->offset = (rma->offset + size) % span->size;
    rma->index += rma->offset == 0;
    return size;
}

static bool has_more_to_post(const struct rma_request *rma)
{
    return rma->index < rma->transfer->count && !rma->is_cancelled && rma->error == UCS_OK;
}

/* Activates the endpoint's waiting requests, as far as MAX_ACTIVE_RMA allows. */
static void activate_waiting_rma(struct endpoint *endpoint)
{
    for (; endpoint->waiting_rma && endpoint->active_rma_count < MAX_ACTIVE_RMA; endpoint->active_rma_count++) {
        struct rma_request *rma = endpoint->waiting_rma;
        DL_DELETE(endpoint->waiting_rma, rma);
        DL_APPEND(endpoint->pool->active_rma, rma);
    }
}

static void rma_request_free(struct rma_request *rma)
{
    for (size_t i = 0; i < rma->entry_count; i++)
        rkey_entry_release(rma->entries[i]);
    free(rma);
}

/*
 * Frees a finished request, and returns its transfer's result. A flush can succeed after an earlier put has failed, so
 * the endpoint's error is checked too.
 */
static mcax_status_t rma_request_finish(struct rma_request *rma)
{
    struct endpoint *endpoint = rma->endpoint;
    record_first_error(rma, endpoint->error);
    if (rma->error != UCS_OK)
        endpoint_set_error(endpoint, rma->error);
    /*
     * After an error, MCAX_UNSUPPORTED makes the core repeat the transfer in packets. That fails when the peer is
     * reported lost, so the caller gets the reason for the loss.
     */
    mcax_status_t status = rma->error != UCS_OK ? MCAX_UNSUPPORTED : rma->is_cancelled ? MCAX_CANCELLED : MCAX_OK;
    DL_DELETE(endpoint->pool->active_rma, rma); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    rma_request_free(rma);
    endpoint->active_rma_count--;
    activate_waiting_rma(endpoint);
    return status;
}

/*
 * Posts the next window of an active request that has none in flight. Returns MCAX_BUSY if the request goes on.
 * Otherwise it has freed the request, and returns the transfer's result.
 */
static mcax_status_t rma_request_advance(struct rma_request *rma)
{
    record_first_error(rma, rma->endpoint->error);
    rma->is_cancelled = rma->is_cancelled || (has_more_to_post(rma) && !mcax_btl_proceed(rma->transfer));
    for (size_t posted = 0, bytes = 0; has_more_to_post(rma) && posted < MAX_WINDOW_OPS && bytes < MAX_WINDOW_BYTES;
         posted++)
        bytes += post_next_rma_op(rma);
    if (rma->needs_flush && !has_more_to_post(rma) && rma->error == UCS_OK) {
        const ucp_request_param_t params = rma_op_params(rma);
        rma->needs_flush = false;
        track_rma_op(rma, ucp.ep_flush_nbx(rma->ep->handle, &params));
    }
    return rma->ucx_requests > 0 || has_more_to_post(rma) ? MCAX_BUSY : rma_request_finish(rma);
}

bool rma_progress(struct pool *pool)
{
    bool made_progress = false;
    struct rma_request *rma, *next;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot see that a request leaves this very list */
    DL_FOREACH_SAFE(pool->active_rma, rma, next) {
        if (rma->ucx_requests > 0)
            continue;
        mcax_transfer_t *transfer = rma->transfer;
        mcax_status_t status = rma_request_advance(rma);
        if (status != MCAX_BUSY)
            mcax_btl_complete(transfer, status);
        made_progress = true;
    }
    return made_progress;
}

/* Unpacks the rkeys of `count` attachments for the transfer's lane. Returns NULL on failure. */
static struct rma_request *rma_request_create(struct endpoint *endpoint,
                                              const mcax_btl_attachment_t *const *attachments, size_t count,
                                              mcax_transfer_t *transfer)
{
    struct rma_request *rma = endpoint->error == UCS_OK ? malloc(sizeof *rma + count * sizeof(void *)) : NULL;
    if (!rma)
        return NULL;
    *rma = (struct rma_request){.endpoint = endpoint, .transfer = transfer};
    for (size_t i = 0; i < count; i++) {
        struct rkey_entry *entry = i > 0 && attachments[i] == attachments[i - 1]
                                       ? rma->entries[i - 1]
                                       : rkey_entry_get_or_create(endpoint, transfer->lane, attachments[i]->handle);
        if (!entry) {
            rma_request_free(rma);
            return NULL;
        }
        entry->references++;
        rma->entries[rma->entry_count++] = entry;
        rma->ep = entry->ep;
    }
    return rma;
}

/*
 * Posts the first window at once, unless the request has to wait its turn. The core never calls this from inside one of
 * UCX's callbacks. A transfer that is wholly posted moves without further polls; any other has to ask for them.
 */
static mcax_status_t start_rma(struct endpoint *endpoint, const mcax_btl_attachment_t *const *attachments, size_t count,
                               mcax_transfer_t *transfer)
{
    struct rma_request *rma = rma_request_create(endpoint, attachments, count, transfer);
    if (!rma)
        return MCAX_UNSUPPORTED;
    DL_APPEND(endpoint->waiting_rma, rma);
    activate_waiting_rma(endpoint);
    mcax_status_t status = endpoint->waiting_rma ? MCAX_BUSY : rma_request_advance(rma);
    if (status == MCAX_BUSY && has_more_to_post(rma))
        mcax_btl_need_progress(endpoint->peer);
    return status;
}

mcax_status_t ucx_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer)
{
    const mcax_btl_attachment_t attachment = {.handle = handle}, *only = &attachment;
    return start_rma(endpoint, &only, 1, transfer);
}

mcax_status_t ucx_transfer_ranges(void *endpoint, const mcax_btl_attachment_t *const *attachments,
                                  mcax_transfer_t *transfer)
{
    return start_rma(endpoint, attachments, transfer->count, transfer);
}

/*
 * Closes the eps, which fails the operations in flight. A request completes only when UCX has completed all of its
 * operations, however long that takes, so some may be left for ucx_progress. UCX does not promise an event for them, so
 * ucx_trim_idle asks for progress each second until none is left.
 */
void ucx_abort_transfers(void *opaque)
{
    struct endpoint *endpoint = opaque;
    ucx_close_endpoint(endpoint);
    rma_progress(endpoint->pool);
    if (endpoint->active_rma_count > 0) {
        mcax_btl_need_progress(endpoint->peer);
        mcax_btl_tidy_later(endpoint->peer);
    }
}
