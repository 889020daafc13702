/*
 * mcax_abort on an eager message of which only some fragments have left. To get one, a sender fills the btl while its
 * receiver is stopped. Each of the two is stopped in turn, so both are peers, and the lead only directs them.
 */
#include "../harness.h"

enum { TAG = 1, MOST_MESSAGES = 200, ROUNDS = 4, LONGEST = 60 * KIB };
enum { SENDER, RECEIVER }; /* the peers' numbers; a case's variant is the one that aborts */

/* A message's size tells its number. The sizes differ by round, so that in most the btl is full in mid-message. */
static size_t size_of(unsigned round, size_t number)
{
    return LONGEST - round % 5 * 5000 - number;
}

/* Aborts side->done, and lets the lead resume the other peer. On smcuda the wait must end before that. */
static mcax_status_t abort_and_report(struct side *side, struct buffer *buffer)
{
    const bool may_be_held = strcmp(this_configuration->transport, "smcuda") != 0;
    OK(mcax_abort(side->done));
    if (may_be_held)
        channel_send(side, 0);
    mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done));
    fill(buffer, BLANK);
    if (!may_be_held)
        channel_send(side, 0);
    return status;
}

/* Sends numbered messages until one does not complete, and ends the round with an empty one. */
static void send_until_stuck(struct side *side, struct buffer *buffer, unsigned round)
{
    uint64_t count = 0;
    mcax_status_t status = MCAX_OK;
    channel_barrier(side);
    for (; status == MCAX_OK && count < MOST_MESSAGES; count++) {
        fill(buffer, count);
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, size_of(round, count), side->done));
        status = EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    }
    if (this_case->variant == SENDER) {
        status = abort_and_report(side, buffer);
    } else {
        channel_send(side, 0);
        channel_barrier(side);
        status = EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done));
    }
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    channel_send(side, count);
    channel_send(side, status == MCAX_OK);
}

/* Reports how many messages have arrived whole. They are in order, and only an aborted one may be missing. */
static void receive_round(struct side *side, struct buffer *buffer, struct buffer *aborted, unsigned round)
{
    uint64_t count = 0, next = 0;
    bool is_to_abort = this_case->variant == RECEIVER, may_skip = false;
    channel_barrier(side);
    for (mcax_message_t message = {.size = 1}; message.size != 0;) {
        struct buffer *into = is_to_abort ? aborted : buffer;
        if (round % 2) /* the first fragments then arrive before their receive */
            EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, NULL, 1));
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, into->data, LONGEST, &message, side->done));
        mcax_status_t status = mcax_wait(side->done, is_to_abort ? MOMENT_MS : patience_ms());
        if (is_to_abort && status == MCAX_TIMEOUT) {
            abort_and_report(side, aborted);
            is_to_abort = false;
            may_skip = true;
        } else if (EXPECT_EITHER(MCAX_OK, this_case->variant == SENDER ? MCAX_CANCELLED : MCAX_OK, status) == MCAX_OK &&
                   message.size != 0) {
            next += may_skip && message.size != size_of(round, next);
            EXPECT(message.size == size_of(round, next) && part_has_pattern(into, 0, message.size, next, 0));
            next++;
            may_skip = false;
            count++;
        }
    }
    EXPECT(has_pattern(aborted, BLANK));
    channel_send(side, count);
}

static void send_or_receive(struct side *side)
{
    side->memory = &malloc_memory;
    struct buffer *buffer = buffer_new(side, LONGEST, BLANK), *aborted = buffer_new(side, LONGEST, BLANK);
    if (side->number == SENDER) {
        channel_recv_text(side, side->address);
        OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    } else {
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, NULL, NULL));
    }
    channel_barrier(side);
    for (unsigned round = 0; round < rounds(ROUNDS); round++) {
        set_failure_note("round %u", round);
        if (side->number == SENDER)
            send_until_stuck(side, buffer, round);
        else
            receive_round(side, buffer, aborted, round);
    }
}

static void direct_peers(struct side *sender)
{
    struct side receiver = start_peer(sender, RECEIVER);
    channel_send_text(sender, receiver.address);
    channel_barrier(sender);
    channel_barrier(&receiver);
    for (unsigned round = 0; round < rounds(ROUNDS); round++) {
        set_failure_note("round %u", round);
        stop_peer(&receiver);
        channel_barrier(sender);
        channel_recv(sender);
        if (this_case->variant == RECEIVER)
            stop_peer(sender);
        resume_peer(&receiver);
        channel_barrier(&receiver);
        if (this_case->variant == RECEIVER) {
            channel_recv(&receiver);
            resume_peer(sender);
            channel_barrier(sender);
        }
        const uint64_t sent = channel_recv(sender), has_succeeded = channel_recv(sender);
        const uint64_t received = channel_recv(&receiver);
        EXPECT(received == sent || (received == sent - 1 && (!has_succeeded || this_case->variant == RECEIVER)));
    }
    dismiss_peer(&receiver);
}

const struct test_case abort_eager_cases[] = {
    {"aborted_eager_send_is_whole_or_cancelled",
     "A send that is aborted between two fragments loses no other message, and delivers no part of its own.",
     direct_peers, send_or_receive, ONCE_PER_BTL | UNCONNECTED, SENDER, .settings = {"eager_budget=16m"}},
    {"aborted_eager_receive_loses_one_message",
     "A receive that is aborted between two fragments ends while the sender is stopped, and loses only that message.",
     direct_peers, send_or_receive, ONCE_PER_BTL | UNCONNECTED, RECEIVER, .settings = {"eager_budget=16m"}},
    {0},
};
