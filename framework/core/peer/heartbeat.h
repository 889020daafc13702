/*
 * The deadlines for a peer whose control link is TCP. Each lasts peer_timeout, and leaves out the time for which this
 * process did not run.
 *
 * - The link's: the peer is lost if no frame comes. Both sides send heartbeats, so that some frame always does.
 * - The data's: each heartbeat says how many packets were sent. The peer is lost if some of those are missing here, and
 *   nothing arrives through the btl. The progress thread polls the btls after every heartbeat, and the core takes every
 *   packet at once, so an application that does not receive its messages never causes that.
 * - The teardown's: the link is cut if a connection that is closing waits for data that does not move.
 */
#ifndef CORE_PEER_HEARTBEAT_H
#define CORE_PEER_HEARTBEAT_H

#include "core/peer/peer.h"

/* They run until the link is dropped. */
void heartbeat_start(struct peer *peer, int64_t their_timeout);
/* Returns false if the frame is malformed. */
bool heartbeat_on_frame(struct peer *peer, const struct frame *frame);
/* The peer says that it has sent so many packets in all. */
void heartbeat_expect_packets(struct peer *peer, uint64_t packets_sent);

#endif
