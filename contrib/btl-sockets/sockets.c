/*
 * An example btl: a complete transport over plain sockets, with only the five required operations of mcax/btl.h. The
 * core adds tags, messages of any size, puts, gets, atomics, revocation, GPU memory and thread safety.
 *
 * Each pair of peers has one TCP connection. The leader (see mcax_btl_peer_info_t) listens for it, and sends the other
 * side an invitation in a blob: the port and a random cookie. The other side connects, and sends the cookie first.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <mcax/btl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <unistd.h>

enum { MAX_DATA = 64 << 10, EVENTS_AT_ONCE = 16 };
enum { COUNT_PACKETS, COUNTERS };

struct config {
    size_t eager_limit;
    bool no_delay;
};

struct module {
    const struct config *config;
    uint64_t *counters;
    int epoll_fd;
    struct endpoint *uninvited; /* the endpoints that still wait for the leader's invitation */
};

struct invitation {
    uint64_t cookie, port;
};

/* What precedes each packet's data on the socket. */
struct packet_prefix {
    mcax_btl_header_t header;
    uint64_t size;
};

struct buffer {
    size_t start, end; /* the bytes between these two are still to be sent or delivered */
    char bytes[2 * (sizeof(struct packet_prefix) + MAX_DATA)];
};

struct endpoint {
    struct module *module;
    mcax_btl_peer_t *peer;
    const mcax_btl_peer_info_t *info;
    enum { UNINVITED, LISTENING, DIALING, OPEN, ENDED } state;
    int listener, fd;
    uint64_t cookie;
    struct endpoint *next;
    struct buffer in, out; /* received bytes; bytes that the socket had no room for */
};

/* ---- Sockets ---- */

static int epoll_update(struct endpoint *endpoint, int operation, int fd, uint32_t events)
{
    return epoll_ctl(endpoint->module->epoll_fd, operation, fd, &(struct epoll_event){events, {endpoint}});
}

/* Closing alone would leave the socket in the epoll set if a forked child shares it, so remove it first. */
static void close_socket(struct endpoint *endpoint, int *fd)
{
    if (*fd >= 0) {
        epoll_update(endpoint, EPOLL_CTL_DEL, *fd, 0);
        close(*fd);
    }
    *fd = -1;
}

/* Closes the sockets and tells the core. The caller has already called mcax_fail with the reason. */
static void fail_endpoint(struct endpoint *endpoint)
{
    close_socket(endpoint, &endpoint->listener);
    close_socket(endpoint, &endpoint->fd);
    endpoint->state = ENDED;
    mcax_btl_failed(endpoint->peer);
}

/* Opens a socket, calls `bind_or_connect` on it with the address, and adds it to the epoll set. */
static mcax_status_t open_socket(struct endpoint *endpoint, const char *host, unsigned port,
                                 __typeof__(bind) *bind_or_connect, int *fd)
{
    char service[8];
    struct addrinfo *name, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    snprintf(service, sizeof service, "%u", port & UINT16_MAX);
    int error = getaddrinfo(host, service, &hints, &name);
    if (error != 0)
        return mcax_fail(MCAX_UNREACHABLE, "cannot use the address %s: %s", host, gai_strerror(error));

    mcax_status_t status = MCAX_OK;
    *fd = socket(name->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*fd < 0 || (bind_or_connect(*fd, name->ai_addr, name->ai_addrlen) < 0 && errno != EINPROGRESS) ||
        epoll_update(endpoint, EPOLL_CTL_ADD, *fd, EPOLLIN) < 0)
        status = mcax_fail_errno("cannot open a socket for %s", host);
    freeaddrinfo(name);
    return status;
}

static void become_open(struct endpoint *endpoint)
{
    int no_delay = endpoint->module->config->no_delay;
    setsockopt(endpoint->fd, IPPROTO_TCP, TCP_NODELAY, &no_delay, sizeof no_delay);
    endpoint->state = OPEN;
    mcax_btl_connected(endpoint->peer);
}

/* ---- Sending ---- */

static void compact(struct buffer *buffer)
{
    memmove(buffer->bytes, buffer->bytes + buffer->start, buffer->end - buffer->start);
    buffer->end -= buffer->start;
    buffer->start = 0;
}

/*
 * Writes buffered bytes to the socket, and asks for EPOLLOUT while some are left. It ignores errors: the receive path
 * finds them, after it has delivered every packet that arrived before the error.
 */
static void flush_output(struct endpoint *endpoint, bool was_waiting)
{
    struct buffer *out = &endpoint->out;
    ssize_t sent = send(endpoint->fd, out->bytes + out->start, out->end - out->start, MSG_NOSIGNAL);
    out->start += sent > 0 ? (size_t)sent : 0;
    bool is_waiting = out->start < out->end;
    if (!is_waiting)
        out->start = out->end = 0;
    if (is_waiting != was_waiting)
        epoll_update(endpoint, EPOLL_CTL_MOD, endpoint->fd, is_waiting ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

static void append(struct buffer *buffer, const void *data, size_t size)
{
    if (size > 0)
        memcpy(buffer->bytes + buffer->end, data, size);
    buffer->end += size;
}

/* All packets share one connection, which keeps them in order, so the lane does not matter. */
static mcax_status_t sockets_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                  size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    struct buffer *out = &endpoint->out;
    const struct packet_prefix prefix = {*header, size};
    if (endpoint->state != OPEN || sizeof prefix + size > sizeof out->bytes - out->end)
        return MCAX_BUSY;
    bool was_waiting = out->end > 0;
    append(out, &prefix, sizeof prefix);
    append(out, data, size);
    if (!was_waiting)
        flush_output(endpoint, false);
    mcax_count_locked(&endpoint->module->counters[COUNT_PACKETS], 1);
    return MCAX_OK;
}

/* ---- Receiving ---- */

/* Reads what the socket has into the input buffer. Returns false if the connection has ended. */
static bool read_socket(struct endpoint *endpoint)
{
    struct buffer *in = &endpoint->in;
    compact(in);
    ssize_t got = recv(endpoint->fd, in->bytes + in->end, sizeof in->bytes - in->end, 0);
    in->end += got > 0 ? (size_t)got : 0;
    return got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
}

static void deliver_whole_packets(struct endpoint *endpoint)
{
    struct buffer *in = &endpoint->in;
    for (struct packet_prefix prefix; in->end - in->start >= sizeof prefix; in->start += sizeof prefix + prefix.size) {
        memcpy(&prefix, in->bytes + in->start, sizeof prefix);
        if (prefix.size > MAX_DATA) {
            mcax_fail(MCAX_SYSTEM, "the peer sent a packet that is larger than the sockets btl's limit");
            fail_endpoint(endpoint);
            return;
        }
        if (in->end - in->start - sizeof prefix < prefix.size)
            return;
        mcax_btl_deliver(endpoint->peer, &prefix.header, in->bytes + in->start + sizeof prefix, prefix.size);
    }
}

/* ---- Connecting ---- */

/* On the leader: listens on a free port, and sends the invitation. */
static mcax_status_t send_invitation(struct endpoint *endpoint)
{
    struct sockaddr_in6 name = {0}; /* IPv4 has its port in the same place */
    mcax_status_t status = open_socket(endpoint, endpoint->info->own_host, 0, bind, &endpoint->listener);
    if (status != MCAX_OK)
        return status;
    if (listen(endpoint->listener, SOMAXCONN) < 0 || getentropy(&endpoint->cookie, sizeof endpoint->cookie) < 0 ||
        getsockname(endpoint->listener, (struct sockaddr *)&name, &(socklen_t){sizeof name}) < 0)
        return mcax_fail_errno("cannot listen on %s", endpoint->info->own_host);
    endpoint->state = LISTENING;
    const struct invitation invitation = {endpoint->cookie, ntohs(name.sin6_port)};
    return mcax_btl_send_blob(endpoint->peer, &invitation, sizeof invitation, -1);
}

/*
 * On the other side: starts to connect. mcax_btl_connected is called only once the socket has connected, so that the
 * core can still try another btl if the connection is refused.
 */
static void accept_invitation(struct endpoint *endpoint, struct invitation invitation)
{
    endpoint->state = DIALING;
    append(&endpoint->out, &invitation.cookie, sizeof invitation.cookie);
    if (open_socket(endpoint, endpoint->info->host, (unsigned)invitation.port, connect, &endpoint->fd) == MCAX_OK)
        epoll_update(endpoint, EPOLL_CTL_MOD, endpoint->fd, EPOLLIN | EPOLLOUT);
    else
        fail_endpoint(endpoint);
}

static bool look_for_invitations(struct module *module)
{
    bool has_found = false;
    for (struct endpoint **link = &module->uninvited, *endpoint; (endpoint = *link) != NULL;) {
        struct invitation invitation;
        if (mcax_btl_take_blob(endpoint->peer, &invitation, sizeof invitation) == sizeof invitation) {
            *link = endpoint->next;
            accept_invitation(endpoint, invitation);
            has_found = true;
        } else {
            link = &endpoint->next;
        }
    }
    return has_found;
}

/*
 * On the leader: accepts an incoming connection, and reads its cookie. Anyone can connect to the port, so a connection
 * is taken for the peer's only once it has sent the cookie. Until then, a newer connection replaces it.
 */
static void accept_connection(struct endpoint *endpoint)
{
    struct buffer *in = &endpoint->in;
    int fd = accept4(endpoint->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) {
        close_socket(endpoint, &endpoint->fd);
        endpoint->fd = fd;
        in->end = 0;
    }
    if (fd >= 0 ? epoll_update(endpoint, EPOLL_CTL_ADD, fd, EPOLLIN) < 0 : errno != EAGAIN && errno != ECONNABORTED) {
        mcax_fail_errno("cannot accept the peer's connection");
        fail_endpoint(endpoint);
        return;
    }
    bool is_connected = endpoint->fd >= 0 && read_socket(endpoint);
    if (is_connected && in->end < sizeof endpoint->cookie)
        return;
    if (!is_connected || memcmp(in->bytes, &endpoint->cookie, sizeof endpoint->cookie) != 0) {
        close_socket(endpoint, &endpoint->fd);
        return;
    }
    in->start = sizeof endpoint->cookie;
    close_socket(endpoint, &endpoint->listener);
    become_open(endpoint);
    deliver_whole_packets(endpoint);
}

static void sockets_disconnect(void *opaque)
{
    struct endpoint *endpoint = opaque, **link = &endpoint->module->uninvited;
    while (*link && *link != endpoint)
        link = &(*link)->next;
    if (*link)
        *link = endpoint->next;
    close_socket(endpoint, &endpoint->listener);
    close_socket(endpoint, &endpoint->fd);
    free(endpoint);
}

static mcax_status_t sockets_connect(void *opaque, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                     mcax_btl_connection_t *connection)
{
    struct module *module = opaque;
    struct endpoint *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint)
        return mcax_fail_errno("cannot allocate an endpoint");
    endpoint->module = module;
    endpoint->peer = peer;
    endpoint->info = info;
    endpoint->listener = endpoint->fd = -1;

    mcax_status_t status = info->is_leader ? send_invitation(endpoint) : MCAX_OK;
    if (status != MCAX_OK) {
        sockets_disconnect(endpoint);
        return status;
    }
    if (!info->is_leader) {
        endpoint->next = module->uninvited;
        module->uninvited = endpoint;
    }
    *connection = (mcax_btl_connection_t){
        .endpoint = endpoint, .max_send_size = MAX_DATA, .eager_limit = module->config->eager_limit};
    return MCAX_BUSY;
}

/* ---- Progress ---- */

static void handle_events(struct endpoint *endpoint, uint32_t events)
{
    if (endpoint->state == LISTENING) {
        accept_connection(endpoint);
        return;
    }
    if (endpoint->state == DIALING && events == EPOLLOUT)
        become_open(endpoint);
    if (endpoint->state == OPEN && (events & EPOLLOUT))
        flush_output(endpoint, true);
    if (endpoint->state == ENDED || events == EPOLLOUT)
        return;
    if (read_socket(endpoint)) {
        deliver_whole_packets(endpoint);
    } else {
        mcax_fail(MCAX_PEER_LOST, "the TCP connection to the peer was refused, closed or reset");
        fail_endpoint(endpoint);
    }
}

static bool sockets_progress(void *opaque)
{
    struct module *module = opaque;
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(module->epoll_fd, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++)
        handle_events(events[i].data.ptr, events[i].events);
    return look_for_invitations(module) || count > 0;
}

/* The epoll descriptor is readable whenever one of its sockets is ready, so there is nothing to arm. */
static mcax_status_t sockets_arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    (void)wake;
    *fd = ((struct module *)module)->epoll_fd;
    return MCAX_OK;
}

/* ---- The component ---- */

static mcax_status_t sockets_open(mcax_instance_t *instance, const void *config, void **opened)
{
    struct module *module = malloc(sizeof *module);
    int epoll_fd = module ? epoll_create1(EPOLL_CLOEXEC) : -1;
    if (epoll_fd < 0) {
        free(module);
        return mcax_fail_errno("cannot create the sockets btl's module");
    }
    *module = (struct module){.config = config, .counters = mcax_counters(instance), .epoll_fd = epoll_fd};
    *opened = module;
    return MCAX_OK;
}

static void sockets_close(void *module)
{
    close(((struct module *)module)->epoll_fd);
    free(module);
}

static const mcax_param_t params[] = {
    {MCAX_SIZE_PARAM(struct config, eager_limit), .default_text = "256k", .max = 1 << 24, .level = 4,
     .help = "Messages up to this size are sent eagerly, without waiting for the receiver."},
    {MCAX_BOOL_PARAM(struct config, no_delay), .default_text = "true", .level = 6,
     .help = "Set TCP_NODELAY, so that small packets are sent at once."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {[COUNT_PACKETS] = {"packets", "Packets sent."}};

static const mcax_btl_ops_t ops = {
    .size = sizeof ops,
    .connect = sockets_connect,
    .disconnect = sockets_disconnect,
    .send = sockets_send,
    .progress = sockets_progress,
    .arm = sockets_arm,
    .uses_network = true,
};

MCAX_EXPORT const mcax_component_t mcax_btl_sockets_component = {
    MCAX_BTL_COMPONENT("sockets"),
    .version = "1.0",
    .priority = 10,
    .ops = &ops,
    .params = params,
    .config_size = sizeof(struct config),
    .counters = counters,
    .open = sockets_open,
    .close = sockets_close,
};
