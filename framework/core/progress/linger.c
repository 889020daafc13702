/* The progress thread's choice between polling on and sleeping. */
#include "core/progress/linger.h"

#include "core/util/base.h"
#include "link/loop.h"

#define SHORT_LINGER (25 * MICROSECOND)
#define LEAST_PENALTY (200 * MICROSECOND)
#define MOST_PENALTY (400 * MILLISECOND)

static void give_up_long(struct linger *linger, int64_t now, int64_t least_penalty)
{
    linger->is_long = false;
    linger->penalty = (int64_t)smaller(larger(2 * linger->penalty, least_penalty), MOST_PENALTY);
    linger->retry_at = now + linger->penalty;
}

/* A thread that sleeps gets its core back as soon as it is woken, and one that was preempted does not. */
static void check_for_preemption(struct linger *linger, int64_t now)
{
    if (linger->is_long && now - linger->worked_at > linger->longest + MILLISECOND)
        give_up_long(linger, now, MOST_PENALTY / 4);
}

void linger_on_served(struct linger *linger, int64_t now)
{
    const int64_t gap = now - linger->worked_at;
    check_for_preemption(linger, now);
    if (linger->is_long && gap > SHORT_LINGER) /* it has saved a wake-up */
        linger->penalty -= linger->penalty / 4;
    else if (linger->has_ended && gap < linger->longest && now >= linger->retry_at)
        linger->is_long = true;
    linger->worked_at = now;
    linger->until = now + (linger->is_long ? linger->longest : SHORT_LINGER);
    linger->has_ended = false;
}

void linger_on_other_work(struct linger *linger, int64_t now)
{
    if (linger->is_long)
        linger_on_served(linger, now);
    linger->worked_at = now;
}

bool linger_goes_on(struct linger *linger, int64_t now)
{
    check_for_preemption(linger, now);
    if (now < linger->until)
        return true;
    if (linger->is_long)
        give_up_long(linger, now, LEAST_PENALTY);
    linger->has_ended = true;
    return false;
}
