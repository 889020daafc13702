#include "ucx.h"

#include <stdlib.h>
#include <string.h>

bool slots_set(struct slots *slots, size_t index, void *item)
{
    if (index >= slots->capacity) {
        size_t capacity = 2 * index + 8;
        void **items = reallocarray((void *)slots->items, capacity, sizeof *items);
        if (!items)
            return false;
        memset((void *)(items + slots->capacity), 0, (capacity - slots->capacity) * sizeof *items);
        *slots = (struct slots){items, capacity};
    }
    slots->items[index] = item;
    return true;
}

bool registry_add(struct registry *registry, void *item, size_t *index)
{
    if (registry->free_count > 0) {
        *index = registry->free[--registry->free_count];
        return slots_set(&registry->slots, *index, item);
    }
    *index = registry->used;
    if ((*index & (*index - 1)) == 0) { /* so that removing never needs memory */
        size_t *grown = reallocarray(registry->free, 2 * *index + 1, sizeof *grown);
        if (!grown)
            return false;
        registry->free = grown;
    }
    bool is_added = slots_set(&registry->slots, *index, item);
    registry->used += is_added;
    return is_added;
}

void registry_remove(struct registry *registry, size_t index)
{
    registry->slots.items[index] = NULL;
    registry->free[registry->free_count++] = index;
}

void registry_destroy(struct registry *registry)
{
    free((void *)registry->slots.items);
    free(registry->free);
}
