/* The core's choice of path for one-sided operations. A btl may decline PATH_BTL_TRANSFER, and is then passed over. */
#ifndef CORE_RMA_PATH_H
#define CORE_RMA_PATH_H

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

/* What is known of one put or get. */
struct rma_facts {
    uint64_t bytes;
    size_t spans;
    bool is_local_gpu;
    bool waits_for_stream;
    bool has_lock;           /* without it, only PATH_INLINE can be chosen */
    unsigned excluded_paths; /* those that have declined this operation */
};

static inline bool remote_is_mapped(const mcax_remote_t *remote)
{
    return atomic_load_explicit(&remote->mapped, memory_order_relaxed) != NULL;
}

/* The btl can ask for small blocks to go in packets, as smcuda does while the target is polling. */
static inline bool btl_prefers_packets(const mcax_btl_attachment_t *attachment, struct rma_facts facts)
{
    return attachment->prefers_packets && facts.bytes <= attachment->packet_limit && !facts.is_local_gpu &&
           __atomic_load_n(attachment->prefers_packets, __ATOMIC_RELAXED);
}

/*
 * The path of every put and get. The calling thread asks first, without the lock, and gets PATH_INLINE or
 * PATH_UNDECIDED. The operation then asks when it begins, and again whenever a zero-copy path has declined it.
 */
static inline enum path rma_choose_path(const mcax_remote_t *remote, struct rma_facts facts)
{
    if (!facts.has_lock) {
        const uint64_t widest = facts.bytes <= MAX_INLINE_VECTOR ? MAX_SMALL_SPAN : MAX_TINY_SPAN;
        bool is_small = facts.bytes <= MAX_INLINE_BYTES || facts.bytes <= facts.spans * widest;
        return is_small && !facts.is_local_gpu && !facts.waits_for_stream && remote_is_mapped(remote) ? PATH_INLINE
                                                                                                      : PATH_UNDECIDED;
    }
    if (remote->has_attachment && !btl_prefers_packets(&remote->attachment, facts)) {
        enum path path = zcopy_best_path(remote->peer, &remote->attachment, facts.is_local_gpu,
                                         remote->excluded_paths | facts.excluded_paths);
        if (path != PATH_PACKETS)
            return path;
    }
    if (!facts.is_local_gpu && remote->gpu == REGION_ON_HOST)
        return PATH_PACKETS;
    return remote->mcax->config.require_direct || remote->gpu == REGION_ON_GPU_DIRECT_ONLY ? PATH_REFUSED : PATH_STAGED;
}

/*
 * The path of every atomic. It is always a CPU's atomic instruction, the initiator's or the target's, and never a
 * network adapter's. That keeps all of them atomic with each other. Needs no lock.
 */
static inline enum path atomic_choose_path(const mcax_remote_t *remote, bool waits_for_stream)
{
    if (remote->gpu != REGION_ON_HOST)
        return PATH_REFUSED;
    return !waits_for_stream && remote_is_mapped(remote) ? PATH_INLINE : PATH_PACKETS;
}

/*
 * Both choices, made once at the attach for aligned 8-byte words: how many words from the region's start this use may
 * reach inline, with no further check but that the local buffer is host memory.
 */
static inline uint64_t rma_count_inline_words(const mcax_remote_t *remote, enum word_use use)
{
    static const unsigned needed[WORD_USES] = {
        [WORD_GET] = MCAX_READ, [WORD_PUT] = MCAX_WRITE, [WORD_ATOMIC] = MCAX_READ | MCAX_WRITE};
    const struct rma_facts word = {.bytes = 8, .spans = 1};
    enum path path = use == WORD_ATOMIC ? atomic_choose_path(remote, false) : rma_choose_path(remote, word);
    bool is_allowed = (remote->access & needed[use]) == needed[use] && remote->misalignment % 8 == 0;
    return path == PATH_INLINE && is_allowed && remote->has_membarrier ? remote->size / 8 : 0;
}

#endif
