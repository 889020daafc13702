/* mcax_after_stream. */
#include "gpu.h"

/* A stream whose work waits until the case lets it go. */
struct stall {
    CUstream stream;
    _Atomic uint32_t *word;
};

/* Once it is let go, it overwrites `buffer` with the pattern of `seed`. */
static struct stall stall_before_filling(struct side *side, struct buffer *buffer, uint64_t seed)
{
    struct stall stall = {.word = pinned_memory.allocate(NULL, sizeof *stall.word)};
    struct buffer *source = buffer_of(side, &pinned_memory, buffer->size, seed);
    *stall.word = 0;
    CU(cuStreamCreate, &stall.stream, CU_STREAM_NON_BLOCKING);
    CU(cuStreamWaitValue32, stall.stream, address_of((void *)stall.word), 1, CU_STREAM_WAIT_VALUE_GEQ);
    CU(cuMemcpyAsync, address_of(buffer->data), address_of(source->data), buffer->size, stall.stream);
    return stall;
}

static void expect_unfinished(mcax_completion_t *done)
{
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(done, MOMENT_MS));
}

static void send_after_two_streams(struct side *side)
{
    enter_primary();
    struct buffer *large = buffer_new(side, LARGE, BLANK), *small = buffer_of(side, &pinned_memory, SMALL, BLANK);
    struct buffer *later = buffer_of(side, &heap_memory, SMALL, 3);
    mcax_completion_t *ungated = new_completion(side);
    struct stall first = stall_before_filling(side, large, 1), second = stall_before_filling(side, small, 2);
    OK(mcax_after_stream(side->done, first.stream));
    OK(mcax_after_stream(side->done, second.stream));
    OK(mcax_send(side->mcax, side->peer, TAG, large->data, LARGE, side->done));
    OK(mcax_send(side->mcax, side->peer, TAG, small->data, SMALL, side->done));
    OK(mcax_send(side->mcax, side->peer, TAG, later->data, SMALL, ungated));
    OK(mcax_send(side->mcax, side->peer, TAG + 1, later->data, SMALL, NULL));
    *first.word = 1;
    meet(side);
    meet(side);
    *second.word = 1;
    meet(side); /* with no call in between */
    OK(await(side->done));
    OK(await(ungated));
}

static void receive_in_order(struct side *side)
{
    struct buffer *buffer = buffer_of(side, &heap_memory, SMALL, BLANK);
    OK(mcax_recv(side->mcax, side->peer, TAG + 1, buffer->data, SMALL, NULL, NULL));
    meet(side);
    EXPECT(nothing_arrives(side, TAG));
    meet(side);
    recv_pattern(side, TAG, LARGE, 1);
    recv_pattern(side, TAG, SMALL, 2);
    recv_pattern(side, TAG, SMALL, 3);
    meet(side);
}

static void receive_after_stream(struct side *side)
{
    enter_primary();
    struct buffer *first = buffer_new(side, MEDIUM, BLANK), *second = buffer_new(side, MEDIUM, BLANK);
    mcax_completion_t *ungated = new_completion(side);
    struct stall stall = stall_before_filling(side, first, HOLDERS);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_recv(side->mcax, side->peer, TAG, first->data, MEDIUM, NULL, side->done));
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, second->data, MEDIUM, NULL, ungated));
    await_arrival(side, TAG);
    expect_unfinished(ungated);
    *stall.word = 1;
    OK(await(side->done));
    OK(await(ungated));
    EXPECT(holds(first, 1) && holds(second, 2));
}

static void send_two(struct side *side)
{
    send_pattern(side, TAG, MEDIUM, 1);
    send_pattern(side, TAG, MEDIUM, 2);
}

static void own_and_await_notification(struct side *side)
{
    struct offer on_gpu = offer_region(side, MEDIUM, READ_WRITE);
    side->memory = &library_memory;
    struct offer on_host = offer_region(side, SMALL, READ_WRITE);
    meet(side);
    EXPECT(nothing_arrives(side, TAG) && holds(on_gpu.buffer, OWNERS) && holds(on_host.buffer, OWNERS));
    meet(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    EXPECT(holds(on_gpu.buffer, 1) && holds(on_host.buffer, 2));
}

static void put_after_stream(struct side *side)
{
    enter_primary();
    mcax_remote_t *on_gpu = attach_offer(side), *on_host = attach_by(side, "smcuda:mapped");
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK), *small = buffer_of(side, &heap_memory, SMALL, 2);
    struct stall stall = stall_before_filling(side, buffer, 1);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_put(on_gpu, 0, buffer->data, MEDIUM, side->done));
    OK(mcax_put(on_host, 0, small->data, SMALL, side->done));
    OK(mcax_atomic(on_host, 0, 8, MCAX_OR, 0, NULL, side->done));
    OK(mcax_notify(side->mcax, side->peer, TAG, NULL, 0, side->done));
    mcax_detach(on_gpu);
    meet(side);
    meet(side);
    *stall.word = 1;
    OK(await(side->done));
}

enum { CANCELLED, REVOKED, LOST, CLOSED };

static void end_while_held(struct side *side)
{
    enter_primary();
    mcax_remote_t *remote = attach_offer(side);
    struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
    struct stall stall = stall_before_filling(side, buffer, 1);
    OK(mcax_after_stream(side->done, stall.stream));
    OK(mcax_put(remote, 0, buffer->data, MEDIUM, side->done));
    if (this_case->variant != REVOKED) {
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, MEDIUM, side->done));
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, MEDIUM, NULL, side->done));
    }
    if (this_case->variant == CLOSED)
        close_context(side);
    if (this_case->variant == CANCELLED) {
        OK(mcax_cancel(side->done));
        EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    }
    meet(side);
    meet(side);
    if (this_case->variant == LOST) {
        kill_peer(side);
        await_loss(side);
    }
    *stall.word = 1;
    if (this_case->variant == REVOKED || this_case->variant == LOST)
        EXPECT_STATUS(this_case->variant == LOST ? MCAX_PEER_LOST : MCAX_REVOKED, await(side->done));
    CU(cuStreamSynchronize, stall.stream);
}

static void own_untouched(struct side *side)
{
    struct offer offer = offer_region(side, MEDIUM, READ_WRITE);
    meet(side);
    if (this_case->variant == REVOKED)
        OK(mcax_deregister(offer.region, patience_ms()));
    EXPECT(holds(offer.buffer, OWNERS) && nothing_arrives(side, TAG));
    meet(side);
}

/* ucx#4188: a blocking copy from pageable memory returns before its bytes are in place. */
static void send_after_legacy_stream(struct side *side)
{
    EXPECT_REFUSAL(side, MCAX_INVALID, mcax_after_stream(side->done, NULL));
    EXPECT_STATUS(MCAX_INVALID, await(side->done));
    enter_primary();
    for (uint64_t seed = 1; seed <= 2; seed++) {
        struct buffer *buffer = buffer_new(side, MEDIUM, BLANK);
        CU(cuMemcpyHtoD, address_of(buffer->data), buffer_of(side, &heap_memory, MEDIUM, seed)->data, MEDIUM);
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
    need_double();
    enter_primary();
    double_fail("cuEventQuery", 1, CUDA_ERROR_ILLEGAL_ADDRESS);
    OK(mcax_after_stream(side->done, NULL));
    EXPECT_SOON(double_count("faults") == 1);
    sleep_ms(MOMENT_MS);
    OK(mcax_send(side->mcax, side->peer, TAG, "too early", 9, side->done));
    EXPECT_STATUS(MCAX_SYSTEM, await(side->done));
    start_send(side, TAG, MEDIUM, 1);
    start_send(side, TAG, MEDIUM, 2);
    OK(await(side->done));
}

const struct behaviour stream_cases[] = {
    {"sends_wait_for_every_stream", "Calls add up, need no further call, keep a tag's order and hold up no other.",
     send_after_two_streams, receive_in_order},
    {"receives_wait_for_stream", "A receive writes only after the stream has, and keeps its place.",
     receive_after_stream, send_two},
    {"puts_wait_for_stream", "So do puts of any memory, atomics and notifications.", put_after_stream,
     own_and_await_notification},
    {"held_work_can_be_cancelled", "mcax_cancel withdraws it without waiting for the stream.", end_while_held,
     own_untouched, .variant = CANCELLED},
    {"held_work_holds_up_no_revocation", "It fails with MCAX_REVOKED.", end_while_held, own_untouched,
     .variant = REVOKED},
    {"held_work_ends_with_its_peer", "It fails with MCAX_PEER_LOST.", end_while_held, own_untouched, .variant = LOST},
    {"held_work_holds_up_no_close", "mcax_close does not wait for the stream.", end_while_held, own_untouched,
     .variant = CLOSED},
    {"failed_stream_holds_for_good", "Nothing begins after it, until the result is taken.", send_after_failed_stream,
     receive_two},
    {"null_is_the_legacy_stream", "NULL orders a send after cuMemcpyHtoD, and needs a current context.",
     send_after_legacy_stream, receive_two},
    {0},
};
