/* Tests of the mock driver's holds: what they keep from running, and which calls they block. */
#include "mock_rules.h"

#include <stdio.h>
#include <unistd.h>

static void expect_pending(CUstream stream)
{
    for (int i = 0; i < 3; i++)
        FAILS(NOT_READY, cuStreamQuery, stream);
}

static void hold_one_stream(struct side *side)
{
    (void)side;
    require_mock();
    use_primary_context();
    CUdeviceptr source = allocate_filled(KIB, 1), target = allocate_filled(KIB, 2);
    CUstream held = new_stream(), follower = new_stream(), free_stream = new_stream();
    mock_hold_stream(held);
    CU(cuStreamWaitEvent, follower, record_event(held), 0);
    CU(cuMemcpyDtoDAsync, target, source, 1, held);
    CU(cuMemcpyDtoDAsync, target + 1, source, 1, follower);
    CU(cuMemcpyDtoDAsync, target + 2, source, 1, free_stream);
    CU(cuStreamSynchronize, free_stream);
    expect_pending(held);
    expect_pending(follower);
    EXPECT(byte_at(target) == 2 && byte_at(target + 1) == 2 && byte_at(target + 2) == 1);
    mock_release();
    CU(cuCtxSynchronize, );
    EXPECT(byte_at(target) == 1 && byte_at(target + 1) == 1);
}

static void query_own_default_stream(struct side *side)
{
    (void)side;
    use_primary_context();
    CU(cuStreamQuery, CU_STREAM_PER_THREAD);
}

static void hold_per_thread_stream(struct side *side)
{
    require_mock();
    use_primary_context();
    mock_hold_stream(CU_STREAM_PER_THREAD);
    in_threads(side, 1, query_own_default_stream);
    expect_pending(CU_STREAM_PER_THREAD);
    mock_release();
}

static int64_t resident_bytes(void)
{
    char text[128] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    EXPECT(file && fgets(text, sizeof text, file) && strchr(text, ' '));
    fclose(file);
    return strtoll(strchr(text, ' '), NULL, 10) * getpagesize();
}

static void hold_huge_copy(struct side *side)
{
    (void)side;
    require_mock();
    use_primary_context();
    const size_t size = 20000 * MIB;
    CUdeviceptr source = 0, target = 0;
    CU(cuMemAlloc, &source, size);
    CU(cuMemAlloc, &target, size);
    CU(cuMemsetD8, source + size - 1, 7, 1);
    CU(cuMemsetD8, target + size / 2, 9, 1);
    CU(cuStreamSynchronize, NULL);
    int64_t resident = resident_bytes();

    CUstream stream = new_stream();
    mock_hold_copies(size);
    CU(cuMemcpyDtoDAsync, target, source, KIB, stream);
    CU(cuStreamSynchronize, stream);
    CU(cuMemcpyDtoDAsync, target, source, size, stream);
    EXPECT_EQUAL(1, mock_count("held"));
    expect_pending(stream);
    EXPECT_EQUAL(KIB, mock_count("bytes_within_gpu"));
    mock_release();
    CU(cuStreamSynchronize, stream);
    EXPECT_EQUAL(KIB + size, mock_count("bytes_within_gpu"));
    EXPECT(byte_at(target + size - 1) == 7 && byte_at(target + size / 2) == 0);
    EXPECT_BELOW(resident + (int64_t)(256 * MIB), resident_bytes());
}

static CUstream held_stream;
static CUipcMemHandle peers_handle;

static void release_when_blocked(struct side *side)
{
    (void)side;
    EXPECT_SOON(mock_count("blocked") == 1);
    CU(cuDeviceGetCount, &(int){0}); /* the blocked call holds no lock */
    mock_release();
}

/* Only a thread that blocks is released, so the hold is over after the call only if it has blocked. */
#define BLOCKS(name, ...)                                            \
    do {                                                             \
        struct threads releaser;                                     \
        mock_hold_stream(held_stream);                               \
        start_threads(&releaser, side, 1, release_when_blocked);     \
        CU(name, __VA_ARGS__);                                       \
        EXPECT_EQUAL(0, mock_count("held") + mock_count("blocked")); \
        join_threads(&releaser);                                     \
    } while (0)

static void call_while_held(struct side *side)
{
    require_mock();
    CUcontext other = use_device(1);
    use_primary_context();
    held_stream = new_stream();
    EXPECT(read(side->channel, &peers_handle, sizeof peers_handle) == sizeof peers_handle);
    static char pageable[KIB];
    CUdeviceptr memory = 0;
    void *pinned = NULL;

    BLOCKS(cuStreamSynchronize, held_stream);
    BLOCKS(cuIpcOpenMemHandle, &memory, peers_handle, LAZY);
    BLOCKS(cuIpcCloseMemHandle, memory);
    BLOCKS(cuMemAlloc, &memory, KIB);
    BLOCKS(cuMemcpyAsync, address_of(pageable), memory, KIB, new_stream());
    BLOCKS(cuMemcpyAsync, memory, address_of(pageable), KIB, held_stream);
    BLOCKS(cuMemFree, memory);
    BLOCKS(cuMemHostAlloc, &pinned, KIB, 0);
    BLOCKS(cuMemFreeHost, pinned);
    BLOCKS(cuMemHostRegister, pageable, KIB, 0);
    BLOCKS(cuMemHostUnregister, pageable);
    BLOCKS(cuCtxEnablePeerAccess, other, 0);
    channel_barrier(side);
}

static void export_one_allocation(struct side *side)
{
    use_primary_context();
    CU(cuIpcGetMemHandle, &peers_handle, allocate_filled(KIB, 1));
    EXPECT(write(side->channel, &peers_handle, sizeof peers_handle) == sizeof peers_handle);
    channel_barrier(side);
}

const struct test_case mock_hold_cases[] = {
    {"mock_holds_a_stream", "A hold stops its stream and those that wait for it, and no other.", hold_one_stream},
    {"mock_has_a_default_stream_for_each_thread", "CU_STREAM_PER_THREAD names another stream in each thread.",
     hold_per_thread_stream},
    {"mock_holds_a_huge_copy", "A copy of 20 GB stays queued until it is released, and then takes almost no RAM.",
     hold_huge_copy},
    {"mock_blocks_calls_that_may_wait", "Each call that may wait for the device blocks while a stream is held.",
     call_while_held, export_one_allocation},
    {0},
};
