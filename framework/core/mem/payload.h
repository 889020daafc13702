/*
 * An operation's bytes in packets. A message, a put and the answer to a get all send theirs with payload_peek and
 * payload_send, one packet at a time. Packing small spans, staging GPU memory and zero-copy sends happen here, so a
 * protocol only writes the headers.
 */
#ifndef CORE_MEM_PAYLOAD_H
#define CORE_MEM_PAYLOAD_H

#include "core/mem/gpu.h"
#include "core/mem/guard.h"
#include "core/peer/btl_glue.h"

/* What an operation has yet to send, from `op->data`. It lives in the operation's state, and so never moves. */
struct payload {
    struct cursor next;
    mcax_span_t only_span; /* what `next` points to if there is just one, which saves an allocation */
    bool is_region;        /* `op->data` is a region's base, so each span's `remote` counts, not its `local` */
    /* Only for a guarded region whose bytes are gathered; see start_populating. */
    bool has_missing_page; /* so the rest is copied, which finds out why */
    uint32_t populated;    /* how many bytes from `next` on have been faulted in for the next packet */
};

/* A list of more than one span must last as long as the operation. No span is empty. */
static inline void payload_init(struct payload *payload, const mcax_span_t *spans, size_t count, bool is_region)
{
    if (count == 1)
        payload->only_span = *spans;
    if (count <= 1)
        spans = &payload->only_span;
    payload->next = (struct cursor){spans, spans + count, 0};
    payload->is_region = is_region;
    if (is_region) {
        payload->has_missing_page = false;
        payload->populated = 0;
    }
}

/* How a packet carries bytes of several spans. */
enum packing {
    PACK_BYTES,        /* back to back, for a receiver that has the list of spans */
    PACK_WITH_OFFSETS, /* behind a list of struct putv_entry, as in PACKET_PUTV */
};

/* The data of one packet. It is valid until the next call for the same peer, and must not be copied. */
struct fragment {
    const char *data;
    size_t size;
    size_t entries;      /* how many struct putv_entry `data` starts with; 0 if it is only bytes */
    struct cursor after; /* the payload's position once this is sent */
    bool is_in_place;    /* `data` is in the application's own buffer, and so can be sent with no copy */
    /*
     * If `gathered.count` is not 0, the btl is to read the bytes from these pieces, and `data` is unused. Their owner
     * is the operation. A service makes it the grant, whose end recalls them.
     */
    mcax_btl_pieces_t gathered;
    uint64_t word; /* where `data` points for a single word of a region, which is loaded atomically */
};

/*
 * Prepares the next packet, but does not advance. Returns MCAX_SYSTEM if GPU memory could not be read, or guarded
 * memory, which sets `op->fault`. It returns MCAX_BUSY if the btl has no room now, or if the operation has stepped out
 * of its send queue to wait for a GPU or for a file's pages. At the payload's end, as for an empty message, the
 * fragment is empty.
 */
mcax_status_t payload_peek(struct op *op, struct payload *payload, enum packing packing, struct fragment *fragment);
/* Sends the fragment and advances, or returns false as btl_send does. */
bool payload_send(struct op *op, struct payload *payload, struct packet header, const struct fragment *fragment);

/*
 * For an `emit` whose payload is all of a GPU buffer that fits in one chunk. After MCAX_OK the operation's buffer is a
 * copy in host memory, which it owns. MCAX_BUSY is as for payload_peek.
 */
mcax_status_t payload_move_to_host(struct op *op, const struct payload *payload);

/* Where received bytes go. */
struct sink {
    struct side side;
    mcax_gpu_queue_t *queue; /* NULL for host memory. Otherwise the bytes are staged; see staging_write */
    struct staging_writer *writer;
    uint8_t *fault; /* NULL unless host memory is guarded. It gets the first enum fault, and later bytes are dropped */
};

/* Whether a read of this size would only flush the caches, and so should bypass them. */
static inline bool payload_exceeds_cache(uint64_t size)
{
    return size >= 2 * mcax_caches().private_size;
}

/* Writes received bytes into the spans from `at` on. Returns false if the spans end first. */
bool payload_store(struct sink sink, struct cursor at, const char *data, size_t size);
/* Lists where payload_store would write the placement's bytes. Returns false if the spans or the room end first. */
bool payload_place(struct placement *placement, struct side side, struct cursor at);

#endif
