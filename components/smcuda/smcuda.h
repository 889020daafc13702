/*
 * The smcuda btl: shared memory between processes on one machine, with CUDA IPC for GPU memory. This header holds each
 * process's private state; layout.h holds what the processes share.
 *
 * Packets go through a ring for each direction of each pair. Large transfers can go directly: through a mapping if
 * the memory is from mcax_alloc, and otherwise by CMA (cross-memory attach: process_vm_readv and process_vm_writev).
 * smcuda_pack_rkey and transfer.c leave to the ring the cases in which that is faster than CMA.
 *
 * The context's lock protects all private state, except the fields that a comment gives to a task.
 */
#ifndef SMCUDA_H
#define SMCUDA_H

#include "layout.h"

#include <mcax/rcache.h>
#include <sys/types.h>
#include <time.h>
#include <utlist.h>

#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

struct config {
    size_t eager_limit, piece_size, direct_threshold, buffer_budget, vmm_idle_limit;
    bool use_cma, use_cuda_ipc, use_cuda_ipc_same_gpu, prefer_ring, use_helper, tune_stores;
};

enum counter {
    COUNT_WAKEUPS,
    COUNT_BARRIERS,
    COUNT_MAPPED_BYTES,
    COUNT_CMA_BYTES,
    COUNT_HELPED_BYTES,
    COUNT_STALLED_HELPERS,
    COUNT_MAPPINGS,
    COUNT_BUFFER_BYTES,
    COUNT_VMM_EXPORTS,
    COUNT_VMM_HITS,
    COUNT_VMM_MISSES,
    COUNT_VMM_MAPPINGS,
    COUNTERS
};

/* The most rings in the polled set; see doorbell.c. */
enum { MAX_POLLED = 16 };

/* The state with which a sender chooses between plain and non-temporal copies; see bulk_copy.c. */
struct copy_tuner {
    bool is_non_temporal; /* the current mode */
    unsigned packets;     /* sent in the current window */
    unsigned windows;     /* ended since the mode last changed */
    size_t bytes;         /* sent in the current window */
    uint64_t best;        /* the current window's lowest cost, in picoseconds per byte; 0 before its first sample */
    uint64_t costs[2];    /* `best` of the latest window in each mode, indexed by `is_non_temporal` */
};

struct rcache {
    const mcax_rcache_ops_t *ops; /* NULL if this rcache is not selected */
    void *module;
};

struct gpu {
    const mcax_accelerator_ops_t *accelerator; /* NULL if no accelerator is selected */
    void *module;
    struct rcache exports, imports;
    size_t import_jobs; /* unfinished jobs that call `imports`. While there is one, nothing else may call it */
};

/* An endpoint's part in the cache of imports; see gpu_ipc.c. */
struct ipc_imports {
    struct ipc_owner *owners; /* NULL until the first import */
    struct ipc_sweep {
        mcax_ordered_job_t job;
        struct endpoint *endpoint;
        const struct ipc_owner *owners; /* the list as it was when the job was queued */
        uint64_t address, size;         /* of an eviction */
        bool is_any_left;               /* the result of a trim */
    } trim, last_eviction;
    bool may_have_idle, is_trimming;
};

struct module {
    struct doorbell *doorbell;           /* this module's own, which every peer maps */
    struct endpoint *polled[MAX_POLLED]; /* the polled set */
    size_t polled_count;
    unsigned polls;           /* calls of `progress`, to time the demotion of idle rings */
    uint64_t armings;         /* calls of `arm`, to tell one arming from the next */
    struct endpoint *blocked; /* the endpoints whose latest send found no room */
    int64_t barrier_at;       /* the time of the latest membarrier */
    struct endpoint *woken;   /* NULL, or the one whose peer this process has woken last, at `woken_at` */
    int64_t woken_at;
    bool has_woken_without_packet; /* that was by smcuda_wake_peer */

    struct endpoint **endpoints; /* indexed by the endpoint's bit in the doorbell; NULL for a free bit */
    size_t capacity;
    size_t bulk_bytes; /* the sum of the endpoints' `bulk_size`, which buffer_budget limits */

    mcax_instance_t *instance;
    const struct config *config;
    uint64_t *counters;
    int doorbell_fd;
    int wake_fd;                   /* the eventfd that `arm` returns, and that peers write */
    atomic_bool has_warned_of_cma; /* that the kernel has begun to refuse it */
    bool has_barrier;              /* this process has registered for membarrier */
    uint64_t cookie;               /* a random value that peers read with CMA, to test whether CMA works */
    bool has_warned_of_export, has_warned_of_import; /* of a segment, which failed */

    struct gpu gpu;
    /* Where a packet is assembled when that cannot be done in the bulk buffer itself. */
    _Alignas(16) char scratch[MAX_PIECE_SIZE];
};

/* The initiator's own record of its latest job; see job.c. */
struct posted_job {
    uint32_t next;          /* every chunk before this one is known to be claimed */
    uint32_t helper_claims; /* how many of those the helper has claimed */
    uint32_t helper_chunk;  /* the last of the helper's, which is the only one that it can have left undone */
    bool is_gate_closed;
};

struct endpoint {
    struct module *module;
    mcax_btl_peer_t *peer;
    bool has_barrier; /* both processes have membarrier, so the rings may join the polled set */

    /* Sending. The packet counts wrap around. */
    struct mailbox *out;           /* the peer's mailbox; NULL until the endpoint is connected */
    uint32_t sent, known_consumed; /* packets written, and the latest value read from `out->consumed` */
    uint32_t bulk_head, bulk_end;  /* the bulk buffer is known to be free between these two offsets */
    bool is_blocked;               /* it is in the module's `blocked` list, through `prev` and `next` */
    struct endpoint *prev, *next;

    /* Receiving. */
    struct mailbox *in;
    uint32_t received;
    uint32_t received_at_idle_check; /* `received` at the latest check for idle rings */
    uint32_t doorbell_visits;        /* times that the doorbell has led to packets since the arming `visits_arming` */
    uint64_t visits_arming;
    bool is_polled; /* a private copy of `in->is_polled` */
    uint32_t index; /* of this endpoint's bit in the module's doorbell */

    struct doorbell *peer_doorbell;
    uint32_t peer_index; /* of the bit that stands for this process in the peer's doorbell */
    int peer_wake_fd;
    pid_t pid;            /* the peer's; 0 if it is in another PID namespace */
    const char *name;     /* the peer's, for the log. The core owns it */
    bool is_this_process; /* the peer is another context of this process */
    bool has_failed;      /* a blob could not be handled, so later ones are ignored */
    mcax_btl_connection_t *connection;

    /* Hash tables of this process's segments that were sent to the peer, and of the peer's that are mapped here. */
    struct segment *exported, *imported;
    struct ipc_imports ipc;

    /* See gpu_vmm.h. */
    struct vmm_exposure *vmm_exposures; /* a hash table */
    bool is_answering_vmm;              /* a job is exporting mappings for the peer */
    struct vmm_holder *vmm_holder;      /* NULL until the first import */

    /* As the initiator of a transfer; see transfer.c and job.c. */
    atomic_bool is_job_taken; /* a transfer uses `job` and `out->job`; set by tasks, without the lock */
    struct posted_job job;
    struct chunked_transfer *awaiting_helper; /* that transfer, once its task has given up polling for the helper */
    bool is_aborted;                          /* the peer is lost, so the helper is no longer awaited */
    unsigned small_copies;                    /* small transfers by CMA while the peer slept in a wait */
    int64_t small_copies_since;

    /* As the helper of the peer's transfer; see helper.c. */
    mcax_task_t helper_task;
    bool is_helping;     /* `helper_task` is queued or running */
    bool found_no_chunk; /* set by the task's `run`, and read by its `finish` */

    /* The sender's view of the bulk buffer; see bulk.c. */
    struct copy_tuner tuner;
    uint32_t bulk_size;          /* of the part that is in use; 0 while the buffer has no memory */
    uint32_t sent_at_trim;       /* `sent` at the latest bulk_trim_idle */
    int64_t lap_began;           /* when `bulk_head` last reached the end of the part in use */
    unsigned fast_laps;          /* in a row, at the current size */
    uint32_t bulk_starts[SLOTS]; /* for each slot, `bulk_head` just before its packet was written */
};

/* In nanoseconds. */
static inline int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

enum { MICROSECOND = 1000, MILLISECOND = 1000000 };

/* ---- connect.c ---- */

/* Creates a sealed memfd of `size` bytes and maps it. The caller owns both. */
mcax_status_t shared_create(const char *name, size_t size, int *fd, void **base);
/* Maps part of a shared file; undo that with mcax_btl_unmap_file. Returns NULL with mcax_last_error set. */
void *shared_map(int fd, uint64_t offset, size_t size);
mcax_status_t send_blob(struct endpoint *endpoint, struct blob blob, int fd);

mcax_status_t smcuda_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                             mcax_btl_connection_t *connection);
void smcuda_disconnect(void *endpoint);
bool smcuda_trim_idle(void *endpoint);
void smcuda_blob(void *endpoint, const void *data, size_t size, int fd);

/* ---- ring.c ---- */

mcax_status_t smcuda_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                          size_t size);
void *smcuda_reserve(void *endpoint, unsigned lane, size_t size);
ptrdiff_t smcuda_recv_inline(void *endpoint, uint64_t first, uint64_t second, void *data, size_t capacity);
/* Delivers the packets that have arrived, up to a limit that leaves other peers their turn. */
void ring_drain(struct endpoint *endpoint);
/* Takes the endpoint off the module's `blocked` list, if it is there. */
void ring_clear_blocked(struct endpoint *endpoint);

static inline bool ring_has_packet(const struct endpoint *endpoint)
{
    const struct slot *slot = &endpoint->in->slots[endpoint->received % SLOTS];
    return atomic_load_explicit(&slot->sequence, memory_order_acquire) == endpoint->received + 1;
}

/* ---- bulk.c ---- */

/*
 * Recomputes the free range from `known_consumed`. If `room` bytes do not fit before the end of the buffer, it tries to
 * grow the buffer or to wrap around. The caller must check whether they fit afterwards.
 */
void bulk_find_room(struct endpoint *endpoint, uint32_t room);
/* Marks the buffer as unused, and takes its size off the buffer_bytes counter. */
void bulk_reset(struct endpoint *endpoint);
/* Frees the buffer's memory if nothing was sent since the previous call. Returns whether it still has memory. */
bool bulk_trim_idle(struct endpoint *endpoint);

/* ---- bulk_copy.c ---- */

/* Whether the next packet of this size will be copied with plain stores, and so may be assembled in place. */
bool bulk_copy_is_plain(const struct endpoint *endpoint, size_t size);
/* Copies a packet's data to `place` in the bulk buffer. `data` may be `place` itself. */
void bulk_copy(struct endpoint *endpoint, char *place, const void *data, size_t size);

/* ---- doorbell.c ---- */

/* Registers this process for membarrier. Returns whether the kernel allows that. */
bool barrier_enable(void);
/*
 * Sets this endpoint's bit in the peer's doorbell. It also wakes the peer if that is armed for all packets, or is armed
 * for urgent ones and `is_urgent` is set. Returns whether it did. A task may call this.
 */
bool doorbell_notify(struct endpoint *endpoint, bool is_urgent);
/* The same, for packets in the ring, whose answer this process may go on to wait for. It needs the lock. */
void doorbell_announce_packets(struct endpoint *endpoint, bool is_urgent);
/* Forgets an endpoint that is being destroyed. */
void doorbell_remove_endpoint(struct endpoint *endpoint);

bool smcuda_progress(void *module);
mcax_status_t smcuda_arm(void *module, mcax_btl_wake_t wake, int *fd);
void smcuda_set_polling(void *module, bool is_polling);
void smcuda_set_waiting(void *module, bool is_waiting);
bool smcuda_is_waking_peer(void *module);
void smcuda_wake_peer(void *endpoint);

/* ---- rkey.c ---- */

/* The handle that the `attach` operation gives to the core. */
struct unpacked_rkey {
    uint64_t address;        /* of the memory, in the target's address space */
    char *mapped;            /* its address in this process; NULL if it is reached by CMA */
    bool is_message;         /* the memory is the buffer of a rendezvous send */
    struct segment *segment; /* the imported segment that contains `mapped`; this holds a reference */
    struct vmm_import *vmm;  /* the run that contains it, if it is VMM memory; this holds a reference */
    bool is_gpu; /* it is GPU memory, which the core copies. Without `vmm`, it begins a struct of gpu_ipc.c's */
};

/* The target's memory in a transfer: one range for all spans, or a range for each. */
struct target_memory {
    const struct unpacked_rkey *rkey;                /* of the first span. The others are reached in the same way */
    const mcax_btl_attachment_t *const *attachments; /* one for each span; NULL if `rkey` serves all */
};

static inline const struct unpacked_rkey *rkey_of_span(const struct target_memory *target, size_t index)
{
    return target->attachments ? target->attachments[index]->handle : target->rkey;
}

/* Maps a segment that the peer has sent in a BLOB_SEGMENT. */
void segment_import(struct endpoint *endpoint, const struct blob *blob, int fd);
/*
 * Prefaults the pages of a large block that this process has not used yet, many in each system call, which is faster
 * than taking a fault for each page. A task may call this.
 */
void segment_fault_in(struct segment *segment, const char *start, size_t size);
/* Drops a segment that the peer has freed. It is unmapped once no unpacked rkey refers to it. */
void segment_drop_import(struct endpoint *endpoint, uint64_t id);
void segments_destroy(struct endpoint *endpoint);

mcax_status_t smcuda_pack_rkey(void *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                               void **exposure);
void smcuda_segment_freed(void *module, const mcax_segment_t *segment);
mcax_status_t smcuda_unpack_rkey(void *endpoint, const void *rkey, size_t rkey_size, size_t size,
                                 mcax_btl_attachment_t *attachment);
void smcuda_release_rkey(void *endpoint, void *handle);

/* ---- gpu.c ---- */

struct gpu gpu_find(const mcax_instance_t *instance);
mcax_status_t gpu_pack_rkey(struct endpoint *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                            void **exposure);
/*
 * Chooses the queue in which to import memory that is on the GPU `device`: one on the GPU of `wanted`, unless that is
 * NULL. Fails if both sides use one GPU, and either has turned IPC off for that case.
 */
mcax_status_t gpu_choose_queue(const struct module *module, const mcax_gpu_queue_t *wanted,
                               const mcax_gpu_uuid_t *device, bool allows_same_gpu, mcax_gpu_queue_t **queue);
mcax_status_t smcuda_import_gpu(void *endpoint, mcax_btl_import_t *import);
void gpu_release_rkey(struct endpoint *endpoint, struct unpacked_rkey *unpacked);
/* Closes the imports that were not used since the previous call. Returns whether to call it again. */
bool gpu_trim_idle(struct endpoint *endpoint);
void smcuda_evict(void *endpoint, uint64_t address, uint64_t size);

/* ---- gpu_ipc.c ---- */

/* Like `import_gpu`, for a checked rkey of another process's. */
mcax_status_t ipc_import(struct endpoint *endpoint, const struct gpu_rkey *rkey, mcax_gpu_queue_t *queue,
                         mcax_btl_import_t *request);
void ipc_release(struct endpoint *endpoint, struct unpacked_rkey *unpacked);
void ipc_trim_idle(struct endpoint *endpoint);
void ipc_evict(struct endpoint *endpoint, uint64_t address, uint64_t size);
/* After the last eviction has ended. */
void ipc_destroy(struct endpoint *endpoint);

/* ---- cma.c. Tasks may call these; those that copy return 0 or an errno value ---- */

/* A chunk: the part of a transfer between two positions. `spans` points at span number `begin.index`. */
struct chunk {
    const mcax_span_t *spans;
    struct span_position begin, end;
};

static inline size_t chunk_span_count(const struct chunk *chunk)
{
    return chunk->end.index - chunk->begin.index + (chunk->end.offset > 0);
}

/* The part of the chunk's `i`th span that lies within the chunk. */
static inline mcax_span_t chunk_span(const struct chunk *chunk, size_t i)
{
    mcax_span_t span = chunk->spans[i];
    uint64_t from = i == 0 ? chunk->begin.offset : 0;
    uint64_t to = chunk->begin.index + i == chunk->end.index ? chunk->end.offset : span.size;
    return (mcax_span_t){span.local + from, span.remote + from, to - from};
}

static inline bool cma_works(const struct endpoint *endpoint)
{
    return atomic_load_explicit(&endpoint->in->can_cma, memory_order_relaxed);
}

int cma_read(struct endpoint *endpoint, void *data, uint64_t address, size_t size);
/* These two copy one chunk with a single system call, in the initiator and in the helper, and count its bytes. */
int cma_copy_chunk(struct endpoint *endpoint, const struct chunk *chunk, const mcax_transfer_t *transfer,
                   const struct target_memory *target);
int cma_copy_job_chunk(struct endpoint *endpoint, const struct chunk *chunk);
/*
 * Turns 0 or an errno value from the functions above into a transfer's status. If the kernel has refused the call,
 * it also turns CMA off for this peer.
 */
mcax_status_t cma_status_from_errno(struct endpoint *endpoint, int error);

/* ---- mapped_copy.c ---- */

/* Copies one chunk through the mapping, and returns its size. A task may call this. */
uint64_t mapped_copy_chunk(const struct chunk *chunk, const mcax_transfer_t *transfer,
                           const struct target_memory *target);

/* ---- job.c. Both processes call the first two, and only the initiator the rest ---- */

/* Claims the job's next chunk for the caller. Returns false if none is left. */
bool job_claim(struct job *job, uint32_t *index);
/* Whether the job has a chunk that nobody has claimed. */
bool job_is_open(struct job *job);

enum job_outcome {
    JOB_PENDING,   /* the helper may still access the transfer's memory */
    JOB_DONE,      /* it has copied every chunk that it claimed */
    JOB_CHUNK_LEFT /* it has not copied `endpoint->job.helper_chunk`, and never will */
};

/* Takes the endpoint's one job for a transfer, until job_release. Returns false if it is in use. */
bool job_take(struct endpoint *endpoint);
void job_release(struct endpoint *endpoint);
/* Offers the chunks from `first` to just before `count`, and tells the target. */
void job_post(struct endpoint *endpoint, struct job_work work, uint32_t first, uint32_t count);
/* job_claim for the initiator, which also keeps track of the helper's claims. */
bool job_claim_own(struct endpoint *endpoint, uint32_t *index);
/* Withdraws the chunks that nobody has claimed, and returns the index of the first of them. Call it once. */
uint32_t job_close(struct endpoint *endpoint);
/* After job_close: job_check goes by the helper's report, and job_recall does without one where that is safe. */
enum job_outcome job_check(const struct endpoint *endpoint);
enum job_outcome job_recall(struct endpoint *endpoint);
/* Gives up `endpoint->out`, when the endpoint is destroyed. */
void job_unmap_mailbox(struct endpoint *endpoint);

/* ---- transfer.c and helper.c ---- */

mcax_status_t smcuda_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer);
mcax_status_t smcuda_transfer_ranges(void *endpoint, const mcax_btl_attachment_t *const *attachments,
                                     mcax_transfer_t *transfer);
void smcuda_abort_transfers(void *endpoint);
/*
 * These two run whenever the peer has set this endpoint's doorbell bit. The first goes on with a transfer that awaits
 * its helper, and the second starts the helper task if the peer has posted a job.
 */
void transfer_check_helper(struct endpoint *endpoint);
void helper_start_if_needed(struct endpoint *endpoint);

#endif
