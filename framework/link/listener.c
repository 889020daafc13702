#include "link/listener.h"

#include "link/socket.h"

#include <errno.h>
#include <stdlib.h>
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

/* Returns 0 or an errno. */
static int take_call(struct listener *listener)
{
    struct caller *caller = malloc(sizeof *caller);
    struct link *link = link_create(listener->loop);
    int error =
        caller && link ? socket_accept(listener->address, listener->socket.fd, &link->socket, &link->pid) : ENOMEM;
    if (error == 0 && link_start(link, (struct watch){hear_caller, caller}) != MCAX_OK)
        error = ENOMEM;
    if (!caller || error != 0) {
        link_destroy(link);
        free(caller);
        return error;
    }

    if (listener->caller_count == MAX_CALLERS)
        turn_away(listener->callers);
    *caller = (struct caller){listener, link, .deadline = {.fire = turn_away, .arg = caller}};
    DL_APPEND(listener->callers, caller);
    listener->caller_count++;
    timer_set(listener->loop, &caller->deadline, listener->patience);
    hear_caller(caller);
    return 0;
}

static void resume(void *arg)
{
    struct listener *listener = arg;
    loop_change(listener->loop, listener->socket.fd, EPOLLIN);
}

static void take_calls(void *arg)
{
    struct listener *listener = arg;
    int error = 0;
    for (int i = 0; i < ACCEPTS_AT_ONCE && (error == 0 || error == EPERM || error == ECONNABORTED); i++)
        error = take_call(listener);
    if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) {
        loop_change(listener->loop, listener->socket.fd, 0);
        timer_set(listener->loop, &listener->pause, PAUSE_WHEN_EXHAUSTED);
    }
}

mcax_status_t listener_open(struct listener *listener)
{
    listener->pause = (struct timer){.fire = resume, .arg = listener};
    mcax_status_t status = socket_listen(listener->address, &listener->socket);
    if (status != MCAX_OK)
        return status;
    status = loop_watch(listener->loop, listener->socket.fd, EPOLLIN, (struct watch){take_calls, listener});
    if (status != MCAX_OK)
        socket_stop_listening(listener->address, &listener->socket);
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
    loop_unwatch(listener->loop, listener->socket.fd);
    socket_stop_listening(listener->address, &listener->socket);
}
