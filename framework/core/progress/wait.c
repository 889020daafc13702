/*
 * A waiting thread polls the btls itself. While nothing happens it spins, yields or sleeps, as util/backoff.h decides.
 *
 * The last waiter to fall asleep arms the btls. One sleeper, the watcher, sleeps on their descriptors, so that a sender
 * wakes it directly; it then polls. Other sleepers use their own futexes, and whichever thread ends such a wait wakes
 * the sleeper. tests/models/lease.pml is the model of this protocol.
 */
#include "core/progress/wait.h"

#include "core/progress/arm.h"
#include "core/progress/progress_thread.h"
#include "core/progress/task.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { POLLS_PER_CLOCK_READ = 32 };

/* Looks that follow each other within the first time, for the second, amount to spinning. */
#define LONGEST_GAP_BETWEEN_LOOKS (10 * MICROSECOND)
#define SHORTEST_RUN_OF_LOOKS (30 * MICROSECOND)

/* Waiters count as stuck in a btl's `drive` when none has come back from it for this long. */
#define LONGEST_DRIVE (5 * MILLISECOND)

/* A wait that has not slept is left out of reports for this long, so that a prompt answer finds nothing to undo. */
#define LONGEST_UNLISTED_WAIT MILLISECOND

/* One call of progress_wait. */
struct waiter {
    mcax_t *mcax;
    struct thread *thread;
    const struct wait *wait;
    unsigned idle_polls; /* since anything happened, or the thread last gave up its core */
    int64_t idle_since;  /* 0 until the clock has been read in this idle period */
    int64_t clock_read_at;
    bool has_slept;
    bool is_present[PRESENCES];
    enum { WAIT_UNTIMED, WAIT_TIMED, WAIT_LISTED, WAIT_IS_SLICE } listing;
    struct listed_wait *entry; /* uninitialised while it is WAIT_UNTIMED */
};

/* On the sleeping thread's stack. */
struct sleeper {
    struct thread *thread;
    const struct wait *wait;
    bool is_removed; /* from the list, usually by the thread that wakes it */
    struct sleeper *prev, *next;
};

static void count_awake(mcax_t *mcax, int change)
{
    atomic_store_explicit(&progress_of(mcax)->awake_waiters, progress_awake_waiters(mcax) + change,
                          memory_order_relaxed);
}

/* ---- Waking ---- */

/* The sleeper counts as awake from here on, since it will poll, or start a lease, as soon as it runs. */
static struct wakeup remove_sleeper(mcax_t *mcax, struct sleeper *sleeper)
{
    struct progress *progress = progress_of(mcax);
    const struct wakeup wakeup = {sleeper->thread, sleeper == progress->watcher};
    DL_DELETE(progress->sleepers, sleeper);
    sleeper->is_removed = true;
    count_awake(mcax, 1);
    atomic_store_explicit(&wakeup.thread->is_asleep, 0, memory_order_release);
    return wakeup;
}

void wakeup_send(mcax_t *mcax, struct wakeup wakeup)
{
    if (wakeup.is_watcher)
        eventfd_write(progress_of(mcax)->watcher_fd, 1);
    else
        thread_wake(wakeup.thread);
}

struct wakeup sleepers_wake_finished(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    struct wakeup last = {0};
    struct sleeper *sleeper, *next;
    progress->is_wake_pending = false;
    DL_FOREACH_SAFE(progress->sleepers, sleeper, next) {
        if (!sleeper->wait->is_over(sleeper->wait->arg))
            continue;
        if (last.thread)
            wakeup_send(mcax, last);
        last = remove_sleeper(mcax, sleeper);
    }
    return last;
}

void sleepers_wake_helper(mcax_t *mcax)
{
    if (progress_of(mcax)->sleepers && progress_awake_waiters(mcax) == 0)
        wakeup_send(mcax, remove_sleeper(mcax, progress_of(mcax)->sleepers));
}

/* ---- Sleeping ---- */

/* Tells the pollers when this becomes true of the first thread, and when it ceases to be true of the last. */
static void set_presence(struct waiter *waiter, enum presence presence, bool is_present)
{
    struct progress *progress = progress_of(waiter->mcax);
    if (waiter->is_present[presence] == is_present)
        return;
    waiter->is_present[presence] = is_present;
    if (is_present ? progress->present[presence]++ > 0 : --progress->present[presence] > 0)
        return;
    for (struct poller *poller = progress->pollers; poller; poller = poller->next)
        if (poller->set_presence[presence])
            poller->set_presence[presence](poller->arg, is_present);
}

/*
 * The sleeper stays the watcher until it has the lock again. Otherwise the next watcher could read the eventfd before
 * this one has seen it.
 */
static void sleep_as_watcher(struct waiter *waiter, struct sleeper *sleeper, int64_t now)
{
    mcax_t *mcax = waiter->mcax;
    struct progress *progress = progress_of(mcax);
    struct pollfd fds[1 + MAX_POLLERS];
    fds[0] = (struct pollfd){.fd = progress->watcher_fd, .events = POLLIN};
    size_t count = 1 + pollers_watch_in_waiter(mcax, fds + 1);
    progress->watcher = sleeper;
    if (progress->thread.duty == DUTY_PARKED)
        progress->thread.duty = DUTY_STANDBY;
    lock_release_and_unbias(&mcax->lock, waiter->thread);

    /* glibc's ppoll and read are cancellation points, and a cancelled thread would leave its sleeper in the list. */
    const int64_t deadline = waiter->wait->deadline;
    for (; now < deadline; now = clock_now()) {
        struct timespec timeout = timespec_of(deadline - now);
        if (syscall(SYS_ppoll, fds, count, deadline == NEVER ? NULL : &timeout, NULL, 0) >= 0 || errno != EINTR)
            break;
    }
    if (fds[0].revents != 0)
        syscall(SYS_read, fds[0].fd, &(eventfd_t){0}, sizeof(eventfd_t));

    lock_take(&mcax->lock, waiter->thread);
    progress->watcher = NULL;
    pollers_unwatch_in_waiter(mcax);
}

static void sleep_on_futex(struct waiter *waiter)
{
    atomic_store(&waiter->thread->is_asleep, 1);
    lock_release_and_unbias(&waiter->mcax->lock, waiter->thread);
    thread_sleep(waiter->thread, waiter->wait->deadline);
    lock_take(&waiter->mcax->lock, waiter->thread);
}

/* Follows a poll in which nothing happened, with no unlock in between. Returns at once if there is work after all. */
static void sleep_until_woken(struct waiter *waiter, int64_t now)
{
    mcax_t *mcax = waiter->mcax;
    struct progress *progress = progress_of(mcax);
    const bool is_last_awake = progress_awake_waiters(mcax) == 1;
    set_presence(waiter, PRESENCE_POLLING, false);
    if (is_last_awake && !pollers_arm(mcax, MCAX_WAKE_FOR_ALL))
        return;
    /* Arming may have delivered packets, and the unlocks below wake nobody. */
    if (progress->is_wake_pending || progress->tasks || waiter->wait->is_over(waiter->wait->arg))
        return;
    if (is_last_awake && progress->watcher && !pollers_watch_in_loop(mcax)) /* for a btl that the watcher lacks */
        return;

    struct sleeper sleeper = {.thread = waiter->thread, .wait = waiter->wait};
    DL_APPEND(progress->sleepers, &sleeper);
    context_count(mcax, COUNT_SLEEPS, 1);
    count_awake(mcax, -1);
    if (is_last_awake && !progress->watcher)
        sleep_as_watcher(waiter, &sleeper, now);
    else
        sleep_on_futex(waiter);
    if (!sleeper.is_removed)
        remove_sleeper(mcax, &sleeper);

    int64_t later = clock_now();
    waiter->thread->has_slept_long = later - now > mcax->config.progress_lease;
    waiter->has_slept = true;
    waiter->idle_since = 0;
    lease_renew(mcax, later);
}

/* ---- Driving ---- */

/* A timer, so the progress thread polls next. To the rest of the protocol, the stuck threads have left their waits. */
static void check_drivers(void *arg)
{
    mcax_t *mcax = arg;
    struct drivers *drivers = &progress_of(mcax)->drivers;
    if (drivers->count > 0 && drivers->has_returned) {
        timer_set(progress_loop(mcax), &drivers->timer, LONGEST_DRIVE);
    } else if (drivers->count > 0) {
        count_awake(mcax, -(int)drivers->count);
        drivers->count = 0;
        drivers->write_offs++;
    }
    drivers->has_returned = false;
}

/*
 * Sleepers and the progress thread leave the polling to a waiter that is awake. But a `drive` can take long, as when it
 * makes a connection or its buffer has to be paged in, and meanwhile nobody would poll. So a timer watches over it.
 */
static bool drive_as_waiter(mcax_t *mcax, struct thread *thread)
{
    struct drivers *drivers = &progress_of(mcax)->drivers;
    if (drivers->timer.when == 0) {
        drivers->timer = (struct timer){.fire = check_drivers, .arg = mcax};
        timer_set(progress_loop(mcax), &drivers->timer, LONGEST_DRIVE);
    }
    const unsigned write_offs = drivers->write_offs;
    drivers->count++;
    const bool has_moved = progress_drive(mcax, thread);
    drivers->has_returned = true;
    if (drivers->write_offs == write_offs)
        drivers->count--;
    else
        count_awake(mcax, 1);
    return has_moved;
}

/* ---- Waiting ---- */

static void yield_core(struct waiter *waiter, int64_t now)
{
    progress_unlock(waiter->mcax, waiter->thread);
    backoff_yield(&waiter->thread->backoff, now);
    lock_take(&waiter->mcax->lock, waiter->thread);
}

/*
 * Where a wake-up takes longer than spin_time, two sides could each fall asleep before the other answers, for ever. So
 * the time to spin counts from when a peer that this process has woken begins to run.
 */
static bool is_waking_peer(const mcax_t *mcax)
{
    for (const struct poller *poller = progress_of(mcax)->pollers; poller; poller = poller->next)
        if (poller->is_active && poller->is_waking_peer && poller->is_waking_peer(poller->arg))
            return true;
    return false;
}

static enum backoff_step choose_step(struct waiter *waiter, int64_t now)
{
    const struct config *config = &waiter->mcax->config;
    struct backoff *backoff = &waiter->thread->backoff;
    /* A thread that was woken for another's packet leaves the polling to that one. */
    if (waiter->wait->is_for_link || (waiter->has_slept && progress_awake_waiters(waiter->mcax) > 1))
        return BACKOFF_SLEEP;
    if (!config->adaptive_spin || config->spin_time == 0)
        return now - waiter->idle_since < config->spin_time ? BACKOFF_SPIN : BACKOFF_SLEEP;
    if (!backoff->shares_core && (!backoff->is_crowded || backoff->vain_spins == 0) &&
        now - waiter->idle_since >= config->spin_time / 2 && is_waking_peer(waiter->mcax))
        waiter->idle_since = now;
    return backoff_next_step(backoff, waiter->idle_since, now, config->spin_time);
}

/* For a wait that has `describe`. */
static void list_if_long(struct waiter *waiter, int64_t now, bool will_sleep)
{
    struct listed_wait *entry = waiter->entry;
    if (waiter->listing == WAIT_UNTIMED) {
        entry->started_at = now;
        waiter->listing = WAIT_TIMED;
    }
    if (waiter->listing != WAIT_TIMED || (!will_sleep && now - entry->started_at < LONGEST_UNLISTED_WAIT))
        return;
    *entry = (struct listed_wait){waiter->wait->describe(waiter->wait->arg), waiter->thread,
                                  .started_at = entry->started_at};
    waiter->listing = listed_wait_add(waiter->mcax, entry) ? WAIT_LISTED : WAIT_IS_SLICE;
}

/* Spins, yields or sleeps after a poll in which nothing happened. Returns false once the deadline has passed. */
static bool back_off(struct waiter *waiter)
{
    struct thread *thread = waiter->thread;
    if (++waiter->idle_polls % POLLS_PER_CLOCK_READ != 0 && backoff_expects_spin(&thread->backoff) &&
        !waiter->wait->is_for_link)
        return true;

    int64_t now = clock_now();
    if (now >= waiter->wait->deadline)
        return false;
    if (waiter->idle_since == 0)
        waiter->idle_since = now;
    waiter->clock_read_at = now;
    if (thread->has_slept_long) /* and probably will again */
        lease_suspend(waiter->mcax);
    thread->has_slept_long = false;
    lease_renew(waiter->mcax, now);

    enum backoff_step step = choose_step(waiter, now);
    if (waiter->wait->describe)
        list_if_long(waiter, now, step == BACKOFF_SLEEP);
    set_presence(waiter, PRESENCE_WAITING, backoff_usually_has_core(&thread->backoff));
    set_presence(waiter, PRESENCE_POLLING, backoff_has_own_core(&thread->backoff) && step != BACKOFF_SLEEP);
    if (step == BACKOFF_SPIN)
        return true;
    waiter->idle_polls = 0;
    if (step == BACKOFF_YIELD)
        yield_core(waiter, now);
    else
        sleep_until_woken(waiter, now);
    return true;
}

/* Something has happened while the thread was spinning. */
static void end_spin(struct waiter *waiter)
{
    struct backoff *backoff = &waiter->thread->backoff;
    if (backoff->is_crowded && waiter->idle_since != 0)
        backoff_on_crowded_answer(backoff, waiter->clock_read_at, clock_now());
    else
        backoff_on_spin_paid(backoff);
}

static bool poll_for_wait(mcax_t *mcax, const struct wait *wait)
{
    progress_of(mcax)->awaited = wait->done;
    bool has_moved = progress_poll(mcax);
    progress_of(mcax)->awaited = NULL;
    return has_moved;
}

/*
 * A look takes no lease, since its caller may not come back for long, and the progress thread has to go on meanwhile.
 * A thread that looks again and again is spinning, though, and is better off without that competitor. So is one
 * whose looks have just brought what it waited for, however soon that was.
 */
static bool look(mcax_t *mcax, struct thread *thread, const struct wait *wait)
{
    int64_t now = clock_now();
    if (now - thread->looked_at > LONGEST_GAP_BETWEEN_LOOKS)
        thread->looking_since = now;
    const bool is_spinning = now - thread->looking_since >= SHORTEST_RUN_OF_LOOKS;

    bool has_moved = unlikely(progress_of(mcax)->needs_driving) && progress_drive(mcax, thread);
    has_moved |= poll_for_wait(mcax, wait);
    if (!wait->is_over(wait->arg) && progress_of(mcax)->tasks) {
        if (is_spinning)
            lease_renew_for_look(mcax, clock_now());
        has_moved |= task_run_slice(mcax, thread, false);
    }
    thread->looked_at = has_moved ? clock_now() : now;
    const bool is_over = wait->is_over(wait->arg);
    if (is_spinning || (is_over && has_moved && thread->looking_since != now))
        lease_renew_for_look(mcax, thread->looked_at);
    return is_over;
}

static inline void let_others_in(mcax_t *mcax, struct thread *thread)
{
    progress_unlock(mcax, thread);
    if (unlikely(lock_is_contended(&mcax->lock)))
        lock_yield_to_contenders(&mcax->lock);
    lock_take(&mcax->lock, thread);
}

bool progress_wait(mcax_t *mcax, struct thread *thread, const struct wait *wait)
{
    struct progress *progress = progress_of(mcax);
    progress->posted_at = 0;
    if (progress_has_deferred(mcax))
        progress_run_deferred(mcax);
    if (wait->is_over(wait->arg))
        return true;
    if (wait->deadline == 0)
        return look(mcax, thread, wait);

    struct listed_wait entry;
    struct waiter waiter = {.mcax = mcax, .thread = thread, .wait = wait, .entry = &entry};
    bool is_over;
    count_awake(mcax, 1);
    for (;;) {
        lease_count_poll(mcax);
        bool has_moved = unlikely(progress->needs_driving) && drive_as_waiter(mcax, thread);
        progress->needs_poll = false;
        has_moved |= poll_for_wait(mcax, wait);
        if (has_moved && waiter.idle_polls > 0)
            end_spin(&waiter);
        is_over = wait->is_over(wait->arg);
        if (is_over)
            break;
        if (unlikely(progress->tasks || progress->idle_tasks)) {
            set_presence(&waiter, PRESENCE_POLLING, false);
            lease_renew(mcax, clock_now());
            has_moved |= task_run_slice(mcax, thread, true);
        }
        if (has_moved)
            waiter.idle_since = waiter.idle_polls = 0;
        bool has_time = has_moved ? wait->deadline == NEVER || clock_now() < wait->deadline : back_off(&waiter);
        is_over = wait->is_over(wait->arg);
        if (is_over || !has_time)
            break;
        if (has_moved && wait->describe && waiter.listing < WAIT_LISTED) /* other traffic may never let it back off */
            list_if_long(&waiter, clock_now(), false);
        if (likely(!progress->needs_driving)) /* or else progress_drive does this */
            let_others_in(mcax, thread);
    }
    if (unlikely(waiter.listing == WAIT_LISTED))
        listed_wait_remove(mcax, thread, &entry);
    count_awake(mcax, -1);
    set_presence(&waiter, PRESENCE_POLLING, false);
    set_presence(&waiter, PRESENCE_WAITING, false);
    lease_on_wait_end(mcax);
    return is_over;
}
