/* Gathering spans into a packet, and scattering a packet into spans. */
#include "core/util/span_cursor.h"

#include "core/util/word.h"

#include <mcax/btl.h>

/* The hardware prefetcher cannot predict where the next span lies, so the start of a later span is prefetched. */
enum { SPANS_AHEAD = 6, BYTES_AHEAD = 512 };

size_t cursor_measure(struct cursor cursor, size_t room, size_t span_cost, size_t *count)
{
    size_t bytes = 0;
    for (*count = 0; !cursor_is_at_end(&cursor) && room > span_cost; ++*count) {
        size_t size = smaller(cursor_left_in_span(&cursor), room - span_cost);
        if (*count > 0 && size < cursor_left_in_span(&cursor) && cursor.span->size <= sizeof(uint64_t))
            break; /* a word must not be split between packets, or it would not be written atomically */
        bytes += size;
        room -= size + span_cost;
        cursor_step(&cursor, size);
    }
    return bytes;
}

void cursor_skip(struct cursor *cursor, size_t size)
{
    for (size_t part; size > 0; size -= part) {
        part = smaller(cursor_left_in_span(cursor), size);
        cursor_step(cursor, part);
    }
}

static void prefetch_ahead(const struct cursor *cursor, struct side side)
{
    if (cursor->end - cursor->span <= SPANS_AHEAD)
        return;
    const struct cursor later = {.span = cursor->span + SPANS_AHEAD};
    for (size_t at = 0; at < smaller(later.span->size, BYTES_AHEAD); at += CACHE_LINE)
        __builtin_prefetch(cursor_address(&later, side) + at);
}

void cursor_gather(struct cursor *cursor, struct side from, char *to, size_t size)
{
    for (size_t at = 0, part; at < size; at += part) {
        part = smaller(cursor_left_in_span(cursor), size - at);
        prefetch_ahead(cursor, from);
        region_load(to + at, cursor_address(cursor, from), part);
        cursor_step(cursor, part);
    }
}

static void scatter_non_temporal(const struct cursor *cursor, struct side to, const char *from, size_t size)
{
    if (cursor->end - cursor->span > 2) /* starts the page walk for a later span */
        __builtin_prefetch(cursor_address(&(struct cursor){.span = cursor->span + 2}, to), 0, 2);
    mcax_stream(cursor_address(cursor, to), from, size, from + size);
}

bool cursor_scatter(struct cursor *cursor, struct side to, const char *from, size_t size)
{
    size_t at = 0;
    for (size_t part; at < size && !cursor_is_at_end(cursor); at += part) {
        part = smaller(cursor_left_in_span(cursor), size - at);
        if (to.bypasses_cache && part >= BYTES_AHEAD) {
            scatter_non_temporal(cursor, to, from + at, part);
        } else {
            prefetch_ahead(cursor, to);
            region_store(cursor_address(cursor, to), from + at, part);
        }
        cursor_step(cursor, part);
    }
    if (to.bypasses_cache)
        mcax_stream_end();
    return at == size;
}
