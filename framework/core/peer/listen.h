/* Where a context listens, and what becomes of the connections that it accepts. */
#ifndef CORE_PEER_LISTEN_H
#define CORE_PEER_LISTEN_H

#include "core/peer/peer.h"

/* Opens the context's sockets, and adds them to its address. The progress thread's loop must be open. */
mcax_status_t listen_begin(mcax_t *mcax);
/* May be repeated. */
void listen_end(mcax_t *mcax);

/* The port for control links, or NULL if the context does not listen on TCP. */
const struct tcp_port *listen_link_port(const mcax_t *mcax);
/* These two open their port on first need. The first is for the data sockets of peers on this machine. */
mcax_status_t listen_on_loopback(mcax_t *mcax, const struct tcp_port **port);
mcax_status_t listen_apart(mcax_t *mcax, const mcax_btl_listen_t *where, const struct tcp_port **port);

#endif
