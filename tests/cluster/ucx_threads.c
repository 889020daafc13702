/*
 * Tests that threads use UCX side by side, and outside the context's lock; and the benchmark of that:
 *
 *   UCX_TLS=sm MCAX_TEST_FULL=1 CK_RUN_CASE=gets_scale_with_threads make check TESTS=tests/cluster/ucx
 *   cat tests/cluster/ucx.log
 */
#include "ucx_shim.h"
#include "verify/harness.h"

#include <stdio.h>
#include <time.h>
#include <ucp/api/ucp.h>

#define NATIVE "btl_ucx_rma=native"
enum { TAG = 1, ROUND_TRIPS = 100 };

static mcax_remote_t *remote;
static __typeof__(ucp_get_nbx) *real_get;
static __typeof__(ucp_worker_create) *real_worker_create;
static void (*_Atomic before_get)(void);
static atomic_uint inside, arrivals;
static atomic_bool may_go_on;

static ucs_status_ptr_t shimmed_get(ucp_ep_h ep, void *buffer, size_t count, uint64_t address, ucp_rkey_h rkey,
                                    const ucp_request_param_t *params)
{
    void (*hook)(void) = before_get;
    if (hook)
        hook();
    return real_get(ep, buffer, count, address, rkey, params);
}

static void attach_with_shim(struct side *side)
{
    remote = attach_on_any_path(side);
    EXPECT_TEXT("ucx:rma", mcax_remote_path(remote));
    real_get = shim_ucx_call("ucp_get_nbx", shimmed_get);
}

static void get_word(struct side *side)
{
    (void)side;
    char word[8];
    OK(mcax_get(remote, 0, word, sizeof word, NULL));
    EXPECT(host_has_pattern(word, sizeof word, TARGET_SEED));
}

/* ---- At once ---- */

static void await_all_threads(void)
{
    inside++;
    EXPECT_SOON(inside >= this_case->variant);
}

/* The first get only gives the thread its worker. */
static void get_while_others_do(struct side *side)
{
    get_word(side);
    if (++arrivals == this_case->variant)
        before_get = await_all_threads;
    EXPECT_SOON(before_get != NULL);
    get_word(side);
}

/* No call returns before all have begun, so the case can only pass if every thread is in ucp_get_nbx at one moment. */
static void meet_inside_ucx(struct side *side)
{
    attach_with_shim(side);
    in_threads(side, this_case->variant, get_while_others_do);
    EXPECT_EQUAL(this_case->variant, inside);
    EXPECT_EQUAL(this_case->variant, counter_of(side, "btl_ucx_records_made"));
}

/* ---- Outside the lock ---- */

enum { HELD_IN_GET, HELD_IN_WORKER_CREATE };

static void await_permission(void)
{
    inside++;
    EXPECT_SOON(may_go_on);
}

static ucs_status_t create_worker_slowly(ucp_context_h context, const ucp_worker_params_t *params, ucp_worker_h *worker)
{
    if (this_case->variant == HELD_IN_WORKER_CREATE)
        await_permission();
    return real_worker_create(context, params, worker);
}

static _Thread_local bool is_to_be_held;

static void hold_if_chosen(void)
{
    if (is_to_be_held)
        await_permission();
}

/* Another thread posts the get if this one is slow to, so it may take several tries. */
static void get_until_held(struct side *side)
{
    is_to_be_held = true;
    while (inside == 0)
        get_word(side);
}

/*
 * The peer's puts need this side's progress thread as well as its lock. There are so many round trips that the case
 * times out if each has to wait for some timer.
 */
static void work_while_one_is_held(struct side *side)
{
    attach_with_shim(side);
    get_word(side);
    real_worker_create = shim_ucx_call("ucp_worker_create", create_worker_slowly);
    before_get = hold_if_chosen;
    struct threads held;
    start_threads(&held, side, 1, get_until_held);
    EXPECT_SOON(inside == 1);

    for (int i = 0; i < ROUND_TRIPS; i++) {
        get_word(side);
        exchange_messages(side, SMALL);
    }
    struct published_region published = publish_new_region(side, SMALL, MCAX_WRITE);
    channel_barrier(side);
    EXPECT(has_pattern(published.buffer, INITIATOR_SEED));
    may_go_on = true;
    join_threads(&held);
}

static void exchange_and_put(struct side *side)
{
    own_region(side);
    for (int i = 0; i < ROUND_TRIPS; i++)
        exchange_messages(side, SMALL);
    remote = attach_on_any_path(side);
    const struct buffer *buffer = buffer_new(side, SMALL, INITIATOR_SEED);
    for (int i = 0; i < ROUND_TRIPS; i++)
        OK(mcax_put(remote, 0, buffer->data, SMALL, NULL));
    channel_barrier(side);
}

/* ---- A thread that polls without waiting ---- */

static void send_and_receive(struct side *side, mcax_peer_t self)
{
    OK(mcax_send(side->mcax, self, TAG, "", 0, NULL));
    OK(mcax_recv(side->mcax, self, TAG, NULL, 0, NULL, NULL));
}

/*
 * Each receive finds its message queued, so it never waits, and yet it keeps the lease from the progress thread. The
 * get is counted when it ends, which takes a drive of its worker.
 */
static void receive_while_get_is_posted(struct side *side)
{
    mcax_peer_t self;
    OK(mcax_connect(side->mcax, mcax_address(side->mcax), &self, NULL));
    attach_with_shim(side);
    get_word(side);
    const uint64_t before = counter_of(side, "zero_copy_bytes");
    char word[8];
    stop_peer(side);
    OK(mcax_get(remote, 0, word, sizeof word, side->done));
    for (const int64_t until = now_ms() + MOMENT_MS; now_ms() < until;)
        send_and_receive(side, self);
    resume_peer(side);
    for (const int64_t give_up = now_ms() + patience_ms(); counter_of(side, "zero_copy_bytes") == before;) {
        EXPECT(now_ms() < give_up);
        send_and_receive(side, self);
    }
    OK(await(side->done));
    EXPECT(host_has_pattern(word, sizeof word, TARGET_SEED));
}

/* ---- Everything at once ---- */

enum { GET, PUT, CANCELLED_GET, ABORTED_GET, LOOKED_FOR_GET, DISCONNECTED_GET, MOVES };

static char key[MAX_TEXT];

/* Puts write what the region holds already. So each byte that a get brings is the region's, whatever has happened. */
static mcax_status_t move_at_random(struct side *side, mcax_remote_t *own, struct buffer *buffer, uint64_t *random)
{
    const unsigned move = (unsigned)random_below(random, MOVES);
    const size_t size = 1 + random_below(random, buffer->size >> random_below(random, 16));
    fill_part(buffer, 0, size, move == PUT ? TARGET_SEED : BLANK);
    mcax_status_t status = move == PUT ? mcax_put(own, 0, buffer->data, size, side->done)
                                       : mcax_get(own, 0, buffer->data, size, side->done);
    if (move == CANCELLED_GET || move == ABORTED_GET)
        OK(move == CANCELLED_GET ? mcax_cancel(side->done) : mcax_abort(side->done));
    if (move == DISCONNECTED_GET && random_below(random, 16) == 0)
        OK(mcax_disconnect(side->mcax, mcax_remote_owner(own)));
    if (move == LOOKED_FOR_GET && status == MCAX_OK)
        EXPECT_SOON((status = mcax_wait(side->done, 0)) != MCAX_TIMEOUT);
    else
        status = final_status(status, side->done);
    set_failure_note("move %u of %zu bytes: %s", move, size, mcax_status_name(status));
    EXPECT(status == MCAX_OK || status == MCAX_PEER_LOST ||
           (status == MCAX_CANCELLED && (move == CANCELLED_GET || move == ABORTED_GET)));
    EXPECT(status != MCAX_OK || part_has_pattern(buffer, 0, size, TARGET_SEED, 0));
    return status;
}

static void attach_and_move(struct side *side)
{
    uint64_t random = arrivals++;
    struct buffer *buffer = buffer_new(side, 2 * MIB, BLANK);
    for (unsigned round = 0; round < 5; round++) {
        mcax_remote_t *own;
        if (EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, mcax_attach(side->mcax, key, &own, NULL)) != MCAX_OK)
            continue;
        for (int i = 0; i < 5 && move_at_random(side, own, buffer, &random) != MCAX_PEER_LOST; i++)
            continue;
        mcax_detach(own);
    }
    buffer_free(buffer);
}

static void move_in_many_threads(struct side *side)
{
    channel_recv_text(side, key);
    for (unsigned round = 0; round < rounds(2); round++)
        in_threads(side, MAX_THREADS, attach_and_move);
    EXPECT(counter_of(side, "btl_ucx_rma_bytes") > 0);
    EXPECT_SOON(counter_of(side, "btl_ucx_rkeys") == 0);
}

/* ---- The benchmark ---- */

enum { WAITING_OWNER, IDLE_OWNER };

static _Atomic uint64_t gets;

static void sleep_100_us(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

static void get_until_told(struct side *side)
{
    get_word(side);
    for (arrivals++; !may_go_on; gets++)
        get_word(side);
}

static double measure_gets(struct side *side, unsigned count)
{
    struct threads threads;
    arrivals = 0;
    may_go_on = false;
    start_threads(&threads, side, count, get_until_told);
    EXPECT_SOON(arrivals == count);
    const int64_t began = now_ms();
    const uint64_t before = gets;
    sleep_ms(is_full_run() ? 3000 : 50);
    const double rate = 1e3 * (double)(gets - before) / (double)(now_ms() - began);
    may_go_on = true;
    join_threads(&threads);
    return rate;
}

/* A rate never fails it, since that depends on the machine's load. Wrong bytes do, and so does a get in packets. */
static void measure_scaling(struct side *side)
{
    attach_with_shim(side);
    before_get = sleep_100_us;
    const double alone = measure_gets(side, 1);
    fprintf(stderr, "gets through one remote, 100 µs of sleep in each ucp_get_nbx: 1 thread %.0f/s\n", alone);
    for (unsigned count = 2; count <= MAX_THREADS; count *= 2) {
        const double rate = measure_gets(side, count);
        fprintf(stderr, "%u threads %.0f/s, %.2f times that%s\n", count, rate, rate / alone,
                count == 2   ? " (aim: 1.9)"
                : count == 8 ? " (aim: 7)"
                             : "");
    }
    EXPECT_EQUAL(0, counter_of(side, "packet_bytes"));
    if (this_case->variant == IDLE_OWNER)
        channel_barrier(side);
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
}

/*
 * Without an adapter, UCX has the owner's CPU answer each get. An owner that waits in mcax does that as it polls, where
 * an idle one has to be woken for each, which an adapter never has.
 */
static void own_region_and_wait(struct side *side)
{
    own_region(side);
    if (this_case->variant == IDLE_OWNER)
        channel_barrier(side);
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
}

const struct test_case ucx_thread_cases[] = {
    {"two_threads_are_in_ucx_at_once",
     "Two threads that get through one remote are inside UCX at the same moment.",
     meet_inside_ucx,
     own_region,
     THREADED,
     2,
     {NATIVE}},
    {"eight_threads_are_in_ucx_at_once",
     "So are eight, each with a record of its own.",
     meet_inside_ucx,
     own_region,
     THREADED,
     8,
     {NATIVE}},
    {"thread_in_ucx_holds_up_nobody",
     "While one thread is stuck in a get, the context serves its other threads and peers.",
     work_while_one_is_held,
     exchange_and_put,
     THREADED,
     HELD_IN_GET,
     {NATIVE, "spin_time=0"}},
    {"starting_worker_holds_up_nobody",
     "The same while a new thread's worker is being created.",
     work_while_one_is_held,
     exchange_and_put,
     THREADED,
     HELD_IN_WORKER_CREATE,
     {NATIVE}},
    {"receiving_thread_drives_its_gets", "A posted get ends while its thread does nothing but take queued messages.",
     receive_while_get_is_posted, own_region, .settings = {NATIVE, "progress_lease=1s"}},
    {"threads_cancel_and_disconnect", "Threads that share workers put, get, cancel, abort and disconnect at random.",
     move_in_many_threads, own_region, THREADED, .settings = {NATIVE, "btl_ucx_max_workers=5", "spin_time=0"}},
    {"gets_scale_with_threads", "Measures the rate of gets from 1 to 8 threads, where each call of UCX sleeps.",
     measure_scaling, own_region_and_wait, THREADED, .settings = {NATIVE}},
    {"gets_scale_with_idle_owner",
     "The same where the owner makes no call, so that its progress thread answers.",
     measure_scaling,
     own_region_and_wait,
     THREADED | FULL_ONLY,
     IDLE_OWNER,
     {NATIVE}},
    {0},
};
