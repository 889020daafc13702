/* The ucx btl's component descriptor: its parameters, counters and table of operations. */
#include "rma.h"
#include "ucx.h"

#include <stdlib.h>

enum { PRIORITY_WITH_RDMA = 50, PRIORITY_WITHOUT_RDMA = 30 };

static const mcax_param_t params[] = {
    {MCAX_CHOICE_PARAM(struct config, rma), .default_text = "auto", .choices = "auto,native,messages", .level = 3,
     .help = "How puts and gets travel. `native` uses UCX's RMA operations. `messages` uses active messages, each of "
             "which the target checks. `auto` chooses `native` only on RDMA hardware, because over TCP an initiator's "
             "death can abort the target inside UCX."},
    {MCAX_INT_PARAM(struct config, max_workers), .default_text = "16", .min = 1, .level = 4,
     .help = "The most UCX workers for puts and gets in a context, for each network that it uses. Each thread gets its "
             "own up to this limit; further threads share them."},
    {MCAX_SIZE_PARAM(struct config, pack_limit), .default_text = "512", .max = BOUNCE_BUFFER_SIZE, .level = 6,
     .help = "On `ucx:rma`, pages up to this size are packed: into one RDMA operation where they are adjacent in the "
             "target, and into messages where 256 or more are not. 0 turns that off."},
    {MCAX_SIZE_PARAM(struct config, eager_limit), .default_text = "256k", .max = 1 << 24, .level = 4,
     .help =
         "Messages up to this size are sent eagerly, without waiting for the receiver. Larger ones use a rendezvous."},
    {MCAX_SIZE_PARAM(struct config, piece_size), .default_text = "511k", .min = MCAX_BTL_MIN_SEND_SIZE,
     .max = MAX_PIECE_SIZE, .level = 6,
     .help = "The most data in one UCX active message. Over TCP, choose a little less than a multiple of 64 KiB, to "
             "leave room for the headers."},
    {MCAX_BOOL_PARAM(struct config, check_memlock), .default_text = "true", .level = 6,
     .help = "Use RDMA only if `ulimit -l` has room for the buffers that a UCX worker is expected to pin. Turn it off "
             "if you have made UCX's queues shorter."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {
    [COUNT_WORKERS] = {"workers", "UCX workers that exist now, including the one or two for packets."},
    [COUNT_WORKERS_MADE] = {"workers_made", "UCX workers created so far."},
    [COUNT_EPS] = {"endpoints",
                   "UCX endpoints (ucp_ep) that are open now. A worker has one for each peer that it has sent to."},
    [COUNT_EPS_MADE] = {"endpoints_made", "UCX endpoints created so far."},
    [COUNT_RECORDS] = {"records", "Memory records that exist now. A thread's worker has one, with an rkey, for each "
                                  "remote that it has accessed by ucx:rma."},
    [COUNT_RECORDS_MADE] = {"records_made", "Memory records created so far."},
    [COUNT_RKEYS] = {"rkeys", "Unpacked UCX remote keys (rkeys) that exist now."},
    [COUNT_RKEYS_MADE] = {"rkeys_made", "UCX remote keys unpacked so far."},
    [COUNT_IDLE_WORKERS] = {"idle_workers", "UCX workers that are assigned to no thread now."},
    [COUNT_REORDERED] = {"reordered",
                         "Packets that arrived out of order, and were buffered until the earlier ones came."},
    [COUNT_RMA_BYTES] = {"rma_bytes", "Bytes of the puts and gets that this process has posted to UCX."},
    [COUNT_RMA_OPS] = {"rma_operations", "Puts and gets that this process has posted to UCX."},
    [COUNT_BOUNCED_BYTES] = {"bounced_bytes", "Bytes of those puts and gets that were copied through a bounce buffer."},
    [COUNT_PACKET_BYTES] = {"packet_bytes", "Bytes of data that this process has sent in UCX active messages."},
    [COUNT_TIMED_POLLS] = {"timed_polls", "Sleeps that a timer limited, because the RDMA adapter raises no events."},
};

/*
 * A machine that has RDMA and cannot use it deserves a warning even if this btl was not named. Its peers then never try
 * the btl, so there is no later chance.
 */
static void warn_of_lost_rdma(const mcax_instance_t *instance)
{
    if (!mcax_is_named(instance)) /* otherwise mcax_open fails with the same words */
        mcax_log(
            instance, MCAX_LOG_WARNING,
            "other machines will be reached by the btl tcp and not by RDMA, because %s. To do without ucx and this "
            "warning, set btl=^ucx",
            mcax_last_error());
}

static mcax_status_t check_can_run(struct module *module)
{
    const mcax_instance_t *instance = module->instance;
    const struct user_lists *lists = &module->file_lists;
    mcax_status_t status = check_user_lists(lists);
    if (status == MCAX_OK || !mcax_is_named(instance)) /* otherwise mcax_open fails with the same words */
        module->has_warned_of_word = warn_of_unknown_word(instance, lists);
    if (status != MCAX_OK || check_room_to_pin(module->config, count_verbs_resources(lists)) == MCAX_OK)
        return status;
    warn_of_lost_rdma(instance);
    return mcax_fail(MCAX_UNSUPPORTED, "%s", mcax_last_error());
}

static void ucx_close(void *opaque)
{
    struct module *module = opaque;
    module_stop(module);
    workers_close(module);
    log_sink_remove(&module->log_sink);
    free(module);
}

/*
 * UCX is normally loaded when the first peer needs it. If the user has asked for this btl by name, it is loaded here,
 * so that a broken installation or setting fails mcax_open.
 */
static mcax_status_t ucx_open(mcax_instance_t *instance, const void *config, void **opened)
{
    mcax_status_t status = library_probe();
    if (status != MCAX_OK && count_verbs_resources(&(struct user_lists){0}) > 0)
        warn_of_lost_rdma(instance);
    if (status != MCAX_OK)
        return status;
    struct module *module = malloc(sizeof *module);
    if (!module)
        return mcax_fail_errno("cannot open the ucx btl");
    *module = (struct module){.epoll_fd = -1,
                              .wakeup.timer_fd = -1,
                              .is_loaded = mcax_is_named(instance),
                              .instance = instance,
                              .config = config,
                              .counters = mcax_counters(instance),
                              .log_sink.instance = instance};
    workers_open(module);
    if (module->is_loaded) {
        log_sink_add(&module->log_sink);
        status = load_ucx(instance, &module->file_lists);
    }
    if (status == MCAX_OK)
        status = check_can_run(module);
    if (status != MCAX_OK) {
        ucx_close(module);
        return status;
    }
    remark_on_rdma(instance, &module->file_lists);
    *opened = module;
    return MCAX_OK;
}

/*
 * The core adds the two sides' priorities. With the btl tcp at 45, ucx comes first only if both sides have RDMA
 * (100 against 90), and not if just one has (80).
 */
static mcax_status_t ucx_query(void *opaque, int *priority)
{
    struct module *module = opaque;
    module->expects_rdma = count_verbs_resources(&module->file_lists) > 0;
    *priority = module->expects_rdma ? PRIORITY_WITH_RDMA : PRIORITY_WITHOUT_RDMA;
    return MCAX_OK;
}

static const mcax_btl_ops_t ops = {
    .size = sizeof ops,
    .connect = ucx_connect,
    .disconnect = ucx_disconnect,
    .send = ucx_send,
    .progress = ucx_progress,
    .arm = ucx_arm,
    .blob = ucx_receive_blob,
    .reserve = ucx_reserve,
    .lend = ucx_send_zcopy,
    .tidy = ucx_trim_idle,
    .register_memory = ucx_register,
    .deregister_memory = ucx_deregister,
    .expose = ucx_pack_ticket,
    .attach = ucx_unpack,
    .detach = ucx_detach,
    .transfer = ucx_transfer,
    .transfer_ranges = ucx_transfer_ranges,
    .abandon = ucx_abort_transfers,
    .uses_network = true,
    .close_endpoint = ucx_close_endpoint,
    .drive = ucx_drive,
    .withdraw = ucx_withdraw,
};

MCAX_EXPORT const mcax_component_t mcax_btl_ucx_component = {
    MCAX_BTL_COMPONENT("ucx"),
    .version = PACKAGE_VERSION,
    .priority = PRIORITY_WITH_RDMA,
    .ops = &ops,
    .params = params,
    .config_size = sizeof(struct config),
    .counters = counters,
    .open = ucx_open,
    .query = ucx_query,
    .close = ucx_close,
};
