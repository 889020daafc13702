/* Deferred work, and polling. */
#include "core/progress/progress.h"

#include "core/progress/listed_wait.h"
#include "core/progress/op.h"
#include "core/progress/progress_thread.h"
#include "core/progress/queue.h"
#include "core/progress/wait.h"

#include <sys/eventfd.h>
#include <unistd.h>

/* Calls that follow each other this closely would spend most of their time in the kernel if each sent its own packet.
 */
#define LONGEST_GAP_IN_BURST (5 * MICROSECOND)

mcax_status_t progress_open(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    progress->host_jobs.mcax = progress->gpu_jobs.mcax = mcax;
    sem_init(&progress->host_jobs.wakeups, 0, 0);
    sem_init(&progress->gpu_jobs.wakeups, 0, 0);
    progress->event_fd = MCAX_NEW_FD(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    progress->watcher_fd = MCAX_NEW_FD(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    return progress->event_fd < 0 || progress->watcher_fd < 0
               ? mcax_fail_errno("cannot create the context's event descriptors")
               : MCAX_OK;
}

void progress_destroy(mcax_t *mcax)
{
    queues_destroy(mcax);
    completions_destroy(mcax);
    op_pool_destroy(mcax);
    listed_waits_destroy(mcax);
    sem_destroy(&progress_of(mcax)->host_jobs.wakeups);
    sem_destroy(&progress_of(mcax)->gpu_jobs.wakeups);
    if (progress_of(mcax)->event_fd >= 0)
        close(progress_of(mcax)->event_fd);
    if (progress_of(mcax)->watcher_fd >= 0)
        close(progress_of(mcax)->watcher_fd);
}

/* ---- Deferred work ---- */

static void move_to_list(struct deferred *deferred, struct deferred **list)
{
    if (deferred->list == list)
        return;
    if (deferred->list)
        DL_DELETE(*deferred->list, deferred);
    deferred->list = list;
    if (list)
        DL_APPEND(*list, deferred);
}

void progress_schedule(mcax_t *mcax, struct deferred *deferred)
{
    move_to_list(deferred, &progress_of(mcax)->scheduled);
}

void progress_block(mcax_t *mcax, struct deferred *deferred)
{
    if (!deferred->list)
        move_to_list(deferred, &progress_of(mcax)->blocked);
}

void progress_unschedule(struct deferred *deferred)
{
    move_to_list(deferred, NULL);
}

bool progress_run_ready(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    bool has_run = progress->ready != NULL;
    while (progress->ready) {
        struct op *op = progress->ready;
        op_dequeue(op);
        op->resume(op);
    }
    return has_run;
}

/* The ready queue is emptied before each scheduled item runs, so a peer's teardown never finds its operations there. */
bool progress_run_deferred(mcax_t *mcax)
{
    bool has_moved = progress_run_ready(mcax);
    while (progress_of(mcax)->scheduled) {
        struct deferred *deferred = progress_of(mcax)->scheduled;
        progress_unschedule(deferred);
        has_moved |= deferred->run(deferred);
        has_moved |= progress_run_ready(mcax);
    }
    return has_moved;
}

void progress_run_posted(mcax_t *mcax, mcax_completion_t *done)
{
    progress_of(mcax)->posting = done;
    progress_run_deferred(mcax);
    progress_of(mcax)->posting = NULL;
}

bool progress_hold_back(mcax_t *mcax, struct deferred *deferred)
{
    struct progress *progress = progress_of(mcax);
    if (!progress->posting || progress->posted_at == 0)
        return false;
    const int64_t now = clock_now();
    if (now - progress->posted_at > LONGEST_GAP_IN_BURST)
        return false;
    progress->posted_at = now;
    atomic_store_explicit(&progress->posting->has_held_packets, true, memory_order_relaxed);
    progress_block(mcax, deferred);
    progress_need_polling(mcax);
    return true;
}

void progress_note_sent(mcax_t *mcax)
{
    if (progress_of(mcax)->posting)
        progress_of(mcax)->posted_at = clock_now();
}

void progress_run_blocked(mcax_t *mcax)
{
    while (progress_of(mcax)->blocked)
        progress_schedule(mcax, progress_of(mcax)->blocked);
    progress_run_deferred(mcax);
}

void progress_unlock_slowly(mcax_t *mcax, struct thread *thread)
{
    progress_run_deferred(mcax);
    struct wakeup wakeup = progress_of(mcax)->is_wake_pending ? sleepers_wake_finished(mcax) : (struct wakeup){0};
    if (progress_of(mcax)->is_handover_pending && progress_awake_waiters(mcax) == 0)
        lease_hand_over(mcax);
    lock_release(&mcax->lock, thread);
    if (wakeup.thread)
        wakeup_send(mcax, wakeup);
}

/* ---- Polling ---- */

void progress_add_poller(mcax_t *mcax, struct poller *poller)
{
    poller->fd = -1;
    LL_APPEND(progress_of(mcax)->pollers, poller);
}

bool progress_poll(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    bool has_moved = false;
    for (const struct poller *poller = progress->pollers; poller; poller = poller->next)
        if (poller->is_active)
            has_moved |= poller->poll(poller->arg);
    while (unlikely(progress->blocked))
        progress_schedule(mcax, progress->blocked);
    if (progress_has_deferred(mcax))
        has_moved |= progress_run_deferred(mcax);
    return has_moved;
}

/*
 * The list of pollers and their modules are constant, so they can be read without the lock. A thread that sleeps on
 * their descriptors can miss later events in two cases: this drive has consumed the event that it was armed for, or it
 * has armed meanwhile, and passed over what was being driven.
 */
bool progress_drive(mcax_t *mcax, struct thread *thread)
{
    struct progress *progress = progress_of(mcax);
    const unsigned arms_before = progress->arms;
    progress->has_undriven_transfer = false;
    progress_unlock(mcax, thread);
    bool has_moved = false;
    for (const struct poller *poller = progress->pollers; poller; poller = poller->next)
        if (poller->drive)
            has_moved |= poller->drive(poller->arg);
    if (unlikely(lock_is_contended(&mcax->lock)))
        lock_yield_to_contenders(&mcax->lock);
    lock_take(&mcax->lock, thread);

    if (has_moved || progress->arms != arms_before)
        progress_need_polling(mcax);
    if (has_moved && progress->long_ops > 0)
        progress_note_bulk(mcax);
    return has_moved;
}
