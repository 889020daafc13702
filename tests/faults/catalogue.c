/* The configurations and cases of the `faults` program: fault injection, limits and scale, on each btl. */
#include "verify/harness.h"

extern const struct test_case injection_cases[], socket_cases[], limit_cases[], heap_cases[], name_cases[],
    scale_cases[];
static const struct test_case *const only_for_tcp[] = {socket_cases, NULL};

struct configuration configurations[] = {
    {.name = "smcuda",
     .settings = {"btl=smcuda"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .skipped_tables = only_for_tcp},
#ifdef WITH_TCP
    {.name = "tcp", .settings = {"btl=tcp"}, .memory = &malloc_memory, .transport = "tcp"},
#endif
#ifdef WITH_UCX
    {.name = "ucx",
     .settings = {"btl=ucx"},
     .memory = &malloc_memory,
     .transport = "ucx",
     .skipped_tables = only_for_tcp},
#endif
    {0},
};

const struct test_case *const case_tables[] = {injection_cases, socket_cases, limit_cases, heap_cases,
                                               name_cases,      scale_cases,  NULL};
