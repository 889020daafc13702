/* Walking the mappings of VMM memory, and comparing them with those that regions were registered with. */
#include "core/mem/gpu_mappings.h"

#include "core/dispatch.h"
#include "core/mem/gpu.h"
#include "core/mem/known_memory.h"
#include "core/progress/call.h"

#include <stdlib.h>

/* The bytes from `start` to `end` are in the mapping `id`, or in none if that is 0. */
static void revoke_stale_regions(mcax_t *mcax, uintptr_t start, uintptr_t end, uint64_t id)
{
    if (!known_memory_find_stale(mcax, start, end, id))
        return;
    struct thread *thread = progress_enter(mcax);
    for (struct gpu_mappings *stale; (stale = known_memory_find_stale(mcax, start, end, id));)
        dispatch_mapping_changed(stale, start);
    progress_leave(mcax, thread, MCAX_OK);
}

/* Finds the mapping of the byte at `at`, for a buffer that ends at `end`. */
static mcax_status_t ask_driver(const mcax_t *mcax, mcax_gpu_queue_t *queue, uintptr_t at, uintptr_t end,
                                mcax_gpu_memory_t *mapping)
{
    mca_error_divert();
    const mcax_status_t status =
        mca_error_return(gpu_ops(mcax)->find_mapping(gpu_module(mcax), queue, (void *)at, mapping));
    if (status == MCAX_OK)
        revoke_stale_regions((mcax_t *)mcax, at, smaller(end, (uintptr_t)mapping->base + mapping->size), mapping->id);
    if (status != MCAX_INVALID)
        return status;
    struct reason hole;
    reason_set(&hole, "%s", mcax_last_error());
    revoke_stale_regions((mcax_t *)mcax, at, at + 1, 0);
    return mcax_fail(status, "%s", hole.text);
}

mcax_status_t gpu_mappings_add(struct gpu_mappings *set, const mcax_gpu_memory_t *memory)
{
    struct gpu_mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return mcax_fail_errno("cannot list the mappings of a GPU buffer");
    const uintptr_t start = (uintptr_t)memory->base;
    *mapping = (struct gpu_mapping){{.start = start, .end = start + memory->size}, *memory, .next = set->list};
    range_tree_insert(&set->tree, &mapping->node);
    set->list = mapping;
    set->count++;
    return MCAX_OK;
}

/* A mapping that was found for another queue is asked about again, since this queue's GPU may have no access to it. */
static mcax_status_t find_or_add(const mcax_t *mcax, struct gpu_mappings *set, mcax_gpu_queue_t *queue, uintptr_t at,
                                 uintptr_t end, mcax_gpu_memory_t *mapping)
{
    const struct gpu_mapping *known = gpu_mappings_find(set, at);
    if (known && known->memory.queue == queue) {
        *mapping = known->memory;
        return MCAX_OK;
    }
    const mcax_status_t status = ask_driver(mcax, queue, at, end, mapping);
    return status == MCAX_OK && !known ? gpu_mappings_add(set, mapping) : status;
}

mcax_status_t gpu_mappings_cover(const mcax_t *mcax, struct gpu_mappings *set, const char *data, size_t size,
                                 mcax_gpu_memory_t *memory)
{
    mcax_gpu_memory_t run = {.queue = memory->queue, .device = memory->device};
    const uintptr_t end = (uintptr_t)data + size;
    for (uintptr_t at = (uintptr_t)data; at < end; at = (uintptr_t)run.base + run.size) {
        mcax_gpu_memory_t mapping;
        const mcax_status_t status = find_or_add(mcax, set, run.queue, at, end, &mapping);
        if (status != MCAX_OK)
            return status;
        run.base = run.base ? run.base : mapping.base;
        run.size = (size_t)(mapping.base + mapping.size - run.base);
        run.id += mapping.id;
        run.unshareable = run.unshareable ? run.unshareable : mapping.unshareable;
    }
    run.id |= MCAX_GPU_ID_VMM;
    *memory = run;
    return MCAX_OK;
}

void gpu_mappings_clear(struct gpu_mappings *set)
{
    struct gpu_mapping *mapping, *next;
    LL_FOREACH_SAFE(set->list, mapping, next)
        free(mapping);
    *set = (struct gpu_mappings){0};
}

static bool is_any(const struct range_node *node, const void *arg)
{
    (void)node, (void)arg;
    return true;
}

bool gpu_mappings_overlap(const struct gpu_mappings *set, mcax_range_t range)
{
    const uintptr_t start = (uintptr_t)range.memory;
    return range_tree_search(set->tree, start, start + range.size, is_any, NULL) != NULL;
}

mcax_status_t gpu_mapping_check(const mcax_t *mcax, const struct gpu_mapping *mapping, bool *has_changed)
{
    uint64_t id = 0;
    mca_error_divert();
    const mcax_status_t status =
        mca_error_return(gpu_ops(mcax)->identify_mapping(gpu_module(mcax), mapping->memory.base, &id));
    *has_changed = status == MCAX_OK && id != mapping->memory.id;
    return status;
}

/* `classify` gives MCAX_INVALID if a reservation with nothing mapped has taken the allocation's place. */
mcax_status_t gpu_allocation_check(const mcax_t *mcax, const struct gpu_mapping *allocation, bool *has_changed)
{
    mcax_gpu_memory_t now = {0};
    mca_error_divert();
    const mcax_status_t status =
        mca_error_return(gpu_ops(mcax)->classify(gpu_module(mcax), allocation->memory.base, &now));
    *has_changed = status == MCAX_INVALID || (status == MCAX_OK && (!now.queue || now.id != allocation->memory.id));
    return *has_changed ? MCAX_OK : status;
}
