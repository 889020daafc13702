/* The target's side: a region, and what keeps it from being deregistered. */
#ifndef CORE_RMA_REGION_H
#define CORE_RMA_REGION_H

#include "core/mem/host_kind.h"
#include "core/mem/known_memory.h"
#include "core/mem/registration_cache.h"
#include "core/rma/layout.h"
#include "core/rma/rma.h"

/* What a region keeps for each of its extents. */
struct region_range {
    mcax_gpu_memory_t gpu;             /* `queue` is NULL for host memory */
    struct gpu_allocation *allocation; /* NULL for host memory, for a region with no rights, and once it is revoked */
    struct known_range known;          /* until it is revoked */
    struct registrable registrable;    /* likewise */
    enum host_kind kind;               /* HOST_ORDINARY for GPU memory too, and in a region with no rights */
};

struct mcax_region {
    /* These are constant, and may be read without the lock. */
    mcax_t *mcax;
    struct layout layout;
    struct region_shape shape;
    uint64_t id, secret;
    char *key;
    struct region_mappings *mappings; /* NULL unless it has memory that remap.c checks */

    atomic_bool is_revoked;    /* it is set under the lock */
    atomic_bool is_remapped;   /* likewise, before that, if remap.c revokes it */
    uint64_t newest_segment;   /* of the heap, at registration; see heap_count_region */
    struct region_name *names; /* until it is revoked */

    /* It is freed only when it has no grants, holds or registrations. */
    struct grant *grants;
    size_t holds; /* by operations that use it as their local side, by staging and by mcax_wait_signal */
    struct registration_owner owner;
    struct op *revocations; /* each mcax_revoke that waits for that */
    int64_t grace_end;      /* 0 until an mcax_deregister has found only registrations left */
    int64_t revoked_at;     /* by the coarse clock */
    bool is_overdue;        /* its revocation has been logged for warn_after */

    struct region_range ranges[]; /* in the order of the layout's extents */
};

/* For table_destroy too. */
void region_destroy(void *item);

/* Ends the peers' access. May be repeated, and then looks again for initiators that have gone dormant. */
void region_revoke(mcax_region_t *region);
/* Ends the waits of mcax_deregister and mcax_revoke if nothing is left to wait for. Safe inside a btl's call. */
void region_check_released(mcax_region_t *region);

/* What its revocation waits for, in words. NULL if it is not revoked, or nothing is left. */
const char *region_revocation_awaits(const mcax_region_t *region);

/* These two accept NULL. */
static inline void region_hold(mcax_region_t *region)
{
    if (region)
        region->holds++;
}

static inline void region_release(mcax_region_t *region)
{
    if (region && --region->holds == 0)
        region_check_released(region);
}

#endif
