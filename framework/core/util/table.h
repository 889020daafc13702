/*
 * A table that finds objects by id in constant time. An id is a serial number followed by a slot's index. It is never
 * 0 and never repeats, so a stale id from a peer finds nothing, even after its slot has been reused.
 */
#ifndef CORE_UTIL_TABLE_H
#define CORE_UTIL_TABLE_H

#include "core/util/base.h"

enum { TABLE_SLOT_BITS = 24, TABLE_MAX_SLOTS = 1 << TABLE_SLOT_BITS };

struct table {
    struct table_slot {
        uint64_t id; /* in a free slot: the index of the next free slot plus 1, or 0 */
        void *item;
    } * slots;
    size_t count;          /* of items */
    size_t used, capacity; /* slots that have ever held an item, and slots that are allocated */
    size_t first_free;     /* an index plus 1, or 0 */
    uint64_t serial;
};

/* Returns the new id, or 0 when memory or slots have run out. */
uint64_t table_add(struct table *table, void *item);
void table_remove(struct table *table, uint64_t id);
/* Calls `release` for each remaining item, and then frees the table. `release` may remove its item. */
void table_destroy(struct table *table, void (*release)(void *item));

static inline size_t table_slot_of(uint64_t id)
{
    return id % TABLE_MAX_SLOTS;
}

/* The item in a slot below `used`, or NULL. Slots never move or go, so a walk by slot may release the lock. */
static inline void *table_at(const struct table *table, size_t slot)
{
    return table->slots[slot].item;
}

static inline void *table_find(const struct table *table, uint64_t id)
{
    size_t slot = table_slot_of(id);
    return slot < table->used && table->slots[slot].id == id ? table->slots[slot].item : NULL;
}

/* Whether this table can have given out `id` at some time. It tells a stale id from one that is made up. */
static inline bool table_has_given(const struct table *table, uint64_t id)
{
    uint64_t serial = id >> TABLE_SLOT_BITS;
    return serial >= 1 && serial <= table->serial && id % TABLE_MAX_SLOTS < table->used;
}

#endif
