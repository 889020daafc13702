/* What the benchmark measures. A case is a description and a function that does its rounds. */
#include "bench.h"

#include <mcax/accelerator.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* ---- Latency ---- */

static void ping_pong(const struct bench *bench, const struct bench_case *self, uint64_t rounds)
{
    for (uint64_t round = 0; round < rounds; round++) {
        if (bench->is_leader)
            bench_check(mcax_send(bench->mcax, bench->peer, TAG_DATA, self->source.bytes, self->size, NULL));
        bench_check(mcax_recv(bench->mcax, bench->peer, TAG_DATA, self->destination.bytes, self->size, NULL, NULL));
        if (!bench->is_leader)
            bench_check(mcax_send(bench->mcax, bench->peer, TAG_DATA, self->destination.bytes, self->size, NULL));
    }
}

void measure_ping_pong(const struct bench *bench, size_t size, size_t idle_peers)
{
    bench_measure(bench, (struct bench_case){.operation = "send",
                                             .flow = ROUND_TRIP,
                                             .count = idle_peers,
                                             .memory = first_kind(bench),
                                             .size = size,
                                             .operations = 2,
                                             .buffer_size = size,
                                             .run = ping_pong});
}

static void measure_latency(const struct bench *bench)
{
    static const size_t sizes[] = {8, 256, 4 * KIB, 64 * KIB};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        measure_ping_pong(bench, sizes[i], 0);
}

/* ---- Rate and bandwidth: a round starts a window of operations, each on its own bytes, and waits for all ---- */

static void send_windows(const struct bench *bench, const struct bench_case *self, uint64_t rounds)
{
    mcax_t *mcax = bench->mcax;
    for (uint64_t round = 0; round < rounds; round++) {
        for (size_t at = 0; at < self->buffer_size; at += self->size)
            bench_check(bench->is_leader
                            ? mcax_send(mcax, bench->peer, TAG_DATA, self->source.bytes + at, self->size, bench->done)
                            : mcax_recv(mcax, bench->peer, TAG_DATA, self->destination.bytes + at, self->size, NULL,
                                        bench->done));
        bench_check(mcax_wait(bench->done, MCAX_FOREVER));
        /* A send may complete before it is received, so the receiver acknowledges each round. */
        bench_check(bench->is_leader ? mcax_recv(mcax, bench->peer, TAG_DATA, &(char){0}, 0, NULL, NULL)
                                     : mcax_send(mcax, bench->peer, TAG_DATA, "", 0, NULL));
    }
}

static void rma_windows(const struct bench *bench, const struct bench_case *self, uint64_t rounds)
{
    for (uint64_t round = 0; round < rounds; round++) {
        for (size_t at = 0; at < self->buffer_size; at += self->size)
            bench_check(self->flow == TO_LEADER
                            ? mcax_get(self->remote, at, self->destination.bytes + at, self->size, bench->done)
                            : mcax_put(self->remote, at, self->source.bytes + at, self->size, bench->done));
        bench_check(mcax_wait(bench->done, MCAX_FOREVER));
    }
}

/* The baseline for GPU memory, within one process: cuMemcpyDtoDAsync for each block, and then one wait. */
static void copy_with_driver(const struct bench *bench, const struct bench_case *self, uint64_t rounds)
{
    const mcax_span_t whole = {.size = self->buffer_size};
    for (uint64_t round = 0; round < rounds; round++)
        bench_check(mcax_gpu_copy(bench->mcax, self->destination.bytes, self->source.bytes,
                                  self->spans ? self->spans : &whole, self->operations));
}

static void measure_baseline(const struct bench *bench, struct bench_case self)
{
    self.operation = "cuMemcpy";
    self.flow = TO_LEADER;
    self.is_one_sided = false;
    self.is_baseline = true;
    self.run = copy_with_driver;
    bench_measure(bench, self);
}

static const struct bench_case send_case = {.operation = "send", .flow = TO_FOLLOWER, .run = send_windows};
static const struct bench_case put_case = {
    .operation = "put", .flow = TO_FOLLOWER, .is_one_sided = true, .run = rma_windows};
static const struct bench_case get_case = {
    .operation = "get", .flow = TO_LEADER, .is_one_sided = true, .run = rma_windows};

/* The window is 64 operations, or as many as fit in 1 MiB. */
static void measure_windows(const struct bench *bench, struct bench_case windowed, enum memory_kind memory, size_t size)
{
    windowed.memory = memory;
    windowed.size = size;
    windowed.operations = MAX(1, MIN(64, MIB / size));
    bench_measure(bench, windowed);
}

static void measure_rate(const struct bench *bench)
{
    measure_windows(bench, send_case, first_kind(bench), 8);
    measure_windows(bench, send_case, first_kind(bench), 256);
}

static void measure_bandwidth(const struct bench *bench)
{
    const struct bench_case cases[] = {send_case, put_case, get_case};
    size_t smallest = bench->is_quick ? 4 * KIB : KIB, step = bench->is_quick ? 16 : 4;
    size_t largest = bench->is_gpu ? 256 * MIB : 64 * MIB;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        for (enum memory_kind memory = first_kind(bench); memory <= last_kind(bench); memory++)
            for (size_t size = smallest; size <= largest; size *= step)
                measure_windows(bench, cases[i], memory, size);
    for (size_t size = smallest; bench->is_gpu && size <= largest; size *= step)
        measure_baseline(bench, (struct bench_case){.memory = MEMORY_GPU, .size = size, .operations = 1});
}

/* ---- Scattered pages, as a KV cache is read ---- */

static void get_pages(const struct bench *bench, const struct bench_case *self, uint64_t rounds)
{
    (void)bench;
    for (uint64_t round = 0; round < rounds; round++)
        bench_check(mcax_getv(self->remote, self->destination.bytes, self->spans, self->operations, NULL));
}

/*
 * The pool's page count is a power of two, so an odd stride visits each page at most once. Both strides are chosen so
 * that consecutive spans are never adjacent.
 */
static mcax_span_t *scatter_pages(size_t count, size_t page_size, size_t pool_size)
{
    mcax_span_t *spans = bench_calloc(count, sizeof *spans);
    for (uint64_t i = 0; i < count; i++)
        spans[i] = (mcax_span_t){
            .local = i * 40503 * page_size % pool_size, .remote = i * 25717 * page_size % pool_size, .size = page_size};
    return spans;
}

static void measure_pages(const struct bench *bench)
{
    size_t pool_size = bench->is_quick ? 32 * MIB : 256 * MIB;

    for (enum memory_kind memory = first_kind(bench); memory <= last_kind(bench); memory++) {
        for (size_t page_size = 512; page_size <= 32 * KIB; page_size *= 8) {
            size_t count = MIN(bench->is_gpu ? 10000 : 8192, pool_size / page_size / 4);
            mcax_span_t *spans = scatter_pages(count, page_size, pool_size);
            const struct bench_case pages = {.operation = "getv",
                                             .flow = TO_LEADER,
                                             .is_one_sided = true,
                                             .memory = memory,
                                             .size = page_size,
                                             .operations = count,
                                             .buffer_size = pool_size,
                                             .spans = spans,
                                             .run = get_pages};
            bench_measure(bench, pages);
            if (bench->is_gpu)
                measure_baseline(bench, pages);
            free(spans);
        }
    }
}

/* ---- Puts from several threads through one remote ---- */

enum { MAX_THREADS = 4 };

struct putter {
    const struct bench *bench;
    const struct bench_case *self;
    unsigned index;
    uint64_t rounds;
    pthread_t thread;
};

static void *put_own_word(void *arg)
{
    const struct putter *putter = arg;
    const struct bench_case *self = putter->self;
    mcax_span_t word = self->spans[putter->index];

    pair_pin(putter->bench, putter->index);
    for (uint64_t round = 0; round < putter->rounds; round++)
        bench_check(mcax_put(self->remote, word.remote, self->source.bytes + word.local, word.size, NULL));
    return NULL;
}

static void put_from_threads(const struct bench *bench, const struct bench_case *self, uint64_t rounds)
{
    struct putter putters[MAX_THREADS];
    unsigned count = self->threads;

    for (unsigned i = 0; i < count; i++) {
        putters[i] = (struct putter){.bench = bench, .self = self, .index = i, .rounds = rounds};
        int error = pthread_create(&putters[i].thread, NULL, put_own_word, &putters[i]);
        if (error != 0)
            bench_abort("cannot start a thread: %s", strerror(error));
    }
    for (unsigned i = 0; i < count; i++)
        pthread_join(putters[i].thread, NULL);
}

static void measure_threads(const struct bench *bench)
{
    /* A page apart, so that the threads share nothing but the library. */
    const size_t spacing = 4 * KIB;
    mcax_span_t words[MAX_THREADS];
    for (size_t i = 0; i < MAX_THREADS; i++)
        words[i] = (mcax_span_t){.local = i * spacing, .remote = i * spacing, .size = 8};

    for (enum memory_kind memory = first_kind(bench); memory <= last_kind(bench); memory++)
        for (unsigned threads = 1; threads <= MAX_THREADS; threads *= 2)
            bench_measure(bench, (struct bench_case){.operation = "put",
                                                     .flow = TO_FOLLOWER,
                                                     .is_one_sided = true,
                                                     .memory = memory,
                                                     .size = 8,
                                                     .operations = threads,
                                                     .threads = threads,
                                                     .buffer_size = threads * spacing,
                                                     .spans = words,
                                                     .run = put_from_threads});
}

const struct bench_group bench_groups[] = {
    {"latency", "A message one way, as half of a round trip", measure_latency, false},
    {"rate", "Small messages, 64 in flight", measure_rate, false},
    {"bandwidth", "Sends, puts and gets, by size", measure_bandwidth, false},
    {"pages", "Pages scattered at both ends, read with one mcax_getv", measure_pages, false},
    {"threads", "8-byte puts from 1, 2 and 4 threads through one remote", measure_threads, false},
    {"costs", "Idle peers, registering to deregistering a region, and waking a peer; with kernel baselines",
     measure_costs, false},
    {"scale", "Time and memory for each region, span and queued tag, at two counts", measure_scale, false},
    {"layers", "Four pages of each of 80 separate buffers, beside the same pages of one pool", measure_layers, false},
    {"strides", "A batch of a million 256-byte pieces, beside a plain loop", measure_strides, true},
    {"signals", "A put with a signal one way, as half of a round trip; beside a message", measure_signals, true},
    {"crowded", "Messages beside busy processes, and from many senders at once; with socket baselines", measure_crowded,
     true},
    {"posted", "Operations that are posted and looked at later, beside the blocking call", measure_posted, true},
    {0},
};
