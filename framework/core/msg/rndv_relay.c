/* How the owner's side of the relay (mem/gpu_relay.h) reaches the buffer of a rendezvous send. */
#include "core/mem/gpu.h"
#include "core/mem/gpu_relay.h"
#include "core/mem/gpu_staging.h"
#include "core/msg/send.h"

/* A request can cross the end of its send, as when that is aborted. */
static void *find_send(struct peer *peer, uint64_t id)
{
    struct op *op = id <= UINT32_MAX ? peer_find_op(peer, (uint32_t)id, &send_type) : NULL;
    return op && send_state(op)->stage == SEND_RTS_SENT && !op->is_aborted ? op : NULL;
}

static char *locate_in_send(void *send, bool is_put, uint64_t offset, uint64_t size, mcax_gpu_queue_t **queue)
{
    const struct op *op = send;
    *queue = op->gpu && !is_put && fits(offset, size, op->size) ? op->gpu->memory.queue : NULL;
    return *queue ? op->data + offset : NULL;
}

/* The receiver knows only that the buffer cannot be shared, so the sender logs why. */
static void pin_send(void *send)
{
    struct op *op = send;
    if (!send_state(op)->is_relayed && op->gpu->memory.unshareable)
        relay_log(op->peer, op->gpu->memory.unshareable, false);
    send_state(op)->is_relayed = true;
    staging_pin_op(op);
}

static void unpin_send(void *send)
{
    staging_unpin_op(send);
}

bool send_on_relay(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    static const struct relay_source sends = {find_send, locate_in_send, pin_send, unpin_send};
    return relay_serve(peer, packet, data, size, &sends);
}
