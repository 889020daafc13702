/*
 * Implements traffic.h. An initiator writes the patterns EVEN and ODD in turn, and reads each back. So whenever a
 * transfer is cut short, each byte of a region must be of one of the two. REUSED is what a buffer gets as soon as its
 * operation has failed, and it must never show up at the peer.
 */
#include "traffic.h"

enum { TAG = 1, EVEN = 2000000000, ODD, REUSED };
#define SIZE (2 * MIB)

struct traffic_counts traffic_counts;

/* `target` is the memory that the peer's flow of the same kind writes. Messages use only `source` or `sink`. */
static struct flow_state {
    struct buffer *source, *sink, *target;
    mcax_region_t *source_region, *sink_region, *target_region;
    mcax_remote_t *remote;
} flows[FLOWS];

static struct threads threads;

/* Waits for the operation whose call returned `started`, and returns whether it succeeded. */
static bool succeeds(struct side *side, mcax_status_t started)
{
    /* The main thread gives up first, since it can say which fault has led to the hang. */
    const bool is_ok = EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, mcax_wait(side->done, 2 * patience_ms())) == MCAX_OK;
    EXPECT(started == MCAX_OK || !is_ok);
    traffic_counts.completed[side->thread] += is_ok;
    traffic_counts.interrupted[side->thread] += !is_ok && started == MCAX_OK;
    return is_ok;
}

static size_t message_size(uint64_t number)
{
    return number % 4 == 1 ? SIZE - number % 1000 : mixed_size(number);
}

static bool send_message(struct side *side, struct flow_state *flow, uint64_t number)
{
    fill_part(flow->source, 0, message_size(number), number);
    return succeeds(side, mcax_send(side->mcax, side->peer, TAG, flow->source->data, message_size(number), side->done));
}

static bool receive_message(struct side *side, struct flow_state *flow, uint64_t number)
{
    mcax_message_t message = {0};
    if (!succeeds(side, mcax_recv(side->mcax, side->peer, TAG, flow->sink->data, SIZE, &message, side->done)))
        return false;
    EXPECT_EQUAL(message_size(number), message.size);
    EXPECT(part_has_pattern(flow->sink, 0, message.size, number, 0));
    return true;
}

/* Moves the even blocks and then the odd ones, so that none merge. The blocks are small and large in turn. */
static mcax_status_t start_batches(struct side *side, struct flow_state *flow, bool is_write, uint64_t number)
{
    const uint64_t block = number / 2 % 2 ? 256 : 32 * KIB;
    const mcax_stride_t stride = {SIZE / block / 2, 2 * block, 2 * block};
    mcax_region_t *local = is_write ? flow->source_region : flow->sink_region;
    const mcax_batch_t batches[] = {{local, flow->remote, &(mcax_span_t){0, 0, block}, 1, &stride, 1},
                                    {local, flow->remote, &(mcax_span_t){block, block, block}, 1, &stride, 1}};
    return (is_write ? mcax_write : mcax_read)(batches, COUNT_OF(batches), side->done);
}

static bool write_and_read_back(struct side *side, struct flow_state *flow, uint64_t number)
{
    const bool is_batched = side->thread == BATCHES;
    const uint64_t seed = number % 2 ? ODD : EVEN;
    fill(flow->source, seed);
    fill(flow->sink, BLANK);
    if (!succeeds(side, is_batched ? start_batches(side, flow, true, number)
                                   : mcax_put(flow->remote, 0, flow->source->data, SIZE, side->done)))
        return false;
    bool is_ok = succeeds(side, is_batched ? start_batches(side, flow, false, number)
                                           : mcax_get(flow->remote, 0, flow->sink->data, SIZE, side->done));
    EXPECT(has_either_pattern(flow->sink, seed, is_ok ? seed : BLANK));
    return is_ok;
}

static void run_flow(struct side *side)
{
    struct flow_state *flow = &flows[side->thread];
    __typeof__(send_message) *step = side->thread == SENDS      ? send_message
                                     : side->thread == RECEIVES ? receive_message
                                                                : write_and_read_back;
    for (uint64_t number = 0; step(side, flow, number);)
        number++;
    fill(flow->source, REUSED);
    fill(flow->sink, REUSED);
    OK(mcax_completion_destroy(side->done));
}

static void attach_targets(struct side *side)
{
    for (struct flow_state *flow = &flows[PUTS_AND_GETS]; flow < flows + FLOWS; flow++) {
        flow->remote = attach_published(side);
        side->peer = mcax_remote_owner(flow->remote);
    }
}

static void publish_targets(struct side *side)
{
    for (struct flow_state *flow = &flows[PUTS_AND_GETS]; flow < flows + FLOWS; flow++) {
        fill(flow->target, ODD);
        flow->target_region = publish_region(side, flow->target->data, SIZE, READ_WRITE);
        OK(mcax_register_ranges(side->mcax, &(mcax_range_t){flow->source->data, SIZE}, 1, 0, &flow->source_region));
        OK(mcax_register_ranges(side->mcax, &(mcax_range_t){flow->sink->data, SIZE}, 1, 0, &flow->sink_region));
    }
}

void traffic_connect(struct side *side, bool is_dialling)
{
    for (struct flow_state *flow = flows; flow < flows + FLOWS && !flow->source; flow++) {
        flow->source = buffer_new(side, SIZE, REUSED);
        flow->sink = buffer_new(side, SIZE, REUSED);
        flow->target = buffer_new(side, SIZE, REUSED);
    }
    (is_dialling ? attach_targets : publish_targets)(side);
    channel_barrier(side);
    (is_dialling ? publish_targets : attach_targets)(side);
    channel_barrier(side);
}

void traffic_start(struct side *side)
{
    channel_barrier(side);
    start_threads(&threads, side, FLOWS, run_flow);
}

/* The first operation of a flow to be counted may have been over before the call, so this waits for two. */
void expect_every_flow_to_advance(void)
{
    uint64_t before[FLOWS];
    for (enum flow flow = 0; flow < FLOWS; flow++)
        before[flow] = traffic_counts.completed[flow];
    for (enum flow flow = 0; flow < FLOWS; flow++)
        EXPECT_SOON(traffic_counts.completed[flow] >= before[flow] + 2);
}

void traffic_finish(struct side *side)
{
    await_loss(side);
    join_threads(&threads);
    for (struct flow_state *flow = &flows[PUTS_AND_GETS]; flow < flows + FLOWS; flow++) {
        mcax_detach(flow->remote);
        OK(mcax_deregister(flow->source_region, patience_ms()));
        OK(mcax_deregister(flow->sink_region, patience_ms()));
        OK(mcax_deregister(flow->target_region, patience_ms()));
        EXPECT(has_either_pattern(flow->target, EVEN, ODD));
        fill(flow->target, REUSED);
    }
}

bool traffic_buffers_are_untouched(void)
{
    for (const struct flow_state *flow = &flows[RECEIVES]; flow < flows + FLOWS; flow++)
        if (!has_pattern(flow->sink, REUSED) || !has_pattern(flow->target, REUSED))
            return false;
    return true;
}
