/* Completions and timeouts: what mcax_wait reports and when, and that started operations finish on their own. */
#include "../harness.h"

enum { TAG = 1, OTHER_TAG, BACK_TAG, NOTIFY_TAG, BATCH = 3000, OPERATION_LIMIT = 64 };

static void wait_for_all(struct side *side)
{
    OK(mcax_wait(side->done, 0));
    for (unsigned round = 0; round < 3; round++) {
        struct buffer *first = start_recv(side, TAG, LARGE), *last = start_recv(side, OTHER_TAG, SMALL);
        channel_barrier(side);
        channel_barrier(side);
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
        EXPECT_ERROR(side, MCAX_BUSY, mcax_completion_destroy(side->done));
        channel_barrier(side);
        OK(mcax_wait(side->done, MCAX_FOREVER));
        EXPECT(has_pattern(first, round) && has_pattern(last, round));
    }
    OK(mcax_completion_destroy(side->done));
}

static void send_one_then_the_other(struct side *side)
{
    for (unsigned round = 0; round < 3; round++) {
        channel_barrier(side);
        send_pattern(side, TAG, LARGE, round);
        channel_barrier(side);
        channel_barrier(side);
        send_pattern(side, OTHER_TAG, SMALL, round);
    }
}

static void time_out(struct side *side)
{
    mcax_message_t message;
    start_recv(side, TAG, SMALL);
    int64_t start = now_ms();
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, OTHER_TAG, &message, MOMENT_MS));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, MOMENT_MS));
    EXPECT(now_ms() - start >= 3 * (int64_t)MOMENT_MS);

    /* Polling with a timeout of 0 must be enough to receive the message. */
    channel_barrier(side);
    EXPECT_SOON(mcax_wait(side->done, 0) == MCAX_OK);
}

static void send_after_meeting(struct side *side)
{
    channel_barrier(side);
    send_pattern(side, TAG, SMALL, 1);
}

static void ignore_message(void *arg, const mcax_message_t *message, const void *data)
{
    (void)arg, (void)message, (void)data;
}

/* The peer floods until these calls have returned, so a call that waits for a pause in the traffic would hang. */
static void time_out_in_flood(struct side *side)
{
    mcax_message_t message;
    OK(mcax_on_message(side->mcax, OTHER_TAG, ignore_message, NULL));
    start_recv(side, TAG, SMALL);
    channel_barrier(side);
    for (int timeout_ms = 0; timeout_ms < 4; timeout_ms++) {
        OK(mcax_progress(side->mcax, MCAX_FOREVER));
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, timeout_ms));
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, TAG, &message, timeout_ms));
    }
    channel_send(side, 0);
    while (!channel_is_readable(side))
        EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_progress(side->mcax, 1));
    channel_recv(side);
}

static void flood_until_told(struct side *side)
{
    struct buffer *buffer = buffer_new(side, SMALL, 1);
    channel_barrier(side);
    while (!channel_is_readable(side)) {
        for (int i = 0; i < 100; i++)
            OK(mcax_send(side->mcax, side->peer, OTHER_TAG, buffer->data, SMALL, side->done));
        OK(await(side->done));
    }
    channel_send(side, channel_recv(side));
}

/* A send fails at the call and a receive is truncated. The wait must report the first error, after the last receive. */
static void fail_twice(struct side *side)
{
    uint64_t word = 0;
    await_arrival(side, TAG);
    EXPECT_STATUS(MCAX_INVALID, mcax_send(side->mcax, side->peer, UINT64_MAX, &word, 8, side->done));
    struct buffer *truncated = start_recv(side, TAG, SMALL - 1), *whole = start_recv(side, OTHER_TAG, SMALL);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    channel_barrier(side);
    EXPECT_ERROR(side, MCAX_INVALID, await(side->done));
    EXPECT(has_pattern(truncated, 1) && has_pattern(whole, 2));
    OK(mcax_wait(side->done, 0));

    whole = start_recv(side, OTHER_TAG, SMALL);
    OK(await(side->done));
    EXPECT(has_pattern(whole, 3));
}

static void send_around_failures(struct side *side)
{
    start_send(side, TAG, SMALL, 1);
    channel_barrier(side);
    start_send(side, OTHER_TAG, SMALL, 2);
    start_send(side, OTHER_TAG, SMALL, 3);
    OK(await(side->done));
}

/* Checks that a call failed, and that side->done reports the same error exactly once. */
static void expect_failed_done(struct side *side, mcax_status_t started)
{
    EXPECT(started != MCAX_OK);
    EXPECT_ERROR(side, started, mcax_wait(side->done, 0));
    OK(mcax_wait(side->done, 0));
}

static void fail_at_the_call(struct side *side)
{
    mcax_remote_t *remote = attach_published(side), *other;
    mcax_completion_t *done = side->done;
    mcax_peer_t peer;
    uint64_t word = 0;
    expect_failed_done(side, mcax_connect(side->mcax, NULL, &peer, done));
    expect_failed_done(side, mcax_attach(side->mcax, NULL, &other, done));
    expect_failed_done(side, mcax_send(side->mcax, side->peer, TAG, NULL, 8, done));
    expect_failed_done(side, mcax_recv(side->mcax, side->peer, TAG, NULL, 8, NULL, done));
    expect_failed_done(side, mcax_notify(side->mcax, side->peer, TAG, NULL, 8, done));
    expect_failed_done(side, mcax_put(remote, 0, NULL, 8, done));
    expect_failed_done(side, mcax_get(NULL, 0, &word, 8, done));
    expect_failed_done(side, mcax_putv(remote, &word, NULL, 1, done));
    expect_failed_done(side, mcax_getv(remote, &word, &(mcax_span_t){0, LARGE, 8}, 1, done));
    expect_failed_done(side, mcax_atomic(remote, 0, 3, MCAX_ADD, 1, NULL, done));
    expect_failed_done(side, mcax_compare_swap(remote, 0, 3, 0, 1, NULL, done));
    EXPECT(nothing_arrives(side, TAG));
    OK(mcax_completion_destroy(done));
}

/* The state of start_work, which starts each kind of operation, and more small sends than any btl's ring can take. */
static struct {
    mcax_remote_t *read_region, *written_region;
    struct buffer *received, *fetched;
    mcax_completion_t *done;
} work;

static void start_work(struct side *side)
{
    side->done = work.done;
    struct buffer *data = buffer_new(side, LARGE, INITIATOR_SEED);
    for (size_t i = 0; i < BATCH; i++)
        OK(mcax_send(side->mcax, side->peer, OTHER_TAG, data->data + i * SMALL, SMALL, side->done));
    start_send(side, TAG, LARGE, 1);
    work.received = start_recv(side, BACK_TAG, LARGE);
    work.fetched = buffer_new(side, LARGE, BLANK);
    OK(mcax_get(work.read_region, 0, work.fetched->data, LARGE, side->done));
    OK(mcax_put(work.written_region, 0, data->data, LARGE, side->done));
    OK(mcax_notify(side->mcax, side->peer, NOTIFY_TAG, NULL, 0, side->done));
}

static void collect_work(struct side *side)
{
    (void)side;
    OK(await(work.done));
    EXPECT(has_pattern(work.received, 2) && has_pattern(work.fetched, TARGET_SEED));
}

static void prepare_work(struct side *side)
{
    work.read_region = attach_published(side);
    work.written_region = attach_published(side);
    work.done = side->done;
}

/* Between the two barriers this process makes no call, so the progress thread must finish its operations. */
static void start_work_then_idle(struct side *side)
{
    prepare_work(side);
    start_work(side);
    channel_barrier(side);
    channel_barrier(side);
    collect_work(side);
}

static void hand_work_between_threads(struct side *side)
{
    prepare_work(side);
    in_threads(side, 1, start_work);
    channel_barrier(side);
    channel_barrier(side);
    in_threads(side, 1, collect_work);
}

static void serve_work(struct side *side)
{
    publish_new_region(side, LARGE, MCAX_READ);
    struct published_region written = publish_new_region(side, LARGE, MCAX_WRITE);
    channel_barrier(side);
    struct buffer *batch = buffer_new(side, BATCH * SMALL, BLANK);
    for (size_t i = 0; i < BATCH; i++)
        OK(mcax_recv(side->mcax, side->peer, OTHER_TAG, batch->data + i * SMALL, SMALL, NULL, NULL));
    recv_pattern(side, TAG, LARGE, 1);
    send_pattern(side, BACK_TAG, LARGE, 2);
    recv_pattern(side, NOTIFY_TAG, 0, 0);
    EXPECT(has_pattern(batch, INITIATOR_SEED) && has_pattern(written.buffer, INITIATOR_SEED));
    channel_barrier(side);
}

/* The peer is stopped, so the attach and the connect are still unfinished when their strings are overwritten. */
static void overwrite_strings_after_the_call(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    stop_peer(side);
    OK(mcax_attach(side->mcax, key, &remote, side->done));
    OK(mcax_connect(side->mcax, side->address, &side->peer, side->done));
    memset(key, 'x', sizeof key);
    memset(side->address, 'x', sizeof side->address);
    resume_peer(side);
    OK(await(side->done));
    EXPECT_EQUAL(side->peer, mcax_remote_owner(remote));
    EXPECT_EQUAL(LARGE, mcax_remote_size(remote));
}

static void exceed_operation_limit(struct side *side)
{
    struct buffer *buffer = buffer_new(side, SMALL, BLANK);
    for (unsigned round = 0; round < 3; round++) {
        for (unsigned i = 0; i < OPERATION_LIMIT; i++)
            OK(mcax_recv(side->mcax, side->peer, OTHER_TAG, NULL, 0, NULL, side->done));
        mcax_completion_t *refused = new_completion(side);
        EXPECT_ERROR(side, MCAX_NO_RESOURCE,
                     mcax_recv(side->mcax, side->peer, TAG, buffer->data, SMALL, NULL, refused));
        EXPECT(strstr(mcax_last_error(), "max_operations"));
        EXPECT_STATUS(MCAX_NO_RESOURCE, mcax_wait(refused, 0));
        OK(mcax_cancel(side->done));
        EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    }
    channel_barrier(side);
    recv_pattern(side, TAG, SMALL, 1);
    EXPECT(has_pattern(buffer, BLANK));
}

enum { READY_MESSAGES = 200 };

static void own_and_send_on_demand(struct side *side)
{
    own_region(side);
    for (unsigned i = 0; i < READY_MESSAGES; i++) {
        channel_recv(side);
        OK(mcax_send(side->mcax, side->peer, 1, "", 0, NULL));
        channel_send(side, 0);
    }
}

/*
 * A thread that polls holds the progress lease, which keeps the progress thread asleep. Here each receive completes on
 * its first poll and renews that lease. The get must finish even though no thread waits for it.
 */
static void get_while_receiving(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    for (unsigned i = 0; i < READY_MESSAGES; i++) {
        channel_send(side, 0);
        channel_recv(side);
        OK(mcax_recv(side->mcax, side->peer, 1, NULL, 0, NULL, NULL));
        if (i == READY_MESSAGES / 10)
            OK(mcax_get(remote, 0, buffer->data, LARGE, side->done));
        sleep_ms(5);
    }
    OK(mcax_wait(side->done, 0));
    EXPECT(has_pattern(buffer, TARGET_SEED));
}

const struct test_case completion_cases[] = {
    {"work_finishes_amid_receives",
     "A started get finishes while its thread only receives messages that have already arrived.", get_while_receiving,
     own_and_send_on_demand, ONCE_PER_BTL, .settings = {"progress_lease=50ms"}},
    {"completion_waits_for_all",
     "A completion waits for all of its operations, is MCAX_BUSY until then, and is reusable.", wait_for_all,
     send_one_then_the_other, SELF},
    {"timeouts_are_in_milliseconds", "A timeout lasts as many milliseconds as given, and 0 polls once.", time_out,
     send_after_meeting, SELF | ONCE_PER_BTL},
    {"timeouts_hold_in_a_flood", "A wait, a probe and mcax_progress return while other messages keep coming.",
     time_out_in_flood, flood_until_told, SELF | ONCE_PER_BTL},
    {"first_error_is_given_once", "mcax_wait gives the first error, once, after every operation has finished.",
     fail_twice, send_around_failures, SELF | ONCE_PER_BTL},
    {"failed_call_fails_its_completion",
     "A call that returns an error has started nothing, and fails its completion too.", fail_at_the_call, own_region,
     SELF},
    {"work_finishes_with_no_further_call", "Started work finishes while its process makes no call.",
     start_work_then_idle, serve_work, SELF},
    {"work_outlives_its_thread", "Work finishes even if its thread exits, and another thread may wait for it.",
     hand_work_between_threads, serve_work, SELF | THREADED},
    {"strings_are_copied", "An address or key may be overwritten while its connect or attach is unfinished.",
     overwrite_strings_after_the_call, own_region, ONCE_PER_BTL | UNCONNECTED},
    {"operations_are_limited", "Past max_operations a call gives MCAX_NO_RESOURCE, until some have finished.",
     exceed_operation_limit, send_after_meeting, SELF | ONCE_PER_BTL, .settings = {"max_operations=64"}},
    {0},
};
