/*
 * Staging: GPU memory travels in packets by way of pinned host buffers, called chunks. Reading runs one chunk ahead of
 * the packets and writing a few behind, so that the accelerator's copies overlap with the btl's. These functions wait
 * for those copies with the lock held. Protocols use them through payload.h.
 */
#ifndef CORE_MEM_GPU_STAGING_H
#define CORE_MEM_GPU_STAGING_H

#include "core/mem/mem.h"
#include "core/util/span_cursor.h"

/* An eager message from a GPU always fits in one chunk, so it cannot fail after its first packet has left. */
enum { STAGING_CHUNK_SIZE = 512 << 10 };

/* ---- From the GPU ---- */

struct staging_reader {
    struct chunk *chunks[2]; /* the first is being sent while the second fills. NULL while the reader is closed */
    struct cursor unread;    /* what no chunk has been asked to copy yet */
    struct side side;
};

/* Starts to read the spans from `start` on. They must last until the reader is closed. Close it after a failure too. */
mcax_status_t staging_open_reader(mcax_t *mcax, struct staging_reader *reader, mcax_gpu_queue_t *queue,
                                  struct cursor start, struct side side);
/* Gives the next bytes, packed across spans. *size is the most that is wanted, and becomes how many there are. */
mcax_status_t staging_peek(mcax_t *mcax, struct staging_reader *reader, const char **data, size_t *size);
void staging_consume(struct staging_reader *reader, size_t size);
/* Does nothing if it is closed already. */
void staging_close_reader(mcax_t *mcax, struct staging_reader *reader);

/* ---- To the GPU ---- */

/*
 * Copies the bytes into a chunk, to be written to `to` later. If that write fails, *has_failed is set, so the flag must
 * live until staging_finish_writes. Once it is set, further writes with it are skipped.
 */
void staging_write(mcax_t *mcax, mcax_gpu_queue_t *queue, bool *has_failed, char *to, const void *from, size_t size);
/* Whether a write with this flag is unfinished. */
bool staging_is_writing(const mcax_t *mcax, const bool *has_failed);
/* Afterwards every write is in place, or has set its flag. */
void staging_finish_writes(mcax_t *mcax);
/* Why the latest failed write failed. */
const char *staging_write_error(const mcax_t *mcax);

/* Waits for every read and write, so that staging touches no GPU memory until it is used again. */
void staging_drain(mcax_t *mcax);
void staging_destroy(mcax_t *mcax);

#endif
