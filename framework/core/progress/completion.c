/* The public functions on completions. */
#include "core/progress/completion.h"

#include "core/progress/op.h"
#include "core/progress/queue.h"
#include "core/progress/wait.h"

#include <stdlib.h>

mcax_status_t mcax_completion_create(mcax_t *mcax, mcax_completion_t **done)
{
    if (!mcax || !done)
        return fail_null(mcax ? "done" : "mcax");
    *done = malloc(sizeof **done);
    if (!*done)
        return mcax_fail_errno("cannot create a completion");
    **done = (mcax_completion_t){.mcax = mcax, .is_applications = true};

    struct thread *thread = progress_enter(mcax);
    DL_APPEND(progress_of(mcax)->completions, *done);
    return progress_leave(mcax, thread, MCAX_OK);
}

static void free_completion(mcax_completion_t *done)
{
    queue_forget(done);
    DL_DELETE(progress_of(done->mcax)->completions, done);
    free(done->error);
    free(done);
}

mcax_status_t mcax_completion_destroy(mcax_completion_t *done)
{
    if (!done)
        return MCAX_OK;
    mcax_t *mcax = done->mcax;
    struct thread *thread = progress_enter(mcax);
    mcax_status_t status = MCAX_OK;
    if (done->ops)
        status = mcax_fail(MCAX_BUSY, "the completion has unfinished operations; cancel them or wait for them first");
    else
        free_completion(done);
    return progress_leave(mcax, thread, status);
}

void completions_destroy(mcax_t *mcax)
{
    mcax_completion_t *done, *next;
    DL_FOREACH_SAFE(progress_of(mcax)->completions, done, next)
        free_completion(done);
}

void completion_record(mcax_completion_t *done, uint64_t serial, mcax_status_t status, mcax_peer_t peer, char *error)
{
    if (done->status != MCAX_OK) {
        done->first_failed = smaller(done->first_failed, serial);
        free(error);
        return;
    }
    done->status = status;
    done->error = error;
    done->error_peer = peer;
    done->first_failed = serial;
}

/* The completion has no operations, so no other thread touches it and the lock is not needed. */
static mcax_status_t take_result(mcax_completion_t *done)
{
    if (likely(done->status == MCAX_OK))
        return MCAX_OK;
    mcax_status_t status = mcax_fail(done->status, "%s", done->error ? done->error : mcax_status_name(done->status));
    free(done->error);
    done->error = NULL;
    done->status = MCAX_OK;
    done->streams.failed_serial = 0;
    atomic_store_explicit(&done->streams.count, 0, memory_order_relaxed);
    return mca_error_concerns(done->error_peer, status);
}

static bool has_no_operations(void *done)
{
    return !((mcax_completion_t *)done)->ops;
}

/* A wait that polls comes here each time, so nothing is formatted. */
mcax_status_t completion_fail_unfinished(const mcax_completion_t *done, const char *opening)
{
    const struct op_description op = op_describe(done->ops);
    const struct peer_label peer = op_awaited_peer(done->ops, &op);
    const bool has_peer = peer.id != MCAX_ANY_PEER;
    const char *const parts[] = {opening,
                                 op.name,
                                 has_peer ? " with a peer (" : "",
                                 peer.name,
                                 has_peer ? ")" : "",
                                 op.awaits ? ", which awaits " : "",
                                 op.awaits,
                                 NULL};
    return mca_fail_joined(MCAX_TIMEOUT, peer.id, parts);
}

mcax_status_t completion_wait(mcax_completion_t *done, struct thread *thread, int64_t deadline, bool is_for_link)
{
    if (done->ops &&
        !progress_wait(done->mcax, thread,
                       &(struct wait){has_no_operations, done, deadline, done, .is_for_link = is_for_link}))
        return completion_fail_unfinished(done, "the operations have not finished yet; wait again. The oldest is the ");
    return take_result(done);
}

/* The process may exit or stop as soon as it hears that its sends are complete, so none may stay held back. */
static __attribute__((noinline)) void send_held_packets(mcax_completion_t *done)
{
    struct thread *thread = progress_enter(done->mcax);
    atomic_store_explicit(&done->has_held_packets, false, memory_order_relaxed);
    progress_of(done->mcax)->posted_at = 0;
    progress_run_blocked(done->mcax);
    progress_leave(done->mcax, thread, MCAX_OK);
}

mcax_status_t mcax_wait(mcax_completion_t *done, int timeout_ms)
{
    if (unlikely(!done))
        return fail_null("done");
    if (unlikely(atomic_load_explicit(&done->has_held_packets, memory_order_relaxed)))
        send_held_packets(done);
    if (!atomic_load_explicit(&done->is_busy, memory_order_acquire))
        return take_result(done);

    struct thread *thread = progress_enter(done->mcax);
    mcax_status_t status = completion_wait(done, thread, deadline_after(thread, timeout_ms), false);
    return progress_leave(done->mcax, thread, status);
}

enum abort_scope { ABORT_NONE, ABORT_ONE_SIDED, ABORT_ALL };

/* Aborts the operations in that scope, and cancels the others. */
static mcax_status_t take_back(mcax_completion_t *done, enum abort_scope scope)
{
    if (!done)
        return fail_null("done");
    struct thread *thread = progress_enter(done->mcax);
    struct op *op, *next;
    DL_FOREACH_SAFE2(done->ops, op, next, done_next) {
        const struct op_type *type = op->type;
        bool aborts = type->abort && (scope == ABORT_ALL || (scope == ABORT_ONE_SIDED && type->is_one_sided));
        op_fn *hook = aborts ? type->abort : type->cancel;
        op->is_aborted |= aborts;
        const bool is_pinned = op->pins > 0; /* then it outlasts the hook */
        if (hook && !op->is_finished && !op->is_disown_pending)
            hook(op);
        if (aborts && is_pinned && type->recall)
            type->recall(op);
    }
    return progress_leave(done->mcax, thread, MCAX_OK);
}

mcax_status_t mcax_cancel(mcax_completion_t *done)
{
    return take_back(done, ABORT_NONE);
}

mcax_status_t mcax_abort(mcax_completion_t *done)
{
    return take_back(done, ABORT_ALL);
}

mcax_status_t mcax_abort_one_sided(mcax_completion_t *done)
{
    return take_back(done, ABORT_ONE_SIDED);
}
