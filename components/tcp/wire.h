/*
 * What two tcp btls say to each other. All of it is little-endian.
 *
 * Data socket 0, the primary, carries a frame for every packet, and so fixes their order. A small packet's data follows
 * its frame. A large packet's data is cut into slices, one for each of a set of stripes, which are the further data
 * sockets. A stripe carries nothing but those slices, in the order of their frames.
 */
#ifndef TCP_WIRE_H
#define TCP_WIRE_H

#include <mcax/btl.h>

enum {
    MAX_STRIPES = MCAX_BTL_MAX_SOCKETS - 1,
    MAX_SEND_SIZE = 1 << 20, /* the most bytes that follow a frame on the primary */
    MAX_SLICE_SIZE = 1 << 20,
};

enum frame_kind {
    FRAME_INLINE,  /* the packet's data follows */
    FRAME_STRIPED, /* a struct striping follows */
    FRAME_GATHERED /* the same, and then the packet's lead. The receiver should place the packet */
};

struct frame {
    uint32_t size; /* of what follows on the primary */
    uint32_t kind;
    mcax_btl_header_t header;
};

/* The slices go on the stripes in rising order, and all but the last have the size that slice_size gives. */
struct striping {
    uint32_t size;    /* of all the slices */
    uint32_t stripes; /* bit i stands for stripe i, which is data socket i + 1 */
};

/* Whole pages, so that a list of pages is not cut in the middle of one. */
static inline size_t slice_size(struct striping striping)
{
    const size_t page = 4096, count = (size_t)__builtin_popcount(striping.stripes);
    return (striping.size + count * page - 1) / (count * page) * page;
}

/* Each side sends this blob when it connects, and again whenever it has been given another stripe. */
struct greeting {
    char magic[8];
    uint32_t version;
    uint32_t stripes; /* those that it has, as above. A stripe is used only once both sides have it */
    uint64_t unused;  /* the example btl of release 0.1, also named tcp, would take 16 bytes for a port */
};

#define GREETING_MAGIC "mcax-tcp"
enum { TCP_WIRE_VERSION = 1 };

_Static_assert(sizeof(struct frame) == 32 && sizeof(struct striping) == 8 && sizeof(struct greeting) == 24,
               "a change here needs a new TCP_WIRE_VERSION");

#endif
