/*
 * The mappings of VMM memory; see MCAX_GPU_ID_VMM. The core finds every mapping that a buffer or a range touches, so no
 * copy that it submits meets a hole. A region keeps the set that it was registered with, and a later difference from
 * that set shows that the application has unmapped or replaced the memory; rma/remap.h says what happens then.
 */
#ifndef CORE_MEM_GPU_MAPPINGS_H
#define CORE_MEM_GPU_MAPPINGS_H

#include "core/mem/mem.h"

struct gpu_mapping {
    struct range_node node;
    mcax_gpu_memory_t memory;
    struct gpu_mapping *next;
    _Atomic uint64_t checked_in; /* the latest call that found it unchanged; see remap_check_batch */
};

/* It starts as zeroes. Once it is complete, any thread may read it. */
struct gpu_mappings {
    struct range_node *tree;
    struct gpu_mapping *list;
    size_t count;
};

/*
 * Adds the mappings of these bytes to the set, and narrows *memory, which describes VMM memory that contains the first
 * byte, to their run. Call it without the lock: it revokes any region that knows other mappings for the bytes.
 */
mcax_status_t gpu_mappings_cover(const mcax_t *mcax, struct gpu_mappings *set, const char *data, size_t size,
                                 mcax_gpu_memory_t *memory);
/* Adds one mapping, or one whole allocation of other GPU memory, without asking the driver. */
mcax_status_t gpu_mappings_add(struct gpu_mappings *set, const mcax_gpu_memory_t *memory);
void gpu_mappings_clear(struct gpu_mappings *set);

/* NULL if the set has no mapping at this address. */
static inline struct gpu_mapping *gpu_mappings_find(const struct gpu_mappings *set, uintptr_t address)
{
    struct range_node *node = range_tree_find(set->tree, address, address + 1);
    return node ? container_of(node, struct gpu_mapping, node) : NULL;
}

bool gpu_mappings_overlap(const struct gpu_mappings *set, mcax_range_t range);

/* Asks the driver whether the mapping is gone or replaced. Call it without the lock. */
mcax_status_t gpu_mapping_check(const mcax_t *mcax, const struct gpu_mapping *mapping, bool *has_changed);
/* The same for a whole allocation, which is gone once it has been freed. */
mcax_status_t gpu_allocation_check(const mcax_t *mcax, const struct gpu_mapping *allocation, bool *has_changed);

#endif
