/* Tests of the ucx btl's pool of workers, its endpoints and its rkeys. They run on loopback. */
#include "cluster.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>

#define UCX(side, name) counter_of(side, "btl_ucx_" name)
#define NATIVE "btl=ucx", "btl_ucx_rma=native"

static mcax_remote_t *remote;
static uint64_t round_words[MAX_THREADS];
static pthread_barrier_t barrier;

static mcax_remote_t *attach_by_rma(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *attached = NULL;
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &attached, NULL));
    EXPECT_TEXT("ucx:rma", mcax_remote_path(attached));
    return attached;
}

static void expect_flat_memory(int64_t before)
{
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) /* sanitizers hold on to freed memory */
    EXPECT_BELOW(before + 4 * KIB, process_status("VmRSS"));
#endif
    (void)before;
}

/* ---- Threads ---- */

/* The thread exits before its put has been flushed. The put must still complete when its worker is reused. */
static void add_then_put(struct side *side)
{
    OK(mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, NULL));
    pthread_barrier_wait(&barrier);
    round_words[side->thread] += 1 + side->thread;
    OK(mcax_put(remote, 8 + 8 * side->thread, &round_words[side->thread], 8, side->done));
}

static void run_thread_batch(struct side *side)
{
    struct threads threads;
    start_threads(&threads, side, MAX_THREADS, add_then_put);
    join_threads(&threads);
    for (unsigned i = 0; i < MAX_THREADS; i++) {
        OK(await(threads.workers[i].side.done));
        OK(mcax_completion_destroy(threads.workers[i].side.done));
    }
}

/*
 * A worker must keep working as it passes from one thread to the next, and an idle worker must not keep an endpoint to
 * a peer that has been disconnected.
 */
static void use_short_lived_threads(struct side *side)
{
    remote = attach_by_rma(side);
    pthread_barrier_init(&barrier, NULL, MAX_THREADS);
    /* Where huge pages are the default, the kernel would make 2 MiB of each thread's stack resident, at any time. */
    EXPECT(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
    int64_t before = 0;
    uint64_t workers_made = 0;
    for (unsigned round = 0; round < rounds(125); round++) {
        run_thread_batch(side);
        channel_send(side, round + 1);
        channel_recv(side);
        /* Where threads seldom overlap, as on one core, the last workers are made late. */
        if (round == rounds(125) / 2 || UCX(side, "workers_made") != workers_made)
            before = process_status("VmRSS");
        workers_made = UCX(side, "workers_made");
    }
    expect_flat_memory(before);
    EXPECT_BELOW(this_case->variant + 3, UCX(side, "workers_made")); /* two are for packets */
    EXPECT(UCX(side, "workers_made") > 1);
    EXPECT_SOON(UCX(side, "records") == 0 && UCX(side, "rkeys") == 0);
    EXPECT(UCX(side, "idle_workers") + 2 >= UCX(side, "workers"));
    channel_barrier(side);
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_SOON(UCX(side, "endpoints") == 0);
}

/* The target makes no call while it is accessed, so its progress thread must poll the published worker. */
static void share_words_and_check_sum(struct side *side)
{
    static _Atomic uint64_t words[1 + MAX_THREADS];
    publish_region(side, (void *)words, sizeof words, READ_WRITE);
    for (uint64_t round = 1; round <= rounds(125); round++) {
        EXPECT_EQUAL(round, channel_recv(side));
        EXPECT_EQUAL(round * MAX_THREADS, words[0]);
        for (unsigned thread = 0; thread < MAX_THREADS; thread++)
            EXPECT_EQUAL(round * (1 + thread), words[1 + thread]);
        channel_send(side, round);
    }
    channel_barrier(side);
}

static void get_then_idle(struct side *side)
{
    (void)side;
    for (int i = 0; i < 10; i++)
        OK(mcax_get(remote, 0, &(char){0}, 1, NULL));
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
}

enum { REVOKE, CLOSE };

/*
 * Each thread must create exactly one record, however many gets it makes. The main thread has no entry, and
 * revocation and mcax_close must cope with that.
 */
static void revoke_or_close_with_idle_threads(struct side *side)
{
    struct threads threads;
    remote = attach_by_rma(side);
    pthread_barrier_init(&barrier, NULL, 4);
    start_threads(&threads, side, 3, get_then_idle);
    pthread_barrier_wait(&barrier);
    EXPECT(UCX(side, "records_made") == 3 && UCX(side, "rkeys_made") == 3 && UCX(side, "workers") >= 3);
    if (this_case->variant == CLOSE)
        close_context(side);
    channel_barrier(side);
    channel_barrier(side);
    if (this_case->variant == REVOKE)
        EXPECT(UCX(side, "records") == 0 && UCX(side, "rkeys") == 0);
    pthread_barrier_wait(&barrier);
    join_threads(&threads);
}

static void share_then_revoke(struct side *side)
{
    struct published_region published = publish_new_region(side, SMALL, MCAX_READ);
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
    channel_barrier(side);
}

/*
 * Each put needs a flush. A thousand at once must all complete, without overflowing the eight-bit reference count
 * of UCX's endpoint.
 */
static void put_many_at_once(struct side *side)
{
    remote = attach_by_rma(side);
    struct buffer *buffer = buffer_new(side, 1000 * KIB, INITIATOR_SEED);
    for (size_t at = 0; at < buffer->size; at += KIB)
        OK(mcax_put(remote, at, buffer->data + at, KIB, side->done));
    OK(await(side->done));
    channel_barrier(side);
}

static void share_and_check_puts(struct side *side)
{
    struct published_region published = publish_new_region(side, 1000 * KIB, READ_WRITE);
    channel_barrier(side);
    EXPECT(has_pattern(published.buffer, INITIATOR_SEED));
}

/* How often the other threads of this process have gone to sleep. */
static long count_other_threads_sleeps(void)
{
    struct rusage all, own;
    EXPECT(getrusage(RUSAGE_SELF, &all) == 0 && getrusage(RUSAGE_THREAD, &own) == 0);
    return all.ru_nvcsw - own.ru_nvcsw;
}

/* The time is longer than the second between two calls of the btl's `tidy`. */
static bool stays_asleep(void)
{
    long before = count_other_threads_sleeps();
    sleep_ms(1300);
    return count_other_threads_sleeps() == before;
}

/* This thread keeps its worker and its rkey while it idles. */
static void use_then_idle(struct side *side)
{
#ifdef __SANITIZE_THREAD__
    skip_case("ThreadSanitizer has a thread that wakes periodically");
#endif
    remote = attach_by_rma(side);
    OK(mcax_get(remote, 0, &(char){0}, 1, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG, "", 1, NULL));
    EXPECT_SOON(stays_asleep());
    EXPECT_EQUAL(1, UCX(side, "rkeys"));
}

/* ---- Paths ---- */

enum { BY_MESSAGES, BY_RMA };

/* The packets that only ask for data, or confirm it, add a few bytes on either path. */
static void expect_bytes(struct side *side, uint64_t by_rma, uint64_t in_packets)
{
    EXPECT_EQUAL(by_rma, UCX(side, "rma_bytes"));
    EXPECT(UCX(side, "packet_bytes") >= in_packets);
    EXPECT_BELOW(in_packets + 4 * KIB, UCX(side, "packet_bytes"));
}

/* The get, the put and the message each move LARGE bytes. By RMA, the receiver of a message gets it from the sender. */
static void move_and_count_bytes(struct side *side)
{
    bool is_rma = this_case->variant == BY_RMA;
    remote = is_rma ? attach_by_rma(side) : attach_published(side);
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    OK(mcax_get(remote, 0, buffer->data, LARGE, NULL));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    fill(buffer, INITIATOR_SEED);
    OK(mcax_put(remote, 0, buffer->data, LARGE, NULL));
    send_pattern(side, TAG, LARGE, 1);
    expect_bytes(side, is_rma ? 2 * LARGE : 0, is_rma ? 0 : 2 * LARGE);
}

static void share_and_count_bytes(struct side *side)
{
    bool is_rma = this_case->variant == BY_RMA;
    struct published_region published = publish_new_region(side, LARGE, READ_WRITE);
    recv_pattern(side, TAG, LARGE, 1);
    EXPECT(has_pattern(published.buffer, INITIATOR_SEED));
    expect_bytes(side, is_rma ? LARGE : 0, is_rma ? 0 : LARGE);
}

/* Reading a counter does not poll. A transfer that was left for the progress thread would lose most of these races. */
static void count_bytes_before_waiting(struct side *side)
{
    remote = attach_by_rma(side);
    OK(mcax_get(remote, 0, &(uint64_t){0}, sizeof(uint64_t), NULL)); /* the first has to wait for its worker */
    for (uint64_t round = 2, word = 0; round <= 100; round++) {
        OK(round % 2 ? mcax_get(remote, 0, &word, sizeof word, side->done)
                     : mcax_put(remote, 0, &word, sizeof word, side->done));
        EXPECT_EQUAL(round * sizeof word, UCX(side, "rma_bytes"));
        OK(await(side->done));
    }
}

/* ---- Remotes ---- */

static void attach_repeatedly(struct side *side)
{
    int64_t before = 0;
    for (unsigned round = 0, total = is_full_run() ? 100000 : 2000; round < total; round++) {
        uint64_t word = 0;
        remote = attach_by_rma(side);
        OK(mcax_get(remote, 0, &word, sizeof word, NULL));
        EXPECT_EQUAL(round, word);
        mcax_detach(remote);
        channel_send(side, round + 1 < total);
        before = round == total / 2 ? process_status("VmRSS") : before;
    }
    expect_flat_memory(before);
    EXPECT(UCX(side, "endpoints_made") == 2 && UCX(side, "records") == 0 && UCX(side, "rkeys") == 0);
}

static void register_repeatedly(struct side *side)
{
    bool has_more = true;
    for (uint64_t word = 0; has_more; word++) {
        mcax_region_t *region = publish_region(side, &word, sizeof word, MCAX_READ);
        has_more = channel_recv(side);
        OK(mcax_deregister(region, patience_ms()));
    }
}

enum { PEERS_BEFORE_RENEWAL = 128 };

/* Each round disconnects, so the next is a new peer to both sides and counts towards replacing the workers. */
static void reconnect_repeatedly(struct side *side)
{
    for (uint64_t round = 0, word; round < PEERS_BEFORE_RENEWAL + 2; round++) {
        remote = attach_by_rma(side);
        OK(mcax_get(remote, 0, &word, sizeof word, NULL));
        EXPECT_EQUAL(round, word);
        EXPECT(UCX(side, "workers") == 3 && UCX(side, "workers_made") == 3 * (1 + round / PEERS_BEFORE_RENEWAL));
        OK(mcax_disconnect(side->mcax, mcax_remote_owner(remote)));
        mcax_detach(remote);
        EXPECT_SOON(UCX(side, "endpoints") == 0);
        channel_send(side, round < PEERS_BEFORE_RENEWAL + 1);
    }
}

enum { FEW = 10, MANY = 10000 };

/* The shortest time, in nanoseconds, that it takes to start a get. */
static int64_t time_to_start(struct side *side, mcax_remote_t **remotes, size_t count)
{
    int64_t best = INT64_MAX;
    for (size_t i = 0; i < 2 * MANY / 4; i++) {
        char byte;
        struct timespec began, ended;
        clock_gettime(CLOCK_MONOTONIC, &began);
        OK(mcax_get(remotes[count - 1 - i % FEW * (count / FEW / 2)], 0, &byte, 1, side->done));
        clock_gettime(CLOCK_MONOTONIC, &ended);
        OK(await(side->done));
        int64_t spent = (ended.tv_sec - began.tv_sec) * 1000000000 + ended.tv_nsec - began.tv_nsec;
        best = spent < best ? spent : best;
    }
    return best;
}

static void look_up_among_many(struct side *side)
{
    static mcax_remote_t *remotes[MANY];
    char key[MAX_TEXT];
    int64_t among_few = 0;
    channel_recv_text(side, key);
    for (size_t i = 0; i < MANY; i++) {
        OK(mcax_attach(side->mcax, key, &remotes[i], NULL));
        OK(mcax_get(remotes[i], 0, &(char){0}, 1, NULL));
        among_few = i + 1 == FEW ? time_to_start(side, remotes, FEW) : among_few;
    }
    EXPECT_BELOW(2 * among_few, time_to_start(side, remotes, MANY));
    EXPECT_EQUAL(MANY, UCX(side, "records_made"));
}

/* ---- Failures to start ---- */

/* A failure to start UCX, or to create an endpoint, must clean up after itself and leave the context usable. */
static void connect_after_failures(struct side *side)
{
    mcax_peer_t peer;
    setenv("UCX_TLS", "no_such_transport", 1);
    for (int i = 0; i < 3; i++)
        EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &peer, NULL));
    EXPECT(strstr(mcax_last_error(), "UCX_TLS") && UCX(side, "workers") == 0);

    struct side isolated = *side;
    unsetenv("UCX_TLS"); /* or the context would not open */
    open_context(&isolated, NULL);
    setenv("UCX_TLS", "self", 1);
    EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(isolated.mcax, side->address, &peer, NULL));
    EXPECT_EQUAL(0, UCX(&isolated, "endpoints"));
    close_context(&isolated);

    unsetenv("UCX_TLS");
    connect_sides(side);
    exchange_messages(side, LARGE);
}

static void connect_and_exchange(struct side *side)
{
    connect_sides(side);
    exchange_messages(side, LARGE);
}

const struct test_case pool_cases[] = {
    {"threads_reuse_workers",
     "Short-lived threads, eight at a time, make at most eight workers, and leave no record.",
     use_short_lived_threads,
     share_words_and_check_sum,
     THREADED,
     MAX_THREADS,
     {NATIVE}},
    {"threads_share_past_the_cap",
     "With more threads than btl_ucx_max_workers, no further worker is created.",
     use_short_lived_threads,
     share_words_and_check_sum,
     THREADED,
     2,
     {NATIVE, "btl_ucx_max_workers=2"}},
    {"idle_threads_do_not_delay_revocation",
     "A revocation frees the rkeys of threads that make no further call.",
     revoke_or_close_with_idle_threads,
     share_then_revoke,
     THREADED,
     REVOKE,
     {NATIVE}},
    {"close_cleans_up_for_living_threads",
     "Threads that have used a worker can outlive mcax_close, and exit safely.",
     revoke_or_close_with_idle_threads,
     share_then_revoke,
     THREADED,
     CLOSE,
     {NATIVE}},
    {"many_puts_flush_at_once", "A thousand unfinished puts on one endpoint all arrive.", put_many_at_once,
     share_and_check_puts, .settings = {NATIVE}},
    {"idle_context_stops_waking", "An idle context's threads stop waking, although a thread that has sent still lives.",
     use_then_idle, own_region, .settings = {NATIVE}},
    {"rma_carries_the_bytes",
     "On ucx:rma, puts, gets and large messages use UCX's RMA, and not packets.",
     move_and_count_bytes,
     share_and_count_bytes,
     0,
     BY_RMA,
     {NATIVE}},
    {"messages_carry_the_bytes",
     "On ucx:messages, puts, gets and large messages use packets, and not UCX's RMA.",
     move_and_count_bytes,
     share_and_count_bytes,
     0,
     BY_MESSAGES,
     {"btl=ucx", "btl_ucx_rma=messages"}},
    {"rma_is_posted_by_the_call", "A put or get on ucx:rma has reached UCX when its call returns.",
     count_bytes_before_waiting, own_region, .settings = {NATIVE}},
    {"detached_remotes_leak_nothing", "Any number of attaches make one endpoint for gets, and leave no record or rkey.",
     attach_repeatedly, register_repeatedly, .settings = {NATIVE}},
    {"workers_are_renewed_between_peers",
     "After many peers the workers are replaced, to free what UCX keeps for each, and the new ones work.",
     reconnect_repeatedly, register_repeatedly, UNCONNECTED, .settings = {NATIVE}},
    {"lookup_takes_constant_time", "A get starts as fast among 10,000 remotes as among 10.", look_up_among_many,
     own_region, FULL_ONLY, .settings = {NATIVE}},
    {"failed_start_leaves_context_usable",
     "The user's UCX variables are obeyed, the error names a bad one, and a later connect succeeds.",
     connect_after_failures, connect_and_exchange, UNCONNECTED, .settings = {"btl=ucx"}},
    {0},
};
