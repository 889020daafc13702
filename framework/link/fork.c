/* Keeps descriptors out of forked children. */
#include "link/fork.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>
#include <utlist.h>

/*
 * The mutex protects the list and the marks, and fork takes it too. It is global because a fork affects every context.
 * The only lock that is taken while it is held is that of mcax_guard_stdio.
 */
static pthread_mutex_t fork_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct private_fd *open_files;

/* A bit for each marked descriptor. It covers Linux's default for fs.nr_open, and so needs no allocation. */
enum { MAX_MARKED_FD = 1 << 20 };
static uint64_t marks[MAX_MARKED_FD / 64];
static int marks_end; /* no descriptor from this one on has ever been marked */

static uint64_t mark_of(int fd)
{
    return (uint64_t)1 << fd % 64;
}

static void clear_mark(int fd)
{
    if (fd < marks_end)
        marks[fd / 64] &= ~mark_of(fd);
}

static void block_forks(void)
{
    pthread_mutex_lock(&fork_mutex);
}

static void allow_forks(void)
{
    pthread_mutex_unlock(&fork_mutex);
}

static void close_in_child(void)
{
    for (; open_files; open_files = open_files->next) {
        close(open_files->fd);
        open_files->fd = -1;
    }
    for (int fd = 0; fd < marks_end; fd++) {
        if (marks[fd / 64] & mark_of(fd)) {
            clear_mark(fd);
            close(fd);
        }
    }
    allow_forks();
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(block_forks, allow_forks, close_in_child);
}

void private_fd_prepare(void)
{
    block_forks();
    mcax_guard_stdio();
}

bool private_fd_adopt(struct private_fd *file, int fd)
{
    file->fd = mcax_unguard_stdio(fd);
    if (file->fd >= 0)
        DL_APPEND(open_files, file);
    allow_forks();
    return file->fd >= 0;
}

void private_fd_move(struct private_fd *to, struct private_fd *from)
{
    block_forks();
    DL_DELETE(open_files, from);
    to->fd = from->fd;
    from->fd = -1;
    DL_APPEND(open_files, to);
    allow_forks();
}

void private_fd_close(struct private_fd *file)
{
    if (file->fd < 0)
        return;
    int error = errno;
    block_forks();
    DL_DELETE(open_files, file);
    close(file->fd);
    file->fd = -1;
    allow_forks();
    errno = error;
}

int private_fd_mark(int fd)
{
    fd = mcax_unguard_stdio(fd);
    if (fd >= 0 && fd < MAX_MARKED_FD) {
        marks[fd / 64] |= mark_of(fd);
        marks_end = fd < marks_end ? marks_end : fd + 1;
    }
    allow_forks();
    return fd;
}

void private_fd_unmark(int fd)
{
    if (fd < 0)
        return;
    block_forks();
    clear_mark(fd);
    allow_forks();
}

int mcax_btl_dup_private(int fd)
{
    private_fd_prepare();
    return private_fd_mark(fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

void mcax_btl_close_private(int fd)
{
    if (fd < 0)
        return;
    block_forks();
    clear_mark(fd);
    close(fd);
    allow_forks();
}
