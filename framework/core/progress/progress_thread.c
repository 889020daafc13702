/* The progress thread's loop, and the lease. */
#include "core/progress/progress_thread.h"

#include "core/progress/task.h"
#include "core/progress/wait.h"

#include <errno.h>
#include <signal.h>

/* About what a sleep and a wake-up cost. */
#define LINGER_TIME (25 * MICROSECOND)

/* Checking the loop is a system call. Doing that in every round would double the time that a request waits. */
enum { POLLS_PER_LOOP_CHECK = 16 };

/* What the thread does after a round. */
enum mode {
    MODE_WORKING, /* checks the loop without sleeping, and goes on */
    MODE_POLLING, /* the same, but rounds are short, so it checks the loop only now and then */
    MODE_LEASED,  /* sleeps until the lease's alarm, or an event in the loop */
    MODE_PARKED,  /* sleeps until an event in the loop; every poller is armed */
};

/* Whether the application has polled since the last call. Needs no lock. */
static bool take_was_polled(mcax_t *mcax)
{
    return atomic_exchange_explicit(&progress_of(mcax)->thread.was_polled, false, memory_order_relaxed);
}

static void set_lease_alarm(mcax_t *mcax, int64_t now)
{
    atomic_store_explicit(&progress_of(mcax)->thread.lease_end, now + mcax->config.progress_lease,
                          memory_order_relaxed);
    loop_set_alarm(progress_loop(mcax), now + mcax->config.progress_lease);
}

void lease_postpone_alarm(mcax_t *mcax)
{
    struct progress_thread *state = &progress_of(mcax)->thread;
    state->polls = 0;
    if (!state->is_leased)
        return;
    int64_t now = clock_now();
    if (atomic_load_explicit(&state->lease_end, memory_order_relaxed) - now < mcax->config.progress_lease / 3)
        set_lease_alarm(mcax, now);
}

static enum mode run_round(mcax_t *mcax, struct thread *thread, int64_t *linger_until)
{
    struct progress_thread *state = &progress_of(mcax)->thread;
    state->is_parked = false;
    state->should_linger = false;
    loop_dispatch(progress_loop(mcax));
    bool has_moved = progress_poll(mcax);
    if (state->should_linger)
        *linger_until = clock_now() + LINGER_TIME;

    /* An application whose waits all end at once holds the lease but runs no tasks, so this thread still has to. */
    if (take_was_polled(mcax) || sleepers_will_all_wake(mcax))
        return progress_of(mcax)->awake_waiters == 0 && task_run_slice(mcax, thread, false) ? MODE_WORKING
                                                                                            : MODE_LEASED;
    if (task_run_slice(mcax, thread, false))
        return MODE_WORKING;
    if (has_moved || clock_now() < *linger_until)
        return MODE_POLLING;
    if (!progress_arm(mcax, MCAX_WAKE_FOR_URGENT))
        return MODE_WORKING;
    state->is_parked = true;
    return MODE_PARKED;
}

static void *progress_thread_main(void *arg)
{
    mcax_t *mcax = arg;
    struct progress_thread *state = &progress_of(mcax)->thread;
    int64_t linger_until = 0;
    unsigned polls = 0;
    pthread_setname_np(pthread_self(), "mcax-service");

    for (enum mode mode = MODE_PARKED;;) {
        if (mode == MODE_LEASED)
            set_lease_alarm(mcax, clock_now());
        bool checks_loop = mode != MODE_POLLING || ++polls % POLLS_PER_LOOP_CHECK == 0;
        bool is_loop_idle = checks_loop && !loop_sleep(progress_loop(mcax), mode <= MODE_POLLING ? 0 : -1);

        /* If only the alarm has rung and the application still polls, start another lease without taking the lock. */
        if (is_loop_idle && mode == MODE_LEASED && !atomic_load_explicit(&state->has_tasks, memory_order_relaxed) &&
            take_was_polled(mcax))
            continue;

        struct thread *thread = thread_self();
        lock_take(&mcax->lock, thread);
        if (state->must_stop) {
            lock_release_and_unbias(&mcax->lock, thread);
            return NULL;
        }
        mode = run_round(mcax, thread, &linger_until);
        state->is_leased = mode == MODE_LEASED;
        mcax->lock.streak = 0; /* never bias the lock to this thread: the application would pay to revoke that */
        progress_unlock(mcax, thread);
        if (mode <= MODE_POLLING)
            lock_yield_to_contenders(&mcax->lock);
    }
}

mcax_status_t progress_thread_start(mcax_t *mcax)
{
    /*
     * The thread blocks every signal but the two that its own faults raise, as on a mapped file that has shrunk. If
     * those were blocked, the kernel would kill the process without running the application's handler.
     */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    progress_of(mcax)->thread.is_parked = true;
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(&progress_of(mcax)->thread.id, NULL, progress_thread_main, mcax);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error == 0)
        return MCAX_OK;
    errno = error == EAGAIN ? ENOMEM : error;
    return mcax_fail_errno("cannot start the progress thread");
}

void progress_thread_stop(mcax_t *mcax)
{
    struct thread *thread = thread_self();
    lock_take(&mcax->lock, thread);
    progress_of(mcax)->thread.must_stop = true;
    lock_release_and_unbias(&mcax->lock, thread);
    loop_wake(progress_loop(mcax));
    pthread_join(progress_of(mcax)->thread.id, NULL);
}
