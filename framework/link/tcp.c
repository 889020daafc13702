/* Creates, connects and accepts TCP sockets. */
#include "link/tcp.h"

#include "link/interfaces.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

enum { SOCKET_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC, PORT_ATTEMPTS = 16 };

union ip_sockaddr {
    struct sockaddr any;
    struct sockaddr_in ipv4;
    struct sockaddr_in6 ipv6;
};

static int family_of(const struct host *host)
{
    return host->size == sizeof(struct in_addr) ? AF_INET : AF_INET6;
}

struct host_text host_text(const struct host *host)
{
    struct host_text made = {""};
    inet_ntop(family_of(host), host->bytes, made.text, sizeof made.text);
    return made;
}

static union ip_sockaddr sockaddr_of(const struct host *host, uint16_t port)
{
    union ip_sockaddr name = {.ipv6 = {.sin6_family = (sa_family_t)family_of(host), .sin6_port = htons(port)}};
    memcpy(family_of(host) == AF_INET ? (void *)&name.ipv4.sin_addr : &name.ipv6.sin6_addr, host->bytes, host->size);
    return name;
}

static void enable_option(int fd, int level, int option)
{
    setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

static bool create_tcp_socket(const struct host *host, bool is_multipath, struct private_fd *file)
{
    private_fd_prepare();
    return private_fd_adopt(file,
                            socket(family_of(host), SOCK_STREAM | SOCKET_FLAGS, is_multipath ? IPPROTO_MPTCP : 0));
}

/* Connecting a UDP socket sends nothing. It chooses a source address as TCP would, and has ports of its own. */
static bool has_source_address(const union ip_sockaddr *name)
{
    struct private_fd probe;
    private_fd_prepare();
    const bool has_address = private_fd_adopt(&probe, socket(name->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)) &&
                             connect(probe.fd, &name->any, sizeof *name) == 0;
    private_fd_close(&probe);
    return has_address;
}

const char *tcp_describe_dial_error(int error)
{
    return error == EADDRINUSE ? "this machine has no local port left; widen net.ipv4.ip_local_port_range"
                               : strerrordesc_np(error);
}

/* connect gives EADDRNOTAVAIL for want of an address or of a port. This gives EADDRINUSE for the second. */
int tcp_dial(const struct host *host, uint16_t port, bool is_multipath, struct private_fd *socket)
{
    union ip_sockaddr name = sockaddr_of(host, port);
    if (!create_tcp_socket(host, is_multipath, socket))
        return errno;
    enable_option(socket->fd, IPPROTO_TCP, TCP_NODELAY);
    if (connect(socket->fd, &name.any, sizeof name) == 0 || errno == EINPROGRESS || errno == EINTR)
        return 0;
    private_fd_close(socket);
    const int error = errno;
    return error == EADDRNOTAVAIL && has_source_address(&name) ? EADDRINUSE : error;
}

int tcp_accept(int listener, struct private_fd *socket)
{
    private_fd_prepare();
    if (!private_fd_adopt(socket, accept4(listener, NULL, NULL, SOCKET_FLAGS)))
        return errno;
    enable_option(socket->fd, IPPROTO_TCP, TCP_NODELAY);
    return 0;
}

void tcp_keep_alive(int fd, int64_t seconds)
{
    enum { MAX_SECONDS = 32767, MAX_PROBES = 127 }; /* the kernel's limits */
    const int interval = seconds < 1 ? 1 : seconds > MAX_SECONDS ? MAX_SECONDS : (int)seconds;
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &interval, sizeof interval);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &interval, sizeof interval);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){MAX_PROBES}, sizeof(int));
    enable_option(fd, SOL_SOCKET, SO_KEEPALIVE);
}

void tcp_get_addresses(int fd, struct host_text *local, struct host_text *remote)
{
    union ip_sockaddr name;
    if (getsockname(fd, &name.any, &(socklen_t){sizeof name}) == 0)
        getnameinfo(&name.any, sizeof name, local->text, sizeof local->text, NULL, 0, NI_NUMERICHOST);
    if (getpeername(fd, &name.any, &(socklen_t){sizeof name}) == 0)
        getnameinfo(&name.any, sizeof name, remote->text, sizeof remote->text, NULL, 0, NI_NUMERICHOST);
}

struct host tcp_local_host(int fd)
{
    union ip_sockaddr name = {0};
    return getsockname(fd, &name.any, &(socklen_t){sizeof name}) == 0 ? host_of(&name.any) : (struct host){0};
}

/* ---- Listening ---- */

/* Returns 0 or an errno. */
static int listen_on(const struct host *host, uint16_t *port, bool is_multipath, struct private_fd *socket)
{
    union ip_sockaddr name = sockaddr_of(host, *port);
    if (!create_tcp_socket(host, is_multipath, socket))
        return errno;
    enable_option(socket->fd, SOL_SOCKET, SO_REUSEADDR); /* lets a restarted process bind the same port */
    if (bind(socket->fd, &name.any, sizeof name) < 0 || listen(socket->fd, SOMAXCONN) < 0 ||
        getsockname(socket->fd, &name.any, &(socklen_t){sizeof name}) < 0) {
        private_fd_close(socket);
        return errno;
    }
    *port = ntohs(name.ipv4.sin_port);
    return 0;
}

bool tcp_port_has_host(const struct tcp_port *port, const struct host *host)
{
    for (size_t i = 0; i < port->host_count; i++)
        if (memcmp(&port->hosts[i], host, sizeof *host) == 0)
            return true;
    return false;
}

void tcp_stop_listening(struct tcp_port *port)
{
    while (port->host_count > 0)
        private_fd_close(&port->sockets[--port->host_count]);
}

/* Returns 0 or an errno. Skips an address that cannot be used, such as an IPv6 address that is still tentative. */
static int add_socket(struct tcp_port *port, const struct host *host, bool is_multipath)
{
    if (tcp_port_has_host(port, host))
        return 0;
    const int error = listen_on(host, &port->number, is_multipath, &port->sockets[port->host_count]);
    if (error == 0)
        port->hosts[port->host_count++] = *host;
    return error == EADDRNOTAVAIL || error == EAFNOSUPPORT ? 0 : error;
}

/* Returns 0 or an errno. */
static int listen_on_chosen(const struct tcp_plan *plan, const struct host_list *chosen, struct tcp_port *port)
{
    int error = 0;
    size_t tried = 0;
    while (error == 0 && tried < chosen->count && port->host_count < MAX_HOSTS)
        error = add_socket(port, &chosen->hosts[tried++], plan->is_multipath);
    port->chosen_count = port->host_count;
    port->left_out_count = chosen->count - tried;
    if (error == 0 && plan->adds_loopback)
        error = add_socket(port, &LOOPBACK_HOST, plan->is_multipath);
    if (error == 0 && plan->adds_loopback)
        error = add_socket(port, &LOOPBACK_HOST_V6, plan->is_multipath);
    if (error != 0)
        tcp_stop_listening(port);
    return error;
}

static mcax_status_t fail_to_listen(const struct tcp_plan *plan, int error)
{
    errno = error;
    if (plan->is_multipath && (error == EPROTONOSUPPORT || error == ENOPROTOOPT || error == EINVAL))
        return mcax_fail(MCAX_UNSUPPORTED, "link_multipath is set, but this kernel has no MPTCP, or the sysctl "
                                           "net.mptcp.enabled is 0");
    if (error == EADDRINUSE && plan->first_port == 0)
        return mcax_fail(MCAX_NO_RESOURCE,
                         "cannot listen on TCP, since this machine has no local port left; widen "
                         "net.ipv4.ip_local_port_range, or choose a port outside it (see %s)",
                         plan->settings);
    const char *advice =
        error == EADDRINUSE
            ? "each listener needs a port of its own, so give a range with enough of them, or 0 for any port; "
        : error == EACCES && plan->first_port > 0 && plan->first_port < IPPORT_RESERVED
            ? "a port below 1024 needs root or CAP_NET_BIND_SERVICE; "
            : "";
    if (plan->port_count > 1)
        return mcax_fail_errno("cannot listen on any TCP port from %d to %d (%ssee %s)", plan->first_port,
                               plan->first_port + plan->port_count - 1, advice, plan->settings);
    return mcax_fail_errno("cannot listen on TCP port %d (%ssee %s)", plan->first_port, advice, plan->settings);
}

mcax_status_t tcp_listen(const struct tcp_plan *plan, struct tcp_port *port)
{
    struct host_list chosen;
    mcax_status_t status = interfaces_choose(plan->interfaces, plan->settings, &chosen);
    if (status != MCAX_OK)
        return status;

    /* A port that the kernel picks for the first address may be taken on another, so that needs attempts too. */
    const int attempts = plan->first_port == 0 ? PORT_ATTEMPTS : plan->port_count;
    int error = EADDRINUSE;
    for (int i = 0; i < attempts && (error == EADDRINUSE || error == EACCES) && plan->first_port + i <= UINT16_MAX;
         i++) {
        *port = (struct tcp_port){.number = (uint16_t)(plan->first_port == 0 ? 0 : plan->first_port + i)};
        error = listen_on_chosen(plan, &chosen, port);
    }
    free(chosen.hosts);
    return error == 0 ? MCAX_OK : fail_to_listen(plan, error);
}
