/* Many threads calling into one context at the same time. */
#include "../harness.h"

enum { TAG = 100, THREADS = 4, WINDOW = 13, SLICE = 300001 };

/*
 * These are set before the threads start. Only one side of a case uses each, so the self configurations are safe too.
 */
static mcax_remote_t *shared_remote;
static mcax_completion_t *handed_over;
static struct buffer *handed_buffers[3];

/* ---- Messages ---- */

static uint64_t seed_of(const struct side *side, size_t index)
{
    return index * MAX_THREADS + side->thread;
}

/* Each thread uses its index as its tag, and keeps WINDOW sends in flight. */
static void send_sequence(struct side *side)
{
    for (size_t first = 0; first < rounds(8) * WINDOW; first += WINDOW) {
        struct buffer *buffers[WINDOW];
        for (size_t i = 0; i < WINDOW; i++)
            buffers[i] = start_send(side, side->thread, mixed_size(first + i), seed_of(side, first + i));
        OK(await(side->done));
        for (size_t i = 0; i < WINDOW; i++)
            buffer_free(buffers[i]);
    }
}

static void receive_sequence(struct side *side)
{
    for (size_t i = 0; i < rounds(8) * WINDOW; i++) {
        set_failure_note("message %zu of thread %u", i, side->thread);
        recv_pattern(side, side->thread, mixed_size(i), seed_of(side, i));
    }
}

static void send_sequences(struct side *side)
{
    in_threads(side, THREADS, send_sequence);
}

static void receive_sequences(struct side *side)
{
    in_threads(side, THREADS, receive_sequence);
}

static void send_and_receive_sequences(struct side *side)
{
    struct threads senders;
    start_threads(&senders, side, THREADS, send_sequence);
    receive_sequences(side);
    join_threads(&senders);
}

/* A message's size identifies its thread, and its seed is its position in that thread's order. */
static void send_under_one_tag(struct side *side)
{
    for (size_t i = 0; i < rounds(1000); i++)
        start_send(side, TAG, SMALL + side->thread, i);
    OK(await(side->done));
}

static void share_one_tag(struct side *side)
{
    in_threads(side, THREADS, send_under_one_tag);
}

static void sort_by_thread(struct side *side)
{
    size_t received[THREADS] = {0};
    for (size_t i = 0; i < THREADS * rounds(1000); i++) {
        mcax_message_t next;
        OK(mcax_probe(side->mcax, side->peer, TAG, &next, patience_ms()));
        EXPECT(next.size >= SMALL && next.size < SMALL + THREADS);
        recv_pattern(side, TAG, next.size, received[next.size - SMALL]++);
    }
    EXPECT(nothing_arrives(side, TAG));
}

/* ---- One remote ---- */

/* The region is one word that nobody writes, followed by a slice for each thread. */
static size_t slice_at(unsigned thread)
{
    return sizeof(uint64_t) + (size_t)thread * SLICE;
}

static void write_own_slice(struct side *side)
{
    size_t offset = slice_at(side->thread);
    for (size_t i = 0; i < rounds(40); i++) {
        set_failure_note("round %zu of thread %u", i, side->thread);
        size_t size = mixed_size(i + side->thread);
        struct buffer *buffer = buffer_new(side, size, seed_of(side, i));
        OK(mcax_put(shared_remote, offset, buffer->data, size, side->done));
        OK(await(side->done));
        fill(buffer, BLANK);
        OK(mcax_get(shared_remote, offset, buffer->data, size, NULL));
        EXPECT(has_pattern(buffer, seed_of(side, i)));
        buffer_free(buffer);
    }
    OK(mcax_put(shared_remote, offset, buffer_new(side, SLICE, side->thread)->data, SLICE, NULL));
}

static void write_from_threads(struct side *side)
{
    shared_remote = attach_published(side);
    in_threads(side, THREADS, write_own_slice);
    channel_barrier(side);
}

static void own_slices(struct side *side)
{
    struct published_region published = publish_new_region(side, slice_at(THREADS), READ_WRITE);
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
    EXPECT(part_has_pattern(published.buffer, 0, slice_at(0), TARGET_SEED, 0));
    for (unsigned thread = 0; thread < THREADS; thread++)
        EXPECT(part_has_pattern(published.buffer, slice_at(thread), SLICE, thread, 0));
}

/* ---- Operations that one thread starts and another waits for ---- */

static void start_and_exit(struct side *side)
{
    side->done = handed_over;
    handed_buffers[0] = start_send(side, TAG, SLICE, 1);
    handed_buffers[1] = start_recv(side, TAG + 1, SLICE);
    handed_buffers[2] = buffer_new(side, SLICE, BLANK);
    OK(mcax_get(shared_remote, 0, handed_buffers[2]->data, SLICE, handed_over));
}

static void finish_for_another(struct side *side)
{
    (void)side;
    OK(await(handed_over));
    EXPECT(has_pattern(handed_buffers[1], 2) && has_pattern(handed_buffers[2], TARGET_SEED));
    for (size_t i = 0; i < COUNT_OF(handed_buffers); i++)
        buffer_free(handed_buffers[i]);
}

static void hand_work_over(struct side *side)
{
    shared_remote = attach_published(side);
    handed_over = side->done;
    for (unsigned round = 0; round < rounds(20); round++) {
        in_threads(side, 1, start_and_exit);
        channel_barrier(side);
        in_threads(side, 1, finish_for_another);
    }
}

static void answer_exited_threads(struct side *side)
{
    own_region(side);
    for (unsigned round = 0; round < rounds(20); round++) {
        channel_barrier(side);
        recv_pattern(side, TAG, SLICE, 1);
        send_pattern(side, TAG + 1, SLICE, 2);
    }
}

/* ---- Sleeping waiters ---- */

static void sleep_and_reply(struct side *side)
{
    for (unsigned round = 0; round < rounds(10); round++) {
        if (side->thread % 2 == 0)
            await_arrival(side, side->thread);
        recv_pattern(side, side->thread, SMALL, round);
        send_pattern(side, TAG, SMALL, side->thread);
    }
}

static void sleep_in_threads(struct side *side)
{
    in_threads(side, MAX_THREADS, sleep_and_reply);
}

/* Sends one message at a time and waits for its reply, so that no later message can make up for a lost wake-up. */
static void wake_each_sleeper(struct side *side)
{
    for (unsigned round = 0; round < rounds(10); round++) {
        for (unsigned i = 0; i < MAX_THREADS; i++) {
            unsigned thread = (3 * i + round) % MAX_THREADS;
            set_failure_note("round %u, thread %u", round, thread);
            if (round % 2 == 0)
                sleep_ms(1);
            send_pattern(side, thread, SMALL, round);
            recv_pattern(side, TAG, SMALL, thread);
        }
    }
}

/* ---- Connections ---- */

static mcax_peer_t ids[MAX_THREADS];

static void connect_thread(struct side *side)
{
    OK(mcax_connect(side->mcax, side->address, &ids[side->thread], NULL));
}

static void connect_from_threads(struct side *side)
{
    for (unsigned round = 0; round < rounds(5); round++) {
        in_threads(side, MAX_THREADS, connect_thread);
        for (unsigned thread = 1; thread < MAX_THREADS; thread++)
            EXPECT_EQUAL(ids[0], ids[thread]);
        OK(mcax_disconnect(side->mcax, ids[0]));
    }
}

static atomic_uint working;

/* Each thread repeats a different kind of blocking operation. */
static mcax_status_t work_once(struct side *side, struct buffer *buffer)
{
    switch (side->thread) {
    case 0:
        return mcax_put(shared_remote, 0, buffer->data, SLICE, NULL);
    case 1:
        return mcax_get(shared_remote, SLICE, buffer->data, SLICE, NULL);
    case 2:
        return mcax_put(shared_remote, 2 * (uint64_t)SLICE, buffer->data, SMALL, NULL);
    case 3:
        return mcax_send(side->mcax, side->peer, TAG, buffer->data, SMALL, NULL);
    case 4:
        return mcax_send(side->mcax, side->peer, TAG, buffer->data, SLICE, NULL);
    default:
        return mcax_recv(side->mcax, side->peer, TAG, buffer->data, SLICE, NULL, NULL);
    }
}

static void work_until_loss(struct side *side)
{
    struct buffer *buffer = buffer_new(side, SLICE, 1);
    working++;
    while (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, work_once(side, buffer)) == MCAX_OK)
        continue;
    EXPECT_ERROR(side, MCAX_PEER_LOST, work_once(side, buffer));
    buffer_free(buffer);
}

static void disconnect_under_threads(struct side *side)
{
    for (unsigned round = 0; round < rounds(4); round++) {
        set_failure_note("round %u", round);
        struct threads threads;
        shared_remote = attach_published(side);
        working = 0;
        start_threads(&threads, side, 6, work_until_loss);
        EXPECT_SOON(working == threads.count);
        sleep_ms(3);
        OK(mcax_disconnect(side->mcax, side->peer));
        join_threads(&threads);
        mcax_detach(shared_remote);
        connect_sides(side);
    }
}

static void receive_until_disconnected(struct side *side)
{
    struct buffer *buffer = buffer_new(side, SLICE, BLANK);
    for (unsigned round = 0; round < rounds(4); round++) {
        struct published_region published = publish_new_region(side, 3 * (size_t)SLICE, READ_WRITE);
        while (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST,
                             mcax_recv(side->mcax, side->peer, TAG, buffer->data, SLICE, NULL, NULL)) == MCAX_OK)
            continue;
        OK(mcax_deregister(published.region, patience_ms()));
        buffer_free(published.buffer);
        connect_sides(side);
    }
}

/* ---- Objects ---- */

static void churn_objects(struct side *side)
{
    for (unsigned round = 0; round < rounds(15); round++) {
        struct buffer *owned = buffer_new(side, 4 * KIB, TARGET_SEED);
        mcax_region_t *region = NULL;
        mcax_remote_t *remote = NULL;
        OK(mcax_register(side->mcax, owned->data, owned->size, READ_WRITE, &region));
        const char *key = mcax_region_key(region);
        OK(mcax_send(side->mcax, side->peer, side->thread, key, strlen(key) + 1, side->done));

        char theirs[MAX_TEXT];
        OK(mcax_recv(side->mcax, side->peer, side->thread, theirs, sizeof theirs, NULL, NULL));
        OK(mcax_attach(side->mcax, theirs, &remote, side->done));
        OK(await(side->done));
        read_and_write(side, remote);
        mcax_detach(remote);
        send_pattern(side, TAG + side->thread, 0, 0);
        recv_pattern(side, TAG + side->thread, 0, 0);
        OK(mcax_deregister(region, patience_ms()));
        buffer_free(owned);
    }
}

static void churn_in_threads(struct side *side)
{
    in_threads(side, THREADS, churn_objects);
}

static void send_once_and_idle(struct side *side)
{
    send_pattern(side, TAG, SMALL, 1);
    working++;
    EXPECT_SOON(working == 0);
}

static void close_before_threads_exit(struct side *side)
{
    struct threads threads;
    start_threads(&threads, side, THREADS, send_once_and_idle);
    EXPECT_SOON(working == THREADS);
    close_context(side);
    working = 0;
    join_threads(&threads);
}

static void receive_from_each_thread(struct side *side)
{
    for (unsigned thread = 0; thread < THREADS; thread++)
        recv_pattern(side, TAG, SMALL, 1);
}

const struct test_case thread_cases[] = {
    {"threads_send_and_receive", "Many threads send and receive through one context, each in its own order.",
     send_sequences, receive_sequences, THREADED | SELF},
    /* "Stream" here means a steady sequence of messages, not a CUDA stream. */
    {"threads_stream_both_ways", "Many threads on both sides send and receive at once.", send_and_receive_sequences,
     send_and_receive_sequences, THREADED},
    {"threads_share_a_tag", "Each thread's messages keep their order under a tag that other threads use too.",
     share_one_tag, sort_by_thread, THREADED | SELF | ONCE_PER_BTL},
    {"threads_share_a_remote", "Many threads may put and get through one remote.", write_from_threads, own_slices,
     THREADED | SELF},
    {"work_changes_threads", "One thread may wait for the sends, receives and gets of another that has exited.",
     hand_work_over, answer_exited_threads, THREADED | SELF},
    {"every_sleeper_is_woken", "Each of many sleeping threads is woken by its own message.", sleep_in_threads,
     wake_each_sleeper, THREADED | SELF | ONCE_PER_BTL},
    {"threads_connect_at_once", "Threads that connect to one address at once get one id.", connect_from_threads,
     stand_by, THREADED | ONCE_PER_BTL | UNCONNECTED},
    {"disconnect_fails_every_thread", "mcax_disconnect fails what other threads are doing with that peer.",
     disconnect_under_threads, receive_until_disconnected, THREADED},
    {"threads_register_and_attach", "Many threads allocate, register, attach, detach and deregister at once.",
     churn_in_threads, churn_in_threads, THREADED},
    {"threads_outlive_their_context", "Threads that have used a context may exit after it has closed.",
     close_before_threads_exit, receive_from_each_thread, THREADED | ONCE_PER_BTL},
    {0},
};
