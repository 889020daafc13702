/* Errors that many calls share, and a place to keep the reason for a decision. */
#ifndef CORE_UTIL_ERRORS_H
#define CORE_UTIL_ERRORS_H

#include "core/util/context.h"

/* These two set the error message and return MCAX_INVALID. */
mcax_status_t fail_null(const char *argument) __attribute__((cold));
mcax_status_t fail_closing(void) __attribute__((cold));

/* Returns MCAX_UNSUPPORTED. The message starts with `need`, and says why the framework has no selected component. */
mcax_status_t fail_unselected(mcax_t *mcax, const char *framework, const char *need);

#define REVOKED_ERROR "the owner has deregistered the region; ask it for a new key"

/* Why a faster path was not taken. That is no failure, so it travels in an argument and not in mcax_last_error. */
struct reason {
    char text[1000];
};

/* Does nothing if `reason` is NULL, which callers pass when they have no use for it. */
void reason_set(struct reason *reason, const char *format, ...) MCAX_PRINTF(2, 3);

#endif
