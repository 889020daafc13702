/*
 * One copy must hold up neither messages nor other copies, and no driver call may wait under the context's lock. These
 * cases have the mock driver hold a copy, and check what still finishes meanwhile.
 */
#include "gpu.h"

#define HUGE ((size_t)20 * 1000 * 1000 * 1000)
#define SHORT (64 * KIB)

/* ---- Steps ---- */

/* It returns each message from a GPU buffer, until an empty one comes. */
static void echo_until_done(struct side *side)
{
    char *data = buffer_new(side, SMALL, BLANK)->data;
    for (mcax_message_t message;;) {
        OK(mcax_recv(side->mcax, side->peer, TAG, data, SMALL, &message, NULL));
        if (message.size == 0)
            return;
        OK(mcax_send(side->mcax, side->peer, TAG, data, SMALL, NULL));
    }
}

static void stop_echo(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
}

/* A round trip from and to `buffer`. */
static void ping(struct side *side, struct buffer *buffer)
{
    fill(buffer, 1);
    OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, SMALL, side->done));
    OK(await(side->done));
    fill(buffer, BLANK);
    OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, SMALL, NULL, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(buffer, 1));
}

static void serve_region(struct side *side)
{
    own_region(side);
    echo_until_done(side);
}

/* It allocates nothing, which a hold would block. */
static void get_and_check(mcax_remote_t *remote, struct buffer *buffer, mcax_completion_t *done)
{
    fill(buffer, BLANK);
    OK(mcax_get(remote, 0, buffer->data, buffer->size, done));
    OK(await(done));
    EXPECT(has_pattern(buffer, TARGET_SEED));
}

static void expect_unfinished(mcax_completion_t *done)
{
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(done, MOMENT_MS));
}

/* ---- A huge copy ---- */

static const char last_bytes[] = "the end of the region";

static void serve_huge_region(struct side *side)
{
    use_primary_context();
    char *huge = device_memory.allocate(NULL, HUGE);
    device_memory.copy(huge + HUGE - sizeof last_bytes, last_bytes, sizeof last_bytes);
    mcax_region_t *region = publish_region(side, huge, HUGE, MCAX_READ);
    serve_region(side);
    OK(mcax_deregister(region, patience_ms()));
}

static void pass_huge_copy(struct side *side)
{
    require_mock();
    use_primary_context();
    side->memory = &device_memory;
    mcax_remote_t *huge_remote = attach_published(side), *remote = attach_published(side);
    char *huge = device_memory.allocate(NULL, HUGE), end[sizeof last_bytes];
    struct buffer *message = buffer_new(side, SMALL, BLANK), *small = buffer_new(side, SHORT, BLANK);
    struct buffer *large = buffer_new(side, LARGE, BLANK);
    mcax_completion_t *slow = new_completion(side);
    ping(side, message);

    mock_hold_copies(HUGE);
    OK(mcax_get(huge_remote, 0, huge, HUGE, slow));
    EXPECT_SOON(mock_count("held") == 1);
    ping(side, buffer_of(side, &malloc_memory, SMALL, BLANK));
    ping(side, message);
    get_and_check(remote, small, side->done);
    get_and_check(remote, large, side->done);
    expect_unfinished(slow);
    EXPECT_EQUAL(0, mock_count("blocked"));

    const uint64_t before = mock_count("bytes_within_gpu");
    mock_release();
    OK(await(slow));
    EXPECT_EQUAL(HUGE, mock_count("bytes_within_gpu") - before);
    EXPECT_TEXT(last_bytes, device_memory.copy(end, huge + HUGE - sizeof end, sizeof end));
    stop_echo(side);
}

/* ---- Two peers ---- */

/* The case's variant is the size of the first peer's copies, of which there are more than there are channels. */
static void pass_other_peers_copies(struct side *side)
{
    require_mock();
    use_primary_context();
    struct side second = start_peer(side, 1);
    side->memory = &device_memory;
    mcax_remote_t *busy = attach_published(side), *other = attach_published(&second);
    const size_t size = this_case->variant;
    struct buffer *held = buffer_new(side, size, BLANK), *passing = buffer_new(side, size - 1, BLANK);
    mcax_completion_t *slow = new_completion(side);

    mock_hold_copies(size);
    for (int i = 0; i < MCAX_GPU_CHANNELS; i++)
        OK(mcax_get(busy, 0, held->data, size, slow));
    EXPECT_SOON(mock_count("held") == MCAX_GPU_CHANNELS);
    get_and_check(other, passing, side->done);
    expect_unfinished(slow);
    mock_release();
    OK(await(slow));
    EXPECT(has_pattern(held, TARGET_SEED));
    dismiss_peer(&second);
}

/* ---- Calls that would wait ---- */

static void fail_behind_held_span(struct side *side)
{
    static const struct {
        const char *call;
        uint64_t nth;
        mcax_status_t result;
    } faults[] = {
        {"cuMemcpyDtoDAsync_v2", 2, MCAX_SYSTEM}, {"cuEventRecord", 1, MCAX_OK}, {"cuEventQuery", 1, MCAX_OK}};
    require_mock();
    use_primary_context();
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_of(side, &device_memory, SHORT, BLANK);
    const mcax_span_t spans[] = {{8, 8, SHORT - 8}, {0, 0, 8}};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        set_failure_note("%s", faults[i].call);
        fill(buffer, BLANK);
        mock_hold_copies(SHORT - 8);
        mock_fail(faults[i].call, faults[i].nth, CUDA_ERROR_UNKNOWN);
        OK(mcax_getv(remote, buffer->data, spans, COUNT_OF(spans), side->done));
        EXPECT_SOON(mock_count("faults") == i + 1);
        expect_unfinished(side->done); /* the first span may still be written */
        EXPECT_EQUAL(0, mock_count("blocked"));
        mock_release();
        EXPECT_STATUS(faults[i].result, await(side->done));
        EXPECT(part_has_pattern(buffer, 8, SHORT - 8, TARGET_SEED, 8));
    }
}

/*
 * There are more of them than helper threads. A list of many spans needs one of those too. The case's variant says
 * whether they go to blocks from mcax_alloc, each of which has to be pinned first.
 */
static void pass_pageable_copies(struct side *side)
{
    enum { COPIES = 20, SPANS = 8 };
    const bool pins = this_case->variant;
    require_mock();
    use_primary_context();
    mcax_remote_t *remote = attach_published(side);
    struct buffer *on_gpu = buffer_of(side, &device_memory, SPANS * KIB, BLANK), *pageable[COPIES];
    mcax_span_t spans[SPANS];
    for (size_t i = 0; i < SPANS; i++)
        spans[SPANS - 1 - i] = (mcax_span_t){i * KIB, i * KIB, KIB};
    OK(mcax_getv(remote, on_gpu->data, spans, SPANS, NULL));
    fill(on_gpu, BLANK);
    mcax_completion_t *slow = new_completion(side);
    CUstream busy = NULL;
    CU(cuStreamCreate, &busy, CU_STREAM_NON_BLOCKING);

    mock_hold_stream(busy);
    for (size_t i = 0; i < COPIES; i++) {
        pageable[i] = buffer_of(side, pins ? &library_memory : &malloc_memory, i == 0 ? LARGE : SHORT, BLANK);
        OK(mcax_get(remote, 0, pageable[i]->data, pageable[i]->size, slow));
    }
    EXPECT_SOON(mock_count("blocked") == 1);
    ping(side, buffer_of(side, &malloc_memory, SMALL, BLANK));
    OK(mcax_getv(remote, on_gpu->data, spans, SPANS, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(on_gpu, TARGET_SEED));
    expect_unfinished(slow);

    struct buffer *withdrawn = buffer_of(side, &malloc_memory, SHORT, BLANK);
    OK(mcax_get(remote, 0, withdrawn->data, SHORT, side->done));
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    EXPECT_EQUAL(1, mock_count("blocked"));

    mock_release();
    OK(await(slow));
    EXPECT(has_pattern(withdrawn, BLANK));
    for (size_t i = 0; i < COPIES; i++)
        EXPECT(has_pattern(pageable[i], TARGET_SEED));
    EXPECT_EQUAL(pins ? 0 : LARGE + (COPIES - 1) * SHORT, counter_of(side, "gpu_pageable_bytes"));
    stop_echo(side);
}

#ifdef WITH_UCX
/* Each get's job waits for the gather kernel to load, and there are more of them than helper threads. UCX needs one. */
static void start_ucx_while_stuck(struct side *side)
{
    enum { COPIES = 24, SPANS = 8 };
    require_mock();
    use_primary_context();
    struct side other = *side;
    open_context(&other, "btl=ucx");
    mcax_remote_t *remote = attach_expecting_path(side, "smcuda:cuda_ipc");
    struct buffer *buffer = buffer_of(side, &device_memory, SPANS * KIB, BLANK);
    mcax_span_t spans[SPANS];
    for (size_t i = 0; i < SPANS; i++)
        spans[SPANS - 1 - i] = (mcax_span_t){i * KIB, i * KIB, KIB};
    OK(mcax_get(remote, 0, buffer->data, KIB, NULL));
    mcax_completion_t *slow = new_completion(side);
    CUstream busy = NULL;
    CU(cuStreamCreate, &busy, CU_STREAM_NON_BLOCKING);

    mock_hold_stream(busy);
    for (size_t i = 0; i < COPIES; i++)
        OK(mcax_getv(remote, buffer->data, spans, SPANS, slow));
    EXPECT_SOON(mock_count("blocked") == 1);
    mcax_peer_t peer;
    OK(mcax_connect(side->mcax, mcax_address(other.mcax), &peer, side->done));
    OK(await(side->done));
    EXPECT_TEXT("ucx", mcax_peer_transport(side->mcax, peer));
    expect_unfinished(slow);

    mock_release();
    OK(await(slow));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    close_context(&other);
}
#endif

const struct test_case channel_cases[] = {
    {"messages_pass_a_huge_copy", "Messages from host and GPU memory, and other copies, pass a queued copy of 20 GB.",
     pass_huge_copy, serve_huge_region},
    {"long_copies_pass_another_peers", "A long copy does not queue behind those with another peer.",
     pass_other_peers_copies, own_region, .variant = LARGE},
    {"short_copies_pass_another_peers", "A short copy does not queue behind those with another peer.",
     pass_other_peers_copies, own_region, .variant = SHORT},
    {"failed_copy_ends_after_its_queued_part",
     "After a driver call has failed, a copy ends only when its queued spans have, and no thread waits in the driver.",
     fail_behind_held_span, own_region},
    {"pageable_copies_block_nothing_else", "Messages and copies between GPUs pass copies that wait in the driver.",
     pass_pageable_copies, serve_region, THREADED},
    {"unpinned_blocks_block_nothing_else", "Messages and copies between GPUs pass copies that wait for their pins.",
     pass_pageable_copies, serve_region, .variant = true},
#ifdef WITH_UCX
    {"stuck_driver_leaves_helper_threads", "A transport starts, however many copies wait in the driver.",
     start_ucx_while_stuck, own_region, .settings = {"btl=smcuda,ucx"}},
#endif
    {0},
};
