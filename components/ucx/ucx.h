/*
 * The ucx btl: the types and functions that its files share.
 *
 * A pool is a UCX context with its workers (pool.c). UCX fixes its devices and address family when a context starts, so
 * peers on different networks get different pools (startup.c). Most processes have only one.
 *
 * Each pool has a published worker, whose address peers are given. It carries the packets (packet.h). Puts and gets go
 * on other workers: each thread, which the core identifies by a lane number, is assigned one. Such a worker has its own
 * ucp_ep to each peer that it accesses, and a lane has its own unpacked rkey for each remote. A lane is mcax's number
 * for a thread, and has nothing to do with UCX's lanes.
 *
 * In this folder, "endpoint" is the btl's state for one peer, as in mcax/btl.h, and "ep" is one ucp_ep. An endpoint has
 * one ep for its packets, and one for each worker that has accessed its peer's memory.
 *
 * The core holds the context's lock in every call, so any thread may progress any worker. UCX runs our callbacks only
 * inside our own calls to it, and so under that lock too.
 */
#ifndef UCX_H
#define UCX_H

#include "devices.h"
#include "gpu.h"
#include "library.h"
#include "packet.h"
#include "resources.h"

#include <mcax/btl.h>
#include <utlist.h>

/* The values of btl_ucx_rma, in the order of its `choices`. */
enum rma_choice { RMA_AUTO, RMA_NATIVE, RMA_MESSAGES };

struct config {
    int rma, max_workers;
    size_t eager_limit, piece_size;
};

/* Statistics only: no decision reads them. The public counters call an ep an endpoint, and an rkey entry a record. */
enum counter {
    COUNT_WORKERS,
    COUNT_WORKERS_MADE,
    COUNT_EPS,
    COUNT_EPS_MADE,
    COUNT_RKEY_ENTRIES,
    COUNT_RKEY_ENTRIES_MADE,
    COUNT_RKEYS,
    COUNT_RKEYS_MADE,
    COUNT_IDLE_WORKERS,
    COUNT_REORDERED,
    COUNT_RMA_BYTES,
    COUNT_PACKET_BYTES,
    COUNTERS
};

/* An array of pointers that grows to hold any index. An element that was never set reads as NULL. */
struct ptr_array {
    void **items;
    size_t capacity;
};

/* A ptr_array that assigns the indices itself, and reuses those of removed items. */
struct id_table {
    struct ptr_array array;
    size_t used;              /* indices below this have been handed out at some time */
    size_t free_count, *free; /* a stack of those that are vacant again */
};

struct worker {
    ucp_worker_h handle;
    unsigned lanes; /* lanes assigned to it; it is idle when there are none */
    size_t pending; /* unfinished requests on all of its eps */
    /*
     * How many more calls of ucx_progress will poll this worker even if it has no unfinished request. UCX can have work
     * that no request shows, such as the rest of a packet for which a socket had no room.
     */
    unsigned extra_polls;
    struct worker *next;
};

/* What this btl keeps for one sending thread. */
struct lane {
    struct worker *worker;
    struct ptr_array rkey_entries; /* struct rkey_entry, indexed by remote->index */
};

/* The btl's state in one mcax context. */
struct module {
    struct pool *pools;     /* each has a published worker */
    unsigned polls;         /* calls of ucx_progress */
    int epoll_fd;           /* holds every worker's event descriptor, for the core to sleep on. -1 until UCX starts */
    uint64_t newest_serial; /* for endpoint ids */
    bool expects_rdma;      /* the machine has an RDMA port, and no warning has yet said that UCX does not use it */

    mcax_instance_t *instance;
    const struct config *config;
    uint64_t *counters;
    struct log_sink log_sink;
};

/* A UCX context, its workers, and the peers that they serve. */
struct pool {
    struct pool_packets packets;
    struct worker *workers; /* for puts and gets */
    size_t worker_count;
    struct ptr_array lanes; /* struct lane, indexed by lane number */
    struct id_table endpoints, remotes;
    struct rma_request *active_rma; /* the active RMA requests of all endpoints */
    bool has_unreported_error;      /* some endpoint has failed, and the core has not been told */

    ucp_context_h context;
    struct gpu_support gpu;
    size_t peers_since_renewal; /* connects since the workers were created; see pool_admit_peer */
    struct network *network;    /* as it was when the UCX context started */
    char advice[288];           /* for the error message of a failed wire-up */

    struct module *module;
    const struct config *config; /* these two are the module's */
    uint64_t *counters;
    struct pool *next;
};

/* An ep: a ucp_ep from one of our workers to one peer's published worker. */
struct worker_ep {
    ucp_ep_h handle;           /* NULL once its close has begun */
    void *close_request;       /* UCX's request for that close, if it gave one; ucx_disconnect frees it */
    struct endpoint *endpoint; /* NULL after ucx_disconnect */
    struct worker *worker;
    size_t references; /* held by the endpoint and by rkey entries */
    size_t requests;   /* unfinished puts, gets and flushes */
    struct worker_ep *next;
};

/* The connection to one peer. */
struct endpoint {
    struct pool *pool;
    mcax_btl_peer_t *peer;
    mcax_btl_connection_t *connection;
    /*
     * Our id for this endpoint, and the peer's id for its own, which every packet that we send carries. The low 32 bits
     * are the index in pool->endpoints. The high 32 are a serial number, so that a late packet of an ended connection
     * cannot be taken for one of a new connection at the same index.
     */
    uint64_t id, their_id;
    void *their_address; /* of the peer's published worker; NULL until it arrives over the link */
    struct endpoint_packets packets;
    struct worker_ep *eps;   /* for puts and gets */
    ucs_status_t error;      /* the first error on any ep */
    bool is_reported;        /* the core knows of the failure, or is closing the endpoint itself */
    bool has_received_hello; /* the peer's CONTROL_HELLO has arrived */
    bool is_connected;       /* mcax_btl_connected has been called */
    bool uses_native_rma;    /* puts and gets use UCX's RMA: the path ucx:rma */
    int64_t close_deadline;  /* in milliseconds of CLOCK_MONOTONIC; 0 until the close of the eps has begun */
    unsigned trims_left;     /* how many more calls of ucx_trim_idle to ask for; see endpoint_watch_lanes */

    struct registration *registrations; /* our memory that this peer may access, hashed by range */
    struct rma_request *waiting_rma;    /* RMA requests that wait for MAX_ACTIVE_RMA to allow them */
    size_t active_rma_count;            /* how many in pool->active_rma are this endpoint's */
};

static inline void update_counter(const struct pool *pool, enum counter counter, int64_t change)
{
    mcax_count_locked(&pool->counters[counter], change);
}

/* Counts a new object in `counter` and in its _MADE counter, which must come next in the enum. */
static inline void count_created(const struct pool *pool, enum counter counter)
{
    update_counter(pool, counter, 1);
    update_counter(pool, counter + 1, 1);
}

static inline void ep_count_request(struct worker_ep *ep, int change)
{
    ep->requests += change;
    ep->worker->pending += change;
}

/* ---- ptr_array.c. The functions that return a bool fail only when out of memory ---- */

static inline void *ptr_array_get(const struct ptr_array *array, size_t index)
{
    return index < array->capacity ? array->items[index] : NULL;
}

bool ptr_array_set(struct ptr_array *array, size_t index, void *item);
bool id_table_add(struct id_table *table, void *item, size_t *index);
void id_table_remove(struct id_table *table, size_t index);
void id_table_destroy(struct id_table *table);

/* ---- startup.c ---- */

/* Finds or starts the pool for a new peer, and checks that the process has what UCX needs to connect to it. */
mcax_status_t pool_for_peer(struct module *module, const mcax_btl_peer_info_t *info, struct pool **pool);
void module_stop(struct module *module);

/* ---- pool.c ---- */

/* The value that a worker's `extra_polls` is reset to. */
enum { EXTRA_POLLS = 64 };
enum { DESCRIPTORS_TO_START = 20, DESCRIPTORS_PER_DEVICE = 3, DESCRIPTORS_TO_CONNECT = 3 };

static inline size_t descriptors_for_worker(const struct pool *pool)
{
    size_t devices = pool->network->count;
    return DESCRIPTORS_TO_START + (devices > 1 ? devices - 1 : 0) * DESCRIPTORS_PER_DEVICE;
}

static inline bool pool_has_peers(const struct pool *pool)
{
    return pool->packets.sender_job || pool->endpoints.used > pool->endpoints.free_count;
}

/* For a pool that has no peer. This also frees live threads' lanes. */
void destroy_workers(struct pool *pool);
mcax_status_t check_room_for_ep(void);
/* On failure, these two return NULL and set mcax_last_error. */
struct lane *lane_get_or_create(struct pool *pool, unsigned lane_number);
struct worker_ep *ep_get_or_create(struct endpoint *endpoint, struct worker *worker);
void ep_release(struct worker_ep *ep);
/*
 * Starts or continues a forced close of the endpoint's eps for puts and gets, which fails their unfinished requests.
 * Returns true once UCX has completed those requests.
 */
bool workers_close_eps(struct endpoint *endpoint);
/* For ucx_disconnect, after workers_close_eps. */
void workers_release_eps(struct endpoint *endpoint);
/* Frees the lane of each thread that has exited, with its rkey entries. Its worker stays in the pool. */
void retire_exited_lanes(struct pool *pool);
/* Polls the workers for puts and gets, and all of them if `is_sweep`. Returns whether any made progress. */
bool workers_progress(struct pool *pool, bool is_sweep);
/* Arms those workers. Returns false if any work turns up. */
bool workers_arm(struct pool *pool);

/* ---- progress.c ---- */

int64_t monotonic_ms(void);
bool ucx_progress(void *module);
mcax_status_t ucx_arm(void *module, mcax_btl_wake_t wake, int *fd);
/*
 * Starts or continues a forced close of all of the endpoint's eps, which fails their unfinished requests. One call
 * polls each ep's worker only a few times. Returns true once UCX has completed those requests, or CLOSE_MS after the
 * first call.
 */
bool ucx_close_endpoint(void *endpoint);

/* ---- connect.c ---- */

mcax_status_t ucx_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                          mcax_btl_connection_t *connection);
void ucx_disconnect(void *endpoint);
void ucx_receive_blob(void *endpoint, const void *data, size_t size, int fd);
/* Looks for the lanes of exited threads in each of the next few seconds. */
void endpoint_watch_lanes(struct endpoint *endpoint);
bool ucx_trim_idle(void *endpoint);
void endpoint_check_connected(struct endpoint *endpoint);
/*
 * Records the endpoint's first error. Accepts NULL, and is safe in UCX's callbacks. ucx_progress tells the core later,
 * in a call that has found no other work, so that packets which have already arrived are delivered first.
 */
void endpoint_set_error(struct endpoint *endpoint, ucs_status_t error);
void endpoints_report_errors(struct pool *pool);

/* ---- memory.c ---- */

/* The initiator's handle (mcax_btl_attachment_t.handle) for a range of the target's memory. */
struct remote {
    size_t index;      /* in pool->remotes, and in each lane's `rkey_entries` */
    size_t references; /* held by the core, and by each rkey entry */
    struct pool *pool;
    struct rkey_entry *rkey_entries;
    uint64_t address; /* of the range, in the target */
    char packed_rkey[];
};

/* One lane's unpacked rkey for one remote. UCX unpacks an rkey for one ucp_ep, so workers cannot share it. */
struct rkey_entry {
    ucp_rkey_h rkey; /* NULL until it has been unpacked */
    struct worker_ep *ep;
    struct remote *remote;
    struct lane *lane;
    size_t references;              /* held by the lane's table, and by each RMA request */
    struct rkey_entry *prev, *next; /* in remote->rkey_entries */
};

/* The returned entry has its rkey unpacked. On failure, returns NULL and sets mcax_last_error. */
struct rkey_entry *rkey_entry_get_or_create(struct endpoint *endpoint, unsigned lane, struct remote *remote);
void rkey_entry_release(struct rkey_entry *entry);
/* Removes all of the lane's entries from its table. */
void lane_drop_rkey_entries(struct lane *lane);
mcax_status_t ucx_register_and_pack(void *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                                    void **memory_handle);
void ucx_deregister(void *endpoint, void *memory_handle);
mcax_status_t ucx_unpack(void *endpoint, const void *rkey, size_t rkey_size, size_t size,
                         mcax_btl_attachment_t *attachment);
void ucx_detach(void *endpoint, void *handle);

/* ---- rma.c ---- */

mcax_status_t ucx_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer);
mcax_status_t ucx_transfer_ranges(void *endpoint, const mcax_btl_attachment_t *const *attachments,
                                  mcax_transfer_t *transfer);
void ucx_abort_transfers(void *endpoint);
/* Advances the active RMA requests. Returns whether any made progress. */
bool rma_progress(struct pool *pool);

#endif
