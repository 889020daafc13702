/* The configuration and cases of the `log` program. */
#include "lines.h"

struct configuration configurations[] = {
    {.name = "log", .variable = "MCAX_BTL=smcuda,tcp", .memory = &malloc_memory},
    {0},
};

extern const struct test_case callback_cases[], naming_cases[], fallback_cases[];
const struct test_case *const case_tables[] = {callback_cases, naming_cases, fallback_cases, NULL};
