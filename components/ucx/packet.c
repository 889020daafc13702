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
    MAX_JOINED_SIZE = 256,      /* up to this size, a short message's data is copied behind its header */
    MAX_PENDING_COST = 1 << 20, /* an endpoint refuses sends while its unfinished ones cost this much */
};

/*
 * An endpoint has at most this many packets in flight, and its receiver reports each quarter of them. A socket's
 * buffers would take a hundred times as many small ones. Many senders could then keep a receiver off its core, and fill
 * its memory, before the core's flow control had reached them.
 */
enum { PACKET_WINDOW = 512, PACKETS_PER_RECEIPT = PACKET_WINDOW / 4 };

/* A copy of a packet that arrived before one with a lower sequence number. */
struct buffered_packet {
    struct am_header am_header;
    size_t size;
    UT_hash_handle hh;
    char bytes[];
};

/* ---- Sending ---- */

static void begin_send(struct endpoint *endpoint, struct send_desc *desc)
{
    desc->ep = endpoint->packets.ep;
    desc->ep->sends++;
    desc->ep->worker->sends++;
    DL_APPEND(endpoint->packets.pending, desc);
    endpoint->packets.pending_cost += send_desc_cost(desc);
}

static void finish_send(struct send_desc *desc, ucs_status_t result)
{
    struct packet_ep *ep = desc->ep;
    struct endpoint *endpoint = ep->endpoint;
    if (endpoint) {
        DL_DELETE(endpoint->packets.pending, desc); /* NOLINT(clang-analyzer-core.NullDereference): it is in the list */
        endpoint->packets.pending_cost -= send_desc_cost(desc);
    }
    if (result != UCS_OK)
        endpoint_set_error(endpoint, result);
    if (desc->size > MAX_JOINED_SIZE)
        ep->worker->extra_polls = SENDER_EXTRA_POLLS;
    packet_ep_end_send(ep);
    if (result != UCS_OK && desc->zcopy_token && endpoint) {
        LL_PREPEND(endpoint->packets.unsent, desc);
        return;
    }
    if (desc->zcopy_token)
        mcax_btl_return(desc->zcopy_token);
    send_desc_release(desc);
}

void packets_return_unsent(struct endpoint *endpoint)
{
    struct send_desc *desc, *next;
    LL_FOREACH_SAFE(endpoint->packets.unsent, desc, next) {
        mcax_btl_return_unsent(desc->zcopy_token);
        send_desc_release(desc);
    }
    endpoint->packets.unsent = NULL;
}

static void send_completed(void *request, ucs_status_t result, void *desc)
{
    ucp.request_free(request);
    finish_send(desc, result);
}

/*
 * Sends a short active message, whose data UCX writes or copies before it returns. Returns UCS_ERR_NO_RESOURCE if the
 * packet is too large for that, or if the transport has no room.
 */
static ucs_status_t send_short(const struct packet_ep *ep, const struct am_header *am_header, const void *data,
                               size_t size)
{
    static const ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL,
        .flags = UCP_AM_SEND_FLAG_EAGER,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    ucs_status_ptr_t result;       /* UCS_PTR_STATUS evaluates its argument twice, so the calls must stay outside it */
    if (size <= MAX_JOINED_SIZE) { /* cheaper than a gathered write */
        char joined[sizeof *am_header + MAX_JOINED_SIZE];
        memcpy(mempcpy(joined, am_header, sizeof *am_header), size > 0 ? data : "", size);
        result = ucp.am_send_nbx(ep->handle, PACKET_AM_ID, NULL, 0, joined, sizeof *am_header + size, &params);
    } else {
        ep->worker->extra_polls = SENDER_EXTRA_POLLS;
        result = ucp.am_send_nbx(ep->handle, PACKET_AM_ID, am_header, sizeof *am_header, data, size, &params);
    }
    return UCS_PTR_STATUS(result);
}

/* Posts a send that UCX may complete later, through send_completed. */
static ucs_status_ptr_t post_send(const struct endpoint *endpoint, struct send_desc *desc)
{
    const ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_CALLBACK |
                        UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_DATATYPE,
        .flags = UCP_AM_SEND_FLAG_EAGER,
        .cb.send = send_completed,
        .datatype = endpoint->pool->packets.desc_datatype,
        .user_data = desc,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    return ucp.am_send_nbx(desc->ep->handle, PACKET_AM_ID, &desc->am_header, sizeof desc->am_header, desc, 1, &params);
}

/* Posts the send to UCX or, over TCP, queues it for packets_retry. */
static void submit_send(struct endpoint *endpoint, struct send_desc *desc)
{
    const bool is_queued = endpoint->packets.uses_tcp;
    if (is_queued && !endpoint->packets.pending)
        DL_APPEND2(endpoint->pool->packets.backlogged, endpoint, packets.prev, packets.next);
    begin_send(endpoint, desc);
    ucs_status_ptr_t request = is_queued ? NULL : post_send(endpoint, desc);
    if (is_queued || UCS_PTR_IS_PTR(request))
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
        if (result == UCS_OK)
            result = send_short(desc->ep, &desc->am_header, desc->data, desc->size);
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
    return endpoint->error == UCS_OK && endpoint->packets.ep->handle &&
           endpoint->packets.pending_cost < MAX_PENDING_COST &&
           endpoint->packets.send_seq - endpoint->packets.receipted_seq < PACKET_WINDOW;
}

/* Gives the packet the next sequence number, and sends it. It needs a descriptor unless it can go at once. */
static mcax_status_t send_sequenced(struct endpoint *endpoint, const mcax_btl_header_t *header, const void *data,
                                    size_t size, void *zcopy_token)
{
    struct endpoint_packets *packets = &endpoint->packets;
    const struct am_header am_header = {*header, endpoint->their_id, packets->send_seq};
    if (!packets->pending && send_short(packets->ep, &am_header, data, size) == UCS_OK) {
        packets->send_seq++;
        if (zcopy_token)
            mcax_btl_return(zcopy_token);
        return MCAX_OK;
    }

    struct send_desc *desc = send_desc_create(&endpoint->pool->packets.descs, data, size, zcopy_token);
    if (!desc)
        return mcax_fail(MCAX_NO_RESOURCE, "this process is out of memory for a UCX send descriptor");
    desc->am_header = am_header;
    packets->send_seq++;
    submit_send(endpoint, desc);
    return MCAX_OK;
}

void packet_send_control(struct endpoint *endpoint, enum control_type type)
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
        mcax_count_locked(&endpoint->pool->counters[COUNT_PACKET_BYTES], (int64_t)size);
    return status;
}

mcax_status_t ucx_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size)
{
    return ucx_send_zcopy(endpoint, lane, header, data, size, NULL);
}

void *ucx_reserve(void *opaque, unsigned lane, size_t size)
{
    (void)lane;
    struct endpoint *endpoint = opaque;
    if (!has_room(endpoint))
        return NULL;
    void *buffer = desc_cache_reserve(&endpoint->pool->packets.descs, size);
    if (!buffer)
        endpoint_set_error(endpoint, UCS_ERR_NO_MEMORY);
    return buffer;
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
    if (endpoint->packets.recv_seq % PACKETS_PER_RECEIPT == 0 && endpoint->packets.ep && endpoint->packets.ep->handle)
        packet_send_control(endpoint, CONTROL_RECEIPT);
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
    /* send_short sends a small packet with its header at the front of the data. */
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
    endpoint->module->wakeup.has_arrival |= endpoint->transports.has_rdma;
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

/*
 * A send may be unfinished here, if UCX was slow to complete the close. Its data can go back all the same. No adapter
 * ever reads it, and UCX does so only from the ep's queue, which a forced close empties before it returns.
 */
void packets_discard(struct endpoint *endpoint)
{
    packets_return_unsent(endpoint);
    struct send_desc *desc;
    DL_FOREACH(endpoint->packets.pending, desc) {
        if (desc->zcopy_token)
            mcax_btl_return_unsent(desc->zcopy_token);
        desc->zcopy_token = NULL;
    }
    struct buffered_packet *packet = endpoint->packets.out_of_order;
    HASH_CLEAR(hh, endpoint->packets.out_of_order);
    for (struct buffered_packet *next; packet; packet = next) {
        next = packet->hh.next;
        free(packet);
    }
}
