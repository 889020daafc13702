/* The ways in which a call fails before it has started an operation. */
#include "core/progress/call.h"

mcax_status_t call_refuse(mcax_completion_t *done, mcax_status_t status)
{
    if (!done)
        return status;
    mcax_t *mcax = done->mcax;
    char *error = strdup(mcax_last_error());
    const mcax_peer_t peer = mcax_last_error_peer();
    struct thread *thread = progress_enter(mcax);
    completion_record(done, progress_next_serial(mcax), status, peer, error);
    progress_leave(mcax, thread, MCAX_OK); /* the application's message is set already */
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
    size_t unfinished = progress_of(mcax)->unfinished;
    if (unfinished < (size_t)mcax->config.max_operations)
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another operation; wait for some to finish");
    else
        mcax_fail(MCAX_NO_RESOURCE, "%zu operations are unfinished; wait for some, or raise max_operations",
                  unfinished);
}
