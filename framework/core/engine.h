/* Progress: who polls the btls, runs deferred work, sleeps and is woken. */
#ifndef CORE_ENGINE_H
#define CORE_ENGINE_H

#include "core/context.h"

#define NEVER INT64_MAX

/* ---- The lock ---- */

/* Does the work that btl calls left behind. Returns whether any of it got further. */
bool engine_settle(mcax_t *mcax);
void engine_leave_slowly(mcax_t *mcax, struct thread *thread);

static inline struct thread *engine_enter(mcax_t *mcax)
{
    struct thread *thread = thread_self();
    lock_take(&mcax->lock, thread);
    return thread;
}

static inline void engine_leave(mcax_t *mcax, struct thread *thread)
{
    if (unlikely(mcax->ready || mcax->unsettled || mcax->has_news))
        engine_leave_slowly(mcax, thread);
    else
        lock_release(&mcax->lock, thread);
}

/* ---- News ---- */

void engine_signal_slowly(mcax_t *mcax);

static inline bool engine_has_signalled(const mcax_t *mcax)
{
    return atomic_load_explicit(&mcax->event, memory_order_relaxed) == EVENT_HAPPENED;
}

/* Something happened that mcax_arm promises to report. Needs no lock. */
static inline void engine_signal(mcax_t *mcax)
{
    if (unlikely(!engine_has_signalled(mcax)))
        engine_signal_slowly(mcax);
}

/* Something happened that a sleeper may be waiting for. */
static inline void engine_announce(mcax_t *mcax)
{
    if (unlikely(mcax->sleepers))
        mcax->has_news = true;
}

/* There is work that no btl will wake the service thread for. */
static inline void engine_need_driver(mcax_t *mcax)
{
    if (mcax->service.is_parked) {
        mcax->service.is_parked = false;
        loop_kick(&mcax->loop);
    }
}

/* ---- Driving ---- */

/* These return whether anything happened. */
bool engine_poll(mcax_t *mcax);
bool engine_run_ready(mcax_t *mcax);
/* Lets go of the lock meanwhile. */
bool engine_run_task(mcax_t *mcax, struct thread *thread, bool does_favours);

void engine_defer(struct peer *peer, mcax_task_t *task);
/* Makes sure that a lost peer's favours are finished even if nobody waits. */
void engine_recall_favours(struct peer *peer);

/* Follows a poll in which nothing happened. Returns false if something has since. */
bool engine_arm(mcax_t *mcax, bool for_everything);

/* ---- Waiting ---- */

struct wait {
    bool (*is_over)(void *arg); /* any thread may ask, under the lock */
    void *arg;
    int64_t deadline;
    const mcax_completion_t *done; /* NULL, or what `is_over` asks about */
    bool is_for_link;              /* only the service thread can end it, so spinning would not help */
};

struct sleeper {
    struct thread *thread; /* NULL once it is woken */
    const struct wait *wait;
    struct sleeper *prev, *next;
};

/* 0 stands for looking once. */
static inline int64_t deadline_after(const struct thread *thread, int timeout_ms)
{
    if (timeout_ms == 0 || thread->callback_depth > 0)
        return 0;
    return timeout_ms < 0 ? NEVER : clock_now() + timeout_ms * MILLISECOND;
}

/* Returns whether the wait is over. Lets go of the lock meanwhile. */
bool engine_wait(mcax_t *mcax, struct thread *thread, const struct wait *wait);

/* ---- The service thread ---- */

mcax_status_t service_start(mcax_t *mcax);
/* From a thread that is polling: puts off the service thread's next look. */
void service_postpone(mcax_t *mcax);
/* Without the lock. */
void service_stop(mcax_t *mcax);

/* An application thread has looked for packets so many times. */
static inline void engine_keep_lease(mcax_t *mcax, unsigned polls)
{
    enum { POLLS_PER_POSTPONEMENT = 128 };
    atomic_store_explicit(&mcax->service.was_polled, true, memory_order_relaxed);
    if (unlikely((mcax->service.polls += polls) >= POLLS_PER_POSTPONEMENT) && !mcax->tasks)
        service_postpone(mcax);
}

#endif
