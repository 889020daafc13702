/* The treap's split and merge, and the search for a containing range. */
#include "core/util/range_tree.h"

#include <xxhash.h>

static uint64_t priority_of(const struct range_node *node)
{
    uintptr_t address = (uintptr_t)node;
    return XXH3_64bits(&address, sizeof address);
}

/* Ranges with the same start are ordered by their nodes' addresses. */
static bool precedes(const struct range_node *a, const struct range_node *b)
{
    return a->start != b->start ? a->start < b->start : (uintptr_t)a < (uintptr_t)b;
}

static struct range_node *refresh(struct range_node *node)
{
    node->highest_end = node->end;
    if (node->left && node->left->highest_end > node->highest_end)
        node->highest_end = node->left->highest_end;
    if (node->right && node->right->highest_end > node->highest_end)
        node->highest_end = node->right->highest_end;
    return node;
}

/* Divides `tree` into the nodes before `key` and those after it. If `key` itself is in the tree, it is left out. */
static void split(struct range_node *tree, const struct range_node *key, struct range_node **before,
                  struct range_node **after)
{
    if (!tree) {
        *before = *after = NULL;
    } else if (tree == key) {
        *before = tree->left;
        *after = tree->right;
    } else if (precedes(tree, key)) {
        split(tree->right, key, &tree->right, after);
        *before = refresh(tree);
    } else {
        split(tree->left, key, before, &tree->left);
        *after = refresh(tree);
    }
}

static struct range_node *merge(struct range_node *before, struct range_node *after)
{
    if (!before || !after)
        return before ? before : after;
    if (priority_of(before) > priority_of(after)) {
        before->right = merge(before->right, after);
        return refresh(before);
    }
    after->left = merge(before, after->left);
    return refresh(after);
}

void range_tree_insert(struct range_node **root, struct range_node *node)
{
    struct range_node *before, *after;
    split(*root, node, &before, &after);
    node->left = node->right = NULL;
    *root = merge(merge(before, refresh(node)), after);
}

void range_tree_remove(struct range_node **root, struct range_node *node)
{
    struct range_node *before, *after;
    split(*root, node, &before, &after);
    *root = merge(before, after);
}

/* If a node starts early enough, so does everything to its left, and only the ends there matter. */
struct range_node *range_tree_find(struct range_node *root, uintptr_t start, uintptr_t end)
{
    struct range_node *node = root;
    while (node && (node->start > start || node->end < end))
        node = node->start > start || (node->left && node->left->highest_end >= end) ? node->left : node->right;
    return node;
}

struct range_node *range_tree_search(struct range_node *root, uintptr_t start, uintptr_t end,
                                     bool (*is_wanted)(const struct range_node *node, const void *arg), const void *arg)
{
    if (!root || root->highest_end <= start)
        return NULL;
    struct range_node *found = range_tree_search(root->left, start, end, is_wanted, arg);
    if (found || root->start >= end)
        return found;
    return root->end > start && is_wanted(root, arg) ? root
                                                     : range_tree_search(root->right, start, end, is_wanted, arg);
}
