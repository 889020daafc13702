/* The life of a relay buffer: allocating and exposing it, and taking it back from the peer when it is idle. */
#include "core/mem/gpu_relay_buffer.h"

#include "core/mem/gpu.h"
#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/progress/job.h"

#include <stdlib.h>

/* A buffer is freed when it has had no user for a whole one of these. */
#define IDLE_TICK SECOND

/* ---- Freeing ---- */

static void run_free(mcax_job_t *job)
{
    const struct relay_buffer *buffer = container_of(job, struct relay_buffer, job);
    gpu_ops(buffer->mcax)->free_shareable(gpu_module(buffer->mcax), buffer->handle);
}

static void finish_free(mcax_job_t *job)
{
    struct relay_buffer *buffer = container_of(job, struct relay_buffer, job);
    context_count(buffer->mcax, COUNT_RELAY_BUFFERS, -1);
    free(buffer);
}

static void free_buffer(struct relay_buffer *buffer)
{
    buffer->job = (mcax_job_t){.run = run_free, .finish = finish_free};
    if (!buffer->base)
        free(buffer);
    else if (job_submit_for_gpu(buffer->mcax, &buffer->job) != MCAX_OK)
        DL_APPEND(mem_of(buffer->mcax)->relay.unfreed, buffer);
}

void relay_buffers_destroy(mcax_t *mcax)
{
    struct relay_buffer *buffer, *next;
    DL_FOREACH_SAFE(mem_of(mcax)->relay.unfreed, buffer, next) {
        run_free(&buffer->job);
        free(buffer);
    }
}

static void unlist_buffer(struct relay_buffer *buffer)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE(peer_mem(buffer->op->peer)->relay.buffers, buffer);
}

/* The peer does not have the buffer imported any more, or never had. */
static void retire_buffer(struct op *op)
{
    struct relay_buffer *buffer = *relay_buffer_of(op);
    if (buffer->stage != BUFFER_EVICTING)
        unlist_buffer(buffer);
    timer_clear(progress_loop(op->mcax), &buffer->timer);
    btl_unexpose(op->peer, buffer->exposure);
    buffer->op = NULL;
    op_finish(op);
    if (buffer->stage != BUFFER_ALLOCATING)
        free_buffer(buffer);
}

/* A lost peer may still be copying, until it is gone. */
static void abandon_buffer(struct op *op)
{
    if (op->peer->state == PEER_GONE)
        retire_buffer(op);
}

static const struct op_type buffer_type = {.abandon = abandon_buffer};

/* CUDA leaves it undefined what happens if memory is freed while another process has it imported. */
static void evict_buffer(struct relay_buffer *buffer)
{
    struct op *op = buffer->op;
    op_dequeue(op);
    unlist_buffer(buffer);
    buffer->stage = BUFFER_EVICTING;
    const struct eviction eviction = {op->id, (uintptr_t)buffer->memory.base, buffer->memory.size};
    control_send(op->peer, FRAME_RELAY_EVICT, &eviction, sizeof eviction);
}

bool relay_on_evicted(struct peer *peer, const struct frame *frame)
{
    uint64_t id;
    struct op *op =
        frame_read_word(frame, &id) && id <= UINT32_MAX ? peer_find_op(peer, (uint32_t)id, &buffer_type) : NULL;
    if (!op || (*relay_buffer_of(op))->stage != BUFFER_EVICTING)
        return false;
    retire_buffer(op);
    return true;
}

static void on_idle_tick(void *arg)
{
    struct relay_buffer *buffer = arg;
    const bool is_in_use = buffer->users > 0 || buffer->is_recent;
    buffer->is_recent = buffer->users > 0;
    if (peer_is_lost(buffer->op->peer))
        return;
    if (is_in_use)
        timer_set(progress_loop(buffer->mcax), &buffer->timer, IDLE_TICK);
    else if (buffer->is_exposed)
        evict_buffer(buffer);
    else
        retire_buffer(buffer->op);
}

/* ---- Allocating ---- */

void relay_buffer_fail(struct relay_buffer *buffer, mcax_status_t status, const char *reason)
{
    if (buffer->stage == BUFFER_FAILED)
        return;
    buffer->stage = BUFFER_FAILED;
    buffer->status = status;
    reason_set(&buffer->reason, "%s", reason);
}

size_t relay_buffer_max_spans(const struct relay_buffer *buffer)
{
    const size_t room = btl_max_reserve(buffer->op->peer) - sizeof(struct relay_request) - buffer->rkey_size;
    return smaller(room / sizeof(mcax_span_t), MAX_RELAY_SPANS);
}

static void run_allocation(mcax_job_t *job)
{
    struct relay_buffer *buffer = container_of(job, struct relay_buffer, job);
    const mcax_t *mcax = buffer->mcax;
    void *base = NULL;
    buffer->status =
        gpu_ops(mcax)->allocate_shareable(gpu_module(mcax), buffer->queue, buffer->size, &base, &buffer->handle);
    if (buffer->status == MCAX_OK) {
        buffer->base = base;
        buffer->status = gpu_classify(mcax, base, buffer->size, &buffer->memory);
    }
    if (buffer->status == MCAX_OK && !buffer->memory.queue)
        buffer->status = mcax_fail(MCAX_SYSTEM, "the accelerator does not recognise the memory that it has allocated");
    if (buffer->status != MCAX_OK)
        reason_set(&buffer->reason, "there is no relay buffer: %s", mcax_last_error());
}

static void expose_buffer(struct relay_buffer *buffer)
{
    const mcax_btl_memory_t memory = {.base = buffer->base, .size = buffer->size, .gpu = &buffer->memory};
    struct reason why_not;
    buffer->is_exposed =
        btl_pack_rkey(buffer->op->peer, &memory, buffer->rkey, &buffer->rkey_size, &buffer->exposure, &why_not);
    if (buffer->is_exposed && relay_buffer_max_spans(buffer) > 0)
        return;
    buffer->status = MCAX_SYSTEM;
    reason_set(&buffer->reason, "the relay buffer cannot be shared: %s",
               buffer->is_exposed ? "its rkey fills a whole packet" : why_not.text);
}

static void finish_allocation(mcax_job_t *job)
{
    struct relay_buffer *buffer = container_of(job, struct relay_buffer, job);
    context_count(buffer->mcax, COUNT_RELAY_BUFFERS, buffer->base != NULL);
    if (!buffer->op) {
        free_buffer(buffer);
        return;
    }
    if (buffer->status == MCAX_OK && !peer_is_lost(buffer->op->peer))
        expose_buffer(buffer);
    buffer->stage = buffer->status == MCAX_OK ? BUFFER_READY : BUFFER_FAILED;
    buffer->timer = (struct timer){.fire = on_idle_tick, .arg = buffer};
    timer_set(progress_loop(buffer->mcax), &buffer->timer, IDLE_TICK);
    op_defer(buffer->op, buffer->on_allocated);
}

static struct relay_buffer *create_buffer(struct peer *peer, mcax_gpu_queue_t *queue, op_fn *on_allocated)
{
    mcax_t *mcax = peer->mcax;
    struct relay_buffer *buffer = malloc(sizeof *buffer);
    struct op *op = buffer ? peer_adopt_op(peer, op_create(mcax, &buffer_type)) : NULL;
    if (!op) {
        free(buffer);
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left to describe a relay buffer");
        return NULL;
    }
    *buffer = (struct relay_buffer){.mcax = mcax,
                                    .queue = queue,
                                    .size = larger(mcax->config.relay_buffer_size, MIN_RELAY_BUFFER),
                                    .op = op,
                                    .on_allocated = on_allocated,
                                    .job = {.run = run_allocation, .finish = finish_allocation}};
    *relay_buffer_of(op) = buffer;
    if (job_submit_for_gpu(mcax, &buffer->job) != MCAX_OK) {
        op_finish(op);
        free(buffer);
        return NULL;
    }
    DL_APPEND(peer_mem(peer)->relay.buffers, buffer);
    return buffer;
}

struct relay_buffer *relay_buffer_acquire(struct peer *peer, mcax_gpu_queue_t *queue, op_fn *on_allocated)
{
    struct relay_buffer *buffer;
    DL_SEARCH_SCALAR(peer_mem(peer)->relay.buffers, buffer, queue, queue);
    if (buffer && buffer->stage == BUFFER_FAILED) {
        mcax_fail(buffer->status, "%s", buffer->reason.text);
        return NULL;
    }
    if (!buffer && !(buffer = create_buffer(peer, queue, on_allocated)))
        return NULL;
    buffer->users++;
    buffer->is_recent = true;
    return buffer;
}
