/* Getting a peer for an address, for mcax_connect and mcax_attach. */
#ifndef CORE_PEER_CONNECT_H
#define CORE_PEER_CONNECT_H

#include "core/peer/peer.h"

/*
 * Finds the peer at `address`, or creates it and begins to dial. It need not be ready yet. After a failure *peer is
 * NULL, unless the dial has failed at once; that peer is lost before the lock is released.
 */
mcax_status_t connect_find_or_dial(mcax_t *mcax, const struct address *address, struct peer **peer);
/* Has `resume` called once the operation's peer is ready. If the peer is lost instead, the operation is abandoned. */
void connect_await_ready(struct op *op, op_fn *resume);
/* Cancels such an operation, and gives up the dial if no other operation waits for it. */
void connect_cancel(struct op *op);

#endif
