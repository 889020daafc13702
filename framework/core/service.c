/*
 * The service thread always answers the link. It drives the btls too, except under a lease: while the application
 * keeps polling, it only looks at one flag now and then, and leaves the lock and its bias alone. A thread that polls
 * fast moves that alarm ahead itself, which costs its core a tenth of a wake-up.
 */
#include "core/engine.h"

#include <errno.h>
#include <signal.h>

/* One-sided requests come in runs, and a wake-up costs about this much. */
#define LINGER_AFTER_SERVING (25 * MICROSECOND)

/* A look at the link is a system call, which would double the time that a request waits. */
enum { POLLS_PER_LOOK_AT_LINK = 16 };

enum duty { DRIVE, POLL, LEASED, PARKED }; /* POLL is DRIVE with no time spent on a task */

static bool renew_lease(mcax_t *mcax)
{
    return atomic_exchange_explicit(&mcax->service.was_polled, false, memory_order_relaxed);
}

static void extend_lease(mcax_t *mcax, int64_t now)
{
    atomic_store_explicit(&mcax->service.lease_end, now + mcax->config.progress_lease, memory_order_relaxed);
    loop_set_alarm(&mcax->loop, now + mcax->config.progress_lease);
}

void service_postpone(mcax_t *mcax)
{
    mcax->service.polls = 0;
    if (!mcax->service.is_leased)
        return;
    int64_t now = clock_now();
    if (atomic_load_explicit(&mcax->service.lease_end, memory_order_relaxed) - now < mcax->config.progress_lease / 3)
        extend_lease(mcax, now);
}

static bool would_wake_last_sleeper(const mcax_t *mcax)
{
    const struct sleeper *sleeper = mcax->sleepers;
    return mcax->has_news && sleeper && !sleeper->next && sleeper->wait->is_over(sleeper->wait->arg) &&
           atomic_load(&mcax->event) != EVENT_AWAITED;
}

static enum duty serve_once(mcax_t *mcax, struct thread *thread, int64_t *linger_until)
{
    mcax->service.is_parked = false;
    mcax->service.has_served = false;
    loop_dispatch(&mcax->loop);
    bool has_moved = engine_poll(mcax);
    if (mcax->service.has_served)
        *linger_until = clock_now() + LINGER_AFTER_SERVING;

    /* A thread whose every wait ends at once keeps the lease, but runs no task. */
    if (renew_lease(mcax) || would_wake_last_sleeper(mcax))
        return mcax->task_runners == 0 && engine_run_task(mcax, thread, false) ? DRIVE : LEASED;
    if (engine_run_task(mcax, thread, false))
        return DRIVE;
    if (has_moved || clock_now() < *linger_until)
        return POLL;
    if (!engine_arm(mcax, false))
        return DRIVE;
    mcax->service.is_parked = true;
    return PARKED;
}

static void *serve(void *arg)
{
    mcax_t *mcax = arg;

    int64_t linger_until = 0;
    unsigned polls = 0;
    pthread_setname_np(pthread_self(), "mcax-service");

    for (enum duty duty = PARKED;;) {
        if (duty == LEASED)
            extend_lease(mcax, clock_now());
        bool looks = duty != POLL || ++polls % POLLS_PER_LOOK_AT_LINK == 0;
        if (looks && !loop_sleep(&mcax->loop, duty <= POLL ? 0 : -1) && duty == LEASED &&
            !atomic_load_explicit(&mcax->service.has_tasks, memory_order_relaxed) && renew_lease(mcax))
            continue;
        struct thread *thread = engine_enter(mcax);
        if (mcax->service.must_stop) {
            lock_release_with_bias(&mcax->lock, thread);
            return NULL;
        }
        duty = serve_once(mcax, thread, &linger_until);
        mcax->service.is_leased = duty == LEASED;
        mcax->lock.streak = 0; /* a bias would only make the application pay on its return */
        engine_leave(mcax, thread);
        if (duty <= POLL)
            lock_stand_back(&mcax->lock);
    }
}

mcax_status_t service_start(mcax_t *mcax)
{
    sigset_t all, before;
    sigfillset(&all);
    /* These come only from its own faults, as on a mapped file that shrank. Blocked, they would skip every handler. */
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSEGV);
    mcax->service.is_parked = true;
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&mcax->service.thread, NULL, serve, mcax);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error == 0)
        return MCAX_OK;
    errno = error == EAGAIN ? ENOMEM : error;
    return mcax_fail_errno("cannot start the service thread");
}

void service_stop(mcax_t *mcax)
{
    struct thread *thread = engine_enter(mcax);
    mcax->service.must_stop = true;
    lock_release_with_bias(&mcax->lock, thread);
    loop_kick(&mcax->loop);
    pthread_join(mcax->service.thread, NULL);
}
