/* The built-in btl between a context and itself. Packets pass through the ready queue, and all memory is mapped. */
#include "core/peer.h"

#include <stdlib.h>

enum { SELF_EAGER_LIMIT = 64 << 10 };

struct ticket {
    void *base;
    mcax_gpu_queue_t *gpu;
};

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

static void arrive(struct op *op)
{
    mcax_btl_header_t header = packet_encode(op->packet);
    mcax_btl_deliver(peer_to_btl(op->peer), &header, op->owned, op->size);
    op_succeed(op);
}

static mcax_status_t self_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                               size_t size)
{
    static const struct op_type packet_type = {0};
    (void)lane;
    struct peer *peer = peer_from_btl(endpoint);
    void *copy = size > 0 ? malloc(size) : NULL;
    struct op *op = copy || size == 0 ? op_create(peer->mcax, &packet_type, peer) : NULL;
    if (!op) {
        free(copy);
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a message to this context itself");
    }
    if (copy)
        op->owned = memcpy(copy, data, size);
    op->packet = packet_decode(header);
    op->size = size;
    op_soon(op, arrive);
    return MCAX_OK;
}

static mcax_status_t self_expose(void *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                                 void **exposure)
{
    (void)endpoint, (void)exposure;
    *ticket_size = sizeof(struct ticket);
    memcpy(ticket, &(struct ticket){memory->base, memory->gpu ? memory->gpu->queue : NULL}, *ticket_size);
    return MCAX_OK;
}

static mcax_status_t self_attach(void *endpoint, const void *ticket, size_t ticket_size, size_t size,
                                 mcax_btl_attachment_t *attachment)
{
    (void)endpoint, (void)ticket_size, (void)size;
    struct ticket given;
    memcpy(&given, ticket, sizeof given);
    *attachment = (mcax_btl_attachment_t){.mapped = given.base, .method = "mapped", .gpu = given.gpu};
    return MCAX_OK;
}

const mcax_btl_ops_t self_btl_ops = {
    .size = sizeof self_btl_ops,
    .connect = self_connect,
    .disconnect = self_disconnect,
    .send = self_send,
    .expose = self_expose,
    .attach = self_attach,
};
