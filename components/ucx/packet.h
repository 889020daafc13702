/*
 * The packet side of the ucx btl: the published worker, each endpoint's ep for packets, and the packets themselves.
 * Everything here is called with the context's lock held, unless its comment says otherwise.
 */
#ifndef UCX_PACKET_H
#define UCX_PACKET_H

#include "library.h"

#include <mcax/btl.h>

struct pool;
struct endpoint;

enum {
    PACKET_AM_ID = 1,           /* the one active message id that this btl uses */
    MAX_PIECE_SIZE = 512 << 10, /* the upper limit of btl_ucx_piece_size */
    MAX_HEADERS_SIZE = 256,     /* an upper bound on our header and UCX's together */
};

/* A UCX worker that carries packets. */
struct packet_worker {
    ucp_worker_h handle;  /* NULL until the pool has started */
    unsigned short_polls; /* how many polls in a row have failed to allocate memory */
    int64_t short_since;  /* the time of the first of those, in milliseconds of CLOCK_MONOTONIC */
};

/* The ep on which an endpoint sends its packets. It outlives the endpoint if UCX has yet to complete a send. */
struct packet_ep {
    ucp_ep_h handle;           /* NULL once its close has begun */
    void *close_request;       /* UCX's request for that close, if it gave one */
    struct endpoint *endpoint; /* NULL after ucx_disconnect */
    struct packet_worker *worker;
    size_t sends; /* unfinished */
};

/* A pool's state for packets. */
struct pool_packets {
    struct packet_worker published;
    ucp_address_t *address; /* of the published worker */
    size_t address_size;
    struct endpoint *backlogged;      /* `is_short_only` endpoints with sends to retry */
    struct send_desc *reserved_desc;  /* the descriptor whose buffer ucx_reserve hands out */
    struct send_desc *spare_descs[2]; /* free lists, indexed by `is_large` */
    size_t spare_counts[2];
};

/* An endpoint's state for packets. */
struct endpoint_packets {
    struct packet_ep *ep;        /* NULL until the peer's address has arrived */
    bool is_short_only;          /* only short active messages may be sent; see restrict_to_short_messages */
    uint64_t send_seq, recv_seq; /* the next sequence numbers to send and to deliver */
    uint64_t receipted_seq;      /* how many of our packets the peer has reported as delivered; see PACKET_WINDOW */
    /* Unfinished sends. They have been posted to UCX, except with `is_short_only`, where they wait to be retried. */
    struct send_desc *pending;
    size_t pending_cost;                  /* the sum of their `cost` */
    struct endpoint *prev, *next;         /* in `backlogged` */
    struct buffered_packet *out_of_order; /* packets that await an earlier one, hashed by `seq` */
};

/* ---- packet_worker.c ---- */

/* Creates the published worker. It needs no lock while nothing else uses the pool. */
mcax_status_t packet_workers_create(struct pool *pool);
/* For a pool that has no peer. Does nothing if there is no worker. */
void packet_workers_destroy(struct pool *pool);
/* Returns whether it did any work. */
bool packet_workers_progress(struct pool *pool);
/* Returns false if any work turns up. */
bool packet_workers_arm(struct pool *pool);

/* ---- packet_ep.c ---- */

/* Sets endpoint->packets.ep to a new ep to endpoint->their_address. */
mcax_status_t packet_ep_create(struct endpoint *endpoint);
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
/* Sends CONTROL_HELLO, the first packet in each direction. Its arrival shows that UCX can carry data. */
void packet_send_hello(struct endpoint *endpoint);
/* The published worker's active message handler. */
ucs_status_t packet_am_handler(void *pool, const void *header, size_t header_size, void *data, size_t size,
                               const ucp_am_recv_param_t *param);
/* Retries the sends of the backlogged endpoints. Returns whether any of them finished. */
bool packets_retry(struct pool *pool);
/* For ucx_disconnect: completes the endpoint's zero-copy sends, and frees its out-of-order packets. */
void packets_discard(struct endpoint *endpoint);
void send_descs_destroy(struct pool *pool);

#endif
