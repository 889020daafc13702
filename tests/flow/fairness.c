/* Messages and bulk data to one peer take turns, so that a flood of either holds up neither. */
#include "numbered.h"

/* ---- Endless floods, which stop only when the other traffic has finished ---- */

enum { BATCH = 200, BULK_SIZE = 300000 };

static atomic_bool should_stop;
static mcax_remote_t *flooded_remote;

/* It waits for one batch only after it has posted the next, so that its queue does not run empty. */
static void flood(struct side *side, void (*post_batch)(struct side *, mcax_completion_t *))
{
    mcax_completion_t *done[] = {side->done, new_completion(side)};
    for (size_t i = 0; !should_stop; i++) {
        post_batch(side, done[i % 2]);
        OK(await(done[(i + 1) % 2]));
    }
    OK(await(done[0]));
    OK(await(done[1]));
}

static void post_messages(struct side *side, mcax_completion_t *done)
{
    for (size_t i = 0; i < BATCH; i++)
        send_numbered(side, TAG, UNIT, i, done);
}

static void post_puts(struct side *side, mcax_completion_t *done)
{
    (void)side;
    for (size_t i = 0; i < BATCH / 4; i++)
        OK(mcax_put(flooded_remote, 0, numbered_bytes(i), MAX_NUMBERED, done));
}

/* Thread 0 floods the peer, and thread 1 receives the peer's flood. An empty message ends it. */
static void exchange_floods(struct side *side)
{
    if (side->thread == 0) {
        flood(side, post_messages);
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
        return;
    }
    char data[UNIT];
    mcax_message_t message = {.size = UNIT};
    for (size_t i = 0; message.size > 0; i++) {
        OK(mcax_recv(side->mcax, side->peer, TAG, data, sizeof data, &message, NULL));
        EXPECT(is_numbered(data, message.size, i % BATCH));
    }
}

static void flood_with_puts(struct side *side)
{
    flood(side, post_puts);
}

/* Both sides do the same, so the answers to gets meet a flood too. */
static void move_bulk_during_messages(struct side *side)
{
    struct threads threads;
    publish_new_region(side, BULK_SIZE, READ_WRITE);
    mcax_remote_t *remote = attach_published(side);
    start_threads(&threads, side, 2, exchange_floods);
    for (unsigned round = 0; round < rounds(3); round++) {
        read_and_write(side, remote);
        exchange_messages(side, BULK_SIZE);
    }
    channel_barrier(side);
    should_stop = true;
    join_threads(&threads);
}

static void exchange_messages_during_puts(struct side *side)
{
    struct threads threads;
    publish_new_region(side, MAX_NUMBERED, READ_WRITE);
    flooded_remote = attach_published(side);
    start_threads(&threads, side, 1, flood_with_puts);
    for (unsigned round = 0; round < rounds(20); round++)
        exchange_messages(side, SMALL);
    channel_barrier(side);
    should_stop = true;
    join_threads(&threads);
    channel_barrier(side);
}

/* ---- The order on the wire ---- */

/*
 * An endless flood has gaps whenever its thread loses the core, and those would let starved traffic through. So this
 * queues far more messages than a btl holds for a stopped peer, and a put behind them, which must overtake most.
 */
enum { QUEUED = 600 };

static void queue_messages_then_put(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    read_and_write(side, remote);
    channel_barrier(side);
    stop_peer(side);
    for (size_t i = 0; i < QUEUED; i++)
        send_numbered(side, TAG, MAX_NUMBERED, i, side->done);
    OK(mcax_put(remote, 0, numbered_bytes(0), MAX_NUMBERED, side->done));
    resume_peer(side);
    OK(await(side->done));
}

static void expect_put_before_last_messages(struct side *side)
{
    const struct buffer *region = publish_new_region(side, MAX_NUMBERED, READ_WRITE).buffer;
    channel_barrier(side);
    for (size_t i = 0; i < QUEUED; i++) {
        recv_numbered(side, TAG, MAX_NUMBERED, i);
        if (i == QUEUED * 2 / 3)
            EXPECT(is_numbered(region->data, MAX_NUMBERED, 0));
    }
}

const struct test_case fairness_cases[] = {
    {"bulk_finishes_during_message_flood",
     "Puts, gets and large messages finish during an endless flood of small messages.", move_bulk_during_messages,
     move_bulk_during_messages, THREADED},
    {"messages_arrive_during_put_flood", "Messages arrive during an endless flood of puts.",
     exchange_messages_during_puts, exchange_messages_during_puts, THREADED},
    {"put_overtakes_queued_messages", "A put does not wait for the messages that were queued before it.",
     queue_messages_then_put, expect_put_before_last_messages, .settings = {"eager_budget=64m"}},
    {0},
};
