/* The TCP sockets under links between machines. None blocks, and no child inherits one. */
#ifndef LINK_TCP_H
#define LINK_TCP_H

#include "link/address.h"
#include "link/fork.h"

#include <netinet/in.h>

/*
 * Listens on one port of each address that `interfaces` allows, and adds those to `address`. A `port` of 0 takes a
 * free one. After a failure none is open.
 */
mcax_status_t tcp_listen(const char *interfaces, int port, struct address *address,
                         struct private_fd sockets[MAX_HOSTS]);
/* These two return 0 or an errno. A dial only begins to connect. */
int tcp_dial(const struct host *host, uint16_t port, struct private_fd *socket);
int tcp_accept(int listener, struct private_fd *socket);

/* Returned by value, so that it can be used within an argument list. */
struct host_text {
    char text[INET6_ADDRSTRLEN];
};
struct host_text host_text(const struct host *host);
/* Leaves alone what it cannot learn. */
void tcp_ends(int fd, struct host_text *near, struct host_text *far);

#endif
