/* Tests of the mock driver's peer access, and of the routes by which it counts copies. */
#include "mock_rules.h"

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

/* Copies in the current context, and expects the bytes in the counter of that route. */
static void expect_route(const char *route, CUdeviceptr to, CUdeviceptr from)
{
    set_failure_note("%s", route);
    uint64_t before = mock_count(route);
    CU(cuMemcpy, to, from, KIB);
    CU(cuStreamSynchronize, NULL);
    EXPECT_EQUAL(before + KIB, mock_count(route));
}

static void enable_peer_access(struct side *side)
{
    (void)side;
    require_mock();
    CUcontext second = use_device(1);
    CUdeviceptr on_second = allocate_filled(KIB, 1);
    CUcontext first = use_device(0);
    CUdeviceptr on_first = allocate_filled(2 * KIB, 2);
    static char pageable[KIB];
    expect_route("bytes_within_gpu", on_first, on_first + KIB);
    expect_route("bytes_pageable", on_first, address_of(pageable));
    expect_route("bytes_pinned", on_first, address_of(pinned_memory.allocate(NULL, KIB)));
    expect_route("bytes_through_host", on_first, on_second);

    int can_access = 1;
    setenv("CUDA_DOUBLE_PEERS", "10", 1);
    CU(cuDeviceCanAccessPeer, &can_access, 0, 1);
    EXPECT(!can_access);
    FAILS(PEER_ACCESS_UNSUPPORTED, cuCtxEnablePeerAccess, second, 0);
    unsetenv("CUDA_DOUBLE_PEERS");
    FAILS(INVALID_CONTEXT, cuCtxEnablePeerAccess, first, 0);
    FAILS(INVALID_VALUE, cuCtxEnablePeerAccess, second, 1);
    FAILS(PEER_ACCESS_NOT_ENABLED, cuCtxDisablePeerAccess, second);
    CU(cuCtxEnablePeerAccess, second, 0);
    FAILS(PEER_ACCESS_ALREADY_ENABLED, cuCtxEnablePeerAccess, second, 0);
    expect_route("bytes_between_gpus", on_first, on_second);
    EXPECT_EQUAL(5 * KIB, mock_count("bytes_by_device_0"));

    /* Access goes one way, and ends with either context. */
    CU(cuCtxSetCurrent, second);
    expect_route("bytes_through_host", on_first, on_second);
    EXPECT_EQUAL(KIB, mock_count("bytes_by_device_1"));
    CU(cuDevicePrimaryCtxReset, 1);
    use_device(1);
    on_second = allocate_filled(KIB, 1);
    use_device(0);
    expect_route("bytes_through_host", on_first, on_second);
}

static void export_two_allocations(struct side *side)
{
    use_primary_context();
    CUipcMemHandle handles[2];
    for (size_t i = 0; i < COUNT_OF(handles); i++)
        CU(cuIpcGetMemHandle, &handles[i], allocate_filled(KIB, 1));
    EXPECT(write(side->channel, handles, sizeof handles) == sizeof handles);
    channel_barrier(side);
}

static void import_on_two_gpus(struct side *side)
{
    require_mock();
    CUipcMemHandle handles[2];
    EXPECT(read(side->channel, handles, sizeof handles) == sizeof handles);
    CUdeviceptr by_first = 0, by_second = 0;
    CUcontext first = use_device(0);
    FAILS(INVALID_VALUE, cuIpcOpenMemHandle, &by_first, handles[0], 0);
    CU(cuIpcOpenMemHandle, &by_first, handles[0], LAZY);
    CUcontext reported = first;
    CU(cuPointerGetAttribute, &reported, CU_POINTER_ATTRIBUTE_CONTEXT, by_first);
    EXPECT(!reported);
    CU(cuCtxCreate, &(CUcontext){NULL}, NULL, 0, 0);
    FAILS(INVALID_CONTEXT, cuIpcOpenMemHandle, &by_second, handles[1], LAZY);

    use_device(1);
    CUdeviceptr local = allocate_filled(KIB, 2);
    CU(cuCtxEnablePeerAccess, first, 0);
    expect_route("bytes_through_host", local, by_first);
    setenv("CUDA_DOUBLE_PEERS", "01", 1);
    FAILS(PEER_ACCESS_UNSUPPORTED, cuIpcOpenMemHandle, &by_second, handles[0], LAZY);
    unsetenv("CUDA_DOUBLE_PEERS");
    CU(cuIpcOpenMemHandle, &by_second, handles[0], LAZY);
    expect_route("bytes_between_gpus", local, by_second);
    channel_barrier(side);
}

static void expect_child_to_succeed(pid_t child)
{
    int status = -1;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

/* The new namespace keeps the old /proc, so that the exporter's file is within reach and only the rule refuses it. */
static void import_from_new_namespace(struct side *side)
{
    require_mock();
    CUipcMemHandle handles[2];
    EXPECT(read(side->channel, handles, sizeof handles) == sizeof handles);
    pid_t owner = fork();
    if (owner == 0) {
        EXPECT(unshare(CLONE_NEWPID | (geteuid() == 0 ? 0 : CLONE_NEWUSER)) == 0);
        pid_t importer = fork();
        if (importer == 0) {
            use_primary_context();
            FAILS(INVALID_HANDLE, cuIpcOpenMemHandle, &(CUdeviceptr){0}, handles[0], LAZY);
        } else {
            expect_child_to_succeed(importer);
        }
        _exit(EXIT_SUCCESS);
    }
    expect_child_to_succeed(owner);
    use_primary_context();
    CU(cuIpcOpenMemHandle, &(CUdeviceptr){0}, handles[0], LAZY);
    channel_barrier(side);
}

const struct test_case mock_peer_cases[] = {
    {"mock_needs_peer_access", "A copy between two GPUs goes through the host unless its context has peer access.",
     enable_peer_access, NULL, BARE | NO_GPU_INIT},
    {"mock_imports_for_one_context", "One context on each GPU may import, and only it reaches the import directly.",
     import_on_two_gpus, export_two_allocations, NO_GPU_INIT},
    {"mock_refuses_ipc_between_pid_namespaces", "A legacy IPC handle cannot be opened in another PID namespace.",
     import_from_new_namespace, export_two_allocations, NO_GPU_INIT},
    {0},
};
