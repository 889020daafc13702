/* mcax_arm, used as an event loop would: check for work without blocking, arm, then poll the descriptor. */
#include "../harness.h"

enum { TAG = 1 };

static void loop_until_done(struct side *side)
{
    while (EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, 0)) == MCAX_TIMEOUT)
        sleep_until_event(side);
}

static void send_when_told(struct side *side)
{
    for (uint64_t size; (size = channel_recv(side)) > 0;) {
        start_send(side, TAG, size, size);
        channel_send(side, size);
        OK(await(side->done));
    }
}

static void wake_for_messages(struct side *side)
{
    const size_t sizes[] = {SMALL, 10 * KIB, LARGE};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        set_failure_note("size %zu", sizes[i]);
        mcax_message_t message;
        arm_until_idle(side);
        channel_send(side, sizes[i]);
        EXPECT(armed_descriptor_is_readable(patience_ms()));
        while (mcax_probe(side->mcax, side->peer, TAG, &message, 0) != MCAX_OK)
            sleep_until_event(side);
        recv_pattern(side, TAG, channel_recv(side), sizes[i]);
    }
    channel_send(side, 0);
}

static void record_size(void *arg, const mcax_message_t *message, const void *data)
{
    EXPECT(!data || host_has_pattern(data, message->size, message->size));
    *(size_t *)arg = message->size;
}

/* The second size goes by rendezvous, so its data must be fetched after the first wake-up, before its callback. */
static void wake_for_callbacks(struct side *side)
{
    const size_t sizes[] = {SMALL, 900 * KIB, 50 * KIB};
    size_t received_size = 0;
    OK(mcax_on_message(side->mcax, TAG, record_size, &received_size));
    for (size_t i = 0; i < rounds(30); i++) {
        set_failure_note("round %zu", i);
        channel_send(side, sizes[i % COUNT_OF(sizes)]);
        while (EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_progress(side->mcax, 0)) == MCAX_TIMEOUT)
            sleep_until_event(side);
        EXPECT_EQUAL(channel_recv(side), received_size);
    }
    channel_send(side, 0);
}

/* The message arrives after the probe and before mcax_arm, which must not let the loop sleep. */
static void arm_too_late(struct side *side)
{
    mcax_message_t message;
    arm_until_idle(side);
    for (int round = 0; round < 2; round++) {
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, TAG, &message, 0));
        channel_send(side, SMALL);
        channel_recv(side);
        sleep_ms(MOMENT_MS);
        sleep_until_event(side);
        recv_pattern(side, TAG, SMALL, SMALL);
    }
    channel_send(side, 0);
}

static void wake_for_completions(struct side *side)
{
    mcax_remote_t *remote = NULL;
    char key[MAX_TEXT];
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, side->done));
    loop_until_done(side);

    struct buffer *local = buffer_new(side, LARGE, BLANK);
    OK(mcax_get(remote, 0, local->data, LARGE, side->done));
    loop_until_done(side);
    EXPECT(has_pattern(local, TARGET_SEED));

    start_send(side, TAG, LARGE, 1);
    arm_until_idle(side);
    channel_barrier(side);
    EXPECT(armed_descriptor_is_readable(patience_ms()));
    loop_until_done(side);
}

static void own_then_receive(struct side *side)
{
    own_region(side);
    channel_barrier(side);
    recv_pattern(side, TAG, LARGE, 1);
}

/* The initiator is stopped, so on a direct path the revocation is confirmed only after the descriptor is armed. */
static void wake_for_revocation(struct side *side)
{
    struct published_region published = publish_new_region(side, 100 * KIB, READ_WRITE);
    channel_barrier(side);
    stop_peer(side);
    mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_deregister(published.region, 0));
    arm_until_idle(side);
    resume_peer(side);
    EXPECT(status == MCAX_OK || armed_descriptor_is_readable(patience_ms()));
    while (status == MCAX_TIMEOUT) {
        status = EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_deregister(published.region, 0));
        if (status == MCAX_TIMEOUT)
            sleep_until_event(side);
    }
}

static void attach_and_idle(struct side *side)
{
    attach_published(side);
    channel_barrier(side);
}

static void wake_for_loss(struct side *side)
{
    arm_until_idle(side);
    kill_peer(side);
    EXPECT(armed_descriptor_is_readable(patience_ms()));
    while (mcax_peer_transport(side->mcax, side->peer))
        sleep_until_event(side);
    arm_until_idle(side);
}

static void play_ping_pong(struct side *side)
{
    bool is_in_lead = side->pid != 0;
    for (unsigned i = 0; i < rounds(600); i++) {
        set_failure_note("round %u", i);
        struct buffer *buffer =
            i % 2 == is_in_lead ? start_recv(side, TAG, mixed_size(i)) : start_send(side, TAG, mixed_size(i), i);
        loop_until_done(side);
        EXPECT(has_pattern(buffer, i));
        buffer_free(buffer);
    }
}

const struct test_case event_loop_cases[] = {
    {"arm_wakes_for_message", "The armed descriptor stays unreadable until a message arrives.", wake_for_messages,
     send_when_told, SELF},
    {"arm_wakes_for_callback", "An event loop that calls mcax_progress when it is woken gets every callback.",
     wake_for_callbacks, send_when_told, SELF},
    {"arm_reports_what_came_already",
     "A message that arrives between the loop's last check and mcax_arm still wakes the loop.", arm_too_late,
     send_when_told, SELF | ONCE_PER_BTL},
    {"arm_wakes_for_completion", "The armed descriptor turns readable at a completion.", wake_for_completions,
     own_then_receive, SELF},
    {"arm_wakes_for_revocation", "The armed descriptor turns readable at a confirmed revocation.", wake_for_revocation,
     attach_and_idle},
    {"arm_wakes_for_lost_peer", "The armed descriptor turns readable at a lost peer.", wake_for_loss, stand_by,
     ONCE_PER_BTL},
    {"event_loops_lose_no_wakeup", "Two event loops that never block in mcax lose no wake-up in a ping-pong.",
     play_ping_pong, play_ping_pong},
    {0},
};
