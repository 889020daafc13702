/*
 * Noticing that VMM memory has been unmapped or replaced under a region. Peers that have imported the region, and a
 * network adapter that has registered it, would go on using the old physical memory with no error. So such a region is
 * revoked, and both sides are told why. Its mappings are compared with the driver's, always without the lock:
 *   - all of them, in a job, before each attach is answered;
 *   - those that a buffer or a batch touches, in the calling thread;
 *   - a bounded number in a job each second, while any peer has the region attached.
 * Other GPU memory that peers can import goes stale in the same way when it is freed. Only the check before an attach
 * looks for that, so that a call on such a region needs no query.
 */
#ifndef CORE_RMA_REMAP_H
#define CORE_RMA_REMAP_H

#include "core/mem/gpu_mappings.h"
#include "core/rma/grant.h"
#include "core/rma/pattern.h"

/* What a region has if any of its memory is checked. Jobs refer to it, so it can outlive the region. */
struct region_mappings {
    struct gpu_mappings set;             /* of its VMM memory */
    struct gpu_mappings allocations;     /* of its other GPU memory that peers can import */
    mcax_region_t *region;               /* NULL once that is freed */
    size_t references;                   /* by the region and by jobs */
    const struct gpu_mapping *cursor;    /* the next for the periodic job, which alone uses this field */
    _Atomic uint64_t checked_in;         /* as in each mapping, but for all of them */
    struct region_mappings *prev, *next; /* in the context's `attached` list; `prev` is NULL otherwise */
};

static inline bool region_has_vmm(const mcax_region_t *region)
{
    return region->mappings && region->mappings->set.count > 0;
}

/*
 * For a region that is being created, without the lock: records the GPU memory of one of its ranges. For VMM memory it
 * does gpu_mappings_cover.
 */
mcax_status_t remap_add_range(mcax_region_t *region, mcax_range_t range, mcax_gpu_memory_t *memory);
/* The region is about to be freed. It needs the lock only if the region has been registered. */
void remap_forget(mcax_region_t *region);

/* Returns whether it has started a check, after which grant_answer is called unless the grant has been dropped. */
bool remap_check_for_attach(struct grant *grant);
/*
 * Without the lock: checks the mappings that a batch, which is within bounds, touches in its local region. `pieces`
 * counts those of its call so far. *call starts as 0 and then numbers the call, so that it checks no mapping twice.
 */
mcax_status_t remap_check_batch(mcax_region_t *region, const struct pattern *pattern, uint64_t pieces, uint64_t *call);
mcax_status_t remap_fail_local(void);

/* Revokes the region that has this set, since the mapping at `address` has changed. */
void remap_revoke(struct gpu_mappings *set, uintptr_t address);
/* A frame handler; see dispatch_frame. */
bool remap_on_notice(struct peer *peer, const struct frame *frame);

#endif
