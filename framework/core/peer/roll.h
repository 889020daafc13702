/* A roll names several peers in one message: the first few, and how many more there are. It needs the lock. */
#ifndef CORE_PEER_ROLL_H
#define CORE_PEER_ROLL_H

#include "core/peer/peer.h"

enum { MAX_NAMED_PEERS = 3 };

struct roll {
    uint64_t serial; /* marks the peers that are on it, so only the context's newest roll can be added to */
    size_t count;
    mcax_peer_t first; /* MCAX_ANY_PEER while it is empty */
    char text[MAX_NAMED_PEERS * (sizeof(struct peer_name) + sizeof " and ")];
};

void roll_begin(struct roll *roll, mcax_t *mcax);
/* Does nothing for a peer that is on it already. */
void roll_add(struct roll *roll, struct peer *peer);
/* The start of a sentence: "a peer (NAME) has" or "2 peers (NAME and NAME) have". */
struct roll_subject {
    char text[sizeof((struct roll *)0)->text + 80];
};
struct roll_subject roll_subject(const struct roll *roll);

#endif
