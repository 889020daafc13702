/* Copies that bypass the caches, and the sizes that decide when they pay. */
#include "core/base.h"

#include <mcax/btl.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { USUAL_PRIVATE_CACHE = 1 << 20, PRIVATE_CACHES_PER_SHARE = 8 };
enum { LOOK_AHEAD = 4 << 10, MIN_STREAMED = 4 * CACHE_LINE };

typedef void stream_fn(char *to, const char *from, size_t size, const char *ahead);

#ifdef __x86_64__
/* `to` is aligned, and `size` is whole lines. Each line of `ahead` is requested as the same line of `from` is read. */
static __attribute__((target("avx512f"))) void stream_avx512(char *to, const char *from, size_t size, const char *ahead)
{
    for (size_t at = 0; at < size; at += CACHE_LINE) {
        __builtin_prefetch(ahead + at, 0, 2);
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
    }
}

static __attribute__((target("avx2"))) void stream_avx2(char *to, const char *from, size_t size, const char *ahead)
{
    for (size_t at = 0; at < size; at += CACHE_LINE) {
        __builtin_prefetch(ahead + at, 0, 2);
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
        _mm256_stream_si256((void *)(to + at + 32), _mm256_loadu_si256((const void *)(from + at + 32)));
    }
}

static stream_fn *best_stream(void)
{
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512f") ? stream_avx512 : __builtin_cpu_supports("avx2") ? stream_avx2 : NULL;
}

void mcax_stream_end(void)
{
    _mm_sfence();
}
#else
static stream_fn *best_stream(void)
{
    return NULL;
}

void mcax_stream_end(void)
{
}
#endif

/* Constant once the library is loaded. */
static mcax_caches_t caches;
static stream_fn *stream;

/* A virtual machine reports the whole processor's last cache, of which it can count on only a share. */
__attribute__((constructor)) static void examine_processor(void)
{
    long private_size = sysconf(_SC_LEVEL2_CACHE_SIZE), shared_size = sysconf(_SC_LEVEL3_CACHE_SIZE);
    caches.private_size = private_size > 0 ? private_size : USUAL_PRIVATE_CACHE;
    caches.share =
        smaller(PRIVATE_CACHES_PER_SHARE * caches.private_size, shared_size > 0 ? (size_t)shared_size / 2 : SIZE_MAX);
    stream = best_stream();
}

mcax_caches_t mcax_caches(void)
{
    return caches;
}

void mcax_stream(void *destination, const void *source, size_t size, const void *next)
{
    char *to = destination;
    const char *from = source;
    if (!stream || size < MIN_STREAMED) {
        memcpy(to, from, size);
        return;
    }
    size_t head = -(uintptr_t)to % CACHE_LINE, body = (size - head) / CACHE_LINE * CACHE_LINE;
    size_t early = body > LOOK_AHEAD ? body - LOOK_AHEAD : 0;
    if (head > 0)
        memcpy(to, from, head);
    if (early > 0)
        stream(to + head, from + head, early, from + head + LOOK_AHEAD);
    stream(to + head + early, from + head + early, body - early, next ? next : from + head + early);
    if (head + body < size)
        memcpy(to + head + body, from + head + body, size - head - body);
}
