/*
 * The group "crowded": ping-pong on cores that other processes compute on, beside a blocking Unix socket under the same
 * load. A process that loses its core waits for a whole time slice, which is rare and long. So a batch lasts for a
 * fixed time of many slices, and a row gives the mean over all messages, since a median would hide those waits.
 */
#include "../tool.h"
#include "bench.h"

#include <stdlib.h>

enum { QUICK_BATCHES = 1, FULL_BATCHES = 3, QUICK_BATCH_MS = 30, FULL_BATCH_MS = 400 };

struct rally {
    const struct bench *bench;
    size_t size;
    struct buffer source, destination;
    int socket; /* to the helper that echoes */
};

struct total {
    double seconds;
    uint64_t messages;
};

/* The helper reads the size of the messages, and then returns each of them. */
void crowded_echo(int socket)
{
    size_t size;
    if (!socket_read_or_end(socket, &size, sizeof size))
        return;
    char *bytes = bench_calloc(size, 1);
    while (socket_read_or_end(socket, bytes, size))
        socket_write(socket, bytes, size);
    free(bytes);
}

/* The follower's side of one batch, which an empty message ends. */
static void echo_messages(const struct rally *rally)
{
    const struct bench *bench = rally->bench;
    for (mcax_message_t message;;) {
        bench_check(
            mcax_recv(bench->mcax, bench->peer, TAG_DATA, rally->destination.bytes, rally->size, &message, NULL));
        if (message.size == 0)
            return;
        bench_check(mcax_send(bench->mcax, bench->peer, TAG_DATA, rally->destination.bytes, rally->size, NULL));
    }
}

static void mcax_round_trip(const struct rally *rally)
{
    const struct bench *bench = rally->bench;
    bench_check(mcax_send(bench->mcax, bench->peer, TAG_DATA, rally->source.bytes, rally->size, NULL));
    bench_check(mcax_recv(bench->mcax, bench->peer, TAG_DATA, rally->destination.bytes, rally->size, NULL, NULL));
}

static void socket_round_trip(const struct rally *rally)
{
    socket_write(rally->socket, rally->source.bytes, rally->size);
    socket_read(rally->socket, rally->destination.bytes, rally->size);
}

static void time_batch(const struct rally *rally, void (*round_trip)(const struct rally *), struct total *total)
{
    double duration = (rally->bench->is_quick ? QUICK_BATCH_MS : FULL_BATCH_MS) * 1e-3, elapsed;

    /* The first round trip pays for page faults and mappings. */
    round_trip(rally);
    buffer_clear(rally->destination, 0, rally->size);
    double began = tool_now();
    do {
        round_trip(rally);
        total->messages += 2;
        elapsed = tool_now() - began;
    } while (elapsed < duration);
    total->seconds += elapsed;

    if (!buffer_has_pattern(rally->destination, 0, rally->size, 0))
        bench_abort("wrong data in crowded, after a message of %s", tool_size_text((double)rally->size).text);
}

/* Batches of mcax and of the socket alternate. Whichever process is not in use is asleep. */
static void lead_rally(struct rally *rally, const char *variant, unsigned far_core, size_t batches)
{
    const struct bench *bench = rally->bench;
    struct total by_mcax = {0}, by_socket = {0};
    struct helper helpers[3];
    size_t count = 0;

    helpers[count++] = helper_start(bench, HELPER_ECHO, pair_core(bench, far_core));
    helpers[count++] = helper_start(bench, HELPER_COMPUTE, pair_core(bench, 0));
    if (far_core != 0)
        helpers[count++] = helper_start(bench, HELPER_COMPUTE, pair_core(bench, far_core));
    rally->socket = helpers[0].socket;
    socket_write(rally->socket, &(size_t){rally->size}, sizeof(size_t));

    for (size_t i = 0; i < batches; i++) {
        time_batch(rally, mcax_round_trip, &by_mcax);
        bench_check(mcax_send(bench->mcax, bench->peer, TAG_DATA, "", 0, NULL));
        time_batch(rally, socket_round_trip, &by_socket);
    }
    helpers_stop(helpers, count);

    report_beside_socket(bench, (struct bench_case){.variant = variant, .size = rally->size}, pair_transport(bench),
                         by_mcax.seconds / (double)by_mcax.messages, by_socket.seconds / (double)by_socket.messages);
}

/* `far_core` is the index of the follower's core. The leader's is 0. */
static void measure_rallies(const struct bench *bench, const char *variant, unsigned far_core)
{
    static const size_t sizes[] = {8, 1 << 20};
    size_t batches = bench->is_quick ? QUICK_BATCHES : FULL_BATCHES;

    pair_pin_process(bench, bench->is_leader ? 0 : far_core);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        struct rally rally = {.bench = bench,
                              .size = sizes[i],
                              .source = buffer_create(bench, MEMORY_MALLOC, sizes[i]),
                              .destination = buffer_create(bench, MEMORY_MALLOC, sizes[i])};
        buffer_clear(rally.destination, 0, rally.size);
        pair_barrier(bench);
        if (bench->is_leader)
            lead_rally(&rally, variant, far_core, batches);
        for (size_t batch = 0; !bench->is_leader && batch < batches; batch++)
            echo_messages(&rally);
        pair_barrier(bench);
        buffer_destroy(rally.source);
        buffer_destroy(rally.destination);
    }
}

void measure_crowded(const struct bench *bench)
{
    if (bench->core_count > 1)
        measure_rallies(bench, "two_cores", bench->core_count - 1);
    measure_rallies(bench, "one_core", 0);

    pair_unpin_process(bench);
    if (bench->is_leader)
        measure_fan_in(bench);
    pair_barrier(bench);
    pair_pin(bench, pair_own_core(bench));
}
