/*
 * The choice of a channel for each direct GPU copy. A channel is one of a queue's streams, so its copies run in order,
 * and those of different channels side by side. Short copies, long copies and copies that wait for a stream of the
 * application's each have channels of their own. Everything here needs the lock.
 */
#ifndef CORE_MEM_GPU_CHANNEL_H
#define CORE_MEM_GPU_CHANNEL_H

#include "core/mem/mem.h"

/* A copy with host memory that is not pinned, or not yet, blocks its job. All of those share this channel. */
enum { PAGEABLE_CHANNEL = MCAX_GPU_STAGING_CHANNEL + 1 };

/*
 * A stream holds about a thousand commands, and a call that adds another then waits. Each span may be a command, and so
 * are each copy's event and its wait for a stream. So a copy is queued under the lock only on a channel with few spans.
 */
enum { MAX_QUICK_SPANS = 4, MAX_QUICK_CHANNEL_SPANS = 128 };

/* What is known of one channel of one queue. */
struct gpu_channel {
    unsigned index;
    size_t copies, long_copies; /* that have not ended */
    uint64_t bytes, spans;      /* of those */
    const struct peer *peer;    /* of the copy that last found it idle. It is only compared */

    /* For a channel that waits for the application's streams. Serials are those of mcax_after_stream's operations. */
    uint64_t stream, serial;  /* of the mark that its newest copy is behind */
    uint64_t followed_serial; /* of the latest mark that the GPU has been told to wait for */

    /* For that kind and the pageable channel, whose copies take turns: those that do. A job has the first. */
    struct transfer *line;
};

/* gpu_chunk.c keeps only its `spans`. NULL when out of memory. */
struct gpu_channel *gpu_channel_for_staging(mcax_t *mcax, mcax_gpu_queue_t *queue);

/* These two are for a copy that can start at once. They return NULL when out of memory. */
struct gpu_channel *gpu_channel_for_pageable(mcax_t *mcax, mcax_gpu_queue_t *queue);
struct gpu_channel *gpu_channel_choose(mcax_t *mcax, mcax_gpu_queue_t *queue, const struct peer *peer, uint64_t bytes);
/*
 * For a copy behind the mark with this serial in one of the application's streams. The channel waits for no work that
 * this copy need not wait for. NULL if there is none.
 */
struct gpu_channel *gpu_channel_choose_behind(mcax_t *mcax, mcax_gpu_queue_t *queue, uint64_t stream, uint64_t serial,
                                              uint64_t bytes);

/* A copy counts on its channel from the choice until it has ended. */
void gpu_channel_add_copy(struct gpu_channel *channel, const mcax_transfer_t *copy);
void gpu_channel_remove_copy(struct gpu_channel *channel, const mcax_transfer_t *copy);

void gpu_channels_destroy(mcax_t *mcax);

#endif
