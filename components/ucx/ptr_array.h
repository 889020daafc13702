/* Growable arrays of pointers. The functions that return a bool fail only when out of memory. */
#ifndef UCX_PTR_ARRAY_H
#define UCX_PTR_ARRAY_H

#include <stdbool.h>
#include <stddef.h>

/* It grows to hold any index. An element that was never set reads as NULL. */
struct ptr_array {
    void **items;
    size_t capacity;
};

/* A ptr_array that assigns the indices itself, and reuses those of removed items. */
struct id_table {
    struct ptr_array array;
    size_t used;              /* indices below this have been handed out at some time */
    size_t free_count, *free; /* a stack of those that are vacant again */
};

static inline void *ptr_array_get(const struct ptr_array *array, size_t index)
{
    return index < array->capacity ? array->items[index] : NULL;
}

bool ptr_array_set(struct ptr_array *array, size_t index, void *item);
/* These two leave it empty, and ready for use. */
void ptr_array_destroy(struct ptr_array *array);
void id_table_destroy(struct id_table *table);

bool id_table_add(struct id_table *table, void *item, size_t *index);
void id_table_remove(struct id_table *table, size_t index);

#endif
