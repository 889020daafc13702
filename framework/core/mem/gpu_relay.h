/*
 * The relay: a peer's GPU memory that this process cannot import is staged through GPU memory of mcax's own, so that
 * no byte passes the host. It works between processes on one machine, if the local buffer is GPU memory too.
 *
 * The initiator, or a message's receiver, allocates a relay buffer on its local buffer's GPU and exposes it to the
 * owner. It cuts the transfer into slices, gives each a part of that buffer, and sends a request for each. The owner
 * checks the request, imports the buffer, copies between it and its own memory, and answers. The initiator copies
 * between the relay buffer and its local buffer: before the request for a put, and after the answer for a get.
 *
 * So each process touches only its own memory and the relay buffer. A transfer that is halted need not wait for the
 * owner, and a revocation need not wait for the initiator.
 *
 * gpu_relay.c is the initiator's side, gpu_relay_buffer.c keeps its buffers, and gpu_relay_serve.c is the owner's side.
 */
#ifndef CORE_MEM_GPU_RELAY_H
#define CORE_MEM_GPU_RELAY_H

#include "core/mem/mem.h"

/* ---- Choosing it ---- */

/* Whether this side's settings, and the connection, allow the relay in either role. */
bool relay_is_possible(const struct peer *peer);
/* What the owner tells the peer about this GPU memory, for which the btl has made an rkey or not. */
enum relay_offer relay_make_offer(const struct peer *peer, const mcax_gpu_memory_t *memory, bool has_rkey);
/* Whether this side should use the relay for memory with that offer, if it has no import of it. */
bool relay_accepts_offer(const struct peer *peer, unsigned offer);

/*
 * What zcopy_start takes as the attachment on PATH_GPU_RELAY. *id is the grant for a one-sided operation, and the send
 * for a receive. A span's `remote` is then an offset in the whole region, or in the message.
 */
static inline mcax_btl_attachment_t relay_attachment(uint64_t *id)
{
    return (mcax_btl_attachment_t){.handle = id, .method = "gpu_staged"};
}

/*
 * Whether, for any local GPU, the latest relayed transfer with this peer was declined, and so went through the host. It
 * needs no lock.
 */
static inline bool relay_has_declined(const struct peer *peer)
{
    return atomic_load_explicit(&peer_mem(peer)->relay.has_declined, memory_order_relaxed);
}

/*
 * Logs that GPU memory is relayed, and why: as a warning the first time in a context, and then as information. With
 * `has_rkey`, the reason is that of a failed import.
 */
void relay_log(const struct peer *peer, const char *reason, bool has_rkey);

/* ---- The initiator ---- */

/* For zcopy.c. The second is safe inside a btl's call. */
void relay_start(struct transfer *transfer);
void relay_on_halt(struct transfer *transfer);

/* A packet handler and a frame handler; see dispatch.h. */
bool relay_on_answer(struct peer *peer, struct packet packet, const void *reason, size_t size);
bool relay_on_evicted(struct peer *peer, const struct frame *frame);

void relay_on_peer_gone(struct peer *peer);
/* Frees the buffers for which no helper thread could be started. Every peer is gone. */
void relay_buffers_destroy(mcax_t *mcax);

/* ---- The owner ---- */

/* How the owner's side reaches one kind of memory: regions, or the buffers of sends. */
struct relay_source {
    /* The region or the send that the peer names by `id`, or NULL if it has been revoked or aborted. */
    void *(*find)(struct peer *peer, uint64_t id);
    /* The address of these bytes, and their queue. NULL if the peer may not use them so, or they are not on one GPU. */
    char *(*locate)(void *memory, bool is_put, uint64_t offset, uint64_t size, mcax_gpu_queue_t **queue);
    /* Between these two a copy uses the memory, so the application must not get it back. */
    void (*hold)(void *memory);
    void (*release)(void *memory);
};

/* The handler of PACKET_RELAY and PACKET_RELAY_MESSAGE, and that of FRAME_RELAY_EVICT; see dispatch.h. */
bool relay_serve(struct peer *peer, struct packet packet, const void *data, size_t size,
                 const struct relay_source *source);
bool relay_on_evict(struct peer *peer, const struct frame *frame);

#endif
