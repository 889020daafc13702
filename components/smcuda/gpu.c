/*
 * Rkeys for GPU memory. The target exports its allocation as an IPC handle, and the initiator imports it, each through
 * an rcache. smcuda copies nothing itself: it gives the core the imported address, and the core copies from device to
 * device.
 */
#include "smcuda.h"

#include <string.h>

static struct rcache find_cache(const mcax_instance_t *instance, const char *name)
{
    mcax_module_t found = mcax_find_module(instance, "rcache", name);
    return (struct rcache){found.ops, found.module};
}

struct gpu gpu_find(const mcax_instance_t *instance)
{
    mcax_module_t found = mcax_find_module(instance, "accelerator", NULL);
    return (struct gpu){found.ops, found.module, find_cache(instance, "gpusm"), find_cache(instance, "rgpusm")};
}

static mcax_status_t check_ipc_usable(const struct module *module, struct rcache cache, const char *name)
{
    if (!module->config->use_cuda_ipc)
        return mcax_fail(MCAX_UNSUPPORTED, "btl_smcuda_use_cuda_ipc is false");
    return cache.ops ? MCAX_OK : mcax_fail(MCAX_UNSUPPORTED, "the rcache %s is unused; `mcax info` says why", name);
}

static mcax_status_t export_allocation(const struct module *module, const mcax_gpu_memory_t *memory,
                                       mcax_gpu_handle_t *handle)
{
    const struct rcache exports = module->gpu.exports;
    const mcax_rcache_entry_t *entry;
    mcax_status_t status = check_ipc_usable(module, exports, "gpusm");
    if (status == MCAX_OK)
        status = exports.ops->acquire(exports.module, &(mcax_rcache_entry_t){.memory = *memory}, &entry);
    if (status != MCAX_OK)
        return status;
    *handle = entry->handle;
    exports.ops->release(exports.module, entry);
    return MCAX_OK;
}

mcax_status_t gpu_pack_rkey(struct endpoint *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size)
{
    const mcax_gpu_memory_t *gpu = memory->gpu;
    struct gpu_rkey packed = {(uintptr_t)memory->base,
                              (uintptr_t)gpu->base,
                              gpu->size,
                              gpu->id,
                              gpu->device,
                              .allows_same_gpu = endpoint->module->config->use_cuda_ipc_same_gpu};
    mcax_status_t status =
        endpoint->is_this_process ? MCAX_OK : export_allocation(endpoint->module, gpu, &packed.handle);
    *rkey_size = sizeof packed;
    memcpy(rkey, &packed, sizeof packed);
    return status;
}

/* CUDA does not let a process open its own IPC handles. Two contexts of one process use the address as it is. */
static mcax_status_t unpack_own_process_rkey(const struct gpu *gpu, const struct gpu_rkey *rkey,
                                             mcax_btl_attachment_t *attachment)
{
    mcax_gpu_memory_t memory = {0};
    char *address = (char *)(uintptr_t)rkey->address;
    if (!gpu->accelerator || gpu->accelerator->classify(gpu->module, address, &memory) != MCAX_OK || !memory.queue)
        return mcax_fail(MCAX_UNSUPPORTED,
                         "the context that accesses the memory has no accelerator that recognises it as GPU memory");
    *attachment = (mcax_btl_attachment_t){attachment->handle, address, "mapped", .gpu = memory.queue};
    return MCAX_OK;
}

/* Chooses the queue in which to import. Fails if both sides use one GPU and either has turned IPC off for that case. */
static mcax_status_t choose_queue(const struct module *module, const struct gpu_rkey *rkey, mcax_gpu_queue_t **queue)
{
    mcax_gpu_uuid_t ours;
    mcax_status_t status = module->gpu.accelerator->queue_for(module->gpu.module, &rkey->device, queue, &ours);
    if (status == MCAX_OK && memcmp(&ours, &rkey->device, sizeof ours) == 0 &&
        !(module->config->use_cuda_ipc_same_gpu && rkey->allows_same_gpu))
        return mcax_fail(MCAX_UNSUPPORTED,
                         "both processes use the same GPU, and btl_smcuda_use_cuda_ipc_same_gpu is false");
    return status;
}

mcax_status_t gpu_unpack_rkey(struct endpoint *endpoint, const struct gpu_rkey *rkey, size_t size,
                              mcax_btl_attachment_t *attachment)
{
    const struct module *module = endpoint->module;
    const struct rcache imports = module->gpu.imports;
    uint64_t offset = rkey->address - rkey->base;
    if (size > rkey->size || offset > rkey->size - size)
        return mcax_fail(MCAX_INVALID, "the peer's rkey describes a range that lies outside its GPU allocation");
    if (endpoint->is_this_process)
        return unpack_own_process_rkey(&module->gpu, rkey, attachment);

    mcax_rcache_entry_t request = {
        endpoint, {NULL, (char *)(uintptr_t)rkey->base, rkey->size, rkey->id, rkey->device, NULL}, rkey->handle};
    struct unpacked_rkey *unpacked = attachment->handle;
    mcax_status_t status = check_ipc_usable(module, imports, "rgpusm");
    if (status == MCAX_OK)
        status = choose_queue(module, rkey, &request.memory.queue);
    if (status == MCAX_OK)
        status = imports.ops->acquire(imports.module, &request, &unpacked->import);
    if (status == MCAX_OK)
        *attachment = (mcax_btl_attachment_t){unpacked, unpacked->import->memory.base + offset, "cuda_ipc",
                                              .gpu = unpacked->import->memory.queue};
    return status;
}

void gpu_release_import(struct endpoint *endpoint, const mcax_rcache_entry_t *import)
{
    const struct rcache imports = endpoint->module->gpu.imports;
    imports.ops->release(imports.module, import);
    mcax_btl_tidy_later(endpoint->peer);
}

bool gpu_trim_idle(struct endpoint *endpoint)
{
    const struct rcache imports = endpoint->module->gpu.imports;
    return imports.ops && imports.ops->trim(imports.module, endpoint);
}

void smcuda_evict(void *opaque, uint64_t address, uint64_t size)
{
    struct endpoint *endpoint = opaque;
    const struct rcache imports = endpoint->module->gpu.imports;
    if (imports.ops)
        imports.ops->invalidate(imports.module, endpoint, address, size);
}
