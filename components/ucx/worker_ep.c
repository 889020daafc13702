/* The eps of the pool's workers: creating one at a worker's first request for a peer, and closing them all. */
#include "rma.h"
#include "ucx.h"

#include <stdlib.h>

/* A forced close does not wait for the peer, but the worker must be polled a few times to complete it. */
enum { POLLS_PER_CLOSE = 8, LONGEST_CLOSE_MS = 3000 };

void worker_ep_fail(struct worker_ep *ep, ucs_status_t error)
{
    if (ep->error != UCS_OK)
        return;
    ep->error = error;
    atomic_compare_exchange_strong(&ep->endpoint->workers.error, &(ucs_status_t){UCS_OK}, error);
    ep->worker->pool->module->workers.has_failed_ep = true;
}

static void handle_ep_error(void *ep, ucp_ep_h handle, ucs_status_t error)
{
    (void)handle;
    worker_ep_fail(ep, error);
}

struct worker_ep *worker_ep_get_or_create(struct worker *worker, struct endpoint *endpoint)
{
    struct worker_ep *ep = ptr_array_get(&worker->eps, endpoint_index(endpoint));
    if (ep || check_room_for_ep() != MCAX_OK)
        return ep;
    if (!ptr_array_set(&worker->eps, endpoint_index(endpoint), NULL) || !(ep = malloc(sizeof *ep))) {
        mcax_fail(MCAX_NO_RESOURCE, "out of memory for a UCX endpoint");
        return NULL;
    }
    *ep = (struct worker_ep){.worker = worker, .endpoint = endpoint};
    const ucs_status_t result =
        ucx_create_ep(worker->handle, endpoint->their_address, (ucp_err_handler_t){handle_ep_error, ep}, &ep->handle);
    if (ucx_check(result, "UCX cannot create an endpoint") != MCAX_OK) {
        free(ep);
        return NULL;
    }
    count_created(worker->pool, COUNT_EPS);
    return worker->eps.items[endpoint_index(endpoint)] = ep;
}

/* ---- Closing ---- */

/*
 * UCX wants an ep's rkeys destroyed before the ep. Operations in flight still refer to theirs, though, and only the
 * close ends those. So in that case the rkeys follow as soon as they have.
 */
static void begin_close(struct worker_ep *ep)
{
    if (ep->error == UCS_OK)
        ep->error = UCS_ERR_CANCELED;
    if (ep->ops == 0)
        records_destroy(ep);
    ep->close_request = ucx_close_ep(ep->handle);
    ep->handle = NULL;
    ep->close_deadline = monotonic_ms() + LONGEST_CLOSE_MS;
}

/* Puts and gets are waited for without limit, since UCX may still use their buffers. */
static bool is_closed(const struct worker_ep *ep)
{
    return ep->requests == 0 && (!ep->close_request || ucp.request_check_status(ep->close_request) != UCS_INPROGRESS ||
                                 monotonic_ms() >= ep->close_deadline);
}

static void free_ep(struct worker_ep *ep)
{
    records_destroy(ep);
    if (ep->close_request)
        ucp.request_free(ep->close_request);
    ep->worker->eps.items[endpoint_index(ep->endpoint)] = NULL;
    update_counter(ep->worker->pool, COUNT_EPS, -1);
    free(ep);
}

/*
 * Returns whether the worker has no ep to this peer any more. If it never had one, it gets one now. Otherwise UCX would
 * pair the peer's reverse ep, which is about to be closed, with the worker's ep of a later connection.
 */
static bool close_ep(struct worker *worker, struct endpoint *endpoint)
{
    pthread_mutex_lock(&worker->mutex);
    worker_take_inbox(worker);
    struct worker_ep *ep = has_reverse_eps(endpoint) ? worker_ep_get_or_create(worker, endpoint)
                                                     : ptr_array_get(&worker->eps, endpoint_index(endpoint));
    if (ep && ep->handle)
        begin_close(ep);
    for (int polls = 0; ep && polls < POLLS_PER_CLOSE; polls++) {
        ucp.worker_progress(worker->handle);
        rma_advance(ep);
        if (is_closed(ep)) {
            free_ep(ep);
            ep = NULL;
        }
    }
    worker_unlock(worker, WORKER_MOVING);
    if (!ep)
        worker->served.items[endpoint_index(endpoint)] = NULL;
    return !ep;
}

static void decline_early_requests(struct worker *worker, const struct endpoint *endpoint)
{
    struct rma_request *request, *next;
    DL_FOREACH_SAFE(worker->early, request, next) {
        if (request->endpoint == endpoint) {
            DL_DELETE(worker->early, request); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
            rma_request_complete(request, MCAX_UNSUPPORTED);
        }
    }
}

bool workers_close_eps(struct endpoint *endpoint)
{
    struct module *module = endpoint->pool->module;
    endpoint->workers.is_closing = true;
    reverse_eps_close(endpoint);
    bool is_done = true;
    for (struct worker *worker = module->workers.first; worker; worker = worker->next) {
        if (worker->pool != endpoint->pool)
            continue;
        if (worker->started_for) {
            decline_early_requests(worker, endpoint);
            is_done &= worker->started_for != endpoint;
        } else if (ptr_array_get(&worker->served, endpoint_index(endpoint))) {
            is_done &= close_ep(worker, endpoint);
            mcax_btl_need_progress(endpoint->peer);
        }
    }
    workers_collect(module);
    return is_done;
}
