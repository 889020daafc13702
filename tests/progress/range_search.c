/* Unit tests of core/util/range_tree.c. */
#include "core/util/range_tree.h"
#include "verify/harness.h"

enum { NODES = 200, ADDRESSES = 1000 };

static struct range_node nodes[NODES], *root;
static bool is_in_tree[NODES];
static uint64_t random_state;

static bool contains(size_t index, uintptr_t start, uintptr_t end)
{
    return is_in_tree[index] && nodes[index].start <= start && end <= nodes[index].end;
}

static void compare_search(uintptr_t start, uintptr_t end)
{
    const struct range_node *found = range_tree_find(root, start, end);
    if (found)
        EXPECT(contains((size_t)(found - nodes), start, end));
    for (size_t i = 0; !found && i < NODES; i++)
        EXPECT(!contains(i, start, end));
}

/* Starts often coincide, and a few long ranges enclose many short ones. */
static void insert_or_remove(size_t index)
{
    struct range_node *node = &nodes[index];
    if (is_in_tree[index]) {
        range_tree_remove(&root, node);
    } else {
        node->start = 1 + random_below(&random_state, ADDRESSES / 8) * 8;
        node->end =
            node->start + random_below(&random_state, random_below(&random_state, 20) == 0 ? ADDRESSES / 4 : 20);
        range_tree_insert(&root, node);
    }
    is_in_tree[index] = !is_in_tree[index];
}

static void compare_with_brute_force(struct side *side)
{
    (void)side;
    for (unsigned step = 0; step < rounds(5000); step++) {
        const size_t index = random_below(&random_state, NODES);
        const uintptr_t start = random_below(&random_state, ADDRESSES);
        insert_or_remove(index);
        compare_search(start, start + random_below(&random_state, 40));
        compare_search(nodes[index].start, nodes[index].end);
        compare_search(nodes[index].start - 1, nodes[index].end);
        compare_search(nodes[index].start, nodes[index].end + 1);
    }
    for (size_t i = 0; i < NODES; i++)
        if (is_in_tree[i])
            insert_or_remove(i);
    EXPECT(!root);
}

static size_t depth_of(const struct range_node *node)
{
    if (!node)
        return 0;
    size_t left = depth_of(node->left), right = depth_of(node->right);
    return 1 + (left > right ? left : right);
}

/* Allocators return addresses in order, which would make a plain search tree a list. */
static void insert_in_order(struct side *side)
{
    (void)side;
    static struct range_node ordered[4096];
    for (size_t i = 0; i < COUNT_OF(ordered); i++) {
        ordered[i] = (struct range_node){.start = i, .end = i + 1};
        range_tree_insert(&root, &ordered[i]);
    }
    EXPECT_BELOW(64, depth_of(root));
}

const struct test_case range_search_cases[] = {
    {"range_tree_matches_brute_force", "A search among overlapping ranges finds one that fits, if there is any.",
     compare_with_brute_force, NULL, FIRST_ONLY},
    {"range_tree_stays_shallow", "Ranges that are inserted in order leave the tree balanced.", insert_in_order, NULL,
     FIRST_ONLY},
    {0},
};
