/* The credit of consumed messages comes back to the sender, whatever the consumer does next. */
#include "numbered.h"

/* This is room for BUDGET_UNITS messages of UNIT bytes, and for the empty one that the harness begins with. */
#define BUDGET "eager_budget=1048704"
enum { BUDGET_UNITS = 256 };

/* ---- Most of the budget is unreceived, so that what is left never adds up to a quarter of it ---- */

enum { UNRECEIVED_UNITS = 200, PING_SIZE = 1000 };

static void ping_beside_backlog(struct side *side)
{
    send_units(side, OTHER_TAG, 0, UNRECEIVED_UNITS);
    for (size_t i = 0; i < rounds(1000); i++) {
        send_numbered(side, TAG, PING_SIZE, i, NULL);
        recv_numbered(side, TAG, 8, i);
    }
    EXPECT_BELOW(rounds(1000) / 20, counter_of(side, "offered_messages"));
    send_numbered(side, THIRD_TAG, 8, 0, side->done);
    OK(await(side->done));
}

static void answer_pings(struct side *side)
{
    for (size_t i = 0; i < rounds(1000); i++) {
        recv_numbered(side, TAG, PING_SIZE, i);
        send_numbered(side, TAG, 8, i, NULL);
    }
}

/* ---- The consumer frees room for one more message, and then makes no further call ---- */

enum { SEND_FIRST, CONSUME_FIRST };

static void send_one_past_budget(struct side *side)
{
    send_units(side, TAG, 0, BUDGET_UNITS);
    if (this_case->variant == CONSUME_FIRST)
        channel_barrier(side);
    send_numbered(side, OTHER_TAG, UNIT, 0, side->done);
    OK(await(side->done));
    EXPECT_EQUAL(1, counter_of(side, "offered_messages"));
    channel_barrier(side);
}

static void consume_one_and_stop(struct side *side)
{
    EXPECT_SOON(polled_counter(side, "queued_messages") == BUDGET_UNITS + (this_case->variant == SEND_FIRST));
    recv_units(side, TAG, 0, 1);
    if (this_case->variant == CONSUME_FIRST)
        channel_barrier(side);
    channel_barrier(side);
    EXPECT_EQUAL(1, counter_of(side, "prefetched_messages"));
    recv_units(side, OTHER_TAG, 0, 1);
    recv_units(side, TAG, 1, BUDGET_UNITS - 1);
}

/* ---- A sender that never waits in mcax ---- */

/* The channel keeps the sender within an eighth of the budget of its receiver, without making it poll. */
enum { BATCH = 1024 * 1024 / 8 / (8 + ENVELOPE) };

static void only_send(struct side *side)
{
    for (size_t batch = 0; batch < rounds(80); batch++) {
        for (size_t i = 0; i < BATCH; i++)
            send_numbered(side, TAG, 8, i, side->done);
        channel_recv(side);
    }
    OK(await(side->done));
    EXPECT_BELOW(3, counter_of(side, "offered_messages"));
}

static void keep_up(struct side *side)
{
    for (size_t batch = 0; batch < rounds(80); batch++) {
        for (size_t i = 0; i < BATCH; i++)
            recv_numbered(side, TAG, 8, i);
        channel_send(side, 0);
    }
}

/* ---- The free part of the budget is split: the sender holds some of it, and the receiver owes the rest ---- */

static void send_into_split_credit(struct side *side)
{
    send_units(side, TAG, 0, BUDGET_UNITS - 2);
    channel_barrier(side);
    send_numbered(side, OTHER_TAG, 3 * UNIT, 0, side->done);
    OK(await(side->done));
    channel_barrier(side);
}

static void consume_two_and_stop(struct side *side)
{
    recv_units(side, TAG, 0, 2);
    channel_barrier(side);
    channel_barrier(side);
}

/* ---- The oldest message without credit is too large for the room that the consumer has freed ---- */

static void send_behind_large_offer(struct side *side)
{
    mcax_completion_t *large = new_completion(side);
    send_units(side, TAG, 0, BUDGET_UNITS);
    send_numbered(side, TAG, MAX_NUMBERED, 0, large);

    /* Until the credit has returned, a send lacks it too, and is withdrawn. */
    int64_t give_up = now_ms() + patience_ms();
    for (mcax_status_t status = MCAX_CANCELLED; status != MCAX_OK; status = await(side->done)) {
        EXPECT(now_ms() < give_up);
        send_numbered(side, OTHER_TAG, 8, 0, side->done);
        if (mcax_wait(side->done, MOMENT_MS) == MCAX_TIMEOUT)
            OK(mcax_cancel(side->done));
    }
    channel_barrier(side);
    OK(await(large));
}

static void consume_too_little_for_offer(struct side *side)
{
    EXPECT_SOON(polled_counter(side, "queued_messages") > BUDGET_UNITS);
    recv_units(side, TAG, 0, 2);
    channel_barrier(side);
    recv_units(side, TAG, 2, BUDGET_UNITS - 2);
    recv_numbered(side, TAG, MAX_NUMBERED, 0);
}

/* ---- Unequal sizes ---- */

/* With unequal sizes, each batch leaves a remainder of credit that is too small for the next message. */
enum { UNEQUAL_MESSAGES = 4000 };

static size_t unequal_size(size_t number)
{
    return 8 + number * number * 7919 % 16001;
}

static void post_unequal_sizes(struct side *side)
{
    for (size_t i = 0; i < UNEQUAL_MESSAGES; i++)
        send_numbered(side, TAG, unequal_size(i), i, side->done);
    OK(await(side->done));
    channel_send(side, counter_of(side, "offered_messages"));
}

static void receive_unequal_sizes(struct side *side)
{
    EXPECT_SOON(polled_counter(side, "queued_messages") == UNEQUAL_MESSAGES);
    for (size_t i = 0; i < UNEQUAL_MESSAGES; i++)
        recv_numbered(side, TAG, unequal_size(i), i);
    uint64_t round_trips = channel_recv(side) - counter_of(side, "prefetched_messages");
    EXPECT_BELOW(UNEQUAL_MESSAGES / 20, round_trips);
}

const struct test_case credit_cases[] = {
    {"rest_of_budget_keeps_returning",
     "While most of eager_budget is unreceived, the rest serves other tags again and again.", ping_beside_backlog,
     answer_pings, .settings = {BUDGET}},
    {"waiting_send_completes_once_it_fits",
     "A send that lacked credit completes with no receive once there is room for it.",
     send_one_past_budget,
     consume_one_and_stop,
     THREADED,
     SEND_FIRST,
     {BUDGET}},
    {"send_that_fits_completes_after_consumer_stops",
     "A send that fits eager_budget completes with no receive, though its credit is still owed.",
     send_one_past_budget,
     consume_one_and_stop,
     THREADED,
     CONSUME_FIRST,
     {BUDGET}},
    {"pure_sender_stays_eager", "A process that only sends sees its credit return, and so needs no rendezvous.",
     only_send, keep_up, .settings = {BUDGET}},
    {"send_that_fits_split_credit_completes",
     "A send that fits eager_budget completes, though neither side's credit alone covers it.", send_into_split_credit,
     consume_two_and_stop, .settings = {BUDGET}},
    {"large_offer_strands_no_credit", "Credit returns though it is too little for the oldest send that lacks it.",
     send_behind_large_offer, consume_too_little_for_offer, .settings = {BUDGET}},
    {"unequal_sizes_stay_batched",
     "Posted messages of unequal sizes are fetched in batches to the end of a long backlog.", receive_unequal_sizes,
     post_unequal_sizes, .settings = {"eager_budget=256k"}},
    {0},
};
