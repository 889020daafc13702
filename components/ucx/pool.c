/* The workers for puts and gets: creating them, assigning them to lanes, creating and closing eps, and progress. */
#include "ucx.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* How often one call of workers_close_eps may poll for each ep. */
enum { POLLS_PER_CLOSE = 8 };

/* ---- Workers ---- */

/*
 * Creating the first worker starts UCX's async thread. Signals are blocked meanwhile, so that this thread inherits a
 * full mask and never receives the application's signals.
 */
static ucs_status_t create_worker(const struct pool *pool, ucp_worker_h *handle)
{
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    ucs_status_t result = ucp.worker_create(pool->context, &params, handle);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return result;
}

static mcax_status_t watch_worker(const struct pool *pool, struct worker *worker)
{
    int fd;
    mcax_status_t status =
        ucx_check(ucp.worker_get_efd(worker->handle, &fd), "cannot get a UCX worker's event descriptor");
    if (status == MCAX_OK &&
        epoll_ctl(pool->module->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) < 0)
        return mcax_fail_errno("cannot watch a UCX worker's event descriptor");
    return status;
}

static mcax_status_t add_worker(struct pool *pool, struct worker **added)
{
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker)
        return mcax_fail_errno("cannot create a UCX worker");
    mcax_status_t status = ucx_check(create_worker(pool, &worker->handle), "cannot create a UCX worker");
    if (status != MCAX_OK)
        goto free_worker;
    status = watch_worker(pool, worker);
    if (status != MCAX_OK)
        goto destroy_handle;
    LL_APPEND(pool->workers, worker);
    pool->worker_count++;
    count_created(pool, COUNT_WORKERS);
    update_counter(pool, COUNT_IDLE_WORKERS, 1);
    *added = worker;
    return MCAX_OK;

destroy_handle:
    ucp.worker_destroy(worker->handle);
free_worker:
    free(worker);
    return status;
}

/* A worker allocates its buffers only when it first needs them, so this also leaves room for those of the others. */
static bool has_room_for_worker(const struct pool *pool)
{
    if (check_descriptors(descriptors_for_worker(pool)) == MCAX_OK &&
        check_address_space(MIB_FOR_WORKER * (pool->worker_count + 2)) == MCAX_OK)
        return true;
    mcax_log(pool->module->instance, MCAX_LOG_INFO, "a thread shares a UCX worker: %s", mcax_last_error());
    return false;
}

/* Chooses the worker for a new lane: an idle one, else a new one, else the one with the fewest lanes, or NULL. */
static struct worker *assign_worker(struct pool *pool)
{
    struct worker *best = pool->workers, *worker;
    LL_FOREACH(pool->workers, worker)
        if (worker->lanes < best->lanes)
            best = worker;
    if ((!best || best->lanes > 0) && pool->worker_count < (size_t)pool->config->max_workers &&
        has_room_for_worker(pool))
        add_worker(pool, &best);
    if (best)
        update_counter(pool, COUNT_IDLE_WORKERS, -(best->lanes++ == 0));
    return best;
}

/* ---- Lanes ---- */

static void retire_lane(struct pool *pool, size_t lane_number)
{
    struct lane *lane = pool->lanes.items[lane_number];
    lane_drop_rkey_entries(lane);
    update_counter(pool, COUNT_IDLE_WORKERS, --lane->worker->lanes == 0);
    pool->lanes.items[lane_number] = NULL;
    free((void *)lane->rkey_entries.items);
    free(lane);
}

void retire_exited_lanes(struct pool *pool)
{
    for (size_t lane_number = 0; lane_number < pool->lanes.capacity; lane_number++)
        if (pool->lanes.items[lane_number] && !mcax_btl_lane_is_live((unsigned)lane_number))
            retire_lane(pool, lane_number);
}

struct lane *lane_get_or_create(struct pool *pool, unsigned lane_number)
{
    struct lane *lane = ptr_array_get(&pool->lanes, lane_number);
    if (lane)
        return lane;
    retire_exited_lanes(pool);
    lane = calloc(1, sizeof *lane);
    if (!lane || !ptr_array_set(&pool->lanes, lane_number, lane)) {
        free(lane);
        mcax_fail(MCAX_NO_RESOURCE, "out of memory while assigning a UCX worker to a thread");
        return NULL;
    }
    lane->worker = assign_worker(pool);
    if (lane->worker)
        return lane;
    pool->lanes.items[lane_number] = NULL;
    free(lane);
    return NULL;
}

void destroy_workers(struct pool *pool)
{
    for (size_t lane_number = 0; lane_number < pool->lanes.capacity; lane_number++)
        if (pool->lanes.items[lane_number])
            retire_lane(pool, lane_number);
    while (pool->workers) {
        struct worker *worker = pool->workers;
        pool->workers = worker->next;
        ucp.worker_destroy(worker->handle);
        pool->worker_count--;
        update_counter(pool, COUNT_WORKERS, -1);
        update_counter(pool, COUNT_IDLE_WORKERS, -1);
        free(worker);
    }
}

/* ---- Eps ---- */

mcax_status_t check_room_for_ep(void)
{
    mcax_status_t status = check_descriptors(DESCRIPTORS_TO_CONNECT);
    return status == MCAX_OK ? check_address_space(MIB_FOR_PEER) : status;
}

static void ep_error_handler(void *arg, ucp_ep_h handle, ucs_status_t error)
{
    (void)handle;
    endpoint_set_error(((struct worker_ep *)arg)->endpoint, error);
}

static mcax_status_t ep_create(struct endpoint *endpoint, struct worker *worker, struct worker_ep **created)
{
    struct worker_ep *ep = malloc(sizeof *ep);
    if (!ep)
        return mcax_fail_errno("cannot create a UCX endpoint");
    *ep = (struct worker_ep){.endpoint = endpoint, .worker = worker, .references = 1};
    const ucp_ep_params_t params = {
        .field_mask =
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = endpoint->their_address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {ep_error_handler, ep},
    };
    mcax_status_t status =
        ucx_check(ucp.ep_create(worker->handle, &params, &ep->handle), "UCX cannot create an endpoint");
    if (status != MCAX_OK) {
        free(ep);
        return status;
    }
    LL_PREPEND(endpoint->eps, ep);
    worker->extra_polls = EXTRA_POLLS;
    count_created(endpoint->pool, COUNT_EPS);
    mcax_btl_need_progress(endpoint->peer);
    *created = ep;
    return MCAX_OK;
}

struct worker_ep *ep_get_or_create(struct endpoint *endpoint, struct worker *worker)
{
    struct worker_ep *ep;
    LL_SEARCH_SCALAR(endpoint->eps, ep, worker, worker);
    if (!ep && check_room_for_ep() == MCAX_OK)
        ep_create(endpoint, worker, &ep);
    return ep;
}

void ep_release(struct worker_ep *ep)
{
    if (--ep->references == 0)
        free(ep);
}

/* ---- Closing eps ---- */

static bool is_ep_closed(const struct worker_ep *ep)
{
    return !ep->handle && ep->requests == 0 &&
           (!ep->close_request || ucp.request_check_status(ep->close_request) != UCS_INPROGRESS);
}

/* A forced close does not wait for the peer, but the worker must be progressed a few times to complete it. */
static void advance_ep_close(struct worker_ep *ep)
{
    if (ep->handle) {
        const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
        ucp_ep_h handle = ep->handle;
        ep->handle = NULL;
        ucs_status_ptr_t request = ucp.ep_close_nbx(handle, &force);
        ep->close_request = UCS_PTR_IS_PTR(request) ? request : NULL;
    }
    int polls = 0;
    do
        ucp.worker_progress(ep->worker->handle);
    while (++polls < POLLS_PER_CLOSE && !is_ep_closed(ep));

    /* Those polls may have consumed the worker's event, and completed operations that rma_progress must follow up. */
    ep->worker->extra_polls = EXTRA_POLLS;
    mcax_btl_need_progress(ep->endpoint->peer);
}

bool workers_close_eps(struct endpoint *endpoint)
{
    bool are_all_closed = true;
    for (struct worker_ep *ep = endpoint->eps; ep; ep = ep->next) {
        if (!is_ep_closed(ep))
            advance_ep_close(ep);
        are_all_closed &= is_ep_closed(ep);
    }
    return are_all_closed;
}

void workers_release_eps(struct endpoint *endpoint)
{
    struct worker_ep *ep, *next;
    LL_FOREACH_SAFE(endpoint->eps, ep, next) {
        if (ep->close_request)
            ucp.request_free(ep->close_request);
        update_counter(endpoint->pool, COUNT_EPS, -1);
        ep->endpoint = NULL;
        ep_release(ep);
    }
}

/* ---- Progress ---- */

static bool progress_worker(struct worker *worker)
{
    bool made_progress = ucp.worker_progress(worker->handle) != 0;
    worker->extra_polls = made_progress ? EXTRA_POLLS : worker->extra_polls - (worker->extra_polls > 0);
    return made_progress;
}

bool workers_progress(struct pool *pool, bool is_sweep)
{
    bool made_progress = false;
    for (struct worker *worker = pool->workers; worker; worker = worker->next)
        if (worker->pending > 0 || worker->extra_polls > 0 || is_sweep)
            made_progress |= progress_worker(worker);
    if (pool->active_rma)
        made_progress |= rma_progress(pool);
    return made_progress;
}

bool workers_arm(struct pool *pool)
{
    bool is_busy = false;
    for (struct worker *worker = pool->workers; worker; worker = worker->next) {
        if (progress_worker(worker) || ucp.worker_arm(worker->handle) != UCS_OK) {
            worker->extra_polls = EXTRA_POLLS;
            is_busy = true;
        }
    }
    return !(is_busy || (pool->active_rma && rma_progress(pool)));
}
