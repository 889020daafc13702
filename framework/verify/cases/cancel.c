/* mcax_cancel: which operations it withdraws, and its races with matching and with transfers. */
#include "../harness.h"

enum { TAG = 1 };

static mcax_status_t cancel_and_wait(mcax_completion_t *done)
{
    OK(mcax_cancel(done));
    return await(done);
}

static void cancel_receives(struct side *side)
{
    OK(cancel_and_wait(side->done));
    struct buffer *named = start_recv(side, TAG, LARGE), *wildcard = buffer_new(side, LARGE, BLANK);
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, wildcard->data, LARGE, NULL, side->done));
    struct side bystander = *side;
    bystander.done = new_completion(side);
    struct buffer *kept = start_recv(&bystander, TAG, SMALL);

    EXPECT_ERROR(side, MCAX_CANCELLED, cancel_and_wait(side->done));
    OK(mcax_wait(side->done, 0));
    channel_barrier(side);
    recv_pattern(side, TAG, LARGE, 2);
    OK(cancel_and_wait(bystander.done)); /* it matched the first message, so it cannot be withdrawn */
    EXPECT(has_pattern(kept, 1) && has_pattern(named, BLANK) && has_pattern(wildcard, BLANK));
}

static void send_small_then_large(struct side *side)
{
    channel_barrier(side);
    send_pattern(side, TAG, SMALL, 1);
    send_pattern(side, TAG, LARGE, 2);
}

/*
 * Cancels sends that the peer has seen but not received. An eager send has completed already, and stays. A send past
 * eager_budget is a rendezvous that waits for its CTS, so it must be withdrawn.
 */
static void cancel_sends(struct side *side)
{
    for (size_t i = 0; i < size_count(); i += 3) {
        set_failure_note("size %zu", size_at(i));
        struct buffer *buffer = start_send(side, TAG, size_at(i), i);
        channel_barrier(side);
        mcax_status_t status =
            EXPECT_EITHER(size_at(i) < LARGE ? MCAX_OK : MCAX_CANCELLED, MCAX_CANCELLED, cancel_and_wait(side->done));
        buffer_free(buffer);
        channel_send(side, status == MCAX_OK);
        send_pattern(side, TAG, SMALL, BLANK + i);
    }
}

static void receive_what_was_not_withdrawn(struct side *side)
{
    for (size_t i = 0; i < size_count(); i += 3) {
        set_failure_note("size %zu", size_at(i));
        await_arrival(side, TAG);
        channel_barrier(side);
        if (channel_recv(side))
            recv_pattern(side, TAG, size_at(i), i);
        recv_pattern(side, TAG, SMALL, BLANK + i);
    }
}

/* More sends than the transport can buffer for a stopped peer, so that some are still in the send queue. */
enum { BACKLOG = 130 };

static size_t backlog_size(size_t index)
{
    return index % 4 ? 50 * KIB : mixed_size(index);
}

/* Cancels two of every three sends to a stopped peer, then tells it which ones it should receive. */
static void cancel_backlog(struct side *side)
{
    struct side senders[BACKLOG];
    stop_peer(side);
    for (size_t i = 0; i < BACKLOG; i++) {
        senders[i] = *side;
        senders[i].done = new_completion(side);
        start_send(&senders[i], TAG, backlog_size(i), i);
    }
    for (size_t i = 0; i < BACKLOG; i++)
        if (i % 3)
            OK(mcax_cancel(senders[i].done));
    resume_peer(side);

    bool is_sent[BACKLOG];
    for (size_t i = 0; i < BACKLOG; i++)
        is_sent[i] = i % 3 == 0 || EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(senders[i].done)) == MCAX_OK;
    for (size_t i = 0; i < BACKLOG; i++)
        channel_send(side, is_sent[i]);
    for (size_t i = 0; i < BACKLOG; i++)
        OK(await(senders[i].done));
}

static void receive_rest_of_backlog(struct side *side)
{
    for (size_t i = 0; i < BACKLOG; i++) {
        set_failure_note("message %zu", i);
        if (channel_recv(side))
            recv_pattern(side, TAG, backlog_size(i), i);
    }
    EXPECT(nothing_arrives(side, TAG));
}

static size_t raced_size(unsigned round)
{
    return round % 2 ? 600000 : mixed_size(round / 2);
}

/* Cancels each send while the peer posts its receive. A marker of SMALL + 1 bytes then ends the round. */
static void cancel_sends_as_they_match(struct side *side)
{
    for (unsigned round = 0; round < rounds(150); round++) {
        set_failure_note("round %u", round);
        channel_barrier(side);
        struct buffer *buffer = start_send(side, TAG, raced_size(round), round);
        mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, cancel_and_wait(side->done));
        fill(buffer, BLANK);
        send_pattern(side, TAG, SMALL + 1, round);
        channel_send(side, status == MCAX_OK);
        buffer_free(buffer);
    }
}

/* The receive must get the message if the send succeeded, and the marker if it was withdrawn. */
static void match_sends_as_they_are_cancelled(struct side *side)
{
    for (unsigned round = 0; round < rounds(150); round++) {
        set_failure_note("round %u", round);
        struct buffer *buffer = buffer_new(side, raced_size(round) + SMALL + 1, BLANK);
        mcax_message_t message;
        channel_barrier(side);
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, buffer->size, &message, NULL));
        EXPECT(part_has_pattern(buffer, 0, message.size, round, 0));
        bool has_arrived = message.size != SMALL + 1;
        if (has_arrived) {
            EXPECT_EQUAL(raced_size(round), message.size);
            recv_pattern(side, TAG, SMALL + 1, round);
        }
        EXPECT_EQUAL(has_arrived, channel_recv(side));
        buffer_free(buffer);
    }
}

struct round_state {
    unsigned round;
    bool has_arrived, is_over;
};

static void record_raced_message(void *arg, const mcax_message_t *message, const void *data)
{
    struct round_state *round_state = arg;
    EXPECT(host_has_pattern(data, message->size, round_state->round));
    if (message->size == SMALL + 1) {
        round_state->is_over = true;
    } else {
        EXPECT(message->size == raced_size(round_state->round) && !round_state->has_arrived);
        round_state->has_arrived = true;
    }
}

static void listen_to_sends_as_they_are_cancelled(struct side *side)
{
    struct round_state round_state;
    OK(mcax_on_message(side->mcax, TAG, record_raced_message, &round_state));
    for (unsigned round = 0; round < rounds(150); round++) {
        set_failure_note("round %u", round);
        round_state = (struct round_state){.round = round};
        channel_barrier(side);
        while (!round_state.is_over)
            OK(mcax_progress(side->mcax, patience_ms()));
        EXPECT_EQUAL(round_state.has_arrived, channel_recv(side));
    }
}

static void cancel_receives_as_they_match(struct side *side)
{
    for (unsigned round = 0; round < rounds(150); round++) {
        set_failure_note("round %u", round);
        struct buffer *buffer = start_recv(side, TAG, raced_size(round));
        channel_barrier(side);
        bool has_arrived = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, cancel_and_wait(side->done)) == MCAX_OK;
        if (!has_arrived)
            recv_pattern(side, TAG, raced_size(round), round);
        EXPECT(has_pattern(buffer, has_arrived ? round : BLANK));
        buffer_free(buffer);
    }
    EXPECT(nothing_arrives(side, TAG));
}

static void send_as_receives_are_cancelled(struct side *side)
{
    for (unsigned round = 0; round < rounds(150); round++) {
        struct buffer *buffer = buffer_new(side, raced_size(round), round);
        channel_barrier(side);
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, NULL));
        buffer_free(buffer);
    }
}

/* After the wait, the buffers are overwritten. No data from the cancelled gets may arrive in them later. */
static void cancel_gets(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffers[4];
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffers[i] = buffer_new(side, LARGE, BLANK);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        OK(mcax_get(remote, 0, buffers[i]->data, LARGE, side->done));
    mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, cancel_and_wait(side->done));
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        EXPECT(status != MCAX_OK || has_pattern(buffers[i], TARGET_SEED));
        fill(buffers[i], BLANK);
    }
    read_and_write(side, remote);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        EXPECT(has_pattern(buffers[i], BLANK));
}

/*
 * The peer is stopped, so neither operation can finish before it is cancelled. Once the wait has returned, the output
 * variables belong to the caller, and the peer's late reply must not be written to them.
 */
static void cancel_connect_and_attach(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *late_remote = NULL, *remote = NULL;
    mcax_peer_t late_peer = MCAX_ANY_PEER;
    channel_recv_text(side, key);

    for (int is_connected = 0; is_connected < 2; is_connected++) {
        set_failure_note("%s connecting", is_connected ? "after" : "before");
        stop_peer(side);
        if (!is_connected) {
            OK(mcax_connect(side->mcax, side->address, &late_peer, side->done));
            EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
            EXPECT_STATUS(MCAX_CANCELLED, cancel_and_wait(side->done));
        }
        OK(mcax_attach(side->mcax, key, &late_remote, side->done));
        EXPECT_STATUS(MCAX_CANCELLED, cancel_and_wait(side->done));
        late_remote = NULL;
        late_peer = MCAX_ANY_PEER;
        resume_peer(side);

        OK(mcax_attach(side->mcax, key, &remote, NULL));
        read_and_write(side, remote);
        mcax_detach(remote);
        EXPECT(late_remote == NULL && late_peer == MCAX_ANY_PEER);
    }
    channel_barrier(side);
}

static void own_region_then_revoke(struct side *side)
{
    struct published_region published = publish_new_region(side, 100 * KIB, READ_WRITE);
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
}

const struct test_case cancel_cases[] = {
    {"cancel_withdraws_unmatched_receives", "Cancelling withdraws that completion's unmatched receives, and no others.",
     cancel_receives, send_small_then_large, SELF},
    {"cancel_withdraws_unmatched_sends", "A withdrawn send is never received, and a completed one always is.",
     cancel_sends, receive_what_was_not_withdrawn, SELF},
    {"cancelled_send_is_all_or_nothing", "A send that is cancelled as it matches either arrives whole or is withdrawn.",
     cancel_sends_as_they_match, match_sends_as_they_are_cancelled, SELF},
    {"cancelled_send_to_callback_is_all_or_nothing",
     "A callback gets a cancelled send whole, or is never called for it.", cancel_sends_as_they_match,
     listen_to_sends_as_they_are_cancelled, SELF},
    {"cancel_keeps_order_of_the_rest", "Withdrawing some sends of a backlog leaves the others whole and in order.",
     cancel_backlog, receive_rest_of_backlog},
    {"cancelled_receive_loses_no_message",
     "A receive that is cancelled as it matches gets its message or leaves it queued.", cancel_receives_as_they_match,
     send_as_receives_are_cancelled, SELF},
    {"cancelled_transfer_leaves_its_buffer",
     "Once the wait for a cancelled transfer has returned, nobody touches its buffer.", cancel_gets, own_region, SELF},
    {"cancel_withdraws_connect_and_attach", "Unfinished connects and attaches are withdrawn, and may be tried again.",
     cancel_connect_and_attach, own_region_then_revoke, UNCONNECTED},
    {0},
};
