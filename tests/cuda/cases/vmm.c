/*
 * Sharing memory from cuMemCreate: by descriptor and by fabric handle, over many handles, and when it is remapped. The
 * same check notices a cuMemFree under a region, so those cases are here too.
 */
#include "gpu.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define PATH "smcuda:cuda_vmm"
#define HANDLE (2 * MIB)
#define DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define FABRIC CU_MEM_HANDLE_TYPE_FABRIC
enum { MARK = 64 };

/* ---- Pools: reservations with a handle for each 2 MiB ---- */

static CUmemAllocationProp properties_of(CUmemAllocationHandleType types)
{
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = types,
                                 .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
}

static void map_handles(char *at, size_t count, CUmemAllocationHandleType types)
{
    const CUmemAllocationProp properties = properties_of(types);
    for (size_t i = 0; i < count; i++) {
        CUmemGenericAllocationHandle handle = 0;
        CU(cuMemCreate, &handle, HANDLE, &properties, 0);
        CU(cuMemMap, address_of(at + i * HANDLE), HANDLE, 0, handle, 0);
        CU(cuMemRelease, handle);
    }
    CU(cuMemSetAccess, address_of(at), count * HANDLE,
       &(CUmemAccessDesc){properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1);
}

static void copy_bytes(void *to, const void *from, size_t size)
{
    device_memory.copy(to, from, size);
}

/* Pools are too large to fill, so only the first and the last bytes of each handle are written and checked. */
static char *mark_at(char *pool, size_t index)
{
    return pool + index / 2 * HANDLE + index % 2 * (HANDLE - MARK);
}

static void write_marks(char *pool, size_t handles, uint64_t seed)
{
    for (size_t i = 0; i < 2 * handles; i++)
        copy_bytes(mark_at(pool, i), (uint64_t[MARK / 8]){seed, i, [MARK / 8 - 1] = ~i}, MARK);
}

static bool is_mark(const char *on_gpu, uint64_t seed, size_t index)
{
    char found[MARK];
    copy_bytes(found, on_gpu, MARK);
    return memcmp(found, (uint64_t[MARK / 8]){seed, index, [MARK / 8 - 1] = ~index}, MARK) == 0;
}

static void expect_marks(char *pool, size_t handles, uint64_t seed)
{
    for (size_t i = 0; i < 2 * handles; i++)
        EXPECT(is_mark(mark_at(pool, i), seed, i));
}

static char *new_pool(size_t handles, CUmemAllocationHandleType types, uint64_t seed)
{
    CUdeviceptr base = 0;
    CU(cuMemAddressReserve, &base, handles * HANDLE, 0, 0, 0);
    char *pool = (char *)(uintptr_t)base;
    map_handles(pool, handles, types);
    write_marks(pool, handles, seed);
    return pool;
}

static void replace_handles(char *at, size_t count)
{
    CU(cuMemUnmap, address_of(at), count * HANDLE);
    map_handles(at, count, DESCRIPTOR);
}

/* Gets the marks of a whole remote pool with one call, into memory from cuMemAlloc. */
static void expect_remote_marks(struct side *side, mcax_remote_t *remote, uint64_t seed)
{
    const size_t count = 2 * mcax_remote_size(remote) / HANDLE;
    struct buffer *marks = buffer_of(side, &device_memory, count * MARK, BLANK);
    mcax_span_t *spans = calloc(count, sizeof *spans);
    EXPECT(spans);
    for (size_t i = 0; i < count; i++)
        spans[i] = (mcax_span_t){i * MARK, i / 2 * HANDLE + i % 2 * (HANDLE - MARK), MARK};
    OK(mcax_getv(remote, marks->data, spans, count, NULL));
    for (size_t i = 0; i < count; i++)
        EXPECT(is_mark(marks->data + i * MARK, seed, i));
    free(spans);
    buffer_free(marks);
}

static uint64_t imported_mappings(const struct side *side)
{
    return counter_of(side, "btl_smcuda_vmm_mappings");
}

static void expect_nothing_imported(const struct side *side)
{
    EXPECT_EQUAL(0, imported_mappings(side));
    EXPECT(!is_mock() || mock_count("imports") == 0);
}

/* ---- Regions ---- */

static const struct sharing {
    size_t handles;
    CUmemAllocationHandleType types;
    int spare_descriptors;
} sharings[] = {{3000, DESCRIPTOR, 64}, {40, DESCRIPTOR, 3}, {40, FABRIC, 3}, {40, DESCRIPTOR, 64}};

static void leave_spare_descriptors(int spare)
{
    int limit = 0;
    for (; spare > 0; limit++)
        spare -= fcntl(limit, F_GETFD) < 0;
    struct rlimit files;
    EXPECT(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = (rlim_t)limit;
    EXPECT(setrlimit(RLIMIT_NOFILE, &files) == 0);
}

/* What a real driver needs for itself is not known, so it gets at least 64. */
static void limit_descriptors(const struct sharing *sharing)
{
    leave_spare_descriptors(is_mock() ? sharing->spare_descriptors : 64);
}

static void share_pool(struct side *side)
{
    const struct sharing *sharing = &sharings[this_case->variant];
    use_primary_context();
    channel_barrier(side);
    char *pool = new_pool(sharing->handles, sharing->types, TARGET_SEED);
    limit_descriptors(sharing);
    mcax_region_t *region = publish_region(side, pool, sharing->handles * HANDLE, READ_WRITE);
    channel_barrier(side);
    expect_marks(pool + HANDLE, 2, INITIATOR_SEED);
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    EXPECT(counter_of(side, "btl_smcuda_vmm_exports") >= sharing->handles);
    OK(mcax_deregister(region, patience_ms()));
    channel_barrier(side);
    CU(cuMemUnmap, address_of(pool), sharing->handles * HANDLE);
    EXPECT(!is_mock() || mock_count("freed_imported_bytes") == 0);
}

static void skip_without_fabric(void)
{
    const CUmemAllocationProp properties = properties_of(FABRIC);
    CUmemGenericAllocationHandle handle = 0;
    if (DRIVER(cuMemCreate)(&handle, HANDLE, &properties, 0) != CUDA_SUCCESS && !is_mock())
        skip_case("fabric handles need an IMEX channel");
    CU(cuMemRelease, handle);
}

static void use_shared_pool(struct side *side)
{
    const struct sharing *sharing = &sharings[this_case->variant];
    use_primary_context();
    if (sharing->types == FABRIC)
        skip_without_fabric();
    channel_barrier(side);
    char *local = new_pool(2, DESCRIPTOR, INITIATOR_SEED);
    limit_descriptors(sharing);
    mcax_remote_t *remote = attach_expecting_path(side, PATH);
    expect_remote_marks(side, remote, TARGET_SEED);
    EXPECT_EQUAL(sharing->handles, imported_mappings(side));
    EXPECT_EQUAL(1, counter_of(side, "accelerator_cuda_launches"));

    const uint64_t before = is_mock() ? mock_count("bytes_within_gpu") : 0;
    OK(mcax_put(remote, HANDLE, local, 2 * HANDLE, NULL));
    EXPECT(!is_mock() || mock_count("bytes_within_gpu") - before == 2 * HANDLE);
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    channel_barrier(side);
    channel_barrier(side);
    expect_nothing_imported(side);
}

/* The owner is the first process of a new PID namespace, and starts CUDA only there. */
static void share_pool_from_namespace(struct side *side)
{
    const pid_t namespace_owner = fork();
    if (namespace_owner == 0) {
        EXPECT(unshare(CLONE_NEWPID) == 0);
        if (fork() == 0) {
            open_context(side, NULL);
            connect_sides(side);
            share_pool(side);
            close_context(side);
            _exit(EXIT_SUCCESS);
        }
    }
    int status = -1;
    EXPECT(wait(&status) > 0 && status == 0);
    if (namespace_owner == 0)
        _exit(EXIT_SUCCESS);
    open_context(side, NULL);
}

static void use_pool_in_namespace(struct side *side)
{
    if (geteuid() != 0)
        skip_case("creating a PID namespace needs root");
    open_and_connect(side, NULL);
    use_shared_pool(side);
}

/* Eight ranges in one handle, and two that each span the two handles after it. */
static void share_ranges(struct side *side)
{
    use_primary_context();
    char *pool = new_pool(3, DESCRIPTOR, TARGET_SEED);
    mcax_range_t ranges[10] = {[8] = {pool + HANDLE, 2 * HANDLE}, {pool + 2 * HANDLE - MARK, 2 * (size_t)MARK}};
    for (size_t i = 0; i < 8; i++)
        ranges[i] = (mcax_range_t){pool + i * (HANDLE / 8), HANDLE / 8};
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), MCAX_READ, &region));
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    EXPECT_EQUAL(3, counter_of(side, "btl_smcuda_vmm_exports"));
    OK(mcax_deregister(region, patience_ms()));
    channel_barrier(side);
}

/* In variant 1 a second GPU then reads them too. */
static void use_shared_ranges(struct side *side)
{
    if (this_case->variant)
        require_mock();
    use_primary_context();
    mcax_remote_t *remote = attach_expecting_path(side, PATH);
    for (unsigned device = 0; device <= this_case->variant; device++) {
        use_device((CUdevice)device);
        struct buffer *copy = buffer_of(side, &device_memory, mcax_remote_size(remote), BLANK);
        OK(mcax_get(remote, 0, copy->data, copy->size, NULL));
        expect_marks(copy->data, 3, TARGET_SEED);
        EXPECT(is_mark(copy->data + 3 * HANDLE, TARGET_SEED, 3) &&
               is_mark(copy->data + 3 * HANDLE + MARK, TARGET_SEED, 4));
    }
    EXPECT_EQUAL(3, imported_mappings(side));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    if (this_case->variant)
        EXPECT(mock_count("bytes_between_gpus") == mcax_remote_size(remote) && mock_count("bytes_through_host") == 0);
    channel_barrier(side);
    channel_barrier(side);
    expect_nothing_imported(side);
}

static void own_pool(struct side *side)
{
    use_primary_context();
    publish_region(side, new_pool(2, this_case->variant ? FABRIC : DESCRIPTOR, TARGET_SEED), 2 * HANDLE, MCAX_READ);
}

/* In variant 0 this process has only a GPU that cannot reach the owner's, and in variant 1 it has no IMEX channel. */
static void fail_to_import(struct side *side)
{
    require_mock();
    open_and_connect(side, NULL);
    setenv(this_case->variant ? "CUDA_DOUBLE_IMEX" : "CUDA_VISIBLE_DEVICES", this_case->variant ? "0" : "2", 1);
    use_primary_context();
    mcax_remote_t *remote = attach_expecting_path(side, NULL);
    expect_remote_marks(side, remote, TARGET_SEED);
    EXPECT(strcmp(mcax_remote_path(remote), PATH) != 0);
    EXPECT(strstr(mcax_remote_path_reason(remote), this_case->variant ? "IMEX" : "out of this process's reach"));
}

static void own_pool_once_connected(struct side *side)
{
    open_and_connect(side, NULL);
    own_pool(side);
}

/* ---- Local buffers ---- */

static void use_buffer_with_hole(struct side *side)
{
    use_primary_context();
    mcax_remote_t *remote = attach_expecting_path(side, PATH);
    char *pool = new_pool(3, CU_MEM_HANDLE_TYPE_NONE, BLANK);
    CU(cuMemUnmap, address_of(pool + HANDLE), HANDLE);
    mcax_span_t spans[8];
    for (uint64_t i = 0; i < COUNT_OF(spans); i++)
        spans[i] = (mcax_span_t){i % 2 * 2 * HANDLE + i * KIB, 0, MARK};
    OK(mcax_getv(remote, pool, spans, COUNT_OF(spans), NULL));
    EXPECT_EQUAL(1, counter_of(side, "accelerator_cuda_launches"));
    for (size_t i = 0; i < COUNT_OF(spans); i++)
        EXPECT(is_mark(pool + spans[i].local, TARGET_SEED, 0));

    mcax_region_t *region;
    EXPECT_ERROR(side, MCAX_INVALID, mcax_register(side->mcax, pool, 3 * HANDLE, MCAX_READ, &region));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_send(side->mcax, side->peer, TAG, pool + 1, HANDLE, NULL));
    EXPECT(strstr(mcax_last_error(), "no GPU memory is mapped"));

    const CUmemAllocationProp properties = properties_of(DESCRIPTOR);
    CUmemGenericAllocationHandle handle = 0;
    CU(cuMemCreate, &handle, HANDLE, &properties, 0);
    CU(cuMemMap, address_of(pool + HANDLE), HANDLE, 0, handle, 0);
    EXPECT_ERROR(side, MCAX_INVALID, mcax_get(remote, 0, pool + 1, HANDLE, NULL));
    EXPECT(strstr(mcax_last_error(), "cuMemSetAccess"));
}

static void expect_refused_as_unmapped(struct side *side, mcax_remote_t *remote, char *data, size_t size)
{
    const mcax_status_t refusal = this_case->variant == 2 ? MCAX_SYSTEM : MCAX_INVALID;
    const mcax_span_t spans[] = {{.size = 0}, {.size = size}, {HANDLE, 0, MARK}};
    mcax_region_t *region;
    set_failure_note("%zu bytes", size);
    EXPECT_ERROR(side, refusal, mcax_send(side->mcax, side->peer, TAG, data, size, NULL));
    EXPECT(strstr(mcax_last_error(), refusal == MCAX_INVALID ? "no GPU memory is mapped" : "not host memory"));
    EXPECT_ERROR(side, refusal, mcax_recv(side->mcax, side->peer, TAG, data, size, NULL, NULL));
    EXPECT_ERROR(side, refusal, mcax_put(remote, 0, data, size, NULL));
    EXPECT_ERROR(side, refusal, mcax_get(remote, 0, data, size, NULL));
    EXPECT_ERROR(side, refusal, mcax_putv(remote, data, spans, COUNT_OF(spans), NULL));
    EXPECT_ERROR(side, refusal, mcax_getv(remote, data, spans, COUNT_OF(spans), NULL));
    EXPECT_ERROR(side, refusal, mcax_register(side->mcax, data, size, MCAX_READ, &region));
    EXPECT_ERROR(side, refusal, mcax_check_gpu_memory(side->mcax, data));
}

/* The remote is mapped, so the CPU would copy a buffer that it took for host memory. */
static void own_block_and_send(struct side *side)
{
    publish_region(side, library_memory.allocate(side->mcax, HANDLE), HANDLE, READ_WRITE);
    OK(mcax_send(side->mcax, side->peer, TAG, "in time", 8, NULL));
}

/* The variant is the mock's CUDA_DOUBLE_UNMAPPED. */
static void use_unmapped_start(struct side *side)
{
    if (this_case->variant > 0) {
        require_mock();
        setenv("CUDA_DOUBLE_UNMAPPED", this_case->variant == 1 ? "1" : "2", 1);
    }
    use_primary_context();
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:mapped");
    char *pool = new_pool(2, DESCRIPTOR, BLANK);
    CU(cuMemUnmap, address_of(pool), HANDLE);
    expect_refused_as_unmapped(side, remote, pool, 8);
    expect_refused_as_unmapped(side, remote, pool + HANDLE - 1, MEDIUM);
    if (!is_mock())
        return;

    /* Host memory that the application has put into its reservation still works. */
    EXPECT(mprotect(pool, MARK, PROT_READ | PROT_WRITE) == 0);
    OK(mcax_recv(side->mcax, side->peer, TAG, pool, MARK, NULL, NULL));
    EXPECT_TEXT("in time", pool);
}

static void own_every_kind(struct side *side)
{
    const struct memory_kind *const kinds[] = {&device_memory, &pooled_memory, &library_memory, &malloc_memory};
    use_primary_context();
    publish_region(side, new_pool(1, DESCRIPTOR, BLANK), HANDLE, READ_WRITE);
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        publish_region(side, buffer_of(side, kinds[i], HANDLE, BLANK)->data, HANDLE, READ_WRITE);
}

/* Only the second and the fourth handle are mapped. The marks of the one go through each remote into the other. */
static void use_unmapped_base(struct side *side)
{
    static const char *const paths[] = {PATH, "smcuda:cuda_ipc", "smcuda:gpu_staged", "smcuda:mapped", NULL};
    const mcax_span_t out[] = {{.size = 0}, {HANDLE, 0, MARK}, {2 * HANDLE - MARK, KIB, MARK}};
    const mcax_span_t in[] = {{.size = 0}, {4 * HANDLE - MARK, KIB, MARK}, {3 * HANDLE, 0, MARK}};
    use_primary_context();
    char *pool = new_pool(4, DESCRIPTOR, BLANK);
    CU(cuMemUnmap, address_of(pool), HANDLE);
    CU(cuMemUnmap, address_of(pool + 2 * HANDLE), HANDLE);
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        mcax_remote_t *remote = attach_expecting_path(side, paths[i]);
        set_failure_note("%s", mcax_remote_path(remote));
        write_marks(pool + HANDLE, 1, i);
        OK(mcax_putv(remote, pool, out, COUNT_OF(out), NULL));
        OK(mcax_getv(remote, pool, in, COUNT_OF(in), NULL));
        expect_marks(pool + 3 * HANDLE, 1, i);
    }
}

/* Successive pieces alternate between two mappings. Variant 0 has more pieces than mappings, and variant 1 fewer. */
static void read_batches_into_pool(struct side *side)
{
    enum { HANDLES = 40, MOST_BATCHES = 160, SPANS = 8 };
    require_mock();
    use_primary_context();
    mcax_remote_t *remote = attach_expecting_path(side, PATH);
    char *pool = new_pool(HANDLES, DESCRIPTOR, BLANK);
    mcax_region_t *region;
    OK(mcax_register(side->mcax, pool, HANDLES * HANDLE, MCAX_READ, &region));
    static mcax_span_t spans[MOST_BATCHES][SPANS];
    mcax_batch_t batches[MOST_BATCHES];
    const size_t count = this_case->variant ? 4 : MOST_BATCHES;
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; j < SPANS; j++)
            spans[i][j] = (mcax_span_t){j % 2 * HANDLE + (i * SPANS + j) * MARK, 0, MARK};
        batches[i] = (mcax_batch_t){region, remote, spans[i], .span_count = SPANS};
    }
    for (int round = 0; round < 2; round++) {
        const uint64_t before = mock_count("cuPointerGetAttribute");
        OK(mcax_read(batches, count, NULL));
        EXPECT_EQUAL(this_case->variant ? 2 : HANDLES, mock_count("cuPointerGetAttribute") - before);
    }
    EXPECT(is_mark(pool + spans[count - 1][SPANS - 1].local, TARGET_SEED, 0));

    replace_handles(pool + HANDLE, 1);
    EXPECT_ERROR(side, MCAX_INVALID, mcax_read(batches, count, NULL));
    EXPECT(strstr(mcax_last_error(), "has been freed, unmapped or replaced"));
    EXPECT_EQUAL(1, counter_of(side, "remapped_regions"));
}

/* ---- Messages ---- */

/* The mock imitates drivers that have only one of the two attributes from which a mapping's id is made. */
static void choose_driver(void)
{
    if (this_case->variant == 1)
        setenv("CUDA_DOUBLE_RESERVATION_IDS", "1", 1);
    if (this_case->variant == 2)
        setenv("CUDA_DOUBLE_BLOCK_IDS", "0", 1);
    use_primary_context();
}

static void send_from_pool(struct side *side)
{
    choose_driver();
    char *pool = new_pool(4, DESCRIPTOR, BLANK), *message = pool + HANDLE;
    for (uint64_t seed = 0; seed < 3; seed++) {
        if (seed == 2)
            replace_handles(message + HANDLE, 1);
        write_marks(message, 2, seed);
        OK(mcax_send(side->mcax, side->peer, TAG, message, 2 * HANDLE, NULL));
    }
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    channel_barrier(side);
}

static void receive_from_pool(struct side *side)
{
    if (this_case->variant > 0)
        require_mock();
    use_primary_context();
    char *pool = new_pool(2, DESCRIPTOR, BLANK);
    for (uint64_t seed = 0; seed < 3; seed++) {
        OK(mcax_recv(side->mcax, side->peer, TAG, pool, 2 * HANDLE, NULL, NULL));
        expect_marks(pool, 2, seed);
    }
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
    EXPECT_EQUAL(3, counter_of(side, "btl_smcuda_vmm_hits") + counter_of(side, "btl_smcuda_vmm_misses"));
    EXPECT(counter_of(side, "btl_smcuda_vmm_misses") >= 2);
    if (is_full_run()) {
        EXPECT_SOON(imported_mappings(side) == 0);
        expect_nothing_imported(side);
    }
    channel_barrier(side);
}

static void send_from_region(struct side *side)
{
    use_primary_context();
    char *pool = new_pool(4, DESCRIPTOR, BLANK);
    write_marks(pool + HANDLE, 2, 1);
    mcax_region_t *region;
    OK(mcax_register(side->mcax, pool, 4 * HANDLE, MCAX_READ, &region));
    OK(mcax_send(side->mcax, side->peer, TAG, pool + HANDLE, 2 * HANDLE, NULL));
    EXPECT_EQUAL(2, counter_of(side, "btl_smcuda_vmm_exports"));
    OK(mcax_deregister(region, patience_ms()));
    CU(cuMemUnmap, address_of(pool), 4 * HANDLE);
    EXPECT(!is_mock() || mock_count("freed_imported_bytes") == 0);
    channel_barrier(side);
}

static void receive_from_region(struct side *side)
{
    use_primary_context();
    char *pool = new_pool(2, DESCRIPTOR, BLANK);
    OK(mcax_recv(side->mcax, side->peer, TAG, pool, 2 * HANDLE, NULL, NULL));
    channel_barrier(side);
    expect_nothing_imported(side);
    expect_marks(pool, 2, 1);
}

/* ---- Remapping under a region ---- */

enum { AT_ATTACH, AT_SEND, WHEN_IDLE, UNMAPPED_AT_SEND };

static void remap_under_region(struct side *side)
{
    use_primary_context();
    char *pool = new_pool(3, DESCRIPTOR, TARGET_SEED);
    mcax_region_t *region = publish_region(side, pool, 3 * HANDLE, MCAX_READ);
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    capture_log();
    if (this_case->variant == UNMAPPED_AT_SEND) {
        CU(cuMemUnmap, address_of(pool + HANDLE), HANDLE);
        EXPECT_ERROR(side, MCAX_INVALID, mcax_send(side->mcax, side->peer, TAG, pool, 2 * HANDLE, NULL));
        EXPECT_EQUAL(1, counter_of(side, "remapped_regions"));
        map_handles(pool + HANDLE, 1, DESCRIPTOR);
    } else {
        replace_handles(pool + HANDLE, 1);
    }
    write_marks(pool, 3, 1);
    if (this_case->variant == AT_SEND) {
        OK(mcax_send(side->mcax, side->peer, TAG, pool, 3 * HANDLE, side->done));
        EXPECT_EQUAL(1, counter_of(side, "remapped_regions"));
    }
    channel_barrier(side);
    OK(await(side->done));
    channel_barrier(side);
    EXPECT_EQUAL(1, counter_of(side, "remapped_regions"));
    EXPECT(captured_log_contains("has been freed, unmapped or replaced; deregister a region before"));
    OK(mcax_deregister(region, patience_ms()));
    EXPECT(!is_mock() || mock_count("freed_imported_bytes") == 0);
    publish_region(side, pool, 3 * HANDLE, MCAX_READ);
}

static void expect_revoked_by_remap(mcax_status_t status)
{
    EXPECT_EQUAL(MCAX_REVOKED, status);
    EXPECT(strstr(mcax_last_error(), "its owner has freed, unmapped or replaced its GPU memory"));
}

static void hold_remapped_region(struct side *side)
{
    use_primary_context();
    char key[MAX_TEXT], *local = new_pool(3, DESCRIPTOR, BLANK);
    mcax_remote_t *remote = attach_expecting_path(side, PATH), *second = NULL;
    channel_recv_text(side, key);
    expect_remote_marks(side, remote, TARGET_SEED);
    capture_log();
    channel_barrier(side);
    channel_barrier(side);
    if (this_case->variant == AT_ATTACH)
        expect_revoked_by_remap(mcax_attach(side->mcax, key, &second, NULL));
    if (this_case->variant == AT_SEND) {
        OK(mcax_recv(side->mcax, side->peer, TAG, local, 3 * HANDLE, NULL, NULL));
        expect_marks(local, 3, 1);
    }
    mcax_status_t status = MCAX_OK;
    EXPECT_SOON((status = mcax_get(remote, 0, local, MARK, NULL)) != MCAX_OK);
    expect_revoked_by_remap(status);
    expect_revoked_by_remap(mcax_attach(side->mcax, key, &second, NULL));
    EXPECT(captured_log_contains("warning: pid"));
    channel_barrier(side);
    expect_remote_marks(side, attach_expecting_path(side, PATH), 1);
}

/* ---- Freeing memory from cuMemAlloc under a region ---- */

enum { LEFT_FREE, ALLOCATED_AGAIN, RESERVED_INSTEAD };

/* The memory is the region's last range. The attach before the free leaves its handle in both caches. */
static void free_under_region(struct side *side)
{
    use_primary_context();
    char *other = this_case->variant == LEFT_FREE ? new_pool(1, DESCRIPTOR, BLANK) : malloc(HANDLE);
    char *memory = device_memory.allocate(NULL, HANDLE);
    const mcax_range_t ranges[] = {{other, HANDLE}, {memory + MARK, MARK}};
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), MCAX_READ, &region));
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);

    mock_fail("cuPointerGetAttributes", this_case->variant == LEFT_FREE ? 0 : 1, CUDA_ERROR_UNKNOWN);
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_EQUAL(0, counter_of(side, "remapped_regions"));

    device_memory.release(NULL, memory);
    CUdeviceptr successor = address_of(memory);
    if (this_case->variant == ALLOCATED_AGAIN)
        CU(cuMemAlloc, &successor, HANDLE);
    if (this_case->variant == RESERVED_INSTEAD)
        CU(cuMemAddressReserve, &successor, HANDLE, 0, 0, 0);
    EXPECT_EQUAL(address_of(memory), successor);
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_EQUAL(1, counter_of(side, "remapped_regions"));
    EXPECT_EQUAL(this_case->variant != LEFT_FREE, mock_count("faults"));
    OK(mcax_deregister(region, patience_ms()));
    EXPECT_EQUAL(0, mock_count("freed_imported_bytes"));
    if (this_case->variant != LEFT_FREE)
        free(other);
}

/* The second attach meets a query that fails, which proves no change. */
static void attach_around_free(struct side *side)
{
    require_mock();
    use_primary_context();
    char key[MAX_TEXT], byte;
    mcax_remote_t *first = NULL, *later = NULL;
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &first, NULL));
    channel_barrier(side);
    channel_barrier(side);
    OK(mcax_attach(side->mcax, key, &later, NULL));
    channel_barrier(side);
    channel_barrier(side);
    expect_revoked_by_remap(mcax_attach(side->mcax, key, &later, NULL));
    expect_revoked_by_remap(mcax_get(first, HANDLE, &byte, 1, NULL));
    channel_barrier(side);
}

/* ---- Ends in the middle of an import ---- */

enum { DEREGISTERED, OWNER_DIES, HOLDER_DIES };
enum { WINDOW = 16, INTERRUPTED_HANDLES = 40 };

static void own_interrupted_pool(struct side *side)
{
    if (is_lead(side))
        require_mock();
    use_primary_context();
    char *pool = new_pool(INTERRUPTED_HANDLES, DESCRIPTOR, TARGET_SEED);
    mcax_region_t *region = publish_region(side, pool, INTERRUPTED_HANDLES * HANDLE, MCAX_READ);
    channel_barrier(side);
    if (this_case->variant == HOLDER_DIES)
        kill_peer(side);
    else
        channel_barrier(side);
    OK(mcax_deregister(region, patience_ms()));
    EXPECT_BELOW(INTERRUPTED_HANDLES, counter_of(side, "btl_smcuda_vmm_exports"));
    CU(cuMemUnmap, address_of(pool), INTERRUPTED_HANDLES * HANDLE);
    EXPECT_EQUAL(0, mock_count("freed_imported_bytes"));
    if (this_case->variant == DEREGISTERED)
        channel_barrier(side);
}

static int count_inherited_descriptors(void)
{
    const pid_t child = fork();
    if (child == 0) {
        int count = 0;
        for (int fd = 0; fd < UINT8_MAX; fd++)
            count += fcntl(fd, F_GETFD) >= 0;
        _exit(count);
    }
    int status = -1;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status));
    return WEXITSTATUS(status);
}

/* The driver is held, so the import stands still in its first window. */
static void import_until_interrupted(struct side *side)
{
    if (is_lead(side))
        require_mock();
    use_primary_context();
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    const size_t descriptors = count_resources().descriptors;
    const int inherited = count_inherited_descriptors();
    mock_hold_stream(NULL);
    OK(mcax_attach(side->mcax, key, &remote, side->done));
    EXPECT_SOON(mock_count("blocked") > 0);
    EXPECT_BELOW(count_resources().descriptors, descriptors + WINDOW / 2);
    EXPECT_BELOW(inherited + WINDOW / 2, count_inherited_descriptors()); /* the driver may have opened some */
    channel_barrier(side);
    if (this_case->variant == OWNER_DIES)
        kill_peer(side);
    else if (this_case->variant == DEREGISTERED)
        channel_barrier(side);
    EXPECT_STATUS(this_case->variant == OWNER_DIES ? MCAX_PEER_LOST : MCAX_REVOKED, await(side->done));
    const uint64_t unmaps = mock_count("cuMemUnmap");
    mock_release();
    if (this_case->variant == DEREGISTERED)
        channel_barrier(side);
    else
        EXPECT_SOON(mock_count("cuMemUnmap") > unmaps && imported_mappings(side) == 0);
    expect_nothing_imported(side);
    EXPECT_BELOW(descriptors + 1, count_resources().descriptors);
}

static void offer_message(struct side *side)
{
    use_primary_context();
    OK(mcax_send(side->mcax, side->peer, TAG, new_pool(2, DESCRIPTOR, 1), 2 * HANDLE, side->done));
    channel_barrier(side);
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    OK(mcax_send(side->mcax, side->peer, TAG, new_pool(2, DESCRIPTOR, 2), 2 * HANDLE, NULL));
}

/* The sender is stopped, so the request for its mappings stays unanswered. In variant 1 it is then killed. */
static void receive_from_stopped_sender(struct side *side)
{
    use_primary_context();
    char *pool = new_pool(2, DESCRIPTOR, BLANK);
    channel_barrier(side);
    await_arrival(side, TAG);
    stop_peer(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, pool, 2 * HANDLE, NULL, side->done));
    EXPECT_SOON(counter_of(side, "btl_smcuda_vmm_misses") == 1);
    if (this_case->variant) {
        kill_peer(side);
        EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
        expect_nothing_imported(side);
        return;
    }
    EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    resume_peer(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, pool, 2 * HANDLE, NULL, NULL));
    expect_marks(pool, 2, 2);
    EXPECT_EQUAL(2, counter_of(side, "btl_smcuda_vmm_misses"));
    EXPECT_EQUAL(0, counter_of(side, "staged_bytes"));
}

/* Each round deregisters after more of the handles have left, so that over the rounds it meets every stage. */
static void deregister_during_attaches(struct side *side)
{
    use_primary_context();
    char *pool = new_pool(INTERRUPTED_HANDLES, DESCRIPTOR, TARGET_SEED);
    for (unsigned i = 0; i < rounds(9); i++) {
        const uint64_t enough = counter_of(side, "btl_smcuda_vmm_exports") + i % 3 * INTERRUPTED_HANDLES / 2;
        mcax_region_t *region = publish_region(side, pool, INTERRUPTED_HANDLES * HANDLE, MCAX_READ);
        for (const int64_t end = now_ms() + patience_ms(); counter_of(side, "btl_smcuda_vmm_exports") < enough;)
            EXPECT(sched_yield() == 0 && now_ms() < end);
        OK(mcax_deregister(region, patience_ms()));
        channel_barrier(side);
    }
}

static void attach_during_deregistrations(struct side *side)
{
    use_primary_context();
    for (unsigned i = 0; i < rounds(9); i++) {
        char key[MAX_TEXT];
        mcax_remote_t *remote = NULL;
        channel_recv_text(side, key);
        EXPECT_EITHER(MCAX_OK, MCAX_REVOKED, mcax_attach(side->mcax, key, &remote, NULL));
        channel_barrier(side);
        expect_nothing_imported(side);
        mcax_detach(remote);
    }
}

/* ---- Failing driver calls ---- */

static bool succeeds_or_explains(mcax_status_t status)
{
    EXPECT(status == MCAX_OK || (status != MCAX_TIMEOUT && status != MCAX_PEER_LOST && status != MCAX_REVOKED &&
                                 strchr(mcax_last_error(), ' ')));
    return status == MCAX_OK;
}

/* The owner follows its message with an empty one, so that the receive ends even if the first never left. */
static void own_despite_fault(struct side *side, char *pool)
{
    mcax_region_t *region = NULL;
    succeeds_or_explains(mcax_register(side->mcax, pool, 2 * HANDLE, MCAX_READ, &region));
    channel_send_text(side, region ? mcax_region_key(region) : "");
    channel_barrier(side);
    if (region)
        OK(mcax_deregister(region, patience_ms()));
    succeeds_or_explains(mcax_send(side->mcax, side->peer, TAG, pool, MEDIUM, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
}

/* In the result, bit 0 says that the message has arrived, and bit 1 that the get has. */
static unsigned import_despite_fault(struct side *side, char *local)
{
    char key[MAX_TEXT];
    unsigned arrived = 0;
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    if (*key) {
        OK(mcax_attach(side->mcax, key, &remote, NULL));
        arrived = succeeds_or_explains(mcax_get(remote, 2 * HANDLE - MARK, local + MEDIUM, MARK, NULL)) << 1;
    }
    channel_barrier(side);
    mcax_message_t message = {.size = 1};
    arrived |= succeeds_or_explains(mcax_recv(side->mcax, side->peer, TAG, local, MEDIUM, &message, NULL)) &&
               message.size == MEDIUM;
    while (message.size != 0)
        EXPECT_EITHER(MCAX_OK, MCAX_TRUNCATED, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, &message, NULL));
    return arrived;
}

/* Returns whether the fault was injected. The lead is the holder, and gets the faults in variant 0. */
static bool run_fault_round(struct side *side, char *memory, const char *call, uint64_t nth)
{
    const uint64_t objects = mock_count("objects"), faults = mock_count("faults");
    const size_t descriptors = count_resources().descriptors;
    for (size_t at = 0; is_lead(side) && at <= MEDIUM; at += MEDIUM)
        copy_bytes(memory + at, (char[MARK]){0}, MARK);
    open_context(side, NULL);
    connect_sides(side);
    mock_fail(call, is_lead(side) == (this_case->variant == 0) ? nth : 0, CUDA_ERROR_UNKNOWN);
    unsigned arrived = 0;
    if (is_lead(side))
        arrived = import_despite_fault(side, memory);
    else
        own_despite_fault(side, memory);
    channel_barrier(side);
    close_context(side);
    mock_fail(NULL, 0, CUDA_SUCCESS);

    channel_send(side, mock_count("faults") > faults);
    const bool was_injected = channel_recv(side) || mock_count("faults") > faults;
    EXPECT(!(arrived & 1) || is_mark(memory, TARGET_SEED, 0));
    EXPECT(!(arrived & 2) || is_mark(memory + MEDIUM, TARGET_SEED, 3));
    EXPECT(!is_lead(side) || arrived == 3 || (was_injected && (this_case->variant == 1 || !call)));
    EXPECT_EQUAL(objects, mock_count("objects"));
    EXPECT_EQUAL(descriptors, count_resources().descriptors);
    return was_injected;
}

/* A full run also fails every other call that a round makes. */
static void fail_each_vmm_call(struct side *side)
{
    static const char *const calls[2][8] = {{"cuMemAddressReserve", "cuMemImportFromShareableHandle", "cuMemMap",
                                             "cuMemRelease", "cuMemSetAccess", "cuMemUnmap", "cuMemAddressFree"},
                                            {"cuMemGetAddressRange_v2", "cuPointerGetAttributes",
                                             "cuPointerGetAttribute", "cuMemGetAccess", "cuMemRetainAllocationHandle",
                                             "cuMemExportToShareableHandle", "cuMemRelease"}};
    require_mock();
    use_primary_context();
    if (is_lead(side))
        *side = start_peer(side, 0);
    char *memory =
        is_lead(side) ? buffer_of(side, &device_memory, HANDLE, BLANK)->data : new_pool(2, DESCRIPTOR, TARGET_SEED);
    for (size_t i = 0; i < COUNT_OF(calls[0]) - !is_full_run(); i++) {
        const char *call = calls[this_case->variant][i];
        uint64_t nth = 0;
        do
            set_failure_note("call %d of %s", (int)++nth, call ? call : "any function");
        while (run_fault_round(side, memory, call, nth));
        EXPECT(nth > 1);
    }
    open_context(side, NULL);
}

#define SHARING(name, description, variant)                        \
    {                                                              \
        name, description, use_shared_pool, share_pool, 0, variant \
    }
#define MESSAGES(name, variant)                                                                                  \
    {                                                                                                            \
        name, "Messages from VMM memory go directly, and carry the new bytes after a remap.", receive_from_pool, \
            send_from_pool, 0, variant                                                                           \
    }
#define UNMAPPED_START(name, variant)                                                                            \
    {                                                                                                            \
        name, "A buffer whose first byte is reserved but not mapped is refused, and not taken for host memory.", \
            use_unmapped_start, own_block_and_send, 0, variant                                                   \
    }
#define REMAP(name, variant)                                                                        \
    {                                                                                               \
        "vmm_" name, "A region whose mapping has changed is revoked, and both sides are told why.", \
            hold_remapped_region, remap_under_region, THREADED, variant, .settings = {              \
                "verbose=0"                                                                         \
            }                                                                                       \
    }
#define FREED(name, variant)                                                                         \
    {                                                                                                \
        name, "A region whose memory from cuMemAlloc has been freed is revoked at the next attach.", \
            attach_around_free, free_under_region, THREADED, variant                                 \
    }
#define INTERRUPTION "An import that ends half way leaves no mapping and no descriptor."
#define FAULTS(name, variant)                                                                                   \
    {                                                                                                           \
        "vmm_driver_fails_in_" name, "Any failed VMM call leads to an error or a fallback, and leaks nothing.", \
            fail_each_vmm_call, fail_each_vmm_call, BARE, variant                                               \
    }

const struct test_case vmm_cases[] = {
    SHARING("vmm_3000_handles_need_64_descriptors",
            "A pool of 3,000 handles is mapped, copied on the GPU, and unmapped at deregistration.", 0),
    SHARING("vmm_3_descriptors_suffice", "With fewer spare descriptors than a window has, the windows shrink.", 1),
    SHARING("vmm_fabric_handles_are_shared", "Memory that has only fabric handles is shared directly.", 2),
    {"vmm_crosses_pid_namespaces", "Memory is shared directly from another PID namespace.", use_pool_in_namespace,
     share_pool_from_namespace, BARE | NO_GPU_INIT, 3},
    {"vmm_ranges_share_imports", "Ranges in the same mappings are imported once.", use_shared_ranges, share_ranges},
    {"vmm_second_gpu_shares_import", "A second GPU gets access to the same import, and copies without the host.",
     use_shared_ranges, share_ranges, 0, 1},
    {"vmm_unreachable_gpu_falls_back", "Memory on a GPU that cannot be reached takes another path, with the reason.",
     fail_to_import, own_pool_once_connected, BARE | NO_GPU_INIT, 0},
    {"vmm_without_imex_falls_back", "A fabric handle that cannot be imported takes another path, with the reason.",
     fail_to_import, own_pool_once_connected, BARE | NO_GPU_INIT, 1},
    {"vmm_holes_are_refused", "Spans may have holes between them, but must themselves be mapped and accessible.",
     use_buffer_with_hole, own_pool},
    UNMAPPED_START("vmm_unmapped_start_is_refused", 0),
    UNMAPPED_START("vmm_unmapped_start_has_device_type", 1),
    UNMAPPED_START("vmm_unmapped_start_fails_query", 2),
    {"vmm_base_of_vector_may_be_unmapped", "On every path, only the spans of a vector have to be mapped.",
     use_unmapped_base, own_every_kind},
    {"vmm_batches_check_each_mapping_once", "A call of many pieces asks the driver once about each local mapping.",
     read_batches_into_pool, own_pool},
    {"vmm_few_pieces_check_few_mappings", "A call of few pieces asks only about the local mappings that they touch.",
     read_batches_into_pool, own_pool, 0, 1},
    MESSAGES("vmm_messages_follow_remap", 0),
    MESSAGES("vmm_remap_shows_in_block_id", 1),
    MESSAGES("vmm_remap_shows_in_buffer_id", 2),
    {"vmm_deregistration_evicts_receivers", "Deregistration also waits for peers that have only received messages.",
     receive_from_region, send_from_region, THREADED},
    REMAP("remap_is_noticed_at_attach", AT_ATTACH),
    REMAP("remap_is_noticed_at_send", AT_SEND),
    REMAP("remap_is_noticed_when_idle", WHEN_IDLE),
    REMAP("unmap_is_noticed_at_send", UNMAPPED_AT_SEND),
    FREED("free_is_noticed_at_attach", LEFT_FREE),
    FREED("new_allocation_is_noticed_at_attach", ALLOCATED_AGAIN),
    FREED("reservation_after_free_is_noticed_at_attach", RESERVED_INSTEAD),
    {"vmm_deregistered_during_import", INTERRUPTION, import_until_interrupted, own_interrupted_pool, 0, DEREGISTERED},
    {"vmm_owner_dies_during_import", INTERRUPTION, import_until_interrupted, own_interrupted_pool, 0, OWNER_DIES},
    {"vmm_holder_dies_during_import", INTERRUPTION, own_interrupted_pool, import_until_interrupted, 0, HOLDER_DIES},
    {"vmm_receive_is_aborted_during_import", INTERRUPTION, receive_from_stopped_sender, offer_message},
    {"vmm_sender_dies_during_import", INTERRUPTION, receive_from_stopped_sender, offer_message, 0, 1},
    {"vmm_attach_races_deregistration", INTERRUPTION, attach_during_deregistrations, deregister_during_attaches,
     THREADED},
    FAULTS("holder", 0),
    FAULTS("owner", 1),
    {0},
};
