/* The cuda accelerator's descriptor: its parameters, counters and table of operations. */
#include "accelerator.h"

#include "vmm.h"

#include <stdlib.h>

static const mcax_param_t params[] = {
    {MCAX_CHOICE_PARAM(struct config, batch), .default_text = "auto", .choices = "auto,kernel,memcpy,loop", .level = 4,
     .help = "How a list of spans is copied: by a gather kernel, by cuMemcpyBatchAsync, or with one call for each "
             "span. If the chosen method is unavailable, the next of those is used."},
    {MCAX_INT_PARAM(struct config, batch_limit), .default_text = "2048", .min = 1, .level = 7,
     .help = "The most spans in one call of cuMemcpyBatchAsync."},
    {MCAX_INT_PARAM(struct config, kernel_blocks), .default_text = "128", .min = 1, .max = 65535, .level = 7,
     .help = "The most blocks, of 256 threads each, in a launch of the gather kernel. Fewer leave more of the GPU to "
             "the application's kernels."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {
    [COUNT_COPIES] = {"copies", "Spans that were copied with one driver call each."},
    [COUNT_BATCHES] = {"batches", "Calls of cuMemcpyBatchAsync."},
    [COUNT_LAUNCHES] = {"launches", "Launches of the gather kernel."},
    [COUNT_STRIDED_LAUNCHES] = {"strided_launches", "Those launches in which the kernel walked a batch's strides."},
};

static mcax_status_t open_module(mcax_instance_t *instance, const void *config, void **opened)
{
    struct module *module = malloc(sizeof *module);
    if (!module)
        return mcax_fail_errno("cannot allocate the cuda accelerator's module");
    *module = (struct module){.instance = instance,
                              .config = config,
                              .counters = mcax_counters(instance),
                              .mutex = PTHREAD_MUTEX_INITIALIZER};
    *opened = module;
    return MCAX_OK;
}

static mcax_status_t query_module(void *module, int *priority)
{
    (void)priority;
    return driver_load(&((struct module *)module)->cu);
}

static void close_module(void *module)
{
    queues_destroy(module);
    free(module);
}

static const mcax_accelerator_ops_t ops = {
    .size = sizeof ops,
    .classify = cuda_classify,
    .copy = cuda_copy,
    .mark = cuda_record_event,
    .poll = cuda_poll,
    .wait = cuda_wait,
    .discard = cuda_discard,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .share = cuda_export,
    .queue_for = cuda_queue_for,
    .device_of = cuda_device_of,
    .reach = cuda_reach,
    .allocate_shareable = cuda_allocate_shareable,
    .free_shareable = cuda_free_shareable,
    .open = cuda_import,
    .close = cuda_close_import,
    .allocate = cuda_allocate,
    .deallocate = cuda_deallocate,
    .mark_on = cuda_record_event_on,
    .find_mapping = cuda_find_mapping,
    .identify_mapping = cuda_identify_mapping,
    .export_mapping = cuda_export_mapping,
    .map_export = cuda_map_export,
    .allow_access = cuda_allow_access,
    .unmap = cuda_unmap,
    .submit = cuda_submit,
    .stream_of = cuda_stream_of,
    .follow = cuda_follow,
    .is_alive = cuda_is_alive,
};

MCAX_EXPORT const mcax_component_t mcax_accelerator_cuda_component = {
    MCAX_ACCELERATOR_COMPONENT("cuda"),
    .version = PACKAGE_VERSION,
    .priority = 50,
    .ops = &ops,
    .params = params,
    .config_size = sizeof(struct config),
    .counters = counters,
    .open = open_module,
    .query = query_module,
    .close = close_module,
};
