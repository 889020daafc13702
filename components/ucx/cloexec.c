/*
 * Makes UCX's descriptors close on exec. UCX opens its sockets, pipes and epoll sets without that flag, some of them in
 * its own thread, and no call lists them. A program that the application starts would inherit them, and keep
 * connections and ports open after this process had closed them.
 *
 * So the entries for those functions in the global offset tables of UCX's libraries are pointed at versions that set
 * the flag.
 */
#include "imports.h"
#include "library.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

static int socket_cloexec(int domain, int type, int protocol)
{
    return socket(domain, type | SOCK_CLOEXEC, protocol);
}

static int accept_cloexec(int listener, struct sockaddr *name, socklen_t *size)
{
    return accept4(listener, name, size, SOCK_CLOEXEC);
}

static int epoll_create_cloexec(int size)
{
    (void)size;
    return epoll_create1(EPOLL_CLOEXEC);
}

static int pipe_cloexec(int fds[2])
{
    return pipe2(fds, O_CLOEXEC);
}

static int eventfd_cloexec(unsigned count, int flags)
{
    return eventfd(count, flags | EFD_CLOEXEC);
}

static int timerfd_create_cloexec(int clock, int flags)
{
    return timerfd_create(clock, flags | TFD_CLOEXEC);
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
#endif

void make_descriptors_cloexec(void *libucp)
{
    static const struct import replacements[] = {
        {"socket", socket_cloexec},
        {"accept", accept_cloexec},
        {"epoll_create", epoll_create_cloexec},
        {"pipe", pipe_cloexec},
        {"eventfd", eventfd_cloexec},
        {"timerfd_create", timerfd_create_cloexec},
#ifdef __SANITIZE_THREAD__
        {"close", close_visibly},
#endif
        {0},
    };
    redirect_imports(dlsym(libucp, "ucs_status_string"), replacements);
    redirect_imports(dlsym(libucp, "uct_worker_create"), replacements);
    redirect_imports(dlsym(libucp, "ucp_worker_create"), replacements);
}
