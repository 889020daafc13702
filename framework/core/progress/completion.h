/* A completion lists unfinished operations, and keeps the first error among them until mcax_wait takes it. */
#ifndef CORE_PROGRESS_COMPLETION_H
#define CORE_PROGRESS_COMPLETION_H

#include "core/progress/progress.h"

struct mcax_completion {
    mcax_t *mcax;
    struct op *ops; /* in the order of their start */
    /*
     * Cleared last, with release order. mcax_wait reads it with acquire order, and then the result, without the lock.
     */
    atomic_bool is_busy;
    atomic_bool has_held_packets; /* see progress_hold_back */
    bool is_applications;         /* from mcax_completion_create, and not a blocking call's own */

    mcax_status_t status;
    char *error;
    mcax_peer_t error_peer; /* the peer that `error` concerns */
    uint64_t first_failed;  /* the lowest serial among the failed operations, if `status` is a failure */

    /* Belongs to mem/gpu_stream_wait.c. Taking a failed result clears it. */
    struct stream_dependencies {
        _Atomic unsigned count; /* the completion's own thread reads it without the lock */
        uint64_t failed_serial; /* 0, or the lowest serial that failed or was cancelled; that adds 1 to `count` */
    } streams;

    /* Belongs to queue.c. */
    struct {
        mcax_queue_t *queue; /* NULL unless it is watched, or its cookie is queued */
        void *cookie;
        bool is_finished;
        struct mcax_completion *prev, *next;
    } watch;

    struct mcax_completion *prev, *next;
};

/* Records the failure of the operation with this serial. Takes over `error`, which is from malloc or NULL. */
void completion_record(mcax_completion_t *done, uint64_t serial, mcax_status_t status, mcax_peer_t peer, char *error);
/* Waits, as progress_wait does, and takes the result. */
mcax_status_t completion_wait(mcax_completion_t *done, struct thread *thread, int64_t deadline, bool is_for_link);
/* Returns MCAX_TIMEOUT. The message is `opening`, followed by the oldest unfinished operation and its peer. */
mcax_status_t completion_fail_unfinished(const mcax_completion_t *done, const char *opening);
void completions_destroy(mcax_t *mcax);

/* Whether the polling thread's completion has finished, so that a btl may stop delivering and let the thread return. */
static inline bool completion_awaited_is_finished(const mcax_t *mcax)
{
    const mcax_completion_t *awaited = progress_of(mcax)->awaited;
    return awaited && !awaited->ops;
}

/* Replaces the completion that the polling thread waits for, and returns the previous one. */
static inline const mcax_completion_t *completion_swap_awaited(mcax_t *mcax, const mcax_completion_t *awaited)
{
    const mcax_completion_t *previous = progress_of(mcax)->awaited;
    progress_of(mcax)->awaited = awaited;
    return previous;
}

#endif
