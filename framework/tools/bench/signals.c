/*
 * The group "signals": a ping-pong by mcax_put_signal and mcax_wait_signal, beside the same ping-pong by messages.
 *
 * Each process has a region that holds the data and, in a cache line of its own, the signal word. The follower sends
 * back what it has received, so the leader's check covers both ways.
 */
#include "../tool.h"
#include "bench.h"

enum variant { SEND, SIGNAL, VARIANTS };
enum { LARGEST = 64 << 10, SIGNAL_OFFSET = LARGEST + 128, REGION_SIZE = SIGNAL_OFFSET + sizeof(uint64_t) };

struct signals {
    const struct bench *bench;
    size_t size, round_trips;
    struct buffer source, destination;
    mcax_region_t *region; /* of the destination */
    mcax_remote_t *remote;
    uint64_t signal; /* the latest value of this process's word */
};

static void give(const struct signals *self, enum variant variant)
{
    const struct bench *bench = self->bench;
    const char *data = bench->is_leader ? self->source.bytes : self->destination.bytes;
    bench_check(variant == SEND
                    ? mcax_send(bench->mcax, bench->peer, TAG_DATA, data, self->size, NULL)
                    : mcax_put_signal(self->remote, 0, data, self->size, SIGNAL_OFFSET, MCAX_ADD, 1, bench->done));
}

static void take(struct signals *self, enum variant variant)
{
    const struct bench *bench = self->bench;
    bench_check(variant == SEND
                    ? mcax_recv(bench->mcax, bench->peer, TAG_DATA, self->destination.bytes, self->size, NULL, NULL)
                    : mcax_wait_signal(self->region, SIGNAL_OFFSET, &self->signal, MCAX_FOREVER));
}

static double sample_ping_pong(void *arg, size_t variant)
{
    struct signals *self = arg;
    const struct bench *bench = self->bench;
    buffer_clear(self->destination, 0, self->size);
    pair_barrier(bench);

    double began = tool_now();
    for (size_t i = 0; i < 2 * self->round_trips; i++) {
        if (bench->is_leader == (i % 2 == 0))
            give(self, variant);
        else
            take(self, variant);
    }
    double seconds = tool_now() - began;

    bench_check(mcax_wait(bench->done, MCAX_FOREVER));
    pair_barrier(bench);
    if (bench->is_leader && !buffer_has_pattern(self->destination, 0, self->size, 0))
        bench_abort("wrong data in signals, after a %s of %s in %s memory", variant == SEND ? "send" : "put",
                    tool_size_text((double)self->size).text, buffer_kind_name(self->destination.kind));
    return seconds / (double)(2 * self->round_trips);
}

static void compare_with_messages(struct signals *self)
{
    const struct bench *bench = self->bench;
    double medians[VARIANTS];
    bench_take_turns(VARIANTS, bench->is_quick ? 3 : 31, sample_ping_pong, self, medians);
    if (!bench->is_leader)
        return;
    struct bench_case row = {.operation = "send", .memory = self->destination.kind, .size = self->size, .threads = 1};
    report_row(bench, &row, pair_transport(bench), medians[SEND]);
    row.operation = "signal";
    row.ratio = medians[SIGNAL] / medians[SEND];
    row.ratio_to = "send";
    report_row(bench, &row, mcax_remote_path(self->remote), medians[SIGNAL]);
}

void measure_signals(const struct bench *bench)
{
    static const size_t sizes[] = {8, 4 * KIB, LARGEST};
    for (enum memory_kind memory = first_kind(bench); memory <= last_kind(bench); memory++) {
        struct signals self = {.bench = bench,
                               .round_trips = bench->is_quick ? 10 : 500,
                               .source = buffer_create(bench, memory, LARGEST),
                               .destination = buffer_create(bench, memory, REGION_SIZE)};
        buffer_clear(self.destination, SIGNAL_OFFSET, sizeof self.signal);
        self.region = bench_register_and_send_key(bench, self.destination.bytes, REGION_SIZE);
        self.remote = bench_recv_key_and_attach(bench);
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            self.size = sizes[i];
            compare_with_messages(&self);
        }
        mcax_detach(self.remote);
        pair_barrier(bench);
        bench_check(mcax_deregister(self.region, MCAX_FOREVER));
        buffer_destroy(self.destination);
        buffer_destroy(self.source);
    }
}
