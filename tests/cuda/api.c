/*
 * Checks that the cuda plugin's own declarations of the Driver API, in components/cuda/api.h, agree with NVIDIA's
 * headers. All but the last check are static assertions, so a mismatch fails the build.
 */
#include <cuda.h>

#include "cuda/api.h"

#define SAME_VALUE(name, value) _Static_assert((name) == (value), #name);
DRIVER_CONSTANTS(SAME_VALUE)

#define HAS_TYPE(expression, ...) __builtin_types_compatible_p(__typeof__(expression), __VA_ARGS__)
#define SAME_PROTOTYPE(name, suffix, ...) _Static_assert(HAS_TYPE(cu##name##suffix, CUresult(__VA_ARGS__)), #name);
DRIVER_CALLS(SAME_PROTOTYPE)

_Static_assert(HAS_TYPE(CUresult, unsigned) && HAS_TYPE(CUpointer_attribute, unsigned) &&
                   HAS_TYPE(CUstreamCaptureMode, unsigned) && HAS_TYPE(CUstreamCaptureStatus, unsigned),
               "enumerations");
_Static_assert(HAS_TYPE(CUdevice, int) && HAS_TYPE(CUdeviceptr, unsigned long long), "numbers");
_Static_assert(sizeof(CUuuid) == UUID_BYTES && sizeof(CUipcMemHandle) == IPC_HANDLE_BYTES, "structs");
_Static_assert(HAS_TYPE(CUmemAllocationHandleType, unsigned) &&
                   HAS_TYPE(CUmemGenericAllocationHandle, unsigned long long) && sizeof(CUmemLocation) == 8 &&
                   offsetof(CUmemLocation, id) == 4 && sizeof(CUmemAccessDesc) == 12 &&
                   offsetof(CUmemAccessDesc, flags) == 8 && sizeof(CUmemFabricHandle) == IPC_HANDLE_BYTES,
               "virtual memory management");
_Static_assert(HAS_TYPE(CUdevice_attribute, unsigned) && HAS_TYPE(CUmemAllocationGranularity_flags, unsigned) &&
                   sizeof(CUmemAllocationProp) == 32 && offsetof(CUmemAllocationProp, requestedHandleTypes) == 4 &&
                   offsetof(CUmemAllocationProp, location) == 8,
               "physical allocations");

int main(void)
{
    /* NOLINTNEXTLINE(misc-redundant-expression): each pair must be equal */
    return LEGACY_STREAM != CU_STREAM_LEGACY || PER_THREAD_STREAM != CU_STREAM_PER_THREAD;
}
