/* How the owner's side of the relay (mem/gpu_relay.h) reaches a region. */
#include "core/rma/target.h"

#include "core/mem/gpu_relay.h"

static void *find_region(struct peer *peer, uint64_t id)
{
    const struct grant *grant = grant_for_request(peer, id);
    return grant ? grant->region : NULL;
}

static char *locate_in_region(void *region, bool is_put, uint64_t offset, uint64_t size, mcax_gpu_queue_t **queue)
{
    const struct extent *extent = target_allowed_extent(region, is_put ? MCAX_WRITE : MCAX_READ, offset, size);
    *queue = extent ? extent->queue : NULL;
    return *queue ? extent_address(extent, offset) : NULL;
}

static void hold_region(void *region)
{
    region_hold(region);
}

static void release_region(void *region)
{
    region_release(region);
}

bool target_on_relay(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    static const struct relay_source regions = {find_region, locate_in_region, hold_region, release_region};
    return relay_serve(peer, packet, data, size, &regions);
}
