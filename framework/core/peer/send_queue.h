/*
 * Each peer's queue of operations that have packets to send.
 *
 * `ordered` holds eager messages, RTSs and replies, which leave in order. `interleaved` holds rendezvous data and
 * one-sided traffic, whose operations take turns packet by packet. One that `keeps_turn` stays in front until it
 * is done. While both queues have work they alternate, a full packet's worth at a time, so neither starves the other.
 *
 * An operation's `emit` function sends its next packet. It returns false if the btl had no room, and is then called
 * again after a later poll. It is called until the operation finishes or leaves the queue. It also
 * returns false if it has moved the operation to another queue, to wait for the GPU.
 */
#ifndef CORE_PEER_SEND_QUEUE_H
#define CORE_PEER_SEND_QUEUE_H

#include "core/peer/peer.h"

typedef bool emit_fn(struct op *op);

/* These four only queue, and so are safe inside a btl's call. Sending starts before the lock is released. */
void sendq_push_ordered(struct op *op, emit_fn *emit);
void sendq_push_interleaved(struct op *op, emit_fn *emit);
/* Moves all of `list` into `ordered`, in order: behind the operation `after`, or to the front if that is NULL. */
void sendq_requeue_ordered(struct peer *peer, struct op **list, struct op *after);
/*
 * Queues a packet that has no data, in `ordered` and on lane 0. So it can overtake any operation's data. If memory runs
 * out, the peer fails.
 */
void sendq_reply(struct peer *peer, struct packet packet);

/*
 * Like sendq_push_interleaved, but the first packet leaves at once if nothing is ahead of it. Not inside a btl's call.
 */
void sendq_start_interleaved(struct op *op, emit_fn *emit);

/* Whether a packet may go straight to the btl, past this queue, without taking the place of one that waits. */
static inline bool sendq_may_bypass(const struct peer *peer)
{
    return !peer->sendq.ordered && !peer->sendq.interleaved && peer_can_send(peer);
}

/* Sends a few packets, and arranges to go on after the next poll. Returns whether any were sent. */
bool sendq_flush(struct peer *peer);

#endif
