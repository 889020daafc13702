/* One zero-copy transfer, as zcopy.c, core_copy.c and gpu_copy.c share it. Only this folder includes this header. */
#ifndef CORE_MEM_TRANSFER_H
#define CORE_MEM_TRANSFER_H

#include "core/mem/cover.h"
#include "core/mem/gpu.h"
#include "core/mem/zcopy.h"

enum { TRANSFER_WAITING = 0, TRANSFER_MOVING = 1 };

struct transfer {
    mcax_transfer_t request; /* what the btl sees */
    /* TRANSFER_WAITING, TRANSFER_MOVING, or the negative status that it was halted with. Tasks use it unlocked. */
    atomic_int phase;
    enum path path;
    struct op *op;
    const mcax_btl_attachment_t *attachment; /* NULL if each span has its own */
    const struct zcopy_callbacks *callbacks;
    mcax_status_t status;
    char *error;
    struct transfer *prev, *next;

    /* For a btl that needs registrations. */
    struct cover cover;
    const mcax_btl_attachment_t *const *attachments; /* NULL if all the spans are in `attachment` */
    bool awaits_cover;                               /* the btl has not seen it yet */

    struct relay *relay; /* on PATH_GPU_RELAY, until its result is set */

    /* For the core's own copies. */
    mcax_task_t task;
    size_t index, offset; /* the span to copy next, and the place in it */

    /* For those by the accelerator. While the job runs it has these, the two above, and the result. */
    mcax_job_t job;
    struct gpu_watch watch;
    struct gpu_channel *channel;       /* the one that it counts on */
    const mcax_gpu_repeats_t *repeats; /* NULL, or how the request's spans repeat */
    bool is_pageable, is_behind_stream;
    bool is_in_line;   /* this and the next need the lock */
    bool has_followed; /* its channel has been told to wait for its stream, so nothing withdraws it */
    struct transfer *channel_prev, *channel_next; /* in its channel's `line` */
};

/* Records how the transfer has ended. `error` is NULL or is copied. A task may call this, without the lock. */
void transfer_set_result(struct transfer *transfer, mcax_status_t status, const char *error);
/* Ends the transfer with that result, from the ready queue. */
void transfer_end_soon(struct transfer *transfer);

/* ---- The core's own copies ---- */

static inline bool transfer_has_spans_left(const struct transfer *transfer)
{
    return transfer->index < transfer->request.count;
}

void cpu_copy_start(struct transfer *transfer);
/* `behind_stream` is NULL, or the channel on which the copy must run, since that waits for the application's stream. */
void gpu_copy_start(struct transfer *transfer, struct gpu_channel *behind_stream);
/* Ends a copy that has been halted, if it is only waiting for its turn. Safe inside a btl's call. */
void gpu_copy_on_halt(struct transfer *transfer);
/* The queue of such a copy, or NULL if it begins in host memory that is not pinned. */
mcax_gpu_queue_t *gpu_copy_queue_if_async(mcax_t *mcax, const mcax_btl_attachment_t *attachment,
                                          const mcax_transfer_t *request);
/* Ends either kind, once no copy is under way any more. If spans are left, it was halted. */
void core_copy_end(struct transfer *transfer);

#endif
