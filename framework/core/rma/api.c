/* The public puts, gets and atomics: checking their arguments, and doing them inline where the remote is mapped. */
#include "core/mem/gpu_stream_wait.h"
#include "core/mem/known_memory.h"
#include "core/rma/access.h"
#include "core/rma/batch.h"
#include "core/rma/initiator.h"

#include <inttypes.h>

/*
 * All checks and acquire_mapping in one, for an aligned 8-byte word. That is what runtimes send most, and the checks
 * are most of its cost. It calls no function, so that its callers need no stack frame. Whenever something unusual
 * applies, such as an eventfd that has to be signalled, it returns NULL, and the caller takes the general way.
 */
static inline _Atomic uint64_t *acquire_word(mcax_remote_t *remote, enum word_use use, uint64_t offset,
                                             const mcax_completion_t *done, struct thread *thread)
{
    if (unlikely(!remote || !thread || offset % 8 != 0 || offset / 8 >= remote->inline_words[use]))
        return NULL;
    if (unlikely(!call_may_use(remote->mcax, thread, done) ||
                 (done && (stream_wait_is_pending(done) || !progress_has_signalled(done->mcax)))))
        return NULL;
    atomic_store_explicit(&thread->mapping_in_use, remote, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst); /* pairs with remotes_fence_inline_copies */
    char *mapped = atomic_load(&remote->mapped);
    return likely(mapped) ? (_Atomic uint64_t *)(mapped + offset) : (release_mapping(NULL, thread), NULL);
}

/* For the short cut of a put or a get: whether `data` is certainly a word of host memory. */
static inline bool is_host_word(const mcax_remote_t *remote, const struct thread *thread, const void *data, size_t size)
{
    return size == 8 && data && remote && thread && (!remote->has_accelerator || known_memory_is_cached(thread, data));
}

/* ---- Puts and gets ---- */

/*
 * Copies a vector through the mapping, which the caller has acquired, and releases it. Between slices it lets go of the
 * mapping, so that a revocation need not wait for long.
 */
static __attribute__((noinline)) mcax_status_t copy_in_slices(mcax_remote_t *remote, bool is_put, char *base,
                                                              const mcax_span_t *spans, size_t count,
                                                              mcax_completion_t *done, struct thread *thread)
{
    char *mapped = flat_mapping(remote);
    size_t spent = 0;
    for (size_t i = 0; i < count; i++) {
        mcax_span_t left = spans[i];
        do {
            if (unlikely(spent >= MAX_INLINE_BYTES)) {
                release_mapping(NULL, thread);
                for (mcax_status_t status; !acquire_mapping(remote, thread);)
                    if (!initiator_resume_inline(remote, done, &status))
                        return status;
                spent = 0;
            }
            const size_t size = smaller(left.size, MAX_INLINE_BYTES);
            if (size > 0)
                copy_span(is_put, base + left.local, mapped + left.remote, size);
            left = (mcax_span_t){left.local + size, left.remote + size, left.size - size};
            spent += size + 1; /* empty spans take time too */
        } while (left.size > 0);
    }
    return release_mapping(done, thread);
}

/* Moves spans that have been checked, and hold `bytes` in all. */
static inline __attribute__((always_inline)) mcax_status_t move_checked(mcax_remote_t *remote, bool is_put, char *base,
                                                                        const mcax_span_t *spans, size_t count,
                                                                        uint64_t bytes, mcax_completion_t *done,
                                                                        struct thread *thread)
{
    struct gpu_buffer *gpu = NULL;
    bool may_be_inline = rma_is_small(bytes, count) && !stream_wait_is_pending(done);
    if (unlikely(remote->has_accelerator)) {
        bool is_host = count == 1 && spans->size > 0 && known_memory_is_cached(thread, base + spans->local);
        mcax_status_t status = is_host ? MCAX_OK : gpu_buffer_for_spans(remote->mcax, base, spans, count, &gpu);
        if (status != MCAX_OK)
            return call_refuse(done, status);
        may_be_inline &= !gpu;
    }
    if (unlikely(!remote_is_flat(remote)))
        return batch_move_buffer(remote, is_put, base, spans, count, gpu, done);
    if (!may_be_inline || !acquire_mapping(remote, thread))
        return initiator_move(remote, is_put, base, spans, count, gpu, done);

    traffic_count_block(remote->lanes, thread->lane, is_put, bytes);
    if (bytes > MAX_INLINE_BYTES)
        mcax_count(&remote->mcax->counters[COUNT_ZERO_COPY_BYTES], (int64_t)bytes);
    if (count != 1)
        return copy_in_slices(remote, is_put, base, spans, count, done, thread);
    if (spans->size > 0)
        copy_span(is_put, base + spans->local, flat_mapping(remote) + spans->remote, spans->size);
    return release_mapping(done, thread);
}

static __attribute__((noinline)) mcax_status_t move_block(mcax_remote_t *remote, uint64_t offset, void *data,
                                                          size_t size, mcax_completion_t *done, bool is_put)
{
    unsigned access = is_put ? MCAX_WRITE : MCAX_READ;
    struct thread *thread = thread_self();
    if (unlikely(!remote || (!data && size > 0)))
        return call_refuse(done, fail_null(remote ? "data" : "remote"));
    if (unlikely(!call_may_use(remote->mcax, thread, done)))
        return call_refuse_completion(done);
    if (unlikely(!remote_allows(remote, access, offset, size)))
        return call_refuse(done, fail_denied(remote, access, offset, size));
    return move_checked(remote, is_put, data, &(mcax_span_t){0, offset, size}, 1, size, done, thread);
}

mcax_status_t mcax_put(mcax_remote_t *remote, uint64_t offset, const void *data, size_t size, mcax_completion_t *done)
{
    struct thread *thread = this_thread;
    _Atomic uint64_t *word =
        is_host_word(remote, thread, data, size) ? acquire_word(remote, WORD_PUT, offset, done, thread) : NULL;
    if (!word)
        return move_block(remote, offset, (void *)data, size, done, true);
    uint64_t value;
    memcpy(&value, data, sizeof value);
    atomic_store_explicit(word, value, memory_order_release);
    traffic_count_word(remote->lanes, thread->lane, ACTIVITY_PUT);
    return release_mapping(NULL, thread);
}

mcax_status_t mcax_get(mcax_remote_t *remote, uint64_t offset, void *data, size_t size, mcax_completion_t *done)
{
    struct thread *thread = this_thread;
    _Atomic uint64_t *word =
        is_host_word(remote, thread, data, size) ? acquire_word(remote, WORD_GET, offset, done, thread) : NULL;
    if (!word)
        return move_block(remote, offset, data, size, done, false);
    memcpy(data, &(uint64_t){atomic_load_explicit(word, memory_order_acquire)}, size);
    traffic_count_word(remote->lanes, thread->lane, ACTIVITY_GET);
    return release_mapping(NULL, thread);
}

/* Adds the spans' sizes to *bytes. */
static mcax_status_t check_spans(const mcax_remote_t *remote, unsigned access, const void *base,
                                 const mcax_span_t *spans, size_t count, uint64_t *bytes)
{
    if (count > MAX_SPANS)
        return fail_too_many_spans(count);
    if (!remote_allows(remote, access, 0, 0))
        return fail_denied(remote, access, 0, 0);
    for (size_t i = 0; i < count; i++) {
        const mcax_span_t *span = &spans[i];
        if (unlikely(!remote_allows(remote, access, span->remote, span->size))) {
            mcax_status_t status = fail_denied(remote, access, span->remote, span->size);
            return mcax_fail(status, "span %zu: %s", i, mcax_last_error());
        }
        if (unlikely(!base && span->size > 0))
            return fail_null("base");
        if (unlikely(!fits(span->local, span->size, PTRDIFF_MAX - (uintptr_t)base % PTRDIFF_MAX) ||
                     __builtin_add_overflow(*bytes, span->size, bytes)))
            return mcax_fail(MCAX_INVALID,
                             "span %zu: %" PRIu64 " bytes at local offset %" PRIu64 " lie outside any allocation", i,
                             span->size, span->local);
    }
    return MCAX_OK;
}

static mcax_status_t move_spans(mcax_remote_t *remote, bool is_put, char *base, const mcax_span_t *spans, size_t count,
                                mcax_completion_t *done)
{
    struct thread *thread = thread_self();
    if (!remote || (!spans && count > 0))
        return call_refuse(done, fail_null(remote ? "spans" : "remote"));
    if (!call_may_use(remote->mcax, thread, done))
        return call_refuse_completion(done);
    uint64_t bytes = 0;
    mcax_status_t status = check_spans(remote, is_put ? MCAX_WRITE : MCAX_READ, base, spans, count, &bytes);
    if (status != MCAX_OK)
        return call_refuse(done, status);
    return move_checked(remote, is_put, base, spans, count, bytes, done, thread);
}

mcax_status_t mcax_putv(mcax_remote_t *remote, const void *base, const mcax_span_t *spans, size_t count,
                        mcax_completion_t *done)
{
    return move_spans(remote, true, (char *)base, spans, count, done);
}

mcax_status_t mcax_getv(mcax_remote_t *remote, void *base, const mcax_span_t *spans, size_t count,
                        mcax_completion_t *done)
{
    return move_spans(remote, false, base, spans, count, done);
}

/* ---- Atomics ---- */

static inline __attribute__((always_inline)) mcax_status_t apply_atomic(mcax_remote_t *remote, uint64_t offset,
                                                                        size_t width, struct atomic atomic,
                                                                        uint64_t *old, mcax_completion_t *done)
{
    struct thread *thread = thread_self();
    if (unlikely(!remote))
        return call_refuse(done, fail_null("remote"));
    if (unlikely(!call_may_use(remote->mcax, thread, done)))
        return call_refuse_completion(done);
    if (unlikely(width != 4 && width != 8))
        return call_refuse(done, mcax_fail(MCAX_INVALID, "an atomic's width is 4 or 8 bytes, not %zu", width));
    if (unlikely(!remote_allows(remote, MCAX_READ | MCAX_WRITE, offset, width)))
        return call_refuse(done, fail_denied(remote, MCAX_READ | MCAX_WRITE, offset, width));

    atomic.width = (uint32_t)width;
    if (!remote_is_flat(remote) || !is_word_aligned(remote->shape.misalignment, offset, width) ||
        stream_wait_is_pending(done) || !acquire_mapping(remote, thread))
        return initiator_atomic(remote, offset, atomic, old, done);
    uint64_t seen = region_atomic(flat_mapping(remote) + offset, atomic);
    if (old)
        *old = seen;
    traffic_count_word(remote->lanes, thread->lane, ACTIVITY_ATOMIC);
    return release_mapping(done, thread);
}

static __attribute__((noinline)) mcax_status_t atomic_general(mcax_remote_t *remote, uint64_t offset, size_t width,
                                                              mcax_atomic_op_t op, uint64_t value, uint64_t *old,
                                                              mcax_completion_t *done)
{
    if (unlikely((unsigned)op > MCAX_SWAP))
        return call_refuse(done, fail_atomic_op(op));
    return apply_atomic(remote, offset, width, (struct atomic){.value = value, .op = op}, old, done);
}

static __attribute__((noinline)) mcax_status_t compare_swap_general(mcax_remote_t *remote, uint64_t offset,
                                                                    size_t width, uint64_t expected, uint64_t value,
                                                                    uint64_t *old, mcax_completion_t *done)
{
    return apply_atomic(remote, offset, width,
                        (struct atomic){.value = value, .expected = expected, .op = COMPARE_SWAP}, old, done);
}

mcax_status_t mcax_atomic(mcax_remote_t *remote, uint64_t offset, size_t width, mcax_atomic_op_t op, uint64_t value,
                          uint64_t *old, mcax_completion_t *done)
{
    struct thread *thread = this_thread;
    _Atomic uint64_t *word =
        width == 8 && (unsigned)op <= MCAX_SWAP ? acquire_word(remote, WORD_ATOMIC, offset, done, thread) : NULL;
    if (!word)
        return atomic_general(remote, offset, width, op, value, old, done);
    uint64_t seen =
        likely(op == MCAX_ADD) ? atomic_fetch_add(word, value) : apply_atomic_64((void *)word, op, value, 0);
    if (old)
        *old = seen;
    traffic_count_word(remote->lanes, thread->lane, ACTIVITY_ATOMIC);
    return release_mapping(NULL, thread);
}

mcax_status_t mcax_compare_swap(mcax_remote_t *remote, uint64_t offset, size_t width, uint64_t expected, uint64_t value,
                                uint64_t *old, mcax_completion_t *done)
{
    struct thread *thread = this_thread;
    _Atomic uint64_t *word = width == 8 ? acquire_word(remote, WORD_ATOMIC, offset, done, thread) : NULL;
    if (!word)
        return compare_swap_general(remote, offset, width, expected, value, old, done);
    atomic_compare_exchange_strong(word, &expected, value);
    if (old)
        *old = expected;
    traffic_count_word(remote->lanes, thread->lane, ACTIVITY_ATOMIC);
    return release_mapping(NULL, thread);
}
