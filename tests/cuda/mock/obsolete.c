/*
 * Traps for the unversioned names of calls that have a _v2 form. A real driver still exports these, with 32-bit sizes
 * or other semantics, so a wrong dlsym would go unnoticed there. Here the call aborts.
 */
#include <stdio.h>
#include <stdlib.h>

#define TRAP(name)                                                                       \
    __attribute__((visibility("default"))) void name(void)                               \
    {                                                                                    \
        fputs("CUDA mock violation: " #name " is obsolete; use " #name "_v2\n", stderr); \
        abort();                                                                         \
    }

TRAP(cuCtxPopCurrent)
TRAP(cuCtxPushCurrent)
TRAP(cuDeviceGetUuid)
TRAP(cuDevicePrimaryCtxRelease)
TRAP(cuEventDestroy)
TRAP(cuIpcOpenMemHandle)
TRAP(cuMemAlloc)
TRAP(cuMemFree)
TRAP(cuMemGetAddressRange)
TRAP(cuMemHostRegister)
TRAP(cuMemcpyDtoD)
TRAP(cuMemcpyDtoDAsync)
TRAP(cuMemcpyDtoH)
TRAP(cuMemcpyDtoHAsync)
TRAP(cuMemcpyHtoD)
TRAP(cuMemcpyHtoDAsync)
TRAP(cuStreamDestroy)
