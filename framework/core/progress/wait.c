/*
 * A waiting thread polls the btls itself. While nothing happens it spins, with a yield now and then to learn whether
 * its core is shared. After spin_time it arms the btls and sleeps on its own futex. The progress thread then does the
 * polling, and whichever thread ends the wait wakes the sleeper. tests/models/wake.pml is the model of this protocol.
 */
#include "core/progress/wait.h"

#include "core/progress/progress_thread.h"
#include "core/progress/task.h"

enum { POLLS_PER_CLOCK_READ = 32 };
#define SPIN_BETWEEN_YIELDS (20 * MICROSECOND)

/*
 * A yield that lasts this long went to a thread that computes, and cost a whole time slice. The scheduler gives the
 * core back sooner to a thread that wakes from sleep, so the next few yields are replaced by sleeps.
 */
#define LONG_YIELD (500 * MICROSECOND)
enum { YIELDS_SKIPPED_AFTER_LONG = 8 };

/* One call of progress_wait. */
struct waiter {
    mcax_t *mcax;
    struct thread *thread;
    const struct wait *wait;
    unsigned idle_polls;
    int64_t idle_since, next_yield; /* `idle_since` is 0 until the clock has been read in this idle period */
    bool is_spinning;
};

/* On the sleeping thread's stack. */
struct sleeper {
    struct thread *thread; /* NULL once another thread has taken it off the list to wake it */
    const struct wait *wait;
    struct sleeper *prev, *next;
};

/* ---- Waking ---- */

/* Returns the thread, which the caller passes to thread_wake. */
static struct thread *remove_sleeper(struct progress *progress, struct sleeper *sleeper)
{
    struct thread *thread = sleeper->thread;
    DL_DELETE(progress->sleepers, sleeper);
    sleeper->thread = NULL;
    atomic_store(&thread->is_asleep, 0);

    /* If nobody else waits, the woken thread gets the lease: it will probably poll soon, so arming would be wasted. */
    if (!progress->sleepers && atomic_load(&progress->event) != EVENT_ARMED)
        atomic_store_explicit(&progress->thread.was_polled, true, memory_order_relaxed);
    return thread;
}

struct thread *sleepers_wake_finished(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    struct thread *last = NULL;
    struct sleeper *sleeper, *next;
    progress->is_wake_pending = false;
    DL_FOREACH_SAFE(progress->sleepers, sleeper, next) {
        if (!sleeper->wait->is_over(sleeper->wait->arg))
            continue;
        if (last)
            thread_wake(last);
        last = remove_sleeper(progress, sleeper);
    }
    return last;
}

void sleepers_wake_helper(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    if (progress->sleepers && progress->spinners == 0)
        thread_wake(remove_sleeper(progress, progress->sleepers));
}

bool sleepers_will_all_wake(const mcax_t *mcax)
{
    const struct progress *progress = progress_of(mcax);
    const struct sleeper *sleeper = progress->sleepers;
    return progress->is_wake_pending && sleeper && !sleeper->next && sleeper->wait->is_over(sleeper->wait->arg) &&
           atomic_load(&progress->event) != EVENT_ARMED;
}

/* ---- Waiting ---- */

/* Tells the pollers when the first thread starts to spin, and when the last one stops. */
static void set_spinning(struct waiter *waiter, bool is_spinning)
{
    struct progress *progress = progress_of(waiter->mcax);
    if (waiter->is_spinning == is_spinning)
        return;
    waiter->is_spinning = is_spinning;
    if (is_spinning ? progress->spinners++ > 0 : --progress->spinners > 0)
        return;
    for (struct poller *poller = progress->pollers; poller; poller = poller->next)
        if (poller->set_polling)
            poller->set_polling(poller, is_spinning);
}

static bool poll_for_wait(mcax_t *mcax, const struct wait *wait)
{
    lease_renew(mcax, 1);
    progress_of(mcax)->awaited = wait->done;
    bool has_moved = progress_poll(mcax);
    progress_of(mcax)->awaited = NULL;
    return has_moved;
}

/* Follows a poll in which nothing happened, with no unlock in between. Returns at once if there is work after all. */
static void sleep_until_woken(struct waiter *waiter)
{
    mcax_t *mcax = waiter->mcax;
    struct progress *progress = progress_of(mcax);
    struct thread *thread = waiter->thread;
    if (progress->is_wake_pending) /* the unlock below would not wake those sleepers */
        return;
    set_spinning(waiter, false);
    atomic_store_explicit(&progress->thread.was_polled, false, memory_order_relaxed);
    if (!progress_arm(mcax, MCAX_WAKE_FOR_ALL) || progress_has_deferred(mcax))
        return;

    struct sleeper sleeper = {.thread = thread, .wait = waiter->wait};
    DL_APPEND(progress->sleepers, &sleeper);
    context_count(mcax, COUNT_SLEEPS, 1);
    atomic_store(&thread->is_asleep, 1);
    progress->awake_waiters--;
    lock_release_and_unbias(&mcax->lock, thread);
    thread_sleep(thread, waiter->wait->deadline);
    lock_take(&mcax->lock, thread);
    progress->awake_waiters++;
    if (sleeper.thread) /* it timed out */
        DL_DELETE(progress->sleepers, &sleeper);
    waiter->idle_since = 0;
}

static void yield_core(struct waiter *waiter, int64_t now)
{
    struct thread *thread = waiter->thread;
    if (thread->yields_to_skip > 0) {
        thread->yields_to_skip--;
        sleep_until_woken(waiter);
        return;
    }
    set_spinning(waiter, !thread->shares_core);
    progress_unlock(waiter->mcax, thread);
    thread_yield(thread);
    int64_t later = clock_now();
    if (later - now > LONG_YIELD)
        thread->yields_to_skip = YIELDS_SKIPPED_AFTER_LONG;
    waiter->next_yield = later + SPIN_BETWEEN_YIELDS;
    lock_take(&waiter->mcax->lock, thread);
    set_spinning(waiter, !thread->shares_core);
}

/* Spins, yields or sleeps after a poll in which nothing happened. Returns false once the deadline has passed. */
static bool back_off(struct waiter *waiter)
{
    const struct wait *wait = waiter->wait;
    bool shares_core = waiter->thread->shares_core;
    if (++waiter->idle_polls % POLLS_PER_CLOCK_READ != 0 && !shares_core && !wait->is_for_link)
        return true;

    int64_t now = clock_now();
    if (now >= wait->deadline)
        return false;
    if (waiter->idle_since == 0) {
        waiter->idle_since = now;
        waiter->next_yield = now + SPIN_BETWEEN_YIELDS;
    }
    if (wait->is_for_link || now - waiter->idle_since >= waiter->mcax->config.spin_time)
        sleep_until_woken(waiter);
    else if (shares_core || now >= waiter->next_yield)
        yield_core(waiter, now);
    else
        set_spinning(waiter, true);
    return true;
}

static bool poll_once(mcax_t *mcax, struct thread *thread, const struct wait *wait)
{
    poll_for_wait(mcax, wait);
    return wait->is_over(wait->arg) || (task_run_slice(mcax, thread, false) && wait->is_over(wait->arg));
}

bool progress_wait(mcax_t *mcax, struct thread *thread, const struct wait *wait)
{
    struct progress *progress = progress_of(mcax);
    if (progress_has_deferred(mcax))
        progress_run_deferred(mcax);
    if (wait->is_over(wait->arg))
        return true;
    if (wait->deadline == 0)
        return poll_once(mcax, thread, wait);

    struct waiter waiter = {.mcax = mcax, .thread = thread, .wait = wait};
    bool is_over;
    progress->awake_waiters++;
    for (;;) {
        bool has_moved = poll_for_wait(mcax, wait);
        is_over = wait->is_over(wait->arg);
        if (is_over)
            break;
        if (unlikely(progress->tasks || progress->idle_tasks)) {
            set_spinning(&waiter, false);
            lease_postpone_alarm(mcax);
            has_moved |= task_run_slice(mcax, thread, true);
        }
        if (has_moved)
            waiter.idle_since = 0;
        bool has_time = has_moved ? wait->deadline == NEVER || clock_now() < wait->deadline : back_off(&waiter);
        is_over = wait->is_over(wait->arg);
        if (is_over || !has_time)
            break;

        progress_unlock(mcax, thread);
        if (unlikely(lock_is_contended(&mcax->lock)))
            lock_yield_to_contenders(&mcax->lock);
        lock_take(&mcax->lock, thread);
    }
    progress->awake_waiters--;
    set_spinning(&waiter, false);
    return is_over;
}
