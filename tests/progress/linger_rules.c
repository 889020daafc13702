/* Unit tests of core/progress/linger.c, on a simulated clock. */
#include "core/progress/linger.h"
#include "link/loop.h"
#include "verify/harness.h"

#define SPIN_TIME (200 * MICROSECOND)

/* A simulated progress thread, and what a stream of requests has cost it. */
static struct linger linger = {.longest = SPIN_TIME};
static int64_t now = SECOND, time_polling;
static unsigned wakeups;

static void serve_after(int64_t gap)
{
    const int64_t due = now + gap;
    for (; now < due && linger_goes_on(&linger, now); now += MICROSECOND)
        time_polling += MICROSECOND;
    wakeups += now < due;
    now = due;
    linger_on_served(&linger, now);
}

static void serve_near_misses(struct side *side)
{
    (void)side;
    for (int i = 0; i < 1000; i++)
        serve_after(80 * MICROSECOND);
    EXPECT_BELOW(4, wakeups);

    linger = (struct linger){0}; /* as with adaptive_spin=false */
    wakeups = 0;
    for (int i = 0; i < 1000; i++)
        serve_after(80 * MICROSECOND);
    EXPECT_EQUAL(1000, wakeups);
}

/* A peer on the same core can send its next request only once the thread has gone to sleep. */
static void serve_peer_on_same_core(struct side *side)
{
    (void)side;
    enum { REQUESTS = 20000 };
    linger_on_served(&linger, now);
    for (int i = 0; i < REQUESTS; i++) {
        for (; linger_goes_on(&linger, now); now += MICROSECOND)
            time_polling += MICROSECOND;
        now += 30 * MICROSECOND;
        linger_on_served(&linger, now);
    }
    EXPECT_BELOW(REQUESTS * (26 * MICROSECOND), time_polling);
}

static void lose_core(struct side *side)
{
    (void)side;
    for (int i = 0; i < 10; i++)
        serve_after(80 * MICROSECOND);
    now += 3 * MILLISECOND;
    linger_on_served(&linger, now);
    wakeups = 0;
    for (int i = 0; i < 1000; i++)
        serve_after(80 * MICROSECOND);
    EXPECT_EQUAL(1000, wakeups);

    now += SECOND;
    for (int i = 0; i < 1000; i++)
        serve_after(80 * MICROSECOND);
    EXPECT_BELOW(1004, wakeups);
}

const struct test_case linger_cases[] = {
    {"linger_grows_after_near_miss", "Requests that come just after the progress thread would sleep need no wake-up.",
     serve_near_misses, NULL, FIRST_ONLY},
    {"linger_wastes_little_in_vain", "Lingering for a peer that needs the same core costs under 4% more.",
     serve_peer_on_same_core, NULL, FIRST_ONLY},
    {"linger_ends_with_preemption", "A progress thread that has lost its core sleeps at once for a while.", lose_core,
     NULL, FIRST_ONLY},
    {0},
};
