/*
 * The context, as every folder of the core sees it: the lock, the settings, and room for each folder's own part. A part
 * is defined in its folder's header, with DEFINE_PART, so lower folders cannot reach into it.
 *
 * One lock covers the context, its parts and every object that they lead to, except where a comment says otherwise.
 */
#ifndef CORE_UTIL_CONTEXT_H
#define CORE_UTIL_CONTEXT_H

#include "core/util/biased_lock.h"
#include "link/locator.h"
#include "mca/mca.h"

/* The core's parameters. config.c has their defaults and meanings. */
struct config {
    int64_t peer_timeout, connect_timeout, spin_time, progress_lease, backlog_patience, warn_after;
    size_t max_callback_size, eager_budget, leftover_budget, relay_buffer_size;
    int max_operations, max_regions, link_port[2];
    bool require_direct, warn_unpinnable, alloc_huge_pages, adaptive_spin, link_multipath;
    bool alloc_pin, wait_on_gpu;
    const char *secret_file, *report_dir;
    const char *link_socket_dir, *link_interfaces, *link_advertise;
};

/* The core's counters. They only report: no decision reads them. */
enum counter {
    COUNT_PEERS,
    COUNT_PEERS_LOST,
    COUNT_LOOKUPS_ANSWERED,
    COUNT_LOOKUPS_DENIED,
    COUNT_REGIONS,
    COUNT_REMAPPED_REGIONS,
    COUNT_REMOTES,
    COUNT_DORMANT_REMOTES,
    COUNT_QUEUED_MESSAGES,
    COUNT_DROPPED_MESSAGES,
    COUNT_OFFERED_MESSAGES,
    COUNT_PREFETCHED_MESSAGES,
    COUNT_PAUSES,
    COUNT_QUEUED_GETS,
    COUNT_SLEEPS,
    COUNT_PROGRESS_WAKEUPS,
    COUNT_PACKET_BYTES,
    COUNT_DESCRIBED_BYTES,
    COUNT_ZERO_COPY_BYTES,
    COUNT_STAGED_BYTES,
    COUNT_STAGING_MEMORY,
    COUNT_GPU_PINNED_BYTES,
    COUNT_GPU_PAGEABLE_BYTES,
    COUNT_WAITS_ON_GPU,
    COUNT_WAITS_ON_CPU,
    COUNT_RELAYED_BYTES,
    COUNT_RELAY_BUFFERS,
    COUNT_REGISTRATIONS,
    COUNT_REGISTRATIONS_MADE,
    COUNT_REGISTERED_BYTES,
    COUNTERS
};

struct mcax {
    struct lock lock;
    bool is_closing; /* mcax_shutdown has been called */

    /* These are constant while the context is open, and may be read without the lock. */
    _Alignas(CACHE_LINE) uint64_t *counters;
    struct config config;
    struct mca *mca;
    mcax_instance_t *instance; /* the core's own, for the log and for finding components */
    struct address address;
    char *address_text;
    int port; /* the TCP port that links come to, or 0 */
    pid_t pid;
    char host_name[IDENTITY_HOST_SIZE]; /* terminated, but otherwise any bytes */
    int rank;                           /* in a launcher's job, or NO_RANK */
    struct locator_text host_port;

    /* The folders' parts, which start as zeroes. */
    _Alignas(CACHE_LINE) char progress[1536];
    _Alignas(CACHE_LINE) char mem[1024];
    _Alignas(CACHE_LINE) char msg[192];
    _Alignas(CACHE_LINE) char rma[512];
    _Alignas(CACHE_LINE) char report[320];
    _Alignas(CACHE_LINE) char peers[71 << 10];
};

/* Needs the lock. */
static inline void context_count(mcax_t *mcax, enum counter counter, int64_t change)
{
    mcax_count_locked(&mcax->counters[counter], change);
}

#endif
