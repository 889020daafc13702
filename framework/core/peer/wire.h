/*
 * All that two cores say to each other. Packets go through the btl and carry the data. Frames go over the control link
 * and set things up or tear them down. There is no order between a packet and a frame. Both are little-endian.
 *
 * To add a packet or a frame: declare it here, write its handler in msg/ or rma/, add a case for it in dispatch.c,
 * and raise WIRE_VERSION in link/address.h.
 */
#ifndef CORE_PEER_WIRE_H
#define CORE_PEER_WIRE_H

#include "core/util/word.h"

#include <mcax/btl.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "mcax runs on little-endian machines");

/*
 * This bit is set in the type of each request: a packet whose sender waits for the answer. It wakes the receiver's
 * progress thread. Other packets can wait until a thread of the receiver's polls or waits for them.
 */
enum { URGENT = 0x80 };

/* The comments say what the fields of struct packet, and the data behind it, hold. `-status` is a negated status. */
enum packet_type {
    /*
     * Sender to receiver: a message, or the first fragment of one. a: tag, b: the message's size. If more fragments
     * follow, `op` is the sender's lane, and `detail` counts its fragmented messages. In a whole message both must be
     * 0: the core asks a btl's `take` for that first word, and a btl that was built against release 0.1 tells a whole
     * message from a fragment by nothing else.
     */
    PACKET_EAGER = 1,
    /* Sender to receiver: the next fragment of the eager message on the lane `op`. */
    PACKET_EAGER_MORE,
    /* Sender to receiver: no more fragments of the eager message on the lane `op` will come. */
    PACKET_EAGER_ABORT,
    /* Sender to receiver: the next bytes of a rendezvous, after its CTS. op: the receive. */
    PACKET_DATA,
    /* Receiver to sender: ends a rendezvous that had no CTS. op: the send, detail: -status. */
    PACKET_FIN,
    /* Sender to receiver: no more DATA will come. op: the receive, detail: -status. */
    PACKET_DATA_ABORT,
    /* Receiver to sender: `a` bytes of eager_budget are free again. */
    PACKET_CREDIT,
    /*
     * Target to initiator: bytes for a get, which may run on into later spans. op: the get, a: the index of the first
     * span, b: the offset in it, detail: whether this ends the answer to one PACKET_GET.
     */
    PACKET_GET_DATA,
    /*
     * Target to initiator: ends a put, an atomic or a failed PACKET_GET. op: that one, a: old value, detail: -status.
     */
    PACKET_ACK,

    /*
     * Sender to receiver: request to send. op: the send, a: tag, b: size, detail: RTS_* flags, data: an rkey or none.
     */
    PACKET_RTS = URGENT,
    /* Receiver to sender: clear to send, as DATA. op: the send, a: the receive, b: how many bytes it wants. */
    PACKET_CTS,
    /* Sender to receiver: withdraws an RTS. A FIN answers it, unless the RTS was matched. op: the send, a: tag. */
    PACKET_RTS_CANCEL,
    /* Receiver to sender: it wants no more DATA. Ignored if all has been sent. op: the send, a: the receive. */
    PACKET_DATA_REFUSAL,
    /* The same for an eager message. `op` and `detail` are those of its first fragment. */
    PACKET_EAGER_REFUSAL,
    /* Initiator to target: bytes for one span. op: the put, a: grant, b: offset, detail: whether it is the last. */
    PACKET_PUT,
    /*
     * Like PACKET_PUT, for several spans. b: their number, data: a struct putv_entry for each, and then all their
     * bytes.
     */
    PACKET_PUTV,
    /* Initiator to target. op: the get, a: grant, b: the index of the first span in the whole get, data: spans. */
    PACKET_GET,
    /* Initiator to target. op: the atomic, a: grant, b: offset, data: a struct atomic. */
    PACKET_ATOMIC,
    /* Receiver to sender: hold back further messages with one tag. a: that tag, or NO_TAG to end the pause. */
    PACKET_PAUSE,
    /* Several urgent packets that have no data, in one, so that they cost one wake-up. data: their encoded headers. */
    PACKET_BUNDLE,
};

/* LACKS_CREDIT: the message is small enough to be eager, so the receiver may fetch it before a receive matches. */
enum { RTS_HAS_RKEY = 1, RTS_IS_GPU = 2, RTS_LACKS_CREDIT = 4 };

/* The tag that the application may not use. */
#define NO_TAG UINT64_MAX

/* A packet's header. `op` is usually an operation's id, by which the answer finds the operation again. */
struct packet {
    uint8_t type;
    uint16_t detail;
    uint32_t op;
    uint64_t a, b;
};

static inline mcax_btl_header_t packet_encode(struct packet packet)
{
    return (mcax_btl_header_t){
        {packet.type | (uint64_t)packet.detail << 16 | (uint64_t)packet.op << 32, packet.a, packet.b}};
}

static inline struct packet packet_decode(const mcax_btl_header_t *header)
{
    uint64_t first = header->words[0];
    return (struct packet){(uint8_t)first, (uint16_t)(first >> 16), (uint32_t)(first >> 32), header->words[1],
                           header->words[2]};
}

/*
 * The window for gets. An initiator has at most so many PACKET_GETs unanswered at one target, each with at most so many
 * spans. That bounds the target's memory for them at about 6 MiB.
 */
enum { GET_WINDOW = 512, MAX_GET_SPANS = 512 };

/* Where in the region one part of a PACKET_PUTV goes. */
struct putv_entry {
    uint64_t offset, size;
};

/* An eager message is charged this much of the receiver's eager_budget on top of its size. */
enum { ENVELOPE_COST = 128 };

/* The first three, and the first field of a hello, never change, so that any two versions can refuse each other. */
enum frame_type {
    FRAME_HELLO = 1,  /* from the side that dials: struct hello. Over a Unix socket, its descriptor is a life token */
    FRAME_WELCOME,    /* the answer, of the same form */
    FRAME_REFUSAL,    /* or this answer: an error message */
    FRAME_BTL_RESULT, /* for the btl whose index is the frame's argument: empty if it connected, else an error message
                       */
    FRAME_BLOB,       /* from mcax_btl_send_blob, for the btl whose index is the frame's argument */
    FRAME_CLOSE,      /* uint64_t: how many packets were sent in all. The sender no longer touches the other's memory */
    FRAME_ATTACH,     /* initiator to target: struct attach_request */
    FRAME_ATTACHED,   /* the answer: struct attach_reply */
    FRAME_REVOKE,     /* target to initiator: uint64_t, the remote. FRAME_DETACH answers it */
    FRAME_DETACH,     /* initiator to target: uint64_t, the grant. The initiator no longer touches the region */
    FRAME_EVICT,      /* to a peer that imported GPU memory: struct eviction. FRAME_DETACH answers it */
    FRAME_HEARTBEAT,  /* empty; only over TCP */
};

enum { MAX_BTLS = 32, MAX_BTL_NAME = 60 };

struct hello {
    uint32_t wire_version, btl_count;
    uint64_t from, to;  /* the ids of the two contexts */
    uint64_t secret[2]; /* of the side that listens, in both directions */
    uint64_t eager_budget;
    int64_t peer_timeout; /* tells the other side how often to send heartbeats */
    struct hello_btl {
        char name[MAX_BTL_NAME]; /* cut to fit, and so not always terminated */
        int32_t priority;
    } btls[MAX_BTLS]; /* only the first `btl_count` are sent */
};

struct attach_request {
    uint64_t region, secret; /* from the key */
    uint64_t remote;         /* the initiator's id for this attach */
};

/* DIRECT_ONLY: the target has set require_direct. */
enum { REGION_ON_HOST, REGION_ON_GPU, REGION_ON_GPU_DIRECT_ONLY };

struct attach_reply {
    uint64_t remote, grant, size;
    int32_t status;
    uint8_t access;
    uint8_t misalignment; /* the region's address modulo 8, by which the initiator checks an atomic's alignment */
    uint8_t has_rkey;
    uint8_t gpu; /* REGION_ON_* */
    /* Only the bytes in use are sent. For GPU memory with no rkey, they are the reason as text. */
    char rkey[MCAX_BTL_MAX_TICKET];
};

/* Close every import of this range of the sender's GPU memory, and then release `grant`. */
struct eviction {
    uint64_t grant, address, size;
};

_Static_assert(sizeof(struct atomic) == 24 && sizeof(mcax_span_t) == 24 && offsetof(struct hello, btls) == 56 &&
                   sizeof(struct hello_btl) == 64 && offsetof(struct attach_reply, rkey) == 32,
               "a change here needs a new WIRE_VERSION");

#endif
