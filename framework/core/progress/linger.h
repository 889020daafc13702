/*
 * How long the progress thread goes on polling after it has served a peer, before it sleeps. Only that thread uses
 * this.
 *
 * It always lingers for about what a sleep and a wake-up cost. A peer that waits for each answer, and then works a
 * little, sends its next request just after that, and so pays for a wake-up every time. So after such a near miss the
 * thread lingers for longer. If that is once in vain, or the thread loses its core meanwhile, it does not try again for
 * a time that doubles with each failure.
 */
#ifndef CORE_PROGRESS_LINGER_H
#define CORE_PROGRESS_LINGER_H

#include <stdbool.h>
#include <stdint.h>

/* All are nanoseconds. It starts as zeroes, but for `longest`. */
struct linger {
    int64_t longest; /* the longer time; 0 never to use it */
    int64_t worked_at, until;
    int64_t retry_at, penalty;
    bool is_long, has_ended;
};

void linger_on_served(struct linger *linger, int64_t now);
/* Work such as an eager message starts no lingering, but shows that its peer is still at it. */
void linger_on_other_work(struct linger *linger, int64_t now);
/* After a poll in which nothing happened: whether to poll again. */
bool linger_goes_on(struct linger *linger, int64_t now);

#endif
