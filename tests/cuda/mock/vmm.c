/*
 * The mock driver's virtual memory management. A chunk is a physical allocation from cuMemCreate, or an import of one.
 * cuMemMap maps chunks into a reservation, which is an address range from cuMemAddressReserve. As with a real driver, a
 * chunk takes no descriptor, and its memory lasts while any process has a handle, a mapping or a descriptor for it.
 */
#include "mock.h"

#include <search.h>
#include <unistd.h>

struct chunk {
    char *bytes;
    struct handle handle;
    bool is_imported;
    CUmemAllocationHandleType handle_types; /* as which it can be exported */
    unsigned references;
    unsigned long long id;
    CUdevice device;
};

struct mapping {
    CUdeviceptr address;
    size_t size;
    struct chunk *chunk;
    unsigned long long id;
    CUmemAccess_flags access[MAX_DEVICES]; /* by ordinal */
};

_Static_assert(sizeof(struct handle) <= sizeof(CUmemFabricHandle), "a handle must fit in CUmemFabricHandle");

static void *mappings; /* a tsearch tree */
static uint64_t chunk_count, imported_count;

uint64_t vmm_count(bool imports_only)
{
    return imports_only ? imported_count : chunk_count;
}

static bool has_imex_channel(void)
{
    return env_number("CUDA_DOUBLE_IMEX", 1) != 0;
}

static bool is_device(CUmemLocation location)
{
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 && location.id < visible_devices();
}

/* ---- Chunks ---- */

static struct chunk *chunk_of(CUmemGenericAllocationHandle handle)
{
    return (struct chunk *)(uintptr_t)handle;
}

static CUmemGenericAllocationHandle add_chunk(struct chunk description)
{
    description.references = 1;
    description.id = new_memory_id();
    chunk_count++;
    imported_count += description.is_imported;
    return (uintptr_t)memcpy(new_object(sizeof description), &description, sizeof description);
}

static void release_chunk(struct chunk *chunk)
{
    if (--chunk->references > 0)
        return;
    if (chunk->is_imported)
        backing_close(chunk->bytes, chunk->handle.size);
    else
        backing_free(chunk->bytes, &chunk->handle);
    chunk_count--;
    imported_count -= chunk->is_imported;
    free(chunk);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option)
{
    (void)properties, (void)option;
    CALL(NEEDS_INIT);
    *granularity = BLOCK;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags)
{
    CALL(NEEDS_INIT | WAITS);
    const CUmemAllocationHandleType types = properties->requestedHandleTypes;
    REQUIRE(size > 0 && size % BLOCK == 0 && flags == 0 && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED,
            INVALID_VALUE);
    REQUIRE(is_device(properties->location), INVALID_DEVICE);
    REQUIRE(!(types & ~(unsigned)(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC)),
            NOT_SUPPORTED);
    REQUIRE(!(types & CU_MEM_HANDLE_TYPE_FABRIC) || has_imex_channel(), NOT_PERMITTED);
    struct chunk chunk = {.handle_types = types, .device = properties->location.id};
    chunk.bytes = backing_create(size, &chunk.handle);
    REQUIRE(chunk.bytes, OUT_OF_MEMORY);
    chunk.handle.physical = physical_device(chunk.device);
    header_of(chunk.bytes)->handle = chunk.handle;
    *handle = add_chunk(chunk);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle)
{
    CALL(NEEDS_INIT);
    *properties = (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                        .requestedHandleTypes = chunk_of(handle)->handle_types,
                                        .location = {CU_MEM_LOCATION_TYPE_DEVICE, chunk_of(handle)->device}};
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    CALL(NEEDS_INIT | RELEASES);
    release_chunk(chunk_of(handle));
    return release_result();
}

/* ---- Sharing. A fabric handle names the exporter by its number in /proc, which no PID namespace changes ---- */

static int32_t number_in_proc(void)
{
    char text[16] = "";
    return readlink("/proc/self", text, sizeof text - 1) > 0 ? (int32_t)strtol(text, NULL, 10) : 0;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    CALL(NEEDS_INIT);
    REQUIRE((type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || type == CU_MEM_HANDLE_TYPE_FABRIC) &&
                (chunk_of(handle)->handle_types & type) && flags == 0,
            INVALID_VALUE);
    struct handle exported = chunk_of(handle)->handle;
    exported.pid = number_in_proc();
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
        *(CUmemFabricHandle *)shareable = (CUmemFabricHandle){0};
        memcpy(shareable, &exported, sizeof exported);
        return CUDA_SUCCESS;
    }
    const int fd = backing_descriptor(&exported);
    REQUIRE(fd >= 0, OPERATING_SYSTEM);
    *(int *)shareable = fd;
    return CUDA_SUCCESS;
}

/* The ordinal of a GPU that this process cannot see is taken to be 0. */
static CUdevice ordinal_of(int physical)
{
    CUdevice device = visible_devices() - 1;
    while (device > 0 && physical_device(device) != physical)
        device--;
    return device;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type)
{
    CALL(NEEDS_INIT);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || type == CU_MEM_HANDLE_TYPE_FABRIC, INVALID_VALUE);
    struct chunk chunk = {.is_imported = true};
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
        REQUIRE(has_imex_channel(), NOT_PERMITTED);
        memcpy(&chunk.handle, shareable, sizeof chunk.handle);
        const int fd = backing_descriptor(&chunk.handle);
        REQUIRE(fd >= 0, INVALID_VALUE);
        chunk.bytes = backing_open_descriptor(fd, &chunk.handle);
        close(fd);
    } else {
        chunk.bytes = backing_open_descriptor((int)(intptr_t)shareable, &chunk.handle);
    }
    REQUIRE(chunk.bytes, INVALID_VALUE);
    chunk.device = ordinal_of(chunk.handle.physical);
    *handle = add_chunk(chunk);
    return CUDA_SUCCESS;
}

/* ---- Finding mappings ---- */

/* Overlapping ranges compare equal. */
static int compare_mappings(const void *left, const void *right)
{
    const struct mapping *a = left, *b = right;
    return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

static struct mapping *find_overlap(CUdeviceptr address, size_t size)
{
    struct mapping **found = tfind(&(struct mapping){.address = address, .size = size}, &mappings, compare_mappings);
    return found ? *found : NULL;
}

static struct mapping *mapping_at(CUdeviceptr address)
{
    return find_overlap(address, 1);
}

/* Whether the range is made of whole mappings of one reservation, with no hole. */
static bool is_whole_mappings(CUdeviceptr address, size_t size)
{
    CUdeviceptr at = address;
    for (const struct mapping *mapping; at < address + size && (mapping = mapping_at(at)) && mapping->address == at;)
        at += mapping->size;
    return size > 0 && at == address + size && allocation_at(address) == allocation_at(at - 1);
}

bool vmm_allows(CUdeviceptr address, CUdevice device)
{
    const struct mapping *mapping = mapping_at(address);
    return mapping && mapping->access[device] != CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

char *vmm_resolve(CUdeviceptr address, size_t *size)
{
    const struct mapping *mapping = mapping_at(address);
    bool is_accessible = false;
    for (CUdevice device = 0; mapping && device < MAX_DEVICES; device++)
        is_accessible |= mapping->access[device] != CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (!is_accessible)
        return NULL;
    size_t offset = address - mapping->address;
    *size = *size < mapping->size - offset ? *size : mapping->size - offset;
    return mapping->chunk->bytes + offset;
}

bool vmm_describe(CUdeviceptr address, struct mapping_facts *facts)
{
    const struct mapping *mapping = mapping_at(address);
    if (!mapping)
        return false;
    const struct chunk *chunk = mapping->chunk;
    *facts = (struct mapping_facts){mapping->address, mapping->size,          mapping->id,        chunk->id,
                                    chunk->device,    chunk->handle.physical, chunk->handle_types};
    return true;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    CALL(NEEDS_INIT);
    struct mapping *mapping = mapping_at((uintptr_t)address);
    REQUIRE(mapping, INVALID_VALUE);
    mapping->chunk->references++;
    *handle = (uintptr_t)mapping->chunk;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr pointer)
{
    CALL(NEEDS_INIT);
    REQUIRE(mapping_at(pointer), INVALID_VALUE);
    REQUIRE(is_device(*location), INVALID_DEVICE);
    *flags = mapping_at(pointer)->access[location->id];
    return CUDA_SUCCESS;
}

/* ---- Changing them ---- */

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    (void)hint;
    CALL(NEEDS_INIT);
    REQUIRE(size > 0 && size % BLOCK == 0 && alignment <= BLOCK && flags == 0, INVALID_VALUE);
    const struct allocation *reservation = allocation_add((struct allocation){.size = size, .kind = RESERVED});
    REQUIRE(reservation, OUT_OF_MEMORY);
    *pointer = reservation->address;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size)
{
    CALL(NEEDS_INIT | RELEASES);
    struct allocation *reservation = allocation_at(pointer);
    REQUIRE(reservation && reservation->kind == RESERVED && reservation->address == pointer &&
                reservation->size == size && !find_overlap(pointer, size),
            INVALID_VALUE);
    allocation_remove(reservation);
    return release_result();
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    CALL(NEEDS_INIT | WAITS);
    const struct allocation *reservation = allocation_at(pointer);
    struct chunk *chunk = chunk_of(handle);
    REQUIRE(reservation && reservation->kind == RESERVED && reservation == allocation_at(pointer + size - 1) &&
                pointer % BLOCK == 0 && size == chunk->handle.size && !find_overlap(pointer, size) && offset == 0 &&
                flags == 0,
            INVALID_VALUE);
    struct mapping *mapping = new_object(sizeof *mapping);
    *mapping = (struct mapping){.address = pointer, .size = size, .chunk = chunk, .id = new_memory_id()};
    chunk->references++;
    tsearch(mapping, &mappings, compare_mappings);
    return CUDA_SUCCESS;
}

/* A device that the call does not name keeps the access that it has. */
CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc *access, size_t count)
{
    CALL(NEEDS_INIT | WAITS);
    REQUIRE(count > 0 && is_whole_mappings(pointer, size), INVALID_VALUE);
    for (CUdeviceptr at = pointer; at < pointer + size; at += mapping_at(at)->size) {
        struct mapping *mapping = mapping_at(at);
        for (const CUmemAccessDesc *each = access; each < access + count; each++) {
            REQUIRE(is_device(each->location), INVALID_DEVICE);
            const int ours = physical_device(each->location.id), theirs = mapping->chunk->handle.physical;
            REQUIRE(ours == theirs || has_peer_access(ours, theirs), INVALID_DEVICE);
            mapping->access[each->location.id] = each->flags;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size)
{
    CALL(NEEDS_INIT | WAITS | RELEASES);
    REQUIRE(is_whole_mappings(pointer, size), INVALID_VALUE);
    if (streams_access(pointer, size))
        return report_violation(CUDA_ERROR_NOT_PERMITTED, "memory was unmapped while a copy of it was queued");
    for (struct mapping *mapping; (mapping = find_overlap(pointer, size));) {
        tdelete(mapping, &mappings, compare_mappings);
        release_chunk(mapping->chunk);
        free(mapping);
    }
    return release_result();
}
