/* From the text that a user wrote to the value of a declared parameter, and back. */
#ifndef MCA_VALUE_H
#define MCA_VALUE_H

#include "mca/arena.h"

struct value {
    /* The first value_size bytes are what the parameter's field receives. */
    union {
        bool boolean;
        int integer;
        size_t size;
        int64_t nanoseconds;
        const char *string;
        const char *const *paths;
    } field;
    const char *text; /* the one spelling that mcax_get_param gives */
};

/*
 * The value borrows from `text` and the arena. MCAX_INVALID sets mcax_last_error to a few words, such as
 * "out of range", for the caller to put in a sentence.
 */
mcax_status_t value_parse(struct arena *arena, const mcax_param_t *param, const char *text, struct value *value);

/* 0 for a type that does not exist, which the other functions must not be given. */
size_t value_size(mcax_param_type_t type);
const char *value_type_name(mcax_param_type_t type);
/* What may be written, such as "a size from 64 to 16m". */
const char *value_allowed(struct arena *arena, const mcax_param_t *param);

#endif
