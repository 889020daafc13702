/*
 * Rkeys for GPU memory. The target exports its allocation as an IPC handle, and the initiator imports it, each through
 * an rcache. smcuda copies nothing itself: it gives the core the imported address, and the core copies from device to
 * device.
 */
#include "gpu_vmm.h"

#include <stdlib.h>
#include <string.h>

static struct rcache find_cache(const mcax_instance_t *instance, mcax_rcache_role_t role)
{
    mcax_module_t found = mcax_find_rcache(instance, role);
    return (struct rcache){found.ops, found.module};
}

struct gpu gpu_find(const mcax_instance_t *instance)
{
    mcax_module_t found = mcax_find_module(instance, "accelerator", NULL);
    return (struct gpu){found.ops, found.module, .exports = find_cache(instance, MCAX_RCACHE_EXPORTS),
                        .imports = find_cache(instance, MCAX_RCACHE_IMPORTS)};
}

static mcax_status_t check_ipc_usable(const struct module *module, struct rcache cache, const char *name)
{
    if (!module->config->use_cuda_ipc)
        return mcax_fail(MCAX_UNSUPPORTED, "btl_smcuda_use_cuda_ipc is false");
    return cache.ops ? MCAX_OK
                     : mcax_fail(MCAX_UNSUPPORTED,
                                 "the rcache %s is unused, and no other has its role; `mcax info` says why", name);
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

mcax_status_t gpu_pack_rkey(struct endpoint *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                            void **exposure)
{
    const mcax_gpu_memory_t *gpu = memory->gpu;
    if (!endpoint->is_this_process && mcax_gpu_is_vmm(endpoint->module->gpu.accelerator, gpu))
        return vmm_pack_rkey(endpoint, memory, rkey, rkey_size, exposure);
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
    *attachment = (mcax_btl_attachment_t){.mapped = address, .method = "mapped", .gpu = memory.queue};
    return MCAX_OK;
}

/* Only one context on each GPU may import from a process, so `wanted` counts only for its GPU. */
mcax_status_t gpu_choose_queue(const struct module *module, const mcax_gpu_queue_t *wanted,
                               const mcax_gpu_uuid_t *device, bool allows_same_gpu, mcax_gpu_queue_t **queue)
{
    const struct gpu *gpu = &module->gpu;
    const bool has_wish = wanted && gpu->accelerator->device_of;
    const mcax_gpu_uuid_t preferred = has_wish ? gpu->accelerator->device_of(gpu->module, wanted) : *device;
    mcax_gpu_uuid_t ours;
    const mcax_status_t status = gpu->accelerator->queue_for(gpu->module, &preferred, queue, &ours);
    if (status != MCAX_OK)
        return status;
    if (has_wish && memcmp(&ours, &preferred, sizeof ours) != 0)
        return mcax_fail(MCAX_UNSUPPORTED, "the local buffer's CUDA context has been destroyed or reset");
    if (memcmp(&ours, device, sizeof ours) == 0 && !(module->config->use_cuda_ipc_same_gpu && allows_same_gpu))
        return mcax_fail(MCAX_UNSUPPORTED,
                         "both processes use the same GPU, and btl_smcuda_use_cuda_ipc_same_gpu is false");
    return MCAX_OK;
}

mcax_status_t smcuda_import_gpu(void *opaque, mcax_btl_import_t *import)
{
    struct endpoint *endpoint = opaque;
    const struct module *module = endpoint->module;
    struct gpu_rkey rkey;
    if (import->ticket_size == sizeof(struct vmm_rkey))
        return vmm_import(endpoint, import);
    if (import->ticket_size != sizeof rkey)
        return mcax_fail(MCAX_INVALID, "the peer's rkey is not one for GPU memory");
    memcpy(&rkey, import->ticket, sizeof rkey);
    if (import->size == 0 || import->size > rkey.size || rkey.address - rkey.base > rkey.size - import->size)
        return mcax_fail(MCAX_INVALID, "the peer's rkey describes a range that lies outside its GPU allocation");
    if (endpoint->is_this_process)
        return unpack_own_process_rkey(&module->gpu, &rkey, &import->attachment);

    mcax_gpu_queue_t *queue = NULL;
    mcax_status_t status = check_ipc_usable(module, module->gpu.imports, "rgpusm");
    if (status == MCAX_OK && !module->gpu.accelerator)
        return mcax_fail(MCAX_UNSUPPORTED, "this process has no accelerator; `mcax info` says why");
    if (status == MCAX_OK)
        status = gpu_choose_queue(module, import->queue, &rkey.device, rkey.allows_same_gpu, &queue);
    return status == MCAX_OK ? ipc_import(endpoint, &rkey, queue, import) : status;
}

void gpu_release_rkey(struct endpoint *endpoint, struct unpacked_rkey *unpacked)
{
    if (!unpacked->vmm) {
        ipc_release(endpoint, unpacked);
        return;
    }
    vmm_release_import(unpacked->vmm);
    free(unpacked);
}

bool gpu_trim_idle(struct endpoint *endpoint)
{
    ipc_trim_idle(endpoint);
    return vmm_trim_idle(endpoint);
}

void smcuda_evict(void *endpoint, uint64_t address, uint64_t size)
{
    ipc_evict(endpoint, address, size);
    vmm_evict(endpoint, address, size);
}
