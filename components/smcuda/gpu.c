/* GPU memory. The owner exports its allocation and the holder opens it; the core then copies from device to device. */
#include "smcuda.h"

#include <string.h>
#include <unistd.h>

static struct cache find_cache(const mcax_instance_t *instance, const char *name)
{
    mcax_module_t found = mcax_find_module(instance, "rcache", name);
    return (struct cache){found.ops, found.module};
}

struct gpu gpu_find(const mcax_instance_t *instance)
{
    mcax_module_t found = mcax_find_module(instance, "accelerator", NULL);
    return (struct gpu){found.ops, found.module, find_cache(instance, "gpusm"), find_cache(instance, "rgpusm")};
}

/* A process cannot open its own handles, and need not. */
static bool is_this_process(const struct endpoint *endpoint)
{
    return endpoint->pid == getpid();
}

static mcax_status_t check_usable(const struct module *module, struct cache cache, const char *name)
{
    if (!module->config->use_cuda_ipc)
        return mcax_fail(MCAX_UNSUPPORTED, "btl_smcuda_use_cuda_ipc is false");
    return cache.ops ? MCAX_OK : mcax_fail(MCAX_UNSUPPORTED, "the rcache %s is unused; `mcax info` says why", name);
}

static mcax_status_t export(const struct module *module, const mcax_gpu_memory_t *memory, mcax_gpu_handle_t *handle)
{
    const struct cache exports = module->gpu.exports;
    const mcax_rcache_entry_t *entry;
    mcax_status_t status = check_usable(module, exports, "gpusm");
    if (status == MCAX_OK)
        status = exports.ops->acquire(exports.module, &(mcax_rcache_entry_t){.memory = *memory}, &entry);
    if (status != MCAX_OK)
        return status;
    *handle = entry->handle;
    exports.ops->release(exports.module, entry);
    return MCAX_OK;
}

mcax_status_t gpu_expose(struct endpoint *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size)
{
    const mcax_gpu_memory_t *gpu = memory->gpu;
    struct gpu_ticket made = {(uintptr_t)memory->base,
                              (uintptr_t)gpu->base,
                              gpu->size,
                              gpu->id,
                              gpu->device,
                              .allows_same_gpu = endpoint->module->config->use_cuda_ipc_same_gpu};
    mcax_status_t status = is_this_process(endpoint) ? MCAX_OK : export(endpoint->module, gpu, &made.handle);
    *ticket_size = sizeof made;
    memcpy(ticket, &made, sizeof made);
    return status;
}

static mcax_status_t attach_own(const struct gpu *gpu, const struct gpu_ticket *ticket,
                                mcax_btl_attachment_t *attachment)
{
    mcax_gpu_memory_t memory = {0};
    char *address = (char *)(uintptr_t)ticket->address;
    if (!gpu->accelerator || gpu->accelerator->classify(gpu->module, address, &memory) != MCAX_OK || !memory.queue)
        return mcax_fail(MCAX_UNSUPPORTED, "the receiving context has no accelerator that knows the memory");
    *attachment = (mcax_btl_attachment_t){attachment->handle, address, "mapped", .gpu = memory.queue};
    return MCAX_OK;
}

static mcax_status_t choose_queue(const struct module *module, const struct gpu_ticket *ticket,
                                  mcax_gpu_queue_t **queue)
{
    mcax_gpu_uuid_t ours;
    mcax_status_t status = module->gpu.accelerator->queue_for(module->gpu.module, &ticket->device, queue, &ours);
    if (status == MCAX_OK && memcmp(&ours, &ticket->device, sizeof ours) == 0 &&
        !(module->config->use_cuda_ipc_same_gpu && ticket->allows_same_gpu))
        return mcax_fail(MCAX_UNSUPPORTED, "both use one GPU, and btl_smcuda_use_cuda_ipc_same_gpu is false");
    return status;
}

mcax_status_t gpu_attach(struct endpoint *endpoint, const struct gpu_ticket *ticket, size_t size,
                         mcax_btl_attachment_t *attachment)
{
    const struct module *module = endpoint->module;
    const struct cache imports = module->gpu.imports;
    uint64_t offset = ticket->address - ticket->base;
    if (size > ticket->size || offset > ticket->size - size)
        return mcax_fail(MCAX_INVALID, "the peer's GPU memory is smaller than it said");
    if (is_this_process(endpoint))
        return attach_own(&module->gpu, ticket, attachment);

    mcax_rcache_entry_t request = {
        endpoint,
        {NULL, (char *)(uintptr_t)ticket->base, ticket->size, ticket->id, ticket->device, NULL},
        ticket->handle};
    struct attachment *made = attachment->handle;
    mcax_status_t status = check_usable(module, imports, "rgpusm");
    if (status == MCAX_OK)
        status = choose_queue(module, ticket, &request.memory.queue);
    if (status == MCAX_OK)
        status = imports.ops->acquire(imports.module, &request, &made->import);
    if (status == MCAX_OK)
        *attachment = (mcax_btl_attachment_t){made, made->import->memory.base + offset, "cuda_ipc",
                                              .gpu = made->import->memory.queue};
    return status;
}

void gpu_detach(struct endpoint *endpoint, const mcax_rcache_entry_t *import)
{
    const struct cache imports = endpoint->module->gpu.imports;
    imports.ops->release(imports.module, import);
    mcax_btl_tidy_later(endpoint->peer);
}

bool gpu_tidy(struct endpoint *endpoint)
{
    const struct cache imports = endpoint->module->gpu.imports;
    return imports.ops && imports.ops->trim(imports.module, endpoint);
}

void smcuda_evict(void *opaque, uint64_t address, uint64_t size)
{
    struct endpoint *endpoint = opaque;
    const struct cache imports = endpoint->module->gpu.imports;
    if (imports.ops)
        imports.ops->invalidate(imports.module, endpoint, address, size);
}
