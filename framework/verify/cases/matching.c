/* Message matching: which receive gets which message, by tag and sender, with wildcards and probes. */
#include "../harness.h"

enum { TAG = 1, OTHER_TAG, SENDERS = 3, PER_SENDER = 26 };

/* Some of these differ only in their high bits and some only in their low bits, to catch a truncated tag. */
static const uint64_t tags[] = {
    0, 1, 0x80, 0xffffffff, 0x100000000, 0x100000001, UINT64_MAX / 2, UINT64_MAX / 2 + 1, UINT64_MAX - 1};

static void send_to_every_tag(struct side *side)
{
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        start_send(side, tags[i], SMALL, i);
        start_send(side, tags[i], 300 * KIB, i);
    }
    OK(await(side->done));
}

static void receive_tags_backwards(struct side *side)
{
    for (size_t i = COUNT_OF(tags); i-- > 0;) {
        set_failure_note("tag %zu", i);
        recv_pattern(side, tags[i], SMALL, i);
        recv_pattern(side, tags[i], 300 * KIB, i);
    }
}

enum { MANY_TAGS = 5000 };

static void send_to_many_tags(struct side *side)
{
    struct buffer *words = buffer_new(side, MANY_TAGS * SMALL, 1);
    channel_barrier(side);
    for (uint64_t i = 0; i < MANY_TAGS; i++)
        OK(mcax_send(side->mcax, side->peer, i << 40, words->data + i * SMALL, SMALL, side->done));
    OK(await(side->done));
}

/* Posts the receives in reverse order: half before their messages are sent, and half afterwards. */
static void receive_many_tags(struct side *side)
{
    struct buffer *words = buffer_new(side, MANY_TAGS * SMALL, BLANK);
    for (uint64_t i = MANY_TAGS; i-- > 0;) {
        if (i == MANY_TAGS / 2) {
            channel_barrier(side);
            OK(await(side->done));
        }
        mcax_peer_t from = i % 2 ? side->peer : MCAX_ANY_PEER;
        OK(mcax_recv(side->mcax, from, i << 40, words->data + i * SMALL, SMALL, NULL, side->done));
    }
    OK(await(side->done));
    EXPECT(has_pattern(words, 1));
}

static void send_numbered(struct side *side)
{
    channel_barrier(side);
    for (size_t i = 0; i < PER_SENDER; i++)
        start_send(side, TAG, mixed_size(i), (size_t)side->number * PER_SENDER + i);
    OK(await(side->done));
}

static void receive_from_anyone(struct side *side)
{
    struct side senders[SENDERS] = {*side, start_peer(side, 1), start_peer(side, 2)};
    struct buffer *buffers[SENDERS * PER_SENDER];
    mcax_message_t messages[SENDERS * PER_SENDER];
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        if (i == COUNT_OF(buffers) / 2) /* the senders start when half of the receives are posted */
            for (size_t j = 0; j < SENDERS; j++)
                channel_barrier(&senders[j]);
        buffers[i] = buffer_new(side, 300 * KIB, BLANK);
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, buffers[i]->data, buffers[i]->size, &messages[i], side->done));
    }
    OK(await(side->done));

    for (size_t j = 0; j < SENDERS; j++) {
        size_t count = 0;
        for (size_t i = 0; i < COUNT_OF(buffers); i++) {
            if (messages[i].from != senders[j].peer)
                continue;
            set_failure_note("message %zu of sender %zu", count, j);
            EXPECT_EQUAL(mixed_size(count), messages[i].size);
            EXPECT(part_has_pattern(buffers[i], 0, messages[i].size, j * PER_SENDER + count++, 0));
        }
        EXPECT_EQUAL(PER_SENDER, count);
    }
    dismiss_peer(&senders[1]);
    dismiss_peer(&senders[2]);
}

static void receive_numbered(struct side *side, size_t first)
{
    for (size_t i = first; i < PER_SENDER; i++)
        recv_pattern(side, TAG, mixed_size(i), (size_t)side->number * PER_SENDER + i);
}

static void receive_by_sender(struct side *side)
{
    struct side other = start_peer(side, 1);
    mcax_message_t message;
    EXPECT(other.peer != side->peer);
    struct buffer *first = start_recv(&other, TAG, mixed_size(0));
    channel_barrier(side);
    await_arrival(side, TAG);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(other.done, MOMENT_MS));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, other.peer, TAG, &message, 0));

    channel_barrier(&other);
    OK(await(other.done));
    EXPECT(has_pattern(first, PER_SENDER));
    receive_numbered(&other, 1);
    receive_numbered(side, 0);
    dismiss_peer(&other);
}

static void mix_named_and_wildcard(struct side *side)
{
    struct buffer *buffers[PER_SENDER];
    for (size_t i = 0; i < PER_SENDER; i++) {
        buffers[i] = buffer_new(side, mixed_size(i), BLANK);
        mcax_peer_t from = i % 3 ? side->peer : MCAX_ANY_PEER;
        OK(mcax_recv(side->mcax, from, TAG, buffers[i]->data, mixed_size(i), NULL, side->done));
    }
    channel_barrier(side);
    OK(await(side->done));
    for (size_t i = 0; i < PER_SENDER; i++)
        EXPECT(has_pattern(buffers[i], i));
}

static void probe_then_receive(struct side *side)
{
    mcax_message_t message;
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, TAG, &message, 0));
    channel_barrier(side);
    for (size_t i = 0; i < PER_SENDER; i++) {
        set_failure_note("message %zu", i);
        const mcax_peer_t sources[] = {side->peer, MCAX_ANY_PEER, side->peer};
        for (size_t j = 0; j < COUNT_OF(sources); j++) {
            message = (mcax_message_t){0};
            OK(mcax_probe(side->mcax, sources[j], TAG, &message, j == 0 ? MCAX_FOREVER : 0));
            EXPECT(message.from == side->peer && message.tag == TAG);
            EXPECT_EQUAL(mixed_size(i), message.size);
        }
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, OTHER_TAG, &message, 0));
        recv_pattern(side, TAG, mixed_size(i), i);
    }
    EXPECT(nothing_arrives(side, TAG));
}

static void probe_first(struct side *side)
{
    await_arrival(side, TAG);
}

static void probe_in_threads(struct side *side)
{
    struct threads probers;
    start_threads(&probers, side, 4, probe_first);
    sleep_ms(MOMENT_MS);
    channel_barrier(side);
    join_threads(&probers);
    receive_numbered(side, 0);
}

static void receive_probed(struct side *side)
{
    mcax_message_t first, second;
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    OK(mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, &first, patience_ms()));
    OK(mcax_recv_probed(side->mcax, &first, buffer->data, NULL));
    EXPECT(part_has_pattern(buffer, 0, SMALL, 1, 0));
    OK(mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, &second, patience_ms()));
    EXPECT_ERROR(side, MCAX_BUSY, mcax_recv_probed(side->mcax, &first, buffer->data, NULL));
    OK(mcax_recv_probed(side->mcax, &second, buffer->data, NULL));
    EXPECT(has_pattern(buffer, 2));
    EXPECT_ERROR(side, MCAX_BUSY, mcax_recv_probed(side->mcax, &second, buffer->data, NULL));
}

static void send_small_then_large(struct side *side)
{
    send_pattern(side, TAG, SMALL, 1);
    send_pattern(side, TAG, LARGE, 2);
}

/*
 * A ping-pong of small messages, long enough for the btl and the core to switch to their fast paths. Every seventh
 * round may be a special kind that has to leave the fast path: a message with another tag comes first, the reply is
 * truncated, or an earlier receive (from the peer, or from any peer) must match first.
 */
enum round_kind { PLAIN, OTHER_TAG_FIRST, TOO_LONG, AFTER_NAMED, AFTER_WILDCARD, ROUND_KINDS };
enum { PING_PONG_ROUNDS = 3000, MAX_REPLY_SIZE = 200 };

static enum round_kind kind_of_round(unsigned round)
{
    return round % 7 == 0 ? round / 7 % ROUND_KINDS : PLAIN;
}

static void request_replies(struct side *side)
{
    struct buffer *earlier = buffer_new(side, MAX_REPLY_SIZE, BLANK), *buffer = buffer_new(side, MAX_REPLY_SIZE, BLANK);
    for (unsigned round = 0; round < PING_PONG_ROUNDS; round++) {
        const enum round_kind kind = kind_of_round(round);
        const size_t size = 2 + round % (MAX_REPLY_SIZE - 1);
        mcax_message_t message = {0};
        set_failure_note("round %u", round);
        if (kind >= AFTER_NAMED)
            OK(mcax_recv(side->mcax, kind == AFTER_NAMED ? side->peer : MCAX_ANY_PEER, TAG, earlier->data, size, NULL,
                         side->done));
        fill(buffer, BLANK);
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
        const size_t capacity = kind == TOO_LONG ? size - 1 : size;
        EXPECT_STATUS(kind == TOO_LONG ? MCAX_TRUNCATED : MCAX_OK,
                      mcax_recv(side->mcax, side->peer, TAG, buffer->data, capacity, &message, NULL));
        EXPECT(message.from == side->peer && message.size == size && message.tag == TAG);
        EXPECT(part_has_pattern(buffer, 0, capacity, round, 0) &&
               part_has_pattern(buffer, capacity, MAX_REPLY_SIZE - capacity, BLANK, capacity));
        if (kind == OTHER_TAG_FIRST)
            OK(mcax_recv(side->mcax, side->peer, TAG + 1, earlier->data, size, NULL, side->done));
        OK(await(side->done));
        EXPECT(kind == PLAIN || kind == TOO_LONG || part_has_pattern(earlier, 0, size, TARGET_SEED, 0));
    }
}

static void send_replies(struct side *side)
{
    struct buffer *earlier = buffer_new(side, MAX_REPLY_SIZE, TARGET_SEED),
                  *buffer = buffer_new(side, MAX_REPLY_SIZE, BLANK);
    for (unsigned round = 0; round < PING_PONG_ROUNDS; round++) {
        const enum round_kind kind = kind_of_round(round);
        const size_t size = 2 + round % (MAX_REPLY_SIZE - 1);
        fill(buffer, round);
        OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
        if (kind != PLAIN && kind != TOO_LONG)
            OK(mcax_send(side->mcax, side->peer, TAG + (kind == OTHER_TAG_FIRST), earlier->data, size, NULL));
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, size, NULL));
    }
}

const struct test_case matching_cases[] = {
    {"every_tag_is_distinct",
     "Every tag but UINT64_MAX can be used, and messages with one tag never wait for another tag's.",
     receive_tags_backwards, send_to_every_tag, SELF},
    {"thousands_of_tags_are_distinct", "Thousands of tags may have a message or a receive waiting at once.",
     receive_many_tags, send_to_many_tags, SELF | ONCE_PER_BTL},
    {"wildcard_receives_from_every_peer",
     "MCAX_ANY_PEER gets each peer's messages in their order, and names the sender.", receive_from_anyone,
     send_numbered},
    {"named_receive_ignores_other_peers", "A receive or probe that names a peer sees only that peer's messages.",
     receive_by_sender, send_numbered, ONCE_PER_BTL},
    {"wildcard_and_named_receives_keep_order", "Messages arrive in order where named and wildcard receives are mixed.",
     mix_named_and_wildcard, send_numbered, SELF},
    {"probe_leaves_message_queued", "A probe describes the next message and leaves it queued.", probe_then_receive,
     send_numbered, SELF},
    {"probed_message_is_any_threads", "Every thread that probes sees the message, and another may receive it.",
     probe_in_threads, send_numbered, SELF | THREADED | ONCE_PER_BTL},
    /* Guards the receive fast path that a rapid ping-pong of eager messages takes. */
    {"brisk_exchange_keeps_every_rule", "Tag matching, order and truncation are still right during a fast ping-pong.",
     request_replies, send_replies, ONCE_PER_BTL},
    {"probed_receive_takes_no_other", "mcax_recv_probed receives the message that the probe described, or none.",
     receive_probed, send_small_then_large, ONCE_PER_BTL},
    {0},
};
