/* What the library itself does with mcax_last_error, beyond mcax_fail. */
#ifndef MCA_ERROR_H
#define MCA_ERROR_H

#include <mcax.h>
#include <stdlib.h>
#include <string.h>

/* Replaces this thread's mcax_last_error, as when it was set aside during a call that has not failed after all. */
void mca_error_set(const char *sentence);

/* Until the end of the block, for steps that fail on the way to a success. */
#define KEEP_LAST_ERROR(is_needed) \
    __attribute__((cleanup(mca_error_restore))) char *kept_error = (is_needed) ? strdup(mcax_last_error()) : NULL

static inline void mca_error_restore(char *const *kept)
{
    if (!*kept)
        return;
    mca_error_set(*kept);
    free(*kept);
}

/* The status that this thread last gave to mcax_fail. */
mcax_status_t mca_error_status(void);

#endif
