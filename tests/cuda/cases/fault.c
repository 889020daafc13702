/*
 * Fault injection on the mock driver. Each round opens a context, transfers messages and region data, and closes the
 * context. In round N, one process's Nth driver call after connecting fails. The rounds end when no call is left to
 * fail.
 */
#include "gpu.h"

enum { SIZE = 700 << 10, SPANS = 50 }; /* SIZE is larger than one staging chunk */
/*
 * Bits of a case's variant: which process gets the faults, whether CUDA IPC is switched off, and whether the round
 * moves batches between regions of several ranges, in place of all else.
 */
enum { IN_INITIATOR = 0, IN_TARGET = 1, STAGED = 2, BATCHED = 4 };

/* 0 and 1 are a small and a large message. 2 is the region, and the source of the put. 3 receives the get. */
static struct buffer *buffers[4];

static void expect_success_or_clean_error(mcax_status_t status)
{
    EXPECT(status == MCAX_OK || strchr(mcax_last_error(), ' '));
    EXPECT(status != MCAX_TIMEOUT && status != MCAX_PEER_LOST);
}

/*
 * Returns whether this side received the whole message. The sender always follows with an empty message, so that the
 * receive completes even if the first send failed before it left.
 */
static bool transfer_message(struct side *side, bool is_sender, struct buffer *buffer)
{
    if (is_sender) {
        expect_success_or_clean_error(mcax_after_stream(side->done, NULL));
        mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, side->done);
        mcax_status_t status = await(side->done);
        expect_success_or_clean_error(status);
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
        return false;
    }
    mcax_message_t message = {.size = 1};
    mcax_status_t status = mcax_recv(side->mcax, side->peer, TAG, buffer->data, buffer->size, &message, NULL);
    bool is_whole = status == MCAX_OK && message.size == buffer->size;
    expect_success_or_clean_error(status);
    while (message.size != 0)
        EXPECT_EITHER(MCAX_OK, MCAX_TRUNCATED, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, &message, NULL));
    return is_whole;
}

/* Returns NULL if the registration fails. */
static mcax_region_t *try_register(struct side *side, const struct buffer *buffer, size_t first_size)
{
    mcax_region_t *region = NULL;
    const mcax_range_t ranges[] = {{buffer->data, first_size}, {buffer->data + first_size, SIZE - first_size}};
    expect_success_or_clean_error(this_case->variant & BATCHED
                                      ? mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), READ_WRITE, &region)
                                      : mcax_register(side->mcax, buffer->data, SIZE, READ_WRITE, &region));
    return region;
}

static mcax_status_t try_batch(struct side *side, bool is_write, mcax_remote_t *remote, const struct buffer *buffer)
{
    const mcax_span_t span = {0, 0, SIZE / SPANS};
    const mcax_batch_t batch = {try_register(side, buffer, SIZE / 3),          remote, &span, 1,
                                &(mcax_stride_t){SPANS, span.size, span.size}, 1};
    if (!batch.local)
        return MCAX_SYSTEM;
    mcax_status_t status = (is_write ? mcax_write : mcax_read)(&batch, 1, NULL);
    OK(mcax_deregister(batch.local, 0));
    return status;
}

static void run_target(struct side *side, bool has_arrived[])
{
    mcax_region_t *region = try_register(side, buffers[2], SIZE / 2 + 1);
    channel_send_text(side, region ? mcax_region_key(region) : "");
    has_arrived[2] = channel_recv(side);
    if (region)
        OK(mcax_deregister(region, patience_ms()));
}

static void run_initiator(struct side *side, bool has_arrived[])
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    mcax_span_t spans[SPANS];
    for (uint64_t i = 0; i < SPANS; i++)
        spans[SPANS - 1 - i] = (mcax_span_t){i * (SIZE / SPANS), i * (SIZE / SPANS), SIZE / SPANS};
    channel_recv_text(side, key);
    mcax_status_t got = MCAX_INVALID, put = MCAX_INVALID;
    if (*key) {
        bool is_batched = this_case->variant & BATCHED;
        OK(mcax_attach(side->mcax, key, &remote, NULL));
        got = is_batched ? try_batch(side, false, remote, buffers[3])
                         : mcax_getv(remote, buffers[3]->data, spans, SPANS, NULL);
        put =
            is_batched ? try_batch(side, true, remote, buffers[2]) : mcax_put(remote, 0, buffers[2]->data, SIZE, NULL);
        expect_success_or_clean_error(got);
        expect_success_or_clean_error(put);
    }
    has_arrived[3] = got == MCAX_OK;
    channel_send(side, put == MCAX_OK);
}

/*
 * Returns whether the fault was injected in either process. The lead is the sender and the initiator; its peer is the
 * receiver and the target.
 */
static bool run_round(struct side *side, uint64_t nth)
{
    bool is_initiator = is_lead(side), has_arrived[COUNT_OF(buffers)] = {false};
    bool is_faulty = is_initiator == ((this_case->variant & IN_TARGET) == IN_INITIATOR);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        fill(buffers[i], is_initiator ? (i < 3 ? INITIATOR_SEED : BLANK) : TARGET_SEED);
    uint64_t objects = mock_count("objects"), faults = mock_count("faults");
    open_context(side, this_case->variant & STAGED ? "btl_smcuda_use_cuda_ipc=false" : NULL);
    connect_sides(side);

    mock_fail(NULL, is_faulty ? nth : 0, CUDA_ERROR_UNKNOWN);
    const size_t first = this_case->variant & BATCHED ? 2 : 0; /* the first buffer that the round uses */
    for (size_t i = first; i < 2; i++)
        has_arrived[i] = transfer_message(side, is_initiator, buffers[i]);
    (is_initiator ? run_initiator : run_target)(side, has_arrived);
    channel_barrier(side);
    close_context(side);
    mock_fail(NULL, 0, CUDA_SUCCESS);

    channel_send(side, mock_count("faults") > faults);
    bool was_injected = channel_recv(side) || mock_count("faults") > faults;
    for (size_t i = first; i < COUNT_OF(buffers); i++) {
        EXPECT(!has_arrived[i] || has_pattern(buffers[i], is_initiator ? TARGET_SEED : INITIATOR_SEED));
        EXPECT(has_arrived[i] || was_injected || is_initiator == (i < 3));
    }
    EXPECT_EQUAL(objects, mock_count("objects"));
    return was_injected;
}

static void fail_each_call(struct side *side)
{
    require_mock();
    CUcontext context = use_primary_context();
    if (is_lead(side))
        *side = start_peer(side, 0);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffers[i] = buffer_of(side, &device_memory, i == 0 ? SMALL : SIZE, BLANK);

    /* Staging runs over smcuda and over tcp. Outside a full run, one takes the odd calls and the other the even. */
    const bool takes_turns = (this_case->variant & STAGED) && !is_full_run();
    const uint64_t step = (takes_turns ? 2 : 1) * thinning();
    uint64_t nth = takes_turns && strcmp(this_configuration->transport, "tcp") != 0 ? UINT64_MAX : 0;
    do {
        nth += step;
        set_failure_note("call %d", (int)nth);
        CUcontext current = NULL;
        CU(cuCtxGetCurrent, &current);
        EXPECT(current == context);
    } while (run_round(side, nth));
    EXPECT(nth > (this_case->variant & BATCHED ? 20 : 50));
}

#define FAULTS(name, variant)                                                                                  \
    {                                                                                                          \
        "driver_fails_in_" name, "Any failed driver call leads to an error or a fallback, and leaks nothing.", \
            fail_each_call, fail_each_call, BARE, variant                                                      \
    }

const struct test_case fault_cases[] = {
    FAULTS("initiator", IN_INITIATOR),
    FAULTS("target", IN_TARGET),
    FAULTS("batch_initiator", BATCHED | IN_INITIATOR),
    FAULTS("batch_target", BATCHED | IN_TARGET),
    {0},
};

const struct test_case staging_fault_cases[] = {
    FAULTS("staging_initiator", STAGED | IN_INITIATOR),
    FAULTS("staging_target", STAGED | IN_TARGET),
    FAULTS("staging_batch_initiator", BATCHED | STAGED | IN_INITIATOR),
    FAULTS("staging_batch_target", BATCHED | STAGED | IN_TARGET),
    {0},
};
