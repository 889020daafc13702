/*
 * The stages of an RMA request, and each ep's sliding window.
 *
 *   posting    It posts its next operation whenever the ep's window has room. The requests of an ep take turns.
 *   landing    It has posted all that it will, and waits for those operations. It is in no list. A get then ends.
 *   unflushed  UCX has finished with a put's local buffer, but the bytes may still be on their way.
 *   flushing   One flush of the ep covers all the puts that were waiting for one. Only one runs at a time, which
 *              matters since each takes a reference to the ucp_ep, and UCX counts those in eight bits.
 *   flushed    The target's adapter has acknowledged the bytes. A put to host memory ends. For GPU memory that does not
 *              prove them written, so the put reads one back first: a read cannot pass writes on the PCI bus.
 */
#include "rma.h"

#include "ucx.h"

/* The window covers a round trip of 160 µs at 400 Gb/s. It is no larger, because a revocation has to wait for it. */
enum { WINDOW_OPS = 256, WINDOW_BYTES = 8 << 20 };
/* One call posts no more than this on an ep, since UCX may copy the bytes or write them to a socket as it is called. */
enum { SLICE_OPS = 64, SLICE_BYTES = 2 << 20 };

/* ---- Ending ---- */

static void stop_request(struct rma_request *request, mcax_status_t status)
{
    if (request->status == MCAX_OK)
        request->status = status;
}

void rma_request_decline(struct rma_request *request)
{
    workers_log_decline(request->worker->pool->module);
    stop_request(request, MCAX_UNSUPPORTED);
}

/* A flush can succeed after an earlier put has failed, so the ep's error is checked too. */
static void end_request(struct rma_request *request)
{
    struct worker_ep *ep = request->ep;
    if (ep && ep->error != UCS_OK)
        stop_request(request, MCAX_UNSUPPORTED);
    if (ep && --ep->requests == 0)
        DL_DELETE(ep->worker->busy_eps, ep); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    LL_PREPEND(request->worker->ended, request);
}

/* A put that was stopped is flushed too, so that none of its bytes lands after it has ended. */
static void check_landed(struct rma_request *request)
{
    if (request->is_posting || request->ops > 0)
        return;
    if (request->needs_flush)
        DL_APPEND(request->ep->unflushed, request);
    else
        end_request(request);
}

/* UCX refuses a request with these before it sends anything. Any other error is the connection's. */
static bool is_local_error(ucs_status_t error)
{
    return error == UCS_ERR_NO_MEMORY || error == UCS_ERR_INVALID_PARAM || error == UCS_ERR_INVALID_ADDR ||
           error == UCS_ERR_UNSUPPORTED || error == UCS_ERR_NOT_IMPLEMENTED || error == UCS_ERR_EXCEEDS_LIMIT;
}

void rma_on_op_ended(struct rma_request *request, ucs_status_t result)
{
    if (result != UCS_OK && is_local_error(result)) {
        ucx_check(result, "UCX refused the operation");
        rma_request_decline(request);
    } else if (result != UCS_OK) {
        worker_ep_fail(request->ep, result);
    }
    request->ops--;
    check_landed(request);
}

/* ---- Posting ---- */

void rma_request_start(struct rma_request *request)
{
    if (request->endpoint->workers.is_closing)
        stop_request(request, MCAX_UNSUPPORTED);
    else if (!(request->ep = worker_ep_get_or_create(request->worker, request->endpoint)))
        rma_request_decline(request);
    struct worker_ep *ep = request->ep;
    if (!ep) {
        end_request(request);
        return;
    }
    if (ep->requests++ == 0)
        DL_APPEND(ep->worker->busy_eps, ep);
    request->is_posting = true;
    DL_APPEND(ep->posting, request);
}

static bool has_more_to_post(const struct rma_request *request)
{
    return request->next_byte.index < request->transfer->count && request->status == MCAX_OK &&
           request->ep->error == UCS_OK;
}

/* Takes the request out of `posting`, and puts it at the end if it has more. */
static void end_turn(struct rma_request *request)
{
    struct worker_ep *ep = request->ep;
    if (request == ep->posting)
        ep->bytes_in_turn = 0;
    DL_DELETE(ep->posting, request); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    request->is_posting = has_more_to_post(request);
    if (request->is_posting)
        DL_APPEND(ep->posting, request);
    else
        check_landed(request);
}

/* A turn lasts for a window's bytes. So requests mostly end in order, but a huge one does not hold up the rest. */
static bool post_slice(struct worker_ep *ep)
{
    size_t steps = 0, bytes = 0;
    for (; ep->posting && steps < SLICE_OPS && bytes < SLICE_BYTES; steps++) {
        struct rma_request *request = ep->posting;
        if (has_more_to_post(request) && (ep->ops >= WINDOW_OPS || ep->bytes >= WINDOW_BYTES))
            break;
        if (!mcax_btl_proceed(request->transfer))
            stop_request(request, MCAX_CANCELLED);
        const size_t size = has_more_to_post(request) ? rma_op_post_next(request) : 0;
        if (size == 0 && has_more_to_post(request))
            break;
        bytes += size;
        ep->bytes_in_turn += size;
        if (!has_more_to_post(request) || ep->bytes_in_turn >= WINDOW_BYTES)
            end_turn(request);
    }
    return steps > 0;
}

void rma_stop_withdrawn(struct worker *worker)
{
    struct worker_ep *ep, *next_ep;
    struct rma_request *request, *next;
    DL_FOREACH_SAFE(worker->busy_eps, ep, next_ep) {
        DL_FOREACH_SAFE(ep->posting, request, next) {
            if (request->is_withdrawn) {
                stop_request(request, MCAX_CANCELLED);
                end_turn(request);
            }
        }
    }
}

/* ---- Flushing ---- */

/* After a failed flush nobody knows what may yet land, so even a local error fails the connection. */
static void end_flush(struct worker_ep *ep, ucs_status_t result)
{
    if (result != UCS_OK)
        worker_ep_fail(ep, result);
    ep->flushed = ep->flushing;
    ep->flushing = NULL;
}

static void on_flushed(void *ucx_request, ucs_status_t result, void *ep)
{
    ucp.request_free(ucx_request);
    end_flush(ep, result);
}

static void start_flush(struct worker_ep *ep)
{
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                        .cb.send = on_flushed,
                                        .user_data = ep};
    ep->flushing = ep->unflushed;
    ep->unflushed = NULL;
    ucs_status_ptr_t ucx_request = ep->error == UCS_OK ? ucp.ep_flush_nbx(ep->handle, &params) : NULL;
    if (!UCS_PTR_IS_PTR(ucx_request))
        end_flush(ep, UCS_PTR_STATUS(ucx_request));
}

static bool end_flushed(struct worker_ep *ep)
{
    struct rma_request *flushed = ep->flushed, *request, *next;
    ep->flushed = NULL;
    DL_FOREACH_SAFE(flushed, request, next) {
        request->needs_flush = false;
        if (request->needs_read_back && request->status == MCAX_OK && ep->error == UCS_OK)
            rma_op_post_read_back(request);
        else
            end_request(request);
    }
    return flushed != NULL;
}

/* ---- Both ---- */

bool rma_advance(struct worker_ep *ep)
{
    bool has_moved = end_flushed(ep);
    has_moved |= post_slice(ep);
    if (!ep->unflushed || ep->flushing)
        return has_moved;
    start_flush(ep);
    end_flushed(ep);
    return true;
}

/* Rotates `busy_eps`. */
static void serve_first(struct worker_ep *ep)
{
    struct worker *worker = ep->worker;
    while (worker->busy_eps != ep) {
        struct worker_ep *first = worker->busy_eps;
        DL_DELETE(worker->busy_eps, first); /* NOLINT(clang-analyzer-core.NullDereference): `ep` is in the list */
        DL_APPEND(worker->busy_eps, first);
    }
}

/*
 * UCX runs callbacks only while it is polled, so no ep but the current one can leave the list meanwhile. The next call
 * begins with the first ep that got no bounce buffer, so that the eps take turns at those.
 */
bool rma_advance_all(struct worker *worker)
{
    bool has_moved = false;
    struct worker_ep *ep, *next, *starved = NULL;
    DL_FOREACH_SAFE(worker->busy_eps, ep, next) {
        has_moved |= rma_advance(ep);
        if (!starved && ep->posting && ep->bounce_buffers == 0 && worker->bounce.free_count == 0)
            starved = ep;
    }
    if (starved)
        serve_first(starved);
    return has_moved;
}
