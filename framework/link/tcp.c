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

static bool create_tcp_socket(const struct host *host, struct private_fd *file)
{
    private_fd_prepare();
    return private_fd_adopt(file, socket(family_of(host), SOCK_STREAM | SOCKET_FLAGS, 0));
}

int tcp_dial(const struct host *host, uint16_t port, struct private_fd *socket)
{
    union ip_sockaddr name = sockaddr_of(host, port);
    if (!create_tcp_socket(host, socket))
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
    *host = (struct host){.size = family == AF_INET ? sizeof(struct in_addr) : sizeof(struct in6_addr)};
    memcpy(host->bytes, family == AF_INET ? (const void *)&name->ipv4.sin_addr : &name->ipv6.sin6_addr, host->size);
    bool is_named = is_listed(list, interface->ifa_name, host);
    return selection_names_some(list) ? is_named : !is_named && !(interface->ifa_flags & IFF_LOOPBACK);
}

static mcax_status_t check_subnets(struct selection list)
{
    for (struct slice item; selection_take(&list, &item);)
        if (memchr(item.start, '/', slice_length(item)) && !parse_subnet(item, &(struct subnet){0}))
            return mcax_fail(MCAX_INVALID, "link_interfaces has \"%.*s\", which is not a subnet such as 10.1.0.0/16",
                             SLICE_ARGS(item));
    return MCAX_OK;
}

/* ---- Listening ---- */

/* Returns 0 or an errno. */
static int listen_on(const struct host *host, uint16_t *port, struct private_fd *socket)
{
    union ip_sockaddr name = sockaddr_of(host, *port);
    if (!create_tcp_socket(host, socket))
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

static bool has_host(const struct address *address, const struct host *host)
{
    for (size_t i = 0; i < address->host_count; i++)
        if (memcmp(&address->hosts[i], host, sizeof *host) == 0)
            return true;
    return false;
}

/* Takes IPv4 addresses first, since only MAX_HOSTS fit. Returns 0 or an errno. */
static int listen_on_chosen(struct selection list, const struct ifaddrs *all, struct address *address,
                            struct private_fd *sockets)
{
    int error = 0;
    for (int family = AF_INET; family != 0; family = family == AF_INET ? AF_INET6 : 0) {
        for (const struct ifaddrs *next = all; next && error == 0 && address->host_count < MAX_HOSTS;
             next = next->ifa_next) {
            struct host *host = &address->hosts[address->host_count];
            if (!is_chosen(list, next, family, host) || has_host(address, host))
                continue;
            error = listen_on(host, &address->port, &sockets[address->host_count]);
            address->host_count += error == 0;
            /* Skip an address that cannot be used, such as an IPv6 address that is still tentative. */
            if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT)
                error = 0;
        }
    }
    while (error != 0 && address->host_count > 0)
        private_fd_close(&sockets[--address->host_count]);
    return error;
}

mcax_status_t tcp_listen(const char *interfaces, int port, struct address *address,
                         struct private_fd sockets[MAX_HOSTS])
{
    struct selection list;
    struct ifaddrs *all;
    mcax_status_t status = selection_parse(interfaces, &list);
    if (status == MCAX_OK)
        status = check_subnets(list);
    if (status != MCAX_OK)
        return status;
    if (getifaddrs(&all) < 0)
        return mcax_fail_errno("cannot list the network interfaces (btl=smcuda does not need them)");

    int error, attempts = 0;
    do { /* a port that is free on the first address may be taken on another */
        address->port = (uint16_t)port;
        error = listen_on_chosen(list, all, address, sockets);
    } while (error == EADDRINUSE && port == 0 && ++attempts < PORT_ATTEMPTS);
    freeifaddrs(all);

    errno = error;
    if (error != 0)
        return mcax_fail_errno("cannot listen on TCP port %d; see link_port and link_interfaces", address->port);
    if (address->host_count == 0 && selection_names_some(list))
        return mcax_fail(
            MCAX_INVALID,
            "link_interfaces is \"%s\", but no interface that is up matches; `ip -brief address` lists them",
            interfaces);
    return MCAX_OK;
}
