/* The probe's table of Driver API functions. Each is loaded by the exact name of one version of its symbol. */
#ifndef PROBE_DRIVER_H
#define PROBE_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

/* Each entry gives the field of struct driver, the exported symbol and its type. */
#define DRIVER_CALLS(X)                                                                                                \
    X(Init, "cuInit", PFN_cuInit_v2000)                                                                                \
    X(DriverGetVersion, "cuDriverGetVersion", PFN_cuDriverGetVersion_v2020)                                            \
    X(GetErrorName, "cuGetErrorName", PFN_cuGetErrorName_v6000)                                                        \
    X(GetProcAddress, "cuGetProcAddress_v2", PFN_cuGetProcAddress_v12000)                                              \
    X(DeviceGet, "cuDeviceGet", PFN_cuDeviceGet_v2000)                                                                 \
    X(DeviceGetCount, "cuDeviceGetCount", PFN_cuDeviceGetCount_v2000)                                                  \
    X(DeviceCanAccessPeer, "cuDeviceCanAccessPeer", PFN_cuDeviceCanAccessPeer_v4000)                                   \
    X(DeviceGetName, "cuDeviceGetName", PFN_cuDeviceGetName_v2000)                                                     \
    X(DeviceGetUuid, "cuDeviceGetUuid_v2", PFN_cuDeviceGetUuid_v11040)                                                 \
    X(DeviceGetDefaultMemPool, "cuDeviceGetDefaultMemPool", PFN_cuDeviceGetDefaultMemPool_v11020)                      \
    X(DevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain", PFN_cuDevicePrimaryCtxRetain_v7000)                          \
    X(DevicePrimaryCtxRelease, "cuDevicePrimaryCtxRelease_v2", PFN_cuDevicePrimaryCtxRelease_v11000)                   \
    X(DevicePrimaryCtxReset, "cuDevicePrimaryCtxReset_v2", PFN_cuDevicePrimaryCtxReset_v11000)                         \
    X(DevicePrimaryCtxGetState, "cuDevicePrimaryCtxGetState", PFN_cuDevicePrimaryCtxGetState_v7000)                    \
    X(CtxCreate, "cuCtxCreate_v2", PFN_cuCtxCreate_v3020)                                                              \
    X(CtxDestroy, "cuCtxDestroy_v2", PFN_cuCtxDestroy_v4000)                                                           \
    X(CtxEnablePeerAccess, "cuCtxEnablePeerAccess", PFN_cuCtxEnablePeerAccess_v4000)                                   \
    X(CtxPushCurrent, "cuCtxPushCurrent_v2", PFN_cuCtxPushCurrent_v4000)                                               \
    X(CtxPopCurrent, "cuCtxPopCurrent_v2", PFN_cuCtxPopCurrent_v4000)                                                  \
    X(CtxSetCurrent, "cuCtxSetCurrent", PFN_cuCtxSetCurrent_v4000)                                                     \
    X(CtxGetCurrent, "cuCtxGetCurrent", PFN_cuCtxGetCurrent_v4000)                                                     \
    X(CtxGetId, "cuCtxGetId", PFN_cuCtxGetId_v12000)                                                                   \
    X(CtxSynchronize, "cuCtxSynchronize", PFN_cuCtxSynchronize_v2000)                                                  \
    X(MemAlloc, "cuMemAlloc_v2", PFN_cuMemAlloc_v3020)                                                                 \
    X(MemFree, "cuMemFree_v2", PFN_cuMemFree_v3020)                                                                    \
    X(MemGetInfo, "cuMemGetInfo_v2", PFN_cuMemGetInfo_v3020)                                                           \
    X(MemGetAddressRange, "cuMemGetAddressRange_v2", PFN_cuMemGetAddressRange_v3020)                                   \
    X(MemHostAlloc, "cuMemHostAlloc", PFN_cuMemHostAlloc_v2020)                                                        \
    X(MemFreeHost, "cuMemFreeHost", PFN_cuMemFreeHost_v2000)                                                           \
    X(MemHostRegister, "cuMemHostRegister_v2", PFN_cuMemHostRegister_v6050)                                            \
    X(MemHostUnregister, "cuMemHostUnregister", PFN_cuMemHostUnregister_v4000)                                         \
    X(MemAllocManaged, "cuMemAllocManaged", PFN_cuMemAllocManaged_v6000)                                               \
    X(MemAllocAsync, "cuMemAllocAsync", PFN_cuMemAllocAsync_v11020)                                                    \
    X(MemCreate, "cuMemCreate", PFN_cuMemCreate_v10020)                                                                \
    X(MemRelease, "cuMemRelease", PFN_cuMemRelease_v10020)                                                             \
    X(MemAddressReserve, "cuMemAddressReserve", PFN_cuMemAddressReserve_v10020)                                        \
    X(MemAddressFree, "cuMemAddressFree", PFN_cuMemAddressFree_v10020)                                                 \
    X(MemMap, "cuMemMap", PFN_cuMemMap_v10020)                                                                         \
    X(MemUnmap, "cuMemUnmap", PFN_cuMemUnmap_v10020)                                                                   \
    X(MemSetAccess, "cuMemSetAccess", PFN_cuMemSetAccess_v10020)                                                       \
    X(MemRetainAllocationHandle, "cuMemRetainAllocationHandle", PFN_cuMemRetainAllocationHandle_v11000)                \
    X(MemGetAllocationPropertiesFromHandle, "cuMemGetAllocationPropertiesFromHandle",                                  \
      PFN_cuMemGetAllocationPropertiesFromHandle_v10020)                                                               \
    X(MemImportFromShareableHandle, "cuMemImportFromShareableHandle", PFN_cuMemImportFromShareableHandle_v10020)       \
    X(MemExportToShareableHandle, "cuMemExportToShareableHandle", PFN_cuMemExportToShareableHandle_v10020)             \
    X(MemPoolExportToShareableHandle, "cuMemPoolExportToShareableHandle", PFN_cuMemPoolExportToShareableHandle_v11020) \
    X(PointerGetAttribute, "cuPointerGetAttribute", PFN_cuPointerGetAttribute_v4000)                                   \
    X(PointerGetAttributes, "cuPointerGetAttributes", PFN_cuPointerGetAttributes_v7000)                                \
    X(PointerSetAttribute, "cuPointerSetAttribute", PFN_cuPointerSetAttribute_v6000)                                   \
    X(IpcGetMemHandle, "cuIpcGetMemHandle", PFN_cuIpcGetMemHandle_v4010)                                               \
    X(IpcOpenMemHandle, "cuIpcOpenMemHandle_v2", PFN_cuIpcOpenMemHandle_v11000)                                        \
    X(IpcCloseMemHandle, "cuIpcCloseMemHandle", PFN_cuIpcCloseMemHandle_v4010)                                         \
    X(IpcGetEventHandle, "cuIpcGetEventHandle", PFN_cuIpcGetEventHandle_v4010)                                         \
    X(IpcOpenEventHandle, "cuIpcOpenEventHandle", PFN_cuIpcOpenEventHandle_v4010)                                      \
    X(Memcpy, "cuMemcpy", PFN_cuMemcpy_v4000)                                                                          \
    X(MemcpyAsync, "cuMemcpyAsync", PFN_cuMemcpyAsync_v4000)                                                           \
    X(MemcpyDtoDAsync, "cuMemcpyDtoDAsync_v2", PFN_cuMemcpyDtoDAsync_v3020)                                            \
    X(MemsetD8Async, "cuMemsetD8Async", PFN_cuMemsetD8Async_v3020)                                                     \
    X(StreamCreate, "cuStreamCreate", PFN_cuStreamCreate_v2000)                                                        \
    X(StreamDestroy, "cuStreamDestroy_v2", PFN_cuStreamDestroy_v4000)                                                  \
    X(StreamGetCtx, "cuStreamGetCtx", PFN_cuStreamGetCtx_v9020)                                                        \
    X(StreamGetId, "cuStreamGetId", PFN_cuStreamGetId_v12000)                                                          \
    X(StreamBeginCapture, "cuStreamBeginCapture_v2", PFN_cuStreamBeginCapture_v10010)                                  \
    X(StreamEndCapture, "cuStreamEndCapture", PFN_cuStreamEndCapture_v10000)                                           \
    X(StreamIsCapturing, "cuStreamIsCapturing", PFN_cuStreamIsCapturing_v10000)                                        \
    X(ThreadExchangeStreamCaptureMode, "cuThreadExchangeStreamCaptureMode",                                            \
      PFN_cuThreadExchangeStreamCaptureMode_v10010)                                                                    \
    X(StreamQuery, "cuStreamQuery", PFN_cuStreamQuery_v2000)                                                           \
    X(StreamSynchronize, "cuStreamSynchronize", PFN_cuStreamSynchronize_v2000)                                         \
    X(StreamWaitEvent, "cuStreamWaitEvent", PFN_cuStreamWaitEvent_v3020)                                               \
    X(EventCreate, "cuEventCreate", PFN_cuEventCreate_v2000)                                                           \
    X(EventDestroy, "cuEventDestroy_v2", PFN_cuEventDestroy_v4000)                                                     \
    X(EventRecord, "cuEventRecord", PFN_cuEventRecord_v2000)                                                           \
    X(EventQuery, "cuEventQuery", PFN_cuEventQuery_v2000)                                                              \
    X(EventSynchronize, "cuEventSynchronize", PFN_cuEventSynchronize_v2000)                                            \
    X(LaunchHostFunc, "cuLaunchHostFunc", PFN_cuLaunchHostFunc_v10000)                                                 \
    X(LaunchKernel, "cuLaunchKernel", PFN_cuLaunchKernel_v4000)                                                        \
    X(ModuleLoadData, "cuModuleLoadData", PFN_cuModuleLoadData_v2000)                                                  \
    X(ModuleGetFunction, "cuModuleGetFunction", PFN_cuModuleGetFunction_v2000)                                         \
    X(MemcpyBatchAsync_v1, "cuMemcpyBatchAsync", PFN_cuMemcpyBatchAsync_v12080)                                        \
    X(MemcpyBatchAsync_v2, "cuMemcpyBatchAsync_v2", PFN_cuMemcpyBatchAsync_v13000)

struct driver {
#define FIELD(field, symbol, type) type field;
    DRIVER_CALLS(FIELD)
#undef FIELD
};

/* A field is NULL if the driver lacks its symbol. */
extern struct driver cu;

void driver_load(void);

/* Returns "ok", or the number and name of the error. The text is in one of eight thread-local buffers, used in turn. */
const char *result_text(CUresult result);

#endif
