/*
 * Arming the pollers before a sleep, and choosing who sleeps on their descriptors: the progress thread's loop, or one
 * waiting thread. A descriptor has one watcher at a time, so an event wakes one thread.
 */
#ifndef CORE_PROGRESS_ARM_H
#define CORE_PROGRESS_ARM_H

#include "core/progress/progress.h"

#include <poll.h>

/*
 * Arms every active poller, after a poll in which nothing happened. Returns false if something has happened since, and
 * the caller must poll again. `wake` is raised to MCAX_WAKE_FOR_ALL if anyone waits for packets that are not urgent.
 */
bool pollers_arm(mcax_t *mcax, mcax_btl_wake_t wake);

/* After pollers_arm: the loop watches each descriptor that no waiter does, for one event. Returns false on failure. */
bool pollers_watch_in_loop(mcax_t *mcax);
/* After pollers_arm: takes the descriptors from the loop. Writes them to `fds`, and returns how many there are. */
size_t pollers_watch_in_waiter(mcax_t *mcax, struct pollfd fds[MAX_POLLERS]);
/* That waiter has woken. */
void pollers_unwatch_in_waiter(mcax_t *mcax);

/*
 * For an active poller that has nothing to do now, but may get an event all the same. Makes it inactive, so that no
 * wait polls or arms it, and has the loop call `reactivate` at that event. Returns false, and leaves it active, if it
 * has work.
 */
bool poller_deactivate_until_event(mcax_t *mcax, struct poller *poller, void (*reactivate)(struct poller *poller));

#endif
