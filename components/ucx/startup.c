/* Starts and stops UCX: finds the pool for a new peer's network, and creates pools with their UCX contexts. */
#include "ucx.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { PEERS_BEFORE_RENEWAL = 128 };

/* ---- UCX's settings ---- */

/*
 * Sets *value to the user's UCX_NET_DEVICES, which the caller frees, or to NULL if there is none. UCX also reads it
 * from its files (ucx.conf), and shows what it found there only by printing it.
 */
static mcax_status_t read_net_devices(char **value)
{
    static const char marker[] = "UCX_NET_DEVICES=";
    const char *variable = getenv("UCX_NET_DEVICES");
    if (variable)
        return (*value = strdup(variable)) ? MCAX_OK : mcax_fail_errno("cannot read UCX_NET_DEVICES");
    ucp_config_t *config;
    mcax_status_t status = ucx_check(ucp.config_read(NULL, NULL, &config), "cannot read the UCX_* variables");
    if (status != MCAX_OK)
        return status;
    char *text = NULL;
    size_t size;
    FILE *memory_file = open_memstream(&text, &size);
    if (memory_file)
        ucp.config_print(config, memory_file, "", UCS_CONFIG_PRINT_CONFIG);
    ucp.config_release(config);
    const char *found = memory_file && fclose(memory_file) == 0 && text ? strstr(text, marker) : NULL;
    *value = found ? strndup(found + strlen(marker), strcspn(found + strlen(marker), "\n")) : NULL;
    free(text);
    if (!*value)
        return mcax_fail(MCAX_NO_RESOURCE, "out of memory while reading UCX's settings");
    if (strcmp(*value, "all") == 0) {
        free(*value);
        *value = NULL;
    }
    return MCAX_OK;
}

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

static void set_ucx_defaults(const struct pool *pool, ucp_config_t *config)
{
    packet_configure(config);
    /* A blocking connect to an unreachable machine would hold the context's lock for minutes. */
    set_ucx_default(config, "TCP_", "CONN_NB", "y");
    set_ucx_default(config, "", "MAX_EAGER_RAILS", "1");

    /* Use the way to the peer that the control link has found. Later releases skip a bridge unless they are told. */
    unsigned ucx_minor;
    ucp.get_version(&(unsigned){0}, &ucx_minor, &(unsigned){0});
    if (pool->network->follows_link)
        set_ucx_default(config, "", "NET_DEVICES", pool->network->net_devices);
    if (pool->network->follows_link && ucx_minor > 13)
        set_ucx_default(config, "TCP_", "BRIDGE_ENABLE", "y");
    if (pool->network->prefers_ipv6)
        set_ucx_default(config, "TCP_", "AF_PRIO", "inet6,inet");

    /* With UCX's registration cache on, memory would stay registered, and accessible, after its revocation. */
    if (pool->config->rma != RMA_MESSAGES) {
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

static mcax_status_t create_context(struct pool *pool)
{
    const ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | (pool->config->rma != RMA_MESSAGES ? UCP_FEATURE_RMA : 0),
        .mt_workers_shared = 1,
    };
    ucp_config_t *config;
    mcax_status_t status = ucx_check(ucp.config_read(NULL, NULL, &config), "cannot read the UCX_* variables");
    if (status != MCAX_OK)
        return status;
    set_ucx_defaults(pool, config);
    ucp_context_h context;
    status = ucx_check(gpu_init_context(&pool->gpu, pool->module->instance, pool->config->rma == RMA_NATIVE, &params,
                                        config, &context),
                       "cannot start UCX; see UCX_NET_DEVICES and UCX_TLS");
    ucp.config_release(config);
    if (status != MCAX_OK)
        return status;
    pool->context = context;
    return MCAX_OK;
}

/* ---- Pools ---- */

/* A pool stays while memory is registered in it. The core has destroyed every registration before the module closes. */
static void pool_destroy(struct pool *pool)
{
    if (pool->domain.registrations > 0)
        return;
    workers_destroy(pool);
    packet_workers_destroy(pool);
    if (pool->context)
        ucp.cleanup(pool->context);
    id_table_destroy(&pool->endpoints);
    network_free(pool->network);
    LL_DELETE(pool->module->pools, pool);
    free(pool);
}

/*
 * Returns the pool that serves this network, which is new and not yet started if there was none. It takes over
 * `network`. Before it adds a pool, it destroys those that have no peer.
 */
static struct pool *find_or_add_pool(struct module *module, struct network *network)
{
    struct pool *pool, *next;
    LL_FOREACH(module->pools, pool) {
        if (network_covers(pool->network, network, pool_has_peers(pool))) {
            network_free(network);
            return pool;
        }
    }
    LL_FOREACH_SAFE(module->pools, pool, next)
        if (!pool_has_peers(pool))
            pool_destroy(pool);
    if (!(pool = malloc(sizeof *pool))) {
        network_free(network);
        return NULL;
    }
    *pool = (struct pool){.module = module, .config = module->config, .counters = module->counters, .network = network};
    snprintf(pool->advice, sizeof pool->advice,
             "UCX must dial both ways, with no NAT, and with UCX_TCP_PORT_RANGE open in any firewall; UCX_TLS, "
             "UCX_NET_DEVICES (here %.40s) and UCX_TCP_AF_PRIO must give the sides a transport, a network and an "
             "address family in common",
             network->net_devices);
    LL_APPEND(module->pools, pool);
    return pool;
}

/*
 * Creates the UCX context, unless the pool has one, and the published worker. UCX starts its async thread in one or the
 * other, depending on the devices.
 */
static mcax_status_t pool_start(struct pool *pool)
{
    mcax_status_t status = check_descriptors(descriptors_for_worker(pool));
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

/*
 * A UCX worker keeps about 140 bytes for each peer that it has ever connected to, and frees them only when it is
 * destroyed. So after PEERS_BEFORE_RENEWAL peers the workers are replaced, at the first connect that finds no other
 * peer connected. A process that always has a peer keeps that memory.
 */
static mcax_status_t pool_admit_peer(struct pool *pool)
{
    if (pool->peers_since_renewal >= PEERS_BEFORE_RENEWAL && !pool_has_peers(pool)) {
        workers_destroy(pool);
        packet_workers_destroy(pool);
        pool->peers_since_renewal = 0;
    }
    mcax_status_t status = pool->packets.address ? check_room_for_ep() : pool_start(pool);
    if (status == MCAX_OK)
        pool->peers_since_renewal++;
    else if (!pool->packets.address)
        pool_destroy(pool);
    return status;
}

/* ---- The module ---- */

/* The part of the start that all pools share. */
static mcax_status_t module_start(struct module *module)
{
    mcax_status_t status = check_descriptors(DESCRIPTORS_TO_START);
    if (status == MCAX_OK)
        status = check_thread(MIB_FOR_LIBRARY + MIB_FOR_WORKER);
    if (status == MCAX_OK)
        status = library_load();
    if (status != MCAX_OK)
        return status;
    module->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (module->epoll_fd < 0)
        return mcax_fail_errno("cannot start UCX");
    library_enter(&module->log_sink);
    return MCAX_OK;
}

static mcax_status_t choose_pool(struct module *module, const mcax_btl_peer_info_t *info, struct pool **pool)
{
    char *net_devices = NULL;
    struct network *network = NULL;
    mcax_status_t status = read_net_devices(&net_devices);
    if (status == MCAX_OK)
        status = network_choose(info, net_devices, &network);
    free(net_devices);
    if (status != MCAX_OK)
        return status;
    *pool = find_or_add_pool(module, network);
    return *pool ? pool_admit_peer(*pool) : mcax_fail(MCAX_NO_RESOURCE, "out of memory while starting UCX");
}

/* A failed first start is undone. After a successful one the core may hold `epoll_fd`, so that stays open. */
mcax_status_t pool_for_peer(struct module *module, const mcax_btl_peer_info_t *info, struct pool **pool)
{
    bool is_first = module->epoll_fd < 0;
    mcax_status_t status = is_first ? module_start(module) : MCAX_OK;
    if (status == MCAX_OK)
        status = choose_pool(module, info, pool);
    if (status != MCAX_OK && is_first)
        module_stop(module);
    return status;
}

/* The core has disconnected every endpoint, so no ep or rkey entry is left. */
void module_stop(struct module *module)
{
    struct pool *pool, *next;
    LL_FOREACH_SAFE(module->pools, pool, next)
        pool_destroy(pool);
    if (module->epoll_fd >= 0) {
        close(module->epoll_fd);
        module->epoll_fd = -1;
        library_leave(&module->log_sink);
    }
}
