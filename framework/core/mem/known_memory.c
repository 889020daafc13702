/* The tree of known ranges, and the filling of each thread's cache. */
#include "core/mem/known_memory.h"

#include "core/mem/gpu_mappings.h"

/*
 * The main thread's stack has no fixed end, and with no limit on it, other mappings can appear in its reported range.
 * The kernel leaves at least 128 MiB below its top free.
 */
enum { MAX_KNOWN_STACK = 64 << 20 };

_Atomic uint64_t known_memory_epoch;

void known_memory_add(mcax_t *mcax, struct known_range *range, const void *base, size_t size,
                      const mcax_gpu_memory_t *gpu)
{
    struct known_memory *known = &mem_of(mcax)->known;
    if (!mem_of(mcax)->gpu.ops || size == 0)
        return;
    *range = (struct known_range){{.start = (uintptr_t)base, .end = (uintptr_t)base + size}, gpu, range->mappings};
    pthread_mutex_lock(&known->mutex);
    range_tree_insert(&known->ranges, &range->node);
    pthread_mutex_unlock(&known->mutex);
}

void known_memory_remove(mcax_t *mcax, struct known_range *range)
{
    struct known_memory *known = &mem_of(mcax)->known;
    if (range->node.end == 0)
        return;
    pthread_mutex_lock(&known->mutex);
    range_tree_remove(&known->ranges, &range->node);
    atomic_fetch_add(&known_memory_epoch, 1);
    pthread_mutex_unlock(&known->mutex);
    range->node.end = 0;
}

/* If it cannot be found, its bytes are classified like any others. */
static void find_own_stack(struct host_cache *cache)
{
    pthread_attr_t attributes;
    void *lowest;
    size_t size;
    cache->has_sought_stack = true;
    mcax_guard_stdio(); /* for the main thread, glibc reads /proc/self/maps */
    const int error = pthread_getattr_np(pthread_self(), &attributes);
    mcax_unguard_stdio(-1);
    if (error != 0)
        return;
    if (pthread_attr_getstack(&attributes, &lowest, &size) == 0) {
        cache->stack.size = smaller(size, MAX_KNOWN_STACK);
        cache->stack.start = (uintptr_t)lowest + size - cache->stack.size;
    }
    pthread_attr_destroy(&attributes);
}

/* The caller holds the mutex, so the range cannot be removed before the epoch has been read. */
static void cache_host_range(struct host_cache *cache, const struct range_node *node)
{
    uint64_t epoch = atomic_load(&known_memory_epoch);
    if (cache->epoch != epoch)
        memset(cache->ranges, 0, sizeof cache->ranges);
    cache->epoch = epoch;
    memmove(cache->ranges + 1, cache->ranges, sizeof cache->ranges - sizeof *cache->ranges);
    cache->ranges[0] = (struct host_range){node->start, node->end - node->start};
}

bool known_memory_find(const mcax_t *mcax, const void *data, size_t size, mcax_gpu_memory_t *memory)
{
    struct thread *thread = thread_self();
    struct known_memory *known = &mem_of(mcax)->known;
    memory->queue = NULL;
    if (unlikely(!thread->host_cache.has_sought_stack))
        find_own_stack(&thread->host_cache);
    if (known_memory_is_cached(thread, data))
        return true;

    pthread_mutex_lock(&known->mutex);
    const struct range_node *node = range_tree_find(known->ranges, (uintptr_t)data, (uintptr_t)data + size);
    const mcax_gpu_memory_t *gpu = node ? container_of(node, struct known_range, node)->gpu : NULL;
    if (gpu)
        *memory = *gpu;
    else if (node)
        cache_host_range(&thread->host_cache, node);
    pthread_mutex_unlock(&known->mutex);
    return node != NULL;
}

struct sighting {
    uintptr_t start;
    uint64_t id;
};

static bool is_stale(const struct range_node *node, const void *arg)
{
    const struct sighting *sighting = arg;
    const struct gpu_mappings *set = container_of(node, struct known_range, node)->mappings;
    const struct gpu_mapping *mapping = set ? gpu_mappings_find(set, larger(sighting->start, node->start)) : NULL;
    return mapping && mapping->memory.id != sighting->id;
}

struct gpu_mappings *known_memory_find_stale(const mcax_t *mcax, uintptr_t start, uintptr_t end, uint64_t id)
{
    struct known_memory *known = &mem_of(mcax)->known;
    pthread_mutex_lock(&known->mutex);
    struct range_node *node = range_tree_search(known->ranges, start, end, is_stale, &(struct sighting){start, id});
    struct gpu_mappings *set = node ? container_of(node, struct known_range, node)->mappings : NULL;
    pthread_mutex_unlock(&known->mutex);
    return set;
}
