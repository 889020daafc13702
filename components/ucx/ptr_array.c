/* Growable arrays of pointers, which map lane numbers, endpoint ids and remotes' indices to their objects. */
#include "ptr_array.h"

#include <stdlib.h>
#include <string.h>

bool ptr_array_set(struct ptr_array *array, size_t index, void *item)
{
    if (index >= array->capacity) {
        size_t capacity = 2 * index + 8;
        void **items = reallocarray((void *)array->items, capacity, sizeof *items);
        if (!items)
            return false;
        memset((void *)(items + array->capacity), 0, (capacity - array->capacity) * sizeof *items);
        *array = (struct ptr_array){items, capacity};
    }
    array->items[index] = item;
    return true;
}

bool id_table_add(struct id_table *table, void *item, size_t *index)
{
    if (table->free_count > 0) {
        *index = table->free[--table->free_count];
        return ptr_array_set(&table->array, *index, item);
    }
    *index = table->used;
    /* Grow the stack of vacant indices here, at each power of two, so that id_table_remove never allocates. */
    if ((*index & (*index - 1)) == 0) {
        size_t *grown = reallocarray(table->free, 2 * *index + 1, sizeof *grown);
        if (!grown)
            return false;
        table->free = grown;
    }
    bool is_added = ptr_array_set(&table->array, *index, item);
    table->used += is_added;
    return is_added;
}

void id_table_remove(struct id_table *table, size_t index)
{
    table->array.items[index] = NULL;
    table->free[table->free_count++] = index;
}

void ptr_array_destroy(struct ptr_array *array)
{
    free((void *)array->items);
    *array = (struct ptr_array){0};
}

void id_table_destroy(struct id_table *table)
{
    ptr_array_destroy(&table->array);
    free(table->free);
    *table = (struct id_table){0};
}
