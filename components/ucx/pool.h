/*
 * The worker pool, which carries the puts and gets of the path ucx:rma. Its aim is that threads use UCX side by side.
 *
 * Each thread is assigned a UCX worker of its own (pool.c). A worker has a mutex, an ep to each peer that it accesses
 * (worker_ep.c), and a table of records: the rkeys that it has unpacked, each on first use (remote.c).
 *
 * A transfer passes through three steps, and only the first and the last hold the context's lock:
 *
 *   ucx_transfer     makes a request, and pushes it onto the inbox of its thread's worker.
 *   ucx_drive        posts the worker's requests (rma.c) and polls it, under the worker's mutex (drive.c). A thread
 *                    drives its own worker, and also any whose thread has gone away or to sleep.
 *   workers_collect  reports the requests that have ended to the core.
 *
 * A thread that holds the context's lock may take a worker's mutex, but never the other way round. UCX runs a worker's
 * callbacks only inside our calls to that worker, and so under its mutex.
 */
#ifndef UCX_POOL_H
#define UCX_POOL_H

#include "bounce.h"
#include "ptr_array.h"

#include <mcax/btl.h>
#include <pthread.h>
#include <stdatomic.h>

struct module;
struct pool;
struct endpoint;
struct rma_request;

/* A set of workers. Those whose numbers differ by 64 share a bit, so a set may seem to hold more than was added. */
typedef uint64_t worker_set_t;

/* What a worker needs of the threads that poll. */
enum activity {
    WORKER_IDLE,    /* nothing */
    WORKER_WAITING, /* it has requests, and its latest poll found nothing. It may be armed */
    WORKER_MOVING,  /* it must be driven again before anyone sleeps */
};

/* ucx_drive walks the workers with no lock, so this struct lasts as long as the module, and is reused by later pools.
 */
struct worker {
    /* Any thread may use these. */
    _Atomic(struct worker *) next;       /* in the module's list, which only grows */
    _Atomic(struct rma_request *) inbox; /* requests that no drive has seen yet, newest first */
    atomic_bool has_withdrawn;           /* a request has been withdrawn, and no drive has seen that yet */
    _Atomic enum activity activity;
    _Atomic int64_t attended_at; /* when its own thread last used it, in nanoseconds of CLOCK_MONOTONIC */
    _Atomic int64_t starved_at;  /* when a request found no bounce buffer, in ms; 0 again once any has come back */
    worker_set_t bit;            /* constant */

    /* The context's lock guards these. `pool` is also constant while the worker has a request. */
    struct pool *pool;            /* NULL while the struct is vacant */
    unsigned lanes;               /* the threads that it is assigned to; it is idle when there are none */
    size_t transfers;             /* that have been given to it, and not yet collected */
    bool may_have_records;        /* it has had a transfer since they were last dropped */
    struct endpoint *started_for; /* while the job that creates its UCX worker runs; otherwise NULL */
    struct rma_request *early;    /* the requests that wait for that job */
    mcax_job_t job;
    struct ptr_array served; /* the endpoints for which it has had a request, by their index */
    ucp_address_t *address;
    size_t address_size;

    /* Its mutex guards the rest. */
    pthread_mutex_t mutex;
    ucp_worker_h handle; /* NULL while it is vacant or starting */
    int fd;              /* UCX's event descriptor */
    bool is_armed;
    struct ptr_array eps;       /* struct worker_ep, by the endpoint's index */
    struct worker_ep *busy_eps; /* those that have requests */
    struct ptr_array records;   /* struct record, by the remote's index */
    struct bounce_pool bounce;
    struct rma_op *spare_ops;
    struct {
        int64_t ops, bytes, bounced_bytes;
    } posted;                  /* not yet added to the counters, which all threads share */
    struct rma_request *ended; /* to be passed to workers_collect when the mutex is released */
};

/* An ep from one worker to one peer's published worker, and the requests on it. The worker's mutex guards it. */
struct worker_ep {
    struct worker *worker;
    struct endpoint *endpoint;
    ucp_ep_h handle;        /* NULL once its close has begun */
    void *close_request;    /* UCX's request for that close, if it gave one */
    int64_t close_deadline; /* after which that request is not waited for, in milliseconds of CLOCK_MONOTONIC */
    ucs_status_t error;     /* the first failure of the connection */
    struct record *records;

    /* rma.c explains a request's stages. */
    size_t requests; /* in any of them */
    struct rma_request *posting, *unflushed, *flushing, *flushed;
    size_t ops, bytes, bounce_buffers; /* in flight */
    size_t bytes_in_turn;              /* that the first request in `posting` has posted since it came first */
    struct worker_ep *prev, *next;     /* in `busy_eps` */
};

/* The initiator's handle (mcax_btl_attachment_t.handle) for a range of the target's memory. */
struct remote {
    _Atomic worker_set_t users; /* those that may have a record of it. The rest is constant */
    size_t index;
    uint64_t address; /* of the range, in the target */
    bool is_gpu;
    char packed_rkey[];
};

/* The pool's parts of the module, of a `struct pool` and of an endpoint. The context's lock guards all but atomics. */
struct module_workers {
    uint64_t serial; /* constant, and unique in the process */
    _Atomic(struct worker *) first;
    _Atomic(struct rma_request *) ended; /* newest first */
    atomic_bool has_failed_ep, has_warned;
    unsigned collections;
};

struct pool_workers {
    struct ptr_array by_lane; /* struct worker, by the number of the thread that it is assigned to */
    struct id_table remotes;
    size_t count;
    int64_t no_new_worker_until; /* after one has failed to start, in milliseconds of CLOCK_MONOTONIC */
};

struct endpoint_workers {
    struct reverse_ep *reverse_eps;
    _Atomic ucs_status_t error; /* of one of the workers' eps */
    size_t transfers;           /* that have not been collected */
    atomic_bool is_closing;
    unsigned trims_left; /* how many more calls of ucx_trim_idle to ask for */
};

/* ---- pool.c. These need the context's lock ---- */

void workers_open(struct module *module);
/* Frees the structs, once every pool has been destroyed. */
void workers_close(struct module *module);
/* Destroys the workers of a pool that has no peer. */
void workers_destroy(struct pool *pool);

/* The worker for this thread's transfers, which may still be starting. NULL if there can be none now. */
struct worker *worker_for_lane(struct endpoint *endpoint, unsigned lane);
/* Gives a request to its worker. A thread that has started the request itself will drive that worker next. */
void worker_submit(struct worker *worker, struct rma_request *request);
/* Says that transfers go in packets because of mcax_last_error: as a warning the first time. Needs no lock. */
void workers_log_decline(struct module *module);

bool ucx_trim_idle(void *endpoint);

/* ---- drive.c. All but ucx_drive need the context's lock ---- */

bool ucx_drive(void *module);
/* Makes this the calling thread's own worker, which other threads leave alone for a moment. */
void worker_attend(struct worker *worker);
/* Starts the requests in the inbox, and stops those that have been withdrawn. The caller holds the worker's mutex. */
void worker_take_inbox(struct worker *worker);
/* Releases the mutex after work that may have ended requests. */
void worker_unlock(struct worker *worker, enum activity activity);

/* Has each idle worker polled once, by the next thread that drives. */
void workers_sweep(const struct module *module);
/* Completes the transfers whose requests have ended, and records failed eps. Returns whether there were any. */
bool workers_collect(struct module *module);
/* Returns false if a worker has to be driven, or requests collected, first. */
bool workers_arm(struct module *module);

/* ---- worker_ep.c ---- */

/* With the worker's mutex. On failure, returns NULL and sets mcax_last_error. */
struct worker_ep *worker_ep_get_or_create(struct worker *worker, struct endpoint *endpoint);
/* With the worker's mutex. Records that the connection has failed, which loses the peer. */
void worker_ep_fail(struct worker_ep *ep, ucs_status_t error);

/*
 * With the context's lock. Starts or continues a forced close of the endpoint's eps, which fails their requests.
 * Returns true once no worker has anything of the endpoint's left.
 */
bool workers_close_eps(struct endpoint *endpoint);

/* ---- reverse_ep.c. These need the context's lock ---- */

bool has_reverse_eps(const struct endpoint *endpoint);
/* At the initiator, once for each worker and endpoint. The peer's btl passes the blob to reverse_ep_create. */
void reverse_ep_request(struct endpoint *endpoint, const struct worker *worker);
void reverse_ep_create(struct endpoint *endpoint, const void *address);
void reverse_eps_close(struct endpoint *endpoint);

/* ---- remote.c ---- */

mcax_status_t ucx_unpack(void *endpoint, const void *rkey, size_t rkey_size, size_t size,
                         mcax_btl_attachment_t *attachment);
void ucx_detach(void *endpoint, void *handle);

/* These two need the worker's mutex. On failure, the first returns NULL and sets mcax_last_error. */
ucp_rkey_h record_rkey(struct worker_ep *ep, struct remote *remote);
void records_destroy(struct worker_ep *ep);

#endif
