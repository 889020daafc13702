/* This process's TCP connections as the kernel sees them, so that a case can count them, weigh them and reset one. */
#ifndef CLUSTER_CONNECTIONS_H
#define CLUSTER_CONNECTIONS_H

#include "verify/harness.h"

struct connection {
    unsigned own_port, other_port;
    uint64_t bytes;  /* received, or sent and acknowledged */
    uint64_t memory; /* the bytes of kernel memory that its buffers hold or have reserved */
    uint64_t received;
};

/* Whether one direction has carried nothing, or only the few bytes with which UCX accepts a connection. */
static inline bool is_one_way(const struct connection *connection)
{
    return connection->received < 32 || connection->bytes - connection->received < 32;
}

/* Fills `list` with up to `capacity` of the connections over IP, and returns how many there are in all. */
size_t list_connections(struct connection *list, size_t capacity);
/*
 * Aborts one end of a connection, which sends a reset to the other. `far_peer` is 0 for this process's end, or the pid
 * of the process that has the other end.
 */
void reset_connection(const struct connection *connection, pid_t far_peer);

#endif
