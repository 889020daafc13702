/*
 * The ucx btl: a pool of UCX workers. One is published, and receives everything. Each thread that sends has a worker,
 * with a route to each peer that it has sent to and a record for each remote that it has touched.
 *
 * The core's lock covers all of it, so any thread may drive any worker. UCX calls back only inside its progress.
 */
#ifndef UCX_H
#define UCX_H

#include "library.h"

#include <mcax/btl.h>
#include <utlist.h>

enum rma_choice { RMA_AUTO, RMA_NATIVE, RMA_MESSAGES };

struct config {
    int rma, max_workers;
    size_t eager_limit, piece_size;
};

enum counter {
    COUNT_WORKERS,
    COUNT_WORKERS_MADE,
    COUNT_ENDPOINTS,
    COUNT_ENDPOINTS_MADE,
    COUNT_RECORDS,
    COUNT_RECORDS_MADE,
    COUNT_RKEYS,
    COUNT_RKEYS_MADE,
    COUNT_IDLE_WORKERS,
    COUNT_REORDERED,
    COUNTERS
};

/* An array of pointers that grows to hold any index; the unset read as NULL. */
struct slots {
    void **items;
    size_t capacity;
};

/* The same, where an item gets any free index. */
struct registry {
    struct slots slots;
    size_t used, free_count, *free;
};

struct worker {
    ucp_worker_h handle;
    unsigned lanes;     /* that use it; with none it is idle */
    size_t pending;     /* requests */
    unsigned looks_due; /* for work of UCX's own, such as the rest of a packet that a socket had no room for */
    struct worker *next;
};

struct lane {
    struct worker *worker;
    struct slots records; /* by the remote's index */
};

struct module {
    struct worker *workers; /* the first is the published one. NULL until UCX has started */
    struct slots lanes;
    struct registry endpoints, remotes;
    struct endpoint *backlogged;
    struct move *moves;                         /* transfers that have begun */
    struct parcel *reserved, *spare_parcels[2]; /* small and large */
    size_t spare_counts[2];
    unsigned polls;
    bool has_broken; /* some endpoint has, and the core does not know yet */

    ucp_context_h context;
    ucp_address_t *address;
    size_t address_size;
    bool knows_gpu_memory;
    int epoll_fd;
    uint64_t newest_serial;
    size_t peers_met; /* by the present workers */

    mcax_instance_t *instance;
    const struct config *config;
    uint64_t *counters;
    struct log_reader log_reader;
};

/* A UCX endpoint: from one worker to one peer's published worker. */
struct route {
    ucp_ep_h handle; /* NULL once it is closed */
    struct endpoint *endpoint;
    struct worker *worker;
    size_t references; /* its endpoint, records and unfinished sends */
    size_t requests;   /* unfinished, of any kind */
    struct route *next;
};

struct endpoint {
    struct module *module;
    mcax_btl_peer_t *peer;
    mcax_btl_connection_t *connection;
    uint64_t id, their_id; /* an index, below a serial number */
    void *their_address;
    struct route *routes, *latest;
    ucs_status_t error; /* the first on any route */
    bool is_reported, is_greeted, is_connected, is_native, is_short_only;

    uint64_t sent, received; /* packets, which are numbered so that they keep one order across all routes */
    struct parcel *pending;  /* all are for `latest`: in UCX's hands, or with `is_short_only` in ours */
    size_t pending_cost;
    size_t unproven; /* bytes that may have overtaken a packet on another route */
    bool has_switched, is_asking;
    struct endpoint *prev, *next; /* among the module's `backlogged` */
    struct early *early;          /* those that have overtaken one, by number */

    struct registration *registrations;
    struct move *waiting;
    size_t moving;
};

static inline void count(const struct module *module, enum counter counter, int64_t change)
{
    mcax_count_locked(&module->counters[counter], change);
}

/* For a counter that its "ever made" follows. */
static inline void count_new(const struct module *module, enum counter counter)
{
    count(module, counter, 1);
    count(module, counter + 1, 1);
}

static inline void route_count_request(struct route *route, int change)
{
    route->requests += change;
    route->worker->pending += change;
}

/* ---- slots.c. Those that return a bool fail only for want of memory ---- */

static inline void *slots_get(const struct slots *slots, size_t index)
{
    return index < slots->capacity ? slots->items[index] : NULL;
}

bool slots_set(struct slots *slots, size_t index, void *item);
bool registry_add(struct registry *registry, void *item, size_t *index);
void registry_remove(struct registry *registry, size_t index);
void registry_destroy(struct registry *registry);

/* ---- pool.c ---- */

enum { LOOKS_AFTER_WORK = 64 };

/* For another peer. It starts UCX where needed. */
mcax_status_t pool_prepare(struct module *module);
void pool_stop(struct module *module);
/* These two give NULL with mcax_last_error set. */
struct lane *lane_of(struct module *module, unsigned number);
struct route *route_of(struct endpoint *endpoint, struct worker *worker);
void route_release(struct route *route);
/* Fails whatever is unfinished on any of them, and returns once UCX has let go of it. */
void routes_close(struct endpoint *endpoint);
/* Cleans the records and parks the worker of each thread that has exited. */
void lanes_retire(struct module *module);
bool ucx_progress(void *module);
mcax_status_t ucx_arm(void *module, mcax_btl_wake_t wake, int *fd);

/* ---- connect.c ---- */

mcax_status_t ucx_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                          mcax_btl_connection_t *connection);
void ucx_disconnect(void *endpoint);
void ucx_blob(void *endpoint, const void *data, size_t size, int fd);
bool ucx_tidy(void *endpoint);
void endpoint_check_connected(struct endpoint *endpoint);
/* Safe in UCX's callbacks. The core hears of it once nothing more arrives. */
void endpoint_break(struct endpoint *endpoint, ucs_status_t error);
void endpoints_report_broken(struct module *module);

/* ---- packet.c ---- */

enum { MESSAGE_ID = 1, LARGEST_PIECE = 512 << 10, FRAME_ROOM = 256 /* our header and UCX's, at most */ };

mcax_status_t ucx_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size);
mcax_status_t ucx_lend(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size,
                       void *loan);
void *ucx_reserve(void *endpoint, unsigned lane, size_t size);
/* The first packet each way, which proves the connection. */
void packet_greet(struct endpoint *endpoint);
ucs_status_t packet_arrived(void *module, const void *header, size_t header_size, void *data, size_t size,
                            const ucp_am_recv_param_t *param);
/* Returns whether any packet left. */
bool packets_retry(struct module *module);
void packets_forget(struct endpoint *endpoint);
void parcels_destroy(struct module *module);

/* ---- memory.c ---- */

/* An attachment's handle. */
struct remote {
    size_t index;
    size_t references; /* the core, and its records */
    struct module *module;
    struct record *records;
    uint64_t address;
    char packed_rkey[];
};

struct record {
    ucp_rkey_h rkey;
    struct route *route;
    struct remote *remote;
    struct lane *lane;
    size_t references; /* the table, and transfers */
    struct record *prev, *next;
};

/* NULL with mcax_last_error set. */
struct record *record_of(struct endpoint *endpoint, unsigned lane, struct remote *remote);
void record_release(struct record *record);
void records_clean(struct lane *lane);
mcax_status_t ucx_expose(void *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                         void **exposure);
void ucx_unexpose(void *endpoint, void *exposure);
mcax_status_t ucx_attach(void *endpoint, const void *ticket, size_t ticket_size, size_t size,
                         mcax_btl_attachment_t *attachment);
void ucx_detach(void *endpoint, void *handle);

/* ---- transfer.c ---- */

mcax_status_t ucx_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer);
void ucx_abandon(void *endpoint);
/* Returns whether any got further. */
bool moves_advance(struct module *module);

#endif
