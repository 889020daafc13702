/*
 * GPU memory of mcax's own that a peer can import. Where the device allows, it is one physical allocation from
 * cuMemCreate, since a descriptor also passes between PID namespaces, and an IPC handle does not.
 */
#include "accelerator.h"

#include <stdlib.h>

/* The driver packs smaller blocks from cuMemAlloc together, and an importer would reach the neighbours. */
enum { IPC_BLOCK = 2 << 20 };

struct shareable {
    mcax_gpu_queue_t *queue;
    CUdeviceptr base; /* 0 until there is something to free */
    size_t size;
    bool is_vmm, is_mapped;
};

static size_t round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}

/* The mapping keeps the physical memory alive, so its handle is released at once. */
static CUresult create_mapping(const struct driver *cu, struct shareable *memory)
{
    const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = memory->queue->device};
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                            .location = device};
    size_t granularity = 0;
    CUresult result = cu->MemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (result != CUDA_SUCCESS)
        return result;
    memory->size = round_up(memory->size, granularity);
    CUmemGenericAllocationHandle physical = 0;
    result = MAY_OPEN_FILES(cu->MemCreate(&physical, memory->size, &properties, 0));
    if (result != CUDA_SUCCESS)
        return result;

    CUdeviceptr base = 0;
    result = MAY_OPEN_FILES(cu->MemAddressReserve(&base, memory->size, 0, 0, 0));
    if (result == CUDA_SUCCESS) {
        memory->base = base;
        result = MAY_OPEN_FILES(cu->MemMap(base, memory->size, 0, physical, 0));
        memory->is_mapped = result == CUDA_SUCCESS;
    }
    if (result == CUDA_SUCCESS)
        result = MAY_OPEN_FILES(
            cu->MemSetAccess(base, memory->size, &(CUmemAccessDesc){device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    cu->MemRelease(physical);
    return result;
}

static CUresult allocate(const struct driver *cu, struct shareable *memory)
{
    int has_vmm = 0, has_descriptors = 0;
    const CUdevice device = memory->queue->device;
    CUresult result = cu->DeviceGetAttribute(&has_vmm, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device);
    if (result == CUDA_SUCCESS)
        result = cu->DeviceGetAttribute(&has_descriptors,
                                        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device);
    if (result != CUDA_SUCCESS)
        return result;
    memory->is_vmm = has_vmm && has_descriptors;
    if (memory->is_vmm)
        return create_mapping(cu, memory);

    CUdeviceptr base = 0;
    result = MAY_OPEN_FILES(cu->MemAlloc(&base, round_up(memory->size, IPC_BLOCK)));
    if (result == CUDA_SUCCESS)
        memory->base = base;
    return result;
}

mcax_status_t cuda_allocate_shareable(void *opaque, mcax_gpu_queue_t *queue, size_t size, void **base, void **handle)
{
    struct module *module = opaque;
    struct shareable *memory = malloc(sizeof *memory);
    if (!memory)
        return mcax_fail_errno("cannot describe a GPU allocation");
    *memory = (struct shareable){.queue = queue, .size = size};
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK) {
        free(memory);
        return status;
    }
    const CUresult result = allocate(&module->cu, memory);
    queue_leave(module);
    if (result != CUDA_SUCCESS) {
        cuda_free_shareable(module, memory);
        return driver_check(&module->cu, result, "cannot allocate GPU memory");
    }
    *base = (void *)(uintptr_t)memory->base;
    *handle = memory;
    return MCAX_OK;
}

/* A context that is gone has freed its memory from cuMemAlloc. A mapping belongs to no context, and outlives it. */
void cuda_free_shareable(void *opaque, void *handle)
{
    struct module *module = opaque;
    const struct driver *cu = &module->cu;
    struct shareable *memory = handle;
    const bool has_entered = memory->base != 0 && queue_enter_with_retry(module, memory->queue) == MCAX_OK;
    if (memory->is_mapped)
        cu->MemUnmap(memory->base, memory->size);
    if (memory->is_vmm && memory->base != 0)
        cu->MemAddressFree(memory->base, memory->size);
    else if (has_entered)
        cu->MemFree(memory->base);
    if (has_entered)
        queue_leave(module);
    free(memory);
}
