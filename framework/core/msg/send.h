/* The sender's side of a message. */
#ifndef CORE_MSG_SEND_H
#define CORE_MSG_SEND_H

#include "core/mem/payload.h"
#include "core/msg/msg.h"

/* Packet handlers; see dispatch_packet. */
bool send_on_cts(struct peer *peer, struct packet packet);
bool send_on_rkey_request(struct peer *peer, struct packet packet);
bool send_on_relay(struct peer *peer, struct packet packet, const void *data, size_t size);
bool send_on_fin(struct peer *peer, struct packet packet);
bool send_on_data_refusal(struct peer *peer, struct packet packet);
bool send_on_eager_refusal(struct peer *peer, struct packet packet);
bool send_on_credit(struct peer *peer, struct packet packet);
bool send_on_pause(struct peer *peer, struct packet packet);

/* ---- Choosing the protocol ---- */

/* Above this, importing the sender's GPU memory and copying once is faster than two copies through the host. */
enum { GPU_EAGER_LIMIT = 8 << 10 };

enum send_path {
    SEND_PATH_SHORT,     /* eager, as one packet that the btl copies. That can leave with no operation */
    SEND_PATH_EAGER,     /* eager, but fragmented, staged or zero-copy */
    SEND_PATH_RNDV_RKEY, /* rendezvous, with an rkey if the btl can make one */
    SEND_PATH_RNDV,      /* rendezvous in DATA packets */
    SEND_PATH_NO_CREDIT, /* the same, for a message that only lacks credit. The receiver fetches it when it has room */
    SEND_PATH_RNDV_STAGED, /* in DATA packets, from GPU memory through host buffers */
    SEND_PATH_REFUSED,     /* it would have to be staged, which require_direct forbids */
};

static inline bool send_has_credit(const struct peer *peer, size_t size)
{
    return size + ENVELOPE_COST <= peer->eager_budget - peer_msg(peer)->credit_used;
}

/*
 * Every send's path is chosen here, when its first packet is about to leave. It is chosen again with `has_no_rkey` set
 * if the btl makes no rkey, or the receiver answers CTS instead of using it.
 */
static inline enum send_path send_choose_path(const struct peer *peer, size_t size, bool is_gpu, bool has_no_rkey)
{
    if (has_no_rkey && is_gpu)
        return peer->mcax->config.require_direct ? SEND_PATH_REFUSED : SEND_PATH_RNDV_STAGED;
    if (has_no_rkey)
        return SEND_PATH_RNDV;
    if (size > peer->transport.connection.eager_limit)
        return SEND_PATH_RNDV_RKEY;
    if (is_gpu && (size > GPU_EAGER_LIMIT || peer->mcax->config.require_direct))
        return SEND_PATH_RNDV_RKEY;
    if (!send_has_credit(peer, size))
        return is_gpu || peer->is_self ? SEND_PATH_RNDV_RKEY : SEND_PATH_NO_CREDIT;
    return !is_gpu && size <= peer->transport.largest_copied ? SEND_PATH_SHORT : SEND_PATH_EAGER;
}

/* ---- What send.c, rndv_send.c and notify.c share ---- */

enum send_stage {
    SEND_AWAITING_EARLIER, /* a notification that is not yet the oldest operation on its completion */
    SEND_QUEUED,           /* no packet has left, so it can be cancelled here */
    SEND_EAGER_MORE,       /* the first fragment has left */
    SEND_RTS_SENT,         /* it awaits the receiver's answer, even if it is cancelled */
    SEND_RKEY_REQUESTED,   /* it registers its buffer and sends the rkey, and then returns to the stage before */
    SEND_CTS_RECEIVED,
    SEND_FIN_RECEIVED,
};

struct send_state {
    uint64_t tag;
    struct payload payload;
    struct send_rkey {
        struct registration *registration; /* a reference, or NULL */
        void *exposure;
        char *unsent; /* NULL, or a copy of the rkey for which the btl had no room */
        uint16_t size;
        bool is_on_request; /* the RTS has said so, and the request has not come yet */
        bool is_confirmed;  /* see confirm_read */
    } rkey;
    uint32_t recv_id;      /* from the CTS, or the request for the rkey */
    uint8_t stage;         /* enum send_stage */
    int8_t status;         /* from the FIN, or for the DATA_ABORT */
    bool is_exposed;       /* the receiver has, or is about to get, an rkey for the buffer */
    bool is_cancelled : 1; /* by the application, after its RTS had left */
    bool is_relayed : 1;   /* the receiver has fetched bytes through its relay buffer */
};
DEFINE_OP_STATE(send_state, struct send_state);

extern const struct op_type send_type;

#define REFUSED_ERROR "the receiver aborted its receive in mid-message"

/* Sends the message's next bytes in the packet that its stage calls for, and finishes the send after the last. */
bool send_emit_bytes(struct op *op);
/* Fails a send that is in the send queue. If its receiver waits for more bytes, its `emit` becomes send_emit_abort. */
void send_break_off(struct op *op, mcax_status_t status, const char *error);
bool send_emit_abort(struct op *op);
/* Its type's `abort`. */
void send_abort(struct op *op);

/* Starts the call's send, in SEND_QUEUED but in no queue yet. Returns NULL, with *status set, if the call must fail. */
struct op *send_create(struct call *call, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                       mcax_status_t *status);
/* Puts it into its peer's send queue, now or once the streams that it depends on have finished. */
void send_submit(struct op *op);

/* The parts of a send's hooks that apply in SEND_AWAITING_EARLIER. */
void notify_on_oldest(struct op *op);
void notify_stop_waiting(struct op *op);

#endif
