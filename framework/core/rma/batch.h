/*
 * Batches, and every put or get on a remote of several ranges.
 *
 * A small call on mapped host memory is copied inline (batch.c). Otherwise the call's batches for one owner become one
 * operation (batch_op.c), which keeps their spans and strides as they are. It expands them a window at a time
 * (batch_window.c). A window is pieces that take the same path, and is one zero-copy transfer, whatever ranges, regions
 * and batches they are in. Pieces that go in packets are handed to runs (run.h), and travel unexpanded. A
 * window that a GPU copies stays unexpanded too, where the accelerator can repeat its spans (batch_repeats.c).
 */
#ifndef CORE_RMA_BATCH_H
#define CORE_RMA_BATCH_H

#include "core/mem/gpu.h"
#include "core/rma/pattern.h"
#include "core/rma/remote.h"

/*
 * The most pieces in a window. One of host memory stays in the core's own cache. One for a GPU is a kernel launch,
 * which takes a large request at once.
 */
enum { HOST_WINDOW = 8 << 10, GPU_WINDOW = MCAX_GPU_MAX_SPANS };
/* The most bytes in a window, so that a btl's plan for it stays small, and a GPU's copy soon ends after an abort. */
#define HOST_WINDOW_BYTES ((uint64_t)1 << 30)
#define GPU_WINDOW_BYTES ((uint64_t)16 << 30)

/* One mcax_batch_t. */
struct part {
    mcax_remote_t *remote;
    mcax_region_t *region; /* the local one, or NULL for a plain buffer */
    const struct layout *local;
    /* It has no spans if it has no bytes. Neighbouring parts with the same `spans` have the same pattern. */
    struct pattern pattern;
    uint64_t bytes, pieces;
    struct batch_op *batch;
    struct part *prev, *next; /* in its remote's list */
};

/*
 * A place in the operation. A part is walked in groups of as many spans as one packet can describe, each with all of
 * the part's strides.
 */
struct position {
    size_t part, next_span; /* the group ends before `next_span` */
    struct walker walker;   /* through the group. It is at its end only if the whole operation is */
};

/* All that must be equal among the pieces of one transfer. */
struct route {
    enum path path; /* PATH_PACKETS stands for PATH_STAGED too */
    mcax_gpu_queue_t *local_queue, *remote_queue;
    const char *method;
    bool is_mapped;
};

static inline bool are_same_route(const struct route *a, const struct route *b)
{
    return a->path == b->path && a->local_queue == b->local_queue && a->remote_queue == b->remote_queue &&
           a->method == b->method && a->is_mapped == b->is_mapped;
}

struct window {
    struct position start;
    struct route route;
    mcax_transfer_t transfer;
    /*
     * What the spans' remote offsets refer to, or NULL if each has its own in `attachments`. For a copy of the core's
     * it is `mapping`, which stands for all of the mapped ranges.
     */
    const mcax_btl_attachment_t *attachment;
    mcax_btl_attachment_t mapping;
    mcax_span_t *spans; /* from malloc, with the next list behind it. NULL until it is needed */
    const mcax_btl_attachment_t **attachments;
    bool has_repeats; /* the transfer's spans are a part's own, and `spans` holds the bases of `repeats` */
    mcax_gpu_repeats_t repeats;
};

/* The state of one operation. While `is_expanding`, its task has `next` and `window`, and reads the constant fields. */
struct batch_op {
    struct op *op;
    bool is_put;
    uint64_t bytes;
    size_t window_size;   /* in pieces: at first about as many as it has, up to a limit */
    size_t group_size;    /* in spans; 0 until every remote is attached */
    size_t attached;      /* how many parts, from the first, are known to be */
    struct layout buffer; /* the `local` of a plain buffer */

    struct position next; /* what no transfer or run has yet */
    struct window window;
    mcax_task_t task;
    bool is_expanding;
    unsigned quick_windows;  /* how many more may be expanded under the lock */
    unsigned excluded_paths; /* those that have declined a window; they hold for the parts before `excluded_until` */
    size_t excluded_until;
    bool may_repeat; /* it has GPU memory, and the accelerator has not declined a window with repeats */

    bool has_begun, has_runs;
    mcax_status_t status;         /* why it must stop, or MCAX_OK */
    const mcax_remote_t *culprit; /* whose status that is */
    struct batch_op *next_in_call;

    size_t part_count;
    struct part parts[]; /* their spans lie behind them */
};

/* ---- batch.c ---- */

/* The rest of a put or get whose arguments have been checked. It is like initiator_move, for any remote. */
mcax_status_t batch_move_buffer(mcax_remote_t *remote, bool is_put, void *base, const mcax_span_t *spans, size_t count,
                                struct gpu_buffer *gpu, mcax_completion_t *done);

/* ---- batch_op.c ---- */

/* Gives the batch an operation of the call's, which does nothing until batch_submit. Its remotes must be prepared. */
bool batch_join_call(struct batch_op *batch, struct call *call);
/* The operation takes over the batch. */
void batch_submit(struct batch_op *batch);

/*
 * Bytes of a batch may move from now on, so mcax_cancel must leave all of it alone. `op` is its operation, or one of
 * its runs.
 */
void batch_mark_begun(struct op *op);
/* A remote has been invalidated, so the batches that use it end as soon as they can. */
void batches_halt(const mcax_remote_t *remote);
/* The peer's window for runs may have room again. Safe inside a btl's call. */
void batches_admit_waiting(struct peer *peer);

/* ---- batch_window.c ---- */

/* Moves `next` to the start of the next group that has bytes, or to the end. */
void batch_start_next_group(struct batch_op *batch);
/* Whether all that is left of the group at `next` goes in packets, as far as that is known without expanding it. */
bool batch_group_needs_packets(const struct batch_op *batch);
/* Expands the pieces from `next` on into the window, and advances. A window for packets stays within one group. */
void batch_fill_window(struct batch_op *batch);
/* The route between a local extent and a remote range of the part with this index. */
struct route batch_choose_route(const struct batch_op *batch, size_t part, const struct extent *local,
                                const struct remote_range *range);

/* ---- batch_repeats.c ---- */

/* Like batch_fill_window, but it leaves the pieces unexpanded. Returns false, and does not advance, if it cannot. */
bool batch_fill_with_repeats(struct batch_op *batch);
/* Whether the part that `next` is in deserves a window of its own, in the hope of that. */
bool batch_part_has_many_repeats(const struct batch_op *batch);

#endif
