/* The plain names of calls that have a newer form. A real driver keeps them, with 32-bit sizes or other meanings. */
#include <stdio.h>
#include <stdlib.h>

#define TRAP(name)                                                                         \
    __attribute__((visibility("default"))) void name(void)                                 \
    {                                                                                      \
        fputs("CUDA double violation: " #name " is obsolete; use " #name "_v2\n", stderr); \
        abort();                                                                           \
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
