/*
 * Which peers may have one of our GPU allocations imported.
 *
 * Importing is slow, so a peer's rcache keeps the import after it has detached. While it does, the owner's cuMemFree
 * frees nothing. So the owner records who has been given an rkey for each allocation, by a region or by a message. When
 * the allocation's last region is deregistered, it sends each of them a FRAME_EVICT and waits for the answer.
 */
#ifndef CORE_RMA_GPU_IMPORTERS_H
#define CORE_RMA_GPU_IMPORTERS_H

#include "core/rma/grant.h"

/* Counts a new region that peers can attach on the allocation of each GPU range. Returns false when out of memory. */
bool importers_on_register(mcax_region_t *region);
/*
 * Takes the region off its allocations, once. Where it was the last, each importer gets a FRAME_EVICT, and a grant on
 * this region that lasts until the importer has answered. So does each that a message has given any of the region's
 * VMM mappings.
 */
void importers_on_revoke(mcax_region_t *region);

/* Records the peer as an importer of the allocation. Returns false when out of memory. */
bool importers_add(struct peer *peer, const mcax_gpu_memory_t *memory);
/* Forgets the allocations that have no region and were last exported before that time. */
void importers_expire(mcax_t *mcax, int64_t exported_before);

/* Frame handlers; see dispatch_frame. The first two are the importer's side. */
bool importer_on_evict(struct peer *peer, const struct frame *frame);
bool importer_on_evict_all(struct peer *peer, const struct frame *frame);
bool importers_on_evicted(struct peer *peer, const struct frame *frame);

#endif
