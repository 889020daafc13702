/* mcax_notify. */
#include "../harness.h"

enum { NOTICE = 1, GATE };

/* Spoils its copy of the data straight after the call. */
static mcax_status_t notify(struct side *side, size_t size, uint64_t seed, mcax_completion_t *done)
{
    struct buffer *buffer = buffer_new(side, size, seed);
    mcax_status_t status = mcax_notify(side->mcax, side->peer, NOTICE, buffer->data, size, done);
    fill(buffer, BLANK);
    buffer_free(buffer);
    return status;
}

static void put_then_notify(struct side *side)
{
    mcax_remote_t *remote = attach_offer(side);
    struct buffer *local = buffer_new(side, LARGE, BLANK);
    for (unsigned round = 0; round < rounds(13); round++) {
        fill(local, round);
        OK(mcax_put(remote, SMALL, local->data + SMALL, LARGE - SMALL, side->done));
        OK(mcax_put(remote, 0, local->data, SMALL, side->done));
        OK(notify(side, mixed_size(round), round, side->done));
        OK(await(side->done));
        meet(side);
    }
}

static void look_when_notified(struct side *side)
{
    struct offer offer = offer_region(side, LARGE, MCAX_WRITE);
    for (unsigned round = 0; round < rounds(13); round++) {
        note("round %u", round);
        recv_pattern(side, NOTICE, mixed_size(round), round);
        EXPECT(part_holds(offer.buffer, LARGE - SMALL, SMALL, round, LARGE - SMALL) && holds(offer.buffer, round));
        meet(side);
    }
}

/* A receive that the peer has yet to satisfy holds the notifications back. */
static void notify_behind_gate(struct side *side)
{
    start_recv(side, GATE, SMALL);
    OK(notify(side, LARGE, 2, side->done));
    OK(notify(side, SMALL, 3, side->done));
    OK(notify(side, SMALL, 0, NULL));
    send_pattern(side, NOTICE, SMALL, 1);
    OK(await(side->done));
}

static void open_gate_late(struct side *side)
{
    recv_pattern(side, NOTICE, SMALL, 0);
    recv_pattern(side, NOTICE, SMALL, 1);
    EXPECT(nothing_arrives(side, NOTICE));
    send_pattern(side, GATE, SMALL, 0);
    recv_pattern(side, NOTICE, LARGE, 2);
    recv_pattern(side, NOTICE, SMALL, 3);
}

static void notify_before_later_work(struct side *side)
{
    start_recv(side, GATE, SMALL);
    OK(notify(side, SMALL, 1, side->done));
    start_recv(side, GATE, SMALL);
    meet(side);
    OK(await(side->done));
}

static void open_second_gate_when_notified(struct side *side)
{
    meet(side);
    send_pattern(side, GATE, SMALL, 0);
    recv_pattern(side, NOTICE, SMALL, 1);
    send_pattern(side, GATE, SMALL, 0);
}

static void notify_after_failures(struct side *side)
{
    mcax_remote_t *remote = attach_offer(side);
    uint64_t word = 0;

    note("a failure before the call");
    EXPECT_EITHER(MCAX_OK, MCAX_DENIED, mcax_put(remote, SMALL, &word, 8, side->done));
    EXPECT_EITHER(MCAX_OK, MCAX_DENIED, notify(side, SMALL, 1, side->done));
    EXPECT_STATUS(MCAX_DENIED, await(side->done));

    note("a failure after the call, and after a wait that gave no result");
    start_recv(side, GATE, SMALL - 1);
    OK(notify(side, SMALL, 2, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    OK(notify(side, SMALL, 3, side->done));
    meet(side);
    EXPECT_STATUS(MCAX_TRUNCATED, await(side->done));

    note("cancelling");
    start_recv(side, GATE, SMALL);
    OK(notify(side, SMALL, 4, side->done));
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));

    note("a failure that has been reported");
    OK(notify(side, SMALL, 5, side->done));
    OK(await(side->done));
}

static void expect_only_last_notice(struct side *side)
{
    offer_region(side, SMALL, READ_WRITE);
    meet(side);
    send_pattern(side, GATE, SMALL, 0);
    recv_pattern(side, NOTICE, SMALL, 5);
    EXPECT(nothing_arrives(side, NOTICE));
}

/* The gate belongs to another peer, and so stays shut. */
static void lose_peer_before_notification(struct side *side)
{
    struct side other = start_peer(side, 1);
    start_recv(&other, GATE, SMALL);
    OK(notify(side, SMALL, 1, side->done));
    kill_peer(side);
    await_loss(side);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    EXPECT_STATUS(MCAX_PEER_LOST, outcome(notify(side, SMALL, 2, side->done), side->done));
    dismiss_peer(&other);
}

const struct behaviour notify_cases[] = {
    {"notification_follows_its_puts",
     "A notification is copied at the call, and arrives after the bytes that it announces.", put_then_notify,
     look_when_notified, SELF},
    {"notification_takes_its_place_when_sent",
     "A notification waits for earlier work, and takes its place in the order then.", notify_behind_gate,
     open_gate_late, SELF},
    {"notification_ignores_later_work", "A notification waits only for what was started before it.",
     notify_before_later_work, open_second_gate_when_notified, SELF | ANY_PATH},
    {"failure_suppresses_notification",
     "A notification is never sent after a failure or a cancellation that mcax_wait has yet to report.",
     notify_after_failures, expect_only_last_notice, SELF},
    {"notification_to_lost_peer_fails", "A notification that still waits fails when its peer is lost.",
     lose_peer_before_notification, stand_by, ANY_PATH},
    {0},
};
