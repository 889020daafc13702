/*
 * One-sided operations. The target registers a region (region.c) and serves packets for it (target.c). The initiator
 * attaches it as a remote (remote.c), and puts, gets and applies atomics (api.c, initiator.c) on the path that path.h
 * chooses. docs/architecture.md draws a get and a revocation.
 *
 * This header has the folder's part of the context and of a peer.
 */
#ifndef CORE_RMA_RMA_H
#define CORE_RMA_RMA_H

#include "core/peer/peer.h"

/* This folder's part of the context. */
struct rma {
    struct table regions, grants, remotes;
    uint64_t secret_seed; /* each region's secret is a hash of its id with this */

    /* gpu_importers.c */
    struct gpu_allocation *allocations;  /* a hash table */
    struct gpu_allocation *unregistered; /* those of them with no region, by the time of their latest export */
};
DEFINE_PART(rma_of, struct rma, mcax_t, rma);

/* This folder's part of a peer. */
struct peer_rma {
    struct grant *grants;    /* its attaches of our regions */
    mcax_remote_t *remotes;  /* our attaches of its regions */
    size_t gets_in_flight;   /* our PACKET_GETs that it has yet to answer; at most GET_WINDOW */
    struct op *waiting_gets; /* those with more to send, for which that window has no room */
};
DEFINE_PART(peer_rma, struct peer_rma, struct peer, rma);

void rma_init(mcax_t *mcax, uint64_t secret_seed);
/* Frees the regions and remotes that the application has left. Every peer is gone, but not yet freed. */
void rma_destroy(mcax_t *mcax);

#endif
