/* Objects by id, in constant time. An id holds its slot and a serial number, so it is never 0 and never repeats. */
#ifndef CORE_TABLE_H
#define CORE_TABLE_H

#include "core/base.h"

enum { TABLE_SLOT_BITS = 24, TABLE_MAX_SLOTS = 1 << TABLE_SLOT_BITS };

struct table {
    struct table_slot {
        uint64_t id; /* in a free slot, the next free one plus 1 */
        void *item;
    } * slots;
    size_t used, capacity, first_free;
    uint64_t serial;
};

/* Returns 0 when memory or slots have run out. */
uint64_t table_add(struct table *table, void *item);
void table_remove(struct table *table, uint64_t id);
/* Calls `release` for each item that is left, which may remove it, and then frees the table. */
void table_destroy(struct table *table, void (*release)(void *item));

static inline void *table_find(const struct table *table, uint64_t id)
{
    size_t slot = id % TABLE_MAX_SLOTS;
    return slot < table->used && table->slots[slot].id == id ? table->slots[slot].item : NULL;
}

/* Whether `id` can have come from this table. */
static inline bool table_has_given(const struct table *table, uint64_t id)
{
    uint64_t serial = id >> TABLE_SLOT_BITS;
    return serial >= 1 && serial <= table->serial && id % TABLE_MAX_SLOTS < table->used;
}

#endif
