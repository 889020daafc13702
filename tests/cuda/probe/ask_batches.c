/*
 * Questions about cuMemcpyBatchAsync and the gather kernel: whether they copy the right bytes, and what their limits
 * are.
 */
#include "probe.h"

#define ARENA (32 * MIB)

enum { MAX_SPANS = 1 << 18 };

static struct {
    unsigned char *pattern, *expected, *got;
    CUdeviceptr local_src, local_dst, imported_src, imported_dst;
    struct spans spans;
} arena;

static void make_arena(void)
{
    struct peer peer = start_with_peer();
    arena.pattern = new_pinned_memory(ARENA, BLANK);
    arena.got = new_pinned_memory(ARENA, BLANK);
    arena.expected = new_pageable_memory(ARENA, BLANK);
    for (size_t i = 0; i < ARENA; i++)
        arena.pattern[i] = (unsigned char)((i * 0x9e3779b97f4a7c15) >> 56) | 1;
    arena.local_src = new_device_memory(ARENA, BLANK);
    arena.local_dst = new_device_memory(ARENA, BLANK);
    arena.imported_src = open_handle(peer_export(peer, ARENA, BLANK).handle);
    arena.imported_dst = open_handle(peer_export(peer, ARENA, BLANK).handle);
    MUST(copy_and_wait(arena.local_src, address(arena.pattern), ARENA));
    MUST(copy_and_wait(arena.imported_src, address(arena.pattern), ARENA));
    arena.spans = new_spans(MAX_SPANS);
}

/*
 * Clears `dst`, copies arena.spans with `method`, and checks all of `dst`, including the gaps between spans. `src` must
 * hold the pattern.
 */
static void check_copy(const char *name, copy_method_fn *method, CUdeviceptr dst, CUdeviceptr src)
{
    memset(arena.expected, BLANK, ARENA);
    MUST(copy_and_wait(dst, address(arena.expected), ARENA));
    for (struct span *span = arena.spans.rows; span < arena.spans.rows + arena.spans.count; span++)
        memcpy(arena.expected + (span->dst - dst), arena.pattern + (span->src - src), span->size);

    CUresult result = method(&arena.spans, stream);
    if (result == CUDA_SUCCESS)
        result = copy_and_wait(address(arena.got), dst, ARENA);
    if (result == CUDA_SUCCESS)
        answer(name, "%s", memcmp(arena.got, arena.expected, ARENA) == 0 ? "correct" : "wrong bytes");
    else
        answer_result(name, result);
}

static void check_alignments(const char *name, copy_method_fn *method, CUdeviceptr dst, CUdeviceptr src)
{
    static const size_t sizes[] = {1, 2, 15, 16, 17, 31, 33, 255, 4096, 4099, 70001};
    size_t at = 0;

    spans_clear(&arena.spans);
    for (size_t i = 0; i < COUNT(sizes); i++)
        for (size_t shifts = 0; shifts < 256; shifts++) {
            spans_add(&arena.spans, dst + at + shifts % 16, src + at + shifts / 16, sizes[i]);
            at += (sizes[i] + 32) & ~(size_t)15;
        }
    check_copy(name, method, dst, src);
}

static void make_scattered_spans(size_t count)
{
    spans_clear(&arena.spans);
    for (size_t i = 0; i < count; i++)
        spans_add(&arena.spans, arena.local_dst + i * 128, arena.imported_src + (count - 1 - i) * 128, 64);
}

static void check_method(copy_method_fn *method)
{
    check_alignments("local", method, arena.local_dst, arena.local_src);
    check_alignments("from_imported", method, arena.local_dst, arena.imported_src);
    check_alignments("to_imported", method, arena.imported_dst, arena.local_src);
    check_alignments("from_pinned", method, arena.imported_dst, address(arena.pattern));
    check_alignments("to_pinned", method, address(new_pinned_memory(ARENA, BLANK)), arena.imported_src);

    make_scattered_spans(2);
    spans_add(&arena.spans, arena.local_dst + KIB, arena.imported_src, 0);
    check_copy("with_an_empty_span", method, arena.local_dst, arena.imported_src);
    make_scattered_spans(0);
    answer_result("no_spans", method(&arena.spans, stream));
    make_scattered_spans(100);
    answer_result("legacy_stream", method(&arena.spans, CU_STREAM_LEGACY));
    MUST(cu.CtxSynchronize());
    stall(stream);
    answer_waited("100_behind_a_stall", method(&arena.spans, stream));
    make_scattered_spans(10000);
    stall(stream);
    answer_waited("10000_behind_a_stall", method(&arena.spans, stream));
    make_scattered_spans(MAX_SPANS);
    check_copy("262144_spans", method, arena.local_dst, arena.imported_src);
}

static void check_batch(copy_method_fn *method)
{
    make_arena();
    check_method(method);

    unsigned char *pageable = memcpy(new_pageable_memory(ARENA, BLANK), arena.pattern, ARENA);
    check_alignments("from_pageable", method, arena.imported_dst, address(pageable));

    make_scattered_spans(100);
    fill(arena.local_dst, ARENA, BLANK);
    stall(stream);
    CUresult result = method(&arena.spans, stream);
    for (size_t i = 0; i < arena.spans.count; i++)
        arena.spans.dsts[i] += MIB;
    MUST(result);
    answer_whether("arrays_read_by_return", byte_at(arena.local_dst) != BLANK);

    make_scattered_spans(2);
    spans_add(&arena.spans, arena.local_dst + KIB, arena.imported_src + ARENA - 1, 2);
    fill(arena.local_dst, ARENA, BLANK);
    batch_failed_index = 99;
    answer_result("third_span_out_of_bounds", method(&arena.spans, stream));
    if (method == copy_by_batch_v1)
        answer("failed_index", "%zd", (ssize_t)batch_failed_index);
    answer("first_span_is_then", "%s", byte_name_at(arena.local_dst));
}

static void ask_batch_v1(void)
{
    check_batch(copy_by_batch_v1);
}

static void ask_batch_v2(void)
{
    check_batch(copy_by_batch_v2);
    make_scattered_spans(2);
    answer_result("no_attributes", cu.MemcpyBatchAsync_v2(arena.spans.dsts, arena.spans.srcs, arena.spans.sizes,
                                                          arena.spans.count, NULL, NULL, 0, stream));
}

static void ask_kernel(void)
{
    make_arena();
    MUST(load_kernels());
    check_method(copy_by_kernel);
}

static void ask_without_jit(void)
{
    setenv("CUDA_DISABLE_PTX_JIT", "1", 1);
    setenv("CUDA_CACHE_DISABLE", "1", 1);
    gpu_start();
    answer_result("load", load_kernels());
    answer("context_still_reads", "%s", byte_name_at(new_device_memory(BLOCK, OLD)));
}

static void ask_queue_depth(void)
{
    gpu_start();
    CUdeviceptr local = new_device_memory(BLOCK, OLD);
    int queued = 0;

    stall(stream);
    for (; queued < 10000 && !is_stall_over(); queued++)
        MUST(cu.MemcpyAsync(local, local + KIB, KIB, stream));
    answer("copies_queued_before_one_waits", "about %d", (queued + 50) / 100 * 100);
    sync_stream();
}

const struct question batch_questions[] = {
    {"spans.batch_v1", .ask = ask_batch_v1}, {"spans.batch_v2", .ask = ask_batch_v2},
    {"spans.kernel", .ask = ask_kernel},     {"spans.without_jit", .ask = ask_without_jit},
    {"spans.loop", .ask = ask_queue_depth},  {0},
};
