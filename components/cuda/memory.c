/* Tells host memory from GPU memory, and pins, exports, imports and allocates memory. */
#include "accelerator.h"
#include "vmm.h"

#include <errno.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(CUipcMemHandle) == sizeof(mcax_gpu_handle_t) && sizeof(CUuuid) == sizeof(mcax_gpu_uuid_t),
               "the driver's handles and UUIDs are passed without conversion");

/*
 * The results of cuPointerGetAttributes. Zero the struct first: the driver leaves some fields untouched, and writes
 * only part of others.
 */
struct attributes {
    uint64_t type, is_managed, is_mapped;
    CUcontext context;
    CUdeviceptr base;
    size_t size;
    unsigned long long id;
    CUmemoryPool pool;
    int ordinal;
};

/* One query, since each takes the driver's lock and searches its allocations. */
static CUresult get_attributes(const struct driver *cu, const void *pointer, struct attributes *attributes)
{
    static CUpointer_attribute wanted[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,     CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_BUFFER_ID,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_MAPPED,
    };
    void *outputs[] = {&attributes->type, &attributes->is_managed, &attributes->context,
                       &attributes->base, &attributes->size,       &attributes->id,
                       &attributes->pool, &attributes->ordinal,    &attributes->is_mapped};
    return cu->PointerGetAttributes(sizeof wanted / sizeof *wanted, wanted, outputs, device_pointer(pointer));
}

bool memory_is_pooled(const struct module *module, const void *pointer)
{
    struct attributes found = {0};
    return get_attributes(&module->cu, pointer, &found) == CUDA_SUCCESS && found.pool;
}

static bool is_vmm(const struct attributes *memory)
{
    return !memory->context && !memory->pool && !memory->is_managed;
}

/*
 * For a reserved address with nothing mapped, the driver gives the reservation as its range. NVIDIA does not say what
 * its type and its device are. Memory that the driver does not know has no range.
 */
static bool is_only_reserved(const struct attributes *memory)
{
    return memory->size > 0 && !memory->is_mapped && is_vmm(memory);
}

static const char *why_unshareable(const struct attributes *memory)
{
    if (memory->is_managed)
        return "the buffer is managed memory, which CUDA IPC cannot share; use cudaMalloc";
    if (memory->pool)
        return "the buffer is from a memory pool, which CUDA IPC cannot share; use cudaMalloc, not cudaMallocAsync";
    if (is_vmm(memory))
        return "the buffer is from cuMemMap, which CUDA IPC cannot share";
    return NULL;
}

/*
 * Whether the CPU can read this address, which it cannot for a device's memory. A futex call that wakes and moves no
 * waiter only reads its word, and unlike process_vm_readv, no container forbids it.
 */
static bool is_cpu_readable(const void *pointer)
{
    const uintptr_t word = (uintptr_t)pointer / sizeof(uint32_t) * sizeof(uint32_t);
    return syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0L, 0L, &(uint32_t){0}, 0L) == 0 || errno == EAGAIN;
}

/*
 * If CUDA is not initialised, every pointer is host memory. That answer is never cached, since the application may
 * initialise CUDA before the next call. If the driver fails to answer, as it may after a kernel has faulted, the page
 * tables decide, so that the process can still send messages.
 */
mcax_status_t cuda_classify(void *opaque, const void *pointer, mcax_gpu_memory_t *memory)
{
    struct module *module = opaque;
    struct attributes found = {0};
    memory->queue = NULL;
    CUresult result = get_attributes(&module->cu, pointer, &found);
    if (result == CUDA_SUCCESS && is_only_reserved(&found))
        return is_cpu_readable(pointer) ? MCAX_OK : vmm_fail_unmapped(pointer);
    if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_NO_DEVICE ||
        (result >= CUDA_ERROR_SYSTEM_NOT_READY && result <= CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE) ||
        (result == CUDA_SUCCESS && found.type != CU_MEMORYTYPE_DEVICE && !found.is_managed))
        return MCAX_OK;
    if (result != CUDA_SUCCESS)
        return is_cpu_readable(pointer)
                   ? MCAX_OK
                   : driver_check(&module->cu, result, "the buffer is not host memory, and CUDA cannot describe it");

    mcax_gpu_queue_t *queue = NULL;
    mcax_status_t status = found.context ? queue_of_context(module, found.context, &queue)
                                         : queue_of_primary(module, found.ordinal, &queue);
    const uint64_t id = (found.id + 1) | (is_vmm(&found) ? MCAX_GPU_ID_VMM : 0);
    if (status == MCAX_OK && queue)
        *memory = (mcax_gpu_memory_t){queue,       (char *)(uintptr_t)found.base, found.size, id,
                                      queue->uuid, why_unshareable(&found)};
    return status;
}

/* Ends a queue_enter that was made for one driver call, and turns that call's result into a status. */
static mcax_status_t queue_leave_and_check(const struct module *module, CUresult result, const char *what)
{
    queue_leave(module);
    return driver_check(&module->cu, result, what);
}

mcax_status_t cuda_pin(void *opaque, mcax_gpu_queue_t *queue, void *base, size_t size)
{
    const struct module *module = opaque;
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    return queue_leave_and_check(module,
                                 MAY_OPEN_FILES(module->cu.MemHostRegister(
                                     base, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)),
                                 "cannot pin host memory");
}

void cuda_unpin(void *opaque, mcax_gpu_queue_t *queue, void *base)
{
    const struct module *module = opaque;
    if (queue_enter_with_retry(module, queue) == MCAX_OK)
        queue_leave_and_check(module, module->cu.MemHostUnregister(base), "cannot unpin host memory");
}

mcax_status_t cuda_export(void *opaque, const mcax_gpu_memory_t *memory, mcax_gpu_handle_t *handle)
{
    const struct module *module = opaque;
    if (memory->unshareable)
        return mcax_fail(MCAX_UNSUPPORTED, "%s", memory->unshareable);
    if (memory->id & MCAX_GPU_ID_VMM)
        return mcax_fail(MCAX_UNSUPPORTED, "the buffer is from cuMemMap, which CUDA IPC cannot share");
    mcax_status_t status = queue_enter(module, memory->queue);
    if (status != MCAX_OK)
        return status;
    return queue_leave_and_check(
        module, MAY_OPEN_FILES(module->cu.IpcGetMemHandle((CUipcMemHandle *)handle, device_pointer(memory->base))),
        "cannot make a CUDA IPC handle");
}

mcax_status_t cuda_import(void *opaque, mcax_gpu_queue_t *queue, const mcax_gpu_handle_t *handle, char **base)
{
    const struct module *module = opaque;
    mcax_status_t status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    CUipcMemHandle given;
    CUdeviceptr opened = 0;
    memcpy(&given, handle, sizeof given);
    CUresult result = MAY_OPEN_FILES(module->cu.IpcOpenMemHandle(&opened, given, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    *base = (char *)(uintptr_t)opened;
    status = queue_leave_and_check(
        module, result, "cannot open the peer's CUDA IPC handle; its GPU may be out of this process's reach");
    return result == CUDA_ERROR_ALREADY_MAPPED || result == CUDA_ERROR_OUT_OF_MEMORY ? MCAX_BUSY : status;
}

void cuda_close_import(void *opaque, mcax_gpu_queue_t *queue, char *base)
{
    const struct module *module = opaque;
    if (queue_enter_with_retry(module, queue) == MCAX_OK &&
        queue_leave_and_check(module, module->cu.IpcCloseMemHandle(device_pointer(base)),
                              "cannot close a CUDA IPC handle") != MCAX_OK)
        mcax_log(module->instance, MCAX_LOG_WARNING, "%s", mcax_last_error());
}

mcax_status_t cuda_allocate(void *opaque, size_t size, void **memory)
{
    struct module *module = opaque;
    const struct driver *cu = &module->cu;
    CUdevice device = 0;
    CUresult result = MAY_OPEN_FILES(cu->Init(0));
    if (driver_check(cu, result == CUDA_SUCCESS ? cu->DeviceGet(&device, 0) : result, "there is no usable GPU") !=
        MCAX_OK)
        return MCAX_UNSUPPORTED;
    mcax_gpu_queue_t *queue = NULL;
    mcax_status_t status = queue_of_primary(module, device, &queue);
    if (status == MCAX_OK)
        status = queue_enter(module, queue);
    if (status != MCAX_OK)
        return status;
    CUdeviceptr pointer = 0;
    result = MAY_OPEN_FILES(cu->MemAlloc(&pointer, size));
    *memory = (void *)(uintptr_t)pointer;
    return queue_leave_and_check(module, result, "cannot allocate GPU memory");
}

mcax_status_t cuda_deallocate(void *opaque, void *memory)
{
    const struct module *module = opaque;
    mcax_gpu_memory_t found;
    mcax_status_t status = cuda_classify(opaque, memory, &found);
    if (status == MCAX_OK && !found.queue)
        return mcax_fail(MCAX_INVALID, "%p is not GPU memory, or is already freed", memory);
    if (status == MCAX_OK)
        status = queue_enter(module, found.queue);
    if (status != MCAX_OK)
        return status;
    return queue_leave_and_check(module, module->cu.MemFree(device_pointer(memory)), "cannot free GPU memory");
}
