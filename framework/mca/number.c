/* Parses and formats numbers with units, such as "1.5m" and "200ms". */
#include "mca/number.h"

#include <inttypes.h>
#include <string.h>

static const char malformed[] = "not a number with a known unit";
static const char too_large[] = "out of range";
static const char inexact[] = "not a whole number of the smallest unit";

static unsigned digit_value(char letter)
{
    static const char digits[] = "0123456789abcdef";
    return (unsigned)(strchrnul(digits, text_lower(letter)) - digits);
}

static struct slice take_digits(struct slice *text, unsigned base)
{
    const char *start = text->start;
    while (!slice_is_empty(*text) && digit_value(*text->start) < base)
        text->start++;
    return (struct slice){start, text->start};
}

/* Returns 0 for an unknown unit. */
static uint64_t unit_scale(struct slice name, const struct unit *units)
{
    for (; units->name; units++)
        if (slice_is(name, units->name) || text_list_find(units->other_names, name) >= 0)
            return units->scale;
    return 0;
}

/*
 * Computes 0.DIGITS times `scale` by Horner's rule, starting from the last digit. Returns false unless the result is a
 * whole number. If it is, so is every intermediate value, and none exceeds ten times the scale.
 */
static bool scale_fraction(struct slice digits, uint64_t scale, uint64_t *result)
{
    for (*result = 0; !slice_is_empty(digits); digits.end--) {
        *result += digit_value(digits.end[-1]) * scale;
        if (*result % 10 != 0)
            return false;
        *result /= 10;
    }
    return true;
}

const char *number_parse(struct slice text, const struct unit *units, uint64_t bare_scale, struct number *number)
{
    text = slice_trim(text);
    bool has_minus = !slice_take(&text, "+") && slice_take(&text, "-");
    unsigned base = slice_take(&text, "0x") ? 16 : 10;
    struct slice whole = take_digits(&text, base), fraction = {text.start, text.start};
    if (base == 10 && slice_take(&text, "."))
        fraction = take_digits(&text, base);

    slice_take_spaces(&text);
    uint64_t scale = slice_is_empty(text) ? bare_scale : unit_scale(text, units);
    if (scale == 0 || (slice_is_empty(whole) && slice_is_empty(fraction)))
        return malformed;
    /* In many countries "1.000" means a thousand, so it must not be read silently as one. */
    if (scale == 1 && slice_length(fraction) == 3)
        return "ambiguous; leave out the dot";

    uint64_t total = 0, part;
    for (; !slice_is_empty(whole); whole.start++)
        if (__builtin_mul_overflow(total, base, &total) ||
            __builtin_add_overflow(total, digit_value(*whole.start), &total))
            return too_large;
    if (!scale_fraction(fraction, scale, &part))
        return inexact;
    if (__builtin_mul_overflow(total, scale, &total) || __builtin_add_overflow(total, part, &total))
        return too_large;

    *number = (struct number){.is_negative = has_minus && total != 0, .magnitude = total};
    return NULL;
}

const char *number_format(struct arena *arena, uint64_t magnitude, const struct unit *units)
{
    if (magnitude == 0)
        return "0";
    while (units[1].name && magnitude % units[1].scale == 0)
        units++;
    return arena_printf(arena, "%" PRIu64 "%s", magnitude / units->scale, units->name);
}
