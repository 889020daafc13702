/* The worker pool: creating workers, assigning them to lanes, creating and closing eps, and progress. */
#include "ucx.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <time.h>

/*
 * Over TCP, each ucp_worker_progress is a system call. So a worker other than the published one, if it has nothing to
 * do, is polled only once in POLLS_PER_SWEEP calls of ucx_progress.
 */
enum { POLLS_PER_SWEEP = 256 };
/* How often one call of ucx_close_endpoint may poll for each ep, and when it stops waiting for UCX. */
enum { POLLS_PER_CLOSE = 8, CLOSE_MS = 3000 };
/* How long UCX may go on failing to allocate memory before the pool's peers are dropped; see check_memory. */
enum { SHORTAGE_MS = 1000, SHORTAGE_POLLS = 100 };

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

/* Makes this the published worker: installs the receive handler, and gets the address that peers are sent. */
static mcax_status_t publish_worker(struct pool *pool, const struct worker *worker)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = PACKET_AM_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = packet_am_handler,
        .arg = pool,
    };
    ucs_status_t result = ucp.worker_set_am_recv_handler(worker->handle, &handler);
    if (result == UCS_OK)
        result = ucp.worker_get_address(worker->handle, &pool->address, &pool->address_size);
    return ucx_check(result, "cannot set up the UCX worker that receives");
}

mcax_status_t add_published_worker(struct pool *pool)
{
    struct worker *worker = NULL;
    mcax_status_t status = add_worker(pool, &worker);
    if (status == MCAX_OK)
        status = publish_worker(pool, pool->workers);
    if (status != MCAX_OK)
        destroy_workers(pool);
    return status;
}

/* A worker allocates its buffers only when it first needs them, so this also leaves room for those of the others. */
static bool has_room_for_worker(const struct pool *pool)
{
    if (check_descriptors(descriptors_for_worker(pool)) == MCAX_OK &&
        check_address_space(MIB_FOR_WORKER * (pool->worker_count + 1)) == MCAX_OK)
        return true;
    mcax_log(pool->module->instance, MCAX_LOG_INFO, "a thread shares a UCX worker: %s", mcax_last_error());
    return false;
}

/*
 * Chooses the worker for a new lane: an idle one, else a new one, else the one with the fewest lanes. The first lane
 * thus gets the published worker, which has to be polled in any case.
 */
static struct worker *assign_worker(struct pool *pool)
{
    struct worker *best = pool->workers, *worker;
    LL_FOREACH(pool->workers, worker)
        if (worker->lanes < best->lanes)
            best = worker;
    if (best->lanes > 0 && pool->worker_count < (size_t)pool->config->max_workers && has_room_for_worker(pool))
        add_worker(pool, &best);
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
    return lane;
}

void destroy_workers(struct pool *pool)
{
    for (size_t lane_number = 0; lane_number < pool->lanes.capacity; lane_number++)
        if (pool->lanes.items[lane_number])
            retire_lane(pool, lane_number);
    if (pool->address && pool->workers)
        ucp.worker_release_address(pool->workers->handle, pool->address);
    pool->address = NULL;
    while (pool->workers) {
        struct worker *worker = pool->workers;
        pool->workers = worker->next;
        ucp.worker_destroy(worker->handle);
        pool->worker_count--;
        update_counter(pool, COUNT_WORKERS, -1);
        update_counter(pool, COUNT_IDLE_WORKERS, -1);
        free(worker);
    }
    pool->peers_since_renewal = 0;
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

mcax_status_t ep_create(struct endpoint *endpoint, struct worker *worker, struct worker_ep **created)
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

static int64_t monotonic_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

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

bool ucx_close_endpoint(void *opaque)
{
    struct endpoint *endpoint = opaque;
    if (endpoint->close_deadline == 0) {
        endpoint->close_deadline = monotonic_ms() + CLOSE_MS;
        if (endpoint->error == UCS_OK)
            endpoint->error = UCS_ERR_CANCELED;
        endpoint->is_reported = true;
        packets_retry(endpoint->pool); /* with the error set, this fails the sends that were never posted */
    }
    bool are_all_closed = true;
    for (struct worker_ep *ep = endpoint->eps; ep; ep = ep->next) {
        if (!is_ep_closed(ep))
            advance_ep_close(ep);
        are_all_closed &= is_ep_closed(ep);
    }
    return are_all_closed || monotonic_ms() >= endpoint->close_deadline;
}

/* ---- Progress ---- */

/*
 * When UCX's TCP transport cannot allocate a buffer, it leaves the data in the socket and tries again in every poll,
 * and reports that only in its log. errno shows it too. A buffer may yet come free, but if the shortage lasts, the
 * pool's connections are failed, since there is no telling which of them waits.
 */
static void check_memory(struct pool *pool, struct worker *worker)
{
    int64_t now = monotonic_ms();
    if (worker->short_polls++ == 0)
        worker->short_since = now;
    if (worker->short_polls < SHORTAGE_POLLS || now - worker->short_since < SHORTAGE_MS)
        return;
    worker->short_polls = 0;
    for (size_t i = 0; i < pool->endpoints.used; i++)
        endpoint_set_error(pool->endpoints.array.items[i], UCS_ERR_NO_MEMORY);
}

static bool progress_worker(struct pool *pool, struct worker *worker)
{
    errno = 0;
    bool made_progress = ucp.worker_progress(worker->handle) != 0;
    if (errno == ENOMEM)
        check_memory(pool, worker);
    else
        worker->short_polls = 0;
    worker->extra_polls = made_progress ? EXTRA_POLLS : worker->extra_polls - (worker->extra_polls > 0);
    return made_progress;
}

static bool progress_pool(struct pool *pool, bool is_sweep)
{
    bool made_progress = progress_worker(pool, pool->workers);
    for (struct worker *worker = pool->workers->next; worker; worker = worker->next)
        if (worker->pending > 0 || worker->extra_polls > 0 || is_sweep)
            made_progress |= progress_worker(pool, worker);
    if (pool->backlogged)
        made_progress |= packets_retry(pool);
    if (pool->active_rma)
        made_progress |= rma_progress(pool);
    if (pool->has_unreported_error && !made_progress) {
        endpoints_report_errors(pool);
        made_progress = true;
    }
    return made_progress;
}

bool ucx_progress(void *opaque)
{
    struct module *module = opaque;
    bool is_sweep = ++module->polls % POLLS_PER_SWEEP == 0, made_progress = false;
    for (struct pool *pool = module->pools; pool; pool = pool->next)
        if (pool_has_peers(pool) || is_sweep)
            made_progress |= progress_pool(pool, is_sweep);
    return made_progress;
}

/* Progresses each worker once more and arms it. Returns false if any work turns up. */
static bool arm_pool(struct pool *pool)
{
    bool is_busy = pool->has_unreported_error;
    for (struct worker *worker = pool->workers; worker; worker = worker->next) {
        if (progress_worker(pool, worker) || ucp.worker_arm(worker->handle) != UCS_OK) {
            worker->extra_polls = EXTRA_POLLS;
            is_busy = true;
        }
    }
    return !(is_busy || packets_retry(pool) || pool->has_unreported_error || (pool->active_rma && rma_progress(pool)));
}

mcax_status_t ucx_arm(void *opaque, mcax_btl_wake_t wake, int *fd)
{
    (void)wake;
    struct module *module = opaque;
    bool is_armed = true;
    *fd = module->epoll_fd;
    for (struct pool *pool = module->pools; pool; pool = pool->next)
        is_armed &= arm_pool(pool);
    return is_armed ? MCAX_OK : MCAX_BUSY;
}
