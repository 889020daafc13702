/* smcuda's descriptor: its parameters, counters and table of operations, and the opening and closing of a module. */
#include "gpu_vmm.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

static const mcax_param_t params[] = {
    {MCAX_SIZE_PARAM(struct config, eager_limit), .default_text = "64k", .max = 1 << 24, .level = 4,
     .help = "Messages up to this size are sent eagerly, without waiting for the receiver."},
    {MCAX_SIZE_PARAM(struct config, piece_size), .default_text = "16k", .min = MCAX_BTL_MIN_SEND_SIZE,
     .max = MAX_PIECE_SIZE, .level = 6,
     .help = "The most data in one packet. A longer message is split, so that the sender's and the receiver's copies "
             "overlap."},
    {MCAX_SIZE_PARAM(struct config, direct_threshold), .default_text = "2m", .level = 5,
     .help = "Messages of this size and above are copied with CMA, unless their sender is waiting in mcax anyway. It "
             "does not "
             "apply to memory from mcax_alloc."},
    {MCAX_SIZE_PARAM(struct config, buffer_budget), .default_text = "32m", .level = 6,
     .help = "The shared send buffers of busy peers stop growing when their total size reaches this."},
    {MCAX_BOOL_PARAM(struct config, use_cma), .default_text = "true", .level = 3,
     .help = "Copy directly between processes with CMA (process_vm_readv), where the kernel allows it."},
    {MCAX_BOOL_PARAM(struct config, prefer_ring), .default_text = "true", .level = 5,
     .help = "Use the ring, and so the peer's CPU, for the transfers for which that is faster than CMA. Set it in the "
             "process that puts, gets or receives."},
    {MCAX_BOOL_PARAM(struct config, use_helper), .default_text = "true", .level = 5,
     .help =
         "Let a peer that is waiting in mcax anyway copy a share of a large transfer. Either side can turn it off."},
    {MCAX_BOOL_PARAM(struct config, tune_stores), .default_text = "true", .level = 6,
     .help = "Time the copies into the ring, and use non-temporal stores while those are much faster."},
    {MCAX_BOOL_PARAM(struct config, use_cuda_ipc), .default_text = "true", .level = 3,
     .help = "Copy GPU memory from device to device with CUDA IPC or the handles of cuMemCreate, where the memory "
             "allows it."},
    {MCAX_BOOL_PARAM(struct config, use_cuda_ipc_same_gpu), .default_text = "true", .level = 4,
     .help = "Use CUDA IPC also between two processes that use the same GPU."},
    {MCAX_SIZE_PARAM(struct config, vmm_idle_limit), .default_text = "16g", .level = 5,
     .help = "How much of one peer's memory from cuMemCreate may stay mapped for a second or two after its last use."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {
    [COUNT_WAKEUPS] = {"wakeups", "System calls made to wake a sleeping peer."},
    [COUNT_BARRIERS] = {"barriers", "Calls of membarrier, each of which interrupts every core that runs mcax."},
    [COUNT_MAPPED_BYTES] = {"mapped_bytes", "Bytes of large transfers that this process copied through a mapping."},
    [COUNT_CMA_BYTES] = {"cma_bytes", "Bytes that this process copied with CMA, for transfers that it started."},
    [COUNT_HELPED_BYTES] =
        {"helped_bytes", "Bytes that this process copied while it was waiting, for transfers that its peers started."},
    [COUNT_STALLED_HELPERS] = {"stalled_helpers",
                               "Transfers that went on without a peer that had stalled while it helped to copy."},
    [COUNT_MAPPINGS] = {"mappings", "Peers' mcax_alloc blocks that are mapped now."},
    [COUNT_BUFFER_BYTES] = {"buffer_bytes",
                            "The current total size of the shared buffers that this process sends through."},
    [COUNT_VMM_EXPORTS] = {"vmm_exports", "Handles from cuMemCreate that this process has sent to peers."},
    [COUNT_VMM_HITS] = {"vmm_hits", "Imports of a peer's memory from cuMemCreate that found it mapped already."},
    [COUNT_VMM_MISSES] = {"vmm_misses", "Imports of a peer's memory from cuMemCreate that had to ask for its handles."},
    [COUNT_VMM_MAPPINGS] = {"vmm_mappings", "Peers' handles from cuMemCreate that are mapped now."},
};

static void smcuda_close(void *opaque)
{
    struct module *module = opaque;
    if (module->doorbell) {
        mcax_btl_unmap_file(module->doorbell, sizeof *module->doorbell);
        close(module->doorbell_fd);
    }
    if (module->wake_fd >= 0)
        close(module->wake_fd);
    free((void *)module->endpoints);
    free(module);
}

static mcax_status_t smcuda_open(mcax_instance_t *instance, const void *config, void **opened)
{
    struct module *module = malloc(sizeof *module);
    if (!module)
        return mcax_fail_errno("cannot allocate smcuda's module");
    *module = (struct module){.instance = instance,
                              .config = config,
                              .counters = mcax_counters(instance),
                              .has_barrier = barrier_enable(),
                              .gpu = gpu_find(instance),
                              .wake_fd = MCAX_NEW_FD(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))};

    void *doorbell = NULL;
    mcax_status_t status =
        module->wake_fd < 0 || getentropy(&module->cookie, sizeof module->cookie) < 0
            ? mcax_fail_errno("cannot create smcuda's eventfd or random cookie")
            : shared_create("mcax-doorbell", sizeof *module->doorbell, &module->doorbell_fd, &doorbell);
    module->doorbell = doorbell;
    if (status == MCAX_OK)
        *opened = module;
    else
        smcuda_close(module);
    return status;
}

static const mcax_btl_ops_t ops = {
    .size = sizeof ops,
    .connect = smcuda_connect,
    .disconnect = smcuda_disconnect,
    .send = smcuda_send,
    .progress = smcuda_progress,
    .arm = smcuda_arm,
    .blob = smcuda_blob,
    .reserve = smcuda_reserve,
    .tidy = smcuda_trim_idle,
    .attend = smcuda_set_polling,
    .set_waiting = smcuda_set_waiting,
    .is_waking_peer = smcuda_is_waking_peer,
    .wake_peer = smcuda_wake_peer,
    .take = smcuda_recv_inline,
    .expose = smcuda_pack_rkey,
    .unexpose = smcuda_unexpose,
    .forget = smcuda_segment_freed,
    .attach = smcuda_unpack_rkey,
    .detach = smcuda_release_rkey,
    .import_gpu = smcuda_import_gpu,
    .cancel_import = smcuda_cancel_import,
    .evict = smcuda_evict,
    .transfer = smcuda_transfer,
    .transfer_ranges = smcuda_transfer_ranges,
    .abandon = smcuda_abort_transfers,
    .packet_method = "copy",
};

MCAX_EXPORT const mcax_component_t mcax_btl_smcuda_component = {
    MCAX_BTL_COMPONENT("smcuda"),
    .version = PACKAGE_VERSION,
    .priority = 80,
    .ops = &ops,
    .params = params,
    .config_size = sizeof(struct config),
    .counters = counters,
    .open = smcuda_open,
    .close = smcuda_close,
};
