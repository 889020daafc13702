/* The configurations and cases of the `faults` program: fault injection, limits and scale, on each btl. */
#include "verify/harness.h"

struct configuration configurations[] = {
    {.name = "smcuda", .settings = {"btl=smcuda"}, .memory = &malloc_memory, .transport = "smcuda"},
#ifdef WITH_UCX
    {.name = "ucx", .settings = {"btl=ucx"}, .memory = &malloc_memory, .transport = "ucx"},
#endif
    {0},
};

extern const struct test_case injection_cases[], limit_cases[], name_cases[], scale_cases[];
const struct test_case *const case_tables[] = {injection_cases, limit_cases, name_cases, scale_cases, NULL};
