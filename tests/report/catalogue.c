/* The configurations and cases of the `report` program. The counts on each path are tested by framework/verify. */
#include "verify/harness.h"

struct configuration configurations[] = {
    {.name = "smcuda:mapped",
     .settings = {"btl=smcuda"},
     .memory = &library_memory,
     .transport = "smcuda",
     .path = "smcuda:mapped"},
    {0},
};

extern const struct test_case status_cases[], text_cases[], overdue_cases[], cost_cases[], instruction_cases[];

const struct test_case *const case_tables[] = {status_cases, text_cases,        overdue_cases,
                                               cost_cases,   instruction_cases, NULL};
