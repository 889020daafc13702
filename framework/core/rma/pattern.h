/*
 * A pattern is spans and the strides that repeat them. Each repeat of a span is a piece. A pattern is never expanded as
 * a whole: a walker visits its pieces one by one, as nested loops would, and can start at any byte. Both ends of a
 * connection walk a pattern in the same order, so its bytes travel with no offsets between them.
 */
#ifndef CORE_RMA_PATTERN_H
#define CORE_RMA_PATTERN_H

#include "core/util/base.h"

#include <mcax.h>

/* The loops are, from the outside in: the first `outer` strides, the spans, and the other strides. */
struct pattern {
    const mcax_span_t *spans;
    size_t span_count;
    mcax_stride_t strides[MCAX_MAX_STRIDES];
    uint32_t stride_count, outer;
};

/* What a pattern amounts to. All is 0 if it has no bytes. */
struct reach {
    uint64_t local_end, remote_end; /* one past the last byte that it touches on each side */
    uint64_t bytes;
    uint64_t pieces; /* empty ones too. It stops at UINT64_MAX */
};

/* Takes time by the spans alone. Returns false if an offset or the sum of the bytes overflows. */
bool pattern_measure(const struct pattern *pattern, struct reach *reach);

/*
 * Rearranges a pattern that has been measured, so that it moves the same bytes in fewer pieces and runs through the
 * remote's memory in order as far as it can. `spans` receives the pattern's new list, and has room for the old one.
 * Returns its bytes. If there are none, it has no spans left.
 */
uint64_t pattern_simplify(struct pattern *pattern, mcax_span_t *spans);

/* A position in a pattern that has been measured. */
struct walker {
    struct pattern pattern;
    uint64_t passed, bytes;  /* of the pattern: before this position, and in all */
    const mcax_span_t *span; /* of the current piece */
    uint64_t offset;         /* in that piece */
    uint64_t repeats[MCAX_MAX_STRIDES];
    uint64_t local, remote; /* what the strides add to the span's offsets */
};

/* Starts at the pattern's byte number `start`. */
void walker_init(struct walker *walker, const struct pattern *pattern, uint64_t start);

static inline bool walker_is_at_end(const struct walker *walker)
{
    return walker->passed == walker->bytes;
}

/* What is left of the current piece. It is empty only if its span is. */
static inline mcax_span_t walker_piece(const struct walker *walker)
{
    const mcax_span_t *span = walker->span;
    return (mcax_span_t){span->local + walker->local + walker->offset, span->remote + walker->remote + walker->offset,
                         span->size - walker->offset};
}

/* Advances the strides from `first` to before `end` as an odometer. Returns false when they have all wrapped around. */
static inline bool walker_step_strides(struct walker *walker, uint32_t first, uint32_t end)
{
    for (uint32_t i = end; i-- > first;) {
        const mcax_stride_t *stride = &walker->pattern.strides[i];
        if (++walker->repeats[i] < stride->count) {
            walker->local += stride->local;
            walker->remote += stride->remote;
            return true;
        }
        walker->repeats[i] = 0;
        walker->local -= (stride->count - 1) * stride->local;
        walker->remote -= (stride->count - 1) * stride->remote;
    }
    return false;
}

/* `size` must not exceed what is left of the current piece. */
static inline __attribute__((always_inline)) void walker_step(struct walker *walker, uint64_t size)
{
    const struct pattern *pattern = &walker->pattern;
    walker->passed += size;
    walker->offset += size;
    if (walker->offset < walker->span->size)
        return;
    walker->offset = 0;
    if (walker_step_strides(walker, pattern->outer, pattern->stride_count) ||
        ++walker->span < pattern->spans + pattern->span_count)
        return;
    walker->span = pattern->spans;
    walker_step_strides(walker, 0, pattern->outer);
}

#endif
