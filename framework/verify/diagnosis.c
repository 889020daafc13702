/*
 * Most mistakes in a btl look alike from outside: some call never returns. The probes here tell them apart. Each is a
 * small case that needs one duty of the btl more than the probes before it, so the first that fails names the duty.
 *
 * In the first probes, a thread in each process polls again and again, so nothing depends on the btl's `arm`. The later
 * ones repeat the same work with one side asleep. The lead is always the judge. It ends a probe by killing the peer and
 * exiting, since closing a context may hang too.
 */
#include "diagnosis.h"
#include "role.h"

#include <poll.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define SYMPTOM_MARK "the probe has seen its symptom"

enum { POLL_INTERVAL_NS = 500000 };
enum { TAG = 1, WARM_UP_ROUNDS = 4 };

/*
 * A context goes on polling for a while after its last call, and for longer on a busy machine. That would hide a
 * missing wake-up, so a probe leaves the sleeper alone for this long before it needs one.
 */
enum { QUIET_MS = 700 };

/* The stream is larger than the kernel's buffers for a TCP connection, so that the btl runs out of room. */
enum { STREAM_MESSAGES = 16 << 10, STREAM_MESSAGE_SIZE = 1 << 10, MESSAGES_PER_REPORT = 512 };
#define STREAM_SETTING "eager_budget=1g" /* so that no packets with credit come back, which would wake the sender */

/* The variants of the probe that sends the stream. */
enum { BOTH_POLL, LEAD_SLEEPS };

/* ---- Polling, and the verdict ---- */

static pthread_t poller;
static atomic_bool must_poll;

static void *poll_context(void *mcax)
{
    for (; must_poll; nanosleep(&(struct timespec){.tv_nsec = POLL_INTERVAL_NS}, NULL))
        mcax_progress(mcax, 0);
    return NULL;
}

static void start_polling(struct side *side)
{
    must_poll = true;
    EXPECT_EQUAL(0, pthread_create(&poller, NULL, poll_context, side->mcax));
}

static void stop_polling(void)
{
    if (atomic_exchange(&must_poll, false))
        EXPECT_EQUAL(0, pthread_join(poller, NULL));
}

static void connect_while_polling(struct side *side)
{
    start_polling(side);
    connect_sides(side);
}

static _Noreturn void end_probe(struct side *side, bool has_symptom)
{
    if (has_symptom)
        fputs(SYMPTOM_MARK "\n", stderr);
    stop_polling();
    kill_peer(side);
    _exit(has_symptom ? EXIT_FAILURE : EXIT_SUCCESS);
}

static bool times_out(struct side *side)
{
    return EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, await(side->done)) == MCAX_TIMEOUT;
}

/* In the peer. The lead sends nothing more. */
static void await_end(struct side *side)
{
    channel_recv(side);
}

/* ---- The probes ---- */

static void poll_until_end(struct side *side)
{
    start_polling(side);
    await_end(side);
}

static void try_to_connect(struct side *side)
{
    start_polling(side);
    OK(mcax_connect(side->mcax, side->address, &side->peer, side->done));
    end_probe(side, times_out(side));
}

/* Message number N is the part of one pattern that begins at byte N. */
static const char *stream_data(const struct side *side)
{
    return buffer_new(side, STREAM_MESSAGES + STREAM_MESSAGE_SIZE, TARGET_SEED)->data;
}

static void send_stream(struct side *side)
{
    connect_while_polling(side);
    if (this_case->variant == LEAD_SLEEPS)
        stop_polling();
    const char *data = stream_data(side);
    stop_peer(side);
    for (size_t i = 0; i < STREAM_MESSAGES; i++)
        OK(mcax_send(side->mcax, side->peer, TAG, data + i, STREAM_MESSAGE_SIZE, side->done));
    sleep_ms(this_case->variant == LEAD_SLEEPS ? QUIET_MS : MOMENT_MS);
    resume_peer(side);

    bool is_intact = true;
    for (size_t i = 0; is_intact && i < STREAM_MESSAGES; i += MESSAGES_PER_REPORT)
        is_intact = poll(&(struct pollfd){side->channel, POLLIN}, 1, patience_ms()) == 1 && channel_recv(side);
    end_probe(side, !is_intact);
}

static void check_stream(struct side *side)
{
    const char *data = stream_data(side);
    connect_while_polling(side);
    bool is_intact = true;
    for (size_t i = 0; is_intact && i < STREAM_MESSAGES; i++) {
        char received[STREAM_MESSAGE_SIZE];
        is_intact = mcax_recv(side->mcax, side->peer, TAG, received, sizeof received, NULL, NULL) == MCAX_OK &&
                    memcmp(received, data + i, sizeof received) == 0;
        if (!is_intact || (i + 1) % MESSAGES_PER_REPORT == 0)
            channel_send(side, is_intact);
    }
    await_end(side);
}

static void offer_region(struct side *side)
{
    connect_while_polling(side);
    own_region(side);
    start_recv(side, TAG, LARGE);
    await_end(side);
}

static void move_large_blocks(struct side *side)
{
    connect_while_polling(side);
    mcax_remote_t *remote = attach_on_any_path(side);
    OK(mcax_put(remote, 0, buffer_new(side, LARGE, INITIATOR_SEED)->data, LARGE, side->done));
    OK(mcax_get(remote, 0, buffer_new(side, LARGE, BLANK)->data, LARGE, side->done));
    start_send(side, TAG, LARGE, INITIATOR_SEED);
    end_probe(side, times_out(side));
}

/* A btl may poll for as long as a connection is new. */
static void connect_and_warm_up(struct side *side)
{
    connect_while_polling(side);
    for (int round = 0; round < WARM_UP_ROUNDS; round++)
        exchange_messages(side, SMALL);
    channel_barrier(side);
}

/* A sleeper that nothing wakes still finds its message when its wait times out, so this judges by the time. */
static void sleep_for_message(struct side *side)
{
    connect_and_warm_up(side);
    stop_polling();
    start_recv(side, TAG, SMALL);
    const int timeout_ms = QUIET_MS + patience_ms();
    const int64_t give_up = now_ms() + timeout_ms;
    EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, timeout_ms));
    end_probe(side, now_ms() >= give_up);
}

static void send_to_sleeper(struct side *side)
{
    connect_and_warm_up(side);
    sleep_ms(QUIET_MS);
    send_pattern(side, TAG, SMALL, TARGET_SEED);
    await_end(side);
}

static void get_from_idle_owner(struct side *side)
{
    connect_while_polling(side);
    mcax_remote_t *remote = attach_on_any_path(side);
    channel_barrier(side);
    sleep_ms(QUIET_MS);
    OK(mcax_get(remote, 0, buffer_new(side, SMALL, BLANK)->data, SMALL, side->done));
    end_probe(side, times_out(side));
}

static void offer_region_and_sleep(struct side *side)
{
    connect_while_polling(side);
    own_region(side);
    channel_barrier(side);
    stop_polling();
    await_end(side);
}

/* Each description is the finding that is printed if the probe sees its symptom. */
static const struct test_case probes[] = {
    {"probe_wire_up",
     "The connection is never completed, although both processes poll.\n"
     "After `connect` has returned MCAX_BUSY, each side must call mcax_btl_connected or mcax_btl_failed.",
     try_to_connect, poll_until_end, UNCONNECTED},
    {"probe_packets",
     "Packets are lost, held back, repeated, reordered or changed, although both processes poll.\n"
     "After MCAX_OK from `send`, the packet must arrive once and in order, with no further call but `progress`.\n"
     "After MCAX_BUSY, the btl must have kept no part of it.",
     send_stream,
     check_stream,
     UNCONNECTED,
     BOTH_POLL,
     {STREAM_SETTING}},
    {"probe_completions",
     "Small messages arrive, but a large send, put or get never finishes, although both processes poll.\n"
     "Each `lend` that returned MCAX_OK needs mcax_btl_return, and each `transfer` that returned MCAX_BUSY needs\n"
     "mcax_btl_complete. A packet of max_send_size bytes must fit.",
     move_large_blocks, offer_region, UNCONNECTED},
    {"probe_wake_for_packet",
     "A wake-up for a packet is missing: messages reach a process that polls, but not one that sleeps.\n"
     "The descriptor from `arm` must turn readable when a packet arrives. If one has arrived already, `arm` must\n"
     "return MCAX_BUSY.",
     sleep_for_message, send_to_sleeper, UNCONNECTED},
    {"probe_wake_for_urgent",
     "A wake-up for an urgent packet is missing: a process that makes no call of mcax does not answer a get.\n"
     "After `arm` with MCAX_WAKE_FOR_URGENT, the descriptor must turn readable for each packet for which\n"
     "mcax_btl_is_urgent is true.",
     get_from_idle_owner, offer_region_and_sleep, UNCONNECTED},
    {"probe_wake_for_room",
     "A wake-up for room is missing: a sender that has filled the connection goes on only if it polls.\n"
     "After `send` has returned MCAX_BUSY, the descriptor from `arm` must turn readable when there is room again.\n"
     "For a socket, wait for EPOLLOUT while output is pending.",
     send_stream,
     check_stream,
     UNCONNECTED,
     LEAD_SLEEPS,
     {STREAM_SETTING}},
};

const struct test_case *diagnosis_probe(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(probes); i++)
        if (strcmp(probes[i].name, name) == 0)
            return &probes[i];
    return NULL;
}

char *diagnose(const struct configuration *configuration)
{
    char *finding = NULL, *transcript;
    for (size_t i = 0; !finding && i < COUNT_OF(probes); i++) {
        const bool has_passed = case_run(&probes[i], configuration, &transcript) == PASSED;
        if (strstr(transcript, SYMPTOM_MARK))
            EXPECT((finding = strdup(probes[i].description)));
        else if (!has_passed)
            EXPECT(asprintf(&finding, "not found, since %s has failed in another way:\n%s", probes[i].name,
                            transcript) > 0);
        free(transcript);
    }
    return finding;
}
