/* A vector of many pages must take few driver calls, with each method of accelerator_cuda_batch and its fallbacks. */
#include "gpu.h"

enum { PAGES = 10000, POOL_PAGES = 16384, PAGE = 4096, MAX_CALLS = 20 };

/* A parameter and an environment variable to set, and the counter of the copy method that must then be used. */
static const struct method {
    const char *setting, *variable, *value, *counter;
} methods[] = {
    {NULL, NULL, NULL, "accelerator_cuda_launches"},
    {"accelerator_cuda_batch=memcpy", NULL, NULL, "accelerator_cuda_batches"},
    {"accelerator_cuda_batch=memcpy", "CUDA_DOUBLE_VERSION", "12080", "accelerator_cuda_batches"},
    {NULL, "CUDA_DISABLE_PTX_JIT", "1", "accelerator_cuda_batches"},
    {"accelerator_cuda_batch=memcpy", "CUDA_DOUBLE_VERSION", "12040", "accelerator_cuda_copies"},
    {"accelerator_cuda_batch=loop", NULL, NULL, "accelerator_cuda_copies"},
};

static uint64_t count_copy_calls(const struct side *side)
{
    if (!is_mock())
        return counter_of(side, "accelerator_cuda_launches") + counter_of(side, "accelerator_cuda_batches") +
               counter_of(side, "accelerator_cuda_copies");
    return mock_count("cuLaunchKernel") + mock_count("cuMemcpyBatchAsync") + mock_count("cuMemcpyBatchAsync_v2") +
           mock_count("cuMemcpyAsync") + mock_count("cuMemcpyDtoDAsync_v2");
}

/*
 * Most pages are misaligned or a few bytes short, to exercise how the gather kernel copies unaligned heads and tails.
 */
static mcax_span_t scattered_page(uint64_t i)
{
    return (mcax_span_t){i * 4093 % POOL_PAGES * PAGE + i % 5, i * 389 % POOL_PAGES * PAGE + i % 3, PAGE - 4 - i % 20};
}

static void get_scattered_pages(struct side *side)
{
    static mcax_span_t spans[PAGES];
    const struct method *method = &methods[this_case->variant];
    if (method->variable) {
        require_mock();
        setenv(method->variable, method->value, 1);
    }
    start_gpu();
    open_and_connect(side, method->setting);
    mcax_remote_t *remote = attach_published(side);
    struct buffer *pool = buffer_new(side, POOL_PAGES * PAGE, BLANK),
                  *seen = buffer_of(side, &malloc_memory, pool->size, BLANK);
    for (uint64_t i = 0; i < PAGES; i++)
        spans[i] = scattered_page(i);

    uint64_t before = count_copy_calls(side);
    OK(mcax_getv(remote, pool->data, spans, PAGES, NULL));
    EXPECT(counter_of(side, method->counter) > 0);
    if (strstr(method->counter, "copies"))
        EXPECT_EQUAL(PAGES, count_copy_calls(side) - before);
    else
        EXPECT_BELOW(MAX_CALLS + 1, count_copy_calls(side) - before);
    gpu_memory.copy(seen->data, pool->data, pool->size);
    for (size_t i = 0; i < PAGES; i++) {
        uint64_t end = spans[i].local + spans[i].size;
        EXPECT(part_has_pattern(seen, spans[i].local, spans[i].size, TARGET_SEED, spans[i].remote) &&
               part_has_pattern(seen, end, -end % PAGE, BLANK, end));
    }

    for (uint64_t i = 0; i < PAGES; i++)
        spans[i] = (mcax_span_t){i * PAGE, i * PAGE, PAGE};
    before = count_copy_calls(side);
    OK(mcax_getv(remote, pool->data, spans, PAGES, NULL));
    EXPECT_EQUAL(1, count_copy_calls(side) - before);
    EXPECT(part_has_pattern(pool, 0, PAGES * PAGE, TARGET_SEED, 0));
}

static void register_pool(struct side *side)
{
    start_gpu();
    open_and_connect(side, NULL);
    publish_new_region(side, POOL_PAGES * PAGE, MCAX_READ);
}

#define METHOD(name, index)                                                                                     \
    {                                                                                                           \
        "pages_move_" name,                                                                                     \
            "Adjacent pages merge into one copy; 10,000 scattered ones take at most 20 calls, except by loop.", \
            get_scattered_pages, register_pool, BARE | NO_GPU_INIT, index                                       \
    }

const struct test_case batch_cases[] = {
    METHOD("by_kernel", 0),
    METHOD("by_batch", 1),
    METHOD("by_batch_of_cuda_12", 2),
    METHOD("by_batch_without_compiler", 3),
    METHOD("by_loop_without_batch", 4),
    METHOD("by_loop", 5),
    {0},
};
