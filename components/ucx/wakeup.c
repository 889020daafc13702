/* Judges whether the fabric raises events, and polls on a timer as long as it may not. */
#include "ucx.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* An interrupt can come after its packet has been polled, and an event can have another cause, so one case is not
 * enough. */
enum { EVIDENCE_FOR_EVENTS = 16, EVIDENCE_FOR_SILENCE = -3 };
/*
 * The timer waits for a part of the time for which the context has been idle, so polling delays a packet by at most
 * that part. In nanoseconds: the shortest wait, and the longest on a fabric that is known to be silent.
 */
enum { PARTS_OF_IDLE_TIME = 4, SHORTEST_WAIT = 50000, LONGEST_SILENT_WAIT = 1000000, NANOSECONDS = 1000000000 };
/* The sweeps after a peer has gone. An adapter reports within the first wait, but UCX's thread may lack a core. */
enum { FIRST_SWEEP_WAIT = 1000000, SWEEP_WAIT_FACTOR = 4, LONGEST_SWEEP_WAIT_SECONDS = 20 };

static bool is_silent(const struct wakeup *wakeup)
{
    return wakeup->is_known_silent || wakeup->evidence <= EVIDENCE_FOR_SILENCE;
}

static bool needs_timer(const struct wakeup *wakeup)
{
    return wakeup->rdma_peers > 0 && (wakeup->is_known_silent || wakeup->evidence < EVIDENCE_FOR_EVENTS);
}

static void warn_if_silent(struct module *module)
{
    if (module->wakeup.has_warned || !is_silent(&module->wakeup))
        return;
    module->wakeup.has_warned = true;
    mcax_log(
        module->instance, MCAX_LOG_WARNING,
        "the RDMA adapter raises no event when a packet arrives, as on EFA, so this context polls it at least once "
        "a millisecond, even when idle; btl=^ucx uses the btl tcp instead");
}

static mcax_status_t create_timer(struct module *module)
{
    const int fd = MCAX_NEW_FD(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    if (fd >= 0 && epoll_ctl(module->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) == 0) {
        module->wakeup.timer_fd = fd;
        return MCAX_OK;
    }
    const mcax_status_t status = mcax_fail_errno("cannot create the timer that polls UCX");
    if (fd >= 0)
        close(fd);
    return status;
}

mcax_status_t wakeup_add_peer(const struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    if (!endpoint->transports.has_rdma)
        return MCAX_OK;
    module->wakeup.rdma_peers++;
    module->wakeup.is_known_silent |= endpoint->transports.lacks_events;
    warn_if_silent(module);
    return module->wakeup.timer_fd < 0 ? create_timer(module) : MCAX_OK;
}

void wakeup_remove_peer(const struct endpoint *endpoint)
{
    struct wakeup *wakeup = &endpoint->module->wakeup;
    if (!endpoint->transports.has_rdma)
        return;
    wakeup->rdma_peers--;
    wakeup->sweep_wait = FIRST_SWEEP_WAIT;
    wakeup->sweep_at = monotonic_ns() + wakeup->sweep_wait;
    mcax_btl_need_progress(endpoint->peer); /* so that the core arms again, which sets the timer */
}

void wakeup_close(struct wakeup *wakeup)
{
    if (wakeup->timer_fd >= 0)
        close(wakeup->timer_fd);
}

/* Polling a worker leaves its descriptor readable. Only arming clears it. */
static bool has_event(const struct module *module)
{
    for (const struct pool *pool = module->pools; pool; pool = pool->next) {
        struct pollfd published = {.events = POLLIN};
        if (ucp.worker_get_efd(pool->packets.published.handle, &published.fd) == UCS_OK && poll(&published, 1, 0) != 0)
            return true;
    }
    return false;
}

static void weigh_arrival(struct module *module)
{
    struct wakeup *wakeup = &module->wakeup;
    if (!wakeup->was_armed || !wakeup->has_arrival || wakeup->is_known_silent || !needs_timer(wakeup))
        return;
    if (has_event(module))
        wakeup->evidence++;
    else if (wakeup->evidence > 0)
        wakeup->evidence = -1;
    else if (wakeup->evidence > 2 * EVIDENCE_FOR_SILENCE) /* past the threshold, to outweigh one stray event */
        wakeup->evidence--;
    warn_if_silent(module);
}

/* The workers for packets need no request, since arming polls them. */
static void sweep_if_due(struct module *module)
{
    struct wakeup *wakeup = &module->wakeup;
    if (wakeup->sweep_at == 0 || monotonic_ns() < wakeup->sweep_at)
        return;
    workers_sweep(module);
    wakeup->sweep_wait *= SWEEP_WAIT_FACTOR;
    const bool is_last = wakeup->sweep_wait / NANOSECONDS > LONGEST_SWEEP_WAIT_SECONDS;
    wakeup->sweep_at = is_last ? 0 : monotonic_ns() + wakeup->sweep_wait;
}

void wakeup_before_arm(struct module *module)
{
    weigh_arrival(module);
    sweep_if_due(module);
}

/* Setting a timerfd also clears its earlier expiry. A time of 0 stops it. */
static void set_timer(struct wakeup *wakeup, int64_t due_at)
{
    const struct itimerspec setting = {.it_value = {due_at / NANOSECONDS, due_at % NANOSECONDS}};
    if (wakeup->timer_fd >= 0 && due_at != wakeup->due_at)
        timerfd_settime(wakeup->timer_fd, TFD_TIMER_ABSTIME, &setting, NULL);
    wakeup->due_at = due_at;
}

/* The context has been active unless this call follows a firing of the timer that found nothing. */
void wakeup_after_arm(struct module *module, bool is_armed)
{
    struct wakeup *wakeup = &module->wakeup;
    const bool has_worked = wakeup->has_arrival || !is_armed || wakeup->due_at == 0;
    wakeup->has_arrival = false;
    wakeup->was_armed = is_armed;
    if (!needs_timer(wakeup)) {
        set_timer(wakeup, wakeup->sweep_at);
        return;
    }
    const int64_t now = monotonic_ns();
    if (has_worked || now < wakeup->due_at)
        wakeup->active_at = now;
    int64_t wait = SHORTEST_WAIT + (now - wakeup->active_at) / PARTS_OF_IDLE_TIME;
    if (is_silent(wakeup)) {
        wait = wait < LONGEST_SILENT_WAIT ? wait : LONGEST_SILENT_WAIT;
        mcax_count_locked(&module->counters[COUNT_TIMED_POLLS], is_armed);
    }
    if (is_armed)
        set_timer(wakeup, wakeup->sweep_at != 0 && wakeup->sweep_at < now + wait ? wakeup->sweep_at : now + wait);
}
