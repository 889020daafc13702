/* GPU memory in the core: recognising it, an operation's GPU buffer, and watching the accelerator's events. */
#ifndef CORE_MEM_GPU_H
#define CORE_MEM_GPU_H

#include "core/mem/gpu_staging.h"

/* ---- The accelerator. None of these needs the lock ---- */

/* Finds the accelerator, if there is one, and adds its events to the pollers. */
void gpu_open(mcax_t *mcax);

static inline const mcax_accelerator_ops_t *gpu_ops(const mcax_t *mcax)
{
    return mem_of(mcax)->gpu.ops;
}

static inline void *gpu_module(const mcax_t *mcax)
{
    return mem_of(mcax)->gpu.module;
}

/* Starts a copy on its channel, if the accelerator has channels. See `submit` in accelerator.h for when it blocks. */
static inline mcax_status_t gpu_submit(const mcax_t *mcax, const mcax_gpu_work_t *work, mcax_gpu_event_t **event)
{
    const mcax_accelerator_ops_t *ops = gpu_ops(mcax);
    return ops->submit ? ops->submit(gpu_module(mcax), work, event) : ops->copy(gpu_module(mcax), &work->copy, event);
}

/* False once the queue's GPU context has been reset, which ends the pins that were made with it. */
static inline bool gpu_queue_is_alive(const mcax_t *mcax, mcax_gpu_queue_t *queue)
{
    return !gpu_ops(mcax)->is_alive || gpu_ops(mcax)->is_alive(gpu_module(mcax), queue);
}

/* Fails, with the reason, if there is no accelerator. */
mcax_status_t gpu_require(mcax_t *mcax);
/* Describes the allocation of these bytes, which must not cross its end. For host memory `memory->queue` is NULL. */
mcax_status_t gpu_find_allocation(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory);
/* The same, but VMM memory must be mapped throughout, and is narrowed to its run. Never call it with the lock. */
mcax_status_t gpu_classify(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory);
/* For a pointer that the caller knows to be a GPU's: gives its queue, or fails with why no accelerator claims it. */
mcax_status_t gpu_queue_of(mcax_t *mcax, const void *pointer, mcax_gpu_queue_t **queue);
/* Copies from memory of either kind into host memory, and waits for that. */
mcax_status_t gpu_copy_to_host(const mcax_t *mcax, void *to, const void *from, size_t size);

/* ---- An operation's buffer ---- */

/* What `op->gpu` points to. Until an operation owns one, free() disposes of it. */
struct gpu_buffer {
    mcax_gpu_memory_t memory;
    struct staging_reader reader;
    struct staging_writer writer;
};

/* These two classify a call's buffer, without the lock. They leave NULL in *buffer for host memory. */
mcax_status_t gpu_buffer_for(const mcax_t *mcax, const void *data, size_t size, struct gpu_buffer **buffer);
mcax_status_t gpu_buffer_for_spans(const mcax_t *mcax, const char *base, const mcax_span_t *spans, size_t count,
                                   struct gpu_buffer **buffer);
/* NULL when out of memory. */
struct gpu_buffer *gpu_buffer_create(const mcax_gpu_memory_t *memory);
/* The `release` hook of every type of operation that can have one. No staged copy pins the operation any more. */
void gpu_buffer_release(struct op *op);

/* For staging_write into the buffer of an operation that has a peer. */
static inline struct staging_writer *gpu_buffer_writer(struct op *op)
{
    op->gpu->writer.peer = op->peer;
    op->gpu->writer.op = op;
    return &op->gpu->writer;
}

/* Why the peer's btl has not moved a local GPU buffer, if it is between machines or says why; otherwise NULL. */
const char *gpu_why_btl_declines(const struct peer *peer);
/* Logs that GPU memory is staged, and why: as a warning the first time in a context, and then as information. */
void gpu_log_staging(const struct peer *peer, const char *reason);

/* ---- Events ---- */

/* An event of the accelerator's that the core waits for. */
struct gpu_watch {
    mcax_gpu_event_t *event; /* NULL once it has ended */
    /* Called from a poll, so it must defer whatever would call a btl. `error` is NULL after MCAX_OK. */
    void (*on_end)(struct gpu_watch *watch, mcax_status_t status, const char *error);
    bool is_copy; /* a copy of the core's, which ends soon enough to be worth spinning for */
    /*
     * The stream that it is in: a channel of the queue for a copy, and otherwise the accelerator's number for one of
     * the application's. A watch is not polled while an earlier one of its stream is busy. `queue` is NULL if unknown.
     */
    mcax_gpu_queue_t *queue;
    uint64_t stream;
    struct gpu_watch *prev, *next;
};

void gpu_watch_start(mcax_t *mcax, struct gpu_watch *watch);
void gpu_watch_stop(mcax_t *mcax, struct gpu_watch *watch);

#endif
