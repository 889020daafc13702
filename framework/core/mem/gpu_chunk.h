/*
 * Chunks: the pinned host buffers through which GPU memory is staged, and the accelerator's copies of them. No function
 * here waits for the GPU. Whatever can, which is pinning, unpinning, and starting a copy of many spans, of pageable
 * memory or on a stream that may be full, runs in a job. A copy's end is found by polling.
 */
#ifndef CORE_MEM_GPU_CHUNK_H
#define CORE_MEM_GPU_CHUNK_H

#include "core/mem/gpu.h"

enum { CHUNK_SIZE = 512 << 10 };

struct chunk {
    char *bytes; /* CHUNK_SIZE of them */
    mcax_gpu_queue_t
        *queue; /* of the GPU memory that it copies. It is pinned through this queue, and serves no other */

    /* One copy. Each span's `local` counts from `bytes`, and its `remote` from `base` on the GPU. */
    char *base;
    mcax_span_t *spans;
    size_t count, capacity; /* of spans */
    size_t filled;          /* in bytes */
    bool is_write;          /* to the GPU */
    /* Called outside any btl's call, and never from chunk_start_copy. `error` is NULL after a success. */
    void (*on_end)(struct chunk *chunk, const char *error);
    void *user;

    /* gpu_chunk.c */
    mcax_t *mcax;
    struct gpu_channel *channel; /* counts its spans from when they go to the driver or the job, until their end */
    enum { CHUNK_NEW, CHUNK_PINNED, CHUNK_PAGEABLE } pinning;
    struct gpu_watch watch;
    char *error; /* why the copy did not start, or NULL if there was no memory for that text */
    int64_t idle_since;
    struct chunk *prev, *next;
};

/* An empty chunk, or NULL when out of memory. */
struct chunk *chunk_take(mcax_t *mcax, mcax_gpu_queue_t *queue);
/* Its copy has ended, or was never started. */
void chunk_return(struct chunk *chunk);

/*
 * Adds GPU memory to the copy of a chunk that is not full. Returns how many bytes fit, or 0 when out of memory.
 * Neighbours become one span only if they are `in_one_allocation`, since the driver refuses a span that crosses two.
 */
size_t chunk_add_span(struct chunk *chunk, const char *address, size_t size, bool in_one_allocation);
/* The copy starts once the lock is about to be released. Leave the chunk alone until its `on_end`. */
void chunk_start_copy(struct chunk *chunk);

/* For mcax_shutdown: waits until no copy and no job of this file is left. Releases the lock meanwhile. */
mcax_status_t chunks_await_idle(mcax_t *mcax, struct thread *thread, int64_t deadline);
/* Call it without the lock, after that. */
void chunks_destroy(mcax_t *mcax);

#endif
