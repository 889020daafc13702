/* The target's side: regions, and the grants by which it knows who has attached each. */
#ifndef CORE_RMA_REGION_H
#define CORE_RMA_REGION_H

#include "core/mem/known_memory.h"
#include "core/rma/rma.h"

struct mcax_region {
    mcax_t *mcax;
    char *base;
    size_t size;
    unsigned access;
    bool is_revoked; /* mcax_deregister has been called */
    uint64_t id, secret;
    uint64_t newest_segment; /* of the heap, at registration; see heap_count_region */
    char *key;
    struct grant *grants;
    mcax_gpu_memory_t gpu;             /* `queue` is NULL for host memory */
    struct gpu_allocation *allocation; /* NULL for host memory, and once it is revoked */
    struct known_range known;          /* until it is revoked */
};

/* The target's record of one attach by one peer. A region is freed only when it has no grant left. */
struct grant {
    uint64_t id;
    uint64_t remote; /* the initiator's id for the attach; 0 in a grant that only awaits the answer to a FRAME_EVICT */
    mcax_region_t *region;
    struct peer *peer;
    /*
     * The peer has an rkey, and can touch the memory without asking. Such a grant ends only with the peer's
     * FRAME_DETACH, or when the peer is gone. Any other can be dropped at will, since each packet is checked against
     * it.
     */
    bool is_exposed;
    void *exposure;
    bool has_failed; /* a staged write has failed. It cannot be traced to one put, so all later puts fail too */
    struct grant *prev, *next, *peer_prev, *peer_next;
};

/* NULL when out of memory. */
struct grant *grant_create(struct peer *peer, mcax_region_t *region, uint64_t remote);
/* For table_destroy too. */
void region_destroy(void *item);

/* Frame handlers; see dispatch_frame. */
bool region_on_attach(struct peer *peer, const struct frame *frame);
bool region_on_detach(struct peer *peer, const struct frame *frame);

/* The first drops the peer's grants that are not exposed, and the second the rest. */
void grants_on_peer_lost(struct peer *peer);
void grants_on_peer_gone(struct peer *peer);

#endif
