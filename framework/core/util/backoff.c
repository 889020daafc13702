/* The rules by which a waiting thread learns whether to spin, yield or sleep. */
#include "core/util/backoff.h"

#include "link/loop.h"

#include <sys/resource.h>

/* A spinning thread yields this often, to learn whether another thread needs its core. */
#define SPIN_BETWEEN_YIELDS (20 * MICROSECOND)
/* A yield that lasts this long went to a thread that computes. No time slice is shorter. */
#define LONG_YIELD (500 * MICROSECOND)

/*
 * A first ban is short, since one long yield may only mean that the peer was starting. The longest ones make a try cost
 * about 1% of the time: a time slice for a yield, and spin_time for a spin.
 */
#define SHORTEST_BAN (100 * MICROSECOND)
#define LONGEST_YIELD_BAN (400 * MILLISECOND)
#define LONGEST_SPIN_BAN (25 * MILLISECOND)
/* A ban grows to this length after several long yields in a row. */
#define LASTING_BAN (5 * MILLISECOND)
/* A try that fails within this time of the end of a ban shows that the ban was right. */
#define BAN_MEMORY (20 * MILLISECOND)

enum { BAN_GROWTH = 4, YIELDS_PER_CHECK = 4 * YIELDS_PER_BATCH };

static void impose_ban(struct ban *ban, int64_t tried_at, int64_t now, int64_t longest)
{
    bool was_right = ban->length > 0 && tried_at - ban->until < BAN_MEMORY;
    ban->length = was_right ? (int64_t)smaller(ban->length * BAN_GROWTH, longest) : SHORTEST_BAN;
    ban->until = now + ban->length;
}

static void count_vain_spin(struct backoff *backoff, int64_t began, int64_t now)
{
    if (backoff->vain_spins < MAX_VAIN_SPINS) {
        backoff->vain_spins++;
        backoff->spin_ban.length = 0;
    }
    if (backoff->vain_spins == MAX_VAIN_SPINS)
        impose_ban(&backoff->spin_ban, began, now, LONGEST_SPIN_BAN);
}

/* A peer that needs this core also answers a spinning thread, once the scheduler has taken the core from that. */
void backoff_on_crowded_answer(struct backoff *backoff, int64_t spinning_at, int64_t now)
{
    if (now - spinning_at < SPIN_BETWEEN_YIELDS)
        backoff_on_spin_paid(backoff);
    else
        count_vain_spin(backoff, spinning_at, now);
}

static enum backoff_step next_step_when_crowded(struct backoff *backoff, int64_t idle_since, int64_t now,
                                                int64_t spin_time)
{
    if (backoff->vain_spins == MAX_VAIN_SPINS && now < backoff->spin_ban.until)
        return BACKOFF_SLEEP;
    if (now - idle_since < spin_time)
        return BACKOFF_SPIN;
    count_vain_spin(backoff, idle_since, now);
    return BACKOFF_SLEEP;
}

bool backoff_usually_has_core(const struct backoff *backoff)
{
    return !backoff->shares_core && (!backoff->is_crowded || backoff->yield_ban.length < LASTING_BAN);
}

enum backoff_step backoff_next_step(struct backoff *backoff, int64_t idle_since, int64_t now, int64_t spin_time)
{
    backoff->is_crowded = now < backoff->yield_ban.until;
    if (backoff->is_crowded)
        return next_step_when_crowded(backoff, idle_since, now, spin_time);
    if (now - idle_since >= spin_time)
        return BACKOFF_SLEEP;
    int64_t spinning_since = idle_since > backoff->last_yield ? idle_since : backoff->last_yield;
    return backoff->shares_core || now - spinning_since >= SPIN_BETWEEN_YIELDS ? BACKOFF_YIELD : BACKOFF_SPIN;
}

void backoff_on_yield(struct backoff *backoff, int64_t began, int64_t ended)
{
    backoff->last_yield = ended;
    if (ended - began < LONG_YIELD)
        return;
    impose_ban(&backoff->yield_ban, began, ended, LONGEST_YIELD_BAN);
    backoff->is_crowded = true;
    backoff->shares_core = false;
    backoff->yields = 0;
}

static long involuntary_switches(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nivcsw;
}

/*
 * A yield that hands the core to another thread counts as an involuntary switch. The core is shared if there were more
 * than `tolerated` since the last check.
 */
static void check_sharing(struct backoff *backoff, long tolerated)
{
    long switches = involuntary_switches();
    backoff->shares_core = switches - backoff->switches > tolerated;
    backoff->switches = switches;
    if (!backoff->shares_core)
        backoff->yields = 0;
}

void backoff_yield(struct backoff *backoff, int64_t now)
{
    if (!backoff->shares_core)
        backoff->switches = involuntary_switches();
    sched_yield();
    if (!backoff->shares_core)
        check_sharing(backoff, 0);
    else if (++backoff->yields == YIELDS_PER_BATCH - 1 || backoff->yields % YIELDS_PER_CHECK == 0)
        check_sharing(backoff, YIELDS_PER_BATCH / 4);
    backoff_on_yield(backoff, now, clock_now());
}

/* A long batch may hold a long yield, or only the application's own work. Timing each yield again will tell. */
void backoff_end_batch(struct backoff *backoff)
{
    int64_t began = backoff->last_yield;
    backoff->last_yield = clock_now();
    if (backoff->last_yield - began >= LONG_YIELD)
        backoff->yields = 0;
    else if (backoff->yields % YIELDS_PER_CHECK == 0)
        check_sharing(backoff, YIELDS_PER_BATCH / 4);
}
