/* What the service thread sleeps on: descriptors and timers. Only the last three functions run without the lock. */
#ifndef LINK_LOOP_H
#define LINK_LOOP_H

#include <mcax/component.h>
#include <sys/epoll.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

typedef void loop_fn(void *arg);

/* A call can be spurious: the descriptor's number may have had another owner when the event was taken. */
struct watch {
    loop_fn *ready;
    void *arg;
};

struct timer {
    loop_fn *fire;
    void *arg;
    int64_t when; /* 0 unless it is set */
    struct timer *prev, *next;
};

struct loop {
    int epoll_fd, kick_fd, timer_fd, alarm_fd;
    struct watch *watches; /* by descriptor */
    size_t capacity;
    struct timer *timers; /* soonest first */

    struct epoll_event events[32]; /* the service thread's */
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

/* Replaces any earlier setting. */
void timer_set(struct loop *loop, struct timer *timer, int64_t delay);
void timer_clear(struct loop *loop, struct timer *timer);

void loop_dispatch(struct loop *loop);
/* Returns whether there is something for loop_dispatch, which there is not if only the alarm has rung. */
bool loop_sleep(struct loop *loop, int timeout_ms);
/* Replaces the earlier one. */
void loop_set_alarm(struct loop *loop, int64_t when);
void loop_kick(struct loop *loop);

#endif
