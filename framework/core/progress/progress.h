/*
 * The progress engine: entering and leaving the core, deferred work, polling, and arming before a sleep.
 *
 * A btl calls the core from inside its own operations, and the core must not call back into it there. So whatever a
 * packet handler cannot finish is deferred: an operation goes into the `ready` queue, and a peer is scheduled. The
 * thread that holds the lock runs both queues before it unlocks, so they are empty whenever the lock is free.
 *
 * This folder knows nothing of peers, btls or GPUs. It sees them as `struct deferred` and `struct poller`.
 */
#ifndef CORE_PROGRESS_PROGRESS_H
#define CORE_PROGRESS_PROGRESS_H

#include "core/util/errors.h"
#include "link/loop.h"
#include "mca/error.h"

#include <mcax/btl.h>

#define NEVER INT64_MAX

/* An object whose work runs outside any btl's call. It is in at most one of the lists `scheduled` and `blocked`. */
struct deferred {
    bool (*run)(struct deferred *deferred); /* returns whether it got any further. It may free the object */
    struct deferred **list, *prev, *next;
};

/* A source of events that has to be polled: a btl, or the accelerator. */
struct poller {
    bool is_active;          /* its owner sets this while there can be anything to poll for */
    bool (*poll)(void *arg); /* returns whether anything happened */
    void *arg;
    /* Arranges for the progress thread to wake at the next event. Returns false if there already is one. */
    bool (*arm)(struct poller *poller, mcax_btl_wake_t wake);
    /* May be NULL. Says whether any application thread now polls in a tight loop. */
    void (*set_polling)(struct poller *poller, bool is_polling);
    struct poller *next;
};

/* What an event loop that uses mcax_arm has been told. */
enum event_state {
    EVENT_NONE,
    EVENT_ARMED,    /* the loop waits on the eventfd, so the next event must write to it */
    EVENT_HAPPENED, /* there was an event since the last mcax_arm, so further ones need do nothing */
};

/* This folder's part of the context. */
struct progress {
    struct op *ready;           /* operations to resume before the lock is released */
    struct deferred *scheduled; /* to run before the lock is released */
    bool is_wake_pending;       /* some sleeper's wait may be over; check before the lock is released */

    struct deferred *blocked; /* to run again after each poll, such as a peer whose btl had no room */
    struct poller *pollers;
    size_t wake_for_all; /* operations that a packet which is not urgent can release */

    /* task.c */
    mcax_task_t *tasks, *idle_tasks;

    /* wait.c */
    const mcax_completion_t *awaited; /* what the polling thread waits for, or NULL */
    unsigned awake_waiters;           /* application threads in progress_wait that are not asleep */
    unsigned spinners;                /* those of them that poll in a tight loop */
    struct sleeper *sleepers;

    /* op.c and completion.c */
    struct op *free_ops, **op_slabs;
    size_t op_slab_count;
    size_t unfinished; /* operations that the application has started */
    uint64_t serial;
    mcax_completion_t *completions;

    /* progress_thread.c */
    struct progress_thread {
        pthread_t id;
        bool is_parked; /* it sleeps with every poller armed, until an event or loop_wake */
        bool is_leased; /* it sleeps until `lease_end`, and leaves the polling to the application */
        bool should_linger, must_stop;
        unsigned polls; /* by the application, since that last read `lease_end` */
        _Atomic int64_t lease_end;
        atomic_bool was_polled; /* by the application, since the progress thread last checked */
        atomic_bool has_tasks;  /* mirrors `tasks`, for reading without the lock */
    } thread;

    struct loop loop; /* the descriptors and timers that the progress thread sleeps on */

    /* For mcax_arm. These need no lock. */
    _Alignas(CACHE_LINE) _Atomic enum event_state event;
    int event_fd;
};
DEFINE_PART(progress_of, struct progress, mcax_t, progress);

mcax_status_t progress_open(mcax_t *mcax);
/* Undoes progress_open, or a failed attempt at it, once no other thread is left. Frees every completion too. */
void progress_destroy(mcax_t *mcax);

/* A number above all earlier ones. It orders operations and callbacks. */
static inline uint64_t progress_next_serial(mcax_t *mcax)
{
    return ++progress_of(mcax)->serial;
}

/* ---- Deferred work ---- */

/* Has it run once before the lock is released. Safe inside a btl's call. */
void progress_schedule(mcax_t *mcax, struct deferred *deferred);
/* Has it run after the next poll, unless it is scheduled already, and makes sure that someone polls. */
void progress_block(mcax_t *mcax, struct deferred *deferred);
void progress_unschedule(struct deferred *deferred);

static inline bool progress_has_deferred(const mcax_t *mcax)
{
    return progress_of(mcax)->ready || progress_of(mcax)->scheduled;
}

/* Not inside a btl's call. Both return whether any work got further. The first runs only the `ready` queue. */
bool progress_run_ready(mcax_t *mcax);
bool progress_run_deferred(mcax_t *mcax);

/* ---- The lock ---- */

void progress_unlock_slowly(mcax_t *mcax, struct thread *thread);

/* Runs deferred work, releases the lock, and wakes the sleepers whose wait is over. lock_take takes it again. */
static inline void progress_unlock(mcax_t *mcax, struct thread *thread)
{
    if (unlikely(progress_has_deferred(mcax) || progress_of(mcax)->is_wake_pending))
        progress_unlock_slowly(mcax, thread);
    else
        lock_release(&mcax->lock, thread);
}

/* progress_enter, for a caller that has its thread's record at hand. */
static inline void progress_enter_as(mcax_t *mcax, struct thread *thread)
{
    lock_take(&mcax->lock, thread);
    mca_error_divert();
}

/*
 * Every public function that needs the lock does its work between progress_enter and progress_leave. Error messages
 * are diverted meanwhile (mca/error.h), since the thread also works for other calls and peers, and their failures are
 * not its own.
 */
static inline struct thread *progress_enter(mcax_t *mcax)
{
    struct thread *thread = thread_self();
    progress_enter_as(mcax, thread);
    return thread;
}

/* Returns `status`. If that is a failure, the latest error message becomes the application's. */
static inline mcax_status_t progress_leave(mcax_t *mcax, struct thread *thread, mcax_status_t status)
{
    if (unlikely(status != MCAX_OK))
        mca_error_publish(); /* before deferred work can replace it */
    progress_unlock(mcax, thread);
    mca_error_undivert();
    return status;
}

/* ---- Telling other threads ---- */

/* Something happened that a sleeping thread may wait for. The sleepers are checked when the lock is released. */
static inline void progress_wake_waiters(mcax_t *mcax)
{
    if (unlikely(progress_of(mcax)->sleepers))
        progress_of(mcax)->is_wake_pending = true;
}

static inline bool progress_has_signalled(const mcax_t *mcax)
{
    return atomic_load_explicit(&progress_of(mcax)->event, memory_order_relaxed) == EVENT_HAPPENED;
}

void progress_signal_eventfd_slowly(mcax_t *mcax);

/* Something happened that mcax_arm promises to report. Needs no lock. */
static inline void progress_signal_eventfd(mcax_t *mcax)
{
    if (unlikely(!progress_has_signalled(mcax)))
        progress_signal_eventfd_slowly(mcax);
}

/* There is new work that no armed descriptor will announce. Wakes the progress thread if it is parked. */
static inline void progress_need_polling(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    if (progress->thread.is_parked) {
        progress->thread.is_parked = false;
        loop_wake(&progress->loop);
    }
}

/* ---- Polling ---- */

/* For as long as the context lives. Pollers are polled in the order in which they were added. */
void progress_add_poller(mcax_t *mcax, struct poller *poller);

/* Polls each active poller once, and runs the deferred work. Returns whether anything happened. */
bool progress_poll(mcax_t *mcax);

/*
 * Arms every active poller, after a poll in which nothing happened. Returns false if something has happened since, and
 * the caller must poll again. `wake` is raised to MCAX_WAKE_FOR_ALL if anyone waits for packets that are not urgent.
 */
bool progress_arm(mcax_t *mcax, mcax_btl_wake_t wake);

/* Counts an operation in (1) or out (-1) for which the progress thread must wake even when no thread waits. */
static inline void progress_count_wake_for_all(mcax_t *mcax, int change)
{
    progress_of(mcax)->wake_for_all += change;
}

/* Timers fire on the progress thread, with the lock held. */
static inline struct loop *progress_loop(const mcax_t *mcax)
{
    return &progress_of(mcax)->loop;
}

#endif
