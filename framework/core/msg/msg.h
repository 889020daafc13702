/*
 * Tagged messages. send.c and notify.c are the sender. On the receiver, recv.c posts receives, match.c pairs them with
 * messages, and recv_data.c and rndv_recv.c bring in the bytes. flow.c holds back senders that are too fast.
 * probe.c finds messages that nobody has received yet. docs/architecture.md draws the protocols.
 *
 * This header has the folder's part of the context and of a peer.
 */
#ifndef CORE_MSG_MSG_H
#define CORE_MSG_MSG_H

#include "core/peer/peer.h"

/* A callback that mcax_progress has yet to run: for a message, or for the loss of a peer. */
struct due_callback {
    struct peer *lost; /* NULL for a message */
    uint64_t serial;
    struct due_callback *prev, *next; /* `prev` is NULL while it is not in the list */
};

/* This folder's part of the context. */
struct msg {
    unsigned blocking_recvs;     /* recv.c counts them, to poll now and then */
    struct match_queue *queues;  /* a hash table, by peer and tag */
    struct unexpected *arrivals; /* every message that is in one of them, oldest first */
    struct unexpected *cursor;   /* NULL, or a report's place in that list. It moves on when its message leaves */

    /* flow.c */
    uint64_t backlog;         /* of all the tags that are being consumed */
    struct peer_msg *watched; /* the peers that `flow_timer` checks for a stall */
    struct timer flow_timer;

    /* active_message.c */
    struct due_callback *due;
    const struct thread *callback_thread; /* the one that is running callbacks, or NULL */
    uint64_t callbacks_removed;           /* how often a tag has lost its callback */
    mcax_peer_lost_fn *on_peer_lost;
    void *on_peer_lost_arg;

    /* orphans.c. Both lists hold peers that are gone and have messages left, oldest first. */
    struct peer_msg *crashed, *closed;
    size_t orphan_bytes;
    bool has_warned_of_orphans;
};
DEFINE_PART(msg_of, struct msg, mcax_t, msg);

/* This folder's part of a peer. */
struct peer_msg {
    /* send.c: this side as the sender. A message costs its size plus ENVELOPE_COST until it has been consumed. */
    uint64_t credit_used;       /* of the peer's eager_budget, by our messages */
    uint64_t credit_since_poll; /* used since a send last polled */
    uint64_t paused_tag;        /* the complement of the tag that the peer has paused, so 0 stands for NO_TAG */
    struct op *held;            /* sends with that tag, in order */
    struct send_line *lines;    /* a hash table; see send_line.h */
    uint16_t fragmented;        /* counts our fragmented eager messages, so that a refusal can name one */

    /* flow.c: this side as the receiver. */
    struct flow {
        uint64_t credit_held; /* by its unexpected messages */
        /* What we have freed of our own budget, and neither returned nor spent on a fetch. It is negative after a fetch
         * that was paid for in advance. */
        int64_t credit_owed;
        struct offer *small_offers, *large_offers; /* hash tables, in the order of arrival; see struct offer */
        struct match_queue *paused;                /* NULL, or the queue whose tag the peer was told to pause */
        uint64_t resume_at;                        /* that queue's backlog at which the pause ends */
        uint64_t held_at_tick, consumed_at_tick;   /* what the timer saw last, for telling a stall */
        int64_t consumed_at;                       /* when it last saw that the paused queue had moved */
        struct deferred settling;
    } flow;
    struct peer_msg *watched_prev, *watched_next; /* `watched_prev` is NULL while it is not in that list */

    struct match_queue *queues;
    struct match_queue *latest_queue; /* a cache that saves the hash lookup. It is kept even while idle */
    struct op *reassembling;          /* receives that await more fragments of an eager message; one for each lane */

    struct due_callback loss_callback;

    /* orphans.c, once the peer is gone. `orphan_bytes` is not 0 exactly while it is in one of the two lists. */
    size_t orphan_bytes, orphan_overhead;
    struct peer_msg *orphan_prev, *orphan_next;
};
DEFINE_PART(peer_msg, struct peer_msg, struct peer, msg);

/* Checks the arguments that all calls on messages share. After false, msg_fail_arguments gives the error. */
static inline bool msg_arguments_are_valid(const mcax_t *mcax, uint64_t tag, const void *data, size_t size)
{
    return mcax && tag != NO_TAG && (data || size == 0) && size <= PTRDIFF_MAX;
}

mcax_status_t msg_fail_arguments(const mcax_t *mcax, uint64_t tag, size_t size) __attribute__((cold));

#endif
