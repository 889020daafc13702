/* Copies through a mapping. Scattered blocks defeat the processor's prefetcher, and a large batch its caches. */
#include "smcuda.h"

#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { USUAL_PRIVATE_CACHE = 1 << 20, PRIVATE_CACHES_PER_SHARE = 8 };
enum { LOOK_AHEAD = 4 << 10, MAX_BLOCKS_AHEAD = 12, MIN_STREAMED = 4 * LINE };

#ifdef __x86_64__
/* `to` is aligned, and `size` is whole lines. Each line of `ahead` is requested as the same line of `from` is read. */
static __attribute__((target("avx512f"))) void stream_avx512(char *to, const char *from, size_t size, const char *ahead)
{
    for (size_t at = 0; at < size; at += LINE) {
        __builtin_prefetch(ahead + at, 0, 2);
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
    }
}

static __attribute__((target("avx2"))) void stream_avx2(char *to, const char *from, size_t size, const char *ahead)
{
    for (size_t at = 0; at < size; at += LINE) {
        __builtin_prefetch(ahead + at, 0, 2);
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
        _mm256_stream_si256((void *)(to + at + 32), _mm256_loadu_si256((const void *)(from + at + 32)));
    }
}

static stream_fn *best_stream(void)
{
    return __builtin_cpu_supports("avx512f") ? stream_avx512 : __builtin_cpu_supports("avx2") ? stream_avx2 : NULL;
}

static void end_streaming(void)
{
    _mm_sfence();
}
#else
static stream_fn *best_stream(void)
{
    return NULL;
}

static void end_streaming(void)
{
}
#endif

/* A virtual machine reports the whole processor's last cache, of which it can count on only a share. */
struct caches caches_measure(void)
{
    long private_size = sysconf(_SC_LEVEL2_CACHE_SIZE), shared_size = sysconf(_SC_LEVEL3_CACHE_SIZE);
    struct caches caches = {private_size > 0 ? private_size : USUAL_PRIVATE_CACHE, .stream = best_stream()};
    caches.share = PRIVATE_CACHES_PER_SHARE * caches.private_size;
    if (shared_size > 0 && (size_t)shared_size / 2 < caches.share)
        caches.share = shared_size / 2;
    return caches;
}

/* `next` is where reading will go on afterwards. */
static void stream_block(stream_fn *stream, char *to, const char *from, size_t size, const char *next)
{
    size_t head = -(uintptr_t)to % LINE, body = (size - head) / LINE * LINE;
    size_t early = body > LOOK_AHEAD ? body - LOOK_AHEAD : 0;
    if (head > 0)
        memcpy(to, from, head);
    if (early > 0)
        stream(to + head, from + head, early, from + head + LOOK_AHEAD);
    stream(to + head + early, from + head + early, body - early, next);
    if (head + body < size)
        memcpy(to + head + body, from + head + body, size - head - body);
}

struct block {
    char *to;
    const char *from;
    size_t size;
};

static struct block block_of(mcax_span_t span, const mcax_transfer_t *transfer, char *mapped)
{
    char *local = transfer->base + span.local, *remote = mapped + span.remote;
    return transfer->is_put ? (struct block){remote, local, span.size} : (struct block){local, remote, span.size};
}

uint64_t copy_chunk(const struct caches *caches, const struct chunk *chunk, const mcax_transfer_t *transfer,
                    char *mapped)
{
    /* Scattered destinations are seldom in any cache, so reading them first only costs. */
    size_t cached = transfer->bytes / transfer->count <= LOOK_AHEAD ? 2 * caches->private_size : caches->share;
    stream_fn *stream = transfer->bytes >= cached ? caches->stream : NULL;
    uint64_t bytes = 0;
    for (size_t i = 0, count = chunk_span_count(chunk); i < count; i++) {
        struct block block = block_of(chunk_span(chunk, i), transfer, mapped);
        size_t later = chunk->begin.index + i +
                       (block.size <= LOOK_AHEAD / 8 ? MAX_BLOCKS_AHEAD : 1 + LOOK_AHEAD / (block.size + 1));
        struct block next = later < transfer->count ? block_of(transfer->spans[later], transfer, mapped) : block;
        __builtin_prefetch(next.to, 0, 2); /* for the page walk */
        __builtin_prefetch(next.from, 0, 2);
        if (stream && block.size >= MIN_STREAMED)
            stream_block(stream, block.to, block.from, block.size, next.from);
        else
            memcpy(block.to, block.from, block.size);
        bytes += block.size;
    }
    if (stream)
        end_streaming();
    return bytes;
}
