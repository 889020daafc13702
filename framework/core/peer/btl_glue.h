/*
 * The core's side of btl.h. Every call into a btl is made here or in btl_glue.c, which also cope with the operations
 * that a btl lacks. None of these functions may be called from inside a btl's call.
 *
 * btl.h keeps its released names, and the core uses the field's: a ticket is a packed rkey, `lend` is a zero-copy send,
 * `take` is recv_inline, and `abandon` is abort_transfers.
 */
#ifndef CORE_PEER_BTL_GLUE_H
#define CORE_PEER_BTL_GLUE_H

#include "core/peer/peer.h"

extern const mcax_btl_ops_t self_btl_ops;

/* ---- The context's btls ---- */

/* Lists the selected btls, and adds each to the pollers. */
mcax_status_t btls_open(mcax_t *mcax);
bool btls_use_network(const mcax_t *mcax);
/* mcax_free is about to release this segment. */
void btls_segment_freed(mcax_t *mcax, const mcax_segment_t *segment);

/* ---- A peer's endpoint ---- */

/* Returns what the btl's `connect` did. After MCAX_OK or MCAX_BUSY the peer has an endpoint. */
mcax_status_t btl_connect(struct peer *peer, struct btl *btl);
/* The connection is up, and `transport.connection` is final. */
void btl_prepare_fast_path(struct peer *peer);
/* Starts or continues to close the endpoint. Returns whether btl_disconnect can follow without blocking. */
bool btl_close(struct peer *peer);
/* Frees the endpoint, if there is one. */
void btl_disconnect(struct peer *peer);
/* Polls the peer's btl, for all of its peers. Returns whether anything happened. */
bool btl_poll(struct peer *peer);
/* May take over the frame's body, and then leaves NULL there. */
void btl_deliver_blob(struct peer *peer, struct frame *frame);
/* Passes on a data socket, or -1 after mcax_fail. */
void btl_take_socket(struct peer *peer, unsigned index, int fd);
/* Fails the peer, because its btl has reported this error on the connection. */
void btl_fail_connection(struct peer *peer, const char *error) __attribute__((cold));

/* ---- Packets ---- */

static inline bool btl_count_sent(struct peer *peer, mcax_status_t status)
{
    if (likely(status == MCAX_OK))
        peer->transport.packets_sent++;
    else if (status != MCAX_BUSY)
        btl_fail_connection(peer, mcax_last_error());
    return status == MCAX_OK;
}

/* Hands one packet to the btl, which copies it. Returns false if the btl has no room, or has failed the peer. */
static inline bool btl_send(struct peer *peer, unsigned lane, struct packet packet, const void *data, size_t size)
{
    mcax_btl_header_t header = packet_encode(packet);
    return btl_count_sent(peer, peer->transport.send(peer->transport.connection.endpoint, lane, &header, data, size));
}

/* Like btl_send, for bytes of the operation's own buffer. If the btl sends them with no copy, it pins the operation. */
bool btl_send_zcopy(struct op *op, struct packet packet, const void *data, size_t size);

/* The most that btl_reserve can give. */
static inline size_t btl_max_reserve(const struct peer *peer)
{
    size_t most = peer->transport.connection.max_send_size;
    return peer->transport.btl->ops->reserve ? most : smaller(most, sizeof peers_of(peer->mcax)->scratch);
}

/* Where to assemble the data for the next btl_send, or NULL if the btl has no room for it now. */
char *btl_reserve(struct peer *peer, unsigned lane, size_t size);

static inline bool btl_has_recv_inline(const struct peer *peer)
{
    return peer->transport.recv_inline != NULL;
}

/*
 * If the peer's next packet is a whole eager message with this tag, and fits, copies it to `data` and returns its size.
 * Otherwise returns MCAX_BTL_NO_PACKET or MCAX_BTL_OTHER_PACKET.
 */
static inline ptrdiff_t btl_recv_inline(struct peer *peer, uint64_t tag, void *data, size_t capacity)
{
    struct transport *transport = &peer->transport;
    ptrdiff_t size = transport->recv_inline(transport->connection.endpoint, PACKET_EAGER, tag, data, capacity);
    if (size >= 0)
        transport->packets_received++;
    return size;
}

/* ---- Packets in pieces, for a btl that has `gather` ---- */

static inline bool btl_has_gather(const struct peer *peer)
{
    return peer->transport.btl->ops->can_gather != NULL;
}

mcax_status_t btl_can_gather(struct peer *peer, size_t *most);
/* Like btl_send. If the pieces' owner is the operation itself, they pin it. */
bool btl_gather(struct op *op, struct packet packet, const mcax_btl_pieces_t *data);

/*
 * A question of mcax_btl_place. The protocol that answers it lists the pieces, and sets either `op`, if they lie in
 * that operation's buffer, or else `data->owner`. It changes nothing else: the packet's handler still runs, once the
 * bytes are there, and gets NULL for its data.
 */
struct placement {
    mcax_btl_pieces_t *data;
    size_t capacity;
    struct op *op;
};

/* Adds a piece. Returns false if there is no room for it. */
static inline bool placement_add(struct placement *placement, char *base, size_t size)
{
    mcax_btl_pieces_t *data = placement->data;
    if (data->count == placement->capacity)
        return false;
    data->pieces[data->count++] = (struct iovec){base, size};
    return true;
}

/*
 * After this the btl touches none of the pieces that have this owner, or none at all if that is NULL. The operations
 * that they had pinned may finish during the call.
 */
void btl_recall(struct peer *peer, const void *owner);
op_fn btl_recall_op;

/* ---- Direct access to memory ---- */

/* Whether the btl takes memory of this size and kind at all. */
static inline bool btl_may_expose(const struct peer *peer, size_t size, bool is_gpu)
{
    return peer->transport.btl->ops->expose && size > 0 && (!is_gpu || peer->transport.connection.takes_gpu_memory);
}

/* Whether a failed `expose` says why for host memory too. */
static inline bool btl_explains_host_memory(const struct peer *peer)
{
    return peer->transport.btl->ops->register_memory != NULL;
}

/*
 * Exposes our memory to the peer, and packs the rkey for it into `rkey`, which has MCAX_BTL_MAX_TICKET bytes. After
 * true the peer can touch the memory until btl_unexpose. After false *rkey_size is 0, and *exposure is NULL.
 */
bool btl_pack_rkey(struct peer *peer, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size, void **exposure,
                   struct reason *why_not);
/* Accepts NULL. */
void btl_unexpose(struct peer *peer, void *exposure);

/* Turns the peer's rkey for `size` bytes into an attachment. After true, btl_detach must follow. */
bool btl_unpack_rkey(struct peer *peer, const void *rkey, size_t rkey_size, size_t size,
                     mcax_btl_attachment_t *attachment, struct reason *why_not);

static inline bool btl_has_import_gpu(const struct peer *peer)
{
    return peer->transport.btl->ops->import_gpu != NULL;
}

/* Returns what the btl's `import_gpu` did, or else its `attach`. After a success, btl_detach must follow. */
mcax_status_t btl_import_gpu(struct peer *peer, mcax_btl_import_t *import);
void btl_cancel_import(struct peer *peer, mcax_btl_import_t *import);
void btl_detach(struct peer *peer, const mcax_btl_attachment_t *attachment);
/* Closes this process's imports of this range of the peer's GPU memory, each as soon as it is detached. */
void btl_evict(struct peer *peer, uint64_t address, uint64_t size);

/* Whether the btl has a `transfer` operation that takes this kind of local buffer. */
static inline bool btl_can_transfer(const struct peer *peer, bool is_local_gpu)
{
    return peer->transport.btl->ops->transfer && (!is_local_gpu || peer->transport.connection.takes_gpu_memory);
}

mcax_status_t btl_transfer(struct peer *peer, const mcax_btl_attachment_t *attachment, mcax_transfer_t *transfer);

static inline bool btl_can_transfer_ranges(const struct peer *peer)
{
    return peer->transport.btl->ops->transfer_ranges != NULL;
}

mcax_status_t btl_transfer_ranges(struct peer *peer, const mcax_btl_attachment_t *const *attachments,
                                  mcax_transfer_t *transfer);
void btl_withdraw(struct peer *peer, mcax_transfer_t *transfer);
void btl_abort_transfers(struct peer *peer);
/* Wakes the peer's threads that sleep in a wait, after this side has changed a word of its through a mapping. */
void btl_wake_peer(struct peer *peer, unsigned lane);

/* The second half of mcax_remote_path when packets carry host memory. */
const char *btl_packet_method(const struct btl *btl);

#endif
