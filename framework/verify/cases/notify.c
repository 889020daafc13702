/*
 * mcax_notify, which sends a message only after the earlier operations on its completion have succeeded. To keep a
 * notification deferred, these cases first post a receive for BLOCKER_TAG that the peer satisfies late or never.
 */
#include "../harness.h"

enum { NOTIFY_TAG = 1, BLOCKER_TAG };

/* Overwrites and frees the buffer straight after the call, which must have copied it. */
static mcax_status_t notify_pattern(struct side *side, size_t size, uint64_t seed, mcax_completion_t *done)
{
    struct buffer *buffer = buffer_new(side, size, seed);
    mcax_status_t status = mcax_notify(side->mcax, side->peer, NOTIFY_TAG, buffer->data, size, done);
    fill(buffer, BLANK);
    buffer_free(buffer);
    return status;
}

static void put_then_notify(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, LARGE, BLANK);
    for (unsigned round = 0; round < rounds(13); round++) {
        fill(local, round);
        OK(mcax_put(remote, SMALL, local->data + SMALL, LARGE - SMALL, side->done));
        OK(mcax_put(remote, 0, local->data, SMALL, side->done));
        OK(notify_pattern(side, mixed_size(round), round, side->done));
        OK(await(side->done));
        channel_barrier(side);
    }
}

static void check_region_when_notified(struct side *side)
{
    struct published_region published = publish_new_region(side, LARGE, MCAX_WRITE);
    for (unsigned round = 0; round < rounds(13); round++) {
        set_failure_note("round %u", round);
        recv_pattern(side, NOTIFY_TAG, mixed_size(round), round);
        EXPECT(part_has_pattern(published.buffer, LARGE - SMALL, SMALL, round, LARGE - SMALL) &&
               has_pattern(published.buffer, round));
        channel_barrier(side);
    }
}

/* Two notifications wait for the receive. The notification and the send that follow them do not, and arrive first. */
static void defer_notifications(struct side *side)
{
    start_recv(side, BLOCKER_TAG, SMALL);
    OK(notify_pattern(side, LARGE, 2, side->done));
    OK(notify_pattern(side, SMALL, 3, side->done));
    OK(notify_pattern(side, SMALL, 0, NULL));
    send_pattern(side, NOTIFY_TAG, SMALL, 1);
    OK(await(side->done));
}

static void send_blocker_late(struct side *side)
{
    recv_pattern(side, NOTIFY_TAG, SMALL, 0);
    recv_pattern(side, NOTIFY_TAG, SMALL, 1);
    EXPECT(nothing_arrives(side, NOTIFY_TAG));
    send_pattern(side, BLOCKER_TAG, SMALL, 0);
    recv_pattern(side, NOTIFY_TAG, LARGE, 2);
    recv_pattern(side, NOTIFY_TAG, SMALL, 3);
}

static void notify_before_later_work(struct side *side)
{
    start_recv(side, BLOCKER_TAG, SMALL);
    OK(notify_pattern(side, SMALL, 1, side->done));
    start_recv(side, BLOCKER_TAG, SMALL);
    channel_barrier(side);
    OK(await(side->done));
}

static void send_second_blocker_when_notified(struct side *side)
{
    channel_barrier(side);
    send_pattern(side, BLOCKER_TAG, SMALL, 0);
    recv_pattern(side, NOTIFY_TAG, SMALL, 1);
    send_pattern(side, BLOCKER_TAG, SMALL, 0);
}

/* Only the last of these notifications, with seed 5, may be sent. */
static void notify_after_failures(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    uint64_t word = 0;

    set_failure_note("a failure before the call");
    EXPECT_EITHER(MCAX_OK, MCAX_DENIED, mcax_put(remote, SMALL, &word, 8, side->done));
    EXPECT_EITHER(MCAX_OK, MCAX_DENIED, notify_pattern(side, SMALL, 1, side->done));
    EXPECT_STATUS(MCAX_DENIED, await(side->done));

    set_failure_note("a failure after the call, and after a wait that gave no result");
    start_recv(side, BLOCKER_TAG, SMALL - 1);
    OK(notify_pattern(side, SMALL, 2, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    OK(notify_pattern(side, SMALL, 3, side->done));
    channel_barrier(side);
    EXPECT_STATUS(MCAX_TRUNCATED, await(side->done));

    set_failure_note("cancelling");
    start_recv(side, BLOCKER_TAG, SMALL);
    OK(notify_pattern(side, SMALL, 4, side->done));
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));

    set_failure_note("after the failure has been reported");
    OK(notify_pattern(side, SMALL, 5, side->done));
    OK(await(side->done));
}

static void expect_only_last_notification(struct side *side)
{
    publish_new_region(side, SMALL, READ_WRITE);
    channel_barrier(side);
    send_pattern(side, BLOCKER_TAG, SMALL, 0);
    recv_pattern(side, NOTIFY_TAG, SMALL, 5);
    EXPECT(nothing_arrives(side, NOTIFY_TAG));
}

/* The receive is from another peer, so it stays unfinished when the notification's peer is killed. */
static void lose_peer_before_notification(struct side *side)
{
    struct side other = start_peer(side, 1);
    start_recv(&other, BLOCKER_TAG, SMALL);
    OK(notify_pattern(side, SMALL, 1, side->done));
    kill_peer(side);
    await_loss(side);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    EXPECT_STATUS(MCAX_PEER_LOST, final_status(notify_pattern(side, SMALL, 2, side->done), side->done));
    dismiss_peer(&other);
}

const struct test_case notify_cases[] = {
    {"notification_follows_its_puts",
     "A notification is copied at the call, and arrives only after the earlier puts are in place.", put_then_notify,
     check_region_when_notified, SELF},
    {"notification_takes_its_place_when_sent",
     "A notification waits for earlier work, and is ordered among messages by when it is sent.", defer_notifications,
     send_blocker_late, SELF},
    {"notification_ignores_later_work", "A notification waits only for what was started before it.",
     notify_before_later_work, send_second_blocker_when_notified, SELF | ONCE_PER_BTL},
    {"failure_suppresses_notification",
     "A notification is never sent after a failure or a cancellation that mcax_wait has yet to report.",
     notify_after_failures, expect_only_last_notification, SELF},
    {"notification_to_lost_peer_fails", "A deferred notification fails when its peer is lost.",
     lose_peer_before_notification, stand_by, ONCE_PER_BTL},
    {0},
};
