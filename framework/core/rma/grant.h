/* Grants: the target's records of who has attached each region. */
#ifndef CORE_RMA_GRANT_H
#define CORE_RMA_GRANT_H

#include "core/rma/region.h"

/* One attach by one peer. */
struct grant {
    uint64_t id;
    uint64_t remote; /* the initiator's id for the attach; 0 in a grant that only awaits the answer to a FRAME_EVICT */
    mcax_region_t *region;
    struct peer *peer;
    /*
     * The peer has an rkey, and can touch the memory without asking. Such a grant ends only with the peer's
     * FRAME_DETACH, when the peer is gone, or when it is found dormant. Any other can be dropped at will, since each
     * packet is checked against it.
     */
    bool is_exposed;
    bool has_failed;    /* a staged write has failed. It cannot be traced to one put, so all later puts fail too */
    void *faulted_puts; /* target_guard.c: a tsearch tree of the puts that have met a fault, and are not answered yet */
    struct grant *prev, *next, *peer_prev, *peer_next;
    size_t extents_sent;                             /* in the attach reply */
    struct grant *unanswered_prev, *unanswered_next; /* `unanswered_prev` is NULL once that reply has ended */
    bool is_being_checked;                           /* the reply waits for remap.c */
    bool has_sent_reason;                            /* for host memory that has no rkey; one is enough */

    /* If the peer needs registrations: for each extent so far, a reference or NULL. The reply starts after the last. */
    struct registration **registrations;
    size_t registration_count, settled_count; /* the second is how many of them are known not to be pending */
    struct op *waiter;                        /* NULL unless the reply waits for those */

    size_t exposure_count;
    void *exposures[]; /* the btl's, for those extents that have one */
};

/* NULL when out of memory. */
struct grant *grant_create(struct peer *peer, mcax_region_t *region, uint64_t remote);

/* The grant that a peer's request names, or NULL if it has been revoked. */
static inline struct grant *grant_for_request(const struct peer *peer, uint64_t id)
{
    struct grant *grant = table_find(&rma_of(peer->mcax)->grants, id);
    return grant && grant->peer == peer && !atomic_load_explicit(&grant->region->is_revoked, memory_order_relaxed)
               ? grant
               : NULL;
}

/* Starts the reply to an attach, or the registrations that it needs. It may drop the grant. */
void grant_answer(struct grant *grant);

/* Tells every initiator. grants_revoke must follow. */
void grants_announce_revocation(const mcax_region_t *region);
/* From now on packets for the region are refused, so only the exposed grants stay. */
void grants_revoke(mcax_region_t *region);
/* Drops those grants of a revoked region whose remotes are dormant; see dormancy.h. */
void grants_claim_dormant(mcax_region_t *region);

/* Frame handlers; see dispatch_frame. */
bool grant_on_attach(struct peer *peer, const struct frame *frame);
bool grant_on_detach(struct peer *peer, const struct frame *frame);
bool grants_on_dormancy(struct peer *peer, const struct frame *frame);

/* The peer's link has sent all that was queued, so unfinished replies can go on. */
void grants_on_link_drained(struct peer *peer);

/* The first drops the peer's grants that are not exposed, and the second the rest. */
void grants_on_peer_lost(struct peer *peer);
void grants_on_peer_gone(struct peer *peer);

#endif
