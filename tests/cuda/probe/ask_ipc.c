/*
 * Questions about legacy IPC handles: their bytes, what opening them returns, reference counts, and reused addresses.
 */
#include "probe.h"

/* Exports into a handle that is filled with `background` first, to reveal bytes that the driver leaves unwritten. */
static CUipcMemHandle export_prefilled(CUdeviceptr pointer, int background)
{
    CUipcMemHandle handle;
    memset(&handle, background, sizeof handle);
    MUST(cu.IpcGetMemHandle(&handle, pointer));
    return handle;
}

static void compare_handles(const char *name, CUipcMemHandle a, CUipcMemHandle b)
{
    answer(name, "%s", memcmp(&a, &b, sizeof a) == 0 ? "same" : "differs");
}

static unsigned long long attribute_of(CUdeviceptr pointer, CUpointer_attribute code)
{
    unsigned long long value = 0;
    MUST(cu.PointerGetAttribute(&value, code, pointer));
    return value;
}

static void rpc_open(struct rpc_args *args)
{
    args->result = try_open(&args->pointer, args->handle);
}

static void handle_bytes(struct peer peer, const char *name, size_t size)
{
    set_topic("%s", name);
    CUdeviceptr neighbour = new_device_memory(size, OTHER), pointer = new_device_memory(size, OLD);
    unsigned long long id = attribute_of(pointer, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    CUipcMemHandle handle = export_prefilled(pointer, 0), over_ones = export_prefilled(pointer, 0xff);

    int unwritten = 0;
    for (size_t i = 0; i < sizeof handle; i++)
        unwritten += handle.reserved[i] == 0 && over_ones.reserved[i] == (char)0xff;
    answer("bytes_left_unwritten", "%d", unwritten);
    compare_handles("second_export", handle, export_prefilled(pointer, 0));
    compare_handles("interior_pointer", handle, export_prefilled(pointer + 100, 0));
    compare_handles("neighbour", handle, export_prefilled(neighbour, 0));
    compare_handles("after_other_exports", handle, export_prefilled(pointer, 0));

    MUST(cu.MemFree(pointer));
    CUdeviceptr again = new_device_memory(size, NEW);
    answer_whether("reallocated.same_address", again == pointer);
    answer_whether("reallocated.same_buffer_id", attribute_of(again, CU_POINTER_ATTRIBUTE_BUFFER_ID) == id);
    CUipcMemHandle fresh = export_prefilled(again, 0);
    compare_handles("reallocated.handle", handle, fresh);
    MUST(peer_call(peer, rpc_open, (struct rpc_args){.handle = fresh}).result);
    compare_handles("after_a_peer_opened", fresh, export_prefilled(again, 0));
}

static void ask_handles(void)
{
    struct peer peer = start_with_peer();
    handle_bytes(peer, "large", 2 * BLOCK);
    handle_bytes(peer, "small", 1000);

    clear_topic();
    CUdeviceptr pointer = new_device_memory(2 * BLOCK, OLD);
    fill(pointer + BLOCK, BLOCK, NEW);
    struct rpc_args opened =
        peer_call(peer, rpc_open, (struct rpc_args){.handle = export_prefilled(pointer + BLOCK + 100, 0)});
    MUST(opened.result);
    answer_whether("interior_handle_opens_at_base", peer_call(peer, rpc_read, opened).value == OLD);
    answer_result("open_in_exporter", try_open(&(CUdeviceptr){0}, export_prefilled(pointer, 0)));
    answer_result("open_zeros", try_open(&(CUdeviceptr){0}, (CUipcMemHandle){0}));
    MUST(cu.CtxCreate(&(CUcontext){0}, 0, device));
    answer_result("open_in_exporters_second_context", try_open(&(CUdeviceptr){0}, export_prefilled(pointer, 0)));
}

static void ask_reference_counts(void)
{
    struct peer peer = start_with_peer();
    struct rpc_args exported = peer_export(peer, 2 * BLOCK, OLD);
    CUdeviceptr first = open_handle(exported.handle), second = 0;

    answer_result("second_open", try_open(&second, exported.handle));
    answer_whether("same_pointer", first == second);
    answer_result("first_close", cu.IpcCloseMemHandle(first));
    answer("after_first_close", "%s", byte_name_at(first));
    answer_result("second_close", cu.IpcCloseMemHandle(first));
    answer("after_second_close", "%s", byte_name_at(first));
    answer_result("third_close", cu.IpcCloseMemHandle(first));

    if (answer_result("open_without_flag", cu.IpcOpenMemHandle(&second, exported.handle, 0)) == CUDA_SUCCESS)
        MUST(cu.IpcCloseMemHandle(second));
    first = open_handle(exported.handle);
    answer_result("close_interior_pointer", cu.IpcCloseMemHandle(first + 4 * KIB));
    answer("after_interior_close", "%s", byte_name_at(first));
    first = open_handle(peer_export(peer, 2 * BLOCK, OLD).handle);
    answer_result("free_imported_pointer", cu.MemFree(first));
    answer("after_free", "%s", byte_name_at(first));
    first = new_device_memory(BLOCK, OLD);
    answer_result("close_own_allocation", cu.IpcCloseMemHandle(first));
    answer("after_closing_own", "%s", byte_name_at(first));
}

static void ask_second_context(void)
{
    struct peer peer = start_with_peer();
    struct rpc_args exported = peer_export(peer, 2 * BLOCK, OLD);
    CUdeviceptr first = open_handle(exported.handle), second = 0;

    MUST(cu.CtxCreate(&(CUcontext){0}, 0, device));
    stream = new_stream();
    answer("copy_from_first_contexts_import", "%s", byte_name_at(first));
    if (answer_result("open_other_handle", try_open(&second, peer_export(peer, BLOCK, OLD).handle)) == CUDA_SUCCESS)
        MUST(cu.IpcCloseMemHandle(second));
    if (answer_result("open", try_open(&second, exported.handle)) != CUDA_SUCCESS)
        return;
    answer_whether("same_pointer", first == second);
    answer("reads", "%s", byte_name_at(second));
    answer_result("close", cu.IpcCloseMemHandle(second));
    answer("first_reads_afterwards", "%s", byte_name_at(first));
}

static void ask_shared_block(void)
{
    struct peer peer = start_with_peer();
    struct rpc_args a = peer_export(peer, 1000, OLD), b = peer_export(peer, 1000, NEW);
    CUdeviceptr apart = b.pointer - a.pointer, local = new_device_memory(BLOCK, BLANK), at_a;
    answer("apart_in_exporter", "%lld", (long long)apart);

    CUdeviceptr at_b = open_handle(b.handle);
    answer("opened_pointer_reads", "%s", byte_name_at(at_b));
    answer_whether("keeps_offset_in_block", at_b % BLOCK == b.pointer % BLOCK);
    answer("unopened_neighbour.by_copy", "%s", byte_name_at(at_b - apart));
    answer_result("copy_past_end", cu.MemcpyDtoDAsync(local, at_b, 1001, stream));

    if (answer_result("open_neighbour", try_open(&at_a, a.handle)) == CUDA_SUCCESS) {
        answer_whether("one_mapping", at_b - at_a == apart);
        answer_whether("same_buffer_id", attribute_of(at_a, CU_POINTER_ATTRIBUTE_BUFFER_ID) ==
                                             attribute_of(at_b, CU_POINTER_ATTRIBUTE_BUFFER_ID));
        answer_result("close_neighbour", cu.IpcCloseMemHandle(at_a));
        answer("closed_neighbour_reads", "%s", byte_name_at(at_a));
        answer("survivor_reads", "%s", byte_name_at(at_b));
        answer_result("close_neighbour_again", cu.IpcCloseMemHandle(at_a));
        answer("survivor_then_reads", "%s", byte_name_at(at_b));
        answer_result("close_survivor", cu.IpcCloseMemHandle(at_b));
        at_b = open_handle(b.handle);
    }

    struct spans spans = new_spans(1);
    spans_add(&spans, local, at_b - apart, 1);
    MUST(load_kernels());
    MUST(copy_by_kernel(&spans, stream));
    answer("unopened_neighbour.by_kernel", "%s", byte_name_at(local));
}

/*
 * The allocation sizes for one question about address reuse. The exporter frees the `old` allocations while this
 * process has them open, and then makes the `new` one, which this process tries to open. 0 means no allocation.
 */
struct reuse {
    size_t anchor; /* allocated first and never freed, to keep a shared block alive */
    size_t old[2];
    size_t padding; /* allocated just before `new`, to shift its address */
    size_t new;
};

static void describe_reopened(CUdeviceptr opened, size_t size, CUdeviceptr stale)
{
    answer("opened", "%s pointer, first byte %s, last byte %s; stale pointer reads %s",
           opened == stale ? "the stale" : "another", byte_name_at(opened), byte_name_at(opened + size - 1),
           byte_name_at(stale));
}

static void ask_reuse(void)
{
    const struct reuse *reuse = question->variant;
    struct peer peer = start_with_peer();
    struct rpc_args old[2];
    CUdeviceptr stale[2], opened;
    size_t olds = reuse->old[1] ? 2 : 1;

    if (reuse->anchor)
        peer_export(peer, reuse->anchor, OTHER);
    for (size_t i = 0; i < olds; i++) {
        old[i] = peer_export(peer, reuse->old[i], OLD);
        stale[i] = open_handle(old[i].handle);
    }
    for (size_t i = 0; i < olds; i++)
        MUST(peer_call(peer, rpc_free, old[i]).result);
    if (reuse->padding)
        peer_export(peer, reuse->padding, OTHER);
    struct rpc_args fresh = peer_export(peer, reuse->new, NEW);

    bool overlaps = fresh.pointer < old[0].pointer + old[0].size && old[0].pointer < fresh.pointer + fresh.size;
    CUresult result = try_open(&opened, fresh.handle);
    answer("open", "%s (%s)", result_text(result),
           fresh.pointer == old[0].pointer ? "same address"
           : overlaps                      ? "overlapping"
                                           : "elsewhere");
    if (result == CUDA_SUCCESS)
        describe_reopened(opened, fresh.size, stale[0]);
    for (size_t i = 0; i < olds; i++) {
        CUresult closed = cu.IpcCloseMemHandle(stale[i]);
        if (result != CUDA_SUCCESS)
            result = try_open(&opened, fresh.handle);
        answer(i ? "close_second_stale" : "close_stale", "%s, then the new one gives %s", result_text(closed),
               result == CUDA_SUCCESS ? byte_name_at(opened + fresh.size - 1) : result_text(result));
    }

    if (result == CUDA_SUCCESS)
        answer_result("close_new", cu.IpcCloseMemHandle(opened));
}

static void open_and_read(const char *name, CUipcMemHandle handle)
{
    CUdeviceptr opened;
    CUresult result = try_open(&opened, handle);
    if (result != CUDA_SUCCESS) {
        answer_result(name, result);
        return;
    }
    answer(name, "ok, reads %s", byte_name_at(opened));
    MUST(cu.IpcCloseMemHandle(opened));
}

static void open_after_free(struct peer peer, const char *name, size_t size)
{
    set_topic("%s", name);
    struct rpc_args old = peer_export(peer, size, OLD);
    MUST(peer_call(peer, rpc_free, old).result);
    open_and_read("after_free", old.handle);
    answer_whether("address_reused", peer_export(peer, size, NEW).pointer == old.pointer);
    open_and_read("after_reallocation", old.handle);
}

static void ask_stale_handles(void)
{
    struct peer peer = start_with_peer();
    open_after_free(peer, "large", 2 * BLOCK);
    open_after_free(peer, "new_block", KIB);
    open_after_free(peer, "kept_block", KIB); /* the previous step's second allocation keeps the block alive */
}

/* Forks of one process lay their memory out alike, so their first allocations tend to have one address. */
static void ask_two_exporters(void)
{
    struct peer one = peer_fork();
    peer_call_async(one, rpc_start_gpu, (struct rpc_args){0});
    struct peer two = start_with_peer();
    peer_wait(one);

    struct rpc_args a = peer_export(one, 2 * BLOCK, OLD), b = peer_export(two, 2 * BLOCK, NEW);
    answer_whether("same_address", a.pointer == b.pointer);
    open_handle(a.handle);
    open_and_read("open_second", b.handle);
}

const struct question ipc_questions[] = {
    {"ipc.handle", .ask = ask_handles},
    {"ipc.counts", .ask = ask_reference_counts},
    {"ipc.second_context", .ask = ask_second_context},
    {"ipc.shared_block", .ask = ask_shared_block},
    {"ipc.reuse.same_size", .ask = ask_reuse, .variant = &(struct reuse){.old = {4 * MIB}, .new = 4 * MIB}},
    {"ipc.reuse.same_size_huge", .ask = ask_reuse, .variant = &(struct reuse){.old = {256 * MIB}, .new = 256 * MIB}},
    {"ipc.reuse.larger", .ask = ask_reuse, .variant = &(struct reuse){.old = {4 * MIB}, .new = 8 * MIB}},
    {"ipc.reuse.smaller", .ask = ask_reuse, .variant = &(struct reuse){.old = {8 * MIB}, .new = 4 * MIB}},
    {"ipc.reuse.inside", .ask = ask_reuse,
     .variant = &(struct reuse){.old = {8 * MIB}, .padding = 4 * MIB, .new = 2 * MIB}},
    {"ipc.reuse.over_two", .ask = ask_reuse, .variant = &(struct reuse){.old = {4 * MIB, 4 * MIB}, .new = 8 * MIB}},
    {"ipc.reuse.small_after_large", .ask = ask_reuse, .variant = &(struct reuse){.old = {2 * MIB}, .new = KIB}},
    {"ipc.reuse.large_after_small", .ask = ask_reuse, .variant = &(struct reuse){.old = {KIB}, .new = 2 * MIB}},
    {"ipc.reuse.new_block.same_size", .ask = ask_reuse, .variant = &(struct reuse){.old = {KIB}, .new = KIB}},
    {"ipc.reuse.new_block.larger", .ask = ask_reuse, .variant = &(struct reuse){.old = {KIB}, .new = 4 * KIB}},
    {"ipc.reuse.kept_block.same_size", .ask = ask_reuse,
     .variant = &(struct reuse){.anchor = KIB, .old = {KIB}, .new = KIB}},
    {"ipc.reuse.kept_block.larger", .ask = ask_reuse,
     .variant = &(struct reuse){.anchor = KIB, .old = {KIB}, .new = 4 * KIB}},
    {"ipc.reuse.kept_block.smaller", .ask = ask_reuse,
     .variant = &(struct reuse){.anchor = KIB, .old = {4 * KIB}, .new = KIB}},
    {"ipc.reuse.kept_block.inside", .ask = ask_reuse,
     .variant = &(struct reuse){.anchor = KIB, .old = {4 * KIB}, .padding = KIB, .new = KIB}},
    {"ipc.reuse.kept_block.over_two", .ask = ask_reuse,
     .variant = &(struct reuse){.anchor = KIB, .old = {KIB, KIB}, .new = 2 * KIB}},
    {"ipc.dead_handle", .ask = ask_stale_handles},
    {"ipc.two_exporters", .ask = ask_two_exporters},
    {0},
};
