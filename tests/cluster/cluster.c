/* The configurations and cases of the `cluster` program. */
#include "cluster.h"

extern const struct test_case link_cases[], fault_cases[], chaos_cases[], tcp_chaos_cases[], multipath_cases[],
    pool_cases[], ucx_fault_cases[];
const struct test_case *const case_tables[] = {link_cases,      fault_cases, chaos_cases,     tcp_chaos_cases,
                                               multipath_cases, pool_cases,  ucx_fault_cases, NULL};

/* The first has the default parameters. */
struct configuration configurations[] = {
    {.name = "tcp",
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages",
     .skipped_tables = (const struct test_case *const[]){pool_cases, ucx_fault_cases, NULL}},
#ifdef WITH_UCX
    {.name = "ucx",
     .settings = {"btl=^tcp"},
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:messages",
     .skipped_tables = (const struct test_case *const[]){tcp_chaos_cases, multipath_cases, NULL}},
#endif
    {0},
};
