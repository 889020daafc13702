/* A position in a list of spans. Packets carry the spans' bytes back to back, and a cursor tracks how far they got. */
#ifndef CORE_UTIL_SPAN_CURSOR_H
#define CORE_UTIL_SPAN_CURSOR_H

#include "core/util/base.h"

#include <mcax.h>

struct cursor {
    const mcax_span_t *span, *end; /* no span is empty */
    uint64_t offset;               /* within `span` */
};

/* One end of a transfer: the local buffer, or the region. */
struct side {
    char *base;
    bool is_remote;      /* it is the region, so offsets come from each span's `remote`, not its `local` */
    bool bypasses_cache; /* the transfer is too large for the caches, so a scatter uses non-temporal stores */
};

static inline bool cursor_is_at_end(const struct cursor *cursor)
{
    return cursor->span == cursor->end;
}

static inline uint64_t cursor_left_in_span(const struct cursor *cursor)
{
    return cursor->span->size - cursor->offset;
}

static inline char *cursor_address(const struct cursor *cursor, struct side side)
{
    return side.base + (side.is_remote ? cursor->span->remote : cursor->span->local) + cursor->offset;
}

/* Advances within the current span. `size` must not exceed what is left of it. */
static inline void cursor_step(struct cursor *cursor, uint64_t size)
{
    cursor->offset += size;
    if (cursor->offset == cursor->span->size)
        *cursor = (struct cursor){cursor->span + 1, cursor->end, 0};
}

/* Whether the next packet, of `room` bytes, should be packed from several spans rather than sent straight from one. */
static inline bool cursor_is_worth_packing(const struct cursor *cursor, size_t room)
{
    return cursor->span + 1 != cursor->end && cursor_left_in_span(cursor) <= room / 2;
}

/*
 * Returns how many of the next bytes fit in `room`, and sets *count to the number of spans that they touch. Each such
 * span takes `span_cost` bytes of the room for its own header.
 */
size_t cursor_measure(struct cursor cursor, size_t room, size_t span_cost, size_t *count);

/* These three advance by `size` bytes, across spans. cursor_scatter returns false if the spans end first. */
void cursor_skip(struct cursor *cursor, size_t size);
void cursor_gather(struct cursor *cursor, struct side from, char *to, size_t size);
bool cursor_scatter(struct cursor *cursor, struct side to, const char *from, size_t size);

#endif
