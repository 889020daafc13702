/* Registration, and who holds each region. */
#include "core/region.h"

#include "core/gpu.h"
#include "core/memory.h"
#include "core/transfer.h"

#include <stdlib.h>
#include <xxhash.h>

void region_destroy(void *item)
{
    mcax_region_t *region = item;
    loans_recall(region); /* only when the context closes is there any to do, and then nobody is left to ask */
    table_remove(&region->mcax->regions, region->id);
    free(region->key);
    free(region);
}

static mcax_status_t add_region(mcax_t *mcax, mcax_region_t *region)
{
    bool is_past_limit = mcax->counters[COUNT_REGIONS] >= (uint64_t)mcax->config.max_regions;
    region->id = is_past_limit ? 0 : table_add(&mcax->regions, region);
    if (region->id == 0) {
        free(region);
        return mcax_fail(MCAX_NO_RESOURCE, "no room is left for another region; deregister some%s",
                         is_past_limit ? ", or raise max_regions" : "");
    }
    region->secret = XXH3_64bits_withSeed(&region->id, sizeof region->id, mcax->region_seed);
    region->key = key_format(&(struct key){mcax->address, region->id, region->secret});
    if (!region->key || (region->gpu.queue && !loans_open(region))) {
        region_destroy(region);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a region's key");
    }
    region->newest_segment = mcax->heap.newest_id;
    memory_cover(mcax, region->base, region->size, region->newest_segment, 1);
    context_count(mcax, COUNT_REGIONS, 1);
    return MCAX_OK;
}

mcax_status_t mcax_register(mcax_t *mcax, void *memory, size_t size, unsigned access, mcax_region_t **region)
{
    if (!mcax || !region)
        return fail_null(mcax ? "region" : "mcax");
    *region = NULL;
    if (!memory && size > 0)
        return fail_null("memory");
    if (size > PTRDIFF_MAX || !fits((uintptr_t)memory, size, UINTPTR_MAX))
        return mcax_fail(MCAX_INVALID, "no memory at %p has %zu bytes; was a negative number passed as its size?",
                         memory, size);
    if (access == 0 || (access & ~(unsigned)(MCAX_READ | MCAX_WRITE)) != 0)
        return mcax_fail(MCAX_INVALID, "the access is %#x; it must be MCAX_READ, MCAX_WRITE or both", access);
    mcax_gpu_memory_t gpu = {0};
    mcax_status_t status = gpu_describe(mcax, memory, size, &gpu);
    if (status != MCAX_OK)
        return status;
    mcax_region_t *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return mcax_fail_errno("cannot create a region");
    *fresh = (mcax_region_t){.mcax = mcax, .base = memory, .size = size, .access = access, .gpu = gpu};

    struct thread *thread = engine_enter(mcax);
    status = add_region(mcax, fresh);
    engine_leave(mcax, thread);
    if (status == MCAX_OK)
        *region = fresh;
    return status;
}

const char *mcax_region_key(const mcax_region_t *region)
{
    return region ? region->key : NULL;
}

/* ---- Holds ---- */

struct hold *hold_create(struct peer *peer, mcax_region_t *region, uint64_t remote)
{
    struct hold *hold = malloc(sizeof *hold);
    uint64_t id = hold ? table_add(&peer->mcax->holds, hold) : 0;
    if (id == 0) {
        free(hold);
        return NULL;
    }
    *hold = (struct hold){.id = id, .remote = remote, .region = region, .peer = peer};
    DL_APPEND(region->holds, hold);
    DL_APPEND2(peer->holds, hold, peer_prev, peer_next);
    return hold;
}

static void drop_hold(struct hold *hold)
{
    mcax_region_t *region = hold->region;
    if (region->gpu.queue)
        stage_drain(region->mcax);
    peer_unexpose(hold->peer, hold->exposure);
    DL_DELETE(region->holds, hold);
    DL_DELETE2(hold->peer->holds, hold, peer_prev, peer_next);
    table_remove(&region->mcax->holds, hold->id);
    if (region->is_revoked && hold->is_exposed && !region->holds) {
        engine_announce(region->mcax);
        engine_signal(region->mcax);
    }
    free(hold);
}

/* Returns the size of the ticket. */
static size_t expose(struct hold *hold, struct attach_reply *reply)
{
    mcax_t *mcax = hold->peer->mcax;
    const mcax_region_t *region = hold->region;
    const mcax_btl_memory_t memory = {.base = region->base,
                                      region->size,
                                      memory_segment_of(mcax, region->base, region->size),
                                      .gpu = region->gpu.queue ? &region->gpu : NULL};
    size_t size;
    reply->is_exposed = hold->is_exposed = peer_expose(hold->peer, &memory, reply->ticket, &size, &hold->exposure);
    if (!memory.gpu)
        return size;
    reply->gpu = mcax->config.require_direct ? REGION_ON_GPU_DIRECT_ONLY : REGION_ON_GPU;
    if (hold->is_exposed)
        return size;
    size = strnlen(mcax_last_error(), sizeof reply->ticket);
    memcpy(reply->ticket, mcax_last_error(), size);
    return size;
}

void region_on_attach(struct peer *peer, const struct attach_request *request)
{
    struct attach_reply reply = {.remote = request->remote, .status = MCAX_REVOKED};
    size_t ticket_size = 0;
    mcax_region_t *region = table_find(&peer->mcax->regions, request->region);
    if (region && region->secret == request->secret && !region->is_revoked) {
        struct hold *hold = hold_create(peer, region, request->remote);
        reply.status = hold ? MCAX_OK : MCAX_NO_RESOURCE;
        if (hold) {
            ticket_size = expose(hold, &reply);
            reply.hold = hold->id;
            reply.size = region->size;
            reply.access = (uint8_t)region->access;
            reply.misalignment = (uintptr_t)region->base % sizeof(uint64_t);
        }
    }
    control_send(peer, FRAME_ATTACHED, &reply, offsetof(struct attach_reply, ticket) + ticket_size);
}

void region_on_detach(struct peer *peer, uint64_t hold_id)
{
    struct hold *hold = table_find(&peer->mcax->holds, hold_id);
    if (hold && hold->peer == peer)
        drop_hold(hold);
}

void holds_abandon(struct peer *peer)
{
    struct hold *hold, *next;
    DL_FOREACH_SAFE2(peer->holds, hold, next, peer_next)
        if (!hold->is_exposed || peer->state == PEER_GONE)
            drop_hold(hold);
}

/* ---- Revocation ---- */

static void revoke_holds(mcax_region_t *region)
{
    region->is_revoked = true;
    loans_recall(region); /* first, so that a holder closes before it confirms */
    struct hold *hold, *next;
    DL_FOREACH_SAFE(region->holds, hold, next) {
        if (hold->remote != 0 && !peer_is_lost(hold->peer))
            control_send(hold->peer, FRAME_REVOKE, &hold->remote, sizeof hold->remote);
        if (!hold->is_exposed)
            drop_hold(hold);
    }
    if (region->gpu.queue)
        stage_drain(region->mcax);
}

static bool is_unheld(void *region)
{
    return !((mcax_region_t *)region)->holds;
}

mcax_status_t mcax_deregister(mcax_region_t *region, int timeout_ms)
{
    if (!region)
        return fail_null("region");
    mcax_t *mcax = region->mcax;
    struct thread *thread = engine_enter(mcax);
    if (!region->is_revoked)
        revoke_holds(region);

    mcax_status_t status = MCAX_OK;
    const struct wait wait = {is_unheld, region, deadline_after(thread, timeout_ms), .is_for_link = true};
    if (engine_wait(mcax, thread, &wait)) {
        memory_cover(mcax, region->base, region->size, region->newest_segment, -1);
        context_count(mcax, COUNT_REGIONS, -1);
        region_destroy(region);
    } else {
        status =
            mcax_fail(MCAX_TIMEOUT, "a peer (%s) has not let go of the region yet; keep the memory, and call again",
                      peer_name(region->holds->peer).text);
    }
    engine_leave(mcax, thread);
    return status;
}
