/* Sends that lack credit end early, by a cancel or with their sender, while the receiver holds or fetches them. */
#include "numbered.h"

#include <time.h>

/* ---- The cost of cancelling ---- */

enum { EAGER_WORDS = 4 * 1024 * 1024 / (8 + ENVELOPE), OFFERED_WORDS = 20000 };

static int64_t cpu_ms(void)
{
    struct timespec used;
    EXPECT(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) == 0);
    return (int64_t)used.tv_sec * 1000 + used.tv_nsec / 1000000;
}

/* Lets the sender take its next step, and returns the CPU time that this process has spent on it. */
static int64_t cost_of_step(struct side *side)
{
    int64_t before = cpu_ms();
    send_numbered(side, OTHER_TAG, 8, 0, NULL);
    recv_numbered(side, OTHER_TAG, 8, 0);
    return cpu_ms() - before;
}

static void compare_costs(struct side *side)
{
    int64_t queueing = cost_of_step(side);
    EXPECT_EQUAL(EAGER_WORDS + OFFERED_WORDS, counter_of(side, "queued_messages"));
    int64_t cancelling = cost_of_step(side);
    EXPECT_BELOW(EAGER_WORDS + 2, counter_of(side, "queued_messages"));
    EXPECT_BELOW(300 + 5 * queueing, cancelling);
}

static void queue_and_cancel(struct side *side)
{
    recv_numbered(side, OTHER_TAG, 8, 0);
    for (size_t i = 0; i < EAGER_WORDS + OFFERED_WORDS; i++)
        send_numbered(side, TAG, 8, i, side->done);
    send_numbered(side, OTHER_TAG, 8, 0, NULL);
    recv_numbered(side, OTHER_TAG, 8, 0);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    send_numbered(side, OTHER_TAG, 8, 0, NULL);
}

/* ---- Ending while fetches are under way ---- */

/* A message is two packets of smcuda, so that it can be cut in the middle. */
#define BUDGET "eager_budget=1m"
enum { SENDS = 400, SIZE = 20000, WITHIN_BUDGET = 1024 * 1024 / (SIZE + ENVELOPE) };

/* How the sends end. */
enum { CANCEL, SHUT_DOWN };

/* Returns how many messages came before one of another size, or the sender's loss. Their numbers must rise. */
static size_t receive_rest(struct side *side, size_t first, bool was_received[SENDS])
{
    static uint64_t data[SIZE / 8];
    for (size_t count = 0, least = first;; count++, least = data[0] + 1) {
        mcax_message_t message;
        mcax_status_t status = mcax_recv(side->mcax, side->peer, TAG, data, SIZE, &message, NULL);
        if (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, status) != MCAX_OK || message.size != SIZE)
            return count;
        EXPECT(data[0] >= least && data[0] < SENDS && is_numbered(data, SIZE, data[0]));
        was_received[data[0]] = true;
    }
}

/* Consumes enough to start a batch of fetches. The sender is stopped, so it has answered none when this returns. */
static size_t start_fetches(struct side *side, unsigned round)
{
    const size_t count = WITHIN_BUDGET / 2 + round % 16;
    EXPECT_SOON(polled_counter(side, "queued_messages") == SENDS);
    uint64_t before = counter_of(side, "prefetched_messages");
    stop_peer(side);
    for (size_t i = 0; i < count; i++)
        recv_numbered(side, TAG, SIZE, i);
    EXPECT_SOON(polled_counter(side, "prefetched_messages") > before);
    return count;
}

/* Each send has its own completion, and the receiver is told the result of each. */
static void send_and_end(struct side *side)
{
    mcax_completion_t *done[SENDS];
    bool has_completed[SENDS];
    for (size_t i = 0; i < SENDS; i++) {
        done[i] = new_completion(side);
        send_numbered(side, TAG, SIZE, i, done[i]);
    }
    channel_recv(side);
    if (this_case->variant == SHUT_DOWN)
        OK(mcax_shutdown(side->mcax, patience_ms()));
    for (size_t i = 0; this_case->variant == CANCEL && i < SENDS; i++)
        OK(mcax_cancel(done[i]));
    for (size_t i = 0; i < SENDS; i++) {
        mcax_status_t status = await(done[i]);
        has_completed[i] = status == MCAX_OK;
        if (!has_completed[i])
            EXPECT_EITHER(MCAX_CANCELLED, this_case->variant == CANCEL ? MCAX_CANCELLED : MCAX_PEER_LOST, status);
    }
    if (this_case->variant == CANCEL)
        send_numbered(side, TAG, 8, 0, NULL);
    for (size_t i = 0; i < SENDS; i++)
        channel_send(side, has_completed[i]);
}

static void receive_what_completed(struct side *side)
{
    open_context(side, NULL);
    for (unsigned round = 0; round < rounds(2); round++) {
        bool was_received[SENDS] = {0};
        struct side sender = start_peer(side, round);
        connect_sides(&sender);
        size_t first = start_fetches(&sender, round);
        channel_send(&sender, 0);
        resume_peer(&sender);
        /* In odd rounds the application goes on receiving, so that new fetches cross the sender's packets. */
        if (round % 2 == 0)
            EXPECT_SOON(polled_counter(side, "queued_messages") < 2 * WITHIN_BUDGET);
        receive_rest(&sender, first, was_received);
        for (size_t i = 0; i < SENDS; i++) {
            set_failure_note("round %u, message %zu", round, i);
            EXPECT_EQUAL(channel_recv(&sender), i < first || was_received[i]);
        }
        EXPECT_EQUAL(0, counter_of(side, "queued_messages"));
        dismiss_peer(&sender);
    }
}

static void connect_send_and_end(struct side *side)
{
    open_and_connect(side, NULL);
    send_and_end(side);
}

/* The first sender dies before it answers any fetch, and the others at various points of their answers. */
static void kill_senders(struct side *side)
{
    open_context(side, NULL);
    for (unsigned round = 0; round < rounds(3); round++) {
        bool was_received[SENDS] = {0};
        struct side sender = start_peer(side, round);
        connect_sides(&sender);
        size_t first = start_fetches(&sender, round);
        if (round > 0)
            resume_peer(&sender);
        for (size_t end = first + round * 37 % 200; first < end; first++)
            recv_numbered(&sender, TAG, SIZE, first);
        kill_peer(&sender);
        if (round % 2)
            await_loss(&sender);
        size_t count = receive_rest(&sender, first, was_received);
        for (size_t i = first; i < first + count; i++)
            EXPECT(was_received[i]);
        EXPECT_EQUAL(0, counter_of(side, "queued_messages"));
    }
}

const struct test_case prefetch_cases[] = {
    {"cancelling_costs_like_queueing",
     "Cancelling sends behind a long queue costs the receiver about as much as queueing them.", compare_costs,
     queue_and_cancel, .settings = {"eager_budget=4m"}},
    {"cancel_during_prefetch",
     "Of sends that are cancelled while they are fetched, exactly those that complete arrive.",
     receive_what_completed,
     connect_send_and_end,
     BARE | THREADED,
     CANCEL,
     {BUDGET}},
    {"close_during_prefetch",
     "If a sender closes while its messages are fetched, exactly the completed ones arrive.",
     receive_what_completed,
     connect_send_and_end,
     BARE | THREADED,
     SHUT_DOWN,
     {BUDGET}},
    {"death_during_prefetch",
     "If a sender dies while its messages are fetched, those that arrive have no gap.",
     kill_senders,
     connect_send_and_end,
     BARE | THREADED,
     CANCEL,
     {BUDGET, "verbose=-1"}},
    {0},
};
