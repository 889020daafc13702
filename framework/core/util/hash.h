/* uthash, set up to survive a failed allocation and to hash keys that are whole 64-bit words. */
#ifndef CORE_UTIL_HASH_H
#define CORE_UTIL_HASH_H

#include "core/util/base.h"

static inline unsigned hash_words(const void *key, size_t size)
{
    uint64_t hash = 0;
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word;
        memcpy(&word, (const char *)key + at, sizeof word);
        hash = (hash ^ word ^ word >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    }
    return (unsigned)((hash ^ hash >> 29) * UINT64_C(0x9e3779b97f4a7c15) >> 32);
}

#define HASH_FUNCTION(key, size, hash) ((hash) = hash_words(key, size))
#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* Whether the HASH_ADD of this item succeeded. It fails only when out of memory. */
#define HASH_WAS_ADDED(item) ((item)->hh.tbl != NULL)

#endif
