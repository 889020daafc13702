/*
 * mcax_on_message, mcax_on_peer_lost and mcax_progress. A message for a callback waits as an unexpected message.
 *
 * Callbacks run in the order of arrival, with one exception. A message whose bytes are still on their way leaves the
 * list of due callbacks, as do the later ones from its peer with its tag. It returns at the front of the list once it
 * is complete, so a peer's loss is always reported after that peer's last message.
 */
#include "core/msg/active_message.h"

#include "core/msg/flow.h"
#include "core/progress/wait.h"

/* ---- The list of due callbacks ---- */

static void remove_due(mcax_t *mcax, struct due_callback *due)
{
    if (due->prev)
        DL_DELETE(msg_of(mcax)->due, due);
    due->prev = NULL;
    progress_of(mcax)->has_callbacks_left &= msg_of(mcax)->due != NULL;
}

void callbacks_add_message(struct unexpected *message, bool at_front)
{
    mcax_t *mcax = message->queue->key.peer->mcax;
    if (likely(!message->queue->wildcard->callback) || message->is_reported || message->callback.prev)
        return;
    if (at_front)
        DL_PREPEND(msg_of(mcax)->due, &message->callback);
    else
        DL_APPEND(msg_of(mcax)->due, &message->callback);
    progress_wake_waiters(mcax);
}

void callbacks_remove_message(struct unexpected *message)
{
    remove_due(message->queue->key.peer->mcax, &message->callback);
    if (message->next)
        callbacks_add_message(message->next, true);
}

void callbacks_on_peer_lost(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    if (!msg_of(mcax)->on_peer_lost)
        return;
    peer_retain(peer);
    peer_msg(peer)->loss_callback = (struct due_callback){.lost = peer, .serial = progress_next_serial(mcax)};
    DL_APPEND(msg_of(mcax)->due, &peer_msg(peer)->loss_callback);
}

/* ---- Running them ---- */

/* A callback is application code. It runs outside the core, and so may call any function. */
static void leave_for_callback(mcax_t *mcax, struct thread *thread)
{
    thread->callback_depth++;
    progress_leave(mcax, thread, MCAX_OK);
}

static void return_from_callback(mcax_t *mcax, struct thread *thread)
{
    progress_enter_as(mcax, thread);
    thread->callback_depth--;
}

/* Returns whether the callback ran. If not, the message is listed as due again when it can. */
static bool run_message_callback(mcax_t *mcax, struct thread *thread, struct unexpected *message)
{
    struct match_queue *queue = message->queue;
    if (message != queue->unexpected && !message->prev->is_reported)
        return false;
    bool is_too_large = message->size > mcax->config.max_callback_size;
    if (!is_too_large && !unexpected_is_complete(message)) {
        if (!message->internal_recv) {
            flow_on_rts_matched(queue->key.peer, message->rts_flags);
            offer_fetch(message);
        }
        return false;
    }

    const mcax_message_t envelope = {queue->key.peer->id, message->size, queue->key.tag};
    mcax_message_fn *callback = queue->wildcard->callback;
    void *arg = queue->wildcard->callback_arg;
    if (is_too_large) {
        message->is_reported = true;
        callbacks_remove_message(message);
    } else {
        unexpected_dequeue(message);
        match_queue_free_if_idle(mcax, queue);
    }
    leave_for_callback(mcax, thread);
    callback(arg, &envelope, is_too_large ? NULL : message->data);
    if (!is_too_large)
        unexpected_destroy(message);
    return_from_callback(mcax, thread);
    return true;
}

/* Returns whether the callback ran. */
static bool run_loss_callback(mcax_t *mcax, struct thread *thread, struct peer *peer)
{
    mcax_peer_t id = peer->id;
    mcax_peer_lost_fn *callback = msg_of(mcax)->on_peer_lost;
    void *arg = msg_of(mcax)->on_peer_lost_arg;
    peer_release(peer);
    if (!callback)
        return false;
    leave_for_callback(mcax, thread);
    callback(arg, id);
    return_from_callback(mcax, thread);
    return true;
}

/* What arrives meanwhile is left for the next call, so that mcax_progress returns under any load. */
static bool run_due_callbacks(mcax_t *mcax, struct thread *thread, size_t limit)
{
    struct msg *msg = msg_of(mcax);
    size_t count = 0;
    msg->callback_thread = thread;
    for (uint64_t now = progress_next_serial(mcax); msg->due && msg->due->serial < now && count < limit;) {
        struct due_callback *due = msg->due;
        remove_due(mcax, due);
        count += due->lost ? run_loss_callback(mcax, thread, due->lost)
                           : run_message_callback(mcax, thread, container_of(due, struct unexpected, callback));
    }
    msg->callback_thread = NULL;
    progress_of(mcax)->has_callbacks_left = msg->due && count == limit;
    if (progress_of(mcax)->has_callbacks_left)
        progress_signal_eventfd(mcax);
    progress_wake_waiters(mcax);
    return count > 0;
}

static bool is_progress_wait_over(void *arg)
{
    const mcax_t *mcax = arg;
    return msg_of(mcax)->due ? !msg_of(mcax)->callback_thread : mcax->is_closing;
}

mcax_status_t mcax_progress_some(mcax_t *mcax, size_t limit, int timeout_ms)
{
    if (!mcax)
        return fail_null("mcax");
    if (limit == 0)
        return mcax_fail(MCAX_INVALID, "the limit is 0; allow at least one callback");
    struct thread *thread = progress_enter(mcax);
    const struct wait wait = {is_progress_wait_over, mcax, .deadline = deadline_after(thread, timeout_ms)};
    bool has_run = false;
    while (!has_run && progress_wait(mcax, thread, &wait) && msg_of(mcax)->due)
        has_run = run_due_callbacks(mcax, thread, limit);
    mcax_status_t status = has_run            ? MCAX_OK
                           : mcax->is_closing ? fail_closing()
                                              : mcax_fail(MCAX_TIMEOUT, "no callback was due");
    return progress_leave(mcax, thread, status);
}

mcax_status_t mcax_progress(mcax_t *mcax, int timeout_ms)
{
    return mcax_progress_some(mcax, SIZE_MAX, timeout_ms);
}

/* ---- Setting them ---- */

static void set_message_callback(mcax_t *mcax, struct match_queue *wildcard, mcax_message_fn *callback, void *arg)
{
    wildcard->callback = callback;
    wildcard->callback_arg = arg;
    wildcard->users++; /* keeps it, in case a match below leaves it idle */

    /* The waiting messages become due, or cease to be. Each goes to the front, so start with the newest. */
    struct unexpected *message = wildcard->unexpected ? wildcard->unexpected->wildcard_prev : NULL;
    for (; message; message = message == wildcard->unexpected ? NULL : message->wildcard_prev) {
        remove_due(mcax, &message->callback);
        message->is_reported = message->is_reported && callback;
        callbacks_add_message(message, true);
    }
    if (!callback) {
        msg_of(mcax)->callbacks_removed++;
        match_again(wildcard);
    }
    wildcard->users--;
    if (wildcard->unexpected) {
        progress_wake_waiters(mcax);
        progress_signal_eventfd(mcax);
    }
    match_queue_free_if_idle(mcax, wildcard);
}

mcax_status_t mcax_on_message(mcax_t *mcax, uint64_t tag, mcax_message_fn *callback, void *arg)
{
    if (!msg_arguments_are_valid(mcax, tag, NULL, 0))
        return msg_fail_arguments(mcax, tag, 0);
    struct thread *thread = progress_enter(mcax);
    struct match_queue *wildcard = match_queue_open(mcax, NULL, tag);
    if (!wildcard)
        return progress_leave(mcax, thread, mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another callback"));
    set_message_callback(mcax, wildcard, callback, arg);
    return progress_leave(mcax, thread, MCAX_OK);
}

mcax_status_t mcax_on_peer_lost(mcax_t *mcax, mcax_peer_lost_fn *callback, void *arg)
{
    if (!mcax)
        return fail_null("mcax");
    struct thread *thread = progress_enter(mcax);
    msg_of(mcax)->on_peer_lost = callback;
    msg_of(mcax)->on_peer_lost_arg = arg;
    return progress_leave(mcax, thread, MCAX_OK);
}
