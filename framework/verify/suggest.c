/* Approximate matching of a part of a name. */
#include "suggest.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { MAX_COMPARED = 100, MAX_SUGGESTED = 3 };

static int fold(char letter)
{
    return letter == '-' || letter == ' ' ? '_' : tolower((unsigned char)letter);
}

/*
 * The fewest letters that must be added, dropped or changed to turn `typed` into some part of `name`. This is the edit
 * distance in which a match may begin and end anywhere in the name (Sellers' algorithm), with one column of its table.
 */
static unsigned distance_to_part(const char *typed, const char *name)
{
    const size_t length = strnlen(typed, MAX_COMPARED);
    unsigned column[MAX_COMPARED + 1], least = (unsigned)length;
    for (size_t i = 0; i <= length; i++)
        column[i] = (unsigned)i;
    for (; *name; name++) {
        unsigned diagonal = 0;
        for (size_t i = 1; i <= length; i++) {
            const unsigned changed = diagonal + (fold(typed[i - 1]) != *name);
            const unsigned added_or_dropped = MIN(column[i], column[i - 1]) + 1;
            diagonal = column[i];
            column[i] = MIN(changed, added_or_dropped);
        }
        least = MIN(least, column[length]);
    }
    return least;
}

void suggest_names(const char *typed, const char *(*name_at)(size_t index))
{
    const char *nearest[MAX_SUGGESTED], *name;
    size_t count = 0;
    unsigned least = UINT_MAX;
    for (size_t i = 0; (name = name_at(i)); i++) {
        const unsigned distance = distance_to_part(typed, name);
        if (distance < least) {
            least = distance;
            count = 0;
        }
        if (distance == least && count < MAX_SUGGESTED)
            nearest[count++] = name;
    }
    for (size_t i = 0; i < count; i++)
        fprintf(stderr, "%s%s", i > 0 ? ", " : count > 1 ? "; the nearest are " : "; the nearest is ", nearest[i]);
}
