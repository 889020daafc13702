/*
 * The group "posted", which shows whether an operation that is posted with a completion is as fast as the blocking
 * call, however the caller then waits.
 *
 * All threads of a process share its core, so a transfer has the same cores whichever thread does the work. The owner
 * of the region is blocked in a receive throughout.
 */
#include "../tool.h"
#include "bench.h"

#include <errno.h>
#include <poll.h>
#include <sys/param.h>
#include <sys/prctl.h>

#define SMALL_GET (128 * KIB)

enum { ROUND_TRIPS = 4 };

enum variant { BLOCKING, WAIT, LOOK_OFTEN, LOOK_RARELY, ARM, VARIANTS };
static const char *const variant_names[VARIANTS] = {"blocking", "wait", "look_100us", "look_20ms", "arm"};
static const double often_seconds = 100e-6, rarely_seconds = 20e-3;

struct comparison {
    const struct bench *bench;
    const char *operation;
    enum memory_kind memory;
    size_t size, rounds;
    enum variant variants[VARIANTS]; /* the first is BLOCKING */
    size_t variant_count;
    /* Returns the seconds that one operation took. */
    double (*sample)(struct comparison *self, enum variant variant);

    struct buffer destination;
    struct buffer other; /* the source of a message, or the destination of the get that precedes a timed one */
    mcax_remote_t *remote;
    double fastest_blocking; /* so far, in seconds */
};

/* ---- Ways to wait for a posted operation ---- */

/* Looks once, and returns whether the operation has finished. */
static bool look(const struct bench *bench)
{
    mcax_status_t status = mcax_wait(bench->done, 0);
    if (status != MCAX_TIMEOUT)
        bench_check(status);
    return status == MCAX_OK;
}

static void look_often(const struct bench *bench)
{
    do
        bench_sleep_until(tool_now() + often_seconds);
    while (!look(bench));
}

static void sleep_on_descriptor(const struct bench *bench)
{
    while (!look(bench)) {
        struct pollfd event = {.events = POLLIN};
        mcax_status_t status = mcax_arm(bench->mcax, &event.fd);
        if (status == MCAX_BUSY)
            continue;
        bench_check(status);
        if (poll(&event, 1, -1) < 0 && errno != EINTR)
            bench_abort("cannot wait for the library's descriptor: %m");
    }
}

/*
 * Looks rarely, and returns the time at which the last bytes landed, which it finds by peeking at the destination.
 *
 * Each peek wakes this thread on the core that the transfer needs. So the first comes only after three quarters of the
 * fastest blocking time, and the pauses then are a fortieth of the time so far. A peek reads one word in 64 KiB, from
 * where the previous one stopped. Once all of those have landed, it notes the time, which stands if a word of every
 * page has landed too. Pieces may therefore land in any order.
 */
static double look_rarely(const struct comparison *self, double began)
{
    const double shortest_pause = 10e-6;
    double next_look = tool_now() + rarely_seconds, next_peek = began + 0.75 * self->fastest_blocking;

    for (size_t coarse = 0, fine = 0;;) {
        bench_sleep_until(MIN(next_peek, next_look));
        if (tool_now() >= next_look) {
            if (look(self->bench))
                return tool_now();
            next_look = tool_now() + rarely_seconds;
        }
        coarse = buffer_peek(self->destination, coarse, self->size, 64 * KIB);
        double now = tool_now();
        if (coarse == self->size && (fine = buffer_peek(self->destination, fine, self->size, 4 * KIB)) == self->size)
            return now;
        next_peek = now + MAX(shortest_pause, (now - began) / 40);
    }
}

/* ---- Samples ---- */

static double sample_get(struct comparison *self, enum variant variant)
{
    const struct bench *bench = self->bench;

    /* By default the kernel may prolong a sleep by 50 us. The calls in which the library sleeps keep that default. */
    prctl(PR_SET_TIMERSLACK, variant == LOOK_OFTEN || variant == LOOK_RARELY ? 1UL : 0UL);
    /* Every variant starts right after the same blocking call, so both processes are in the same state. */
    bench_check(mcax_get(self->remote, 0, self->other.bytes, SMALL_GET, NULL));

    double began = tool_now();
    bench_check(
        mcax_get(self->remote, 0, self->destination.bytes, self->size, variant == BLOCKING ? NULL : bench->done));
    if (variant == WAIT)
        bench_check(mcax_wait(bench->done, MCAX_FOREVER));
    else if (variant == LOOK_OFTEN)
        look_often(bench);
    else if (variant == ARM)
        sleep_on_descriptor(bench);
    double seconds = (variant == LOOK_RARELY ? look_rarely(self, began) : tool_now()) - began;

    prctl(PR_SET_TIMERSLACK, 0UL);
    bench_check(mcax_wait(bench->done, MCAX_FOREVER));
    if (variant == BLOCKING && (self->fastest_blocking == 0 || seconds < self->fastest_blocking))
        self->fastest_blocking = seconds;
    return seconds;
}

/* A ping-pong in which both processes use the variant for each send and each receive. */
static double sample_messages(struct comparison *self, enum variant variant)
{
    const struct bench *bench = self->bench;
    mcax_completion_t *done = variant == BLOCKING ? NULL : bench->done;
    const char *source = bench->is_leader ? self->other.bytes : self->destination.bytes;

    pair_barrier(bench);
    double began = tool_now();
    for (size_t i = 0; i < 2 * ROUND_TRIPS; i++) {
        bench_check(
            bench->is_leader == (i % 2 == 0)
                ? mcax_send(bench->mcax, bench->peer, TAG_DATA, source, self->size, done)
                : mcax_recv(bench->mcax, bench->peer, TAG_DATA, self->destination.bytes, self->size, NULL, done));
        if (done)
            bench_check(mcax_wait(done, MCAX_FOREVER));
    }
    double seconds = tool_now() - began;
    pair_barrier(bench);
    return seconds / (2 * ROUND_TRIPS);
}

/* ---- Comparisons ---- */

static double checked_sample(void *arg, size_t index)
{
    struct comparison *self = arg;
    enum variant variant = self->variants[index];
    buffer_clear(self->destination, 0, self->size);
    double seconds = self->sample(self, variant);
    /* The follower's bytes return to the leader, whose check covers both. */
    if (self->bench->is_leader && !buffer_has_pattern(self->destination, 0, self->size, 0))
        bench_abort("wrong data in posted, after a %s of %s in %s memory (%s)", self->operation,
                    tool_size_text((double)self->size).text, buffer_kind_name(self->memory), variant_names[variant]);
    return seconds;
}

static void compare_variants(struct comparison *self)
{
    const struct bench *bench = self->bench;
    double medians[VARIANTS];
    bench_take_turns(self->variant_count, self->rounds, checked_sample, self, medians);
    for (size_t i = 0; bench->is_leader && i < self->variant_count; i++) {
        const struct bench_case row = {.operation = self->operation,
                                       .variant = variant_names[self->variants[i]],
                                       .ratio = i > 0 ? medians[i] / medians[0] : 0,
                                       .ratio_to = variant_names[BLOCKING],
                                       .memory = self->memory,
                                       .size = self->size,
                                       .threads = 1};
        report_row(bench, &row, self->remote ? mcax_remote_path(self->remote) : pair_transport(bench), medians[i]);
    }
}

static void compare_messages(const struct bench *bench, enum memory_kind memory)
{
    struct comparison self = {.bench = bench,
                              .operation = "send",
                              .memory = memory,
                              .size = MIB,
                              .rounds = bench->is_quick ? 3 : 51,
                              .variants = {BLOCKING, WAIT},
                              .variant_count = 2,
                              .sample = sample_messages,
                              .destination = buffer_create(bench, memory, MIB),
                              .other = buffer_create(bench, memory, MIB)};
    compare_variants(&self);
    buffer_destroy(self.destination);
    buffer_destroy(self.other);
}

static void compare_gets(const struct bench *bench, enum memory_kind memory, struct comparison self)
{
    struct buffer buffer = buffer_create(bench, memory, self.size);
    mcax_region_t *region = bench->is_leader ? NULL : bench_register_and_send_key(bench, buffer.bytes, self.size);
    if (bench->is_leader) {
        self.bench = bench;
        self.operation = "get";
        self.memory = memory;
        self.sample = sample_get;
        self.destination = buffer;
        self.other = buffer_create(bench, memory, SMALL_GET);
        self.remote = bench_recv_key_and_attach(bench);
        compare_variants(&self);
        mcax_detach(self.remote);
        buffer_destroy(self.other);
    }
    pair_barrier(bench);
    if (region)
        bench_check(mcax_deregister(region, MCAX_FOREVER));
    buffer_destroy(buffer);
}

void measure_posted(const struct bench *bench)
{
    const struct comparison small = {.size = SMALL_GET,
                                     .rounds = bench->is_quick ? 5 : 201,
                                     .variants = {BLOCKING, WAIT, LOOK_RARELY},
                                     .variant_count = 3};
    const struct comparison large = {.size = bench->is_quick ? 4 * MIB : 64 * MIB,
                                     .rounds = bench->is_quick ? 3 : 15,
                                     .variants = {BLOCKING, LOOK_OFTEN, LOOK_RARELY, ARM},
                                     .variant_count = 4};

    pair_pin_process(bench, pair_own_core(bench));
    for (enum memory_kind memory = first_kind(bench); memory <= last_kind(bench); memory++) {
        compare_messages(bench, memory);
        compare_gets(bench, memory, small);
        compare_gets(bench, memory, large);
    }
    pair_unpin_process(bench);
    pair_pin(bench, pair_own_core(bench));
}
