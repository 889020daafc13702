/*
 * The end of a connection. The application loses the peer at once, but memory that the peer can reach directly must
 * stay valid until the peer has quiesced: until it provably touches that memory no more. Its CLOSE proves that. A
 * hang-up does not, since a process can lose its socket and go on copying; its life token (link/life.h) must end too.
 */
#ifndef CORE_PEER_TEARDOWN_H
#define CORE_PEER_TEARDOWN_H

#include "core/peer/peer.h"

/* Steps of the state machine in state.c. None is safe inside a btl's call. */

/* Receives packets that have already arrived from the peer, in a bounded time. Returns whether more may be left. */
bool teardown_drain(struct peer *peer);
/* If only a life token is in the way, this also sets a timer to schedule the peer again. */
bool teardown_is_peer_quiesced(struct peer *peer);
/* Promises the peer that this process will not touch its memory again. */
void teardown_send_close(struct peer *peer);
/* Closes the btl's endpoint, and returns whether that is done. If not, it sets a timer to schedule the peer again. */
bool teardown_close_endpoint(struct peer *peer);
/* Frees the endpoint and the link, and drops the peer's own reference. */
void teardown_finish(struct peer *peer);

/* For mcax_shutdown. The first stops listening and disconnects every peer. The second waits until all are gone. */
void teardown_begin_all(mcax_t *mcax);
mcax_status_t teardown_await_all(mcax_t *mcax, struct thread *thread, int64_t deadline);

#endif
