/*
 * mcax_notify. A notification is a send of a copy of the caller's bytes. It stays in SEND_AWAITING_EARLIER until it is
 * the oldest operation on its completion, and from then on it is an ordinary send.
 */
#include "core/mem/gpu.h"
#include "core/msg/send.h"

#include <stdlib.h>

void notify_stop_waiting(struct op *op)
{
    progress_count_wake_for_all(op->mcax, -1);
    send_state(op)->stage = SEND_QUEUED;
}

static void submit_notification(struct op *op)
{
    notify_stop_waiting(op);
    if (op->done->status != MCAX_OK && op->done->first_failed < op->serial)
        op_fail_cancelled(op);
    else
        send_submit(op);
}

void notify_on_oldest(struct op *op)
{
    if (send_state(op)->stage == SEND_AWAITING_EARLIER)
        op_defer(op, submit_notification);
}

mcax_status_t mcax_notify(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                          mcax_completion_t *done)
{
    if (!done)
        return mcax_send(mcax, to, tag, data, size, NULL);
    if (!msg_arguments_are_valid(mcax, tag, data, size))
        return call_refuse(done, msg_fail_arguments(mcax, tag, size));
    if (done->mcax != mcax)
        return call_refuse_completion(done);
    void *copy = malloc(size + 1);
    if (!copy)
        return call_refuse(done, mcax_fail_errno("cannot copy a notification of %zu bytes", size));
    mcax_status_t status = gpu_copy_to_host(mcax, copy, data, size);
    if (status != MCAX_OK) {
        free(copy);
        return call_refuse(done, status);
    }

    struct call call;
    call_begin(&call, mcax, progress_enter(mcax), done);
    struct op *op = send_create(&call, to, tag, copy, size, &status);
    if (!op) {
        free(copy);
        return call_end(&call, status);
    }
    op->owned = copy;
    send_state(op)->stage = SEND_AWAITING_EARLIER;

    /* The packet that finishes the operation before it, such as an ACK, is not urgent, but must now wake someone. */
    progress_count_wake_for_all(mcax, 1);
    if (done->ops == op)
        notify_on_oldest(op);
    else
        progress_need_polling(mcax);
    return call_end(&call, MCAX_OK);
}
