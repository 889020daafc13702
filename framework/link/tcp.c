/* Creates the control link's TCP sockets, and chooses the IP addresses to listen on from link_interfaces. */
#include "link/tcp.h"

#include "mca/selection.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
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

int tcp_dial(const struct host *host, uint16_t port, bool is_multipath, struct private_fd *socket)
{
    union ip_sockaddr name = sockaddr_of(host, port);
    if (!create_tcp_socket(host, is_multipath, socket))
        return errno;
    enable_option(socket->fd, IPPROTO_TCP, TCP_NODELAY);
    if (connect(socket->fd, &name.any, sizeof name) == 0 || errno == EINPROGRESS || errno == EINTR)
        return 0;
    private_fd_close(socket);
    return errno;
}

int tcp_accept(int listener, struct private_fd *socket)
{
    private_fd_prepare();
    if (!private_fd_adopt(socket, accept4(listener, NULL, NULL, SOCKET_FLAGS)))
        return errno;
    enable_option(socket->fd, IPPROTO_TCP, TCP_NODELAY);
    return 0;
}

void tcp_get_addresses(int fd, struct host_text *local, struct host_text *remote)
{
    union ip_sockaddr name;
    if (getsockname(fd, &name.any, &(socklen_t){sizeof name}) == 0)
        getnameinfo(&name.any, sizeof name, local->text, sizeof local->text, NULL, 0, NI_NUMERICHOST);
    if (getpeername(fd, &name.any, &(socklen_t){sizeof name}) == 0)
        getnameinfo(&name.any, sizeof name, remote->text, sizeof remote->text, NULL, 0, NI_NUMERICHOST);
}

static struct host_port host_port_of(const union ip_sockaddr *name)
{
    const bool is_ipv4 = name->any.sa_family == AF_INET;
    struct host_port made = {{.size = is_ipv4 ? sizeof(struct in_addr) : sizeof(struct in6_addr)},
                             ntohs(name->ipv4.sin_port)};
    memcpy(made.host.bytes, is_ipv4 ? (const void *)&name->ipv4.sin_addr : &name->ipv6.sin6_addr, made.host.size);
    return made;
}

struct host_port tcp_local_end(int fd)
{
    union ip_sockaddr name = {0};
    return getsockname(fd, &name.any, &(socklen_t){sizeof name}) == 0 ? host_port_of(&name) : (struct host_port){0};
}

/* ---- Choosing the addresses ---- */

struct subnet {
    struct host host;
    unsigned bits;
};

/* Parses a subnet such as "10.1.0.0/16" or "fd00::/8", or a single IP address. Returns false for anything else. */
static bool parse_subnet(struct slice item, struct subnet *subnet)
{
    char text[INET6_ADDRSTRLEN + 8], *rest = "";
    snprintf(text, sizeof text, "%.*s", SLICE_ARGS(item));
    char *slash = strchr(text, '/');
    if (slash)
        *slash++ = '\0';
    subnet->host.size = strchr(text, ':') ? sizeof(struct in6_addr) : sizeof(struct in_addr);
    unsigned long bits = slash ? strtoul(slash, &rest, 10) : 8UL * subnet->host.size;
    subnet->bits = (unsigned)bits;
    return inet_pton(family_of(&subnet->host), text, subnet->host.bytes) == 1 && rest != slash && !*rest &&
           bits <= 8UL * subnet->host.size;
}

static bool subnet_contains(const struct subnet *subnet, const struct host *host)
{
    unsigned bytes = subnet->bits / 8, bits = subnet->bits % 8;
    return host->size == subnet->host.size && memcmp(host->bytes, subnet->host.bytes, bytes) == 0 &&
           (bits == 0 || (host->bytes[bytes] ^ subnet->host.bytes[bytes]) >> (8 - bits) == 0);
}

static bool is_listed(struct selection list, const char *interface, const struct host *host)
{
    struct subnet subnet;
    for (struct slice item; selection_take(&list, &item);)
        if (slice_is(item, interface) || (parse_subnet(item, &subnet) && subnet_contains(&subnet, host)))
            return true;
    return false;
}

/*
 * Whether to listen on this interface's address, which is stored in *host. Loopback is used only if the list names it,
 * since the Unix socket serves this machine. IPv6 link-local addresses never are, since a peer would need a scope id.
 */
static bool is_chosen(struct selection list, const struct ifaddrs *interface, int family, struct host *host)
{
    const union ip_sockaddr *name = (const union ip_sockaddr *)interface->ifa_addr;
    if (!name || name->any.sa_family != family || !(interface->ifa_flags & IFF_UP) ||
        (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&name->ipv6.sin6_addr)))
        return false;
    *host = host_port_of(name).host;
    bool is_named = is_listed(list, interface->ifa_name, host);
    return selection_names_some(list) ? is_named : !is_named && !(interface->ifa_flags & IFF_LOOPBACK);
}

static mcax_status_t check_subnets(const struct tcp_plan *plan, struct selection list)
{
    for (struct slice item; selection_take(&list, &item);)
        if (memchr(item.start, '/', slice_length(item)) && !parse_subnet(item, &(struct subnet){0}))
            return mcax_fail(MCAX_INVALID, "\"%.*s\" is not a subnet such as 10.1.0.0/16; see %s", SLICE_ARGS(item),
                             plan->settings);
    return MCAX_OK;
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

/* Takes IPv4 addresses first, since only MAX_HOSTS fit. Returns 0 or an errno. */
static int listen_on_chosen(struct selection list, const struct ifaddrs *all, bool is_multipath, struct tcp_port *port)
{
    int error = 0;
    for (int family = AF_INET; family != 0; family = family == AF_INET ? AF_INET6 : 0) {
        for (const struct ifaddrs *next = all; next && error == 0 && port->host_count < MAX_HOSTS;
             next = next->ifa_next) {
            struct host *host = &port->hosts[port->host_count];
            if (!is_chosen(list, next, family, host) || tcp_port_has_host(port, host))
                continue;
            error = listen_on(host, &port->number, is_multipath, &port->sockets[port->host_count]);
            port->host_count += error == 0;
            /* Skip an address that cannot be used, such as an IPv6 address that is still tentative. */
            if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT)
                error = 0;
        }
    }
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
    if (plan->port_count > 1)
        return mcax_fail_errno("cannot listen on any TCP port from %d to %d (see %s)", plan->first_port,
                               plan->first_port + plan->port_count - 1, plan->settings);
    return mcax_fail_errno("cannot listen on TCP port %d (see %s)", plan->first_port, plan->settings);
}

mcax_status_t tcp_listen(const struct tcp_plan *plan, struct tcp_port *port)
{
    struct selection list;
    struct ifaddrs *all;
    mcax_status_t status = selection_parse(plan->interfaces, &list);
    if (status == MCAX_OK)
        status = check_subnets(plan, list);
    if (status != MCAX_OK)
        return status;
    if (getifaddrs(&all) < 0)
        return mcax_fail_errno("cannot list the network interfaces (btl=smcuda does not need them)");

    /* A port that the kernel picks for the first address may be taken on another, so that needs attempts too. */
    const int attempts = plan->first_port == 0 ? PORT_ATTEMPTS : plan->port_count;
    int error = EADDRINUSE;
    for (int i = 0; i < attempts && (error == EADDRINUSE || error == EACCES) && plan->first_port + i <= UINT16_MAX;
         i++) {
        *port = (struct tcp_port){.number = (uint16_t)(plan->first_port == 0 ? 0 : plan->first_port + i)};
        error = listen_on_chosen(list, all, plan->is_multipath, port);
    }
    freeifaddrs(all);

    if (error != 0)
        return fail_to_listen(plan, error);
    if (port->host_count == 0 && selection_names_some(list))
        return mcax_fail(MCAX_INVALID,
                         "no interface that is up matches \"%s\" (see %s); `ip -brief address` lists them",
                         plan->interfaces, plan->settings);
    return MCAX_OK;
}
