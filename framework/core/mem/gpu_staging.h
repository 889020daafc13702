/*
 * Staging: GPU memory travels in packets by way of pinned host buffers, called chunks (gpu_chunk.h). Protocols use it
 * through payload.h. Nothing here waits for the GPU:
 *
 *   - A sender whose next bytes are still on the GPU steps out of its send queue, and returns when they have arrived.
 *   - A receiver copies each packet into a chunk at once, and the chunk goes to the GPU later.
 *   - A copy pins its operation, which therefore completes only after the copy, however it ends.
 *
 * Two limits bound the chunks of one peer: only a few operations read at a time, and bytes for its GPU memory have a
 * window. Packets that count against the window carry IN_WINDOW, and PACKET_WINDOW returns their bytes once they have
 * left the receiver's chunks. Eager messages are bounded by their own credit instead; see flow_hold_credit.
 */
#ifndef CORE_MEM_GPU_STAGING_H
#define CORE_MEM_GPU_STAGING_H

#include "core/mem/mem.h"
#include "core/util/span_cursor.h"

/* ---- From the GPU: gpu_staging_read.c ---- */

/* Part of an operation's GPU buffer. It reads one chunk ahead of the packets. */
struct staging_reader {
    struct op *op;
    struct read_slots *slots; /* NULL, or those of which it has one. It then retains the operation's peer */
    struct read {
        struct chunk *chunk; /* NULL unless it has bytes to send, or is being filled with them */
        size_t consumed;
        bool is_copying;
    } reads[2];           /* the first is being sent while the second fills */
    struct cursor unread; /* what no chunk has been asked to copy yet */
    bool is_open, has_failed;
};

/*
 * For an `emit`: gives the bytes of the operation's spans from `at` on, packed. The spans must last until all have been
 * consumed, and two that touch must lie in one allocation. *size is the most that is wanted, and becomes how many there
 * are. After MCAX_BUSY the operation has left its send queue, and returns to it when there is something new.
 * MCAX_SYSTEM means that the memory cannot be read.
 */
mcax_status_t staging_peek(struct op *op, struct cursor at, struct side side, const char **data, size_t *size);
/* After the last byte the reader closes, and may then be used for other spans. */
void staging_consume(struct op *op, size_t size);
/* No copy may be under way. Does nothing if the reader is closed already. */
void staging_close_reader(struct staging_reader *reader);
/* If the operation has stepped out of its send queue for a chunk or for the window, it returns there now. */
void staging_resume(struct op *op);

/* ---- To the GPU: gpu_staging_write.c ---- */

/* Tracks the writes of one operation, or of some of a peer's puts. It must last until it is idle. */
struct staging_writer {
    struct peer *peer; /* whose bytes they are. It is retained while there are writes */
    struct op *op;     /* is pinned while there are writes, and fails with them. If it is NULL, `on_idle` is called */
    op_fn *resume;     /* NULL, or what to defer for `op` when it is next idle. `op` must be in no queue until then */
    void (*on_idle)(struct staging_writer *writer); /* not inside a btl's call, but it must not call a btl */
    size_t shares;                                  /* stretches of chunks that it has; 0 if it is idle */
    bool has_failed;                                /* from then on its writes are skipped */
    bool starts_range; /* its user sets this if the next byte may be the first of another allocation */
};

/* Copies the bytes into a chunk, to be written to `to` later. Safe inside a btl's call. */
void staging_write(struct staging_writer *writer, mcax_gpu_queue_t *queue, char *to, const void *from, size_t size);

/* Why the context's latest failed copy failed. */
static inline const char *staging_error(const mcax_t *mcax)
{
    return mem_of(mcax)->staging.error ? mem_of(mcax)->staging.error : "cannot copy GPU memory";
}
void staging_set_error(mcax_t *mcax, const char *error);

#define NO_CHUNK_ERROR "no memory is left for a host buffer to stage GPU memory through"

/* ---- The window: gpu_staging_window.c ---- */

/* The packet that fills the window may overrun it, and so has at most this many bytes, besides its list of spans. */
enum { MAX_WINDOWED_BYTES = STAGING_WINDOW / 8 };

/* For the `emit` of an operation that `is_windowed`. After false it has left its send queue, until the window opens. */
bool window_admits(struct op *op);

static inline void window_on_sent(struct peer *peer, size_t size)
{
    peer_mem(peer)->window_used += size;
}

/* A packet with IN_WINDOW has been handled. Returns false if its sender has overrun the window. */
bool window_on_received(struct peer *peer, size_t size);
/* So many of the peer's bytes have entered (positive) or left (negative) our chunks. */
void window_count_staged(struct peer *peer, int64_t change);
/* A packet handler; see dispatch_packet. */
bool window_on_update(struct peer *peer, struct packet packet);

/* A copy begins or ceases to use the operation's buffer. The second may free the operation. */
static inline void staging_pin_op(struct op *op)
{
    op->pins++;
    op->gpu_pins++;
}

static inline void staging_unpin_op(struct op *op)
{
    op->gpu_pins--;
    op_unpin(op);
}

#endif
