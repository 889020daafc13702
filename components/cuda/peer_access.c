/*
 * Peer access between two GPUs of this process. Without it the driver still copies from one to the other, but through
 * the host, and says nothing. Access that mcax has enabled stays enabled, since the application may have come to rely
 * on it.
 */
#include "accelerator.h"
#include "vmm.h"

mcax_gpu_uuid_t cuda_device_of(void *module, const mcax_gpu_queue_t *queue)
{
    (void)module;
    return queue->uuid;
}

static mcax_status_t check_topology(const struct driver *cu, CUdevice from, CUdevice to)
{
    int is_possible = 0;
    const CUresult result = cu->DeviceCanAccessPeer(&is_possible, from, to);
    if (result == CUDA_SUCCESS && !is_possible)
        return mcax_fail(MCAX_UNSUPPORTED, "GPU %d has no peer access to GPU %d; see `nvidia-smi topo -p2p r`", from,
                         to);
    return driver_check(cu, result, "cannot find out whether two GPUs have peer access");
}

static mcax_status_t enable_for_context(const struct module *module, mcax_gpu_queue_t *queue, mcax_gpu_queue_t *holder)
{
    const mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    const CUresult result = MAY_OPEN_FILES(module->cu.CtxEnablePeerAccess(holder->context, 0));
    queue_leave(module);
    return result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
               ? MCAX_OK
               : driver_check(&module->cu, result, "cannot enable peer access between two GPUs");
}

/* Access to VMM memory is set for each mapping, whole, and a context's peer access does not cover it. */
static mcax_status_t enable_for_mappings(struct module *module, mcax_gpu_queue_t *queue, mcax_gpu_queue_t *holder,
                                         const char *base, size_t size)
{
    mcax_gpu_memory_t first, last;
    mcax_status_t status = cuda_find_mapping(module, holder, base, &first);
    if (status == MCAX_OK)
        status = cuda_find_mapping(module, holder, base + size - 1, &last);
    return status == MCAX_OK ? cuda_allow_access(module, queue, first.base, last.base + last.size - first.base)
                             : status;
}

mcax_status_t cuda_reach(void *opaque, mcax_gpu_queue_t *queue, mcax_gpu_queue_t *holder, char *base, size_t size)
{
    struct module *module = opaque;
    mcax_gpu_memory_t memory;
    mcax_status_t status = check_topology(&module->cu, queue->device, holder->device);
    if (status == MCAX_OK)
        status = cuda_classify(module, base, &memory);
    if (status != MCAX_OK)
        return status;
    if (!memory.queue)
        return mcax_fail(MCAX_INVALID, "the GPU memory at %p has been freed", (void *)base);
    if (memory.id & MCAX_GPU_ID_VMM)
        return enable_for_mappings(module, queue, holder, base, size);
    if (memory_is_pooled(module, base)) /* a pool's access is the application's to set, for all of its memory */
        return mcax_fail(MCAX_UNSUPPORTED, "the memory is from a pool on another GPU, which peer access does not "
                                           "cover; use cudaMalloc, not cudaMallocAsync");
    return enable_for_context(module, queue, holder);
}
