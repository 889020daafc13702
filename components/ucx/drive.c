/* Which thread drives which worker, handing ended requests back to the core, and arming the workers for a sleep. */
#include "rma.h"
#include "ucx.h"

#include <sys/epoll.h>

/* A worker's own thread comes back within this time unless it has left mcax, gone to sleep or lost its core. */
enum { ATTENDANCE_NS = 20000 };
/* A thread that has requests of its own looks at the other workers only this often, since their threads write them. */
enum { DRIVES_PER_LOOK_AROUND = 8 };
/* An idle worker has UCX's own traffic to handle. Arming shows that, but a context that always spins never arms. */
enum { COLLECTIONS_PER_SWEEP = 1 << 14 };

/*
 * The worker to which this thread last gave a request of its own. It is only ever used after its module's serial has
 * matched, so it may outlive that module.
 */
static _Thread_local struct {
    uint64_t serial;
    struct worker *worker;
    bool has_submitted; /* since it last drove that worker */
    unsigned drives;
} own;

void worker_attend(struct worker *worker)
{
    own.serial = worker->pool->module->workers.serial;
    own.worker = worker;
    own.has_submitted = true;
    atomic_store_explicit(&worker->attended_at, monotonic_ns(), memory_order_relaxed);
}

/* A withdrawal counts as something in the inbox. */
static bool has_inbox(const struct worker *worker)
{
    return atomic_load_explicit(&worker->inbox, memory_order_relaxed) != NULL ||
           atomic_load_explicit(&worker->has_withdrawn, memory_order_relaxed);
}

static bool has_work(const struct worker *worker)
{
    return has_inbox(worker) || atomic_load_explicit(&worker->activity, memory_order_relaxed) != WORKER_IDLE;
}

/* Asks the next thread that drives to take this worker, whoever its own thread is. */
static void request_drive(struct worker *worker)
{
    atomic_store_explicit(&worker->attended_at, 0, memory_order_relaxed);
    atomic_store_explicit(&worker->activity, WORKER_MOVING, memory_order_relaxed);
}

/* ---- Driving, without the context's lock ---- */

/* The flag is read first, so that the request which it stands for is no longer in the inbox when it is looked for. */
void worker_take_inbox(struct worker *worker)
{
    const bool has_withdrawn = worker->has_withdrawn && atomic_exchange(&worker->has_withdrawn, false);
    for (struct rma_request *request = rma_requests_take(&worker->inbox), *next; request; request = next) {
        next = request->next;
        rma_request_start(request);
    }
    if (has_withdrawn)
        rma_stop_withdrawn(worker);
}

static void count_posted(struct worker *worker)
{
    update_counter(worker->pool, COUNT_RMA_OPS, worker->posted.ops);
    update_counter(worker->pool, COUNT_RMA_BYTES, worker->posted.bytes);
    update_counter(worker->pool, COUNT_BOUNCED_BYTES, worker->posted.bounced_bytes);
    worker->posted.ops = worker->posted.bytes = worker->posted.bounced_bytes = 0;
}

/*
 * Requests are handed back only here, after UCX has returned from their callbacks. The core may then destroy their
 * rkeys and registrations at once.
 */
void worker_unlock(struct worker *worker, enum activity activity)
{
    struct rma_request *newest = worker->ended, *oldest = newest;
    worker->ended = NULL;
    if (worker->posted.ops > 0)
        count_posted(worker);
    atomic_store_explicit(&worker->activity, activity, memory_order_relaxed);
    if (newest) {
        while (oldest->next)
            oldest = oldest->next;
        rma_requests_push(&worker->pool->module->workers.ended, newest, oldest);
    }
    pthread_mutex_unlock(&worker->mutex);
}

/* New requests are posted before the poll, and whatever the poll has made room for after it. Releases the mutex. */
static bool drive_locked(struct worker *worker)
{
    if (!worker->handle) {
        worker_unlock(worker, WORKER_IDLE);
        return false;
    }
    worker->is_armed = false;
    bool has_moved = has_inbox(worker);
    if (has_moved) {
        worker_take_inbox(worker);
        rma_advance_all(worker);
    }
    has_moved |= ucp.worker_progress(worker->handle) != 0;
    has_moved |= rma_advance_all(worker);
    has_moved |= worker->ended != NULL;
    worker_unlock(worker, has_moved ? WORKER_MOVING : worker->busy_eps ? WORKER_WAITING : WORKER_IDLE);
    return has_moved;
}

/*
 * A thread waits for the mutex only to see its own requests posted, whether by itself or by a thread that has taken
 * them from the inbox. For a poll, the thread that holds it will do.
 */
static bool drive_own(struct worker *worker)
{
    if ((own.has_submitted ? pthread_mutex_lock(&worker->mutex) : pthread_mutex_trylock(&worker->mutex)) != 0)
        return false;
    own.has_submitted = false;
    const bool has_moved = drive_locked(worker);
    atomic_store_explicit(&worker->attended_at, monotonic_ns(), memory_order_relaxed);
    return has_moved;
}

static bool drive_unattended(const struct module *module, const struct worker *except)
{
    bool has_moved = false;
    for (struct worker *worker = module->workers.first; worker; worker = worker->next)
        if (worker != except && has_work(worker) &&
            monotonic_ns() - atomic_load_explicit(&worker->attended_at, memory_order_relaxed) >= ATTENDANCE_NS &&
            pthread_mutex_trylock(&worker->mutex) == 0)
            has_moved |= drive_locked(worker);
    return has_moved;
}

bool ucx_drive(void *opaque)
{
    const struct module *module = opaque;
    struct worker *worker = own.serial == module->workers.serial ? own.worker : NULL;
    if (!worker || !(own.has_submitted || has_work(worker)))
        return drive_unattended(module, NULL);
    const bool has_moved = drive_own(worker);
    return (++own.drives % DRIVES_PER_LOOK_AROUND == 0 && drive_unattended(module, worker)) || has_moved;
}

/* ---- With the context's lock ---- */

static void record_failed_eps(const struct module *module)
{
    for (const struct pool *pool = module->pools; pool; pool = pool->next) {
        for (size_t i = 0; i < pool->endpoints.used; i++) {
            struct endpoint *endpoint = pool->endpoints.array.items[i];
            if (endpoint && endpoint->workers.error != UCS_OK)
                endpoint_set_error(endpoint, endpoint->workers.error);
        }
    }
}

static bool has_news(const struct module_workers *workers)
{
    return atomic_load_explicit(&workers->ended, memory_order_relaxed) ||
           atomic_load_explicit(&workers->has_failed_ep, memory_order_relaxed);
}

void workers_sweep(const struct module *module)
{
    for (struct worker *worker = module->workers.first; worker; worker = worker->next)
        if (worker->pool && !has_work(worker))
            request_drive(worker);
}

/* An ep's failure is flagged before its requests are handed back, so it is read after they have been taken. */
bool workers_collect(struct module *module)
{
    struct module_workers *workers = &module->workers;
    if (++workers->collections % COLLECTIONS_PER_SWEEP == 0)
        workers_sweep(module);
    if (!has_news(workers))
        return false;

    struct rma_request *request = rma_requests_take(&workers->ended);
    if (workers->has_failed_ep && atomic_exchange(&workers->has_failed_ep, false))
        record_failed_eps(module);
    for (struct rma_request *next; request; request = next) {
        next = request->next;
        rma_request_complete(request, request->status);
    }
    return true;
}

/* A worker that another thread is driving is passed over, as btl.h allows. Its descriptor is watched for one event. */
static bool arm_worker(const struct module *module, struct worker *worker)
{
    if (pthread_mutex_trylock(&worker->mutex) != 0)
        return true;
    if (!worker->is_armed && !has_inbox(worker) && worker->activity != WORKER_MOVING) {
        struct epoll_event once = {EPOLLIN | EPOLLONESHOT, {.ptr = worker}};
        /* A verbs completion queue raises no event for what came between the last poll and the arming. */
        worker->is_armed = ucp.worker_arm(worker->handle) == UCS_OK && ucp.worker_progress(worker->handle) == 0 &&
                           epoll_ctl(module->epoll_fd, EPOLL_CTL_MOD, worker->fd, &once) == 0;
    }
    const bool may_sleep = worker->is_armed && !has_inbox(worker) && worker->activity != WORKER_MOVING;
    if (!may_sleep && !has_inbox(worker))
        request_drive(worker);
    pthread_mutex_unlock(&worker->mutex);
    return may_sleep;
}

/*
 * Finds the workers whose descriptor has fired since they were armed. Only arming consumes those events: until then
 * they keep the module's descriptor readable, for any thread that sleeps on it.
 */
static bool consume_events(const struct module *module)
{
    struct epoll_event events[16];
    bool has_event = false;
    for (int i = epoll_wait(module->epoll_fd, events, sizeof events / sizeof *events, 0); i-- > 0;) {
        if (events[i].data.ptr) /* the workers for packets have none */
            request_drive(events[i].data.ptr);
        has_event |= events[i].data.ptr != NULL;
    }
    return has_event;
}

bool workers_arm(struct module *module)
{
    if (!module->workers.first)
        return true;
    bool may_sleep = true;
    for (struct worker *worker = module->workers.first; worker; worker = worker->next)
        if (worker->pool && !worker->started_for)
            may_sleep &= arm_worker(module, worker);
    return may_sleep && !consume_events(module) && !has_news(&module->workers);
}
