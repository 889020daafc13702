/* The sender's side of a message. */
#ifndef CORE_MSG_SEND_H
#define CORE_MSG_SEND_H

#include "core/mem/payload.h"
#include "core/msg/msg.h"

/* Packet handlers; see dispatch_packet. */
bool send_on_cts(struct peer *peer, struct packet packet);
bool send_on_rkey_request(struct peer *peer, struct packet packet);
bool send_on_fin(struct peer *peer, struct packet packet);
bool send_on_data_refusal(struct peer *peer, struct packet packet);
bool send_on_eager_refusal(struct peer *peer, struct packet packet);
bool send_on_credit(struct peer *peer, struct packet packet);
bool send_on_pause(struct peer *peer, struct packet packet);

/* ---- What notify.c shares with send.c ---- */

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
    uint32_t recv_id;  /* from the CTS, or the request for the rkey */
    uint8_t stage;     /* enum send_stage */
    int8_t status;     /* from the FIN, or for the DATA_ABORT */
    bool is_exposed;   /* the receiver has, or is about to get, an rkey for the buffer */
    bool is_cancelled; /* by the application, after its RTS had left */
};
DEFINE_OP_STATE(send_state, struct send_state);

/* Starts the call's send, in SEND_QUEUED but in no queue yet. Returns NULL, with *status set, if the call must fail. */
struct op *send_create(struct call *call, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                       mcax_status_t *status);
/* Puts it into its peer's send queue, now or once the streams that it depends on have finished. */
void send_submit(struct op *op);

/* The parts of a send's hooks that apply in SEND_AWAITING_EARLIER. */
void notify_on_oldest(struct op *op);
void notify_stop_waiting(struct op *op);

#endif
