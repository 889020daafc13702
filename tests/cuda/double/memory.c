/* Allocations of each kind, and what a pointer is. Device addresses fault on the CPU, and are reused at once. */
#include "double.h"

#include <search.h>
#include <sys/mman.h>

/* Small allocations share blocks in the first zone; the others lie in the second, and imports in the third. */
#define GIB ((uint64_t)1 << 30)
#define LARGE_ZONE GIB
#define IMPORT_ZONE (40 * GIB)
#define ARENA_SIZE (64 * GIB)
enum { SMALL = 1 << 20, SMALL_UNIT = 512 };

struct allocation *allocations;
static void *tree;
static CUdeviceptr arena;
static unsigned long long newest_id;
static struct CUmemPoolHandle_st {
    char unused;
} pools[MAX_DEVICES];

static int compare(const void *left, const void *right)
{
    const struct allocation *a = left, *b = right;
    return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

static struct allocation *overlap(CUdeviceptr address, size_t size)
{
    struct allocation **found = tfind(&(struct allocation){.address = address, .size = size}, &tree, compare);
    return found ? *found : NULL;
}

struct allocation *allocation_at(CUdeviceptr address)
{
    return overlap(address, 1);
}

bool is_device_address(CUdeviceptr address)
{
    return arena && address - arena < ARENA_SIZE;
}

static CUdeviceptr find_room(enum kind kind, size_t size)
{
    if (!arena) {
        void *area = mmap(NULL, ARENA_SIZE + BLOCK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (area == MAP_FAILED)
            return 0;
        arena = round_up((uintptr_t)area, BLOCK);
    }
    bool is_small = size <= SMALL && kind != IMPORTED && kind != RESERVED;
    CUdeviceptr at = arena + (kind == IMPORTED ? IMPORT_ZONE : is_small ? 0 : LARGE_ZONE);
    CUdeviceptr end = arena + (kind == IMPORTED ? ARENA_SIZE : is_small ? LARGE_ZONE : IMPORT_ZONE);
    while (at < end && size <= end - at) {
        const struct allocation *other = overlap(at, size);
        if (other)
            at = round_up(other->address + other->size, is_small ? SMALL_UNIT : BLOCK);
        else if (is_small && at / BLOCK != (at + size - 1) / BLOCK)
            at = round_up(at, BLOCK);
        else
            return at;
    }
    return 0;
}

struct allocation *allocation_add(struct allocation description)
{
    if (!description.address)
        description.address = find_room(description.kind, description.size);
    if (!description.address || overlap(description.address, description.size))
        return NULL;
    struct allocation *memory = new_object(sizeof *memory);
    *memory = description;
    memory->id = ++newest_id;
    tsearch(memory, &tree, compare);
    DL_APPEND(allocations, memory);
    return memory;
}

void allocation_remove(struct allocation *memory)
{
    if (memory->kind == DEVICE || memory->kind == POOLED)
        backing_free(memory->bytes, &memory->handle);
    else if (memory->kind == IMPORTED)
        backing_close(memory->bytes, memory->size);
    else if (memory->kind == MANAGED || memory->kind == PINNED)
        munmap(memory->bytes, memory->size);
    tdelete(memory, &tree, compare);
    DL_DELETE(allocations, memory); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    free(memory);
}

void memory_end_context(CUcontext context)
{
    struct allocation *memory, *next;
    DL_FOREACH_SAFE(allocations, memory, next)
        if (memory->context == context)
            allocation_remove(memory);
}

char *resolve(CUdeviceptr address, size_t *size)
{
    const struct allocation *memory = allocation_at(address);
    if (!memory)
        return is_device_address(address) || address < HEADER ? NULL : (char *)(uintptr_t)address;
    if (memory->kind == RESERVED)
        return vmm_resolve(memory, address, size);
    return *size <= memory->address + memory->size - address ? memory->bytes + (address - memory->address) : NULL;
}

/* ---- Allocating ---- */

static CUresult allocate_on_device(CUdeviceptr *pointer, size_t size, enum kind kind)
{
    REQUIRE(size > 0, INVALID_VALUE);
    CUcontext context = current_context();
    struct allocation wanted = {
        .size = size, .kind = kind, .context = kind == DEVICE ? context : NULL, .device = context->device};
    wanted.bytes = backing_create(size, &wanted.handle);
    REQUIRE(wanted.bytes, OUT_OF_MEMORY);
    struct allocation *memory = allocation_add(wanted);
    if (!memory) {
        backing_free(wanted.bytes, &wanted.handle);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *pointer = memory->handle.address = memory->address;
    memory->handle.physical = physical_device(context->device);
    return CUDA_SUCCESS;
}

static CUresult add_host_memory(void *bytes, size_t size, enum kind kind)
{
    CUcontext context = current_context();
    const struct allocation wanted = {(uintptr_t)bytes, size, kind, context, context->device, .bytes = bytes};
    return allocation_add(wanted) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
}

static CUresult allocate_on_host(void **pointer, size_t size, enum kind kind)
{
    REQUIRE(size > 0, INVALID_VALUE);
    *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(*pointer != MAP_FAILED, OUT_OF_MEMORY);
    return add_host_memory(*pointer, size, kind);
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size)
{
    CALL(CONTEXT);
    return allocate_on_device(pointer, size, DEVICE);
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream)
{
    (void)stream;
    CALL(CONTEXT);
    return allocate_on_device(pointer, size, POOLED);
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags)
{
    (void)flags;
    CALL(CONTEXT);
    void *bytes = NULL;
    CUresult result = allocate_on_host(&bytes, size, MANAGED);
    *pointer = (uintptr_t)bytes;
    return result;
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags)
{
    (void)flags;
    CALL(CONTEXT);
    return allocate_on_host(pointer, size, PINNED);
}

CUresult cuMemAllocHost(void **pointer, size_t size)
{
    return cuMemHostAlloc(pointer, size, 0);
}

CUresult cuMemHostRegister(void *pointer, size_t size, unsigned flags)
{
    (void)flags;
    CALL(CONTEXT);
    REQUIRE(pointer && size > 0 && !is_device_address((uintptr_t)pointer), INVALID_VALUE);
    return add_host_memory(pointer, size, REGISTERED);
}

/* ---- Freeing ---- */

static struct allocation *allocation_from(CUdeviceptr address)
{
    struct allocation *memory = allocation_at(address);
    return memory && memory->address == address ? memory : NULL;
}

CUresult cuMemFree(CUdeviceptr pointer)
{
    CALL(CONTEXT | ENDS);
    struct allocation *memory = allocation_from(pointer);
    REQUIRE(memory && memory->kind <= MANAGED, INVALID_VALUE);
    bool is_strict = setting("CUDA_DOUBLE_STRICT", 0);
    if (is_strict && memory->kind == DEVICE && backing_is_imported(&memory->handle))
        return CUDA_ERROR_NOT_PERMITTED;
    if (is_strict && streams_touch(pointer, memory->size))
        return violation(CUDA_ERROR_NOT_PERMITTED, "memory was freed while a copy of it was queued");
    if (streams_touch(pointer, memory->size))
        streams_await(NULL);
    allocation_remove(memory);
    return ended();
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream)
{
    CUresult result = cuStreamSynchronize(stream);
    return result == CUDA_SUCCESS ? cuMemFree(pointer) : result;
}

static CUresult end_host_memory(void *pointer, enum kind kind)
{
    struct allocation *memory = allocation_from((uintptr_t)pointer);
    if (!memory || memory->kind != kind)
        return kind == PINNED ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    if (streams_touch(memory->address, memory->size))
        return violation(CUDA_ERROR_NOT_PERMITTED, "pinned memory was given up while a copy of it was queued");
    allocation_remove(memory);
    return ended();
}

CUresult cuMemFreeHost(void *pointer)
{
    CALL(CONTEXT | ENDS);
    return end_host_memory(pointer, PINNED);
}

CUresult cuMemHostUnregister(void *pointer)
{
    CALL(CONTEXT | ENDS);
    return end_host_memory(pointer, REGISTERED);
}

/* ---- Asking ---- */

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total)
{
    CALL(CONTEXT);
    *free_bytes = backing_free_bytes();
    *total = device_capacity();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device)
{
    CALL(STARTED);
    REQUIRE(device >= 0 && device < MAX_DEVICES, INVALID_DEVICE);
    *pool = &pools[device];
    return CUDA_SUCCESS;
}

CUresult cuMemPoolExportToShareableHandle(void *handle, CUmemoryPool pool, CUmemAllocationHandleType type,
                                          unsigned long long flags)
{
    (void)handle, (void)pool, (void)type, (void)flags;
    CALL(STARTED);
    return CUDA_ERROR_INVALID_VALUE; /* the default pools are the only ones */
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr pointer)
{
    CALL(CONTEXT);
    const struct allocation *memory = allocation_at(pointer);
    REQUIRE(memory, NOT_FOUND);
    CUdeviceptr start = memory->address;
    size_t length = memory->size;
    REQUIRE(memory->kind != RESERVED || vmm_range(memory, pointer, &start, &length), NOT_FOUND);
    if (base)
        *base = start;
    if (size)
        *size = length;
    return CUDA_SUCCESS;
}

static const struct allocation *known_at(CUdeviceptr pointer)
{
    const struct allocation *memory = allocation_at(pointer);
    return memory && resolve(pointer, &(size_t){1}) ? memory : NULL;
}

/* Writes the narrowest width that the real one might. */
static CUresult describe(void *answer, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    static const struct allocation nothing = {.device = CU_DEVICE_INVALID};
    const struct allocation *found = known_at(pointer), *memory = found ? found : &nothing;
    bool is_host = memory->kind == PINNED || memory->kind == REGISTERED;
    uint64_t value = 0;
    size_t width = sizeof value;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        value = (uintptr_t)memory->context;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        value = found ? pointer : 0;
        break;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        value = is_host || memory->kind == MANAGED ? pointer : 0;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        value = memory->id;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        value = memory->address;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        value = memory->size;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        value = memory->kind == POOLED ? (uintptr_t)&pools[memory->device] : 0;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        value = !found ? 0 : is_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        width = sizeof(unsigned);
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        value = (unsigned)memory->device;
        width = sizeof(int);
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_MAPPED:
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        value = found && (attribute == CU_POINTER_ATTRIBUTE_MAPPED ||
                          memory->kind == (attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED ? MANAGED : DEVICE));
        width = sizeof(bool);
        break;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
    memcpy(answer, &value, width);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    CALL(STARTED);
    REQUIRE(known_at(pointer), INVALID_VALUE);
    return describe(answer, attribute, pointer);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **answers, CUdeviceptr pointer)
{
    CALL(STARTED);
    for (unsigned i = 0; i < count; i++)
        REQUIRE(describe(answers[i], attributes[i], pointer) == CUDA_SUCCESS, INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    (void)value;
    CALL(STARTED);
    const struct allocation *memory = known_at(pointer);
    REQUIRE(memory && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE);
    REQUIRE(memory->kind != RESERVED, NOT_SUPPORTED);
    return CUDA_SUCCESS;
}
