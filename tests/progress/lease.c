/*
 * The lease must not hold up work. The lead's leases last a second here, so a round that has waited for one to end
 * stands out from a round on a busy machine. The peer has the default lease.
 */
#include "shared_steps.h"

enum { ROUNDS = 10, LATE_MS = 600, LOOK_INTERVAL_MS = 200 };
/* Past every eager limit, and more than the looks within LATE_MS can move. */
#define SIZE (3 * MIB / 2)

static void connect_with_long_lease(struct side *side)
{
    open_and_connect(side, is_lead(side) ? "progress_lease=1s" : NULL);
}

/* Ends a round, and fails once more than a fifth of them have been late. */
static void judge_round(int64_t began, unsigned *late_rounds)
{
    *late_rounds += now_ms() - began >= LATE_MS;
    EXPECT_BELOW(rounds(ROUNDS) / 5 + 1, *late_rounds);
}

/* It reads memory that a transfer is writing, on purpose. One byte of each page is enough. */
__attribute__((no_sanitize("thread"), noinline)) static bool has_landed(const struct buffer *buffer, char value)
{
    const volatile char *data = buffer->data;
    for (size_t i = 0; i < buffer->size; i += 4 * KIB)
        if (data[i] != value)
            return false;
    return data[buffer->size - 1] == value;
}

/* It is never 0, and differs from one round to the next. */
static char value_of(unsigned round)
{
    return (char)(1 + round % 100);
}

/* ---- Work that is posted after a wait ---- */

enum work { PUT, GET, SEND, RECV, WORKS };
/* What the lead does after it has posted the work. */
enum { STAYS_AWAY, LOOKS_AT_INTERVALS, SLEEPS_ON_ARM };

/* A get reads what the last put has left in the region. */
static char value_for(enum work work, unsigned round)
{
    return value_of(work == GET ? rounds(ROUNDS) - 1 : round);
}

static bool is_outgoing(enum work work)
{
    return work == PUT || work == SEND;
}

/* Tells the lead on the channel when outgoing work has landed. */
static void serve_posted_work(struct side *side)
{
    connect_with_long_lease(side);
    struct buffer *region = buffer_new(side, SIZE, BLANK), *message = buffer_new(side, SIZE, BLANK);
    publish_region(side, region->data, SIZE, READ_WRITE);
    for (enum work work = 0; work < WORKS; work++) {
        for (unsigned round = 0; round < rounds(ROUNDS); round++) {
            if (work == PUT) {
                EXPECT_SOON(has_landed(region, value_for(work, round)));
            } else if (work == SEND) {
                OK(mcax_recv(side->mcax, side->peer, TAG, message->data, SIZE, NULL, NULL));
            } else if (work == RECV) {
                memset(message->data, value_for(work, round), SIZE);
                OK(mcax_send(side->mcax, side->peer, TAG, message->data, SIZE, NULL));
            }
            if (is_outgoing(work))
                channel_send(side, round);
        }
    }
}

static void wait_then_post(struct side *side, enum work work, mcax_remote_t *remote, struct buffer *local)
{
    if (work == RECV)
        await_arrival(side, TAG);
    take_lease(side);
    if (work == PUT)
        OK(mcax_put(remote, 0, local->data, SIZE, side->done));
    else if (work == GET)
        OK(mcax_get(remote, 0, local->data, SIZE, side->done));
    else if (work == SEND)
        OK(mcax_send(side->mcax, side->peer, TAG, local->data, SIZE, side->done));
    else
        OK(mcax_recv(side->mcax, side->peer, TAG, local->data, SIZE, NULL, side->done));
}

static void await_landing(struct side *side, enum work work, const struct buffer *local, char value)
{
    if (this_case->variant == SLEEPS_ON_ARM)
        await_in_event_loop(side);
    int64_t next_look = now_ms();
    while (!(is_outgoing(work) ? channel_is_readable(side) : has_landed(local, value))) {
        if (this_case->variant == LOOKS_AT_INTERVALS && now_ms() >= next_look) {
            EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, 0));
            next_look = now_ms() + LOOK_INTERVAL_MS;
        }
        sleep_ms(1);
    }
    if (is_outgoing(work))
        channel_recv(side);
}

static void post_after_waits(struct side *side)
{
    static const char *const names[WORKS] = {"put", "get", "send", "receive"};
    connect_with_long_lease(side);
    struct buffer *local = buffer_new(side, SIZE, BLANK);
    mcax_remote_t *remote = attach_published(side);
    for (enum work work = 0; work < WORKS; work++) {
        for (unsigned round = 0, late_rounds = 0; round < rounds(ROUNDS); round++) {
            set_failure_note("%s, round %u", names[work], round);
            memset(local->data, is_outgoing(work) ? value_for(work, round) : 0, SIZE);
            wait_then_post(side, work, remote, local);
            int64_t began = now_ms();
            await_landing(side, work, local, value_for(work, round));
            judge_round(began, &late_rounds);
            OK(await(side->done));
        }
    }
}

/* ---- Work that is posted by a thread whose blocking calls never have to wait ---- */

enum { BURST = 100 };

/* Each burst is there before the lead receives it. */
static void send_bursts_when_told(struct side *side)
{
    connect_with_long_lease(side);
    struct buffer *region = buffer_new(side, SIZE, BLANK);
    memset(region->data, 1, SIZE);
    publish_region(side, region->data, SIZE, READ_WRITE);
    while (channel_recv(side)) {
        for (int i = 0; i < BURST; i++)
            OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
        channel_send(side, 0);
    }
}

static void receive_burst(struct side *side)
{
    channel_send(side, true);
    channel_recv(side);
    for (int i = 0; i < BURST; i++)
        OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
}

/* Those calls run no task, so they must not keep the progress thread from running the get's. */
static void get_during_receives(struct side *side)
{
    connect_with_long_lease(side);
    struct buffer *local = buffer_new(side, SIZE, BLANK);
    mcax_remote_t *remote = attach_published(side);
    for (unsigned round = 0, late_rounds = 0; round < rounds(ROUNDS); round++) {
        memset(local->data, 0, SIZE);
        receive_burst(side);
        OK(mcax_get(remote, 0, local->data, SIZE, side->done));
        int64_t began = now_ms();
        while (!has_landed(local, 1) && now_ms() - began < LATE_MS)
            receive_burst(side);
        judge_round(began, &late_rounds);
        OK(await(side->done));
    }
    channel_send(side, false);
}

/* ---- A thread that sleeps while another comes and goes ---- */

enum { SLEEPS_IN_WAIT, SLEEPS_IN_EVENT_LOOP };
enum visit { ONE_LOOK, RUN_OF_LOOKS, FINISHED_WAIT, EARLIER_WAIT, VISITS };

static atomic_uint posted_receives, finished_receives;

/* The first message of each pair wakes the sleeper's process for nothing. */
static void send_pairs_when_told(struct side *side)
{
    connect_with_long_lease(side);
    for (unsigned i = 0; i < VISITS * rounds(ROUNDS); i++) {
        channel_recv(side);
        OK(mcax_send(side->mcax, side->peer, OTHER_TAG, NULL, 0, NULL));
        sleep_ms(1);
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    }
}

static void sleep_for_messages(struct side *side)
{
    for (unsigned i = 0; i < VISITS * rounds(ROUNDS); i++) {
        OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, side->done));
        posted_receives++;
        if (i / rounds(ROUNDS) == EARLIER_WAIT)
            sleep_ms(4); /* the visitor gets to sleep on the btl's descriptor, and this thread does not */
        if (this_case->variant == SLEEPS_IN_EVENT_LOOP)
            await_in_event_loop(side);
        else
            OK(await(side->done));
        finished_receives++;
    }
}

static void pay_visit(struct side *side, enum visit visit)
{
    mcax_message_t message;
    const int timeout_ms = visit == EARLIER_WAIT ? 6 : visit == FINISHED_WAIT ? 1 : 0;
    for (unsigned calls = visit == RUN_OF_LOOKS ? 1000 : 1; calls > 0; calls--)
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, UNUSED_TAG, &message, timeout_ms));
}

static void visit_beside_sleeper(struct side *side)
{
    struct threads sleeper;
    connect_with_long_lease(side);
    start_threads(&sleeper, side, 1, sleep_for_messages);
    for (enum visit visit = 0; visit < VISITS; visit++) {
        for (unsigned round = 0, late_rounds = 0; round < rounds(ROUNDS); round++) {
            set_failure_note("visit %d, round %u", visit, round);
            unsigned finished = finished_receives;
            EXPECT_SOON(posted_receives > finished);
            sleep_ms(1); /* longer than spin_time */
            pay_visit(side, visit);
            int64_t began = now_ms();
            channel_send(side, round);
            EXPECT_SOON(finished_receives > finished);
            judge_round(began, &late_rounds);
        }
    }
    join_threads(&sleeper);
}

/* ---- A target that watches its own memory ---- */

static void put_when_told(struct side *side)
{
    connect_with_long_lease(side);
    mcax_remote_t *remote = attach_on_any_path(side);
    for (unsigned round = 0; round < rounds(ROUNDS); round++)
        OK(mcax_put(remote, 0, &(char){value_of(channel_recv(side))}, 1, NULL));
    EXPECT_EQUAL(rounds(ROUNDS), counter_of(side, "packet_bytes"));
}

/* One put may wait for a whole lease. The target learns from it that a peer depends on its polling. */
static void watch_memory_after_waits(struct side *side)
{
    connect_with_long_lease(side);
    struct buffer *flag = buffer_new(side, 1, BLANK);
    flag->data[0] = 0;
    publish_region(side, flag->data, 1, READ_WRITE);
    for (unsigned round = 0, late_rounds = 0; round < rounds(ROUNDS); round++) {
        take_lease(side);
        int64_t began = now_ms();
        channel_send(side, round);
        EXPECT_SOON(has_landed(flag, value_of(round)));
        judge_round(began, &late_rounds);
    }
}

const struct test_case lease_cases[] = {
    {"posted_work_needs_no_call", "Work that is posted just after a wait lands with no further call, within the lease.",
     post_after_waits, serve_posted_work, BARE | THREADED, STAYS_AWAY},
    {"looks_do_not_slow_work", "Posted work goes on between its caller's looks.", post_after_waits, serve_posted_work,
     BARE, LOOKS_AT_INTERVALS},
    {"arming_ends_the_lease", "Posted work goes on while its caller sleeps on mcax_arm's descriptor.", post_after_waits,
     serve_posted_work, BARE | THREADED, SLEEPS_ON_ARM},
    {"receives_do_not_starve_posted_work", "A posted get goes on while its caller receives messages that are there.",
     get_during_receives, send_bursts_when_told, BARE | THREADED},
    {"visitor_does_not_delay_waiter",
     "One thread's looks and finished waits do not delay another that sleeps in a wait.", visit_beside_sleeper,
     send_pairs_when_told, BARE | ONCE_PER_BTL | THREADED, SLEEPS_IN_WAIT},
    {"visitor_does_not_delay_event_loop", "One thread's looks and finished waits do not delay another's event loop.",
     visit_beside_sleeper, send_pairs_when_told, BARE | ONCE_PER_BTL | THREADED, SLEEPS_IN_EVENT_LOOP},
    {"absent_target_serves_puts", "A target that waits and then watches its memory does not delay each put by a lease.",
     watch_memory_after_waits, put_when_told, BARE | ONCE_PER_BTL, .settings = {"btl_smcuda_use_cma=false"}},
    {0},
};
