/*
 * The rcache gpusm, a cache of exports: the IPC handle of each of this process's GPU allocations.
 *
 * Entries are found by the allocation's id, so a new allocation at an old address gets a new handle. A handle holds no
 * resource in the driver, so dropping an entry needs no driver call.
 */
#include "cache.h"

#include <stdlib.h>
#include <utlist.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

struct config {
    int entry_limit;
};

enum counter { COUNT_HITS, COUNT_MISSES, COUNT_ENTRIES, COUNTERS };

struct export
{
    mcax_rcache_entry_t entry;
    size_t references;
    UT_hash_handle hh;
    struct export *prev, *next; /* in the module's `idle` list, while `references` is 0 */
};

struct module {
    struct cache cache;
    const struct config *config;
    struct export *by_id, *idle; /* all entries; those with no references, least recently used first */
};

static void drop_export(struct module *module, struct export *export)
{
    HASH_DEL(module->by_id, export); /* NOLINT(clang-analyzer-core.NullDereference): it is in the table */
    DL_DELETE(module->idle, export);
    mcax_count_locked(&module->cache.counters[COUNT_ENTRIES], -1);
    free(export);
}

static mcax_status_t add_export(struct module *module, const mcax_gpu_memory_t *memory,
                                const mcax_rcache_entry_t **entry)
{
    const struct cache *cache = &module->cache;
    struct export *export = malloc(sizeof *export);
    if (!export)
        return mcax_fail_errno("cannot allocate a cache entry for a CUDA IPC handle");
    *export = (struct export){.entry.memory = *memory, .references = 1};
    mcax_status_t status = cache->gpu->share(cache->gpu_module, memory, &export->entry.handle);
    if (status == MCAX_OK)
        HASH_ADD(hh, module->by_id, entry.memory.id, sizeof memory->id, export);
    if (!export->hh.tbl) {
        free(export);
        return status != MCAX_OK ? status : mcax_fail(MCAX_NO_RESOURCE, "no memory is left to cache a CUDA IPC handle");
    }
    mcax_count_locked(&cache->counters[COUNT_ENTRIES], 1);
    cache_log(cache, "exported", &export->entry);
    *entry = &export->entry;
    return MCAX_OK;
}

static mcax_status_t gpusm_acquire(void *opaque, const mcax_rcache_entry_t *request, const mcax_rcache_entry_t **entry)
{
    struct module *module = opaque;
    struct export *export;
    HASH_FIND(hh, module->by_id, &request->memory.id, sizeof request->memory.id, export);
    mcax_count_locked(&module->cache.counters[export ? COUNT_HITS : COUNT_MISSES], 1);
    if (!export)
        return add_export(module, &request->memory, entry);
    if (export->references++ == 0)
        DL_DELETE(module->idle, export);
    *entry = &export->entry;
    return MCAX_OK;
}

static void gpusm_release(void *opaque, const mcax_rcache_entry_t *entry)
{
    struct module *module = opaque;
    struct export *export = (struct export *)entry;
    if (--export->references == 0)
        DL_APPEND(module->idle, export);
    if (module->idle && HASH_COUNT(module->by_id) > (unsigned)module->config->entry_limit)
        drop_export(module, module->idle);
}

/* Drops only idle entries. One that is in use can stay: ids are never reused, so it cannot match a later allocation. */
static void gpusm_invalidate(void *opaque, const void *owner, uint64_t address, uint64_t size)
{
    struct module *module = opaque;
    struct export *export, *next;
    DL_FOREACH_SAFE(module->idle, export, next) {
        uint64_t base = (uintptr_t) export->entry.memory.base;
        if (!owner && (base - address < size || address - base < export->entry.memory.size))
            drop_export(module, export);
    }
}

static bool gpusm_trim(void *module, const void *owner)
{
    gpusm_invalidate(module, owner, 0, UINT64_MAX);
    return false;
}

static mcax_status_t open_module(mcax_instance_t *instance, const void *config, void **opened)
{
    struct module *module = malloc(sizeof *module);
    if (!module)
        return mcax_fail_errno("cannot allocate gpusm's module");
    *module = (struct module){.cache = cache_of(instance), .config = config};
    *opened = module;
    return MCAX_OK;
}

static void close_module(void *module)
{
    gpusm_trim(module, NULL);
    free(module);
}

static const mcax_param_t params[] = {
    {MCAX_INT_PARAM(struct config, entry_limit), .default_text = "4096", .level = 7,
     .help = "The most GPU allocations whose IPC handles are cached."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {
    [COUNT_HITS] = {"hits", "Exports that found their allocation's IPC handle in the cache."},
    [COUNT_MISSES] = {"misses", "Exports that had to ask the driver for an IPC handle."},
    [COUNT_ENTRIES] = {"entries", "IPC handles that are cached now."},
};

static const mcax_rcache_ops_t ops = {
    .size = sizeof ops,
    .acquire = gpusm_acquire,
    .release = gpusm_release,
    .invalidate = gpusm_invalidate,
    .trim = gpusm_trim,
    .role = MCAX_RCACHE_EXPORTS,
};

MCAX_EXPORT const mcax_component_t mcax_rcache_gpusm_component = {
    MCAX_RCACHE_COMPONENT("gpusm"),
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
