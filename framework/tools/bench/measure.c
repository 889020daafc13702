/*
 * Measures one case in batches of rounds. The number of rounds grows until a batch is long enough to time;
 * the result is the median of a few such batches. Outside the timing, the target is cleared before each of
 * those and checked after it.
 */
#include "../tool.h"
#include "bench.h"

#include <stdlib.h>
#include <string.h>

enum { QUICK_BATCHES = 3, FULL_BATCHES = 7, QUICK_BATCH_MS = 4, FULL_BATCH_MS = 25 };

/* The leader's order to the follower. No rounds means that the case is over. */
struct batch {
    uint64_t rounds;
    uint64_t is_checked;
};

/* The parts of the target that a round fills: `local` is where each lands, and `remote` where it came from. */
static size_t landing_count(const struct bench_case *self)
{
    if (!self->target.bytes)
        return 0;
    return self->spans ? self->operations : 1;
}

static mcax_span_t landing(const struct bench_case *self, size_t index)
{
    if (!self->spans)
        return (mcax_span_t){.size = self->buffer_size};
    mcax_span_t span = self->spans[index];
    return self->flow == TO_LEADER ? span : (mcax_span_t){span.remote, span.local, span.size};
}

static void clear_target(const struct bench_case *self)
{
    for (size_t i = 0; i < landing_count(self); i++) {
        mcax_span_t span = landing(self, i);
        buffer_clear(self->target, span.local, span.size);
    }
}

static void check_target(const struct bench *bench, const struct bench_case *self)
{
    for (size_t i = 0; i < landing_count(self); i++) {
        mcax_span_t span = landing(self, i);
        if (!buffer_came_from(self->target, span.local, span.size, span.remote))
            bench_abort("wrong data in %s, after a %s of %s in %s memory", bench->group, self->operation,
                        tool_size_text((double)self->size).text, buffer_kind_name(self->memory));
    }
}

/* Returns the seconds that the rounds took. */
static double run_batch(const struct bench *bench, const struct bench_case *self, struct batch batch)
{
    if (batch.is_checked)
        clear_target(self);
    pair_meet(bench);

    double began = tool_now();
    if (bench->is_leader || !(self->is_one_sided || self->is_baseline))
        self->run(bench, self, batch.rounds);
    double seconds = tool_now() - began;

    pair_meet(bench);
    if (batch.is_checked)
        check_target(bench, self);
    return seconds;
}

static double lead_batch(const struct bench *bench, const struct bench_case *self, struct batch batch)
{
    bench_must(mcax_send(bench->mcax, bench->peer, TAG_CONTROL, &batch, sizeof batch, NULL));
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
static double lead_batches(const struct bench *bench, const struct bench_case *self)
{
    size_t count = bench->is_quick ? QUICK_BATCHES : FULL_BATCHES;
    double long_enough = (bench->is_quick ? QUICK_BATCH_MS : FULL_BATCH_MS) * 1e-3;
    double seconds[FULL_BATCHES];
    struct batch batch = {.rounds = 1};

    /* The first round pays for page faults and mappings, so its time says nothing. */
    lead_batch(bench, self, batch);
    while (lead_batch(bench, self, batch) < long_enough)
        batch.rounds *= 2;

    batch.is_checked = true;
    for (size_t i = 0; i < count; i++)
        seconds[i] = lead_batch(bench, self, batch);
    lead_batch(bench, self, (struct batch){0});

    return bench_median(seconds, count) / (double)batch.rounds;
}

static void follow_batches(const struct bench *bench, const struct bench_case *self)
{
    for (;;) {
        struct batch batch;
        bench_must(mcax_recv(bench->mcax, bench->peer, TAG_CONTROL, &batch, sizeof batch, NULL, NULL));
        if (batch.rounds == 0)
            return;
        run_batch(bench, self, batch);
    }
}

mcax_region_t *bench_offer(const struct bench *bench, void *memory, size_t size)
{
    mcax_region_t *region;
    bench_must(mcax_register(bench->mcax, memory, size, MCAX_READ | MCAX_WRITE, &region));
    const char *key = mcax_region_key(region);
    bench_must(mcax_send(bench->mcax, bench->peer, TAG_CONTROL, key, strlen(key), NULL));
    return region;
}

mcax_remote_t *bench_attach(const struct bench *bench)
{
    mcax_message_t message;
    mcax_remote_t *remote;

    bench_must(mcax_probe(bench->mcax, bench->peer, TAG_CONTROL, &message, MCAX_FOREVER));
    char *key = bench_calloc(message.size + 1, 1);
    bench_must(mcax_recv(bench->mcax, bench->peer, TAG_CONTROL, key, message.size, NULL, NULL));
    bench_must(mcax_attach(bench->mcax, key, &remote, NULL));
    free(key);
    return remote;
}

static void lead_case(const struct bench *bench, struct bench_case *self)
{
    if (self->is_one_sided)
        self->remote = bench_attach(bench);
    double seconds_per_round = lead_batches(bench, self);
    /* No row before the follower has checked its last batch. */
    pair_meet(bench);

    const char *path = self->is_baseline ? "driver"
                       : self->remote    ? mcax_remote_path(self->remote)
                                         : mcax_peer_transport(bench->mcax, bench->peer);
    if (!path)
        bench_abort("the second process has gone");
    report_row(bench, self, path, seconds_per_round / (double)self->operations);
    mcax_detach(self->remote);
}

static void follow_case(const struct bench *bench, const struct bench_case *self)
{
    char *memory = self->flow == TO_LEADER ? self->source.bytes : self->target.bytes;
    mcax_region_t *region = self->is_one_sided ? bench_offer(bench, memory, self->buffer_size) : NULL;
    follow_batches(bench, self);
    pair_meet(bench);
    if (region)
        bench_must(mcax_deregister(region, MCAX_FOREVER));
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
    if (!bytes_start_here || self.flow == THERE_AND_BACK)
        self.target = buffer_create(bench, self.memory, self.buffer_size);

    if (bench->is_leader)
        lead_case(bench, &self);
    else
        follow_case(bench, &self);
    buffer_destroy(self.source);
    buffer_destroy(self.target);
}
