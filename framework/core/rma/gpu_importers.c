/* The table of exported GPU allocations and their importers, and eviction. */
#include "core/rma/gpu_importers.h"

#include "core/mem/gpu_import.h"
#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/peer/state.h"
#include "core/progress/call.h"
#include "core/rma/remap.h"

#include <stdlib.h>

/* A btl closes an import that only messages have used well within this time, so its record can expire then. */
#define LONGEST_IDLE_IMPORT (5 * SECOND)

struct importer {
    mcax_peer_t peer;
    UT_hash_handle hh;
};

struct gpu_allocation {
    uint64_t id;
    mcax_range_t exported; /* its addresses; empty until it has an importer */
    size_t regions;
    struct importer *importers;
    size_t count_after_sweep; /* of importers */
    int64_t exported_at;
    struct gpu_allocation *prev, *next; /* in `unregistered`, while it has no region */
    UT_hash_handle hh;
};

static void free_allocation(mcax_t *mcax, struct gpu_allocation *allocation)
{
    struct importer *importer = allocation->importers;
    HASH_CLEAR(hh, allocation->importers);
    for (struct importer *next; importer; importer = next) {
        next = importer->hh.next;
        free(importer);
    }
    HASH_DEL(rma_of(mcax)->allocations,
             allocation); /* NOLINT(clang-analyzer-core.NullDereference): it is in the table */
    free(allocation);
}

void importers_expire(mcax_t *mcax, int64_t exported_before)
{
    struct gpu_allocation *allocation, *next;
    DL_FOREACH_SAFE(rma_of(mcax)->unregistered, allocation, next) {
        if (allocation->exported_at >= exported_before)
            break;
        DL_DELETE(rma_of(mcax)->unregistered, allocation);
        free_allocation(mcax, allocation);
    }
}

/* Finds or creates the record, and takes it out of `unregistered`. NULL when out of memory. */
static struct gpu_allocation *open_allocation(mcax_t *mcax, uint64_t id)
{
    struct gpu_allocation *allocation;
    HASH_FIND(hh, rma_of(mcax)->allocations, &id, sizeof id, allocation);
    if (allocation && allocation->regions == 0)
        DL_DELETE(rma_of(mcax)->unregistered, allocation);
    if (allocation || !(allocation = malloc(sizeof *allocation)))
        return allocation;
    *allocation = (struct gpu_allocation){.id = id};
    HASH_ADD(hh, rma_of(mcax)->allocations, id, sizeof id, allocation);
    if (HASH_WAS_ADDED(allocation))
        return allocation;
    free(allocation);
    return NULL;
}

/* Peers that import an allocation for messages keep it, so it goes back among those that have no region. */
static void undo_registration(mcax_region_t *region)
{
    for (struct region_range *range = region->ranges; range < region->ranges + region->layout.count; range++) {
        if (range->allocation && --range->allocation->regions == 0)
            DL_APPEND(rma_of(region->mcax)->unregistered, range->allocation);
        range->allocation = NULL;
    }
}

bool importers_on_register(mcax_region_t *region)
{
    for (size_t i = 0; i < region->layout.count && region->shape.access != 0; i++) {
        struct region_range *range = &region->ranges[i];
        if (!range->gpu.queue)
            continue;
        range->allocation = open_allocation(region->mcax, range->gpu.id);
        if (!range->allocation) {
            undo_registration(region);
            return false;
        }
        range->allocation->regions++;
    }
    return true;
}

/* NULL once that peer is gone. */
static struct peer *importing_peer(const mcax_t *mcax, const struct importer *importer)
{
    struct peer *peer = peer_find_any(mcax, importer->peer);
    return peer && peer->state != PEER_GONE ? peer : NULL;
}

static void request_eviction(mcax_region_t *region, mcax_range_t range, struct peer *peer)
{
    struct grant *grant = grant_create(peer, region, 0);
    if (!grant) {
        peer_fail_no_memory(peer);
        return;
    }
    grant->is_exposed = true;
    const struct eviction eviction = {grant->id, (uintptr_t)range.memory, range.size};
    if (!peer_is_lost(peer))
        control_send(peer, FRAME_EVICT, &eviction, sizeof eviction);
}

static void evict_allocation(mcax_region_t *region, struct gpu_allocation *allocation)
{
    for (const struct importer *importer = allocation->importers; importer; importer = importer->hh.next)
        if (importing_peer(region->mcax, importer))
            request_eviction(region, allocation->exported, importing_peer(region->mcax, importer));
    free_allocation(region->mcax, allocation);
}

/* A message from VMM memory exports only the mappings that it touches, under an id that is not the region's. */
static void evict_runs_of_messages(mcax_region_t *region)
{
    struct gpu_allocation *run, *next;
    DL_FOREACH_SAFE(rma_of(region->mcax)->unregistered, run, next) {
        if (gpu_mappings_overlap(&region->mappings->set, run->exported)) {
            DL_DELETE(rma_of(region->mcax)->unregistered, run);
            evict_allocation(region, run);
        }
    }
}

void importers_on_revoke(mcax_region_t *region)
{
    if (region_has_vmm(region) && region->is_revoked && region->shape.access != 0)
        evict_runs_of_messages(region);
    for (struct region_range *range = region->ranges; range < region->ranges + region->layout.count; range++) {
        struct gpu_allocation *allocation = range->allocation;
        range->allocation = NULL;
        if (allocation && --allocation->regions == 0)
            evict_allocation(region, allocation);
    }
}

/* A long-lived allocation sees any number of peers come and go. This runs whenever its table has doubled. */
static void sweep_importers(const mcax_t *mcax, struct gpu_allocation *allocation)
{
    struct importer *importer, *next;
    HASH_ITER(hh, allocation->importers, importer, next) {
        if (!importing_peer(mcax, importer)) {
            HASH_DEL(allocation->importers, importer); /* NOLINT(clang-analyzer-unix.Malloc): it misreads uthash */
            free(importer);
        }
    }
    allocation->count_after_sweep = HASH_COUNT(allocation->importers); /* NOLINT(clang-analyzer-unix.Malloc) */
}

bool importers_add(struct peer *peer, const mcax_gpu_memory_t *memory)
{
    mcax_t *mcax = peer->mcax;
    int64_t now = clock_now();
    importers_expire(mcax, now - LONGEST_IDLE_IMPORT);
    struct gpu_allocation *allocation = open_allocation(mcax, memory->id);
    if (!allocation)
        return false;
    allocation->exported = (mcax_range_t){memory->base, memory->size};
    allocation->exported_at = now;
    if (allocation->regions == 0)
        DL_APPEND(rma_of(mcax)->unregistered, allocation);

    struct importer *importer;
    HASH_FIND(hh, allocation->importers, &peer->id, sizeof peer->id, importer);
    if (importer)
        return true;
    if (HASH_COUNT(allocation->importers) > 2 * allocation->count_after_sweep)
        sweep_importers(peer->mcax, allocation);

    importer = malloc(sizeof *importer);
    if (!importer)
        return false;
    importer->peer = peer->id;
    HASH_ADD(hh, allocation->importers, peer, sizeof importer->peer, importer);
    if (HASH_WAS_ADDED(importer))
        return true;
    free(importer);
    return false;
}

/* ---- mcax_evict_gpu_imports ---- */

/* A lost peer may hold its imports until it is gone. */
static void abandon_eviction(struct op *op)
{
    if (op->peer->state == PEER_GONE)
        op_finish(op);
}

static const struct op_type eviction_type = {
    .name = "eviction of GPU imports", .cancel = op_fail_cancelled, .abandon = abandon_eviction};

/* It asks every peer that was ever given an rkey, since the table forgets allocations that have no region. */
mcax_status_t mcax_evict_gpu_imports(mcax_t *mcax, mcax_completion_t *done)
{
    if (!mcax)
        return call_refuse(done, fail_null("mcax"));
    if (!call_may_use(mcax, thread_self(), done))
        return call_refuse_completion(done);
    struct call call;
    call_begin(&call, mcax, progress_enter(mcax), done);
    call.is_for_link = true;
    struct op *first = NULL;
    struct peer *peer, *next;
    HASH_ITER(hh, peers_of(mcax)->by_context, peer, next) {
        if (peer->is_self || peer->state != PEER_READY || !peer->transport.has_exported_gpu)
            continue;
        struct op *op = peer_adopt_op(peer, call_start(&call, &eviction_type));
        if (!op && !first)
            return call_end(&call, MCAX_NO_RESOURCE);
        if (!op) {
            op_record_failure(first, MCAX_NO_RESOURCE, mcax_last_error());
            break;
        }
        first = first ? first : op;
        control_send(peer, FRAME_EVICT_ALL, &(uint64_t){op->id}, sizeof(uint64_t));
    }
    return call_end(&call, MCAX_OK);
}

/* The operation is unknown if it was cancelled. */
bool importers_on_evicted(struct peer *peer, const struct frame *frame)
{
    uint64_t id;
    if (!frame_read_word(frame, &id))
        return false;
    struct op *op = peer_find_op(peer, (uint32_t)id, &eviction_type);
    if (op)
        op_finish(op);
    return true;
}

/* ---- The importer's side ---- */

/* An import that is still in use closes when its remote is detached, and that remote has a grant of its own. */
bool importer_on_evict(struct peer *peer, const struct frame *frame)
{
    const struct eviction *eviction = frame->body;
    if (frame->size != sizeof *eviction || eviction->size == UINT64_MAX)
        return false;
    btl_evict(peer, eviction->address, eviction->size);
    gpu_import_confirm_closes(peer, FRAME_DETACH, eviction->grant);
    return true;
}

/* No allocation starts at address 0, and btl.h keeps the size UINT64_MAX for the end of a connection. */
bool importer_on_evict_all(struct peer *peer, const struct frame *frame)
{
    uint64_t id;
    if (!frame_read_word(frame, &id))
        return false;
    btl_evict(peer, 1, UINT64_MAX - 1);
    gpu_import_confirm_closes(peer, FRAME_EVICTED, id);
    return true;
}
