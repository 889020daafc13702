/*
 * A direct copy after mcax_after_stream is queued behind that stream on the GPU. stream.c has the operations that wait
 * on the CPU.
 */
#include "gpu.h"

enum { SPANS = 8, SPAN = 4096, SIZE = SPANS * SPAN };

/* ---- Steps ---- */

/* Backwards, so that they do not merge. */
static const mcax_span_t *scattered_spans(void)
{
    static mcax_span_t spans[SPANS];
    for (uint64_t i = 0; i < SPANS; i++)
        spans[SPANS - 1 - i] = (mcax_span_t){i * SPAN, i * SPAN, SPAN};
    return spans;
}

/* The first copies may load a module or allocate, which would wait for a stalled stream. */
static mcax_remote_t *attach_and_warm_up(struct side *side)
{
    use_primary_context();
    side->memory = &device_memory;
    mcax_remote_t *remote = attach_on_any_path(side);
    OK(mcax_getv(remote, buffer_new(side, SIZE, BLANK)->data, scattered_spans(), SPANS, NULL));
    return remote;
}

static void expect_waits(const struct side *side, uint64_t on_gpu, uint64_t on_cpu)
{
    EXPECT_SOON(counter_of(side, "waits_on_gpu") + counter_of(side, "waits_on_cpu") >= on_gpu + on_cpu);
    EXPECT_EQUAL(on_gpu, counter_of(side, "waits_on_gpu"));
    EXPECT_EQUAL(on_cpu, counter_of(side, "waits_on_cpu"));
}

/* ---- Each kind of copy ---- */

/* The region has room for three puts, then what the get reads, and then the signal's word. */
static void check_at_notification(struct side *side)
{
    struct buffer *data = buffer_new(side, 4 * SIZE, TARGET_SEED);
    _Atomic uint64_t signal = 0;
    const mcax_range_t ranges[] = {{data->data, data->size}, {(void *)&signal, sizeof signal}};
    mcax_region_t *region = NULL;
    publish_region(side, data->data, data->size, READ_WRITE);
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), READ_WRITE, &region));
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    EXPECT(nothing_arrives(side, TAG) && has_pattern(data, TARGET_SEED) && signal == 0);
    channel_barrier(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    EXPECT(part_has_pattern(data, 0, 3 * SIZE, 1, 0) && signal == 1);
    OK(mcax_deregister(region, patience_ms()));
}

static void queue_each_kind(struct side *side)
{
    mcax_remote_t *flat = attach_and_warm_up(side), *ranges = attach_on_any_path(side);
    struct buffer *buffer = buffer_new(side, 4 * SIZE, BLANK);
    mcax_region_t *local = NULL;
    OK(mcax_register(side->mcax, buffer->data, buffer->size, READ_WRITE, &local));
    const mcax_batch_t batch = {
        local, ranges, &(mcax_span_t){SIZE, SIZE, SPAN / 2}, 1, &(mcax_stride_t){2 * SPANS, SPAN / 2, SPAN / 2}, 1};
    struct stall stall = stall_before_filling(side, buffer, 1);

    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_putv(flat, buffer->data, scattered_spans(), SPANS, side->done));
    OK(mcax_write(&batch, 1, side->done));
    OK(mcax_put_signal(ranges, 2 * SIZE, buffer->data + 2 * SIZE, SIZE, 4 * SIZE, MCAX_ADD, 1, side->done));
    OK(mcax_get(flat, 3 * SIZE, buffer->data + 3 * SIZE, SIZE, side->done));
    OK(mcax_notify(side->mcax, side->peer, TAG, NULL, 0, side->done));
    expect_waits(side, 4, 0);
    if (is_mock())
        EXPECT_EQUAL(1, mock_count("cuStreamWaitEvent"));
    channel_barrier(side);
    channel_barrier(side);
    *stall.word = 1;
    OK(await(side->done));
    EXPECT(part_has_pattern(buffer, 3 * SIZE, SIZE, TARGET_SEED, 3 * SIZE));
}

/* ---- Other copies ---- */

static mcax_completion_t *get_after(struct side *side, CUstream stream, mcax_remote_t *remote, struct buffer *buffer)
{
    mcax_completion_t *done = new_completion(side);
    OK(mcax_after_stream(done, stream));
    OK(mcax_getv(remote, buffer->data, scattered_spans(), SPANS, done));
    return done;
}

/* Two streams find a channel, and the third waits on the CPU. They finish in the reverse order. */
static void get_after_three_streams(struct side *side)
{
    require_mock(); /* a real GPU may put two streams in one hardware queue */
    mcax_remote_t *remote = attach_and_warm_up(side);
    struct buffer *buffers[3], *unrelated = buffer_new(side, SIZE, BLANK);
    struct stall stalls[COUNT_OF(buffers)];
    mcax_completion_t *dones[COUNT_OF(buffers)];
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        buffers[i] = buffer_new(side, SIZE, BLANK);
        stalls[i] = stall_before_filling(side, buffers[i], 1);
        dones[i] = get_after(side, stalls[i].stream, remote, buffers[i]);
    }
    expect_waits(side, 2, 1);
    OK(mcax_getv(remote, unrelated->data, scattered_spans(), SPANS, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(unrelated, TARGET_SEED));
    for (size_t i = COUNT_OF(buffers); i-- > 0;) {
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(dones[i], 0));
        *stalls[i].word = 1;
        OK(await(dones[i]));
        EXPECT(has_pattern(buffers[i], TARGET_SEED));
    }
}

/* The CPU runs ahead of the stream, as it does when it queues a model's layers. */
static void get_after_each_layer(struct side *side)
{
    enum { LAYERS = 20 };
    mcax_remote_t *remote = attach_and_warm_up(side);
    struct buffer *buffers[LAYERS];
    mcax_completion_t *dones[LAYERS];
    for (size_t i = 0; i < LAYERS; i++)
        buffers[i] = buffer_new(side, SIZE, BLANK);
    struct stall stall = stall_before_filling(side, buffers[0], 1);
    for (unsigned i = 0; i < LAYERS; i++) {
        CU(cuStreamWaitValue32, stall.stream, address_of((void *)stall.word), i + 1, CU_STREAM_WAIT_VALUE_GEQ);
        CU(cuMemsetD8Async, address_of(buffers[i]->data), 0, SIZE, stall.stream);
        dones[i] = get_after(side, stall.stream, remote, buffers[i]);
    }
    expect_waits(side, LAYERS, 0);
    for (unsigned i = 0; i < LAYERS; i++) {
        set_failure_note("layer %u", i);
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(dones[i], 0));
        *stall.word = i + 1;
        OK(await(dones[i]));
    }
    for (size_t i = 0; i < LAYERS; i++)
        EXPECT(has_pattern(buffers[i], TARGET_SEED));
}

/* The gather kernel's tables for these gets would take 6 MiB. Those that have not been queued yet can be cancelled. */
static void pass_long_lists(struct side *side)
{
    enum { LISTS = 16, COUNT = SIZE / 2 };
    static mcax_span_t spans[COUNT];
    require_mock();
    mcax_remote_t *remote = attach_and_warm_up(side);
    struct buffer *buffer = buffer_new(side, SIZE, BLANK), *unrelated = buffer_new(side, SIZE, BLANK);
    for (uint64_t i = 0; i < COUNT; i++)
        spans[COUNT - 1 - i] = (mcax_span_t){2 * i, 2 * i, 2};
    struct stall stall = stall_before_filling(side, buffer, 1);
    mcax_completion_t *dones[LISTS];
    for (size_t i = 0; i < LISTS; i++) {
        dones[i] = new_completion(side);
        OK(mcax_after_stream(dones[i], stall.stream));
        OK(mcax_getv(remote, buffer->data, spans, COUNT, dones[i]));
    }
    expect_waits(side, LISTS, 0);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(dones[0], MOMENT_MS));
    OK(mcax_getv(remote, unrelated->data, spans, COUNT, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(unrelated, TARGET_SEED));

    for (size_t i = LISTS / 2; i < LISTS; i++) {
        OK(mcax_cancel(dones[i]));
        EXPECT_STATUS(MCAX_CANCELLED, await(dones[i]));
    }
    *stall.word = 1;
    for (size_t i = 0; i < LISTS / 2; i++)
        OK(await(dones[i]));
    EXPECT(has_pattern(buffer, TARGET_SEED));
}

/* Whichever query fails, it must be one about the first wait, since that is the only one to be polled. */
static void poll_many_waits(struct side *side)
{
    enum { WAITS = 80 };
    require_mock();
    use_primary_context();
    struct stall stall = stall_before_filling(side, buffer_new(side, SMALL, BLANK), 1);
    mcax_completion_t *dones[WAITS];
    for (size_t i = 0; i < WAITS; i++) {
        dones[i] = new_completion(side);
        OK(mcax_after_stream(dones[i], stall.stream));
    }
    for (size_t i = 0; i < 3; i++) {
        mock_fail("cuEventQuery", 7, CUDA_ERROR_UNKNOWN);
        EXPECT_STATUS(MCAX_SYSTEM, await(dones[i]));
    }
    *stall.word = 1;
    for (size_t i = 3; i < WAITS; i++)
        OK(await(dones[i]));
}

/* ---- Taking it back ---- */

enum { CANCELLED, ABORTED, REVOKED, LOST, CLOSED };

static void take_back_queued_put(struct side *side)
{
    const unsigned variant = this_case->variant;
    mcax_remote_t *remote = attach_and_warm_up(side);
    struct buffer *buffer = buffer_new(side, SIZE, BLANK);
    struct stall stall = stall_before_filling(side, buffer, 1);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_put(remote, 0, buffer->data, SIZE, side->done));
    OK(mcax_notify(side->mcax, side->peer, TAG, NULL, 0, side->done));
    expect_waits(side, 1, 0);

    if (variant == CANCELLED || variant == ABORTED)
        OK(variant == CANCELLED ? mcax_cancel(side->done) : mcax_abort(side->done));
    if (variant == CLOSED)
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_shutdown(side->mcax, MOMENT_MS));
    channel_barrier(side);
    channel_barrier(side);
    if (variant == LOST) {
        kill_peer(side);
        await_loss(side);
    }
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, variant == CLOSED ? 0 : MOMENT_MS));

    *stall.word = 1;
    if (variant == CLOSED)
        OK(mcax_shutdown(side->mcax, patience_ms()));
    EXPECT_STATUS(variant == REVOKED ? MCAX_OK : variant == LOST ? MCAX_PEER_LOST : MCAX_CANCELLED, await(side->done));
    if (variant != LOST)
        channel_barrier(side);
}

static void expect_put_after_stream(struct side *side)
{
    struct published_region published = publish_new_region(side, SIZE, READ_WRITE);
    channel_barrier(side);
    if (this_case->variant == REVOKED)
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_deregister(published.region, MOMENT_MS));
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
    channel_barrier(side);
    OK(mcax_deregister(published.region, this_case->variant == LOST ? -1 : patience_ms()));
    EXPECT(has_pattern(published.buffer, 1));
    channel_barrier(side);
    if (this_case->variant == REVOKED)
        OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    else
        EXPECT(nothing_arrives(side, TAG));
}

/* A caller that is told MCAX_CANCELLED after mcax_cancel may conclude that the buffer is as it was. */
static void cancel_too_late(struct side *side)
{
    mcax_remote_t *remote = attach_and_warm_up(side);
    struct buffer *buffer = buffer_new(side, SIZE, BLANK);
    struct stall stall = stall_before_filling(side, buffer, 1);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_get(remote, 0, buffer->data, SIZE, side->done));
    expect_waits(side, 1, 0);
    OK(mcax_cancel(side->done));
    *stall.word = 1;
    OK(await(side->done));
    EXPECT(has_pattern(buffer, TARGET_SEED));
}

/* ---- Failing calls ---- */

/* A failure either leaves the buffer to the stream alone, or ends the get only after the stream. */
static void fail_calls_of_queued_get(struct side *side)
{
    static const char *const calls[] = {"cuStreamGetId", "cuStreamWaitEvent", "cuMemcpyDtoDAsync_v2"};
    require_mock();
    mcax_remote_t *remote = attach_and_warm_up(side);
    struct buffer *buffer = buffer_new(side, SIZE, BLANK);
    for (size_t i = 0; i <= COUNT_OF(calls); i++) {
        const bool is_faulty = i < COUNT_OF(calls);
        set_failure_note("round %zu", i);
        struct stall stall = stall_before_filling(side, buffer, i);
        if (is_faulty)
            mock_fail(calls[i], 1, CUDA_ERROR_UNKNOWN);
        if (mcax_after_stream(side->done, stall.stream) == MCAX_OK)
            OK(mcax_get(remote, 0, buffer->data, SIZE, side->done));
        *stall.word = 1;
        EXPECT_STATUS(is_faulty ? MCAX_SYSTEM : MCAX_OK, await(side->done));
        CU(cuStreamSynchronize, stall.stream);
        EXPECT(has_pattern(buffer, is_faulty ? i : TARGET_SEED));
    }
}

#define TAKEN_BACK(name, description, how)                                                 \
    {                                                                                      \
        name, description, take_back_queued_put, expect_put_after_stream, .variant = (how) \
    }

const struct test_case queued_cases[] = {
    {"copies_wait_on_the_gpu",
     "Puts, gets and batches are queued behind the stream, and the notification follows them.", queue_each_kind,
     check_at_notification, THREADED},
    {"waiting_copy_holds_up_no_other", "A copy that waits for one stream holds up none that does not wait for it.",
     get_after_three_streams, own_region},
    {"layers_leave_as_they_finish", "Each of many queued copies waits only for the work before its own mark.",
     get_after_each_layer, own_region, THREADED},
    {"waiting_lists_hold_up_no_other", "Long lists that wait for a stream leave the gather kernel to other copies.",
     pass_long_lists, own_region},
    {"one_query_serves_a_stream", "Of many waits for one stream, only the first is polled.", poll_many_waits, stand_by},
    TAKEN_BACK("queued_copy_outlasts_cancel",
               "mcax_cancel leaves a queued put to follow its stream, with no notification.", CANCELLED),
    TAKEN_BACK("queued_copy_outlasts_abort", "After mcax_abort, a queued put keeps its buffer until it has run.",
               ABORTED),
    TAKEN_BACK("queued_copy_delays_revocation", "Deregistration ends only after a put that is queued behind a stream.",
               REVOKED),
    TAKEN_BACK("queued_copy_outlasts_its_peer", "When its peer dies, a queued put keeps its buffer until it has run.",
               LOST),
    TAKEN_BACK("queued_copy_delays_close", "The context closes only after a put that is queued behind a stream.",
               CLOSED),
    {"queued_copy_is_not_called_cancelled", "If mcax_cancel has withdrawn no operation, the wait succeeds.",
     cancel_too_late, own_region},
    {"driver_fails_behind_stream", "If a copy cannot be queued behind its stream, it fails and moves nothing.",
     fail_calls_of_queued_get, own_region},
    {0},
};
