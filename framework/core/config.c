/* What the core declares to the component architecture: its frameworks, its parameters and its counters. */
#include "core/config.h"

#include "core/progress/op.h"
#include "core/util/table.h"

#include <mcax/launch.h>
#include <mcax/rcache.h>

static mcax_status_t check_btl_ops(const void *table)
{
    const mcax_btl_ops_t *ops = table;
    const char *missing = !ops->connect      ? "connect"
                          : !ops->disconnect ? "disconnect"
                          : !ops->send       ? "send"
                          : !ops->progress   ? "progress"
                          : !ops->arm        ? "arm"
                                             : NULL;
    return missing ? mcax_fail(MCAX_INVALID, "it lacks the required operation %s", missing) : MCAX_OK;
}

/* For a table that holds its size and then only function pointers, all of them required. */
static mcax_status_t check_all_present(const void *table, size_t size)
{
    for (size_t at = sizeof(void *); at < size; at += sizeof(void *)) {
        void (*operation)(void);
        memcpy(&operation, (const char *)table + at, sizeof operation);
        if (!operation)
            return mcax_fail(MCAX_INVALID, "it lacks operation number %zu, and all are required", at / sizeof(void *));
    }
    return MCAX_OK;
}

static mcax_status_t check_accelerator_ops(const void *table)
{
    return check_all_present(table, offsetof(mcax_accelerator_ops_t, deallocate) + sizeof(void *));
}

static mcax_status_t check_rcache_ops(const void *table)
{
    return check_all_present(table, offsetof(mcax_rcache_ops_t, trim) + sizeof(void *));
}

static mcax_status_t check_launch_ops(const void *table)
{
    return check_all_present(table, offsetof(mcax_launch_ops_t, look_up) + sizeof(void *));
}

static const struct mca_framework frameworks[] = {
    {.name = "accelerator",
     .abi = MCAX_ACCELERATOR_ABI,
     .ops_size = sizeof(mcax_accelerator_ops_t),
     .check_ops = check_accelerator_ops,
     .picks_one = true,
     .help = "The components that may handle GPU memory."},
    {.name = "rcache",
     .abi = MCAX_RCACHE_ABI,
     .ops_size = sizeof(mcax_rcache_ops_t),
     .check_ops = check_rcache_ops,
     .help = "The registration caches that may keep exported and imported GPU memory."},
    {.name = "btl",
     .abi = MCAX_BTL_ABI,
     .ops_size = sizeof(mcax_btl_ops_t),
     .built_in = "self",
     .check_ops = check_btl_ops,
     .help = "The transports that may be used: `a,b` for only those, `^a,b` for all but those."},
    {.name = "launch",
     .abi = MCAX_LAUNCH_ABI,
     .ops_size = sizeof(mcax_launch_ops_t),
     .check_ops = check_launch_ops,
     .picks_one = true,
     .help = "The components that may find peers through a launcher."},
    {0},
};

static const mcax_param_t params[] = {
    {MCAX_DURATION_PARAM(struct config, connect_timeout), .default_text = "30s", .min = MILLISECOND, .level = 2,
     .help = "How long connecting to a peer may take."},
    {MCAX_DURATION_PARAM(struct config, peer_timeout), .default_text = "30s", .min = MILLISECOND, .level = 2,
     .help = "How long a peer whose control link is TCP may stay silent, or its data may stall, before it is lost. A "
             "peer on a Unix socket is never timed out."},
    {MCAX_DURATION_PARAM(struct config, warn_after), .default_text = "60s", .max = SECOND * 3600 * 24 * 365, .level = 2,
     .help = "How long an operation or a revocation may stay unfinished before a warning names it, once. A receive or "
             "probe that waits for any peer is exempt. 0 turns the warnings off."},
    {MCAX_PATH_PARAM(struct config, report_dir), .default_text = "", .level = 3,
     .help = "A folder into which each context writes its report, with its counters, as JSON when it closes."},
    {MCAX_PATH_PARAM(struct config, secret_file), .default_text = "", .level = 2,
     .help = "A file with a secret of at least 16 bytes. Contexts that share the secret can reach each other as "
             "HOST:PORT, and named regions as HOST:PORT/NAME."},
    {MCAX_BOOL_PARAM(struct config, require_direct), .default_text = "false", .level = 3,
     .help = "Fail an operation on GPU memory instead of staging it, through host buffers or a relay buffer."},
    {MCAX_SIZE_PARAM(struct config, relay_buffer_size), .default_text = "32m", .max = 1 << 30, .level = 4,
     .help = "The GPU memory, for each peer and local GPU, through which GPU memory that cannot be imported is staged "
             "on one machine. It is allocated at the first use and freed when idle. With 0 on either side, such memory "
             "is staged through the host."},
    {MCAX_BOOL_PARAM(struct config, warn_unpinnable), .default_text = "true", .level = 6,
     .help = "Warn if host memory is of a kind that cannot be pinned for RDMA, as a read-only mapping is."},
    {MCAX_BOOL_PARAM(struct config, alloc_huge_pages), .default_text = "true", .level = 4,
     .help = "Back large mcax_alloc blocks with huge pages, which makes them resident at once."},
    {MCAX_BOOL_PARAM(struct config, alloc_pin), .default_text = "true", .level = 4,
     .help = "Pin a whole mcax_alloc block, this process's or a peer's, when a GPU first copies to or from it."},
    {MCAX_BOOL_PARAM(struct config, wait_on_gpu), .default_text = "true", .level = 4,
     .help = "Queue a direct GPU copy behind the stream of mcax_after_stream, on the GPU. It then starts sooner, but "
             "cannot be withdrawn while that stream runs."},
    {MCAX_SIZE_PARAM(struct config, max_callback_size), .default_text = "1m", .max = 1 << 30, .level = 4,
     .help = "The largest message whose bytes are handed to a callback. For a larger one the callback gets NULL, and "
             "the message waits for mcax_recv."},
    {MCAX_PATH_PARAM(struct config, link_socket_dir), .default_text = "", .level = 3,
     .help = "A folder for the control socket, for containers that share a volume but no network."},
    {MCAX_LIST_PARAM(struct config, link_interfaces), .default_text = "", .level = 2,
     .help = "The interfaces or subnets on which the control link listens, if a selected btl uses the network; `^` "
             "excludes."},
    {MCAX_RANGE_PARAM(struct config, link_port), .default_text = "0", .max = UINT16_MAX, .level = 3,
     .help = "The TCP port for control links and data, if a selected btl uses the network. Of a range such as "
             "7000-7007 the first free port is taken, and 0 takes any free one."},
    {MCAX_STRING_PARAM(struct config, link_advertise), .default_text = "", .level = 3,
     .help = "What addresses and keys tell peers to dial, instead of this machine's own IP addresses: HOST or "
             "HOST:PORT, where HOST is a name or an IP address. Several IP addresses may be listed."},
    {MCAX_BOOL_PARAM(struct config, link_multipath), .default_text = "false", .level = 3,
     .help = "Use MPTCP for the control link and the data sockets, so that the kernel can spread them over several "
             "interfaces and survive the loss of one. Both sides must set it."},
    {MCAX_SIZE_PARAM(struct config, eager_budget), .default_text = "4m", .level = 5,
     .help = "The memory that each peer may fill here with unexpected eager messages. Past it, the peer sends by "
             "rendezvous."},
    {MCAX_DURATION_PARAM(struct config, backlog_patience), .default_text = "10ms", .max = 3600 * SECOND, .level = 6,
     .help =
         "How long a sender stays paused after the application last received one of its messages. Senders are paused "
         "when the backlog that the application is working through exceeds eager_budget. 0 turns pausing off."},
    {MCAX_SIZE_PARAM(struct config, leftover_budget), .default_text = "64m", .level = 5,
     .help = "The memory that unreceived messages from lost peers may take. Past it they are dropped, a peer at a "
             "time, starting with the peer that died first."},
    {MCAX_INT_PARAM(struct config, max_regions), .default_text = "4194304", .min = 1, .max = TABLE_MAX_SLOTS,
     .level = 6,
     .help =
         "The most regions, and separately the most remotes, in one context. Past it a call gives MCAX_NO_RESOURCE."},
    {MCAX_INT_PARAM(struct config, max_operations), .default_text = "1048576", .min = 1, .max = MAX_OPERATIONS,
     .level = 6, .help = "The most unfinished operations in one context. Past it a call gives MCAX_NO_RESOURCE."},
    {MCAX_DURATION_PARAM(struct config, spin_time), .default_text = "200us", .level = 5,
     .help = "How long a waiting thread polls with no result before it sleeps."},
    {MCAX_BOOL_PARAM(struct config, adaptive_spin), .default_text = "true", .level = 6,
     .help = "Let a waiting thread yield or sleep sooner where its core is shared, and spin longer for a peer that it "
             "has woken; and let the progress thread poll between requests that come within spin_time of each other. "
             "If false, a waiting thread always spins for spin_time."},
    {MCAX_DURATION_PARAM(struct config, progress_lease), .default_text = "1ms", .min = MILLISECOND, .max = SECOND,
     .level = 8,
     .help = "The longest that the progress thread leaves the transports alone after a thread has waited in mcax."},
    {0},
};

static const mcax_counter_t counters[COUNTERS + 1] = {
    [COUNT_PEERS] = {"peers", "Peers that are connected now."},
    [COUNT_PEERS_LOST] = {"peers_lost", "Peers that have closed, disconnected or died."},
    [COUNT_LOOKUPS_ANSWERED] = {"lookups_answered", "Callers of HOST:PORT or HOST:PORT/NAME that proved the secret."},
    [COUNT_LOOKUPS_DENIED] = {"lookups_denied", "Such callers that had another secret, or found none set here."},
    [COUNT_REGIONS] = {"regions", "Regions that are registered now."},
    [COUNT_REMAPPED_REGIONS] = {"remapped_regions",
                                "Regions that were revoked because their GPU memory had been unmapped or replaced."},
    [COUNT_REMOTES] = {"remotes", "Remotes that are attached now."},
    [COUNT_DORMANT_REMOTES] = {"dormant_remotes", "Remotes that have been idle for so long that their owners can "
                                                  "deregister them without waiting for this process."},
    [COUNT_QUEUED_MESSAGES] =
        {"queued_messages", "Unexpected messages: those that have arrived and now wait for a receive or a callback."},
    [COUNT_DROPPED_MESSAGES] =
        {"dropped_messages",
         "Unreceived messages of lost peers that were dropped because leftover_budget was exceeded."},
    [COUNT_OFFERED_MESSAGES] = {"offered_messages", "Messages that were sent by rendezvous instead of eagerly."},
    [COUNT_PREFETCHED_MESSAGES] =
        {"prefetched_messages",
         "Messages that their senders lacked credit for, and that were fetched before their receives."},
    [COUNT_PAUSES] = {"pauses", "Times that a sender was asked to pause because of this context's backlog."},
    [COUNT_QUEUED_GETS] = {"queued_gets",
                           "Peers' requests for gets in packets that are now waiting for their answers."},
    [COUNT_SLEEPS] = {"sleeps", "Times that a waiting thread went to sleep."},
    [COUNT_PROGRESS_WAKEUPS] = {"progress_wakeups", "Times that the progress thread woke up and polled."},
    [COUNT_PACKET_BYTES] = {"packet_bytes", "Bytes of this context's puts, gets and rendezvous receives that went in "
                                            "packets. Eager messages are not counted."},
    [COUNT_ZERO_COPY_BYTES] = {"zero_copy_bytes", "Bytes of those that went directly, including any share that the "
                                                  "peer copied. Puts and gets of up to 64 KiB on "
                                                  "mapped memory are not counted."},
    [COUNT_DESCRIBED_BYTES] = {"described_bytes",
                               "Bytes of spans and strides that this context has sent to describe its batches."},
    [COUNT_STAGED_BYTES] = {"staged_bytes", "Bytes of GPU memory that this process has copied through host buffers."},
    [COUNT_GPU_PINNED_BYTES] = {"gpu_pinned_bytes", "Bytes of mcax_alloc blocks that are pinned for GPU copies now."},
    [COUNT_GPU_PAGEABLE_BYTES] = {"gpu_pageable_bytes", "Bytes that went directly between a GPU and host memory that "
                                                        "mcax has not pinned."},
    [COUNT_WAITS_ON_GPU] = {"waits_on_gpu", "Operations that were queued on the GPU behind an application's stream."},
    [COUNT_WAITS_ON_CPU] = {"waits_on_cpu", "Operations that were deferred until the CPU saw such a stream finish."},
    [COUNT_STAGING_MEMORY] = {"staging_memory", "Bytes that those host buffers take now, whether in use or idle."},
    [COUNT_RELAYED_BYTES] = {"relayed_bytes", "Bytes of this context's puts, gets and receives that were staged "
                                              "through a relay buffer on the GPU, and not through the host."},
    [COUNT_RELAY_BUFFERS] = {"relay_buffers", "Relay buffers that are allocated now."},
    [COUNT_REGISTRATIONS] = {"registrations", "Ranges of the application's memory that are registered for RDMA now."},
    [COUNT_REGISTRATIONS_MADE] = {"registrations_made", "Such registrations made so far."},
    [COUNT_REGISTERED_BYTES] = {"registered_bytes", "Bytes that the present registrations pin. Where two overlap, both "
                                                    "count, as they do for `ulimit -l`."},
};

mcax_status_t config_open(mcax_t *mcax, const char *const *settings, struct log_target log_target,
                          struct rejections *rejections)
{
    return mca_open(&(struct mca_plan){frameworks, params, &mcax->config, counters, log_target, rejections}, settings,
                    &mcax->mca);
}

mcax_status_t mcax_add_component(const mcax_component_t *component)
{
    return mca_add_component(frameworks, component);
}

mcax_status_t mcax_get_param(mcax_t *mcax, const char *name, const char **value)
{
    if (!mcax || !name || !value)
        return fail_null(!mcax ? "mcax" : !name ? "name" : "value");
    return mca_get_param(mcax->mca, name, value);
}

mcax_status_t mcax_get_counter(mcax_t *mcax, const char *name, uint64_t *value)
{
    if (!mcax || !name || !value)
        return fail_null(!mcax ? "mcax" : !name ? "name" : "value");
    return mca_get_counter(mcax->mca, name, value);
}

const mcax_component_info_t *mcax_component_info(mcax_t *mcax, size_t index)
{
    return mcax ? mca_component_info(mcax->mca, index) : NULL;
}

const mcax_param_info_t *mcax_param_info(mcax_t *mcax, size_t index)
{
    return mcax ? mca_param_info(mcax->mca, index) : NULL;
}

const mcax_counter_info_t *mcax_counter_info(mcax_t *mcax, size_t index)
{
    return mcax ? mca_counter_info(mcax->mca, index) : NULL;
}

const char *mcax_param_file(mcax_t *mcax, size_t index)
{
    return mcax ? mca_param_file(mcax->mca, index) : NULL;
}
