/* Converts a setting's text to a parameter's typed value, and describes the values that a parameter allows. */
#ifndef MCA_VALUE_H
#define MCA_VALUE_H

#include "mca/arena.h"

struct value {
    /* The first value_size(type) bytes are copied into the parameter's field of the config struct. */
    union {
        bool boolean;
        int integer, range[2];
        size_t size;
        int64_t nanoseconds;
        const char *string;
        const char *const *paths;
    } field;
    const char *text; /* the canonical spelling, which mcax_get_param returns */
};

/*
 * The value may point into `text` and the arena. On MCAX_INVALID, mcax_last_error holds only a phrase, such as "out of
 * range", which the caller builds into its error message.
 */
mcax_status_t value_parse(struct arena *arena, const mcax_param_t *param, const char *text, struct value *value);

/*
 * For a valid `text` that is a number with no unit, and far from what the parameter usually holds: a phrase that says
 * how it was read and how to write the unit. Otherwise NULL.
 */
const char *value_doubt(struct arena *arena, const mcax_param_t *param, const char *text);

/* The size of a field of this type, or 0 for an unknown type. The other functions require a known type. */
size_t value_size(mcax_param_type_t type);
const char *value_type_name(mcax_param_type_t type);
/* Describes the allowed values, such as "a size from 64 to 16m". */
const char *value_allowed(struct arena *arena, const mcax_param_t *param);

#endif
