/*
 * What a thread does after a poll in which nothing happened: spin, yield or sleep. The right answer depends on who else
 * wants its core, which each thread judges from its own recent waits.
 *
 *   The core is      The thread knows because                      So it
 *   its own          a yield finds nobody to run                   spins for spin_time, and then sleeps
 *   shared           a yield runs a thread that soon gives the     yields at once, which is the cheapest way to let a
 *                    core back, probably the peer                  peer on the same core answer
 *   crowded          a yield has lost a whole time slice to a      never yields. It spins if its spins end in answers,
 *                    thread that computes                          as when the peer has another core, and else sleeps
 *
 * Each belief that rules out an action lapses after a time, which grows while the belief keeps proving right. So the
 * tries that test it cost a small and bounded share of the time. Only the thread itself uses its `struct backoff`.
 */
#ifndef CORE_UTIL_BACKOFF_H
#define CORE_UTIL_BACKOFF_H

#include "core/util/base.h"

#include <sched.h>

enum backoff_step { BACKOFF_SPIN, BACKOFF_YIELD, BACKOFF_SLEEP };

/* A time for which an action is ruled out. */
struct ban {
    int64_t until, length;
};

/* All zeroes is a thread that has its core to itself. */
struct backoff {
    bool shares_core, is_crowded;
    uint8_t vain_spins; /* spins in a row, on a crowded core, that have run out with no answer */
    struct ban yield_ban, spin_ban;
    int64_t last_yield; /* when it ended */
    unsigned yields;    /* in a row that were short, and since the core was found to be shared */
    long switches;      /* the thread's involuntary context switches, when they were last read */
};

enum { MAX_VAIN_SPINS = 3 };

/* Whether the next step is likely to be a spin. If not, the caller should ask for it after the first idle poll. */
static inline bool backoff_expects_spin(const struct backoff *backoff)
{
    return !backoff->shares_core && backoff->vain_spins < MAX_VAIN_SPINS;
}

/* Whether the thread can count on running, so that peers may rely on its answering at once. */
static inline bool backoff_has_own_core(const struct backoff *backoff)
{
    return !backoff->shares_core && !backoff->is_crowded;
}

/* The same, but forgiving: one long yield, as to a peer that the scheduler has yet to move away, does not count. */
bool backoff_usually_has_core(const struct backoff *backoff);

/* The next step of a thread that has polled in vain since `idle_since`. */
enum backoff_step backoff_next_step(struct backoff *backoff, int64_t idle_since, int64_t now, int64_t spin_time);

/* Something happened while the thread was spinning. */
static inline void backoff_on_spin_paid(struct backoff *backoff)
{
    backoff->vain_spins = 0;
}

/* The same on a crowded core, where it counts only if the thread has been running since `spinning_at`. */
void backoff_on_crowded_answer(struct backoff *backoff, int64_t spinning_at, int64_t now);

/* Yields the core, and learns from what happens. `now` is the time before. */
void backoff_yield(struct backoff *backoff, int64_t now);
/* The part of backoff_yield that learns from the yield's length. */
void backoff_on_yield(struct backoff *backoff, int64_t began, int64_t ended);

/*
 * Two processes that take turns on one core yield for every message, and reading the clock around each yield would be
 * much of what mcax adds to its cost. So after a run of short yields, only whole batches are timed.
 */
enum { YIELDS_PER_BATCH = 16 };

static inline bool backoff_takes_turns(const struct backoff *backoff)
{
    return backoff->yields >= YIELDS_PER_BATCH;
}

void backoff_end_batch(struct backoff *backoff);

/* A cheaper backoff_yield, while backoff_takes_turns. */
static inline void backoff_pass_turn(struct backoff *backoff)
{
    sched_yield();
    if (unlikely(++backoff->yields % YIELDS_PER_BATCH == 0))
        backoff_end_batch(backoff);
}

#endif
