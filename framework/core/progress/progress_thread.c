/* The progress thread's loop. */
#include "core/progress/progress_thread.h"

#include "core/progress/arm.h"
#include "core/progress/linger.h"
#include "core/progress/task.h"

/* Checking the loop is a system call. Doing that in every round would double the time that a request waits. */
enum { POLLS_PER_LOOP_CHECK = 16 };

/* What the thread does after a round. */
enum mode {
    MODE_WORKING,  /* checks the loop without sleeping, and goes on */
    MODE_POLLING,  /* the same, but rounds are short, so it checks the loop only now and then */
    MODE_SLEEPING, /* sleeps until an event in the loop, or the lease's alarm */
};

bool progress_thread_park(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    if (!pollers_arm(mcax, MCAX_WAKE_FOR_URGENT) || !pollers_watch_in_loop(mcax))
        return false;
    progress->thread.duty = progress->watcher ? DUTY_STANDBY : DUTY_PARKED;
    return true;
}

static bool is_lease_running(const mcax_t *mcax)
{
    return clock_now() < atomic_load_explicit(&progress_of(mcax)->thread.lease_end, memory_order_relaxed);
}

static enum mode run_round(mcax_t *mcax, struct thread *thread, struct linger *linger)
{
    struct progress_thread *state = &progress_of(mcax)->thread;
    const bool was_leased = state->duty == DUTY_LEASED;
    if (!was_leased || !is_lease_running(mcax)) {
        state->is_flooded &= state->duty == DUTY_POLLING;
        state->duty = DUTY_POLLING;
        state->is_handing_over = false;
        state->uncut_leases = 0;
    }
    state->has_served = state->has_moved_bulk = false;
    loop_dispatch(progress_loop(mcax));
    bool has_moved = progress_of(mcax)->needs_driving && state->duty == DUTY_POLLING &&
                     progress_awake_waiters(mcax) == 0 && progress_drive(mcax, thread);
    has_moved |= progress_poll(mcax);
    if (state->has_served && was_leased && !state->is_flooded) /* the lease has kept a peer waiting */
        lease_keep_short(mcax);

    if (state->duty == DUTY_POLLING && progress_awake_waiters(mcax) > 0)
        state->duty = DUTY_STANDBY;
    if (state->duty != DUTY_POLLING)
        return MODE_SLEEPING;
    if (task_run_slice(mcax, thread, false))
        return MODE_WORKING;
    if (state->is_flooded && !has_moved) {
        lease_to_nobody(mcax);
        return MODE_SLEEPING;
    }
    if (state->has_served || state->has_moved_bulk)
        linger_on_served(linger, clock_now());
    else if (has_moved)
        linger_on_other_work(linger, clock_now());
    if (has_moved || linger_goes_on(linger, clock_now()))
        return MODE_POLLING;
    return progress_thread_park(mcax) ? MODE_SLEEPING : MODE_WORKING;
}

/*
 * A lease also runs out when the scheduler takes the core from a thread that is spinning in a wait. That thread may
 * hold the lock by its bias, and will go on polling, so this one does not ask for the lock but looks again later.
 */
static void sleep_until_needed(mcax_t *mcax)
{
    for (int timeout_ms = -1; !loop_sleep(progress_loop(mcax), timeout_ms);) {
        if (is_lease_running(mcax))
            timeout_ms = -1;
        else if (progress_awake_waiters(mcax) > 0)
            timeout_ms = 1;
        else
            return;
    }
}

static void *progress_thread_main(void *arg)
{
    mcax_t *mcax = arg;
    struct linger linger = {.longest = mcax->config.adaptive_spin ? mcax->config.spin_time : 0};
    unsigned polls = 0;
    struct thread *thread = thread_register(THREAD_OF_LIBRARY);
    thread->is_progress_thread = true;
    pthread_setname_np(pthread_self(), "mcax-service");

    for (enum mode mode = MODE_SLEEPING;;) {
        if (mode == MODE_SLEEPING)
            sleep_until_needed(mcax);
        else if (mode == MODE_WORKING || ++polls % POLLS_PER_LOOP_CHECK == 0)
            loop_sleep(progress_loop(mcax), 0);

        lock_take(&mcax->lock, thread);
        if (progress_of(mcax)->thread.must_stop) {
            lock_release_and_unbias(&mcax->lock, thread);
            return NULL;
        }
        context_count(mcax, COUNT_PROGRESS_WAKEUPS, mode == MODE_SLEEPING);
        mode = run_round(mcax, thread, &linger);
        mcax->lock.streak = 0; /* never bias the lock to this thread: the application would pay to revoke that */
        progress_unlock(mcax, thread);
        if (mode != MODE_SLEEPING && lock_is_contended(&mcax->lock))
            lock_yield_to_contenders(&mcax->lock);
    }
}

mcax_status_t progress_thread_start(mcax_t *mcax)
{
    progress_of(mcax)->thread.duty = DUTY_PARKED;
    return thread_spawn(&progress_of(mcax)->thread.id, progress_thread_main, mcax)
               ? MCAX_OK
               : mcax_fail_errno("cannot start the progress thread (see `ulimit -u` and `ulimit -v`, and after "
                                 "mlockall `ulimit -l`)");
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
