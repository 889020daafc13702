/* The Driver API as a table of exactly versioned symbols: the plain names are often older ABIs. */
#ifndef CUDA_DRIVER_H
#define CUDA_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>
#include <mcax/component.h>

/* The name, the symbol's suffix, and the version of its type. */
#define DRIVER_CALLS(X)                           \
    X(Init, "", 2000)                             \
    X(GetErrorName, "", 6000)                     \
    X(DeviceGet, "", 2000)                        \
    X(DeviceGetCount, "", 2000)                   \
    X(DeviceGetUuid, "_v2", 11040)                \
    X(DevicePrimaryCtxGetState, "", 7000)         \
    X(DevicePrimaryCtxRetain, "", 7000)           \
    X(DevicePrimaryCtxRelease, "_v2", 11000)      \
    X(CtxGetCurrent, "", 4000)                    \
    X(CtxGetDevice, "", 2000)                     \
    X(CtxGetId, "", 12000)                        \
    X(CtxPushCurrent, "_v2", 4000)                \
    X(CtxPopCurrent, "_v2", 4000)                 \
    X(PointerGetAttributes, "", 7000)             \
    X(MemAlloc, "_v2", 3020)                      \
    X(MemFree, "_v2", 3020)                       \
    X(MemHostAlloc, "", 2020)                     \
    X(MemFreeHost, "", 2000)                      \
    X(MemHostRegister, "_v2", 6050)               \
    X(MemHostUnregister, "", 4000)                \
    X(IpcGetMemHandle, "", 4010)                  \
    X(IpcOpenMemHandle, "_v2", 11000)             \
    X(IpcCloseMemHandle, "", 4010)                \
    X(MemcpyAsync, "", 4000)                      \
    X(MemcpyDtoDAsync, "_v2", 3020)               \
    X(StreamCreate, "", 2000)                     \
    X(StreamDestroy, "_v2", 4000)                 \
    X(StreamGetCtx, "", 9020)                     \
    X(StreamSynchronize, "", 2000)                \
    X(ThreadExchangeStreamCaptureMode, "", 10010) \
    X(EventCreate, "", 2000)                      \
    X(EventDestroy, "_v2", 4000)                  \
    X(EventRecord, "", 2000)                      \
    X(EventQuery, "", 2000)                       \
    X(EventSynchronize, "", 2000)                 \
    X(ModuleLoadData, "", 2000)                   \
    X(ModuleGetFunction, "", 2000)                \
    X(ModuleUnload, "", 2000)                     \
    X(LaunchKernel, "", 4000)

/* Older headers have no types for these. CUDA 13 dropped an argument. */
struct batch_attributes {
    int source_access_order;
    struct {
        int type, id;
    } source_hint, destination_hint;
    unsigned flags;
};
enum { ACCESS_IN_STREAM_ORDER = 1 };
typedef CUresult batch_12_fn(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                             struct batch_attributes *attributes, size_t *firsts, size_t attribute_count,
                             size_t *failed, CUstream stream);
typedef CUresult batch_13_fn(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                             struct batch_attributes *attributes, size_t *firsts, size_t attribute_count,
                             CUstream stream);

struct driver {
#define FIELD(name, suffix, version) PFN_cu##name##_v##version name;
    DRIVER_CALLS(FIELD)
#undef FIELD
    batch_12_fn *batch_12; /* at most one of the two is set */
    batch_13_fn *batch_13;
};

/* Does not start it. The library stays for good, since the application may share it. */
mcax_status_t driver_load(struct driver *driver);
/* From now on, driver_load declines in a forked child. */
void driver_note_running(void);
/* MCAX_OK, or a failure that names `what` and the driver's error. */
mcax_status_t driver_check(const struct driver *driver, CUresult result, const char *what);

static inline CUdeviceptr device_pointer(const void *pointer)
{
    return (CUdeviceptr)(uintptr_t)pointer;
}

#endif
