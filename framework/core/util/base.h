/* Branch hints, bounds checks and other one-liners that the whole core uses. */
#ifndef CORE_UTIL_BASE_H
#define CORE_UTIL_BASE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <utlist.h>

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

enum { CACHE_LINE = 64 };

/*
 * A context, a peer and an operation keep plain bytes for the folders above them, whose types they must not know. This
 * defines the function `name`, which gives the member `room` of a `whole` as a pointer to `part`. Room in place is used
 * instead of a pointer because each further load on the way costs a small message about a nanosecond.
 */
#define DEFINE_PART(name, part, whole, room)                                                                  \
    static inline __typeof__(part) *name(const whole *object)                                                 \
    {                                                                                                         \
        return (__typeof__(part) *)object->room;                                                              \
    }                                                                                                         \
    _Static_assert(sizeof(part) <= sizeof(((whole *)0)->room) && offsetof(whole, room) % _Alignof(part) == 0, \
                   #part " does not fit; enlarge or align `" #room "` in " #whole)

static inline uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t larger(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* Whether offset + size <= limit, computed so that it cannot overflow. */
static inline bool fits(uint64_t offset, uint64_t size, uint64_t limit)
{
    return size <= limit && offset <= limit - size;
}

/* A memcpy that accepts NULL when the size is 0, and copies 8 to 16 bytes without a function call. */
static inline void copy_bytes(void *to, const void *from, size_t size)
{
    if (size >= 8 && size <= 16) {
        memcpy(to, from, 8);
        memcpy((char *)to + size - 8, (const char *)from + size - 8, 8);
    } else if (size > 0) {
        memcpy(to, from, size);
    }
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
