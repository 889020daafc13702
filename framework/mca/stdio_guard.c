/*
 * Keeps new descriptors away from the numbers 0 to 2, in a process that has closed its standard streams.
 *
 * Moving a descriptor after it is made is not enough: meanwhile another thread's printf could write into it, and a
 * descriptor that a driver keeps for itself cannot be moved at all. So while any thread holds a guard, each closed one
 * of the three is occupied by a placeholder. That is an O_PATH descriptor, on which read, write and poll fail exactly
 * as on a closed one. The last guard to end closes the placeholders, so the application's own open gets the numbers
 * back.
 */
#include <mcax/component.h>

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

enum { STDIO_COUNT = STDERR_FILENO + 1, PLACEHOLDER_FLAGS = O_PATH | O_DIRECTORY | O_NOFOLLOW };

/* These are global because the descriptor table is. No other lock is taken while the mutex is held. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static unsigned guards;
static bool has_placeholder[STDIO_COUNT];
static int holders_cancel_state;

/* poll gives POLLNVAL for a placeholder too. Asking it first makes the usual case one system call. */
static void add_placeholders(void)
{
    struct pollfd streams[STDIO_COUNT] = {{.fd = STDIN_FILENO}, {.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}};
    poll(streams, STDIO_COUNT, 0);
    for (int fd = 0; fd < STDIO_COUNT; fd++) {
        if (!(streams[fd].revents & POLLNVAL) || fcntl(fd, F_GETFD) >= 0)
            continue;
        const int placeholder = open("/", PLACEHOLDER_FLAGS | O_CLOEXEC);
        if (placeholder >= STDIO_COUNT) /* the application has just reopened it */
            close(placeholder);
        else if (placeholder >= 0)
            has_placeholder[placeholder] = true;
    }
}

/*
 * The application may have put a file of its own in a placeholder's place, as with dup2. That one stays, unless it
 * arrives between the test and the close. Linux has no call that does both at once, so docs/limits.md names that risk.
 */
static void remove_placeholders(void)
{
    for (int fd = 0; fd < STDIO_COUNT; fd++) {
        const int flags = has_placeholder[fd] ? fcntl(fd, F_GETFL) : -1;
        if (flags >= 0 && (flags & PLACEHOLDER_FLAGS) == PLACEHOLDER_FLAGS)
            close(fd);
        has_placeholder[fd] = false;
    }
}

/* poll, open and close are cancellation points, and a cancelled thread would keep the mutex from every later fork. */
static void lock(void)
{
    pthread_mutex_lock(&mutex);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &holders_cancel_state);
}

static void unlock(void)
{
    pthread_setcancelstate(holders_cancel_state, NULL);
    pthread_mutex_unlock(&mutex);
}

/* The threads that hold guards do not exist in a forked child. */
static void reset_in_child(void)
{
    remove_placeholders();
    guards = 0;
    unlock();
}

/* The handlers that are registered first take their lock last, and this mutex is taken under the library's others. */
__attribute__((constructor(101))) static void register_fork_handlers(void)
{
    pthread_atfork(lock, unlock, reset_in_child);
}

void mcax_guard_stdio(void)
{
    const int error = errno;
    lock();
    guards++;
    add_placeholders();
    unlock();
    errno = error;
}

/* A descriptor can still be low if the application closed a standard one after the guard had begun. */
static int move_above_stdio(int fd)
{
    if (fd < 0 || fd >= STDIO_COUNT)
        return fd;
    const int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDIO_COUNT);
    close(fd);
    if (moved < 0)
        errno = EMFILE; /* fcntl says EINVAL if the limit is as low as STDIO_COUNT */
    return moved;
}

int mcax_unguard_stdio(int fd)
{
    fd = move_above_stdio(fd);
    const int error = errno;
    lock();
    if (guards > 0 && --guards == 0) /* it is 0 if this process was forked under the guard */
        remove_placeholders();
    unlock();
    errno = error;
    return fd;
}
