/* Tag matching: the queues of posted receives and unexpected messages, and pairing the two. */
#ifndef CORE_MSG_MATCH_H
#define CORE_MSG_MATCH_H

#include "core/msg/msg.h"

/*
 * What is pending for one peer and one tag. Each tag also has a wildcard queue, whose peer is NULL. That one holds the
 * receives from MCAX_ANY_PEER, the tag's callback, and a second list of all peers' unexpected messages with that tag.
 */
struct match_queue {
    struct match_key {
        struct peer *peer; /* retained */
        uint64_t tag;
    } key;
    struct op *posted, *probes;
    struct unexpected *unexpected; /* in the order of their arrival */
    uint64_t consumed;             /* how many of those have left; for a wildcard queue, from its front */
    uint64_t backlog;              /* the cost of those that hold credit, and whose senders can be paused */

    /* Only in a peer's queue. */
    struct match_queue *wildcard;
    uint64_t allowance; /* how much more backlog than usual it may have, since the application has left it alone */
    struct op *matched, *last_matched; /* they finish in this order, so that a sender's crash leaves no gap */
    struct match_queue *prev, *next;

    /* Only in a wildcard queue. */
    size_t users;           /* the peers' queues that point to it */
    bool is_being_consumed; /* the application has taken some of `backlog` since that was last 0 */
    mcax_message_fn *callback;
    void *callback_arg;

    UT_hash_handle hh;
};

/* A message that has arrived before its receive: an eager message with its bytes, or an RTS. */
struct unexpected {
    struct match_queue *queue; /* NULL once it has left the queue */
    struct unexpected *prev, *next, *wildcard_prev, *wildcard_next, *arrival_prev, *arrival_next;
    struct due_callback callback;

    /*
     * While its bytes are still arriving, an internal receive stores them in `data`. If the application's receive
     * matches it meanwhile, that waits in `app_recv`, and gets a copy at the end.
     */
    struct op *internal_recv, *app_recv;

    int64_t arrived_at; /* by the coarse clock */
    uint64_t size;
    char *data; /* `tail` if it is eager. For an RTS it is NULL, unless the bytes are fetched ahead of a receive */
    uint32_t send_id; /* of an RTS: the sender's operation. Of a fragmented eager message: the sender's lane */
    uint8_t rts_flags;
    bool holds_credit;                 /* it counts against its sender's share of eager_budget */
    bool is_reported;                  /* the callback was told of it, but it is too large, so it awaits a receive */
    _Alignas(max_align_t) char tail[]; /* an eager message's bytes, or an RTS's struct offer */
};

/*
 * The rest of an unexpected RTS. Until its bytes are asked for, it is in one of its peer's two hash tables, by the
 * sender's id: `small_offers` if it has RTS_LACKS_CREDIT, and otherwise `large_offers`.
 */
struct offer {
    uint64_t send_id; /* the key */
    UT_hash_handle hh;
    size_t rkey_size;
    char rkey[];
};

static inline struct offer *offer_of(struct unexpected *message)
{
    return (struct offer *)message->tail;
}

static inline bool unexpected_is_complete(const struct unexpected *message)
{
    return message->data && !message->internal_recv;
}

enum recv_stage {
    RECV_DEFERRED, /* behind a stream dependency, and in no match queue yet */
    RECV_POSTED,
    RECV_MATCHED, /* from here on it cannot be cancelled */
    RECV_RKEY_REQUESTED,
    RECV_IMPORTING, /* it waits for the sender's GPU buffer to be opened or closed, and cannot end before that */
    RECV_CTS_SENT,
    RECV_FILLED, /* it has its bytes, and only waits for staging, or for earlier receives in `matched` */
};

/*
 * A receive is the application's, or an internal one that stores an unexpected message. One that is aborted keeps its
 * place in the protocol and in `matched`, but has given its buffer back, and drops the bytes that still come.
 */
struct recv_state {
    struct match_queue *queue;
    mcax_message_t *result;
    uint8_t stage; /* enum recv_stage */

    /* From RECV_MATCHED on. The usual receive finishes as it matches, and never sets these. */
    bool is_internal, is_aborted;
    bool holds_credit, is_truncated; /* only with a GPU buffer; see match_release_gpu */
    uint16_t fragmented;             /* from the first fragment of an eager message */
    uint8_t rts_flags;
    uint8_t excluded_paths;     /* zero-copy paths that this rendezvous cannot use */
    uint32_t send_id;           /* as in struct unexpected */
    struct unexpected *message; /* NULL, or the one of which this is the `internal_recv` or the `app_recv` */
    struct op *next_matched;
    uint64_t sent_size, received;

    /* In RECV_DEFERRED, the call's other arguments. A matched one keeps its tag too, since it may outlive `queue`. */
    bool is_probed;
    mcax_peer_t from;
    uint64_t tag;
};
DEFINE_OP_STATE(recv_state, struct recv_state);

extern const struct op_type recv_type;

/* ---- match_queue.c ---- */

struct match_queue *match_queue_find(mcax_t *mcax, struct peer *peer, uint64_t tag);
/* Finds or creates it; NULL when out of memory. `peer` is NULL for the wildcard queue, and must not be lost. */
struct match_queue *match_queue_open(mcax_t *mcax, struct peer *peer, uint64_t tag);
/* Frees it if nothing is pending in it, unless it is its peer's `latest_queue`. That may free the peer too. */
void match_queue_free_if_idle(mcax_t *mcax, struct match_queue *queue);
void match_queues_destroy(mcax_t *mcax);

/* match_queue_open for a peer, with the cache in front. */
static inline struct match_queue *match_queue_of(struct peer *peer, uint64_t tag)
{
    struct match_queue *latest = peer_msg(peer)->latest_queue;
    return likely(latest && latest->key.tag == tag) ? latest : match_queue_open(peer->mcax, peer, tag);
}

/* NULL when out of memory. */
struct unexpected *unexpected_create(uint64_t size, size_t tail_size);
void unexpected_enqueue(struct match_queue *queue, struct unexpected *message);
/* The caller follows this with match_queue_free_if_idle. */
void unexpected_dequeue(struct unexpected *message);
void unexpected_destroy(struct unexpected *message);

/* An unexpected RTS, listed among the peer's offers but in no queue yet. NULL when out of memory. */
struct unexpected *offer_create(struct peer *peer, struct packet rts, const void *rkey, size_t rkey_size);
/* The unexpected RTS of this send, unless its bytes have been asked for. */
struct unexpected *offer_find(struct peer *peer, uint64_t send_id);
/* The oldest RTS with RTS_LACKS_CREDIT whose bytes have not been asked for, or NULL. */
struct unexpected *offer_oldest_small(struct peer *peer);
/* Runs the rendezvous of an unexpected RTS, into a buffer of the core's. The message stays in its queue meanwhile. */
void offer_fetch(struct unexpected *message);

/* ---- match.c ---- */

/* Packet handlers; see dispatch_packet. */
bool match_on_eager(struct peer *peer, struct packet packet, const void *data, size_t size);
bool match_on_rts(struct peer *peer, struct packet packet, const void *rkey, size_t rkey_size);
bool match_on_rts_cancel(struct peer *peer, struct packet packet);

/* If the tag has a callback, a receive may match only the messages that are too large for that. */
static inline bool match_is_receivable(const mcax_t *mcax, const struct match_queue *wildcard, uint64_t size)
{
    return likely(!wildcard->callback) || size > mcax->config.max_callback_size;
}

/* The unexpected message that a receive on this queue would match now, or NULL. */
struct unexpected *match_peek(const mcax_t *mcax, const struct match_queue *queue);
/* Matches a new receive with that message, or else posts it. */
void match_post(struct op *op, struct match_queue *queue, mcax_message_t *result);
/* A tag has lost its callback, so its unexpected messages can now match the receives that are posted. */
void match_again(struct match_queue *wildcard);
/* All of the receive's bytes are in place, or it has recorded a failure. It finishes now, or in its turn. */
void match_on_filled(struct op *op);
/* The rest of the receive's message will not come. That message is lost, and the receive that has matched it fails. */
void match_on_broken_off(struct op *op, mcax_status_t status, const char *error);
/* The application's receive is filled, and finishes now, ahead of its turn. */
void match_finish_early(struct op *op);
/* The `release` hook of a receive. */
void match_release_gpu(struct op *op);
/* Drops a queued message as if it had been received. Returns false when out of memory. */
bool match_discard(struct unexpected *message);

/* Fails the peer's receives, and drops its messages that can no longer be received. */
void match_on_peer_lost(struct peer *peer, bool has_gaps);
/* For mcax_shutdown: cancels the receives and probes from MCAX_ANY_PEER, which no peer's loss ends. */
void match_cancel_wildcards(mcax_t *mcax);

#endif
