/* The TCP sockets for control links between machines. All are non-blocking, and no forked child inherits one. */
#ifndef LINK_TCP_H
#define LINK_TCP_H

#include "link/address.h"
#include "link/fork.h"

#include <netinet/in.h>

/*
 * Listens on each IP address that `interfaces` allows, with the same port on all, and records them in `address`. A
 * `port` of 0 picks a free one. After a failure, no socket is left open.
 */
mcax_status_t tcp_listen(const char *interfaces, int port, struct address *address,
                         struct private_fd sockets[MAX_HOSTS]);
/* These two return 0 or an errno. tcp_dial only starts the connection, and does not wait for it. */
int tcp_dial(const struct host *host, uint16_t port, struct private_fd *socket);
int tcp_accept(int listener, struct private_fd *socket);

/* An IP address as text. It is returned by value, so that host_text(...).text can be used as an argument. */
struct host_text {
    char text[INET6_ADDRSTRLEN];
};
struct host_text host_text(const struct host *host);
/* Gets a connected socket's local and remote IP addresses. One that cannot be read is left unchanged. */
void tcp_get_addresses(int fd, struct host_text *local, struct host_text *remote);

#endif
