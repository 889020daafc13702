/* Active messages: callbacks set with mcax_on_message, and mcax_progress, which runs them. */
#include "../harness.h"

enum { TAG = 1, OTHER_TAG, REPLY_TAG, CALLBACK_LIMIT = 1 << 20, SEQUENCE_LENGTH = 600 };
/* Variants: the callback is set before the messages are sent, or after they are queued as unexpected messages. */
enum { AS_THEY_COME, ALREADY_QUEUED };

/* The argument of the callbacks. `count` messages have arrived; message i has the size size_of(i) and the seed i. */
struct listener {
    struct side *side;
    size_t (*size_of)(size_t index);
    size_t count;
};

static void check_next_message(void *arg, const mcax_message_t *message, const void *data)
{
    struct listener *listener = arg;
    size_t index = listener->count++;
    set_failure_note("message %zu", index);
    EXPECT(message->from == listener->side->peer && message->tag == TAG);
    EXPECT_EQUAL(listener->size_of(index), message->size);
    if (message->size > CALLBACK_LIMIT)
        EXPECT(data == NULL);
    else
        EXPECT(data && host_has_pattern(data, message->size, index));
}

static void progress_until(struct listener *listener, size_t count)
{
    while (listener->count < count)
        OK(mcax_progress(listener->side->mcax, patience_ms()));
    EXPECT_EQUAL(count, listener->count);
}

static void send_every_size(struct side *side)
{
    channel_barrier(side);
    for (size_t i = 0; i < size_count(); i++)
        start_send(side, TAG, size_at(i), i);
    start_send(side, OTHER_TAG, 0, 0);
    OK(await(side->done));
}

static void listen_to_every_size(struct side *side)
{
    struct listener listener = {side, size_at, 0};
    if (this_case->variant == ALREADY_QUEUED) {
        channel_barrier(side);
        await_arrival(side, OTHER_TAG);
    }
    OK(mcax_on_message(side->mcax, TAG, check_next_message, &listener));
    EXPECT_EQUAL(0, listener.count);
    if (this_case->variant == AS_THEY_COME)
        channel_barrier(side);
    progress_until(&listener, size_count());

    for (size_t i = 0; i < size_count(); i++)
        if (size_at(i) > CALLBACK_LIMIT)
            recv_pattern(side, TAG, size_at(i), i);
    recv_pattern(side, OTHER_TAG, 0, 0);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, MOMENT_MS));
    EXPECT(nothing_arrives(side, TAG));
}

/* Reads a count from the channel and sends that many messages, then a marker under OTHER_TAG. A count of 0 ends it. */
static void send_on_demand(struct side *side)
{
    size_t index = 0;
    for (uint64_t count; (count = channel_recv(side)) > 0;) {
        for (; count > 0; count--, index++)
            start_send(side, TAG, mixed_size(index), index);
        start_send(side, OTHER_TAG, 0, 0);
    }
    OK(await(side->done));
}

/* Asks send_on_demand for `count` messages, and waits for the marker that follows them. */
static void request_messages(struct side *side, uint64_t count)
{
    channel_send(side, count);
    recv_pattern(side, OTHER_TAG, 0, 0);
}

static void call_everything_but_progress(struct side *side)
{
    struct listener listener = {side, mixed_size, 0};
    OK(mcax_on_message(side->mcax, TAG, check_next_message, &listener));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, 0));
    request_messages(side, 5);
    start_recv(side, REPLY_TAG, SMALL);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    EXPECT(nothing_arrives(side, TAG));
    sleep_ms(MOMENT_MS);
    EXPECT_EQUAL(0, listener.count);
    progress_until(&listener, 5);
    channel_send(side, 0);
}

static void remove_callback(struct side *side)
{
    struct listener replaced = {side, mixed_size, 0}, listener = replaced;
    OK(mcax_on_message(side->mcax, TAG, check_next_message, &replaced));
    OK(mcax_on_message(side->mcax, TAG, check_next_message, &listener));
    request_messages(side, 3);
    progress_until(&listener, 3);

    request_messages(side, 4); /* these are queued for the callback, which has not run yet */
    OK(mcax_on_message(side->mcax, TAG, NULL, NULL));
    request_messages(side, 2);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, MOMENT_MS));
    for (size_t i = 3; i < 9; i++)
        recv_pattern(side, TAG, mixed_size(i), i);
    EXPECT(listener.count == 3 && replaced.count == 0);
    channel_send(side, 0);
}

static void remove_then_check(void *arg, const mcax_message_t *message, const void *data)
{
    struct listener *listener = arg;
    OK(mcax_on_message(listener->side->mcax, TAG, NULL, NULL));
    check_next_message(arg, message, data);
}

static void remove_from_inside(struct side *side)
{
    struct listener listener = {side, mixed_size, 0};
    OK(mcax_on_message(side->mcax, TAG, remove_then_check, &listener));
    request_messages(side, 6);
    progress_until(&listener, 1);
    for (size_t i = 1; i < 6; i++)
        recv_pattern(side, TAG, mixed_size(i), i);
    channel_send(side, 0);
}

static void set_callback_after_receive(struct side *side)
{
    struct listener listener = {side, mixed_size, 0};
    struct buffer *buffer = start_recv(side, TAG, mixed_size(4));
    OK(mcax_on_message(side->mcax, TAG, check_next_message, &listener));
    request_messages(side, 4);
    progress_until(&listener, 4);
    request_messages(side, 1);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    OK(mcax_on_message(side->mcax, TAG, NULL, NULL));
    OK(await(side->done));
    EXPECT(has_pattern(buffer, 4));
    channel_send(side, 0);
}

/* LOW_LIMIT must equal the max_callback_size that callback_can_receive_long_message sets. */
enum { LOW_LIMIT = 33, MIXED_MESSAGES = 39 };
static struct buffer *long_messages[MIXED_MESSAGES];

static void receive_if_long(void *arg, const mcax_message_t *message, const void *data)
{
    struct listener *listener = arg;
    size_t index = listener->count++;
    set_failure_note("message %zu", index);
    EXPECT_EQUAL(mixed_size(index), message->size);
    EXPECT_EQUAL(message->size > LOW_LIMIT, data == NULL);
    if (data)
        EXPECT(host_has_pattern(data, message->size, index));
    else
        long_messages[index] = start_recv(listener->side, TAG, message->size);
}

static void receive_from_inside(struct side *side)
{
    struct listener listener = {side, mixed_size, 0};
    OK(mcax_on_message(side->mcax, TAG, receive_if_long, &listener));
    channel_send(side, MIXED_MESSAGES);
    progress_until(&listener, MIXED_MESSAGES);
    OK(await(side->done));
    for (size_t i = 0; i < MIXED_MESSAGES; i++)
        EXPECT(mixed_size(i) <= LOW_LIMIT || has_pattern(long_messages[i], i));
    channel_send(side, 0);
}

static mcax_remote_t *remote_for_callback;

/* The calls that could block on a queue or a region. `pending` never finishes. */
static void try_to_wait_on_queue_and_region(struct side *side, mcax_remote_t *remote, mcax_completion_t *pending)
{
    mcax_queue_t *queue = NULL;
    OK(mcax_queue_create(side->mcax, &queue));
    OK(mcax_queue_watch(queue, pending, NULL));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_queue_take(queue, &(void *){NULL}, 1, &(size_t){0}, MCAX_FOREVER));
    mcax_queue_destroy(queue);

    uint64_t word = 0;
    mcax_region_t *region = NULL;
    OK(mcax_register(side->mcax, &word, sizeof word, READ_WRITE, &region));
    const mcax_batch_t batch = {region, remote, &(mcax_span_t){0, 0, sizeof word}, 1};
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait_signal(region, 0, &(uint64_t){0}, MCAX_FOREVER));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_read(&batch, 1, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_write(&batch, 1, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_revoke(region, NULL));
    OK(mcax_deregister(region, MCAX_FOREVER));
}

/* A callback that tries the calls that could block. Each must time out at once, or fail with MCAX_INVALID. */
static void try_to_wait(void *arg, const mcax_message_t *message, const void *data)
{
    struct listener *listener = arg;
    struct side *side = listener->side;
    mcax_remote_t *remote = remote_for_callback;
    mcax_completion_t *pending = new_completion(side);
    mcax_message_t other;
    mcax_peer_t peer;
    uint64_t word = 0;
    size_t count = listener->count;

    OK(mcax_recv(side->mcax, side->peer, OTHER_TAG, NULL, 0, NULL, pending));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(pending, MCAX_FOREVER));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, OTHER_TAG, &other, MCAX_FOREVER));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, MCAX_FOREVER));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress_some(side->mcax, 1, MCAX_FOREVER));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe_masked(side->mcax, side->peer, OTHER_TAG, 0xff, &other, MCAX_FOREVER));
    EXPECT_EQUAL(count, listener->count);

    EXPECT_ERROR(side, MCAX_INVALID, mcax_send(side->mcax, side->peer, REPLY_TAG, &word, 8, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_notify(side->mcax, side->peer, REPLY_TAG, &word, 8, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_recv(side->mcax, side->peer, OTHER_TAG, &word, 8, NULL, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_connect(side->mcax, side->address, &peer, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_put(remote, 0, &word, 8, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_get(remote, 0, &word, 8, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_getv(remote, &word, &(mcax_span_t){0, 0, 8}, 1, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_put_signal(remote, 8, &word, 8, 0, MCAX_ADD, 1, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_probe_later(side->mcax, side->peer, OTHER_TAG, &other, NULL));
    try_to_wait_on_queue_and_region(side, remote, pending);

    EXPECT_ERROR(side, MCAX_INVALID, mcax_close(side->mcax, 0));

    start_send(side, REPLY_TAG, mixed_size(count), count);
    check_next_message(arg, message, data); /* `data` must still be valid after those calls */
}

static void work_inside_callback(struct side *side)
{
    struct listener listener = {side, mixed_size, 0};
    remote_for_callback = attach_published(side);
    OK(mcax_on_message(side->mcax, TAG, try_to_wait, &listener));
    progress_until(&listener, 4);
    OK(await(side->done));
}

static void ask_and_get_replies(struct side *side)
{
    struct published_region published = publish_new_region(side, SMALL, READ_WRITE);
    for (size_t i = 0; i < 4; i++)
        start_send(side, TAG, mixed_size(i), i);
    for (size_t i = 0; i < 4; i++)
        recv_pattern(side, REPLY_TAG, mixed_size(i), i);
    OK(await(side->done));
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
}

/* Accessed with relaxed order, so that ThreadSanitizer sees only the library's own ordering between callbacks. */
static atomic_uint running, finished;

static void check_no_overlap(void *arg, const mcax_message_t *message, const void *data)
{
    EXPECT_EQUAL(0, atomic_fetch_add_explicit(&running, 1, memory_order_relaxed));
    check_next_message(arg, message, data);
    sched_yield();
    atomic_fetch_sub_explicit(&running, 1, memory_order_relaxed);
    atomic_fetch_add_explicit(&finished, 1, memory_order_relaxed);
}

static void progress_until_finished(struct side *side)
{
    while (atomic_load_explicit(&finished, memory_order_relaxed) < SEQUENCE_LENGTH)
        EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_progress(side->mcax, (int)side->thread * 5));
}

static void progress_in_threads(struct side *side)
{
    struct listener listener = {side, mixed_size, 0};
    OK(mcax_on_message(side->mcax, TAG, check_no_overlap, &listener));
    in_threads(side, 4, progress_until_finished);
    EXPECT_EQUAL(SEQUENCE_LENGTH, listener.count);
}

static void send_sequence(struct side *side)
{
    for (size_t i = 0; i < SEQUENCE_LENGTH; i++)
        send_pattern(side, TAG, mixed_size(i), i);
}

const struct test_case callback_cases[] = {
    {"callback_gets_any_size",
     "A tag's messages go to its callback in order; those over max_callback_size stay for mcax_recv.",
     listen_to_every_size,
     send_every_size,
     SELF,
     AS_THEY_COME,
     {"max_callback_size=1m"}},
    {"callback_gets_queued_messages",
     "Messages that were already queued go to a new callback too.",
     listen_to_every_size,
     send_every_size,
     SELF,
     ALREADY_QUEUED,
     {"max_callback_size=1m"}},
    {"callbacks_run_only_in_progress", "Callbacks run in mcax_progress and nowhere else; it times out if none ran.",
     call_everything_but_progress, send_on_demand, SELF},
    {"callback_can_be_undone", "Setting a NULL callback returns the tag to mcax_recv, and loses no message.",
     remove_callback, send_on_demand, SELF},
    {"callback_can_undo_itself",
     "A callback that removes itself leaves the remaining messages, in order, to mcax_recv.", remove_from_inside,
     send_on_demand, SELF},
    {"callback_outranks_posted_receive",
     "A receive that was posted before the callback was set gets nothing until it is removed.",
     set_callback_after_receive, send_on_demand, SELF | ONCE_PER_BTL},
    {"callback_can_receive_long_message",
     "A callback may start the receive of a message that is over max_callback_size.", receive_from_inside,
     send_on_demand, SELF, .settings = {"max_callback_size=33b"}},
    {"callback_never_waits", "Inside a callback, timeouts count as 0 and done == NULL is MCAX_INVALID.",
     work_inside_callback, ask_and_get_replies, SELF},
    {"callbacks_run_one_at_a_time", "Callbacks run one at a time, however many threads call mcax_progress.",
     progress_in_threads, send_sequence, SELF | THREADED},
    {0},
};
