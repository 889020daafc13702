/*
 * The built-in btl between a context and itself. Each packet is copied into an operation and delivered from the ready
 * queue. An rkey is simply the address, so all memory counts as mapped.
 */
#include "core/peer/btl_glue.h"

#include <stdlib.h>

enum { SELF_EAGER_LIMIT = 64 << 10 };

struct self_rkey {
    void *base;
    mcax_gpu_queue_t *gpu;
};

DEFINE_OP_STATE(packet_header, mcax_btl_header_t);

static mcax_status_t self_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                  mcax_btl_connection_t *connection)
{
    (void)module, (void)info;
    *connection = (mcax_btl_connection_t){peer, SELF_EAGER_LIMIT, SELF_EAGER_LIMIT, .takes_gpu_memory = true};
    return MCAX_OK;
}

static void self_disconnect(void *endpoint)
{
    (void)endpoint;
}

static void deliver_own_packet(struct op *op)
{
    mcax_btl_deliver(&op->peer->handle, packet_header(op), op->owned, op->size);
    op_finish(op);
}

static mcax_status_t self_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                               size_t size)
{
    static const struct op_type packet_type = {0};
    (void)lane;
    struct peer *peer = peer_of_handle(endpoint);
    void *copy = size > 0 ? malloc(size) : NULL;
    struct op *op = copy || size == 0 ? peer_adopt_op(peer, op_create(peer->mcax, &packet_type)) : NULL;
    if (!op) {
        free(copy);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a message from this context to itself");
    }
    if (copy)
        op->owned = memcpy(copy, data, size);
    *packet_header(op) = *header;
    op->size = size;
    op_defer(op, deliver_own_packet);
    return MCAX_OK;
}

static mcax_status_t self_pack_rkey(void *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                                    void **exposure)
{
    (void)endpoint, (void)exposure;
    *rkey_size = sizeof(struct self_rkey);
    memcpy(rkey, &(struct self_rkey){memory->base, memory->gpu ? memory->gpu->queue : NULL}, *rkey_size);
    return MCAX_OK;
}

static mcax_status_t self_unpack_rkey(void *endpoint, const void *rkey, size_t rkey_size, size_t size,
                                      mcax_btl_attachment_t *attachment)
{
    (void)endpoint, (void)rkey_size, (void)size;
    struct self_rkey unpacked;
    memcpy(&unpacked, rkey, sizeof unpacked);
    *attachment = (mcax_btl_attachment_t){.mapped = unpacked.base, .method = "mapped", .gpu = unpacked.gpu};
    return MCAX_OK;
}

const mcax_btl_ops_t self_btl_ops = {
    .size = sizeof self_btl_ops,
    .connect = self_connect,
    .disconnect = self_disconnect,
    .send = self_send,
    .expose = self_pack_rkey,
    .attach = self_unpack_rkey,
};
