/* The double is as strict as the other cases count on. */
#include "gpu.h"

#include <unistd.h>

static CUdeviceptr allocate(size_t size, unsigned char byte)
{
    CUdeviceptr pointer = 0;
    CU(cuMemAlloc, &pointer, size);
    CU(cuMemsetD8, pointer, byte, size);
    CU(cuStreamSynchronize, NULL);
    return pointer;
}

static unsigned char byte_at(CUdeviceptr pointer)
{
    unsigned char byte = 0;
    CU(cuMemcpyDtoH, &byte, pointer, 1);
    return byte;
}

static void meet_strictness(struct side *side)
{
    (void)side;
    need_double();
    enter_primary();
    CUdeviceptr source = allocate(KIB, 1), target = allocate(KIB, 2);
    EXPECT_EQUAL(source + KIB, target);
    int ends[2];
    EXPECT(pipe(ends) == 0 && write(ends[1], (void *)(uintptr_t)source, 1) < 0);

    CUstream stream = NULL;
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    CU(cuMemcpyDtoDAsync, target, source, KIB, stream);
    EXPECT_EQUAL(2, byte_at(target));
    CU(cuMemsetD8, source, 3, KIB);
    CU(cuStreamSynchronize, NULL);
    EXPECT_EQUAL(CUDA_ERROR_NOT_READY, DRIVER(cuStreamQuery)(stream));
    CU(cuStreamQuery, stream);
    EXPECT_EQUAL(3, byte_at(target));
    EXPECT_EQUAL(CUDA_ERROR_INVALID_VALUE, DRIVER(cuMemcpyDtoDAsync)(target, source, KIB + 1, stream));

    CU(cuMemFree, source);
    EXPECT_EQUAL(source, allocate(KIB, 4));
    CU(cuCtxSetCurrent, NULL);
    EXPECT_EQUAL(CUDA_ERROR_INVALID_CONTEXT, DRIVER(cuMemAlloc)(&source, 1));
}

static void free_while_imported(struct side *side)
{
    need_double();
    enter_primary();
    CUdeviceptr pointer = allocate(4 * MIB, 1);
    CUipcMemHandle handle;
    CU(cuIpcGetMemHandle, &handle, pointer + 5);
    EXPECT_EQUAL(CUDA_ERROR_INVALID_CONTEXT, DRIVER(cuIpcOpenMemHandle)(&(CUdeviceptr){0}, handle, 0));
    EXPECT(write(side->channel, &handle, sizeof handle) == sizeof handle);
    EXPECT(hear(side) != pointer);

    setenv("CUDA_DOUBLE_STRICT", "1", 1);
    EXPECT_EQUAL(CUDA_ERROR_NOT_PERMITTED, DRIVER(cuMemFree)(pointer));
    unsetenv("CUDA_DOUBLE_STRICT");
    CU(cuMemFree, pointer);
    EXPECT_EQUAL(pointer, allocate(4 * MIB, 2));
    EXPECT_EQUAL(4 * MIB, double_count("held_bytes"));
    CU(cuIpcGetMemHandle, &handle, pointer);
    EXPECT(write(side->channel, &handle, sizeof handle) == sizeof handle);
    meet(side);
    kill_peer(side);
    EXPECT_EQUAL(0, double_count("held_bytes"));
}

static void import_and_stay(struct side *side)
{
    enter_primary();
    CUipcMemHandle handle;
    CUdeviceptr opened = 0;
    EXPECT(read(side->channel, &handle, sizeof handle) == sizeof handle);
    CU(cuIpcOpenMemHandle, &opened, handle, 0);
    tell(side, opened);
    EXPECT(read(side->channel, &handle, sizeof handle) == sizeof handle);
    EXPECT_EQUAL(1, byte_at(opened));
    EXPECT_EQUAL(CUDA_ERROR_ALREADY_MAPPED, DRIVER(cuIpcOpenMemHandle)(&opened, handle, 0));
    meet(side);
    pause();
}

const struct behaviour double_cases[] = {
    {"double_is_strict", "Device memory faults on the CPU, copies land late, and addresses are reused at once.",
     meet_strictness},
    {"double_holds_what_is_imported", "Memory that is freed while imported stays, stale, until its importer ends.",
     free_while_imported, import_and_stay},
    {0},
};
