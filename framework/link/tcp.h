/* The TCP sockets for control links and data. All are non-blocking, and no forked child inherits one. */
#ifndef LINK_TCP_H
#define LINK_TCP_H

#include "link/address.h"
#include "link/fork.h"
#include "mca/text.h"

#include <netinet/in.h>

#define LOOPBACK_HOST ((const struct host){4, {127, 0, 0, 1}})
#define LOOPBACK_HOST_V6 ((const struct host){16, {[15] = 1}})

/* Where to listen. */
struct tcp_plan {
    const char *interfaces;     /* a list of the kind that link_interfaces is */
    int first_port, port_count; /* the first free one of these is taken; 0 and 0 for any */
    bool is_multipath;          /* MPTCP instead of TCP */
    const char *settings;       /* the parameters that give the interfaces and the ports, for error messages */
    bool adds_loopback;         /* listen on 127.0.0.1 and ::1 too, whatever `interfaces` says */
};

/* One port, on several of this machine's IP addresses. */
struct tcp_port {
    uint16_t number;
    uint8_t host_count;
    uint8_t chosen_count;  /* the first so many hosts come from the plan's `interfaces`. At most MAX_HOSTS */
    size_t left_out_count; /* how many more the plan allows, which did not fit */
    struct host hosts[MAX_HOSTS + 2];
    struct private_fd sockets[MAX_HOSTS + 2];
};

/* Listens on each IP address that the plan allows, which may be none. After a failure, no socket is left open. */
mcax_status_t tcp_listen(const struct tcp_plan *plan, struct tcp_port *port);
void tcp_stop_listening(struct tcp_port *port);
bool tcp_port_has_host(const struct tcp_port *port, const struct host *host);

/* These two return 0 or an errno. tcp_dial only starts the connection, and does not wait for it. */
int tcp_dial(const struct host *host, uint16_t port, bool is_multipath, struct private_fd *socket);
int tcp_accept(int listener, struct private_fd *socket);
/* The reason, for a report, behind an errno that tcp_dial has returned. */
const char *tcp_describe_dial_error(int error);
/*
 * Has the kernel probe the connection whenever it has been idle for about this long, so that NAT and stateful firewalls
 * do not forget it. It takes over a hundred unanswered probes to end the connection.
 */
void tcp_keep_alive(int fd, int64_t seconds);

/* An IP address as text. It is returned by value, so that host_text(...).text can be used as an argument. */
struct host_text {
    char text[INET6_ADDRSTRLEN];
};
struct host_text host_text(const struct host *host);
/* Gets a connected socket's local and remote IP addresses. One that cannot be read is left unchanged. */
void tcp_get_addresses(int fd, struct host_text *local, struct host_text *remote);
/* A socket's own IP address. After a failure, its size is 0. */
struct host tcp_local_host(int fd);

#endif
