/* mcax_after_stream and mcax_after_stream_of, and the operations that they defer. */
#include "core/mem/gpu_stream_wait.h"

#include "core/mem/gpu_channel.h"
#include "core/mem/transfer.h"

struct stream_wait {
    struct gpu_watch watch;
    struct op *op;
    bool is_cancelled;
};
DEFINE_OP_STATE(stream_wait_of, struct stream_wait);

static bool is_behind_failed_stream(const struct op *op)
{
    return op->done->streams.failed_serial != 0 && op->done->streams.failed_serial < op->serial;
}

static bool is_behind_stream(const struct op *op)
{
    const mcax_completion_t *done = op->done;
    if (!stream_wait_is_pending(done))
        return false;
    if (is_behind_failed_stream(op))
        return true;
    const struct op *wait;
    DL_FOREACH(mem_of(op->mcax)->stream_waits, wait)
        if (wait->done == done && wait->serial < op->serial)
            return true;
    return false;
}

static bool is_behind_deferred_op(const struct op *op)
{
    if (!op->type->follows)
        return false;
    for (const struct op *earlier = mem_of(op->mcax)->deferred_ops; earlier && earlier != op; earlier = earlier->next)
        if (earlier->type == op->type && op->type->follows(op, earlier))
            return true;
    return false;
}

bool stream_wait_must_defer(const struct op *op)
{
    return is_behind_stream(op) || is_behind_deferred_op(op);
}

void stream_wait_defer(struct op *op, op_fn *resume)
{
    context_count(op->mcax, COUNT_WAITS_ON_CPU, 1);
    op->resume = resume;
    op_enqueue(&mem_of(op->mcax)->deferred_ops, op);
    if (is_behind_failed_stream(op))
        op->type->cancel(op);
}

/*
 * The latest dependency that the operation waits for, if all of those are in one stream of this queue. A stream of
 * another GPU context could fail without stopping the copy, so the CPU waits for that.
 */
static const struct op *find_wait_to_follow(const struct op *op, const mcax_gpu_queue_t *queue)
{
    const struct op *wait, *latest = NULL;
    DL_FOREACH(mem_of(op->mcax)->stream_waits, wait) {
        const struct gpu_watch *watch = &stream_wait_of(wait)->watch;
        if (wait->done != op->done || wait->serial > op->serial || !watch->event)
            continue;
        if (watch->queue != queue || (latest && watch->stream != stream_wait_of(latest)->watch.stream))
            return NULL;
        latest = wait;
    }
    return latest;
}

static struct gpu_channel *choose_channel(const struct op *op, const mcax_btl_attachment_t *attachment,
                                          mcax_transfer_t request)
{
    mcax_t *mcax = op->mcax;
    if (!mcax->config.wait_on_gpu || !gpu_ops(mcax)->follow || is_behind_failed_stream(op))
        return NULL;
    if (op->gpu)
        request.gpu = op->gpu->memory.queue;
    mcax_gpu_queue_t *queue = gpu_copy_queue_if_async(mcax, attachment, &request);
    const struct op *wait = queue ? find_wait_to_follow(op, queue) : NULL;
    return wait
               ? gpu_channel_choose_behind(mcax, queue, stream_wait_of(wait)->watch.stream, wait->serial, request.bytes)
               : NULL;
}

bool stream_wait_defer_or_follow(struct op *op, enum path path, const mcax_btl_attachment_t *attachment,
                                 const mcax_transfer_t *request, op_fn *resume)
{
    if (!is_behind_stream(op))
        return false;
    op->channel = path == PATH_GPU_COPY && request->count > 0 ? choose_channel(op, attachment, *request) : NULL;
    if (op->channel) {
        context_count(op->mcax, COUNT_WAITS_ON_GPU, 1);
        return false;
    }
    stream_wait_defer(op, resume);
    return true;
}

mcax_status_t stream_wait_follow(const struct op *op, const mcax_gpu_queue_t *queue, struct gpu_channel *channel)
{
    if (is_behind_failed_stream(op))
        return mcax_fail(MCAX_CANCELLED, "the wait for the operation's stream has failed or was cancelled");
    const struct op *wait = find_wait_to_follow(op, queue);
    if (!wait || wait->serial == channel->followed_serial)
        return MCAX_OK;
    const mcax_status_t status =
        gpu_ops(op->mcax)->follow(gpu_module(op->mcax), stream_wait_of(wait)->watch.event, channel->index);
    if (status == MCAX_OK)
        channel->followed_serial = wait->serial;
    return status;
}

/* Each is resumed directly, not through the ready queue, so that it takes its place in the order before the next. */
static void resume_deferred_ops(mcax_t *mcax)
{
    struct op *op, *next;
    DL_FOREACH_SAFE(mem_of(mcax)->deferred_ops, op, next) {
        if (!stream_wait_must_defer(op)) {
            op_dequeue(op);
            op->resume(op);
        }
    }
}

static void finish_stream_wait(struct op *op)
{
    mcax_t *mcax = op->mcax;
    atomic_fetch_sub_explicit(&op->done->streams.count, 1, memory_order_release);
    if (stream_wait_of(op)->is_cancelled)
        op_fail_cancelled(op);
    else
        op_finish(op);
    resume_deferred_ops(mcax);
}

/*
 * The stream's work has failed or was never awaited, so its data cannot be trusted. Until mcax_wait has taken the
 * failure, each new operation on the completion is deferred and at once cancelled.
 */
static void block_completion(mcax_completion_t *done, uint64_t serial)
{
    struct stream_dependencies *streams = &done->streams;
    if (streams->failed_serial == 0)
        atomic_fetch_add_explicit(&streams->count, 1, memory_order_relaxed);
    if (streams->failed_serial == 0 || serial < streams->failed_serial)
        streams->failed_serial = serial;
}

static void on_stream_ended(struct gpu_watch *watch, mcax_status_t status, const char *error)
{
    struct op *op = container_of(watch, struct stream_wait, watch)->op;
    if (status != MCAX_OK) {
        op_record_failure(op, status, error);
        struct op *later, *next;
        DL_FOREACH_SAFE(mem_of(op->mcax)->deferred_ops, later, next)
            if (later->done == op->done && later->serial > op->serial)
                later->type->cancel(later);
        block_completion(op->done, op->serial);
    }
    op_defer(op, finish_stream_wait);
}

/* It is polled once more, since a copy behind it may have been seen to end first. */
static void stop_stream_wait(struct op *op)
{
    mcax_t *mcax = op->mcax;
    struct stream_wait *wait = stream_wait_of(op);
    const mcax_status_t status = gpu_ops(mcax)->poll(gpu_module(mcax), wait->watch.event);
    if (status == MCAX_BUSY)
        gpu_ops(mcax)->discard(gpu_module(mcax), wait->watch.event);
    gpu_watch_stop(mcax, &wait->watch);
    wait->is_cancelled = status != MCAX_OK;
    if (wait->is_cancelled)
        block_completion(op->done, op->serial);
    op_defer(op, finish_stream_wait);
}

static bool has_queued_copy(const struct op *wait)
{
    for (const struct op *later = wait->done_next; later; later = later->done_next)
        if (later->transfer && later->transfer->has_followed)
            return true;
    return false;
}

/*
 * A wait that a copy is queued behind has begun with that copy. Cancelling it would end nothing sooner, and would
 * report MCAX_CANCELLED for a copy whose bytes all move.
 */
static void cancel_stream_wait(struct op *op)
{
    const bool has_ended = !stream_wait_of(op)->watch.event; /* it is then in the ready queue */
    if (!has_ended && !has_queued_copy(op))
        stop_stream_wait(op);
}

void stream_waits_cancel_all(mcax_t *mcax)
{
    struct mem *mem = mem_of(mcax);
    while (mem->deferred_ops)
        mem->deferred_ops->type->cancel(mem->deferred_ops);
    while (mem->stream_waits)
        stop_stream_wait(mem->stream_waits);
}

/* Records an event on the stream. `queue` says whose default stream is meant; NULL means the calling thread's. */
static mcax_status_t mark_stream(const mcax_t *mcax, mcax_gpu_queue_t *queue, void *stream, mcax_gpu_event_t **event)
{
    const mcax_accelerator_ops_t *ops = gpu_ops(mcax);
    if (queue && !ops->mark_on && !stream)
        return mcax_fail(MCAX_UNSUPPORTED, "the accelerator cannot find a GPU's default stream from its memory; pass "
                                           "another stream, or synchronise the GPU instead");
    mca_error_divert();
    return mca_error_return(queue && ops->mark_on ? ops->mark_on(gpu_module(mcax), queue, stream, event)
                                                  : ops->mark(gpu_module(mcax), stream, event));
}

/* A refused stream counts as a failed one. Otherwise a program that checks only mcax_wait would move unfinished data.
 */
static mcax_status_t refuse_stream(mcax_completion_t *done, mcax_status_t status)
{
    struct thread *thread = progress_enter(done->mcax);
    block_completion(done, progress_next_serial(done->mcax));
    progress_leave(done->mcax, thread, MCAX_OK); /* the application's message is set already */
    return call_refuse(done, status);
}

static mcax_status_t start_stream_wait(mcax_completion_t *done, mcax_gpu_queue_t *queue, void *stream)
{
    static const struct op_type stream_wait_type = {.name = "wait for a CUDA stream", .cancel = cancel_stream_wait};
    mcax_t *mcax = done->mcax;
    mcax_gpu_event_t *event = NULL;
    mcax_status_t status = mark_stream(mcax, queue, stream, &event);
    if (status != MCAX_OK)
        return refuse_stream(done, status);

    struct call call;
    call_begin(&call, mcax, progress_enter(mcax), done);
    struct op *op = call_start(&call, &stream_wait_type);
    if (!op) {
        gpu_ops(mcax)->discard(gpu_module(mcax), event);
        block_completion(done, progress_next_serial(mcax));
        return call_end(&call, MCAX_NO_RESOURCE);
    }
    *stream_wait_of(op) = (struct stream_wait){.watch = {.event = event, .on_end = on_stream_ended}, .op = op};
    struct gpu_watch *watch = &stream_wait_of(op)->watch;
    if (gpu_ops(mcax)->stream_of)
        watch->stream = gpu_ops(mcax)->stream_of(gpu_module(mcax), event, &watch->queue);
    atomic_fetch_add_explicit(&done->streams.count, 1, memory_order_relaxed);
    op_enqueue(&mem_of(mcax)->stream_waits, op);
    gpu_watch_start(mcax, watch);
    return call_end(&call, MCAX_OK);
}

mcax_status_t mcax_after_stream(mcax_completion_t *done, void *cuda_stream)
{
    if (!done)
        return fail_null("done");
    mcax_status_t status = gpu_require(done->mcax);
    return status == MCAX_OK ? start_stream_wait(done, NULL, cuda_stream) : refuse_stream(done, status);
}

mcax_status_t mcax_after_stream_of(mcax_completion_t *done, void *cuda_stream, const void *gpu_memory)
{
    if (!done)
        return fail_null("done");
    mcax_gpu_queue_t *queue = NULL;
    mcax_status_t status = gpu_memory ? gpu_queue_of(done->mcax, gpu_memory, &queue) : fail_null("gpu_memory");
    return status == MCAX_OK ? start_stream_wait(done, queue, cuda_stream) : refuse_stream(done, status);
}
