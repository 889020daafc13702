/* Messages whose tag is not known in full: mcax_probe_masked and mcax_discard. */
#include "../harness.h"

/* A tag here is a family in its high half, and a number in its low half. */
#define FAMILY ((uint64_t)UINT32_MAX << 32)
#define TAG_OF(family, number) ((uint64_t)(family) << 32 | (number))

enum { WANTED = 1, OTHER, ABSENT };

/* Starts each send that the lead asks for, and reports the result of them all when it asks for UINT64_MAX. */
static void send_on_request(struct side *side)
{
    for (uint64_t tag; (tag = channel_recv(side)) != UINT64_MAX;)
        start_send(side, tag, channel_recv(side), tag);
    channel_send(side, await(side->done) == MCAX_OK);
}

/* Tags have no order among themselves, so this waits until the message is queued. A probe that fails has polled. */
static void request_message(struct side *side, uint64_t tag, size_t size)
{
    uint64_t queued = counter_of(side, "queued_messages");
    channel_send(side, tag);
    channel_send(side, size);
    EXPECT_SOON(mcax_probe(side->mcax, side->peer, TAG_OF(ABSENT, 0), NULL, 0) == MCAX_TIMEOUT &&
                counter_of(side, "queued_messages") > queued);
}

static void expect_sends_to_succeed(struct side *side)
{
    channel_send(side, UINT64_MAX);
    EXPECT(channel_recv(side));
}

static void expect_earliest(struct side *side, mcax_peer_t from, uint64_t tag, uint64_t mask, mcax_message_t expected)
{
    mcax_message_t message = {0};
    OK(mcax_probe_masked(side->mcax, from, tag, mask, &message, 0));
    EXPECT_EQUAL(expected.tag, message.tag);
    EXPECT_EQUAL(expected.size, message.size);
    EXPECT_EQUAL(expected.from, message.from);
}

static size_t discard(struct side *side, mcax_peer_t from, uint64_t tag, uint64_t mask)
{
    size_t count = SIZE_MAX;
    OK(mcax_discard(side->mcax, from, tag, mask, &count));
    return count;
}

static void probe_families(struct side *side)
{
    struct side second = start_peer(side, 1);
    const mcax_message_t sent[] = {
        {side->peer, SMALL, TAG_OF(OTHER, 5)}, {second.peer, 300 * KIB, TAG_OF(WANTED, 9)},
        {side->peer, 0, TAG_OF(WANTED, 2)},    {side->peer, 100, TAG_OF(WANTED, 9)},
        {side->peer, 200, TAG_OF(WANTED, 2)},  {second.peer, SMALL, TAG_OF(WANTED, 1)},
    };
    for (size_t i = 0; i < COUNT_OF(sent); i++)
        request_message(sent[i].from == side->peer ? side : &second, sent[i].tag, sent[i].size);

    expect_earliest(side, MCAX_ANY_PEER, UINT64_MAX, 0, sent[0]);
    expect_earliest(side, second.peer, 0, 0, sent[1]);
    expect_earliest(side, side->peer, TAG_OF(WANTED, 77), FAMILY, sent[2]);
    expect_earliest(side, side->peer, TAG_OF(WANTED, 9), UINT64_MAX, sent[3]);
    expect_earliest(side, MCAX_ANY_PEER, TAG_OF(ABSENT, 1), ~FAMILY, sent[5]);
    EXPECT_ERROR(side, MCAX_TIMEOUT, mcax_probe_masked(side->mcax, second.peer, TAG_OF(OTHER, 0), FAMILY, NULL, 1));
    for (size_t i = 1; i < COUNT_OF(sent); i++) {
        set_failure_note("message %zu", i);
        expect_earliest(side, MCAX_ANY_PEER, TAG_OF(WANTED, 0), FAMILY, sent[i]);
        recv_pattern(sent[i].from == side->peer ? side : &second, sent[i].tag, sent[i].size, sent[i].tag);
    }
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe_masked(side->mcax, MCAX_ANY_PEER, TAG_OF(WANTED, 0), FAMILY, NULL, 0));

    /* A peer's discard leaves the other's messages. A lost peer's can be found and discarded until none is left. */
    request_message(&second, TAG_OF(OTHER, 6), SMALL);
    request_message(&second, TAG_OF(WANTED, 6), SMALL);
    expect_sends_to_succeed(&second);
    dismiss_peer(&second);
    await_loss(&second);
    EXPECT_EQUAL(1, discard(side, second.peer, TAG_OF(OTHER, 0), FAMILY));
    expect_earliest(side, second.peer, 0, 0, (mcax_message_t){second.peer, SMALL, TAG_OF(WANTED, 6)});
    EXPECT_EQUAL(2, discard(side, MCAX_ANY_PEER, 0, 0));
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_probe_masked(side->mcax, second.peer, 0, 0, NULL, patience_ms()));
    expect_sends_to_succeed(side);
}

static void probe_before_arrival(struct side *side)
{
    mcax_message_t message = {0};
    channel_barrier(side);
    OK(mcax_probe_masked(side->mcax, MCAX_ANY_PEER, TAG_OF(WANTED, 0), FAMILY, &message, patience_ms()));
    EXPECT(message.from == side->peer && message.tag == TAG_OF(WANTED, 4) && message.size == SMALL);

    EXPECT_ERROR(side, MCAX_INVALID, mcax_probe_masked(NULL, side->peer, 0, 0, &message, 0));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_probe_masked(side->mcax, side->peer + 1000000, 0, 0, &message, 0));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_discard(NULL, side->peer, 0, 0, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_discard(side->mcax, side->peer + 1000000, 0, 0, NULL));
    recv_pattern(side, message.tag, SMALL, 4);
}

static void send_other_then_wanted(struct side *side)
{
    channel_barrier(side);
    send_pattern(side, TAG_OF(OTHER, 4), SMALL, 0);
    sleep_ms(MOMENT_MS);
    send_pattern(side, TAG_OF(WANTED, 4), SMALL, 4);
}

static void count_call(void *calls, const mcax_message_t *message, const void *data)
{
    EXPECT(host_has_pattern(data, message->size, message->tag));
    ++*(unsigned *)calls;
}

static void discard_a_family(struct side *side)
{
    enum { DISCARDED = 13 };
    unsigned calls = 0;
    request_message(side, TAG_OF(WANTED, 100), SMALL);
    OK(mcax_on_message(side->mcax, TAG_OF(WANTED, 100), count_call, &calls));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe_masked(side->mcax, side->peer, 0, 0, NULL, 0));
    for (size_t i = 0; i < DISCARDED; i++) {
        request_message(side, TAG_OF(WANTED, i % 4), i == 7 ? LARGE : mixed_size(i));
        request_message(side, TAG_OF(OTHER, i % 2), mixed_size(i + 1));
    }

    EXPECT_EQUAL(0, discard(side, side->peer, TAG_OF(ABSENT, 0), FAMILY));
    EXPECT_EQUAL(DISCARDED, discard(side, side->peer, TAG_OF(WANTED, 0), FAMILY));
    OK(mcax_discard(side->mcax, MCAX_ANY_PEER, TAG_OF(WANTED, 0), FAMILY, NULL));
    for (size_t i = 0; i < DISCARDED; i++)
        recv_pattern(side, TAG_OF(OTHER, i % 2), mixed_size(i + 1), TAG_OF(OTHER, i % 2));
    OK(mcax_progress(side->mcax, patience_ms()));
    EXPECT(calls == 1 && counter_of(side, "queued_messages") == 0);

    request_message(side, TAG_OF(WANTED, 0), 500);
    recv_pattern(side, TAG_OF(WANTED, 0), 500, TAG_OF(WANTED, 0));
    expect_sends_to_succeed(side);
}

static void probe_for_family(struct side *side)
{
    OK(mcax_probe_masked(side->mcax, side->peer, TAG_OF(WANTED, 0), FAMILY, NULL, patience_ms()));
}

/* Both probes begin while the message is hidden by its callback. */
static void remove_callback_under_probes(struct side *side)
{
    struct threads prober;
    unsigned calls = 0;
    OK(mcax_on_message(side->mcax, TAG_OF(WANTED, 1), count_call, &calls));
    OK(mcax_probe_later(side->mcax, side->peer, TAG_OF(WANTED, 1), NULL, side->done));
    request_message(side, TAG_OF(WANTED, 1), SMALL);
    start_threads(&prober, side, 1, probe_for_family);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    OK(mcax_on_message(side->mcax, TAG_OF(WANTED, 1), NULL, NULL));
    OK(await(side->done));
    join_threads(&prober);
    recv_pattern(side, TAG_OF(WANTED, 1), SMALL, TAG_OF(WANTED, 1));
    expect_sends_to_succeed(side);
}

/* Each round's messages take half of an eager_budget of 64 KiB. Without new credit, a send would wait for a receive. */
enum { ROUNDS = 8, PER_ROUND = 200 };

static void discard_every_round(struct side *side)
{
    for (unsigned round = 0; round < ROUNDS; round++) {
        set_failure_note("round %u", round);
        await_arrival(side, TAG_OF(OTHER, round));
        EXPECT_SOON(counter_of(side, "queued_messages") == PER_ROUND + 1);
        channel_barrier(side);
        EXPECT_EQUAL(PER_ROUND + 1, discard(side, side->peer, 0, 0));
        channel_barrier(side);
    }
}

static void send_half_a_budget_every_round(struct side *side)
{
    char data[SMALL] = {0};
    for (unsigned round = 0; round < ROUNDS; round++) {
        set_failure_note("round %u", round);
        for (size_t i = 0; i < PER_ROUND; i++)
            OK(mcax_send(side->mcax, side->peer, TAG_OF(WANTED, i % 7), data, sizeof data, side->done));
        OK(mcax_send(side->mcax, side->peer, TAG_OF(OTHER, round), data, sizeof data, side->done));
        OK(await(side->done));
        channel_barrier(side);
        channel_barrier(side);
    }
}

const struct test_case mask_cases[] = {
    {"masked_probe_finds_the_earliest",
     "A masked probe finds the earliest matching message, of one peer or of all, and also of a lost one.",
     probe_families, send_on_request, ONCE_PER_BTL},
    {"masked_probe_waits", "A masked probe waits for a matching message, and other messages do not end it.",
     probe_before_arrival, send_other_then_wanted, SELF | ONCE_PER_BTL},
    {"masked_probe_sees_what_a_callback_hid", "Removing a callback ends the probes that wait for its messages.",
     remove_callback_under_probes, send_on_request, FIRST_ONLY | THREADED},
    {"discard_drops_what_matches",
     "mcax_discard drops the matching messages of any size and no others, and their sends succeed.", discard_a_family,
     send_on_request, SELF},
    {"discard_frees_the_budget", "After mcax_discard, small sends complete again with no receive.", discard_every_round,
     send_half_a_budget_every_round, SELF | ONCE_PER_BTL, .settings = {"eager_budget=64k"}},
    {0},
};
