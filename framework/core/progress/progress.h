/*
 * The progress engine: entering and leaving the core, deferred work, polling, and arming before a sleep.
 *
 * A btl calls the core from inside its own operations, and the core must not call back into it there. So whatever a
 * packet handler cannot finish is deferred: an operation goes into the `ready` queue, and a peer is scheduled. The
 * thread that holds the lock runs both queues before it unlocks, so they are empty whenever the lock is free.
 *
 * Someone must always notice the next event. That is a waiting thread if there is one (wait.c), and otherwise the
 * progress thread (progress_thread.h). The unlock also sees to it that one of them takes on the work that is left.
 *
 * This folder knows nothing of peers, btls or GPUs. It sees them as `struct deferred` and `struct poller`.
 */
#ifndef CORE_PROGRESS_PROGRESS_H
#define CORE_PROGRESS_PROGRESS_H

#include "core/util/errors.h"
#include "link/loop.h"
#include "mca/error.h"

#include <mcax/btl.h>
#include <semaphore.h>

#define NEVER INT64_MAX

/* An object whose work runs outside any btl's call. It is in at most one of the lists `scheduled` and `blocked`. */
struct deferred {
    bool (*run)(struct deferred *deferred); /* returns whether it got any further. It may free the object */
    struct deferred **list, *prev, *next;
};

/* What the application's threads are doing, as far as peers may rely on it. */
enum presence {
    PRESENCE_POLLING, /* one spins on a core of its own, so a request is answered at once */
    PRESENCE_WAITING, /* one is blocked in mcax, awake or asleep, and has a core of its own to spare */
    PRESENCES
};

/* A source of events that has to be polled: a btl, the accelerator, or the words that threads wait for. */
struct poller {
    bool is_active;           /* its owner sets this while there can be anything to poll for */
    bool (*poll)(void *arg);  /* returns whether anything happened */
    bool (*drive)(void *arg); /* NULL, or a btl's `drive`: the part of its polling that runs without the lock */
    void *arg;
    /*
     * Arranges for the next event to make `fd` readable, or else to fire a timer. Returns false if there already is an
     * event.
     */
    bool (*arm)(struct poller *poller, mcax_btl_wake_t wake);
    int fd; /* -1 until `arm` sets it. After that it never changes */

    /* These may be NULL, and take `arg`. They are a btl's `attend`, `set_waiting` and `is_waking_peer`. */
    void (*set_presence[PRESENCES])(void *arg, bool is_present);
    bool (*is_waking_peer)(void *arg);

    /* arm.c */
    enum { WATCHED_BY_NOBODY, WATCHED_BY_LOOP, WATCHED_BY_WAITER } watched_by;
    bool is_in_loop;
    void (*reactivate)(struct poller *poller); /* NULL, or from poller_deactivate_until_event */
    struct poller *next;
};

enum { MAX_POLLERS = 34, MAX_HOST_JOB_THREADS = 4, MAX_GPU_JOB_THREADS = 16 };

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
    bool is_handover_pending;   /* the progress thread may have to take over; check then too */

    struct deferred *blocked; /* to run again after each poll, such as a peer whose btl had no room */
    struct poller *pollers;
    bool needs_driving;         /* a poller that has `drive` has been given a transfer, at some time */
    bool has_undriven_transfer; /* and no `drive` has begun since */
    unsigned arms;              /* calls of pollers_arm */
    /* See progress_hold_back. */
    mcax_completion_t *posting; /* of the call that is ending, if that has left its work to a completion */
    int64_t posted_at;          /* when the latest such call sent something; 0 if a wait has come since */
    size_t wake_for_all;        /* operations that a packet which is not urgent can release */

    /* What is left for the progress thread when the application leaves; see lease_hand_over. */
    bool needs_poll;    /* there is work that no armed descriptor will announce */
    unsigned handovers; /* how many more calls hand over the `blocked` list and the long operations */
    size_t long_ops;    /* see op_note_long */

    /* task.c */
    mcax_task_t *tasks, *idle_tasks;
    unsigned running_tasks; /* those that a thread has taken out of either queue, to run a slice */

    /* job.c */
    struct jobs {
        mcax_t *mcax;
        mcax_job_t *queued;
        size_t unfinished; /* queued or running */
        struct job_thread {
            pthread_t id;
            enum { JOB_THREAD_NONE, JOB_THREAD_LIVE, JOB_THREAD_ENDED } state; /* the last has yet to be joined */
        } threads[MAX_GPU_JOB_THREADS];
        unsigned live_threads;
        sem_t wakeups; /* posted once for each job, and at the close for each thread */
    } host_jobs, gpu_jobs;

    /* wait.c */
    const mcax_completion_t *awaited; /* what the polling thread waits for, or NULL */
    /* Threads in progress_wait that are not asleep. The progress thread also reads it without the lock. */
    _Atomic unsigned awake_waiters;
    unsigned present[PRESENCES]; /* how many threads each applies to */
    struct sleeper *sleepers;
    struct sleeper *watcher; /* the one that sleeps on the pollers' descriptors, until it has the lock again */
    int watcher_fd;          /* an eventfd that wakes it */
    struct drivers {         /* the awake waiters that are in progress_drive; see drive_as_waiter */
        unsigned count;
        unsigned write_offs; /* how often they have been taken out of `count` and `awake_waiters` */
        bool has_returned;   /* one has, since the timer was set */
        struct timer timer;
    } drivers;

    struct listed_wait *listed_waits; /* listed_wait.c; the newest comes first */

    /* op.c and completion.c */
    struct op *free_ops, **op_slabs;
    size_t op_slab_count;
    size_t unfinished; /* operations that the application has started */
    uint64_t serial;
    uint64_t failures; /* of operations that had started */
    mcax_completion_t *completions;

    /* The progress thread uses this without the lock. */
    struct coarse_clock {
        _Atomic int64_t now;  /* 0 while it is stopped */
        atomic_bool was_read; /* since the latest tick */
    } clock;

    /* Work that the application has yet to collect. mcax_arm refuses to let it sleep on either. */
    mcax_queue_t *queues;    /* queue.c */
    size_t queued_cookies;   /* in all of them */
    bool has_callbacks_left; /* mcax_progress_some has reached its limit, and some of those are still due */

    /* progress_thread.c */
    struct progress_thread {
        pthread_t id;
        enum duty {
            DUTY_POLLING, /* it is running, or has been woken, and polls before it sleeps again */
            DUTY_PARKED,  /* it sleeps on the descriptors of the pollers, all of which are armed */
            DUTY_LEASED,  /* it sleeps until `lease_end`, and leaves the polling to the application */
            DUTY_STANDBY, /* it sleeps with no alarm, since a thread is waiting. The last to leave starts a lease */
        } duty;
        bool has_served, has_moved_bulk; /* since its latest round began */
        bool is_flooded;                 /* since it last slept; see progress_thread_note_flood */
        bool must_stop;
        unsigned polls;            /* by the application, since that last read the clock for the lease */
        unsigned short_leases;     /* how many of the next leases are short, for the sake of peers' requests */
        unsigned uncut_leases;     /* the same, for a thread that waits for what it posts; see HANDOVER_DELAY */
        bool is_handing_over;      /* the lease has been cut short, and has been neither renewed nor ended since */
        _Atomic int64_t lease_end; /* written under the lock, and also read without it */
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
/*
 * Has it run after the next poll, unless it is scheduled already. To make sure that someone polls, follow this with
 * progress_need_polling or progress_note_bulk.
 */
void progress_block(mcax_t *mcax, struct deferred *deferred);
void progress_unschedule(struct deferred *deferred);

static inline bool progress_has_deferred(const mcax_t *mcax)
{
    return progress_of(mcax)->ready || progress_of(mcax)->scheduled;
}

/* Not inside a btl's call. Both return whether any work got further. The first runs only the `ready` queue. */
bool progress_run_ready(mcax_t *mcax);
bool progress_run_deferred(mcax_t *mcax);

/*
 * Whether this deferred work, a system call that sends packets, should wait for more of them. It should while the
 * application is posting a burst of operations. It then runs after the next poll, at the next mcax_wait on the
 * completion, or in the progress thread some tens of µs later. After false, call progress_note_sent once it is done.
 */
bool progress_hold_back(mcax_t *mcax, struct deferred *deferred);
void progress_note_sent(mcax_t *mcax);
/* Runs the deferred work of a call that leaves its operation to `done`. */
void progress_run_posted(mcax_t *mcax, mcax_completion_t *done);
/* Runs what has been held back, and whatever else is blocked. */
void progress_run_blocked(mcax_t *mcax);

/* ---- The lock ---- */

void progress_unlock_slowly(mcax_t *mcax, struct thread *thread);

/* Runs deferred work, releases the lock, and wakes the sleepers whose wait is over. lock_take takes it again. */
static inline void progress_unlock(mcax_t *mcax, struct thread *thread)
{
    if (unlikely(progress_has_deferred(mcax) || progress_of(mcax)->is_wake_pending ||
                 progress_of(mcax)->is_handover_pending))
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

/* There is new work that no armed descriptor will announce. Unless this thread polls next, another one will. */
static inline void progress_need_polling(mcax_t *mcax)
{
    struct progress *progress = progress_of(mcax);
    progress->needs_poll = progress->is_handover_pending = true;
    if (progress->thread.duty == DUTY_PARKED)
        progress->thread.duty = DUTY_STANDBY;
}

/*
 * Work that takes many polls has begun or advanced: a task, a long operation, or a send queue that is left blocked. If
 * it is unfinished when the application leaves, the progress thread takes over. That holds for a few calls only, so
 * that work which has stalled, as on a stopped peer, does not tax every later call.
 */
static inline void progress_note_bulk(mcax_t *mcax)
{
    enum { HANDOVERS_PER_ADVANCE = 4 };
    struct progress *progress = progress_of(mcax);
    progress->handovers = HANDOVERS_PER_ADVANCE;
    progress->is_handover_pending = progress->thread.has_moved_bulk = true;
}

static inline unsigned progress_awake_waiters(const mcax_t *mcax)
{
    return atomic_load_explicit(&progress_of(mcax)->awake_waiters, memory_order_relaxed);
}

/* ---- Polling ---- */

/* For as long as the context lives. Pollers are polled in the order in which they were added. */
void progress_add_poller(mcax_t *mcax, struct poller *poller);

/* Polls each active poller once, and runs the deferred work. Returns whether anything happened. */
bool progress_poll(mcax_t *mcax);

/* A btl has queued a transfer for its `drive`, which this thread should be the one to call. */
static inline void progress_need_drive(mcax_t *mcax)
{
    progress_of(mcax)->needs_driving = progress_of(mcax)->has_undriven_transfer = true;
}

/* Releases the lock, calls each `drive`, and takes the lock again. Returns whether anything happened. */
bool progress_drive(mcax_t *mcax, struct thread *thread);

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
