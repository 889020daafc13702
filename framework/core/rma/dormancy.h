/*
 * Dormant remotes. A revocation waits for every initiator that has an rkey, so one that is stopped would hold it up for
 * ever, even if it has not touched the region for hours. So an initiator on the target's machine confirms in advance.
 *
 * The two share an array of words. A remote that has been idle for a while writes the id of its grant into its word,
 * and is then dormant. Whichever side first clears that word, with a compare-and-swap, has won: the initiator may use
 * the remote again, or the target has its confirmation. tests/models/dormancy.pml is the model of this protocol.
 *
 * Inline copies leave no trace, so idleness is found in two ticks of a timer. The first hides the remote's mapping, and
 * it is then dozing. Any use has to take the lock, and wakes it. If it still dozes at the next tick, it goes dormant.
 *
 * GPU memory is left out: an import keeps the allocation from being freed until the initiator has closed it.
 */
#ifndef CORE_RMA_DORMANCY_H
#define CORE_RMA_DORMANCY_H

#include "core/rma/remote.h"

/* ---- The initiator ---- */

/* The remote has been attached. Does nothing for one that cannot go dormant, or need not. */
void dormancy_watch(mcax_remote_t *remote);
/* Makes the remote usable again, or invalidates it if the target has revoked it meanwhile. */
void dormancy_wake(mcax_remote_t *remote);
/* The remote will never be used again. May be repeated. */
void dormancy_forget(mcax_remote_t *remote);

/* ---- The target ---- */

/* Takes the words from a FRAME_DORMANCY. Returns false if that breaks the protocol. */
bool dormancy_map_words(struct peer *peer, const struct frame *frame);
/* Whether the remote of this grant was dormant. If so, it will never touch the region again. */
bool dormancy_claim(struct peer *peer, uint64_t grant);

void dormancy_on_peer_gone(struct peer *peer);

#endif
