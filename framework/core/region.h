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
};

/* One attach by one peer. */
struct hold {
    uint64_t id, remote;
    mcax_region_t *region;
    struct peer *peer;
    bool is_exposed; /* the peer can touch the memory unasked, so only its word or its end lets us drop this */
    void *exposure;
    struct hold *prev, *next, *peer_prev, *peer_next;
};

/* ---- region.c ---- */

void region_on_attach(struct peer *peer, const struct attach_request *request);
void region_on_detach(struct peer *peer, uint64_t hold_id);
/* Drops a lost peer's holds: the exposed ones only once it is gone. */
void holds_abandon(struct peer *peer);
void region_destroy(void *item);

/* ---- serve.c ---- */

bool serve_put(struct peer *peer, struct packet packet, const void *data, size_t size);
bool serve_putv(struct peer *peer, struct packet packet, const void *data, size_t size);
bool serve_get(struct peer *peer, struct packet packet, const void *spans, size_t size);
bool serve_atomic(struct peer *peer, struct packet packet, const void *data, size_t size);

#endif
