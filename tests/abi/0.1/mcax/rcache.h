/*
 * The rcache framework: caches of what is costly to set up for a piece of GPU memory. A btl asks for one by name.
 *
 * Threads   A btl calls these from inside its own operations, and so under the context's lock.
 * Errors    Return mcax_fail(...): the sentence reaches the user.
 */
#ifndef MCAX_RCACHE_H
#define MCAX_RCACHE_H

#include <mcax/accelerator.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCAX_RCACHE_ABI 1
#define MCAX_RCACHE_COMPONENT(name) MCAX_COMPONENT("rcache", MCAX_RCACHE_ABI, name)

/*
 * As a request, an allocation as its owner sees it; a cache of imports also needs the handle, and the queue to open it
 * in. As an answer, the allocation as this process sees it, and its handle.
 */
typedef struct {
    const void *owner; /* NULL for this process; else any one pointer for each peer */
    mcax_gpu_memory_t memory;
    mcax_gpu_handle_t handle;
} mcax_rcache_entry_t;

/* All are required. */
typedef struct {
    uint32_t size;

    /* Finds or makes the entry, which stays as it is until as many releases. */
    mcax_status_t (*acquire)(void *module, const mcax_rcache_entry_t *request, const mcax_rcache_entry_t **entry);
    void (*release)(void *module, const mcax_rcache_entry_t *entry);
    /* Drops the owner's entries that overlap this range of its addresses: now, or at their last release. */
    void (*invalidate)(void *module, const void *owner, uint64_t address, uint64_t size);
    /* Drops the owner's entries that nobody has used since the last call. Returns whether unused ones are left. */
    bool (*trim)(void *module, const void *owner);
} mcax_rcache_ops_t;

#ifdef __cplusplus
}
#endif

#endif
