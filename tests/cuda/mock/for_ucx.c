/*
 * What UCX's CUDA module needs of the driver beyond what mcax does. The module does not load unless each function that
 * it names exists, so those for kinds of memory that the tests do not give to UCX are here too, and fail.
 */
#include "mock.h"

#include <sys/mman.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter) */
#define UNSUPPORTED(name, ...)           \
    CUresult name(__VA_ARGS__)           \
    {                                    \
        CALL(NEEDS_INIT);                \
        return CUDA_ERROR_NOT_SUPPORTED; \
    }

UNSUPPORTED(cuDeviceGetPCIBusId, char *text, int length, CUdevice device)
UNSUPPORTED(cuMemPoolDestroy, CUmemoryPool pool)
UNSUPPORTED(cuMemPoolExportPointer, CUmemPoolPtrExportData *data, CUdeviceptr pointer)
UNSUPPORTED(cuMemPoolImportFromShareableHandle, CUmemoryPool *pool, void *handle, CUmemAllocationHandleType type,
            unsigned long long flags)
UNSUPPORTED(cuMemPoolImportPointer, CUdeviceptr *pointer, CUmemoryPool pool, CUmemPoolPtrExportData *data)
UNSUPPORTED(cuMemPoolSetAccess, CUmemoryPool pool, const CUmemAccessDesc *access, size_t count)
UNSUPPORTED(cuMemRangeGetAttribute, void *answer, size_t size, CUmem_range_attribute attribute, CUdeviceptr pointer,
            size_t count)
UNSUPPORTED(cuStreamAddCallback, CUstream stream, CUstreamCallback callback, void *argument, unsigned flags)

/* The flags have no effect here. Tests count the calls. */
CUresult cuCtxSetFlags(unsigned flags)
{
    CALL(NEEDS_CONTEXT);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
    CALL(NEEDS_CONTEXT);
    *flags = 0;
    return CUDA_SUCCESS;
}
/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */

/* A dma-buf of the mock is a file that holds the device address at which it starts. */
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr start, size_t size, CUmemRangeHandleType type,
                                       unsigned long long flags)
{
    CALL(NEEDS_INIT);
    REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && size > 0 && is_device_address(start), INVALID_VALUE);
    int fd = memfd_create("dma-buf", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && write(fd, &start, sizeof start) == sizeof start, OUT_OF_MEMORY);
    *(int *)handle = fd;
    return CUDA_SUCCESS;
}

void *cuMockPages(uint64_t address)
{
    __attribute__((cleanup(call_leave))) CUresult entered = call_enter(__func__, NEEDS_INIT);
    return entered == CUDA_SUCCESS && is_device_address(address) ? resolve_address(address, &(size_t){1}) : NULL;
}
