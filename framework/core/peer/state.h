/*
 * A peer's state machine. These functions are its events. peer.h lists the states, and docs/architecture.md draws them.
 * peer_become_ready and the peer_fail functions are safe inside a btl's call.
 */
#ifndef CORE_PEER_STATE_H
#define CORE_PEER_STATE_H

#include "core/peer/peer.h"

/* DIALING to SELECTING. Returns false, and does nothing, if the peer has failed meanwhile. */
bool peer_start_selecting(struct peer *peer);
/* SELECTING back to DIALING, unless it has failed meanwhile. */
void peer_restart_dialing(struct peer *peer);
/* To READY: both sides have connected the same btl. */
void peer_become_ready(struct peer *peer);

/* READY to DRAINING. In later states they let the teardown go on, and before READY the handshake decides. */
void peer_on_close(struct peer *peer, uint64_t packets_sent);
void peer_on_link_down(struct peer *peer);

/*
 * To FAILED, unless it is that far already: the first reason stands. The connects of a peer that was never ready fail
 * with `status`. The operations of any other fail with MCAX_PEER_LOST.
 */
void peer_fail(struct peer *peer, mcax_status_t status, const char *format, ...) MCAX_PRINTF(3, 4)
    __attribute__((cold));
void peer_fail_no_memory(struct peer *peer) __attribute__((cold));
void peer_fail_protocol(struct peer *peer) __attribute__((cold));

/* To CLOSING at once, by this process's choice. The peer is not yet lost. */
void peer_disconnect(struct peer *peer, const char *reason);
/* Does what the present state calls for. This is the `run` of the peer's deferred item, and may free the peer. */
bool peer_advance(struct deferred *deferred);

#endif
