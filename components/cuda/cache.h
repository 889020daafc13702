/*
 * What the two rcaches, gpusm and rgpusm, share. They reach the GPU only through the selected accelerator, and never
 * call the driver.
 */
#ifndef CUDA_CACHE_H
#define CUDA_CACHE_H

#include <mcax/rcache.h>
#include <stdio.h>

struct cache {
    mcax_instance_t *instance;
    uint64_t *counters;
    const mcax_accelerator_ops_t *gpu;
    void *gpu_module;
};

static inline struct cache cache_of(mcax_instance_t *instance)
{
    mcax_module_t found = mcax_find_module(instance, "accelerator", NULL);
    return (struct cache){instance, mcax_counters(instance), found.ops, found.module};
}

/* The `query` of both components: they need an accelerator. The module must begin with a struct cache. */
static inline mcax_status_t cache_query(void *module, int *priority)
{
    (void)priority;
    return ((struct cache *)module)->gpu ? MCAX_OK : mcax_fail(MCAX_UNSUPPORTED, "no accelerator is selected");
}

/* Logs an entry's range and IPC handle at the trace level. */
static inline void cache_log(const struct cache *cache, const char *event, const mcax_rcache_entry_t *entry)
{
    if (!mcax_log_enabled(cache->instance, MCAX_LOG_TRACE))
        return;
    char digits[2 * sizeof entry->handle + 1];
    for (size_t i = 0; i < sizeof entry->handle; i++)
        snprintf(digits + 2 * i, 3, "%02x", entry->handle.bytes[i]);
    mcax_log(cache->instance, MCAX_LOG_TRACE, "%s %zu bytes at %p, handle %s", event, entry->memory.size,
             (void *)entry->memory.base, digits);
}

#endif
