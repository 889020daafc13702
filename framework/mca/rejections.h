/*
 * The settings that a lenient open has passed over, each with the error that it would have given mcax_open.
 *
 * The MCA replaces a bad value at once. A value that fails only later, such as a port that is taken, fails that attempt
 * to open. rejections_blame then finds the parameter, and the next attempt ignores its settings. The list lasts from
 * the first attempt to the last. Only the opening thread uses it, and a zeroed struct is empty.
 */
#ifndef MCA_REJECTIONS_H
#define MCA_REJECTIONS_H

#include "mca/arena.h"

struct rejections {
    struct arena arena;
    struct rejection *errors;
    struct suspect *suspects; /* the parameters that are set */
    bool is_retry;            /* an earlier attempt has logged the warnings and listed the MCA's errors */
};

/*
 * If `status` is MCAX_INVALID and there is a list, adds mcax_last_error to it and returns MCAX_OK. Otherwise returns
 * `status`. So a strict open passes NULL.
 */
mcax_status_t rejections_absorb(struct rejections *rejections, mcax_status_t status);
/* Notes that a parameter is set. `rejections` may be NULL. */
void rejections_suspect(struct rejections *rejections, const mcax_param_info_t *param, const char *value);
/* For an error of a component: returns "; NAME was set by SOURCE" for the set parameter that it names, or "". */
const char *rejections_origin(struct rejections *rejections, const char *error);

/* After a failed attempt: if mcax_last_error names a parameter that is set, rejects that one and returns true. */
bool rejections_blame(struct rejections *rejections);
/* Whether rejections_blame has rejected this parameter. `rejections` may be NULL. */
bool rejections_is_blamed(const struct rejections *rejections, const char *name);

/* Passes each error to `callback`, in order, and frees the list. */
void rejections_report(struct rejections *rejections, mcax_bad_setting_fn *callback, void *arg);

#endif
