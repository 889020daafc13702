/* The owner's side of one-sided operations. Packet handlers return whether the packet made sense. */
#ifndef CORE_REGION_H
#define CORE_REGION_H

#include "core/peer.h"

struct mcax_region {
    mcax_t *mcax;
    char *base;
    size_t size;
    unsigned access;
    bool is_revoked;
    uint64_t id, secret, newest_segment;
    char *key;
    struct hold *holds;
    struct allocation *allocation; /* NULL for host memory, and once it is revoked */
    mcax_gpu_memory_t gpu;
};

/* One attach by one peer. */
struct hold {
    uint64_t id, remote; /* `remote` is 0 where it only awaits an eviction */
    mcax_region_t *region;
    struct peer *peer;
    bool is_exposed; /* the peer can touch the memory unasked, so only its word or its end lets us drop this */
    void *exposure;
    bool has_failed; /* a staged write. No later put can then be known to be whole */
    struct hold *prev, *next, *peer_prev, *peer_next;
};

/* ---- region.c ---- */

/* NULL when out of memory. */
struct hold *hold_create(struct peer *peer, mcax_region_t *region, uint64_t remote);
void region_on_attach(struct peer *peer, const struct attach_request *request);
void region_on_detach(struct peer *peer, uint64_t hold_id);
/* Drops a lost peer's holds: the exposed ones only once it is gone. */
void holds_abandon(struct peer *peer);
void region_destroy(void *item);

/* ---- loan.c: who may have a GPU allocation open ---- */

/* Returns false when out of memory. */
bool loans_open(mcax_region_t *region);
/* If it is its allocation's last region, each borrower gets a hold on it that lasts until it has closed that. */
void loans_recall(mcax_region_t *region);
/* Forgets those that have no region. */
void loans_expire(mcax_t *mcax, int64_t lent_before);
/* Returns false when out of memory. */
bool loan_record(struct peer *peer, const mcax_gpu_memory_t *memory);
void loan_on_evict(struct peer *peer, const struct eviction *eviction);
/* Closes all that this process has open of a lost peer's. */
void loans_return(struct peer *peer);

/* ---- serve.c ---- */

bool serve_put(struct peer *peer, struct packet packet, const void *data, size_t size);
bool serve_putv(struct peer *peer, struct packet packet, const void *data, size_t size);
bool serve_get(struct peer *peer, struct packet packet, const void *spans, size_t size);
bool serve_atomic(struct peer *peer, struct packet packet, const void *data, size_t size);

#endif
