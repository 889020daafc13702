/* The configurations and cases of the `kinds` program. */
#include "verify/harness.h"

extern const struct test_case rights_cases[], file_cases[], recall_cases[], fallback_cases[], cost_cases[];

static const struct test_case *const not_on_cma[] = {recall_cases, NULL};
static const struct test_case *const only_on_cma_or_tcp[] = {fallback_cases, recall_cases, NULL};

struct configuration configurations[] = {
    {.name = "smcuda:cma",
     .settings = {"btl=smcuda"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:cma",
     .path_without_cma = "smcuda:copy",
     .skipped_tables = not_on_cma},
    {.name = "smcuda:copy",
     .settings = {"btl=smcuda", "btl_smcuda_use_cma=false"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:copy",
     .skipped_tables = only_on_cma_or_tcp},
    {.name = "self",
     .memory = &malloc_memory,
     .transport = "self",
     .path = "self:mapped",
     .is_self = true,
     .skipped_tables = only_on_cma_or_tcp},
#ifdef WITH_TCP
    {.name = "tcp:messages",
     .settings = {"btl=tcp"},
     .memory = &malloc_memory,
     .transport = "tcp",
     .path = "tcp:messages",
     .skipped_tables = (const struct test_case *const[]){fallback_cases, NULL}},
#endif
#ifdef WITH_UCX
    {.name = "ucx:messages",
     .settings = {"btl=ucx"},
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:messages",
     .skipped_tables = only_on_cma_or_tcp},
    /* UCX's emulation registers memory without pinning it, and then copies it in the owner, so a file can fault. */
    {.name = "ucx:rma",
     .settings = {"btl=ucx", "btl_ucx_rma=native"},
     .variable = "UCX_TLS=tcp",
     .memory = &malloc_memory,
     .transport = "ucx",
     .path = "ucx:rma",
     .skipped_tables = (const struct test_case *const[]){file_cases, fallback_cases, recall_cases, cost_cases, NULL}},
#endif
    {0},
};

const struct test_case *const case_tables[] = {rights_cases,   file_cases, recall_cases,
                                               fallback_cases, cost_cases, NULL};
