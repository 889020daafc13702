/* Reports of large contexts, and counting from many threads. */
#include "verify/harness.h"

#include <stdio.h>
#include <sys/resource.h>

enum { TAG = 1, MOST_PEERS = 1000, MAX_PEERS_PER_SLICE = 16 };

static uint64_t json_number(const char *report, const char *key)
{
    const char *found = strstr(report, key);
    EXPECT(found);
    return strtoull(found + strlen(key) + strlen("\":"), NULL, 10);
}

/* Returns the microseconds for which the report held the lock at most: the least of a few tries, as others preempt. */
static uint64_t expect_slices(const struct side *side, uint64_t fewest)
{
    uint64_t least = UINT64_MAX;
    for (unsigned i = 0; i < rounds(2); i++) {
        char *report = take_report(side, "json");
        const uint64_t longest = json_number(report, "longest_slice_microseconds");
        EXPECT(json_number(report, "slices") >= fewest);
        least = longest < least ? longest : least;
        if (is_full_run())
            fprintf(stderr, "%zu bytes of JSON; the lock was held for up to %d us\n", strlen(report), (int)longest);
        free(report);
    }
    return least;
}

/* ---- Many peers. They are the contexts of one other process ---- */

static unsigned peer_count(void)
{
    return is_full_run() ? MOST_PEERS : MOST_PEERS / 10;
}

static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0);
}

static void open_many_contexts(struct side *side)
{
    static mcax_t *contexts[MOST_PEERS];
    char key[MAX_TEXT];
    raise_descriptor_limit();
    channel_recv_text(side, key);
    for (unsigned i = 0; i < peer_count(); i++) {
        mcax_remote_t *remote = NULL;
        OK(mcax_open((const char *[]){"btl=smcuda", "accelerator=", NULL}, &contexts[i]));
        OK(mcax_attach(contexts[i], key, &remote, NULL));
        OK(mcax_send(contexts[i], mcax_remote_owner(remote), TAG, key, SMALL, NULL));
    }
    channel_barrier(side);
    channel_barrier(side);
    for (unsigned i = 0; i < peer_count(); i++)
        OK(mcax_close(contexts[i], patience_ms()));
}

static void report_many_peers(struct side *side)
{
    raise_descriptor_limit();
    publish_new_region(side, SMALL, READ_WRITE);
    channel_barrier(side);
    EXPECT_SOON(metric_of(side, "mcax_queued_messages", "{") == peer_count());
    EXPECT_EQUAL(peer_count() + 1, metric_of(side, "mcax_peer_info", "state=\"connected\""));
    EXPECT_EQUAL(peer_count() * SMALL, metric_of(side, "mcax_peer_queued_bytes", "{"));
    const uint64_t microseconds = expect_slices(side, peer_count() / MAX_PEERS_PER_SLICE);
    if (is_full_run())
        EXPECT_BELOW(1000, microseconds);
    channel_barrier(side);
}

/* ---- Many operations, messages and regions, which go while they are being reported ---- */

enum { MANY = 12000, MAX_ITEMS_PER_SLICE = 512 };
static mcax_region_t *regions[MANY];
static atomic_bool is_emptied;

static void empty_or_report(struct side *side)
{
    while (side->thread > 0 && !is_emptied)
        free(take_report(side, "json"));
    for (unsigned i = 0; side->thread == 0 && i < MANY; i++) {
        OK(mcax_recv(side->mcax, side->peer, TAG + i, NULL, 0, NULL, NULL));
        OK(mcax_deregister(regions[i], patience_ms()));
    }
    is_emptied = true;
}

static void report_many_objects(struct side *side)
{
    static char bytes[MANY];
    for (unsigned i = 0; i < MANY; i++) {
        OK(mcax_recv(side->mcax, side->peer, 0, NULL, 0, NULL, side->done));
        OK(mcax_register(side->mcax, &bytes[i], 1, MCAX_READ, &regions[i]));
    }
    await_arrival(side, TAG + MANY - 1);
    EXPECT_EQUAL(MANY, metric_of(side, "mcax_peer_queued_messages", "{"));
    EXPECT_EQUAL(MANY, metric_of(side, "mcax_peer_unfinished_operations", "{"));
    expect_slices(side, 3 * MANY / MAX_ITEMS_PER_SLICE);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    in_threads(side, 2, empty_or_report);
    EXPECT_EQUAL(0, metric_of(side, "mcax_queued_messages", "{"));
}

static void send_many_tags(struct side *side)
{
    for (unsigned i = 0; i < MANY; i++)
        OK(mcax_send(side->mcax, side->peer, TAG + i, NULL, 0, NULL));
}

/* ---- More threads than there are private tallies ---- */

enum { THREADS = 100, PUTS = 2000 };
static pthread_barrier_t all_have_lanes;

static void *put_words(void *remote)
{
    static const uint64_t words[2];
    OK(mcax_put(remote, 0, words, 8, NULL));
    pthread_barrier_wait(&all_have_lanes);
    for (unsigned i = 0; i < PUTS; i++)
        OK(mcax_put(remote, 0, words, i % 2 ? 8 : 16, NULL));
    return NULL;
}

static void count_many_threads(struct side *side)
{
    pthread_t threads[THREADS];
    mcax_remote_t *remote = attach_published(side);
    pthread_barrier_init(&all_have_lanes, NULL, THREADS);
    for (size_t i = 0; i < THREADS; i++)
        EXPECT(pthread_create(&threads[i], NULL, put_words, remote) == 0);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    EXPECT_EQUAL(THREADS * (1 + PUTS), metric_of(side, "mcax_operations_total", "kind=\"put\""));
    EXPECT_EQUAL(THREADS * (8 + PUTS * 12), metric_of(side, "mcax_bytes_total", "kind=\"put\""));
}

const struct test_case cost_cases[] = {
    {"report_of_many_peers", "A report of 1,000 peers is whole, and holds the lock for only a few at a time.",
     report_many_peers, open_many_contexts},
    {"report_of_many_objects", "So is one of many operations, messages and regions, which may go meanwhile.",
     report_many_objects, send_many_tags, THREADED},
    {"report_counts_a_hundred_threads", "Threads that share a tally lose no count.", count_many_threads, own_region},
    {0},
};
