/* The two queues of tasks, and running a slice outside the lock. */
#include "core/progress/task.h"

#include "core/progress/wait.h"

static void enqueue_task(mcax_t *mcax, mcax_task_t *task)
{
    struct progress *progress = progress_of(mcax);
    if (task->is_favour && !task->peer->aborts_tasks) {
        DL_APPEND(progress->idle_tasks, task);
        return;
    }
    DL_APPEND(progress->tasks, task);
    progress_note_bulk(mcax);
}

void task_submit(mcax_t *mcax, mcax_btl_peer_t *peer, mcax_task_t *task)
{
    task->peer = peer;
    peer->tasks++;
    enqueue_task(mcax, task);
    if (task->is_favour)
        sleepers_wake_helper(mcax);
}

void tasks_abort(mcax_t *mcax, mcax_btl_peer_t *peer)
{
    peer->aborts_tasks = true;

    /* Its idle-time tasks move to the ordinary queue, so that they finish even if no application thread waits. */
    mcax_task_t *task, *next;
    DL_FOREACH_SAFE(progress_of(mcax)->idle_tasks, task, next) {
        if (task->peer == peer) {
            DL_DELETE(progress_of(mcax)->idle_tasks, task);
            enqueue_task(mcax, task);
        }
    }
}

bool task_run_slice(mcax_t *mcax, struct thread *thread, bool may_run_idle_tasks)
{
    struct progress *progress = progress_of(mcax);
    mcax_task_t **queue = progress->tasks || !may_run_idle_tasks ? &progress->tasks : &progress->idle_tasks;
    mcax_task_t *task = *queue;
    if (!task)
        return false;
    DL_DELETE(*queue, task);

    mcax_btl_peer_t *peer = task->peer;
    if (!peer->aborts_tasks) {
        progress->running_tasks++;
        progress_unlock(mcax, thread);
        bool has_more = task->run(task);
        lock_take(&mcax->lock, thread);
        progress->running_tasks--;
        if (has_more) {
            enqueue_task(mcax, task);
            return true;
        }
    }
    task->finish(task);
    peer->tasks--;
    if (peer->aborts_tasks)
        progress_schedule(mcax, &peer->deferred);
    progress_run_deferred(mcax);
    return true;
}
