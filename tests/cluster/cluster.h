/* Machines for the cases: network namespaces of their own, joined to the lead's by veth. */
#ifndef CLUSTER_H
#define CLUSTER_H

#include "verify/harness.h"

enum { TAG = 1 };

/* In the lead of a BARE case, first: a network with `links` bridges, and a veth on each. Link N is 10.77.N.0/24 and
 * fd77:N::/64. */
void found_network(unsigned links);
/* Starts a peer, and gives it those links, from `first_link` on. */
struct side start_far_peer(const struct side *lead, unsigned number, unsigned first_link, unsigned links);
/* In that peer, first. */
void move_far_away(struct side *side);
/* Runs a shell command in this process's network. */
void command(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Both sides: opens with nothing but `setting`, and connects the lead to a peer that is started. */
void open_untuned(struct side *side, const char *setting);
void connect_by(struct side *side, const char *transport);

#endif
