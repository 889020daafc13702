/* Loads, stores and atomics on a region's memory. The target and an initiator that maps the region both use these. */
#ifndef CORE_UTIL_WORD_H
#define CORE_UTIL_WORD_H

#include "core/util/base.h"

#include <mcax.h>

enum { COMPARE_SWAP = 0x100 }; /* a value of `op`, beside those of mcax_atomic_op_t */

/* One atomic operation. It also travels in PACKET_ATOMIC. */
struct atomic {
    uint64_t value, expected;
    uint32_t op, width;
};

/* Both move an aligned word of 4 or 8 bytes atomically, so that users can poll it as a flag or mix it with atomics. */
static inline void region_store(void *target, const void *data, size_t size)
{
    if (size == 8 && (uintptr_t)target % 8 == 0) {
        uint64_t word;
        memcpy(&word, data, sizeof word);
        __atomic_store_n((uint64_t *)target, word, __ATOMIC_RELEASE);
    } else if (size == 4 && (uintptr_t)target % 4 == 0) {
        uint32_t word;
        memcpy(&word, data, sizeof word);
        __atomic_store_n((uint32_t *)target, word, __ATOMIC_RELEASE);
    } else if (size > 0) {
        memmove(target, data, size);
    }
}

static inline void region_load(void *data, const void *source, size_t size)
{
    if (size == 8 && (uintptr_t)source % 8 == 0)
        memcpy(data, &(uint64_t){__atomic_load_n((const uint64_t *)source, __ATOMIC_ACQUIRE)}, size);
    else if (size == 4 && (uintptr_t)source % 4 == 0)
        memcpy(data, &(uint32_t){__atomic_load_n((const uint32_t *)source, __ATOMIC_ACQUIRE)}, size);
    else if (size > 0)
        memmove(data, source, size);
}

#define DEFINE_ATOMIC(name, word_t)                                                     \
    static inline word_t name(void *target, uint32_t op, word_t value, word_t expected) \
    {                                                                                   \
        _Atomic(word_t) *word = target;                                                 \
        switch (op) {                                                                   \
        case MCAX_ADD:                                                                  \
            return atomic_fetch_add(word, value);                                       \
        case MCAX_AND:                                                                  \
            return atomic_fetch_and(word, value);                                       \
        case MCAX_OR:                                                                   \
            return atomic_fetch_or(word, value);                                        \
        case MCAX_XOR:                                                                  \
            return atomic_fetch_xor(word, value);                                       \
        case MCAX_SWAP:                                                                 \
            return atomic_exchange(word, value);                                        \
        default:                                                                        \
            atomic_compare_exchange_strong(word, &expected, value);                     \
            return expected;                                                            \
        }                                                                               \
    }

DEFINE_ATOMIC(apply_atomic_32, uint32_t)
DEFINE_ATOMIC(apply_atomic_64, uint64_t)

/* Returns the old value. */
static inline uint64_t region_atomic(void *target, struct atomic atomic)
{
    return atomic.width == 8 ? apply_atomic_64(target, atomic.op, atomic.value, atomic.expected)
                             : apply_atomic_32(target, atomic.op, (uint32_t)atomic.value, (uint32_t)atomic.expected);
}

#endif
