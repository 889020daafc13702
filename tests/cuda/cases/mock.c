/* Tests of the mock driver itself: it must be as strict as the other cases assume. */
#include "mock_rules.h"

#include <sys/mman.h>
#include <unistd.h>

static void check_strictness(struct side *side)
{
    (void)side;
    require_mock();
    use_primary_context();
    CUdeviceptr source = allocate_filled(KIB, 1), target = allocate_filled(KIB, 2);
    EXPECT_EQUAL(source + KIB, target);
    /* The kernel cannot read a device address. */
    int ends[2];
    EXPECT(pipe(ends) == 0 && write(ends[1], (void *)(uintptr_t)source, 1) < 0);

    /* A queued copy reads its source and writes its destination only when its stream is polled a second time. */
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
    EXPECT_EQUAL(source, allocate_filled(KIB, 4));
    CU(cuCtxSetCurrent, NULL);
    EXPECT_EQUAL(CUDA_ERROR_INVALID_CONTEXT, DRIVER(cuMemAlloc)(&source, 1));
}

static void use_destroyed_context(struct side *side)
{
    (void)side;
    require_mock();
    CUcontext primary = use_primary_context(), own = NULL;
    CU(cuCtxCreate, &own, NULL, 0, 1);
    CUstream stream = new_stream();
    CUevent event = record_event(stream);
    CU(cuCtxDestroy, own);
    unsigned long long id = 0;
    EXPECT_VIOLATION("after cuCtxDestroy", FAILS(INVALID_CONTEXT, cuCtxGetId, own, &id));
    EXPECT_VIOLATION("after cuCtxDestroy", FAILS(INVALID_CONTEXT, cuCtxPushCurrent, own));
    EXPECT_VIOLATION("after cuCtxDestroy", FAILS(INVALID_CONTEXT, cuCtxEnablePeerAccess, own, 0));
    EXPECT_VIOLATION("after cuCtxDestroy", FAILS(INVALID_CONTEXT, cuCtxDestroy, own));
    EXPECT_VIOLATION("a stream was used", FAILS(INVALID_HANDLE, cuStreamQuery, stream));
    EXPECT_VIOLATION("an event was used", FAILS(INVALID_HANDLE, cuStreamWaitEvent, NULL, event, 0));
    EXPECT_EQUAL(6, mock_count("violations"));

    /* A primary context is only reset, and its handle stays valid. */
    CU(cuDevicePrimaryCtxReset, 0);
    FAILS(CONTEXT_IS_DESTROYED, cuCtxGetId, primary, &id);
}

static void unpin_after_punching(struct side *side)
{
    (void)side;
    require_mock();
    use_primary_context();
    char *shared = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(shared != MAP_FAILED);
    for (unsigned is_punched = 0; is_punched < 2; is_punched++) {
        CU(cuMemHostRegister, shared, MIB, 0);
        EXPECT(!is_punched || madvise(shared, MIB, MADV_REMOVE) == 0);
        CU(cuMemHostUnregister, shared);
        EXPECT_EQUAL(is_punched, mock_count("late_unpins"));
    }
    EXPECT(munmap(shared + MIB / 2, MIB / 2) == 0);
    FAILS(INVALID_VALUE, cuMemHostRegister, shared, MIB, 0);
    EXPECT(munmap(shared, MIB / 2) == 0);
}

static void free_while_imported(struct side *side)
{
    require_mock();
    use_primary_context();
    CUdeviceptr pointer = allocate_filled(4 * MIB, 1);
    CUipcMemHandle handle;
    CU(cuIpcGetMemHandle, &handle, pointer + 5);
    EXPECT_EQUAL(CUDA_ERROR_INVALID_CONTEXT, DRIVER(cuIpcOpenMemHandle)(&(CUdeviceptr){0}, handle, LAZY));
    EXPECT(write(side->channel, &handle, sizeof handle) == sizeof handle);
    EXPECT(channel_recv(side) != pointer);

    setenv("CUDA_DOUBLE_STRICT", "1", 1);
    EXPECT_EQUAL(CUDA_ERROR_NOT_PERMITTED, DRIVER(cuMemFree)(pointer));
    unsetenv("CUDA_DOUBLE_STRICT");
    CU(cuMemFree, pointer);
    EXPECT_EQUAL(pointer, allocate_filled(4 * MIB, 2));
    EXPECT_EQUAL(4 * MIB, mock_count("freed_imported_bytes"));
    CU(cuIpcGetMemHandle, &handle, pointer);
    EXPECT(write(side->channel, &handle, sizeof handle) == sizeof handle);
    channel_barrier(side);
    kill_peer(side);
    EXPECT_EQUAL(0, mock_count("freed_imported_bytes"));
}

static void import_until_killed(struct side *side)
{
    use_primary_context();
    CUipcMemHandle handle;
    CUdeviceptr opened = 0;
    EXPECT(read(side->channel, &handle, sizeof handle) == sizeof handle);
    CU(cuIpcOpenMemHandle, &opened, handle, LAZY);
    channel_send(side, opened);
    EXPECT(read(side->channel, &handle, sizeof handle) == sizeof handle);
    EXPECT_VIOLATION("after its owner had freed it", EXPECT_EQUAL(1, byte_at(opened)));
    EXPECT_EQUAL(CUDA_ERROR_ALREADY_MAPPED, DRIVER(cuIpcOpenMemHandle)(&opened, handle, LAZY));
    channel_barrier(side);
    pause();
}

const struct test_case mock_cases[] = {
    {"mock_is_strict",
     "Device memory faults on the CPU, copies run as late as allowed, and addresses are reused at once.",
     check_strictness},
    {"mock_keeps_freed_memory_while_imported",
     "Memory that is freed while imported stays allocated until the importer exits, and using it is a violation.",
     free_while_imported, import_until_killed},
    {"mock_reports_destroyed_contexts", "It is a violation to use a context, or its objects, after cuCtxDestroy.",
     use_destroyed_context, NULL, BARE | NO_GPU_INIT},
    {"mock_counts_late_unpins", "Discarding pages before they are unregistered is counted.", unpin_after_punching, NULL,
     BARE | NO_GPU_INIT},
    {0},
};
