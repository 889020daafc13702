/*
 * A complete btl over plain sockets, with only the five required operations. The core adds tags, any size of message,
 * puts, gets, atomics, revocation, GPU memory and threads.
 *
 * Each pair has one connection. The leader listens for it, and sends the port and a cookie over the control link.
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
    struct endpoint *uninvited; /* those that wait for the leader's blob */
};

struct invitation {
    uint64_t cookie, port;
};

/* What precedes each packet's data. */
struct frame {
    mcax_btl_header_t header;
    uint64_t size;
};

struct buffer {
    size_t start, end;
    char bytes[2 * (sizeof(struct frame) + MAX_DATA)];
};

struct endpoint {
    struct module *module;
    mcax_btl_peer_t *peer;
    const mcax_btl_peer_info_t *info;
    enum { UNINVITED, LISTENING, DIALING, OPEN, ENDED } state;
    int listener, fd;
    uint64_t cookie;
    struct endpoint *next;
    struct buffer in, out; /* `out` holds what the socket had no room for */
};

/* ---- Sockets ---- */

static int watch(struct endpoint *endpoint, int operation, int fd, uint32_t events)
{
    return epoll_ctl(endpoint->module->epoll_fd, operation, fd, &(struct epoll_event){events, {endpoint}});
}

/* A forked child may share the socket, so closing alone would not end the watch. */
static void drop(struct endpoint *endpoint, int *fd)
{
    if (*fd >= 0) {
        watch(endpoint, EPOLL_CTL_DEL, *fd, 0);
        close(*fd);
    }
    *fd = -1;
}

/* The reason is in mcax_last_error. */
static void fail(struct endpoint *endpoint)
{
    drop(endpoint, &endpoint->listener);
    drop(endpoint, &endpoint->fd);
    endpoint->state = ENDED;
    mcax_btl_failed(endpoint->peer);
}

/* Opens a watched socket, and calls `join`, which is bind or connect, with the address. */
static mcax_status_t open_socket(struct endpoint *endpoint, const char *host, unsigned port, __typeof__(bind) *join,
                                 int *fd)
{
    char service[8];
    struct addrinfo *name, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    snprintf(service, sizeof service, "%u", port & UINT16_MAX);
    int error = getaddrinfo(host, service, &hints, &name);
    if (error != 0)
        return mcax_fail(MCAX_UNREACHABLE, "cannot use the address %s: %s", host, gai_strerror(error));

    mcax_status_t status = MCAX_OK;
    *fd = socket(name->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*fd < 0 || (join(*fd, name->ai_addr, name->ai_addrlen) < 0 && errno != EINPROGRESS) ||
        watch(endpoint, EPOLL_CTL_ADD, *fd, EPOLLIN) < 0)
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

/* Errors are left for the reading side to find, once it has delivered all that came before. */
static void flush(struct endpoint *endpoint, bool was_waiting)
{
    struct buffer *out = &endpoint->out;
    ssize_t sent = send(endpoint->fd, out->bytes + out->start, out->end - out->start, MSG_NOSIGNAL);
    out->start += sent > 0 ? (size_t)sent : 0;
    bool is_waiting = out->start < out->end;
    if (!is_waiting)
        out->start = out->end = 0;
    if (is_waiting != was_waiting)
        watch(endpoint, EPOLL_CTL_MOD, endpoint->fd, is_waiting ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

static void append(struct buffer *buffer, const void *data, size_t size)
{
    if (size > 0)
        memcpy(buffer->bytes + buffer->end, data, size);
    buffer->end += size;
}

/* One connection keeps every lane in order. */
static mcax_status_t tcp_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data,
                              size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    struct buffer *out = &endpoint->out;
    const struct frame frame = {*header, size};
    if (endpoint->state != OPEN || sizeof frame + size > sizeof out->bytes - out->end)
        return MCAX_BUSY;
    bool was_waiting = out->end > 0;
    append(out, &frame, sizeof frame);
    append(out, data, size);
    if (!was_waiting)
        flush(endpoint, false);
    mcax_count_locked(&endpoint->module->counters[COUNT_PACKETS], 1);
    return MCAX_OK;
}

/* ---- Receiving ---- */

/* Returns false if the connection has ended. */
static bool fill(struct endpoint *endpoint)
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
    for (struct frame frame; in->end - in->start >= sizeof frame; in->start += sizeof frame + frame.size) {
        memcpy(&frame, in->bytes + in->start, sizeof frame);
        if (frame.size > MAX_DATA) {
            mcax_fail(MCAX_SYSTEM, "the peer sent a packet of an impossible size");
            fail(endpoint);
            return;
        }
        if (in->end - in->start - sizeof frame < frame.size)
            return;
        mcax_btl_deliver(endpoint->peer, &frame.header, in->bytes + in->start + sizeof frame, frame.size);
    }
}

/* ---- Connecting ---- */

static mcax_status_t invite(struct endpoint *endpoint)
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

/* The core hears of success only once the socket has connected, so that after a refusal it can try another btl. */
static void accept_invitation(struct endpoint *endpoint, struct invitation invitation)
{
    endpoint->state = DIALING;
    append(&endpoint->out, &invitation.cookie, sizeof invitation.cookie);
    if (open_socket(endpoint, endpoint->info->host, (unsigned)invitation.port, connect, &endpoint->fd) == MCAX_OK)
        watch(endpoint, EPOLL_CTL_MOD, endpoint->fd, EPOLLIN | EPOLLOUT);
    else
        fail(endpoint);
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

/* A caller counts once it has shown the cookie. Until then, any later one replaces it. */
static void take_call(struct endpoint *endpoint)
{
    struct buffer *in = &endpoint->in;
    int fd = accept4(endpoint->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) {
        drop(endpoint, &endpoint->fd);
        endpoint->fd = fd;
        in->end = 0;
    }
    if (fd >= 0 ? watch(endpoint, EPOLL_CTL_ADD, fd, EPOLLIN) < 0 : errno != EAGAIN && errno != ECONNABORTED) {
        mcax_fail_errno("cannot accept the peer's connection");
        fail(endpoint);
        return;
    }
    bool is_there = endpoint->fd >= 0 && fill(endpoint);
    if (is_there && in->end < sizeof endpoint->cookie)
        return;
    if (!is_there || memcmp(in->bytes, &endpoint->cookie, sizeof endpoint->cookie) != 0) {
        drop(endpoint, &endpoint->fd);
        return;
    }
    in->start = sizeof endpoint->cookie;
    drop(endpoint, &endpoint->listener);
    become_open(endpoint);
    deliver_whole_packets(endpoint);
}

static void tcp_disconnect(void *opaque)
{
    struct endpoint *endpoint = opaque, **link = &endpoint->module->uninvited;
    while (*link && *link != endpoint)
        link = &(*link)->next;
    if (*link)
        *link = endpoint->next;
    drop(endpoint, &endpoint->listener);
    drop(endpoint, &endpoint->fd);
    free(endpoint);
}

static mcax_status_t tcp_connect(void *opaque, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                 mcax_btl_connection_t *connection)
{
    struct module *module = opaque;
    struct endpoint *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint)
        return mcax_fail_errno("cannot add an endpoint");
    endpoint->module = module;
    endpoint->peer = peer;
    endpoint->info = info;
    endpoint->listener = endpoint->fd = -1;

    mcax_status_t status = info->is_leader ? invite(endpoint) : MCAX_OK;
    if (status != MCAX_OK) {
        tcp_disconnect(endpoint);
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

static void serve(struct endpoint *endpoint, uint32_t events)
{
    if (endpoint->state == LISTENING) {
        take_call(endpoint);
        return;
    }
    if (endpoint->state == DIALING && events == EPOLLOUT)
        become_open(endpoint);
    if (endpoint->state == OPEN && (events & EPOLLOUT))
        flush(endpoint, true);
    if (endpoint->state == ENDED || events == EPOLLOUT)
        return;
    if (fill(endpoint)) {
        deliver_whole_packets(endpoint);
    } else {
        mcax_fail(MCAX_PEER_LOST, "the peer has died, or its connection was refused or cut");
        fail(endpoint);
    }
}

static bool tcp_progress(void *opaque)
{
    struct module *module = opaque;
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(module->epoll_fd, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++)
        serve(events[i].data.ptr, events[i].events);
    return look_for_invitations(module) || count > 0;
}

/* An epoll descriptor is readable whenever one of its sockets is ready, so there is nothing to arm. */
static mcax_status_t tcp_arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    (void)wake;
    *fd = ((struct module *)module)->epoll_fd;
    return MCAX_OK;
}

/* ---- The component ---- */

static mcax_status_t tcp_open(mcax_instance_t *instance, const void *config, void **opened)
{
    struct module *module = malloc(sizeof *module);
    int epoll_fd = module ? epoll_create1(EPOLL_CLOEXEC) : -1;
    if (epoll_fd < 0) {
        free(module);
        return mcax_fail_errno("cannot open tcp");
    }
    *module = (struct module){.config = config, .counters = mcax_counters(instance), .epoll_fd = epoll_fd};
    *opened = module;
    return MCAX_OK;
}

static void tcp_close(void *module)
{
    close(((struct module *)module)->epoll_fd);
    free(module);
}

static const mcax_param_t params[] = {
    {MCAX_SIZE_PARAM(struct config, eager_limit), .default_text = "256k", .max = 1 << 24, .level = 4,
     .help = "Messages up to this size are sent without waiting for the receiver."},
    {MCAX_BOOL_PARAM(struct config, no_delay), .default_text = "true", .level = 6,
     .help = "Send small packets at once."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {[COUNT_PACKETS] = {"packets", "Packets sent."}};

static const mcax_btl_ops_t ops = {
    .size = sizeof ops,
    .connect = tcp_connect,
    .disconnect = tcp_disconnect,
    .send = tcp_send,
    .progress = tcp_progress,
    .arm = tcp_arm,
    .uses_network = true,
};

MCAX_EXPORT const mcax_component_t mcax_btl_tcp_component = {
    MCAX_BTL_COMPONENT("tcp"),
    .version = "1.0",
    .priority = 10,
    .ops = &ops,
    .params = params,
    .config_size = sizeof(struct config),
    .counters = counters,
    .open = tcp_open,
    .close = tcp_close,
};
