/*
 * The epoll loop on which the progress thread sleeps: it watches descriptors and runs timers.
 *
 * Callers hold the context's lock, and callbacks run under it, in loop_dispatch. Only loop_sleep, loop_set_alarm,
 * loop_set_tick and loop_wake may be called without it. All times are nanoseconds of CLOCK_MONOTONIC.
 */
#ifndef LINK_LOOP_H
#define LINK_LOOP_H

#include <mcax/component.h>
#include <sys/epoll.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

typedef void loop_fn(void *arg);

/*
 * The callback for a descriptor. It must tolerate spurious calls: between loop_sleep and loop_dispatch, the descriptor
 * may have been closed and its number reused.
 */
struct watch {
    loop_fn *ready;
    void *arg;
};

struct timer {
    loop_fn *fire;
    void *arg;
    int64_t when; /* the deadline, or 0 if the timer is not set */
    struct timer *prev, *next;
};

struct loop {
    int epoll_fd;
    int wake_fd;           /* an eventfd, for loop_wake */
    int timer_fd;          /* a timerfd, for the first of `timers` */
    int alarm_fd;          /* a timerfd, for loop_set_alarm */
    int tick_fd;           /* a timerfd, for loop_set_tick */
    struct watch on_tick;  /* its owner sets this before the first loop_sleep */
    struct watch *watches; /* indexed by descriptor */
    size_t capacity;
    struct timer *timers; /* soonest first */

    struct epoll_event events[32]; /* from loop_sleep to loop_dispatch; only the progress thread uses them */
    int event_count;
};

static inline int64_t clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline struct timespec timespec_of(int64_t time)
{
    return (struct timespec){time / SECOND, time % SECOND};
}

mcax_status_t loop_open(struct loop *loop);
void loop_close(struct loop *loop);

mcax_status_t loop_watch(struct loop *loop, int fd, uint32_t events, struct watch watch);
void loop_change(struct loop *loop, int fd, uint32_t events);
void loop_unwatch(struct loop *loop, int fd);

/* Makes the timer fire once, after `delay`. This replaces any earlier deadline. */
void timer_set(struct loop *loop, struct timer *timer, int64_t delay);
void timer_clear(struct loop *loop, struct timer *timer);

/* Runs the callbacks for the events that the last loop_sleep collected. */
void loop_dispatch(struct loop *loop);
/* Waits for events. Returns whether loop_dispatch has any to handle; an expiry of the alarm does not count. */
bool loop_sleep(struct loop *loop, int timeout_ms);
/*
 * Makes loop_sleep return at the absolute time `when`, replacing any earlier alarm. Unlike a timer, the alarm has no
 * callback and needs no lock.
 */
void loop_set_alarm(struct loop *loop, int64_t when);
/*
 * Has `on_tick` called once, after `delay`. It runs inside loop_sleep, without the lock, and does not end that sleep.
 * So a tick never leads to a poll, which would disturb the application, and hide a wake-up that a btl has missed.
 */
void loop_set_tick(struct loop *loop, int64_t delay);
/* Wakes the thread that is in loop_sleep, or makes its next call return at once. */
void loop_wake(struct loop *loop);

#endif
