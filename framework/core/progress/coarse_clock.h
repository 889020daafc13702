/*
 * The time at which an operation starts or a message arrives, for the price of a load. A timer of the progress thread
 * keeps a copy of the clock, which is at most a tick old. The timer stops after a tick in which the application started
 * nothing and no message was queued, so that an idle context stays asleep. The next reading starts it again.
 */
#ifndef CORE_PROGRESS_COARSE_CLOCK_H
#define CORE_PROGRESS_COARSE_CLOCK_H

#include "core/progress/progress.h"

int64_t coarse_clock_start(mcax_t *mcax) __attribute__((cold));

/* Needs the lock. */
static inline int64_t coarse_clock_now(mcax_t *mcax)
{
    const int64_t now = progress_of(mcax)->clock.now;
    return likely(now != 0) ? now : coarse_clock_start(mcax);
}

/* The time between two ticks. */
int64_t coarse_clock_tick(const mcax_t *mcax);

#endif
