/* Measuring a pattern, choosing the order of its loops, and finding a byte in it. */
#include "core/rma/pattern.h"

#include "core/rma/span_list.h"

/* ---- Measuring ---- */

/* Adds a * b to *sum. Returns false if that overflows. */
static bool add_product(uint64_t *sum, uint64_t a, uint64_t b)
{
    uint64_t product;
    return !__builtin_mul_overflow(a, b, &product) && !__builtin_add_overflow(*sum, product, sum);
}

/* The sums are local, since the compiler must assume that a store through `result` could change a span. */
static bool measure_spans(const mcax_span_t *spans, size_t count, struct reach *result)
{
    struct reach reach = {0};
    bool overflows = false;
    for (size_t i = 0; i < count; i++) {
        const mcax_span_t span = spans[i];
        uint64_t local_end, remote_end;
        if (span.size == 0)
            continue;
        overflows |= __builtin_add_overflow(span.local, span.size, &local_end);
        overflows |= __builtin_add_overflow(span.remote, span.size, &remote_end);
        overflows |= __builtin_add_overflow(reach.bytes, span.size, &reach.bytes);
        reach.local_end = larger(reach.local_end, local_end);
        reach.remote_end = larger(reach.remote_end, remote_end);
    }
    *result = reach;
    return !overflows;
}

/* No stride is negative, so the last repeat of the farthest span is the farthest piece. */
bool pattern_measure(const struct pattern *pattern, struct reach *reach)
{
    *reach = (struct reach){0};
    for (uint32_t i = 0; i < pattern->stride_count; i++)
        if (pattern->strides[i].count == 0)
            return true;
    if (!measure_spans(pattern->spans, pattern->span_count, reach))
        return false;
    if (reach->bytes == 0)
        return true;

    reach->pieces = pattern->span_count;
    for (uint32_t i = 0; i < pattern->stride_count; i++) {
        const mcax_stride_t *stride = &pattern->strides[i];
        if (!add_product(&reach->local_end, stride->count - 1, stride->local) ||
            !add_product(&reach->remote_end, stride->count - 1, stride->remote) ||
            __builtin_mul_overflow(reach->bytes, stride->count, &reach->bytes))
            return false;
        if (__builtin_mul_overflow(reach->pieces, stride->count, &reach->pieces))
            reach->pieces = UINT64_MAX;
    }
    return true;
}

/* ---- Simplifying ---- */

/* Drops the strides that repeat only once, and puts the widest first. */
static void sort_strides(struct pattern *pattern)
{
    mcax_stride_t *strides = pattern->strides;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < pattern->stride_count; i++) {
        const mcax_stride_t stride = strides[i];
        if (stride.count == 1)
            continue;
        uint32_t at = kept++;
        for (; at > 0 && strides[at - 1].remote < stride.remote; at--)
            strides[at] = strides[at - 1];
        strides[at] = stride;
    }
    pattern->stride_count = kept;
}

/* Where the narrowest stride makes every span's repeats follow each other on both sides, longer spans replace it. */
static bool absorb_last_stride(struct pattern *pattern, mcax_span_t *spans)
{
    const mcax_stride_t *stride = &pattern->strides[pattern->stride_count - 1];
    for (size_t i = 0; i < pattern->span_count; i++)
        if (spans[i].size != stride->local || spans[i].size != stride->remote)
            return false;
    for (size_t i = 0; i < pattern->span_count; i++)
        spans[i].size *= stride->count;
    pattern->stride_count--;
    return true;
}

/* A stride that steps over all the spans, as from layer to layer, goes outside them. One through a page goes inside. */
static uint32_t count_outer_strides(const struct pattern *pattern)
{
    uint64_t start = UINT64_MAX, end = 0;
    for (size_t i = 0; i < pattern->span_count; i++) {
        start = smaller(start, pattern->spans[i].remote);
        end = larger(end, pattern->spans[i].remote + pattern->spans[i].size);
    }
    uint32_t outer = 0;
    while (outer < pattern->stride_count && pattern->strides[outer].remote >= end - start)
        outer++;
    return outer;
}

static uint64_t count_repeats(const struct pattern *pattern, uint32_t first, uint32_t end)
{
    uint64_t repeats = 1;
    for (uint32_t i = first; i < end; i++)
        repeats *= pattern->strides[i].count;
    return repeats;
}

uint64_t pattern_simplify(struct pattern *pattern, mcax_span_t *spans)
{
    uint64_t bytes = 0;
    pattern->span_count = spans_compact(spans, pattern->spans, pattern->span_count, &bytes);
    bytes *= count_repeats(pattern, 0, pattern->stride_count);
    if (bytes == 0) {
        *pattern = (struct pattern){0};
        return 0;
    }
    pattern->spans = spans;
    sort_strides(pattern);
    while (pattern->stride_count > 0 && absorb_last_stride(pattern, spans))
        continue;
    pattern->outer = pattern->stride_count > 0 ? count_outer_strides(pattern) : 0;
    return bytes;
}

/* ---- Walking ---- */

/* Sets the odometer of these strides to `repeat`. */
static void seek_strides(struct walker *walker, uint32_t first, uint32_t end, uint64_t repeat)
{
    for (uint32_t i = end; i-- > first;) {
        const mcax_stride_t *stride = &walker->pattern.strides[i];
        walker->repeats[i] = repeat % stride->count;
        walker->local += walker->repeats[i] * stride->local;
        walker->remote += walker->repeats[i] * stride->remote;
        repeat /= stride->count;
    }
}

void walker_init(struct walker *walker, const struct pattern *pattern, uint64_t start)
{
    const uint64_t inner = count_repeats(pattern, pattern->outer, pattern->stride_count);
    uint64_t round = 0; /* the bytes of one pass through the spans */
    for (size_t i = 0; i < pattern->span_count; i++)
        round += pattern->spans[i].size;
    round *= inner;
    *walker =
        (struct walker){*pattern, start, round * count_repeats(pattern, 0, pattern->outer), .span = pattern->spans};
    if (start == 0 || round == 0)
        return;

    seek_strides(walker, 0, pattern->outer, start / round);
    for (start %= round; start >= walker->span->size * inner; walker->span++)
        start -= walker->span->size * inner;
    seek_strides(walker, pattern->outer, pattern->stride_count, start / walker->span->size);
    walker->offset = start % walker->span->size;
}
