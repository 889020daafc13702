/*
 * An RMA request: one of the core's transfers, on its way through a worker. transfer.c makes and completes it, rma.c
 * takes it through its stages, and rma_op.c turns its spans into UCX's puts and gets.
 */
#ifndef UCX_RMA_H
#define UCX_RMA_H

#include "pool.h"

/* A place in a transfer's spans. */
struct span_position {
    size_t index, offset;
};

/* From the inbox until it is handed back, its worker's mutex guards it. Before and after, the context's lock does. */
struct rma_request {
    mcax_transfer_t *transfer;
    struct endpoint *endpoint;
    struct remote *remote;                           /* of all its spans, or NULL */
    const mcax_btl_attachment_t *const *attachments; /* else, of each span */
    struct worker *worker;
    struct worker_ep *ep;

    struct span_position next_byte; /* to post */
    size_t ops;                     /* in flight */
    bool is_posting;                /* it is in its ep's `posting` list */
    bool needs_flush, needs_read_back;
    size_t last_gpu_span; /* that a put has written, and whose last byte it reads back */
    mcax_status_t status; /* MCAX_OK, MCAX_CANCELLED, or MCAX_UNSUPPORTED to leave the transfer to packets */
    struct rma_request *prev, *next;
    atomic_bool is_withdrawn; /* set with the context's lock, at any stage */
};

static inline struct remote *rma_request_remote(const struct rma_request *request, size_t span)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): one of the two is set */
    return request->remote ? request->remote : request->attachments[span]->handle;
}

/* Pushes a chain of requests onto a lock-free stack. What was written to them before is seen by whoever takes them. */
static inline void rma_requests_push(_Atomic(struct rma_request *) *stack, struct rma_request *newest,
                                     struct rma_request *oldest)
{
    oldest->next = atomic_load_explicit(stack, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(stack, &oldest->next, newest))
        continue;
}

/* Empties such a stack, and returns its requests, oldest first. */
static inline struct rma_request *rma_requests_take(_Atomic(struct rma_request *) *stack)
{
    struct rma_request *reversed = NULL;
    for (struct rma_request *request = atomic_exchange(stack, NULL), *next; request; request = next) {
        next = request->next;
        request->next = reversed;
        reversed = request;
    }
    return reversed;
}

/* ---- transfer.c. These need the context's lock ---- */

mcax_status_t ucx_transfer(void *endpoint, void *handle, mcax_transfer_t *transfer);
mcax_status_t ucx_transfer_ranges(void *endpoint, const mcax_btl_attachment_t *const *attachments,
                                  mcax_transfer_t *transfer);
void ucx_withdraw(void *endpoint, mcax_transfer_t *transfer);
void ucx_abort_transfers(void *endpoint);
/* Completes the request's transfer, and frees it. */
void rma_request_complete(struct rma_request *request, mcax_status_t status);

/* ---- rma.c. These and the rest need the worker's mutex ---- */

/* Puts a request from the inbox on its ep. */
void rma_request_start(struct rma_request *request);
/* Posts what the window has room for, and flushes. Never call them from a callback. They return whether they did any.
 */
bool rma_advance(struct worker_ep *ep);
bool rma_advance_all(struct worker *worker);
/* Stops the requests that have been withdrawn, wherever they stand in their queues. */
void rma_stop_withdrawn(struct worker *worker);
/* One of the request's operations has ended. Safe in a callback. */
void rma_on_op_ended(struct rma_request *request, ucs_status_t result);
/* Stops the request for a reason that lies in this process, and that mcax_last_error gives. */
void rma_request_decline(struct rma_request *request);

/* ---- rma_op.c ---- */

/*
 * Posts the operation that begins at `next_byte`, advances that, and returns the operation's size. Returns 0 if the
 * request has been declined, or has to wait for a bounce buffer.
 */
size_t rma_op_post_next(struct rma_request *request);
/* Reads back a byte of the last GPU memory that a put has written. */
void rma_op_post_read_back(struct rma_request *request);
void rma_ops_destroy(struct worker *worker);

#endif
