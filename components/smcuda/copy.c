/* Copies through a mapping. Scattered blocks defeat the processor's prefetcher, and a large batch its caches. */
#include "smcuda.h"

#include <string.h>

enum { LOOK_AHEAD = 4 << 10, MAX_BLOCKS_AHEAD = 12 };

struct block {
    char *to;
    const char *from;
    size_t size;
};

static struct block block_of(mcax_span_t span, const mcax_transfer_t *transfer, char *mapped)
{
    char *local = transfer->base + span.local, *remote = mapped + span.remote;
    return transfer->is_put ? (struct block){remote, local, span.size} : (struct block){local, remote, span.size};
}

uint64_t copy_chunk(const struct chunk *chunk, const mcax_transfer_t *transfer, char *mapped)
{
    const mcax_caches_t caches = mcax_caches();
    /* Scattered destinations are seldom in any cache, so reading them first only costs. */
    size_t cached = transfer->bytes / transfer->count <= LOOK_AHEAD ? 2 * caches.private_size : caches.share;
    bool streams = transfer->bytes >= cached;
    uint64_t bytes = 0;
    for (size_t i = 0, count = chunk_span_count(chunk); i < count; i++) {
        struct block block = block_of(chunk_span(chunk, i), transfer, mapped);
        size_t later = chunk->begin.index + i +
                       (block.size <= LOOK_AHEAD / 8 ? MAX_BLOCKS_AHEAD : 1 + LOOK_AHEAD / (block.size + 1));
        struct block next = later < transfer->count ? block_of(transfer->spans[later], transfer, mapped) : block;
        __builtin_prefetch(next.to, 0, 2); /* for the page walk */
        __builtin_prefetch(next.from, 0, 2);
        if (streams)
            mcax_stream(block.to, block.from, block.size, next.from);
        else
            memcpy(block.to, block.from, block.size);
        bytes += block.size;
    }
    if (streams)
        mcax_stream_end();
    return bytes;
}
