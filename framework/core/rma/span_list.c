/* Dropping empty spans, and merging those that are contiguous at both ends. */
#include "core/rma/span_list.h"

#include <stdlib.h>

/* Returns false if the list has to be changed. */
static bool borrow_spans(struct span_list *list, const mcax_span_t *spans, size_t count)
{
    *list = (struct span_list){.spans = spans, .count = count};
    for (size_t i = 0; i < count; i++) {
        if (spans[i].size == 0 || (i > 0 && spans_are_contiguous(spans[i - 1], spans[i])))
            return false;
        list->bytes += spans[i].size;
    }
    return true;
}

size_t spans_compact(mcax_span_t *to, const mcax_span_t *from, size_t count, uint64_t *bytes)
{
    size_t kept = 0;
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        const mcax_span_t span = from[i];
        if (span.size == 0)
            continue;
        total += span.size;
        if (kept > 0 && spans_are_contiguous(to[kept - 1], span))
            to[kept - 1].size += span.size;
        else
            to[kept++] = span;
    }
    *bytes += total;
    return kept;
}

static bool copy_spans(struct span_list *list, const mcax_span_t *spans, size_t count)
{
    *list = (struct span_list){0};
    if (count <= 1) /* a single span that could not be borrowed is empty */
        return true;
    list->spans = list->copy = reallocarray(NULL, count, sizeof *spans);
    if (list->copy)
        list->count = spans_compact(list->copy, spans, count, &list->bytes);
    return list->copy != NULL;
}

bool span_list_make(struct span_list *list, const mcax_span_t *spans, size_t count, bool may_borrow)
{
    return (may_borrow && borrow_spans(list, spans, count)) || copy_spans(list, spans, count);
}
