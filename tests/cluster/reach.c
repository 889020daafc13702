/* The configuration and the cases of the `reach` program, which tests how one machine gets through to another. */
#include "cluster.h"

struct configuration configurations[] = {
    {.name = "reach", .memory = &malloc_memory, .transport = "tcp", .path = "tcp:messages"},
    {0},
};

extern const struct test_case topology_cases[], recipe_cases[], listening_cases[];
const struct test_case *const case_tables[] = {topology_cases, recipe_cases, listening_cases, NULL};
