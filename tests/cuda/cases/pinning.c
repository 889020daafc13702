/* mcax_alloc memory is pinned when a GPU first copies to or from it, and unpinned before it goes away. */
#include "gpu.h"

#include <unistd.h>

/* Which end of the copies is the block: the lead's buffer, or the peer's region. The other end is on the GPU. */
enum { OWN_BLOCK, PEERS_BLOCK };

#define SIZE (5 * MIB) /* more than one slice of a pageable copy */
#define REGISTER "cuMemHostRegister_v2"
#define UNREGISTER "cuMemHostUnregister"

/* ---- Steps ---- */

/* It frees its region's memory when the lead asks, and then answers one message. */
static void serve(struct side *side)
{
    if (this_case->variant == PEERS_BLOCK)
        side->memory = &library_memory;
    struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    if (!channel_recv(side))
        return;
    OK(mcax_deregister(published.region, patience_ms()));
    buffer_free(published.buffer);
    side->memory = &malloc_memory;
    exchange_messages(side, SMALL);
}

struct ends {
    mcax_remote_t *remote;
    struct buffer *local;
};

static struct ends open_ends(struct side *side)
{
    const bool is_own = this_case->variant == OWN_BLOCK;
    use_primary_context();
    mcax_remote_t *remote = attach_expecting_path(side, is_own ? "smcuda:cuda_ipc" : "smcuda:mapped");
    return (struct ends){remote, buffer_of(side, is_own ? &library_memory : &device_memory, SIZE, BLANK)};
}

static void get_and_put(struct ends ends)
{
    fill(ends.local, BLANK);
    OK(mcax_get(ends.remote, 0, ends.local->data, SIZE, NULL));
    EXPECT(has_pattern(ends.local, TARGET_SEED));
    OK(mcax_put(ends.remote, 0, ends.local->data, SIZE, NULL));
}

static void expect_pinned_copies(struct side *side, struct ends ends)
{
    const uint64_t copies = counter_of(side, "accelerator_cuda_copies");
    get_and_put(ends);
    EXPECT_EQUAL(2, counter_of(side, "accelerator_cuda_copies") - copies);
    EXPECT_EQUAL(0, counter_of(side, "gpu_pageable_bytes"));
    EXPECT(counter_of(side, "gpu_pinned_bytes") >= SIZE && counter_of(side, "gpu_pinned_bytes") < 2 * SIZE);
}

static void expect_pageable_copies(struct side *side, struct ends ends)
{
    get_and_put(ends);
    EXPECT_EQUAL(2 * SIZE, counter_of(side, "gpu_pageable_bytes"));
    EXPECT_EQUAL(0, counter_of(side, "gpu_pinned_bytes"));
}

static void exchange_host_messages(struct side *side)
{
    side->memory = &malloc_memory;
    exchange_messages(side, SMALL);
}

static void hold_device(void)
{
    CUstream busy = NULL;
    CU(cuStreamCreate, &busy, CU_STREAM_NON_BLOCKING);
    mock_hold_stream(busy);
}

/* ---- Cases ---- */

static void pin_and_free(struct side *side)
{
    struct ends ends = open_ends(side);
    EXPECT_EQUAL(0, counter_of(side, "gpu_pinned_bytes"));
    expect_pinned_copies(side, ends);
    expect_pinned_copies(side, ends);
    channel_send(side, true);
    exchange_host_messages(side);
    if (this_case->variant == OWN_BLOCK)
        buffer_free(ends.local);
    EXPECT_SOON(counter_of(side, "gpu_pinned_bytes") == 0);
    if (!is_mock())
        return;
    EXPECT_EQUAL(4 * SIZE, mock_count("bytes_pinned"));
    EXPECT_EQUAL(1, mock_count(REGISTER));
    EXPECT_EQUAL(1, mock_count(UNREGISTER));
    if (this_case->variant == OWN_BLOCK) /* a peer does not wait before it punches its own block out */
        EXPECT_EQUAL(0, mock_count("late_unpins"));
}

static void pin_and_unpin_while_held(struct side *side)
{
    require_mock();
    struct ends ends = open_ends(side);
    mcax_completion_t *slow = new_completion(side);
    hold_device();
    OK(mcax_get(ends.remote, 0, ends.local->data, SIZE, slow));
    EXPECT_SOON(mock_count("blocked") == 1);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(slow, MOMENT_MS));
    mock_release();
    OK(await(slow));
    EXPECT(has_pattern(ends.local, TARGET_SEED));

    hold_device();
    channel_send(side, true);
    EXPECT_SOON(mock_count(UNREGISTER) == 1);
    exchange_host_messages(side);
    EXPECT_EQUAL(1, mock_count("blocked"));
    mock_release();
    EXPECT_SOON(counter_of(side, "gpu_pinned_bytes") == 0);
}

static void fail_to_pin(struct side *side)
{
    require_mock();
    struct ends ends = open_ends(side);
    mock_fail(REGISTER, 1, CUDA_ERROR_OUT_OF_MEMORY);
    capture_log();
    expect_pageable_copies(side, ends);
    EXPECT(captured_log_contains("as pageable memory"));
    channel_send(side, false);
    close_context(side);
    EXPECT_EQUAL(1, mock_count(REGISTER));
    EXPECT_EQUAL(0, mock_count(UNREGISTER));
}

static void leave_unpinned(struct side *side)
{
    expect_pageable_copies(side, open_ends(side));
    channel_send(side, false);
}

static void use_block_that_application_pinned(struct side *side)
{
    struct ends ends = open_ends(side);
    char *base = ends.local->data - (uintptr_t)ends.local->data % (size_t)getpagesize();
    CU(cuMemHostRegister, base, SIZE + (size_t)getpagesize(), 0);
    expect_pageable_copies(side, ends);
    CU(cuMemHostUnregister, base);
    get_and_put(ends);
    buffer_free(ends.local);
    if (is_mock())
        EXPECT_EQUAL(1, mock_count(UNREGISTER));
    channel_send(side, false);
}

/* Each context pins its own mapping of the block, and neither's end disturbs the other. */
static void share_block_between_contexts(struct side *side)
{
    use_primary_context();
    struct side other = *side;
    open_context(&other, NULL);
    struct buffer *block = buffer_of(side, &library_memory, SIZE, TARGET_SEED);
    struct ends own = {.local = buffer_of(side, &device_memory, SIZE, BLANK)}, others = own;
    mcax_region_t *region = NULL;
    OK(mcax_register(side->mcax, block->data, SIZE, READ_WRITE, &region));
    OK(mcax_attach(side->mcax, mcax_region_key(region), &own.remote, NULL));
    OK(mcax_attach(other.mcax, mcax_region_key(region), &others.remote, NULL));
    expect_pinned_copies(side, own);
    expect_pinned_copies(&other, others);
    close_context(&other);
    expect_pinned_copies(side, own);
    close_context(side);
    if (is_mock())
        EXPECT(mock_count(REGISTER) == 2 && mock_count(UNREGISTER) == 2 && mock_count("late_unpins") == 0);
}

/* The reset ends the pin, although the second GPU's context lives on. */
static void pin_again_after_reset(struct side *side)
{
    require_mock();
    use_device(1);
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:mapped");
    expect_pinned_copies(side, (struct ends){remote, buffer_of(side, &device_memory, SIZE, BLANK)});
    CU(cuDevicePrimaryCtxReset, 1);
    use_device(0);
    expect_pinned_copies(side, (struct ends){remote, buffer_of(side, &device_memory, SIZE, BLANK)});
    EXPECT_EQUAL(4 * SIZE, mock_count("bytes_pinned"));
    channel_send(side, false);
}

static void queue_pinned_copy_behind_stream(struct side *side)
{
    struct ends ends = open_ends(side);
    for (uint64_t is_pinned = 0; is_pinned < 2; is_pinned++) {
        struct stall stall = stall_before_filling(side, ends.local, 1);
        OK(mcax_after_stream(side->done, stall.stream));
        OK(mcax_get(ends.remote, 0, ends.local->data, SIZE, side->done));
        EXPECT_EQUAL(is_pinned, counter_of(side, "waits_on_gpu"));
        *stall.word = 1;
        OK(await(side->done));
        EXPECT(has_pattern(ends.local, TARGET_SEED));
    }
    channel_send(side, false);
}

/* Each round uses a context of its own, which pins a block, queues a copy behind a stream, and closes. */
static void fail_each_call(struct side *side)
{
    enum { BYTES = 4096 };
    require_mock();
    use_primary_context();
    struct buffer *local = buffer_of(side, &device_memory, BYTES, BLANK);
    const uint64_t objects = mock_count("objects");
    uint64_t nth = 0;
    do {
        set_failure_note("call %d", (int)++nth);
        open_context(side, NULL);
        fill(local, BLANK);
        mcax_region_t *region = NULL;
        mcax_remote_t *remote = NULL;
        OK(mcax_register(side->mcax, buffer_of(side, &library_memory, BYTES, 1)->data, BYTES, MCAX_READ, &region));
        OK(mcax_attach(side->mcax, mcax_region_key(region), &remote, NULL));
        mock_fail(NULL, nth, CUDA_ERROR_UNKNOWN);
        mcax_status_t status = mcax_get(remote, 0, local->data, BYTES, NULL);
        if (status == MCAX_OK) {
            mcax_after_stream(side->done, NULL);
            mcax_get(remote, 0, local->data, BYTES, side->done);
            status = await(side->done);
        }
        close_context(side);
        mock_fail(NULL, 0, CUDA_SUCCESS);
        EXPECT(status == MCAX_OK ? has_pattern(local, 1) : status != MCAX_TIMEOUT && mock_count("faults") == nth);
        EXPECT_EQUAL(objects, mock_count("objects"));
    } while (mock_count("faults") == nth);
    EXPECT(nth > 50);
}

const struct test_case pinning_cases[] = {
    {"own_block_is_pinned_once", "A block is pinned at its first GPU copy, and unpinned before mcax_free unmaps it.",
     pin_and_free, serve, .variant = OWN_BLOCK},
    {"peers_block_is_pinned_once", "A peer's block is pinned at its first GPU copy, and unpinned once it is freed.",
     pin_and_free, serve, THREADED, PEERS_BLOCK},
    {"pinning_blocks_nothing_else", "The context works on while pinning or unpinning waits for the GPU.",
     pin_and_unpin_while_held, serve, .variant = PEERS_BLOCK},
    {"unpinnable_block_is_copied", "A block that cannot be pinned is copied as pageable memory, with a warning.",
     fail_to_pin, serve, .variant = PEERS_BLOCK, .settings = {"verbose=0"}},
    {"pinning_can_be_turned_off", "With alloc_pin=false, a block is copied as pageable memory.", leave_unpinned, serve,
     .variant = PEERS_BLOCK, .settings = {"alloc_pin=false"}},
    {"applications_pin_is_left_alone", "mcax neither ends nor relies on a pin that the application has made.",
     use_block_that_application_pinned, serve, .variant = OWN_BLOCK},
    {"contexts_pin_independently", "Two contexts of one process both copy with one block pinned.",
     share_block_between_contexts},
    {"reset_block_is_pinned_again", "After a reset has ended a pin, the next GPU copy makes another.",
     pin_again_after_reset, serve, .variant = PEERS_BLOCK},
    {"pinned_copy_waits_on_the_gpu", "Once a block is pinned, its copies wait for a stream on the GPU.",
     queue_pinned_copy_behind_stream, serve, .variant = PEERS_BLOCK},
    {"driver_fails_in_pinned_copy", "Any failed driver call leads to an error or a fallback, and leaks nothing.",
     fail_each_call, NULL, BARE},
    {0},
};
