/*
 * Measures one case, in batches of rounds. The number of rounds doubles until a batch is long enough to time, and the
 * result is the median of a few such batches. The destination buffer is cleared before each of those batches and
 * checked after it, outside the timing.
 */
#include "../tool.h"
#include "bench.h"

#include <stdlib.h>
#include <string.h>

enum { QUICK_BATCHES = 3, FULL_BATCHES = 7, QUICK_BATCH_MS = 4, FULL_BATCH_MS = 25 };

/* The control message with which the leader starts a batch. Zero rounds means that the case is over. */
struct batch {
    uint64_t rounds;
    uint64_t is_checked;
};

/*
 * A round fills these spans of this process's destination buffer. In each, `local` is the offset in the destination,
 * and `remote` the offset in the source.
 */
static size_t filled_span_count(const struct bench_case *self)
{
    if (!self->destination.bytes)
        return 0;
    return self->spans ? self->operations : 1;
}

static mcax_span_t filled_span(const struct bench_case *self, size_t index)
{
    if (!self->spans)
        return (mcax_span_t){.size = self->buffer_size};
    mcax_span_t span = self->spans[index];
    return self->flow == TO_LEADER ? span : (mcax_span_t){span.remote, span.local, span.size};
}

static void clear_destination(const struct bench_case *self)
{
    for (size_t i = 0; i < filled_span_count(self); i++) {
        mcax_span_t span = filled_span(self, i);
        buffer_clear(self->destination, span.local, span.size);
    }
}

static void check_destination(const struct bench *bench, const struct bench_case *self)
{
    for (size_t i = 0; i < filled_span_count(self); i++) {
        mcax_span_t span = filled_span(self, i);
        if (!buffer_has_pattern(self->destination, span.local, span.size, span.remote))
            bench_abort("wrong data in %s, after a %s of %s in %s memory", bench->group, self->operation,
                        tool_size_text((double)self->size).text, buffer_kind_name(self->memory));
    }
}

/* Returns the seconds that the rounds took. */
static double run_batch(const struct bench *bench, const struct bench_case *self, struct batch batch)
{
    if (batch.is_checked)
        clear_destination(self);
    pair_barrier(bench);

    double began = tool_now();
    if (bench->is_leader || !(self->is_one_sided || self->is_baseline))
        self->run(bench, self, batch.rounds);
    double seconds = tool_now() - began;

    pair_barrier(bench);
    if (batch.is_checked)
        check_destination(bench, self);
    return seconds;
}

static double leader_run_batch(const struct bench *bench, const struct bench_case *self, struct batch batch)
{
    bench_check(mcax_send(bench->mcax, bench->peer, TAG_CONTROL, &batch, sizeof batch, NULL));
    return batch.rounds > 0 ? run_batch(bench, self, batch) : 0;
}

static int compare_seconds(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double bench_median(double *seconds, size_t count)
{
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    return seconds[count / 2];
}

/* Returns the seconds that one round takes. */
static double leader_time_round(const struct bench *bench, const struct bench_case *self)
{
    size_t count = bench->is_quick ? QUICK_BATCHES : FULL_BATCHES;
    double long_enough = (bench->is_quick ? QUICK_BATCH_MS : FULL_BATCH_MS) * 1e-3;
    double seconds[FULL_BATCHES];
    struct batch batch = {.rounds = 1};

    /* The first round pays for page faults and mappings, so its time says nothing. */
    leader_run_batch(bench, self, batch);
    while (leader_run_batch(bench, self, batch) < long_enough)
        batch.rounds *= 2;

    batch.is_checked = true;
    for (size_t i = 0; i < count; i++)
        seconds[i] = leader_run_batch(bench, self, batch);
    leader_run_batch(bench, self, (struct batch){0});

    return bench_median(seconds, count) / (double)batch.rounds;
}

static void follower_run_batches(const struct bench *bench, const struct bench_case *self)
{
    for (;;) {
        struct batch batch;
        bench_check(mcax_recv(bench->mcax, bench->peer, TAG_CONTROL, &batch, sizeof batch, NULL, NULL));
        if (batch.rounds == 0)
            return;
        run_batch(bench, self, batch);
    }
}

void bench_send_key(const struct bench *bench, const mcax_region_t *region)
{
    const char *key = mcax_region_key(region);
    bench_check(mcax_send(bench->mcax, bench->peer, TAG_CONTROL, key, strlen(key), NULL));
}

char *bench_recv_key(const struct bench *bench)
{
    mcax_message_t message;
    bench_check(mcax_probe(bench->mcax, bench->peer, TAG_CONTROL, &message, MCAX_FOREVER));
    char *key = bench_calloc(message.size + 1, 1);
    bench_check(mcax_recv(bench->mcax, bench->peer, TAG_CONTROL, key, message.size, NULL, NULL));
    return key;
}

mcax_region_t *bench_register_and_send_key(const struct bench *bench, void *memory, size_t size)
{
    mcax_region_t *region;
    bench_check(mcax_register(bench->mcax, memory, size, MCAX_READ | MCAX_WRITE, &region));
    bench_send_key(bench, region);
    return region;
}

mcax_remote_t *bench_recv_key_and_attach(const struct bench *bench)
{
    mcax_remote_t *remote;
    char *key = bench_recv_key(bench);
    bench_check(mcax_attach(bench->mcax, key, &remote, NULL));
    free(key);
    return remote;
}

static void leader_run_case(const struct bench *bench, struct bench_case *self)
{
    if (self->is_one_sided)
        self->remote = bench_recv_key_and_attach(bench);
    double seconds_per_round = leader_time_round(bench, self);
    /* Print the row only after the follower has checked the data of its last batch. */
    pair_barrier(bench);

    const char *path = self->is_baseline ? "driver"
                       : self->remote    ? mcax_remote_path(self->remote)
                                         : pair_transport(bench);
    report_row(bench, self, path, seconds_per_round / (double)self->operations);
    mcax_detach(self->remote);
}

static void follower_run_case(const struct bench *bench, const struct bench_case *self)
{
    char *memory = self->flow == TO_LEADER ? self->source.bytes : self->destination.bytes;
    mcax_region_t *region = self->is_one_sided ? bench_register_and_send_key(bench, memory, self->buffer_size) : NULL;
    follower_run_batches(bench, self);
    pair_barrier(bench);
    if (region)
        bench_check(mcax_deregister(region, MCAX_FOREVER));
}

void bench_measure(const struct bench *bench, struct bench_case self)
{
    if (self.buffer_size == 0)
        self.buffer_size = self.size * self.operations;
    if (self.threads == 0)
        self.threads = 1;

    bool bytes_start_here = bench->is_leader != (self.flow == TO_LEADER);
    if (self.is_baseline ? bench->is_leader : bytes_start_here)
        self.source = buffer_create(bench, self.memory, self.buffer_size);
    if (!bytes_start_here || self.flow == ROUND_TRIP)
        self.destination = buffer_create(bench, self.memory, self.buffer_size);

    if (bench->is_leader)
        leader_run_case(bench, &self);
    else
        follower_run_case(bench, &self);
    buffer_destroy(self.source);
    buffer_destroy(self.destination);
}
