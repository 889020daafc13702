/* How an application thread waits for a condition, and how other threads wake it. */
#ifndef CORE_PROGRESS_WAIT_H
#define CORE_PROGRESS_WAIT_H

#include "core/progress/listed_wait.h"

struct wait {
    bool (*is_over)(void *arg); /* the condition. Any thread that holds the lock may evaluate it */
    void *arg;
    int64_t deadline;              /* from deadline_after */
    const mcax_completion_t *done; /* NULL, or the completion that `is_over` asks about */
    /* It ends with a frame on the link, which only the progress thread reads, so spinning is futile. */
    bool is_for_link;
    /* NULL, or what reports show if the wait lasts. It is for a wait that no operation stands for. */
    struct wait_subject (*describe)(const void *arg);
};

/* A deadline of 0 means a look: poll once. Inside a callback every timeout counts as that. */
static inline int64_t deadline_after(const struct thread *thread, int timeout_ms)
{
    if (timeout_ms == 0 || thread->callback_depth > 0)
        return 0;
    return timeout_ms < 0 ? NEVER : clock_now() + timeout_ms * MILLISECOND;
}

/* Makes progress until the wait is over (true) or its deadline has passed (false). Releases the lock meanwhile. */
bool progress_wait(mcax_t *mcax, struct thread *thread, const struct wait *wait);

/* A thread that has been taken off the list of sleepers, and has yet to be woken. */
struct wakeup {
    struct thread *thread; /* NULL for none */
    bool is_watcher;
};

void wakeup_send(mcax_t *mcax, struct wakeup wakeup);

/*
 * Wakes each sleeper whose wait is over, except the last, which it returns. The caller passes that to wakeup_send after
 * it has unlocked, so that the thread does not wake only to block on the lock.
 */
struct wakeup sleepers_wake_finished(mcax_t *mcax);
/* Wakes one sleeper to run an idle-time task, unless a waiter that is awake will find it. */
void sleepers_wake_helper(mcax_t *mcax);

#endif
