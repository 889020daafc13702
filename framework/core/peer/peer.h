/* A peer: the connection to one other context, from the first dial until nothing of it is left. */
#ifndef CORE_PEER_PEER_H
#define CORE_PEER_PEER_H

#include "core/peer/traffic.h"
#include "core/peer/wire.h"
#include "core/progress/call.h"
#include "core/progress/task.h"
#include "core/util/hash.h"
#include "core/util/table.h"
#include "link/life.h"
#include "link/listener.h"
#include "link/resolver.h"
#include "link/secret.h"
#include "link/tcp.h"

/* Only state.c changes a peer's state. Apart from one way back to PEER_DIALING, it only moves down this list. */
enum peer_state {
    PEER_DIALING,   /* until the hello and the welcome have been exchanged */
    PEER_SELECTING, /* the two sides try the btls that both have */
    PEER_READY,
    PEER_DRAINING, /* the peer sent CLOSE or hung up; the packets that it sent before are still being received */
    PEER_FAILED,   /* it has a reason to be lost, and moves on to the next state before the lock is released */

    /* From here on the application has lost the peer, but either side may still be touching the other's memory. */
    PEER_CLOSING,    /* our tasks and transfers finish, and our last replies leave */
    PEER_ABORTING,   /* the peer will never finish our transfers, so the btl was told to abort them */
    PEER_CLOSE_SENT, /* we no longer touch its memory, and wait until it has quiesced too */
    PEER_GONE,       /* kept only while unreceived messages, remotes or a callback refer to it */
};

/* A selected btl, as one context drives it. */
struct btl {
    struct poller poller;   /* active while it has endpoints, and until `afterpoll` fires */
    struct timer afterpoll; /* see drop_endpoint, in btl_glue.c */
    mcax_t *mcax;
    const mcax_btl_ops_t *ops;
    void *module;
    size_t endpoints;
    const char *name;
    int priority;
    bool is_left_out; /* it needs a TCP port, and the context could not open one */
};

enum { RECENT_LOSSES = 16 };

/* This folder's part of the context. */
struct peers {
    mcax_peer_t recent_id; /* peer_find's cache, with the next field; or 0 and NULL */
    struct peer *recent;
    struct table by_id;      /* every peer that is not yet freed */
    struct peer *by_context; /* a hash table of those that are not lost */
    size_t not_gone;
    struct loss { /* why the latest peers that have been freed were lost, for calls that still use their ids */
        mcax_peer_t id;
        char *reason;
    } recent_losses[RECENT_LOSSES];
    size_t loss_count;                /* in all; the array is a ring */
    uint64_t latest_roll;             /* see roll.h */
    struct path_traffic past_traffic; /* of the peers that have been freed. The list's first entry has no btl */

    struct ordered_jobs {           /* see ordered_job.c */
        mcax_ordered_job_t *queued; /* the first is running, or is about to */
        mcax_job_t carrier;
        bool is_carrying;
        struct timer retry;
    } ordered_jobs;

    struct listener listener;
    struct resolver resolver;
    struct offer *offers;     /* of data sockets whose connections have not come yet, oldest first */
    struct host allowed_host; /* the latest address from which a data socket was rightly dialled */
    bool has_warned_of_interface, has_warned_of_data_port;
    struct secret secret; /* of secret_file, if that is set */
    struct op *lookups;   /* see lookup.h */
    size_t btl_count;
    struct btl btls[MAX_BTLS], self_btl;
    struct {
        uint64_t hashes[16];
        size_t count;
    } warned_causes;       /* of falls to a slower btl */
    struct deferred flush; /* calls the btls' `flush` */

    _Alignas(CACHE_LINE) char scratch[64 << 10]; /* where a packet is assembled for a btl that has no `reserve` */
};
DEFINE_PART(peers_of, struct peers, mcax_t, peers);

/*
 * How messages name a peer, such as "pid 42 on node7", or "id 3 at 10.0.0.7:4711" until it has answered. It is
 * printable ASCII with no semicolon or parenthesis, whatever the peer has sent.
 */
struct peer_name {
    char text[224];
};

struct peer {
    struct mcax_btl_peer handle; /* progress/'s part */
    mcax_t *mcax;
    enum peer_state state;
    bool was_ready;    /* it has reached PEER_READY at some time */
    bool is_announced; /* the application may know its id: it was ready, or mcax_remote_owner has named it */
    bool is_self;      /* it is this same context. Then it has no link */

    /* send_queue.c writes this. */
    struct send_queue {
        struct op *ordered, *interleaved;
        size_t ordered_bytes; /* sent from `ordered` since `interleaved` last had its turn */
        bool is_blocked;      /* the latest flush left some behind */
    } sendq;

    /* btl_glue.c writes this. */
    struct transport {
        struct btl *btl; /* NULL unless there is an endpoint */
        mcax_btl_connection_t connection;
        __typeof__(((mcax_btl_ops_t *)0)->send) send; /* copies from the btl's table, which save two loads */
        __typeof__(((mcax_btl_ops_t *)0)->take) recv_inline;
        size_t largest_copied; /* the most data that one packet takes, short of a zero-copy send */
        uint64_t packets_sent, packets_received;
        struct op *placed_op; /* NULL, or the operation that a placed packet is being written into, and pins */
        bool has_arrival;     /* set by mcax_btl_note_arrival, and cleared by the deadline on the data */
        bool has_failed;
        bool guards_stdio;     /* from `connect` until the wire-up ends; see mcax_guard_stdio */
        bool has_exported_gpu; /* the peer was given an rkey for our GPU memory */
        void *blob;            /* the latest, until a btl with no `blob` operation takes it */
        size_t blob_size;
        struct timer trim_timer;
        size_t ordered_jobs; /* that are unfinished */
    } transport;

    struct path_traffic traffic; /* in packets. Its other paths follow in the list */
    uint64_t failures;           /* of operations with it */

    /* The parts of the higher folders, which start as zeroes; see DEFINE_PART. */
    _Alignas(uint64_t) char msg[288], mem[192], rma[192];

    mcax_peer_t id;
    size_t references; /* one until it is gone, and one for each peer_retain */
    struct op *ops;    /* those of its operations that have an `abandon` hook */
    uint64_t context;  /* the id of its context, by which it is hashed */
    UT_hash_handle hh;

    /* The handshake writes these. */
    struct handshake *handshake; /* NULL once it is ready or lost */
    uint8_t btl_index;           /* the index of the btl in use, in the order that both sides agree on */
    uint64_t eager_budget;       /* the peer's */
    mcax_btl_peer_info_t info;
    struct host_text host, own_host;
    struct life life;

    struct link *link; /* control.c writes this, once the handshake has set it. NULL after a hang-up */

    /* heartbeat.c writes this, and control.c sets `last_frame_at`. It is used only while the link is TCP. */
    struct liveness {
        struct timer timer;
        int64_t interval, due_at; /* of the timer */
        int64_t last_frame_at;
        int64_t headway_at;    /* when the data was last seen to move, or to have nothing overdue */
        uint64_t packets_seen; /* `packets_received` at that time */
        bool is_peer_closing;  /* by its latest heartbeat */
    } liveness;

    struct data_sockets *data_sockets; /* data_socket.c writes this. NULL unless the btl uses them */

    struct timer retry; /* for dialling again, and for checking a life token again */
    int64_t retry_delay;

    /* state.c and teardown.c write this. */
    struct teardown {
        mcax_status_t status; /* what its operations fail with, from PEER_FAILED on */
        char *reason;
        bool has_received_close;
        uint64_t packets_announced; /* by its CLOSE, or until then by its latest heartbeat */
        char *their_reason;         /* from its FRAME_REASON, or NULL */
        bool has_sent_reason;
        bool has_evicted;       /* the btl has been told to close all imports of its GPU memory */
        bool is_orderly;        /* this side has closed or disconnected, and nothing had failed before that */
        bool has_timed_out;     /* a deadline of heartbeat.c has cut the link */
        int link_error;         /* the errno with which the link ended, or 0 */
        int64_t token_ended_at; /* when its life token was first seen to be gone, or 0 */
        struct timer patience;  /* after mcax_disconnect, for the buffers of aborted operations that the btl holds */
        bool is_cut_off;        /* that patience has run out */
    } teardown;

    /* What it has said of itself in the handshake; until then "", 0 and NO_RANK. `info.pid` is what the kernel says. */
    char host_name[IDENTITY_HOST_SIZE]; /* terminated, but otherwise any bytes */
    int pid;                            /* in its own PID namespace */
    int rank;
    struct peer_name name;
    uint64_t latest_roll; /* see roll.h */
};

static inline struct peer *peer_of_handle(const mcax_btl_peer_t *handle)
{
    return container_of(handle, struct peer, handle);
}

/* ---- What the state allows ---- */

static inline bool peer_is_lost(const struct peer *peer)
{
    return peer->state >= PEER_CLOSING;
}

/* Whether the application may start operations with it. Until it is ready, their packets wait in its send queue. */
static inline bool peer_is_connected(const struct peer *peer)
{
    return peer->is_announced && !peer_is_lost(peer);
}

/* Whether its packets and frames still go to their handlers. */
static inline bool peer_can_receive(const struct peer *peer)
{
    return peer->state == PEER_READY || peer->state == PEER_DRAINING;
}

/*
 * Whether a packet may be handed to the btl. While closing, only replies are left in the send queue. They still leave,
 * since they complete operations of the peer's, unless it has closed or hung up and so has failed those already.
 */
static inline bool peer_can_send(const struct peer *peer)
{
    return likely(peer->state == PEER_READY) ||
           (peer->state == PEER_CLOSING && peer->link && !peer->teardown.has_received_close);
}

/* Whether it has sent CLOSE, as opposed to dying or being cut off. */
static inline bool peer_has_closed(const struct peer *peer)
{
    return peer->teardown.has_received_close;
}

/* ---- Lifetime and lookup ---- */

/* In PEER_DIALING. NULL when out of memory. */
struct peer *peer_create(mcax_t *mcax, uint64_t context);

static inline void peer_retain(struct peer *peer)
{
    peer->references++;
}

/* May free it. */
void peer_release(struct peer *peer);
/* Frees the peers that are left when the context closes. All of them are gone. */
void peers_destroy(mcax_t *mcax);

/* The peer with this id in any state, or NULL. */
static inline struct peer *peer_find_any(const mcax_t *mcax, mcax_peer_t id)
{
    return table_find(&peers_of(mcax)->by_id, id);
}

/* The connected peer with this id. After NULL, peer_fail_lookup gives the error. */
static inline struct peer *peer_find(mcax_t *mcax, mcax_peer_t id)
{
    struct peers *peers = peers_of(mcax);
    if (likely(id == peers->recent_id))
        return peers->recent;
    struct peer *peer = peer_find_any(mcax, id);
    if (!peer || !peer_is_connected(peer))
        return NULL;
    peers->recent_id = id;
    return peers->recent = peer;
}

mcax_status_t peer_fail_lookup(const mcax_t *mcax, mcax_peer_t id) __attribute__((cold));
/* The peer for that context, unless there is none or it is lost. */
struct peer *peer_find_by_context(const mcax_t *mcax, uint64_t context);
/* Takes a peer that is being lost out of the reach of peer_find and peer_find_by_context. */
void peer_unlist(struct peer *peer);

/* ---- Texts ---- */

static inline struct peer_name peer_name(const struct peer *peer)
{
    return peer->name;
}

/* Names a peer that is about to be dialled. */
void peer_name_by_address(struct peer *peer, const struct address *address);
/* Keeps what the peer has said of itself, and names it by that. `info` is set, and `host_name` is as in a hello. */
void peer_set_identity(struct peer *peer, const char *host_name, int pid, int rank);
/* Sets the error message to peer_reason, as one that concerns this peer. Returns `status`. */
mcax_status_t peer_fail_call(const struct peer *peer, mcax_status_t status) __attribute__((cold));
/* Why it has failed or is lost. */
const char *peer_reason(const struct peer *peer);

/* ---- Its operations ---- */

/* Makes `op` one of the peer's, and returns it. NULL passes through, so this can wrap op_create or call_start. */
static inline struct op *peer_adopt_op(struct peer *peer, struct op *op)
{
    if (unlikely(!op))
        return NULL;
    op->peer = peer;
    op->keeps_turn = op->is_windowed = op->is_guarded = false;
    op->fault = 0;
    if (op->type->abandon) {
        op->peer_list = &peer->ops;
        DL_APPEND2(peer->ops, op, peer_prev, peer_next);
    }
    return op;
}

/* The operation that one of this peer's packets names, or NULL if it has none with that id and type. */
static inline struct op *peer_find_op(const struct peer *peer, uint32_t id, const struct op_type *type)
{
    struct op *op = op_find(peer->mcax, id, type);
    return op && op->peer == peer ? op : NULL;
}

/* Fails an operation with the status and the reason for which its peer was lost. */
void op_fail_peer_lost(struct op *op);
/* Calls the `abandon` hook of each of its operations. */
void peer_abandon_ops(struct peer *peer);

/* ---- Later ---- */

/* Has its state machine run, and so its send queue flushed, before the lock is released. Safe inside a btl's call. */
static inline void peer_schedule(struct peer *peer)
{
    progress_schedule(peer->mcax, &peer->handle.deferred);
}

/* Has its state machine run again after the next poll. */
static inline void peer_block(struct peer *peer)
{
    progress_block(peer->mcax, &peer->handle.deferred);
}

/* Calls fire(peer) from the progress thread, after a delay that doubles with each call. */
void peer_retry_later(struct peer *peer, loop_fn *fire);

#endif
