/* Returning credit, fetching messages that lacked it, pausing senders, and the timer that ends a stall. */
#include "core/msg/flow.h"

#include "core/progress/progress_thread.h"

/* The timer's period. If nothing is consumed for this long, the credit that is owed goes back, however little it is. */
#define FLOW_TICK (10 * MILLISECOND)

/* A sender is paused only past this backlog of its own, so that it sends in batches. */
enum { LEAST_ALLOWANCE = 32 << 10 };

static uint64_t cost_of(const struct unexpected *message)
{
    return message->size + ENVELOPE_COST;
}

static void pause_if_ahead(struct match_queue *queue);
static void watch_for_stall(struct peer *peer);

/* ---- Accounts ---- */

static void add_to_backlog(struct match_queue *queue, int64_t change)
{
    struct match_queue *tag = queue->wildcard;
    queue->backlog += change;
    tag->backlog += change;
    if (tag->is_being_consumed)
        msg_of(queue->key.peer->mcax)->backlog += change;
    if (tag->backlog == 0)
        tag->is_being_consumed = false;
}

/* A message of this queue has begun (positive) or ceased (negative) to hold credit. */
static void count_held_credit(struct match_queue *queue, int64_t change)
{
    struct peer *peer = queue->key.peer;
    peer_msg(peer)->flow.credit_held += change;
    if (!peer->is_self && !peer_is_lost(peer))
        add_to_backlog(queue, change);
}

/* How much more the peer's unexpected messages may take. */
static uint64_t room_for(const struct peer *peer)
{
    uint64_t budget = peer->mcax->config.eager_budget;
    return budget - smaller(peer_msg(peer)->flow.credit_held, budget);
}

/* ---- Credit ---- */

/* The oldest message that lacked credit, if there is room for it now. */
static struct unexpected *next_to_fetch(struct peer *peer)
{
    struct unexpected *message = offer_oldest_small(peer);
    return message && cost_of(message) <= room_for(peer) ? message : NULL;
}

/* Whether the sender is known to lack credit, and a settlement would do anything for it. */
static bool can_relieve_sender(struct peer *peer)
{
    const struct flow *flow = &peer_msg(peer)->flow;
    return flow->small_offers && (flow->credit_owed > 0 || next_to_fetch(peer));
}

/*
 * Fetches the messages that lacked credit, oldest first, and returns the credit that is left. The sender's account is
 * the same either way: what a fetch spends stays used until that message is consumed. There can be room with nothing
 * owed, if an RTS has crossed a PACKET_CREDIT. The fetch is then paid for out of later credit.
 */
static bool settle_credit(struct deferred *deferred)
{
    struct peer *peer = container_of(container_of(deferred, struct peer_msg, flow.settling), struct peer, msg);
    struct flow *flow = &peer_msg(peer)->flow;
    for (struct unexpected *message; peer_can_send(peer) && (message = next_to_fetch(peer)) != NULL;) {
        flow->credit_owed -= (int64_t)cost_of(message);
        message->holds_credit = true;
        count_held_credit(message->queue, (int64_t)cost_of(message));
        context_count(peer->mcax, COUNT_PREFETCHED_MESSAGES, 1);
        pause_if_ahead(message->queue);
        offer_fetch(message);
    }
    if (flow->credit_owed > 0) {
        sendq_reply(peer, (struct packet){.type = PACKET_CREDIT, .a = flow->credit_owed});
        flow->credit_owed = 0;
    }
    return true;
}

/* A fetch changes the match queues, which the callers are in the middle of. So it is deferred. */
static void settle_soon(struct peer *peer)
{
    struct flow *flow = &peer_msg(peer)->flow;
    if (peer_is_lost(peer))
        return;
    flow->settling.run = settle_credit;
    progress_schedule(peer->mcax, &flow->settling);
}

/* Each settlement wakes the sender, so while the application keeps consuming, they are a quarter budget apart. */
void flow_on_credit_due(struct peer *peer)
{
    if (peer_msg(peer)->flow.credit_owed >= (int64_t)(peer->mcax->config.eager_budget / 4))
        settle_soon(peer);
    else if (can_relieve_sender(peer))
        watch_for_stall(peer);
}

void flow_hold_credit(struct peer *peer, uint64_t size)
{
    peer_msg(peer)->flow.credit_held += size + ENVELOPE_COST;
    peer_msg(peer)->flow.credit_owed -= (int64_t)(size + ENVELOPE_COST);
}

void flow_release_credit(struct peer *peer, uint64_t size)
{
    peer_msg(peer)->flow.credit_held -= size + ENVELOPE_COST;
    flow_free_credit(peer, size);
}

/* The application has caught up with a sender that is short of credit, so there is nothing to gain by waiting. */
void flow_on_rts_matched(struct peer *peer, uint8_t rts_flags)
{
    if (rts_flags & RTS_LACKS_CREDIT)
        settle_soon(peer);
}

/* The oldest message that lacks credit has changed. If much of the budget is free, its sender need not wait. */
static void review_offers(struct peer *peer)
{
    if (next_to_fetch(peer) && room_for(peer) >= peer->mcax->config.eager_budget / 4)
        settle_soon(peer);
    else if (can_relieve_sender(peer))
        watch_for_stall(peer);
}

/* ---- Pausing ---- */

/* A queue is being consumed if its own messages leave, or its tag's oldest do, which will reach it in the end. */
static uint64_t consumption_of(const struct match_queue *queue)
{
    return queue->consumed + queue->wildcard->consumed;
}

static void pause_if_ahead(struct match_queue *queue)
{
    struct peer *peer = queue->key.peer;
    struct flow *flow = &peer_msg(peer)->flow;
    const mcax_t *mcax = peer->mcax;
    if (likely(msg_of(mcax)->backlog <= mcax->config.eager_budget) || !queue->wildcard->is_being_consumed ||
        flow->paused || queue->backlog <= LEAST_ALLOWANCE + queue->allowance || mcax->config.backlog_patience == 0)
        return;
    flow->paused = queue;
    flow->resume_at = queue->backlog / 2;
    flow->consumed_at_tick = consumption_of(queue);
    flow->consumed_at = clock_now();
    sendq_reply(peer, (struct packet){.type = PACKET_PAUSE, .a = queue->key.tag});
    context_count(peer->mcax, COUNT_PAUSES, 1);
    watch_for_stall(peer);
}

static void resume_sender(struct peer *peer)
{
    peer_msg(peer)->flow.paused = NULL;
    sendq_reply(peer, (struct packet){.type = PACKET_PAUSE, .a = NO_TAG});
}

void flow_on_enqueue(struct unexpected *message)
{
    if (message->holds_credit) {
        count_held_credit(message->queue, (int64_t)cost_of(message));
        pause_if_ahead(message->queue);
    } else if (message->rts_flags & RTS_LACKS_CREDIT) {
        struct peer *peer = message->queue->key.peer;
        review_offers(peer);
        if (message != offer_oldest_small(peer)) /* a sender that blocks has only one, and is no flood */
            progress_thread_note_flood(peer->mcax);
    }
}

void flow_on_dequeue(struct unexpected *message)
{
    struct match_queue *queue = message->queue, *tag = queue->wildcard;
    struct peer *peer = queue->key.peer;
    queue->consumed++;
    tag->consumed += tag->unexpected == message;
    if (!message->holds_credit) {
        review_offers(peer);
        return;
    }
    if (!tag->is_being_consumed && queue->backlog > 0) {
        tag->is_being_consumed = true;
        msg_of(peer->mcax)->backlog += tag->backlog;
    }
    count_held_credit(queue, -(int64_t)cost_of(message));
    flow_free_credit(peer, message->size);

    if (queue->backlog < queue->allowance / 4)
        queue->allowance /= 2;
    if (unlikely(peer_msg(peer)->flow.paused == queue) && queue->backlog <= peer_msg(peer)->flow.resume_at)
        resume_sender(peer);
}

/* ---- Stalls ---- */

/* Returns whether the peer still has to be watched. */
static bool check_for_stall(struct peer *peer)
{
    struct flow *flow = &peer_msg(peer)->flow;
    if (can_relieve_sender(peer) && flow->credit_held >= flow->held_at_tick)
        settle_soon(peer);
    flow->held_at_tick = flow->credit_held;

    struct match_queue *paused = flow->paused;
    int64_t now = clock_now();
    if (paused && consumption_of(paused) != flow->consumed_at_tick) {
        flow->consumed_at_tick = consumption_of(paused);
        flow->consumed_at = now;
    } else if (paused && now - flow->consumed_at >= peer->mcax->config.backlog_patience) {
        /* The application may only have lost its core for a while, so the backlog doubles, and no more, each time. */
        paused->allowance = 2 * paused->backlog;
        resume_sender(peer);
    }
    return flow->paused || (can_relieve_sender(peer) && peer_can_send(peer));
}

static void unwatch(struct peer *peer)
{
    struct peer_msg *msg = peer_msg(peer);
    if (msg->watched_prev)
        DL_DELETE2(msg_of(peer->mcax)->watched, msg, watched_prev, watched_next);
    msg->watched_prev = NULL;
}

static void on_tick(void *mcax);

static void start_timer(mcax_t *mcax)
{
    struct timer *timer = &msg_of(mcax)->flow_timer;
    if (timer->when != 0)
        return;
    *timer = (struct timer){.fire = on_tick, .arg = mcax};
    timer_set(progress_loop(mcax), timer, FLOW_TICK);
}

static void on_tick(void *mcax)
{
    struct peer_msg *msg, *next;
    DL_FOREACH_SAFE2(msg_of(mcax)->watched, msg, next, watched_next)
        if (!check_for_stall(container_of(msg, struct peer, msg)))
            unwatch(container_of(msg, struct peer, msg));
    if (msg_of(mcax)->watched)
        start_timer(mcax);
}

static void watch_for_stall(struct peer *peer)
{
    struct peer_msg *msg = peer_msg(peer);
    if (msg->watched_prev || peer_is_lost(peer))
        return;
    msg->flow.held_at_tick = msg->flow.credit_held;
    DL_APPEND2(msg_of(peer->mcax)->watched, msg, watched_prev, watched_next);
    start_timer(peer->mcax);
}

void flow_on_peer_lost(struct peer *peer)
{
    unwatch(peer);
    progress_unschedule(&peer_msg(peer)->flow.settling);
    peer_msg(peer)->flow.paused = NULL;
    for (struct match_queue *queue = peer_msg(peer)->queues; queue; queue = queue->next)
        add_to_backlog(queue, -(int64_t)queue->backlog);
}
