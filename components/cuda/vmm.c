/*
 * Describes, exports and imports the mappings of VMM memory. Whether physical memory can be exported, and whether as a
 * descriptor or as a fabric handle, was fixed by the application's cuMemCreate. No state is kept here: a mapping holds
 * its physical memory, so every handle is released as soon as it has been exported or mapped.
 */
#include "vmm.h"

#include "accelerator.h"

struct identity {
    uint64_t id;           /* 0 if nothing is mapped */
    uint64_t handle_types; /* CU_MEM_HANDLE_TYPE_* */
};

/* The finaliser of SplitMix64. Ids are added up, so neighbouring numbers must give unrelated ones. */
static uint64_t scramble(uint64_t value)
{
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
}

/*
 * NVIDIA does not say whether a buffer id belongs to a mapping or to its whole reservation. The block id belongs to the
 * physical memory, but a driver may not know that attribute. So the id is made of both. This needs no current context.
 */
static CUresult identify(const struct driver *cu, CUdeviceptr base, struct identity *identity)
{
    static CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MAPPED, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                           CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES};
    uint64_t is_mapped = 0, buffer = 0, block = 0; /* the driver writes only part of some */
    *identity = (struct identity){0};
    void *outputs[] = {&is_mapped, &buffer, &identity->handle_types};
    CUresult result = cu->PointerGetAttributes(sizeof wanted / sizeof *wanted, wanted, outputs, base);
    if (result != CUDA_SUCCESS || !is_mapped)
        return result;
    result = cu->PointerGetAttribute(&block, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, base);
    identity->id = scramble(scramble(scramble(base) + buffer) + block) | MCAX_GPU_ID_VMM;
    return result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED ? CUDA_SUCCESS : result;
}

mcax_status_t cuda_identify_mapping(void *opaque, const void *base, uint64_t *id)
{
    const struct module *module = opaque;
    struct identity identity;
    const CUresult result = identify(&module->cu, device_pointer(base), &identity);
    *id = identity.id;
    return driver_check(&module->cu, result, "cannot identify a mapping of GPU memory");
}

mcax_status_t vmm_fail_unmapped(const void *pointer)
{
    return mcax_fail(
        MCAX_INVALID,
        "no GPU memory is mapped at %p; the buffer has been freed, or reaches into an unmapped part of its "
        "reservation",
        pointer);
}

struct mapping {
    CUdeviceptr base;
    size_t size;
    struct identity identity;
};

/* It needs a current context. */
static mcax_status_t describe(const struct driver *cu, const void *pointer, struct mapping *mapping)
{
    *mapping = (struct mapping){0};
    CUresult result = cu->MemGetAddressRange(&mapping->base, &mapping->size, device_pointer(pointer));
    if (result == CUDA_SUCCESS)
        result = identify(cu, mapping->base, &mapping->identity);
    if (result == CUDA_ERROR_NOT_FOUND || result == CUDA_ERROR_INVALID_VALUE ||
        (result == CUDA_SUCCESS && mapping->identity.id == 0))
        return vmm_fail_unmapped(pointer);
    return driver_check(cu, result, "cannot find a mapping of GPU memory");
}

static CUmemLocation location_of(const mcax_gpu_queue_t *queue)
{
    return (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, queue->device};
}

/*
 * Memory that the application opened with cuIpcOpenMemHandle need not report a context, and is then taken for VMM
 * memory. It is mapped, yet has no access flags. That sets *is_ipc_import, and is no error.
 */
static mcax_status_t check_access(const struct driver *cu, const mcax_gpu_queue_t *queue, CUdeviceptr base,
                                  bool *is_ipc_import)
{
    const CUmemLocation location = location_of(queue);
    unsigned long long access = CU_MEM_ACCESS_FLAGS_PROT_NONE;
    const CUresult result = cu->MemGetAccess(&access, &location, base);
    *is_ipc_import = result == CUDA_ERROR_INVALID_VALUE;
    if (*is_ipc_import)
        return MCAX_OK;
    if (result == CUDA_SUCCESS && access == CU_MEM_ACCESS_FLAGS_PROT_NONE)
        return mcax_fail(MCAX_INVALID, "GPU %d may not access the memory that is mapped at %#llx; call cuMemSetAccess",
                         queue->device, base);
    return driver_check(cu, result, "cannot find out which GPUs may access a mapping");
}

/* 0 if it cannot be exported. A descriptor is preferred, since a fabric handle also needs a common IMEX channel. */
static CUmemAllocationHandleType handle_type_of(const struct mapping *mapping)
{
    const uint64_t types = mapping->identity.handle_types;
    return types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                            : types & CU_MEM_HANDLE_TYPE_FABRIC;
}

static const char no_handle_type[] =
    "the buffer is from a cuMemCreate that asked for no shareable handle type, as the expandable_segments of old "
    "PyTorch do; ask for a descriptor or a fabric handle there, or use cudaMalloc";
static const char imported_already[] =
    "the buffer was imported by CUDA IPC, which cannot pass it on; let its owner share it";

mcax_status_t cuda_find_mapping(void *opaque, mcax_gpu_queue_t *queue, const void *pointer, mcax_gpu_memory_t *memory)
{
    const struct module *module = opaque;
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    struct mapping mapping;
    bool is_ipc_import = false;
    status = describe(&module->cu, pointer, &mapping);
    if (status == MCAX_OK)
        status = check_access(&module->cu, queue, mapping.base, &is_ipc_import);
    queue_leave(module);
    *memory = (mcax_gpu_memory_t){.queue = queue,
                                  .base = (char *)(uintptr_t)mapping.base,
                                  .size = mapping.size,
                                  .id = mapping.identity.id,
                                  .device = queue->uuid,
                                  .unshareable = is_ipc_import              ? imported_already
                                                 : handle_type_of(&mapping) ? NULL
                                                                            : no_handle_type};
    return status;
}

/* ---- Exporting ---- */

/* The mapping is described after it was retained, so if it is replaced meanwhile, the id shows a change. */
static mcax_status_t export_retained(const struct driver *cu, CUmemGenericAllocationHandle handle, const void *base,
                                     mcax_gpu_export_t *exported)
{
    struct mapping mapping;
    const mcax_status_t status = describe(cu, base, &mapping);
    if (status != MCAX_OK)
        return status;
    if (mapping.base != device_pointer(base))
        return mcax_fail(MCAX_INVALID, "no mapping of GPU memory starts at %p any more", base);
    const CUmemAllocationHandleType type = handle_type_of(&mapping);
    if (!type)
        return mcax_fail(MCAX_UNSUPPORTED, "%s", no_handle_type);

    *exported = (mcax_gpu_export_t){.size = mapping.size, .id = mapping.identity.id, .fd = -1};
    if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        return driver_check(cu, MAY_OPEN_FILES(cu->MemExportToShareableHandle(&exported->handle, handle, type, 0)),
                            "cannot export GPU memory as a fabric handle");
    mcax_guard_stdio();
    const CUresult result = cu->MemExportToShareableHandle(&exported->fd, handle, type, 0);
    exported->fd = mcax_unguard_stdio(result == CUDA_SUCCESS ? exported->fd : -1);
    return driver_check(cu, result == CUDA_SUCCESS && exported->fd < 0 ? CUDA_ERROR_OUT_OF_MEMORY : result,
                        "cannot export GPU memory as a descriptor (`ulimit -n` limits those)");
}

mcax_status_t cuda_export_mapping(void *opaque, mcax_gpu_queue_t *queue, const void *base, mcax_gpu_export_t *exported)
{
    const struct module *module = opaque;
    const struct driver *cu = &module->cu;
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    CUmemGenericAllocationHandle handle = 0;
    status = driver_check(cu, cu->MemRetainAllocationHandle(&handle, (void *)base),
                          "cannot get the handle of a mapping of GPU memory");
    if (status == MCAX_OK) {
        status = export_retained(cu, handle, base, exported);
        cu->MemRelease(handle);
    }
    queue_leave(module);
    return status;
}

/* ---- Importing ---- */

static mcax_status_t import_handle(const struct driver *cu, const mcax_gpu_export_t *exported,
                                   CUmemGenericAllocationHandle *handle)
{
    if (exported->fd >= 0)
        return driver_check(cu,
                            MAY_OPEN_FILES(cu->MemImportFromShareableHandle(handle, (void *)(intptr_t)exported->fd,
                                                                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)),
                            "cannot import the peer's GPU memory from its descriptor");
    mcax_gpu_handle_t fabric = exported->handle;
    return driver_check(cu,
                        MAY_OPEN_FILES(cu->MemImportFromShareableHandle(handle, &fabric, CU_MEM_HANDLE_TYPE_FABRIC)),
                        "cannot import the peer's GPU memory from its fabric handle; both processes need the same "
                        "IMEX channel");
}

mcax_status_t cuda_map_export(void *opaque, mcax_gpu_queue_t *queue, char **base, size_t size, size_t offset,
                              const mcax_gpu_export_t *exported)
{
    const struct module *module = opaque;
    const struct driver *cu = &module->cu;
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    CUdeviceptr start = device_pointer(*base);
    if (!start)
        status = driver_check(cu, MAY_OPEN_FILES(cu->MemAddressReserve(&start, size, 0, 0, 0)),
                              "cannot reserve addresses for the peer's GPU memory");
    CUmemGenericAllocationHandle handle = 0;
    if (status == MCAX_OK) {
        *base = (char *)(uintptr_t)start;
        status = import_handle(cu, exported, &handle);
    }
    if (status == MCAX_OK) {
        status = driver_check(cu, MAY_OPEN_FILES(cu->MemMap(start + offset, exported->size, 0, handle, 0)),
                              "cannot map the peer's GPU memory");
        cu->MemRelease(handle);
    }
    queue_leave(module);
    return status;
}

mcax_status_t cuda_allow_access(void *opaque, mcax_gpu_queue_t *queue, char *base, size_t size)
{
    const struct module *module = opaque;
    const mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    const CUmemAccessDesc access = {location_of(queue), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUresult result = MAY_OPEN_FILES(module->cu.MemSetAccess(device_pointer(base), size, &access, 1));
    queue_leave(module);
    return driver_check(&module->cu, result,
                        "cannot get access to the peer's GPU memory; its GPU may be out of this process's reach");
}

/* Mappings belong to no context, so they must be unmapped even if the queue's is gone. */
void cuda_unmap(void *opaque, mcax_gpu_queue_t *queue, char *base, size_t size, size_t mapped)
{
    const struct module *module = opaque;
    const struct driver *cu = &module->cu;
    const bool has_entered = queue_enter_with_retry(module, queue) == MCAX_OK;
    const CUresult unmapped = mapped > 0 ? cu->MemUnmap(device_pointer(base), mapped) : CUDA_SUCCESS;
    const CUresult freed = cu->MemAddressFree(device_pointer(base), size);
    if (has_entered)
        queue_leave(module);
    if (freed != CUDA_ERROR_DEINITIALIZED &&
        driver_check(cu, unmapped != CUDA_SUCCESS ? unmapped : freed, "cannot unmap a peer's GPU memory") != MCAX_OK)
        mcax_log(module->instance, MCAX_LOG_WARNING, "%s", mcax_last_error());
}
