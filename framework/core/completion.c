#include "core/op.h"

#include <stdlib.h>

mcax_status_t mcax_completion_create(mcax_t *mcax, mcax_completion_t **done)
{
    if (!mcax || !done)
        return fail_null(mcax ? "done" : "mcax");
    *done = malloc(sizeof **done);
    if (!*done)
        return mcax_fail_errno("cannot create a completion");
    **done = (mcax_completion_t){.mcax = mcax, .is_shared = true};

    struct thread *thread = engine_enter(mcax);
    DL_APPEND(mcax->completions, *done);
    engine_leave(mcax, thread);
    return MCAX_OK;
}

static void destroy(mcax_completion_t *done)
{
    DL_DELETE(done->mcax->completions, done);
    free(done->error);
    free(done);
}

mcax_status_t mcax_completion_destroy(mcax_completion_t *done)
{
    if (!done)
        return MCAX_OK;
    mcax_t *mcax = done->mcax;
    struct thread *thread = engine_enter(mcax);
    bool is_busy = done->ops != NULL;
    if (!is_busy)
        destroy(done);
    engine_leave(mcax, thread);
    return is_busy
               ? mcax_fail(MCAX_BUSY, "the completion has unfinished operations; cancel them or wait for them first")
               : MCAX_OK;
}

void completions_destroy(mcax_t *mcax)
{
    mcax_completion_t *done, *next;
    DL_FOREACH_SAFE(mcax->completions, done, next)
        destroy(done);
}

void completion_record(mcax_completion_t *done, uint64_t serial, mcax_status_t status, char *error)
{
    if (done->status != MCAX_OK) {
        done->first_failed = smaller(done->first_failed, serial);
        free(error);
        return;
    }
    done->status = status;
    done->error = error;
    done->first_failed = serial;
}

static mcax_status_t take_result(mcax_completion_t *done)
{
    if (likely(done->status == MCAX_OK))
        return MCAX_OK;
    mcax_status_t status = mcax_fail(done->status, "%s", done->error ? done->error : mcax_status_name(done->status));
    free(done->error);
    done->error = NULL;
    done->status = MCAX_OK;
    done->broken_gate = 0;
    atomic_store_explicit(&done->gates, 0, memory_order_relaxed);
    return status;
}

static bool is_finished(void *done)
{
    return !((mcax_completion_t *)done)->ops;
}

mcax_status_t completion_wait(mcax_completion_t *done, struct thread *thread, int64_t deadline, bool is_for_link)
{
    if (done->ops && !engine_wait(done->mcax, thread, &(struct wait){is_finished, done, deadline, done, is_for_link}))
        return mcax_fail(MCAX_TIMEOUT, "the operations have not finished yet; wait again");
    return take_result(done);
}

mcax_status_t mcax_wait(mcax_completion_t *done, int timeout_ms)
{
    if (unlikely(!done))
        return fail_null("done");
    if (!atomic_load_explicit(&done->is_busy, memory_order_acquire))
        return take_result(done);

    struct thread *thread = engine_enter(done->mcax);
    mcax_status_t status = completion_wait(done, thread, deadline_after(thread, timeout_ms), false);
    engine_leave(done->mcax, thread);
    return status;
}

mcax_status_t mcax_cancel(mcax_completion_t *done)
{
    if (!done)
        return fail_null("done");
    struct thread *thread = engine_enter(done->mcax);
    struct op *op, *next;
    DL_FOREACH_SAFE2(done->ops, op, next, done_next)
        if (op->type->cancel)
            op->type->cancel(op);
    engine_leave(done->mcax, thread);
    return MCAX_OK;
}

mcax_status_t call_refuse(mcax_completion_t *done, mcax_status_t status)
{
    if (!done)
        return status;
    mcax_t *mcax = done->mcax;
    char *error = strdup(mcax_last_error());
    struct thread *thread = engine_enter(mcax);
    completion_record(done, ++mcax->serial, status, error);
    engine_leave(mcax, thread);
    return status;
}

mcax_status_t call_refuse_completion(mcax_completion_t *done)
{
    if (done)
        return call_refuse(done, mcax_fail(MCAX_INVALID, "the completion belongs to another context"));
    return mcax_fail(MCAX_INVALID, "a callback must not wait; pass a completion, and wait for it outside the callback");
}

void call_explain_shortage(const mcax_t *mcax)
{
    if (mcax->unfinished < (size_t)mcax->config.max_operations)
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another operation; wait for some to finish");
    else
        mcax_fail(MCAX_NO_RESOURCE, "%zu operations are unfinished; wait for some, or raise max_operations",
                  mcax->unfinished);
}
