/* Storing the bytes of a matched message as its packets arrive. */
#ifndef CORE_MSG_RECV_DATA_H
#define CORE_MSG_RECV_DATA_H

#include "core/mem/gpu.h"
#include "core/msg/match.h"

/* Creates `message->internal_recv`, which stores into `message->data`. Returns false when out of memory. */
bool recv_create_internal(struct peer *peer, struct unexpected *message);

/* Copies bytes into the receive's buffer. Into GPU memory they are staged, and arrive before the receive completes. */
static inline void recv_store(struct op *op, uint64_t offset, const void *data, size_t size)
{
    if (unlikely(op->gpu))
        staging_write(gpu_buffer_writer(op), op->gpu->memory.queue, op->data + offset, data, size);
    else if (size > 0)
        copy_bytes(op->data + offset, data, size);
}

/*
 * Stores the next of `total` bytes that come in packets, and drops what does not fit the buffer. After the last, the
 * receive is filled. `data` is NULL if the btl has placed them. Returns false if there are more than `total`.
 */
bool recv_store_next(struct op *op, uint64_t total, const void *data, size_t size);

/* The receive has matched an eager message, which begins with these bytes. */
void recv_start_eager(struct op *op, struct packet first, const void *data, size_t size);
/* Packet handlers; see dispatch_packet. */
bool recv_on_eager_more(struct peer *peer, struct packet packet, const void *data, size_t size);
bool recv_on_eager_abort(struct peer *peer, struct packet packet);

#define SENDER_ABORTED_ERROR "the sender aborted the message before all of it had been sent"

/* Makes a matched receive drop whatever else arrives, and stops its message's bytes wherever they are coming from. */
void recv_refuse_rest(struct op *op);

/*
 * The sender is lost: fails the receive, and frees an internal one's message too. If a transfer is writing the buffer,
 * this does nothing, and is called again when that has ended.
 */
void recv_abandon(struct op *op);

#endif
