/* mcax_register and mcax_deregister, and granting a region to the peers that attach it. */
#include "core/rma/region.h"

#include "core/mem/gpu.h"
#include "core/mem/heap.h"
#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/progress/wait.h"
#include "core/rma/gpu_importers.h"

#include <stdlib.h>
#include <xxhash.h>

/* ---- Registration ---- */

void region_destroy(void *item)
{
    mcax_region_t *region = item;
    importers_on_revoke(region); /* for one that was never revoked. Then no peer is left that would have to evict it */
    known_memory_remove(region->mcax, &region->known);
    table_remove(&rma_of(region->mcax)->regions, region->id);
    free(region->key);
    free(region);
}

/* Frees the region if it fails. */
static mcax_status_t add_region(mcax_t *mcax, mcax_region_t *region)
{
    struct rma *rma = rma_of(mcax);
    bool is_past_limit = rma->regions.count >= (size_t)mcax->config.max_regions;
    region->id = is_past_limit ? 0 : table_add(&rma->regions, region);
    if (region->id == 0) {
        free(region);
        return mcax_fail(MCAX_NO_RESOURCE, "no room is left for another region; deregister some%s",
                         is_past_limit ? ", or raise max_regions" : "");
    }
    region->secret = XXH3_64bits_withSeed(&region->id, sizeof region->id, rma->secret_seed);
    region->key = key_format(&(struct key){mcax->address, region->id, region->secret});
    if (!region->key || (region->gpu.queue && !importers_on_register(region))) {
        region_destroy(region);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a region's key");
    }
    region->newest_segment = heap_newest_segment(mcax);
    heap_count_region(mcax, region->base, region->size, region->newest_segment, 1);
    known_memory_add(mcax, &region->known, region->base, region->size, region->gpu.queue ? &region->gpu : NULL);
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
    mcax_status_t status = gpu_classify(mcax, memory, size, &gpu);
    if (status != MCAX_OK)
        return status;
    mcax_region_t *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return mcax_fail_errno("cannot create a region");
    *fresh = (mcax_region_t){.mcax = mcax, .base = memory, .size = size, .access = access, .gpu = gpu};

    struct thread *thread = progress_enter(mcax);
    status = add_region(mcax, fresh);
    if (status == MCAX_OK)
        *region = fresh;
    return progress_leave(mcax, thread, status);
}

const char *mcax_region_key(const mcax_region_t *region)
{
    return region ? region->key : NULL;
}

/* ---- Grants ---- */

struct grant *grant_create(struct peer *peer, mcax_region_t *region, uint64_t remote)
{
    struct grant *grant = malloc(sizeof *grant);
    uint64_t id = grant ? table_add(&rma_of(peer->mcax)->grants, grant) : 0;
    if (id == 0) {
        free(grant);
        return NULL;
    }
    *grant = (struct grant){.id = id, .remote = remote, .region = region, .peer = peer};
    DL_APPEND(region->grants, grant);
    DL_APPEND2(peer_rma(peer)->grants, grant, peer_prev, peer_next);
    return grant;
}

static void drop_grant(struct grant *grant)
{
    mcax_region_t *region = grant->region;
    if (region->gpu.queue) /* staged writes point to `has_failed` */
        staging_drain(region->mcax);
    btl_unexpose(grant->peer, grant->exposure);
    DL_DELETE(region->grants, grant);
    DL_DELETE2(peer_rma(grant->peer)->grants, grant, peer_prev, peer_next);
    table_remove(&rma_of(region->mcax)->grants, grant->id);
    if (region->is_revoked && grant->is_exposed && !region->grants) { /* mcax_deregister has been waiting for this */
        progress_wake_waiters(region->mcax);
        progress_signal_eventfd(region->mcax);
    }
    free(grant);
}

/* Fills the reply's rkey, or for GPU memory that has none, the reason. Returns how many bytes of it are in use. */
static size_t expose_region(struct grant *grant, struct attach_reply *reply)
{
    struct peer *peer = grant->peer;
    const mcax_region_t *region = grant->region;
    const mcax_btl_memory_t memory = {.base = region->base,
                                      .size = region->size,
                                      .segment = heap_segment_of(peer->mcax, region->base, region->size),
                                      .gpu = region->gpu.queue ? &region->gpu : NULL};
    struct reason why_not;
    size_t size;
    grant->is_exposed =
        btl_pack_rkey(peer, &memory, reply->rkey, &size, &grant->exposure, memory.gpu ? &why_not : NULL);
    if (!memory.gpu || (grant->is_exposed && importers_add(peer, memory.gpu)))
        return size;
    if (grant->is_exposed) {
        btl_unexpose(peer, grant->exposure);
        grant->exposure = NULL;
        grant->is_exposed = false;
        reason_set(&why_not, "its owner has no memory left to record which peers import it");
    }
    size = strnlen(why_not.text, sizeof reply->rkey);
    memcpy(reply->rkey, why_not.text, size);
    return size;
}

bool region_on_attach(struct peer *peer, const struct frame *frame)
{
    const struct attach_request *request = frame->body;
    if (frame->size != sizeof *request)
        return false;
    struct attach_reply reply = {.remote = request->remote, .status = MCAX_REVOKED};
    size_t rkey_size = 0;
    mcax_region_t *region = table_find(&rma_of(peer->mcax)->regions, request->region);
    if (region && region->secret == request->secret && !region->is_revoked) {
        struct grant *grant = grant_create(peer, region, request->remote);
        reply.status = grant ? MCAX_OK : MCAX_NO_RESOURCE;
        if (grant) {
            rkey_size = expose_region(grant, &reply);
            reply.has_rkey = grant->is_exposed;
            reply.grant = grant->id;
            reply.size = region->size;
            reply.access = (uint8_t)region->access;
            reply.misalignment = (uintptr_t)region->base % sizeof(uint64_t);
            if (region->gpu.queue)
                reply.gpu = peer->mcax->config.require_direct ? REGION_ON_GPU_DIRECT_ONLY : REGION_ON_GPU;
        }
    }
    control_send(peer, FRAME_ATTACHED, &reply, offsetof(struct attach_reply, rkey) + rkey_size);
    return true;
}

/* The grant may be unknown: one that was not exposed is dropped without waiting for this frame. */
bool region_on_detach(struct peer *peer, const struct frame *frame)
{
    uint64_t id;
    if (!frame_read_word(frame, &id))
        return false;
    struct grant *grant = table_find(&rma_of(peer->mcax)->grants, id);
    if (grant && grant->peer == peer)
        drop_grant(grant);
    return true;
}

void grants_on_peer_lost(struct peer *peer)
{
    struct grant *grant, *next;
    DL_FOREACH_SAFE2(peer_rma(peer)->grants, grant, next, peer_next)
        if (!grant->is_exposed)
            drop_grant(grant);
}

void grants_on_peer_gone(struct peer *peer)
{
    struct grant *grant, *next;
    DL_FOREACH_SAFE2(peer_rma(peer)->grants, grant, next, peer_next)
        drop_grant(grant);
}

/* ---- Revocation ---- */

/* Tells every initiator. From now on packets for the region are refused, so only exposed grants have to be awaited. */
static void revoke_grants(mcax_region_t *region)
{
    region->is_revoked = true;
    known_memory_remove(region->mcax, &region->known);
    importers_on_revoke(region); /* first, so that an initiator has closed its import by the time it confirms */
    struct grant *grant, *next;
    DL_FOREACH_SAFE(region->grants, grant, next) {
        if (grant->remote != 0 && !peer_is_lost(grant->peer))
            control_send(grant->peer, FRAME_REVOKE, &grant->remote, sizeof grant->remote);
        if (!grant->is_exposed)
            drop_grant(grant);
    }
    if (region->gpu.queue)
        staging_drain(region->mcax);
}

static bool has_no_grants(void *region)
{
    return !((mcax_region_t *)region)->grants;
}

mcax_status_t mcax_deregister(mcax_region_t *region, int timeout_ms)
{
    if (!region)
        return fail_null("region");
    mcax_t *mcax = region->mcax;
    struct thread *thread = progress_enter(mcax);
    if (!region->is_revoked)
        revoke_grants(region);

    const struct wait wait = {has_no_grants, region, deadline_after(thread, timeout_ms), .is_for_link = true};
    if (!progress_wait(mcax, thread, &wait)) /* contrib/nixl reads the peer's name from this message */
        return progress_leave(mcax, thread,
                              mcax_fail(MCAX_TIMEOUT,
                                        "a peer (%s) has not let go of the region yet; keep the memory, and call again",
                                        peer_name(region->grants->peer).text));
    heap_count_region(mcax, region->base, region->size, region->newest_segment, -1);
    context_count(mcax, COUNT_REGIONS, -1);
    region_destroy(region);
    return progress_leave(mcax, thread, MCAX_OK);
}
