/* The worker pool: starting and stopping UCX, assigning workers to lanes, creating and closing eps, and progress. */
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

/*
 * Over TCP, each ucp_worker_progress is a system call. So a worker other than the published one, if it has nothing to
 * do, is polled only once in POLLS_PER_SWEEP calls of ucx_progress.
 */
enum { POLLS_PER_SWEEP = 256 };
/* How often one call of ucx_close_endpoint may poll for each ep, and when it stops waiting for UCX. */
enum { POLLS_PER_CLOSE = 8, CLOSE_MS = 3000 };
enum { DESCRIPTORS_TO_START = 20, DESCRIPTORS_TO_CONNECT = 3, PEERS_BEFORE_RENEWAL = 128 };

/*
 * Checks that the process can open `wanted` more file descriptors. When UCX runs out of them, it either gives an error
 * that does not say so, or aborts.
 */
static mcax_status_t check_descriptors(int wanted)
{
    int fds[DESCRIPTORS_TO_START], count = 0;
    while (count < wanted && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    mcax_status_t status =
        count == wanted ? MCAX_OK
                        : mcax_fail(MCAX_NO_RESOURCE, "UCX needs %d free file descriptors; raise `ulimit -n`", wanted);
    while (count > 0)
        close(fds[--count]);
    return status;
}

/* ---- Workers ---- */

/*
 * Creating the first worker starts UCX's async thread. Signals are blocked meanwhile, so that this thread inherits a
 * full mask and never receives the application's signals.
 */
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
    mcax_status_t status =
        ucx_check(ucp.worker_get_efd(worker->handle, &fd), "cannot get a UCX worker's event descriptor");
    if (status == MCAX_OK &&
        epoll_ctl(module->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) < 0)
        return mcax_fail_errno("cannot watch a UCX worker's event descriptor");
    return status;
}

static struct worker *add_worker(struct module *module)
{
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker) {
        mcax_fail_errno("cannot create a UCX worker");
        return NULL;
    }
    if (ucx_check(create_worker(module, &worker->handle), "cannot create a UCX worker") != MCAX_OK)
        goto free_worker;
    if (watch_worker(module, worker) != MCAX_OK)
        goto destroy_handle;
    LL_APPEND(module->workers, worker);
    module->worker_count++;
    count_created(module, COUNT_WORKERS);
    update_counter(module, COUNT_IDLE_WORKERS, 1);
    return worker;

destroy_handle:
    ucp.worker_destroy(worker->handle);
free_worker:
    free(worker);
    return NULL;
}

/*
 * Chooses the worker for a new lane: an idle one, else a new one, else the one with the fewest lanes. The first lane
 * thus gets the published worker, which has to be polled in any case.
 */
static struct worker *assign_worker(struct module *module)
{
    struct worker *best = module->workers, *worker;
    LL_FOREACH(module->workers, worker)
        if (worker->lanes < best->lanes)
            best = worker;
    if (best->lanes > 0 && module->worker_count < (size_t)module->config->max_workers &&
        check_descriptors(DESCRIPTORS_TO_START) == MCAX_OK) {
        worker = add_worker(module);
        best = worker ? worker : best;
    }
    update_counter(module, COUNT_IDLE_WORKERS, -(best->lanes++ == 0));
    return best;
}

/* ---- Lanes ---- */

static void retire_lane(struct module *module, size_t lane_number)
{
    struct lane *lane = module->lanes.items[lane_number];
    lane_drop_rkey_entries(lane);
    update_counter(module, COUNT_IDLE_WORKERS, --lane->worker->lanes == 0);
    module->lanes.items[lane_number] = NULL;
    free((void *)lane->rkey_entries.items);
    free(lane);
}

void retire_exited_lanes(struct module *module)
{
    for (size_t lane_number = 0; lane_number < module->lanes.capacity; lane_number++)
        if (module->lanes.items[lane_number] && !mcax_btl_lane_is_live((unsigned)lane_number))
            retire_lane(module, lane_number);
}

struct lane *lane_get_or_create(struct module *module, unsigned lane_number)
{
    struct lane *lane = ptr_array_get(&module->lanes, lane_number);
    if (lane)
        return lane;
    retire_exited_lanes(module);
    lane = calloc(1, sizeof *lane);
    if (!lane || !ptr_array_set(&module->lanes, lane_number, lane)) {
        free(lane);
        mcax_fail(MCAX_NO_RESOURCE, "out of memory while assigning a UCX worker to a thread");
        return NULL;
    }
    lane->worker = assign_worker(module);
    return lane;
}

/* ---- Eps ---- */

static void ep_error_handler(void *arg, ucp_ep_h handle, ucs_status_t error)
{
    (void)handle;
    endpoint_set_error(((struct worker_ep *)arg)->endpoint, error);
}

struct worker_ep *ep_get_or_create(struct endpoint *endpoint, struct worker *worker)
{
    struct worker_ep *ep;
    LL_SEARCH_SCALAR(endpoint->eps, ep, worker, worker);
    if (ep)
        return ep;
    if (endpoint->eps && check_descriptors(DESCRIPTORS_TO_CONNECT) != MCAX_OK)
        return NULL;
    ep = malloc(sizeof *ep);
    if (!ep) {
        mcax_fail_errno("cannot create a UCX endpoint");
        return NULL;
    }
    *ep = (struct worker_ep){.endpoint = endpoint, .worker = worker, .references = 1};
    const ucp_ep_params_t params = {
        .field_mask =
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = endpoint->their_address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {ep_error_handler, ep},
    };
    if (ucx_check(ucp.ep_create(worker->handle, &params, &ep->handle),
                  "cannot create a UCX endpoint to the peer; see UCX_NET_DEVICES and UCX_TLS") != MCAX_OK) {
        free(ep);
        return NULL;
    }
    LL_PREPEND(endpoint->eps, ep);
    worker->extra_polls = EXTRA_POLLS;
    count_created(endpoint->module, COUNT_EPS);
    mcax_btl_need_progress(endpoint->peer);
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
        packets_retry(endpoint->module); /* with the error set, this fails the sends that were never posted */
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

static bool progress_worker(struct worker *worker)
{
    bool made_progress = ucp.worker_progress(worker->handle) != 0;
    worker->extra_polls = made_progress ? EXTRA_POLLS : worker->extra_polls - (worker->extra_polls > 0);
    return made_progress;
}

bool ucx_progress(void *opaque)
{
    struct module *module = opaque;
    bool is_sweep = ++module->polls % POLLS_PER_SWEEP == 0;
    bool made_progress = progress_worker(module->workers);
    for (struct worker *worker = module->workers->next; worker; worker = worker->next)
        if (worker->pending > 0 || worker->extra_polls > 0 || is_sweep)
            made_progress |= progress_worker(worker);
    if (module->backlogged)
        made_progress |= packets_retry(module);
    if (module->active_rma)
        made_progress |= rma_progress(module);
    if (module->has_unreported_error && !made_progress) {
        endpoints_report_errors(module);
        made_progress = true;
    }
    return made_progress;
}

/* Progresses each worker once more and arms it. Any work that turns up means that the core must not sleep yet. */
mcax_status_t ucx_arm(void *opaque, mcax_btl_wake_t wake, int *fd)
{
    (void)wake;
    struct module *module = opaque;
    bool is_busy = module->has_unreported_error;
    *fd = module->epoll_fd;
    for (struct worker *worker = module->workers; worker; worker = worker->next) {
        if (progress_worker(worker) || ucp.worker_arm(worker->handle) != UCS_OK) {
            worker->extra_polls = EXTRA_POLLS;
            is_busy = true;
        }
    }
    return is_busy || packets_retry(module) || module->has_unreported_error ||
                   (module->active_rma && rma_progress(module))
               ? MCAX_BUSY
               : MCAX_OK;
}

/* ---- Starting and stopping ---- */

/*
 * Sets the UCX option PREFIX + NAME, unless the user has set it in the environment. Some releases of UCX accept a
 * transport's option with its prefix and others without, and each ignores the other form, so both are set.
 */
static void set_ucx_default(ucp_config_t *config, const char *prefix, const char *name, const char *value)
{
    char variable[64];
    snprintf(variable, sizeof variable, "UCX_%s%s", prefix, name);
    if (getenv(variable))
        return;
    ucp.config_modify(config, variable + strlen("UCX_"), value);
    if (*prefix)
        ucp.config_modify(config, name, value);
}

static void set_ucx_defaults(const struct module *module, ucp_config_t *config)
{
    /* Let the largest packet fit in one segment buffer of UCX's TCP transport. */
    char segment[32];
    snprintf(segment, sizeof segment, "%zu", (size_t)MAX_PIECE_SIZE + MAX_HEADERS_SIZE);
    set_ucx_default(config, "TCP_", "TX_SEG_SIZE", segment);
    set_ucx_default(config, "TCP_", "RX_SEG_SIZE", segment);
    /* A blocking connect to an unreachable machine would hold the context's lock for minutes. */
    set_ucx_default(config, "TCP_", "CONN_NB", "y");
    set_ucx_default(config, "", "MAX_EAGER_RAILS", "1");

    /* With UCX's registration cache on, memory would stay registered, and accessible, after its revocation. */
    if (module->config->rma != RMA_MESSAGES) {
        set_ucx_default(config, "", "RCACHE_ENABLE", "n");
        set_ucx_default(config, "IB_", "REG_METHODS", "direct");
    }

    /*
     * Our eps ask for peer error handling, so by default UCX does not use its shared-memory transports for them. That
     * suits us, since those cannot wake a peer in another container. Enable them only if UCX_TLS lists transports and
     * TCP is not among them.
     */
    const char *transports = getenv("UCX_TLS");
    if (transports && *transports != '^' && !strstr(transports, "tcp") && !strstr(transports, "all"))
        set_ucx_default(config, "", "MM_ERROR_HANDLING", "y");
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
    set_ucx_defaults(module, config);
    ucp_context_h context;
    status = ucx_check(ucp.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context),
                       "cannot start UCX; see UCX_NET_DEVICES and UCX_TLS");
    ucp.config_release(config);
    if (status != MCAX_OK)
        return status;
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    module->context = context;
    module->supports_gpu_memory =
        ucp.context_query(context, &attributes) == UCS_OK && (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    return MCAX_OK;
}

/* Makes this the published worker: installs the receive handler, and gets the address that peers are sent. */
static mcax_status_t publish_worker(struct module *module, const struct worker *worker)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = PACKET_AM_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = packet_am_handler,
        .arg = module,
    };
    ucs_status_t result = ucp.worker_set_am_recv_handler(worker->handle, &handler);
    if (result == UCS_OK)
        result = ucp.worker_get_address(worker->handle, &module->address, &module->address_size);
    return ucx_check(result, "cannot set up the UCX worker that receives");
}

/* Whether the application has already initialised the GPU's driver. */
static bool is_gpu_running(const struct module *module)
{
    mcax_module_t found = mcax_find_module(module->instance, "accelerator", NULL);
    const mcax_accelerator_ops_t *gpu = found.ops;
    return gpu && gpu->queue_for(found.module, &(mcax_gpu_uuid_t){0}, &(mcax_gpu_queue_t *){0},
                                 &(mcax_gpu_uuid_t){0}) == MCAX_OK;
}

static void destroy_workers(struct module *module)
{
    for (size_t lane_number = 0; lane_number < module->lanes.capacity; lane_number++)
        if (module->lanes.items[lane_number])
            retire_lane(module, lane_number);
    if (module->address && module->workers)
        ucp.worker_release_address(module->workers->handle, module->address);
    module->address = NULL;
    while (module->workers) {
        struct worker *worker = module->workers;
        module->workers = worker->next;
        ucp.worker_destroy(worker->handle);
        module->worker_count--;
        update_counter(module, COUNT_WORKERS, -1);
        update_counter(module, COUNT_IDLE_WORKERS, -1);
        free(worker);
    }
    module->peers_since_renewal = 0;
}

static mcax_status_t add_published_worker(struct module *module)
{
    mcax_status_t status = add_worker(module) ? publish_worker(module, module->workers) : MCAX_SYSTEM;
    if (status != MCAX_OK)
        destroy_workers(module);
    return status;
}

static mcax_status_t pool_start(struct module *module)
{
    mcax_status_t status = library_load();
    if (status != MCAX_OK)
        return status;
    library_enter(&module->log_sink, is_gpu_running(module));
    module->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    status = module->epoll_fd < 0 ? mcax_fail_errno("cannot start UCX") : create_context(module);
    if (status == MCAX_OK)
        status = add_published_worker(module);
    if (status != MCAX_OK)
        pool_stop(module);
    return status;
}

/*
 * A UCX worker keeps about 140 bytes for each peer that it has ever connected to, and frees them only when it is
 * destroyed. So after PEERS_BEFORE_RENEWAL peers the workers are replaced, at the first connect that finds no other
 * peer connected. A process that always has a peer keeps that memory.
 */
mcax_status_t pool_prepare(struct module *module)
{
    bool has_peers = module->endpoints.used > module->endpoints.free_count;
    if (module->peers_since_renewal >= PEERS_BEFORE_RENEWAL && !has_peers)
        destroy_workers(module);
    mcax_status_t status = check_descriptors(module->workers ? DESCRIPTORS_TO_CONNECT : DESCRIPTORS_TO_START);
    if (status == MCAX_OK && !module->workers)
        status = module->context ? add_published_worker(module) : pool_start(module);
    module->peers_since_renewal += status == MCAX_OK;
    return status;
}

/* The core has disconnected every endpoint, so no ep or rkey entry is left. This also frees live threads' lanes. */
void pool_stop(struct module *module)
{
    destroy_workers(module);
    if (module->context)
        ucp.cleanup(module->context);
    if (module->epoll_fd >= 0)
        close(module->epoll_fd);
    module->context = NULL;
    library_leave(&module->log_sink);
}
