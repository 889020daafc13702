/* The receiver's side of a message. Packet handlers return whether the packet made sense. */
#ifndef CORE_MATCH_H
#define CORE_MATCH_H

#include "core/gpu.h"
#include "core/peer.h"

/*
 * What is pending for one peer and one tag. The tag's own channel has no peer: it holds the receives from any peer,
 * the callback, and every peer's queued messages in the order of their arrival.
 */
struct channel {
    struct channel_key {
        struct peer *peer;
        uint64_t tag;
    } key;
    struct op *posted;
    struct message *messages;

    struct channel *any; /* the tag's own */
    struct op *matched;  /* they finish in this order, so that a sender's death leaves no gap */
    struct channel *prev, *next;

    size_t users; /* from here on, only in a tag's own */
    mcax_message_fn *callback;
    void *callback_arg;

    UT_hash_handle hh;
};

/* One that has arrived before its receive. */
struct message {
    struct channel *channel; /* NULL once it has left the queue */
    struct message *prev, *next, *any_prev, *any_next;
    struct notice notice;
    struct op *filler, *claimant; /* while its bytes arrive: the core's receive, and the application's */
    uint64_t size;
    char *data; /* NULL while it is only offered */
    uint32_t sender;
    uint16_t ticket_size;
    uint8_t offer; /* its flags */
    bool is_reported;
    _Alignas(max_align_t) char tail[]; /* an eager message's bytes, or an offer's ticket */
};

static inline bool message_is_whole(const struct message *message)
{
    return message->data && !message->filler;
}

/* ---- channel.c ---- */

struct channel *channel_find(mcax_t *mcax, struct peer *peer, uint64_t tag);
/* Finds or makes it; NULL when out of memory. The peer, if any, is not lost. */
struct channel *channel_open(mcax_t *mcax, struct peer *peer, uint64_t tag);
/* Frees it if nothing is pending, unless it is its peer's latest. */
void channel_tidy(mcax_t *mcax, struct channel *channel);
void channels_destroy(mcax_t *mcax);

static inline struct channel *channel_of(struct peer *peer, uint64_t tag)
{
    struct channel *latest = peer->latest_channel;
    return likely(latest && latest->key.tag == tag) ? latest : channel_open(peer->mcax, peer, tag);
}

/* Has room for `tail_size` bytes; NULL when out of memory. */
struct message *message_create(uint64_t size, size_t tail_size);
void message_enqueue(struct channel *channel, struct message *message);
/* Leaves the channel to be tidied. */
void message_dequeue(struct message *message);
void message_destroy(struct message *message);

/* An eager message of `size` bytes no longer takes up our budget. */
static inline void credit_return(struct peer *peer, uint64_t size)
{
    peer->credit_owed += size + ENVELOPE_COST;
    if (unlikely(peer->credit_owed >= peer->mcax->config.eager_budget / 4) && !peer_is_lost(peer)) {
        outbox_reply(peer, (struct packet){.type = PACKET_CREDIT, .a = peer->credit_owed});
        peer->credit_owed = 0;
    }
}

/* ---- recv.c: matching ---- */

extern const struct op_type recv_type;

bool recv_on_eager(struct peer *peer, struct packet packet, const void *data, size_t size);
bool recv_on_offer(struct peer *peer, struct packet packet, const void *ticket, size_t ticket_size);
bool recv_on_withdraw(struct peer *peer, struct packet packet);
/* All of its bytes are in place. */
void recv_filled(struct op *op);
/* Offers the tag's queued messages to the posted receives again. */
void match_again(struct channel *any);
void match_abandon(struct peer *peer, bool has_died);
/* Those from any peer, which no loss ends. */
void receives_cancel(mcax_t *mcax);

/* ---- fetch.c: the bytes of a matched message ---- */

/* The core's own receive into `message->data`; NULL when out of memory. */
struct op *fetch_create_filler(struct peer *peer, struct message *message);
static inline void fetch_store(struct op *op, uint64_t offset, const void *data, size_t size)
{
    if (unlikely(op->gpu))
        stage_write(op->mcax, op->gpu->memory.queue, &op->gpu->has_failed, op->data + offset, data, size);
    else if (size > 0)
        copy_bytes(op->data + offset, data, size);
}

/* These take `recv.sender` and `recv.sent_size` from the operation. */
void fetch_eager(struct op *op, const void *first_bytes, size_t size);
void fetch_offered(struct op *op, uint8_t offer, const void *ticket, size_t ticket_size);
/* Fails it now, or when its transfer has ended. A filler takes its message with it. */
void fetch_abandon(struct op *op);

bool fetch_on_more(struct peer *peer, struct packet packet, const void *data, size_t size);
bool fetch_on_payload(struct peer *peer, struct packet packet, const void *data, size_t size);
bool fetch_on_failed(struct peer *peer, struct packet packet);

/* ---- leftover.c ---- */

/* The peer has just gone. */
void leftovers_keep(struct peer *peer);
void leftover_taken(struct peer *peer, const struct message *message);

/* ---- callbacks.c ---- */

/* Puts a queued message among the due, if its tag has a callback that has not had it. */
void callbacks_owe(struct message *message, bool is_overdue);
/* The message is leaving its queue. */
void callbacks_forget(struct message *message);
void callbacks_owe_loss(struct peer *peer);

#endif
