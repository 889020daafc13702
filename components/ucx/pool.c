/* Assigning workers to threads, and creating and destroying them. pool.h explains the whole. */
#include "rma.h"
#include "ucx.h"

#include <stdlib.h>
#include <sys/epoll.h>

enum { TRIMS_AFTER_USE = 3, PAUSE_AFTER_FAILED_START_MS = 1000 };

void workers_log_decline(struct module *module)
{
    const bool has_warned = atomic_exchange(&module->workers.has_warned, true);
    mcax_log(module->instance, has_warned ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "a put or get goes in messages instead of by RDMA: %s", mcax_last_error());
}

/* ---- The structs ---- */

void workers_open(struct module *module)
{
    static _Atomic uint64_t newest_serial;
    module->workers.serial = ++newest_serial;
}

void workers_close(struct module *module)
{
    for (struct worker *worker = module->workers.first, *next; worker; worker = next) {
        next = worker->next;
        pthread_mutex_destroy(&worker->mutex);
        free(worker);
    }
}

/* NULL when out of memory. Each has its own cache lines, since a different thread writes each. */
static struct worker *find_or_add_vacant(struct module *module)
{
    enum { CACHE_LINE = 128 };
    _Atomic(struct worker *) *link = &module->workers.first;
    unsigned number = 0;
    for (; *link; link = &(*link)->next, number++)
        if (!(*link)->pool)
            return *link;
    struct worker *worker = aligned_alloc(CACHE_LINE, (sizeof *worker / CACHE_LINE + 1) * CACHE_LINE);
    if (!worker)
        return NULL;
    *worker = (struct worker){.bit = (worker_set_t)1 << number % 64, .mutex = PTHREAD_MUTEX_INITIALIZER};
    *link = worker;
    return worker;
}

/* ---- Lanes ---- */

/* Lane 0 is the core's own, and counts as no thread. */
static void count_lane(struct worker *worker, size_t lane, int change)
{
    if (lane == 0)
        return;
    const bool was_idle = worker->lanes == 0;
    worker->lanes += change;
    update_counter(worker->pool, COUNT_IDLE_WORKERS, (worker->lanes == 0) - was_idle);
}

/* Takes away the worker of each thread that has exited. With `leaving`, it takes away that worker from all instead. */
static void retire_lanes(struct pool *pool, const struct worker *leaving)
{
    struct ptr_array *by_lane = &pool->workers.by_lane;
    for (size_t lane = 0; lane < by_lane->capacity; lane++) {
        struct worker *worker = by_lane->items[lane];
        if (worker && (leaving ? worker == leaving : !mcax_btl_lane_is_live((unsigned)lane))) {
            count_lane(worker, lane, -1);
            by_lane->items[lane] = NULL;
        }
    }
}

/* A worker that has started, or else NULL, with as few threads as any. `may_be_starting` admits the others too. */
static struct worker *find_least_used(const struct pool *pool, bool may_be_starting)
{
    struct worker *best = NULL;
    for (struct worker *worker = pool->module->workers.first; worker; worker = worker->next)
        if (worker->pool == pool && (may_be_starting || !worker->started_for) && (!best || worker->lanes < best->lanes))
            best = worker;
    return best;
}

static void vacate(struct worker *worker)
{
    retire_lanes(worker->pool, worker);
    update_counter(worker->pool, COUNT_IDLE_WORKERS, -1);
    ptr_array_destroy(&worker->served);
    worker->pool->workers.count--;
    worker->pool = NULL;
}

/* ---- Creating a worker, in a job ---- */

/* The descriptor is added with no events, so it wakes nobody until the worker is armed. */
static mcax_status_t watch_worker(struct worker *worker, ucp_worker_h handle)
{
    mcax_status_t status =
        ucx_check(ucp.worker_get_efd(handle, &worker->fd), "cannot get a UCX worker's event descriptor");
    if (status == MCAX_OK && epoll_ctl(worker->pool->module->epoll_fd, EPOLL_CTL_ADD, worker->fd,
                                       &(struct epoll_event){.data.ptr = worker}) < 0)
        return mcax_fail_errno("cannot watch a UCX worker's event descriptor");
    return status;
}

/* No other thread uses the worker's own fields until `handle` is set. A failure leaves that NULL. */
static void create_ucx_worker(mcax_job_t *job)
{
    struct worker *worker = ucs_container_of(job, struct worker, job);
    const struct pool *pool = worker->pool;
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h handle;
    if (bounce_pool_create(&worker->bounce, pool->context) != MCAX_OK)
        return;
    if (ucx_check(ucp.worker_create(pool->context, &params, &handle), "cannot create a UCX worker") != MCAX_OK)
        goto destroy_bounce_pool;
    if (watch_worker(worker, handle) != MCAX_OK ||
        ucx_check(ucp.worker_get_address(handle, &worker->address, &worker->address_size),
                  "cannot get a UCX worker's address") != MCAX_OK)
        goto destroy_handle;
    pthread_mutex_lock(&worker->mutex);
    worker->handle = handle;
    worker->is_armed = false;
    pthread_mutex_unlock(&worker->mutex);
    return;

destroy_handle:
    ucp.worker_destroy(handle);
destroy_bounce_pool:
    bounce_pool_destroy(&worker->bounce, pool->context);
}

static void pause_new_workers(struct pool *pool)
{
    pool->workers.no_new_worker_until = monotonic_ms() + PAUSE_AFTER_FAILED_START_MS;
    if (find_least_used(pool, true))
        mcax_log(pool->module->instance, MCAX_LOG_INFO, "threads share a UCX worker: %s", mcax_last_error());
    else
        workers_log_decline(pool->module);
}

/* If the worker could not be created, its requests go to another, or else back to the core. */
static void finish_start(mcax_job_t *job)
{
    struct worker *worker = ucs_container_of(job, struct worker, job);
    struct pool *pool = worker->pool;
    struct rma_request *early = worker->early, *request, *next;
    mcax_btl_need_progress(worker->started_for->peer);
    worker->started_for = NULL;
    worker->early = NULL;
    worker->transfers = 0;
    if (worker->handle) {
        count_created(pool, COUNT_WORKERS);
    } else {
        vacate(worker);
        pause_new_workers(pool);
        worker = find_least_used(pool, true);
    }
    DL_FOREACH_SAFE(early, request, next) {
        request->worker = NULL;
        if (worker)
            worker_submit(worker, request);
        else
            rma_request_complete(request, MCAX_UNSUPPORTED);
    }
}

/* A worker allocates its buffers only when it first needs them, so this also leaves room for those of the others. */
static mcax_status_t check_room_for_worker(const struct pool *pool)
{
    mcax_status_t status = check_descriptors(descriptors_for_worker(pool));
    if (status == MCAX_OK && pool->network->has_tcp)
        status = check_local_ports();
    if (status == MCAX_OK)
        status = check_room_to_pin(pool->config, pool->network->verbs_resources);
    return status == MCAX_OK ? check_address_space(MIB_FOR_WORKER * (pool->workers.count + 1)) : status;
}

/* The endpoint cannot finish closing while the job runs, which keeps the pool alive. Returns NULL on failure. */
static struct worker *start_worker(struct endpoint *endpoint)
{
    struct pool *pool = endpoint->pool;
    struct worker *worker = find_or_add_vacant(pool->module);
    mcax_status_t status = worker ? check_room_for_worker(pool) : mcax_fail_errno("cannot create a UCX worker");
    if (worker && status == MCAX_OK) {
        worker->pool = pool;
        worker->job = (mcax_job_t){.run = create_ucx_worker, .finish = finish_start};
        status = mcax_btl_offload(endpoint->peer, &worker->job);
        worker->pool = status == MCAX_OK ? pool : NULL;
    }
    if (!worker || status != MCAX_OK) {
        pause_new_workers(pool);
        return NULL;
    }
    worker->started_for = endpoint;
    pool->workers.count++;
    update_counter(pool, COUNT_IDLE_WORKERS, 1);
    return worker;
}

/* ---- Assigning ---- */

/* A thread gets an idle worker, else a new one, else the one with the fewest threads. */
static struct worker *assign_worker(struct endpoint *endpoint, unsigned lane)
{
    struct pool *pool = endpoint->pool;
    retire_lanes(pool, NULL);
    struct worker *worker = find_least_used(pool, true);
    if ((!worker || (worker->lanes > 0 && lane != 0)) && pool->workers.count < (size_t)pool->config->max_workers &&
        monotonic_ms() >= pool->workers.no_new_worker_until)
        worker = start_worker(endpoint) ?: worker;
    if (worker && ptr_array_set(&pool->workers.by_lane, lane, worker))
        count_lane(worker, lane, 1);
    return worker;
}

/*
 * The btl is not told when a thread exits, so ucx_trim_idle has to look. It does that only for a while after a
 * transfer, so that an idle context sleeps.
 */
struct worker *worker_for_lane(struct endpoint *endpoint, unsigned lane)
{
    endpoint->workers.trims_left = TRIMS_AFTER_USE;
    mcax_btl_tidy_later(endpoint->peer);
    return ptr_array_get(&endpoint->pool->workers.by_lane, lane) ?: assign_worker(endpoint, lane);
}

void worker_submit(struct worker *worker, struct rma_request *request)
{
    struct endpoint *endpoint = request->endpoint;
    request->worker = worker;
    worker->transfers++;
    if (worker->started_for) {
        DL_APPEND(worker->early, request);
        return;
    }
    if (!ptr_array_get(&worker->served, endpoint_index(endpoint))) {
        if (!ptr_array_set(&worker->served, endpoint_index(endpoint), endpoint)) {
            rma_request_complete(request, MCAX_UNSUPPORTED);
            return;
        }
        reverse_ep_request(endpoint, worker);
    }
    worker->may_have_records = true;
    if (request->transfer->lane == mcax_btl_own_lane())
        worker_attend(worker);
    rma_requests_push(&worker->inbox, request, request);
}

/* ---- Giving things back ---- */

static void drop_all_records(struct worker *worker)
{
    worker->may_have_records = false;
    pthread_mutex_lock(&worker->mutex);
    for (size_t i = 0; i < worker->eps.capacity; i++)
        if (worker->eps.items[i])
            records_destroy(worker->eps.items[i]);
    pthread_mutex_unlock(&worker->mutex);
}

/*
 * It also asks for polls where no event may come: UCX promises none when it gives up the requests of a closed ep, and a
 * request may wait for bounce buffers that never come back.
 */
bool ucx_trim_idle(void *opaque)
{
    struct endpoint *endpoint = opaque;
    struct pool *pool = endpoint->pool;
    const bool has_transfers = endpoint->workers.transfers > 0;
    retire_lanes(pool, NULL);
    for (struct worker *worker = pool->module->workers.first; worker; worker = worker->next) {
        if (worker->pool != pool)
            continue;
        if (has_transfers && (endpoint->workers.is_closing || worker->starved_at != 0))
            mcax_btl_need_progress(endpoint->peer);
        if (worker->lanes == 0 && worker->transfers == 0 && worker->may_have_records)
            drop_all_records(worker);
    }
    endpoint->workers.trims_left -= endpoint->workers.trims_left > 0;
    return has_transfers || endpoint->workers.trims_left > 0;
}

/* With no peer it has no ep, record or request. A thread may still be driving it, though, until the mutex is taken. */
static void destroy_ucx_worker(struct worker *worker)
{
    pthread_mutex_lock(&worker->mutex);
    epoll_ctl(worker->pool->module->epoll_fd, EPOLL_CTL_DEL, worker->fd, NULL);
    ucp.worker_release_address(worker->handle, worker->address);
    ucp.worker_destroy(worker->handle);
    worker->handle = NULL;
    worker->has_withdrawn = false;
    bounce_pool_destroy(&worker->bounce, worker->pool->context);
    rma_ops_destroy(worker);
    ptr_array_destroy(&worker->eps);
    ptr_array_destroy(&worker->records);
    worker_unlock(worker, WORKER_IDLE);
    update_counter(worker->pool, COUNT_WORKERS, -1);
}

void workers_destroy(struct pool *pool)
{
    for (struct worker *worker = pool->module->workers.first; worker; worker = worker->next) {
        if (worker->pool == pool) {
            destroy_ucx_worker(worker);
            vacate(worker);
        }
    }
    ptr_array_destroy(&pool->workers.by_lane);
    id_table_destroy(&pool->workers.remotes);
}
