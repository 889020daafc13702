/* Granting a region to a peer that attaches it, and taking the grant back. */
#include "core/rma/grant.h"

#include "core/mem/gpu_relay.h"
#include "core/mem/heap.h"
#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/rma/dormancy.h"
#include "core/rma/gpu_importers.h"
#include "core/rma/remap.h"
#include "core/rma/target.h"
#include "core/rma/target_guard.h"
#include "core/util/memcheck.h"

#include <stdlib.h>

/*
 * Exposing an extent can take a system call, and put a descriptor on the link. So a peer's attach replies are sent in
 * steps of at most so many extents, and only while the link keeps up. Between steps the lock is free.
 */
enum { EXTENTS_AT_ONCE = 128, REPLY_FRAME_SIZE = 16 << 10 };

/* A region of more extents than this is registered by several jobs in turn, so that each holds the lock briefly. */
enum { EXTENTS_PER_JOB = 4096 };

struct grant *grant_create(struct peer *peer, mcax_region_t *region, uint64_t remote)
{
    struct grant *grant = malloc(sizeof *grant + (remote != 0 ? region->layout.count : 0) * sizeof(void *));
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

static void end_reply(struct grant *grant)
{
    if (grant->unanswered_prev)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE2(peer_rma(grant->peer)->unanswered, grant, unanswered_prev, unanswered_next);
    grant->unanswered_prev = NULL;
    if (grant->waiter)
        op_finish(grant->waiter);
    grant->waiter = NULL;
}

static void drop_grant(struct grant *grant)
{
    mcax_region_t *region = grant->region;
    end_reply(grant);
    btl_recall(grant->peer, grant);
    target_end_holding_gets(grant);
    faulted_puts_destroy(grant);
    for (size_t i = 0; i < grant->exposure_count; i++)
        btl_unexpose(grant->peer, grant->exposures[i]);
    for (size_t i = 0; i < grant->registration_count; i++)
        registration_release(grant->registrations[i]);
    free((void *)grant->registrations);
    DL_DELETE(region->grants, grant);
    DL_DELETE2(peer_rma(grant->peer)->grants, grant, peer_prev, peer_next);
    table_remove(&rma_of(region->mcax)->grants, grant->id);
    if (grant->is_exposed) /* a revocation does not wait for any other */
        region_check_released(region);
    free(grant);
}

/* ---- Attaching ---- */

/*
 * Whether the peer must reach a range in packets, where this side guards each access. The btl `self` would load and
 * store directly. A network adapter that has registered the range without pinning it would break the connection.
 */
static bool must_withhold_rkey(const struct peer *peer, enum host_kind kind, const struct registration *registration)
{
    if (peer->transport.btl->ops == &self_btl_ops)
        return kind != HOST_ORDINARY;
    return kind == HOST_RESTRICTED && registration_is_ready(registration);
}

/* Writes the extent's entry, and behind it the rkey or, if it is known, why there is none. Returns their size. */
static size_t expose_extent(struct grant *grant, size_t index, char *to)
{
    struct peer *peer = grant->peer;
    const struct extent *extent = &layout_extents(&grant->region->layout)[index];
    const size_t size = extent->end - extent->start;
    const mcax_btl_memory_t memory = {.base = extent->base,
                                      .size = size,
                                      .segment = heap_segment_of(peer->mcax, extent->base, size),
                                      .gpu = extent->queue ? &grant->region->ranges[index].gpu : NULL};
    char *rkey = to + sizeof(struct range_entry);
    size_t rkey_size = 0;
    void *exposure = NULL;
    struct reason why_not;
    const bool wants_reason = memory.gpu || (btl_explains_host_memory(peer) && size > 0 && !grant->has_sent_reason);
    const struct registration *registration = grant->registrations ? grant->registrations[index] : NULL;
    bool has_rkey = false;
    if (must_withhold_rkey(peer, grant->region->ranges[index].kind, registration))
        reason_set(&why_not, "some of its memory is not mapped, or lacks a right that the region has");
    else
        has_rkey = registration_pack_rkey(peer, registration, memory, rkey, &rkey_size, &exposure,
                                          wants_reason ? &why_not : NULL);
    if (has_rkey && memory.gpu && !importers_add(peer, memory.gpu)) {
        btl_unexpose(peer, exposure);
        has_rkey = false;
        reason_set(&why_not, "its owner has no memory left to record which peers import it");
    }
    if (has_rkey && exposure)
        grant->exposures[grant->exposure_count++] = exposure;
    if (!has_rkey && wants_reason) {
        grant->has_sent_reason |= !memory.gpu;
        rkey_size = strnlen(why_not.text, MCAX_BTL_MAX_TICKET);
        memcpy(rkey, why_not.text, rkey_size);
    }
    grant->is_exposed |= has_rkey;
    if (unlikely(is_under_valgrind) && has_rkey && !memory.gpu && (grant->region->shape.access & MCAX_WRITE))
        memcheck_define(extent->base, size); /* nothing will tell this process of the peer's puts */

    const struct range_entry entry = {size,
                                      (uint32_t)rkey_size,
                                      has_rkey,
                                      region_gpu_use(peer->mcax, memory.gpu),
                                      .misalignment = (uintptr_t)extent->base % sizeof(uint64_t),
                                      .relay = memory.gpu ? relay_make_offer(peer, memory.gpu, has_rkey)
                                                          : RELAY_NOT_OFFERED};
    memcpy(to, &entry, sizeof entry);
    memset(rkey + rkey_size, 0, range_entry_size(&entry) - sizeof entry - rkey_size);
    return range_entry_size(&entry);
}

static bool can_reply(const struct peer *peer)
{
    return peer_rma(peer)->unanswered && peer->state == PEER_READY && (!peer->link || link_is_drained(peer->link));
}

/* Sends one frame of the reply, with at most `most` extents. Returns how many it had. */
static size_t send_extents(struct grant *grant, size_t most)
{
    const size_t count = grant->region->layout.count, first = grant->extents_sent, end = smaller(first + most, count);
    const struct attach_reply reply = {grant->remote, grant->id, MCAX_OK, (uint32_t)count};
    _Alignas(uint64_t) char frame[REPLY_FRAME_SIZE + sizeof(struct range_entry) + MCAX_BTL_MAX_TICKET];
    memcpy(frame, &reply, sizeof reply);
    size_t size = sizeof reply;
    do
        size += expose_extent(grant, grant->extents_sent++, frame + size);
    while (grant->extents_sent < end && size < REPLY_FRAME_SIZE && can_reply(grant->peer));
    control_send(grant->peer, FRAME_ATTACHED, frame, size);
    if (grant->extents_sent == count)
        end_reply(grant);
    return grant->extents_sent - first;
}

static void send_replies(void *arg)
{
    struct peer *peer = arg;
    for (size_t left = EXTENTS_AT_ONCE; left > 0 && can_reply(peer);)
        left -= send_extents(peer_rma(peer)->unanswered, left);
    grants_on_link_drained(peer);
}

void grants_on_link_drained(struct peer *peer)
{
    struct timer *timer = &peer_rma(peer)->reply_timer;
    if (!can_reply(peer) || timer->when != 0)
        return;
    *timer = (struct timer){.fire = send_replies, .arg = peer};
    timer_set(progress_loop(peer->mcax), timer, MICROSECOND);
}

static void start_reply(struct grant *grant)
{
    struct peer *peer = grant->peer;
    DL_APPEND2(peer_rma(peer)->unanswered, grant, unanswered_prev, unanswered_next);
    if (peer_rma(peer)->unanswered == grant)
        send_replies(peer);
}

/* ---- Registering the region first. An internal operation waits for that, so other attaches are answered meanwhile */

DEFINE_OP_STATE(waiting_grant, struct grant *);

static void take_next_registrations(struct grant *grant)
{
    mcax_region_t *region = grant->region;
    const size_t end = smaller(grant->registration_count + EXTENTS_PER_JOB, region->layout.count);
    for (size_t i = grant->registration_count; i < end; i++) {
        const struct extent *extent = &layout_extents(&region->layout)[i];
        const bool is_wanted = btl_may_expose(grant->peer, extent->end - extent->start, extent->queue != NULL);
        grant->registrations[i] =
            is_wanted ? registration_for_holder(grant->peer, &region->ranges[i].registrable) : NULL;
    }
    grant->registration_count = end;
    registrations_start(region->mcax);
}

static void reply_once_registered(struct op *op)
{
    struct grant *grant = *waiting_grant(op);
    for (; grant->settled_count < grant->region->layout.count; grant->settled_count++) {
        if (grant->settled_count == grant->registration_count)
            take_next_registrations(grant);
        if (registration_await(grant->registrations[grant->settled_count], op, reply_once_registered))
            return;
    }
    op_finish(op);
    grant->waiter = NULL;
    start_reply(grant);
}

/* Returns false when out of memory. */
static bool register_and_reply(struct grant *grant)
{
    static const struct op_type waiter_type = {0};
    grant->registrations = (struct registration **)reallocarray(NULL, grant->region->layout.count, sizeof(void *));
    grant->waiter = grant->registrations ? op_create(grant->peer->mcax, &waiter_type) : NULL;
    if (!grant->waiter)
        return false;
    *waiting_grant(grant->waiter) = grant;
    reply_once_registered(grant->waiter);
    return true;
}

/* ---- The request ---- */

static void send_refusal(struct peer *peer, uint64_t remote, uint64_t grant, mcax_status_t status)
{
    const struct attach_reply refusal = {remote, grant, .status = status};
    control_send(peer, FRAME_ATTACHED, &refusal, sizeof refusal);
}

/* The initiator checks its operations against the key's shape, so a key with another shape is not this region's. */
static mcax_status_t check_attach(const mcax_region_t *region, const struct attach_request *request)
{
    if (!region || region->secret != request->secret || region->is_revoked ||
        memcmp(&region->shape, &request->shape, sizeof region->shape) != 0)
        return MCAX_REVOKED;
    return region->shape.access != 0 ? MCAX_OK : MCAX_DENIED;
}

void grant_answer(struct grant *grant)
{
    struct peer *peer = grant->peer;
    const uint64_t remote = grant->remote;
    grant->is_being_checked = false;
    if (!peer_needs_registrations(peer)) {
        start_reply(grant);
    } else if (!register_and_reply(grant)) {
        drop_grant(grant);
        send_refusal(peer, remote, 0, MCAX_NO_RESOURCE);
    }
}

bool grant_on_attach(struct peer *peer, const struct frame *frame)
{
    const struct attach_request *request = frame->body;
    if (frame->size != sizeof *request || request->remote == 0)
        return false;
    mcax_region_t *region = table_find(&rma_of(peer->mcax)->regions, request->region);
    const mcax_status_t status = check_attach(region, request);
    struct grant *grant = status == MCAX_OK ? grant_create(peer, region, request->remote) : NULL;
    if (region && region->is_remapped && region->secret == request->secret)
        control_send(peer, FRAME_REMAPPED, &request->remote, sizeof request->remote);
    if (!grant)
        send_refusal(peer, request->remote, 0, status == MCAX_OK ? MCAX_NO_RESOURCE : status);
    else if (remap_check_for_attach(grant))
        grant->is_being_checked = true;
    else
        grant_answer(grant);
    return true;
}

/* ---- Ending ---- */

/* The grant may be unknown: one that is dormant or not exposed is dropped without waiting for this frame. */
bool grant_on_detach(struct peer *peer, const struct frame *frame)
{
    uint64_t id;
    if (!frame_read_word(frame, &id))
        return false;
    struct grant *grant = table_find(&rma_of(peer->mcax)->grants, id);
    if (grant && grant->peer == peer)
        drop_grant(grant);
    return true;
}

/* A reply that is under way ends with a refusal. The initiator answers that as it does a FRAME_REVOKE. */
static void announce_revocation(struct grant *grant)
{
    if (grant->unanswered_prev || grant->waiter || grant->is_being_checked)
        send_refusal(grant->peer, grant->remote, grant->id, MCAX_REVOKED);
    else
        control_send(grant->peer, FRAME_REVOKE, &grant->remote, sizeof grant->remote);
}

void grants_announce_revocation(const mcax_region_t *region)
{
    for (struct grant *grant = region->grants; grant; grant = grant->next)
        if (grant->remote != 0 && !peer_is_lost(grant->peer))
            announce_revocation(grant);
}

void grants_revoke(mcax_region_t *region)
{
    struct grant *grant, *next;
    DL_FOREACH_SAFE(region->grants, grant, next) {
        end_reply(grant);
        if (grant->is_exposed)
            target_end_holding_gets(grant);
        else
            drop_grant(grant);
    }
}

static void claim_if_dormant(struct grant *grant)
{
    if (grant->region->is_revoked && dormancy_claim(grant->peer, grant->id))
        drop_grant(grant);
}

void grants_claim_dormant(mcax_region_t *region)
{
    struct grant *grant, *next;
    DL_FOREACH_SAFE(region->grants, grant, next)
        claim_if_dormant(grant);
}

/* A revocation may have begun after the peer went dormant, but before this frame was read. */
bool grants_on_dormancy(struct peer *peer, const struct frame *frame)
{
    if (!dormancy_map_words(peer, frame))
        return false;
    struct grant *grant, *next;
    DL_FOREACH_SAFE2(peer_rma(peer)->grants, grant, next, peer_next)
        claim_if_dormant(grant);
    return true;
}

void grants_on_peer_lost(struct peer *peer)
{
    timer_clear(progress_loop(peer->mcax), &peer_rma(peer)->reply_timer);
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
