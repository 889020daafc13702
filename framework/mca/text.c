/* String slices, edit distance, and the formatting of error messages and log lines. */
#include "mca/text.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* Text pasted from a web page brings no-break spaces with it. */
#define NO_BREAK_SPACE "\xc2\xa0"

static bool is_space(char letter)
{
    return letter == ' ' || (letter >= '\t' && letter <= '\r');
}

char text_lower(char letter)
{
    return (char)(letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter);
}

char text_upper(char letter)
{
    return (char)(letter >= 'a' && letter <= 'z' ? letter - 'a' + 'A' : letter);
}

struct slice slice_of(const char *text)
{
    return (struct slice){text, text + strlen(text)};
}

struct slice slice_trim(struct slice slice)
{
    slice_take_spaces(&slice);
    for (;;) {
        if (!slice_is_empty(slice) && is_space(slice.end[-1]))
            slice.end--;
        else if (slice_length(slice) >= 2 && memcmp(slice.end - 2, NO_BREAK_SPACE, 2) == 0)
            slice.end -= 2;
        else
            return slice;
    }
}

const char *slice_copy(struct arena *arena, struct slice slice)
{
    return arena_copy(arena, slice.start, slice_length(slice));
}

static bool take_slice(struct slice *slice, struct slice prefix)
{
    size_t length = slice_length(prefix);
    if (length > slice_length(*slice))
        return false;
    for (size_t i = 0; i < length; i++)
        if (text_lower(slice->start[i]) != text_lower(prefix.start[i]))
            return false;
    slice->start += length;
    return true;
}

bool slice_take(struct slice *slice, const char *prefix)
{
    return take_slice(slice, slice_of(prefix));
}

bool slice_is(struct slice slice, const char *word)
{
    return slice_take(&slice, word) && slice_is_empty(slice);
}

bool slice_take_spaces(struct slice *slice)
{
    const char *start = slice->start;
    while (!slice_is_empty(*slice)) {
        if (is_space(*slice->start))
            slice->start++;
        else if (!slice_take(slice, NO_BREAK_SPACE))
            break;
    }
    return slice->start != start;
}

bool slice_take_item(struct slice *list, const char *separators, struct slice *item)
{
    while (!slice_is_empty(*list)) {
        const char *end = list->start;
        while (end < list->end && !strchr(separators, *end))
            end++;
        *item = slice_trim((struct slice){list->start, end});
        list->start = end < list->end ? end + 1 : end;
        if (!slice_is_empty(*item))
            return true;
    }
    return false;
}

int text_list_find(const char *list, struct slice word)
{
    struct slice rest = slice_of(list), item;
    for (int position = 0; slice_take_item(&rest, ",", &item); position++)
        if (take_slice(&item, word) && slice_is_empty(item))
            return position;
    return -1;
}

/* The optimal string alignment distance. Only the last three rows of the dynamic-programming table are kept. */
unsigned text_distance(const char *typed, const char *known)
{
    enum { MAX_COMPARED = 96 };
    size_t height = strnlen(typed, MAX_COMPARED), width = strnlen(known, MAX_COMPARED);
    unsigned rows[3][MAX_COMPARED + 1] = {{0}};

    for (size_t j = 0; j <= width; j++)
        rows[0][j] = (unsigned)j;
    for (size_t i = 1; i <= height; i++) {
        unsigned *row = rows[i % 3];
        const unsigned *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        row[0] = (unsigned)i;
        for (size_t j = 1; j <= width; j++) {
            unsigned added_or_dropped = MIN(above[j], row[j - 1]) + 1;
            unsigned changed = above[j - 1] + (typed[i - 1] != known[j - 1]);
            row[j] = MIN(added_or_dropped, changed);
            if (i > 1 && j > 1 && typed[i - 1] == known[j - 2] && typed[i - 2] == known[j - 1])
                row[j] = MIN(row[j], two_above[j - 2] + 1);
        }
    }
    return rows[height % 3][width];
}

bool text_is_slip(unsigned distance, const char *known)
{
    return distance <= (strlen(known) < 5 ? 1 : 2);
}

/* Terminals also obey the C1 controls, which UTF-8 writes as C2 80 to C2 9F. */
static bool is_c1_control(const unsigned char *text)
{
    return text[0] == 0xc2 && text[1] >= 0x80 && text[1] <= 0x9f;
}

size_t text_format_line(char line[TEXT_MAX_LINE], const char *format, va_list arguments)
{
    unsigned char raw[TEXT_MAX_LINE];
    if (vsnprintf((char *)raw, sizeof(raw), format, arguments) < 0)
        raw[0] = '\0';

    char *out = line;
    const char *full = line + TEXT_MAX_LINE - sizeof("\\xNN...");
    const unsigned char *in = raw;
    for (; *in && out <= full; in++) {
        if (*in < ' ' || *in == 0x7f || is_c1_control(in) || (in > raw && is_c1_control(in - 1)))
            out += snprintf(out, sizeof("\\xNN"), "\\x%02x", *in);
        else
            *out++ = (char)*in;
    }
    return (size_t)(stpcpy(out, *in ? "..." : "") - line);
}
