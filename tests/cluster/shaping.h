/* Shapes the network of cluster.h: caps on links and on flows, and MPTCP over two links. */
#ifndef CLUSTER_SHAPING_H
#define CLUSTER_SHAPING_H

#include "cluster.h"

/* These two limit what this side sends, in megabits per second: on a whole link, or on each TCP connection of it. */
void cap_link(const struct side *side, unsigned link, unsigned rate);
void cap_each_flow(const struct side *side, unsigned link, unsigned rate);
/* The bytes that this side's interface on that link has received and sent. */
uint64_t bytes_on_link(const struct side *side, unsigned link);

/*
 * For a BARE case; both sides call it. It creates `links` links that are capped at `rate` in each direction, starts a
 * far peer, and connects with link_multipath. The lead dials on link 0, and the kernel adds a subflow on each other
 * one.
 */
void connect_with_multipath(struct side *side, unsigned links, unsigned rate);

#endif
