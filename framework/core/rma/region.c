/* Registering a region, revoking it and deregistering it. */
#include "core/rma/region.h"

#include "core/mem/gpu.h"
#include "core/mem/heap.h"
#include "core/progress/wait.h"
#include "core/rma/gpu_importers.h"
#include "core/rma/grant.h"
#include "core/rma/holders.h"
#include "core/rma/region_name.h"
#include "core/rma/remap.h"

#include <stdlib.h>
#include <xxhash.h>

/* ---- Describing the ranges, without the lock ---- */

static mcax_status_t check_range(mcax_range_t range, uint64_t bytes_before)
{
    if (!range.memory && range.size > 0)
        return fail_null("memory");
    if (!fits(bytes_before, range.size, PTRDIFF_MAX) || !fits((uintptr_t)range.memory, range.size, UINTPTR_MAX))
        return mcax_fail(MCAX_INVALID, "no memory at %p has %zu bytes; was a negative number passed as its size?",
                         range.memory, range.size);
    return MCAX_OK;
}

static mcax_status_t append_range(mcax_region_t *region, mcax_range_t range)
{
    struct region_range *fresh = &region->ranges[region->layout.count];
    *fresh = (struct region_range){0};
    mcax_status_t status = check_range(range, region->layout.size);
    if (status == MCAX_OK)
        status = gpu_find_allocation(region->mcax, range.memory, range.size, &fresh->gpu);
    if (status == MCAX_OK && fresh->gpu.queue)
        status = remap_add_range(region, range, &fresh->gpu);
    if (status == MCAX_OK)
        layout_append(&region->layout, range.size, range.memory, fresh->gpu.queue);
    return status;
}

static mcax_status_t append_ranges(mcax_region_t *region, const mcax_range_t *ranges, size_t count)
{
    struct region_shape *shape = &region->shape;
    for (size_t i = 0; i < count; i++) {
        mcax_status_t status = ranges[i].size > 0 ? append_range(region, ranges[i]) : MCAX_OK;
        if (status != MCAX_OK)
            return shape->flags & SHAPE_IS_LIST ? mcax_fail(status, "range %zu: %s", i, mcax_last_error()) : status;
    }
    if (region->layout.count == 0)
        append_range(region, (mcax_range_t){0});

    const struct layout *layout = &region->layout;
    shape->size = layout->size;
    shape->range_count = (uint32_t)count;
    shape->misalignment = (uintptr_t)layout_extents(layout)->base % sizeof(uint64_t);
    shape->gpu = region_gpu_use(region->mcax, layout->has_gpu);
    shape->flags |= layout->count == 1 ? SHAPE_IS_FLAT : 0;
    shape->flags |= layout->count == count && layout->uniform_size > 0 ? SHAPE_IS_UNIFORM : 0;
    return MCAX_OK;
}

static void free_region(mcax_region_t *region)
{
    remap_forget(region);
    free(region->key);
    free(region);
}

/* One block holds the region, its ranges and its extents. */
static mcax_status_t create_region(mcax_t *mcax, const mcax_range_t *ranges, size_t count, struct region_shape shape,
                                   mcax_region_t **result)
{
    const size_t room = larger(count, 1), list_size = count > 1 ? count * sizeof(struct extent) : 0;
    mcax_region_t *region = malloc(sizeof *region + room * sizeof *region->ranges + list_size);
    if (!region)
        return mcax_fail_errno("cannot create a region");
    *region = (mcax_region_t){.mcax = mcax, .shape = shape};
    if (count > 1)
        region->layout.list = (struct extent *)&region->ranges[room];
    mcax_status_t status = append_ranges(region, ranges, count);
    if (status == MCAX_OK)
        *result = region;
    else
        free_region(region);
    return status;
}

/* ---- Finding the ranges in which a peer's access could fault ---- */

/* Needs the lock. Marks the host ranges that are not from mcax_alloc as unknown, and returns whether there are any. */
static bool mark_ranges_to_probe(mcax_region_t *region)
{
    bool has_any = false;
    for (size_t i = 0; i < region->layout.count && region->shape.access != 0; i++) {
        const struct extent *extent = &layout_extents(&region->layout)[i];
        const size_t size = extent_size(extent);
        if (!extent->queue && size > 0 && !heap_segment_of(region->mcax, extent->base, size)) {
            region->ranges[i].kind = HOST_FALLIBLE;
            has_any = true;
        }
    }
    return has_any;
}

/* Without the lock. */
static void probe_marked_ranges(mcax_region_t *region)
{
    struct host_probe probe = {.mcax = region->mcax};
    for (size_t i = 0; i < region->layout.count; i++) {
        const struct extent *extent = &layout_extents(&region->layout)[i];
        enum host_kind *kind = &region->ranges[i].kind;
        if (*kind != HOST_ORDINARY)
            *kind = host_probe_range(&probe, extent->base, extent_size(extent), region->shape.access);
        if (*kind != HOST_ORDINARY)
            layout_set_guarded(&region->layout, i);
    }
    host_probe_end(&probe);
}

/* ---- Registration ---- */

static void forget_ranges(mcax_region_t *region)
{
    for (size_t i = 0; i < region->layout.count; i++)
        known_memory_remove(region->mcax, &region->ranges[i].known);
    importers_on_revoke(region);
}

static void close_ranges(mcax_region_t *region)
{
    for (size_t i = 0; i < region->layout.count; i++)
        registrable_close(region->mcax, &region->ranges[i].registrable);
}

static void on_unpinned(mcax_t *mcax, struct registration_owner *owner)
{
    (void)mcax;
    region_check_released(container_of(owner, mcax_region_t, owner));
}

/* One that was never revoked has failed to register, or is left at the close. Either way no peer has to evict it. */
void region_destroy(void *item)
{
    mcax_region_t *region = item;
    if (!region->is_revoked) {
        forget_ranges(region);
        close_ranges(region);
    }
    rma_of(region->mcax)->revoked_regions -= region->is_revoked;
    region_forget_names(region);
    table_remove(&rma_of(region->mcax)->regions, region->id);
    free_region(region);
}

/* Counts the region in (1) or out (-1), on the context and on the blocks of mcax_alloc that it covers. */
static void count_region(const mcax_region_t *region, int change)
{
    const struct extent *extents = layout_extents(&region->layout);
    for (const struct extent *extent = extents; extent < extents + region->layout.count; extent++)
        heap_count_region(region->mcax, extent->base, extent->end - extent->start, region->newest_segment, change);
    context_count(region->mcax, COUNT_REGIONS, change);
}

static mcax_status_t check_blocks(const mcax_region_t *region)
{
    const struct extent *extents = layout_extents(&region->layout);
    mcax_status_t status = MCAX_OK;
    for (size_t i = 0; status == MCAX_OK && i < region->layout.count; i++)
        status = heap_check_range(region->mcax, extents[i].base, extents[i].end - extents[i].start);
    return status;
}

/* Frees the region if it fails. */
static mcax_status_t add_region(mcax_t *mcax, mcax_region_t *region)
{
    const mcax_status_t status = check_blocks(region);
    if (status != MCAX_OK) {
        free_region(region);
        return status;
    }
    struct rma *rma = rma_of(mcax);
    bool is_past_limit = rma->regions.count >= (size_t)mcax->config.max_regions;
    region->id = is_past_limit ? 0 : table_add(&rma->regions, region);
    if (region->id == 0) {
        free_region(region);
        return mcax_fail(MCAX_NO_RESOURCE, "no room is left for another region; deregister some%s",
                         is_past_limit ? ", or raise max_regions" : "");
    }
    region->secret = XXH3_64bits_withSeed(&region->id, sizeof region->id, rma->secret_seed);
    region->key = key_format(&(struct key){mcax->address, region->id, region->secret, region->shape});
    if (!region->key || !importers_on_register(region)) {
        region_destroy(region);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a region's key");
    }
    region->newest_segment = heap_newest_segment(mcax);
    count_region(region, 1);
    region->owner = (struct registration_owner){.on_released = on_unpinned,
                                                .audience = region->shape.access != 0 ? FOR_HOLDERS : FOR_RECEIVERS,
                                                .is_only_read = !(region->shape.access & MCAX_WRITE)};
    for (size_t i = 0; i < region->layout.count; i++) {
        const struct extent *extent = &layout_extents(&region->layout)[i];
        struct region_range *range = &region->ranges[i];
        const size_t size = extent->end - extent->start;
        const mcax_gpu_memory_t *gpu = extent->queue ? &range->gpu : NULL;
        range->known.mappings = region->mappings ? &region->mappings->set : NULL;
        known_memory_add(mcax, &range->known, extent->base, size, gpu);
        if (size > 0) {
            registrable_init(&range->registrable, extent->base, size, gpu, &region->owner);
            registrable_list(mcax, &range->registrable);
        }
    }
    return MCAX_OK;
}

static mcax_status_t register_region(mcax_t *mcax, const mcax_range_t *ranges, size_t count, struct region_shape shape,
                                     mcax_region_t **result)
{
    mcax_region_t *region = NULL;
    mcax_status_t status = create_region(mcax, ranges, count, shape, &region);
    if (!region)
        return status;
    struct thread *thread = progress_enter(mcax);
    if (mark_ranges_to_probe(region)) {
        progress_leave(mcax, thread, MCAX_OK);
        probe_marked_ranges(region);
        thread = progress_enter(mcax);
    }
    status = add_region(mcax, region);
    if (status == MCAX_OK)
        *result = region;
    return progress_leave(mcax, thread, status);
}

mcax_status_t mcax_register(mcax_t *mcax, void *memory, size_t size, unsigned access, mcax_region_t **region)
{
    if (!mcax || !region)
        return fail_null(mcax ? "region" : "mcax");
    *region = NULL;
    if (access == 0 || (access & ~(unsigned)(MCAX_READ | MCAX_WRITE)) != 0)
        return mcax_fail(MCAX_INVALID, "the access is %#x; it must be MCAX_READ, MCAX_WRITE or both%s", access,
                         access == 0 ? ". For a local buffer that no peer may reach, mcax_register_ranges takes 0"
                                     : "");
    return register_region(mcax, &(mcax_range_t){memory, size}, 1, (struct region_shape){.access = (uint8_t)access},
                           region);
}

mcax_status_t mcax_register_ranges(mcax_t *mcax, const mcax_range_t *ranges, size_t count, unsigned access,
                                   mcax_region_t **region)
{
    if (!mcax || !region)
        return fail_null(mcax ? "region" : "mcax");
    *region = NULL;
    if (!ranges && count > 0)
        return fail_null("ranges");
    if ((access & ~(unsigned)(MCAX_READ | MCAX_WRITE)) != 0)
        return mcax_fail(MCAX_INVALID, "the access is %#x; it must be MCAX_READ, MCAX_WRITE, both or 0", access);
    if (count > MAX_RANGES)
        return mcax_fail(MCAX_NO_RESOURCE, "%zu ranges are more than the %d that one region takes; make several", count,
                         MAX_RANGES);
    return register_region(mcax, ranges, count,
                           (struct region_shape){.access = (uint8_t)access, .flags = SHAPE_IS_LIST}, region);
}

const char *mcax_region_key(const mcax_region_t *region)
{
    return region ? region->key : NULL;
}

/* ---- Revocation ---- */

static bool is_released(void *arg)
{
    const mcax_region_t *region = arg;
    return !region->grants && region->holds == 0 && region->owner.registrations == 0;
}

const char *region_revocation_awaits(const mcax_region_t *region)
{
    return !region->is_revoked               ? NULL
           : region->grants                  ? "its holders' confirmation"
           : region->holds > 0               ? "the operations that use the region"
           : region->owner.registrations > 0 ? "the network adapter"
                                             : NULL;
}

void region_check_released(mcax_region_t *region)
{
    if (!region->is_revoked || !is_released(region))
        return;
    while (region->revocations)
        op_defer(region->revocations, op_finish);
    progress_wake_waiters(region->mcax);
    progress_signal_eventfd(region->mcax);
}

void region_revoke(mcax_region_t *region)
{
    if (!region->is_revoked) {
        region->is_revoked = true;
        region->revoked_at = coarse_clock_now(region->mcax);
        rma_of(region->mcax)->revoked_regions++;
        region_forget_names(region);
        grants_announce_revocation(region); /* before the evictions, or an initiator could import again after them */
        forget_ranges(region);              /* before any grant is dropped, so that the evictions are waited for */
        grants_revoke(region);
        close_ranges(region);
        if (region->holds > 0)
            progress_wake_waiters(region->mcax); /* for mcax_wait_signal */
    }
    grants_claim_dormant(region);
}

mcax_status_t mcax_revoke(mcax_region_t *region, mcax_completion_t *done)
{
    static const struct op_type revocation_type = {
        .name = "revocation", .describe = holders_describe_revocation, .cancel = op_fail_cancelled};
    if (!region)
        return call_refuse(done, fail_null("region"));
    if (!call_may_use(region->mcax, thread_self(), done))
        return call_refuse_completion(done);

    struct call call;
    call_begin(&call, region->mcax, progress_enter(region->mcax), done);
    call.is_for_link = true;
    struct op *op = call_start(&call, &revocation_type);
    if (!op)
        return call_end(&call, MCAX_NO_RESOURCE);
    op_enqueue(&region->revocations, op);
    region_revoke(region);
    region_check_released(region);
    return call_end(&call, MCAX_OK);
}

/* For a region whose wait has timed out; see DEREGISTRATION_GRACE. Repeated calls share one such time. */
static bool await_registrations(mcax_region_t *region, struct thread *thread)
{
    if (region->grants || region->holds > 0)
        return false;
    const int64_t now = clock_now();
    if (region->grace_end == 0)
        region->grace_end = now + DEREGISTRATION_GRACE;
    const struct wait wait = {is_released, region, region->grace_end, .is_for_link = true};
    return now < region->grace_end && progress_wait(region->mcax, thread, &wait);
}

mcax_status_t mcax_deregister(mcax_region_t *region, int timeout_ms)
{
    if (!region)
        return fail_null("region");
    mcax_t *mcax = region->mcax;
    struct thread *thread = progress_enter(mcax);
    region_revoke(region);

    const struct wait wait = {is_released, region, deadline_after(thread, timeout_ms), .is_for_link = !region->holds};
    if (!progress_wait(mcax, thread, &wait) && !await_registrations(region, thread))
        return progress_leave(mcax, thread, holders_fail(region));
    while (region->revocations)
        op_finish(region->revocations);
    count_region(region, -1);
    region_destroy(region);
    return progress_leave(mcax, thread, MCAX_OK);
}
