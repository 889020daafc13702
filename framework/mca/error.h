/*
 * What the library itself does with mcax_last_error, beyond mcax_fail.
 *
 * mcax.h promises that the message changes only when one of the application's calls fails. But components also call
 * mcax_fail inside calls that succeed: to decline a peer, or to report a lost one while the thread polls for another.
 * So each thread has two messages, the application's and an internal one. While the thread is "diverted", mcax_fail
 * and mcax_last_error use the internal message, and a call that does fail publishes that as it returns.
 */
#ifndef MCA_ERROR_H
#define MCA_ERROR_H

#include <mcax.h>

/* How many mca_error_divert calls of this thread are not yet undone. */
extern _Thread_local unsigned mca_error_depth;

static inline void mca_error_divert(void)
{
    mca_error_depth++;
}

static inline void mca_error_undivert(void)
{
    mca_error_depth--;
}

/* Copies the internal message to the application's. In a nested diversion it does nothing: the outermost decides. */
void mca_error_publish(void) __attribute__((cold));

/* Ends a diversion, and publishes the message if `status` is a failure. Returns `status`. */
static inline mcax_status_t mca_error_return(mcax_status_t status)
{
    if (status != MCAX_OK)
        mca_error_publish();
    mca_error_undivert();
    return status;
}

/* Names the peer for mcax_last_error_peer, which each mcax_fail clears. Pass that call as `status`, which is returned.
 */
mcax_status_t mca_error_concerns(mcax_peer_t peer, mcax_status_t status);

/*
 * Fails with the concatenation of `parts`, which ends with NULL. It neither formats nor escapes, so the parts must be
 * printable. That makes it cheap enough for a call that polls, and times out, in a loop.
 */
mcax_status_t mca_fail_joined(mcax_status_t status, mcax_peer_t peer, const char *const *parts);

/* Replaces the message that mcax_last_error gives now. */
void mca_error_set(const char *message);
/* The status that this thread last gave to mcax_fail. */
mcax_status_t mca_error_status(void);

#endif
