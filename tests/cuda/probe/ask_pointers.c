/*
 * Questions about pointers: the attributes that the driver reports for each kind of memory, and which copies it
 * refuses.
 */
#include "probe.h"

enum { INSIDE = 256, WIDEST = 16 };

/* Addresses and ids change from run to run, so they are shown as an offset from the base and as "set". */
enum style { NUMBER, ADDRESS, ID };

static const struct attribute {
    const char *name;
    CUpointer_attribute code;
    enum style style;
} attributes[] = {
    {"context", CU_POINTER_ATTRIBUTE_CONTEXT, ID},
    {"type", CU_POINTER_ATTRIBUTE_MEMORY_TYPE, NUMBER},
    {"device_pointer", CU_POINTER_ATTRIBUTE_DEVICE_POINTER, ADDRESS},
    {"host_pointer", CU_POINTER_ATTRIBUTE_HOST_POINTER, ADDRESS},
    {"sync_memops", CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, NUMBER},
    {"buffer_id", CU_POINTER_ATTRIBUTE_BUFFER_ID, ID},
    {"managed", CU_POINTER_ATTRIBUTE_IS_MANAGED, NUMBER},
    {"ordinal", CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, NUMBER},
    {"legacy_ipc", CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, NUMBER},
    {"range_start", CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, ADDRESS},
    {"range_size", CU_POINTER_ATTRIBUTE_RANGE_SIZE, NUMBER},
    {"mapped", CU_POINTER_ATTRIBUTE_MAPPED, NUMBER},
    {"handle_types", CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, NUMBER},
    {"pool", CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, ID},
    {"mapping_size", CU_POINTER_ATTRIBUTE_MAPPING_SIZE, NUMBER},
    {"block_id", CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, ID},
};

/* `plural` selects cuPointerGetAttributes instead of cuPointerGetAttribute. */
static CUresult query_attribute(bool plural, CUpointer_attribute code, void *value, CUdeviceptr pointer)
{
    return plural ? cu.PointerGetAttributes(1, &code, &value, pointer) : cu.PointerGetAttribute(value, code, pointer);
}

/*
 * Prints "name=value/width", where the width is the number of bytes that the driver wrote. To find it, this queries
 * into a buffer of zeros and a buffer of ones, and counts the leading bytes that agree.
 */
static void print_attribute(FILE *line, bool plural, const struct attribute *attribute, CUdeviceptr base)
{
    _Alignas(8) unsigned char zeros[WIDEST] = {0}, ones[WIDEST];
    memset(ones, 0xff, sizeof ones);
    CUresult result = query_attribute(plural, attribute->code, zeros, base + INSIDE);
    query_attribute(plural, attribute->code, ones, base + INSIDE);

    int width = 0;
    while (width < WIDEST && zeros[width] == ones[width])
        width++;
    long long value;
    memcpy(&value, zeros, sizeof value);
    if (width == sizeof(int))
        value = (int)value;

    fprintf(line, " %s=", attribute->name);
    if (result != CUDA_SUCCESS)
        fprintf(line, "error%d", result);
    else if (width == 0)
        fputs("unwritten", line);
    else if (attribute->style == NUMBER || value == 0)
        fprintf(line, "%lld/%d", value, width);
    else if (attribute->style == ADDRESS && (CUdeviceptr)value - base <= INSIDE)
        fprintf(line, "base+%llu/%d", (CUdeviceptr)value - base, width);
    else
        fprintf(line, "set/%d", width);
}

static void answer_attributes(const char *name, bool plural, CUdeviceptr base)
{
    char text[1000];
    FILE *line = fmemopen(text, sizeof text, "w");
    MUST_BE_TRUE(line != NULL);
    for (size_t i = 0; i < COUNT(attributes); i++)
        print_attribute(line, plural, &attributes[i], base);
    fclose(line);
    answer(name, "%s", text + 1);
}

static void describe_pointer(const char *kind, CUdeviceptr base)
{
    CUdeviceptr start;
    size_t size;
    CUmemGenericAllocationHandle chunk;

    set_topic("%s", kind);
    answer_attributes("plural", true, base);
    answer_attributes("singular", false, base);
    CUresult result = cu.MemGetAddressRange(&start, &size, base + INSIDE);
    if (result == CUDA_SUCCESS)
        answer("address_range", "base%+lld, %zu bytes", (long long)(start - base), size);
    else
        answer_result("address_range", result);
    answer_result("export", cu.IpcGetMemHandle(&(CUipcMemHandle){0}, base));
    answer_result("set_sync_memops", cu.PointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, base));
    if (answer_result("retain_chunk", cu.MemRetainAllocationHandle(&chunk, (void *)(uintptr_t)base)) == CUDA_SUCCESS) {
        answer_result("export_chunk_as_fd",
                      cu.MemExportToShareableHandle(&(int){0}, chunk, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
        MUST(cu.MemRelease(chunk));
    }
}

/* Reserves four blocks and backs the first two, each with a chunk of its own. */
static CUdeviceptr new_vmm_memory(CUmemAllocationHandleType handle_types)
{
    CUdeviceptr base;

    MUST(cu.MemAddressReserve(&base, 4 * BLOCK, 0, 0, 0));
    for (size_t i = 0; i < 2; i++) {
        CUmemGenericAllocationHandle chunk;
        MUST(create_chunk(&chunk, BLOCK, handle_types));
        MUST(cu.MemMap(base + i * BLOCK, BLOCK, 0, chunk, 0));
    }
    MUST(allow_access(base, 2 * BLOCK));
    return base;
}

static void ask_kinds(void)
{
    struct peer peer = start_with_peer();
    CUdeviceptr pointer;
    CUmemoryPool pool;

    describe_pointer("malloc", address(new_pageable_memory(BLOCK, OLD)));
    describe_pointer("pinned", address(new_pinned_memory(BLOCK, OLD)));
    void *registered = new_pageable_memory(BLOCK, OLD);
    MUST(cu.MemHostRegister(registered, BLOCK, CU_MEMHOSTREGISTER_PORTABLE));
    describe_pointer("registered", address(registered));
    describe_pointer("device_small", new_device_memory(1000, OLD));
    describe_pointer("device", pointer = new_device_memory(3 * MIB, OLD));
    MUST(cu.MemFree(pointer));
    describe_pointer("freed", pointer);
    describe_pointer("imported", open_handle(peer_export(peer, 3 * MIB, OLD).handle));
    describe_pointer("imported_small", open_handle(peer_export(peer, 1000, OLD).handle));
    describe_pointer("vmm", new_vmm_memory(CU_MEM_HANDLE_TYPE_NONE));
    pointer = new_vmm_memory(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    describe_pointer("vmm_fd_second_chunk", pointer + BLOCK);
    describe_pointer("vmm_unbacked", pointer + 2 * BLOCK);
    MUST(cu.MemAllocAsync(&pointer, BLOCK, stream));
    sync_stream();
    describe_pointer("pool", pointer);
    MUST(cu.DeviceGetDefaultMemPool(&pool, device));
    answer_result("export_default_pool_as_fd",
                  cu.MemPoolExportToShareableHandle(&(int){0}, pool, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    MUST(cu.MemAllocManaged(&pointer, BLOCK, CU_MEM_ATTACH_GLOBAL));
    describe_pointer("managed", pointer);
}

/* mcax tells these addresses from host memory by their range, and then checks that the CPU cannot read them. */
static void describe_unmapped(const char *kind, CUdeviceptr pointer)
{
    int ends[2];
    describe_pointer(kind, pointer);
    MUST_BE_TRUE(pipe(ends) == 0);
    answer_whether("cpu_reads", write(ends[1], (void *)(uintptr_t)pointer, 1) == 1);
}

static void ask_unmapped(void)
{
    gpu_start();
    CUdeviceptr base;
    MUST(cu.MemAddressReserve(&base, BLOCK, 0, 0, 0));
    describe_unmapped("empty_reservation", base);
    base = new_vmm_memory(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    MUST(cu.MemUnmap(base, BLOCK));
    describe_unmapped("before_mapping", base);
    MUST(cu.CtxSetCurrent(NULL));
    answer_attributes("plural_without_context", true, base);
    MUST(cu.CtxSetCurrent(context));
    MUST(cu.MemUnmap(base + BLOCK, BLOCK));
    describe_unmapped("emptied_reservation", base);
    MUST(cu.MemAddressFree(base, 4 * BLOCK));
    describe_unmapped("freed_reservation", base);
}

static void ask_bounds(void)
{
    gpu_start();
    CUdeviceptr first = new_device_memory(BLOCK, OLD), second = new_device_memory(BLOCK, NEW);
    CUdeviceptr small = new_device_memory(1000, OLD), neighbour = new_device_memory(1000, NEW);
    CUdeviceptr target = new_device_memory(2 * BLOCK, BLANK);

    answer_whether("large_allocations_adjacent", second == first + BLOCK);
    answer_result("across_two_large_allocations", copy_and_wait(target, first, 2 * BLOCK));
    answer("small_allocations_apart", "%lld", (long long)(neighbour - small));
    answer_result("one_byte_past_small", copy_and_wait(target, small, 1001));
    answer_result("across_two_small_allocations", copy_and_wait(target, small, 2000));
    answer_result("across_two_vmm_chunks", copy_and_wait(target, new_vmm_memory(CU_MEM_HANDLE_TYPE_NONE), 2 * BLOCK));
    answer_result("no_bytes_between_nulls", copy_and_wait(0, 0, 0));
    answer_result("overlapping", copy_and_wait(target + KIB, target, 4 * KIB));
    MUST(cu.MemFree(first));
    answer_result("typed_from_freed", cu.MemcpyDtoDAsync(target, first, KIB, stream));
    answer_result("untyped_from_freed", copy_and_wait(target, first, KIB));
}

static void rpc_export_huge(struct rpc_args *args)
{
    MUST(cu.MemAlloc(&args->pointer, args->size));
    fill(args->pointer + args->size - BLOCK, BLOCK, NEW);
    fill(args->pointer + args->size - BLOCK - 4 * GIB, BLOCK, OLD);
    describe_pointer("own", args->pointer);
    MUST(cu.IpcGetMemHandle(&args->handle, args->pointer));
}

/* A size or an offset that is cut to 32 bits shows in the attributes, or reads "old". */
static void ask_above_4_gib(void)
{
    struct peer peer = start_with_peer();
    MUST(load_kernels());
    struct rpc_args exported = peer_call(peer, rpc_export_huge, (struct rpc_args){.size = 5 * GIB});
    CUdeviceptr imported = open_handle(exported.handle), local = new_device_memory(BLOCK, BLANK);
    CUdeviceptr last = imported + exported.size - KIB;
    describe_pointer("imported", imported);
    answer("copy_reads_end", "%s", byte_name_at(last));
    struct spans spans = new_spans(1);
    spans_add(&spans, local, last, KIB);
    MUST(copy_by_kernel(&spans, stream));
    answer("kernel_reads_end", "%s", byte_name_at(local));
}

const struct question pointer_questions[] = {
    {"pointer", .ask = ask_kinds},
    {"pointer.above_4_gib", .ask = ask_above_4_gib},
    {"pointer.unmapped", .ask = ask_unmapped},
    {"bounds", .ask = ask_bounds},
    {0},
};
