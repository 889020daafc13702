/*
 * One paused sender. A single peer can never exceed eager_budget, so in each case peer 1, the filler, first takes up
 * nearly all of it. Peer 0 then adds to the backlog, and is paused.
 */
#include "numbered.h"

#define BUDGET "eager_budget=1m"
#define ENDLESS_PATIENCE "backlog_patience=1h"

/* A sender is paused once more than 32 KiB of its messages wait. FILLED of the filler's messages stay queued. */
enum { BUDGET_UNITS = 256, FILLED = BUDGET_UNITS - 2, UNITS_TO_PAUSE = 9, HELD = 50, FILLER_TAG = THIRD_TAG + 1 };

/* ---- Steps ---- */

static struct side await_filler(struct side *side)
{
    struct side filler = start_peer(side, 1);
    EXPECT_SOON(polled_counter(side, "queued_messages") == BUDGET_UNITS);
    return filler;
}

/* Only tags that the application has begun to consume count, so this receives one message with each. */
static struct side start_filler(struct side *side)
{
    struct side filler = await_filler(side);
    recv_units(&filler, FILLER_TAG, 0, 1);
    recv_units(&filler, TAG, 0, 1);
    channel_barrier(side);
    return filler;
}

/* Every peer function starts with this. It returns true in the filler, and in peer 0 waits until that is done. */
static bool play_filler(struct side *side)
{
    if (side->number == 0) {
        channel_barrier(side);
        return false;
    }
    send_units(side, FILLER_TAG, 0, BUDGET_UNITS - 2);
    send_units(side, TAG, 0, 2);
    return true;
}

/* Sends until a send stays unsent, and cancels that one. Returns how many were sent, and tells the lead too. */
static size_t send_until_paused(struct side *side)
{
    send_units(side, TAG, 0, UNITS_TO_PAUSE);
    recv_numbered(side, OTHER_TAG, 8, 0);
    size_t sent = UNITS_TO_PAUSE;
    for (;; sent++) {
        send_numbered(side, TAG, UNIT, sent, side->done);
        if (mcax_wait(side->done, MOMENT_MS) == MCAX_OK)
            continue;
        OK(mcax_cancel(side->done));
        if (EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done)) == MCAX_CANCELLED)
            break;
    }
    EXPECT_EQUAL(0, counter_of(side, "offered_messages")); /* so it was no lack of credit that held the send */
    channel_send(side, sent);
    return sent;
}

static size_t await_pause(struct side *side)
{
    EXPECT_SOON(polled_counter(side, "pauses") == 1);
    send_numbered(side, OTHER_TAG, 8, 0, NULL);
    return channel_recv(side);
}

static void post_held_sends(struct side *side, size_t first, mcax_completion_t *done)
{
    for (size_t i = first; i < first + HELD; i++)
        send_numbered(side, TAG, UNIT, i, done);
}

/* ---- While a pause lasts ---- */

static void use_other_traffic(struct side *side)
{
    if (play_filler(side))
        return;
    mcax_completion_t *held = new_completion(side);
    post_held_sends(side, send_until_paused(side), held);
    exchange_messages(side, SMALL);
    exchange_messages(side, MIB);
    read_and_write(side, attach_published(side));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(held, 0));
    channel_barrier(side);
    OK(await(held));
}

static void serve_other_traffic(struct side *side)
{
    struct side filler = start_filler(side);
    size_t sent = await_pause(side);
    exchange_messages(side, SMALL);
    exchange_messages(side, MIB);
    publish_new_region(side, 100 * KIB, READ_WRITE);
    channel_barrier(side);
    EXPECT_EQUAL(FILLED + sent, polled_counter(side, "queued_messages"));
    recv_units(side, TAG, 0, sent + HELD);
    dismiss_peer(&filler);
}

/* The cancelled sends lie between those that stay. */
static void cancel_held_sends(struct side *side)
{
    if (play_filler(side))
        return;
    mcax_completion_t *cancelled = new_completion(side);
    for (size_t i = send_until_paused(side), end = i + HELD; i < end; i++) {
        send_numbered(side, TAG, 8, NUMBERS - 1, cancelled);
        send_numbered(side, TAG, UNIT, i, side->done);
    }
    OK(mcax_cancel(cancelled));
    EXPECT_STATUS(MCAX_CANCELLED, await(cancelled));
    channel_barrier(side);
    OK(await(side->done));
}

static void receive_uncancelled(struct side *side)
{
    struct side filler = start_filler(side);
    size_t sent = await_pause(side);
    channel_barrier(side);
    recv_units(side, TAG, 0, sent + HELD);
    recv_units(&filler, TAG, 1, 1);
    EXPECT(nothing_arrives(side, TAG));
    dismiss_peer(&filler);
}

/* ---- Loss during a pause ---- */

enum { SENDER_DIES, SENDER_CLOSES, RECEIVER_DISCONNECTS };

static void hold_sends_until_loss(struct side *side)
{
    if (play_filler(side))
        return;
    post_held_sends(side, send_until_paused(side), side->done);
    channel_barrier(side);
    if (this_case->variant == RECEIVER_DISCONNECTS)
        EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
}

static void lose_paused_sender(struct side *side)
{
    struct side filler = start_filler(side);
    size_t sent = await_pause(side);
    channel_barrier(side);
    EXPECT_SOON(polled_counter(side, "queued_messages") == FILLED + sent);
    if (this_case->variant == RECEIVER_DISCONNECTS)
        OK(mcax_disconnect(side->mcax, side->peer));
    if (this_case->variant == SENDER_DIES)
        kill_peer(side);
    else
        dismiss_peer(side);
    await_loss(side);
    recv_units(side, TAG, 0, sent);
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    sleep_ms(MOMENT_MS); /* the timer that watched the pause fires once more */
    recv_units(&filler, FILLER_TAG, 1, FILLED - 1);
    recv_units(&filler, TAG, 1, 1);
    EXPECT_EQUAL(0, counter_of(side, "queued_messages"));
    dismiss_peer(&filler);
}

/* ---- Order across many pauses ---- */

enum { THREADS = 3, NUMBERS_PER_THREAD = NUMBERS / 4, POSTED_AT_ONCE = 16 };

static size_t size_of(size_t number)
{
    static const size_t sizes[] = {8, MAX_NUMBERED, 1000, 16392, 40, 40000, UNIT};
    return sizes[number % COUNT_OF(sizes)];
}

/* Thread 0 blocks in each send, and the others post several. */
static void send_sequence(struct side *side)
{
    for (size_t i = 0; i < rounds(500); i++) {
        size_t number = side->thread * NUMBERS_PER_THREAD + i;
        send_numbered(side, TAG, size_of(number), number, side->thread == 0 ? NULL : side->done);
        if (i % POSTED_AT_ONCE == 0)
            OK(await(side->done));
    }
    OK(await(side->done));
}

static void send_from_threads(struct side *side)
{
    if (!play_filler(side))
        in_threads(side, THREADS, send_sequence);
}

/* The receiver lets a backlog build up now and then, since one that keeps up pauses nobody. */
static void receive_sequences(struct side *side)
{
    static uint64_t data[MAX_NUMBERED / 8];
    size_t received[THREADS] = {0};
    struct side filler = start_filler(side);
    EXPECT_SOON(polled_counter(side, "pauses") > 0);
    for (size_t i = 0; i < THREADS * rounds(500); i++) {
        mcax_message_t message;
        if (i % 32 == 0)
            EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, 1));
        OK(mcax_recv(side->mcax, side->peer, TAG, data, sizeof data, &message, NULL));
        size_t thread = data[0] / NUMBERS_PER_THREAD;
        EXPECT(thread < THREADS);
        EXPECT_EQUAL(received[thread]++, data[0] % NUMBERS_PER_THREAD);
        EXPECT_EQUAL(size_of(data[0]), message.size);
        EXPECT(is_numbered(data, message.size, data[0]));
    }
    EXPECT(counter_of(side, "pauses") > 1);
    dismiss_peer(&filler);
}

/* ---- Messages that nobody receives ---- */

enum { ALONE, BESIDE_CONSUMED, NO_PATIENCE };

/* The first few go ahead, so that the pause has begun before the rest is sent. */
static void send_whole_budget(struct side *side)
{
    if (play_filler(side)) {
        for (size_t i = 0; this_case->variant == BESIDE_CONSUMED && channel_recv(side); i++)
            send_numbered(side, TAG, 8, i, NULL);
        return;
    }
    send_units(side, TAG, 0, UNITS_TO_PAUSE);
    recv_numbered(side, OTHER_TAG, 8, 0);
    send_units(side, TAG, UNITS_TO_PAUSE, BUDGET_UNITS - UNITS_TO_PAUSE);
    channel_send(side, 0);
}

/* Each message is queued before it is received, so that it counts as consumed backlog. */
static void consume_until_sender_is_done(struct side *side, struct side *other)
{
    int64_t give_up = now_ms() + patience_ms();
    recv_units(other, TAG, 1, 1);
    for (size_t i = 0; !channel_is_readable(side); i++) {
        EXPECT(now_ms() < give_up);
        channel_send(other, true);
        await_arrival(other, TAG);
        recv_numbered(other, TAG, 8, i);
    }
    channel_send(other, false);
}

static void ignore_sender(struct side *side)
{
    struct side filler = start_filler(side);
    EXPECT_SOON(polled_counter(side, "queued_messages") == FILLED + UNITS_TO_PAUSE);
    send_numbered(side, OTHER_TAG, 8, 0, NULL);
    if (this_case->variant == BESIDE_CONSUMED)
        consume_until_sender_is_done(side, &filler);
    channel_recv(side);
    EXPECT_EQUAL(this_case->variant != NO_PATIENCE, counter_of(side, "pauses") > 0);
    EXPECT_BELOW(10, counter_of(side, "pauses")); /* the allowance doubles each time */
    recv_units(side, TAG, 0, BUDGET_UNITS);
    dismiss_peer(&filler);
}

/* ---- Backlogs that must pause nobody ---- */

enum { NEVER_RECEIVED, OF_LOST_PEER };

/* Peer 0's own tag is being consumed, so the filler's messages would get it paused if they counted. */
static void receive_beside_idle_backlog(struct side *side)
{
    struct side filler = await_filler(side);
    recv_units(&filler, TAG, 0, 1);
    if (this_case->variant == OF_LOST_PEER) {
        recv_units(&filler, FILLER_TAG, 0, 1);
        dismiss_peer(&filler);
        await_loss(&filler);
    }
    channel_barrier(side);
    channel_recv(side);
    EXPECT_SOON(polled_counter(side, "queued_messages") >= FILLED + BUDGET_UNITS / 2);
    EXPECT_EQUAL(0, counter_of(side, "pauses"));
    recv_units(side, TAG, 0, BUDGET_UNITS / 2);
    if (this_case->variant == NEVER_RECEIVED)
        dismiss_peer(&filler);
}

static void send_half_of_budget(struct side *side)
{
    if (play_filler(side))
        return;
    send_units(side, TAG, 0, BUDGET_UNITS / 2);
    channel_send(side, 0);
}

const struct test_case pause_cases[] = {
    {"pause_holds_only_one_tag", "A paused sender's other tags, puts and gets go on.", serve_other_traffic,
     use_other_traffic, THREADED, .settings = {BUDGET, ENDLESS_PATIENCE}},
    {"held_sends_can_be_cancelled", "Sends that a pause holds can be cancelled, and the others keep their order.",
     receive_uncancelled, cancel_held_sends, .settings = {BUDGET, ENDLESS_PATIENCE}},
    {"paused_sender_dies",
     "What a paused sender had sent can be received after its death.",
     lose_paused_sender,
     hold_sends_until_loss,
     THREADED,
     SENDER_DIES,
     {BUDGET, ENDLESS_PATIENCE, "verbose=-1"}},
    {"paused_sender_closes",
     "A pause does not hold up its sender's close.",
     lose_paused_sender,
     hold_sends_until_loss,
     THREADED,
     SENDER_CLOSES,
     {BUDGET, ENDLESS_PATIENCE}},
    {"held_sends_fail_with_their_peer",
     "Sends that a pause holds fail when the receiver disconnects.",
     lose_paused_sender,
     hold_sends_until_loss,
     THREADED,
     RECEIVER_DISCONNECTS,
     {BUDGET, ENDLESS_PATIENCE}},
    {"order_holds_across_pauses", "Each thread's messages keep their order across pauses, fragmented ones too.",
     receive_sequences, send_from_threads, THREADED, .settings = {BUDGET, ENDLESS_PATIENCE, "btl_ucx_piece_size=16k"}},
    {"unreceived_sends_outlast_a_pause",
     "Sends within eager_budget complete, though the receiver makes no call.",
     ignore_sender,
     send_whole_budget,
     THREADED,
     ALONE,
     {BUDGET}},
    {"unreceived_sends_complete_beside_received_ones",
     "Sends within eager_budget complete while the receiver takes only another peer's messages with that tag.",
     ignore_sender,
     send_whole_budget,
     THREADED,
     BESIDE_CONSUMED,
     {BUDGET}},
    {"no_patience_never_pauses",
     "With backlog_patience=0, no sender is paused.",
     ignore_sender,
     send_whole_budget,
     0,
     NO_PATIENCE,
     {BUDGET, "backlog_patience=0"}},
    {"unreceived_backlog_pauses_nobody",
     "Messages that nobody receives do not slow the senders of other tags.",
     receive_beside_idle_backlog,
     send_half_of_budget,
     0,
     NEVER_RECEIVED,
     {BUDGET, ENDLESS_PATIENCE}},
    {"lost_peers_backlog_pauses_nobody",
     "What a lost peer has left behind does not slow other senders.",
     receive_beside_idle_backlog,
     send_half_of_budget,
     0,
     OF_LOST_PEER,
     {BUDGET, ENDLESS_PATIENCE}},
    {0},
};
