/*
 * Simulates several machines for the cluster tests. Each is a network namespace, connected by veth pairs to bridges in
 * the namespace of the lead, the process that runs a case. The harness is that of `mcax verify`.
 */
#ifndef CLUSTER_H
#define CLUSTER_H

#include "verify/harness.h"

enum { TAG = 1 };

/*
 * The lead of a BARE case calls this first. It enters a new network namespace and creates `links` subnets, each a
 * bridge with the lead's interface nearN on it. Subnet N is 10.77.N.0/24 and fd77:N::/64.
 */
void create_network(unsigned links);
/* Starts a peer in a namespace of its own, with an interface farN on each of `links` subnets from `first_link` on. */
struct side start_far_peer(const struct side *lead, unsigned number, unsigned first_link, unsigned links);
/* A peer from start_far_peer calls this first, to enter its namespace and bring up its interfaces. */
void enter_far_namespace(struct side *side);
/* Runs a shell command in this process's network namespace. It must succeed. */
void run_shell(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Like open_context, but it leaves link_interfaces at its default. */
void open_with_defaults(struct side *side, const char *setting);
/* Both sides call this. It connects them, and checks that they have chosen this btl, not the configuration's. */
void connect_expecting(struct side *side, const char *transport);

#endif
