/* The configurations and cases of the `tcp` program. */
#include "verify/harness.h"

struct configuration configurations[] = {
    {.name = "tcp",
     .settings = {"btl=tcp", "btl_tcp_threads=1"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages"},
    {.name = "tcp:threads",
     .settings = {"btl=tcp", "btl_tcp_threads=4"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages"},
    {0},
};

extern const struct test_case gathering_cases[], stripe_cases[], zero_copy_cases[], recall_cases[], look_cases[],
    settings_cases[];

const struct test_case *const case_tables[] = {gathering_cases, stripe_cases, zero_copy_cases, recall_cases, look_cases,
                                               settings_cases,  NULL};
