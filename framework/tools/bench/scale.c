/*
 * The group "scale", which shows whether time and memory grow linearly. Each row gives the cost of one region, span or
 * queued tag, first at one count and then at ten times that count.
 */
#include "../tool.h"
#include "bench.h"

#include <malloc.h>
#include <stdlib.h>

enum { REPEATS = 3, FIRST_TAG = 100 };

struct sample {
    double began;
    size_t heap_before, heap_peak;
};

static size_t heap_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static struct sample begin_sample(const struct bench *bench)
{
    size_t heap = heap_bytes();
    pair_barrier(bench);
    return (struct sample){tool_now(), heap, heap};
}

static struct sample register_regions(const struct bench *bench, size_t count)
{
    static char memory[8];
    mcax_region_t **regions = bench_calloc(count, sizeof(void *));
    struct sample sample = begin_sample(bench);
    for (size_t i = 0; bench->is_leader && i < count; i++)
        bench_check(mcax_register(bench->mcax, memory, sizeof memory, MCAX_READ, &regions[i]));
    sample.heap_peak = heap_bytes();
    for (size_t i = 0; bench->is_leader && i < count; i++)
        bench_check(mcax_deregister(regions[i], MCAX_FOREVER));
    free((void *)regions);
    return sample;
}

static struct sample get_spans(const struct bench *bench, size_t count)
{
    struct buffer buffer = buffer_create(bench, MEMORY_MALLOC, 16 * count);
    mcax_span_t *spans = bench_calloc(count, sizeof *spans);
    for (uint64_t i = 0; i < count; i++)
        spans[i] = (mcax_span_t){8 * i, 16 * i, 8};
    mcax_region_t *region = bench->is_leader ? NULL : bench_register_and_send_key(bench, buffer.bytes, 16 * count);
    mcax_remote_t *remote = bench->is_leader ? bench_recv_key_and_attach(bench) : NULL;
    struct sample sample = begin_sample(bench);
    if (remote)
        bench_check(mcax_getv(remote, buffer.bytes, spans, count, bench->done));
    sample.heap_peak = heap_bytes();
    bench_check(mcax_wait(bench->done, MCAX_FOREVER));
    if (remote && !buffer_has_pattern(buffer, 8 * (count - 1), 8, 16 * (count - 1)))
        bench_abort("wrong data in scale, after a getv of %zu spans", count);
    pair_barrier(bench);
    mcax_detach(remote);
    if (region)
        bench_check(mcax_deregister(region, MCAX_FOREVER));
    free(spans);
    buffer_destroy(buffer);
    return sample;
}

static struct sample queue_tags(const struct bench *bench, size_t count)
{
    struct sample sample = begin_sample(bench);
    for (size_t i = 0; !bench->is_leader && i < count; i++)
        bench_check(mcax_send(bench->mcax, bench->peer, FIRST_TAG + i, NULL, 0, bench->done));
    if (bench->is_leader)
        bench_check(mcax_probe(bench->mcax, bench->peer, FIRST_TAG + count - 1, NULL, MCAX_FOREVER));
    sample.heap_peak = heap_bytes();
    for (size_t i = count; bench->is_leader && i-- > 0;)
        bench_check(mcax_recv(bench->mcax, bench->peer, FIRST_TAG + i, NULL, 0, NULL, NULL));
    bench_check(mcax_wait(bench->done, MCAX_FOREVER));
    return sample;
}

static void measure_two_counts(const struct bench *bench, const char *name,
                               struct sample (*run)(const struct bench *, size_t), size_t max_count)
{
    max_count /= bench->is_quick ? 10 : 1;
    for (size_t count = max_count / 10; count <= max_count; count *= 10) {
        double seconds[REPEATS];
        struct bench_case row = {.operation = name, .size = 8, .threads = 1, .count = count};
        for (size_t i = 0; i < REPEATS; i++) {
            struct sample sample = run(bench, count);
            seconds[i] = tool_now() - sample.began;
            row.heap_bytes_each =
                sample.heap_peak > sample.heap_before ? (sample.heap_peak - sample.heap_before) / count : 0;
        }
        if (bench->is_leader)
            report_row(bench, &row, mcax_peer_transport(bench->mcax, bench->peer),
                       bench_median(seconds, REPEATS) / (double)count);
    }
}

void measure_scale(const struct bench *bench)
{
    measure_two_counts(bench, "regions", register_regions, 100000);
    measure_two_counts(bench, "spans", get_spans, 1000000);
    measure_two_counts(bench, "tags", queue_tags, 100000);
}
