/*
 * The gather kernel against a plain loop. Both regions are in one process. On the mock driver most cases have the real
 * gather.ptx interpreted, with the tables and the launch shape that the plugin has made.
 */
#include "gpu.h"

enum { MAX_RANGES = 160, MAX_SPANS = 1 << 16 };

/* The two ends of the copies. */
struct ends {
    struct side *side;
    struct range_set local, remote;
    mcax_remote_t *attached;
};

static struct range_set new_ranges(const struct side *side, size_t count, size_t size, uint64_t seed)
{
    size_t sizes[MAX_RANGES];
    for (size_t i = 0; i < count; i++)
        sizes[i] = size;
    return range_set_new(side, sizes, count, ONE_KIND, seed, READ_WRITE);
}

/* Each end has `size` bytes in all. The local one is memory of the kind `local_kind`. */
static struct ends new_ends(struct side *side, const struct memory_kind *local_kind, size_t local_ranges,
                            size_t remote_ranges, size_t size)
{
    struct side local_side = *side;
    local_side.memory = local_kind;
    struct ends ends = {side, new_ranges(&local_side, local_ranges, size / local_ranges, INITIATOR_SEED),
                        .remote = new_ranges(side, remote_ranges, size / remote_ranges, TARGET_SEED)};
    OK(mcax_attach(side->mcax, mcax_region_key(ends.remote.region), &ends.attached, NULL));
    return ends;
}

static void free_ends(struct ends *ends)
{
    mcax_detach(ends->attached);
    range_set_free(&ends->local);
    range_set_free(&ends->remote);
}

static void start(struct side *side, const char *setting, bool is_interpreted)
{
    setenv("CUDA_DOUBLE_INTERPRET", is_interpreted ? "1" : "0", 1);
    use_primary_context();
    open_context(side, setting);
}

static mcax_batch_t batch_of(const struct ends *ends, const mcax_span_t *spans, size_t count,
                             const mcax_stride_t *strides, size_t stride_count)
{
    return (mcax_batch_t){ends->local.region, ends->attached, spans, count, strides, stride_count};
}

static void copy_by_loop(const mcax_batch_t *batch, size_t stride, bool is_write, char *local, char *remote)
{
    if (stride < batch->stride_count) {
        const mcax_stride_t *step = &batch->strides[stride];
        for (uint64_t i = 0; i < step->count; i++)
            copy_by_loop(batch, stride + 1, is_write, local + i * step->local, remote + i * step->remote);
        return;
    }
    for (const mcax_span_t *span = batch->spans; span < batch->spans + batch->span_count; span++)
        memcpy(is_write ? remote + span->remote : local + span->local,
               is_write ? local + span->local : remote + span->remote, span->size);
}

static bool has_contents(const struct range_set *set, char *expected)
{
    char *contents = range_set_contents(set);
    const bool is_same = memcmp(contents, expected, set->size) == 0;
    free(contents);
    free(expected);
    return is_same;
}

/* Whether the batch succeeds, and leaves every byte of both ends, and their guards, as the loop does. */
static bool moves_like_loop(struct ends *ends, mcax_batch_t batch, bool is_write)
{
    range_set_fill(&ends->local, INITIATOR_SEED);
    range_set_fill(&ends->remote, TARGET_SEED);
    char *local = range_set_contents(&ends->local), *remote = range_set_contents(&ends->remote);
    copy_by_loop(&batch, 0, is_write, local, remote);
    if ((is_write ? mcax_write : mcax_read)(&batch, 1, NULL) != MCAX_OK) {
        free(local);
        free(remote);
        return false;
    }
    const bool is_local_right = has_contents(&ends->local, local);
    return has_contents(&ends->remote, remote) && is_local_right;
}

/* The context's totals so far. */
static void expect_launches(const struct side *side, uint64_t launches, uint64_t strided)
{
    EXPECT_EQUAL(launches, counter_of(side, "accelerator_cuda_launches"));
    EXPECT_EQUAL(strided, counter_of(side, "accelerator_cuda_strided_launches"));
    EXPECT_EQUAL(0, counter_of(side, "accelerator_cuda_batches"));
}

/* ---- Lists of spans ---- */

static mcax_span_t spans[MAX_SPANS + 1];

/* Lists a span for every `step`th pair of misalignments, with gaps between them. Returns the new count. */
static size_t add_misaligned_spans(size_t count, size_t size, size_t step)
{
    for (size_t shifts = 0; shifts < 256; shifts += step, count++) {
        const uint64_t at = count == 0 ? 0 : (spans[count - 1].local + spans[count - 1].size + 47) / 16 * 16;
        spans[count] = (mcax_span_t){at + shifts % 16, at + shifts / 16, size};
    }
    return count;
}

static void copy_misaligned_spans(struct side *side)
{
    static const size_t sizes[] = {1,   2,    3,    7,    15,   16,   17,   31,   100,  511, 512,
                                   513, 1536, 1552, 2047, 2048, 2049, 2064, 4099, 8192, 8193};
    start(side, "accelerator_cuda_kernel_blocks=3", true);
    size_t count = add_misaligned_spans(add_misaligned_spans(0, 37, 1), 2100, 25);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) /* steps of 17 keep the ends equal modulo 16 */
        count = add_misaligned_spans(count, sizes[i], is_full_run() ? 1 : sizes[i] < 1024 ? 20 + i : 5 * 17);
    struct ends ends = new_ends(side, &gpu_memory, 1, 1, spans[count - 1].local + spans[count - 1].size + 16);
    EXPECT(moves_like_loop(&ends, batch_of(&ends, spans, count, NULL, 0), false));
    expect_launches(side, 1, 0);
    EXPECT(!is_mock() || (mock_count("interpreted") == 1 && mock_count("kernel_blocks") == 3));
    free_ends(&ends);
}

/* The variant is whether it is interpreted, and so small. */
static void copy_skewed_spans(struct side *side)
{
    const size_t tiny = this_case->variant ? 20 : 1000, huge = this_case->variant ? 100 * KIB : 8 * MIB;
    start(side, NULL, this_case->variant);
    struct ends ends = new_ends(side, &gpu_memory, 1, 1, huge + 32 * tiny + 64);
    for (size_t i = 0; i < tiny; i++)
        spans[i] = (mcax_span_t){32 * i, huge + 32 * (tiny - i), 1 + i % 31};
    spans[tiny] = (mcax_span_t){32 * tiny + 3, 19, huge + 5};
    EXPECT(moves_like_loop(&ends, batch_of(&ends, spans, tiny + 1, NULL, 0), true));
    expect_launches(side, 1, 0);
    if (is_mock()) {
        EXPECT_EQUAL(8 * KIB, mock_count("kernel_longest_piece"));
        EXPECT_EQUAL(this_case->variant ? 5 : 128, mock_count("kernel_blocks"));
    }
    free_ends(&ends);
}

/* ---- Strides ---- */

enum { SIZE = 24 << 10, LAYER = SIZE / 6 };

/* The first is aligned and long enough for the kernel's fastest loop. The last ones differ by 8, 4, 2 and 1. */
static const mcax_span_t mixed_spans[] = {{3, 1603, 2100},  {2200, 0, 16},   {2309, 109, 70},
                                          {2401, 205, 150}, {2601, 403, 90}, {2700, 501, 40}};
static const mcax_span_t small_spans[] = {{0, 64, 20}, {33, 1, 31}};
static const mcax_span_t crossing_span[] = {{LAYER - 8, 0, 16}};
static const mcax_span_t late_spans[] = {{0, 0, 16}, {LAYER - 100, 32, 16}};

#define SPANS(array) array, COUNT_OF(array)

static const struct shape {
    const char *name;
    size_t local_ranges, remote_ranges;
    const mcax_span_t *spans;
    size_t span_count;
    mcax_stride_t strides[MCAX_MAX_STRIDES];
    size_t stride_count;
    size_t bases; /* 0 if the core must expand it */
} shapes[] = {
    {"a stride within one range", 1, 1, SPANS(small_spans), {{9, 100, 131}}, 1, 1},
    {"layers", 6, 6, SPANS(small_spans), {{6, LAYER, LAYER}}, 1, 6},
    {"layers at one end", 6, 1, SPANS(small_spans), {{6, LAYER, 100}, {3, 70, 1000}}, 2, 6},
    {"two strides through ranges", 6, 6, SPANS(small_spans), {{3, 2 * LAYER, LAYER}, {2, LAYER, 3 * LAYER}}, 2, 6},
    {"four strides",
     2,
     2,
     SPANS(small_spans),
     {{2, 100, 601}, {2, SIZE / 2, SIZE / 2}, {3, 200, 100}, {2, 777, 300}},
     4,
     2},
    {"a stride that is no multiple of a range", 6, 6, SPANS(small_spans), {{7, 3000, 3100}}, 1, 7},
    {"a span that crosses ranges", 6, 6, SPANS(crossing_span), {{5, LAYER, LAYER}}, 1, 0},
    {"a last repeat that crosses ranges", 6, 6, SPANS(late_spans), {{4, LAYER + 30, LAYER}}, 1, 0},
};

static void copy_each_shape(struct side *side)
{
    start(side, "accelerator_cuda_kernel_blocks=2", true);
    uint64_t launches = 0, strided = 0;
    for (const struct shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        struct ends ends = new_ends(side, &gpu_memory, shape->local_ranges, shape->remote_ranges, SIZE);
        const mcax_batch_t batch =
            batch_of(&ends, shape->spans, shape->span_count, shape->strides, shape->stride_count);
        for (int is_write = 0; is_write < 2; is_write++) {
            set_failure_note("%s, %s", shape->name, is_write ? "written" : "read");
            EXPECT(moves_like_loop(&ends, batch, is_write));
            expect_launches(side, ++launches, strided += shape->bases > 0);
            EXPECT(!is_mock() || shape->bases == 0 || mock_count("kernel_entries") == shape->span_count + shape->bases);
        }
        free_ends(&ends);
    }
}

/* With mixed_spans, these reach every instruction of the kernel, and give some warps of two blocks several pieces. */
static const mcax_stride_t mixed_strides[] = {{2, SIZE / 2, SIZE / 2}, {2, 6016, 4000}};

static bool mixed_batch_moves_like_loop(struct ends *ends, bool is_write)
{
    return moves_like_loop(ends, batch_of(ends, SPANS(mixed_spans), mixed_strides, COUNT_OF(mixed_strides)), is_write);
}

static const struct mutant {
    const char *edit, *report; /* what the mock must say, or NULL if only the bytes are wrong */
} mutants[] = {
    {"ret;|ret;", NULL},
    {"TABLES:|TABLES: bar.sync 0;", "unknown instruction"},
    {"%head, %dst;|%head, %size;", "a misaligned access"},
    {"%rest, 24, %entry|%rest, 0x1000000, %entry", "an access out of bounds"},
    {"mov.u64         %src, 0;|", "a register that has no value"},
    {"%at, %at, 2048|%at, %at, 0", "an endless loop"},
    {"%at, %width, 32, %at|%at, %width, 64, %at", "exactly once"},
    {"%src, %times, %from|%src, %times, %to", NULL},
    {"[%to + 512], {%w4, %w5|[%to + 512], {%w5, %w4", NULL},
    {"BODY:|BODY: add.u64 %from, %src, %size; ld.global.u8 %w0, [%from];", "exactly once"},
};

/* The first mutant is the kernel as it is. A kernel that cannot be loaded is replaced by another method. */
static void catch_mutant(struct side *side)
{
    static struct ends ends; /* never freed, since that fails after a fault */
    const struct mutant *mutant = &mutants[this_case->variant];
    require_mock();
    setenv("CUDA_DOUBLE_PTX_EDIT", mutant->edit, 1);
    start(side, "accelerator_cuda_kernel_blocks=2", true);
    ends = new_ends(side, &gpu_memory, 2, 2, SIZE);
    capture_log();
    const bool is_right = mixed_batch_moves_like_loop(&ends, false) && mock_count("interpreted") == 1;
    EXPECT_EQUAL(mutant->report != NULL, captured_log_contains(mutant->report ? mutant->report : "violation"));
    EXPECT_EQUAL(mutant == mutants, is_right);
    close_context(side);
}

/* ---- Large requests ---- */

enum { TENSORS = 160, BLOCKS = 625, BLOCK = 16, TENSOR = 2 * BLOCKS * BLOCK };

static void list_blocks(size_t count, size_t size)
{
    for (size_t i = 0; i < count; i++)
        spans[i] = (mcax_span_t){2 * i * size, (2 * (count - 1 - i) + 1) * size, size};
}

static void copy_blocks_of_many_tensors(struct side *side)
{
    start(side, NULL, false);
    struct ends ends = new_ends(side, &gpu_memory, TENSORS, TENSORS, TENSORS * TENSOR);
    list_blocks(BLOCKS, BLOCK);
    EXPECT(moves_like_loop(&ends, batch_of(&ends, spans, BLOCKS, &(mcax_stride_t){TENSORS, TENSOR, TENSOR}, 1), false));
    expect_launches(side, 1, 1);
    EXPECT(!is_mock() || mock_count("kernel_entries") == BLOCKS + TENSORS);
    free_ends(&ends);
}

/* The last batch has a list of its own, so it is left for a second launch. */
static void copy_twin_batches(struct side *side)
{
    enum { TWINS = 8 };
    struct ends ends[TWINS + 1];
    mcax_batch_t batches[TWINS + 1];
    start(side, NULL, false);
    list_blocks(BLOCKS, BLOCK);
    for (size_t i = 0; i <= TWINS; i++) {
        ends[i] = new_ends(side, &gpu_memory, 1, 1, TENSOR);
        range_set_fill(&ends[i].remote, i);
        batches[i] = batch_of(&ends[i], spans, BLOCKS - (i == TWINS), NULL, 0);
    }
    OK(mcax_read(batches, TWINS + 1, NULL));
    expect_launches(side, 2, 1);
    for (size_t i = 0; i <= TWINS; i++) {
        char *remote = range_set_contents(&ends[i].remote);
        struct buffer *expected = buffer_of(side, &malloc_memory, TENSOR, INITIATOR_SEED);
        copy_by_loop(&batches[i], 0, false, expected->data, remote);
        char *local = range_set_contents(&ends[i].local);
        EXPECT(memcmp(local, expected->data, TENSOR) == 0);
        free(local);
        free(remote);
        free_ends(&ends[i]);
    }
}

/*
 * All the batches have one array of spans, but the third has other strides and the last has fewer spans. The variant is
 * whether the memory is the host's.
 */
static void check_each_twin(struct side *side)
{
    enum { BATCHES = 5, SIZE_OF_END = 16 * TENSOR };
    const mcax_stride_t strides[] = {{16, TENSOR, TENSOR}, {16, TENSOR, TENSOR}, {8, 2 * TENSOR, TENSOR}};
    struct ends ends[BATCHES];
    mcax_batch_t batches[BATCHES];
    start(side, NULL, false);
    side->memory = this_case->variant ? &malloc_memory : &gpu_memory;
    list_blocks(BLOCKS, BLOCK);
    for (size_t i = 0; i < BATCHES; i++) {
        ends[i] = new_ends(side, side->memory, 1 << i, 16 >> i, SIZE_OF_END);
        range_set_fill(&ends[i].remote, i);
        batches[i] = batch_of(&ends[i], spans, BLOCKS - (i == BATCHES - 1), &strides[i % COUNT_OF(strides)], 1);
    }

    struct ends small = new_ends(side, side->memory, 1, 1, SIZE_OF_END - BLOCK - 1);
    mcax_batch_t pair[] = {batches[0], batches[0]};
    pair[1].local = small.local.region;
    EXPECT_ERROR(side, MCAX_INVALID, mcax_read(pair, 2, NULL));
    pair[1] = batches[0];
    pair[1].remote = small.attached;
    EXPECT_ERROR(side, MCAX_DENIED, mcax_read(pair, 2, NULL));
    pair[1] = batches[0];
    pair[1].strides = &(mcax_stride_t){16, TENSOR, TENSOR + 1};
    EXPECT_ERROR(side, MCAX_DENIED, mcax_read(pair, 2, NULL));
    free_ends(&small);

    OK(mcax_read(batches, BATCHES, NULL));
    for (size_t i = 0; i < BATCHES; i++) {
        char *local = range_set_contents(&ends[i].local), *remote = range_set_contents(&ends[i].remote);
        char *expected = buffer_of(side, &malloc_memory, SIZE_OF_END, INITIATOR_SEED)->data;
        copy_by_loop(&batches[i], 0, false, expected, remote);
        EXPECT(memcmp(local, expected, SIZE_OF_END) == 0);
        free(local);
        free(remote);
        free_ends(&ends[i]);
    }
}

static void expand_without_kernel(struct side *side)
{
    if (this_case->variant) {
        require_mock();
        setenv("CUDA_DISABLE_PTX_JIT", "1", 1);
    }
    start(side, this_case->variant ? NULL : "accelerator_cuda_batch=memcpy", false);
    struct ends ends = new_ends(side, &gpu_memory, 2, 2, SIZE);
    EXPECT(mixed_batch_moves_like_loop(&ends, false) && mixed_batch_moves_like_loop(&ends, true));
    EXPECT_EQUAL(0, counter_of(side, "accelerator_cuda_launches"));
    free_ends(&ends);
}

/* The second repeat of the first span lies across two of the memory's mappings. */
static void copy_with_vmm_memory(struct side *side)
{
    start(side, NULL, true);
    struct ends ends = new_ends(side, &vmm_memory, 1, 1, 2 * MIB + SIZE);
    const uint64_t boundary = -(uintptr_t)ends.local.buffers[0]->data % (2 * MIB);
    EXPECT(moves_like_loop(&ends, batch_of(&ends, SPANS(mixed_spans), &(mcax_stride_t){2, boundary - 1024, 4000}, 1),
                           false));
    expect_launches(side, 1, 1);
    free_ends(&ends);
}

/* ---- Far offsets, and the limits of one launch ---- */

/* Two allocations that nothing fills. The mock driver gives them RAM only where they are touched. */
struct sparse_ends {
    char *local, *remote;
    mcax_region_t *local_region, *remote_region;
    mcax_remote_t *attached;
};

static struct sparse_ends new_sparse_ends(const struct side *side, size_t size)
{
    struct sparse_ends ends = {.local = device_memory.allocate(NULL, size), device_memory.allocate(NULL, size)};
    OK(mcax_register(side->mcax, ends.local, size, MCAX_READ, &ends.local_region));
    OK(mcax_register(side->mcax, ends.remote, size, MCAX_READ, &ends.remote_region));
    OK(mcax_attach(side->mcax, mcax_region_key(ends.remote_region), &ends.attached, NULL));
    return ends;
}

static void free_sparse_ends(const struct sparse_ends *ends)
{
    mcax_detach(ends->attached);
    OK(mcax_deregister(ends->local_region, -1));
    OK(mcax_deregister(ends->remote_region, -1));
    CU(cuMemFree, address_of(ends->local));
    CU(cuMemFree, address_of(ends->remote));
}

static void set_byte(char *address, char value)
{
    device_memory.copy(address, &value, 1);
}

static char byte_at(const char *address)
{
    char value;
    device_memory.copy(&value, address, 1);
    return value;
}

/* One stride's step, and the other's product with its count, need more than 32 bits. */
static void copy_beyond_4_gib(struct side *side)
{
    const uint64_t gib = 1024 * MIB;
    const mcax_stride_t strides[] = {{2, 4 * gib + 64, 4 * gib + 131}, {3, 2 * gib + 1024, 2 * gib + 2048}};
    require_mock();
    start(side, NULL, true);
    const struct sparse_ends ends = new_sparse_ends(side, 9 * gib);
    for (uint64_t i = 0; i < 6; i++)
        set_byte(ends.remote + i % 2 * strides[0].remote + i / 2 * strides[1].remote + 39, (char)(1 + i));
    OK(mcax_read(&(mcax_batch_t){ends.local_region, ends.attached, &(mcax_span_t){.size = 40}, 1, SPANS(strides)}, 1,
                 NULL));
    expect_launches(side, 1, 1);
    EXPECT_EQUAL(1, mock_count("interpreted"));
    for (uint64_t i = 0; i < 6; i++)
        EXPECT_EQUAL(1 + i, byte_at(ends.local + i % 2 * strides[0].local + i / 2 * strides[1].local + 39));
    free_sparse_ends(&ends);
}

/*
 * Reads `fitting` + 2 spans, each with its repeats side by side, one byte apart. The first launch must take exactly
 * `fitting`, so the second has the rows of two spans, and one base.
 */
static void read_past_limit(struct side *side, size_t fitting, uint64_t size, uint64_t repeats, bool with_twins)
{
    const uint64_t pitch = repeats * (size + 1);
    const size_t marked[] = {0, fitting - 1, fitting, fitting + 1};
    const mcax_stride_t stride = {repeats, size + 1, size + 1};
    const struct sparse_ends ends = new_sparse_ends(side, (fitting + 2) * pitch);
    for (size_t i = 0; i < fitting + 2; i++)
        spans[i] = (mcax_span_t){i * pitch, i * pitch, size};
    for (size_t i = 0; i < COUNT_OF(marked); i++)
        set_byte(ends.remote + (marked[i] + 1) * pitch - 2, (char)(1 + i));
    mcax_batch_t batch = {ends.local_region, ends.attached, spans, fitting + 2, &stride, 1};
    OK(mcax_read(&batch, 1, NULL));
    expect_launches(side, 2, 2);
    EXPECT_EQUAL(2 * ((size + 8 * KIB - 1) / (8 * KIB)) + 1, mock_count("kernel_entries"));
    for (size_t i = 0; i < COUNT_OF(marked); i++)
        EXPECT_EQUAL(1 + i, byte_at(ends.local + (marked[i] + 1) * pitch - 2));

    if (with_twins) {
        batch.span_count = fitting / 2; /* two such twins fill a launch */
        OK(mcax_read((mcax_batch_t[]){batch, batch, batch}, 3, NULL));
        expect_launches(side, 4, 4);
    }
    free_sparse_ends(&ends);
}

static void read_past_byte_limit(struct side *side)
{
    require_mock();
    start(side, NULL, false);
    read_past_limit(side, 4096, MIB, 4, true);
}

/* A span whose own repeats exceed the limit is expanded. The mock takes seconds for so many, so that is aborted. */
static void read_past_piece_limit(struct side *side)
{
    enum { MOST_PIECES = 16777216 };
    require_mock();
    start(side, NULL, false);
    const struct sparse_ends ends = new_sparse_ends(side, 2 * (MOST_PIECES + 1));
    const mcax_stride_t stride = {MOST_PIECES + 1, 2, 2};
    mock_hold_copies(1);
    OK(mcax_read(&(mcax_batch_t){ends.local_region, ends.attached, &(mcax_span_t){.size = 1}, 1, &stride, 1}, 1,
                 side->done));
    EXPECT_SOON(mock_count("held") > 0);
    mcax_abort(side->done);
    mock_release();
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    expect_launches(side, 1, 0);
    free_sparse_ends(&ends);
    if (is_full_run()) {
        close_context(side);
        open_context(side, NULL);
        read_past_limit(side, 4096, 1, MOST_PIECES / 4096, false);
    }
}

/* ---- Host memory ---- */

/* The variant is whether a kernel needs another address for registered memory than the CPU. */
static void copy_with_pinned_memory(struct side *side)
{
    if (this_case->variant) {
        require_mock();
        setenv("CUDA_DOUBLE_HOST_ALIAS", "1", 1);
    }
    start(side, NULL, true);
    struct ends ends = new_ends(side, &library_memory, 2, 2, SIZE);
    for (size_t i = 0; i < 6; i++) /* in both ranges */
        spans[i] = (mcax_span_t){i * LAYER + i, (5 - i) * LAYER + 7, 100};
    for (int is_write = 0; is_write < 2; is_write++) {
        EXPECT(mixed_batch_moves_like_loop(&ends, is_write));
        EXPECT(moves_like_loop(&ends, batch_of(&ends, spans, 6, NULL, 0), is_write));
    }
    expect_launches(side, 4, 2);
    free_ends(&ends);
}

static void copy_with_pageable_memory(struct side *side)
{
    start(side, NULL, false);
    struct ends ends = new_ends(side, &malloc_memory, 2, 2, SIZE);
    EXPECT(mixed_batch_moves_like_loop(&ends, false) && mixed_batch_moves_like_loop(&ends, true));
    EXPECT_EQUAL(0, counter_of(side, "accelerator_cuda_launches"));
    free_ends(&ends);
}

static void stage_scattered_spans(struct side *side)
{
    enum { COUNT = 100, PIECE = 200 };
    start_gpu();
    open_and_connect(side, NULL);
    mcax_remote_t *remote = attach_on_any_path(side);
    struct buffer *buffer = buffer_new(side, 2 * COUNT * PIECE, BLANK);
    list_blocks(COUNT, PIECE);
    OK(mcax_getv(remote, buffer->data, spans, COUNT, NULL));
    EXPECT_EQUAL(COUNT * PIECE, counter_of(side, "staged_bytes"));
    EXPECT(counter_of(side, "accelerator_cuda_launches") > 0);
    EXPECT_EQUAL(0, counter_of(side, "accelerator_cuda_batches"));
    for (const mcax_span_t *span = spans; span < spans + COUNT; span++)
        EXPECT(part_has_pattern(buffer, span->local, PIECE, TARGET_SEED, span->remote) &&
               part_has_pattern(buffer, span->local + PIECE, PIECE, BLANK, span->local + PIECE));
}

static void own_host_region(struct side *side)
{
    open_and_connect(side, NULL);
    side->memory = &malloc_memory;
    publish_new_region(side, 64 * KIB, MCAX_READ);
}

/* ---- Waiting, and failures ---- */

/* The variant is whether the accelerator refuses the strides. The expanded copy must then wait for the stream too. */
static void write_behind_stream(struct side *side)
{
    require_mock();
    start(side, this_case->variant ? "accelerator_cuda_batch=memcpy" : NULL, false);
    struct ends ends = new_ends(side, &gpu_memory, 2, 2, SIZE);
    const mcax_batch_t batch = batch_of(&ends, SPANS(mixed_spans), mixed_strides, COUNT_OF(mixed_strides));
    EXPECT(moves_like_loop(&ends, batch, true));
    char *local = range_set_contents(&ends.local), *remote = range_set_contents(&ends.remote);
    copy_by_loop(&batch, 0, true, memset(local, 7, SIZE / 2), remote);

    CUstream stream;
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    mock_hold_stream(stream);
    CU(cuMemsetD8Async, address_of(ends.local.buffers[0]->data), 7, SIZE / 2, stream);
    OK(mcax_after_stream(side->done, stream));
    OK(mcax_write(&batch, 1, side->done));
    EXPECT_SOON(mock_count(this_case->variant ? "cuMemcpyBatchAsync_v2" : "cuLaunchKernel") == 2);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    mock_release();
    OK(await(side->done));
    EXPECT(has_contents(&ends.local, local));
    EXPECT(has_contents(&ends.remote, remote));
    free_ends(&ends);
}

static void load_behind_busy_device(struct side *side)
{
    require_mock();
    use_primary_context();
    open_and_connect(side, NULL);
    struct ends ends = new_ends(side, &gpu_memory, 2, 2, SIZE);
    const mcax_batch_t batch = batch_of(&ends, SPANS(mixed_spans), mixed_strides, COUNT_OF(mixed_strides));
    mcax_completion_t *done = new_completion(side);
    CUstream stream;
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    mock_hold_stream(stream);
    OK(mcax_read(&batch, 1, done));
    EXPECT_SOON(mock_count("blocked") > 0);
    side->memory = &malloc_memory;
    exchange_messages(side, SMALL);
    expect_launches(side, 0, 0);
    mock_release();
    OK(await(done));
    expect_launches(side, 1, 1);
    free_ends(&ends);
}

static void exchange_host_messages(struct side *side)
{
    open_and_connect(side, NULL);
    side->memory = &malloc_memory;
    exchange_messages(side, SMALL);
}

/* Each get needs a table of 1.5 MiB, and three such fit at once. The last get has a span too many for one launch. */
static void wait_for_room(struct side *side)
{
    require_mock();
    start(side, NULL, false);
    struct ends ends = new_ends(side, &gpu_memory, 1, 1, 2 * (MAX_SPANS + 1));
    struct buffer *buffer = ends.local.buffers[0];
    list_blocks(MAX_SPANS + 1, 1);
    OK(mcax_getv(ends.attached, buffer->data, spans, 5, NULL));
    const uint64_t allocations = mock_count("cuMemHostAlloc");

    mock_hold_copies(1);
    for (size_t i = 0; i < 4; i++) /* the lists differ, so the mock notices a table that is overwritten too early */
        OK(mcax_getv(ends.attached, buffer->data, spans + (i < 3 ? i : 0), i < 3 ? MAX_SPANS - i : MAX_SPANS + 1,
                     side->done));
    EXPECT_SOON(mock_count("held") >= 3);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    EXPECT_EQUAL(3, mock_count("held"));
    mock_release();
    OK(await(side->done));
    expect_launches(side, 1 + 4, 0);
    EXPECT_EQUAL(allocations, mock_count("cuMemHostAlloc"));
    EXPECT_EQUAL(0, mock_count("cuMemFreeHost"));
    for (size_t i = 0; i <= MAX_SPANS; i += MAX_SPANS / 16)
        EXPECT(part_has_pattern(buffer, spans[i].local, 1, TARGET_SEED, spans[i].remote));
    free_ends(&ends);
}

/* The batch has spans for two windows. */
static void abort_between_launches(struct side *side)
{
    enum { HALF = 2 * (MAX_SPANS + 8) };
    static mcax_span_t many[MAX_SPANS + 8];
    require_mock();
    start(side, NULL, false);
    struct ends ends = new_ends(side, &gpu_memory, 2, 2, 2 * HALF);
    for (size_t i = 0; i < COUNT_OF(many); i++)
        many[i] = (mcax_span_t){2 * i, 2 * i, 1};
    const mcax_batch_t batch = batch_of(&ends, SPANS(many), &(mcax_stride_t){2, HALF, HALF}, 1);

    mock_hold_copies(1);
    OK(mcax_read(&batch, 1, side->done));
    EXPECT_SOON(mock_count("held") > 0);
    mcax_abort(side->done);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    mock_release();
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    expect_launches(side, 1, 1);
    if (is_full_run()) {
        EXPECT(moves_like_loop(&ends, batch, false));
        expect_launches(side, 3, 3);
    }
    free_ends(&ends);
}

/* Another method takes over, so the bytes are right whichever call fails. */
static void fail_each_kernel_call(struct side *side)
{
    static const char *const calls[] = {
        "cuModuleLoadData", "cuModuleGetFunction", "cuMemHostAlloc", "cuMemHostGetDevicePointer_v2",
        "cuLaunchKernel",   "cuMemFreeHost",       "cuModuleUnload"};
    require_mock();
    use_primary_context();
    buffer_of(side, &gpu_memory, SMALL, BLANK); /* the harness keeps an event from its first copy */
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        const uint64_t objects = mock_count("objects");
        set_failure_note("%s", calls[i]);
        open_context(side, "verbose=0");
        struct ends ends = new_ends(side, &library_memory, 2, 2, SIZE);
        mock_fail(calls[i], 1, CUDA_ERROR_UNKNOWN);
        capture_log();
        const bool is_right = mixed_batch_moves_like_loop(&ends, false) && mixed_batch_moves_like_loop(&ends, true);
        const bool has_warned = captured_log_contains("copied more slowly");
        EXPECT(is_right);
        EXPECT_EQUAL(mock_count("faults") > i, has_warned); /* the last two calls come only with the close */
        free_ends(&ends);
        close_context(side);
        EXPECT_EQUAL(i + 1, mock_count("faults"));
        EXPECT_EQUAL(objects, mock_count("objects"));
    }
}

#define ALONE(name, text, function, variant)      \
    {                                             \
        name, text, function, NULL, BARE, variant \
    }
#define MUTANT(name, index)                                                                                   \
    ALONE("interpreter_" name, "The comparison with a loop fails for a kernel that is wrong, and only then.", \
          catch_mutant, index)

const struct test_case kernel_cases[] = {
    ALONE("kernel_copies_any_alignment", "Spans of any size and alignment are copied exactly.", copy_misaligned_spans,
          0),
    ALONE("kernel_spreads_huge_span", "One huge span among tiny ones fills a bounded grid.", copy_skewed_spans, false),
    ALONE("kernel_cuts_long_span", "The rows of a long span add up to it.", copy_skewed_spans, true),
    ALONE("kernel_walks_strides", "Strides stay unexpanded unless a piece crosses a range.", copy_each_shape, 0),
    ALONE("kernel_takes_100000_blocks", "625 blocks in each of 160 tensors are one launch, with 785 entries.",
          copy_blocks_of_many_tensors, 0),
    ALONE("kernel_takes_twin_batches", "Batches that share a list of spans are one strided launch.", copy_twin_batches,
          0),
    ALONE("twins_are_each_checked", "Batches that share spans keep their own bounds and strides.", check_each_twin, 0),
    ALONE("host_twins_are_each_checked", "So do those of host memory.", check_each_twin, 1),
    ALONE("kernel_steps_beyond_4_gib", "The kernel's offsets have 64 bits.", copy_beyond_4_gib, 0),
    ALONE("launch_takes_16_gib", "A batch of more bytes goes on in a second launch.", read_past_byte_limit, 0),
    ALONE("launch_takes_16777216_pieces", "No launch has more pieces.", read_past_piece_limit, 0),
    ALONE("strides_expand_for_batch_call", "The core expands strides if the kernel is turned off.",
          expand_without_kernel, 0),
    ALONE("strides_expand_without_compiler", "The core expands strides if the kernel cannot load.",
          expand_without_kernel, 1),
    ALONE("strides_expand_for_pageable_memory", "The kernel never gets host memory that is not pinned.",
          copy_with_pageable_memory, 0),
    ALONE("kernel_reaches_pinned_memory", "The kernel gathers to and from mcax_alloc memory.", copy_with_pinned_memory,
          0),
    ALONE("kernel_uses_device_pointers", "It does so by device pointers, where those differ.", copy_with_pinned_memory,
          1),
    ALONE("kernel_reaches_vmm_memory", "The kernel copies across the mappings of VMM memory.", copy_with_vmm_memory, 0),
    {"kernel_scatters_staged_bytes", "Staging uses the kernel for many spans.", stage_scattered_spans, own_host_region,
     BARE},
    ALONE("strides_follow_stream", "A strided launch is queued behind the application's stream.", write_behind_stream,
          0),
    ALONE("refused_strides_follow_stream", "So is the copy that replaces it.", write_behind_stream, 1),
    {"message_passes_kernel_load", "Messages move while loading the kernel waits for the GPU.", load_behind_busy_device,
     exchange_host_messages, BARE | THREADED},
    {"kernel_tables_are_bounded", "A launch waits for room for its table, and allocates none.", wait_for_room, NULL,
     BARE | THREADED},
    ALONE("abort_starts_no_further_launch", "An abort waits for the strided launch under way only.",
          abort_between_launches, 0),
    ALONE("kernel_calls_fail", "Any failed call for the kernel leads to a logged fallback, and leaks nothing.",
          fail_each_kernel_call, 0),
    MUTANT("passes_the_kernel", 0),
    MUTANT("rejects_unknown_instruction", 1),
    MUTANT("catches_misalignment", 2),
    MUTANT("catches_overrun", 3),
    MUTANT("catches_unset_register", 4),
    MUTANT("catches_endless_loop", 5),
    MUTANT("catches_skipped_words", 6),
    MUTANT("shows_wrong_stride", 7),
    MUTANT("shows_swapped_words", 8),
    MUTANT("catches_read_past_piece", 9),
    {0},
};
