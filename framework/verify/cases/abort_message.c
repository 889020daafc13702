/*
 * mcax_abort on sends and receives: before they match, in mid-message, and as they finish. A marker, which is a small
 * message with the same tag, follows each aborted one, and shows that the order of the rest is kept.
 */
#include "../harness.h"

enum { TAG = 1, OTHER_TAG, MARKER_SIZE = SMALL + 1, MARKER_SEED = 999 };

/* smcuda sends so many bytes from malloc by rendezvous, but with no rkey. */
enum { BELOW_DIRECT = 200000 };

enum fate { RECEIVED, BROKEN_OFF, WITHDRAWN };

static void send_marker(struct side *side)
{
    send_pattern(side, TAG, MARKER_SIZE, MARKER_SEED);
}

/* Finishes a receive whose send may have been aborted, and then takes the marker unless that receive got it. */
static enum fate finish_receive(struct side *side, const struct buffer *buffer, const mcax_message_t *message,
                                size_t size, uint64_t seed)
{
    bool is_broken_off = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done)) == MCAX_CANCELLED;
    if (!is_broken_off && message->size == MARKER_SIZE) {
        EXPECT(part_has_pattern(buffer, 0, MARKER_SIZE, MARKER_SEED, 0));
        return WITHDRAWN;
    }
    EXPECT(is_broken_off || (message->size == size && part_has_pattern(buffer, 0, size, seed, 0)));
    recv_pattern(side, TAG, MARKER_SIZE, MARKER_SEED);
    return is_broken_off ? BROKEN_OFF : RECEIVED;
}

/* ---- Before the match ---- */

static void abort_unmatched(struct side *side)
{
    EXPECT_ERROR(side, MCAX_INVALID, mcax_abort(NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_abort_one_sided(NULL));
    OK(abort_and_wait(side->done));

    struct buffer *unused = start_recv(side, TAG, LARGE);
    OK(mcax_notify(side->mcax, side->peer, OTHER_TAG, "", 1, side->done));
    EXPECT_ERROR(side, MCAX_CANCELLED, abort_and_wait(side->done));
    OK(mcax_wait(side->done, 0));

    /* A receiver that reads the buffer directly must agree to the withdrawal. */
    struct buffer *withdrawn = start_send(side, TAG, LARGE, 1);
    channel_barrier(side);
    if (!is_direct(side))
        stop_peer(side);
    EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    buffer_free(withdrawn);
    if (!is_direct(side))
        resume_peer(side);
    send_marker(side);
    channel_barrier(side);
    recv_pattern(side, TAG, SMALL, 2);
    EXPECT(has_pattern(unused, BLANK));
}

/* The receive comes after the marker, but may still match the aborted send before it hears of the abort. */
static void see_send_come_and_go(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    mcax_message_t message;
    await_arrival(side, TAG);
    channel_barrier(side);
    channel_barrier(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, LARGE, &message, side->done));
    EXPECT(finish_receive(side, buffer, &message, LARGE, 1) != RECEIVED);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, OTHER_TAG, NULL, 0));
    send_pattern(side, TAG, SMALL, 2);
}

/*
 * The abort crosses the answer of a receive that was posted first. The sender's buffer is host memory, so a receiver
 * with GPU memory cannot use its rkey, and asks for packets.
 */
static void abort_send_before_answer(struct side *side)
{
    struct buffer *buffer = buffer_of(side, &malloc_memory, LARGE, 1);
    channel_barrier(side);
    stop_peer(side);
    OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, LARGE, side->done));
    OK(mcax_abort(side->done));
    resume_peer(side);
    bool has_succeeded = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done)) == MCAX_OK;
    fill(buffer, BLANK);
    send_marker(side);
    EXPECT(channel_recv(side) == RECEIVED || !has_succeeded);
}

static void post_receive_first(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    mcax_message_t message;
    OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, LARGE, &message, side->done));
    channel_barrier(side);
    channel_send(side, finish_receive(side, buffer, &message, LARGE, 1));
}

/* ---- A receive in mid-message ---- */

/* The sender is stopped, so on a path of packets the receive has matched and cannot finish. */
static void abort_matched_receive(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    await_arrival(side, TAG);
    stop_peer(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, LARGE, NULL, side->done));
    OK(mcax_abort(side->done));
    if (is_direct(side) && strcmp(this_configuration->transport, "smcuda") != 0)
        resume_peer(side);
    mcax_status_t status = EXPECT_EITHER(is_direct(side) ? MCAX_OK : MCAX_CANCELLED, MCAX_CANCELLED, await(side->done));
    EXPECT(status != MCAX_OK || has_pattern(buffer, 1));
    fill(buffer, BLANK);

    struct buffer *marker = start_recv(side, TAG, MARKER_SIZE);
    resume_peer(side);
    channel_send(side, status == MCAX_OK);
    OK(await(side->done));
    EXPECT(has_pattern(marker, MARKER_SEED));
    exchange_messages(side, 300 * KIB);
    EXPECT(has_pattern(buffer, BLANK));
}

static void send_to_aborted_receive(struct side *side)
{
    struct buffer *buffer = start_send(side, TAG, LARGE, 1);
    EXPECT_EITHER(MCAX_OK, channel_recv(side) ? MCAX_OK : MCAX_CANCELLED, await(side->done));
    buffer_free(buffer);
    send_marker(side);
    exchange_messages(side, 300 * KIB);
}

/* Receives complete in order. Here the first waits for the stopped sender, and the second may read directly. */
static void abort_receive_behind_another(struct side *side)
{
    channel_barrier(side);
    await_arrival(side, OTHER_TAG);
    stop_peer(side);
    start_recv(side, TAG, BELOW_DIRECT);
    start_recv(side, TAG, LARGE);
    EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS)); /* time for the second to be filled */
    OK(mcax_abort(side->done));
    if (is_direct(side) && strcmp(this_configuration->transport, "smcuda") != 0)
        resume_peer(side);
    EXPECT_EITHER(is_direct(side) ? MCAX_OK : MCAX_CANCELLED, MCAX_CANCELLED, await(side->done));
    resume_peer(side);
    recv_pattern(side, TAG, MARKER_SIZE, MARKER_SEED);
}

static void send_two_to_aborted_receives(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, buffer_of(side, &malloc_memory, BELOW_DIRECT, 1)->data, BELOW_DIRECT,
                 side->done));
    start_send(side, TAG, LARGE, 2);
    send_pattern(side, OTHER_TAG, SMALL, 3);
    channel_barrier(side);
    EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done));
    send_marker(side);
}

/* One completion has a get, a receive that has matched, and a receive that has not. */
static void abort_only_one_sided(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *got = buffer_new(side, LARGE, BLANK);
    await_arrival(side, TAG);
    stop_peer(side);
    struct buffer *matched = start_recv(side, TAG, LARGE), *unmatched = start_recv(side, OTHER_TAG, SMALL);
    OK(mcax_get(remote, 0, got->data, LARGE, side->done));
    OK(mcax_abort_one_sided(side->done));
    resume_peer(side);
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    EXPECT(has_pattern(matched, 1));
    EXPECT(is_direct(side) || has_pattern(got, BLANK));
    recv_pattern(side, OTHER_TAG, SMALL, 2);
    EXPECT(has_pattern(unmatched, BLANK));
}

static void own_region_and_send(struct side *side)
{
    own_region(side);
    send_pattern(side, TAG, LARGE, 1);
    send_pattern(side, OTHER_TAG, SMALL, 2);
}

/* ---- Sends in a backlog ---- */

/* More than a btl buffers for a stopped peer, so that some are sent, one may be half sent, and the rest are queued. */
enum { BACKLOG = 130, LONGEST = 50 * KIB + BACKLOG };

/* Each message has a size of its own, by which the receiver knows it. */
static size_t backlog_size(size_t index)
{
    return (index % 4 == 3 ? 3 * KIB : 50 * KIB) + index;
}

static bool is_aborted(size_t index)
{
    return index % 5 != 0;
}

static void abort_backlog(struct side *side)
{
    struct side senders[BACKLOG];
    struct buffer *buffers[BACKLOG];
    bool has_succeeded[BACKLOG];
    channel_barrier(side);
    stop_peer(side);
    for (size_t i = 0; i < BACKLOG; i++) {
        senders[i] = *side;
        senders[i].done = new_completion(side);
        buffers[i] = start_send(&senders[i], TAG, backlog_size(i), i);
    }
    for (size_t i = 0; i < BACKLOG; i++)
        if (is_aborted(i))
            OK(mcax_abort(senders[i].done));
    if (is_direct(side) || strcmp(this_configuration->transport, "smcuda") != 0)
        resume_peer(side); /* the buffers may be exposed, or held by the btl */
    for (size_t i = 0; i < BACKLOG; i++) {
        set_failure_note("message %zu", i);
        has_succeeded[i] = !is_aborted(i) || EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(senders[i].done)) == MCAX_OK;
        if (is_aborted(i))
            fill(buffers[i], BLANK);
    }
    resume_peer(side);
    send_marker(side);
    for (size_t i = 0; i < BACKLOG; i++) {
        set_failure_note("message %zu", i);
        OK(await(senders[i].done));
        EXPECT(channel_recv(side) || !has_succeeded[i]);
    }
}

static void receive_up_to_marker(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LONGEST, BLANK);
    bool has_arrived[BACKLOG] = {0};
    mcax_message_t message = {0};
    channel_barrier(side);
    for (size_t next = 0;;) {
        mcax_status_t status = mcax_recv(side->mcax, side->peer, TAG, buffer->data, LONGEST, &message, NULL);
        if (EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, status) != MCAX_OK)
            continue;
        if (message.size == MARKER_SIZE)
            break;
        size_t index = message.size % KIB;
        EXPECT(index >= next && index < BACKLOG && part_has_pattern(buffer, 0, backlog_size(index), index, 0));
        has_arrived[index] = true;
        next = index + 1;
    }
    for (size_t i = 0; i < BACKLOG; i++)
        channel_send(side, has_arrived[i]);
}

/* ---- Races ---- */

enum { RACES = 26 };

static size_t raced_size(unsigned round)
{
    return round % 2 ? 900000 : mixed_size(round / 2);
}

/* Lets the operation get some way, which differs from round to round, and then aborts it. */
static bool succeeds_despite_abort(struct side *side, unsigned round)
{
    for (unsigned i = 0; i < round * round % 61 && mcax_wait(side->done, 0) == MCAX_TIMEOUT; i++)
        continue;
    return EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, abort_and_wait(side->done)) == MCAX_OK;
}

static void abort_sends_as_they_run(struct side *side)
{
    for (unsigned round = 0; round < rounds(RACES); round++) {
        set_failure_note("round %u", round);
        channel_barrier(side);
        struct buffer *buffer = start_send(side, TAG, raced_size(round), round);
        bool has_succeeded = succeeds_despite_abort(side, round);
        fill(buffer, BLANK);
        send_marker(side);
        EXPECT(channel_recv(side) == RECEIVED || !has_succeeded);
        buffer_free(buffer);
    }
}

static void receive_sends_as_they_are_aborted(struct side *side)
{
    for (unsigned round = 0; round < rounds(RACES); round++) {
        set_failure_note("round %u", round);
        struct buffer *buffer = buffer_new(side, raced_size(round) + MARKER_SIZE, BLANK);
        mcax_message_t message;
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, buffer->size, &message, side->done));
        channel_barrier(side);
        channel_send(side, finish_receive(side, buffer, &message, raced_size(round), round));
        buffer_free(buffer);
    }
}

/* A receive that had not matched leaves its message queued. One that had loses it, and then the marker comes next. */
static void abort_receives_as_they_run(struct side *side)
{
    for (unsigned round = 0; round < rounds(RACES); round++) {
        set_failure_note("round %u", round);
        struct buffer *next = buffer_new(side, raced_size(round) + MARKER_SIZE, BLANK);
        struct buffer *aborted = start_recv(side, TAG, raced_size(round));
        mcax_message_t message;
        channel_barrier(side);
        bool has_succeeded = succeeds_despite_abort(side, round);
        EXPECT(!has_succeeded || has_pattern(aborted, round));
        fill(aborted, BLANK);

        channel_barrier(side);
        OK(mcax_recv(side->mcax, side->peer, TAG, next->data, next->size, &message, side->done));
        enum fate fate = finish_receive(side, next, &message, raced_size(round), round);
        EXPECT(fate == WITHDRAWN || (fate == RECEIVED && !has_succeeded));
        EXPECT(channel_recv(side) || (fate == WITHDRAWN && !has_succeeded));
        EXPECT(has_pattern(aborted, BLANK));
        buffer_free(aborted);
        buffer_free(next);
    }
}

static void send_as_receives_are_aborted(struct side *side)
{
    for (unsigned round = 0; round < rounds(RACES); round++) {
        set_failure_note("round %u", round);
        struct buffer *buffer = buffer_new(side, raced_size(round), round);
        channel_barrier(side);
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, side->done));
        channel_barrier(side);
        mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done));
        send_marker(side);
        channel_send(side, status == MCAX_OK);
        buffer_free(buffer);
    }
}

const struct test_case abort_message_cases[] = {
    {"abort_withdraws_what_has_not_matched",
     "Aborting withdraws unmatched receives and sends, and the notifications behind them.", abort_unmatched,
     see_send_come_and_go},
    {"abort_crosses_the_receivers_answer", "A send that is aborted as it is matched arrives whole, or not at all.",
     abort_send_before_answer, post_receive_first, .settings = {"verbose=-1"}},
    {"aborted_receive_gives_its_buffer_back",
     "A receive that is aborted in mid-message ends while the sender is stopped, and loses only that message.",
     abort_matched_receive, send_to_aborted_receive},
    {"aborted_receive_waits_for_no_earlier_one",
     "An aborted receive ends although an earlier one still needs its sender.", abort_receive_behind_another,
     send_two_to_aborted_receives, .settings = {"verbose=-1"}},
    {"abort_one_sided_loses_no_message", "mcax_abort_one_sided stops a get, and lets a matched receive finish.",
     abort_only_one_sided, own_region_and_send},
    {"aborted_sends_keep_order_of_the_rest", "Aborting some sends of a backlog leaves the others whole and in order.",
     abort_backlog, receive_up_to_marker},
    {"aborted_send_is_whole_or_cancelled",
     "A send that is aborted as it runs arrives whole, cancels its receive, or is withdrawn.", abort_sends_as_they_run,
     receive_sends_as_they_are_aborted, SELF | THREADED},
    {"aborted_receive_loses_one_message_at_most",
     "A receive that is aborted as it runs gets its message, loses it, or leaves it queued.",
     abort_receives_as_they_run, send_as_receives_are_aborted, SELF | THREADED},
    {0},
};
