/* Steps that several files of this program share. */
#ifndef TESTS_PROGRESS_SHARED_STEPS_H
#define TESTS_PROGRESS_SHARED_STEPS_H

#include "verify/harness.h"

/* No message is ever sent with UNUSED_TAG. */
enum { TAG = 1, OTHER_TAG, UNUSED_TAG };

/* A blocking call that times out, and so leaves this thread with the lease. */
void take_lease(struct side *side);
/* Waits for side->done as an event loop does: it looks, arms, and sleeps in poll. */
void await_in_event_loop(struct side *side);
/* Both sides call this, for `count` round trips of at most 4 KiB. */
void play_ping_pong(struct side *side, size_t size, unsigned count);
bool is_on_smcuda(void);

#endif
