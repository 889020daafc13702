/*
 * Orphans are the unexpected messages of peers that are gone. They can still be received. But a server may never ask
 * for them, so their memory is bounded by leftover_budget.
 */
#ifndef CORE_MSG_ORPHANS_H
#define CORE_MSG_ORPHANS_H

#include "core/msg/match.h"

/* Charges the peer's messages to the budget, and drops those of other peers until it is kept again. */
void orphans_on_peer_gone(struct peer *peer);
/* One of the peer's orphans is leaving its queue. */
void orphans_on_dequeue(struct peer *peer, const struct unexpected *message);

#endif
