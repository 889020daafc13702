/* Shared mappings (mcax_map_shared), which forked children do not inherit. */
#include "link/mapping.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

/* fork takes this too, so that no child sees a mapping that is half made. No other lock is taken while it is held. */
static pthread_mutex_t fork_mutex = PTHREAD_MUTEX_INITIALIZER;

static void block_forks(void)
{
    pthread_mutex_lock(&fork_mutex);
}

static void allow_forks(void)
{
    pthread_mutex_unlock(&fork_mutex);
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(block_forks, allow_forks, allow_forks);
}

/*
 * The kernel can use huge pages only where the address and the file offset are equal modulo HUGE_PAGE_SIZE. So this
 * reserves a larger area, maps the file at a suitable address inside it, and unmaps the rest.
 */
static void *map_huge_page_aligned(int fd, uint64_t offset, size_t size)
{
    size_t slack = size >= HUGE_PAGE_SIZE ? HUGE_PAGE_SIZE : 0;
    if (slack == 0)
        return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);

    char *area = mmap(NULL, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return MAP_FAILED;
    size_t head = (offset - (uintptr_t)area) % HUGE_PAGE_SIZE;
    void *base = mmap(area + head, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, (off_t)offset);
    if (base == MAP_FAILED) {
        munmap(area, size + slack);
        return MAP_FAILED;
    }
    if (head > 0)
        munmap(area, head);
    size_t end = head + (size + (size_t)getpagesize() - 1) / (size_t)getpagesize() * (size_t)getpagesize();
    if (end < size + slack)
        munmap(area + end, size + slack - end);
    return base;
}

void *mcax_map_shared(int fd, uint64_t offset, size_t size)
{
    block_forks();
    void *base = map_huge_page_aligned(fd, offset, size);
    if (base != MAP_FAILED && madvise(base, size, MADV_DONTFORK) < 0) {
        munmap(base, size);
        base = MAP_FAILED;
    }
    allow_forks();
    return base == MAP_FAILED ? NULL : base;
}
