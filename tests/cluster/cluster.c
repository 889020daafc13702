/* The configurations and cases of the `cluster` program. */
#include "cluster.h"

struct configuration configurations[] = {
    {.name = "cluster", .memory = &malloc_memory, .transport = "ucx", .path = "ucx:messages"},
    {0},
};

extern const struct test_case link_cases[], fault_cases[], pool_cases[];
const struct test_case *const case_tables[] = {link_cases, fault_cases, pool_cases, NULL};
