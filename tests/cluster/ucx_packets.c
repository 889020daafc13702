/* Tests of how the ucx btl sends packets. They run on loopback. */
#include "cluster.h"

#define UCX(side, name) counter_of(side, "btl_ucx_" name)

/* The target is stopped while the put starts, so the socket fills and the later packets have to be retried. */
static void put_into_full_socket(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, mcax_remote_size(remote), INITIATOR_SEED);
    stop_peer(side);
    OK(mcax_put(remote, 0, buffer->data, buffer->size, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 200));
    resume_peer(side);
    OK(await(side->done));
    channel_barrier(side);
}

/* All packets come over one TCP connection, which keeps their order. So only a duplicate can arrive out of turn. */
static void expect_each_packet_once(struct side *side)
{
    struct published_region published = publish_new_region(side, 64 * MIB, READ_WRITE);
    channel_barrier(side);
    EXPECT(has_pattern(published.buffer, INITIATOR_SEED));
    EXPECT_EQUAL(0, UCX(side, "reordered"));
}

const struct test_case packet_cases[] = {
    {"retried_packets_are_sent_once", "A packet that finds the socket full is sent later, and only once.",
     put_into_full_socket, expect_each_packet_once},
    {0},
};
