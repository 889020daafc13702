/* A connection to one other context, from the first dial until nothing of it is left. */
#ifndef CORE_PEER_H
#define CORE_PEER_H

#include "core/hash.h"
#include "core/op.h"
#include "link/life.h"
#include "link/tcp.h"

enum peer_state {
    PEER_DIALING,  /* until the hellos have crossed */
    PEER_CHOOSING, /* trying the btls that both sides have */
    PEER_READY,
    PEER_LEAVING, /* lost, for the application; but one side may still be touching the other's memory */
    PEER_GONE,    /* kept only for its unreceived messages and its remotes */
};

/* A callback that is owed. */
struct notice {
    struct peer *lost; /* NULL in a message */
    uint64_t serial;
    struct notice *prev, *next; /* `prev` is NULL unless it is due */
};

struct peer {
    mcax_t *mcax;
    enum peer_state state;
    bool takes_packets;
    struct btl *btl; /* set while the connection has an endpoint */
    mcax_btl_connection_t connection;
    __typeof__(((mcax_btl_ops_t *)0)->send) send; /* the btl's own two, a load nearer */
    __typeof__(((mcax_btl_ops_t *)0)->take) take;
    size_t largest_copied; /* as one packet, with no operation */
    uint64_t packets_sent, packets_received;

    /* The outbox. What is in `ordered` leaves first and in order; `streams` take turns. */
    struct op *ordered, *streams;
    uint64_t credit, credit_owed; /* bytes of eager messages that we may send, and that we have freed */

    struct channel *channels, *latest_channel;
    struct op *filling; /* receives of eager messages that have begun to arrive, one for each lane at most */

    mcax_peer_t id;
    size_t references;
    struct peer **list, *prev, *next; /* the context's `unsettled` or `stalled`, or neither */
    struct op *ops;
    struct transfer *transfers;
    size_t tasks;
    struct hold *holds;
    mcax_remote_t *remotes;

    uint64_t context;
    UT_hash_handle hh;
    bool is_self;
    mcax_btl_peer_info_t info;
    struct link *link; /* NULL after a hang-up, and for the context itself */
    struct life life;
    struct timer retry, tidy, heartbeat;
    int64_t beat_interval, heard_at;
    int64_t retry_delay;
    struct handshake *handshake; /* until it is ready */
    uint8_t btl_rank;
    void *blob; /* until a btl with no `blob` operation takes it */
    size_t blob_size;
    struct host_text host, own_host;

    mcax_status_t failure; /* why it is lost, or will be when it is next settled */
    char *reason;
    bool was_ready, said_goodbye, heard_goodbye, is_quiet, is_abandoned, is_btl_broken;
    bool has_gpu_access; /* its copies of our GPU memory can outlast its own memory */
    int64_t died_at;
    uint64_t packets_promised; /* by its goodbye */
    struct notice notice;
    size_t leftover_overhead;
    size_t leftover_bytes; /* once it is gone; not 0 while it is among the `departed` */
    struct peer *departed_prev, *departed_next;
};

static inline mcax_btl_peer_t *peer_to_btl(struct peer *peer)
{
    return (mcax_btl_peer_t *)peer;
}

static inline struct peer *peer_from_btl(const mcax_btl_peer_t *peer)
{
    return (struct peer *)peer;
}

static inline bool peer_is_lost(const struct peer *peer)
{
    return peer->state >= PEER_LEAVING;
}

/* ---- peer.c ---- */

/* NULL when out of memory. */
struct peer *peer_create(mcax_t *mcax, uint64_t context);
void peer_release(struct peer *peer);
void peer_destroy(void *item);

/* Finds a peer that is not lost; after NULL, peer_explain gives the failure. */
static inline struct peer *peer_find(mcax_t *mcax, mcax_peer_t id)
{
    if (likely(id == mcax->recent_id))
        return mcax->recent_peer;
    struct peer *peer = table_find(&mcax->peers, id);
    if (!peer || peer->state != PEER_READY)
        return NULL;
    mcax->recent_id = id;
    return mcax->recent_peer = peer;
}

mcax_status_t peer_explain(const mcax_t *mcax, mcax_peer_t id) __attribute__((cold));
const char *peer_reason(const struct peer *peer);
/* Such as "pid 42", for sentences. Returned by value, so that it can be used within an argument list. */
struct peer_name {
    char text[80];
};
struct peer_name peer_name(const struct peer *peer);

/* Has it settled before the lock is released. Safe inside a btl's call, as the next two are. */
void peer_touch(struct peer *peer);
/* Has it settled after each poll. */
void peer_stall(struct peer *peer);
/* Loses it when it is next settled. The first reason stands. Before it is ready, `status` is what its connects give. */
void peer_fail(struct peer *peer, mcax_status_t status, const char *format, ...) MCAX_PRINTF(3, 4)
    __attribute__((cold));
void peer_fail_memory(struct peer *peer) __attribute__((cold));
void peer_fail_protocol(struct peer *peer) __attribute__((cold));

/* Returns whether it got any further. It may be freed. */
bool peer_settle(struct peer *peer);

/* Calls `fire` after a delay that doubles each time. */
void peer_retry_later(struct peer *peer, loop_fn *fire);
void peer_drop_endpoint(struct peer *peer);

/* ---- handshake.c ---- */

/* Finds the connection to `address`, or begins one. */
mcax_status_t handshake_reach(mcax_t *mcax, const struct address *address, struct peer **peer);
/* Resumes a connect or an attach, now or once its peer is ready. */
void handshake_await(struct op *op, op_fn *resume);
/* Withdraws one, and gives up a dial that nobody else waits for. */
void handshake_cancel(struct op *op);

greet_fn handshake_greet;
void handshake_hear(struct peer *peer, struct frame *frame);
void handshake_hung_up(struct peer *peer);
/* Safe inside a btl's call. `refusal` is NULL if the btl has connected. */
void handshake_judge(struct peer *peer, const char *refusal);
/* The same, with this thread's latest failure as the refusal. */
void handshake_decline(struct peer *peer);
/* A packet has overtaken the other side's verdict. Returns whether that made the peer ready. */
bool handshake_infer(struct peer *peer);
void handshake_settle(struct peer *peer);
void handshake_end(struct peer *peer);

/* ---- control.c ---- */

/* The link's watch. */
void control_listen(void *arg);
/* A frame that cannot be sent loses the peer. */
void control_send(struct peer *peer, enum frame_type type, const void *body, size_t size);
void control_drop_link(struct peer *peer);
/* From now on, a silence of peer_timeout ends the link. */
void control_start_heartbeat(struct peer *peer, int64_t their_timeout);

/* ---- leave.c ---- */

/* Fails all that can be failed at once, and begins the goodbyes. `has_died`: its last messages may have gaps. */
void peer_lose(struct peer *peer, bool has_died);
/* Takes in what has already arrived from it. */
void peer_drain(struct peer *peer);
/* Loses it by our own choice. */
void peer_disconnect(struct peer *peer, const char *reason);
void leave_settle(struct peer *peer);

/* ---- outbox.c ---- */

void outbox_explain(struct peer *peer) __attribute__((cold));

static inline bool outbox_count(struct peer *peer, mcax_status_t status)
{
    if (likely(status == MCAX_OK))
        peer->packets_sent++;
    else if (status != MCAX_BUSY)
        outbox_explain(peer);
    return status == MCAX_OK;
}

/* Returns whether the btl took it. */
static inline bool outbox_emit(struct peer *peer, unsigned lane, struct packet packet, const void *data, size_t size)
{
    mcax_btl_header_t header = packet_encode(packet);
    return outbox_count(peer, peer->send(peer->connection.endpoint, lane, &header, data, size));
}

/* The same for bytes of the operation's own buffer, which the btl may borrow. */
bool outbox_lend(struct op *op, struct packet packet, const void *data, size_t size);

/* Where to assemble the next packet's data, of at most outbox_room bytes; NULL if that would be in vain. */
char *outbox_reserve(struct peer *peer, unsigned lane, size_t size);

static inline size_t outbox_room(const struct peer *peer)
{
    size_t most = peer->connection.max_send_size;
    return peer->btl->ops->reserve ? most : smaller(most, sizeof peer->mcax->scratch);
}

/* These three are safe inside a btl's call. `emit` is called until the operation leaves the queue. */
void outbox_push(struct op *op, bool (*emit)(struct op *op));
void outbox_stream(struct op *op, bool (*emit)(struct op *op));
void outbox_reply(struct peer *peer, struct packet packet);

/* Returns whether anything left. */
bool outbox_flush(struct peer *peer);

#endif
