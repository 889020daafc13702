/*
 * Imports by CUDA IPC, through the rcache of imports. Opening or closing one can wait for the application's kernels, so
 * the cache is called in ordered jobs. Those run one at a time, which is all the locking that the cache needs. While
 * there is none, a hit or a plain release takes the cache's short cut, under the context's lock.
 */
#include "smcuda.h"

#include <stdlib.h>
#include <utlist.h>

/*
 * What the cache knows as an `owner`: the peer as seen from one queue. So an allocation can be open on several GPUs at
 * once. The endpoint's list only grows, and at its head, so a job can walk the part that it was given.
 */
struct ipc_owner {
    mcax_gpu_queue_t *queue;
    struct ipc_owner *next;
};

/* An attachment's handle. Its job first acquires the entry, and in the end releases it. */
struct ipc_import {
    struct unpacked_rkey unpacked;
    mcax_ordered_job_t job;
    struct endpoint *endpoint;
    const mcax_rcache_entry_t *entry;

    /* Until it is acquired. */
    mcax_btl_import_t *request;
    mcax_rcache_entry_t wanted;
    uint64_t offset; /* of the attached memory in its allocation */
    mcax_status_t status;
};

static const struct rcache *cache_of(const struct endpoint *endpoint)
{
    return &endpoint->module->gpu.imports;
}

static bool is_cache_free(const struct endpoint *endpoint)
{
    return endpoint->module->gpu.import_jobs == 0;
}

/* `finish` must call end_job. */
static void start_job(struct endpoint *endpoint, mcax_ordered_job_t *job, void (*run)(mcax_ordered_job_t *),
                      void (*finish)(mcax_ordered_job_t *))
{
    *job = (mcax_ordered_job_t){.run = run, .finish = finish};
    endpoint->module->gpu.import_jobs++;
    mcax_btl_offload_ordered(endpoint->peer, job);
}

static void end_job(struct endpoint *endpoint)
{
    endpoint->module->gpu.import_jobs--;
}

static struct ipc_import *import_of(mcax_ordered_job_t *job)
{
    return (struct ipc_import *)((char *)job - offsetof(struct ipc_import, job));
}

/* ---- Acquiring ---- */

/* NULL when out of memory. */
static const struct ipc_owner *find_owner(struct endpoint *endpoint, mcax_gpu_queue_t *queue)
{
    struct ipc_owner *owner;
    LL_SEARCH_SCALAR(endpoint->ipc.owners, owner, queue, queue);
    if (owner || !(owner = malloc(sizeof *owner)))
        return owner;
    owner->queue = queue;
    LL_PREPEND(endpoint->ipc.owners, owner);
    return owner;
}

static void fill_attachment(struct ipc_import *import)
{
    const mcax_gpu_memory_t *memory = &import->entry->memory;
    import->request->attachment =
        (mcax_btl_attachment_t){import, memory->base + import->offset, "cuda_ipc", .gpu = memory->queue};
}

static void run_acquire(mcax_ordered_job_t *job)
{
    struct ipc_import *import = import_of(job);
    const struct rcache *cache = cache_of(import->endpoint);
    import->status = cache->ops->acquire(cache->module, &import->wanted, &import->entry);
}

/* It runs in the thread that has run the job, so the cache's error message is still that thread's latest. */
static void finish_acquire(mcax_ordered_job_t *job)
{
    struct ipc_import *import = import_of(job);
    end_job(import->endpoint);
    if (import->status == MCAX_OK)
        fill_attachment(import);
    mcax_btl_imported(import->request, import->status);
    if (import->status != MCAX_OK)
        free(import);
}

mcax_status_t ipc_import(struct endpoint *endpoint, const struct gpu_rkey *rkey, mcax_gpu_queue_t *queue,
                         mcax_btl_import_t *request)
{
    const struct ipc_owner *owner = find_owner(endpoint, queue);
    struct ipc_import *import = owner ? malloc(sizeof *import) : NULL;
    if (!import)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to import a peer's GPU memory");
    const mcax_gpu_memory_t memory = {queue, (char *)(uintptr_t)rkey->base, rkey->size, rkey->id, rkey->device, NULL};
    *import = (struct ipc_import){.unpacked.is_gpu = true,
                                  .endpoint = endpoint,
                                  .request = request,
                                  .wanted = {owner, memory, rkey->handle},
                                  .offset = rkey->address - rkey->base};

    const struct rcache *cache = cache_of(endpoint);
    if (is_cache_free(endpoint) && cache->ops->try_acquire &&
        cache->ops->try_acquire(cache->module, &import->wanted, &import->entry)) {
        fill_attachment(import);
        return MCAX_OK;
    }
    start_job(endpoint, &import->job, run_acquire, finish_acquire);
    return MCAX_BUSY;
}

/* ---- Releasing ---- */

static void run_release(mcax_ordered_job_t *job)
{
    const struct ipc_import *import = import_of(job);
    const struct rcache *cache = cache_of(import->endpoint);
    cache->ops->release(cache->module, import->entry);
}

static void finish_release(mcax_ordered_job_t *job)
{
    end_job(import_of(job)->endpoint);
    free(import_of(job));
}

void ipc_release(struct endpoint *endpoint, struct unpacked_rkey *unpacked)
{
    struct ipc_import *import = (struct ipc_import *)unpacked;
    const struct rcache *cache = cache_of(endpoint);
    endpoint->ipc.may_have_idle = true;
    mcax_btl_tidy_later(endpoint->peer);
    if (is_cache_free(endpoint) && cache->ops->try_release && cache->ops->try_release(cache->module, import->entry))
        free(import);
    else
        start_job(endpoint, &import->job, run_release, finish_release);
}

/* ---- Closing idle imports ---- */

static void run_trim(mcax_ordered_job_t *job)
{
    struct ipc_sweep *sweep = (struct ipc_sweep *)job;
    const struct rcache *cache = cache_of(sweep->endpoint);
    for (const struct ipc_owner *owner = sweep->owners; owner; owner = owner->next)
        sweep->is_any_left |= cache->ops->trim(cache->module, owner);
}

static void finish_trim(mcax_ordered_job_t *job)
{
    const struct ipc_sweep *sweep = (struct ipc_sweep *)job;
    struct ipc_imports *ipc = &sweep->endpoint->ipc;
    end_job(sweep->endpoint);
    ipc->is_trimming = false;
    ipc->may_have_idle |= sweep->is_any_left;
    if (ipc->may_have_idle)
        mcax_btl_tidy_later(sweep->endpoint->peer);
}

void ipc_trim_idle(struct endpoint *endpoint)
{
    struct ipc_imports *ipc = &endpoint->ipc;
    if (!ipc->may_have_idle || ipc->is_trimming)
        return;
    ipc->may_have_idle = false;
    ipc->is_trimming = true;
    ipc->trim = (struct ipc_sweep){.endpoint = endpoint, .owners = ipc->owners};
    start_job(endpoint, &ipc->trim.job, run_trim, finish_trim);
}

static void run_eviction(mcax_ordered_job_t *job)
{
    const struct ipc_sweep *sweep = (struct ipc_sweep *)job;
    const struct rcache *cache = cache_of(sweep->endpoint);
    for (const struct ipc_owner *owner = sweep->owners; owner; owner = owner->next)
        cache->ops->invalidate(cache->module, owner, sweep->address, sweep->size);
}

static void finish_eviction(mcax_ordered_job_t *job)
{
    struct ipc_sweep *sweep = (struct ipc_sweep *)job;
    end_job(sweep->endpoint);
    if (sweep != &sweep->endpoint->ipc.last_eviction)
        free(sweep);
}

/* The eviction of the whole address space ends every connection, and so has a job that needs no allocation. */
void ipc_evict(struct endpoint *endpoint, uint64_t address, uint64_t size)
{
    struct ipc_imports *ipc = &endpoint->ipc;
    if (!ipc->owners)
        return;
    struct ipc_sweep *sweep = size == UINT64_MAX ? &ipc->last_eviction : malloc(sizeof *sweep);
    if (!sweep) {
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left to close the peer's GPU memory");
        mcax_btl_failed(endpoint->peer);
        return;
    }
    *sweep = (struct ipc_sweep){.endpoint = endpoint, .owners = ipc->owners, .address = address, .size = size};
    start_job(endpoint, &sweep->job, run_eviction, finish_eviction);
}

void ipc_destroy(struct endpoint *endpoint)
{
    struct ipc_owner *owner, *next;
    LL_FOREACH_SAFE(endpoint->ipc.owners, owner, next)
        free(owner);
}
