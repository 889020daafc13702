/*
 * The steps that every public function with a `done` argument shares:
 *
 *     check the arguments, and call_may_use; on failure, return call_refuse(...)
 *     call_begin(&call, mcax, progress_enter(mcax), done);
 *     op = call_start(&call, &type);
 *     hand the operation to its protocol
 *     return call_end(&call, status);
 *
 * A blocking call, with done == NULL, gets a completion on its own stack, and call_end waits for that.
 */
#ifndef CORE_PROGRESS_CALL_H
#define CORE_PROGRESS_CALL_H

#include "core/progress/op.h"

struct call {
    mcax_t *mcax;
    struct thread *thread;
    mcax_completion_t *done; /* the caller's, or `own` */
    mcax_completion_t own;
    bool is_for_link; /* see struct wait */
};

/* Whether `done` belongs to this context or, for a blocking call, whether this thread may block. */
static inline bool call_may_use(const mcax_t *mcax, const struct thread *thread, const mcax_completion_t *done)
{
    return done ? done->mcax == mcax : thread->callback_depth == 0;
}

/* The call has failed with `status`: fails `done` too, if there is one, and returns `status`. Call without the lock. */
mcax_status_t call_refuse(mcax_completion_t *done, mcax_status_t status) __attribute__((cold));
/* Refuses a call for which call_may_use returned false. */
mcax_status_t call_refuse_completion(mcax_completion_t *done) __attribute__((cold));

static inline void call_begin(struct call *call, mcax_t *mcax, struct thread *thread, mcax_completion_t *done)
{
    call->mcax = mcax;
    call->thread = thread;
    call->done = done ? done : &call->own;
    call->is_for_link = false;
    if (!done)
        call->own = (mcax_completion_t){.mcax = mcax};
}

void call_explain_shortage(const mcax_t *mcax) __attribute__((cold));

/*
 * Creates the call's operation. After NULL the error message is set, and the call must fail with MCAX_NO_RESOURCE.
 * Otherwise the call must succeed, and any later failure is reported through the operation.
 */
static inline struct op *call_start(struct call *call, const struct op_type *type)
{
    mcax_t *mcax = call->mcax;
    struct op *op = progress_of(mcax)->unfinished < (size_t)mcax->config.max_operations ? op_create(mcax, type) : NULL;
    if (unlikely(!op)) {
        call_explain_shortage(mcax);
        return NULL;
    }
    progress_of(mcax)->unfinished++;
    op->serial = progress_next_serial(mcax);
    op->lane = call->thread->lane;
    op->done = call->done;
    DL_APPEND2(call->done->ops, op, done_prev, done_next);
    atomic_store_explicit(&call->done->is_busy, true, memory_order_relaxed);
    return op;
}

/* Waits if the call is a blocking one, and leaves the core. Returns the call's result. */
static inline mcax_status_t call_end(struct call *call, mcax_status_t status)
{
    bool is_blocking = call->done == &call->own;
    if (is_blocking && likely(status == MCAX_OK))
        status = completion_wait(&call->own, call->thread, NEVER, call->is_for_link);
    else if (!is_blocking && progress_has_deferred(call->mcax) && likely(status == MCAX_OK))
        progress_run_posted(call->mcax, call->done);
    if (unlikely(progress_of(call->mcax)->has_undriven_transfer) && status == MCAX_OK)
        progress_drive(call->mcax, call->thread);
    progress_leave(call->mcax, call->thread, status);
    return likely(status == MCAX_OK) || is_blocking ? status : call_refuse(call->done, status);
}

#endif
