/*
 * Copies a chunk through a mapping of the peer's segment. The processor cannot predict scattered blocks, so each copy
 * prefetches a later block. A transfer that is larger than the caches uses non-temporal stores.
 */
#include "smcuda.h"

#include <string.h>

enum { LOOK_AHEAD = 4 << 10, MAX_BLOCKS_AHEAD = 12 };

struct block {
    char *to;
    const char *from;
    size_t size;
};

static struct block block_of(mcax_span_t span, const mcax_transfer_t *transfer, const struct unpacked_rkey *rkey)
{
    char *local = transfer->base + span.local, *remote = rkey->mapped + span.remote;
    return transfer->is_put ? (struct block){remote, local, span.size} : (struct block){local, remote, span.size};
}

uint64_t mapped_copy_chunk(const struct chunk *chunk, const mcax_transfer_t *transfer,
                           const struct target_memory *target)
{
    const mcax_caches_t caches = mcax_caches();
    /*
     * A plain store first reads its cache line. Small scattered destinations are seldom cached, so that read is wasted,
     * and they switch to non-temporal stores at a smaller total size.
     */
    size_t non_temporal_threshold =
        transfer->bytes / transfer->count <= LOOK_AHEAD ? 2 * caches.private_size : caches.share;
    bool is_non_temporal = transfer->bytes >= non_temporal_threshold;
    uint64_t bytes = 0;
    for (size_t i = 0, count = chunk_span_count(chunk); i < count; i++) {
        struct block block = block_of(chunk_span(chunk, i), transfer, rkey_of_span(target, chunk->begin.index + i));
        /* Prefetch the block that is about LOOK_AHEAD bytes further on. */
        size_t later = chunk->begin.index + i +
                       (block.size <= LOOK_AHEAD / 8 ? MAX_BLOCKS_AHEAD : 1 + LOOK_AHEAD / (block.size + 1));
        struct block next =
            later < transfer->count ? block_of(transfer->spans[later], transfer, rkey_of_span(target, later)) : block;
        __builtin_prefetch(next.to, 0, 2); /* only to start the page walk early */
        __builtin_prefetch(next.from, 0, 2);
        if (is_non_temporal)
            mcax_stream(block.to, block.from, block.size, next.from);
        else
            memcpy(block.to, block.from, block.size);
        bytes += block.size;
    }
    if (is_non_temporal)
        mcax_stream_end();
    return bytes;
}
