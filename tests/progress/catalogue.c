/* The configurations and cases of the `progress` program. A FIRST_ONLY case tests smcuda, with memory from malloc. */
#include "verify/harness.h"

struct configuration configurations[] = {
    {.name = "smcuda:cma",
     .settings = {"btl=smcuda"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:cma",
     .path_without_cma = "smcuda:copy"},
    {.name = "smcuda:mapped",
     .settings = {"btl=smcuda"},
     .memory = &library_memory,
     .transport = "smcuda",
     .path = "smcuda:mapped"},
    {.name = "smcuda:copy",
     .settings = {"btl=smcuda", "btl_smcuda_use_cma=false"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:copy"},
#ifdef WITH_TCP
    {.name = "tcp:messages",
     .settings = {"btl=tcp"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages"},
#endif
#ifdef WITH_UCX
    {.name = "ucx:messages",
     .settings = {"btl=ucx"},
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:messages",
     .takes_turns = true},
    {.name = "ucx:rma",
     .settings = {"btl=ucx", "btl_ucx_rma=native"},
     .variable = "UCX_TLS=tcp",
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:rma",
     .takes_turns = true},
#endif
    {0},
};

extern const struct test_case backoff_cases[], linger_cases[], range_search_cases[], idle_cases[], lease_cases[],
    contention_cases[], path_cases[], send_buffer_cases[], tiny_span_cases[], lane_cases[];
const struct test_case *const case_tables[] = {
    backoff_cases, linger_cases,      range_search_cases, idle_cases, lease_cases, contention_cases,
    path_cases,    send_buffer_cases, tiny_span_cases,    lane_cases, NULL};
