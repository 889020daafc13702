/* A sender that is far past eager_budget moves its messages in batches, and not with a round trip for each. */
#include "numbered.h"

#include <time.h>

enum { MESSAGES = 10000, MAX_WAKEUPS = 500, MAX_ROUND_TRIPS = 250, WORK_NS = 10000 };

/* The bits of a variant. Without PAGES, a message has 8 bytes. */
enum { POSTED = 1, CALLBACK = 2, PAGES = 4 };

static size_t message_size(void)
{
    return this_case->variant & PAGES ? 4 * KIB : 8;
}

static uint64_t wakeups(const struct side *side)
{
    return strcmp(this_configuration->transport, "smcuda") == 0 ? counter_of(side, "btl_smcuda_wakeups") : 0;
}

static void produce(struct side *side)
{
    const bool is_posted = this_case->variant & POSTED;
    for (size_t i = 0; i < MESSAGES; i++)
        send_numbered(side, TAG, message_size(), i, is_posted ? side->done : NULL);
    OK(await(side->done));
    channel_send(side, counter_of(side, "offered_messages"));
    channel_send(side, wakeups(side));
}

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void work(void)
{
    for (int64_t end = now_ns() + WORK_NS; now_ns() < end;)
        continue;
}

static void on_message(void *arg, const mcax_message_t *message, const void *data)
{
    size_t *received = arg;
    EXPECT_EQUAL(message_size(), message->size);
    EXPECT(is_numbered(data, message->size, *received));
    ++*received;
    work();
}

static void consume_by_callback(struct side *side)
{
    size_t received = 0;
    OK(mcax_on_message(side->mcax, TAG, on_message, &received));
    while (received < MESSAGES)
        OK(mcax_progress(side->mcax, patience_ms()));
    OK(mcax_on_message(side->mcax, TAG, NULL, NULL));
}

static void consume_by_recv(struct side *side)
{
    for (size_t i = 0; i < MESSAGES; i++) {
        recv_numbered(side, TAG, message_size(), i);
        work();
    }
}

/* A blocking sender waits for each message that it offers. Of posted ones, only those cost a wait that no batch took.
 */
static void consume(struct side *side)
{
    if (this_case->variant & POSTED)
        EXPECT_SOON(polled_counter(side, "queued_messages") == MESSAGES);
    if (this_case->variant & CALLBACK)
        consume_by_callback(side);
    else
        consume_by_recv(side);

    uint64_t offered = channel_recv(side), all_wakeups = channel_recv(side) + wakeups(side);
    uint64_t round_trips = offered - (this_case->variant & POSTED ? counter_of(side, "prefetched_messages") : 0);
    EXPECT_BELOW(MAX_ROUND_TRIPS, round_trips);
    EXPECT_BELOW(MAX_WAKEUPS, all_wakeups);
}

/* Each budget holds about a tenth of the messages. */
#define SLOW_CASE(name, what, variant, budget)                                                                        \
    {                                                                                                                 \
        name, "A slow consumer of " what " costs few wake-ups and round trips.", consume, produce, THREADED, variant, \
        {                                                                                                             \
            budget                                                                                                    \
        }                                                                                                             \
    }

const struct test_case slow_consumer_cases[] = {
    SLOW_CASE("slow_recv_of_blocking_words", "small blocking sends", 0, "eager_budget=128k"),
    SLOW_CASE("slow_recv_of_posted_words", "small posted sends", POSTED, "eager_budget=128k"),
    SLOW_CASE("slow_recv_of_blocking_pages", "blocking sends of 4 KiB", PAGES, "eager_budget=4m"),
    SLOW_CASE("slow_recv_of_posted_pages", "posted sends of 4 KiB", PAGES | POSTED, "eager_budget=4m"),
    SLOW_CASE("slow_callback_for_blocking_words", "small blocking sends", CALLBACK, "eager_budget=128k"),
    SLOW_CASE("slow_callback_for_posted_words", "small posted sends", CALLBACK | POSTED, "eager_budget=128k"),
    SLOW_CASE("slow_callback_for_blocking_pages", "blocking sends of 4 KiB", CALLBACK | PAGES, "eager_budget=4m"),
    SLOW_CASE("slow_callback_for_posted_pages", "posted sends of 4 KiB", CALLBACK | PAGES | POSTED, "eager_budget=4m"),
    {0},
};
