/* GPU memory in the core: which buffers are such, waiting for the accelerator, and staging through the host. */
#ifndef CORE_GPU_H
#define CORE_GPU_H

#include "core/op.h"

/* The GPU's side of an operation, which owns it. */
struct gpu_buffer {
    mcax_gpu_memory_t memory;
    bool has_failed; /* a staged write to it */

    struct window { /* bytes on their way from it to packets: `chunks[0]` is being sent while the other fills */
        struct chunk *chunks[2];
        struct cursor unread;
        struct side side;
        mcax_span_t only_span;
    } window;
};

/* ---- gpu.c ---- */

void gpu_open(mcax_t *mcax);
/* Fails, with the reason, where there is no accelerator. */
mcax_status_t gpu_require(mcax_t *mcax);
/*
 * Describes the memory of these bytes, which must lie in one allocation. Needs no lock. The other forms give NULL for
 * host memory, and otherwise what an operation is to own.
 */
mcax_status_t gpu_describe(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory);
mcax_status_t gpu_buffer_for(const mcax_t *mcax, const void *data, size_t size, struct gpu_buffer **buffer);
mcax_status_t gpu_buffer_for_spans(const mcax_t *mcax, const char *base, const mcax_span_t *spans, size_t count,
                                   struct gpu_buffer **buffer);
/* NULL when out of memory. */
struct gpu_buffer *gpu_buffer_create(const mcax_gpu_memory_t *memory);
/* Waits until staging has let go of it. */
void gpu_buffer_destroy(mcax_t *mcax, struct gpu_buffer *buffer);
/* Waits for what was staged into its buffer, and spoils it if that failed. */
void gpu_finish_writing(struct op *op);
/* Warns the first time, and then only informs. */
void gpu_log_staging(mcax_t *mcax, const struct peer *peer, const char *reason);

/* Calls `end` from a later poll, with mcax_last_error set after a failure. */
void gpu_watch(mcax_t *mcax, struct gpu_watch *watch);
void gpu_unwatch(mcax_t *mcax, struct gpu_watch *watch);
/* Returns whether anything happened, or is about to. */
bool gpu_poll(mcax_t *mcax);
/* Events wake nobody, so this has the service thread look again. */
void gpu_arm(mcax_t *mcax);

/* ---- stage.c. These wait for the accelerator, each for one chunk's copy at most ---- */

/* No eager message is longer, so that none can fail halfway. */
enum { STAGE_CHUNK_SIZE = 512 << 10 };

/*
 * The next bytes of the spans, packed, or NULL with mcax_last_error set. *size, which is the most wanted, becomes how
 * many they are. `start` counts only in the first call.
 */
const char *stage_peek(mcax_t *mcax, struct gpu_buffer *buffer, struct cursor start, struct side side, size_t *size);
void stage_consume(struct gpu_buffer *buffer, size_t size);
void stage_close_window(mcax_t *mcax, struct gpu_buffer *buffer);

/* The bytes are in place after stage_finish_writes, unless *has_failed is set by then. */
void stage_write(mcax_t *mcax, mcax_gpu_queue_t *queue, bool *has_failed, char *to, const void *from, size_t size);
/* The same across spans. Returns false if they end first. */
bool stage_scatter(mcax_t *mcax, mcax_gpu_queue_t *queue, bool *has_failed, struct cursor cursor, struct side to,
                   const char *from, size_t size);
/* Whether a write that reports to this flag may be unfinished. */
bool stage_is_writing(const mcax_t *mcax, const bool *has_failed);
void stage_finish_writes(mcax_t *mcax);
/* Afterwards no copy of staging's is under way. */
void stage_drain(mcax_t *mcax);
/* Why the latest write failed. */
const char *stage_failure(const mcax_t *mcax);
void stage_destroy(mcax_t *mcax);

/* ---- gate.c: operations that wait for one of the application's streams ---- */

static inline bool gate_is_shut(const mcax_completion_t *done)
{
    return done && atomic_load_explicit(&done->gates, memory_order_acquire) > 0;
}

/* Whether a new operation has to wait, for a stream or behind a message that does. */
bool gate_holds(const struct op *op);
/* Has it resumed when that is over. Until then its type's `cancel` and `abandon` may end it. */
void gate_hold(struct op *op, op_fn *resume);
/* The context is being closed. */
void gates_abandon(mcax_t *mcax);

#endif
