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
#include "link/address.h"
#include "mca/identity.h"

#include <mcax/btl.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "mcax runs on little-endian machines");

/*
 * This bit is set in the type of each request: a packet whose sender waits for the answer. It wakes the receiver's
 * progress thread. Other packets can wait until a thread of the receiver's polls or waits for them.
 */
enum { URGENT = 0x80 };

/*
 * This bit is added to the type of a packet whose data may be for GPU memory, unless it is an eager message. It counts
 * against STAGING_WINDOW: no such packet may be sent while that many of their bytes have not been returned.
 */
enum { IN_WINDOW = 0x40, STAGING_WINDOW = 8 << 20 };
/* In the `detail` of a CTS, a GET or a RUN: the data that answers it must carry IN_WINDOW. */
enum { WANTS_WINDOW = 2 };
/* In that of a CTS, GET, PUT, PUTV or RUN: a zero-copy transfer of these bytes has faulted; see mem/guard.h. */
enum { WANTS_GUARD = 4 };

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
    /* Receiver to sender: ends a rendezvous in which no CTS asked for bytes. op: the send, detail: -status. After a
     * read, a and b hold its struct method. */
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
    /* Target to initiator: the next bytes of a run that is read. op: the run. */
    PACKET_RUN_GET_DATA,
    /*
     * Target to initiator: ends a put, an atomic, a signal or a failed get; with MCAX_CANCELLED it answers a
     * PACKET_WITHDRAW. op: that request, a: an atomic's old value or else an enum fault, detail: -status.
     */
    PACKET_ACK,
    /* Initiator to target: a word that it may be waiting for has changed. Only for a btl that lacks `wake_peer`. */
    PACKET_WAKE,

    /*
     * Sender to receiver: request to send. op: the send, a: tag, b: size, detail: RTS_* flags, data: an rkey or none.
     */
    PACKET_RTS = URGENT,
    /*
     * Receiver to sender: clear to send, as DATA. op: the send, a: the receive, b: how many bytes it wants. After
     * RTS_WANTS_CONFIRMATION that may be 0. An empty DATA answers that, and the FIN follows.
     */
    PACKET_CTS,
    /* Sender to receiver: withdraws an RTS. A FIN answers it, unless the RTS was matched. op: the send, a: tag. */
    PACKET_RTS_CANCEL,
    /* Receiver to sender: it wants no more DATA. Ignored if all has been sent. op: the send, a: the receive. */
    PACKET_DATA_REFUSAL,
    /* The same for an eager message. `op` and `detail` are those of its first fragment. */
    PACKET_EAGER_REFUSAL,
    /* Initiator to target: bytes for one span. op: the put, a: grant, b: offset, detail: 1 if it is the last. */
    PACKET_PUT,
    /*
     * Like PACKET_PUT, for several spans of a flat region. b: their number, data: a struct putv_entry for each, and
     * then all their bytes.
     */
    PACKET_PUTV,
    /* Initiator to target, on a flat region. op: the get, a: grant, b: the index of its first span, data: spans. */
    PACKET_GET,
    /* Initiator to target. op: the atomic, a: grant, b: offset, data: a struct atomic. */
    PACKET_ATOMIC,
    /* The same, behind the puts of the same `op`, none of which is marked as the last. It also wakes waiters. */
    PACKET_SIGNAL,
    /*
     * Initiator to target: describes a run, which is a stretch of a batch. op: the run, a: grant, detail: 1 if it is
     * a put, data: a struct run_description, its strides, and spans.
     */
    PACKET_RUN,
    /* Initiator to target: the next bytes of a run that is written. op: the run, detail: whether they are the last. */
    PACKET_RUN_PUT_DATA,
    /* Initiator to target: stop serving the request `op`, and send nothing for it after the ACK of this. */
    PACKET_WITHDRAW,
    /* Receiver to sender: hold back further messages with one tag. a: that tag, or NO_TAG to end the pause. */
    PACKET_PAUSE,
    /* Several urgent packets that have no data, in one, so that they cost one wake-up. data: their encoded headers. */
    PACKET_BUNDLE,
    /* Receiver to sender, after RTS_RKEY_ON_REQUEST. An RKEY or a DATA_ABORT answers it. op: the send, a: the receive.
     */
    PACKET_RKEY_REQUEST,
    /* Sender to receiver: what the RTS had left open. op: the receive, detail: RTS_* flags, data: an rkey or none. */
    PACKET_RKEY,
    /* Receiver to sender, or target to initiator: `a` bytes of STAGING_WINDOW are free again. */
    PACKET_WINDOW,
    /*
     * Initiator to target: copy between the region and the initiator's relay buffer; see mem/gpu_relay.h. op: the
     * slice, a: grant, b: the buffer's size, detail: whether it is a put, data: a struct relay_request, its spans, and
     * the buffer's rkey. A span's `local` is an offset in the buffer.
     */
    PACKET_RELAY,
    /* Receiver to sender: the same for a rendezvous message, ahead of its FIN or CTS. a: the send. */
    PACKET_RELAY_MESSAGE,
    /*
     * Answers either, once nothing touches the buffer for it. op: the slice, data: the reason for a failure, detail:
     * -status. MCAX_UNREACHABLE means that the buffer cannot be imported.
     */
    PACKET_RELAY_ANSWER,
};

enum {
    RTS_HAS_RKEY = 1,
    RTS_IS_GPU = 2,
    RTS_LACKS_CREDIT = 4,    /* it is small enough to be eager, so the receiver may fetch it before a receive matches */
    RTS_RKEY_ON_REQUEST = 8, /* the sender has yet to register the buffer, and does so once a receive has matched */
    RTS_WANTS_CONFIRMATION = 16 /* the rkey outlives the send; see on_read_ended in msg/rndv_recv.c */
};

/* Whether the owner of GPU memory serves the relay for it. The flags of an RTS hold this in their top two bits. */
enum relay_offer {
    RELAY_NOT_OFFERED,
    RELAY_OFFERED,
    RELAY_OFFERED_ACROSS_NAMESPACES, /* only if the peer cannot see the owner's pid */
};
enum { RTS_RELAY_SHIFT = 6, MAX_RELAY_SPANS = 1024 };

struct relay_request {
    uint32_t span_count, rkey_size;
};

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

/* The same for runs, whether they are read or written. Those take the target about 6 MiB too. */
enum { RUN_WINDOW = 256, MAX_RUN_SPANS = 512 };

/* `length` bytes of a pattern, from its byte number `start`; see rma/pattern.h. */
struct run_description {
    uint64_t start, length;
    uint32_t stride_count, outer;
};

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
    FRAME_ATTACHED,   /* the answer, in as many frames as its ranges need: struct attach_reply */
    FRAME_REVOKE,     /* target to initiator: uint64_t, the remote. FRAME_DETACH answers it */
    FRAME_DETACH,     /* initiator to target: uint64_t, the grant. The initiator no longer touches the region */
    FRAME_EVICT,      /* to a peer that imported GPU memory: struct eviction. FRAME_DETACH answers it */
    FRAME_HEARTBEAT,  /* struct heartbeat; only over TCP */
    FRAME_DORMANCY,   /* initiator to target: empty. Its descriptor holds the words of rma/dormancy.h */
    FRAME_REASON,     /* an error message: why the sender is about to drop the connection */

    FRAME_RELAY_EVICT,   /* to a peer that imported a relay buffer: struct eviction, with the buffer's id as `grant` */
    FRAME_RELAY_EVICTED, /* the answer, once its imports are closed: uint64_t, that id */

    /* See data_socket.h. On the link, the frame's argument is the btl's index, and its body a struct socket_notice. */
    FRAME_SOCKET_REQUEST, /* from the side that dialled the link: asks for an offer */
    FRAME_SOCKET_OFFER,   /* from the other side. A struct socket_offer, which begins with the notice */
    FRAME_SOCKET_FAILURE, /* the socket will not come. An error message follows the notice. The listener echoes it */
    FRAME_SOCKET_HELLO,   /* the first frame on a data socket: struct socket_hello. FRAME_REFUSAL may answer it */
    FRAME_SOCKET_WELCOME, /* the answer, and the core's last frame on that socket: the offer's `welcome_token` */

    /* Target to initiator: uint64_t, the remote. The cause of the revocation that follows; see rma/remap.h. */
    FRAME_REMAPPED,
    FRAME_EVICT_ALL, /* like FRAME_EVICT, for all of the sender's GPU memory: uint64_t, its operation */
    FRAME_EVICTED,   /* the answer, with the same word */

    /* These have a connection of their own; see lookup_wire.h. The first, with its wire version, never changes. */
    FRAME_LOOKUP = 128,
    FRAME_CHALLENGE,
    FRAME_QUERY,
    FRAME_ANSWER,
    FRAME_DENIAL,
};

enum { MAX_BTLS = 32, MAX_BTL_NAME = 60, MAX_ABSENCES = 4 };

struct hello {
    uint32_t wire_version, btl_count;
    uint64_t from, to;  /* the ids of the two contexts */
    uint64_t secret[2]; /* of the side that listens, in both directions */
    uint64_t eager_budget;
    int64_t peer_timeout; /* tells the other side how often to send heartbeats */

    /* The sender's word for who it is. It serves only for messages. */
    int32_t pid, rank;
    char host_name[IDENTITY_HOST_SIZE - 1]; /* not terminated if it fills the array */
    uint64_t kernel;                        /* as in struct identity */

    struct hello_btl {
        char name[MAX_BTL_NAME]; /* cut to fit, and so not always terminated */
        int32_t priority;
    } btls[MAX_BTLS]; /* only the first `btl_count` are sent. Up to MAX_ABSENCES of the next struct follow them */
};

/* A btl that the sender has found and does not use. Neither text need be terminated. */
struct absence {
    char name[MAX_BTL_NAME];
    uint8_t is_excluded; /* by the parameter btl, as opposed to being unable to run */
    char reason[323];
};

struct heartbeat {
    uint64_t packets_sent; /* in all, so that the receiver can tell whether packets are overdue */
    uint64_t is_closing;   /* the sender has lost the receiver, and takes no more packets from it */
};

struct socket_notice {
    uint64_t index; /* as in mcax_btl_request_socket */
};

struct socket_hello {
    uint64_t peer, index; /* the listener's id for the peer that dials, and which of that peer's sockets this is */
    uint64_t token[2];    /* random, and good for this socket only */
};

/* A loopback port, and the hosts of one more port. */
enum { MAX_SOCKET_TARGETS = MAX_HOSTS + 1 };

struct socket_offer {
    struct socket_notice notice;
    struct socket_hello hello; /* to be sent as it is */
    uint64_t welcome_token[2];
    /* Where to dial; only those in use are sent. A host of size 0, or a port of 0, is the one dialled for the link. */
    struct host_port targets[MAX_SOCKET_TARGETS];
};

struct attach_request {
    uint64_t region, secret; /* from the key, as the next is */
    struct region_shape shape;
    uint64_t remote; /* the initiator's id for this attach */
};

/* After MCAX_OK, the entries of the next ranges follow. A revocation can end the reply early, with a failure. */
struct attach_reply {
    uint64_t remote, grant;
    int32_t status;
    uint32_t range_count; /* in all the frames. Empty ranges are left out, unless the whole region is empty */
};

/* The rkey follows. For memory that has none, the reason may, as text. */
struct range_entry {
    uint64_t size;
    uint32_t rkey_size;
    uint8_t has_rkey, gpu, misalignment; /* the last two are as in struct region_shape */
    uint8_t relay;                       /* enum relay_offer */
};

/* With what follows it, and with padding up to the next entry. */
static inline size_t range_entry_size(const struct range_entry *entry)
{
    return sizeof *entry + ((size_t)entry->rkey_size + 7) / 8 * 8;
}

/* Close every import of this range of the sender's GPU memory, and then release `grant`. */
struct eviction {
    uint64_t grant, address, size;
};

_Static_assert(sizeof(struct atomic) == 24 && sizeof(mcax_span_t) == 24 && offsetof(struct hello, btls) == 136 &&
                   sizeof(struct absence) == 384 && sizeof(struct hello_btl) == 64 &&
                   sizeof(struct attach_request) == 40 && sizeof(struct range_entry) == 16 &&
                   offsetof(struct socket_offer, targets) == 56 && sizeof(struct host_port) == 20,
               "a change here needs a new WIRE_VERSION");

#endif
