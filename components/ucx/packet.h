/*
 * The packet side of the ucx btl: the published worker, each endpoint's ep for packets, and the packets themselves.
 * Everything here is called with the context's lock held, unless its comment says otherwise.
 *
 * The published worker receives every packet. On RDMA it sends them too. Over UCX's TCP a second worker does, the TCP
 * sender; tcp_sender.c says why.
 */
#ifndef UCX_PACKET_H
#define UCX_PACKET_H

#include "send_desc.h"
#include "settings.h"

#include <mcax/btl.h>

struct pool;
struct endpoint;

enum {
    PACKET_AM_ID = 1,               /* the one active message id that this btl uses */
    MAX_PIECE_SIZE = MAX_DESC_SIZE, /* the upper limit of btl_ucx_piece_size */
    MAX_HEADERS_SIZE = 256,         /* an upper bound on our header and UCX's together */
};

/* The value that a worker's `extra_polls` is reset to. */
enum { SENDER_EXTRA_POLLS = 64 };

/* A UCX worker that carries packets. */
struct packet_worker {
    ucp_worker_h handle;       /* NULL until it has been created */
    ucp_context_h own_context; /* the TCP sender's; NULL for the published worker */
    size_t sends;              /* unfinished, on all of its eps */
    /*
     * How many more calls of ucx_progress will poll the TCP sender although it has no unfinished send. UCX can have
     * work that no request shows, such as the rest of a packet for which a socket had no room.
     */
    unsigned extra_polls;
    unsigned short_polls; /* how many polls in a row have failed to allocate memory */
    int64_t short_since;  /* the time of the first of those, in milliseconds of CLOCK_MONOTONIC */
};

/* The ep on which an endpoint sends its packets. It outlives the endpoint if UCX has yet to complete a send. */
struct packet_ep {
    ucp_ep_h handle;           /* NULL while it waits for the TCP sender, and once its close has begun */
    struct endpoint *endpoint; /* NULL after ucx_disconnect */
    struct packet_worker *worker;
    size_t sends; /* unfinished */
};

/* A pool's state for packets. */
struct pool_packets {
    struct packet_worker published, tcp_sender;
    bool has_only_tcp;             /* the pool has TCP and no RDMA, so every ep is on the TCP sender */
    struct sender_job *sender_job; /* set while a job creates the TCP sender. The pool must last as long */
    ucp_datatype_t desc_datatype;  /* see send_desc_create_datatype. 0 until the pool has started */
    ucp_address_t *address;        /* of the published worker */
    size_t address_size;
    struct endpoint *backlogged; /* `uses_tcp` endpoints with sends to retry */
    struct desc_cache descs;
};

/* An endpoint's state for packets. */
struct endpoint_packets {
    struct packet_ep *ep;        /* NULL until the peer's address has arrived */
    bool uses_tcp;               /* the ep belongs on the TCP sender, and takes only short active messages */
    uint64_t send_seq, recv_seq; /* the next sequence numbers to send and to deliver */
    uint64_t receipted_seq;      /* how many of our packets the peer has reported as delivered; see PACKET_WINDOW */
    /* Unfinished sends. They have been posted to UCX, except with `uses_tcp`, where they wait to be retried. */
    struct send_desc *pending;
    size_t pending_cost;                  /* the sum of their send_desc_cost */
    struct send_desc *unsent;             /* zero-copy sends that have failed; see packets_return_unsent */
    struct endpoint *prev, *next;         /* in `backlogged` */
    struct buffered_packet *out_of_order; /* packets that await an earlier one, hashed by `seq` */
};

/* ---- packet_worker.c ---- */

/* Sets the options of UCX that packets depend on, whatever the user has set. It needs no lock. */
mcax_status_t packet_configure(struct settings *settings, const struct network *network);
/*
 * Creates the published worker, and the TCP sender too if the pool has TCP and no RDMA. It needs no lock while nothing
 * else uses the pool.
 */
mcax_status_t packet_workers_create(struct pool *pool);
/* For a pool that has no peer. Does nothing if there is no worker. */
void packet_workers_destroy(struct pool *pool);
/* Creates a worker, and has the core's sleep watch it. It needs no lock, and leaves the counting to its caller. */
mcax_status_t packet_worker_create(const struct pool *pool, ucp_context_h context, struct packet_worker *worker);
/* Returns whether it did any work. An idle TCP sender is polled only if `is_sweep`. */
bool packet_workers_progress(struct pool *pool, bool is_sweep);
/* Returns false if any work turns up. */
bool packet_workers_arm(struct pool *pool);

/* ---- tcp_sender.c ---- */

/* Like packet_worker_create, with a new UCX context that the worker owns. */
mcax_status_t tcp_sender_create(const struct pool *pool, struct packet_worker *worker);
/* Has a job create the TCP sender, unless one is at it already, and then call packet_eps_use_tcp_sender. */
mcax_status_t tcp_sender_request(struct endpoint *endpoint);

/* ---- packet_ep.c ---- */

/* Sets endpoint->packets.ep to a new ep to endpoint->their_address. */
mcax_status_t packet_ep_create(struct endpoint *endpoint);
/* Sets `uses_tcp`. `description` is what ucp_ep_print_info gives for its ep. */
void packet_adapt_to_transports(struct endpoint *endpoint, const char *description);
/*
 * The last step of the wire-up: sends CONTROL_HELLO, whose arrival shows the peer that UCX can carry data. An ep that
 * has turned out to use TCP is first replaced with one on the TCP sender. A failure goes to endpoint_set_error.
 */
void packet_send_hello(struct endpoint *endpoint);
/* Goes on with the eps that wait for the TCP sender. `status` tells whether that could be created. */
void packet_eps_use_tcp_sender(struct pool *pool, mcax_status_t status);
/* Starts or continues a forced close, which fails the unfinished sends. Returns true once UCX has completed those. */
bool packet_ep_close(struct endpoint *endpoint);
/* For ucx_disconnect, after packet_ep_close. */
void packet_ep_release(struct endpoint *endpoint);
/* Counts one of the ep's sends as finished. That may free an ep whose endpoint has gone. */
void packet_ep_end_send(struct packet_ep *ep);

/* ---- packet.c ---- */

mcax_status_t ucx_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size);
mcax_status_t ucx_send_zcopy(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                             size_t size, void *zcopy_token);
void *ucx_reserve(void *endpoint, unsigned lane, size_t size);
/*
 * Control messages are this btl's own packets, and the core never sees them. The first word of their header is 0, which
 * the core's never is, and the second is one of these. They are sequenced like other packets.
 */
enum control_type { CONTROL_HELLO, CONTROL_RECEIPT };
void packet_send_control(struct endpoint *endpoint, enum control_type type);
/* The published worker's active message handler. */
ucs_status_t packet_am_handler(void *pool, const void *header, size_t header_size, void *data, size_t size,
                               const ucp_am_recv_param_t *param);
/* Retries the sends of the backlogged endpoints. Returns whether any of them finished. */
bool packets_retry(struct pool *pool);
/* Tells the core of the failed zero-copy sends. That waits for the close, when the core knows the cause. */
void packets_return_unsent(struct endpoint *endpoint);
/* For ucx_disconnect: fails the endpoint's zero-copy sends, and frees its out-of-order packets. */
void packets_discard(struct endpoint *endpoint);

#endif
