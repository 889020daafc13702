/*
 * Tasks (mcax_task_t): work that is too long for the lock, such as a large copy. A waiting thread, or else the progress
 * thread, takes a task from the queue, runs one slice of it without the lock, and queues it again.
 *
 * An idle-time task (`is_favour` in btl.h) is help with a peer's transfer. Only an application thread that is waiting
 * anyway runs one, and only when no other task is queued.
 */
#ifndef CORE_PROGRESS_TASK_H
#define CORE_PROGRESS_TASK_H

#include "core/progress/progress.h"

/* This folder's part of a peer. A pointer to it is also the handle by which a btl names the peer. */
struct mcax_btl_peer {
    struct deferred deferred; /* advances the peer's state machine */
    size_t tasks;             /* not finished yet. The peer is not freed while there are any */
    bool aborts_tasks;
};

void task_submit(mcax_t *mcax, mcax_btl_peer_t *peer, mcax_task_t *task);

/*
 * From now on each of the peer's tasks is finished without another slice, idle-time tasks too, and the peer is
 * scheduled after each.
 */
void tasks_abort(mcax_t *mcax, mcax_btl_peer_t *peer);

static inline bool tasks_are_queued(const mcax_t *mcax)
{
    return progress_of(mcax)->tasks != NULL;
}

/* Runs one slice of one task, and releases the lock meanwhile. Returns false if there was no task. */
bool task_run_slice(mcax_t *mcax, struct thread *thread, bool may_run_idle_tasks);

#endif
