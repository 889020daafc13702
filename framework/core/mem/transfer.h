/* One zero-copy transfer, as zcopy.c and core_copy.c share it. Only this folder includes this header. */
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

    /* For the core's own copies. */
    mcax_task_t task;
    size_t index, offset;   /* the span to copy next, and the place in it */
    struct gpu_watch watch; /* of the accelerator's latest slice */
};

/* Records how the transfer has ended. `error` is NULL or is copied. A task may call this, without the lock. */
void transfer_set_result(struct transfer *transfer, mcax_status_t status, const char *error);
/* Ends the transfer with that result, from the ready queue. */
void transfer_end_soon(struct transfer *transfer);

/* Runs PATH_CPU_COPY or PATH_GPU_COPY, as a task. */
void core_copy_start(struct transfer *transfer);

#endif
