/*
 * A request is an operation on one remote: a put, a get, an atomic, a signal, or a run of a batch. This is what they
 * share: their start and end, the answers that the target owes them, and being taken back.
 *
 * A request that has sent packets stays until every answer has come, even if it has failed, so that none arrives
 * unexpected. To end sooner it is withdrawn: it sends PACKET_WITHDRAW, and ignores all but the answer to that, which is
 * the last packet that names it. mcax_abort also disowns it, so that the application need not wait for that answer.
 */
#ifndef CORE_RMA_REQUEST_H
#define CORE_RMA_REQUEST_H

#include "core/mem/gpu.h"
#include "core/mem/gpu_stream_wait.h"
#include "core/mem/zcopy.h"
#include "core/rma/remote_import.h"

enum request_kind { REQUEST_PUT, REQUEST_GET, REQUEST_ATOMIC, REQUEST_SIGNAL, REQUEST_PUT_RUN, REQUEST_GET_RUN };

/* The first member of every request's state. */
struct request {
    mcax_remote_t *remote;
    mcax_region_t *local; /* NULL, or the region that it holds while `op->has_hold` */
    uint32_t answers_due;
    uint8_t kind;           /* enum request_kind */
    uint8_t excluded_paths; /* those that have declined it */
    int8_t status;          /* of an ACK that reported a failure */
    bool has_begun : 1;     /* some of its bytes may have moved: too late to cancel */
    bool has_sent : 1;      /* the target has, or will get, a packet that names it */
    bool is_withdrawn : 1;
    unsigned target_fault : 3; /* enum fault, from an ACK */
};
DEFINE_OP_STATE(request_of, struct request);

extern const struct op_type request_type;

/* Makes `op`, which may be NULL, a request on a remote that is prepared. Returns `op`. */
static inline struct op *request_init(struct op *op, mcax_remote_t *remote, enum request_kind kind)
{
    if (unlikely(!peer_adopt_op(remote->peer, op)))
        return NULL;
    *request_of(op) = (struct request){.remote = remote, .kind = kind};
    op->uncounted = 1;
    remote->ops++;
    return op;
}

/* Starts the call's request. Returns NULL, with *status set, if the call must fail. */
struct op *request_start(struct call *call, mcax_remote_t *remote, enum request_kind kind, mcax_status_t *status);

/* Calls `begin` now, or once the streams that the operation follows have finished. */
static inline void request_submit(struct op *op, op_fn *begin)
{
    if (unlikely(stream_wait_is_pending(op->done)))
        stream_wait_defer(op, begin);
    else
        begin(op);
}

/* Of its local buffer; NULL for host memory. */
static inline mcax_gpu_queue_t *request_queue(const struct op *op)
{
    return op->gpu ? op->gpu->memory.queue : NULL;
}

/* Where its bytes count if they go in packets. */
static inline struct path_traffic *request_packet_traffic(const struct op *op)
{
    return traffic_in_packets(op->peer, op->gpu || request_of(op)->remote->shape.gpu != REGION_ON_HOST);
}

/* Whether it can go on now. If not, it has failed with its remote, or `resume` is called once that is attached. */
bool request_may_proceed(struct op *op, op_fn *resume);

/* With `error` NULL, the message follows from the status. Not inside a btl's call. */
void request_finish(struct op *op, mcax_status_t status, const char *error);
/*
 * Fails a request once nothing that it has sent can reach the region any more, and the target has forgotten it. `error`
 * is as above. Call it from the request's `emit`, or between two of its steps.
 */
void request_give_up(struct op *op, mcax_status_t status, const char *error);

/* ---- Packets ---- */

static inline struct packet request_header(const struct op *op, enum packet_type type, uint16_t detail, uint64_t b)
{
    return (struct packet){type, detail, op->id, request_of(op)->remote->grant, b};
}

/* Records that a packet has left. After the last one the request leaves the send queue. */
static inline void request_on_sent(struct op *op, bool is_answered, bool is_last)
{
    struct request *request = request_of(op);
    request->has_begun = request->has_sent = true;
    request->answers_due += is_answered;
    if (is_last)
        op_dequeue(op);
}

/* The request of this kind that a packet with data names, or NULL. If it is withdrawn, the data must be dropped. */
struct op *request_find(struct peer *peer, uint32_t id, enum request_kind kind);
/* One of its answers is complete. Safe inside a btl's call. */
void request_count_answer(struct op *op);
/* A packet handler; see dispatch_packet. */
bool request_on_ack(struct peer *peer, struct packet packet);

/* ---- Zero-copy transfers ---- */

/* Starts one on a range of the request's remote. Each of the callbacks must call request_end_transfer first. */
void request_start_transfer(struct op *op, enum path path, const struct remote_range *range,
                            const mcax_transfer_t *transfer, const struct zcopy_callbacks *callbacks);
/* `decline` is NULL if the transfer has ended. */
void request_end_transfer(struct op *op, const struct zcopy_decline *decline);
/* Halts those that use a remote which has just been invalidated. */
void requests_halt_transfers(const mcax_remote_t *remote);

#endif
