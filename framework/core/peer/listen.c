/* Opens a context's ports as its parameters say, and sends each new connection to its handler. */
#include "core/peer/listen.h"

#include "core/peer/btl_glue.h"
#include "core/peer/data_socket.h"
#include "core/peer/handshake.h"
#include "core/peer/lookup.h"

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
    const struct tcp_plan plan = {config->link_interfaces, config->link_port, 1, config->link_multipath,
                                  "link_port and link_interfaces"};
    const struct tcp_port *port;
    mcax_status_t status = listener_add_port(&peers_of(mcax)->listener, mcax, &plan, &port);
    if (status != MCAX_OK)
        return status;
    mcax->port = port->host_count > 0 ? port->number : 0;
    mcax->address.port = port->number;
    mcax->address.host_count = port->host_count;
    memcpy(mcax->address.hosts, port->hosts, port->host_count * sizeof *port->hosts);
    return MCAX_OK;
}

mcax_status_t listen_begin(mcax_t *mcax)
{
    struct listener *listener = &peers_of(mcax)->listener;
    *listener = (struct listener){progress_loop(mcax), &mcax->address,      mcax->config.connect_timeout,
                                  on_first_frame,      offers_on_exhausted, .arg = mcax};
    mcax_status_t status = listener_open(listener);
    if (status == MCAX_OK && btls_use_network(mcax))
        status = listen_for_links(mcax);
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
                                  where->first_port, where->port_count, mcax->config.link_multipath, where->settings};
    return listener_add_port(&peers_of(mcax)->listener, where, &plan, port);
}
