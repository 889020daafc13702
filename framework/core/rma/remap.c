/* The checks of a region's mappings, and the revocation that follows a change. */
#include "core/rma/remap.h"

#include "core/mem/gpu.h"
#include "core/peer/control.h"
#include "core/progress/call.h"
#include "core/progress/job.h"
#include "core/rma/remote.h"

#include <stdlib.h>

#define REMEDY "deregister a region before its memory is freed or, as by vLLM's sleep, unmapped; then register it again"

/* The most that one periodic check looks at. A change to a whole pool shows in any of its mappings. */
enum { REGIONS_PER_CHECK = 256, MAPPINGS_PER_CHECK = 4096 };
#define CHECK_INTERVAL SECOND

static struct remap *remap_of(const mcax_t *mcax)
{
    return &rma_of(mcax)->remap;
}

/* ---- A region's set ---- */

mcax_status_t remap_add_range(mcax_region_t *region, mcax_range_t range, mcax_gpu_memory_t *memory)
{
    const bool is_vmm = mcax_gpu_is_vmm(gpu_ops(region->mcax), memory);
    if (!is_vmm && (memory->unshareable || region->shape.access == 0))
        return MCAX_OK;
    if (!region->mappings) {
        region->mappings = malloc(sizeof *region->mappings);
        if (!region->mappings)
            return mcax_fail_errno("cannot list the mappings of a region");
        *region->mappings = (struct region_mappings){.region = region, .references = 1};
    }
    if (is_vmm)
        return gpu_mappings_cover(region->mcax, &region->mappings->set, range.memory, range.size, memory);
    struct gpu_mappings *allocations = &region->mappings->allocations;
    return gpu_mappings_find(allocations, (uintptr_t)range.memory) ? MCAX_OK : gpu_mappings_add(allocations, memory);
}

static void release_mappings(struct region_mappings *mappings)
{
    if (--mappings->references > 0)
        return;
    gpu_mappings_clear(&mappings->set);
    gpu_mappings_clear(&mappings->allocations);
    free(mappings);
}

static void unlist_mappings(mcax_t *mcax, struct region_mappings *mappings)
{
    if (mappings->prev)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(remap_of(mcax)->attached, mappings);
    mappings->prev = NULL;
}

void remap_forget(mcax_region_t *region)
{
    if (!region->mappings)
        return;
    unlist_mappings(region->mcax, region->mappings);
    region->mappings->region = NULL;
    release_mappings(region->mappings);
}

/* ---- After a change ---- */

void remap_revoke(struct gpu_mappings *set, uintptr_t address)
{
    mcax_region_t *region = container_of(set, struct region_mappings, set)->region;
    if (!region || region->is_revoked)
        return;
    mcax_log(region->mcax->instance, MCAX_LOG_WARNING,
             "a region is revoked, because its GPU memory at %p has been freed, unmapped or replaced; " REMEDY,
             (void *)address);
    context_count(region->mcax, COUNT_REMAPPED_REGIONS, 1);
    region->is_remapped = true;
    for (const struct grant *grant = region->grants; grant; grant = grant->next)
        if (grant->remote != 0 && !peer_is_lost(grant->peer))
            control_send(grant->peer, FRAME_REMAPPED, &grant->remote, sizeof grant->remote);
    region_revoke(region);
}

mcax_status_t remap_fail_local(void)
{
    return mcax_fail(MCAX_INVALID, "the local region's GPU memory has been freed, unmapped or replaced; " REMEDY);
}

/* The remote may be unknown, as for a FRAME_REVOKE. */
bool remap_on_notice(struct peer *peer, const struct frame *frame)
{
    static const char error[] = "the region is revoked, because its owner has freed, unmapped or replaced its GPU "
                                "memory; the owner must " REMEDY;
    uint64_t id;
    if (!frame_read_word(frame, &id))
        return false;
    mcax_remote_t *remote = table_find(&rma_of(peer->mcax)->remotes, id);
    if (!remote || remote->peer != peer || remote->status != MCAX_OK)
        return true;
    mcax_log(peer->mcax->instance, MCAX_LOG_WARNING, "%s: %s", peer_name(peer).text, error);
    remote->error = strdup(error);
    remote_invalidate(remote, MCAX_REVOKED);
    return true;
}

/* ---- Checks in jobs ---- */

struct check {
    mcax_job_t job;
    mcax_t *mcax;
    uint64_t grant; /* whose attach waits for this check; 0 in a periodic one */
    size_t count;
    struct checked_region {
        struct region_mappings *mappings; /* holds a reference */
        const struct gpu_mapping *changed;
    } regions[];
};

/* Goes round the set from *cursor. A mapping that the driver fails to identify is left for the next check. */
static const struct gpu_mapping *find_change(const mcax_t *mcax, const struct gpu_mappings *set,
                                             const struct gpu_mapping **cursor, size_t most)
{
    for (size_t left = smaller(most, set->count); left > 0; left--) {
        const struct gpu_mapping *mapping = *cursor ? *cursor : set->list;
        bool has_changed;
        *cursor = mapping->next;
        if (gpu_mapping_check(mcax, mapping, &has_changed) == MCAX_OK && has_changed)
            return mapping;
    }
    return NULL;
}

/* An allocation that the driver fails to describe counts as unchanged. */
static const struct gpu_mapping *find_any_change(const mcax_t *mcax, const struct region_mappings *mappings)
{
    for (const struct gpu_mapping *allocation = mappings->allocations.list; allocation; allocation = allocation->next) {
        bool has_changed;
        if (gpu_allocation_check(mcax, allocation, &has_changed) == MCAX_OK && has_changed)
            return allocation;
    }
    return find_change(mcax, &mappings->set, &(const struct gpu_mapping *){NULL}, mappings->set.count);
}

static void run_check(mcax_job_t *job)
{
    struct check *check = container_of(job, struct check, job);
    for (struct checked_region *each = check->regions; each < check->regions + check->count; each++) {
        const struct gpu_mappings *set = &each->mappings->set;
        each->changed = check->grant != 0
                            ? find_any_change(check->mcax, each->mappings)
                            : find_change(check->mcax, set, &each->mappings->cursor, MAPPINGS_PER_CHECK / check->count);
    }
}

static void schedule_periodic_check(mcax_t *mcax);

static void finish_check(mcax_job_t *job)
{
    struct check *check = container_of(job, struct check, job);
    mcax_t *mcax = check->mcax;
    for (const struct checked_region *each = check->regions; each < check->regions + check->count; each++) {
        if (each->changed)
            remap_revoke(&each->mappings->set, each->changed->node.start);
        release_mappings(each->mappings);
    }
    struct grant *grant = check->grant != 0 ? table_find(&rma_of(mcax)->grants, check->grant) : NULL;
    if (grant)
        grant_answer(grant);
    if (check->grant == 0)
        remap_of(mcax)->is_checking = false;
    schedule_periodic_check(mcax);
    free(check);
}

/* NULL when out of memory. */
static struct check *create_check(mcax_t *mcax, uint64_t grant, size_t room)
{
    struct check *check = malloc(sizeof *check + room * sizeof *check->regions);
    if (check)
        *check = (struct check){{.run = run_check, .finish = finish_check}, mcax, grant, .count = 0};
    return check;
}

/* Frees the check if it is empty or cannot start. */
static bool start_check(struct check *check)
{
    if (!check || check->count == 0 || job_submit_for_gpu(check->mcax, &check->job) != MCAX_OK) {
        free(check);
        return false;
    }
    for (size_t i = 0; i < check->count; i++)
        check->regions[i].mappings->references++;
    return true;
}

/* Takes regions from the front of the list, and puts those that a peer still has attached at its end. */
static void start_periodic_check(void *mcax)
{
    struct remap *remap = remap_of(mcax);
    if (((mcax_t *)mcax)->is_closing)
        return;
    struct check *check = create_check(mcax, 0, REGIONS_PER_CHECK);
    for (size_t i = 0; check && remap->attached && i < REGIONS_PER_CHECK; i++) {
        struct region_mappings *mappings = remap->attached;
        if (check->count > 0 && mappings == check->regions->mappings)
            break;
        unlist_mappings(mcax, mappings);
        if (mappings->region->grants && !mappings->region->is_revoked) {
            /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the list is intact */
            DL_APPEND(remap->attached, mappings);
            check->regions[check->count++] = (struct checked_region){mappings, NULL};
        }
    }
    remap->is_checking = start_check(check);
    schedule_periodic_check(mcax);
}

static void schedule_periodic_check(mcax_t *mcax)
{
    struct remap *remap = remap_of(mcax);
    if (!remap->attached || remap->is_checking || remap->timer.when != 0)
        return;
    remap->timer = (struct timer){.fire = start_periodic_check, .arg = mcax};
    timer_set(progress_loop(mcax), &remap->timer, CHECK_INTERVAL);
}

/* If no job can start, the attach goes on unchecked. An import then still compares the mappings' ids with the run's. */
bool remap_check_for_attach(struct grant *grant)
{
    mcax_t *mcax = grant->region->mcax;
    struct region_mappings *mappings = grant->region->mappings;
    if (!mappings)
        return false;
    if (!mappings->prev && region_has_vmm(grant->region))
        DL_APPEND(remap_of(mcax)->attached, mappings);
    schedule_periodic_check(mcax);
    struct check *check = create_check(mcax, grant->id, 1);
    if (check)
        check->regions[check->count++] = (struct checked_region){mappings, NULL};
    return start_check(check);
}

/* ---- Checks in the calling thread ---- */

/* Calls are numbered as they begin. So a check by a later one, in another thread, is recent enough too. */
static _Atomic uint64_t latest_call;

static mcax_status_t check_local_mapping(mcax_region_t *region, struct gpu_mapping *mapping, uint64_t call)
{
    if (mapping->checked_in >= call)
        return MCAX_OK;
    bool has_changed;
    const mcax_status_t status = gpu_mapping_check(region->mcax, mapping, &has_changed);
    if (status == MCAX_OK && !has_changed)
        mapping->checked_in = call;
    if (!has_changed)
        return status;
    struct thread *thread = progress_enter(region->mcax);
    remap_revoke(&region->mappings->set, mapping->node.start);
    progress_leave(region->mcax, thread, MCAX_OK);
    return remap_fail_local();
}

static mcax_status_t check_touched_mappings(mcax_region_t *region, const struct pattern *pattern, uint64_t call)
{
    mcax_status_t status = MCAX_OK;
    struct walker walker;
    for (walker_init(&walker, pattern, 0); status == MCAX_OK && !walker_is_at_end(&walker);) {
        mcax_span_t piece = walker_piece(&walker);
        if (piece.size > 0) {
            const struct extent *extent = layout_find(&region->layout, piece.local);
            const uintptr_t address = (uintptr_t)extent_address(extent, piece.local);
            struct gpu_mapping *mapping = gpu_mappings_find(&region->mappings->set, address);
            piece.size = smaller(piece.size, extent->end - piece.local);
            if (mapping) {
                piece.size = smaller(piece.size, mapping->node.end - address);
                status = check_local_mapping(region, mapping, call);
            }
        }
        walker_step(&walker, piece.size);
    }
    return status;
}

/* With as many pieces as mappings, checking them all is cheaper than finding out which are touched. */
mcax_status_t remap_check_batch(mcax_region_t *region, const struct pattern *pattern, uint64_t pieces, uint64_t *call)
{
    struct region_mappings *mappings = region->mappings;
    if (*call == 0)
        *call = ++latest_call;
    if (mappings->checked_in >= *call)
        return MCAX_OK;
    if (pieces < mappings->set.count)
        return check_touched_mappings(region, pattern, *call);
    mcax_status_t status = MCAX_OK;
    for (struct gpu_mapping *mapping = mappings->set.list; mapping && status == MCAX_OK; mapping = mapping->next)
        status = check_local_mapping(region, mapping, *call);
    if (status == MCAX_OK)
        mappings->checked_in = *call;
    return status;
}
