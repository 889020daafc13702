/*
 * The mock driver's allocations and pointer attributes. Device addresses lie in a PROT_NONE arena, so the CPU faults on
 * them. A freed address is reused at once, which exposes stale cache entries.
 */
#include "mock.h"

#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

/* The arena has three zones: small allocations, which share blocks; large ones and reservations; and imports. */
#define GIB ((uint64_t)1 << 30)
#define LARGE_ZONE GIB
#define IMPORT_ZONE (160 * GIB)
#define ARENA_SIZE (256 * GIB)
enum { SMALL = 1 << 20, SMALL_UNIT = 512 };

struct allocation *allocations;
uint64_t late_unpins;
static void *tree;
static CUdeviceptr arena;
static unsigned long long newest_id;
static struct CUmemPoolHandle_st {
    char unused;
} pools[MAX_DEVICES];

/* Overlapping ranges compare equal. */
static int compare_ranges(const void *left, const void *right)
{
    const struct allocation *a = left, *b = right;
    return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

static struct allocation *find_overlap(CUdeviceptr address, size_t size)
{
    struct allocation **found = tfind(&(struct allocation){.address = address, .size = size}, &tree, compare_ranges);
    return found ? *found : NULL;
}

unsigned long long new_memory_id(void)
{
    return ++newest_id;
}

struct allocation *allocation_at(CUdeviceptr address)
{
    return find_overlap(address, 1);
}

bool is_device_address(CUdeviceptr address)
{
    return arena && address - arena < ARENA_SIZE;
}

static CUdeviceptr find_free_range(enum kind kind, size_t size)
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
        const struct allocation *other = find_overlap(at, size);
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
        description.address = find_free_range(description.kind, description.size);
    if (!description.address || find_overlap(description.address, description.size))
        return NULL;
    struct allocation *memory = new_object(sizeof *memory);
    *memory = description;
    memory->id = new_memory_id();
    tsearch(memory, &tree, compare_ranges);
    DL_APPEND(allocations, memory);
    if (memory->kind == DEVICE)
        leaks_note_allocation();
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
    if (memory->kind == DEVICE)
        leaks_note_free();
    tdelete(memory, &tree, compare_ranges);
    DL_DELETE(allocations, memory); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
    free(memory);
}

void free_context_memory(CUcontext context)
{
    struct allocation *memory, *next;
    DL_FOREACH_SAFE(allocations, memory, next)
        if (memory->context == context)
            allocation_remove(memory);
}

char *resolve_address(CUdeviceptr address, size_t *size)
{
    const struct allocation *memory = allocation_at(address);
    if (!memory)
        return is_device_address(address) || address < HEADER_SIZE ? NULL : (char *)(uintptr_t)address;
    if (memory->kind == RESERVED)
        return vmm_resolve(address, size);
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

static CUresult add_host_memory(void *bytes, size_t size, enum kind kind, unsigned flags)
{
    CUcontext context = current_context();
    const struct allocation wanted = {(uintptr_t)bytes,   size, kind, context, context->device, .bytes = bytes,
                                      .host_flags = flags};
    return allocation_add(wanted) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
}

static CUresult allocate_on_host(void **pointer, size_t size, enum kind kind)
{
    REQUIRE(size > 0, INVALID_VALUE);
    *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(*pointer != MAP_FAILED, OUT_OF_MEMORY);
    return add_host_memory(*pointer, size, kind, 0);
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size)
{
    CALL(NEEDS_CONTEXT | WAITS);
    return allocate_on_device(pointer, size, getenv("CUDA_DOUBLE_POOLED") ? POOLED : DEVICE);
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream)
{
    (void)stream;
    CALL(NEEDS_CONTEXT);
    return allocate_on_device(pointer, size, POOLED);
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t size, unsigned flags)
{
    (void)flags;
    CALL(NEEDS_CONTEXT | WAITS);
    void *bytes = NULL;
    CUresult result = allocate_on_host(&bytes, size, MANAGED);
    *pointer = (uintptr_t)bytes;
    return result;
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags)
{
    (void)flags;
    CALL(NEEDS_CONTEXT | WAITS);
    return allocate_on_host(pointer, size, PINNED);
}

CUresult cuMemAllocHost(void **pointer, size_t size)
{
    return cuMemHostAlloc(pointer, size, 0);
}

static void *page_of(const char *byte)
{
    return (void *)(byte - (uintptr_t)byte % (uintptr_t)getpagesize());
}

static bool is_resident(const char *byte)
{
    unsigned char state = 0;
    return mincore(page_of(byte), 1, &state) == 0 && (state & 1);
}

/* A real driver locks every page. The mock faults in the first and last, to see later whether they have been dropped.
 */
CUresult cuMemHostRegister(void *pointer, size_t size, unsigned flags)
{
    CALL(NEEDS_CONTEXT | WAITS);
    REQUIRE(pointer && size > 0 && !is_device_address((uintptr_t)pointer), INVALID_VALUE);
    char *first = page_of(pointer), *last = page_of((char *)pointer + size - 1);
    REQUIRE(msync(first, (size_t)(last - first) + 1, MS_ASYNC) == 0, INVALID_VALUE);
    madvise(first, 1, MADV_POPULATE_READ);
    madvise(last, 1, MADV_POPULATE_READ);
    return add_host_memory(pointer, size, REGISTERED, flags);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pointer, void *host, unsigned flags)
{
    CALL(NEEDS_CONTEXT);
    CUdeviceptr address = (uintptr_t)host;
    REQUIRE(flags == 0 && physical_device_at(address) == ON_HOST && context_may_access(current_context(), address),
            INVALID_VALUE);
    *pointer = kernel_address_of(address);
    return CUDA_SUCCESS;
}

/* ---- Freeing ---- */

static struct allocation *allocation_starting_at(CUdeviceptr address)
{
    struct allocation *memory = allocation_at(address);
    return memory && memory->address == address ? memory : NULL;
}

static CUresult free_on_device(CUdeviceptr pointer)
{
    struct allocation *memory = allocation_starting_at(pointer);
    REQUIRE(memory && memory->kind <= MANAGED, INVALID_VALUE);
    bool is_strict = env_number("CUDA_DOUBLE_STRICT", 0);
    if (is_strict && memory->kind == DEVICE && backing_is_imported(&memory->handle))
        return CUDA_ERROR_NOT_PERMITTED;
    if (is_strict && streams_access(pointer, memory->size))
        return report_violation(CUDA_ERROR_NOT_PERMITTED, "memory was freed while a copy of it was queued");
    if (streams_access(pointer, memory->size))
        streams_await(NULL);
    allocation_remove(memory);
    return release_result();
}

CUresult cuMemFree(CUdeviceptr pointer)
{
    CALL(NEEDS_CONTEXT | WAITS | RELEASES);
    return free_on_device(pointer);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream)
{
    CALL_ON(stream);
    CUresult result = stream_await(stream, stream->queued);
    return result == CUDA_SUCCESS ? free_on_device(pointer) : result;
}

static CUresult release_host_memory(void *pointer, enum kind kind)
{
    struct allocation *memory = allocation_starting_at((uintptr_t)pointer);
    if (!memory || memory->kind != kind)
        return kind == PINNED ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    if (streams_access(memory->address, memory->size))
        return report_violation(CUDA_ERROR_NOT_PERMITTED,
                                "pinned memory was freed or unregistered while a copy of it was queued");
    late_unpins += kind == REGISTERED && !(is_resident(memory->bytes) && is_resident(memory->bytes + memory->size - 1));
    allocation_remove(memory);
    return release_result();
}

CUresult cuMemFreeHost(void *pointer)
{
    CALL(NEEDS_CONTEXT | WAITS | RELEASES);
    return release_host_memory(pointer, PINNED);
}

CUresult cuMemHostUnregister(void *pointer)
{
    CALL(NEEDS_CONTEXT | WAITS | RELEASES);
    return release_host_memory(pointer, REGISTERED);
}

/* ---- Queries ---- */

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total)
{
    CALL(NEEDS_CONTEXT);
    *free_bytes = backing_free_bytes();
    *total = device_capacity();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device)
{
    CALL(NEEDS_INIT);
    REQUIRE(device >= 0 && device < MAX_DEVICES, INVALID_DEVICE);
    *pool = &pools[device];
    return CUDA_SUCCESS;
}

CUresult cuMemPoolExportToShareableHandle(void *handle, CUmemoryPool pool, CUmemAllocationHandleType type,
                                          unsigned long long flags)
{
    (void)handle, (void)pool, (void)type, (void)flags;
    CALL(NEEDS_INIT);
    return CUDA_ERROR_INVALID_VALUE; /* the mock has only default pools, which cannot be exported */
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr pointer)
{
    CALL(NEEDS_CONTEXT);
    const struct allocation *memory = allocation_at(pointer);
    REQUIRE(memory, NOT_FOUND);
    struct mapping_facts range = {.base = memory->address, .size = memory->size};
    REQUIRE(memory->kind != RESERVED || vmm_describe(pointer, &range), NOT_FOUND);
    if (base)
        *base = range.base;
    if (size)
        *size = range.size;
    return CUDA_SUCCESS;
}

static const struct allocation *backed_allocation_at(CUdeviceptr pointer)
{
    const struct allocation *memory = allocation_at(pointer);
    return memory && (memory->kind != RESERVED || vmm_describe(pointer, &(struct mapping_facts){0})) ? memory : NULL;
}

/*
 * For an address that is reserved but not mapped, cuda.h gives the reservation as its range, and 0 as MAPPED. It is
 * silent on the other attributes, so CUDA_DOUBLE_UNMAPPED chooses among the answers that a driver might give.
 */
enum { UNMAPPED_HAS_NO_TYPE, UNMAPPED_IS_ON_NO_DEVICE, UNMAPPED_IS_REFUSED };

static bool is_unmapped_as(CUdeviceptr pointer, unsigned guess)
{
    return allocation_at(pointer) && !backed_allocation_at(pointer) &&
           env_number("CUDA_DOUBLE_UNMAPPED", UNMAPPED_HAS_NO_TYPE) == guess;
}

/*
 * NVIDIA does not document the width of every attribute. This writes the fewest bytes that a real driver might, so a
 * caller that does not zero its variable first reads garbage.
 */
static CUresult get_pointer_attribute(void *answer, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    static const struct allocation nothing = {.device = CU_DEVICE_INVALID};
    const struct allocation *found = backed_allocation_at(pointer), *memory = found ? found : &nothing;
    const struct allocation *range = found ? found : allocation_at(pointer);
    bool is_host = memory->kind == PINNED || memory->kind == REGISTERED;
    struct mapping_facts mapping = {.id = memory->id, .chunk_id = memory->id, .device = memory->device};
    vmm_describe(pointer, &mapping);
    uint64_t value = 0;
    size_t width = sizeof value;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: /* cuda.h promises one only for memory that was allocated or registered */
        value = memory->kind == IMPORTED ? 0 : (uintptr_t)memory->context;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        value = found ? pointer : 0;
        break;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        value = is_host || memory->kind == MANAGED ? pointer : 0;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        value = env_number("CUDA_DOUBLE_RESERVATION_IDS", 0) ? memory->id : mapping.id;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
        REQUIRE(env_number("CUDA_DOUBLE_BLOCK_IDS", 1), INVALID_VALUE);
        value = mapping.chunk_id;
        break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        value = mapping.handle_types;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        value = range ? range->address : 0;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        value = range ? range->size : 0;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        value = memory->kind == POOLED ? (uintptr_t)&pools[memory->device] : 0;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        if (found || is_unmapped_as(pointer, UNMAPPED_IS_ON_NO_DEVICE))
            value = is_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        width = sizeof(unsigned);
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        value = (unsigned)mapping.device;
        width = sizeof(int);
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_MAPPED:
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: /* only UCX asks this */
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
    CALL(NEEDS_INIT);
    REQUIRE(backed_allocation_at(pointer), INVALID_VALUE);
    return get_pointer_attribute(answer, attribute, pointer);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **answers, CUdeviceptr pointer)
{
    CALL(NEEDS_INIT);
    REQUIRE(!is_unmapped_as(pointer, UNMAPPED_IS_REFUSED), INVALID_VALUE);
    for (unsigned i = 0; i < count; i++)
        REQUIRE(attributes[i] != CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID && /* NVIDIA lists it only for the other call */
                    get_pointer_attribute(answers[i], attributes[i], pointer) == CUDA_SUCCESS,
                INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    (void)value;
    CALL(NEEDS_INIT);
    const struct allocation *memory = backed_allocation_at(pointer);
    REQUIRE(memory && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE);
    REQUIRE(memory->kind != RESERVED, NOT_SUPPORTED);
    return CUDA_SUCCESS;
}
