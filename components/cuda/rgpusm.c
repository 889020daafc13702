/*
 * The rcache rgpusm, a cache of imports: the peers' GPU allocations that this process has opened by their IPC handles.
 *
 * Opening one takes about a millisecond, so an import stays open after its last use. But while it is open, its owner's
 * cudaFree does not release the memory. So an idle import is closed after a second or two, or sooner if size_limit is
 * reached.
 *
 * Each btl makes its own calls one at a time, but several btls may share the cache, so it has a mutex.
 */
#include "cache.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <utlist.h>

struct config {
    size_t size_limit;
    bool leave_pinned, empty_cache;
};

enum counter { COUNT_HITS, COUNT_MISSES, COUNT_STALE, COUNT_EVICTED, COUNT_ENTRIES, COUNT_BYTES, COUNTERS };

struct import {
    mcax_rcache_entry_t entry;
    uint64_t address; /* of the allocation, in its owner's address space */
    size_t references;
    bool is_listed;             /* it is in the tree; if not, it is closed at its last release */
    bool is_recent;             /* released since the last trim */
    struct import *prev, *next; /* in the module's `idle` list, while `references` is 0 */
};

struct module {
    struct cache cache;
    const struct config *config;
    pthread_mutex_t mutex;
    void *tree;          /* a tsearch tree, by owner and address; no two of its ranges overlap */
    struct import *idle; /* the imports with no references, least recently used first */
    size_t open_bytes;   /* of all open imports, which size_limit limits */
};

static void add_to_counter(const struct module *module, enum counter counter, int64_t change)
{
    mcax_count_locked(&module->cache.counters[counter], change);
}

/* Overlapping ranges compare equal. */
static int compare_imports(const void *left, const void *right)
{
    const struct import *a = left, *b = right;
    if (a->entry.owner != b->entry.owner)
        return (uintptr_t)a->entry.owner < (uintptr_t)b->entry.owner ? -1 : 1;
    if (a->address < b->address)
        return b->address - a->address < a->entry.memory.size ? 0 : -1;
    return a->address - b->address < b->entry.memory.size ? 0 : 1;
}

static struct import *find_import(const struct module *module, const void *owner, uint64_t address, uint64_t size)
{
    const struct import range = {.entry = {.owner = owner, .memory.size = size}, .address = address};
    struct import **found = tfind(&range, &module->tree, compare_imports);
    return found ? *found : NULL;
}

static void close_import(struct module *module, struct import *import)
{
    const mcax_gpu_memory_t *memory = &import->entry.memory;
    cache_log(&module->cache, "closed", &import->entry);
    module->cache.gpu->close(module->cache.gpu_module, memory->queue, memory->base);
    add_to_counter(module, COUNT_ENTRIES, -1);
    module->open_bytes -= memory->size;
    add_to_counter(module, COUNT_BYTES, -(int64_t)memory->size);
    free(import);
}

/* Takes an import out of the cache. An idle one is closed now, and one that is in use at its last release. */
static void drop_import(struct module *module, struct import *import)
{
    tdelete(import, &module->tree, compare_imports);
    import->is_listed = false;
    if (import->references > 0)
        return;
    DL_DELETE(module->idle, import); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    close_import(module, import);
}

/* Closes the idle imports of `owner`, or of every owner if that is NULL. Returns whether there were any. */
static bool evict_idle(struct module *module, const void *owner)
{
    bool has_evicted = false;
    struct import *import, *next;
    DL_FOREACH_SAFE(module->idle, import, next) {
        if (!owner || import->entry.owner == owner) {
            drop_import(module, import);
            add_to_counter(module, COUNT_EVICTED, 1);
            has_evicted = true;
        }
    }
    return has_evicted;
}

static bool is_over_limit(const struct module *module, size_t more)
{
    return module->config->size_limit > 0 && module->open_bytes + more > module->config->size_limit;
}

static void make_room(struct module *module, size_t size)
{
    if (module->config->empty_cache && is_over_limit(module, size))
        evict_idle(module, NULL);
    while (module->idle && is_over_limit(module, size)) {
        drop_import(module, module->idle); /* NOLINT(clang-analyzer-unix.Malloc): that takes it off the list */
        add_to_counter(module, COUNT_EVICTED, 1);
    }
}

/*
 * MCAX_BUSY means that an earlier import is in the way. The driver packs small allocations into one block, so that
 * import may be a freed neighbour whose range does not overlap this one. Close the owner's idle imports and retry, and
 * then everyone's.
 */
static mcax_status_t open_import(struct module *module, mcax_rcache_entry_t *entry)
{
    const struct cache *cache = &module->cache;
    mcax_status_t status;
    do
        status = cache->gpu->open(cache->gpu_module, entry->memory.queue, &entry->handle, &entry->memory.base);
    while (status == MCAX_BUSY && (evict_idle(module, entry->owner) || evict_idle(module, NULL)));
    return status == MCAX_BUSY ? MCAX_SYSTEM : status;
}

static mcax_status_t add_import(struct module *module, const mcax_rcache_entry_t *request,
                                const mcax_rcache_entry_t **entry)
{
    struct import *import = malloc(sizeof *import);
    if (!import)
        return mcax_fail_errno("cannot allocate a cache entry for a peer's GPU memory");
    *import = (struct import){*request, (uintptr_t)request->memory.base, .references = 1};
    make_room(module, request->memory.size);
    mcax_status_t status = open_import(module, &import->entry);
    if (status != MCAX_OK) {
        free(import);
        return status;
    }
    import->is_listed = tsearch(import, &module->tree, compare_imports) != NULL;
    add_to_counter(module, COUNT_ENTRIES, 1);
    module->open_bytes += request->memory.size;
    add_to_counter(module, COUNT_BYTES, (int64_t)request->memory.size);
    cache_log(&module->cache, "opened", &import->entry);
    *entry = &import->entry;
    return MCAX_OK;
}

static bool acquire_cached(struct module *module, const mcax_rcache_entry_t *request, const mcax_rcache_entry_t **entry)
{
    const mcax_gpu_memory_t *wanted = &request->memory;
    struct import *import = find_import(module, request->owner, (uintptr_t)wanted->base, wanted->size);
    if (!import || import->entry.memory.id != wanted->id || import->entry.memory.queue != wanted->queue ||
        import->address != (uintptr_t)wanted->base || import->entry.memory.size != wanted->size)
        return false;
    if (import->references++ == 0)
        DL_DELETE(module->idle, import);
    add_to_counter(module, COUNT_HITS, 1);
    *entry = &import->entry;
    return true;
}

static mcax_status_t acquire_anew(struct module *module, const mcax_rcache_entry_t *request,
                                  const mcax_rcache_entry_t **entry)
{
    /* The owner has freed whatever overlaps it, and reused the addresses; or that is open in another queue. */
    const mcax_gpu_memory_t *wanted = &request->memory;
    for (struct import *stale; (stale = find_import(module, request->owner, (uintptr_t)wanted->base, wanted->size));) {
        drop_import(module, stale);
        add_to_counter(module, COUNT_STALE, 1);
    }
    add_to_counter(module, COUNT_MISSES, 1);
    return add_import(module, request, entry);
}

static void release_import(struct module *module, struct import *import)
{
    if (--import->references > 0)
        return;
    if (!import->is_listed) {
        close_import(module, import);
        return;
    }
    import->is_recent = true;
    DL_APPEND(module->idle, import);
    if (!module->config->leave_pinned)
        drop_import(module, import);
    make_room(module, 0);
}

/* ---- The operations ---- */

static bool rgpusm_try_acquire(void *opaque, const mcax_rcache_entry_t *request, const mcax_rcache_entry_t **entry)
{
    struct module *module = opaque;
    if (pthread_mutex_trylock(&module->mutex) != 0)
        return false;
    const bool is_hit = acquire_cached(module, request, entry);
    pthread_mutex_unlock(&module->mutex);
    return is_hit;
}

static mcax_status_t rgpusm_acquire(void *opaque, const mcax_rcache_entry_t *request, const mcax_rcache_entry_t **entry)
{
    struct module *module = opaque;
    pthread_mutex_lock(&module->mutex);
    const mcax_status_t status =
        acquire_cached(module, request, entry) ? MCAX_OK : acquire_anew(module, request, entry);
    pthread_mutex_unlock(&module->mutex);
    return status;
}

static void rgpusm_release(void *opaque, const mcax_rcache_entry_t *entry)
{
    struct module *module = opaque;
    pthread_mutex_lock(&module->mutex);
    release_import(module, (struct import *)entry);
    pthread_mutex_unlock(&module->mutex);
}

static bool rgpusm_try_release(void *opaque, const mcax_rcache_entry_t *entry)
{
    struct module *module = opaque;
    struct import *import = (struct import *)entry;
    if (pthread_mutex_trylock(&module->mutex) != 0)
        return false;
    const bool closes_nothing =
        import->references > 1 || (import->is_listed && module->config->leave_pinned && !is_over_limit(module, 0));
    if (closes_nothing)
        release_import(module, import);
    pthread_mutex_unlock(&module->mutex);
    return closes_nothing;
}

static void rgpusm_invalidate(void *opaque, const void *owner, uint64_t address, uint64_t size)
{
    struct module *module = opaque;
    pthread_mutex_lock(&module->mutex);
    for (struct import *import; (import = find_import(module, owner, address, size));)
        drop_import(module, import);
    pthread_mutex_unlock(&module->mutex);
}

static bool rgpusm_trim(void *opaque, const void *owner)
{
    struct module *module = opaque;
    bool is_any_left = false;
    struct import *import, *next;
    pthread_mutex_lock(&module->mutex);
    DL_FOREACH_SAFE(module->idle, import, next) {
        if (import->entry.owner == owner && import->is_recent) {
            import->is_recent = false;
            is_any_left = true;
        } else if (import->entry.owner == owner) {
            drop_import(module, import);
            add_to_counter(module, COUNT_EVICTED, 1);
        }
    }
    pthread_mutex_unlock(&module->mutex);
    return is_any_left;
}

static mcax_status_t open_module(mcax_instance_t *instance, const void *config, void **opened)
{
    struct module *module = malloc(sizeof *module);
    if (!module)
        return mcax_fail_errno("cannot allocate rgpusm's module");
    *module = (struct module){.cache = cache_of(instance), .config = config, .mutex = PTHREAD_MUTEX_INITIALIZER};
    *opened = module;
    return MCAX_OK;
}

static void close_module(void *module)
{
    evict_idle(module, NULL);
    free(module);
}

static const mcax_param_t params[] = {
    {MCAX_SIZE_PARAM(struct config, size_limit), .default_text = "16g", .level = 4,
     .help = "How much of peers' GPU memory may be open before the least recently used allocation is closed; 0 is no "
             "limit. An allocation that is in use is never closed."},
    {MCAX_BOOL_PARAM(struct config, leave_pinned), .default_text = "true", .level = 4,
     .help = "Keep a peer's allocation open for a second or two after its last use."},
    {MCAX_BOOL_PARAM(struct config, empty_cache), .default_text = "false", .level = 6,
     .help = "At size_limit, close every idle allocation, and not only the least recently used."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {
    [COUNT_HITS] = {"hits", "Imports that found the peer's allocation already open."},
    [COUNT_MISSES] = {"misses", "Imports that had to open the peer's allocation."},
    [COUNT_STALE] = {"stale", "Open allocations that were dropped because their owner had reused the address."},
    [COUNT_EVICTED] = {"evicted", "Allocations that were closed to make room, or because they were idle."},
    [COUNT_ENTRIES] = {"entries", "Peers' allocations that are open now."},
    [COUNT_BYTES] = {"bytes", "The total size of the peers' allocations that are open now."},
};

static const mcax_rcache_ops_t ops = {
    .size = sizeof ops,
    .acquire = rgpusm_acquire,
    .release = rgpusm_release,
    .invalidate = rgpusm_invalidate,
    .trim = rgpusm_trim,
    .role = MCAX_RCACHE_IMPORTS,
    .try_acquire = rgpusm_try_acquire,
    .try_release = rgpusm_try_release,
};

MCAX_EXPORT const mcax_component_t mcax_rcache_rgpusm_component = {
    MCAX_RCACHE_COMPONENT("rgpusm"),
    .version = PACKAGE_VERSION,
    .priority = 50,
    .ops = &ops,
    .params = params,
    .config_size = sizeof(struct config),
    .counters = counters,
    .open = open_module,
    .query = cache_query,
    .close = close_module,
};
