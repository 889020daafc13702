/* The pool of chunks, the job that starts their slow copies, and the job that frees the idle ones. */
#include "core/mem/gpu_chunk.h"

#include "core/mem/gpu_channel.h"
#include "core/mem/registration.h"
#include "core/progress/job.h"
#include "core/progress/wait.h"

#include <stdlib.h>
#include <unistd.h>

/* Pinning takes about a millisecond, so the chunks that were used last are kept for long, and the rest only briefly. */
enum { FEW_CHUNKS = 8 };
#define IDLE_TIME_OF_FEW (10 * SECOND)
#define IDLE_TIME_OF_MANY (250 * MILLISECOND)

static struct chunks *chunks_of(const mcax_t *mcax)
{
    return &mem_of(mcax)->chunks;
}

static mcax_t *context_of(const struct chunks *chunks)
{
    return container_of(container_of(chunks, struct mem, chunks), mcax_t, mem);
}

/* ---- Freeing ---- */

/* Without the lock, since unpinning waits for the whole device. */
static void free_chunks(struct chunk *list)
{
    struct chunk *chunk, *next;
    DL_FOREACH_SAFE(list, chunk, next) {
        if (chunk->pinning == CHUNK_PINNED)
            gpu_ops(chunk->mcax)->unpin(gpu_module(chunk->mcax), chunk->queue, chunk->bytes);
        free(chunk->spans);
        free(chunk->bytes);
        free(chunk);
    }
}

static void expire_spares(void *arg);

static void expire_within(mcax_t *mcax, int64_t delay)
{
    struct timer *timer = &chunks_of(mcax)->timer;
    if (mcax->is_closing || (timer->when != 0 && timer->when <= clock_now() + delay))
        return;
    timer->fire = expire_spares;
    timer->arg = mcax;
    timer_set(progress_loop(mcax), timer, delay);
}

static void run_freeing(mcax_job_t *job)
{
    free_chunks(container_of(job, struct chunks, freeing)->expired);
}

static void finish_freeing(mcax_job_t *job)
{
    struct chunks *chunks = container_of(job, struct chunks, freeing);
    mcax_t *mcax = context_of(chunks);
    context_count(mcax, COUNT_STAGING_MEMORY, -(int64_t)(chunks->expired_count * CHUNK_SIZE));
    chunks->expired = NULL;
    chunks->expired_count = 0;
    if (chunks->spare)
        expire_within(mcax, IDLE_TIME_OF_MANY);
    progress_wake_waiters(mcax);
}

static void expire_spares(void *arg)
{
    mcax_t *mcax = arg;
    struct chunks *chunks = chunks_of(mcax);
    if (chunks->expired || mcax->is_closing)
        return;
    const int64_t now = clock_now();
    while (chunks->spare) {
        struct chunk *oldest = chunks->spare->prev;
        const int64_t end =
            oldest->idle_since + (chunks->spare_count > FEW_CHUNKS ? IDLE_TIME_OF_MANY : IDLE_TIME_OF_FEW);
        if (end > now) {
            expire_within(mcax, end - now);
            break;
        }
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(chunks->spare, oldest);
        DL_PREPEND(chunks->expired, oldest);
        chunks->spare_count--;
        chunks->expired_count++;
    }
    chunks->freeing = (mcax_job_t){.run = run_freeing, .finish = finish_freeing};
    if (!chunks->expired || job_submit_for_gpu(mcax, &chunks->freeing) == MCAX_OK)
        return;
    DL_CONCAT(chunks->spare, chunks->expired);
    chunks->spare_count += chunks->expired_count;
    chunks->expired = NULL;
    chunks->expired_count = 0;
    expire_within(mcax, IDLE_TIME_OF_FEW);
}

/* ---- The pool ---- */

static struct chunk *create_chunk(mcax_t *mcax, mcax_gpu_queue_t *queue)
{
    struct gpu_channel *channel = gpu_channel_for_staging(mcax, queue);
    struct chunk *chunk = channel ? malloc(sizeof *chunk) : NULL;
    char *bytes = chunk ? aligned_alloc((size_t)getpagesize(), CHUNK_SIZE) : NULL;
    if (!bytes) {
        free(chunk);
        return NULL;
    }
    *chunk = (struct chunk){.bytes = bytes, .queue = queue, .mcax = mcax, .channel = channel, .pinning = CHUNK_NEW};
    context_count(mcax, COUNT_STAGING_MEMORY, CHUNK_SIZE);
    return chunk;
}

/* Pages stay pinned only as long as the queue's GPU context lives. That is certain only for the queue now in use. */
struct chunk *chunk_take(mcax_t *mcax, mcax_gpu_queue_t *queue)
{
    struct chunks *chunks = chunks_of(mcax);
    struct chunk *chunk;
    DL_SEARCH_SCALAR(chunks->spare, chunk, queue, queue);
    if (!chunk)
        return create_chunk(mcax, queue);
    DL_DELETE(chunks->spare, chunk);
    chunks->spare_count--;
    chunk->count = chunk->filled = 0;
    return chunk;
}

void chunk_return(struct chunk *chunk)
{
    struct chunks *chunks = chunks_of(chunk->mcax);
    chunk->idle_since = clock_now();
    DL_PREPEND(chunks->spare, chunk);
    expire_within(chunk->mcax, ++chunks->spare_count > FEW_CHUNKS ? IDLE_TIME_OF_MANY : IDLE_TIME_OF_FEW);
}

static bool make_room_for_span(struct chunk *chunk)
{
    if (chunk->count < chunk->capacity)
        return true;
    const size_t capacity = larger(2 * chunk->capacity, MAX_QUICK_SPANS);
    mcax_span_t *spans = reallocarray(chunk->spans, capacity, sizeof *spans);
    if (spans) {
        chunk->spans = spans;
        chunk->capacity = capacity;
    }
    return spans != NULL;
}

size_t chunk_add_span(struct chunk *chunk, const char *address, size_t size, bool in_one_allocation)
{
    if (!make_room_for_span(chunk))
        return 0;
    if (chunk->count == 0)
        chunk->base = (char *)address;
    const mcax_span_t span = {chunk->filled, (uintptr_t)address - (uintptr_t)chunk->base,
                              smaller(size, CHUNK_SIZE - chunk->filled)};
    mcax_span_t *end = chunk->spans + chunk->count;
    if (in_one_allocation && chunk->count > 0 && end[-1].remote + end[-1].size == span.remote)
        end[-1].size += span.size;
    else
        chunk->spans[chunk->count++] = span;
    chunk->filled += span.size;
    return span.size;
}

/* ---- Copies ---- */

static void end_copy(struct chunk *chunk, const char *error)
{
    chunk->channel->spans -= chunk->count;
    if (--chunks_of(chunk->mcax)->copies == 0)
        progress_wake_waiters(chunk->mcax);
    chunk->on_end(chunk, error);
}

static void on_event_ended(struct gpu_watch *watch, mcax_status_t status, const char *error)
{
    (void)status;
    end_copy(container_of(watch, struct chunk, watch), error);
}

/* It touches only the chunk, so it needs no lock. It leaves `watch.event` NULL if it fails. */
static void submit_copy(struct chunk *chunk)
{
    mcax_gpu_work_t work = {
        .copy = {chunk->bytes, chunk->base, NULL, chunk->queue, chunk->spans, chunk->count, .is_put = chunk->is_write},
        .channel = MCAX_GPU_STAGING_CHANNEL,
        .is_host_pinned = chunk->pinning == CHUNK_PINNED};
    if (gpu_submit(chunk->mcax, &work, &chunk->watch.event) == MCAX_OK)
        return;
    chunk->watch.event = NULL;
    chunk->error = strdup(mcax_last_error());
}

static void watch_copy(struct chunk *chunk)
{
    if (chunk->watch.event) {
        context_count(chunk->mcax, COUNT_STAGED_BYTES, (int64_t)chunk->filled);
        gpu_watch_start(chunk->mcax, &chunk->watch);
        return;
    }
    char *error = chunk->error;
    chunk->error = NULL;
    end_copy(chunk, error ? error : "cannot start a GPU copy");
    free(error);
}

static void pin_chunk(struct chunk *chunk)
{
    const mcax_t *mcax = chunk->mcax;
    const bool is_pinned = gpu_ops(mcax)->pin(gpu_module(mcax), chunk->queue, chunk->bytes, CHUNK_SIZE) == MCAX_OK;
    chunk->pinning = is_pinned ? CHUNK_PINNED : CHUNK_PAGEABLE;
    if (!is_pinned)
        mcax_log(mcax->instance, MCAX_LOG_INFO, "a staging buffer stays unpinned, so its copies are slower: %s",
                 mcax_last_error());
}

static void run_slow_copy(mcax_job_t *job)
{
    struct chunk *chunk = container_of(job, struct chunks, starting)->in_job;
    if (chunk->pinning == CHUNK_NEW)
        pin_chunk(chunk);
    submit_copy(chunk);
}

static void start_slow_copies(mcax_t *mcax);

static void finish_slow_copy(mcax_job_t *job)
{
    struct chunks *chunks = container_of(job, struct chunks, starting);
    struct chunk *chunk = chunks->in_job;
    chunks->in_job = NULL;
    watch_copy(chunk);
    start_slow_copies(context_of(chunks));
}

/* One at a time, so that a stuck device does not take all of the context's helper threads. */
static void start_slow_copies(mcax_t *mcax)
{
    struct chunks *chunks = chunks_of(mcax);
    while (chunks->slow && !chunks->in_job) {
        struct chunk *chunk = chunks->in_job = chunks->slow;
        DL_DELETE(chunks->slow, chunk);
        chunk->channel->spans += chunk->count;
        chunks->starting = (mcax_job_t){.run = run_slow_copy, .finish = finish_slow_copy};
        if (job_submit_for_gpu(mcax, &chunks->starting) != MCAX_OK) {
            chunks->in_job = NULL;
            chunk->error = strdup(mcax_last_error());
            watch_copy(chunk);
        }
    }
}

static bool is_quick(const struct chunk *chunk)
{
    return chunk->pinning == CHUNK_PINNED && chunk->count <= MAX_QUICK_SPANS &&
           chunk->channel->spans + chunk->count <= MAX_QUICK_CHANNEL_SPANS;
}

static bool start_copies(struct deferred *deferred)
{
    struct chunks *chunks = container_of(deferred, struct chunks, start);
    while (chunks->unstarted) {
        struct chunk *chunk = chunks->unstarted;
        DL_DELETE(chunks->unstarted, chunk);
        if (is_quick(chunk)) {
            chunk->channel->spans += chunk->count;
            submit_copy(chunk);
            watch_copy(chunk);
        } else {
            DL_APPEND(chunks->slow, chunk);
        }
    }
    start_slow_copies(context_of(chunks));
    return true;
}

void chunk_start_copy(struct chunk *chunk)
{
    struct chunks *chunks = chunks_of(chunk->mcax);
    chunk->watch = (struct gpu_watch){
        .on_end = on_event_ended, .is_copy = true, .queue = chunk->queue, .stream = MCAX_GPU_STAGING_CHANNEL};
    chunks->copies++;
    DL_APPEND(chunks->unstarted, chunk);
    chunks->start.run = start_copies;
    progress_schedule(chunk->mcax, &chunks->start);
}

/* ---- Closing ---- */

static bool are_chunks_idle(void *mcax)
{
    return chunks_of(mcax)->copies == 0 && !chunks_of(mcax)->expired;
}

/* Like registrations, copies are this process's own work, and so get a little time even after the deadline. */
mcax_status_t chunks_await_idle(mcax_t *mcax, struct thread *thread, int64_t deadline)
{
    timer_clear(progress_loop(mcax), &chunks_of(mcax)->timer);
    progress_run_deferred(mcax); /* starts the writes that have only been collected so far */
    const int64_t grace_end = clock_now() + DEREGISTRATION_GRACE;
    const struct wait wait = {are_chunks_idle, mcax, .deadline = deadline > grace_end ? deadline : grace_end};
    if (are_chunks_idle(mcax) || progress_wait(mcax, thread, &wait))
        return MCAX_OK;
    return mcax_fail(MCAX_TIMEOUT, "the GPU has not yet finished the copies by which its memory is staged; keep every "
                                   "buffer, and call again or exit");
}

void chunks_destroy(mcax_t *mcax)
{
    free_chunks(chunks_of(mcax)->spare);
}
