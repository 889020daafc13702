/* A place in a list of spans, whose bytes travel in packets as one unbroken stream. */
#ifndef CORE_CURSOR_H
#define CORE_CURSOR_H

#include "core/base.h"

#include <mcax.h>

struct cursor {
    const mcax_span_t *span, *end; /* none is empty */
    uint64_t offset;               /* within `span` */
};

/* The memory at one end of the spans. */
struct side {
    char *base;
    bool is_remote; /* it is the region, so each span's `remote` counts */
    bool is_cold;   /* the batch is too large for the caches, so a scatter bypasses them */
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

/* Moves on by at most what is left in the span. */
static inline void cursor_step(struct cursor *cursor, uint64_t size)
{
    cursor->offset += size;
    if (cursor->offset == cursor->span->size)
        *cursor = (struct cursor){cursor->span + 1, cursor->end, 0};
}

/* Whether the next packet should be assembled from several spans, rather than sent straight from one. */
static inline bool cursor_is_worth_packing(const struct cursor *cursor, size_t room)
{
    return cursor->span + 1 != cursor->end && cursor_left_in_span(cursor) <= room / 2;
}

/* How many of the next bytes fit in `room`, where each of the *count spans that they touch takes `span_cost` too. */
size_t cursor_measure(struct cursor cursor, size_t room, size_t span_cost, size_t *count);

/* Both move on by `size` bytes. A scatter returns false if the spans end first. */
void cursor_gather(struct cursor *cursor, struct side from, char *to, size_t size);
bool cursor_scatter(struct cursor *cursor, struct side to, const char *from, size_t size);

#endif
