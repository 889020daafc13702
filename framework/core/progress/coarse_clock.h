/*
 * The time at which an operation starts or a message arrives, for the price of a load and a store. The progress thread
 * keeps a copy of the clock, which is at most a tick old. It stops after a tick in which nobody read that copy, so that
 * an idle context stays asleep. The next reading starts it again.
 */
#ifndef CORE_PROGRESS_COARSE_CLOCK_H
#define CORE_PROGRESS_COARSE_CLOCK_H

#include "core/progress/progress.h"

/* Call it between loop_open and the start of the progress thread. */
void coarse_clock_init(mcax_t *mcax);
int64_t coarse_clock_start(mcax_t *mcax) __attribute__((cold));

/* Its time, or 0 if it is stopped. This does not count as a reading. */
static inline int64_t coarse_clock_peek(const mcax_t *mcax)
{
    return atomic_load_explicit(&progress_of(mcax)->clock.now, memory_order_relaxed);
}

/* Needs the lock. */
static inline int64_t coarse_clock_now(mcax_t *mcax)
{
    const int64_t now = coarse_clock_peek(mcax);
    atomic_store_explicit(&progress_of(mcax)->clock.was_read, true, memory_order_relaxed);
    return likely(now != 0) ? now : coarse_clock_start(mcax);
}

/* The time between two ticks. */
int64_t coarse_clock_tick(const mcax_t *mcax);

#endif
