/*
 * Faults in the calls that move the tcp btl's data. The btl makes them through syscall(2), so that is the function that
 * the test program interposes.
 */
#include "inject.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ARGUMENTS = 6 };

_Atomic enum socket_faults socket_faults;
_Atomic uint64_t short_calls;

/* NULL for any other system call. */
static const char *name_of(long number)
{
    return number == SYS_sendmsg       ? "sendmsg"
           : number == SYS_sendto      ? "sendto"
           : number == SYS_recvmsg     ? "recvmsg"
           : number == SYS_recvfrom    ? "recvfrom"
           : number == SYS_epoll_pwait ? "epoll_pwait"
                                       : NULL;
}

/* A waiter polls any number of times, so only the calls that would do something are counted. */
static bool would_do_work(long number, int fd)
{
    struct pollfd ready = {fd, number == SYS_sendmsg || number == SYS_sendto ? POLLOUT : POLLIN, 0};
    return poll(&ready, 1, 0) > 0;
}

/* From 1 byte to 256 KiB, with each power of two equally likely, so that headers are split as well as data. */
static size_t next_limit(void)
{
    const uint64_t mixed = ++short_calls * 0x9e3779b97f4a7c15;
    return 1 + (mixed >> 20) % ((size_t)1 << (mixed >> 48) % 19);
}

static long call_short(__typeof__(syscall) *next, long number, const long *arguments)
{
    size_t left = next_limit();
    if (number == SYS_sendto || number == SYS_recvfrom)
        return next(number, arguments[0], arguments[1], left < (size_t)arguments[2] ? left : (size_t)arguments[2],
                    arguments[3], NULL, 0);

    const struct msghdr *whole = (const struct msghdr *)arguments[1]; /* NOLINT(performance-no-int-to-ptr) */
    struct iovec pieces[IOV_MAX];
    struct msghdr part = {.msg_iov = pieces};
    for (; left > 0 && part.msg_iovlen < whole->msg_iovlen && part.msg_iovlen < IOV_MAX; part.msg_iovlen++) {
        struct iovec *piece = &pieces[part.msg_iovlen];
        *piece = whole->msg_iov[part.msg_iovlen];
        piece->iov_len = piece->iov_len < left ? piece->iov_len : left;
        left -= piece->iov_len;
    }
    return next(number, arguments[0], &part, arguments[2]);
}

/* Like the C library's, it takes six arguments whatever the call needs. */
NO_SANITIZE long syscall(long number, ...)
{
    static __typeof__(syscall) *_Atomic next;
    if (!next)
        next = (__typeof__(syscall) *)dlsym(RTLD_NEXT, "syscall");
    long arguments[ARGUMENTS];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < ARGUMENTS; i++)
        arguments[i] = va_arg(list, long);
    va_end(list);

    const enum socket_faults faults = socket_faults;
    if (faults != SOCKETS_WORK && name_of(number) && would_do_work(number, (int)arguments[0])) {
        if (faults == SOCKETS_FALL_SHORT && number != SYS_epoll_pwait)
            return call_short(next, number, arguments);
        if (faults == SOCKETS_FAIL && should_fail(name_of(number), __builtin_return_address(0))) {
            errno = number == SYS_epoll_pwait ? EINTR : errno; /* its only failure on a valid descriptor */
            return -1;
        }
    }
    return next(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
}
