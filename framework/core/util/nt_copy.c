/* mcax_stream: a copy with non-temporal stores, which bypass the caches. mcax_caches tells callers when that pays. */
#include "core/util/base.h"

#include <mcax/btl.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { USUAL_PRIVATE_CACHE = 1 << 20, PRIVATE_CACHES_PER_SHARE = 8 };
enum { PREFETCH_DISTANCE = 4 << 10, MIN_NT_COPY = 4 * CACHE_LINE };

typedef void nt_copy_fn(char *to, const char *from, size_t size, const char *ahead);

#ifdef __x86_64__
/* `to` is aligned to a cache line, and `size` is a multiple of one. Each step prefetches one line of `ahead`. */
static __attribute__((target("avx512f"))) void nt_copy_avx512(char *to, const char *from, size_t size,
                                                              const char *ahead)
{
    for (size_t at = 0; at < size; at += CACHE_LINE) {
        __builtin_prefetch(ahead + at, 0, 2);
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
    }
}

static __attribute__((target("avx2"))) void nt_copy_avx2(char *to, const char *from, size_t size, const char *ahead)
{
    for (size_t at = 0; at < size; at += CACHE_LINE) {
        __builtin_prefetch(ahead + at, 0, 2);
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
        _mm256_stream_si256((void *)(to + at + 32), _mm256_loadu_si256((const void *)(from + at + 32)));
    }
}

static nt_copy_fn *best_nt_copy(void)
{
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512f") ? nt_copy_avx512 : __builtin_cpu_supports("avx2") ? nt_copy_avx2 : NULL;
}

void mcax_stream_end(void)
{
    _mm_sfence();
}
#else
static nt_copy_fn *best_nt_copy(void)
{
    return NULL;
}

void mcax_stream_end(void)
{
}
#endif

/* Constant once the library is loaded. */
static mcax_caches_t caches;
static nt_copy_fn *nt_copy;

/* A virtual machine reports the whole processor's last-level cache, although it shares that with other guests. */
__attribute__((constructor)) static void examine_processor(void)
{
    long private_size = sysconf(_SC_LEVEL2_CACHE_SIZE), shared_size = sysconf(_SC_LEVEL3_CACHE_SIZE);
    caches.private_size = private_size > 0 ? private_size : USUAL_PRIVATE_CACHE;
    caches.share =
        smaller(PRIVATE_CACHES_PER_SHARE * caches.private_size, shared_size > 0 ? (size_t)shared_size / 2 : SIZE_MAX);
    nt_copy = best_nt_copy();
}

mcax_caches_t mcax_caches(void)
{
    return caches;
}

void mcax_stream(void *destination, const void *source, size_t size, const void *next)
{
    char *to = destination;
    const char *from = source;
    if (!nt_copy || size < MIN_NT_COPY) {
        memcpy(to, from, size);
        return;
    }
    size_t head = -(uintptr_t)to % CACHE_LINE, body = (size - head) / CACHE_LINE * CACHE_LINE;
    size_t early = body > PREFETCH_DISTANCE ? body - PREFETCH_DISTANCE : 0;
    if (head > 0)
        memcpy(to, from, head);
    if (early > 0)
        nt_copy(to + head, from + head, early, from + head + PREFETCH_DISTANCE);
    nt_copy(to + head + early, from + head + early, body - early, next ? next : from + head + early);
    if (head + body < size)
        memcpy(to + head + body, from + head + body, size - head - body);
}
