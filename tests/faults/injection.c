/*
 * Runs a session between a client and a server again and again, failing the next allocation or system call of one side
 * each time. Every failure must give an error message, leak no descriptor, mapping or thread, and let the context
 * close. Under AddressSanitizer, leaked memory is found too.
 */
#include "inject.h"
#include "verify/harness.h"

#include <mcax/component.h>

enum { TAG = 1, SIZE = 2 << 20, SPANS = 100 };
/* Bits of a case's variant: which side gets the faults, and whether those are in the calls that move data. */
enum { IN_CLIENT = 0, IN_SERVER = 1, IN_DATA_CALLS = 2 };

static struct buffer *pool, *scratch;

/* Whether the call succeeded. The one-word message is set first, to check that a failure replaces it with its own. */
#define SUCCEEDED(call) check_status((mcax_fail(MCAX_INVALID, "stale"), (call)))

static bool check_status(mcax_status_t status)
{
    EXPECT(status == MCAX_OK || (status != MCAX_TIMEOUT && strchr(mcax_last_error(), ' ')));
    return status == MCAX_OK;
}

/*
 * Some faults end only by connect_timeout, so that is short. A busy machine can exceed it with no fault at all, and
 * such a round is then repeated with the default.
 */
static bool is_patient;

/* Unlike open_context, this tolerates a failure. */
static bool try_open(struct side *side)
{
    const char *settings[] = {this_configuration->settings[0],
                              "link_interfaces=lo",
                              "verbose=-1",
                              is_patient ? "connect_timeout=30s" : "connect_timeout=1s",
                              this_case->settings[0],
                              NULL};
    return SUCCEEDED(mcax_open(settings, &side->mcax));
}

/* The memory as three ranges. */
static bool try_register_ranges(struct side *side, char *memory, unsigned access, mcax_region_t **region)
{
    const mcax_range_t ranges[] = {{memory, 1000}, {memory + 1000, SIZE - 1008}, {memory + SIZE - 8, 8}};
    return SUCCEEDED(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), access, region));
}

/* Registers the memory and sends its key, or sends an empty key if `memory` is NULL or the registration fails. */
static bool try_publish(struct side *side, void *memory, bool is_split, mcax_region_t **region)
{
    bool is_ok = memory && (is_split ? try_register_ranges(side, memory, READ_WRITE, region)
                                     : SUCCEEDED(mcax_register(side->mcax, memory, SIZE, READ_WRITE, region)));
    channel_send_text(side, is_ok ? mcax_region_key(*region) : "");
    return is_ok;
}

/*
 * Echoes messages until the client has finished. After any failure it closes, so that the client is not left waiting.
 */
static void run_server(struct side *side)
{
    void *allocated = NULL;
    mcax_region_t *region = NULL;
    bool is_ok = try_open(side) && SUCCEEDED(mcax_alloc(side->mcax, SIZE, &allocated));
    if (is_ok)
        memcpy(allocated, pool->data, SIZE);
    is_ok = try_publish(side, is_ok ? pool->data : NULL, false, &region);
    is_ok = try_publish(side, is_ok ? allocated : NULL, false, &region);
    is_ok = try_publish(side, is_ok ? allocated : NULL, true, &region);
    is_ok = try_publish(side, is_ok ? pool->data : NULL, true, &region);
    for (mcax_message_t message; is_ok && !channel_is_readable(side);) {
        if (mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, &message, 1) == MCAX_OK)
            is_ok = SUCCEEDED(mcax_recv(side->mcax, message.from, TAG, scratch->data, SIZE, NULL, NULL)) &&
                    SUCCEEDED(mcax_send(side->mcax, message.from, TAG, scratch->data, message.size, NULL));
    }
    if (is_ok && SUCCEEDED(mcax_wait_signal(region, SIZE - 8, &(uint64_t){0}, 0)) &&
        SUCCEEDED(mcax_discard(side->mcax, MCAX_ANY_PEER, 0, 0, NULL)) && SUCCEEDED(mcax_revoke(region, NULL)))
        OK(mcax_deregister(region, 0));
    close_context(side);
    channel_recv(side);
}

/* The four operations in the middle are not checked one by one: any error of theirs is reported through side->done. */
static bool use_region(struct side *side, const char *key)
{
    mcax_span_t spans[SPANS];
    for (uint64_t i = 0; i < SPANS; i++)
        spans[i] = (mcax_span_t){i * 1000, i * 1000, 500};
    mcax_remote_t *remote = NULL;
    fill(scratch, BLANK);
    if (!SUCCEEDED(mcax_attach(side->mcax, key, &remote, NULL)) ||
        !SUCCEEDED(mcax_get(remote, 0, scratch->data, SIZE, NULL)))
        return false;
    EXPECT(has_pattern(scratch, TARGET_SEED));
    side->peer = mcax_remote_owner(remote);
    mcax_putv(remote, scratch->data, spans, SPANS, side->done);
    mcax_getv(remote, pool->data, spans, SPANS, side->done);
    mcax_atomic(remote, SIZE - 8, 8, MCAX_OR, 0, NULL, side->done);
    mcax_notify(side->mcax, side->peer, TAG + 1, "", 1, side->done);
    mcax_detach(remote);
    return SUCCEEDED(await(side->done));
}

/* Waits for side->done through a queue. Without one, it still waits, so that the buffers are free. */
static bool await_through_queue(struct side *side)
{
    mcax_queue_t *queue = NULL;
    void *cookie = NULL;
    bool is_ok =
        SUCCEEDED(mcax_queue_create(side->mcax, &queue)) && SUCCEEDED(mcax_queue_watch(queue, side->done, side));
    EXPECT(!is_ok ||
           (OK(mcax_queue_take(queue, &cookie, 1, &(size_t){0}, patience_ms())) == MCAX_OK && cookie == side));
    mcax_queue_destroy(queue);
    return SUCCEEDED(await(side->done)) && is_ok;
}

/* Reads all of a region in two batches, and writes some of it back. Then it aborts a read and a probe. */
static bool use_ranges(struct side *side, const char *key)
{
    const mcax_span_t spans[] = {{0, 0, SIZE / 16}, {SIZE / 16, SIZE / 16, SIZE / 16}};
    const mcax_stride_t stride = {8, SIZE / 8, SIZE / 8};
    mcax_remote_t *remote = NULL;
    mcax_region_t *local = NULL;
    fill(scratch, BLANK);
    if (!SUCCEEDED(mcax_attach_later(side->mcax, key, &remote)) || !try_register_ranges(side, scratch->data, 0, &local))
        return false;
    const mcax_batch_t batches[] = {{local, remote, &spans[0], 1, &stride, 1},
                                    {local, remote, &spans[1], 1, &stride, 1}};
    mcax_read(batches, COUNT_OF(batches), side->done);
    if (!await_through_queue(side))
        return false;
    EXPECT(has_pattern(scratch, TARGET_SEED));

    mcax_write(batches, 1, side->done);
    mcax_put_signal(remote, 0, scratch->data, SMALL, SIZE - 8, MCAX_OR, 0, side->done);
    mcax_put_signal(remote, 0, scratch->data, SIZE / 2, SIZE - 8, MCAX_OR, 0, side->done);
    if (!SUCCEEDED(await(side->done)))
        return false;

    mcax_read(batches, COUNT_OF(batches), side->done);
    mcax_probe_later(side->mcax, mcax_remote_owner(remote), TAG, NULL, side->done);
    mcax_detach(remote);
    mcax_status_t status = abort_and_wait(side->done);
    EXPECT(status != MCAX_OK && status != MCAX_TIMEOUT);
    OK(mcax_deregister(local, 0));
    return status == MCAX_CANCELLED;
}

static bool send_and_check_echo(struct side *side, size_t size)
{
    fill(scratch, BLANK);
    if (!SUCCEEDED(mcax_send(side->mcax, side->peer, TAG, pool->data, size, NULL)) ||
        !SUCCEEDED(mcax_recv(side->mcax, side->peer, TAG, scratch->data, SIZE, NULL, NULL)))
        return false;
    EXPECT(part_has_pattern(scratch, 0, size, TARGET_SEED, 0));
    return true;
}

static bool run_client(struct side *side)
{
    char keys[4][MAX_TEXT];
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        channel_recv_text(side, keys[i]);
    bool is_ok = *keys[3] && try_open(side) && SUCCEEDED(mcax_completion_create(side->mcax, &side->done)) &&
                 use_ranges(side, keys[3]) && use_region(side, keys[0]) && use_region(side, keys[1]) &&
                 use_ranges(side, keys[2]) && send_and_check_echo(side, SMALL) && send_and_check_echo(side, 50 * KIB) &&
                 send_and_check_echo(side, SIZE);
    close_context(side);
    channel_send(side, 0);
    return is_ok;
}

/*
 * A session makes hundreds of data calls, most of them alike. Outside a full run, the later ones are sampled, at gaps
 * that vary so as not to fall in step with a pattern of calls.
 */
static int64_t step_after(int64_t nth)
{
    return (this_case->variant & IN_DATA_CALLS) && !is_full_run() && nth > 24 ? 4 + nth * nth % 23 : thinning();
}

/*
 * Both sides run this. Round n fails the nth call, and round 0 fails none, to set the baseline for leaks. The number of
 * calls in a session varies a little, so the loop ends only after four rounds in a row in which no call was failed.
 */
static void fail_each_in_turn(struct side *side)
{
    if (is_lead(side))
        *side = start_peer(side, 0);
    bool is_client = is_lead(side), is_faulty = is_client == ((this_case->variant & IN_SERVER) == IN_CLIENT);
    socket_faults = this_case->variant & IN_DATA_CALLS ? SOCKETS_FAIL : SOCKETS_WORK;
    pool = buffer_new(side, SIZE, TARGET_SEED);
    scratch = buffer_new(side, SIZE, BLANK);
    struct resource_usage first = {0};
    int64_t nth = 0;
    for (unsigned misses = 0; misses < 4; nth += is_patient ? 0 : step_after(nth)) {
        set_failure_note("call %d", (int)nth);
        inject_at(is_faulty ? nth : 0);
        bool is_ok = is_client ? run_client(side) : (run_server(side), true);
        inject_at(0);
        set_failure_note("call %d, %s", (int)nth, injected() ? injected() : "with no fault injected on this side");
        channel_send(side, injected() != NULL);
        bool was_injected = channel_recv(side) || injected();
        const bool was_hasty = !is_ok && !was_injected && !is_patient && strstr(mcax_last_error(), "connect_timeout");
        EXPECT(is_ok || was_injected || was_hasty);
        channel_send(side, was_hasty);
        is_patient = channel_recv(side) || was_hasty;
        if (is_patient)
            continue;
        misses = was_injected ? 0 : misses + 1;
        if (nth == 0)
            first = count_resources();
        expect_no_more_than(first);
    }
    EXPECT(nth > 40);
}

/* Both sides run this. */
static void cut_calls_short(struct side *side)
{
    if (is_lead(side))
        *side = start_peer(side, 0);
    pool = buffer_new(side, SIZE, TARGET_SEED);
    scratch = buffer_new(side, SIZE, BLANK);
    socket_faults = SOCKETS_FALL_SHORT;
    is_patient = true;
    for (unsigned round = 0; round < rounds(3); round++) {
        EXPECT(is_lead(side) ? run_client(side) : (run_server(side), true));
        EXPECT(has_pattern(pool, TARGET_SEED));
    }
    EXPECT(short_calls > 1000);
}

#define WITH_THREADS "btl_tcp_threads=4"

const struct test_case injection_cases[] = {
    {"every_call_fails_in_client",
     "When any call fails in the client, there is an error message, nothing leaks, and the context closes.",
     fail_each_in_turn,
     fail_each_in_turn,
     BARE,
     IN_CLIENT,
     {WITH_THREADS}},
    {"every_call_fails_in_server",
     "When any call fails in the server, there is an error message, nothing leaks, and the context closes.",
     fail_each_in_turn, fail_each_in_turn, BARE, IN_SERVER},
    {0},
};

#define DATA_FAULTS(name, variant, setting)                                                                         \
    {                                                                                                               \
        "every_data_call_fails_in_" name,                                                                           \
            "When a call that moves data fails, there is an error message, nothing leaks, and the context closes.", \
            fail_each_in_turn, fail_each_in_turn, BARE, IN_DATA_CALLS | (variant),                                  \
        {                                                                                                           \
            setting                                                                                                 \
        }                                                                                                           \
    }

const struct test_case socket_cases[] = {
    DATA_FAULTS("client", IN_CLIENT, NULL),
    DATA_FAULTS("server", IN_SERVER, WITH_THREADS),
    {"short_calls_lose_nothing", "Every byte arrives though each socket call moves only some of its bytes.",
     cut_calls_short, cut_calls_short, BARE},
    {"short_calls_in_threads_lose_nothing", "The same holds for the calls that the btl's threads make.",
     cut_calls_short, cut_calls_short, BARE, .settings = {WITH_THREADS}},
    {0},
};
