/* Finding the sockets that are ready, and sleeping until one is. */
#include "tcp.h"

#include <errno.h>
#include <sys/epoll.h>

enum { EVENTS_AT_ONCE = 64, ENDPOINTS_AT_ONCE = 16 };
/* While the latest endpoint keeps delivering, the others are looked at once in so many polls. */
enum { POLLS_PER_EPOLL = 8 };

/* Leaving the epoll set and entering it again cost about what this many packets gain by it. */
enum { STREAK_BEFORE_UNWATCHING = 16 };

/* ---- The epoll set ---- */

static bool watch_socket(struct socket *socket, int fd)
{
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.ptr = socket}};
    socket->is_watched = epoll_ctl(socket->endpoint->module->epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0;
    if (!socket->is_watched)
        mcax_fail_errno("cannot watch a data connection");
    return socket->is_watched;
}

static void unwatch_socket(struct socket *socket)
{
    if (socket->is_watched)
        epoll_ctl(socket->endpoint->module->epoll_fd, EPOLL_CTL_DEL, socket->fd, NULL);
    socket->is_watched = false;
}

bool poll_add_socket(struct socket *socket, int fd)
{
    if (!watch_socket(socket, fd))
        return false;
    socket->fd = fd;
    socket->can_read = socket->can_write = true;
    count(socket->endpoint->module, COUNT_SOCKETS, 1);
    return true;
}

void poll_remove_socket(struct socket *socket)
{
    unwatch_socket(socket);
    count(socket->endpoint->module, COUNT_SOCKETS, -(socket->fd >= 0));
}

/* epoll reports whatever the socket is ready for as it enters the set, so no edge is lost. */
void poll_watch_primary(struct endpoint *endpoint)
{
    if (endpoint == endpoint->module->latest)
        endpoint->module->streak = 0;
    if (!endpoint->primary.is_watched && !endpoint->has_failed &&
        !watch_socket(&endpoint->primary, endpoint->primary.fd))
        endpoint_fail(endpoint);
}

/* ---- Endpoints that have work ---- */

void poll_soon(struct endpoint *endpoint)
{
    if (!endpoint->ready_prev)
        DL_APPEND2(endpoint->module->ready, endpoint, ready_prev, ready_next);
}

static void leave_ready_list(struct endpoint *endpoint)
{
    if (endpoint->ready_prev)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE2(endpoint->module->ready, endpoint, ready_prev, ready_next);
    endpoint->ready_prev = NULL;
}

void poll_forget_endpoint(struct endpoint *endpoint)
{
    leave_ready_list(endpoint);
    if (endpoint->module->latest == endpoint)
        endpoint->module->latest = NULL;
}

static bool read_primary(struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    if (!input_read(endpoint))
        return false;
    if (module->latest && module->latest != endpoint)
        poll_watch_primary(module->latest);
    module->latest = endpoint;
    if (++module->streak == STREAK_BEFORE_UNWATCHING && endpoint->primary.can_write) {
        unwatch_socket(&endpoint->primary);
        mcax_btl_need_progress(endpoint->peer); /* a thread that sleeps on the epoll set must arm it again */
    }
    return true;
}

/* Does what the endpoint's sockets are ready for. Returns whether anything happened. */
static bool poll_endpoint(struct endpoint *endpoint)
{
    if (!endpoint->is_connected || endpoint->has_failed)
        return false;
    bool has_moved = output_write(endpoint);
    if (input_is_open(endpoint) && (endpoint->primary.can_read || endpoint->pending_error))
        has_moved |= read_primary(endpoint);
    if (endpoint->bulk && !endpoint->has_failed)
        has_moved |= round_start(endpoint->bulk);

    /* A broken connection is read until nothing more comes, and only then reported. */
    const bool is_broken = endpoint->pending_error != 0,
               is_in_round = endpoint->bulk && endpoint->bulk->round.is_queued;
    const bool has_input_left = input_is_open(endpoint) && endpoint->primary.can_read;
    if (is_broken && !has_moved && !is_in_round)
        endpoint_fail_call(endpoint, endpoint->pending_error);
    else if (has_input_left || (is_broken && has_moved))
        poll_soon(endpoint);
    return has_moved || endpoint->has_failed;
}

/* Asking for a poll wakes the progress thread if the caller now leaves mcax, so that is done only where it is needed.
 */
void poll_after_round(struct endpoint *endpoint)
{
    poll_endpoint(endpoint);
    if (endpoint->ready_prev || endpoint->bulk->has_refused) /* the core tries again only after a poll */
        mcax_btl_need_progress(endpoint->peer);
    endpoint->bulk->has_refused = false;
}

/* ---- Polling ---- */

/*
 * No call may be due on the socket, so its error would otherwise go unnoticed while the peer waits. A stripe that the
 * peer has never announced does not matter: the peer may have given up on it.
 */
static void note_socket_error(const struct socket *socket)
{
    struct endpoint *endpoint = socket->endpoint;
    if (socket != &endpoint->primary && !(endpoint->bulk->their_stripes & socket->stripe))
        return;
    int error = 0;
    getsockopt(socket->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (!endpoint->pending_error)
        endpoint->pending_error = error ? error : ECONNRESET;
}

/* Returns whether epoll may have more events. */
static bool collect_events(struct module *module)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    const long found = syscall(SYS_epoll_pwait, module->epoll_fd, events, EVENTS_AT_ONCE, 0, NULL, 0);
    for (long i = 0; i < found; i++) {
        struct socket *socket = events[i].data.ptr;
        socket->has_ended |= (events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
        socket->can_read |= socket->has_ended || (events[i].events & EPOLLIN);
        socket->can_write |= socket->has_ended || (events[i].events & EPOLLOUT);
        if (events[i].events & EPOLLERR)
            note_socket_error(socket);
        poll_soon(socket->endpoint);
    }
    return found == EVENTS_AT_ONCE;
}

/* Looks at each endpoint that is ready, up to a limit. Returns whether anything has happened or is left to do. */
static bool poll_all(struct module *module)
{
    bool has_moved = collect_events(module);
    const struct endpoint *last = module->ready ? module->ready->ready_prev : NULL;
    for (int i = 0; i < ENDPOINTS_AT_ONCE && module->ready; i++) {
        struct endpoint *endpoint = module->ready;
        leave_ready_list(endpoint);
        has_moved |= poll_endpoint(endpoint);
        if (endpoint == last)
            break;
    }
    if (module->ready) /* their edges are used up, so a thread that sleeps on the epoll set would not wake for them */
        mcax_btl_need_progress(module->ready->peer);
    return has_moved || module->ready;
}

/* Whether reading this endpoint's primary finds all the work that the module can have. */
static bool is_only_source(const struct endpoint *endpoint)
{
    return endpoint->module->endpoint_count == 1 && !endpoint->output && !(endpoint->bulk && endpoint->bulk->outgoing);
}

/*
 * The next packet usually comes from the peer that sent the last. So its primary is read before epoll is asked, which
 * saves that packet a system call. If it goes on so, the socket leaves the epoll set until the next `arm`, which saves
 * the kernel's wake-up call for each packet too.
 */
bool tcp_progress(void *opaque)
{
    struct module *module = opaque;
    if (module->held)
        tcp_flush(module);

    bool has_moved = false;
    struct endpoint *latest = module->latest;
    if (latest && input_is_open(latest)) {
        has_moved = read_primary(latest);
        if (latest->primary.can_read || !input_is_open(latest))
            poll_soon(latest);
        if (!module->ready && (is_only_source(latest) || (has_moved && ++module->polls % POLLS_PER_EPOLL != 0)))
            return has_moved;
    }
    return poll_all(module) || has_moved;
}

/*
 * Every packet counts as urgent, since a socket cannot tell them apart. The events are collected first, because those
 * of packets that were read without epoll would keep its descriptor readable.
 */
mcax_status_t tcp_arm(void *opaque, mcax_btl_wake_t wake, int *fd)
{
    (void)wake;
    struct module *module = opaque;
    *fd = module->epoll_fd;
    if (module->latest)
        poll_watch_primary(module->latest);
    return module->held || poll_all(module) ? MCAX_BUSY : MCAX_OK;
}
