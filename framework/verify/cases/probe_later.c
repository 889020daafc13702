/* mcax_probe_later: a probe as an operation. */
#include "../harness.h"

enum { TAG = 1, OTHER_TAG, SIZE = 300000 };

static void probe_as_operation(struct side *side)
{
    mcax_completion_t *withdrawn = new_completion(side), *unrelated = new_completion(side);
    mcax_message_t named = {0}, wildcard = {0}, unwritten = {0};
    EXPECT_ERROR(side, MCAX_INVALID, mcax_probe_later(NULL, side->peer, TAG, &named, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_probe_later(side->mcax, side->peer, UINT64_MAX, &named, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_probe_later(side->mcax, side->peer + 1000000, TAG, &named, NULL));

    /* The first message goes to this receive, and so is never queued. */
    struct side receiver = *side;
    receiver.done = new_completion(side);
    OK(mcax_probe_later(side->mcax, side->peer, TAG, &named, side->done));
    struct buffer *first = start_recv(&receiver, TAG, SMALL);
    OK(mcax_probe_later(side->mcax, side->peer, TAG, &unwritten, withdrawn));
    OK(mcax_probe_later(side->mcax, MCAX_ANY_PEER, TAG, &wildcard, side->done));
    OK(mcax_probe_later(side->mcax, MCAX_ANY_PEER, OTHER_TAG, &unwritten, unrelated));
    OK(mcax_cancel(withdrawn));
    EXPECT_STATUS(MCAX_CANCELLED, await(withdrawn));
    channel_barrier(side);
    OK(await(receiver.done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));

    arm_until_idle(side);
    channel_barrier(side);
    EXPECT(armed_descriptor_is_readable(patience_ms()));
    OK(await(side->done));
    EXPECT(named.from == side->peer && named.tag == TAG && named.size == SIZE);
    EXPECT(memcmp(&named, &wildcard, sizeof named) == 0 && has_pattern(first, 1));

    /* The message is still queued. */
    OK(mcax_probe_later(side->mcax, side->peer, TAG, NULL, NULL));
    OK(mcax_probe_later(side->mcax, MCAX_ANY_PEER, TAG, NULL, side->done));
    OK(mcax_wait(side->done, 0));
    recv_pattern(side, TAG, SIZE, 2);
    EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(unrelated));
    EXPECT_EQUAL(0, unwritten.tag);
}

static void send_after_each_barrier(struct side *side)
{
    channel_barrier(side);
    send_pattern(side, TAG, SMALL, 1);
    channel_barrier(side);
    send_pattern(side, TAG, SIZE, 2);
}

static void probe_while_peer_dies(struct side *side)
{
    mcax_completion_t *wildcard = new_completion(side);
    OK(mcax_probe_later(side->mcax, side->peer, TAG, NULL, side->done));
    OK(mcax_probe_later(side->mcax, MCAX_ANY_PEER, TAG, NULL, wildcard));
    kill_peer(side);
    EXPECT_ERROR(side, MCAX_PEER_LOST, await(side->done));
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_probe_later(side->mcax, side->peer, TAG, NULL, NULL));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(wildcard, 0));
    OK(mcax_shutdown(side->mcax, patience_ms()));
    EXPECT_STATUS(MCAX_CANCELLED, mcax_wait(wildcard, 0));
}

const struct test_case probe_later_cases[] = {
    {"probe_later_finishes_once_queued",
     "Every such probe finishes when its message is queued, leaves it there, and can be cancelled.", probe_as_operation,
     send_after_each_barrier, SELF | ONCE_PER_BTL},
    {"probe_later_ends_with_its_peer",
     "A probe of one peer fails with that peer, and one of any peer with the context.", probe_while_peer_dies, stand_by,
     ONCE_PER_BTL},
    {0},
};
