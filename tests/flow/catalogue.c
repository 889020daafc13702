/* The configurations and cases of the `flow` program. CMA is off, so that all data competes for the same connection. */
#include "verify/harness.h"

struct configuration configurations[] = {
    {.name = "smcuda",
     .settings = {"btl=smcuda", "btl_smcuda_use_cma=false"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:copy"},
#ifdef WITH_TCP
    {.name = "tcp",
     .settings = {"btl=tcp"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages",
     .takes_turns = true},
    {.name = "tcp:threads",
     .settings = {"btl=tcp", "btl_tcp_threads=4"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages",
     .takes_turns = true},
#endif
#ifdef WITH_UCX
    {.name = "ucx", .settings = {"btl=ucx"}, .memory = &malloc_memory, .transport = "ucx", .path = "ucx:messages"},
#endif
    {0},
};

extern const struct test_case slow_consumer_cases[], credit_cases[], prefetch_cases[], pause_cases[], fan_in_cases[],
    fairness_cases[], get_window_cases[];

const struct test_case *const case_tables[] = {slow_consumer_cases, credit_cases,   prefetch_cases,   pause_cases,
                                               fan_in_cases,        fairness_cases, get_window_cases, NULL};
