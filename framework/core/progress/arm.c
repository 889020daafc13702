/* Arming the pollers and watching their descriptors, and mcax_arm, which does that for an event loop. */
#include "core/progress/arm.h"

#include "core/progress/progress_thread.h"

#include <sys/eventfd.h>

bool pollers_arm(mcax_t *mcax, mcax_btl_wake_t wake)
{
    struct progress *progress = progress_of(mcax);
    progress->arms++;
    if (progress->sleepers || progress->blocked || progress->wake_for_all > 0 || progress->long_ops > 0 ||
        atomic_load(&progress->event) == EVENT_ARMED)
        wake = MCAX_WAKE_FOR_ALL;
    for (struct poller *poller = progress->pollers; poller; poller = poller->next) {
        if (poller->is_active && !poller->arm(poller, wake)) {
            /* The attempt may have consumed a wake-up that a sleeping thread was counting on. */
            progress_need_polling(mcax);
            return false;
        }
    }
    if (progress_has_deferred(mcax)) /* arming may deliver packets */
        return false;
    progress->needs_poll = progress->is_handover_pending = false;
    progress->handovers = 0;
    return true;
}

static void on_poller_readable(void *arg)
{
    struct poller *poller = arg; /* the progress thread polls after every event in its loop */
    if (poller->watched_by == WATCHED_BY_LOOP)
        poller->watched_by = WATCHED_BY_NOBODY;
    if (!poller->is_active && poller->reactivate)
        poller->reactivate(poller);
}

/* A descriptor is watched for one event at a time, so that it wakes nobody while the application polls. */
static bool watch_in_loop(struct loop *loop, struct poller *poller)
{
    const uint32_t once = EPOLLIN | EPOLLONESHOT;
    if (poller->is_in_loop)
        loop_change(loop, poller->fd, once);
    else if (loop_watch(loop, poller->fd, once, (struct watch){on_poller_readable, poller}) != MCAX_OK)
        return false;
    poller->is_in_loop = true;
    poller->watched_by = WATCHED_BY_LOOP;
    return true;
}

bool pollers_watch_in_loop(mcax_t *mcax)
{
    for (struct poller *poller = progress_of(mcax)->pollers; poller; poller = poller->next)
        if (poller->is_active && poller->fd >= 0 && poller->watched_by == WATCHED_BY_NOBODY &&
            !watch_in_loop(progress_loop(mcax), poller))
            return false;
    return true;
}

/* A waiter that already sleeps on the descriptor is woken by the event too, once. */
bool poller_deactivate_until_event(mcax_t *mcax, struct poller *poller, void (*reactivate)(struct poller *poller))
{
    if (poller->poll(poller->arg) || !poller->arm(poller, MCAX_WAKE_FOR_ALL) ||
        (poller->fd >= 0 && !watch_in_loop(progress_loop(mcax), poller)))
        return false;
    poller->is_active = false;
    poller->reactivate = reactivate;
    return true;
}

size_t pollers_watch_in_waiter(mcax_t *mcax, struct pollfd fds[MAX_POLLERS])
{
    size_t count = 0;
    for (struct poller *poller = progress_of(mcax)->pollers; poller; poller = poller->next) {
        if (!poller->is_active || poller->fd < 0)
            continue;
        if (poller->watched_by == WATCHED_BY_LOOP)
            loop_change(progress_loop(mcax), poller->fd, EPOLLONESHOT);
        poller->watched_by = WATCHED_BY_WAITER;
        fds[count++] = (struct pollfd){.fd = poller->fd, .events = POLLIN};
    }
    return count;
}

void pollers_unwatch_in_waiter(mcax_t *mcax)
{
    for (struct poller *poller = progress_of(mcax)->pollers; poller; poller = poller->next)
        if (poller->watched_by == WATCHED_BY_WAITER)
            poller->watched_by = WATCHED_BY_NOBODY;
}

/* ---- For event loops ---- */

void progress_signal_eventfd_slowly(mcax_t *mcax)
{
    if (atomic_exchange(&progress_of(mcax)->event, EVENT_HAPPENED) == EVENT_ARMED)
        eventfd_write(progress_of(mcax)->event_fd, 1);
}

mcax_status_t mcax_arm(mcax_t *mcax, int *fd)
{
    if (!mcax || !fd)
        return fail_null(mcax ? "fd" : "mcax");
    struct progress *progress = progress_of(mcax);
    *fd = progress->event_fd;

    struct thread *thread = progress_enter(mcax);
    bool has_moved = progress_poll(mcax);
    eventfd_t count;
    eventfd_read(progress->event_fd, &count);
    const char *work = progress->queued_cookies > 0   ? "a completion queue has cookies; take them"
                       : progress->has_callbacks_left ? "callbacks are still due; run them"
                                                      : NULL;
    if (atomic_exchange(&progress->event, EVENT_ARMED) == EVENT_HAPPENED && !work)
        work = "an event has happened since the last mcax_arm; check your completions and messages";
    if (work) {
        atomic_store(&progress->event, EVENT_NONE); /* the caller checks its work next, and so misses no event */
        return progress_leave(mcax, thread, mcax_fail(MCAX_BUSY, "%s, and arm again", work));
    }
    lease_end(mcax, has_moved);
    return progress_leave(mcax, thread, MCAX_OK);
}
