/* The mock driver's legacy CUDA IPC: exporting, opening and closing memory handles. */
#include "mock.h"

_Static_assert(sizeof(struct handle) <= sizeof(CUipcMemHandle), "a handle must fit in CUipcMemHandle");

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer)
{
    CALL(NEEDS_CONTEXT);
    const struct allocation *memory = allocation_at(pointer);
    REQUIRE(memory && memory->kind == DEVICE, INVALID_VALUE);

    *handle = (CUipcMemHandle){0};
    memcpy(handle, &memory->handle, sizeof memory->handle);
    return CUDA_SUCCESS;
}

static bool shares_block(const struct handle *a, const struct handle *b)
{
    return a->pid == b->pid && a->address / BLOCK <= (b->address + b->size - 1) / BLOCK &&
           b->address / BLOCK <= (a->address + a->size - 1) / BLOCK;
}

/*
 * Opening an allocation again in the same context counts a reference. As cuda.h says, only one context on each device
 * may have handles open that come from one device of one process; the error for a second is a guess. So is
 * ALREADY_MAPPED while a freed allocation in the same block of the exporter is still open here.
 */
CUresult cuIpcOpenMemHandle(CUdeviceptr *pointer, CUipcMemHandle given, unsigned flags)
{
    CALL(NEEDS_CONTEXT | WAITS);
    CUcontext context = current_context();
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    REQUIRE(!backing_is_ours(&handle), INVALID_CONTEXT);
    int ours = physical_device(context->device);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    REQUIRE(ours == handle.physical || has_peer_access(ours, handle.physical), PEER_ACCESS_UNSUPPORTED);

    struct allocation *other, *same = NULL;
    DL_FOREACH(allocations, other) {
        if (other->kind != IMPORTED || other->device != context->device)
            continue;
        REQUIRE(other->context == context || other->handle.pid != handle.pid ||
                    other->handle.physical != handle.physical,
                INVALID_CONTEXT);
        if (other->handle.key == handle.key)
            same = other;
        else
            REQUIRE(!header_of(other->bytes)->is_freed || !shares_block(&other->handle, &handle), ALREADY_MAPPED);
    }
    if (!same) {
        char *bytes = backing_open(&handle);
        REQUIRE(bytes, INVALID_HANDLE);
        same = allocation_add(
            (struct allocation){0, handle.size, IMPORTED, context, context->device, .bytes = bytes, .handle = handle});
        if (!same) {
            backing_close(bytes, handle.size);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    same->opens++;
    *pointer = same->address;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer)
{
    CALL(NEEDS_CONTEXT | WAITS | RELEASES);
    struct allocation *memory = allocation_at(pointer);
    if (!memory || memory->kind != IMPORTED || memory->address != pointer || memory->context != current_context())
        return report_violation(CUDA_ERROR_INVALID_VALUE, "a handle was closed that is not open in this context");
    if (memory->opens == 1 && streams_access(pointer, memory->size))
        return report_violation(CUDA_ERROR_NOT_PERMITTED, "a handle was closed while a copy of its memory was queued");
    if (--memory->opens == 0)
        allocation_remove(memory);
    return release_result();
}
