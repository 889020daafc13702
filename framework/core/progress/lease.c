/* Granting, shortening and ending the lease. progress_thread.h explains it. */
#include "core/progress/progress_thread.h"

/* Setting the alarm takes up to 4 µs on a virtual machine, so renewing a lease of this length costs up to 4%. */
#define SHORT_LEASE (150 * MICROSECOND)
/*
 * Work that a call leaves behind goes to the progress thread after this long. An alarm is used, and not a wake-up, so
 * that a caller which goes on to wait for the work can take it back before two threads compete for it. After that the
 * next few leases are short, and are not cut any shorter. So a thread that always posts and waits seldom sets the
 * alarm.
 */
#define HANDOVER_DELAY (20 * MICROSECOND)
enum { LEASES_AFTER_TAKING_BACK = 4 };

static int64_t time_left(const mcax_t *mcax, int64_t now)
{
    return atomic_load_explicit(&progress_of(mcax)->thread.lease_end, memory_order_relaxed) - now;
}

static void grant_lease(mcax_t *mcax, int64_t end)
{
    struct progress_thread *thread = &progress_of(mcax)->thread;
    thread->duty = DUTY_LEASED;
    atomic_store_explicit(&thread->lease_end, end, memory_order_relaxed);
    loop_set_alarm(progress_loop(mcax), end);
}

static void cancel_alarm(mcax_t *mcax)
{
    atomic_store_explicit(&progress_of(mcax)->thread.lease_end, 0, memory_order_relaxed);
    loop_set_alarm(progress_loop(mcax), 0);
}

static void wake_progress_thread(mcax_t *mcax)
{
    progress_of(mcax)->thread.duty = DUTY_POLLING;
    atomic_store_explicit(&progress_of(mcax)->thread.lease_end, 0, memory_order_relaxed);
    loop_wake(progress_loop(mcax));
}

static bool has_work_left(const struct progress *progress)
{
    return progress->needs_poll || progress->tasks ||
           (progress->handovers > 0 && (progress->blocked || progress->long_ops > 0));
}

static void extend_lease(mcax_t *mcax, int64_t now, bool must_be_short)
{
    struct progress *progress = progress_of(mcax);
    struct progress_thread *thread = &progress->thread;
    if (thread->is_handing_over)
        thread->uncut_leases = LEASES_AFTER_TAKING_BACK;
    thread->is_handing_over = false;

    bool is_short = must_be_short || thread->uncut_leases > 0 || thread->short_leases > 0 || progress->sleepers ||
                    atomic_load_explicit(&progress->event, memory_order_relaxed) == EVENT_ARMED;
    int64_t length = is_short ? SHORT_LEASE : mcax->config.progress_lease, left = time_left(mcax, now);
    if (thread->duty == DUTY_LEASED && left > length / 4 && left <= length)
        return;
    thread->uncut_leases -= thread->uncut_leases > 0;
    thread->short_leases -= thread->short_leases > 0;
    grant_lease(mcax, now + length);
}

void lease_renew(mcax_t *mcax, int64_t now)
{
    progress_of(mcax)->thread.polls = 0;
    if (progress_of(mcax)->thread.duty != DUTY_STANDBY) /* then the lease starts when the wait ends */
        extend_lease(mcax, now, false);
}

void lease_renew_in_passing(mcax_t *mcax)
{
    if (!has_work_left(progress_of(mcax)) && progress_of(mcax)->running_tasks == 0)
        lease_renew(mcax, clock_now());
}

void lease_renew_for_look(mcax_t *mcax, int64_t now)
{
    struct progress *progress = progress_of(mcax);
    /* Two threads can run two tasks at once, so then the progress thread is a help and no competitor. */
    bool has_several_tasks = progress->tasks && (progress->tasks->next || progress->running_tasks > 0);
    if (progress_awake_waiters(mcax) > 0 || has_several_tasks)
        return;
    bool has_work = has_work_left(progress);
    extend_lease(mcax, now, has_work);
    progress->needs_poll = progress->is_handover_pending = false; /* the end of the lease sees to both */
}

static void cut_lease_short(mcax_t *mcax)
{
    struct progress_thread *thread = &progress_of(mcax)->thread;
    if (thread->duty == DUTY_POLLING)
        return;
    int64_t now = clock_now(), left = time_left(mcax, now);
    if (thread->duty != DUTY_LEASED || left > (thread->uncut_leases > 0 ? SHORT_LEASE : HANDOVER_DELAY))
        grant_lease(mcax, now + HANDOVER_DELAY);
    else if (left <= 0) /* to set the alarm again would cancel a wake-up that is on its way */
        wake_progress_thread(mcax);
    thread->polls = POLLS_PER_RENEWAL; /* a blocking wait takes the lease back at once */
    thread->is_handing_over = true;
}

void lease_hand_over(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    if (has_work_left(progress)) {
        progress->handovers -= progress->handovers > 0 && progress->thread.duty != DUTY_POLLING;
        cut_lease_short(mcax);
    } else {
        progress->handovers = 0;
        if (progress->thread.duty == DUTY_STANDBY || (progress->thread.duty == DUTY_LEASED && progress->sleepers))
            extend_lease(mcax, clock_now(), false);
    }
    progress->needs_poll = progress->is_handover_pending = false;
}

void lease_to_nobody(mcax_t *mcax)
{
    grant_lease(mcax, clock_now() + SHORT_LEASE);
}

void lease_suspend(mcax_t *mcax)
{
    struct progress_thread *thread = &progress_of(mcax)->thread;
    if (thread->duty == DUTY_LEASED)
        cancel_alarm(mcax);
    if (thread->duty != DUTY_POLLING)
        thread->duty = DUTY_STANDBY;
}

void lease_end(mcax_t *mcax, bool has_poll_moved)
{
    struct progress *progress = progress_of(mcax);
    if (progress->thread.duty == DUTY_POLLING)
        return;
    if (progress_awake_waiters(mcax) > 0) { /* it polls for the event loop too, and starts a short lease as it leaves */
        lease_suspend(mcax);
        return;
    }
    if (progress->thread.duty == DUTY_LEASED)
        cancel_alarm(mcax);
    if (has_poll_moved || progress->tasks || !progress_thread_park(mcax))
        wake_progress_thread(mcax);
}
