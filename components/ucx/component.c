#include "ucx.h"

#include <stdlib.h>

static const mcax_param_t params[] = {
    {MCAX_CHOICE_PARAM(struct config, rma), .default_text = "auto", .choices = "auto,native,messages", .level = 3,
     .help =
         "How puts and gets travel: as UCX's own, or in messages that the owner checks. `auto` takes the first only on "
         "RDMA hardware; over TCP, a holder's death can abort the owner inside UCX."},
    {MCAX_INT_PARAM(struct config, max_workers), .default_text = "16", .min = 1, .level = 4,
     .help = "The most UCX workers. Threads past it share them."},
    {MCAX_SIZE_PARAM(struct config, eager_limit), .default_text = "256k", .max = 1 << 24, .level = 4,
     .help = "Messages up to this size are sent without waiting for the receiver."},
    {MCAX_SIZE_PARAM(struct config, piece_size), .default_text = "511k", .min = MCAX_BTL_MIN_SEND_SIZE,
     .max = LARGEST_PIECE, .level = 6,
     .help = "The most data in one active message. With its headers it should just fit a multiple of TCP's 64 KiB."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {
    [COUNT_WORKERS] = {"workers", "UCX workers that exist now."},
    [COUNT_WORKERS_MADE] = {"workers_made", "Those ever made."},
    [COUNT_ENDPOINTS] = {"endpoints",
                         "UCX endpoints that are open now: one for each worker and peer that it has sent to."},
    [COUNT_ENDPOINTS_MADE] = {"endpoints_made", "Those ever made."},
    [COUNT_RECORDS] = {"records",
                       "Memory records that exist now: one for each thread and remote that it has used by ucx:rma."},
    [COUNT_RECORDS_MADE] = {"records_made", "Those ever made."},
    [COUNT_RKEYS] = {"rkeys", "Remote keys that are unpacked now."},
    [COUNT_RKEYS_MADE] = {"rkeys_made", "Those ever unpacked."},
    [COUNT_IDLE_WORKERS] = {"idle_workers", "Workers that no thread has now."},
    [COUNT_REORDERED] = {"reordered", "Packets that arrived before an earlier one, and waited for it."},
};

static mcax_status_t ucx_open(mcax_instance_t *instance, const void *config, void **opened)
{
    mcax_status_t status = library_probe();
    if (status == MCAX_OK && mcax_is_named(instance))
        status = library_load();
    if (status != MCAX_OK)
        return status;
    struct module *module = malloc(sizeof *module);
    if (!module)
        return mcax_fail_errno("cannot open ucx");
    *module = (struct module){
        .instance = instance, .config = config, .counters = mcax_counters(instance), .log_reader.instance = instance};
    *opened = module;
    return MCAX_OK;
}

static void ucx_close(void *opaque)
{
    struct module *module = opaque;
    if (module->context)
        pool_stop(module);
    parcels_destroy(module);
    registry_destroy(&module->endpoints);
    registry_destroy(&module->remotes);
    free((void *)module->lanes.items);
    free(module);
}

static const mcax_btl_ops_t ops = {
    .size = sizeof ops,
    .connect = ucx_connect,
    .disconnect = ucx_disconnect,
    .send = ucx_send,
    .progress = ucx_progress,
    .arm = ucx_arm,
    .blob = ucx_blob,
    .reserve = ucx_reserve,
    .lend = ucx_lend,
    .tidy = ucx_tidy,
    .expose = ucx_expose,
    .unexpose = ucx_unexpose,
    .attach = ucx_attach,
    .detach = ucx_detach,
    .transfer = ucx_transfer,
    .abandon = ucx_abandon,
    .uses_network = true,
};

MCAX_EXPORT const mcax_component_t mcax_btl_ucx_component = {
    MCAX_BTL_COMPONENT("ucx"), .version = PACKAGE_VERSION,           .priority = 50,       .ops = &ops,
    .params = params,          .config_size = sizeof(struct config), .counters = counters, .open = ucx_open,
    .close = ucx_close,
};
