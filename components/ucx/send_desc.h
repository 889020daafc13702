/* Send descriptors, which keep a packet's header and data valid until UCX has completed its send. */
#ifndef UCX_SEND_DESC_H
#define UCX_SEND_DESC_H

#include "library.h"

#include <mcax/btl.h>

/* A descriptor's buffer has MIN_DESC_SIZE bytes times a power of two, which is its size class. */
enum { MIN_DESC_SIZE = 256, DESC_CLASSES = 12, MAX_DESC_SIZE = MIN_DESC_SIZE << (DESC_CLASSES - 1) };

/* In front of every packet on the wire. */
struct am_header {
    mcax_btl_header_t header;
    uint64_t to;  /* the id of the receiver's endpoint */
    uint64_t seq; /* the sequence number */
};

struct send_desc {
    struct desc_cache *cache;
    struct packet_ep *ep;
    void *zcopy_token; /* for mcax_btl_return; NULL unless this is a zero-copy send */
    const void *data;  /* the core's buffer in a zero-copy send, and otherwise `bytes` */
    size_t size;
    unsigned size_class;
    struct send_desc *prev, *next;
    struct am_header am_header;
    char bytes[];
};

/* The descriptors that no send uses. All zeros is an empty cache. */
struct desc_cache {
    struct send_desc *spare[DESC_CLASSES]; /* a free list for each size class */
    unsigned counts[DESC_CLASSES];
    struct send_desc *reserved; /* the one whose buffer desc_cache_reserve has handed out */
};

/* Returns a buffer of at least `size` bytes, or NULL if out of memory. It lasts until the next call for this cache. */
void *desc_cache_reserve(struct desc_cache *cache, size_t size);
void desc_cache_empty(struct desc_cache *cache);

/*
 * Returns a descriptor for this data, or NULL if out of memory. The data is copied, unless there is a `zcopy_token` or
 * it already lies in the buffer from desc_cache_reserve.
 */
struct send_desc *send_desc_create(struct desc_cache *cache, const void *data, size_t size, void *zcopy_token);
void send_desc_release(struct send_desc *desc);
/* Roughly, the memory that the send ties up. */
size_t send_desc_cost(const struct send_desc *desc);

/*
 * Creates the UCX datatype whose one element is a descriptor. UCX copies the data of such a send piece by piece into
 * its own registered buffers. So it never registers the data, whatever its size and UCX_ZCOPY_THRESH, and the data may
 * be read-only.
 */
mcax_status_t send_desc_create_datatype(ucp_datatype_t *datatype);

#endif
