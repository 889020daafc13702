/*
 * What mcax uses that is newer than glibc 2.28 and the headers of Linux 4.18. wheel.sh has the compiler include this
 * before every file of the release wheel; no other build sees it. The numbers are the same on x86-64 and Arm64.
 *
 * If the wheel fails to link for want of a function of a later glibc, add that function here.
 *
 * This does nothing unless the command line defines _GNU_SOURCE. That leaves out the probes of configure, which declare
 * functions with prototypes of their own, and the Python extension, where Python.h must come first. C++ needs none of
 * it.
 */
#if defined(_GNU_SOURCE) && !defined(__cplusplus)

#include <errno.h>
#include <locale.h>
#include <pthread.h>
#include <semaphore.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

/* Its fields are ints, which is enough for the heaps that `mcax bench` measures. */
#define mallinfo2 mallinfo

static inline pid_t gettid(void)
{
    return (pid_t)syscall(SYS_gettid);
}

static inline int tgkill(pid_t process, pid_t thread, int signal)
{
    return (int)syscall(SYS_tgkill, process, thread, signal);
}

/* Linux has had close_range since 5.9. */
static inline void closefrom(int lowest)
{
    if (syscall(SYS_close_range, lowest, ~0U, 0) < 0)
        for (int fd = getdtablesize() - 1; fd >= lowest; fd--)
            close(fd);
}

/* The C locale is a constant of glibc's, so nothing is allocated. */
static inline const char *strerrordesc_np(int error)
{
    return strerror_l(error, newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

/*
 * This glibc's timed waits know only the wall clock. Sets *wall to the time on that clock that equals `deadline` on
 * `clock`, and returns whether it is still ahead. The callers wait again if the wall clock was stepped forward. A step
 * back lengthens a wait that is under way.
 */
static inline int wall_deadline(clockid_t clock, const struct timespec *deadline, struct timespec *wall)
{
    const long long second = 1000000000;
    struct timespec now;
    clock_gettime(clock, &now);
    clock_gettime(CLOCK_REALTIME, wall);
    const long long left = (deadline->tv_sec - now.tv_sec) * second + deadline->tv_nsec - now.tv_nsec;
    const long long nanoseconds = wall->tv_nsec + (left > 0 ? left : 0);
    *wall = (struct timespec){wall->tv_sec + nanoseconds / second, nanoseconds % second};
    return left > 0;
}

static inline int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline)
{
    for (struct timespec wall;;) {
        const int is_ahead = wall_deadline(clock, deadline, &wall), result = sem_timedwait(semaphore, &wall);
        if (result == 0 || errno != ETIMEDOUT || !is_ahead)
            return result;
    }
}

/* An early timeout is reported as a spurious wake-up, after which the caller tests its condition and waits again. */
static inline int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock,
                                         const struct timespec *deadline)
{
    struct timespec wall;
    wall_deadline(clock, deadline, &wall);
    const int result = pthread_cond_timedwait(condition, mutex, &wall);
    return result == ETIMEDOUT && wall_deadline(clock, deadline, &wall) ? 0 : result;
}

#endif
