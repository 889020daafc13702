/* mcax_progress_some: an event loop bounds the callbacks of one turn, and later turns run the rest. */
#include "../harness.h"

enum { TAG = 1, OTHER_TAG, SENT_TAG, MESSAGES = 2500, LIMIT = 100 };

static struct {
    uint64_t messages, next[OTHER_TAG + 1], lost_peers;
} handled;

static void handle_message(void *unused, const mcax_message_t *message, const void *data)
{
    (void)unused;
    uint64_t number;
    memcpy(&number, data, sizeof number);
    EXPECT_EQUAL(handled.next[message->tag]++, number);
    handled.messages++;
}

static void handle_loss(void *unused, mcax_peer_t peer)
{
    (void)unused, (void)peer;
    handled.lost_peers++;
}

/* Returns how many callbacks the call ran. */
static uint64_t run_some(struct side *side, size_t limit, int timeout_ms)
{
    uint64_t before = handled.messages + handled.lost_peers;
    mcax_status_t status = mcax_progress_some(side->mcax, limit, timeout_ms);
    uint64_t ran = handled.messages + handled.lost_peers - before;
    EXPECT_STATUS(ran ? MCAX_OK : MCAX_TIMEOUT, status);
    return ran;
}

static void run_backlog_in_turns(struct side *side)
{
    OK(mcax_on_message(side->mcax, TAG, handle_message, NULL));
    OK(mcax_on_message(side->mcax, OTHER_TAG, handle_message, NULL));
    OK(mcax_on_peer_lost(side->mcax, handle_loss, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_progress_some(NULL, 1, 0));
    EXPECT_EQUAL(0, run_some(side, LIMIT, 1));
    channel_barrier(side);
    EXPECT_EQUAL(1, run_some(side, 1, patience_ms()));
    OK(mcax_recv(side->mcax, side->peer, SENT_TAG, NULL, 0, NULL, NULL));
    EXPECT_SOON(counter_of(side, "queued_messages") == MESSAGES - 1);

    EXPECT(mcax_progress_some(side->mcax, 0, 0) != MCAX_OK && handled.messages == 1);
    while (handled.messages + LIMIT < MESSAGES) {
        EXPECT_EQUAL(LIMIT, run_some(side, LIMIT, 0));
        EXPECT_STATUS(MCAX_BUSY, arm_descriptor(side));
        EXPECT_STATUS(MCAX_BUSY, arm_descriptor(side));
    }

    /* The callback for a lost peer counts too. */
    dismiss_peer(side);
    await_loss(side);
    size_t left = MESSAGES - handled.messages;
    EXPECT_EQUAL(left, run_some(side, left, patience_ms()));
    EXPECT_EQUAL(0, handled.lost_peers);
    while (run_some(side, 1, 0) == 0)
        sleep_until_event(side);
    EXPECT_EQUAL(1, handled.lost_peers);
    arm_until_idle(side);
}

static void send_backlog(struct side *side)
{
    channel_barrier(side);
    for (uint64_t i = 0; i < MESSAGES; i++)
        OK(mcax_send(side->mcax, side->peer, i % 2 ? OTHER_TAG : TAG, &(uint64_t){i / 2}, sizeof i, NULL));
    OK(mcax_send(side->mcax, side->peer, SENT_TAG, NULL, 0, NULL));
}

const struct test_case progress_some_cases[] = {
    {"progress_some_keeps_to_its_limit",
     "A call runs its limit of callbacks and no more, and mcax_arm is busy until later calls have run the rest.",
     run_backlog_in_turns, send_backlog, ONCE_PER_BTL},
    {0},
};
