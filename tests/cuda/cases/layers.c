/* A batch between regions of many GPU allocations, such as a KV cache with a tensor for each layer. */
#include "gpu.h"

enum { LAYERS = 80, PAGE = 1024, LAYER_PAGES = 8, LAYER = LAYER_PAGES * PAGE };

/* A request's pages in the first layer. No two are adjacent, and the local ones are the even pages. */
static const mcax_span_t pages[] = {
    {0, 5 * PAGE, PAGE}, {2 * PAGE, PAGE, PAGE}, {4 * PAGE, 7 * PAGE, PAGE}, {6 * PAGE, 3 * PAGE, PAGE}};
static const mcax_stride_t through_layers = {LAYERS, LAYER, LAYER};

/* Layer i is filled with the pattern `first_seed` + i. */
static mcax_region_t *register_layers(struct side *side, struct buffer **layers, uint64_t first_seed, unsigned access)
{
    mcax_range_t ranges[LAYERS];
    mcax_region_t *region;
    for (size_t i = 0; i < LAYERS; i++) {
        layers[i] = buffer_new(side, LAYER, first_seed + i);
        ranges[i] = (mcax_range_t){layers[i]->data, LAYER};
    }
    OK(mcax_register_ranges(side->mcax, ranges, LAYERS, access, &region));
    return region;
}

static uint64_t count_copies_but_launches(const struct side *side)
{
    return counter_of(side, "accelerator_cuda_batches") + counter_of(side, "accelerator_cuda_copies");
}

static void expect_one_launch(struct side *side, __typeof__(mcax_read) *move, const mcax_batch_t *batch)
{
    uint64_t launches = counter_of(side, "accelerator_cuda_launches"), others = count_copies_but_launches(side);
    uint64_t seen_by_mock = is_mock() ? mock_count("cuLaunchKernel") : 0;
    OK(move(batch, 1, NULL));
    EXPECT_EQUAL(launches + 1, counter_of(side, "accelerator_cuda_launches"));
    EXPECT_EQUAL(others, count_copies_but_launches(side));
    EXPECT(!is_mock() || mock_count("cuLaunchKernel") == seen_by_mock + 1);
}

/* The lead writes its pages and the owner checks them. Then the owner refills its layers, and the lead reads. */
static void move_request(struct side *side)
{
    struct buffer *layers[LAYERS];
    mcax_batch_t batch = {
        register_layers(side, layers, 1000, 0), attach_published(side), pages, COUNT_OF(pages), &through_layers, 1};
    expect_one_launch(side, mcax_write, &batch);
    channel_barrier(side);
    channel_barrier(side);
    expect_one_launch(side, mcax_read, &batch);
    for (size_t i = 0; i < LAYERS; i++)
        for (const mcax_span_t *page = pages; page < pages + COUNT_OF(pages); page++)
            EXPECT(part_has_pattern(layers[i], page->local, PAGE, 3000 + i, page->remote) &&
                   part_has_pattern(layers[i], page->local + PAGE, PAGE, 1000 + i, page->local + PAGE));
}

static void own_layers(struct side *side)
{
    struct buffer *layers[LAYERS];
    channel_send_text(side, mcax_region_key(register_layers(side, layers, 2000, READ_WRITE)));
    channel_barrier(side);
    for (size_t i = 0; i < LAYERS; i++) {
        for (const mcax_span_t *page = pages; page < pages + COUNT_OF(pages); page++)
            EXPECT(part_has_pattern(layers[i], page->remote, PAGE, 1000 + i, page->local) &&
                   part_has_pattern(layers[i], page->remote - PAGE, PAGE, 2000 + i, page->remote - PAGE));
        fill(layers[i], 3000 + i);
    }
    channel_barrier(side);
}

/* The first spans lie in an ordinary allocation. A kernel that met the hole would leave CUDA unusable. */
static void read_into_hole_of_later_range(struct side *side)
{
    use_primary_context();
    mcax_remote_t *remote = attach_published(side);
    const mcax_range_t ranges[] = {{buffer_new(side, 4 * MIB, BLANK)->data, 4 * MIB},
                                   {vmm_memory.allocate(NULL, 4 * MIB), 4 * MIB}};
    mcax_region_t *region;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), 0, &region));
    CU(cuMemUnmap, address_of(ranges[1].memory) + 2 * MIB, 2 * MIB);

    const mcax_batch_t batch = {region, remote, &(mcax_span_t){.size = 8}, 1, &(mcax_stride_t){16, 512 * KIB, KIB}, 1};
    EXPECT_ERROR(side, MCAX_INVALID, mcax_read(&batch, 1, NULL));
    EXPECT(strstr(mcax_last_error(), "unmapped or replaced"));
    EXPECT_EQUAL(0, counter_of(side, "accelerator_cuda_launches"));
    read_and_write(side, remote);
}

const struct test_case layer_cases[] = {
    {"request_of_80_layers_is_one_launch", "Pages of 80 allocations at each end are written, and read, by one launch.",
     move_request, own_layers},
    {"kernel_avoids_partly_mapped_range", "A hole in any range of a batch gives an error, and leaves CUDA usable.",
     read_into_hole_of_later_range, own_region},
    {0},
};
