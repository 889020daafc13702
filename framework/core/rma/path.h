/* The core's choice of path for one-sided operations. A btl may decline PATH_BTL_TRANSFER, and is then passed over. */
#ifndef CORE_RMA_PATH_H
#define CORE_RMA_PATH_H

#include "core/mem/gpu.h"
#include "core/mem/zcopy.h"
#include "core/rma/remote.h"

/*
 * Copies up to this size run in the caller, without the lock. Keep it small: a revocation must wait for them, and the
 * target cannot share the work.
 */
enum { MAX_INLINE_BYTES = 64 << 10 };

/*
 * A vector of small spans runs there too, a slice at a time, since a task's work for each span would make it slower
 * than a loop of single calls. That may take the caller up to about 0.1 ms. It has no such limit if the spans are tiny,
 * because those take no longer to copy than their list would.
 */
enum { MAX_SMALL_SPAN = 1 << 10, MAX_INLINE_VECTOR = 1 << 20, MAX_TINY_SPAN = 64 };

/* Without the lock: whether a put or get on a flat remote should be tried inline, if its local buffer allows that. */
static inline bool rma_is_small(uint64_t bytes, size_t spans)
{
    return bytes <= MAX_INLINE_BYTES || bytes <= spans * (bytes <= MAX_INLINE_VECTOR ? MAX_SMALL_SPAN : MAX_TINY_SPAN);
}

/* The same for batches. Their pieces are not listed, so even tiny ones are limited. */
static inline bool rma_is_small_batch(uint64_t bytes, uint64_t pieces)
{
    enum { PIECE_COST = 64, MAX_COST = 2 * MAX_INLINE_BYTES };
    return pieces <= MAX_COST / PIECE_COST && bytes <= MAX_COST - pieces * PIECE_COST;
}

/* What is known of one put or get. */
struct rma_facts {
    uint64_t bytes;
    bool is_local_gpu;
    unsigned excluded_paths; /* those that have declined this operation */
};

/* The btl can ask for small blocks to go in packets, as smcuda does while the target is polling. */
static inline bool btl_prefers_packets(const mcax_btl_attachment_t *attachment, struct rma_facts facts)
{
    return attachment->prefers_packets && facts.bytes <= attachment->packet_limit && !facts.is_local_gpu &&
           __atomic_load_n(attachment->prefers_packets, __ATOMIC_RELAXED);
}

/*
 * The path of every put and get that is not inline, to one range of the remote. An operation asks when it begins, and
 * again whenever a zero-copy path has declined it. The caller holds the lock, or is one of `remote->parts`.
 */
static inline enum path rma_choose_path(const mcax_remote_t *remote, const struct remote_range *range,
                                        struct rma_facts facts)
{
    if (range->has_attachment && !btl_prefers_packets(&range->attachment, facts)) {
        const unsigned excluded = atomic_load_explicit(&remote->excluded_paths, memory_order_relaxed);
        enum path path =
            zcopy_best_path(remote->peer, &range->attachment, facts.is_local_gpu, excluded | facts.excluded_paths);
        if (path != PATH_PACKETS)
            return path;
    }
    if (!facts.is_local_gpu && range->gpu == REGION_ON_HOST)
        return PATH_PACKETS;
    if (facts.is_local_gpu && range->may_relay && !(facts.excluded_paths & PATH_GPU_RELAY))
        return PATH_GPU_RELAY;
    return remote->mcax->config.require_direct || range->gpu == REGION_ON_GPU_DIRECT_ONLY ? PATH_REFUSED : PATH_STAGED;
}

/*
 * mcax_remote_path names the path that is chosen for a large transfer with a host buffer. If that is staged, it names
 * the relay instead where a GPU buffer would take that.
 */
static inline enum path rma_reported_path(const mcax_remote_t *remote, const struct remote_range *range)
{
    const enum path path = rma_choose_path(remote, range, (struct rma_facts){.bytes = UINT64_MAX});
    return path == PATH_STAGED && range->may_relay ? PATH_GPU_RELAY : path;
}

#define UNMAPPED_REGION_REASON "the region is host memory that this process cannot map; take it from mcax_alloc"

/* Writes the error message for PATH_REFUSED, and returns its text. */
static inline const char *rma_word_refusal(const mcax_remote_t *remote, struct reason *error)
{
    const char *cause = gpu_why_btl_declines(remote->peer);
    cause = cause || !remote->has_unreachable_gpu ? cause : remote->reason;
    reason_set(error, "require_direct refuses to stage the GPU buffer: %s", cause ? cause : UNMAPPED_REGION_REASON);
    return error->text;
}

/* For bytes that go in packets. A staged region was logged at its attach, and the relay logs its own declines. */
static inline void rma_log_staging(const mcax_remote_t *remote, bool is_local_gpu)
{
    if (unlikely(remote->shape.gpu != REGION_ON_HOST) && !is_local_gpu && remote->path_name == remote->relay_name)
        gpu_log_staging(remote->peer, "the local buffer is host memory, and the region cannot be imported");
    if (likely(!is_local_gpu))
        return;
    const char *cause = gpu_why_btl_declines(remote->peer);
    if (remote->shape.gpu == REGION_ON_HOST || (cause && remote->ranges->has_attachment))
        gpu_log_staging(remote->peer, cause ? cause : UNMAPPED_REGION_REASON);
}

/*
 * The path of every atomic: the address of a checked word of an attached remote, or NULL if it needs a packet. Either
 * way it is a CPU's atomic instruction, the initiator's or the target's, and never a network adapter's. That keeps all
 * of them atomic with each other.
 */
static inline char *atomic_mapped_word(const mcax_remote_t *remote, uint64_t offset)
{
    const struct extent *extent = layout_find(&remote->layout, offset);
    return extent->base && !extent->queue ? extent_address(extent, offset) : NULL;
}

/*
 * Whether the bytes of a put with a signal should pass over the btl's `transfer`. A word that is not mapped takes a
 * packet anyway. A few bytes ahead of that packet cost less than a transfer of their own, which has to end first.
 */
static inline bool signal_carries_bytes(const mcax_remote_t *remote, const struct remote_range *range,
                                        struct rma_facts facts, uint64_t signal_offset)
{
    return !facts.is_local_gpu && range->gpu == REGION_ON_HOST && !atomic_mapped_word(remote, signal_offset) &&
           facts.bytes <= larger(range->attachment.packet_limit, remote->peer->transport.connection.eager_limit);
}

/*
 * The checks for aligned 8-byte words, made once from the key: how many words from the region's start this use may
 * reach inline, with no further check but that the remote is mapped and that the local buffer is host memory.
 */
static inline uint64_t rma_count_inline_words(const mcax_remote_t *remote, enum word_use use)
{
    static const unsigned needed[WORD_USES] = {
        [WORD_GET] = MCAX_READ, [WORD_PUT] = MCAX_WRITE, [WORD_ATOMIC] = MCAX_READ | MCAX_WRITE};
    const struct region_shape *shape = &remote->shape;
    bool is_allowed = (shape->access & needed[use]) == needed[use] && shape->misalignment % 8 == 0;
    return is_allowed && remote->has_membarrier ? shape->size / 8 : 0;
}

#endif
