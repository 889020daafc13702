/*
 * Helpers for parsing what users type, and for formatting messages. Letter case and white space follow ASCII whatever
 * the locale, except that a no-break space is white space too.
 */
#ifndef MCA_TEXT_H
#define MCA_TEXT_H

#include "mca/arena.h"

#include <stdarg.h>

/* What the names of frameworks, components and parameters are made of. */
#define TEXT_NAME_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789_"

/* A view of part of a string that someone else owns. It contains no NUL, and need not be followed by one. */
struct slice {
    const char *start, *end;
};

/* The arguments of "%.*s". */
#define SLICE_ARGS(slice) (int)slice_length(slice), (slice).start

static inline size_t slice_length(struct slice slice)
{
    return (size_t)(slice.end - slice.start);
}

static inline bool slice_is_empty(struct slice slice)
{
    return slice.start == slice.end;
}

struct slice slice_of(const char *text);
struct slice slice_trim(struct slice slice);
const char *slice_copy(struct arena *arena, struct slice slice);
/* Whether the slice equals `word`, ignoring letter case. */
bool slice_is(struct slice slice, const char *word);

/* These consume text from the front of the slice, and return whether it was there. Letter case is ignored. */
bool slice_take(struct slice *slice, const char *prefix);
bool slice_take_spaces(struct slice *slice);
/* Consumes the next item of a list and returns it trimmed. Empty items are skipped. */
bool slice_take_item(struct slice *list, const char *separators, struct slice *item);

/* The index of `word` in a comma-separated list, or -1. */
int text_list_find(const char *list, struct slice word);
char text_lower(char letter);
char text_upper(char letter);
/* The edit distance: how many letters must be added, dropped, changed or swapped to turn one name into the other. */
unsigned text_distance(const char *typed, const char *known);
/* Whether a word at that distance from `known` is more likely a slip of the fingers than another name. */
bool text_is_slip(unsigned distance, const char *known);

/* The size of the longest error message or log line, including its NUL. */
enum { TEXT_MAX_LINE = 4096 };

/* Formats one line and returns its length. Control characters become \xNN, and a truncated line ends with "...". */
size_t text_format_line(char line[TEXT_MAX_LINE], const char *format, va_list arguments) MCAX_PRINTF(2, 0);

#endif
