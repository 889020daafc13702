/*
 * Ranges, batches and signals on a btl that has `mapped` and `transfer`, but not the optional `transfer_ranges` and
 * `wake_peer`, as a direct btl of release 0.1 would. It is the built smcuda plugin, with its table cut short.
 * That cuts off `import_gpu` too, so GPU memory is opened here, in `attach`.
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

/* ---- GPU memory, by the accelerator's operations of release 0.1 ---- */

struct gpu_rkey {
    mcax_gpu_handle_t handle;
    mcax_gpu_uuid_t device;
    uint64_t offset;
};

/* An attachment's handle is one of these, or else smcuda's. `base` is NULL in a free one. */
static struct import {
    mcax_gpu_queue_t *queue;
    char *base;
} imports[4096];

static const mcax_component_t *real;
static const mcax_btl_ops_t *real_ops;
static const mcax_accelerator_ops_t *accelerator;
static void *accelerator_module;

static mcax_status_t open_module(mcax_instance_t *instance, const void *config, void **module)
{
    const mcax_module_t found = mcax_find_module(instance, "accelerator", NULL);
    accelerator = found.ops;
    accelerator_module = found.module;
    return real->open(instance, config, module);
}

static mcax_status_t expose(void *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                            void **exposure)
{
    if (!memory->gpu)
        return real_ops->expose(endpoint, memory, rkey, rkey_size, exposure);
    struct gpu_rkey packed = {.device = memory->gpu->device, .offset = (char *)memory->base - memory->gpu->base};
    OK(accelerator->share(accelerator_module, memory->gpu, &packed.handle));
    memcpy(rkey, &packed, *rkey_size = sizeof packed);
    return MCAX_OK;
}

static mcax_status_t attach(void *endpoint, const void *rkey, size_t rkey_size, size_t size,
                            mcax_btl_attachment_t *attachment)
{
    struct gpu_rkey packed;
    if (rkey_size != sizeof packed)
        return real_ops->attach(endpoint, rkey, rkey_size, size, attachment);
    memcpy(&packed, rkey, sizeof packed);
    struct import *import = imports;
    while (import->base)
        EXPECT(++import < imports + COUNT_OF(imports));
    OK(accelerator->queue_for(accelerator_module, &packed.device, &import->queue, &(mcax_gpu_uuid_t){0}));
    OK(accelerator->open(accelerator_module, import->queue, &packed.handle, &import->base));
    *attachment = (mcax_btl_attachment_t){import, import->base + packed.offset, "cuda_ipc", .gpu = import->queue};
    return MCAX_OK;
}

static void detach(void *endpoint, void *handle)
{
    if ((uintptr_t)handle - (uintptr_t)imports >= sizeof imports) {
        real_ops->detach(endpoint, handle);
        return;
    }
    struct import *import = handle;
    accelerator->close(accelerator_module, import->queue, import->base);
    import->base = NULL;
}

/* Runs in every process of a case. A component that the program adds outranks a plugin of the same name. */
__attribute__((constructor)) static void add_older_smcuda(void)
{
    static mcax_btl_ops_t ops;
    static mcax_component_t component;
    setenv("CUDA_DOUBLE_NO_STALLS", "0", 1); /* such a btl has to open GPU memory under the context's lock */
    real = load_smcuda();
    real_ops = real->ops;

    ops = *real_ops;
    ops.expose = expose;
    ops.attach = attach;
    ops.detach = detach;
    ops.size = offsetof(mcax_btl_ops_t, transfer_ranges);
    ops.transfer_ranges = absent_transfer_ranges;
    ops.wake_peer = absent_wake_peer;
    component = *real;
    component.ops = &ops;
    component.open = open_module;
    OK(mcax_add_component(&component));
}
