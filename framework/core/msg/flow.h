/*
 * Flow control for messages, at the receiver. Incoming packets are always drained, so that an unreceived message holds
 * up neither other tags nor one-sided traffic. Two mechanisms hold the senders back instead.
 *
 * Credit bounds one peer's unexpected messages at eager_budget. A message that lacks credit is announced by an RTS. As
 * the application consumes messages, their credit is spent on fetching such messages, a batch at a time and ahead of
 * their receives, and the rest goes back to the sender. If RTS packets cross returning credit, both sides spend it, so
 * for a moment the peer's messages can take up to twice the budget.
 *
 * A pause keeps many senders from filling their budgets faster than the application consumes. It applies only to the
 * tags whose backlog the application has begun to work through. Once those tags hold more than eager_budget in all, a
 * sender that adds to one is told to hold that tag's messages until half of its share has been received. A peer has one
 * paused tag at most.
 *
 * Both wait for the application to consume more. It may have stopped, though, and a send within the budget must then
 * still complete. So a timer looks for such a stall, and releases the sender.
 */
#ifndef CORE_MSG_FLOW_H
#define CORE_MSG_FLOW_H

#include "core/msg/match.h"
#include "core/peer/send_queue.h"

/* All of these are safe inside a btl's call. */

void flow_on_credit_due(struct peer *peer);

/* A message of `size` bytes no longer takes up our budget. */
static inline void flow_free_credit(struct peer *peer, uint64_t size)
{
    struct flow *flow = &peer_msg(peer)->flow;
    flow->credit_owed += (int64_t)(size + ENVELOPE_COST);
    if (unlikely(flow->credit_owed >= (int64_t)(peer->mcax->config.eager_budget / 4) || flow->small_offers))
        flow_on_credit_due(peer);
}

/* Between these two, a message goes on taking up our budget although it has been matched and its credit freed. */
void flow_hold_credit(struct peer *peer, uint64_t size);
void flow_release_credit(struct peer *peer, uint64_t size);

/* Call the first once the message is in its queue, and the second while it still is. */
void flow_on_enqueue(struct unexpected *message);
void flow_on_dequeue(struct unexpected *message);
/* A receive or a callback has come to an RTS whose bytes had not been fetched. */
void flow_on_rts_matched(struct peer *peer, uint8_t rts_flags);
void flow_on_peer_lost(struct peer *peer);

#endif
