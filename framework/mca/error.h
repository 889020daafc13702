/* What the library itself does with mcax_last_error, beyond mcax_fail. */
#ifndef MCA_ERROR_H
#define MCA_ERROR_H

#include <mcax.h>

/* Replaces this thread's mcax_last_error, as when it was set aside during a call that has not failed after all. */
void mca_error_set(const char *sentence);

/* For steps that fail on the way to a success: the first gives a copy, or NULL, which the second puts back and frees.
 */
char *mca_error_keep(void);
void mca_error_restore(char *kept);
/* The status that this thread last gave to mcax_fail. */
mcax_status_t mca_error_status(void);

#endif
