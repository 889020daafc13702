/*
 * Sends and receives the core's packets as eager UCX active messages.
 *
 * UCX does not promise to keep active messages in order. So each packet carries a sequence number, and the receiver
 * delivers a peer's packets in that order, buffering any that come too soon.
 *
 * No message sets UCP_AM_SEND_FLAG_REPLY, because the receiver can abort inside UCX if the sender of such a message
 * dies. The header names the receiver's endpoint instead.
 */
#include "ucx.h"

#include <stdlib.h>
#include <string.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

enum {
    SMALL_DESC_SIZE = 256,      /* the buffer of a small send descriptor. A large one has piece_size bytes */
    MAX_SPARE_DESCS = 16,       /* on each free list */
    DESC_OVERHEAD = 1 << 10,    /* added to the cost of each send, so that empty packets count too */
    MAX_PENDING_COST = 1 << 20, /* an endpoint refuses sends while its unfinished ones cost this much */
};

/*
 * An endpoint has at most this many packets in flight, and its receiver reports each quarter of them. A socket's
 * buffers would take a hundred times as many small ones. Many senders could then keep a receiver off its core, and fill
 * its memory, before the core's flow control had reached them.
 */
enum { PACKET_WINDOW = 512, PACKETS_PER_RECEIPT = PACKET_WINDOW / 4 };

/*
 * Control messages are this btl's own packets, and the core never sees them. The first word of their header is 0, which
 * the core's never is, and the second is one of these. They are sequenced like other packets.
 */
enum control_type { CONTROL_HELLO, CONTROL_RECEIPT };

/* In front of every packet on the wire. */
struct am_header {
    mcax_btl_header_t header;
    uint64_t to;  /* the id of the receiver's endpoint */
    uint64_t seq; /* the sequence number */
};

/* A send descriptor. It keeps the header and the data valid until UCX has completed the send. */
struct send_desc {
    struct pool *pool;
    struct packet_ep *ep;
    void *zcopy_token; /* for mcax_btl_return; NULL unless this is a zero-copy send */
    const void *data;  /* the core's buffer in a zero-copy send, and otherwise `bytes` */
    size_t size;
    size_t cost; /* roughly, the memory that this send ties up */
    bool is_large;
    struct send_desc *prev, *next;
    struct am_header am_header;
    char bytes[];
};

/* A copy of a packet that arrived before one with a lower sequence number. */
struct buffered_packet {
    struct am_header am_header;
    size_t size;
    UT_hash_handle hh;
    char bytes[];
};

/* ---- Send descriptors ---- */

static struct send_desc *send_desc_get(struct pool *pool, size_t capacity)
{
    bool is_large = capacity > SMALL_DESC_SIZE;
    struct send_desc *desc = pool->packets.spare_descs[is_large];
    if (desc) {
        pool->packets.spare_descs[is_large] = desc->next;
        pool->packets.spare_counts[is_large]--;
    } else if ((desc = malloc(sizeof *desc + (is_large ? pool->config->piece_size : SMALL_DESC_SIZE))) != NULL) {
        desc->pool = pool;
        desc->is_large = is_large;
    }
    return desc;
}

static void send_desc_put(struct send_desc *desc)
{
    struct pool *pool = desc->pool;
    if (pool->packets.spare_counts[desc->is_large] == MAX_SPARE_DESCS) {
        free(desc);
        return;
    }
    LL_PREPEND(pool->packets.spare_descs[desc->is_large], desc);
    pool->packets.spare_counts[desc->is_large]++;
}

void send_descs_destroy(struct pool *pool)
{
    struct send_desc *desc, *next;
    for (size_t i = 0; i < 2; i++) {
        LL_FOREACH_SAFE(pool->packets.spare_descs[i], desc, next)
            free(desc);
        pool->packets.spare_descs[i] = NULL;
        pool->packets.spare_counts[i] = 0;
    }
    free(pool->packets.reserved_desc);
    pool->packets.reserved_desc = NULL;
}

/* ---- Sending ---- */

static void begin_send(struct endpoint *endpoint, struct send_desc *desc)
{
    desc->ep = endpoint->packets.ep;
    desc->cost = DESC_OVERHEAD + (desc->is_large ? endpoint->pool->config->piece_size : desc->size);
    desc->ep->sends++;
    DL_APPEND(endpoint->packets.pending, desc);
    endpoint->packets.pending_cost += desc->cost;
}

static void finish_send(struct send_desc *desc, ucs_status_t result)
{
    struct packet_ep *ep = desc->ep;
    struct endpoint *endpoint = ep->endpoint;
    if (endpoint) {
        DL_DELETE(endpoint->packets.pending, desc); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
        endpoint->packets.pending_cost -= desc->cost;
    }
    if (result != UCS_OK)
        endpoint_set_error(endpoint, result);
    if (desc->zcopy_token)
        mcax_btl_return(desc->zcopy_token);
    packet_ep_end_send(ep);
    send_desc_put(desc);
}

static void send_completed(void *request, ucs_status_t result, void *desc)
{
    ucp.request_free(request);
    finish_send(desc, result);
}

/*
 * Posts one active message. With a descriptor, UCX may complete it later through send_completed. Without one, it either
 * completes at once or fails, with UCS_ERR_NO_RESOURCE if the transport has no room.
 */
static ucs_status_ptr_t post_am(const struct packet_ep *ep, const struct am_header *am_header, const void *data,
                                size_t size, struct send_desc *desc)
{
    const ucp_request_param_t params = {
        .op_attr_mask =
            UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
            (desc ? UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA : UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL),
        .flags = UCP_AM_SEND_FLAG_EAGER,
        .cb.send = send_completed,
        .user_data = desc,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    /* For a small packet, copying the header and the data into one buffer is cheaper than a gathered write. */
    if (!desc && size <= SMALL_DESC_SIZE) {
        char contiguous[sizeof *am_header + SMALL_DESC_SIZE];
        memcpy(mempcpy(contiguous, am_header, sizeof *am_header), size > 0 ? data : "", size);
        return ucp.am_send_nbx(ep->handle, PACKET_AM_ID, NULL, 0, contiguous, sizeof *am_header + size, &params);
    }
    return ucp.am_send_nbx(ep->handle, PACKET_AM_ID, am_header, sizeof *am_header, data, size, &params);
}

/* Posts the send to UCX or, on an `is_short_only` endpoint, queues it for packets_retry. */
static void submit_send(struct endpoint *endpoint, struct send_desc *desc)
{
    if (endpoint->packets.is_short_only && !endpoint->packets.pending)
        DL_APPEND2(endpoint->pool->packets.backlogged, endpoint, packets.prev, packets.next);
    begin_send(endpoint, desc);
    ucs_status_ptr_t request =
        endpoint->packets.is_short_only ? NULL : post_am(desc->ep, &desc->am_header, desc->data, desc->size, desc);
    if (endpoint->packets.is_short_only || UCS_PTR_IS_PTR(request))
        mcax_btl_need_progress(endpoint->peer);
    else
        finish_send(desc, UCS_PTR_STATUS(request));
}

/* Posts the endpoint's queued sends in order, until UCX has no room. After an error, it fails them instead. */
static bool retry_backlog(struct endpoint *endpoint)
{
    bool made_progress = false;
    struct send_desc *desc, *next;
    DL_FOREACH_SAFE(endpoint->packets.pending, desc, next) {
        ucs_status_t result = endpoint->error;
        if (result == UCS_OK) {
            /* UCS_PTR_STATUS evaluates its argument twice, so the call must stay outside it. */
            ucs_status_ptr_t request = post_am(desc->ep, &desc->am_header, desc->data, desc->size, NULL);
            result = UCS_PTR_STATUS(request);
        }
        if (result == UCS_ERR_NO_RESOURCE)
            return made_progress;
        finish_send(desc, result);
        made_progress = true;
    }
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it is in the list */
    DL_DELETE2(endpoint->pool->packets.backlogged, endpoint, packets.prev, packets.next);
    return true;
}

bool packets_retry(struct pool *pool)
{
    bool made_progress = false;
    struct endpoint *endpoint, *next;
    DL_FOREACH_SAFE2(pool->packets.backlogged, endpoint, next, packets.next)
        made_progress |= retry_backlog(endpoint);
    return made_progress;
}

/* A failed endpoint has no room until ucx_progress has reported the failure to the core. */
static bool has_room(const struct endpoint *endpoint)
{
    return endpoint->error == UCS_OK && endpoint->packets.pending_cost < MAX_PENDING_COST &&
           endpoint->packets.send_seq - endpoint->packets.receipted_seq < PACKET_WINDOW;
}

/*
 * Gives the packet the next sequence number and sends it. The data is copied into a descriptor, unless this is a
 * zero-copy send, the core has built it in the buffer from ucx_reserve, or a short send completes at once.
 */
static mcax_status_t send_sequenced(struct endpoint *endpoint, const mcax_btl_header_t *header, const void *data,
                                    size_t size, void *zcopy_token)
{
    const struct am_header am_header = {*header, endpoint->their_id, endpoint->packets.send_seq};
    if (endpoint->packets.is_short_only && !endpoint->packets.pending &&
        post_am(endpoint->packets.ep, &am_header, data, size, NULL) == NULL) {
        endpoint->packets.send_seq++;
        if (zcopy_token)
            mcax_btl_return(zcopy_token);
        return MCAX_OK;
    }

    struct send_desc *desc = endpoint->pool->packets.reserved_desc;
    if (desc && data == desc->bytes)
        endpoint->pool->packets.reserved_desc = NULL;
    else
        desc = send_desc_get(endpoint->pool, zcopy_token ? 0 : size);
    if (!desc)
        return mcax_fail(MCAX_NO_RESOURCE, "out of memory for a UCX send descriptor");
    if (!zcopy_token && data != desc->bytes && size > 0)
        memcpy(desc->bytes, data, size);
    desc->am_header = am_header;
    desc->zcopy_token = zcopy_token;
    desc->data = zcopy_token ? data : desc->bytes;
    desc->size = size;
    endpoint->packets.send_seq++;
    submit_send(endpoint, desc);
    return MCAX_OK;
}

static void send_control(struct endpoint *endpoint, enum control_type type)
{
    if (endpoint->error == UCS_OK &&
        send_sequenced(endpoint, &(mcax_btl_header_t){{0, type}}, NULL, 0, NULL) != MCAX_OK)
        endpoint_set_error(endpoint, UCS_ERR_NO_MEMORY);
}

mcax_status_t ucx_send_zcopy(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data,
                             size_t size, void *zcopy_token)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    mcax_status_t status = has_room(endpoint) ? send_sequenced(endpoint, header, data, size, zcopy_token) : MCAX_BUSY;
    if (status == MCAX_OK)
        update_counter(endpoint->pool, COUNT_PACKET_BYTES, (int64_t)size);
    return status;
}

mcax_status_t ucx_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size)
{
    return ucx_send_zcopy(endpoint, lane, header, data, size, NULL);
}

void *ucx_reserve(void *opaque, unsigned lane, size_t size)
{
    (void)lane;
    (void)size;
    struct endpoint *endpoint = opaque;
    struct pool *pool = endpoint->pool;
    if (!has_room(endpoint))
        return NULL;
    if (!pool->packets.reserved_desc && !(pool->packets.reserved_desc = send_desc_get(pool, pool->config->piece_size)))
        endpoint_set_error(endpoint, UCS_ERR_NO_MEMORY);
    return pool->packets.reserved_desc ? pool->packets.reserved_desc->bytes : NULL;
}

void packet_send_hello(struct endpoint *endpoint)
{
    send_control(endpoint, CONTROL_HELLO);
}

/* ---- Receiving ---- */

/* Handles the packet that is next in sequence. */
static void deliver_in_order(struct endpoint *endpoint, const struct am_header *am_header, const void *data,
                             size_t size)
{
    endpoint->packets.recv_seq++;
    if (am_header->header.words[0] != 0) {
        mcax_btl_deliver(endpoint->peer, &am_header->header, data, size);
    } else if (am_header->header.words[1] == CONTROL_HELLO) {
        endpoint->has_received_hello = true;
        endpoint_check_connected(endpoint);
    } else if (am_header->header.words[1] == CONTROL_RECEIPT) {
        endpoint->packets.receipted_seq += PACKETS_PER_RECEIPT;
    }
    if (endpoint->packets.recv_seq % PACKETS_PER_RECEIPT == 0 && endpoint->packets.ep)
        send_control(endpoint, CONTROL_RECEIPT);
}

/* Keeps a copy of a packet until its turn. */
static void buffer_out_of_order(struct endpoint *endpoint, const struct am_header *am_header, const void *data,
                                size_t size)
{
    update_counter(endpoint->pool, COUNT_REORDERED, 1);
    struct buffered_packet *packet = malloc(sizeof *packet + size);
    if (!packet) {
        endpoint_set_error(endpoint, UCS_ERR_NO_MEMORY);
        return;
    }
    *packet = (struct buffered_packet){.am_header = *am_header, .size = size};
    if (size > 0)
        memcpy(packet->bytes, data, size);
    HASH_ADD(hh, endpoint->packets.out_of_order, am_header.seq, sizeof am_header->seq, packet);
    if (!packet->hh.tbl) {
        free(packet);
        endpoint_set_error(endpoint, UCS_ERR_NO_MEMORY);
    }
}

ucs_status_t packet_am_handler(void *opaque, const void *header, size_t header_size, void *data, size_t size,
                               const ucp_am_recv_param_t *param)
{
    const struct pool *pool = opaque;
    struct am_header am_header;
    /* post_am sends a small packet with its header at the front of the data. */
    if (header_size == 0 && size >= sizeof am_header) {
        header = data;
        header_size = sizeof am_header;
        data = (char *)data + sizeof am_header;
        size -= sizeof am_header;
    }
    if (header_size != sizeof am_header || (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    memcpy(&am_header, header, sizeof am_header);
    struct endpoint *endpoint = ptr_array_get(&pool->endpoints.array, (uint32_t)am_header.to);
    if (!endpoint || endpoint->id != am_header.to) /* a late packet of a connection that has ended */
        return UCS_OK;
    if (am_header.seq != endpoint->packets.recv_seq) {
        buffer_out_of_order(endpoint, &am_header, data, size);
        return UCS_OK;
    }

    deliver_in_order(endpoint, &am_header, data, size);
    while (endpoint->packets.out_of_order) {
        struct buffered_packet *packet;
        HASH_FIND(hh, endpoint->packets.out_of_order, &endpoint->packets.recv_seq, sizeof endpoint->packets.recv_seq,
                  packet);
        if (!packet)
            break;
        HASH_DEL(endpoint->packets.out_of_order, packet);
        deliver_in_order(endpoint, &packet->am_header, packet->bytes, packet->size);
        free(packet);
    }
    return UCS_OK;
}

/* The eps are closed, so UCX reads no more of the buffers, even for sends whose callback has not run yet. */
void packets_discard(struct endpoint *endpoint)
{
    struct send_desc *desc;
    DL_FOREACH(endpoint->packets.pending, desc) {
        if (desc->zcopy_token)
            mcax_btl_return(desc->zcopy_token);
        desc->zcopy_token = NULL;
    }
    struct buffered_packet *packet = endpoint->packets.out_of_order;
    HASH_CLEAR(hh, endpoint->packets.out_of_order);
    for (struct buffered_packet *next; packet; packet = next) {
        next = packet->hh.next;
        free(packet);
    }
}
