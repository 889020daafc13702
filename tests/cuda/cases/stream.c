/*
 * Tests of mcax_after_stream and mcax_after_stream_of, which make a completion depend on a CUDA stream: later
 * operations on that completion are deferred until the work that was queued on the stream has finished.
 */
#include "gpu.h"

static void expect_unfinished(mcax_completion_t *done)
{
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(done, MOMENT_MS));
}

static void send_after_two_streams(struct side *side)
{
    use_primary_context();
    struct buffer *large = buffer_new(side, LARGE, BLANK), *small = buffer_of(side, &pinned_memory, SMALL, BLANK);
    struct buffer *later = buffer_of(side, &malloc_memory, SMALL, 3);
    mcax_completion_t *independent = new_completion(side);
    struct stall first = stall_before_filling(side, large, 1), second = stall_before_filling(side, small, 2);
    OK(mcax_after_stream(side->done, first.stream));
    OK(mcax_after_stream(side->done, second.stream));
    OK(mcax_send(side->mcax, side->peer, TAG, large->data, LARGE, side->done));
    OK(mcax_send(side->mcax, side->peer, TAG, small->data, SMALL, side->done));
    OK(mcax_send(side->mcax, side->peer, TAG, later->data, SMALL, independent));
    OK(mcax_send(side->mcax, side->peer, TAG + 1, later->data, SMALL, NULL));
    *first.word = 1;
    channel_barrier(side);
    channel_barrier(side);
    *second.word = 1;
    channel_barrier(side); /* the deferred sends must start although this thread makes no mcax call */
    OK(await(side->done));
    OK(await(independent));
}

static void receive_in_order(struct side *side)
{
    struct buffer *buffer = buffer_of(side, &malloc_memory, SMALL, BLANK);
    OK(mcax_recv(side->mcax, side->peer, TAG + 1, buffer->data, SMALL, NULL, NULL));
    channel_barrier(side);
    EXPECT(nothing_arrives(side, TAG));
    channel_barrier(side);
    recv_pattern(side, TAG, LARGE, 1);
    recv_pattern(side, TAG, SMALL, 2);
    recv_pattern(side, TAG, SMALL, 3);
    channel_barrier(side);
}

static void receive_after_stream(struct side *side)
{
    use_primary_context();
    struct buffer *first = buffer_new(side, MEDIUM, BLANK), *second = buffer_new(side, MEDIUM, BLANK);
    mcax_completion_t *independent = new_completion(side);
    struct stall stall = stall_before_filling(side, first, INITIATOR_SEED);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_recv(side->mcax, side->peer, TAG, first->data, MEDIUM, NULL, side->done));
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, second->data, MEDIUM, NULL, independent));
    await_arrival(side, TAG);
    expect_unfinished(independent);
    *stall.word = 1;
    OK(await(side->done));
    OK(await(independent));
    EXPECT(has_pattern(first, 1) && has_pattern(second, 2));
}

static void send_two(struct side *side)
{
    send_pattern(side, TAG, MEDIUM, 1);
    send_pattern(side, TAG, MEDIUM, 2);
}

static void register_and_await_notification(struct side *side)
{
    struct published_region on_gpu = publish_new_region(side, MEDIUM, READ_WRITE);
    side->memory = &library_memory;
    struct published_region on_host = publish_new_region(side, SMALL, READ_WRITE);
    channel_barrier(side);
    EXPECT(nothing_arrives(side, TAG) && has_pattern(on_gpu.buffer, TARGET_SEED) &&
           has_pattern(on_host.buffer, TARGET_SEED));
    channel_barrier(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    EXPECT(has_pattern(on_gpu.buffer, 1) && has_pattern(on_host.buffer, 2));
}

static void put_after_stream(struct side *side)
{
    use_primary_context();
    mcax_remote_t *on_gpu = attach_published(side),
                  *on_host = attach_expecting_path(side, is_direct(side) ? "smcuda:mapped" : "tcp:messages");
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK), *small = buffer_of(side, &malloc_memory, SMALL, 2);
    struct stall stall = stall_before_filling(side, buffer, 1);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_put(on_gpu, 0, buffer->data, MEDIUM, side->done));
    OK(mcax_put(on_host, 0, small->data, SMALL, side->done));
    OK(mcax_atomic(on_host, 0, 8, MCAX_OR, 0, NULL, side->done));
    OK(mcax_notify(side->mcax, side->peer, TAG, NULL, 0, side->done));
    mcax_detach(on_gpu);
    channel_barrier(side);
    channel_barrier(side);
    *stall.word = 1;
    OK(await(side->done));
}

/* A batch and a signalled put each move half of the buffer. The batch's remote has not begun its attach. */
static void write_after_stream(struct side *side)
{
    enum { HALF = MEDIUM / 2 };
    use_primary_context();
    mcax_remote_t *later = attach_published_later(side), *attached = attach_on_any_path(side);
    struct range_set local = range_set_new(side, &(size_t){2 * HALF}, 1, ONE_KIND, BLANK, 0);
    struct stall stall = stall_before_filling(side, local.buffers[0], 1);
    const mcax_batch_t batch = {
        local.region, later, &(mcax_span_t){0, 0, HALF / 4}, 1, &(mcax_stride_t){4, HALF / 4, HALF / 4}, 1};
    OK(mcax_after_stream_of(side->done, stall.stream, local.buffers[0]->data));
    OK(mcax_write(&batch, 1, side->done));
    OK(mcax_put_signal(attached, HALF, local.buffers[0]->data + HALF, HALF, 2 * HALF, MCAX_ADD, 1, side->done));
    OK(mcax_notify(side->mcax, side->peer, TAG, NULL, 0, side->done));
    mcax_detach(later);
    EXPECT_ERROR(side, MCAX_TIMEOUT, mcax_deregister(local.region, 0));
    channel_barrier(side);
    channel_barrier(side);
    *stall.word = 1;
    OK(await(side->done));
    range_set_free(&local);
}

static void register_ranges_and_await_notification(struct side *side)
{
    struct buffer *data = buffer_new(side, MEDIUM / 2 * 2, TARGET_SEED);
    _Atomic uint64_t signal = 0;
    const mcax_range_t ranges[] = {{data->data, 1000}, {data->data + 1000, data->size - 1000}, {(void *)&signal, 8}};
    mcax_region_t *region = NULL;
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), READ_WRITE, &region));
    channel_send_text(side, mcax_region_key(region));
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    EXPECT(nothing_arrives(side, TAG) && has_pattern(data, TARGET_SEED) && signal == 0);
    channel_barrier(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    EXPECT(has_pattern(data, 1) && signal == 1);
    OK(mcax_deregister(region, patience_ms()));
}

/* What happens to the deferred operations while their stream is still stalled. */
enum { CANCELLED, ABORTED, REVOKED, LOST, CLOSED };

static void abort_deferred_operations(struct side *side)
{
    use_primary_context();
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    mcax_region_t *local = NULL;
    OK(mcax_register(side->mcax, buffer->data, MEDIUM, MCAX_READ, &local));
    struct stall stall = stall_before_filling(side, buffer, 1);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_put(remote, 0, buffer->data, MEDIUM, side->done));
    OK(mcax_write(&(mcax_batch_t){local, remote, &(mcax_span_t){0, 0, 8}, 1, &(mcax_stride_t){9, 16, 16}, 1}, 1,
                  side->done));
    if (this_case->variant != REVOKED) {
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, side->done));
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL, side->done));
    }
    if (this_case->variant == CLOSED)
        close_context(side);
    if (this_case->variant == CANCELLED || this_case->variant == ABORTED) {
        OK(this_case->variant == CANCELLED ? mcax_cancel(side->done) : mcax_abort(side->done));
        EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
        OK(mcax_deregister(local, 0));
    }
    channel_barrier(side);
    channel_barrier(side);
    if (this_case->variant == LOST) {
        kill_peer(side);
        await_loss(side);
    }
    *stall.word = 1;
    if (this_case->variant == REVOKED || this_case->variant == LOST)
        EXPECT_STATUS(this_case->variant == LOST ? MCAX_PEER_LOST : MCAX_REVOKED, await(side->done));
    CU(cuStreamSynchronize, stall.stream);
}

static void expect_region_unchanged(struct side *side)
{
    struct published_region published = publish_new_region(side, MEDIUM, READ_WRITE);
    channel_barrier(side);
    if (this_case->variant == REVOKED)
        OK(mcax_deregister(published.region, patience_ms()));
    EXPECT(has_pattern(published.buffer, TARGET_SEED) && nothing_arrives(side, TAG));
    channel_barrier(side);
}

/* cuMemcpyHtoD from pageable memory can return before its bytes are on the device, so the send must wait for it. */
static void send_after_legacy_stream(struct side *side)
{
    EXPECT_ERROR(side, MCAX_INVALID, mcax_after_stream(side->done, NULL));
    EXPECT_STATUS(MCAX_INVALID, await(side->done));
    use_primary_context();
    for (uint64_t seed = 1; seed <= 2; seed++) {
        struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
        CU(cuMemcpyHtoD, address_of(buffer->data), buffer_of(side, &malloc_memory, MEDIUM, seed)->data, MEDIUM);
        OK(mcax_after_stream(side->done, NULL));
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, side->done));
    }
    OK(await(side->done));
}

static void receive_two(struct side *side)
{
    recv_pattern(side, TAG, MEDIUM, 1);
    recv_pattern(side, TAG, MEDIUM, 2);
}

static void send_after_failed_stream(struct side *side)
{
    require_mock();
    use_primary_context();
    mock_fail("cuEventQuery", 1, CUDA_ERROR_ILLEGAL_ADDRESS);
    OK(mcax_after_stream(side->done, NULL));
    EXPECT_SOON(mock_count("faults") == 1);
    sleep_ms(MOMENT_MS);
    OK(mcax_send(side->mcax, side->peer, TAG, "too early", 9, side->done));
    EXPECT_STATUS(MCAX_SYSTEM, await(side->done));
    start_send(side, TAG, MEDIUM, 1);
    start_send(side, TAG, MEDIUM, 2);
    OK(await(side->done));
}

/*
 * The copy to each buffer is left queued on the second GPU's legacy stream, while this thread has the first GPU's
 * context current, and then none. A send that waited for any other stream would carry the buffer's old bytes.
 */
static void send_after_other_gpus_default_stream(struct side *side)
{
    int gpus = 0;
    CUcontext first = use_primary_context(), second = NULL, current = NULL;
    CU(cuDeviceGetCount, &gpus);
    if (gpus < 2)
        skip_case("it needs two GPUs");
    CU(cuDevicePrimaryCtxRetain, &second, 1);
    for (uint64_t seed = 1; seed <= 2; seed++) {
        CU(cuCtxSetCurrent, second);
        struct buffer *buffer = buffer_of(side, &device_memory, MEDIUM, BLANK);
        CU(cuMemcpyHtoD, address_of(buffer->data), buffer_of(side, &malloc_memory, MEDIUM, seed)->data, MEDIUM);
        CU(cuCtxSetCurrent, seed == 1 ? first : NULL);
        OK(mcax_after_stream_of(side->done, seed == 1 ? NULL : CU_STREAM_LEGACY, buffer->data + MEDIUM - 1));
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, side->done));
        OK(await(side->done));
        CU(cuCtxGetCurrent, &current);
        EXPECT(current == (seed == 1 ? first : NULL));
    }
}

static void send_after_stream_of_buffer(struct side *side)
{
    use_primary_context();
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    struct stall stall = stall_before_filling(side, buffer, 1);
    CU(cuCtxSetCurrent, NULL);
    OK(mcax_after_stream_of(side->done, stall.stream, buffer->data));
    OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, side->done));
    expect_unfinished(side->done);
    *stall.word = 1;
    OK(await(side->done));
    send_pattern(side, TAG, MEDIUM, 2);
}

static void expect_refusal(struct side *side, mcax_status_t expected, mcax_status_t started, const char *reason)
{
    EXPECT_STATUS(expected, started);
    EXPECT(strstr(mcax_last_error(), reason));
    EXPECT_STATUS(expected, await(side->done));
}

static void name_captured_stream(struct side *side)
{
    use_primary_context();
    const char *memory = buffer_new(side, SMALL, BLANK)->data;
    CUstream stream = NULL;
    CU(cuStreamCreate, &stream, CU_STREAM_DEFAULT);
    CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    expect_refusal(side, MCAX_INVALID, mcax_after_stream(side->done, stream), "CUDA graph");
    expect_refusal(side, MCAX_INVALID, mcax_after_stream_of(side->done, stream, memory), "CUDA graph");
    expect_refusal(side, MCAX_INVALID, mcax_after_stream_of(side->done, NULL, memory), "CUDA graph");
    CU(cuStreamEndCapture, stream, &(CUgraph){NULL});
    OK(mcax_after_stream_of(side->done, stream, memory));
    OK(await(side->done));
}

/* The program ignores the refusal, and checks only mcax_wait. */
static void post_after_refused_stream(struct side *side)
{
    use_primary_context();
    mcax_remote_t *remote = attach_published(side);
    struct buffer *on_gpu = buffer_new(side, MEDIUM, 1), *on_host = buffer_of(side, &malloc_memory, SMALL, 1);
    CUstream stream = NULL;
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    EXPECT_STATUS(MCAX_INVALID, mcax_after_stream(side->done, stream));
    CU(cuStreamEndCapture, stream, &(CUgraph){NULL});
    OK(mcax_put(remote, 0, on_gpu->data, MEDIUM, side->done));
    OK(mcax_put(remote, 0, on_host->data, 8, side->done));
    OK(mcax_send(side->mcax, side->peer, TAG, on_host->data, SMALL, side->done));
    EXPECT_STATUS(MCAX_INVALID, await(side->done));
    EXPECT(strstr(mcax_last_error(), "CUDA graph"));
    OK(mcax_get(remote, 0, on_gpu->data, MEDIUM, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(on_gpu, TARGET_SEED));

    struct side without = *side;
    open_context(&without, "accelerator=^cuda");
    OK(mcax_connect(without.mcax, mcax_address(side->mcax), &without.peer, NULL));
    EXPECT_STATUS(MCAX_UNSUPPORTED, mcax_after_stream(without.done, stream));
    OK(mcax_send(without.mcax, without.peer, TAG, on_host->data, SMALL, without.done));
    EXPECT_STATUS(MCAX_UNSUPPORTED, await(without.done));
    OK(mcax_send(without.mcax, without.peer, TAG, NULL, 0, NULL));
    mcax_message_t first;
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, on_host->data, SMALL, &first, NULL));
    EXPECT_EQUAL(0, first.size);
    close_context(&without);
    channel_barrier(side);
    channel_barrier(side);
}

/* Every first use falls within the capture: streams, imports, staging buffers, pins and the gather kernel. */
static void transfer_during_capture(struct side *side)
{
    enum { SPANS = 16 };
    use_primary_context();
    struct buffer *on_gpu = buffer_new(side, MEDIUM, 1), *block = buffer_of(side, &library_memory, MEDIUM, BLANK);
    struct buffer *pageable = buffer_of(side, &malloc_memory, MEDIUM, BLANK);
    mcax_span_t spans[SPANS];
    for (size_t i = 0; i < SPANS; i++)
        spans[i] = (mcax_span_t){i * KIB, i * KIB, 100};
    CUstream captured = NULL, other = NULL;
    CU(cuStreamCreate, &captured, CU_STREAM_DEFAULT);
    CU(cuStreamCreate, &other, CU_STREAM_NON_BLOCKING);

    CU(cuStreamBeginCapture, captured, CU_STREAM_CAPTURE_MODE_GLOBAL);
    mcax_remote_t *remote = attach_published(side);
    OK(mcax_after_stream(side->done, other));
    OK(mcax_putv(remote, on_gpu->data, spans, SPANS, side->done));
    OK(mcax_put(remote, 0, on_gpu->data, MEDIUM, side->done));
    OK(mcax_send(side->mcax, side->peer, TAG, on_gpu->data, SMALL, side->done));
    OK(mcax_notify(side->mcax, side->peer, TAG, on_gpu->data, SMALL, side->done));
    OK(await(side->done));
    OK(mcax_get(remote, 0, block->data, MEDIUM, NULL));
    OK(mcax_get(remote, 0, pageable->data, MEDIUM, NULL));
    EXPECT(has_pattern(block, 1) && has_pattern(pageable, 1));
    buffer_free(block);
    close_context(side);
    CU(cuStreamEndCapture, captured, &(CUgraph){NULL});
}

static void check_kinds_of_memory(struct side *side)
{
    use_primary_context();
    const struct memory_kind *const on_gpu[] = {&device_memory, &managed_memory, &pooled_memory, &vmm_memory};
    for (size_t i = 0; i < COUNT_OF(on_gpu); i++)
        OK(mcax_check_gpu_memory(side->mcax, buffer_of(side, on_gpu[i], SMALL, BLANK)->data));

    const char *host = buffer_of(side, &pinned_memory, SMALL, BLANK)->data;
    EXPECT_ERROR(side, MCAX_UNSUPPORTED, mcax_check_gpu_memory(side->mcax, host));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_check_gpu_memory(side->mcax, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_check_gpu_memory(NULL, host));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_after_stream_of(NULL, NULL, host));
    expect_refusal(side, MCAX_UNSUPPORTED, mcax_after_stream_of(side->done, NULL, host), "does not recognise");
    expect_refusal(side, MCAX_INVALID, mcax_after_stream_of(side->done, NULL, NULL), "gpu_memory");

    const char *memory = buffer_new(side, SMALL, BLANK)->data;
    struct side without = *side;
    open_context(&without, "accelerator=^cuda");
    EXPECT_ERROR(&without, MCAX_UNSUPPORTED, mcax_check_gpu_memory(without.mcax, memory));
    expect_refusal(&without, MCAX_UNSUPPORTED, mcax_after_stream_of(without.done, NULL, memory), "cuda is unused");
    close_context(&without);
}

const struct test_case stream_cases[] = {
    {"sends_wait_for_every_stream",
     "Deferred sends wait for all their streams, start unaided, stay in order, and do not delay other tags.",
     send_after_two_streams, receive_in_order},
    {"receives_wait_for_stream",
     "A deferred receive writes after the stream's work, and keeps its place in the matching order.",
     receive_after_stream, send_two},
    {"puts_wait_for_stream", "Puts from any kind of memory, atomics and notifications wait for the stream.",
     put_after_stream, register_and_await_notification},
    {"batches_wait_for_stream", "A batch and a signalled put carry the bytes that the stream has yet to write.",
     write_after_stream, register_ranges_and_await_notification},
    {"deferred_work_can_be_aborted", "mcax_abort ends deferred operations without waiting for the stream.",
     abort_deferred_operations, expect_region_unchanged, .variant = ABORTED, .settings = {"wait_on_gpu=false"}},
    {"deferred_work_can_be_cancelled", "mcax_cancel cancels deferred operations without waiting for the stream.",
     abort_deferred_operations, expect_region_unchanged, .variant = CANCELLED, .settings = {"wait_on_gpu=false"}},
    {"deferred_work_does_not_block_revocation",
     "Deregistration does not wait for a deferred put, which fails with MCAX_REVOKED.", abort_deferred_operations,
     expect_region_unchanged, .variant = REVOKED, .settings = {"wait_on_gpu=false"}},
    {"deferred_work_fails_when_peer_is_lost", "Deferred operations fail with MCAX_PEER_LOST when their peer dies.",
     abort_deferred_operations, expect_region_unchanged, .variant = LOST},
    {"deferred_work_does_not_block_close", "mcax_close does not wait for the stream.", abort_deferred_operations,
     expect_region_unchanged, .variant = CLOSED, .settings = {"wait_on_gpu=false"}},
    {"failed_stream_fails_later_operations",
     "After a stream fails, no operation starts on its completion until mcax_wait has returned the error.",
     send_after_failed_stream, receive_two},
    {"null_is_the_legacy_stream", "A NULL stream orders a send after cuMemcpyHtoD, and needs a current context.",
     send_after_legacy_stream, receive_two},
    {"default_stream_is_that_of_the_memory",
     "mcax_after_stream_of finds the default stream of the memory's GPU, with another context current or none.",
     send_after_other_gpus_default_stream, receive_two},
    {"named_stream_needs_no_current_context", "mcax_after_stream_of waits for a stream from a thread with no context.",
     send_after_stream_of_buffer, receive_two},
    {"captured_stream_is_refused", "A stream under graph capture is refused, and its capture stays valid.",
     name_captured_stream, stand_by},
    {"refused_stream_stops_later_operations", "After a refusal, nothing begins on the completion until mcax_wait.",
     post_after_refused_stream, expect_region_unchanged},
    {"transfers_leave_a_capture_valid", "Nothing from the attach to mcax_close invalidates the capture of a graph.",
     transfer_during_capture, own_region},
    {"unclaimed_memory_is_refused", "Memory that no accelerator recognises is refused with the reason.",
     check_kinds_of_memory, stand_by},
    {0},
};
