/* Numbers with units, read exactly. */
#ifndef MCA_NUMBER_H
#define MCA_NUMBER_H

#include "mca/text.h"

/* One row of a table that rises in scale and ends with {0}. */
struct unit {
    const char *name;
    const char *other_names; /* with commas between */
    uint64_t scale;
};

struct number {
    bool is_negative; /* never for zero */
    uint64_t magnitude;
};

/*
 * Reads a decimal number, which may have a fraction, or a hexadecimal one, and then a unit; without one it is
 * multiplied by `bare_scale`. Returns NULL, or a few words on what is wrong.
 */
const char *number_parse(struct slice text, const struct unit *units, uint64_t bare_scale, struct number *number);
/* Writes it in the largest unit that divides it. */
const char *number_format(struct arena *arena, uint64_t magnitude, const struct unit *units);

#endif
