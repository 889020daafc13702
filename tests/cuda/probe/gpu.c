/* The probe's helpers for one GPU: its context and stream, allocation, reading bytes back, and stalling a stream. */
#include "probe.h"

#include <sys/mman.h>

CUdevice device;
CUcontext context;
CUstream stream;

static CUevent stall_end;

void gpu_start(void)
{
    gpu_start_on(0);
}

void gpu_start_on(int ordinal)
{
    MUST(cu.Init(0));
    MUST(cu.DeviceGet(&device, ordinal));
    MUST(cu.DevicePrimaryCtxRetain(&context, device));
    MUST(cu.CtxSetCurrent(context));
    stream = new_stream();
    stall_end = new_event(0);
}

void sync_stream(void)
{
    MUST(cu.StreamSynchronize(stream));
}

CUstream new_stream(void)
{
    CUstream created;
    MUST(cu.StreamCreate(&created, CU_STREAM_NON_BLOCKING));
    return created;
}

CUevent new_event(unsigned flags)
{
    CUevent created;
    MUST(cu.EventCreate(&created, CU_EVENT_DISABLE_TIMING | flags));
    return created;
}

CUdeviceptr new_device_memory(size_t size, int byte)
{
    CUdeviceptr pointer;
    MUST(cu.MemAlloc(&pointer, size));
    fill(pointer, size, byte);
    return pointer;
}

void *new_pinned_memory(size_t size, int byte)
{
    void *pointer;
    MUST(cu.MemHostAlloc(&pointer, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    return memset(pointer, byte, size);
}

void *new_pageable_memory(size_t size, int byte)
{
    void *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST_BE_TRUE(pointer != MAP_FAILED);
    return memset(pointer, byte, size);
}

CUresult create_chunk(CUmemGenericAllocationHandle *chunk, size_t size, CUmemAllocationHandleType handle_types)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = handle_types,
                                      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
    return cu.MemCreate(chunk, size, &properties, 0);
}

CUresult allow_access(CUdeviceptr pointer, size_t size)
{
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cu.MemSetAccess(pointer, size, &access, 1);
}

void fill(CUdeviceptr pointer, size_t size, int byte)
{
    MUST(cu.MemsetD8Async(pointer, (unsigned char)byte, size, stream));
    sync_stream();
}

CUresult copy_and_wait(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    CUresult result = cu.MemcpyAsync(to, from, size, stream);
    return result != CUDA_SUCCESS ? result : cu.StreamSynchronize(stream);
}

CUresult try_open(CUdeviceptr *pointer, CUipcMemHandle handle)
{
    return cu.IpcOpenMemHandle(pointer, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

CUdeviceptr open_handle(CUipcMemHandle handle)
{
    CUdeviceptr pointer;
    MUST(try_open(&pointer, handle));
    return pointer;
}

/* cuMemcpyAsync treats an address that the driver does not know as host memory, and may crash on it. So check first. */
static bool is_known(CUdeviceptr pointer)
{
    unsigned type;
    return cu.PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer) == CUDA_SUCCESS;
}

int byte_at(CUdeviceptr pointer)
{
    unsigned char byte = 0;
    return is_known(pointer) && copy_and_wait(address(&byte), pointer, 1) == CUDA_SUCCESS ? byte : -1;
}

const char *byte_name_at(CUdeviceptr pointer)
{
    unsigned char byte = 0;
    if (!is_known(pointer))
        return "unknown pointer";
    CUresult result = copy_and_wait(address(&byte), pointer, 1);
    if (result != CUDA_SUCCESS)
        return result_text(result);
    return byte == BLANK ? "blank" : byte == OLD ? "old" : byte == NEW ? "new" : byte == OTHER ? "other" : "garbage";
}

static void sleep_for_stall(void *unused)
{
    (void)unused;
    usleep(STALL_US);
}

void stall(CUstream stalled)
{
    MUST(cu.LaunchHostFunc(stalled, sleep_for_stall, NULL));
    MUST(cu.EventRecord(stall_end, stalled));
}

void stall_in_kernel(CUstream stalled)
{
    MUST(launch_spin(STALL_US, stalled));
    MUST(cu.EventRecord(stall_end, stalled));
}

bool is_stall_over(void)
{
    return cu.EventQuery(stall_end) != CUDA_ERROR_NOT_READY;
}

void answer_waited(const char *name, CUresult result)
{
    if (result == CUDA_SUCCESS)
        answer(name, "%s", is_stall_over() ? "waits" : "returns early");
    else
        answer_result(name, result);
    MUST(cu.CtxSynchronize());
}
