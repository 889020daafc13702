/*
 * A peer keeps a GPU allocation open after it has detached, since opening is slow, and while it does the owner's free
 * frees nothing. So the owner notes who has borrowed each allocation, and recalls it with the last region.
 */
#include "core/region.h"

#include <stdlib.h>

/* A btl closes what only messages have opened well within this. */
#define LONGEST_IDLE_LOAN (5 * SECOND)

struct loan {
    mcax_peer_t peer;
    UT_hash_handle hh;
};

struct allocation {
    uint64_t id;
    size_t regions;
    struct loan *loans;
    size_t count_after_sweep;
    int64_t lent_at;
    struct allocation *prev, *next; /* among those with no region, oldest first */
    UT_hash_handle hh;
};

static void forget(mcax_t *mcax, struct allocation *allocation)
{
    struct loan *loan = allocation->loans;
    HASH_CLEAR(hh, allocation->loans);
    for (struct loan *next; loan; loan = next) {
        next = loan->hh.next;
        free(loan);
    }
    HASH_DEL(mcax->gpu.allocations, allocation); /* NOLINT(clang-analyzer-core.NullDereference): it is in the table */
    free(allocation);
}

void loans_expire(mcax_t *mcax, int64_t lent_before)
{
    struct allocation *allocation, *next;
    DL_FOREACH_SAFE(mcax->gpu.unregistered, allocation, next) {
        if (allocation->lent_at >= lent_before)
            break;
        DL_DELETE(mcax->gpu.unregistered, allocation);
        forget(mcax, allocation);
    }
}

/* Finds or makes it, and takes it off the list of those with no region. NULL when out of memory. */
static struct allocation *take_allocation(mcax_t *mcax, uint64_t id)
{
    struct allocation *allocation;
    HASH_FIND(hh, mcax->gpu.allocations, &id, sizeof id, allocation);
    if (allocation && allocation->regions == 0)
        DL_DELETE(mcax->gpu.unregistered, allocation);
    if (allocation || !(allocation = malloc(sizeof *allocation)))
        return allocation;
    *allocation = (struct allocation){.id = id};
    HASH_ADD(hh, mcax->gpu.allocations, id, sizeof id, allocation);
    if (HASH_WAS_ADDED(allocation))
        return allocation;
    free(allocation);
    return NULL;
}

bool loans_open(mcax_region_t *region)
{
    region->allocation = take_allocation(region->mcax, region->gpu.id);
    if (region->allocation)
        region->allocation->regions++;
    return region->allocation != NULL;
}

static struct peer *borrower(const mcax_t *mcax, const struct loan *loan)
{
    struct peer *peer = table_find(&mcax->peers, loan->peer);
    return peer && peer->state != PEER_GONE ? peer : NULL;
}

static void recall(mcax_region_t *region, struct peer *peer)
{
    struct hold *hold = hold_create(peer, region, 0);
    if (!hold) {
        peer_fail_memory(peer);
        return;
    }
    hold->is_exposed = true;
    const struct eviction eviction = {hold->id, (uintptr_t)region->gpu.base, region->gpu.size};
    if (!peer_is_lost(peer))
        control_send(peer, FRAME_EVICT, &eviction, sizeof eviction);
}

void loans_recall(mcax_region_t *region)
{
    struct allocation *allocation = region->allocation;
    region->allocation = NULL;
    if (!allocation || --allocation->regions > 0)
        return;

    for (const struct loan *loan = allocation->loans; loan; loan = loan->hh.next)
        if (borrower(region->mcax, loan))
            recall(region, borrower(region->mcax, loan));
    forget(region->mcax, allocation);
}

/* A pool outlives any number of peers. */
static void forget_the_gone(const mcax_t *mcax, struct allocation *allocation)
{
    struct loan *loan, *next;
    HASH_ITER(hh, allocation->loans, loan, next) {
        if (!borrower(mcax, loan)) {
            HASH_DEL(allocation->loans, loan); /* NOLINT(clang-analyzer-unix.Malloc): it misreads uthash */
            free(loan);
        }
    }
    allocation->count_after_sweep = HASH_COUNT(allocation->loans); /* NOLINT(clang-analyzer-unix.Malloc) */
}

bool loan_record(struct peer *peer, const mcax_gpu_memory_t *memory)
{
    mcax_t *mcax = peer->mcax;
    int64_t now = clock_now();
    loans_expire(mcax, now - LONGEST_IDLE_LOAN);
    struct allocation *allocation = take_allocation(mcax, memory->id);
    if (!allocation)
        return false;
    allocation->lent_at = now;
    if (allocation->regions == 0)
        DL_APPEND(mcax->gpu.unregistered, allocation);

    struct loan *loan;
    HASH_FIND(hh, allocation->loans, &peer->id, sizeof peer->id, loan);
    if (loan)
        return true;
    if (HASH_COUNT(allocation->loans) > 2 * allocation->count_after_sweep)
        forget_the_gone(peer->mcax, allocation);

    loan = malloc(sizeof *loan);
    if (!loan)
        return false;
    loan->peer = peer->id;
    HASH_ADD(hh, allocation->loans, peer, sizeof loan->peer, loan);
    if (HASH_WAS_ADDED(loan))
        return true;
    free(loan);
    return false;
}

static void evict(struct peer *peer, uint64_t address, uint64_t size)
{
    if (peer->btl && peer->btl->ops->evict)
        peer->btl->ops->evict(peer->connection.endpoint, address, size);
}

/* What is still in use closes before its own remote confirms. */
void loan_on_evict(struct peer *peer, const struct eviction *eviction)
{
    evict(peer, eviction->address, eviction->size);
    control_send(peer, FRAME_DETACH, &eviction->hold, sizeof eviction->hold);
}

void loans_return(struct peer *peer)
{
    evict(peer, 0, UINT64_MAX);
}
