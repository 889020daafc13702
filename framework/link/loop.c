/* The progress thread's epoll loop, and its timers: a list sorted by deadline, behind one timerfd. */
#include "link/loop.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>
#include <utlist.h>

static void drain_wake_fd(void *arg)
{
    eventfd_t count;
    eventfd_read(((struct loop *)arg)->wake_fd, &count);
}

/* Sets the timerfd to the first deadline, or disarms it. This also clears an expiry, so it is never read. */
static void arm_timer_fd(struct loop *loop)
{
    struct itimerspec setting = {.it_value = timespec_of(loop->timers ? loop->timers->when : 0)};
    timerfd_settime(loop->timer_fd, TFD_TIMER_ABSTIME, &setting, NULL);
}

static void fire_timers(void *arg)
{
    struct loop *loop = arg;
    int64_t now = clock_now();
    while (loop->timers && loop->timers->when <= now) {
        struct timer *timer = loop->timers;
        timer_clear(loop, timer);
        timer->fire(timer->arg);
    }
    arm_timer_fd(loop);
}

mcax_status_t loop_open(struct loop *loop)
{
    mcax_status_t status;
    *loop = (struct loop){
        .epoll_fd = MCAX_NEW_FD(epoll_create1(EPOLL_CLOEXEC)),
        .wake_fd = MCAX_NEW_FD(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
        .timer_fd = MCAX_NEW_FD(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)),
        .alarm_fd = MCAX_NEW_FD(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)),
        .tick_fd = MCAX_NEW_FD(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)),
    };
    if (loop->epoll_fd < 0 || loop->wake_fd < 0 || loop->timer_fd < 0 || loop->alarm_fd < 0 || loop->tick_fd < 0)
        status = mcax_fail_errno("cannot create the progress thread's descriptors");
    else
        status = loop_watch(loop, loop->wake_fd, EPOLLIN, (struct watch){drain_wake_fd, loop});
    if (status == MCAX_OK)
        status = loop_watch(loop, loop->timer_fd, EPOLLIN, (struct watch){fire_timers, loop});
    if (status == MCAX_OK)
        status = loop_watch(loop, loop->alarm_fd, EPOLLIN | EPOLLET, (struct watch){0});
    if (status == MCAX_OK)
        status = loop_watch(loop, loop->tick_fd, EPOLLIN | EPOLLET, (struct watch){0});
    if (status != MCAX_OK)
        loop_close(loop);
    return status;
}

void loop_close(struct loop *loop)
{
    const int fds[] = {loop->tick_fd, loop->alarm_fd, loop->timer_fd, loop->wake_fd, loop->epoll_fd};
    for (size_t i = 0; i < sizeof fds / sizeof *fds; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    free(loop->watches);
}

mcax_status_t loop_watch(struct loop *loop, int fd, uint32_t events, struct watch watch)
{
    if ((size_t)fd >= loop->capacity) {
        size_t capacity = 2 * (size_t)fd + 1;
        struct watch *watches = reallocarray(loop->watches, capacity, sizeof *watches);
        if (!watches)
            return mcax_fail_errno("cannot watch another descriptor");
        memset(watches + loop->capacity, 0, (capacity - loop->capacity) * sizeof *watches);
        loop->watches = watches;
        loop->capacity = capacity;
    }
    if (epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}) < 0)
        return mcax_fail_errno("cannot watch another descriptor");
    loop->watches[fd] = watch;
    return MCAX_OK;
}

void loop_change(struct loop *loop, int fd, uint32_t events)
{
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_MOD, fd, &(struct epoll_event){events, {.fd = fd}});
}

void loop_unwatch(struct loop *loop, int fd)
{
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
    if ((size_t)fd < loop->capacity)
        loop->watches[fd] = (struct watch){0};
}

void timer_set(struct loop *loop, struct timer *timer, int64_t delay)
{
    timer_clear(loop, timer);
    if (__builtin_add_overflow(clock_now(), delay, &timer->when))
        timer->when = INT64_MAX;

    struct timer *earlier = loop->timers ? loop->timers->prev : NULL;
    while (earlier && earlier->when > timer->when)
        earlier = earlier == loop->timers ? NULL : earlier->prev;
    DL_APPEND_ELEM(loop->timers, earlier, timer);
    if (loop->timers == timer)
        arm_timer_fd(loop);
}

/* Leaves the timerfd as it is: an occasional needless wake-up costs less than a system call for every clear. */
void timer_clear(struct loop *loop, struct timer *timer)
{
    if (timer->when != 0)
        DL_DELETE(loop->timers, timer);
    timer->when = 0;
}

/* Takes the tick out of the events, and runs it. Returns whether it was among them. */
static bool run_tick(struct loop *loop)
{
    for (int i = 0; i < loop->event_count; i++) {
        if (loop->events[i].data.fd == loop->tick_fd) {
            loop->events[i] = loop->events[--loop->event_count];
            loop->on_tick.ready(loop->on_tick.arg);
            return true;
        }
    }
    return false;
}

bool loop_sleep(struct loop *loop, int timeout_ms)
{
    do
        loop->event_count =
            epoll_wait(loop->epoll_fd, loop->events, sizeof loop->events / sizeof *loop->events, timeout_ms);
    while (run_tick(loop) && loop->event_count == 0 && timeout_ms < 0);
    return loop->event_count > 1 || (loop->event_count == 1 && loop->events[0].data.fd != loop->alarm_fd);
}

void loop_set_alarm(struct loop *loop, int64_t when)
{
    timerfd_settime(loop->alarm_fd, TFD_TIMER_ABSTIME, &(struct itimerspec){.it_value = timespec_of(when)}, NULL);
}

void loop_set_tick(struct loop *loop, int64_t delay)
{
    timerfd_settime(loop->tick_fd, 0, &(struct itimerspec){.it_value = timespec_of(delay)}, NULL);
}

void loop_dispatch(struct loop *loop)
{
    for (int i = 0; i < loop->event_count; i++) {
        struct watch watch = loop->watches[loop->events[i].data.fd];
        if (watch.ready)
            watch.ready(watch.arg);
    }
    loop->event_count = 0;
}

void loop_wake(struct loop *loop)
{
    eventfd_write(loop->wake_fd, 1);
}
