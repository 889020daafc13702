/* Accepts incoming connections, and waits for the first frame of each. */
#include "link/listener.h"

#include "link/socket.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <utlist.h>

enum { MAX_INCOMING = 256, MAX_FIRST_FRAME_SIZE = 4096, ACCEPTS_AT_ONCE = 16 };
#define PAUSE_WHEN_EXHAUSTED (10 * MILLISECOND)

struct listening_port {
    const void *purpose;
    struct tcp_port tcp;
    struct listening_port *next;
};

/* An accepted connection whose first frame has not arrived yet. */
struct incoming {
    struct listener *listener;
    struct link *link;
    struct timer deadline;
    struct incoming *prev, *next;
};

/* Frees the entry and returns its link, which the caller then owns. */
static struct link *detach_incoming(struct incoming *incoming)
{
    struct listener *listener = incoming->listener;
    struct link *link = incoming->link;
    timer_clear(listener->loop, &incoming->deadline);
    DL_DELETE(listener->incoming_list, incoming);
    listener->incoming_count--;
    free(incoming);
    link->max_frame_size = MAX_FRAME_SIZE;
    return link;
}

/* Dropping a genuine peer's connection is harmless, because that peer dials again. */
static void drop_incoming(void *incoming)
{
    link_destroy(detach_incoming(incoming));
}

static void receive_first_frame(void *arg)
{
    struct incoming *incoming = arg;
    struct listener *listener = incoming->listener;
    struct frame frame;
    mcax_status_t status = link_receive(incoming->link, &frame);
    if (status == MCAX_OK) {
        listener->on_hello(listener->arg, detach_incoming(incoming), &frame);
        frame_release(&frame);
    } else if (status != MCAX_BUSY) {
        drop_incoming(incoming);
    }
}

/* Unauthenticated connections may take only an eighth of the process's descriptors. */
static size_t incoming_limit(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur / 8 < MAX_INCOMING ? limit.rlim_cur / 8 + 1
                                                                                      : MAX_INCOMING;
}

static void list_incoming(struct listener *listener, struct incoming *incoming, struct link *link)
{
    if (listener->incoming_count >= incoming_limit())
        drop_incoming(listener->incoming_list);
    *incoming = (struct incoming){listener, link, .deadline = {.fire = drop_incoming, .arg = incoming}};
    link->max_frame_size = MAX_FIRST_FRAME_SIZE;
    DL_APPEND(listener->incoming_list, incoming);
    listener->incoming_count++;
    timer_set(listener->loop, &incoming->deadline, listener->hello_timeout);
}

bool listener_keep(struct listener *listener, struct link *link)
{
    struct incoming *incoming = malloc(sizeof *incoming);
    if (!incoming)
        return false;
    link->on_event = (struct watch){receive_first_frame, incoming};
    list_incoming(listener, incoming, link);
    return true;
}

/* Accepts one connection, dropping the oldest if there are too many. Returns 0 or an errno. */
static int accept_one(struct listener *listener, const struct private_fd *socket)
{
    struct incoming *incoming = malloc(sizeof *incoming);
    struct link *link = link_create(listener->loop);
    int error = ENOMEM;
    if (incoming && link) {
        link->is_accepted = true;
        link->is_tcp = socket != &listener->socket;
        error = link->is_tcp ? tcp_accept(socket->fd, &link->socket)
                             : socket_accept(listener->address, socket->fd, &link->socket, &link->pid);
    }
    if (error == 0 && link_start(link, (struct watch){receive_first_frame, incoming}) != MCAX_OK)
        error = ENOMEM;
    if (!incoming || error != 0) {
        link_destroy(link);
        free(incoming);
        return error;
    }

    list_incoming(listener, incoming, link);
    receive_first_frame(incoming);
    return 0;
}

/* Index 0 is the Unix socket, and the TCP sockets follow. Returns NULL past the last. */
static struct private_fd *socket_at(struct listener *listener, size_t index)
{
    if (index-- == 0)
        return &listener->socket;
    struct listening_port *port = listener->ports;
    for (; port && index >= port->tcp.host_count; port = port->next)
        index -= port->tcp.host_count;
    return port ? &port->tcp.sockets[index] : NULL;
}

static void set_listen_events(struct listener *listener, uint32_t events)
{
    for (size_t i = 0; socket_at(listener, i); i++)
        loop_change(listener->loop, socket_at(listener, i)->fd, events);
}

static void resume_accepting(void *listener)
{
    set_listen_events(listener, EPOLLIN);
}

/* Without a free descriptor, accept fails whether or not a connection waits. */
static bool has_waiting_connection(const struct private_fd *socket)
{
    return poll(&(struct pollfd){socket->fd, POLLIN, 0}, 1, 0) > 0;
}

static void accept_connections(void *arg)
{
    struct listener *listener = arg;
    for (size_t i = 0; socket_at(listener, i); i++) {
        int error = 0;
        for (int accepted = 0; accepted < ACCEPTS_AT_ONCE && (error == 0 || error == EPERM || error == ECONNABORTED);
             accepted++)
            error = accept_one(listener, socket_at(listener, i));
        /* The socket stays readable, so stop watching it for a while, or the event loop would spin. */
        if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) {
            if (listener->incoming_list)
                drop_incoming(listener->incoming_list);
            else if (has_waiting_connection(socket_at(listener, i)))
                listener->on_exhausted(listener->arg);
            set_listen_events(listener, 0);
            timer_set(listener->loop, &listener->pause, PAUSE_WHEN_EXHAUSTED);
        }
    }
}

mcax_status_t listener_open(struct listener *listener)
{
    listener->pause = (struct timer){.fire = resume_accepting, .arg = listener};
    mcax_status_t status = socket_listen(listener->address, &listener->socket);
    if (status == MCAX_OK)
        status = loop_watch(listener->loop, listener->socket.fd, EPOLLIN, (struct watch){accept_connections, listener});
    if (status != MCAX_OK)
        listener_close(listener);
    return status;
}

static void close_port(struct listener *listener, struct listening_port *port)
{
    for (size_t i = 0; i < port->tcp.host_count; i++)
        loop_unwatch(listener->loop, port->tcp.sockets[i].fd);
    tcp_stop_listening(&port->tcp);
    free(port);
}

const struct tcp_port *listener_find_port(const struct listener *listener, const void *purpose)
{
    const struct listening_port *port;
    LL_SEARCH_SCALAR(listener->ports, port, purpose, purpose);
    return port ? &port->tcp : NULL;
}

mcax_status_t listener_add_port(struct listener *listener, const void *purpose, const struct tcp_plan *plan,
                                const struct tcp_port **port)
{
    *port = listener_find_port(listener, purpose);
    if (*port)
        return MCAX_OK;
    if (listener->socket.fd < 0)
        return mcax_fail(MCAX_CANCELLED, "the context is being closed");
    struct listening_port *added = calloc(1, sizeof *added);
    if (!added)
        return mcax_fail_errno("cannot listen on a TCP port");
    mcax_status_t status = tcp_listen(plan, &added->tcp);
    for (size_t i = 0; status == MCAX_OK && i < added->tcp.host_count; i++)
        status =
            loop_watch(listener->loop, added->tcp.sockets[i].fd, EPOLLIN, (struct watch){accept_connections, listener});
    if (status != MCAX_OK) {
        close_port(listener, added);
        return status;
    }
    added->purpose = purpose;
    LL_APPEND(listener->ports, added);
    *port = &added->tcp;
    return MCAX_OK;
}

void listener_close(struct listener *listener)
{
    if (listener->socket.fd < 0)
        return;
    struct incoming *incoming, *next;
    DL_FOREACH_SAFE(listener->incoming_list, incoming, next)
        drop_incoming(incoming);
    timer_clear(listener->loop, &listener->pause);
    while (listener->ports) {
        struct listening_port *port = listener->ports;
        listener->ports = port->next;
        close_port(listener, port);
    }
    loop_unwatch(listener->loop, listener->socket.fd);
    socket_stop_listening(listener->address, &listener->socket);
}
