/*
 * The group "layers", which shows whether a KV cache with a buffer for each layer is as fast to read as one flat pool.
 * A request is one batch: a span for each of its pages, and a stride through the layers.
 *
 * Each process has both layouts of the cache. The follower owns the one that is read, and is blocked in a receive
 * meanwhile. In the variants "per request", it registers the cache and sends the key for each request, and deregisters
 * it afterwards; the time includes all of that, and the leader's attach.
 */
#include "../tool.h"
#include "bench.h"

#include <stdlib.h>

enum { LAYERS = 80, REQUEST_PAGES = 4, REQUESTS_PER_SAMPLE = 2 };

enum layout { POOL, RANGES, LAYOUTS };
/* A variant is a layout, plus PER_REQUEST or not. */
enum { PER_REQUEST = LAYOUTS, VARIANTS = 2 * LAYOUTS };
static const char *const variant_names[VARIANTS] = {"pool", "ranges", "pool_per_request", "ranges_per_request"};

struct cache {
    size_t count; /* of buffers: 1, or LAYERS */
    struct buffer buffers[LAYERS];
    mcax_range_t ranges[LAYERS];
    mcax_region_t *region;
    mcax_remote_t *remote; /* in the leader, the follower's cache of this layout */
};

struct layers {
    const struct bench *bench;
    enum memory_kind memory;
    size_t layer_size, page_size;
    struct cache caches[LAYOUTS];
    mcax_span_t spans[REQUESTS_PER_SAMPLE][REQUEST_PAGES]; /* of the current sample's requests, in the first layer */
    size_t pages_chosen;
};

static mcax_region_t *register_cache(const struct bench *bench, const struct cache *cache)
{
    mcax_region_t *region;
    bench_check(
        mcax_register_ranges(bench->mcax, cache->ranges, cache->count, bench->is_leader ? 0 : MCAX_READ, &region));
    return region;
}

static void cache_create(const struct layers *self, struct cache *cache, size_t count)
{
    const struct bench *bench = self->bench;
    const size_t size = self->layer_size * LAYERS / count;
    cache->count = count;
    for (size_t i = 0; i < count; i++) {
        cache->buffers[i] = buffer_create_part(bench, self->memory, size, i * size);
        cache->ranges[i] = (mcax_range_t){cache->buffers[i].bytes, size};
    }
    cache->region = register_cache(bench, cache);
    if (bench->is_leader)
        cache->remote = bench_recv_key_and_attach(bench);
    else
        bench_send_key(bench, cache->region);
}

static void cache_destroy(const struct bench *bench, struct cache *cache)
{
    mcax_detach(cache->remote);
    pair_barrier(bench);
    bench_check(mcax_deregister(cache->region, MCAX_FOREVER));
    for (size_t i = 0; i < cache->count; i++)
        buffer_destroy(cache->buffers[i]);
}

/* ---- The pages of a sample ---- */

/* A layer's page count is a power of two, so these odd steps go through all its pages before they repeat one. */
static void choose_pages(struct layers *self)
{
    for (size_t i = 0; i < REQUESTS_PER_SAMPLE * REQUEST_PAGES; i++) {
        size_t offset = self->pages_chosen++ * self->page_size;
        self->spans[i / REQUEST_PAGES][i % REQUEST_PAGES] =
            (mcax_span_t){offset * 3 % self->layer_size, offset * 13 % self->layer_size, self->page_size};
    }
}

/* Clears each page that the sample's requests fill, or else checks it. */
static void visit_pages(const struct layers *self, size_t variant, bool is_check)
{
    const struct cache *cache = &self->caches[variant % LAYOUTS];
    const size_t buffer_size = cache->ranges[0].size;
    for (size_t layer = 0; layer < LAYERS * self->layer_size; layer += self->layer_size) {
        for (size_t i = 0; i < REQUESTS_PER_SAMPLE * REQUEST_PAGES; i++) {
            const mcax_span_t page = self->spans[i / REQUEST_PAGES][i % REQUEST_PAGES];
            const struct buffer buffer = cache->buffers[layer / buffer_size];
            if (!is_check)
                buffer_clear(buffer, layer % buffer_size + page.local, page.size);
            else if (!buffer_has_pattern(buffer, layer % buffer_size + page.local, page.size, layer + page.remote))
                bench_abort("wrong data in layers, in pages of %s in %s memory (%s)",
                            tool_size_text((double)page.size).text, buffer_kind_name(self->memory),
                            variant_names[variant]);
        }
    }
}

/* ---- Requests ---- */

static void read_request(const struct layers *self, const struct cache *cache, mcax_remote_t *remote, size_t request)
{
    const mcax_stride_t layers = {LAYERS, self->layer_size, self->layer_size};
    bench_check(
        mcax_read(&(mcax_batch_t){cache->region, remote, self->spans[request], REQUEST_PAGES, &layers, 1}, 1, NULL));
}

static void read_request_by_own_key(const struct layers *self, const struct cache *cache, size_t request)
{
    const struct bench *bench = self->bench;
    mcax_remote_t *remote;
    char *key = bench_recv_key(bench);
    bench_check(mcax_attach_later(bench->mcax, key, &remote));
    read_request(self, cache, remote, request);
    mcax_detach(remote);
    free(key);
    bench_check(mcax_send(bench->mcax, bench->peer, TAG_DATA, "", 0, NULL));
}

static void serve_request_by_own_key(const struct bench *bench, const struct cache *cache)
{
    mcax_region_t *region = register_cache(bench, cache);
    bench_send_key(bench, region);
    bench_check(mcax_recv(bench->mcax, bench->peer, TAG_DATA, &(char){0}, 0, NULL, NULL));
    bench_check(mcax_deregister(region, MCAX_FOREVER));
}

/* The follower begins only once the leader's clock runs, and the second barrier waits for its last deregistration. */
static double sample_requests(void *arg, size_t variant)
{
    struct layers *self = arg;
    const struct bench *bench = self->bench;
    const struct cache *cache = &self->caches[variant % LAYOUTS];
    choose_pages(self);
    if (bench->is_leader)
        visit_pages(self, variant, false);
    pair_barrier(bench);

    double began = tool_now();
    pair_barrier(bench);
    for (size_t request = 0; request < REQUESTS_PER_SAMPLE; request++) {
        if (bench->is_leader && variant < PER_REQUEST)
            read_request(self, cache, cache->remote, request);
        else if (bench->is_leader)
            read_request_by_own_key(self, cache, request);
        else if (variant >= PER_REQUEST)
            serve_request_by_own_key(bench, cache);
    }
    pair_barrier(bench);
    double seconds = tool_now() - began;

    if (bench->is_leader)
        visit_pages(self, variant, true);
    return seconds / REQUESTS_PER_SAMPLE;
}

static void compare_layouts(struct layers *self)
{
    double medians[VARIANTS];
    bench_take_turns(VARIANTS, self->bench->is_quick ? 1 : 31, sample_requests, self, medians);
    for (size_t variant = 0; self->bench->is_leader && variant < VARIANTS; variant++) {
        const struct bench_case row = {.operation = "read",
                                       .variant = variant_names[variant],
                                       .ratio = variant == POOL ? 0 : medians[variant] / medians[POOL],
                                       .ratio_to = variant_names[POOL],
                                       .memory = self->memory,
                                       .size = LAYERS * REQUEST_PAGES * self->page_size,
                                       .threads = 1};
        report_row(self->bench, &row, mcax_remote_path(self->caches[variant % LAYOUTS].remote), medians[variant]);
    }
}

void measure_layers(const struct bench *bench)
{
    /* 16 tokens of 8 heads, each of 128 16-bit values, take 32 KiB for their keys, and 64 KiB with their values. */
    static const size_t page_sizes[] = {4 * KIB, 32 * KIB, 64 * KIB};
    for (enum memory_kind memory = first_kind(bench); memory <= last_kind(bench); memory++) {
        struct layers self = {.bench = bench, .memory = memory, .layer_size = bench->is_quick ? 64 * KIB : 2 * MIB};
        cache_create(&self, &self.caches[POOL], 1);
        cache_create(&self, &self.caches[RANGES], LAYERS);
        for (size_t i = 0; i < (bench->is_quick ? 1 : sizeof page_sizes / sizeof *page_sizes); i++) {
            self.page_size = page_sizes[i];
            compare_layouts(&self);
        }
        cache_destroy(bench, &self.caches[POOL]);
        cache_destroy(bench, &self.caches[RANGES]);
    }
}
