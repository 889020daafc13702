/*
 * Each context has one progress thread. It always reads the control links and runs the timers. It polls the btls too,
 * except while the application holds the lease.
 *
 * An application thread that polls gains the lease for progress_lease. Meanwhile the progress thread leaves the btls,
 * the lock and the lock's bias alone. When its alarm rings it reads one flag, `was_polled`, and if that was set again
 * it sleeps for another lease.
 */
#ifndef CORE_PROGRESS_PROGRESS_THREAD_H
#define CORE_PROGRESS_PROGRESS_THREAD_H

#include "core/progress/progress.h"

/* Call both without the lock. The loop must be open. */
mcax_status_t progress_thread_start(mcax_t *mcax);
void progress_thread_stop(mcax_t *mcax);

/* A one-sided request was served. More usually follow, so the progress thread keeps polling briefly before it parks. */
static inline void progress_thread_linger(mcax_t *mcax)
{
    progress_of(mcax)->thread.should_linger = true;
}

/*
 * A polling thread pushes the lease's alarm forward, so that the progress thread stays asleep. Setting the timer costs
 * this core about a tenth of what the wake-up would.
 */
void lease_postpone_alarm(mcax_t *mcax);

/* An application thread has polled so many times. */
static inline void lease_renew(mcax_t *mcax, unsigned polls)
{
    enum { POLLS_PER_POSTPONEMENT = 128 };
    struct progress *progress = progress_of(mcax);
    atomic_store_explicit(&progress->thread.was_polled, true, memory_order_relaxed);
    if (unlikely((progress->thread.polls += polls) >= POLLS_PER_POSTPONEMENT) && !progress->tasks)
        lease_postpone_alarm(mcax);
}

#endif
