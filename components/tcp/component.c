/* The tcp btl's component descriptor: its parameters, counters and table of operations. */
#include "tcp.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

enum { FIRST_UNPRIVILEGED_PORT = 1024, PORTS = 65536 };

static const mcax_param_t params[] = {
    {MCAX_INT_PARAM(struct config, links), .default_text = "4", .min = 1, .level = 3,
     .help = "The connections to each peer over which large transfers are striped, up to 16. They are opened when the "
             "first such "
             "transfer begins. Use more where the network caps each flow far below the link's speed."},
    {MCAX_INT_PARAM(struct config, threads), .default_text = "0", .max = 2 * MAX_STRIPES, .level = 3,
     .help = "The most threads that share a large transfer's socket calls, counting the one that waits for it. All "
             "peers use the same threads. 0 means half of the cores that this process may use, but at most 4."},
    {MCAX_STRING_PARAM(struct config, if_include), .default_text = "", .level = 2,
     .help = "The interfaces or subnets that carry the data, such as `eth1` or `10.1.0.0/16`. If this, "
             "btl_tcp_if_exclude or a port range is set, the data has a listener and a port of its own. Otherwise it "
             "uses those of the control link."},
    {MCAX_STRING_PARAM(struct config, if_exclude), .default_text = "", .level = 2,
     .help = "The interfaces or subnets that must not carry the data. btl_tcp_if_include overrides it."},
    {MCAX_INT_PARAM(struct config, port_min_v4), .default_text = "0", .max = PORTS - 1, .level = 2,
     .help = "The first port that the data's own listener may take, for IPv6 too. 0 means any."},
    {MCAX_INT_PARAM(struct config, port_range_v4), .default_text = "0", .max = PORTS, .level = 2,
     .help = "How many ports, from btl_tcp_port_min_v4 on, that listener may choose from. 0 means all the rest."},
    {MCAX_SIZE_PARAM(struct config, eager_limit), .default_text = "128k", .max = 1 << 24, .level = 4,
     .help =
         "Messages up to this size are sent eagerly, without waiting for the receiver. Larger ones use a rendezvous."},
    {MCAX_SIZE_PARAM(struct config, max_send_size), .default_text = "255k", .min = MCAX_BTL_MIN_SEND_SIZE, .level = 6,
     .help = "The most data in a packet that is copied, such as one that is packed from small blocks; up to 1m. The "
             "kernel sends "
             "just under 64 KiB at a time, so choose a little less than a multiple of that."},
    {MCAX_SIZE_PARAM(struct config, min_piece_size), .default_text = "2k", .min = 64, .level = 6,
     .help = "Blocks of at least this size go between the application's memory and the socket with no copy. Smaller "
             "ones are packed, which is faster for them."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {
    [COUNT_SOCKETS] = {"sockets", "Data connections that are open now."},
    [COUNT_PACKETS] = {"packets", "Packets sent."},
    [COUNT_SEND_CALLS] = {"send_calls", "System calls that were made to send them."},
    [COUNT_STRIPED_BYTES] = {"striped_bytes", "Bytes sent over the stripes."},
    [COUNT_GATHERED_BYTES] = {"gathered_bytes", "Those of them that were sent straight from the application's memory."},
    [COUNT_PLACED_BYTES] = {"placed_bytes", "Bytes received straight into the application's memory."},
    [COUNT_RECALLED_BYTES] = {"recalled_bytes",
                              "Bytes of either kind that were diverted to a buffer, because an abort, a revocation or "
                              "a disconnect took the memory back."},
    [COUNT_THREAD_CALLS] = {"thread_calls", "Socket calls that the btl's own threads have made."},
    [COUNT_BUFFERS] = {"buffers", "Buffers that exist now, for all peers together."},
};

/* Open MPI has parameters of these names too. A file that was written for it must not keep a context from opening. */
static void fit_config(struct module *module)
{
    struct config *config = &module->config;
    if (config->links > MAX_STRIPES) {
        mcax_log(module->instance, MCAX_LOG_WARNING, "btl_tcp_links is %d; using the most, %d", config->links,
                 MAX_STRIPES);
        config->links = MAX_STRIPES;
    }
    if (config->max_send_size > MAX_SEND_SIZE) {
        mcax_log(module->instance, MCAX_LOG_WARNING, "btl_tcp_max_send_size is %zu; using the most, %d",
                 config->max_send_size, MAX_SEND_SIZE);
        config->max_send_size = MAX_SEND_SIZE;
    }
    if (*config->if_include && *config->if_exclude) {
        mcax_log(module->instance, MCAX_LOG_WARNING,
                 "btl_tcp_if_exclude is ignored, since btl_tcp_if_include is set too; keep one of them");
        config->if_exclude = "";
    }
}

/* Turns Open MPI's four parameters into a listener's settings. */
static mcax_status_t choose_listener(struct module *module)
{
    const struct config *config = &module->config;
    mcax_btl_listen_t *listen = &module->listen;
    if (*config->if_exclude && asprintf(&module->excluded, "^%s", config->if_exclude) < 0)
        return mcax_fail_errno("cannot open the tcp btl");
    listen->interfaces = *config->if_include ? config->if_include : module->excluded;
    if (listen->interfaces)
        mcax_btl_check_interfaces(module->instance, listen->interfaces,
                                  *config->if_include ? "btl_tcp_if_include" : "btl_tcp_if_exclude");

    if (config->port_min_v4 > 0 || config->port_range_v4 > 0) {
        listen->first_port = config->port_min_v4 > 0 ? config->port_min_v4 : FIRST_UNPRIVILEGED_PORT;
        listen->port_count = PORTS - listen->first_port;
        if (config->port_range_v4 > 0 && config->port_range_v4 < listen->port_count)
            listen->port_count = config->port_range_v4;
    }
    if (listen->interfaces || listen->first_port > 0)
        listen->settings = "btl_tcp_if_include, btl_tcp_if_exclude, btl_tcp_port_min_v4 and btl_tcp_port_range_v4";
    return MCAX_OK;
}

static mcax_status_t tcp_open(mcax_instance_t *instance, const void *config, void **opened)
{
    struct module *module = calloc(1, sizeof *module);
    if (!module)
        return mcax_fail_errno("cannot open the tcp btl");
    module->instance = instance;
    module->config = *(const struct config *)config;
    module->counters = mcax_counters(instance);
    fit_config(module);
    mcax_status_t status = choose_listener(module);
    if (status != MCAX_OK)
        goto free_module;
    module->epoll_fd = MCAX_NEW_FD(epoll_create1(EPOLL_CLOEXEC));
    if (module->epoll_fd < 0) {
        status = mcax_fail_errno("cannot create the tcp btl's epoll descriptor");
        goto free_excluded;
    }
    thread_pool_init(&module->threads, module->config.threads, &module->counters[COUNT_THREAD_CALLS]);
    *opened = module;
    return MCAX_OK;

free_excluded:
    free(module->excluded);
free_module:
    free(module);
    return status;
}

static void tcp_close(void *opaque)
{
    struct module *module = opaque;
    thread_pool_destroy(&module->threads);
    buffers_trim(module, 0);
    close(module->epoll_fd);
    free(module->excluded);
    free(module);
}

static const mcax_btl_ops_t ops = {
    .size = sizeof ops,
    .connect = tcp_connect,
    .disconnect = tcp_disconnect,
    .send = tcp_send,
    .progress = tcp_progress,
    .arm = tcp_arm,
    .blob = tcp_receive_blob,
    .reserve = tcp_reserve,
    .tidy = tcp_trim_idle,
    .uses_network = true,
    .take_socket = tcp_take_socket,
    .flush = tcp_flush,
    .can_gather = tcp_can_gather,
    .gather = tcp_gather,
    .recall = tcp_recall,
};

MCAX_EXPORT const mcax_component_t mcax_btl_tcp_component = {
    MCAX_BTL_COMPONENT("tcp"), .version = PACKAGE_VERSION,           .priority = 45,       .ops = &ops,
    .params = params,          .config_size = sizeof(struct config), .counters = counters, .open = tcp_open,
    .close = tcp_close,
};
