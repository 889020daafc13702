/*
 * Sends and receives: every size, truncation, order and flow control. A message is expected if its receive is posted
 * before it arrives, and unexpected otherwise.
 */
#include "../harness.h"

enum { TAG = 1, OTHER_TAG };
/* Variants. With MIXED_MEMORY, the receiver's buffers are of another kind than the sender's. */
enum { EXPECTED = 0, UNEXPECTED = 1, MIXED_MEMORY = 2 };

/* Posts a receive before its message is sent or, in the UNEXPECTED variant, after it has arrived. */
static mcax_status_t receive_in_turn(struct side *side, struct buffer *buffer, mcax_message_t *message)
{
    bool is_unexpected = this_case->variant & UNEXPECTED;
    if (is_unexpected) {
        channel_barrier(side);
        await_arrival(side, TAG);
    }
    mcax_status_t started = mcax_recv(side->mcax, side->peer, TAG, buffer->data, buffer->size, message, side->done);
    if (!is_unexpected)
        channel_barrier(side);
    return final_status(started, side->done);
}

static void send_every_size(struct side *side)
{
    for (size_t i = 0; i < size_count(); i++) {
        set_failure_note("size %zu", size_at(i));
        channel_barrier(side);
        send_pattern(side, TAG, size_at(i), i);
    }
}

static void receive_every_size(struct side *side)
{
    if (this_case->variant & MIXED_MEMORY)
        side->memory = side->memory == &malloc_memory ? &library_memory : &malloc_memory;
    for (size_t i = 0; i < size_count(); i++) {
        size_t size = size_at(i), spare = i % 2 ? 100 : 0;
        set_failure_note("size %zu", size);
        struct buffer *buffer = buffer_new(side, size + spare, BLANK);
        mcax_message_t message = {0};
        OK(receive_in_turn(side, buffer, &message));
        EXPECT(message.from == side->peer && message.tag == TAG);
        EXPECT_EQUAL(size, message.size);
        EXPECT(part_has_pattern(buffer, 0, size, i, 0) && part_has_pattern(buffer, size, spare, BLANK, size));
        buffer_free(buffer);
    }
}

/* Receives each size into a buffer that is one byte short, half the size, or empty. */
static void truncate_every_size(struct side *side)
{
    for (size_t i = 0; i < size_count(); i++) {
        size_t size = size_at(i), capacities[] = {size ? size - 1 : 0, size / 2, size ? size - 1 : 0, 0};
        struct buffer *buffer = buffer_new(side, capacities[i % COUNT_OF(capacities)], BLANK);
        set_failure_note("size %zu, capacity %zu", size, buffer->size);
        mcax_message_t message = {0};
        if (size == 0)
            OK(receive_in_turn(side, buffer, &message));
        else
            EXPECT_ERROR(side, MCAX_TRUNCATED, receive_in_turn(side, buffer, &message));
        EXPECT_EQUAL(size, message.size);
        EXPECT(has_pattern(buffer, i));
        buffer_free(buffer);
    }
    EXPECT(nothing_arrives(side, TAG));
}

static void exchange_every_size(struct side *side)
{
    for (size_t i = 0; i < size_count(); i += 2) {
        set_failure_note("size %zu", size_at(i));
        exchange_messages(side, size_at(i));
    }
}

static const char constant_text[100000] = "In memory that nobody may write.";

static void send_constant(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, constant_text, sizeof constant_text, NULL));
}

static void receive_on_stack(struct side *side)
{
    char text[sizeof constant_text + 1];
    memset(text, 'x', sizeof text);
    OK(mcax_recv(side->mcax, side->peer, TAG, text + 1, sizeof constant_text, NULL, NULL));
    EXPECT(memcmp(text + 1, constant_text, sizeof constant_text) == 0);
}

/* A buffer for a sequence of messages of mixed sizes, laid end to end. Any reordering shows as a wrong pattern. */
static struct buffer *new_sequence(struct side *side, uint64_t seed)
{
    size_t size = 0;
    for (size_t i = 0; i < rounds(400); i++)
        size += mixed_size(i);
    return buffer_new(side, size, seed);
}

static void send_two_sequences(struct side *side)
{
    struct buffer *one = new_sequence(side, TAG), *other = new_sequence(side, OTHER_TAG);
    if (!(this_case->variant & UNEXPECTED))
        channel_barrier(side);
    for (size_t i = 0, at = 0; i < rounds(400); at += mixed_size(i++)) {
        OK(mcax_send(side->mcax, side->peer, TAG, one->data + at, mixed_size(i), side->done));
        OK(mcax_send(side->mcax, side->peer, OTHER_TAG, other->data + at, mixed_size(i), side->done));
    }
    if (this_case->variant & UNEXPECTED)
        channel_barrier(side);
    OK(await(side->done));
}

static void receive_two_sequences(struct side *side)
{
    struct buffer *one = new_sequence(side, BLANK), *other = new_sequence(side, BLANK);
    if (this_case->variant & UNEXPECTED)
        channel_barrier(side);
    for (size_t i = 0, at = 0; i < rounds(400); at += mixed_size(i++))
        OK(mcax_recv(side->mcax, side->peer, OTHER_TAG, other->data + at, mixed_size(i), NULL, side->done));
    if (!(this_case->variant & UNEXPECTED))
        channel_barrier(side);
    for (size_t i = 0, at = 0; i < rounds(400); at += mixed_size(i++)) {
        mcax_message_t message;
        set_failure_note("message %zu", i);
        OK(mcax_recv(side->mcax, side->peer, TAG, one->data + at, mixed_size(i), &message, NULL));
        EXPECT_EQUAL(mixed_size(i), message.size);
    }
    OK(await(side->done));
    EXPECT(has_pattern(one, TAG) && has_pattern(other, OTHER_TAG));
}

/* Each message is small enough to go eagerly, but together they are far more than eager_budget. */
enum { FLOOD_COUNT = 12000, FLOOD_SIZE = 4000, FLOOD_BYTES = FLOOD_COUNT * FLOOD_SIZE };

static void flood_receiver(struct side *side)
{
    struct buffer *flood = buffer_new(side, FLOOD_BYTES, 1);
    channel_barrier(side);
    for (size_t at = 0; at < FLOOD_BYTES; at += FLOOD_SIZE)
        OK(mcax_send(side->mcax, side->peer, TAG, flood->data + at, FLOOD_SIZE, side->done));
    send_pattern(side, OTHER_TAG, SMALL, 2);
    send_pattern(side, OTHER_TAG, 200 * KIB, 3);
    read_and_write(side, attach_published(side));
    channel_barrier(side);
    channel_send(side, counter_of(side, "offered_messages"));
    OK(await(side->done));
}

/* While the flood is unreceived, another tag and one-sided operations must work, and memory must stay bounded. */
static void receive_flood_late(struct side *side)
{
    int64_t before = process_status("VmRSS");
    channel_barrier(side);
    recv_pattern(side, OTHER_TAG, SMALL, 2);
    recv_pattern(side, OTHER_TAG, 200 * KIB, 3);
    publish_new_region(side, 10 * KIB, READ_WRITE);
    channel_barrier(side);
    /* Allows for eager_budget, a record of each unexpected message, and a sanitizer's overhead. */
    if (!this_configuration->is_self)
        EXPECT_BELOW(FLOOD_BYTES / KIB / 2, process_status("VmRSS") - before);

    struct buffer *buffer = buffer_new(side, FLOOD_SIZE, BLANK);
    const uint64_t offered = channel_recv(side);
    for (size_t at = 0; at < FLOOD_BYTES; at += FLOOD_SIZE) {
        set_failure_note("message %zu", at / FLOOD_SIZE);
        expect_few_round_trips(side, at / FLOOD_SIZE, FLOOD_COUNT, offered);
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, FLOOD_SIZE, NULL, NULL));
        EXPECT(part_has_pattern(buffer, 0, FLOOD_SIZE, 1, at));
    }
}

const struct test_case message_cases[] = {
    {"expected_message_of_any_size", "A message of any size reaches a receive that waits for it.", receive_every_size,
     send_every_size, SELF, EXPECTED},
    {"unexpected_message_of_any_size", "A message of any size waits for its receive.", receive_every_size,
     send_every_size, SELF, UNEXPECTED},
    {"expected_message_of_gigabytes", "Messages past 2 and 4 GiB reach a receive that waits for them.",
     receive_every_size, send_every_size, SELF | GIGABYTES, EXPECTED},
    {"unexpected_message_of_gigabytes", "Messages past 2 and 4 GiB wait for their receive.", receive_every_size,
     send_every_size, SELF | GIGABYTES, UNEXPECTED},
    {"message_between_kinds_of_memory", "The two sides of a message may use different kinds of memory.",
     receive_every_size, send_every_size, .variant = MIXED_MEMORY},
    {"message_from_constant_to_stack", "A data pointer may be any memory, registered or not.", receive_on_stack,
     send_constant, SELF},
    {"messages_cross", "Both sides may send at once.", exchange_every_size, exchange_every_size},
    {"expected_message_is_truncated",
     "A posted receive that is too short gets the message's first bytes and its full size.", truncate_every_size,
     send_every_size, SELF, EXPECTED},
    {"unexpected_message_is_truncated",
     "A short receive of an unexpected message gets its first bytes and its full size.", truncate_every_size,
     send_every_size, SELF, UNEXPECTED},
    {"expected_messages_keep_order", "Messages with one tag arrive in order, whatever their sizes.",
     receive_two_sequences, send_two_sequences, SELF, EXPECTED},
    {"unexpected_messages_keep_order", "Unexpected messages with one tag are received in order, whatever their sizes.",
     receive_two_sequences, send_two_sequences, SELF, UNEXPECTED},
    {"messages_keep_order_with_no_budget",
     "With no eager_budget at all, messages still arrive, and in order.",
     receive_two_sequences,
     send_two_sequences,
     SELF,
     UNEXPECTED,
     {"eager_budget=0"}},
    {"messages_keep_order_as_budget_runs_out",
     "Messages arrive in order while eager_budget repeatedly runs out and is refilled.",
     receive_two_sequences,
     send_two_sequences,
     SELF,
     EXPECTED,
     {"eager_budget=20k"}},
    {"messages_wake_sleepers", "With spin_time=0, a sleeping waiter is woken for a message of any size.",
     exchange_every_size, exchange_every_size, .settings = {"spin_time=0"}},
    {"sender_far_ahead_holds_nothing_up",
     "Unreceived messages hold up no other tag, and do not fill the receiver's memory.", receive_flood_late,
     flood_receiver, SELF, .settings = {"eager_budget=1m"}},
    {0},
};
