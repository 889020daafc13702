/* How an application thread waits: it spins, yields if its core is shared, and then sleeps until it is woken. */
#include "core/engine.h"

enum { POLLS_PER_LOOK = 32 }; /* at the clock */
#define SPIN_BETWEEN_YIELDS (20 * MICROSECOND)

/* After a yield this long the neighbour is one that computes, and only a sleeper gets the core back promptly. */
#define LONG_YIELD (500 * MICROSECOND)
enum { YIELDS_SKIPPED_AFTER_LONG = 8 };

struct waiter {
    mcax_t *mcax;
    struct thread *thread;
    const struct wait *wait;
    unsigned idle_polls;
    int64_t idle_since, next_yield; /* 0 until the clock was read */
    bool is_spinning;
};

static void set_spinning(struct waiter *waiter, bool is_spinning)
{
    mcax_t *mcax = waiter->mcax;
    if (waiter->is_spinning == is_spinning)
        return;
    waiter->is_spinning = is_spinning;
    if (is_spinning ? mcax->spinners++ > 0 : --mcax->spinners > 0)
        return;
    for (struct btl *btl = mcax->btls; btl < mcax->btls + mcax->btl_count; btl++)
        if (btl->ops->attend)
            btl->ops->attend(btl->module, is_spinning);
}

static bool poll_for(mcax_t *mcax, const struct wait *wait)
{
    engine_keep_lease(mcax, 1);
    mcax->awaited = wait->done;
    bool has_moved = engine_poll(mcax);
    mcax->awaited = NULL;
    return has_moved;
}

/* Follows a poll in which nothing happened, under the same hold of the lock. */
static void doze(struct waiter *waiter)
{
    mcax_t *mcax = waiter->mcax;
    struct thread *thread = waiter->thread;
    if (mcax->has_news)
        return;
    set_spinning(waiter, false);
    atomic_store_explicit(&mcax->service.was_polled, false, memory_order_relaxed);
    if (!engine_arm(mcax, true) || mcax->ready || mcax->unsettled)
        return;

    struct sleeper sleeper = {.thread = thread, .wait = waiter->wait};
    DL_APPEND(mcax->sleepers, &sleeper);
    context_count(mcax, COUNT_SLEEPS, 1);
    atomic_store(&thread->is_asleep, 1);
    mcax->task_runners--;
    lock_release_with_bias(&mcax->lock, thread);
    thread_sleep(thread, waiter->wait->deadline);
    lock_take(&mcax->lock, thread);
    mcax->task_runners++;
    if (sleeper.thread)
        DL_DELETE(mcax->sleepers, &sleeper);
    waiter->idle_since = 0;
}

static void give_way(struct waiter *waiter, int64_t now)
{
    struct thread *thread = waiter->thread;
    if (thread->yields_to_skip > 0) {
        thread->yields_to_skip--;
        doze(waiter);
        return;
    }
    set_spinning(waiter, !thread->shares_core);
    engine_leave(waiter->mcax, thread);
    thread_yield(thread);
    int64_t later = clock_now();
    if (later - now > LONG_YIELD)
        thread->yields_to_skip = YIELDS_SKIPPED_AFTER_LONG;
    waiter->next_yield = later + SPIN_BETWEEN_YIELDS;
    lock_take(&waiter->mcax->lock, thread);
    set_spinning(waiter, !thread->shares_core);
}

/* Returns false once the deadline has passed. */
static bool be_idle(struct waiter *waiter)
{
    const struct wait *wait = waiter->wait;
    bool shares_core = waiter->thread->shares_core;
    if (++waiter->idle_polls % POLLS_PER_LOOK != 0 && !shares_core && !wait->is_for_link)
        return true;

    int64_t now = clock_now();
    if (now >= wait->deadline)
        return false;
    if (waiter->idle_since == 0) {
        waiter->idle_since = now;
        waiter->next_yield = now + SPIN_BETWEEN_YIELDS;
    }
    if (wait->is_for_link || now - waiter->idle_since >= waiter->mcax->config.spin_time)
        doze(waiter);
    else if (shares_core || now >= waiter->next_yield)
        give_way(waiter, now);
    else
        set_spinning(waiter, true);
    return true;
}

static bool look_once(mcax_t *mcax, struct thread *thread, const struct wait *wait)
{
    poll_for(mcax, wait);
    return wait->is_over(wait->arg) || (engine_run_task(mcax, thread, false) && wait->is_over(wait->arg));
}

bool engine_wait(mcax_t *mcax, struct thread *thread, const struct wait *wait)
{
    if (mcax->ready || mcax->unsettled)
        engine_settle(mcax);
    if (wait->is_over(wait->arg))
        return true;
    if (wait->deadline == 0)
        return look_once(mcax, thread, wait);

    struct waiter waiter = {.mcax = mcax, .thread = thread, .wait = wait};
    bool is_over;
    mcax->task_runners++;
    for (;;) {
        bool has_moved = poll_for(mcax, wait);
        is_over = wait->is_over(wait->arg);
        if (is_over)
            break;
        if (unlikely(mcax->tasks || mcax->favours)) {
            set_spinning(&waiter, false);
            service_postpone(mcax);
            has_moved |= engine_run_task(mcax, thread, true);
        }
        if (has_moved)
            waiter.idle_since = 0;
        bool has_time = has_moved ? wait->deadline == NEVER || clock_now() < wait->deadline : be_idle(&waiter);
        is_over = wait->is_over(wait->arg);
        if (is_over || !has_time)
            break;

        engine_leave(mcax, thread);
        if (unlikely(lock_is_wanted(&mcax->lock)))
            lock_stand_back(&mcax->lock);
        lock_take(&mcax->lock, thread);
    }
    mcax->task_runners--;
    set_spinning(&waiter, false);
    return is_over;
}
