/* Completion queues: each watch gives its cookie once, and only when its completion has nothing unfinished. */
#include "../harness.h"

enum { TAG = 1, THREADS = 3 };

static mcax_queue_t *new_queue(const struct side *side)
{
    mcax_queue_t *queue = NULL;
    OK(mcax_queue_create(side->mcax, &queue));
    return queue;
}

static void *take_one(mcax_queue_t *queue)
{
    void *cookie = NULL;
    size_t count = 0;
    OK(mcax_queue_take(queue, &cookie, 1, &count, patience_ms()));
    EXPECT_EQUAL(1, count);
    return cookie;
}

static bool stays_empty(mcax_queue_t *queue, int timeout_ms)
{
    void *cookie;
    size_t count = 7;
    return mcax_queue_take(queue, &cookie, 1, &count, timeout_ms) == MCAX_TIMEOUT && count == 0;
}

/* A new completion with a receive that never matches, so that mcax_cancel finishes it. Its cookie is itself. */
static mcax_completion_t *watch_pending(struct side *side, mcax_queue_t *queue)
{
    mcax_completion_t *done = new_completion(side);
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, NULL, done));
    OK(mcax_queue_watch(queue, done, done));
    return done;
}

/* ---- The rules of a watch ---- */

static void take_in_order(struct side *side)
{
    enum { COUNT = 5 };
    mcax_queue_t *queue = new_queue(side), *other = new_queue(side);
    mcax_completion_t *done[COUNT];
    void *cookies[COUNT] = {0};
    size_t count = 0;
    for (size_t i = 0; i < COUNT; i++)
        done[i] = watch_pending(side, queue);
    EXPECT(stays_empty(queue, 0) && stays_empty(queue, 1));
    EXPECT_ERROR(side, MCAX_BUSY, mcax_queue_watch(other, done[0], NULL));

    for (size_t i = COUNT; i-- > 0;)
        OK(mcax_cancel(done[i]));
    EXPECT_ERROR(side, MCAX_BUSY, mcax_queue_watch(queue, done[0], NULL));
    OK(mcax_queue_take(queue, cookies, 2, &count, 0));
    EXPECT(count == 2 && cookies[0] == done[4] && cookies[1] == done[3] && !cookies[2]);
    OK(mcax_queue_take(queue, cookies, COUNT, &count, MCAX_FOREVER));
    EXPECT(count == 3 && cookies[0] == done[2] && cookies[1] == done[1] && cookies[2] == done[0]);
    EXPECT_STATUS(MCAX_CANCELLED, mcax_wait(done[0], 0));

    /* The watch is over. A new one on an idle completion gives its cookie at once. */
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, NULL, done[0]));
    OK(mcax_cancel(done[0]));
    EXPECT(stays_empty(queue, 0));
    OK(mcax_queue_watch(other, done[0], NULL));
    EXPECT(take_one(other) == NULL && stays_empty(other, 0) && stays_empty(queue, 0));
}

static void destroy_in_any_order(struct side *side)
{
    mcax_queue_t *queue = new_queue(side), *next = new_queue(side);
    mcax_completion_t *first = watch_pending(side, queue), *dropped = watch_pending(side, queue),
                      *last = watch_pending(side, queue), *pending = watch_pending(side, queue);
    OK(mcax_cancel(first));
    OK(mcax_cancel(dropped));
    OK(mcax_cancel(last));
    OK(mcax_completion_destroy(dropped));
    EXPECT_ERROR(side, MCAX_BUSY, mcax_completion_destroy(pending));
    EXPECT(take_one(queue) == first);

    /* The queue goes with one cookie and one watch. Both completions can then be watched again. */
    mcax_queue_destroy(queue);
    OK(mcax_queue_watch(next, pending, pending));
    OK(mcax_queue_watch(next, last, last));
    OK(mcax_cancel(pending));
    EXPECT(take_one(next) == last);
    EXPECT(take_one(next) == pending);
    OK(mcax_queue_watch(next, last, last));
    OK(mcax_completion_destroy(last));
    EXPECT(stays_empty(next, 0));
    arm_until_idle(side);

    /* mcax_close frees this queue, with its cookie and its watch. */
    OK(mcax_queue_watch(next, first, first));
    watch_pending(side, next);
}

static mcax_queue_t *shared_queue;

static void take_for_ever(struct side *side)
{
    (void)side;
    EXPECT_STATUS(MCAX_INVALID, mcax_queue_take(shared_queue, &(void *){NULL}, 1, &(size_t){0}, MCAX_FOREVER));
}

static void misuse_queue(struct side *side)
{
    mcax_queue_t *queue = shared_queue = new_queue(side);
    struct side other = *side;
    void *cookie;
    size_t count;
    open_context(&other, NULL);
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_create(NULL, &queue));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_create(side->mcax, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_watch(NULL, side->done, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_watch(queue, NULL, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_watch(queue, other.done, NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_take(NULL, &cookie, 1, &count, 0));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_take(queue, NULL, 1, &count, 0));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_take(queue, &cookie, 0, &count, 0));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_queue_take(queue, &cookie, 1, NULL, 0));
    mcax_queue_destroy(NULL);
    close_context(&other);

    struct threads takers;
    start_threads(&takers, side, 2, take_for_ever);
    sleep_ms(MOMENT_MS);
    OK(mcax_shutdown(side->mcax, patience_ms()));
    join_threads(&takers);
    mcax_queue_destroy(queue);
}

/* If a step took time by the number of watches or cookies, the case would run past its deadline. */
static void watch_very_many(struct side *side)
{
    enum { COUNT = 300000 };
    mcax_queue_t *queue = new_queue(side);
    mcax_completion_t **done = calloc(COUNT, sizeof *done);
    EXPECT(done);
    for (size_t i = 0; i < COUNT; i++)
        done[i] = watch_pending(side, queue);
    for (size_t i = 0; i < COUNT / 3; i++) {
        OK(mcax_cancel(done[i]));
        EXPECT(take_one(queue) == done[i]);
    }
    for (size_t i = COUNT / 3; i < COUNT; i++)
        OK(mcax_cancel(done[i]));
    for (size_t i = COUNT; i-- > 0;)
        OK(mcax_completion_destroy(done[i]));
    EXPECT(stays_empty(queue, 0));
    free(done);
}

/* ---- Real work ---- */

/* A get, and a receive whose tag is the request's index. */
static struct request {
    mcax_completion_t *done;
    struct buffer *got, *received;
    atomic_uint times_taken;
} requests[65];

static atomic_uint claimed_cookies;

static void take_and_check_requests(struct side *side)
{
    (void)side;
    while (atomic_fetch_add(&claimed_cookies, 1) < COUNT_OF(requests)) {
        struct request *request = take_one(shared_queue);
        EXPECT_EQUAL(0, request->times_taken++);
        OK(mcax_wait(request->done, 0));
        EXPECT(has_pattern(request->got, TARGET_SEED) && has_pattern(request->received, request - requests));
    }
}

static void take_from_threads(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct threads takers;
    shared_queue = new_queue(side);
    start_threads(&takers, side, THREADS, take_and_check_requests);
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        struct side starter = *side;
        starter.done = requests[i].done = new_completion(side);
        requests[i].got = buffer_new(side, mixed_size(i + 5), BLANK);
        requests[i].received = start_recv(&starter, i, mixed_size(i));
        OK(mcax_get(remote, 0, requests[i].got->data, requests[i].got->size, starter.done));
        OK(mcax_queue_watch(shared_queue, starter.done, &requests[i]));
    }
    join_threads(&takers);
    EXPECT(stays_empty(shared_queue, 0));
}

static void own_region_and_send_backwards(struct side *side)
{
    publish_new_region(side, 400000, MCAX_READ);
    for (size_t i = COUNT_OF(requests); i-- > 0;)
        send_pattern(side, i, mixed_size(i), i);
}

static void wake_loop_for_cookies(struct side *side)
{
    mcax_queue_t *queue = new_queue(side);
    struct buffer *buffer = start_recv(side, TAG, 300 * KIB);
    OK(mcax_queue_watch(queue, side->done, buffer));
    arm_until_idle(side);
    channel_barrier(side);
    EXPECT(armed_descriptor_is_readable(patience_ms()));
    while (stays_empty(queue, 0))
        sleep_until_event(side);
    OK(mcax_wait(side->done, 0));
    EXPECT(has_pattern(buffer, 1));

    /* No operation finishes here, and yet the cookie is an event for as long as it is queued. */
    arm_until_idle(side);
    OK(mcax_queue_watch(queue, side->done, buffer));
    EXPECT(armed_descriptor_is_readable(patience_ms()));
    for (int i = 0; i < 3; i++)
        EXPECT_STATUS(MCAX_BUSY, arm_descriptor(side));
    EXPECT(take_one(queue) == buffer);

    start_recv(side, TAG, SMALL);
    OK(mcax_queue_watch(queue, side->done, buffer));
    arm_until_idle(side);
    kill_peer(side);
    EXPECT(armed_descriptor_is_readable(patience_ms()) && take_one(queue) == buffer);
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_wait(side->done, 0));
}

static void send_after_barrier(struct side *side)
{
    channel_barrier(side);
    send_pattern(side, TAG, 300 * KIB, 1);
    channel_recv(side); /* until it is killed */
}

const struct test_case queue_cases[] = {
    {"queue_gives_each_cookie_once",
     "A watch gives one cookie, oldest first, and a completion has one watch at a time.", take_in_order,
     .flags = FIRST_ONLY},
    {"queue_and_completion_go_in_any_order",
     "Destroying a completion drops its cookie, and destroying a queue frees its completions for another watch.",
     destroy_in_any_order, .flags = FIRST_ONLY},
    {"queue_checks_arguments_and_shutdown", "Bad arguments give MCAX_INVALID, and mcax_shutdown ends a take.",
     misuse_queue, .flags = FIRST_ONLY | THREADED},
    {"queue_takes_constant_time", "Hundreds of thousands of watches slow neither a take nor a destroy.",
     watch_very_many, .flags = FIRST_ONLY},
    {"queue_serves_several_threads", "A cookie goes to one taker, and only after all of its operations have finished.",
     take_from_threads, own_region_and_send_backwards, SELF | THREADED},
    {"queue_wakes_event_loop",
     "A cookie turns the armed descriptor readable, also after a failure, and mcax_arm is busy until it is taken.",
     wake_loop_for_cookies, send_after_barrier, ONCE_PER_BTL},
    {0},
};
