/* A context. One lock covers it and all that hangs from it, except where a comment says otherwise. */
#ifndef CORE_CONTEXT_H
#define CORE_CONTEXT_H

#include "core/lock.h"
#include "core/table.h"
#include "core/wire.h"
#include "link/listener.h"
#include "mca/mca.h"

struct config {
    int64_t peer_timeout, connect_timeout, spin_time, progress_lease;
    size_t max_callback_size, eager_budget, leftover_budget;
    int max_operations, max_regions, link_port;
    bool require_direct, alloc_huge_pages;
    const char *link_socket_dir, *link_interfaces;
};

enum counter {
    COUNT_PEERS,
    COUNT_PEERS_LOST,
    COUNT_REGIONS,
    COUNT_REMOTES,
    COUNT_QUEUED_MESSAGES,
    COUNT_DROPPED_MESSAGES,
    COUNT_OFFERS,
    COUNT_SLEEPS,
    COUNT_STAGED_BYTES,
    COUNTERS
};

/* A selected btl, as one context drives it. */
struct btl {
    const mcax_btl_ops_t *ops;
    void *module;
    size_t endpoints;
    const char *name;
    int priority;
    int fd;          /* -1 until it is first armed */
    bool is_watched; /* the loop will report `fd` once */
};

/* An event of the accelerator's that someone waits for. */
struct gpu_watch {
    mcax_gpu_event_t *event;
    void (*end)(struct gpu_watch *watch, mcax_status_t status);
    bool is_copy; /* and so worth spinning for */
    struct gpu_watch *prev, *next;
};

struct gpu {
    void *module; /* the accelerator's */
    struct gpu_watch *watches;
    int64_t newest_watch, spin_until;
    struct timer timer;
    struct op *gates;
    struct allocation *allocations, *unregistered; /* those that have regions or were lent lately; only the latter */
    bool has_warned;
    struct stage {
        struct chunk *reads, *writes; /* being copied */
        struct chunk *filling, *spare;
        size_t spare_count;
        char *failure;
    } stage;
};

struct mcax {
    struct lock lock;

    /* Work that cannot be done inside a btl's call. Whoever holds the lock does it before letting go. */
    struct op *ready;
    struct peer *unsettled;
    bool has_news; /* for the sleepers */

    mcax_peer_t recent_id; /* with its peer, which is ready; or 0 and NULL */
    struct peer *recent_peer;
    unsigned takes; /* receives that took the short cut */

    const mcax_accelerator_ops_t *accelerator; /* constant; NULL where no pointer can be GPU memory */
    struct op *held;                           /* behind gates, in the order of their start */

    /* Work that needs someone to keep polling. */
    struct peer *stalled;
    mcax_task_t *tasks, *favours;
    size_t pending_notifications;

    const mcax_completion_t *awaited; /* by the thread that is polling */
    unsigned spinners, task_runners;  /* application threads that wait awake */
    struct sleeper *sleepers;

    struct op *free_ops, **op_slabs;
    size_t op_slab_count, unfinished;
    struct transfer *spare_transfer;
    uint64_t serial; /* orders operations and notices */

    struct table peers, regions, holds, remotes;
    struct peer *peers_by_context; /* those not lost */
    size_t connections;            /* peers that are not gone */
    struct peer *departed[2];      /* with messages left, oldest first: those that died, and those that said goodbye */
    size_t leftover_bytes;
    struct channel *channels;
    mcax_completion_t *completions;

    struct notice *due;
    const struct thread *reporter; /* the one that is running callbacks */
    mcax_peer_lost_fn *on_peer_lost;
    void *on_peer_lost_arg;

    struct {
        struct private_fd file;
        uint64_t size, newest_id;
        void *segments; /* a tsearch tree */
    } heap;

    struct {
        pthread_t thread;
        bool is_parked, is_leased, has_served, must_stop;
        unsigned polls; /* since the application last looked at `lease_end` */
        _Atomic int64_t lease_end;
        atomic_bool was_polled; /* by the application, since the service thread last looked */
        atomic_bool has_tasks;  /* what it can see of `tasks` without the lock */
    } service;

    struct loop loop;
    struct listener listener;
    bool is_closing;

    struct btl btls[MAX_BTLS], self_btl;
    size_t btl_count;
    struct gpu gpu;

    /* For mcax_arm; no lock. */
    _Alignas(CACHE_LINE) _Atomic enum { EVENT_NONE, EVENT_AWAITED, EVENT_HAPPENED } event;
    int event_fd;

    /* Constant while it is open. */
    struct config config;
    struct mca *mca;
    mcax_instance_t *instance;
    uint64_t *counters;
    struct address address;
    char *address_text;
    uint64_t region_seed;
    pid_t pid;

    _Alignas(CACHE_LINE) char scratch[64 << 10]; /* one packet, for a btl that has no `reserve` */
};

static inline void context_count(mcax_t *mcax, enum counter counter, int64_t change)
{
    mcax_count_locked(&mcax->counters[counter], change);
}

/* Fills `config` and `mca`. */
mcax_status_t config_open(mcax_t *mcax, const char *const *settings);

/* These fail with MCAX_INVALID. */
mcax_status_t fail_null(const char *argument) __attribute__((cold));
mcax_status_t fail_closing(void) __attribute__((cold));

/* Fails with MCAX_UNSUPPORTED, and with why the framework has no component. */
mcax_status_t fail_unselected(mcax_t *mcax, const char *framework, const char *need);

extern const mcax_btl_ops_t self_btl_ops;

#endif
