/*
 * The ucx btl: the types and functions that its files share.
 *
 * A pool is a UCX context with its workers. UCX fixes its devices and address family when a context starts, so peers on
 * different networks get different pools (startup.c). Most processes have only one.
 *
 * Each pool has a published worker, whose address peers are given. It carries the packets (packet.h). Puts and gets go
 * on other workers, one for each thread (pool.h). The core names a thread by its lane, a number that has nothing to do
 * with UCX's lanes.
 *
 * In this folder, "endpoint" is the btl's state for one peer, as in mcax/btl.h, and "ep" is one ucp_ep. An endpoint has
 * one ep for its packets, and one for each worker that has accessed its peer's memory.
 *
 * The context's lock guards everything, except where a comment says otherwise. UCX runs a worker's callbacks only
 * inside our own calls to that worker, and so under the same lock.
 */
#ifndef UCX_H
#define UCX_H

#include "devices.h"
#include "gpu.h"
#include "library.h"
#include "packet.h"
#include "pool.h"
#include "registration.h"
#include "resources.h"
#include "transports.h"
#include "wakeup.h"

#include <mcax/btl.h>
#include <time.h>
#include <utlist.h>

/* The values of btl_ucx_rma, in the order of its `choices`. */
enum rma_choice { RMA_AUTO, RMA_NATIVE, RMA_MESSAGES };

struct config {
    int rma, max_workers;
    bool check_memlock;
    size_t eager_limit, piece_size, pack_limit;
};

/* Statistics only: no decision reads them. The public counters call an ep an endpoint. */
enum counter {
    COUNT_WORKERS,
    COUNT_WORKERS_MADE,
    COUNT_EPS,
    COUNT_EPS_MADE,
    COUNT_RECORDS,
    COUNT_RECORDS_MADE,
    COUNT_RKEYS,
    COUNT_RKEYS_MADE,
    COUNT_IDLE_WORKERS,
    COUNT_REORDERED,
    COUNT_RMA_BYTES,
    COUNT_RMA_OPS,
    COUNT_BOUNCED_BYTES,
    COUNT_PACKET_BYTES,
    COUNT_TIMED_POLLS,
    COUNTERS
};

/* The btl's state in one mcax context. */
struct module {
    struct module_workers workers;
    struct pool *pools;      /* each has a published worker */
    unsigned polls;          /* calls of ucx_progress */
    int epoll_fd;            /* holds every worker's event descriptor, for the core to sleep on. -1 until UCX starts */
    uint64_t newest_serial;  /* for endpoint ids */
    bool expects_rdma;       /* the machine has an RDMA port, and no warning has yet said that UCX does not use it */
    bool has_warned_of_word; /* of a misspelt one in UCX_TLS or UCX_NET_DEVICES */
    struct wakeup wakeup;

    /* startup.c's */
    bool is_loaded;   /* UCX is, and `file_lists` has been read */
    bool has_started; /* some pool has, so the core is given `epoll_fd` */
    struct user_lists file_lists;
    struct start *start;      /* the job that is loading UCX or starting a pool, or NULL */
    struct endpoint *waiting; /* those that have no pool yet */
    struct pool *retired;     /* those that have lost their workers, but still have registrations */

    mcax_instance_t *instance;
    const struct config *config;
    uint64_t *counters;
    struct log_sink log_sink;
};

/* A UCX context, its workers, and the peers that they serve. */
struct pool {
    struct pool_packets packets;
    struct pool_workers workers;
    struct id_table endpoints;
    bool has_unreported_error; /* some endpoint has failed, and the core has not been told */

    ucp_context_h context;
    mcax_btl_domain_t domain; /* the context must last while this has registrations */
    struct gpu_support gpu;
    size_t peers_since_renewal; /* connects since the workers were created; see needs_renewal */
    struct network *network;    /* as it was when the UCX context started */

    struct module *module;
    const struct config *config; /* these two are the module's */
    uint64_t *counters;
    struct pool *next;
};

/* The connection to one peer. */
struct endpoint {
    struct module *module;
    struct pool *pool; /* NULL while UCX starts. Until then the core calls only `blob` and the two that close */
    const mcax_btl_peer_info_t *info;
    mcax_btl_peer_t *peer;
    mcax_btl_connection_t *connection;
    /*
     * Our id for this endpoint, and the peer's id for its own, which every packet that we send carries. The low 32 bits
     * are the index in pool->endpoints. The high 32 are a serial number, so that a late packet of an ended connection
     * cannot be taken for one of a new connection at the same index.
     */
    uint64_t id, their_id;
    void *their_address;          /* of the peer's published worker; NULL until it arrives over the link */
    struct transports transports; /* those of the first ep; all false until the address has arrived */
    void *early_blob;             /* the peer's address_blob, if that came while UCX was starting here */
    size_t early_blob_size;
    char *advice;                                 /* for the error message of a failed wire-up, or NULL */
    struct endpoint *prev_waiting, *next_waiting; /* in module->waiting, or NULL */
    struct endpoint_packets packets;
    struct endpoint_workers workers;
    ucs_status_t error;      /* the first error on any ep */
    bool is_reported;        /* the core knows of the failure, or is closing the endpoint itself */
    bool has_received_hello; /* the peer's CONTROL_HELLO has arrived */
    bool is_connected;       /* mcax_btl_connected has been called */
    bool uses_native_rma;    /* puts and gets use UCX's RMA: the path ucx:rma */
    int64_t close_deadline;  /* in milliseconds of CLOCK_MONOTONIC; 0 until the close of the eps has begun */
};

static inline int64_t monotonic_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t monotonic_ms(void)
{
    return monotonic_ns() / 1000000;
}

static inline size_t endpoint_index(const struct endpoint *endpoint)
{
    return (uint32_t)endpoint->id;
}

/* Needs no lock. */
static inline void update_counter(const struct pool *pool, enum counter counter, int64_t change)
{
    mcax_count(&pool->counters[counter], change);
}

/* Counts a new object in `counter` and in its _MADE counter, which must come next in the enum. */
static inline void count_created(const struct pool *pool, enum counter counter)
{
    update_counter(pool, counter, 1);
    update_counter(pool, counter + 1, 1);
}

/* ---- startup.c ---- */

/* Loads UCX, and reads the user's lists from its files. It is slow, and needs no lock. */
mcax_status_t load_ucx(const mcax_instance_t *instance, struct user_lists *lists);
/*
 * Finds the pool for a new endpoint, and calls endpoint_join_pool. MCAX_BUSY means that UCX has to start first. That
 * call, or endpoint_fail_wire_up, then comes later, unless startup_forget is called before it.
 */
mcax_status_t startup_find_pool(struct endpoint *endpoint);
void startup_forget(struct endpoint *endpoint);
void module_stop(struct module *module);

enum { DESCRIPTORS_TO_START = 20, DESCRIPTORS_PER_DEVICE = 3, DESCRIPTORS_TO_CONNECT = 3 };

static inline size_t descriptors_for_worker(const struct pool *pool)
{
    size_t devices = pool->network->count;
    return DESCRIPTORS_TO_START + (devices > 1 ? devices - 1 : 0) * DESCRIPTORS_PER_DEVICE;
}

static inline mcax_status_t check_room_to_pin(const struct config *config, size_t verbs_resources)
{
    return config->check_memlock ? check_locked_memory(verbs_resources) : MCAX_OK;
}

static inline bool pool_has_peers(const struct pool *pool)
{
    return pool->packets.sender_job || pool->endpoints.used > pool->endpoints.free_count;
}

static inline mcax_status_t check_room_for_ep(void)
{
    mcax_status_t status = check_descriptors(DESCRIPTORS_TO_CONNECT);
    return status == MCAX_OK ? check_address_space(MIB_FOR_PEER) : status;
}

/* ---- progress.c ---- */

bool ucx_progress(void *module);
mcax_status_t ucx_arm(void *module, mcax_btl_wake_t wake, int *fd);
/*
 * Starts or continues a forced close of all of the endpoint's eps, which fails their unfinished requests. One call
 * polls each ep's worker only a few times. Returns true once UCX has completed those requests. Sends, but not puts and
 * gets, are waited for only until CLOSE_MS after the first call.
 */
bool ucx_close_endpoint(void *endpoint);

/* ---- connect.c ---- */

mcax_status_t ucx_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                          mcax_btl_connection_t *connection);
void ucx_disconnect(void *endpoint);
/* Sends this side's address, and goes on with the peer's if that has come. */
mcax_status_t endpoint_join_pool(struct endpoint *endpoint, struct pool *pool);
/* Reports mcax_last_error to the core. */
void endpoint_fail_wire_up(struct endpoint *endpoint);
void ucx_receive_blob(void *endpoint, const void *data, size_t size, int fd);
void endpoint_check_connected(struct endpoint *endpoint);
/*
 * Records the endpoint's first error. Accepts NULL, and is safe in UCX's callbacks. ucx_progress tells the core later,
 * in a call that has found no other work, so that packets which have already arrived are delivered first.
 */
void endpoint_set_error(struct endpoint *endpoint, ucs_status_t error);
void endpoints_report_errors(struct pool *pool);

#endif
