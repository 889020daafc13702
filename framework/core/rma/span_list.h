/* The spans of one call in the form that btls and packets get them: none is empty, and neighbours are merged. */
#ifndef CORE_RMA_SPAN_LIST_H
#define CORE_RMA_SPAN_LIST_H

#include "core/util/base.h"

#include <mcax.h>

static inline bool spans_are_contiguous(mcax_span_t span, mcax_span_t next)
{
    return span.local + span.size == next.local && span.remote + span.size == next.remote;
}

/* Copies a list into that form, and adds its sizes to *bytes. Returns how many spans it then has. */
size_t spans_compact(mcax_span_t *to, const mcax_span_t *from, size_t count, uint64_t *bytes);

struct span_list {
    const mcax_span_t *spans;
    mcax_span_t *copy; /* the same, from malloc; or NULL if `spans` is the caller's own list */
    size_t count;
    uint64_t bytes;
};

/*
 * Uses the caller's list if `may_borrow` allows it and the list has that form already, and otherwise makes a copy.
 * `may_borrow` must be true for a single span. Returns false when out of memory.
 */
bool span_list_make(struct span_list *list, const mcax_span_t *spans, size_t count, bool may_borrow);

#endif
