/* The public functions on completion queues. */
#include "core/progress/queue.h"

#include "core/progress/wait.h"

#include <stdlib.h>

struct mcax_queue {
    mcax_t *mcax;
    mcax_completion_t *watched, *finished;
    struct mcax_queue *prev, *next;
};

static void join_queue(mcax_queue_t *queue, mcax_completion_t *done, bool is_finished)
{
    done->watch.queue = queue;
    done->watch.is_finished = is_finished;
    DL_APPEND2(*(is_finished ? &queue->finished : &queue->watched), done, watch.prev, watch.next);
    if (!is_finished)
        return;
    progress_of(queue->mcax)->queued_cookies++;
    progress_wake_waiters(queue->mcax);
    progress_signal_eventfd(queue->mcax);
}

void queue_forget(mcax_completion_t *done)
{
    mcax_queue_t *queue = done->watch.queue;
    if (!queue)
        return;
    mcax_completion_t **list = done->watch.is_finished ? &queue->finished : &queue->watched;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE2(*list, done, watch.prev, watch.next);
    progress_of(queue->mcax)->queued_cookies -= done->watch.is_finished;
    done->watch.queue = NULL;
}

void queue_on_finished(mcax_completion_t *done)
{
    mcax_queue_t *queue = done->watch.queue;
    if (done->watch.is_finished) /* it was reused before its cookie was taken */
        return;
    queue_forget(done);
    join_queue(queue, done, true);
}

mcax_status_t mcax_queue_create(mcax_t *mcax, mcax_queue_t **queue)
{
    if (!mcax || !queue)
        return fail_null(mcax ? "queue" : "mcax");
    *queue = malloc(sizeof **queue);
    if (!*queue)
        return mcax_fail_errno("cannot create a completion queue");
    **queue = (mcax_queue_t){.mcax = mcax};

    struct thread *thread = progress_enter(mcax);
    DL_APPEND(progress_of(mcax)->queues, *queue);
    return progress_leave(mcax, thread, MCAX_OK);
}

static void free_queue(mcax_queue_t *queue)
{
    while (queue->watched)
        queue_forget(queue->watched);
    while (queue->finished)
        queue_forget(queue->finished);
    DL_DELETE(progress_of(queue->mcax)->queues, queue);
    free(queue);
}

void mcax_queue_destroy(mcax_queue_t *queue)
{
    if (!queue)
        return;
    mcax_t *mcax = queue->mcax;
    struct thread *thread = progress_enter(mcax);
    free_queue(queue);
    progress_leave(mcax, thread, MCAX_OK);
}

void queues_destroy(mcax_t *mcax)
{
    mcax_queue_t *queue, *next;
    DL_FOREACH_SAFE(progress_of(mcax)->queues, queue, next)
        free_queue(queue);
}

mcax_status_t mcax_queue_watch(mcax_queue_t *queue, mcax_completion_t *done, void *cookie)
{
    if (!queue || !done)
        return fail_null(queue ? "done" : "queue");
    if (done->mcax != queue->mcax)
        return mcax_fail(MCAX_INVALID, "the completion and the queue belong to different contexts");

    struct thread *thread = progress_enter(queue->mcax);
    mcax_status_t status = MCAX_OK;
    if (done->watch.queue) {
        status = mcax_fail(MCAX_BUSY, "the completion has a watch already; take its cookie first");
    } else {
        done->watch.cookie = cookie;
        join_queue(queue, done, !done->ops);
    }
    return progress_leave(queue->mcax, thread, status);
}

static bool is_take_over(void *arg)
{
    const mcax_queue_t *queue = arg;
    return queue->finished || queue->mcax->is_closing;
}

static mcax_status_t fail_none_finished(const mcax_queue_t *queue)
{
    if (!queue->watched)
        return mcax_fail(MCAX_TIMEOUT, "no watched completion has finished yet, and none is watched now");
    return completion_fail_unfinished(queue->watched,
                                      "no watched completion has finished yet. The oldest watch is held up by the ");
}

mcax_status_t mcax_queue_take(mcax_queue_t *queue, void **cookies, size_t capacity, size_t *count, int timeout_ms)
{
    if (count)
        *count = 0;
    if (!queue || !cookies || !count)
        return fail_null(!queue ? "queue" : !cookies ? "cookies" : "count");
    if (capacity == 0)
        return mcax_fail(MCAX_INVALID, "the capacity is 0; give room for at least one cookie");

    mcax_t *mcax = queue->mcax;
    struct thread *thread = progress_enter(mcax);
    progress_wait(mcax, thread, &(struct wait){is_take_over, queue, .deadline = deadline_after(thread, timeout_ms)});
    while (*count < capacity && queue->finished) {
        cookies[(*count)++] = queue->finished->watch.cookie;
        queue_forget(queue->finished);
    }
    mcax_status_t status = *count > 0 ? MCAX_OK : mcax->is_closing ? fail_closing() : fail_none_finished(queue);
    return progress_leave(mcax, thread, status);
}
