#include "link/fork.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utlist.h>

/* A fork concerns the whole process, so this cannot live in a context. No other lock is taken under it. */
static pthread_mutex_t fork_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct private_fd *open_files;

static void hold_forks(void)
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
    allow_forks();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(hold_forks, allow_forks, close_in_child);
}

void private_fd_prepare(void)
{
    hold_forks();
}

bool private_fd_adopt(struct private_fd *file, int fd)
{
    file->fd = fd;
    if (fd >= 0)
        DL_APPEND(open_files, file);
    allow_forks();
    return fd >= 0;
}

void private_fd_close(struct private_fd *file)
{
    if (file->fd < 0)
        return;
    int error = errno;
    hold_forks();
    DL_DELETE(open_files, file);
    close(file->fd);
    file->fd = -1;
    allow_forks();
    errno = error;
}

void *private_map(int fd, off_t offset, size_t size)
{
    hold_forks();
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    if (base != MAP_FAILED && madvise(base, size, MADV_DONTFORK) < 0) {
        munmap(base, size);
        base = MAP_FAILED;
    }
    allow_forks();
    return base == MAP_FAILED ? NULL : base;
}
