/* The mock driver's devices, its contexts, and each thread's stack of current contexts. */
#include "mock.h"

#include <stdio.h>

enum { MAX_DEPTH = 16 };

CUcontext contexts;
static int physical[MAX_DEVICES], device_count;
static CUcontext primaries[MAX_DEVICES];
static unsigned long long newest_id;
static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;

static CUcontext add_context(CUdevice device)
{
    CUcontext context = new_object(sizeof *context);
    context->device = device;
    LL_PREPEND(contexts, context);
    return context;
}

bool devices_init(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (const char *at = visible ? visible : "0,1";
         *at >= '0' && *at < '0' + MAX_DEVICES && device_count < MAX_DEVICES; at += at[1] ? 2 : 1) {
        primaries[device_count] = add_context(device_count);
        physical[device_count++] = *at - '0';
    }
    return device_count > 0;
}

int visible_devices(void)
{
    return device_count;
}

int physical_device(CUdevice device)
{
    return physical[device];
}

CUcontext current_context(void)
{
    return depth > 0 ? stack[depth - 1] : NULL;
}

CUresult context_check(CUcontext context)
{
    REQUIRE(context, INVALID_CONTEXT);
    return context->is_destroyed
               ? report_violation(CUDA_ERROR_INVALID_CONTEXT, "a context was passed to the driver after cuCtxDestroy")
               : CUDA_SUCCESS;
}

static bool is_device(CUdevice device)
{
    return device >= 0 && device < device_count;
}

static void context_start(CUcontext context)
{
    context->id = ++newest_id;
    context->legacy = stream_create(context, false);
}

static void context_teardown(CUcontext context)
{
    if (context->id == 0)
        return;
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == context)
            capture_end(stream);
    streams_await(context);
    free_context_memory(context);
    peers_forget(context);
    context->id = context->objects = 0;
    context->has_faulted = false;
}

/* ---- Devices ---- */

CUresult cuDeviceGetCount(int *count)
{
    CALL(NEEDS_INIT);
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    CALL(NEEDS_INIT);
    REQUIRE(is_device(ordinal), INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device)
{
    CALL(NEEDS_INIT);
    REQUIRE(is_device(device), INVALID_DEVICE);
    snprintf(name, (size_t)length, "CUDA mock %d", physical[device]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    CALL(NEEDS_INIT);
    REQUIRE(is_device(device), INVALID_DEVICE);
    memset(uuid, 0xd0 + physical[device], sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    CALL(NEEDS_INIT);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *bytes = device_capacity();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    CALL(NEEDS_INIT);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *value = attribute == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING || attribute == CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY ||
             attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ||
             attribute == CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY ||
             attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM ||
             attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED ||
             (attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED &&
              !getenv("CUDA_DOUBLE_NO_DESCRIPTORS")) ||
             attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can_access, CUdevice device, CUdevice peer)
{
    CALL(NEEDS_INIT);
    REQUIRE(is_device(device) && is_device(peer), INVALID_DEVICE);
    *can_access = device != peer && has_peer_access(physical[device], physical[peer]);
    return CUDA_SUCCESS;
}

/* ---- Primary contexts ---- */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    CALL(NEEDS_INIT);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *context = primaries[device];
    (*context)->retains++;
    if ((*context)->id == 0)
        context_start(*context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    CALL(NEEDS_INIT | RELEASES);
    REQUIRE(is_device(device), INVALID_DEVICE);
    if (primaries[device]->retains == 0)
        return report_violation(CUDA_ERROR_INVALID_CONTEXT, "a primary context was released more often than retained");
    if (--primaries[device]->retains == 0)
        context_teardown(primaries[device]);
    return release_result();
}

CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
    CALL(NEEDS_INIT | RELEASES);
    REQUIRE(is_device(device), INVALID_DEVICE);
    context_teardown(primaries[device]);
    return release_result();
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active)
{
    CALL(NEEDS_INIT);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *flags = 0;
    *is_active = primaries[device]->id != 0;
    return CUDA_SUCCESS;
}

/* ---- Non-primary contexts, and the context stack ---- */

static CUresult push_context(CUcontext context)
{
    REQUIRE(context_check(context) == CUDA_SUCCESS, INVALID_CONTEXT);
    if (depth == MAX_DEPTH)
        return report_violation(CUDA_ERROR_INVALID_VALUE,
                                "the context stack overflowed: contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    (void)flags;
    CALL(NEEDS_INIT);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *context = add_context(device);
    context_start(*context);
    return push_context(*context);
}

CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *parameters, unsigned flags, CUdevice device)
{
    (void)parameters;
    return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxDestroy(CUcontext context)
{
    CALL(NEEDS_INIT | RELEASES);
    REQUIRE(context_check(context) == CUDA_SUCCESS && context != primaries[context->device], INVALID_CONTEXT);
    context_teardown(context);
    context->is_destroyed = true;
    depth -= current_context() == context;
    return release_result();
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    CALL(NEEDS_INIT);
    return push_context(context);
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    CALL(NEEDS_INIT | RELEASES);
    REQUIRE(depth > 0, INVALID_CONTEXT);
    depth--;
    if (context)
        *context = stack[depth];
    return release_result();
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    CALL(NEEDS_INIT);
    depth -= depth > 0;
    return context ? push_context(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    CALL(NEEDS_INIT);
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    CALL(NEEDS_CONTEXT);
    *device = current_context()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    CALL(NEEDS_INIT);
    REQUIRE(!context || context_check(context) == CUDA_SUCCESS, INVALID_CONTEXT);
    context = context ? context : current_context();
    REQUIRE(context, INVALID_CONTEXT);
    REQUIRE(context->id != 0, CONTEXT_IS_DESTROYED);
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    CALL(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    check_may_block();
    CUresult result = capture_check_context(current_context());
    return result == CUDA_SUCCESS ? streams_await(current_context()) : result;
}
