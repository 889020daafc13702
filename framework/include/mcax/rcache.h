/*
 * The rcache (registration cache) framework: caches of what is costly to set up for a GPU allocation. The core does not
 * use them. A btl finds one by its role, with mcax_find_rcache:
 *   Exports  The IPC handles of this process's allocations. The built-in one is gpusm.
 *   Imports  The peers' allocations that this process has opened. The built-in one is rgpusm.
 *
 * Rules for every operation:
 *   Threads  A btl calls one operation of a cache at a time. It calls a cache of exports with the context's lock held.
 *            It calls a cache of imports from a helper thread, without that lock, so the operation may block; the two
 *            optional operations are the exception. So only a cache of imports that several btls share needs a lock.
 *   Errors   An operation fails with `return mcax_fail(status, ...)`, and that error message reaches the user.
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
 * Both the request that `acquire` takes and the entry that it returns. The entry starts as a copy of the request, and
 * the cache then fills in what it has set up:
 *   Export  In the request, `owner` is NULL and `memory` is what the accelerator's `classify` gave. The entry must have
 *           `handle` set, from the accelerator's `share`.
 *   Import  In the request, `owner` stands for the peer and `handle` is the peer's IPC handle. `memory` has the
 *           allocation's `base`, `size`, `id` and `device` as the peer sees them, and `queue` is this process's queue
 *           in which to open it. The entry must have `memory.base` set to the address in this process, from the
 *           accelerator's `open`, and `memory.queue` to the queue in which it is open.
 *
 * An address can be reused by a later allocation, so a cached entry matches only if `memory.id` is the same.
 */
typedef struct {
    const void
        *owner; /* NULL for this process; else a pointer that stands for one peer and queue. It is only compared */
    mcax_gpu_memory_t memory;
    mcax_gpu_handle_t handle;
} mcax_rcache_entry_t;

typedef enum { MCAX_RCACHE_EXPORTS = 1, MCAX_RCACHE_IMPORTS = 2 } mcax_rcache_role_t;

/* Every operation is required, except those that are marked as optional. */
typedef struct {
    uint32_t size; /* sizeof(mcax_rcache_ops_t) */

    /*
     * Finds or creates the entry for `request`, and takes a reference to it. The cache owns the entry, and must keep it
     * valid and unchanged while it has references.
     */
    mcax_status_t (*acquire)(void *module, const mcax_rcache_entry_t *request, const mcax_rcache_entry_t **entry);
    /* Drops one reference. The cache may keep an entry that has none, which is then idle. */
    void (*release)(void *module, const mcax_rcache_entry_t *entry);
    /*
     * Drops the entries of `owner` that overlap this range, which is given in the owner's addresses. An idle entry goes
     * at once, and one that is in use goes at its last `release`.
     */
    void (*invalidate)(void *module, const void *owner, uint64_t address, uint64_t size);
    /*
     * Drops the idle entries of `owner` that have not been used since the previous `trim`. Returns whether the owner
     * still has idle entries, in which case the btl calls it again about a second later.
     */
    bool (*trim)(void *module, const void *owner);

    /* A cache that leaves this 0 has a role only if it is named gpusm or rgpusm, and then has that cache's. */
    mcax_rcache_role_t role;

    /*
     * Optional, for imports: short cuts past the helper thread, which are called with the context's lock held. Each
     * does what `acquire` or `release` would if that needs no call of the accelerator, and returns whether it did.
     */
    bool (*try_acquire)(void *module, const mcax_rcache_entry_t *request, const mcax_rcache_entry_t **entry);
    bool (*try_release)(void *module, const mcax_rcache_entry_t *entry);
} mcax_rcache_ops_t;

/* Finds an rcache by its role. Returns the selected one of the highest priority, with `ops` NULL if there is none. */
mcax_module_t mcax_find_rcache(const mcax_instance_t *instance, mcax_rcache_role_t role);

#ifdef __cplusplus
}
#endif

#endif
