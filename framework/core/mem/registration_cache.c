/* The cached registrations of regions, blocks and GPU allocations, and the choice among them. */
#include "core/mem/registration_cache.h"

#include "core/mem/gpu.h"
#include "core/mem/heap.h"

#include <stdlib.h>

/* A registration that has failed for a shortage is tried again after this long. Other failures are final. */
#define RETRY_DELAY SECOND

/* A freed GPU allocation may stay in use while it is registered, so an idle one is dropped after one to two of these.
 */
#define GPU_SWEEP_INTERVAL (2 * SECOND)

struct gpu_registrable {
    mcax_gpu_memory_t memory; /* hashed by its id */
    struct registrable registrable;
    bool was_used; /* since the latest sweep */
    UT_hash_handle hh;
};

static struct registrations *registrations_of(const mcax_t *mcax)
{
    return &mem_of(mcax)->registrations;
}

static size_t size_of(const struct registrable *registrable)
{
    return registrable->node.end - registrable->node.start;
}

/* ---- Eviction ---- */

static void evict(struct registration *registration)
{
    struct domain *domain = registration->domain;
    /* NOLINTBEGIN(clang-analyzer-core.NullDereference): it cannot see that the item is in both lists */
    LL_DELETE2(registration->source->cached, registration, next_of_source);
    DL_DELETE(domain->cached, registration);
    /* NOLINTEND(clang-analyzer-core.NullDereference) */
    if (registration->node.end != 0)
        range_tree_remove(&domain->ready[registration->audience], &registration->node);
    if (registration->state == REGISTRATION_PENDING)
        domain->pending_bytes -= registration->view.size;
    registration->source = NULL;
    if (registration->owner && registration->audience == FOR_RECEIVERS && registration->references > 1) {
        registration->owner->registrations--;
        registration->owner = NULL;
    }
    registration_release(registration);
}

void registrable_evict(struct registrable *registrable)
{
    while (registrable->cached)
        evict(registrable->cached); /* NOLINT(clang-analyzer-unix.Malloc): that takes it out of the list */
}

void registrable_close(mcax_t *mcax, struct registrable *registrable)
{
    if (registrable->node.end == 0)
        return;
    if (registrable->prev)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(registrations_of(mcax)->unindexed, registrable);
    else
        range_tree_remove(&registrations_of(mcax)->ranges, &registrable->node);
    registrable->node.end = 0;
    registrable_evict(registrable);
}

static void drop_gpu_allocation(mcax_t *mcax, struct gpu_registrable *allocation)
{
    registrable_evict(&allocation->registrable);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference,clang-analyzer-unix.Malloc): it misreads uthash */
    HASH_DEL(registrations_of(mcax)->gpu_allocations, allocation);
    free(allocation);
}

bool registrations_evict_all(mcax_t *mcax)
{
    struct registrations *all = registrations_of(mcax);
    const bool has_any = all->domains != NULL;
    timer_clear(progress_loop(mcax), &all->gpu_timer);
    while (all->gpu_allocations)
        drop_gpu_allocation(mcax, all->gpu_allocations); /* NOLINT(clang-analyzer-unix.Malloc) */
    struct domain *domain, *next_domain;
    struct registration *registration, *next;
    LL_FOREACH_SAFE(all->domains, domain, next_domain)
        DL_FOREACH_SAFE(domain->cached, registration, next)
            evict(registration);
    return has_any;
}

/* ---- GPU allocations. Another may get the same address, so they are found only by their ids ---- */

static bool is_in_use(const struct gpu_registrable *allocation)
{
    for (const struct registration *each = allocation->registrable.cached; each; each = each->next_of_source)
        if (each->references > 1)
            return true;
    return false;
}

static void sweep_gpu_allocations(void *mcax)
{
    struct registrations *all = registrations_of(mcax);
    struct gpu_registrable *allocation, *next;
    HASH_ITER(hh, all->gpu_allocations, allocation, next) {
        if (allocation->was_used)
            allocation->was_used = is_in_use(allocation);
        else
            drop_gpu_allocation(mcax, allocation);
    }
    if (all->gpu_allocations)
        timer_set(progress_loop(mcax), &all->gpu_timer, GPU_SWEEP_INTERVAL);
}

static struct gpu_registrable *add_gpu_allocation(mcax_t *mcax, const mcax_gpu_memory_t *memory)
{
    struct registrations *all = registrations_of(mcax);
    struct gpu_registrable *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return NULL;
    *allocation = (struct gpu_registrable){.memory = *memory};
    registrable_init(&allocation->registrable, memory->base, memory->size, &allocation->memory, NULL);
    HASH_ADD(hh, all->gpu_allocations, memory.id, sizeof memory->id, allocation);
    if (!HASH_WAS_ADDED(allocation)) {
        free(allocation);
        return NULL;
    }
    if (all->gpu_timer.when == 0) {
        all->gpu_timer = (struct timer){.fire = sweep_gpu_allocations, .arg = mcax};
        timer_set(progress_loop(mcax), &all->gpu_timer, GPU_SWEEP_INTERVAL);
    }
    return allocation;
}

/* VMM memory may be partly unmapped, and unshareable memory part of a pool, so neither is ever registered whole. */
static struct registrable *gpu_allocation_around(mcax_t *mcax, const struct need *need, bool may_add)
{
    mcax_gpu_memory_t memory;
    if (gpu_find_allocation(mcax, need->base, need->size, &memory) != MCAX_OK || !memory.queue || memory.unshareable ||
        mcax_gpu_is_vmm(gpu_ops(mcax), &memory))
        return NULL;
    struct gpu_registrable *allocation;
    HASH_FIND(hh, registrations_of(mcax)->gpu_allocations, &memory.id, sizeof memory.id, allocation);
    if (!allocation && (!may_add || !(allocation = add_gpu_allocation(mcax, &memory))))
        return NULL;
    allocation->was_used = true;
    return &allocation->registrable;
}

/* ---- One registrable ---- */

static struct registration *find_cached(const struct registrable *registrable, const struct peer *peer,
                                        enum audience audience)
{
    struct registration *each = registrable->cached;
    while (each && (each->domain->btl != peer->transport.connection.domain || each->audience != audience))
        each = each->next_of_source;
    return each;
}

static bool has_failed_for_shortage(const struct registration *registration)
{
    return registration->state == REGISTRATION_FAILED && registration->status == MCAX_NO_RESOURCE;
}

/* Returns no reference of the caller's. */
static struct registration *find_or_create(struct peer *peer, struct registrable *source, enum audience audience,
                                           bool is_only_read)
{
    struct registration *found = find_cached(source, peer, audience);
    if (found && !(has_failed_for_shortage(found) && clock_now() - found->failed_at >= RETRY_DELAY))
        return found;

    const mcax_btl_memory_t memory = {
        .base = (void *)source->node.start, .size = size_of(source), .gpu = source->gpu, .is_only_read = is_only_read};
    struct registration *fresh = registration_create(peer, &memory);
    if (!fresh)
        return NULL;
    fresh->source = source;
    fresh->audience = audience;
    fresh->owner = source->owner;
    if (fresh->owner)
        fresh->owner->registrations++;
    fresh->domain->pending_bytes += memory.size;
    DL_APPEND(fresh->domain->cached, fresh);
    if (found)
        evict(found);
    LL_PREPEND2(source->cached, fresh, next_of_source);
    return fresh;
}

struct registration *registration_for_holder(struct peer *peer, struct registrable *range)
{
    struct registration *registration = find_or_create(peer, range, FOR_HOLDERS, range->owner->is_only_read);
    return registration ? registration_retain(registration) : NULL;
}

/* ---- The local side of a transfer or a message ---- */

static struct registrable *range_around(mcax_t *mcax, const struct need *need)
{
    struct registrations *all = registrations_of(mcax);
    for (struct registrable *range = all->unindexed; range; range = range->next) {
        range_tree_insert(&all->ranges, &range->node);
        range->prev = NULL;
    }
    all->unindexed = NULL;
    struct range_node *node = range_tree_find(all->ranges, (uintptr_t)need->base, (uintptr_t)need->base + need->size);
    return node ? container_of(node, struct registrable, node) : NULL;
}

/*
 * A block outlives the regions in it, which may be made for one request each. But a region that is most of its block is
 * the better choice, since an attach would register it anyway.
 */
static struct registrable *choose_registrable(mcax_t *mcax, const struct need *need)
{
    struct registrable *range = range_around(mcax, need);
    if (need->is_gpu)
        return range ? range : gpu_allocation_around(mcax, need, true);
    struct registrable *block = heap_registrable_of(mcax, need->base, need->size);
    return range && (!block || (!need->is_message && size_of(range) > size_of(block) / 2)) ? range : block;
}

struct registration *registration_find_ready(struct peer *peer, const struct need *need)
{
    const struct domain *domain = domain_find(peer);
    if (!domain)
        return NULL;
    const uintptr_t start = (uintptr_t)need->base, end = start + need->size;
    struct range_node *node = range_tree_find(domain->ready[FOR_RECEIVERS], start, end);
    if (!node && !need->is_message)
        node = range_tree_find(domain->ready[FOR_HOLDERS], start, end);
    if (node)
        return registration_retain(container_of(node, struct registration, node));

    const struct registrable *allocation = need->is_gpu ? gpu_allocation_around(peer->mcax, need, false) : NULL;
    struct registration *cached = allocation ? find_cached(allocation, peer, FOR_RECEIVERS) : NULL;
    return registration_is_ready(cached) ? registration_retain(cached) : NULL;
}

static bool may_cache(const struct peer *peer, const struct need *need)
{
    return need->is_gpu || need->bytes >= peer->transport.connection.domain->min_size_to_cache;
}

/* After a shortage there may still be room for host memory of just this transfer. */
struct registration *registration_find_or_cache(struct peer *peer, const struct need *need)
{
    struct registration *registration = registration_find_ready(peer, need);
    if (registration || !may_cache(peer, need))
        return registration;
    struct registrable *source = choose_registrable(peer->mcax, need);
    if (!source)
        return NULL;
    const struct registration_owner *owner = source->owner;
    registration = find_or_create(peer, source, owner && !need->is_message ? owner->audience : FOR_RECEIVERS,
                                  need->is_only_read && owner && owner->is_only_read);
    return registration && (need->is_gpu || !has_failed_for_shortage(registration)) ? registration_retain(registration)
                                                                                    : NULL;
}

/* The gaps between the spans would be pinned too. And registrations of one domain may have to take turns. */
static bool is_cheaper_than_copying(const struct peer *peer, const struct need *need)
{
    const struct domain *domain = domain_find(peer);
    return need->bytes >= peer->transport.connection.domain->min_size_to_register &&
           need->size - need->size / 4 <= need->bytes &&
           (!domain || registration_is_worth_awaiting(need, domain->pending_bytes));
}

struct registration *registration_for_once(struct peer *peer, const struct need *need)
{
    mcax_gpu_memory_t gpu;
    const mcax_btl_memory_t memory = {
        .base = need->base, .size = need->size, .gpu = need->is_gpu ? &gpu : NULL, .is_only_read = need->is_only_read};
    const bool is_wanted = need->is_gpu
                               ? gpu_find_allocation(peer->mcax, need->base, need->size, &gpu) == MCAX_OK && gpu.queue
                               : is_cheaper_than_copying(peer, need);
    return is_wanted ? registration_create(peer, &memory) : NULL;
}

bool registration_is_possible(struct peer *peer, const struct need *need)
{
    return need->is_gpu || is_cheaper_than_copying(peer, need) ||
           (may_cache(peer, need) && choose_registrable(peer->mcax, need));
}
