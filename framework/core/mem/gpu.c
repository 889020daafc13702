/* The core's use of the accelerator: classifying buffers, polling events, and the mcax_gpu_* functions for tools. */
#include "core/mem/gpu.h"

#include "core/mem/gpu_mappings.h"
#include "core/mem/known_memory.h"

#include <stdlib.h>

/* A copy counts as progress for this long, so its waiter spins. A sleep would add over a tenth to a shorter copy. */
#define SPIN_FOR_COPY (2 * MILLISECOND)
/* The bounds on the timer by which events are polled while every thread sleeps. */
#define SHORTEST_POLL_DELAY (50 * MICROSECOND)
#define LONGEST_POLL_DELAY MILLISECOND

enum { MAX_BUSY_STREAMS = 64 };

/* ---- Events ---- */

void gpu_watch_start(mcax_t *mcax, struct gpu_watch *watch)
{
    struct gpu *gpu = &mem_of(mcax)->gpu;
    DL_APPEND(gpu->watches, watch);
    gpu->poller.is_active = true;
    gpu->newest_watch_at = clock_now();
    if (watch->is_copy)
        gpu->spin_until = gpu->newest_watch_at + SPIN_FOR_COPY;
    progress_need_polling(mcax);
}

void gpu_watch_stop(mcax_t *mcax, struct gpu_watch *watch)
{
    struct gpu *gpu = &mem_of(mcax)->gpu;
    DL_DELETE(gpu->watches, watch);
    gpu->poller.is_active = gpu->watches != NULL;
    watch->event = NULL;
}

/* The first unfinished watch of each stream that a poll has met. Streams beyond this many only cost more queries. */
struct busy_streams {
    struct gpu_watch firsts[MAX_BUSY_STREAMS];
    size_t count;
};

static bool is_in_busy_stream(const struct busy_streams *busy, const struct gpu_watch *watch)
{
    for (const struct gpu_watch *first = busy->firsts; first < busy->firsts + busy->count; first++)
        if (first->stream == watch->stream && first->queue == watch->queue && first->is_copy == watch->is_copy)
            return true;
    return false;
}

static bool poll_gpu_events(void *arg)
{
    mcax_t *mcax = arg;
    bool has_moved = false, is_copying = false;
    struct busy_streams busy;
    busy.count = 0;
    struct gpu_watch *watch, *next;
    DL_FOREACH_SAFE(mem_of(mcax)->gpu.watches, watch, next) {
        if (is_in_busy_stream(&busy, watch))
            continue;
        mcax_status_t status = gpu_ops(mcax)->poll(gpu_module(mcax), watch->event);
        if (status == MCAX_BUSY) {
            is_copying |= watch->is_copy;
            if (watch->queue && busy.count < MAX_BUSY_STREAMS)
                busy.firsts[busy.count++] = *watch;
            continue;
        }
        gpu_watch_stop(mcax, watch);
        watch->on_end(watch, status, status == MCAX_OK ? NULL : mcax_last_error());
        has_moved = true;
    }
    return has_moved || (is_copying && clock_now() < mem_of(mcax)->gpu.spin_until);
}

/* An event has no descriptor to sleep on. So a timer wakes the progress thread, after an eighth of the wait so far. */
static bool arm_gpu_timer(struct poller *poller, mcax_btl_wake_t wake)
{
    (void)wake;
    mcax_t *mcax = poller->arg;
    struct gpu *gpu = &mem_of(mcax)->gpu;
    int64_t delay = (clock_now() - gpu->newest_watch_at) / 8;
    timer_set(progress_loop(mcax), &gpu->timer,
              delay < SHORTEST_POLL_DELAY ? SHORTEST_POLL_DELAY : smaller(delay, LONGEST_POLL_DELAY));
    return true;
}

/* The progress thread polls after every timer, but during a lease it does not arm again. So the timer repeats. */
static void on_poll_timer(void *mcax)
{
    if (mem_of(mcax)->gpu.watches)
        arm_gpu_timer(&mem_of(mcax)->gpu.poller, MCAX_WAKE_FOR_ALL);
}

void gpu_open(mcax_t *mcax)
{
    mcax_module_t found = mcax_find_module(mcax->instance, "accelerator", NULL);
    mem_of(mcax)->gpu = (struct gpu){.ops = found.ops,
                                     .module = found.module,
                                     .poller = {.poll = poll_gpu_events, .arg = mcax, .arm = arm_gpu_timer},
                                     .timer = {.fire = on_poll_timer, .arg = mcax}};
    if (found.ops)
        progress_add_poller(mcax, &mem_of(mcax)->gpu.poller);
}

/* ---- Buffers ---- */

static mcax_status_t check_extent(const mcax_gpu_memory_t *memory, const char *data, uint64_t size)
{
    if (fits((uintptr_t)data - (uintptr_t)memory->base, size, memory->size))
        return MCAX_OK;
    return mcax_fail(MCAX_INVALID, "%zu bytes at %p reach outside their GPU allocation, which has %zu bytes at %p",
                     (size_t)size, (const void *)data, memory->size, (void *)memory->base);
}

/* A store for each call would make threads contend for the cache line. */
static void note_queue(const mcax_t *mcax, mcax_gpu_queue_t *queue)
{
    if (atomic_load_explicit(&mem_of(mcax)->gpu.latest_queue, memory_order_relaxed) != queue)
        atomic_store_explicit(&mem_of(mcax)->gpu.latest_queue, queue, memory_order_release);
}

static mcax_status_t ask_accelerator(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory)
{
    mca_error_divert();
    mcax_status_t status = mca_error_return(gpu_ops(mcax)->classify(gpu_module(mcax), data, memory));
    if (status != MCAX_OK || !memory->queue)
        return status;
    note_queue(mcax, memory->queue);
    return check_extent(memory, data, size);
}

mcax_status_t gpu_find_allocation(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory)
{
    memory->queue = NULL;
    if (!gpu_ops(mcax) || size == 0 || known_memory_find(mcax, data, size, memory))
        return MCAX_OK;
    return ask_accelerator(mcax, data, size, memory);
}

mcax_status_t gpu_classify(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory)
{
    mcax_status_t status = gpu_find_allocation(mcax, data, size, memory);
    if (status != MCAX_OK || !mcax_gpu_is_vmm(gpu_ops(mcax), memory))
        return status;
    struct gpu_mappings mappings = {0};
    status = gpu_mappings_cover(mcax, &mappings, data, size, memory);
    gpu_mappings_clear(&mappings);
    return status;
}

mcax_status_t gpu_queue_of(mcax_t *mcax, const void *pointer, mcax_gpu_queue_t **queue)
{
    mcax_gpu_memory_t memory = {0};
    mcax_status_t status = gpu_require(mcax);
    if (status == MCAX_OK)
        status = gpu_find_allocation(mcax, pointer, 1, &memory);
    *queue = memory.queue;
    if (status != MCAX_OK || memory.queue)
        return status;
    return mcax_fail(MCAX_UNSUPPORTED,
                     "the accelerator does not recognise %p as GPU memory: it is host memory, has been freed, or is on "
                     "another vendor's device, from which it must be copied to the host first",
                     pointer);
}

mcax_status_t mcax_check_gpu_memory(mcax_t *mcax, const void *memory)
{
    return memory ? gpu_queue_of(mcax, memory, &(mcax_gpu_queue_t *){NULL}) : fail_null("memory");
}

struct gpu_buffer *gpu_buffer_create(const mcax_gpu_memory_t *memory)
{
    struct gpu_buffer *buffer = malloc(sizeof *buffer);
    if (buffer)
        *buffer = (struct gpu_buffer){.memory = *memory};
    return buffer;
}

mcax_status_t gpu_buffer_for(const mcax_t *mcax, const void *data, size_t size, struct gpu_buffer **buffer)
{
    return gpu_buffer_for_spans(mcax, data, &(mcax_span_t){.size = size}, 1, buffer);
}

/* `memory` is that of the first span. In VMM memory the others may lie anywhere in its reservation that is mapped. */
static mcax_status_t check_later_spans(const mcax_t *mcax, const char *base, const mcax_span_t *spans, size_t first,
                                       size_t count, mcax_gpu_memory_t memory)
{
    const bool is_vmm = mcax_gpu_is_vmm(gpu_ops(mcax), &memory);
    mcax_gpu_memory_t allocation = memory;
    mcax_status_t status =
        is_vmm && first + 1 < count ? ask_accelerator(mcax, base + spans[first].local, 1, &allocation) : MCAX_OK;
    struct gpu_mappings mappings = {0};
    for (size_t i = first + 1; status == MCAX_OK && i < count; i++) {
        if (spans[i].size == 0)
            continue;
        status = check_extent(&allocation, base + spans[i].local, spans[i].size);
        if (status == MCAX_OK && is_vmm)
            status = gpu_mappings_cover(mcax, &mappings, base + spans[i].local, spans[i].size, &memory);
        if (status != MCAX_OK)
            mcax_fail(status, "span %zu: %s", i, mcax_last_error());
    }
    gpu_mappings_clear(&mappings);
    return status;
}

/* The first span that is not empty decides what kind of memory it is. On a GPU, all must lie in its allocation. */
mcax_status_t gpu_buffer_for_spans(const mcax_t *mcax, const char *base, const mcax_span_t *spans, size_t count,
                                   struct gpu_buffer **buffer)
{
    *buffer = NULL;
    size_t first = 0;
    while (first < count && spans[first].size == 0)
        first++;
    if (first == count)
        return MCAX_OK;

    mcax_gpu_memory_t memory;
    mcax_status_t status = gpu_classify(mcax, base + spans[first].local, spans[first].size, &memory);
    if (status == MCAX_OK && memory.queue)
        status = check_later_spans(mcax, base, spans, first, count, memory);
    if (status != MCAX_OK || !memory.queue)
        return status;
    *buffer = gpu_buffer_create(&memory);
    return *buffer ? MCAX_OK : mcax_fail(MCAX_NO_RESOURCE, "no memory is left to describe a GPU buffer");
}

void gpu_buffer_release(struct op *op)
{
    staging_close_reader(&op->gpu->reader);
    free(op->gpu);
    op->gpu = NULL;
}

const char *gpu_why_btl_declines(const struct peer *peer)
{
    const mcax_btl_connection_t *connection = &peer->transport.connection;
    const bool uses_network = peer->transport.btl->ops->uses_network;
    if (connection->takes_gpu_memory && uses_network)
        return "the local buffer or the peer's memory could not be registered with the adapter; that side's log says "
               "why";
    if (connection->why_no_gpu_memory || !uses_network)
        return connection->why_no_gpu_memory;
    return "the btl carries only host memory; a direct path needs smcuda on one machine, or ucx with GPUDirect RDMA";
}

void gpu_log_staging(const struct peer *peer, const char *reason)
{
    struct gpu *gpu = &mem_of(peer->mcax)->gpu;
    mcax_log(peer->mcax->instance, gpu->has_warned_of_staging ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "%s: GPU memory is staged through the host: %s", peer_name(peer).text, reason);
    gpu->has_warned_of_staging = true;
}

/* ---- Blocking copies ---- */

static mcax_status_t copy_and_wait(const mcax_t *mcax, const mcax_gpu_copy_t *copy)
{
    if (!copy->local_queue && !copy->remote_queue) {
        for (const mcax_span_t *span = copy->spans; span < copy->spans + copy->count; span++)
            copy_bytes(copy->local + span->local, copy->remote + span->remote, span->size);
        return MCAX_OK;
    }
    mcax_gpu_event_t *event;
    mca_error_divert();
    mcax_status_t status = gpu_ops(mcax)->copy(gpu_module(mcax), copy, &event);
    return mca_error_return(status == MCAX_OK ? gpu_ops(mcax)->wait(gpu_module(mcax), event) : status);
}

mcax_status_t gpu_copy_to_host(const mcax_t *mcax, void *to, const void *from, size_t size)
{
    mcax_gpu_memory_t source;
    mcax_status_t status = gpu_classify(mcax, from, size, &source);
    const mcax_gpu_copy_t copy = {to,       (char *)from,    NULL, source.queue, &(mcax_span_t){.size = size},
                                  size > 0, .is_plain = true};
    return status == MCAX_OK ? copy_and_wait(mcax, &copy) : status;
}

bool mcax_thread_may_block(void)
{
    const struct thread *thread = this_thread;
    return !thread || !(thread->is_progress_thread || thread->holds_mutex ||
                        atomic_load_explicit(&thread->held_by_bias, memory_order_relaxed));
}

/* ---- For tools ---- */

mcax_status_t gpu_require(mcax_t *mcax)
{
    if (!mcax)
        return fail_null("mcax");
    return gpu_ops(mcax) ? MCAX_OK : fail_unselected(mcax, "accelerator", "GPU memory needs an accelerator");
}

mcax_status_t mcax_gpu_alloc(mcax_t *mcax, size_t size, void **memory)
{
    if (!memory)
        return fail_null("memory");
    *memory = NULL;
    mcax_status_t status = gpu_require(mcax);
    if (status != MCAX_OK)
        return status;
    mca_error_divert();
    return mca_error_return(gpu_ops(mcax)->allocate(gpu_module(mcax), size, memory));
}

mcax_status_t mcax_gpu_free(mcax_t *mcax, void *memory)
{
    mcax_status_t status = memory ? gpu_require(mcax) : MCAX_OK;
    if (!memory || status != MCAX_OK)
        return status;
    mca_error_divert();
    return mca_error_return(gpu_ops(mcax)->deallocate(gpu_module(mcax), memory));
}

mcax_status_t mcax_gpu_copy(mcax_t *mcax, void *to, const void *from, const mcax_span_t *spans, size_t count)
{
    if (!mcax || (!spans && count > 0))
        return fail_null(mcax ? "spans" : "mcax");
    if (count == 0)
        return MCAX_OK;
    mcax_gpu_memory_t target, source;
    mcax_status_t status = gpu_classify(mcax, (char *)to + spans->local, spans->size, &target);
    if (status == MCAX_OK)
        status = gpu_classify(mcax, (const char *)from + spans->remote, spans->size, &source);
    if (status != MCAX_OK)
        return status;
    return copy_and_wait(
        mcax, &(mcax_gpu_copy_t){to, (char *)from, target.queue, source.queue, spans, count, .is_plain = true});
}
