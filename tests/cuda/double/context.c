/* Devices, contexts, and each thread's stack of them. */
#include "double.h"

#include <stdio.h>

enum { MAX_DEPTH = 16, ISLAND = 2 };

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

bool devices_start(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (const char *at = visible ? visible : "0,1";
         *at >= '0' && *at < '0' + MAX_DEVICES && device_count < MAX_DEVICES; at += at[1] ? 2 : 1) {
        primaries[device_count] = add_context(device_count);
        physical[device_count++] = *at - '0';
    }
    return device_count > 0;
}

int physical_device(CUdevice device)
{
    return physical[device];
}

bool can_reach(int one, int other)
{
    return one / ISLAND == other / ISLAND;
}

CUcontext current_context(void)
{
    return depth > 0 ? stack[depth - 1] : NULL;
}

static bool is_device(CUdevice device)
{
    return device >= 0 && device < device_count;
}

static void start(CUcontext context)
{
    context->id = ++newest_id;
    context->legacy = stream_create(context, false);
}

static void end(CUcontext context)
{
    if (context->id == 0)
        return;
    streams_await(context);
    memory_end_context(context);
    context->id = context->objects = 0;
    context->is_poisoned = false;
}

/* ---- Devices ---- */

CUresult cuDeviceGetCount(int *count)
{
    CALL(STARTED);
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    CALL(STARTED);
    REQUIRE(is_device(ordinal), INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device)
{
    CALL(STARTED);
    REQUIRE(is_device(device), INVALID_DEVICE);
    snprintf(name, (size_t)length, "CUDA double %d", physical[device]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    CALL(STARTED);
    REQUIRE(is_device(device), INVALID_DEVICE);
    memset(uuid, 0xd0 + physical[device], sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    CALL(STARTED);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *bytes = device_capacity();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    CALL(STARTED);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *value = attribute == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING || attribute == CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY ||
             attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ||
             attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can_access, CUdevice device, CUdevice peer)
{
    CALL(STARTED);
    REQUIRE(is_device(device) && is_device(peer), INVALID_DEVICE);
    *can_access = device != peer && can_reach(physical[device], physical[peer]);
    return CUDA_SUCCESS;
}

/* ---- Primary contexts ---- */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    CALL(STARTED);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *context = primaries[device];
    (*context)->retains++;
    if ((*context)->id == 0)
        start(*context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    CALL(STARTED | ENDS);
    REQUIRE(is_device(device), INVALID_DEVICE);
    if (primaries[device]->retains == 0)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "a primary context was released more often than retained");
    if (--primaries[device]->retains == 0)
        end(primaries[device]);
    return ended();
}

CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
    CALL(STARTED | ENDS);
    REQUIRE(is_device(device), INVALID_DEVICE);
    end(primaries[device]);
    return ended();
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active)
{
    CALL(STARTED);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *flags = 0;
    *is_active = primaries[device]->id != 0;
    return CUDA_SUCCESS;
}

/* ---- Other contexts, and the stack ---- */

static CUresult push(CUcontext context)
{
    REQUIRE(context, INVALID_CONTEXT);
    if (depth == MAX_DEPTH)
        return violation(CUDA_ERROR_INVALID_VALUE, "contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    (void)flags;
    CALL(STARTED);
    REQUIRE(is_device(device), INVALID_DEVICE);
    *context = add_context(device);
    start(*context);
    return push(*context);
}

CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *parameters, unsigned flags, CUdevice device)
{
    (void)parameters;
    return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxDestroy(CUcontext context)
{
    CALL(STARTED | ENDS);
    REQUIRE(context && context->id != 0 && context != primaries[context->device], INVALID_CONTEXT);
    end(context);
    depth -= current_context() == context;
    return ended();
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    CALL(STARTED);
    return push(context);
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    CALL(STARTED | ENDS);
    REQUIRE(depth > 0, INVALID_CONTEXT);
    depth--;
    if (context)
        *context = stack[depth];
    return ended();
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    CALL(STARTED);
    depth -= depth > 0;
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    CALL(STARTED);
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    CALL(CONTEXT);
    *device = current_context()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    CALL(STARTED);
    context = context ? context : current_context();
    REQUIRE(context, INVALID_CONTEXT);
    REQUIRE(context->id != 0, CONTEXT_IS_DESTROYED);
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    CALL(CONTEXT);
    return streams_await(current_context());
}
