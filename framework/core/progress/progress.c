/* Deferred work, polling and arming, and mcax_arm. */
#include "core/progress/progress.h"

#include "core/progress/op.h"
#include "core/progress/wait.h"

#include <sys/eventfd.h>
#include <unistd.h>

mcax_status_t progress_open(mcax_t *mcax)
{
    progress_of(mcax)->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return progress_of(mcax)->event_fd < 0 ? mcax_fail_errno("cannot create the context's event descriptor") : MCAX_OK;
}

void progress_destroy(mcax_t *mcax)
{
    completions_destroy(mcax);
    op_pool_destroy(mcax);
    if (progress_of(mcax)->event_fd >= 0)
        close(progress_of(mcax)->event_fd);
}

/* ---- Deferred work ---- */

static void move_to_list(struct deferred *deferred, struct deferred **list)
{
    if (deferred->list == list)
        return;
    if (deferred->list)
        DL_DELETE(*deferred->list, deferred);
    deferred->list = list;
    if (list)
        DL_APPEND(*list, deferred);
}

void progress_schedule(mcax_t *mcax, struct deferred *deferred)
{
    move_to_list(deferred, &progress_of(mcax)->scheduled);
}

void progress_block(mcax_t *mcax, struct deferred *deferred)
{
    if (!deferred->list)
        move_to_list(deferred, &progress_of(mcax)->blocked);
    progress_need_polling(mcax);
}

void progress_unschedule(struct deferred *deferred)
{
    move_to_list(deferred, NULL);
}

bool progress_run_ready(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    bool has_run = progress->ready != NULL;
    while (progress->ready) {
        struct op *op = progress->ready;
        op_dequeue(op);
        op->resume(op);
    }
    return has_run;
}

/* The ready queue is emptied before each scheduled item runs, so a peer's teardown never finds its operations there. */
bool progress_run_deferred(mcax_t *mcax)
{
    bool has_moved = progress_run_ready(mcax);
    while (progress_of(mcax)->scheduled) {
        struct deferred *deferred = progress_of(mcax)->scheduled;
        progress_unschedule(deferred);
        has_moved |= deferred->run(deferred);
        has_moved |= progress_run_ready(mcax);
    }
    return has_moved;
}

void progress_unlock_slowly(mcax_t *mcax, struct thread *thread)
{
    progress_run_deferred(mcax);
    struct thread *to_wake = progress_of(mcax)->is_wake_pending ? sleepers_wake_finished(mcax) : NULL;
    lock_release(&mcax->lock, thread);
    if (to_wake)
        thread_wake(to_wake);
}

/* ---- Polling and arming ---- */

void progress_add_poller(mcax_t *mcax, struct poller *poller)
{
    LL_APPEND(progress_of(mcax)->pollers, poller);
}

bool progress_poll(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    bool has_moved = false;
    for (const struct poller *poller = progress->pollers; poller; poller = poller->next)
        if (poller->is_active)
            has_moved |= poller->poll(poller->arg);
    while (unlikely(progress->blocked))
        progress_schedule(mcax, progress->blocked);
    if (progress_has_deferred(mcax))
        has_moved |= progress_run_deferred(mcax);
    return has_moved;
}

bool progress_arm(mcax_t *mcax, mcax_btl_wake_t wake)
{
    struct progress *progress = progress_of(mcax);
    if (progress->sleepers || progress->blocked || progress->wake_for_all > 0 ||
        atomic_load(&progress->event) == EVENT_ARMED)
        wake = MCAX_WAKE_FOR_ALL;
    for (struct poller *poller = progress->pollers; poller; poller = poller->next) {
        if (poller->is_active && !poller->arm(poller, wake)) {
            /* The attempt may have consumed a wake-up that the parked progress thread was counting on. */
            progress_need_polling(mcax);
            return false;
        }
    }
    return true;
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
    if (atomic_exchange(&progress->event, EVENT_ARMED) == EVENT_HAPPENED) {
        atomic_store(&progress->event, EVENT_NONE); /* the caller checks its work next, and so misses no event */
        return progress_leave(mcax, thread,
                              mcax_fail(MCAX_BUSY, "an event has happened since the last mcax_arm; check your "
                                                   "completions and messages, and arm again"));
    }

    /* The caller is about to sleep, so its lease ends and the progress thread takes over the polling. */
    atomic_store_explicit(&progress->thread.was_polled, false, memory_order_relaxed);
    if (has_moved || progress->tasks || !progress_arm(mcax, MCAX_WAKE_FOR_ALL))
        loop_wake(&progress->loop);
    return progress_leave(mcax, thread, MCAX_OK);
}
