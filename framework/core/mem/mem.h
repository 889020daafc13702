/*
 * Moving bytes, for messages and one-sided operations alike: the shared heap, zero-copy transfers, payloads in packets,
 * registrations and GPU memory. This header has the folder's part of the context and of a peer, and the paths that
 * bytes can take.
 */
#ifndef CORE_MEM_MEM_H
#define CORE_MEM_MEM_H

#include "core/mem/heap_space.h"
#include "core/peer/peer.h"
#include "core/util/range_tree.h"

/* The ways in which an operation can move its bytes. Each is a bit, so they form sets. */
enum path {
    /* The zero-copy paths, which zcopy.h runs. */
    PATH_BTL_TRANSFER = 1 << 0, /* the btl's `transfer`, such as CMA or RDMA */
    PATH_CPU_COPY = 1 << 1,     /* a task of the core's copies through the mapping */
    PATH_GPU_COPY = 1 << 2,     /* the accelerator copies through the mapping, since one end or both are on a GPU */
    PATH_GPU_RELAY = 1 << 6,    /* zcopy.h runs it too, but it has two copies, through a GPU buffer; see gpu_relay.h */

    PATH_PACKETS = 1 << 3,
    PATH_STAGED = 1 << 4,  /* in packets, with GPU memory copied through host buffers */
    PATH_REFUSED = 1 << 5, /* no path is allowed, so the operation fails */

    PATHS_ZCOPY = PATH_BTL_TRANSFER | PATH_CPU_COPY | PATH_GPU_COPY | PATH_GPU_RELAY,
};

/* This folder's part of the context. */
struct mem {
    /* gpu.c. The first two are constant, and may be read without the lock. */
    struct gpu {
        const mcax_accelerator_ops_t *ops; /* NULL if there is no accelerator; then every pointer is host memory */
        void *module;
        struct poller poller; /* active while there are watches */
        struct gpu_watch *watches;
        int64_t newest_watch_at, spin_until;
        struct timer timer;
        bool has_warned_of_staging;
        /* Of the latest GPU buffer that the application has passed, or NULL. It is set without the lock. */
        _Atomic(mcax_gpu_queue_t *) latest_queue;
    } gpu;

    /* gpu_channel.c */
    struct gpu_channels *channels;

    /* gpu_pin.c */
    struct gpu_pins {
        pthread_mutex_t tree_mutex; /* guards `mappings` */
        struct range_node *mappings;
        pthread_mutex_t pin_mutex; /* a job holds it while it pins. It guards `has_warned` */
        bool has_warned;
        /* A btl's pinned mappings that it has given up. The job has the second list, and the lock guards the first. */
        struct mcax_btl_mapping *to_unmap, *unmapping;
        mcax_job_t unmap_job;
    } pins;

    /* gpu_stream_wait.c */
    struct op *stream_waits; /* one for each unfinished mcax_after_stream */
    struct op *deferred_ops; /* those that wait for them, in the order of their start */

    /* gpu_chunk.c */
    struct chunks {
        struct chunk *spare; /* the latest to be used comes first */
        size_t spare_count;
        size_t copies;                  /* between chunk_start_copy and their end */
        struct chunk *unstarted, *slow; /* those of them that wait for `start`, and then for the job `starting` */
        struct chunk *in_job, *expired; /* NULL unless `starting` or `freeing` is under way, which then owns them */
        size_t expired_count;
        struct deferred start;
        mcax_job_t starting, freeing;
        struct timer timer;
    } chunks;

    /* gpu_staging_write.c */
    struct staging {
        struct staged_write *collecting; /* those that can take more bytes; at most one for each queue */
        struct staged_write *writes;     /* those under way */
        struct deferred start;
        char *error;
    } staging;

    /* gpu_relay*.c */
    struct {
        struct relay_buffer *unfreed;
        bool has_warned;
    } relay;

    /* host_kind.c. These are constant, and may be read without the lock. */
    struct host_kinds {
        struct private_fd file; /* /proc/self/maps if the kernel has PROCMAP_QUERY, and otherwise /proc/self/pagemap */
        bool can_query;
    } host_kinds;

    /* guard.c */
    bool has_warned_of_fallback;

    /* zcopy.c */
    struct transfer *spare_transfer;

    /* known_memory.c. Its own mutex guards this, and not the context's lock. */
    struct known_memory {
        pthread_mutex_t mutex;
        struct range_node *ranges;
    } known;

    struct registrations {
        /* registration.c */
        struct domain *domains;
        struct registration *fresh, *unused; /* for the next job that makes some, and the next that destroys some */
        struct deferred deregistration;
        bool has_warned_of_gpu, has_warned_of_shortage, has_warned_of_kind;

        /* registration_cache.c */
        struct range_node *ranges;     /* of regions */
        struct registrable *unindexed; /* those that have yet to enter that tree */
        struct gpu_registrable *gpu_allocations;
        struct timer gpu_timer;
    } registrations;

    /* heap.c */
    struct heap {
        struct heap_space space;
        uint64_t newest_id;
        void *segments; /* a tsearch tree */
    } heap;
};
DEFINE_PART(mem_of, struct mem, mcax_t, mem);

enum read_kind { READ_EAGER, READ_FOR_HOST, READ_FOR_GPU, READ_KINDS };

/* This folder's part of a peer. */
struct peer_mem {
    struct transfer *transfers; /* the zero-copy transfers that this process has under way with it */

    /* gpu_import.c */
    size_t imports, cancelled_imports; /* that are unfinished. Each of the second counts among the first too */
    struct close_fence *parked_fences; /* they wait for `cancelled_imports` to reach 0 */

    /* gpu_staging_read.c: our operations that send from GPU memory. */
    struct read_slots {
        size_t taken;
        struct op *waiting;        /* for a slot */
        struct op *awaiting_chunk; /* they have one, and their next bytes are still on the GPU */
    } slots[READ_KINDS];

    /* gpu_staging_window.c, in bytes. */
    uint64_t window_used; /* by our packets for its GPU memory */
    struct op *awaiting_window;
    uint64_t window_owed; /* of its packets for ours, that we have not returned yet */
    uint64_t staged;      /* that it has sent, and that are still in our chunks */

    /* gpu_relay*.c */
    struct {
        struct relay_buffer *buffers; /* ours, which it copies to and from */
        uint32_t served;              /* its requests that are not answered yet */
        struct declined_queue *declined;
        atomic_bool has_declined; /* whether that list has any, for readers without the lock */
    } relay;
};
DEFINE_PART(peer_mem, struct peer_mem, struct peer, mem);

void mem_init(mcax_t *mcax);
/* Call before the accelerator closes. */
void mem_destroy(mcax_t *mcax);

#endif
