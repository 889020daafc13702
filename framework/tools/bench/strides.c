/*
 * The group "strides", which reads a slice of every token of a KV cache, as a reader with a higher tensor parallelism
 * than the owner's does. That is one batch: a span for each page, with strides through the layers and the tokens.
 *
 * The baseline is a plain loop that copies the same pieces, from a cache of the leader's own.
 */
#include "../tool.h"
#include "bench.h"

#include <stdlib.h>
#include <string.h>

/* The owner's cache has TOKEN bytes for each token, and the reader's only the PIECE that it wants. */
enum { LAYERS = 80, PAGE_TOKENS = 16, TOKEN = 512, PIECE = 256 };

/* READ and START do the same, but START is timed only until the call that posts the batch returns. */
enum variant { LOOP, READ, START, VARIANTS };

struct strides {
    const struct bench *bench;
    size_t pages, pieces;
    mcax_span_t *spans;
    mcax_stride_t layers, tokens;
    struct buffer source, destination;
    mcax_region_t *region; /* of the destination */
    mcax_remote_t *remote;
};

/* Calls `visit` with the offsets of every piece. It is inlined, so that the baseline makes no call for a piece. */
static inline __attribute__((always_inline)) void
for_each_piece(const struct strides *self, void (*visit)(const struct strides *self, size_t local, size_t remote))
{
    for (size_t layer = 0; layer < LAYERS; layer++)
        for (const mcax_span_t *page = self->spans; page < self->spans + self->pages; page++)
            for (size_t token = 0; token < PAGE_TOKENS; token++)
                visit(self, layer * self->layers.local + page->local + token * PIECE,
                      layer * self->layers.remote + page->remote + token * TOKEN);
}

static inline void copy_piece(const struct strides *self, size_t local, size_t remote)
{
    memcpy(self->destination.bytes + local, self->source.bytes + remote, PIECE);
}

static inline void check_piece(const struct strides *self, size_t local, size_t remote)
{
    if (!buffer_has_pattern(self->destination, local, PIECE, remote))
        bench_abort("wrong data in strides, in %s memory", buffer_kind_name(self->destination.kind));
}

static double sample_pieces(void *arg, size_t variant)
{
    const struct strides *self = arg;
    const mcax_stride_t strides[] = {self->layers, self->tokens};
    const mcax_batch_t batch = {self->region, self->remote, self->spans, self->pages, strides, 2};
    buffer_clear(self->destination, 0, self->pieces * PIECE);

    double began = tool_now();
    if (variant == LOOP)
        for_each_piece(self, copy_piece);
    else
        bench_check(mcax_read(&batch, 1, self->bench->done));
    double started = tool_now();
    bench_check(mcax_wait(self->bench->done, MCAX_FOREVER));
    double ended = tool_now();

    for_each_piece(self, check_piece);
    return (variant == START ? started : ended) - began;
}

static void report(const struct strides *self, const double *medians)
{
    const char *path = mcax_remote_path(self->remote);
    struct bench_case row = {
        .operation = "loop", .memory = self->destination.kind, .size = PIECE, .count = self->pieces, .threads = 1};
    report_row(self->bench, &row, "memcpy", medians[LOOP] / (double)self->pieces);
    row.operation = "read";
    row.ratio = medians[READ] / medians[LOOP];
    row.ratio_to = "loop";
    report_row(self->bench, &row, path, medians[READ] / (double)self->pieces);
    row.operation = "start";
    row.ratio = 0;
    row.size = 0;
    report_row(self->bench, &row, path, medians[START]);
}

/* The page count has no factor in common with either step, so each goes through every page once. */
static void read_slices(struct strides *self)
{
    const struct bench *bench = self->bench;
    self->spans = bench_calloc(self->pages, sizeof *self->spans);
    for (size_t i = 0; i < self->pages; i++)
        self->spans[i] = (mcax_span_t){i * 101 % self->pages * PAGE_TOKENS * PIECE,
                                       i * 307 % self->pages * PAGE_TOKENS * TOKEN + TOKEN - PIECE, PIECE};
    self->layers = (mcax_stride_t){LAYERS, self->pages * PAGE_TOKENS * PIECE, self->pages * PAGE_TOKENS * TOKEN};
    self->tokens = (mcax_stride_t){PAGE_TOKENS, PIECE, TOKEN};
    self->destination = buffer_create(bench, self->source.kind, self->pieces * PIECE);
    const mcax_range_t range = {self->destination.bytes, self->pieces * PIECE};
    bench_check(mcax_register_ranges(bench->mcax, &range, 1, 0, &self->region));
    self->remote = bench_recv_key_and_attach(bench);

    double medians[VARIANTS];
    bench_take_turns(VARIANTS, bench->is_quick ? 1 : 7, sample_pieces, self, medians);
    report(self, medians);

    mcax_detach(self->remote);
    bench_check(mcax_deregister(self->region, MCAX_FOREVER));
    buffer_destroy(self->destination);
    free(self->spans);
}

void measure_strides(const struct bench *bench)
{
    const size_t pages = bench->is_quick ? 8 : 782, pieces = LAYERS * pages * PAGE_TOKENS;
    for (enum memory_kind memory = first_kind(bench); memory <= last_kind(bench); memory++) {
        const struct buffer source = buffer_create(bench, memory, pieces * TOKEN);
        mcax_region_t *region = NULL;
        if (bench->is_leader)
            read_slices(&(struct strides){.bench = bench, .pages = pages, .pieces = pieces, .source = source});
        else
            region = bench_register_and_send_key(bench, source.bytes, pieces * TOKEN);
        pair_barrier(bench);
        if (region)
            bench_check(mcax_deregister(region, MCAX_FOREVER));
        buffer_destroy(source);
    }
}
