/*
 * Keeps a context awake on a fabric that raises no events, such as EFA. UCX arms a worker there without complaint, and
 * its descriptor then stays silent while packets wait. So a timer joins the workers' descriptors in the module's epoll
 * set, and each time that it fires the core polls every worker.
 *
 * No call of UCX's tells whether a transport has events. The timer therefore runs, ever more slowly, from the first
 * RDMA peer on, until several packets in a row have come with an event. If several come without, it stays fast.
 *
 * One thing raises no event on any fabric. UCX destroys a closed queue pair only in a poll of its worker that follows
 * the adapter's report that it has drained. So after an RDMA peer has gone, the timer also fires for a few sweeps of
 * all workers, at growing intervals.
 */
#ifndef UCX_WAKEUP_H
#define UCX_WAKEUP_H

#include <mcax/btl.h>

struct module;
struct endpoint;

/* Protected by the context's lock. */
struct wakeup {
    int timer_fd;      /* -1 until the first RDMA peer */
    size_t rdma_peers; /* endpoints on an RDMA adapter */
    bool has_arrival;  /* a packet from one of those has arrived since the last ucx_arm */
    bool was_armed;    /* that ucx_arm succeeded */
    bool has_warned;
    bool is_known_silent; /* some peer's transport is one that never has events */
    int evidence;         /* how many arrivals in a row came with an event, or if negative, without */
    int64_t active_at;    /* when the context last had something to do, in nanoseconds of CLOCK_MONOTONIC */
    int64_t due_at;       /* when the timer fires, or 0 if it is not set */
    int64_t sweep_at;     /* when the next sweep is due, or 0 if none is */
    int64_t sweep_wait;   /* how long after the sweep before it */
};

/* For an endpoint whose `transports` are known. wakeup_remove_peer follows at its disconnect, even after a failure. */
mcax_status_t wakeup_add_peer(const struct endpoint *endpoint);
void wakeup_remove_peer(const struct endpoint *endpoint);
void wakeup_close(struct wakeup *wakeup);

/* ucx_arm calls the first before it arms any worker, which clears that worker's events, and the second afterwards. */
void wakeup_before_arm(struct module *module);
void wakeup_after_arm(struct module *module, bool is_armed);

#endif
