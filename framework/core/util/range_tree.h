/*
 * An interval tree of address ranges, which may overlap. It is a treap ordered by the ranges' starts, in which each
 * node also knows the highest end below it. Every operation takes logarithmic time, and none allocates.
 */
#ifndef CORE_UTIL_RANGE_TREE_H
#define CORE_UTIL_RANGE_TREE_H

#include "core/util/base.h"

struct range_node {
    uintptr_t start, end; /* the caller sets these, and leaves them alone while the node is in a tree */
    uintptr_t highest_end;
    struct range_node *left, *right;
};

void range_tree_insert(struct range_node **root, struct range_node *node);
void range_tree_remove(struct range_node **root, struct range_node *node);
/* Some range that contains all from `start` to `end`, or NULL. */
struct range_node *range_tree_find(struct range_node *root, uintptr_t start, uintptr_t end);
/* The first range that overlaps `start` to `end` and for which `is_wanted` returns true, or NULL. */
struct range_node *range_tree_search(struct range_node *root, uintptr_t start, uintptr_t end,
                                     bool (*is_wanted)(const struct range_node *node, const void *arg),
                                     const void *arg);

#endif
