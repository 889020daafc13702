#include "core/engine.h"

#include "core/gpu.h"
#include "core/peer.h"

#include <sys/eventfd.h>

bool engine_run_ready(mcax_t *mcax)
{
    bool has_run = mcax->ready != NULL;
    while (mcax->ready) {
        struct op *op = mcax->ready;
        op_dequeue(op);
        op->resume(op);
    }
    return has_run;
}

bool engine_settle(mcax_t *mcax)
{
    bool has_moved = engine_run_ready(mcax);
    while (mcax->unsettled) {
        has_moved |= peer_settle(mcax->unsettled);
        has_moved |= engine_run_ready(mcax);
    }
    return has_moved;
}

/* The caller still has to wake the thread. */
static struct thread *rouse(mcax_t *mcax, struct sleeper *sleeper)
{
    struct thread *thread = sleeper->thread;
    DL_DELETE(mcax->sleepers, sleeper);
    sleeper->thread = NULL;
    atomic_store(&thread->is_asleep, 0);

    /* It is likely to poll soon, so arming for nobody would be wasted. */
    if (!mcax->sleepers && atomic_load(&mcax->event) != EVENT_AWAITED)
        atomic_store_explicit(&mcax->service.was_polled, true, memory_order_relaxed);
    return thread;
}

void engine_leave_slowly(mcax_t *mcax, struct thread *thread)
{
    engine_settle(mcax);

    struct thread *last_woken = NULL; /* usually the only one, and it should find the lock free */
    if (mcax->has_news) {
        mcax->has_news = false;
        struct sleeper *sleeper, *next;
        DL_FOREACH_SAFE(mcax->sleepers, sleeper, next) {
            if (!sleeper->wait->is_over(sleeper->wait->arg))
                continue;
            if (last_woken)
                thread_wake(last_woken);
            last_woken = rouse(mcax, sleeper);
        }
    }
    lock_release(&mcax->lock, thread);
    if (last_woken)
        thread_wake(last_woken);
}

void engine_signal_slowly(mcax_t *mcax)
{
    if (atomic_exchange(&mcax->event, EVENT_HAPPENED) == EVENT_AWAITED)
        eventfd_write(mcax->event_fd, 1);
}

bool engine_poll(mcax_t *mcax)
{
    bool has_moved = false;
    for (struct btl *btl = mcax->btls; btl < mcax->btls + mcax->btl_count; btl++)
        if (btl->endpoints > 0)
            has_moved |= btl->ops->progress(btl->module);
    if (unlikely(mcax->gpu.watches))
        has_moved |= gpu_poll(mcax);
    while (unlikely(mcax->stalled))
        peer_touch(mcax->stalled);
    if (mcax->ready || mcax->unsettled)
        has_moved |= engine_settle(mcax);
    return has_moved;
}

/* ---- Tasks ---- */

static void queue_task(mcax_t *mcax, mcax_task_t *task)
{
    if (!task->is_favour || peer_is_lost(peer_from_btl(task->peer))) {
        DL_APPEND(mcax->tasks, task);
        atomic_store_explicit(&mcax->service.has_tasks, true, memory_order_relaxed);
        engine_need_driver(mcax);
        return;
    }
    DL_APPEND(mcax->favours, task);
}

void engine_defer(struct peer *peer, mcax_task_t *task)
{
    mcax_t *mcax = peer->mcax;
    task->peer = peer_to_btl(peer);
    peer->tasks++;
    queue_task(mcax, task);
    if (task->is_favour && mcax->sleepers && mcax->spinners == 0)
        thread_wake(rouse(mcax, mcax->sleepers));
}

void engine_recall_favours(struct peer *peer)
{
    mcax_task_t *task, *next;
    DL_FOREACH_SAFE(peer->mcax->favours, task, next) {
        if (task->peer == peer_to_btl(peer)) {
            DL_DELETE(peer->mcax->favours, task);
            queue_task(peer->mcax, task);
        }
    }
}

bool engine_run_task(mcax_t *mcax, struct thread *thread, bool does_favours)
{
    mcax_task_t **queue = mcax->tasks || !does_favours ? &mcax->tasks : &mcax->favours;
    mcax_task_t *task = *queue;
    if (!task)
        return false;
    DL_DELETE(*queue, task);
    atomic_store_explicit(&mcax->service.has_tasks, mcax->tasks != NULL, memory_order_relaxed);

    struct peer *peer = peer_from_btl(task->peer); /* which stays while it has tasks */
    if (!peer_is_lost(peer)) {
        engine_leave(mcax, thread);
        bool has_more = task->run(task);
        lock_take(&mcax->lock, thread);
        if (has_more) {
            queue_task(mcax, task);
            return true;
        }
    }
    task->finish(task);
    peer->tasks--;
    if (peer_is_lost(peer))
        peer_touch(peer);
    engine_settle(mcax);
    return true;
}

/* ---- Arming ---- */

static void btl_woke(void *arg)
{
    ((struct btl *)arg)->is_watched = false;
}

static bool arm_btl(mcax_t *mcax, struct btl *btl, mcax_btl_wake_t wake)
{
    int fd;
    if (btl->ops->arm(btl->module, wake, &fd) != MCAX_OK)
        return false;
    if (btl->fd < 0 && loop_watch(&mcax->loop, fd, EPOLLIN | EPOLLONESHOT, (struct watch){btl_woke, btl}) != MCAX_OK)
        return false;
    if (btl->fd >= 0 && !btl->is_watched)
        loop_change(&mcax->loop, fd, EPOLLIN | EPOLLONESHOT);
    btl->fd = fd;
    btl->is_watched = true;
    return true;
}

bool engine_arm(mcax_t *mcax, bool for_everything)
{
    for_everything = for_everything || mcax->sleepers || mcax->stalled || mcax->pending_notifications > 0 ||
                     atomic_load(&mcax->event) == EVENT_AWAITED;
    for (struct btl *btl = mcax->btls; btl < mcax->btls + mcax->btl_count; btl++) {
        if (btl->endpoints > 0 && !arm_btl(mcax, btl, for_everything ? MCAX_WAKE_FOR_ALL : MCAX_WAKE_FOR_URGENT)) {
            engine_need_driver(mcax); /* the attempt may have spent the wake-up that it was to get */
            return false;
        }
    }
    if (mcax->gpu.watches)
        gpu_arm(mcax);
    return true;
}

mcax_status_t mcax_arm(mcax_t *mcax, int *fd)
{
    if (!mcax || !fd)
        return fail_null(mcax ? "fd" : "mcax");
    *fd = mcax->event_fd;

    struct thread *thread = engine_enter(mcax);
    bool has_moved = engine_poll(mcax);
    eventfd_t count;
    eventfd_read(mcax->event_fd, &count);
    bool has_happened = atomic_exchange(&mcax->event, EVENT_AWAITED) == EVENT_HAPPENED;
    if (has_happened) {
        atomic_store(&mcax->event, EVENT_NONE); /* the caller is about to look, and so misses nothing */
    } else {
        atomic_store_explicit(&mcax->service.was_polled, false, memory_order_relaxed);
        if (has_moved || mcax->tasks || !engine_arm(mcax, true))
            loop_kick(&mcax->loop);
    }
    engine_leave(mcax, thread);
    return has_happened ? mcax_fail(MCAX_BUSY, "something has happened since the last mcax_arm; look, and arm again")
                        : MCAX_OK;
}
