/* Opens a context's ports as its parameters say, and sends each new connection to its handler. */
#include "core/peer/listen.h"

#include "core/peer/btl_glue.h"
#include "core/peer/data_socket.h"
#include "core/peer/handshake.h"
#include "core/peer/lookup.h"
#include "link/advertise.h"
#include "link/interfaces.h"
#include "mca/selection.h"

#include <stdlib.h>

static void on_first_frame(void *mcax, struct link *link, struct frame *first)
{
    if (first->type == FRAME_LOOKUP || link->has_challenge)
        lookup_answer(mcax, link, first);
    else if (first->type == FRAME_SOCKET_HELLO)
        offer_on_hello(mcax, link, first);
    else
        dial_on_incoming(mcax, link, first);
}

const struct tcp_port *listen_link_port(const mcax_t *mcax)
{
    return listener_find_port(&peers_of(mcax)->listener, mcax);
}

static mcax_status_t listen_for_links(mcax_t *mcax)
{
    const struct config *config = &mcax->config;
    const int first_port = config->link_port[0], last_port = config->link_port[1];
    if (first_port == 0 && last_port != 0)
        return mcax_fail(MCAX_INVALID, "link_port is 0-%d, but a range cannot begin with 0, which means any port",
                         last_port);
    struct selection interfaces;
    mcax_status_t status = selection_parse(config->link_interfaces, &interfaces);
    if (status != MCAX_OK)
        return status;
    /* A name may be localhost:PORT, and tunnels such as `ssh -L` end on loopback too. */
    const struct tcp_plan plan = {config->link_interfaces,
                                  first_port,
                                  last_port - first_port + 1,
                                  config->link_multipath,
                                  "link_port and link_interfaces",
                                  .adds_loopback = *config->secret_file && !selection_names_some(interfaces) &&
                                                   selection_allows(interfaces, "lo")};
    const struct tcp_port *port;
    status = listener_add_port(&peers_of(mcax)->listener, mcax, &plan, &port);
    if (status != MCAX_OK)
        return status;
    interfaces_warn_of_absent(mcax->instance, log_level_for_settings(mca_log(mcax->mca)), config->link_interfaces,
                              "link_interfaces");
    mcax->port = port->host_count > 0 ? port->number : 0;
    mcax->address.port = port->number;
    mcax->address.host_count = port->chosen_count;
    memcpy(mcax->address.hosts, port->hosts, port->chosen_count * sizeof *port->hosts);
    if (port->left_out_count > 0)
        mcax_log(mcax->instance, log_level_for_settings(mca_log(mcax->mca)),
                 "listening on only %d of this machine's %zu IP addresses, with the default route's among them; name "
                 "the ones that peers use in link_interfaces",
                 MAX_HOSTS, MAX_HOSTS + port->left_out_count);
    return MCAX_OK;
}

static mcax_status_t advertise(mcax_t *mcax)
{
    const struct tcp_port *port = listen_link_port(mcax);
    if (port && port->host_count == 0 && *mcax->config.link_advertise)
        return mcax_fail(MCAX_INVALID, "link_advertise is set, but no interface is up to listen on; see "
                                       "link_interfaces, which must name loopback for a tunnel that ends there");
    return port ? advertise_apply(mcax->config.link_advertise, mcax->config.link_port[0], &mcax->address) : MCAX_OK;
}

/*
 * Whether a failure to listen should only warn. It should if the parameter btl excludes some btls, and the only network
 * btls that are left use data sockets. So btl=^ucx works where no port can be opened: it does not ask for tcp.
 */
static bool is_port_optional(mcax_t *mcax)
{
    const char *text;
    struct selection selection;
    if (*mcax->config.secret_file || mca_get_param(mcax->mca, "btl", &text) != MCAX_OK ||
        selection_parse(text, &selection) != MCAX_OK || !selection.is_exclusive ||
        !selection_take(&selection, &(struct slice){0}))
        return false;
    for (size_t i = 0; i < peers_of(mcax)->btl_count; i++)
        if (peers_of(mcax)->btls[i].ops->uses_network && !peers_of(mcax)->btls[i].ops->take_socket)
            return false;
    return true;
}

/* The latest mcax_fail says why the context has no port. */
static void leave_out_network_btls(mcax_t *mcax)
{
    struct peers *peers = peers_of(mcax);
    for (size_t i = peers->btl_count; i-- > 0;) {
        if (!peers->btls[i].ops->uses_network)
            continue;
        mcax_log(mcax->instance, MCAX_LOG_WARNING, "the btl %s is left out, so other machines cannot be reached: %s",
                 peers->btls[i].name, mcax_last_error());
        peers->btls[i].is_left_out = true;
        mca_selected(mcax->mca, "btl", i)->info.unused_because = "the context cannot listen on TCP";
    }
}

mcax_status_t listen_begin(mcax_t *mcax)
{
    struct listener *listener = &peers_of(mcax)->listener;
    *listener = (struct listener){progress_loop(mcax), &mcax->address,      mcax->config.connect_timeout,
                                  on_first_frame,      offers_on_exhausted, .arg = mcax};
    mcax_status_t status = listener_open(listener);
    if (status != MCAX_OK)
        return status;
    if (btls_use_network(mcax) || (*mcax->config.secret_file && mcax->config.link_port[1] != 0))
        status = listen_for_links(mcax);
    if (status != MCAX_OK && status != MCAX_NO_RESOURCE && is_port_optional(mcax)) {
        leave_out_network_btls(mcax);
        return MCAX_OK;
    }
    if (status == MCAX_OK)
        status = advertise(mcax);
    if (status != MCAX_OK)
        listener_close(listener);
    return status;
}

void listen_end(mcax_t *mcax)
{
    listener_close(&peers_of(mcax)->listener);
}

mcax_status_t listen_on_loopback(mcax_t *mcax, const struct tcp_port **port)
{
    static const struct tcp_plan plan = {"127.0.0.1", .settings = "the loopback interface, which must be up"};
    *port = listen_link_port(mcax);
    if (*port && tcp_port_has_host(*port, &LOOPBACK_HOST))
        return MCAX_OK;
    return listener_add_port(&peers_of(mcax)->listener, &plan, &plan, port);
}

mcax_status_t listen_apart(mcax_t *mcax, const mcax_btl_listen_t *where, const struct tcp_port **port)
{
    const struct tcp_plan plan = {where->interfaces ? where->interfaces : mcax->config.link_interfaces,
                                  where->first_port, where->port_count, mcax->config.link_multipath,
                                  .settings = where->settings};
    return listener_add_port(&peers_of(mcax)->listener, where, &plan, port);
}

void mcax_btl_check_interfaces(const mcax_instance_t *instance, const char *interfaces, const char *setting)
{
    const mcax_log_level_t level = log_level_for_settings(mca_log(instance->mca));
    struct host_list chosen;
    const mcax_status_t status = interfaces_choose(interfaces, setting, &chosen);
    if (status == MCAX_INVALID)
        mcax_log(instance, level, "%s", mcax_last_error());
    if (status != MCAX_OK)
        return;
    free(chosen.hosts);
    interfaces_warn_of_absent(instance, level, interfaces, setting);
}
