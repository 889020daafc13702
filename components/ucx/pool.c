/* The UCX context, its workers, who uses which, and their routes. */
#include "ucx.h"

#include <mcax/accelerator.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

/* Each progress of a worker is a system call over TCP, so one with nothing under way gets few. */
enum { POLLS_PER_SWEEP = 256, CLOSE_SECONDS = 2 };
enum { DESCRIPTORS_TO_START = 20, DESCRIPTORS_TO_CONNECT = 3, PEERS_BEFORE_RENEWAL = 128 };

/* UCX reports a lack of descriptors as any other failure, or aborts, so we look first. */
static mcax_status_t check_descriptors(int wanted)
{
    int fds[DESCRIPTORS_TO_START], count = 0;
    while (count < wanted && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    mcax_status_t status =
        count == wanted ? MCAX_OK
                        : mcax_fail(MCAX_NO_RESOURCE, "UCX needs %d more descriptors; raise `ulimit -n`", wanted);
    while (count > 0)
        close(fds[--count]);
    return status;
}

/* ---- Workers ---- */

/* UCX's own thread, which the first worker starts, inherits a mask that leaves every signal to the application. */
static ucs_status_t create_worker(const struct module *module, ucp_worker_h *handle)
{
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    ucs_status_t result = ucp.worker_create(module->context, &params, handle);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return result;
}

static mcax_status_t watch_worker(const struct module *module, struct worker *worker)
{
    int fd;
    mcax_status_t status = ucx_check(ucp.worker_get_efd(worker->handle, &fd), "cannot sleep on a worker");
    if (status == MCAX_OK &&
        epoll_ctl(module->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) < 0)
        return mcax_fail_errno("cannot sleep on a UCX worker");
    return status;
}

static struct worker *add_worker(struct module *module)
{
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker) {
        mcax_fail_errno("cannot add a UCX worker");
        return NULL;
    }
    if (ucx_check(create_worker(module, &worker->handle), "cannot create a worker") != MCAX_OK)
        goto free_worker;
    if (watch_worker(module, worker) != MCAX_OK)
        goto destroy_handle;
    LL_APPEND(module->workers, worker);
    count_new(module, COUNT_WORKERS);
    count(module, COUNT_IDLE_WORKERS, 1);
    return worker;

destroy_handle:
    ucp.worker_destroy(worker->handle);
free_worker:
    free(worker);
    return NULL;
}

/* An idle one, else a new one, else the least used. The first thread gets the published one, which it polls anyway. */
static struct worker *take_worker(struct module *module)
{
    struct worker *best = module->workers, *worker;
    LL_FOREACH(module->workers, worker)
        if (worker->lanes < best->lanes)
            best = worker;
    if (best->lanes > 0 && module->counters[COUNT_WORKERS] < (uint64_t)module->config->max_workers &&
        check_descriptors(DESCRIPTORS_TO_START) == MCAX_OK) {
        worker = add_worker(module);
        best = worker ? worker : best;
    }
    count(module, COUNT_IDLE_WORKERS, -(best->lanes++ == 0));
    return best;
}

/* ---- Lanes ---- */

static void retire(struct module *module, size_t number)
{
    struct lane *lane = module->lanes.items[number];
    records_clean(lane);
    count(module, COUNT_IDLE_WORKERS, --lane->worker->lanes == 0);
    module->lanes.items[number] = NULL;
    free((void *)lane->records.items);
    free(lane);
}

void lanes_retire(struct module *module)
{
    for (size_t number = 0; number < module->lanes.capacity; number++)
        if (module->lanes.items[number] && !mcax_btl_lane_is_live((unsigned)number))
            retire(module, number);
}

struct lane *lane_of(struct module *module, unsigned number)
{
    struct lane *lane = slots_get(&module->lanes, number);
    if (lane)
        return lane;
    lanes_retire(module);
    lane = calloc(1, sizeof *lane);
    if (!lane || !slots_set(&module->lanes, number, lane)) {
        free(lane);
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another thread that sends");
        return NULL;
    }
    lane->worker = take_worker(module);
    return lane;
}

/* ---- Routes ---- */

static void route_failed(void *arg, ucp_ep_h handle, ucs_status_t error)
{
    (void)handle;
    endpoint_break(((struct route *)arg)->endpoint, error);
}

struct route *route_of(struct endpoint *endpoint, struct worker *worker)
{
    struct route *route;
    LL_SEARCH_SCALAR(endpoint->routes, route, worker, worker);
    if (route)
        return route;
    if (endpoint->routes && check_descriptors(DESCRIPTORS_TO_CONNECT) != MCAX_OK)
        return NULL;
    route = malloc(sizeof *route);
    if (!route) {
        mcax_fail_errno("cannot add a UCX endpoint");
        return NULL;
    }
    *route = (struct route){.endpoint = endpoint, .worker = worker, .references = 1};
    const ucp_ep_params_t params = {
        .field_mask =
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = endpoint->their_address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {route_failed, route},
    };
    if (ucx_check(ucp.ep_create(worker->handle, &params, &route->handle),
                  "cannot reach the peer; see UCX_NET_DEVICES and UCX_TLS") != MCAX_OK) {
        free(route);
        return NULL;
    }
    LL_PREPEND(endpoint->routes, route);
    worker->looks_due = LOOKS_AFTER_WORK;
    count_new(endpoint->module, COUNT_ENDPOINTS);
    mcax_btl_need_progress(endpoint->peer);
    mcax_btl_tidy_later(endpoint->peer);
    return route;
}

void route_release(struct route *route)
{
    if (--route->references == 0)
        free(route);
}

/* A forced close needs nothing of the peer, and takes a few progresses. */
static void close_route(struct route *route)
{
    const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucp_ep_h handle = route->handle;
    route->handle = NULL;
    ucs_status_ptr_t request = ucp.ep_close_nbx(handle, &force);
    for (time_t end = time(NULL) + CLOSE_SECONDS; time(NULL) <= end;) {
        ucp.worker_progress(route->worker->handle);
        if ((!UCS_PTR_IS_PTR(request) || ucp.request_check_status(request) != UCS_INPROGRESS) && route->requests == 0)
            break;
    }
    if (UCS_PTR_IS_PTR(request))
        ucp.request_free(request);
    count(route->endpoint->module, COUNT_ENDPOINTS, -1);
}

void routes_close(struct endpoint *endpoint)
{
    if (endpoint->error == UCS_OK)
        endpoint->error = UCS_ERR_CANCELED;
    endpoint->is_reported = true;
    packets_retry(endpoint->module); /* which fails those that are still ours */
    for (struct route *route = endpoint->routes; route; route = route->next)
        if (route->handle)
            close_route(route);
}

/* ---- Progress ---- */

static bool drive(struct worker *worker)
{
    bool has_moved = ucp.worker_progress(worker->handle) != 0;
    worker->looks_due = has_moved ? LOOKS_AFTER_WORK : worker->looks_due - (worker->looks_due > 0);
    return has_moved;
}

bool ucx_progress(void *opaque)
{
    struct module *module = opaque;
    bool is_sweep = ++module->polls % POLLS_PER_SWEEP == 0;
    bool has_moved = drive(module->workers);
    for (struct worker *worker = module->workers->next; worker; worker = worker->next)
        if (worker->pending > 0 || worker->looks_due > 0 || is_sweep)
            has_moved |= drive(worker);
    if (module->backlogged)
        has_moved |= packets_retry(module);
    if (module->moves)
        has_moved |= moves_advance(module);
    if (module->has_broken && !has_moved) {
        endpoints_report_broken(module);
        has_moved = true;
    }
    return has_moved;
}

mcax_status_t ucx_arm(void *opaque, mcax_btl_wake_t wake, int *fd)
{
    (void)wake;
    struct module *module = opaque;
    bool is_busy = module->has_broken;
    *fd = module->epoll_fd;
    for (struct worker *worker = module->workers; worker; worker = worker->next) {
        if (drive(worker) || ucp.worker_arm(worker->handle) != UCS_OK) {
            worker->looks_due = LOOKS_AFTER_WORK;
            is_busy = true;
        }
    }
    return is_busy || packets_retry(module) || module->has_broken || (module->moves && moves_advance(module))
               ? MCAX_BUSY
               : MCAX_OK;
}

/* ---- Starting and stopping ---- */

/* The user's variable wins. Releases differ in which of the two names they take, and pass over the other. */
static void suggest(ucp_config_t *config, const char *prefix, const char *name, const char *value)
{
    char variable[64];
    snprintf(variable, sizeof variable, "UCX_%s%s", prefix, name);
    if (getenv(variable))
        return;
    ucp.config_modify(config, variable + strlen("UCX_"), value);
    if (*prefix)
        ucp.config_modify(config, name, value);
}

static void adjust(const struct module *module, ucp_config_t *config)
{
    char segment[32];
    snprintf(segment, sizeof segment, "%zu", (size_t)LARGEST_PIECE + FRAME_ROOM);
    suggest(config, "TCP_", "TX_SEG_SIZE", segment);
    suggest(config, "TCP_", "RX_SEG_SIZE", segment);
    suggest(config, "TCP_", "CONN_NB", "y"); /* or a dial into a partition would hold the lock for minutes */
    suggest(config, "", "MAX_EAGER_RAILS", "1");

    /* A cached registration would outlive its revocation. */
    if (module->config->rma != RMA_MESSAGES) {
        suggest(config, "", "RCACHE_ENABLE", "n");
        suggest(config, "IB_", "REG_METHODS", "direct");
    }

    /* Shared memory is otherwise left out of error handling, which is as well: it cannot wake a peer in a container. */
    const char *transports = getenv("UCX_TLS");
    if (transports && *transports != '^' && !strstr(transports, "tcp") && !strstr(transports, "all"))
        suggest(config, "", "MM_ERROR_HANDLING", "y");
}

static mcax_status_t create_context(struct module *module)
{
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | (module->config->rma != RMA_MESSAGES ? UCP_FEATURE_RMA : 0),
        .mt_workers_shared = 1,
    };
    ucp_config_t *config;
    mcax_status_t status = ucx_check(ucp.config_read(NULL, NULL, &config), "cannot read the UCX_* variables");
    if (status != MCAX_OK)
        return status;
    adjust(module, config);
    ucp_context_h context;
    status = ucx_check(ucp.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context),
                       "cannot start UCX; see UCX_NET_DEVICES and UCX_TLS");
    ucp.config_release(config);
    if (status != MCAX_OK)
        return status;
    ucp_context_attr_t facts = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    module->context = context;
    module->knows_gpu_memory =
        ucp.context_query(context, &facts) == UCS_OK && (facts.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    return MCAX_OK;
}

static mcax_status_t publish(struct module *module, const struct worker *worker)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = packet_arrived,
        .arg = module,
    };
    ucs_status_t result = ucp.worker_set_am_recv_handler(worker->handle, &handler);
    if (result == UCS_OK)
        result = ucp.worker_get_address(worker->handle, &module->address, &module->address_size);
    return ucx_check(result, "cannot publish a worker");
}

static bool is_gpu_running(const struct module *module)
{
    mcax_module_t found = mcax_find_module(module->instance, "accelerator", NULL);
    const mcax_accelerator_ops_t *gpu = found.ops;
    return gpu && gpu->queue_for(found.module, &(mcax_gpu_uuid_t){0}, &(mcax_gpu_queue_t *){0},
                                 &(mcax_gpu_uuid_t){0}) == MCAX_OK;
}

static void drop_workers(struct module *module)
{
    for (size_t number = 0; number < module->lanes.capacity; number++)
        if (module->lanes.items[number])
            retire(module, number);
    if (module->address && module->workers)
        ucp.worker_release_address(module->workers->handle, module->address);
    module->address = NULL;
    while (module->workers) {
        struct worker *worker = module->workers;
        module->workers = worker->next;
        ucp.worker_destroy(worker->handle);
        count(module, COUNT_WORKERS, -1);
        count(module, COUNT_IDLE_WORKERS, -1);
        free(worker);
    }
    module->peers_met = 0;
}

static mcax_status_t add_published_worker(struct module *module)
{
    mcax_status_t status = add_worker(module) ? publish(module, module->workers) : MCAX_SYSTEM;
    if (status != MCAX_OK)
        drop_workers(module);
    return status;
}

static mcax_status_t pool_start(struct module *module)
{
    mcax_status_t status = library_load();
    if (status != MCAX_OK)
        return status;
    library_enter(&module->log_reader, is_gpu_running(module));
    module->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    status = module->epoll_fd < 0 ? mcax_fail_errno("cannot start UCX") : create_context(module);
    if (status == MCAX_OK)
        status = add_published_worker(module);
    if (status != MCAX_OK)
        pool_stop(module);
    return status;
}

/* A worker keeps some 140 bytes for each peer that it has ever met, and only its end frees them. */
mcax_status_t pool_prepare(struct module *module)
{
    bool has_peers = module->endpoints.used > module->endpoints.free_count;
    if (module->peers_met >= PEERS_BEFORE_RENEWAL && !has_peers)
        drop_workers(module);
    mcax_status_t status = check_descriptors(module->workers ? DESCRIPTORS_TO_CONNECT : DESCRIPTORS_TO_START);
    if (status == MCAX_OK && !module->workers)
        status = module->context ? add_published_worker(module) : pool_start(module);
    module->peers_met += status == MCAX_OK;
    return status;
}

/* Every endpoint is gone, and with them every route and record. Threads that still live lose their lanes here. */
void pool_stop(struct module *module)
{
    drop_workers(module);
    if (module->context)
        ucp.cleanup(module->context);
    if (module->epoll_fd >= 0)
        close(module->epoll_fd);
    module->context = NULL;
    library_leave(&module->log_reader);
}
