/* Unit tests of core/util/backoff.c, on a simulated clock. */
#include "core/util/backoff.h"
#include "link/loop.h"
#include "verify/harness.h"

#define SPIN_TIME (200 * MICROSECOND)
#define TIME_SLICE (3 * MILLISECOND)

/* A simulated thread, and what its waits have cost. */
static struct backoff backoff;
static int64_t now = SECOND, time_spinning, time_yielded;

/* One wait that nothing answers until the thread has gone to sleep. Returns its number of yields. */
static unsigned wait_until_asleep(int64_t yield_length)
{
    unsigned yields = 0;
    const int64_t idle_since = now;
    for (enum backoff_step step; (step = backoff_next_step(&backoff, idle_since, now, SPIN_TIME)) != BACKOFF_SLEEP;) {
        if (step == BACKOFF_YIELD) {
            backoff_on_yield(&backoff, now, now + yield_length);
            now += yield_length;
            time_yielded += yield_length;
            yields++;
        } else {
            now += MICROSECOND;
            time_spinning += MICROSECOND;
        }
    }
    return yields;
}

static void wait_on_crowded_core(int64_t duration)
{
    for (int64_t end = now + duration; now < end; now += 50 * MICROSECOND)
        wait_until_asleep(TIME_SLICE);
}

static enum backoff_step first_step(void)
{
    return backoff_next_step(&backoff, now, now, SPIN_TIME);
}

static void wait_on_own_core(struct side *side)
{
    (void)side;
    unsigned yields = wait_until_asleep(MICROSECOND);
    EXPECT_EQUAL(SPIN_TIME, time_spinning + time_yielded);
    EXPECT(yields >= 1 && yields <= 20);
    EXPECT(backoff_has_own_core(&backoff) && backoff_usually_has_core(&backoff) && backoff_expects_spin(&backoff));
}

static void wait_on_shared_core(struct side *side)
{
    (void)side;
    backoff.shares_core = true;
    EXPECT(wait_until_asleep(5 * MICROSECOND) > 0);
    EXPECT_EQUAL(0, time_spinning);
    EXPECT(!backoff_has_own_core(&backoff) && !backoff_usually_has_core(&backoff) && !backoff_expects_spin(&backoff));

    backoff.yields = YIELDS_PER_BATCH;
    EXPECT(backoff_takes_turns(&backoff));
    EXPECT_EQUAL(1, wait_until_asleep(TIME_SLICE));
    EXPECT(!backoff_takes_turns(&backoff) && !backoff.shares_core);
}

static void lose_one_slice(struct side *side)
{
    (void)side;
    EXPECT_EQUAL(1, wait_until_asleep(TIME_SLICE));
    EXPECT(!backoff_has_own_core(&backoff) && backoff_usually_has_core(&backoff));
    now += MILLISECOND;
    EXPECT_EQUAL(BACKOFF_SPIN, first_step());
    EXPECT(backoff_has_own_core(&backoff));
}

static void stay_crowded_then_recover(struct side *side)
{
    (void)side;
    wait_on_crowded_core(10 * SECOND);
    EXPECT_BELOW(10 * SECOND / 50, time_yielded);
    EXPECT_BELOW(10 * SECOND / 50, time_spinning);
    EXPECT(!backoff_usually_has_core(&backoff));

    now += SECOND;
    EXPECT(wait_until_asleep(MICROSECOND) > 0);
    EXPECT(backoff_has_own_core(&backoff));
    wait_until_asleep(TIME_SLICE); /* the old bans are forgotten */
    EXPECT(backoff_usually_has_core(&backoff));
}

/* An answer counts only if the thread was running when it came. */
static void answer_on_crowded_core(struct side *side)
{
    (void)side;
    wait_on_crowded_core(SECOND);
    backoff.yield_ban.until = now + SECOND;
    backoff_on_crowded_answer(&backoff, now - MICROSECOND, now);
    for (unsigned i = 0; i < MAX_VAIN_SPINS; i++) {
        EXPECT(first_step() == BACKOFF_SPIN && backoff_expects_spin(&backoff));
        now += TIME_SLICE;
        backoff_on_crowded_answer(&backoff, now - TIME_SLICE, now);
    }
    EXPECT(first_step() == BACKOFF_SLEEP && !backoff_expects_spin(&backoff));
}

static void end_long_batch(struct side *side)
{
    (void)side;
    backoff = (struct backoff){.shares_core = true, .yields = YIELDS_PER_BATCH, .last_yield = clock_now() - TIME_SLICE};
    backoff_end_batch(&backoff);
    EXPECT(!backoff_takes_turns(&backoff));
}

const struct test_case backoff_cases[] = {
    {"backoff_spins_on_own_core", "On its own core a thread spins for spin_time, with a few yields.", wait_on_own_core,
     NULL, FIRST_ONLY},
    {"backoff_yields_on_shared_core", "On a shared core a thread never spins, until a yield loses a time slice.",
     wait_on_shared_core, NULL, FIRST_ONLY},
    {"backoff_forgives_one_long_yield", "One lost time slice is soon forgotten.", lose_one_slice, NULL, FIRST_ONLY},
    {"backoff_wastes_little_when_crowded",
     "On a crowded core, vain yields and spins each take under 2% of the time, and the thread notices when that ends.",
     stay_crowded_then_recover, NULL, FIRST_ONLY},
    {"backoff_spins_while_that_pays", "On a crowded core a thread spins only while its spins end in answers.",
     answer_on_crowded_core, NULL, FIRST_ONLY},
    {"backoff_distrusts_long_batch", "After a long batch of yields, each yield is timed again.", end_long_batch, NULL,
     FIRST_ONLY},
    {0},
};
