/* Text as people type it. Letter case and white space are ASCII's, whatever the locale. */
#ifndef MCA_TEXT_H
#define MCA_TEXT_H

#include "mca/arena.h"

#include <stdarg.h>

/* Borrowed characters, with no NUL among them or needed after them. */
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
/* Whether it is `word`, in any letter case. */
bool slice_is(struct slice slice, const char *word);

/* These take something off the front, and say whether it was there. A prefix matches in any letter case. */
bool slice_take(struct slice *slice, const char *prefix);
bool slice_take_spaces(struct slice *slice);
/* The next item of a list, trimmed. Empty items are passed over. */
bool slice_take_item(struct slice *list, const char *separators, struct slice *item);

/* The position of `word` in a list with commas between its items, or -1. */
int text_list_find(const char *list, struct slice word);
char text_lower(char letter);
/* How many letters must be added, dropped, changed or swapped to turn one name into the other. */
unsigned text_distance(const char *typed, const char *known);

/* The longest error or line of the log, with its NUL. */
enum { TEXT_MAX_SENTENCE = 4096 };

/* Formats one line: control characters become \xNN, and a text that is cut ends with "...". Returns its length. */
size_t text_format_line(char line[TEXT_MAX_SENTENCE], const char *format, va_list arguments) MCAX_PRINTF(2, 0);

#endif
