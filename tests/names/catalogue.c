/* The configuration and cases of the `names` program. */
#include "names.h"

struct configuration configurations[] = {
    {.name = "names", .variable = "MCAX_BTL=smcuda,tcp", .memory = &malloc_memory},
    {0},
};

extern const struct test_case naming_cases[], secret_file_cases[], protocol_cases[], resolving_cases[], route_cases[];
const struct test_case *const case_tables[] = {naming_cases,    secret_file_cases, protocol_cases,
                                               resolving_cases, route_cases,       NULL};
