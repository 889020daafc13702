/* Parses and formats numbers with units, in exact integer arithmetic. */
#ifndef MCA_NUMBER_H
#define MCA_NUMBER_H

#include "mca/text.h"

/* One row of a table of units, which is sorted by rising scale and ends with {0}. */
struct unit {
    const char *name;
    const char *other_names; /* comma-separated */
    uint64_t scale;
};

struct number {
    bool is_negative; /* never for zero */
    uint64_t magnitude;
};

/*
 * Parses a hexadecimal number, or a decimal one that may have a fraction, followed by an optional unit. A number
 * without a unit is multiplied by `bare_scale`. Returns NULL on success, or a phrase that says what is wrong.
 */
const char *number_parse(struct slice text, const struct unit *units, uint64_t bare_scale, struct number *number);
/* Formats `magnitude` in the largest unit that divides it evenly. */
const char *number_format(struct arena *arena, uint64_t magnitude, const struct unit *units);

#endif
