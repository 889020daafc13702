/* Puts, gets and atomics: their checks, and the small ones on a mapping, which take no lock and no fence. */
#include "core/gpu.h"
#include "core/remote.h"
#include "core/word.h"

#include <inttypes.h>

/* A revocation waits for such a copy, and nobody helps with it. */
enum { MAX_INLINE_BYTES = 64 << 10, MAX_INLINE_SPANS = 256 };
enum { MAX_SPANS = 1 << 28 };

/* Returns the mapping, which stays until stop_touching, or NULL if there is none. */
static inline char *start_touching(mcax_remote_t *remote, struct thread *thread)
{
    atomic_store_explicit(&thread->touching, remote, memory_order_relaxed);
    if (likely(remote->has_barrier))
        atomic_signal_fence(memory_order_seq_cst); /* pairs with the barrier in shut_out */
    else
        atomic_exchange(&thread->touching, remote);
    char *mapped = atomic_load(&remote->mapped);
    if (!mapped)
        atomic_store_explicit(&thread->touching, NULL, memory_order_release);
    return mapped;
}

static inline mcax_status_t stop_touching(const mcax_completion_t *done, struct thread *thread)
{
    atomic_store_explicit(&thread->touching, NULL, memory_order_release);
    if (done)
        engine_signal(done->mcax);
    return MCAX_OK;
}

/*
 * A single word is what runtimes send most, and its cost is all in the checks. This way calls nothing, so that its
 * callers need no frame. Any doubt gives NULL, and is left to the general way.
 */
static inline _Atomic uint64_t *start_touching_word(mcax_remote_t *remote, enum word_use use, uint64_t offset,
                                                    const mcax_completion_t *done, struct thread *thread)
{
    if (unlikely(!remote || !thread || offset % 8 != 0 || offset / 8 >= remote->words[use]))
        return NULL;
    if (unlikely(!call_may_use(remote->mcax, thread, done) ||
                 (done && (gate_is_shut(done) || !engine_has_signalled(done->mcax)))))
        return NULL;
    atomic_store_explicit(&thread->touching, remote, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst); /* as above */
    char *mapped = atomic_load(&remote->mapped);
    return likely(mapped) ? (_Atomic uint64_t *)(mapped + offset) : (stop_touching(NULL, thread), NULL);
}

static inline bool is_allowed(const mcax_remote_t *remote, unsigned access, uint64_t offset, uint64_t size)
{
    return (remote->access & access) == access && fits(offset, size, remote->size);
}

static __attribute__((cold)) mcax_status_t deny(const mcax_remote_t *remote, unsigned access, uint64_t offset,
                                                uint64_t size)
{
    unsigned missing = access & ~remote->access;
    if (missing != 0)
        return mcax_fail(MCAX_DENIED, "the region is %s-only; its owner must register it with %s too",
                         missing == MCAX_WRITE ? "read" : "write", missing == MCAX_WRITE ? "MCAX_WRITE" : "MCAX_READ");
    return mcax_fail(MCAX_DENIED,
                     "%" PRIu64 " bytes at offset %" PRIu64 " reach outside the region, which has %" PRIu64 " bytes",
                     size, offset, remote->size);
}

/* Whether the CPU may move these bytes, and now. Any doubt is left to request_move. */
static bool is_ready_host_memory(const mcax_remote_t *remote, const void *data, const mcax_completion_t *done)
{
    mcax_gpu_memory_t memory;
    return !gate_is_shut(done) && gpu_describe(remote->mcax, data, 1, &memory) == MCAX_OK && !memory.queue;
}

static inline void copy_span(bool is_put, char *local, char *remote, size_t size)
{
    if (is_put)
        region_store(remote, local, size);
    else
        region_load(local, remote, size);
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
    if (unlikely(!is_allowed(remote, access, offset, size)))
        return call_refuse(done, deny(remote, access, offset, size));

    bool is_inline =
        size <= MAX_INLINE_BYTES && (likely(!remote->has_accelerator) || is_ready_host_memory(remote, data, done));
    char *mapped = is_inline ? start_touching(remote, thread) : NULL;
    if (!mapped)
        return request_move(remote, is_put, data, &(mcax_span_t){0, offset, size}, 1, done);
    copy_span(is_put, data, mapped + offset, size);
    return stop_touching(done, thread);
}

mcax_status_t mcax_put(mcax_remote_t *remote, uint64_t offset, const void *data, size_t size, mcax_completion_t *done)
{
    struct thread *thread = this_thread;
    _Atomic uint64_t *word = size == 8 && data ? start_touching_word(remote, WORD_PUT, offset, done, thread) : NULL;
    if (!word)
        return move_block(remote, offset, (void *)data, size, done, true);
    uint64_t value;
    memcpy(&value, data, sizeof value);
    atomic_store_explicit(word, value, memory_order_release);
    return stop_touching(NULL, thread);
}

mcax_status_t mcax_get(mcax_remote_t *remote, uint64_t offset, void *data, size_t size, mcax_completion_t *done)
{
    struct thread *thread = this_thread;
    _Atomic uint64_t *word = size == 8 && data ? start_touching_word(remote, WORD_GET, offset, done, thread) : NULL;
    if (!word)
        return move_block(remote, offset, data, size, done, false);
    memcpy(data, &(uint64_t){atomic_load_explicit(word, memory_order_acquire)}, size);
    return stop_touching(NULL, thread);
}

static mcax_status_t check_spans(const mcax_remote_t *remote, unsigned access, const void *base,
                                 const mcax_span_t *spans, size_t count, uint64_t *bytes)
{
    if (count > MAX_SPANS)
        return mcax_fail(MCAX_NO_RESOURCE, "%zu spans are more than the %d that one call takes; make several", count,
                         MAX_SPANS);
    if (!is_allowed(remote, access, 0, 0))
        return deny(remote, access, 0, 0);
    for (size_t i = 0; i < count; i++) {
        const mcax_span_t *span = &spans[i];
        if (unlikely(!is_allowed(remote, access, span->remote, span->size))) {
            deny(remote, access, span->remote, span->size);
            return mcax_fail(MCAX_DENIED, "span %zu: %s", i, mcax_last_error());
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

    bool is_inline = bytes <= MAX_INLINE_BYTES && count <= MAX_INLINE_SPANS;
    if (is_inline && remote->has_accelerator)
        is_inline = count > 0 && spans->size > 0 && is_ready_host_memory(remote, base + spans->local, done);
    char *mapped = is_inline ? start_touching(remote, thread) : NULL;
    if (!mapped)
        return request_move(remote, is_put, base, spans, count, done);
    for (size_t i = 0; i < count; i++)
        if (spans[i].size > 0)
            copy_span(is_put, base + spans[i].local, mapped + spans[i].remote, spans[i].size);
    return stop_touching(done, thread);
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

static inline __attribute__((always_inline)) mcax_status_t change_word(mcax_remote_t *remote, uint64_t offset,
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
    if (unlikely(!is_allowed(remote, MCAX_READ | MCAX_WRITE, offset, width)))
        return call_refuse(done, deny(remote, MCAX_READ | MCAX_WRITE, offset, width));
    if (unlikely(((remote->misalignment + offset) & (width - 1)) != 0))
        return call_refuse(done,
                           mcax_fail(MCAX_INVALID,
                                     "the word at offset %" PRIu64 " is not aligned to %zu bytes in its owner's memory",
                                     offset, width));

    atomic.width = (uint32_t)width;
    char *mapped = unlikely(gate_is_shut(done)) ? NULL : start_touching(remote, thread);
    if (!mapped)
        return request_atomic(remote, offset, atomic, old, done);
    uint64_t seen = region_atomic(mapped + offset, atomic);
    if (old)
        *old = seen;
    return stop_touching(done, thread);
}

static __attribute__((noinline)) mcax_status_t apply_to_any_word(mcax_remote_t *remote, uint64_t offset, size_t width,
                                                                 mcax_atomic_op_t op, uint64_t value, uint64_t *old,
                                                                 mcax_completion_t *done)
{
    if (unlikely((unsigned)op > MCAX_SWAP))
        return call_refuse(done, mcax_fail(MCAX_INVALID, "%d is not a value of mcax_atomic_op_t", (int)op));
    return change_word(remote, offset, width, (struct atomic){.value = value, .op = op}, old, done);
}

static __attribute__((noinline)) mcax_status_t swap_any_word(mcax_remote_t *remote, uint64_t offset, size_t width,
                                                             uint64_t expected, uint64_t value, uint64_t *old,
                                                             mcax_completion_t *done)
{
    return change_word(remote, offset, width, (struct atomic){.value = value, .expected = expected, .op = COMPARE_SWAP},
                       old, done);
}

mcax_status_t mcax_atomic(mcax_remote_t *remote, uint64_t offset, size_t width, mcax_atomic_op_t op, uint64_t value,
                          uint64_t *old, mcax_completion_t *done)
{
    struct thread *thread = this_thread;
    _Atomic uint64_t *word =
        width == 8 && (unsigned)op <= MCAX_SWAP ? start_touching_word(remote, WORD_ATOMIC, offset, done, thread) : NULL;
    if (!word)
        return apply_to_any_word(remote, offset, width, op, value, old, done);
    uint64_t seen =
        likely(op == MCAX_ADD) ? atomic_fetch_add(word, value) : apply_atomic_64((void *)word, op, value, 0);
    if (old)
        *old = seen;
    return stop_touching(NULL, thread);
}

mcax_status_t mcax_compare_swap(mcax_remote_t *remote, uint64_t offset, size_t width, uint64_t expected, uint64_t value,
                                uint64_t *old, mcax_completion_t *done)
{
    struct thread *thread = this_thread;
    _Atomic uint64_t *word = width == 8 ? start_touching_word(remote, WORD_ATOMIC, offset, done, thread) : NULL;
    if (!word)
        return swap_any_word(remote, offset, width, expected, value, old, done);
    atomic_compare_exchange_strong(word, &expected, value);
    if (old)
        *old = expected;
    return stop_touching(NULL, thread);
}
