/*
 * Callbacks run in the order of arrival, except that a message whose bytes are still on their way steps aside, with
 * those behind it in its channel. It comes back at the front, so that a peer's loss is always reported last.
 */
#include "core/match.h"
#include "core/send.h"

#include <stdlib.h>

static void strike(mcax_t *mcax, struct notice *notice)
{
    if (notice->prev)
        DL_DELETE(mcax->due, notice);
    notice->prev = NULL;
}

void callbacks_owe(struct message *message, bool is_overdue)
{
    mcax_t *mcax = message->channel->key.peer->mcax;
    if (likely(!message->channel->any->callback) || message->is_reported || message->notice.prev)
        return;
    if (is_overdue)
        DL_PREPEND(mcax->due, &message->notice);
    else
        DL_APPEND(mcax->due, &message->notice);
    engine_announce(mcax);
}

void callbacks_forget(struct message *message)
{
    strike(message->channel->key.peer->mcax, &message->notice);
    if (message->next)
        callbacks_owe(message->next, true);
}

void callbacks_owe_loss(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    if (!mcax->on_peer_lost)
        return;
    peer->references++;
    peer->notice = (struct notice){.lost = peer, .serial = ++mcax->serial};
    DL_APPEND(mcax->due, &peer->notice);
}

static void fetch_in_place(struct message *message)
{
    struct peer *peer = message->channel->key.peer;
    message->data = malloc(message->size + 1);
    if (message->data && fetch_create_filler(peer, message)) {
        fetch_offered(message->filler, message->offer, message->tail, message->ticket_size);
        return;
    }
    free(message->data);
    message->data = NULL;
    peer_fail_memory(peer);
}

static void step_out(mcax_t *mcax, struct thread *thread)
{
    thread->callback_depth++;
    engine_leave(mcax, thread);
}

static void step_in(mcax_t *mcax, struct thread *thread)
{
    lock_take(&mcax->lock, thread);
    thread->callback_depth--;
}

/* These two return whether a callback ran. */
static bool report_message(mcax_t *mcax, struct thread *thread, struct message *message)
{
    struct channel *channel = message->channel;
    if (message != channel->messages && !message->prev->is_reported)
        return false;
    bool is_too_large = message->size > mcax->config.max_callback_size;
    if (!is_too_large && !message_is_whole(message)) {
        if (!message->filler)
            fetch_in_place(message);
        return false;
    }

    const mcax_message_t envelope = {channel->key.peer->id, message->size, channel->key.tag};
    mcax_message_fn *callback = channel->any->callback;
    void *arg = channel->any->callback_arg;
    if (is_too_large) {
        message->is_reported = true;
        callbacks_forget(message);
    } else {
        message_dequeue(message);
        channel_tidy(mcax, channel);
    }
    step_out(mcax, thread);
    callback(arg, &envelope, is_too_large ? NULL : message->data);
    if (!is_too_large)
        message_destroy(message);
    step_in(mcax, thread);
    return true;
}

static bool report_loss(mcax_t *mcax, struct thread *thread, struct peer *peer)
{
    mcax_peer_t id = peer->id;
    mcax_peer_lost_fn *callback = mcax->on_peer_lost;
    void *arg = mcax->on_peer_lost_arg;
    peer_release(peer);
    if (!callback)
        return false;
    step_out(mcax, thread);
    callback(arg, id);
    step_in(mcax, thread);
    return true;
}

/* Leaves what arrives meanwhile for the next call, so that it ends under any load. */
static bool report_due(mcax_t *mcax, struct thread *thread)
{
    bool has_run = false;
    mcax->reporter = thread;
    for (uint64_t newest = mcax->serial; mcax->due && mcax->due->serial <= newest;) {
        struct notice *notice = mcax->due;
        strike(mcax, notice);
        has_run |= notice->lost ? report_loss(mcax, thread, notice->lost)
                                : report_message(mcax, thread, container_of(notice, struct message, notice));
    }
    mcax->reporter = NULL;
    engine_announce(mcax);
    return has_run;
}

static bool can_report(void *arg)
{
    const mcax_t *mcax = arg;
    return mcax->due ? !mcax->reporter : mcax->is_closing;
}

mcax_status_t mcax_progress(mcax_t *mcax, int timeout_ms)
{
    if (!mcax)
        return fail_null("mcax");
    struct thread *thread = engine_enter(mcax);
    const struct wait wait = {can_report, mcax, .deadline = deadline_after(thread, timeout_ms)};
    bool has_run = false;
    while (!has_run && engine_wait(mcax, thread, &wait) && mcax->due)
        has_run = report_due(mcax, thread);
    mcax_status_t status = has_run            ? MCAX_OK
                           : mcax->is_closing ? fail_closing()
                                              : mcax_fail(MCAX_TIMEOUT, "no callback was due");
    engine_leave(mcax, thread);
    return status;
}

static void set_callback(mcax_t *mcax, struct channel *any, mcax_message_fn *callback, void *arg)
{
    any->callback = callback;
    any->callback_arg = arg;
    any->users++; /* a match may finish the last thing that keeps it */

    /* From the newest back, since each goes to the front. */
    struct message *message = any->messages ? any->messages->any_prev : NULL;
    for (; message; message = message == any->messages ? NULL : message->any_prev) {
        strike(mcax, &message->notice);
        message->is_reported = message->is_reported && callback;
        callbacks_owe(message, true);
    }
    if (!callback)
        match_again(any);
    any->users--;
    if (any->messages) {
        engine_announce(mcax);
        engine_signal(mcax);
    }
    channel_tidy(mcax, any);
}

mcax_status_t mcax_on_message(mcax_t *mcax, uint64_t tag, mcax_message_fn *callback, void *arg)
{
    if (!message_arguments_hold(mcax, tag, NULL, 0))
        return message_arguments_fail(mcax, tag, 0);
    struct thread *thread = engine_enter(mcax);
    struct channel *any = channel_open(mcax, NULL, tag);
    bool has_memory = any != NULL;
    if (has_memory)
        set_callback(mcax, any, callback, arg);
    engine_leave(mcax, thread);
    return has_memory ? MCAX_OK : mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another callback");
}

mcax_status_t mcax_on_peer_lost(mcax_t *mcax, mcax_peer_lost_fn *callback, void *arg)
{
    if (!mcax)
        return fail_null("mcax");
    struct thread *thread = engine_enter(mcax);
    mcax->on_peer_lost = callback;
    mcax->on_peer_lost_arg = arg;
    engine_leave(mcax, thread);
    return MCAX_OK;
}
