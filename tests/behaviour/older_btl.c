/*
 * Ranges, batches and signals on a btl that has `mapped` and `transfer`, but not the optional `transfer_ranges` and
 * `wake_peer`, as a direct btl of release 0.1 would. It is the built smcuda plugin, with its table cut short.
 */
#include "real_smcuda.h"
#include "verify/harness.h"

#include <mcax/btl.h>

struct configuration configurations[] = {
    {.name = "mapped",
     .settings = {"btl=smcuda"},
     .memory = &library_memory,
     .transport = "smcuda",
     .path = "smcuda:mapped"},
    {.name = "cma",
     .settings = {"btl=smcuda"},
     .memory = &malloc_memory,
     .transport = "smcuda",
     .path = "smcuda:cma",
     .path_without_cma = "smcuda:copy"},
#ifdef WITH_GPU
    {.name = "cuda_ipc",
     .settings = {"btl=smcuda"},
     .memory = &gpu_memory,
     .transport = "smcuda",
     .path = "smcuda:cuda_ipc"},
#endif
    {0},
};

extern const struct test_case ranges_cases[], batch_cases[], batch_property_cases[], signal_cases[];
const struct test_case *const case_tables[] = {ranges_cases, batch_cases, batch_property_cases, signal_cases, NULL};

/* These lie past the table's `size`, so a core that calls one has read beyond the end of an older plugin's table. */
static mcax_status_t absent_transfer_ranges(void *endpoint, const mcax_btl_attachment_t *const *attachments,
                                            mcax_transfer_t *transfer)
{
    (void)endpoint, (void)attachments, (void)transfer;
    fail_at(PLACE_AT(__LINE__), "the core called an operation that the btl lacks");
}

static void absent_wake_peer(void *endpoint)
{
    (void)endpoint;
    fail_at(PLACE_AT(__LINE__), "the core called an operation that the btl lacks");
}

/* Runs in every process of a case. A component that the program adds outranks a plugin of the same name. */
__attribute__((constructor)) static void add_older_smcuda(void)
{
    static mcax_btl_ops_t ops;
    static mcax_component_t component;
    const mcax_component_t *real = load_smcuda();

    ops = *(const mcax_btl_ops_t *)real->ops;
    ops.size = offsetof(mcax_btl_ops_t, transfer_ranges);
    ops.transfer_ranges = absent_transfer_ranges;
    ops.wake_peer = absent_wake_peer;
    component = *real;
    component.ops = &ops;
    OK(mcax_add_component(&component));
}
