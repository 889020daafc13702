/*
 * The handshake has two halves. dial.c brings up the link and exchanges hellos (PEER_DIALING), and select_btl.c then
 * agrees on a btl (PEER_SELECTING). handshake.c has what they share. Only this folder includes this header.
 */
#ifndef CORE_PEER_HANDSHAKE_H
#define CORE_PEER_HANDSHAKE_H

#include "core/peer/peer.h"

enum { MAX_WIRE_ERROR = 400, MAX_REPORT = 2000 }; /* one error message in a frame, and all of them together */
enum btl_result { BTL_PENDING, BTL_CONNECTED, BTL_DECLINED };

/* A deadline that fires this late shows that the process was suspended. The peer then gets that time once more. */
#define LONGEST_LATENESS SECOND

struct handshake {
    struct address address; /* where to dial. It is known only once a call in this process has asked for the peer */
    struct timer deadline;
    int64_t due_at;          /* of the deadline; 0 once that has been extended */
    struct op *waiting;      /* connects and attaches */
    char report[MAX_REPORT]; /* why each host or btl has failed so far, for the final error message */

    /* dial.c */
    struct tcp_attempt { /* one for each host in the address, until the first is welcomed */
        struct peer *peer;
        struct host_port target;
        struct link *link;
        bool was_refused; /* by a context, which has said why */
    } attempts[MAX_HOSTS];
    struct resolver_request resolving; /* for an address that has a host name instead */
    size_t attempt_count;
    size_t first_report_length; /* of the part of `report` that tells of the first attempt to end */
    bool was_hung_up_on;        /* in this round of attempts */
    int unix_error;             /* why the peer's Unix socket could not be dialled, or 0 */
    bool is_incoming;           /* the link in use was dialled by the other side */

    /* select_btl.c */
    struct candidate {
        struct btl *btl;
        int64_t priority; /* the sum of both sides' */
    } candidates[MAX_BTLS];
    size_t candidate_count;
    bool is_trying;               /* `connect` was called for the candidate at the peer's `btl_index` */
    enum btl_result ours, theirs; /* for that candidate */
    bool lacks_resource;          /* some btl has declined here for lack of memory or descriptors */
    struct timer patience;        /* for that candidate, if it may take only a part of connect_timeout */
    int64_t patience_due_at;

    /* fallback.c */
    const struct btl *failed_btl; /* the first that should have reached this peer and did not, or NULL */
    char failure[2 * MAX_WIRE_ERROR];
    const struct btl *missed_btl; /* NULL, or the best that could have reached the peer, but cannot run there */
    char missed_reason[sizeof((struct absence *)0)->reason + 1];
    bool shares_kernel; /* the peer is on this machine, whatever the link */
};

/* ---- handshake.c ---- */

/* Creates a peer with a handshake, and starts connect_timeout. NULL when out of memory. */
struct peer *handshake_begin(mcax_t *mcax, uint64_t context);
/* Frees the handshake, if there is one, and resumes the operations that still wait for it. */
void handshake_end(struct peer *peer);
/* Appends "; name, where: reason" to the report. `reason` need not be terminated within `length`. */
void handshake_report(struct peer *peer, const char *name, const char *where, const char *reason, size_t length);
/* The same, for a host and a port that were dialled. */
void handshake_report_host(struct peer *peer, const struct host_port *target, const char *reason, size_t length);
void handshake_on_frame(struct peer *peer, struct frame *frame);
void handshake_on_link_down(struct peer *peer);

/* ---- dial.c ---- */

/* Dials the peer, which is its argument. */
loop_fn dial_peer;
/* The listener's callback for a new connection's first frame. */
hello_fn dial_on_incoming;
/* Handles the answer to our hello. Returns false if the frame is no such answer. */
bool dial_on_answer(struct peer *peer, struct frame *frame);
void dial_end_attempts(struct peer *peer);
/* Fails the peer, naming what has not answered. */
void dial_on_timeout(struct peer *peer, double seconds);

/* ---- select_btl.c ---- */

/* The peer's hello or welcome has arrived on `peer->link`. Takes over the frame's descriptor. */
void select_btl_begin(struct peer *peer, struct frame *frame);
/* Undoes select_btl_begin and all that followed, for a new dial. */
void select_btl_reset(struct peer *peer);
/* Takes the next step that the results so far allow. Not inside a btl's call. */
void select_btl_advance(struct peer *peer);
void select_btl_on_their_result(struct peer *peer, const struct frame *frame);
/* Fails the peer, naming the btl that it waits for. */
void select_btl_on_timeout(struct peer *peer, double seconds);

/* The next three are safe inside a btl's call. */

/* Whether the btl that is being tried has yet to say if it has connected. */
static inline bool select_btl_awaits_result(const struct peer *peer)
{
    return peer->handshake && peer->handshake->ours == BTL_PENDING;
}

/* The btl has connected (MCAX_OK and NULL), or has declined with this status and message. */
void select_btl_on_own_result(struct peer *peer, mcax_status_t status, const char *error);
/*
 * A packet has come from a peer that is not ready. It may have overtaken the peer's FRAME_BTL_RESULT, and then implies
 * a good one. Returns whether it has made the peer ready.
 */
bool select_btl_on_early_packet(struct peer *peer);

/* ---- fallback.c. These are safe inside a btl's call ---- */

/* A btl has declined on this side ("here") or the other. `reason` need not be terminated within `length`. */
void fallback_note(struct peer *peer, const struct btl *btl, const char *where, const char *reason, size_t length);
/* One of this side's btls cannot run at the peer. */
void fallback_note_absence(struct peer *peer, const struct btl *btl, const struct absence *absence);
/* The peer has become ready. Warns if a better btl has failed, once for each cause. */
void fallback_warn(struct peer *peer);

#endif
