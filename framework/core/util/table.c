/* Growing the table of ids, and its list of free slots. */
#include "core/util/table.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 16 };

static bool grow(struct table *table)
{
    size_t capacity = table->capacity ? 2 * table->capacity : FIRST_CAPACITY;
    struct table_slot *slots = capacity <= TABLE_MAX_SLOTS ? reallocarray(table->slots, capacity, sizeof *slots) : NULL;
    if (!slots)
        return false;
    table->slots = slots;
    table->capacity = capacity;
    return true;
}

uint64_t table_add(struct table *table, void *item)
{
    size_t slot;
    if (table->first_free > 0) {
        slot = table->first_free - 1;
        table->first_free = table->slots[slot].id;
    } else if (table->used < table->capacity || grow(table)) {
        slot = table->used++;
    } else {
        return 0;
    }
    table->count++;
    table->slots[slot] = (struct table_slot){++table->serial << TABLE_SLOT_BITS | slot, item};
    return table->slots[slot].id;
}

void table_remove(struct table *table, uint64_t id)
{
    size_t slot = id % TABLE_MAX_SLOTS;
    table->slots[slot] = (struct table_slot){table->first_free, NULL};
    table->first_free = slot + 1;
    table->count--;
}

void table_destroy(struct table *table, void (*release)(void *item))
{
    for (size_t slot = 0; slot < table->used; slot++)
        if (table->slots[slot].item)
            release(table->slots[slot].item);
    free(table->slots);
}
