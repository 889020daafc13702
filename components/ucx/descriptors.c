/*
 * Makes UCX's descriptors close on exec, and keeps them away from the numbers 0 to 2. UCX opens its sockets, pipes and
 * epoll sets without that flag, some of them in its own thread and at any time, and no call lists them. A program that
 * the application starts would inherit them, and keep connections and ports open after this process had closed them.
 *
 * So the entries for those functions in the global offset tables of UCX's libraries are pointed at the versions here.
 */
#include "imports.h"
#include "library.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { ACCEPT_PAUSE_MICROSECONDS = 1000 };

/* If the application loaded UCX first, most of the descriptors are its own, and keep the flags that UCX gives them. */
static atomic_bool sets_cloexec;

static int if_wanted(int cloexec_flag)
{
    return sets_cloexec ? cloexec_flag : 0;
}

static int socket_for_ucx(int domain, int type, int protocol)
{
    return MCAX_NEW_FD(socket(domain, type | if_wanted(SOCK_CLOEXEC), protocol));
}

/*
 * After any error but EAGAIN, UCX closes its port for good, and UCX 1.13 then aborts. A burst of connections that uses
 * up the process's descriptors would be enough. So UCX's thread is told to try again, and paused so that it does not
 * spin.
 */
static int accept_for_ucx(int listener, struct sockaddr *name, socklen_t *size)
{
    const int fd = MCAX_NEW_FD(accept4(listener, name, size, if_wanted(SOCK_CLOEXEC)));
    if (fd >= 0 || errno == EAGAIN || errno == EINTR || errno == EBADF || errno == EINVAL || errno == ENOTSOCK)
        return fd;
    usleep(ACCEPT_PAUSE_MICROSECONDS);
    errno = EAGAIN;
    return -1;
}

static int epoll_create_for_ucx(int size)
{
    (void)size;
    return MCAX_NEW_FD(epoll_create1(if_wanted(EPOLL_CLOEXEC)));
}

/* Each end has a guard of its own, whose end moves it if need be. */
static int pipe_for_ucx(int fds[2])
{
    int ends[2] = {-1, -1};
    mcax_guard_stdio();
    fds[0] = MCAX_NEW_FD(pipe2(ends, if_wanted(O_CLOEXEC)) == 0 ? ends[0] : -1);
    fds[1] = mcax_unguard_stdio(ends[1]);
    if ((fds[0] < 0) != (fds[1] < 0))
        close(fds[fds[0] < 0]);
    return fds[0] < 0 || fds[1] < 0 ? -1 : 0;
}

static int eventfd_for_ucx(unsigned count, int flags)
{
    return MCAX_NEW_FD(eventfd(count, flags | if_wanted(EFD_CLOEXEC)));
}

static int timerfd_create_for_ucx(int clock, int flags)
{
    return MCAX_NEW_FD(timerfd_create(clock, flags | if_wanted(TFD_CLOEXEC)));
}

/* UCX's shared memory uses these two, also in the middle of a send. */
static int open_for_ucx(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return MCAX_NEW_FD(openat(AT_FDCWD, path, flags | if_wanted(O_CLOEXEC), mode));
}

static int shm_open_for_ucx(const char *name, int flags, mode_t mode)
{
    return MCAX_NEW_FD(shm_open(name, flags, mode));
}

#ifdef __SANITIZE_THREAD__
/*
 * ThreadSanitizer ignores the calls that UCX makes, but sees those above. Unless it sees each close too, it takes the
 * next descriptor with the same number for the old one, and reports a race with its creation.
 */
static int close_visibly(int fd)
{
    return close(fd);
}
#else
/* UCX reads /proc and /sys in the middle of its work. ThreadSanitizer is spared these two, for the reason above. */
static FILE *fopen_for_ucx(const char *path, const char *mode)
{
    mcax_guard_stdio();
    FILE *file = fopen(path, mode);
    mcax_unguard_stdio(-1);
    return file;
}

static DIR *opendir_for_ucx(const char *path)
{
    mcax_guard_stdio();
    DIR *folder = opendir(path);
    mcax_unguard_stdio(-1);
    return folder;
}
#endif

void redirect_descriptor_calls(void *libucp, bool is_ours)
{
    static const struct import replacements[] = {
        {"socket", socket_for_ucx},
        {"accept", accept_for_ucx},
        {"epoll_create", epoll_create_for_ucx},
        {"pipe", pipe_for_ucx},
        {"eventfd", eventfd_for_ucx},
        {"timerfd_create", timerfd_create_for_ucx},
        {"open", open_for_ucx},
        {"shm_open", shm_open_for_ucx},
#ifdef __SANITIZE_THREAD__
        {"close", close_visibly},
#else
        {"fopen", fopen_for_ucx},
        {"opendir", opendir_for_ucx},
#endif
        {0},
    };
    sets_cloexec = is_ours;
    redirect_imports(dlsym(libucp, "ucs_status_string"), replacements);
    redirect_imports(dlsym(libucp, "uct_worker_create"), replacements);
    redirect_imports(dlsym(libucp, "ucp_worker_create"), replacements);
}
