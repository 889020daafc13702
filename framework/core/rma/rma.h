/*
 * One-sided operations. docs/architecture.md draws a get and a revocation.
 *
 * The target registers a region (region.c), grants it to peers (grant.c) and serves their packets (target.c,
 * target_run.c). The initiator attaches it as a remote (attach.c, remote.c, dormancy.c). Its calls on one range are in
 * api.c and initiator.c, those on many in batch*.c and run.c, and signals in signal*.c. path.h chooses the path of all.
 *
 * This header has the folder's part of the context and of a peer.
 */
#ifndef CORE_RMA_RMA_H
#define CORE_RMA_RMA_H

#include "core/peer/peer.h"

/* This folder's part of the context. */
struct rma {
    struct table regions, grants, remotes;
    size_t revoked_regions; /* that are not yet deregistered */
    uint64_t secret_seed;   /* each region's secret is a hash of its id with this */

    /* region_name.c */
    struct region_name *names; /* a hash table */
    bool has_warned_of_names;

    /* gpu_importers.c */
    struct gpu_allocation *allocations;  /* a hash table */
    struct gpu_allocation *unregistered; /* those of them with no region, by the time of their latest export */

    /* remap.c */
    struct remap {
        struct region_mappings *attached; /* of the regions that a peer may have attached, in the order of their turn */
        bool is_checking;                 /* the periodic job has yet to finish */
        struct timer timer;
    } remap;

    /* dormancy.c */
    struct dormancy {
        mcax_remote_t *watched; /* those that may go dormant, in the order of their `stamp` */
        uint64_t tick;
        bool is_tick_unfinished;
        struct timer timer;
    } dormancy;

    /* signal_wait.c */
    struct signals {
        struct signal_waiter *waiters;
        struct poller poller; /* active while there are any */
        struct timer timer;
    } signals;
};
DEFINE_PART(rma_of, struct rma, mcax_t, rma);

/* This folder's part of a peer. */
struct peer_rma {
    /* This side as the initiator. */
    mcax_remote_t *remotes;     /* our attaches of its regions */
    size_t gets_in_flight;      /* our PACKET_GETs that it has yet to answer; at most GET_WINDOW */
    struct op *waiting_gets;    /* those with more to send, for which that window has no room */
    size_t runs;                /* of our batches, that are unfinished; at most RUN_WINDOW */
    size_t unsent_runs;         /* those of them that have yet to send their description */
    struct op *waiting_batches; /* for which that window has no room */

    /* This side as the target. */
    struct grant *grants;     /* its attaches of our regions */
    struct grant *unanswered; /* those of them whose attach reply is still being sent, oldest first */
    struct timer reply_timer;
    struct service *served_gets, *served_puts;
    size_t served_runs;
    struct staged_put *staged_puts; /* see target_gpu.h */

    /* dormancy.c: the words for our remotes of its regions, and for its remotes of ours. NULL until they are needed. */
    _Atomic uint64_t *our_words, *their_words;
};
DEFINE_PART(peer_rma, struct peer_rma, struct peer, rma);

/* What the target tells an initiator about a range or a region: REGION_ON_*. */
static inline uint8_t region_gpu_use(const mcax_t *mcax, bool is_gpu)
{
    return !is_gpu ? REGION_ON_HOST : mcax->config.require_direct ? REGION_ON_GPU_DIRECT_ONLY : REGION_ON_GPU;
}

/* Call it after the btls have been added to the pollers. */
void rma_init(mcax_t *mcax, uint64_t secret_seed);
/* Frees the regions and remotes that the application has left. Every peer is gone, but not yet freed. */
void rma_destroy(mcax_t *mcax);

#endif
