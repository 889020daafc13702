/* Matches messages with receives, whichever comes first. */
#include "core/match.h"
#include "core/send.h"

#include <inttypes.h>
#include <stdlib.h>

enum { LOOKS_BEFORE_POSTING = 256, TAKES_PER_POLL = 32 };

static void cancel_recv(struct op *op)
{
    if (op->recv.is_matched)
        return;
    mcax_t *mcax = op->mcax;
    struct channel *channel = op->recv.channel;
    op_fail_cancelled(op);
    channel_tidy(mcax, channel);
}

const struct op_type recv_type = {.cancel = cancel_recv};

/* A tag's callback takes all but the messages that are too large for it. */
static bool is_receivable(const mcax_t *mcax, const struct channel *any, uint64_t size)
{
    return likely(!any->callback) || size > mcax->config.max_callback_size;
}

static struct op *oldest_posted(const struct channel *channel, uint64_t size)
{
    struct op *own = channel->posted, *any = channel->any->posted;
    if (unlikely(!is_receivable(channel->key.peer->mcax, channel->any, size)))
        return NULL;
    return any && (!own || any->serial < own->serial) ? any : own;
}

static struct message *oldest_queued(const mcax_t *mcax, const struct channel *channel)
{
    struct message *message = channel->messages;
    while (message && !is_receivable(mcax, channel->any ? channel->any : channel, message->size))
        message = channel->any ? message->next : message->any_next;
    return message;
}

static void pair_up(struct op *op, struct channel *channel, uint64_t size)
{
    op_dequeue(op);
    op->peer = channel->key.peer;
    op->recv.sent_size = size;
    if (op->recv.result)
        *op->recv.result = (mcax_message_t){op->peer->id, size, channel->key.tag};
}

/* For a receive that cannot finish yet, or not before an earlier one. */
static void pair_up_in_line(struct op *op, struct channel *channel, uint64_t size, uint32_t sender)
{
    pair_up(op, channel, size);
    op->recv.channel = channel;
    op->recv.sender = sender;
    op->recv.is_matched = true;
    DL_APPEND2(channel->matched, op, recv.prev, recv.next);
}

static void finish(struct op *op)
{
    if (unlikely(op->gpu))
        gpu_finish_writing(op);
    if (likely(op->recv.sent_size <= op->size))
        op_succeed(op);
    else
        op_fail(op, MCAX_TRUNCATED,
                "a message of %" PRIu64 " bytes was cut to fit a buffer of %" PRIu64
                "; mcax_probe gives a message's size",
                op->recv.sent_size, op->size);
}

static void take_whole(struct op *op, struct message *message)
{
    fetch_store(op, 0, message->data, smaller(message->size, op->size));
    message_destroy(message);
    op->recv.message = NULL;
}

/* Returns the application's receive that was waiting for the message, if there is one. */
static struct op *finish_filler(struct op *filler)
{
    struct message *message = filler->recv.message;
    struct op *claimant = message->claimant;
    mcax_t *mcax = filler->mcax;
    op_succeed(filler);
    message->filler = NULL;
    if (claimant) {
        take_whole(claimant, message);
    } else {
        callbacks_owe(message, true);
        engine_signal(mcax);
    }
    return claimant;
}

void recv_filled(struct op *op)
{
    op = op->recv.message && !op->done ? finish_filler(op) : op;
    if (!op)
        return;
    mcax_t *mcax = op->mcax;
    struct channel *channel = op->recv.channel;
    op_dequeue(op);
    op->recv.is_filled = true;
    while (channel->matched && channel->matched->recv.is_filled) {
        struct op *oldest = channel->matched;
        DL_DELETE2(channel->matched, oldest, recv.prev, recv.next);
        finish(oldest);
    }
    channel_tidy(mcax, channel);
}

static void claim(struct op *op, struct message *message)
{
    pair_up_in_line(op, message->channel, message->size, message->sender);
    message_dequeue(message);
    if (message->filler) {
        message->claimant = op;
        op->recv.message = message;
    } else if (message->data) {
        take_whole(op, message);
        recv_filled(op);
    } else {
        fetch_offered(op, message->offer, message->tail, message->ticket_size);
        message_destroy(message);
    }
}

void match_again(struct channel *any)
{
    struct message *message, *next;
    DL_FOREACH_SAFE2(any->messages, message, next, any_next) {
        struct op *op = oldest_posted(message->channel, message->size);
        if (op)
            claim(op, message);
    }
}

/* ---- A message comes ---- */

static bool queue_eager(struct channel *channel, struct packet packet, const void *data, size_t size)
{
    struct message *message = message_create(packet.b, packet.b);
    if (!message)
        return false;
    message->data = message->tail;
    message->sender = packet.op;
    if (size == message->size) {
        copy_bytes(message->data, data, size);
    } else if (fetch_create_filler(channel->key.peer, message)) {
        fetch_eager(message->filler, data, size);
    } else {
        message_destroy(message);
        return false;
    }
    message_enqueue(channel, message);
    return true;
}

bool recv_on_eager(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    if (unlikely(size > packet.b || packet.b > peer->mcax->config.eager_budget))
        return false;
    struct channel *channel = channel_of(peer, packet.a);
    struct op *op = channel ? oldest_posted(channel, packet.b) : NULL;
    if (!op) {
        if (unlikely(!channel || !queue_eager(channel, packet, data, size)))
            peer_fail_memory(peer);
        return true;
    }

    if (likely(size == packet.b && !channel->matched)) {
        fetch_store(op, 0, data, smaller(size, op->size));
        pair_up(op, channel, size);
        finish(op);
    } else {
        pair_up_in_line(op, channel, packet.b, packet.op);
        fetch_eager(op, data, size);
    }
    credit_return(peer, packet.b);
    return true;
}

bool recv_on_offer(struct peer *peer, struct packet packet, const void *ticket, size_t ticket_size)
{
    if (ticket_size > MCAX_BTL_MAX_TICKET)
        return false;
    struct channel *channel = channel_of(peer, packet.a);
    struct op *op = channel ? oldest_posted(channel, packet.b) : NULL;
    if (op) {
        pair_up_in_line(op, channel, packet.b, packet.op);
        fetch_offered(op, (uint8_t)packet.detail, ticket, ticket_size);
        return true;
    }

    struct message *message = channel ? message_create(packet.b, ticket_size) : NULL;
    if (!message) {
        peer_fail_memory(peer);
        return true;
    }
    message->sender = packet.op;
    message->offer = (uint8_t)packet.detail;
    message->ticket_size = (uint16_t)ticket_size;
    copy_bytes(message->tail, ticket, ticket_size);
    message_enqueue(channel, message);
    return true;
}

/* An offer that is no longer queued has been matched, and its sender will hear of that instead. */
bool recv_on_withdraw(struct peer *peer, struct packet packet)
{
    struct channel *channel = channel_find(peer->mcax, peer, packet.a);
    struct message *message = channel ? channel->messages : NULL;
    while (message && (message->data || message->sender != packet.op))
        message = message->next;
    if (message) {
        message_dequeue(message);
        message_destroy(message);
        channel_tidy(peer->mcax, channel);
        outbox_reply(peer, (struct packet){.type = PACKET_RECEIVED, .detail = -MCAX_CANCELLED, .op = packet.op});
    }
    return true;
}

/* ---- The sender is lost ---- */

static void drop_message(struct message *message)
{
    if (message->channel)
        message_dequeue(message);
    message->claimant = NULL;
    if (message->filler)
        fetch_abandon(message->filler);
    else
        message_destroy(message);
}

/* A sender that left in order knows which of its sends failed. After a death nobody does, so a gap ends the tag. */
static void abandon_channel(struct channel *channel, bool has_died)
{
    bool has_ended = false;
    struct op *op, *next_op;
    DL_FOREACH_SAFE(channel->posted, op, next_op)
        op_fail_lost(op);
    DL_FOREACH_SAFE2(channel->matched, op, next_op, recv.next) {
        if (op->recv.is_filled && !has_ended) {
            finish(op);
            continue;
        }
        has_ended = has_died;
        if (op->recv.message)
            drop_message(op->recv.message);
        fetch_abandon(op);
    }
    channel->matched = NULL;

    struct message *message, *next;
    DL_FOREACH_SAFE(channel->messages, message, next) {
        if (has_ended || !message_is_whole(message)) {
            has_ended = has_died;
            drop_message(message);
        }
    }
}

void match_abandon(struct peer *peer, bool has_died)
{
    peer->latest_channel = NULL;
    struct channel *channel, *next;
    DL_FOREACH_SAFE(peer->channels, channel, next) {
        abandon_channel(channel, has_died);
        channel_tidy(peer->mcax, channel);
    }
}

void receives_cancel(mcax_t *mcax)
{
    struct channel *channel, *next;
    HASH_ITER(hh, mcax->channels, channel, next) {
        if (channel->key.peer || !channel->posted)
            continue;
        while (channel->posted)
            op_fail_cancelled(channel->posted);
        channel_tidy(mcax, channel);
    }
}

/* ---- A receive comes ---- */

/* What a receive from `from` would match now. */
static struct message *look_up(mcax_t *mcax, mcax_peer_t from, uint64_t tag)
{
    struct peer *peer = table_find(&mcax->peers, from);
    const struct channel *channel = peer || from == MCAX_ANY_PEER ? channel_find(mcax, peer, tag) : NULL;
    return channel ? oldest_queued(mcax, channel) : NULL;
}

/* The channel for a receive from any peer, or from one that is lost; NULL with *status set. */
static struct channel *unusual_channel(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_status_t *status)
{
    if (from == MCAX_ANY_PEER && mcax->is_closing) {
        *status = fail_closing();
        return NULL;
    }
    if (from == MCAX_ANY_PEER)
        return channel_open(mcax, NULL, tag);
    const struct message *message = look_up(mcax, from, tag);
    if (!message)
        *status = peer_explain(mcax, from);
    return message ? message->channel : NULL;
}

/* NULL with *status set. */
static inline struct channel *channel_for(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_status_t *status)
{
    *status = MCAX_OK;
    struct peer *peer = peer_find(mcax, from);
    struct channel *channel = likely(peer) ? channel_of(peer, tag) : unusual_channel(mcax, from, tag, status);
    if (unlikely(!channel) && *status == MCAX_OK)
        *status = mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a receive");
    return channel;
}

static inline void post(struct op *op, struct channel *channel, mcax_message_t *result)
{
    op->peer = channel->key.peer;
    op->recv = (struct recv_state){.channel = channel, .result = result};
    struct message *queued = oldest_queued(op->mcax, channel);
    if (queued)
        claim(op, queued);
    else
        op_enqueue(&channel->posted, op);
}

static __attribute__((noinline)) mcax_status_t check_probed(mcax_t *mcax, mcax_peer_t from, uint64_t tag, size_t size)
{
    const struct message *next = look_up(mcax, from, tag);
    return next && next->size == size
               ? MCAX_OK
               : mcax_fail(MCAX_BUSY, "the probed message was received or withdrawn meanwhile; probe again");
}

static void post_held(struct op *op)
{
    const struct held_recv_state held = op->held_recv;
    mcax_status_t status = held.is_probed ? check_probed(op->mcax, held.from, held.tag, op->size) : MCAX_OK;
    struct channel *channel = status == MCAX_OK ? channel_for(op->mcax, held.from, held.tag, &status) : NULL;
    if (!channel) {
        op_fail(op, status, "%s", mcax_last_error());
        return;
    }
    op->type = &recv_type;

    post(op, channel, held.result);
}

static bool recv_follows(const struct op *op, const struct op *earlier)
{
    const struct held_recv_state *a = &op->held_recv, *b = &earlier->held_recv;
    return a->tag == b->tag && (a->from == b->from || a->from == MCAX_ANY_PEER || b->from == MCAX_ANY_PEER);
}

/* Returns whether it has to wait behind a gate. */
static __attribute__((noinline)) bool hold_if_gated(struct op *op, struct held_recv_state held)
{
    static const struct op_type held_type = {.cancel = op_fail_cancelled, .follows = recv_follows};
    op->held_recv = held;
    op->type = &held_type;
    if (!gate_holds(op)) {
        op->type = &recv_type;
        return false;
    }
    gate_hold(op, post_held);
    return true;
}

/* The caller holds the lock. */
static inline __attribute__((always_inline)) mcax_status_t post_locked(mcax_t *mcax, mcax_peer_t from, uint64_t tag,
                                                                       void *data, size_t capacity,
                                                                       mcax_message_t *message, mcax_completion_t *done,
                                                                       struct gpu_buffer *gpu, bool is_probed)
{
    struct call call;
    call_begin(&call, mcax, thread_self(), done);
    mcax_status_t status = is_probed ? check_probed(mcax, from, tag, capacity) : MCAX_OK;
    struct channel *channel = status == MCAX_OK ? channel_for(mcax, from, tag, &status) : NULL;
    struct op *op = likely(channel) ? call_start(&call, &recv_type, NULL) : NULL;
    if (unlikely(!op)) {
        free(gpu);
        if (channel)
            channel_tidy(mcax, channel);
        return call_end(&call, channel ? MCAX_NO_RESOURCE : status);
    }

    op->data = data;
    op->size = capacity;
    op->gpu = gpu;
    if (unlikely(mcax->accelerator) && hold_if_gated(op, (struct held_recv_state){from, tag, message, is_probed}))
        channel_tidy(mcax, channel);
    else
        post(op, channel, message);
    return call_end(&call, MCAX_OK);
}

static __attribute__((noinline)) mcax_status_t receive(mcax_t *mcax, mcax_peer_t from, uint64_t tag, void *data,
                                                       size_t capacity, mcax_message_t *message,
                                                       mcax_completion_t *done, bool is_probed)
{
    if (!message_arguments_hold(mcax, tag, data, capacity))
        return call_refuse(done, message_arguments_fail(mcax, tag, capacity));
    if (!call_may_use(mcax, thread_self(), done))
        return call_refuse_completion(done);
    struct gpu_buffer *gpu = NULL;
    mcax_status_t status = mcax->accelerator ? gpu_buffer_for(mcax, data, capacity, &gpu) : MCAX_OK;
    if (status != MCAX_OK)
        return call_refuse(done, status);
    engine_enter(mcax);
    return post_locked(mcax, from, tag, data, capacity, message, done, gpu, is_probed);
}

/*
 * A receive that waits, and has nothing before it, takes a small message from the btl with no operation. One that does
 * not wait leaves the btl alone: reading close behind a stream of packets slows their sender.
 */
static ptrdiff_t take_next(struct peer *peer, const struct thread *thread, uint64_t tag, void *data, size_t capacity)
{
    mcax_t *mcax = peer->mcax;
    const struct channel *channel = peer->latest_channel;
    if (!peer->take || !peer->takes_packets || !channel || channel->key.tag != tag || channel->posted ||
        channel->messages || channel->matched || channel->any->posted || channel->any->callback || mcax->tasks)
        return MCAX_BTL_OTHER_PACKET;
    for (unsigned looks = thread->shares_core ? 1 : LOOKS_BEFORE_POSTING;;) {
        ptrdiff_t size = peer->take(peer->connection.endpoint, PACKET_EAGER, tag, data, capacity);
        if (size != MCAX_BTL_NO_PACKET || --looks == 0 || !lock_favours(&mcax->lock, thread))
            return size;
    }
}

static __attribute__((noinline)) mcax_status_t receive_now(mcax_t *mcax, mcax_peer_t from, uint64_t tag, void *data,
                                                           size_t capacity, mcax_message_t *message)
{
    struct thread *thread = engine_enter(mcax);
    if (++mcax->takes % TAKES_PER_POLL == 0) { /* whoever keeps the lease must serve the others too */
        engine_keep_lease(mcax, TAKES_PER_POLL);
        engine_poll(mcax);
    }
    struct peer *peer = peer_find(mcax, from);
    ptrdiff_t size = peer ? take_next(peer, thread, tag, data, capacity) : MCAX_BTL_OTHER_PACKET;
    if (size < 0)
        return post_locked(mcax, from, tag, data, capacity, message, NULL, NULL, false);
    if (message)
        *message = (mcax_message_t){from, (size_t)size, tag};
    peer->packets_received++;
    credit_return(peer, (size_t)size);
    engine_leave(mcax, thread);
    return MCAX_OK;
}

static __attribute__((noinline, nonnull(7))) mcax_status_t receive_later(mcax_t *mcax, mcax_peer_t from, uint64_t tag,
                                                                         void *data, size_t capacity,
                                                                         mcax_message_t *message,
                                                                         mcax_completion_t *done)
{

    engine_enter(mcax);
    return post_locked(mcax, from, tag, data, capacity, message, done, NULL, false);
}

mcax_status_t mcax_recv(mcax_t *mcax, mcax_peer_t from, uint64_t tag, void *data, size_t capacity,
                        mcax_message_t *message, mcax_completion_t *done)
{
    if (unlikely(!this_thread || !message_arguments_hold(mcax, tag, data, capacity) || mcax->accelerator ||
                 !call_may_use(mcax, this_thread, done)))
        return receive(mcax, from, tag, data, capacity, message, done, false);
    return done ? receive_later(mcax, from, tag, data, capacity, message, done)
                : receive_now(mcax, from, tag, data, capacity, message);
}

mcax_status_t mcax_recv_probed(mcax_t *mcax, const mcax_message_t *probed, void *data, mcax_completion_t *done)
{
    return probed ? receive(mcax, probed->from, probed->tag, data, probed->size, NULL, done, true)
                  : call_refuse(done, fail_null("probed"));
}

struct probe {
    mcax_t *mcax;
    mcax_peer_t from;
    uint64_t tag;
};

static bool probe_is_over(void *arg)
{
    const struct probe *probe = arg;
    return look_up(probe->mcax, probe->from, probe->tag) || probe->mcax->is_closing ||
           (probe->from != MCAX_ANY_PEER && !peer_find(probe->mcax, probe->from));
}

mcax_status_t mcax_probe(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_message_t *message, int timeout_ms)
{
    if (!message_arguments_hold(mcax, tag, NULL, 0))
        return message_arguments_fail(mcax, tag, 0);

    struct thread *thread = engine_enter(mcax);
    const struct wait wait = {probe_is_over, &(struct probe){mcax, from, tag},
                              .deadline = deadline_after(thread, timeout_ms)};
    bool is_over = engine_wait(mcax, thread, &wait);
    const struct message *found = look_up(mcax, from, tag);
    mcax_status_t status = MCAX_OK;
    if (!found)
        status = !is_over                ? mcax_fail(MCAX_TIMEOUT, "no such message has arrived yet")
                 : from == MCAX_ANY_PEER ? fail_closing()
                                         : peer_explain(mcax, from);
    else if (message)
        *message = (mcax_message_t){found->channel->key.peer->id, found->size, tag};
    engine_leave(mcax, thread);
    return status;
}
