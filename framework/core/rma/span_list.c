/* Dropping empty spans, and merging those that are contiguous at both ends. */
#include "core/rma/span_list.h"

#include <stdlib.h>

static bool are_contiguous(mcax_span_t span, mcax_span_t next)
{
    return span.local + span.size == next.local && span.remote + span.size == next.remote;
}

/* Returns false if the list has to be changed. */
static bool borrow_spans(struct span_list *list, const mcax_span_t *spans, size_t count)
{
    *list = (struct span_list){.spans = spans, .count = count};
    for (size_t i = 0; i < count; i++) {
        if (spans[i].size == 0 || (i > 0 && are_contiguous(spans[i - 1], spans[i])))
            return false;
        list->bytes += spans[i].size;
    }
    return true;
}

static bool copy_spans(struct span_list *list, const mcax_span_t *spans, size_t count)
{
    *list = (struct span_list){0};
    if (count <= 1) /* a single span that could not be borrowed is empty */
        return true;
    list->spans = list->copy = reallocarray(NULL, count, sizeof *spans);
    if (!list->copy)
        return false;

    mcax_span_t *last = NULL;
    for (size_t i = 0; i < count; i++) {
        const mcax_span_t span = spans[i];
        if (span.size == 0)
            continue;
        list->bytes += span.size;
        if (last && are_contiguous(*last, span)) {
            last->size += span.size;
        } else {
            last = &list->copy[list->count++];
            *last = span;
        }
    }
    return true;
}

bool span_list_make(struct span_list *list, const mcax_span_t *spans, size_t count, bool may_borrow)
{
    return (may_borrow && borrow_spans(list, spans, count)) || copy_spans(list, spans, count);
}
