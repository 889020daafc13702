/*
 * The part of CUDA's Driver API that the plugin uses, declared here so that the plugin builds without the CUDA toolkit.
 * tests/cuda/api.c compiles these lists against NVIDIA's headers, which checks every value and prototype.
 */
#ifndef CUDA_API_H
#define CUDA_API_H

#include <stddef.h>

#define DRIVER_CONSTANTS(X)                                                 \
    X(CUDA_SUCCESS, 0)                                                      \
    X(CUDA_ERROR_INVALID_VALUE, 1)                                          \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                          \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                                        \
    X(CUDA_ERROR_DEINITIALIZED, 4)                                          \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                                          \
    X(CUDA_ERROR_NO_DEVICE, 100)                                            \
    X(CUDA_ERROR_INVALID_CONTEXT, 201)                                      \
    X(CUDA_ERROR_ALREADY_MAPPED, 208)                                       \
    X(CUDA_ERROR_NOT_FOUND, 500)                                            \
    X(CUDA_ERROR_NOT_READY, 600)                                            \
    X(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, 704)                          \
    X(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709)                                 \
    X(CUDA_ERROR_NOT_SUPPORTED, 801)                                        \
    X(CUDA_ERROR_SYSTEM_NOT_READY, 802)                                     \
    X(CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE, 804)                       \
    X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                              \
    X(CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                      \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                  \
    X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                    \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                   \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                               \
    X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                            \
    X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                  \
    X(CU_POINTER_ATTRIBUTE_MAPPED, 13)                                      \
    X(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 14)                        \
    X(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17)                              \
    X(CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, 20)                             \
    X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                          \
    X(CU_MEM_HANDLE_TYPE_FABRIC, 8)                                         \
    X(CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                     \
    X(CU_MEM_ALLOC_GRANULARITY_MINIMUM, 0)                                  \
    X(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102)         \
    X(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103) \
    X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                                       \
    X(CU_MEM_ACCESS_FLAGS_PROT_NONE, 0)                                     \
    X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                \
    X(CU_MEMORYTYPE_DEVICE, 2)                                              \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                                         \
    X(CU_MEMHOSTREGISTER_DEVICEMAP, 2)                                      \
    X(CU_MEMHOSTREGISTER_PORTABLE, 1)                                       \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                \
    X(CU_EVENT_DISABLE_TIMING, 2)                                           \
    X(CU_STREAM_NON_BLOCKING, 1)                                            \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                     \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)

/*
 * Each row has the function's name without "cu", the version suffix of the symbol that has this prototype, and the
 * parameter types. Every function returns a CUresult.
 */
#define DRIVER_CALLS(X)                                                                                           \
    X(Init, , unsigned)                                                                                           \
    X(GetErrorName, , CUresult, const char **)                                                                    \
    X(DeviceGet, , CUdevice *, int)                                                                               \
    X(DeviceGetAttribute, , int *, CUdevice_attribute, CUdevice)                                                  \
    X(DeviceCanAccessPeer, , int *, CUdevice, CUdevice)                                                           \
    X(CtxEnablePeerAccess, , CUcontext, unsigned)                                                                 \
    X(DeviceGetCount, , int *)                                                                                    \
    X(DeviceGetUuid, _v2, CUuuid *, CUdevice)                                                                     \
    X(DevicePrimaryCtxGetState, , CUdevice, unsigned *, int *)                                                    \
    X(DevicePrimaryCtxRetain, , CUcontext *, CUdevice)                                                            \
    X(DevicePrimaryCtxRelease, _v2, CUdevice)                                                                     \
    X(CtxGetCurrent, , CUcontext *)                                                                               \
    X(CtxGetDevice, , CUdevice *)                                                                                 \
    X(CtxGetId, , CUcontext, unsigned long long *)                                                                \
    X(CtxPushCurrent, _v2, CUcontext)                                                                             \
    X(CtxPopCurrent, _v2, CUcontext *)                                                                            \
    X(PointerGetAttributes, , unsigned, CUpointer_attribute *, void **, CUdeviceptr)                              \
    X(PointerGetAttribute, , void *, CUpointer_attribute, CUdeviceptr)                                            \
    X(MemGetAddressRange, _v2, CUdeviceptr *, size_t *, CUdeviceptr)                                              \
    X(MemGetAccess, , unsigned long long *, const CUmemLocation *, CUdeviceptr)                                   \
    X(MemSetAccess, , CUdeviceptr, size_t, const CUmemAccessDesc *, size_t)                                       \
    X(MemRetainAllocationHandle, , CUmemGenericAllocationHandle *, void *)                                        \
    X(MemGetAllocationGranularity, , size_t *, const CUmemAllocationProp *, CUmemAllocationGranularity_flags)     \
    X(MemCreate, , CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, unsigned long long)       \
    X(MemRelease, , CUmemGenericAllocationHandle)                                                                 \
    X(MemExportToShareableHandle, , void *, CUmemGenericAllocationHandle, CUmemAllocationHandleType,              \
      unsigned long long)                                                                                         \
    X(MemImportFromShareableHandle, , CUmemGenericAllocationHandle *, void *, CUmemAllocationHandleType)          \
    X(MemAddressReserve, , CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long)                        \
    X(MemAddressFree, , CUdeviceptr, size_t)                                                                      \
    X(MemMap, , CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long)                    \
    X(MemUnmap, , CUdeviceptr, size_t)                                                                            \
    X(MemAlloc, _v2, CUdeviceptr *, size_t)                                                                       \
    X(MemFree, _v2, CUdeviceptr)                                                                                  \
    X(MemHostAlloc, , void **, size_t, unsigned)                                                                  \
    X(MemHostGetDevicePointer, _v2, CUdeviceptr *, void *, unsigned)                                              \
    X(MemFreeHost, , void *)                                                                                      \
    X(MemHostRegister, _v2, void *, size_t, unsigned)                                                             \
    X(MemHostUnregister, , void *)                                                                                \
    X(IpcGetMemHandle, , CUipcMemHandle *, CUdeviceptr)                                                           \
    X(IpcOpenMemHandle, _v2, CUdeviceptr *, CUipcMemHandle, unsigned)                                             \
    X(IpcCloseMemHandle, , CUdeviceptr)                                                                           \
    X(MemcpyAsync, , CUdeviceptr, CUdeviceptr, size_t, CUstream)                                                  \
    X(MemcpyDtoDAsync, _v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                           \
    X(CtxGetStreamPriorityRange, , int *, int *)                                                                  \
    X(StreamCreateWithPriority, , CUstream *, unsigned, int)                                                      \
    X(StreamGetId, , CUstream, unsigned long long *)                                                              \
    X(StreamQuery, , CUstream)                                                                                    \
    X(StreamWaitEvent, , CUstream, CUevent, unsigned)                                                             \
    X(StreamDestroy, _v2, CUstream)                                                                               \
    X(StreamGetCtx, , CUstream, CUcontext *)                                                                      \
    X(StreamIsCapturing, , CUstream, CUstreamCaptureStatus *)                                                     \
    X(StreamSynchronize, , CUstream)                                                                              \
    X(ThreadExchangeStreamCaptureMode, , CUstreamCaptureMode *)                                                   \
    X(EventCreate, , CUevent *, unsigned)                                                                         \
    X(EventDestroy, _v2, CUevent)                                                                                 \
    X(EventRecord, , CUevent, CUstream)                                                                           \
    X(EventQuery, , CUevent)                                                                                      \
    X(EventSynchronize, , CUevent)                                                                                \
    X(ModuleLoadData, , CUmodule *, const void *)                                                                 \
    X(ModuleGetFunction, , CUfunction *, CUmodule, const char *)                                                  \
    X(ModuleUnload, , CUmodule)                                                                                   \
    X(LaunchKernel, , CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, \
      void **, void **)

#define LEGACY_STREAM ((CUstream)1)
#define PER_THREAD_STREAM ((CUstream)2)
enum { UUID_BYTES = 16, IPC_HANDLE_BYTES = 64 };

#ifndef CUDA_VERSION /* defined when tests/cuda/api.c has included NVIDIA's own declarations */

#define CONSTANT(name, value) name = (value),
enum { DRIVER_CONSTANTS(CONSTANT) };
#undef CONSTANT

typedef unsigned CUresult, CUpointer_attribute, CUstreamCaptureMode, CUstreamCaptureStatus; /* enumerations */
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;

typedef struct driver_context *CUcontext;
typedef struct driver_event *CUevent;
typedef struct driver_function *CUfunction;
typedef struct driver_memory_pool *CUmemoryPool;
typedef struct driver_module *CUmodule;
typedef struct driver_stream *CUstream;

typedef struct {
    char bytes[UUID_BYTES];
} CUuuid;

typedef struct {
    char bytes[IPC_HANDLE_BYTES];
} CUipcMemHandle;

typedef unsigned CUmemAllocationHandleType; /* an enumeration */
typedef unsigned long long CUmemGenericAllocationHandle;

typedef struct {
    unsigned type;
    int id;
} CUmemLocation;

typedef struct {
    CUmemLocation location;
    unsigned flags;
} CUmemAccessDesc;

typedef unsigned CUdevice_attribute, CUmemAllocationGranularity_flags; /* enumerations */

typedef struct {
    unsigned type;
    CUmemAllocationHandleType requestedHandleTypes;
    CUmemLocation location;
    void *win32HandleMetaData;
    unsigned char allocFlags[8];
} CUmemAllocationProp;

#endif

#endif
