/*
 * Starts and stops UCX: finds the pool for a new peer's network, and creates pools with their UCX contexts.
 *
 * Loading UCX and starting a pool can take seconds, so they run in a job, without the context's lock. A module has one
 * such job at a time. The endpoints that need it wait in `module->waiting`, and are looked at again when it ends.
 */
#include "ucx.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { PEERS_BEFORE_RENEWAL = 128 };

/* The job. Until its `finish`, its thread alone touches these fields, but for `endpoint`. */
struct start {
    mcax_job_t job;
    struct module *module;
    struct endpoint *endpoint;   /* whose connect asked for the job; NULL if that has gone. Under the lock */
    struct pool *pool;           /* the pool to start, which is in no list meanwhile; NULL if the job loads UCX */
    struct user_lists lists;     /* the result of loading */
    uint64_t counters[COUNTERS]; /* the pool's meanwhile, since the module's need the lock */
    mcax_status_t status;
};

/* ---- The slow steps, which need no lock ---- */

mcax_status_t load_ucx(const mcax_instance_t *instance, struct user_lists *lists)
{
    struct settings settings;
    library_count_loading(1);
    mcax_status_t status = library_load();
    if (status == MCAX_OK)
        status = settings_read(&settings, instance);
    library_count_loading(-1);
    if (status != MCAX_OK)
        return status;
    status = settings_copy_file_lists(&settings, lists);
    settings_release(&settings);
    return status;
}

static mcax_status_t create_context(struct pool *pool)
{
    const bool uses_rma = pool->config->rma != RMA_MESSAGES;
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | (uses_rma ? UCP_FEATURE_RMA : 0),
        .mt_workers_shared = 1,
    };
    struct settings settings;
    mcax_status_t status = settings_read(&settings, pool->module->instance);
    if (status != MCAX_OK)
        return status;
    status = settings_adapt(&settings, pool->network, uses_rma);
    if (status == MCAX_OK)
        status = packet_configure(&settings, pool->network);
    ucp_context_h context = NULL;
    if (status == MCAX_OK)
        status = ucx_check(gpu_init_context(&pool->gpu, &settings, pool->config->rma == RMA_NATIVE, &params, &context),
                           "cannot start UCX; see UCX_NET_DEVICES and UCX_TLS");
    settings_release(&settings);
    if (status == MCAX_OK)
        pool->context = context;
    return status;
}

/*
 * Creates the UCX context, unless the pool has one, and the published worker. UCX starts its async thread in one or the
 * other, depending on the devices.
 */
static mcax_status_t pool_start(struct pool *pool)
{
    mcax_status_t status = check_descriptors(descriptors_for_worker(pool));
    if (status == MCAX_OK && pool->network->has_tcp)
        status = check_local_ports();
    if (status == MCAX_OK)
        status = check_room_to_pin(pool->config, pool->network->verbs_resources);
    if (status == MCAX_OK)
        status = check_thread(MIB_FOR_WORKER + (pool->context ? 0 : MIB_FOR_LIBRARY));
    if (status == MCAX_OK && !pool->context)
        status = create_context(pool);
    if (status == MCAX_OK)
        status = check_address_space(MIB_FOR_WORKER);
    if (status == MCAX_OK)
        status = packet_workers_create(pool);
    return status;
}

static mcax_status_t check_and_load(struct start *start)
{
    mcax_status_t status = check_descriptors(DESCRIPTORS_TO_START);
    if (status == MCAX_OK)
        status = check_thread(MIB_FOR_LIBRARY + MIB_FOR_WORKER);
    return status == MCAX_OK ? load_ucx(start->module->instance, &start->lists) : status;
}

static void run_start(mcax_job_t *job)
{
    struct start *start = (struct start *)job;
    start->status = start->pool ? pool_start(start->pool) : check_and_load(start);
}

/* ---- Pools ---- */

/*
 * The pool is in no list. While memory is registered in it, only its workers go, and the rest waits in
 * `module->retired`. The core has destroyed every registration before the module closes.
 */
static void pool_destroy(struct pool *pool)
{
    workers_destroy(pool);
    packet_workers_destroy(pool);
    if (pool->domain.registrations > 0) {
        LL_PREPEND(pool->module->retired, pool);
        return;
    }
    if (pool->context)
        ucp.cleanup(pool->context);
    id_table_destroy(&pool->endpoints);
    network_free(pool->network);
    free(pool);
}

/* A pool with registrations is kept whole, since a later peer on its network can use them. */
static void destroy_unused_pools(struct module *module)
{
    struct pool *retired = module->retired, *pools = module->pools, *pool, *next;
    module->retired = module->pools = NULL;
    LL_FOREACH_SAFE(retired, pool, next)
        pool_destroy(pool);
    LL_FOREACH_SAFE(pools, pool, next) {
        if (pool_has_peers(pool) || pool->domain.registrations > 0)
            LL_APPEND(module->pools, pool);
        else
            pool_destroy(pool);
    }
}

static struct pool *find_pool(const struct module *module, const struct network *network)
{
    struct pool *pool = module->pools;
    while (pool && !network_covers(pool->network, network, pool_has_peers(pool)))
        pool = pool->next;
    return pool;
}

/*
 * A UCX worker keeps about 140 bytes for each peer that it has ever connected to, and frees them only when it is
 * destroyed. So after PEERS_BEFORE_RENEWAL peers the workers are replaced, at the first connect that finds no other
 * peer connected. A process that always has a peer keeps that memory.
 */
static bool needs_renewal(const struct pool *pool)
{
    return pool->peers_since_renewal >= PEERS_BEFORE_RENEWAL && !pool_has_peers(pool);
}

static mcax_status_t admit(struct endpoint *endpoint, struct pool *pool)
{
    mcax_status_t status = check_room_for_ep();
    if (status != MCAX_OK)
        return status;
    pool->peers_since_renewal++;
    return endpoint_join_pool(endpoint, pool);
}

/* ---- The job ---- */

static void finish_start(mcax_job_t *job);

/* A failed first start leaves nothing behind. After a successful one the core may hold `epoll_fd`, so that stays open.
 */
static void undo_start(struct module *module, struct pool *pool)
{
    if (pool) {
        pool->counters = module->counters;
        pool_destroy(pool);
    }
    if (!module->has_started && module->epoll_fd >= 0) {
        close(module->epoll_fd);
        module->epoll_fd = -1;
    }
}

/* Takes over `pool`. Returns MCAX_BUSY if the job is queued. */
static mcax_status_t begin_start(struct endpoint *endpoint, struct pool *pool)
{
    struct module *module = endpoint->module;
    struct start *start = malloc(sizeof *start);
    mcax_status_t status = MCAX_BUSY;
    if (!start ||
        (pool && module->epoll_fd < 0 && (module->epoll_fd = MCAX_NEW_FD(epoll_create1(EPOLL_CLOEXEC))) < 0)) {
        status = mcax_fail_errno("cannot start UCX");
    } else {
        *start = (struct start){
            {.run = run_start, .finish = finish_start}, .module = module, .endpoint = endpoint, .pool = pool};
        if (pool)
            pool->counters = start->counters;
        if (mcax_btl_offload(endpoint->peer, &start->job) != MCAX_OK)
            status = mcax_fail(MCAX_NO_RESOURCE, "UCX needs a thread to start in: %s", mcax_last_error());
    }
    if (status == MCAX_BUSY) {
        module->start = start;
    } else {
        undo_start(module, pool);
        free(start);
    }
    return status;
}

/* Takes over `network`. */
static mcax_status_t begin_new_pool(struct endpoint *endpoint, struct network *network)
{
    struct module *module = endpoint->module;
    destroy_unused_pools(module);
    struct pool *pool = malloc(sizeof *pool);
    if (!pool) {
        network_free(network);
        return mcax_fail(MCAX_NO_RESOURCE, "out of memory while starting UCX");
    }
    *pool = (struct pool){.module = module, .config = module->config, .counters = module->counters, .network = network};
    return begin_start(endpoint, pool); /* NOLINT(clang-analyzer-unix.Malloc): the job has the pool */
}

static mcax_status_t begin_renewal(struct endpoint *endpoint, struct pool *pool)
{
    LL_DELETE(endpoint->module->pools, pool);
    workers_destroy(pool);
    packet_workers_destroy(pool);
    pool->peers_since_renewal = 0;
    return begin_start(endpoint, pool);
}

/* Returns MCAX_OK if the endpoint has joined a pool, and MCAX_BUSY if it has to wait for a job. */
static mcax_status_t find_or_start_pool(struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    if (module->start && !module->pools)
        return MCAX_BUSY;
    if (!module->is_loaded)
        return begin_start(endpoint, NULL);
    struct network *network = NULL;
    mcax_status_t status = network_choose(endpoint->info, &module->file_lists, &network);
    if (status != MCAX_OK)
        return status;
    struct pool *pool = find_pool(module, network);
    if (!pool && !module->start)
        return begin_new_pool(endpoint, network);
    network_free(network);
    if (pool && !needs_renewal(pool))
        return admit(endpoint, pool);
    return module->start ? MCAX_BUSY : begin_renewal(endpoint, pool);
}

static void end_wait(struct endpoint *endpoint, mcax_status_t status)
{
    if (status == MCAX_BUSY)
        return;
    startup_forget(endpoint);
    if (status != MCAX_OK)
        endpoint_fail_wire_up(endpoint);
}

/* A failure ends only the connect that asked for the job. Each other waiting one gets a try of its own. */
static void finish_start(mcax_job_t *job)
{
    struct start *start = (struct start *)job;
    struct module *module = start->module;
    struct pool *pool = start->pool;
    module->start = NULL;
    for (size_t i = 0; i < COUNTERS; i++)
        mcax_count_locked(&module->counters[i], (int64_t)start->counters[i]);

    if (start->status != MCAX_OK) {
        if (start->endpoint)
            end_wait(start->endpoint, start->status);
        undo_start(module, pool);
    } else if (pool) {
        module->has_started = true;
        pool->counters = module->counters;
        LL_APPEND(module->pools, pool);
        if (start->endpoint)
            end_wait(start->endpoint, admit(start->endpoint, pool));
    } else {
        module->file_lists = start->lists;
        module->is_loaded = true;
        if (!module->has_warned_of_word) /* ucx.conf has been read only now */
            module->has_warned_of_word = warn_of_unknown_word(module->instance, &module->file_lists);
    }
    free(start);

    struct endpoint *endpoint, *next;
    DL_FOREACH_SAFE2(module->waiting, endpoint, next, next_waiting)
        end_wait(endpoint, find_or_start_pool(endpoint));
}

/* ---- The module ---- */

mcax_status_t startup_find_pool(struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    library_note_start();
    log_sink_add(&module->log_sink);
    mcax_status_t status = find_or_start_pool(endpoint);
    if (status == MCAX_BUSY)
        DL_APPEND2(module->waiting, endpoint, prev_waiting, next_waiting);
    return status;
}

void startup_forget(struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    if (module->start && module->start->endpoint == endpoint)
        module->start->endpoint = NULL;
    if (endpoint->prev_waiting)
        DL_DELETE2(module->waiting, endpoint, prev_waiting, next_waiting);
    endpoint->prev_waiting = NULL;
}

/* The core has disconnected every endpoint and finished every job, so no ep or rkey entry is left. */
void module_stop(struct module *module)
{
    destroy_unused_pools(module);
    wakeup_close(&module->wakeup);
    if (module->epoll_fd >= 0)
        close(module->epoll_fd);
    user_lists_free(&module->file_lists);
}
