/* What two cores say to each other: packets through a btl, and frames over the link. Both are little-endian. */
#ifndef CORE_WIRE_H
#define CORE_WIRE_H

#include <mcax/btl.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "mcax runs on little-endian machines");

/* Marks the packets whose sender waits for an answer, so that they wake a sleeping service thread. */
enum { URGENT = 0x80 };

/* `op` names an operation of the side that started it, except in PACKET_PAYLOAD. */
enum packet_type {
    /*                          op           a            b           detail       data                          */
    PACKET_EAGER = 1,      /* lane         tag          size                     the first bytes               */
    PACKET_MORE,           /* lane                                               the next bytes                */
    PACKET_PAYLOAD,        /* the receive                                        the next bytes                */
    PACKET_RECEIVED,       /* the send                              -status                                    */
    PACKET_FAILED,         /* the receive                           -status                                    */
    PACKET_CREDIT,         /*              bytes                                                               */
    PACKET_GOT,            /* the get      span         offset      is last      bytes, on across spans        */
    PACKET_DONE,           /* the access   old value                -status                                    */
    PACKET_OFFER = URGENT, /* the send     tag          size        OFFER_*      a ticket                      */
    PACKET_PULL,           /* the send     the receive  size                                                   */
    PACKET_WITHDRAW,       /* the send     tag                                                                 */
    PACKET_PUT,            /* the put      hold         offset      is last      bytes                         */
    PACKET_PUTV,           /* the put      hold         count       is last      struct piece each, then bytes */
    PACKET_GET,            /* the get      hold         first span               spans; GOT or DONE ends them  */
    PACKET_ATOMIC,         /* the atomic   hold         offset                   struct atomic                 */
};

enum { OFFER_IS_EXPOSED = 1, OFFER_IS_GPU = 2 };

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

struct piece {
    uint64_t offset, size;
};

/* What an eager message takes from the receiver's budget beyond its bytes. */
enum { ENVELOPE_COST = 128 };

enum { COMPARE_SWAP = 0x100 }; /* beside the values of mcax_atomic_op_t */

struct atomic {
    uint64_t value, expected;
    uint32_t op, width;
};

/* The first three, and the first field of a hello, are the same in every wire version. */
enum frame_type {
    FRAME_HELLO = 1, /* struct hello, and on this machine a life token */
    FRAME_WELCOME,   /* the same, in answer */
    FRAME_REFUSAL,   /* a sentence */
    FRAME_VERDICT,   /* on the btl whose rank is the argument: empty if it has connected, else a sentence */
    FRAME_BLOB,      /* for the btl whose rank is the argument */
    FRAME_GOODBYE,   /* uint64_t, the packets sent in all. Its sender has ceased to touch the other's memory */
    FRAME_ATTACH,    /* struct attach_request */
    FRAME_ATTACHED,  /* struct attach_reply */
    FRAME_REVOKE,    /* uint64_t, the holder's remote */
    FRAME_DETACH,    /* uint64_t, the owner's hold. Its sender has ceased to touch the region */
    FRAME_EVICT,     /* struct eviction; FRAME_DETACH answers it */
    FRAME_HEARTBEAT, /* empty; only over TCP */
};

enum { MAX_BTLS = 32, MAX_BTL_NAME = 60 };

struct hello {
    uint32_t wire_version, btl_count;
    uint64_t from, to, secret[2]; /* the secret is the listener's */
    uint64_t eager_budget;
    int64_t peer_timeout; /* so that the other side beats often enough */
    struct offered_btl {
        char name[MAX_BTL_NAME]; /* cut to fit, and so not always terminated */
        int32_t priority;
    } btls[MAX_BTLS]; /* only `btl_count` travel */
};

struct attach_request {
    uint64_t region, secret, remote;
};

enum { REGION_ON_HOST, REGION_ON_GPU, REGION_ON_GPU_DIRECT_ONLY };

struct attach_reply {
    uint64_t remote, hold, size;
    int32_t status;
    uint8_t access, misalignment, is_exposed, gpu;
    char ticket[MCAX_BTL_MAX_TICKET]; /* only the bytes in use travel; for GPU memory that is not exposed, the reason */
};

struct eviction {
    uint64_t hold, address, size;
};

_Static_assert(sizeof(struct atomic) == 24 && sizeof(mcax_span_t) == 24 && offsetof(struct hello, btls) == 56 &&
                   sizeof(struct offered_btl) == 64 && offsetof(struct attach_reply, ticket) == 32,
               "a change here needs a new WIRE_VERSION");

#endif
