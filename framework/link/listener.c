#include "link/listener.h"

#include "link/socket.h"
#include "link/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <utlist.h>

enum { MAX_CALLERS = 256, ACCEPTS_AT_ONCE = 16 };
#define PAUSE_WHEN_EXHAUSTED (10 * MILLISECOND)

struct caller {
    struct listener *listener;
    struct link *link;
    struct timer deadline;
    struct caller *prev, *next;
};

static struct link *forget_caller(struct caller *caller)
{
    struct listener *listener = caller->listener;
    struct link *link = caller->link;
    timer_clear(listener->loop, &caller->deadline);
    DL_DELETE(listener->callers, caller);
    listener->caller_count--;
    free(caller);
    return link;
}

/* A real peer that is turned away dials again. */
static void turn_away(void *caller)
{
    link_destroy(forget_caller(caller));
}

static void hear_caller(void *arg)
{
    struct caller *caller = arg;
    struct listener *listener = caller->listener;
    struct frame frame;
    mcax_status_t status = link_receive(caller->link, &frame);
    if (status == MCAX_OK) {
        listener->greet(listener->arg, forget_caller(caller), &frame);
        frame_release(&frame);
    } else if (status != MCAX_BUSY) {
        turn_away(caller);
    }
}

/* Strangers must leave the rest of the process its descriptors. */
static size_t most_callers(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur / 8 < MAX_CALLERS ? limit.rlim_cur / 8 + 1
                                                                                     : MAX_CALLERS;
}

/* Returns 0 or an errno. */
static int take_call(struct listener *listener, const struct private_fd *socket)
{
    struct caller *caller = malloc(sizeof *caller);
    struct link *link = link_create(listener->loop);
    int error = ENOMEM;
    if (caller && link) {
        link->is_tcp = socket != &listener->socket;
        error = link->is_tcp ? tcp_accept(socket->fd, &link->socket)
                             : socket_accept(listener->address, socket->fd, &link->socket, &link->pid);
    }
    if (error == 0 && link_start(link, (struct watch){hear_caller, caller}) != MCAX_OK)
        error = ENOMEM;
    if (!caller || error != 0) {
        link_destroy(link);
        free(caller);
        return error;
    }

    if (listener->caller_count >= most_callers())
        turn_away(listener->callers);
    *caller = (struct caller){listener, link, .deadline = {.fire = turn_away, .arg = caller}};
    DL_APPEND(listener->callers, caller);
    listener->caller_count++;
    timer_set(listener->loop, &caller->deadline, listener->patience);
    hear_caller(caller);
    return 0;
}

/* The Unix socket, then those of TCP; NULL past the last. */
static struct private_fd *socket_at(struct listener *listener, size_t index)
{
    return index == 0                               ? &listener->socket
           : index <= listener->address->host_count ? &listener->tcp_sockets[index - 1]
                                                    : NULL;
}

static void watch_for(struct listener *listener, uint32_t events)
{
    for (size_t i = 0; socket_at(listener, i); i++)
        loop_change(listener->loop, socket_at(listener, i)->fd, events);
}

static void resume(void *listener)
{
    watch_for(listener, EPOLLIN);
}

static void take_calls(void *arg)
{
    struct listener *listener = arg;
    for (size_t i = 0; socket_at(listener, i); i++) {
        int error = 0;
        for (int taken = 0; taken < ACCEPTS_AT_ONCE && (error == 0 || error == EPERM || error == ECONNABORTED); taken++)
            error = take_call(listener, socket_at(listener, i));
        if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) {
            if (listener->callers)
                turn_away(listener->callers);
            watch_for(listener, 0);
            timer_set(listener->loop, &listener->pause, PAUSE_WHEN_EXHAUSTED);
        }
    }
}

mcax_status_t listener_open(struct listener *listener)
{
    listener->pause = (struct timer){.fire = resume, .arg = listener};
    mcax_status_t status = socket_listen(listener->address, &listener->socket);
    if (status == MCAX_OK && listener->interfaces)
        status = tcp_listen(listener->interfaces, listener->port, listener->address, listener->tcp_sockets);
    for (size_t i = 0; status == MCAX_OK && socket_at(listener, i); i++)
        status = loop_watch(listener->loop, socket_at(listener, i)->fd, EPOLLIN, (struct watch){take_calls, listener});
    if (status != MCAX_OK)
        listener_close(listener);
    return status;
}

void listener_close(struct listener *listener)
{
    if (listener->socket.fd < 0)
        return;
    struct caller *caller, *next;
    DL_FOREACH_SAFE(listener->callers, caller, next)
        turn_away(caller);
    timer_clear(listener->loop, &listener->pause);
    for (size_t i = 0; socket_at(listener, i); i++)
        loop_unwatch(listener->loop, socket_at(listener, i)->fd);
    for (size_t i = 0; i < listener->address->host_count; i++)
        private_fd_close(&listener->tcp_sockets[i]);
    socket_stop_listening(listener->address, &listener->socket);
}
