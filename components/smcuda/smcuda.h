/* The smcuda btl: shared memory between processes on one machine. The core's lock covers all but what tasks use. */
#ifndef SMCUDA_H
#define SMCUDA_H

#include "layout.h"

#include <mcax/rcache.h>
#include <sys/types.h>
#include <utlist.h>

#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* An order between two of our threads that passes through the peer is one that ThreadSanitizer has to be told of. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define ORDER_BEFORE_PEER(endpoint) __tsan_release(endpoint)
#define ORDER_AFTER_PEER(endpoint) __tsan_acquire(endpoint)
#else
#define ORDER_BEFORE_PEER(endpoint) ((void)0)
#define ORDER_AFTER_PEER(endpoint) ((void)0)
#endif

struct config {
    size_t eager_limit, piece_size, direct_threshold, buffer_budget;
    bool use_cma, use_cuda_ipc, use_cuda_ipc_same_gpu;
};

enum counter {
    COUNT_WAKEUPS,
    COUNT_MAPPED_BYTES,
    COUNT_CMA_BYTES,
    COUNT_HELPED_BYTES,
    COUNT_MAPPINGS,
    COUNT_BUFFER_BYTES,
    COUNTERS
};

enum { MAX_HOT = 16 };

/* How a sender fills the bulk buffer; see fill.c. */
struct fill {
    bool streams;
    unsigned packets, windows; /* in this window; in this manner */
    size_t bytes;
    uint64_t best, costs[2]; /* in picoseconds a byte: this window's least, and the last one's for each manner */
};

struct cache {
    const mcax_rcache_ops_t *ops; /* NULL where it is unused */
    void *module;
};

struct gpu {
    const mcax_accelerator_ops_t *accelerator; /* NULL where there is none */
    void *module;
    struct cache exports, imports;
};

struct module {
    struct doorbell *doorbell;
    struct endpoint *hot[MAX_HOT]; /* the rings that are polled */
    size_t hot_count;
    unsigned polls;
    uint64_t armings;
    struct endpoint *refused; /* those whose last send found no room */

    struct endpoint **endpoints; /* by doorbell bit */
    size_t capacity;

    mcax_instance_t *instance;
    const struct config *config;
    uint64_t *counters;
    int doorbell_fd, waker;
    bool has_barrier;
    uint64_t cookie;

    struct gpu gpu;
    _Alignas(16) char staged[MAX_PIECE_SIZE]; /* what smcuda_reserve gives where the ring itself will not do */
};

struct endpoint {
    struct module *module;
    mcax_btl_peer_t *peer;
    bool has_barrier; /* on both sides */

    struct mailbox *out; /* NULL until it is connected */
    uint32_t sent, known_consumed;
    uint32_t bulk_head, bulk_end; /* what lies between is known to be free */
    bool is_refused;
    struct endpoint *prev, *next;

    struct mailbox *in;
    uint32_t received, received_at_sweep, rings_while_cold;
    bool is_hot;
    uint32_t index;

    struct doorbell *their_doorbell;
    uint32_t their_index;
    int their_waker;
    pid_t pid;
    bool has_failed;

    struct segment *lent, *borrowed;

    _Atomic(struct move *) sharing; /* the transfer that has `out->job` */
    struct move *awaiting;          /* the same, once it only waits for the helper */
    bool is_abandoned;
    mcax_task_t help;
    bool is_helping, has_run_dry;

    struct fill fill;
    uint32_t bulk_size, sent_at_tidy;
    int64_t lap_began_ms;
    uint32_t bulk_starts[SLOTS]; /* `bulk_head` before each slot's packet */
};

/* ---- connect.c ---- */

/* A sealed file of that size, and its mapping. */
mcax_status_t shared_create(const char *name, size_t size, int *fd, void **base);
/* NULL with mcax_last_error set. No child inherits the mapping. */
void *shared_map(int fd, uint64_t offset, size_t size);
mcax_status_t send_blob(struct endpoint *endpoint, struct blob blob, int fd);

mcax_status_t smcuda_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                             mcax_btl_connection_t *connection);
void smcuda_disconnect(void *endpoint);
bool smcuda_tidy(void *endpoint);
void smcuda_blob(void *endpoint, const void *data, size_t size, int fd);

/* ---- ring.c ---- */

mcax_status_t smcuda_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                          size_t size);
void *smcuda_reserve(void *endpoint, unsigned lane, size_t size);
ptrdiff_t smcuda_take(void *endpoint, uint64_t first, uint64_t second, void *data, size_t capacity);
/* Delivers a fair part of what has arrived. */
void ring_drain(struct endpoint *endpoint);
void ring_forget_refusal(struct endpoint *endpoint);

static inline bool ring_has_packet(const struct endpoint *endpoint)
{
    const struct slot *slot = &endpoint->in->slots[endpoint->received % SLOTS];
    return atomic_load_explicit(&slot->sequence, memory_order_acquire) == endpoint->received + 1;
}

/* ---- bulk.c ---- */

/* Moves `bulk_head` and `bulk_end` as far apart as `known_consumed` allows. */
void bulk_find_room(struct endpoint *endpoint, uint32_t room);
void bulk_forget(struct endpoint *endpoint);
/* Returns whether it still takes memory. */
bool bulk_tidy(struct endpoint *endpoint);

/* ---- fill.c ---- */

/* Whether the next packet of that size may be assembled in the bulk buffer itself. */
bool fill_is_plain(const struct endpoint *endpoint, size_t size);
void fill(struct endpoint *endpoint, char *place, const void *data, size_t size);

/* ---- doorbell.c ---- */

bool barrier_enable(void);
/* Asks the peer for a visit, and wakes it if it sleeps for that much. A task may call this. */
void doorbell_ring(struct endpoint *endpoint, bool is_urgent);
void doorbell_forget(struct endpoint *endpoint);

bool smcuda_progress(void *module);
mcax_status_t smcuda_arm(void *module, mcax_btl_wake_t wake, int *fd);
void smcuda_attend(void *module, bool is_polling);

/* ---- memory.c ---- */

/* A handle for the core. */
struct attachment {
    uint64_t address; /* in the owner */
    char *mapped;     /* NULL for CMA */
    struct segment *segment;
    const mcax_rcache_entry_t *import; /* for GPU memory, and then the only field in use */
};

void segment_arrived(struct endpoint *endpoint, const struct blob *blob, int fd);
/* Maps the pages of a large block that is new to this process, many to a call. A task may call this. */
void segment_fault_in(struct segment *segment, const char *start, size_t size);
void segment_withdrawn(struct endpoint *endpoint, uint64_t id);
void segments_destroy(struct endpoint *endpoint);

mcax_status_t smcuda_expose(void *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                            void **exposure);
void smcuda_forget(void *module, const mcax_segment_t *segment);
mcax_status_t smcuda_attach(void *endpoint, const void *ticket, size_t ticket_size, size_t size,
                            mcax_btl_attachment_t *attachment);
void smcuda_detach(void *endpoint, void *handle);

/* ---- gpu.c ---- */

struct gpu gpu_find(const mcax_instance_t *instance);
mcax_status_t gpu_expose(struct endpoint *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size);
/* The attachment's `handle` is an empty struct attachment already. */
mcax_status_t gpu_attach(struct endpoint *endpoint, const struct gpu_ticket *ticket, size_t size,
                         mcax_btl_attachment_t *attachment);
void gpu_detach(struct endpoint *endpoint, const mcax_rcache_entry_t *import);
/* Returns whether idle imports are left. */
bool gpu_tidy(struct endpoint *endpoint);
void smcuda_evict(void *endpoint, uint64_t address, uint64_t size);

/* ---- cma.c: cross-memory attach. Tasks may call these, which return 0 or an errno ---- */

/* `spans` begins with the one at `begin.index`. */
struct chunk {
    const mcax_span_t *spans;
    struct mark begin, end;
};

static inline size_t chunk_span_count(const struct chunk *chunk)
{
    return chunk->end.index - chunk->begin.index + (chunk->end.offset > 0);
}

/* The part of its `i`th span that lies in the chunk. */
static inline mcax_span_t chunk_span(const struct chunk *chunk, size_t i)
{
    mcax_span_t span = chunk->spans[i];
    uint64_t from = i == 0 ? chunk->begin.offset : 0;
    uint64_t to = chunk->begin.index + i == chunk->end.index ? chunk->end.offset : span.size;
    return (mcax_span_t){span.local + from, span.remote + from, to - from};
}

/* A transfer's two ends, and which of them is in this process. */
struct route {
    uint64_t base, memory;
    bool is_put, is_owner;
};

static inline bool cma_works(const struct endpoint *endpoint)
{
    return atomic_load_explicit(&endpoint->in->can_cma, memory_order_relaxed);
}

int cma_read(struct endpoint *endpoint, void *data, uint64_t address, size_t size);
/* Adds the bytes moved to `counter`. */
int cma_move(struct endpoint *endpoint, const struct route *route, const struct chunk *chunk, enum counter counter);
/* What `error` means for a transfer. A refusal turns CMA off for this peer. */
mcax_status_t cma_verdict(struct endpoint *endpoint, int error);

/* ---- copy.c ---- */

/* Returns the bytes copied. A task may call this. */
uint64_t copy_chunk(const struct chunk *chunk, const mcax_transfer_t *transfer, char *mapped);

/* ---- transfer.c and help.c ---- */

/* Takes the job's next chunk, if there is one. */
bool job_claim(struct job *job, uint32_t *index);
bool job_is_open(struct job *job);

mcax_status_t smcuda_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer);
void smcuda_abandon(void *endpoint);
/* Both follow a ring of the doorbell. */
void transfer_check_helper(struct endpoint *endpoint);
void help_if_asked(struct endpoint *endpoint);

#endif
