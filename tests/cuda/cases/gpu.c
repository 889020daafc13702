/* Implements the helpers of gpu.h: access to the driver, the kinds of CUDA memory, and log capture. */
#include "gpu.h"

#include "../mock/control.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

static void *lookup_symbol(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    EXPECT(driver);
    return dlsym(driver, name);
}

void *driver_symbol(const char *name)
{
    void *symbol = lookup_symbol(name);
    EXPECT(symbol);
    return symbol;
}

bool is_mock(void)
{
    return lookup_symbol("cuMockCount") != NULL;
}

void require_mock(void)
{
    if (!is_mock())
        skip_case("it needs the mock driver");
}

uint64_t mock_count(const char *name)
{
    return ((mock_count_fn *)driver_symbol("cuMockCount"))(name);
}

void mock_fail(const char *name, uint64_t nth, CUresult error)
{
    ((mock_fail_fn *)driver_symbol("cuMockFail"))(name, nth, (int)error);
}

void mock_hold_stream(CUstream stream)
{
    ((mock_hold_stream_fn *)driver_symbol("cuMockHoldStream"))(stream);
}

void mock_hold_copies(uint64_t least_bytes)
{
    ((mock_hold_copies_fn *)driver_symbol("cuMockHoldCopies"))(least_bytes);
}

void mock_release(void)
{
    ((mock_release_fn *)driver_symbol("cuMockRelease"))();
}

CUcontext use_device(CUdevice device)
{
    CUcontext context = NULL;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &context, device);
    CU(cuCtxSetCurrent, context);
    return context;
}

CUcontext use_primary_context(void)
{
    return use_device(0);
}

/* ---- Kinds of memory ---- */

static void *copy_and_wait(void *to, const void *from, size_t size)
{
    CU(cuMemcpy, address_of(to), address_of(from), size);
    CU(cuStreamSynchronize, NULL);
    return to;
}

#define ALLOCATOR(name, ...)                     \
    static void *name(mcax_t *mcax, size_t size) \
    {                                            \
        (void)mcax;                              \
        CUdeviceptr pointer = 0;                 \
        CU(__VA_ARGS__);                         \
        CU(cuStreamSynchronize, NULL);           \
        return (void *)(uintptr_t)pointer;       \
    }
ALLOCATOR(allocate_device, cuMemAlloc, &pointer, size)
ALLOCATOR(allocate_managed, cuMemAllocManaged, &pointer, size, CU_MEM_ATTACH_GLOBAL)
ALLOCATOR(allocate_pooled, cuMemAllocAsync, &pointer, size, NULL)
ALLOCATOR(allocate_pinned, cuMemHostAlloc, (void **)&pointer, size, 0)

static void release_device(mcax_t *mcax, void *memory)
{
    (void)mcax;
    CU(cuMemFree, address_of(memory));
}

static void release_pinned(mcax_t *mcax, void *memory)
{
    (void)mcax;
    CU(cuMemFreeHost, memory);
}

/* Maps a physical allocation for each 2 MiB of one address reservation, as PyTorch's expandable segments do. */
static void *allocate_vmm(mcax_t *mcax, size_t size)
{
    (void)mcax;
    const size_t chunk_size = 2 * MIB, total = (size + chunk_size - 1) / chunk_size * chunk_size;
    const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = device};
    CUdeviceptr base = 0;
    CU(cuMemAddressReserve, &base, total, 0, 0, 0);
    for (size_t at = 0; at < total; at += chunk_size) {
        CUmemGenericAllocationHandle chunk = 0;
        CU(cuMemCreate, &chunk, chunk_size, &properties, 0);
        CU(cuMemMap, base + at, chunk_size, 0, chunk, 0);
        CU(cuMemRelease, chunk);
    }
    CU(cuMemSetAccess, base, total, &(CUmemAccessDesc){device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1);
    return (void *)(uintptr_t)base;
}

static void release_vmm(mcax_t *mcax, void *memory)
{
    (void)mcax;
    size_t size = 0;
    CU(cuPointerGetAttribute, &size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address_of(memory));
    CU(cuMemUnmap, address_of(memory), size);
    CU(cuMemAddressFree, address_of(memory), size);
}

const struct memory_kind device_memory = {allocate_device, release_device, copy_and_wait};
const struct memory_kind managed_memory = {allocate_managed, release_device, copy_and_wait};
const struct memory_kind pooled_memory = {allocate_pooled, release_device, copy_and_wait};
const struct memory_kind pinned_memory = {allocate_pinned, release_pinned, memcpy};
const struct memory_kind vmm_memory = {allocate_vmm, release_vmm, copy_and_wait};

mcax_remote_t *attach_expecting_path(struct side *side, const char *path)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    if (path)
        EXPECT_TEXT(path, mcax_remote_path(remote));
    return remote;
}

struct stall stall_before_filling(struct side *side, struct buffer *buffer, uint64_t seed)
{
    struct stall stall = {.word = pinned_memory.allocate(NULL, sizeof *stall.word)};
    struct buffer *source = buffer_of(side, &pinned_memory, buffer->size, seed);
    *stall.word = 0;
    CU(cuStreamCreate, &stall.stream, CU_STREAM_NON_BLOCKING);
    CU(cuStreamWaitValue32, stall.stream, address_of((void *)stall.word), 1, CU_STREAM_WAIT_VALUE_GEQ);
    CU(cuMemcpyAsync, address_of(buffer->data), address_of(source->data), buffer->size, stall.stream);
    return stall;
}

/* ---- Log capture ---- */

static int saved_stderr, captured;

void capture_log(void)
{
    saved_stderr = dup(STDERR_FILENO);
    captured = memfd_create("log", MFD_CLOEXEC);
    EXPECT(dup2(captured, STDERR_FILENO) == STDERR_FILENO);
}

bool captured_log_contains(const char *text)
{
    static char log[64 << 10];
    EXPECT(dup2(saved_stderr, STDERR_FILENO) == STDERR_FILENO);
    ssize_t size = pread(captured, log, sizeof log - 1, 0);
    EXPECT(size >= 0);
    log[size] = '\0';
    close(captured);
    close(saved_stderr);
    return strstr(log, text) != NULL;
}
