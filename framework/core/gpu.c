#include "core/gpu.h"

#include "core/peer.h"

#include <stdlib.h>

/* A sleep and a wake-up would add a tenth to a copy that is any shorter. */
#define SPIN_FOR_COPY (2 * MILLISECOND)
#define SOONEST_LOOK (50 * MICROSECOND)
#define LATEST_LOOK MILLISECOND

static void look_again(void *arg)
{
    (void)arg; /* the service thread polls after every timer */
}

void gpu_open(mcax_t *mcax)
{
    mcax_module_t found = mcax_find_module(mcax->instance, "accelerator", NULL);
    mcax->accelerator = found.ops;
    mcax->gpu = (struct gpu){.module = found.module, .timer.fire = look_again};
}

/* ---- Buffers ---- */

static mcax_status_t check_extent(const mcax_gpu_memory_t *memory, const char *data, uint64_t size)
{
    if (fits((uintptr_t)data - (uintptr_t)memory->base, size, memory->size))
        return MCAX_OK;
    return mcax_fail(MCAX_INVALID, "%zu bytes at %p reach outside their GPU allocation, which has %zu bytes at %p",
                     (size_t)size, (const void *)data, memory->size, (void *)memory->base);
}

mcax_status_t gpu_describe(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory)
{
    memory->queue = NULL;
    if (!mcax->accelerator || size == 0)
        return MCAX_OK;
    mcax_status_t status = mcax->accelerator->classify(mcax->gpu.module, data, memory);
    return status == MCAX_OK && memory->queue ? check_extent(memory, data, size) : status;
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
    mcax_status_t status = gpu_describe(mcax, base + spans[first].local, spans[first].size, &memory);
    if (status != MCAX_OK || !memory.queue)
        return status;
    for (size_t i = first + 1; i < count; i++)
        if (spans[i].size > 0 && check_extent(&memory, base + spans[i].local, spans[i].size) != MCAX_OK)
            return mcax_fail(MCAX_INVALID, "span %zu: %s", i, mcax_last_error());
    *buffer = gpu_buffer_create(&memory);
    return *buffer ? MCAX_OK : mcax_fail(MCAX_NO_RESOURCE, "no memory is left to describe a GPU buffer");
}

void gpu_buffer_destroy(mcax_t *mcax, struct gpu_buffer *buffer)
{
    stage_close_window(mcax, buffer);
    if (stage_is_writing(mcax, &buffer->has_failed))
        stage_finish_writes(mcax);
    free(buffer);
}

void gpu_finish_writing(struct op *op)
{
    if (stage_is_writing(op->mcax, &op->gpu->has_failed))
        stage_finish_writes(op->mcax);
    if (op->gpu->has_failed)
        op_spoil(op, MCAX_SYSTEM, stage_failure(op->mcax));
}

void gpu_log_staging(mcax_t *mcax, const struct peer *peer, const char *reason)
{
    mcax_log(mcax->instance, mcax->gpu.has_warned ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "%s: GPU memory is staged through the host: %s", peer_name(peer).text, reason);
    mcax->gpu.has_warned = true;
}

/* ---- Events ---- */

void gpu_watch(mcax_t *mcax, struct gpu_watch *watch)
{
    DL_APPEND(mcax->gpu.watches, watch);
    mcax->gpu.newest_watch = clock_now();
    if (watch->is_copy)
        mcax->gpu.spin_until = mcax->gpu.newest_watch + SPIN_FOR_COPY;
    engine_need_driver(mcax);
}

void gpu_unwatch(mcax_t *mcax, struct gpu_watch *watch)
{
    DL_DELETE(mcax->gpu.watches, watch);
}

bool gpu_poll(mcax_t *mcax)
{
    bool has_moved = false, is_copying = false;
    struct gpu_watch *watch, *next;
    DL_FOREACH_SAFE(mcax->gpu.watches, watch, next) {
        if (watch->is_copy && is_copying) /* copies end in order, near enough */
            continue;
        mcax_status_t status = mcax->accelerator->poll(mcax->gpu.module, watch->event);
        if (status == MCAX_BUSY) {
            is_copying |= watch->is_copy;
            continue;
        }
        gpu_unwatch(mcax, watch);
        watch->event = NULL;
        watch->end(watch, status);
        has_moved = true;
    }
    return has_moved || (is_copying && clock_now() < mcax->gpu.spin_until);
}

void gpu_arm(mcax_t *mcax)
{
    int64_t delay = (clock_now() - mcax->gpu.newest_watch) / 8;
    timer_set(&mcax->loop, &mcax->gpu.timer, delay < SOONEST_LOOK ? SOONEST_LOOK : smaller(delay, LATEST_LOOK));
}

/* ---- For tools ---- */

mcax_status_t gpu_require(mcax_t *mcax)
{
    if (!mcax)
        return fail_null("mcax");
    return mcax->accelerator ? MCAX_OK : fail_unselected(mcax, "accelerator", "GPU memory needs an accelerator");
}

mcax_status_t mcax_gpu_alloc(mcax_t *mcax, size_t size, void **memory)
{
    if (!memory)
        return fail_null("memory");
    *memory = NULL;
    mcax_status_t status = gpu_require(mcax);
    return status == MCAX_OK ? mcax->accelerator->allocate(mcax->gpu.module, size, memory) : status;
}

mcax_status_t mcax_gpu_free(mcax_t *mcax, void *memory)
{
    mcax_status_t status = memory ? gpu_require(mcax) : MCAX_OK;
    return memory && status == MCAX_OK ? mcax->accelerator->deallocate(mcax->gpu.module, memory) : status;
}

mcax_status_t mcax_gpu_copy(mcax_t *mcax, void *to, const void *from, const mcax_span_t *spans, size_t count)
{
    if (!mcax || (!spans && count > 0))
        return fail_null(mcax ? "spans" : "mcax");
    if (count == 0)
        return MCAX_OK;
    mcax_gpu_memory_t target, source;
    mcax_status_t status = gpu_describe(mcax, (char *)to + spans->local, spans->size, &target);
    if (status == MCAX_OK)
        status = gpu_describe(mcax, (const char *)from + spans->remote, spans->size, &source);
    if (status != MCAX_OK)
        return status;
    if (!target.queue && !source.queue) {
        for (size_t i = 0; i < count; i++)
            copy_bytes((char *)to + spans[i].local, (const char *)from + spans[i].remote, spans[i].size);
        return MCAX_OK;
    }

    mcax_gpu_event_t *event;
    const mcax_gpu_copy_t copy = {to, (char *)from, target.queue, source.queue, spans, count, .is_plain = true};
    status = mcax->accelerator->copy(mcax->gpu.module, &copy, &event);
    return status == MCAX_OK ? mcax->accelerator->wait(mcax->gpu.module, event) : status;
}
