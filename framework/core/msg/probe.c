/*
 * The probes, and mcax_discard. A whole tag is looked up in the hash table of match queues. A masked tag can be in any
 * queue, so it is sought in the context's list of all unexpected messages, which is in the order of their arrival.
 */
#include "core/msg/probe.h"

#include "core/progress/wait.h"

struct unexpected *probe_next_message(mcax_t *mcax, mcax_peer_t from, uint64_t tag)
{
    struct peer *peer = peer_find_any(mcax, from);
    const struct match_queue *queue = peer || from == MCAX_ANY_PEER ? match_queue_find(mcax, peer, tag) : NULL;
    return queue ? match_peek(mcax, queue) : NULL;
}

static void describe_message(const struct unexpected *found, mcax_message_t *message)
{
    if (message)
        *message = (mcax_message_t){found->queue->key.peer->id, found->size, found->queue->key.tag};
}

/* ---- Searching by mask ---- */

struct probe {
    mcax_t *mcax;
    mcax_peer_t from;
    uint64_t tag, mask;

    /* A probe that waits is asked after every poll, so it remembers the newest message that it has ruled out. */
    uint64_t ruled_out;         /* that message's serial, or 0 */
    uint64_t callbacks_removed; /* the context's count at the time */
};

static bool is_sought(const struct probe *probe, const struct unexpected *message)
{
    const struct match_queue *queue = message->queue;
    return ((queue->key.tag ^ probe->tag) & probe->mask) == 0 &&
           (probe->from == MCAX_ANY_PEER || probe->from == queue->key.peer->id) &&
           match_is_receivable(probe->mcax, queue->wildcard, message->size);
}

/* The oldest message whose serial is above `serial`, sought from the newest backwards. */
static struct unexpected *oldest_after(struct unexpected *arrivals, uint64_t serial)
{
    if (!arrivals || arrivals->callback.serial > serial)
        return arrivals;
    struct unexpected *message = arrivals->arrival_prev;
    while (message->callback.serial > serial)
        message = message->arrival_prev;
    return message->arrival_next;
}

static struct unexpected *find_sought(struct probe *probe)
{
    const struct msg *msg = msg_of(probe->mcax);
    if (probe->mask == UINT64_MAX)
        return probe_next_message(probe->mcax, probe->from, probe->tag);
    if (probe->callbacks_removed != msg->callbacks_removed) /* that has uncovered messages */
        probe->ruled_out = 0;
    probe->callbacks_removed = msg->callbacks_removed;

    struct unexpected *message = oldest_after(msg->arrivals, probe->ruled_out);
    for (; message && !is_sought(probe, message); message = message->arrival_next)
        probe->ruled_out = message->callback.serial;
    return message;
}

/* ---- Waiting ---- */

static bool may_still_arrive(mcax_t *mcax, mcax_peer_t from)
{
    return !mcax->is_closing && (from == MCAX_ANY_PEER || peer_find(mcax, from));
}

static mcax_status_t fail_no_sender(const mcax_t *mcax, mcax_peer_t from)
{
    return from == MCAX_ANY_PEER ? fail_closing() : peer_fail_lookup(mcax, from);
}

/* `from` may be NULL. A probe that polls comes here each time, so nothing is formatted. */
static mcax_status_t fail_not_arrived(const struct peer *from)
{
    const struct peer_label peer = dispatch_peer_label(from);
    const char *const parts[] = {"no such message has arrived yet", from ? " from the peer (" : NULL, peer.name, ")",
                                 NULL};
    return mca_fail_joined(MCAX_TIMEOUT, peer.id, parts);
}

static bool is_probe_over(void *arg)
{
    struct probe *probe = arg;
    return find_sought(probe) || !may_still_arrive(probe->mcax, probe->from);
}

static struct wait_subject describe_blocking_probe(const void *arg)
{
    const struct probe *probe = arg;
    return (struct wait_subject){
        {.name = "probe",
         .awaits = probe->mask == UINT64_MAX ? "a matching send" : "a send that its mask matches",
         .tag = probe->tag,
         .has_tag = true,
         .may_wait_long = probe->from == MCAX_ANY_PEER},
        probe->from,
        probe->mask};
}

mcax_status_t mcax_probe_masked(mcax_t *mcax, mcax_peer_t from, uint64_t tag, uint64_t mask, mcax_message_t *message,
                                int timeout_ms)
{
    if (!mcax)
        return fail_null("mcax");
    struct probe probe = {mcax, from, tag, .mask = mask};
    struct thread *thread = progress_enter(mcax);
    const struct wait wait = {is_probe_over, &probe, .deadline = deadline_after(thread, timeout_ms),
                              .describe = describe_blocking_probe};
    bool is_over = progress_wait(mcax, thread, &wait);
    const struct unexpected *found = find_sought(&probe);
    if (found)
        describe_message(found, message);
    mcax_status_t status = found     ? MCAX_OK
                           : is_over ? fail_no_sender(mcax, from)
                                     : fail_not_arrived(peer_find(mcax, from));
    return progress_leave(mcax, thread, status);
}

mcax_status_t mcax_probe(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_message_t *message, int timeout_ms)
{
    return msg_arguments_are_valid(mcax, tag, NULL, 0)
               ? mcax_probe_masked(mcax, from, tag, UINT64_MAX, message, timeout_ms)
               : msg_fail_arguments(mcax, tag, 0);
}

/* ---- A probe as an operation, which waits in its match queue ---- */

struct probe_state {
    struct match_queue *queue;
    mcax_message_t *result;
};
DEFINE_OP_STATE(probe_state, struct probe_state);

static void finish_probes(const struct match_queue *queue, const struct unexpected *message)
{
    while (queue->probes) {
        describe_message(message, probe_state(queue->probes)->result);
        op_finish(queue->probes);
    }
}

void probes_on_message(const struct unexpected *message)
{
    const struct match_queue *queue = message->queue;
    if (!match_is_receivable(queue->key.peer->mcax, queue->wildcard, message->size))
        return;
    finish_probes(queue, message);
    finish_probes(queue->wildcard, message);
}

static void cancel_probe(struct op *op)
{
    mcax_t *mcax = op->mcax;
    struct match_queue *queue = probe_state(op)->queue;
    op_fail_cancelled(op);
    match_queue_free_if_idle(mcax, queue);
}

static void describe_probe(const struct op *op, struct op_description *description)
{
    description->tag = probe_state(op)->queue->key.tag;
    description->has_tag = true;
    description->may_wait_long = !op->peer;
    description->awaits = "a matching send";
}

static mcax_status_t start_probe(struct call *call, mcax_peer_t from, uint64_t tag, mcax_message_t *result)
{
    static const struct op_type probe_type = {.name = "probe", .describe = describe_probe, .cancel = cancel_probe};
    mcax_t *mcax = call->mcax;
    const struct unexpected *found = probe_next_message(mcax, from, tag);
    if (found) {
        describe_message(found, result);
        progress_signal_eventfd(mcax);
        return MCAX_OK;
    }
    if (!may_still_arrive(mcax, from))
        return fail_no_sender(mcax, from);

    struct match_queue *queue = match_queue_open(mcax, peer_find(mcax, from), tag);
    if (!queue)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a probe");
    struct op *op = call_start(call, &probe_type);
    if (!op) {
        match_queue_free_if_idle(mcax, queue);
        return MCAX_NO_RESOURCE;
    }
    op->peer = queue->key.peer;
    *probe_state(op) = (struct probe_state){queue, result};
    op_enqueue(&queue->probes, op);
    return MCAX_OK;
}

mcax_status_t mcax_probe_later(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_message_t *message,
                               mcax_completion_t *done)
{
    if (!msg_arguments_are_valid(mcax, tag, NULL, 0))
        return call_refuse(done, msg_fail_arguments(mcax, tag, 0));
    if (!call_may_use(mcax, thread_self(), done))
        return call_refuse_completion(done);
    struct call call;
    call_begin(&call, mcax, progress_enter(mcax), done);
    return call_end(&call, start_probe(&call, from, tag, message));
}

/* ---- Discarding ---- */

/* Polls first, so that messages which have reached the btl count as queued. */
static mcax_status_t discard_sought(const struct probe *probe, size_t *count)
{
    mcax_t *mcax = probe->mcax;
    if (probe->from != MCAX_ANY_PEER && !table_has_given(&peers_of(mcax)->by_id, probe->from))
        return peer_fail_lookup(mcax, probe->from);
    progress_poll(mcax);
    struct unexpected *message, *next;
    DL_FOREACH_SAFE2(msg_of(mcax)->arrivals, message, next, arrival_next) {
        if (!is_sought(probe, message))
            continue;
        if (!match_discard(message))
            return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to discard a message; call again");
        ++*count;
    }
    return MCAX_OK;
}

mcax_status_t mcax_discard(mcax_t *mcax, mcax_peer_t from, uint64_t tag, uint64_t mask, size_t *count)
{
    size_t unwanted;
    count = count ? count : &unwanted;
    *count = 0;
    if (!mcax)
        return fail_null("mcax");
    struct thread *thread = progress_enter(mcax);
    return progress_leave(mcax, thread, discard_sought(&(struct probe){mcax, from, tag, .mask = mask}, count));
}
