/* Many senders and one receiver, whose backlog must not grow to the sum of their budgets. */
#include "numbered.h"

/* Each sender's messages fit its budget, so only a pause can hold them back. */
enum { MAX_SENDERS = 64, EACH = 3000, SIZE = 64, BURST = 250 };

static bool is_tcp(void)
{
    return strcmp(this_configuration->transport, "tcp") == 0;
}

static unsigned sender_count(void)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    return MAX_SENDERS / 4;
#else
    return is_full_run() || strcmp(this_configuration->transport, "smcuda") == 0 ? MAX_SENDERS : MAX_SENDERS / 4;
#endif
}

/*
 * A pause cannot recall what the btl already holds, and how much that is depends on the scheduler. So the senders first
 * send one burst each, which is enough for a pause, and go on only when the receiver has answered it.
 *
 * The sockets of tcp take a sender's whole share within one time slice. So there each burst ends with a get, whose
 * answer comes after any pause that the burst has caused. Since that slows the senders, the receiver gives them a
 * start, in which only their pauses keep them from finishing.
 */
static void send_share(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    channel_recv(side);
    for (size_t i = 0; i < EACH; i++) {
        if (i == BURST)
            recv_numbered(side, OTHER_TAG, 8, 0);
        else if (i > 0 && i % BURST == 0 && is_tcp())
            OK(mcax_get(remote, 0, &(char){0}, 1, NULL));
        send_numbered(side, TAG, SIZE, i, i < BURST ? side->done : NULL);
    }
    OK(await(side->done));
}

static void receive_from_all(struct side *side)
{
    static struct side senders[MAX_SENDERS];
    size_t received[MAX_SENDERS] = {0};
    const unsigned count = sender_count();
    senders[0] = *side;
    for (unsigned i = 1; i < count; i++)
        senders[i] = start_peer(side, i);
    for (unsigned i = 0; i < count; i++)
        publish_new_region(&senders[i], 1, MCAX_READ);

    /* Only a tag that is being consumed is ever paused. */
    channel_send(&senders[0], 0);
    EXPECT_SOON(polled_counter(side, "queued_messages") == BURST);
    recv_numbered(&senders[0], TAG, SIZE, received[0]++);
    for (unsigned i = 1; i < count; i++)
        channel_send(&senders[i], 0);
    EXPECT_SOON(polled_counter(side, "pauses") >= 1);
    for (unsigned i = 0; i < count; i++)
        send_numbered(&senders[i], OTHER_TAG, 8, 0, NULL);
    if (is_tcp()) {
        EXPECT_SOON(polled_counter(side, "pauses") >= count);
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, MCAX_ANY_PEER, OTHER_TAG, &(mcax_message_t){0}, 200));
    }

    uint64_t peak = 0;
    for (size_t i = 1; i < (size_t)count * EACH; i++) {
        char data[SIZE];
        mcax_message_t message;
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, data, sizeof data, &message, NULL));
        unsigned from = 0;
        while (from < count && senders[from].peer != message.from)
            from++;
        EXPECT(from < count && is_numbered(data, SIZE, received[from]++));
        uint64_t queued = i % 64 == 0 ? polled_counter(side, "queued_messages") : 0;
        peak = queued > peak ? queued : peak;
    }
    EXPECT(counter_of(side, "pauses") >= count / 2);
    EXPECT_BELOW(count * EACH / 2, peak);
    for (unsigned i = 1; i < count; i++)
        dismiss_peer(&senders[i]);
}

const struct test_case fan_in_cases[] = {
    {"many_senders_keep_backlog_bounded", "Many senders are paused long before each has filled its eager_budget.",
     receive_from_all, send_share, .settings = {"eager_budget=600k", "backlog_patience=1h"}},
    {0},
};
