/* What the two halves of a handshake share: greeting.c brings a link up, and handshake.c chooses the btl. */
#ifndef CORE_HANDSHAKE_H
#define CORE_HANDSHAKE_H

#include "core/peer.h"

enum { MAX_SENTENCE = 400, MAX_REPORT = 2000 };
enum verdict { UNKNOWN, GOOD, BAD };

struct handshake {
    struct address address; /* where we dial; known once a call here has asked for the peer */
    struct timer deadline;
    struct op *waiting;

    struct attempt { /* over TCP, one for each host, until the first is welcomed */
        struct peer *peer;
        struct link *link;
    } attempts[MAX_HOSTS];
    bool was_hung_up_on; /* in this round of attempts */

    struct candidate {
        struct btl *btl;
        int64_t priority;
    } candidates[MAX_BTLS];
    size_t candidate_count;
    bool is_accepted;    /* the link is the other side's dial */
    bool has_begun;      /* the attempt on the candidate at the peer's `btl_rank` */
    bool lacks_resource; /* a btl declined here for want of memory or descriptors */
    enum verdict ours, theirs;
    char report[MAX_REPORT]; /* why each btl was not chosen */
};

/* NULL when out of memory. */
struct peer *handshake_begin(mcax_t *mcax, uint64_t context);
void handshake_report(struct peer *peer, const char *name, const char *where, const char *reason, size_t length);
/* Follows a hello or a welcome on the peer's link. */
void handshake_choose(struct peer *peer, struct frame *frame);

/* Takes a peer. */
loop_fn greeting_dial;
/* Returns whether the frame made sense. */
bool greeting_hear(struct peer *peer, struct frame *frame);
void greeting_end_attempts(struct peer *peer);

#endif
