/*
 * The mock driver's virtual memory management. A chunk is a physical allocation from cuMemCreate, backed by its own
 * memfd. cuMemMap maps chunks into a reservation, which is an address range from cuMemAddressReserve.
 */
#include "mock.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

struct chunk {
    int fd;
    char *bytes;
    size_t size;
    bool is_exportable;
    unsigned references;
    CUdevice device;
};

struct mapping {
    CUdeviceptr address;
    struct chunk *chunk;
    bool is_accessible;
    struct mapping *next;
};

static struct chunk *chunk_of(CUmemGenericAllocationHandle handle)
{
    return (struct chunk *)(uintptr_t)handle;
}

/* Takes ownership of description.fd, and closes it on failure. */
static CUresult add_chunk(CUmemGenericAllocationHandle *handle, struct chunk description)
{
    description.bytes = mmap(NULL, description.size, PROT_READ | PROT_WRITE, MAP_SHARED, description.fd, 0);
    if (description.bytes == MAP_FAILED) {
        close(description.fd);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    description.references = 1;
    *handle = (uintptr_t)memcpy(new_object(sizeof description), &description, sizeof description);
    return CUDA_SUCCESS;
}

static void release_chunk(struct chunk *chunk)
{
    if (--chunk->references > 0)
        return;
    munmap(chunk->bytes, chunk->size);
    close(chunk->fd);
    free(chunk);
}

static struct mapping *mapping_at(const struct allocation *reservation, CUdeviceptr address)
{
    struct mapping *mapping = reservation && reservation->kind == RESERVED ? reservation->mappings : NULL;
    while (mapping && address - mapping->address >= mapping->chunk->size)
        mapping = mapping->next;
    return mapping;
}

char *vmm_resolve(const struct allocation *reservation, CUdeviceptr address, size_t *size)
{
    const struct mapping *mapping = mapping_at(reservation, address);
    if (!mapping || !mapping->is_accessible)
        return NULL;
    size_t offset = address - mapping->address;
    *size = *size < mapping->chunk->size - offset ? *size : mapping->chunk->size - offset;
    return mapping->chunk->bytes + offset;
}

bool vmm_range(const struct allocation *reservation, CUdeviceptr address, CUdeviceptr *base, size_t *size)
{
    const struct mapping *mapping = mapping_at(reservation, address);
    if (mapping) {
        *base = mapping->address;
        *size = mapping->chunk->size;
    }
    return mapping != NULL;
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
    CALL(NEEDS_INIT);
    REQUIRE(size > 0 && size % BLOCK == 0 && flags == 0, INVALID_VALUE);
    int fd = memfd_create("cuda-mock-chunk", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && ftruncate(fd, (off_t)size) == 0, OUT_OF_MEMORY);
    bool is_exportable = properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    return add_chunk(handle, (struct chunk){fd, NULL, size, is_exportable, .device = properties->location.id});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    CALL(NEEDS_INIT | RELEASES);
    release_chunk(chunk_of(handle));
    return release_result();
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags)
{
    CALL(NEEDS_INIT);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && chunk_of(handle)->is_exportable && flags == 0,
            INVALID_VALUE);
    *(int *)fd = fcntl(chunk_of(handle)->fd, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType type)
{
    CALL(NEEDS_INIT);
    off_t size = lseek((int)(intptr_t)fd, 0, SEEK_END);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && size > 0, INVALID_VALUE);
    return add_chunk(handle, (struct chunk){.fd = fcntl((int)(intptr_t)fd, F_DUPFD_CLOEXEC, 0), .size = (size_t)size});
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    CALL(NEEDS_INIT);
    struct mapping *mapping = mapping_at(allocation_at((uintptr_t)address), (uintptr_t)address);
    REQUIRE(mapping, INVALID_VALUE);
    mapping->chunk->references++;
    *handle = (uintptr_t)mapping->chunk;
    return CUDA_SUCCESS;
}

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
    REQUIRE(reservation && reservation->kind == RESERVED && reservation->size == size && !reservation->mappings,
            INVALID_VALUE);
    allocation_remove(reservation);
    return release_result();
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    CALL(NEEDS_INIT);
    struct allocation *reservation = allocation_at(pointer);
    struct chunk *chunk = chunk_of(handle);
    REQUIRE(reservation && reservation->kind == RESERVED && reservation == allocation_at(pointer + size - 1) &&
                !mapping_at(reservation, pointer) && size == chunk->size && offset == 0 && flags == 0,
            INVALID_VALUE);
    struct mapping *mapping = new_object(sizeof *mapping);
    *mapping = (struct mapping){.address = pointer, .chunk = chunk};
    chunk->references++;
    reservation->device = chunk->device;
    LL_PREPEND(reservation->mappings, mapping);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc *access, size_t count)
{
    CALL(NEEDS_INIT);
    for (CUdeviceptr at = pointer; at < pointer + size;) {
        struct mapping *mapping = mapping_at(allocation_at(at), at);
        REQUIRE(mapping && count > 0, INVALID_VALUE);
        mapping->is_accessible = access->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
        at += mapping->chunk->size;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size)
{
    CALL(NEEDS_INIT | RELEASES);
    if (streams_access(pointer, size))
        return report_violation(CUDA_ERROR_NOT_PERMITTED, "memory was unmapped while a copy of it was queued");
    struct allocation *reservation = allocation_at(pointer);
    for (CUdeviceptr at = pointer; at < pointer + size;) {
        struct mapping *mapping = mapping_at(reservation, at);
        REQUIRE(mapping, INVALID_VALUE);
        at += mapping->chunk->size;
        LL_DELETE(reservation->mappings, mapping); /* NOLINT(clang-analyzer-*): it is in the list */
        release_chunk(mapping->chunk);
        free(mapping);
    }
    return release_result();
}
