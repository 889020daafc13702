/*
 * Each context has one progress thread. It always reads the control links and runs the timers. It polls the btls too,
 * except while an application thread waits, or holds the lease.
 *
 * A thread that has been waiting will probably wait again soon, and arming the btls in between would cost more than
 * its messages do. So it gets a lease, which outlasts the wait: until `lease_end` the progress thread leaves the btls,
 * the lock and the lock's bias alone. The holder pushes the alarm forward as it polls, since timerfd_settime is much
 * cheaper than a wake-up.
 *
 * Whatever arrives while the holder is away has to wait for the lease to end. So a lease is short while anyone else
 * depends on the polling, and is cut short when the application leaves work behind. `enum duty` in progress.h has the
 * thread's states, and tests/models/lease.pml is the model of this protocol.
 */
#ifndef CORE_PROGRESS_PROGRESS_THREAD_H
#define CORE_PROGRESS_PROGRESS_THREAD_H

#include "core/progress/progress.h"

/* Call both without the lock. The loop must be open. */
mcax_status_t progress_thread_start(mcax_t *mcax);
void progress_thread_stop(mcax_t *mcax);

/* A peer's request has arrived. More usually follow, so the progress thread keeps polling briefly before it parks. */
static inline void progress_thread_linger(mcax_t *mcax)
{
    progress_of(mcax)->thread.has_served = true;
}

/*
 * A request has arrived that can only be queued, and many like it may follow. So that it is not woken for each, the
 * progress thread will not arm the btls once it has drained them, but sleep through a short lease that nobody holds.
 */
static inline void progress_thread_note_flood(mcax_t *mcax)
{
    progress_of(mcax)->thread.is_flooded = true;
}

/* ---- The lease (lease.c) ---- */

enum { POLLS_PER_RENEWAL = 32 };

/* Starts or extends it, for a waiter. */
void lease_renew(mcax_t *mcax, int64_t now);
/* The same for a thread that looks in a tight loop. It may stop at any time, so unfinished work makes this short. */
void lease_renew_for_look(mcax_t *mcax, int64_t now);

/* The same for a blocking call that has not had to wait. That moves no posted work, so it leaves such work alone. */
void lease_renew_in_passing(mcax_t *mcax);

/* A waiter is about to poll. If there are tasks, it renews the lease only once it turns to those. */
static inline void lease_count_poll(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    if (unlikely(++progress->thread.polls >= POLLS_PER_RENEWAL) && !progress->tasks && progress->running_tasks == 0)
        lease_renew(mcax, clock_now());
}

/* Peers depend on this context's polling, so the next leases are short. */
static inline void lease_keep_short(mcax_t *mcax)
{
    enum { SHORT_LEASES = 512 };
    progress_of(mcax)->thread.short_leases = SHORT_LEASES;
}

/* A thread is leaving progress_wait. If it was the last one awake, its unlock will call lease_hand_over as needed. */
static inline void lease_on_wait_end(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    if (unlikely(progress->thread.duty == DUTY_STANDBY || progress->handovers > 0 || progress->sleepers ||
                 progress->tasks))
        progress->is_handover_pending = true;
}

/* For the unlock, when no waiter is awake. Makes sure that the progress thread takes over, soon if work is left. */
void lease_hand_over(mcax_t *mcax);
/* For the progress thread; see progress_thread_note_flood. */
void lease_to_nobody(mcax_t *mcax);
/* For a waiter that expects to sleep for long: cancels the alarm, which would wake the progress thread for nothing. */
void lease_suspend(mcax_t *mcax);
/* For mcax_arm, after a poll: the progress thread takes over at once. */
void lease_end(mcax_t *mcax, bool has_poll_moved);

/* Arms the pollers, and makes the progress thread's duty that of sleeping on them. Returns false if there is work. */
bool progress_thread_park(mcax_t *mcax);

#endif
