/*
 * Shared mappings, and what a forked child has in their place.
 *
 * MADV_DONTFORK alone would leave the child a hole, which its next mmap could fill. A pointer into the old mapping
 * would then read other bytes instead of faulting. So the mappings are recorded, and the child replaces each with
 * inaccessible private memory, which its own children inherit in the ordinary way.
 *
 * Fork handlers that other libraries registered earlier run first in the child, and could fill a hole too. So
 * MADV_DONTFORK is lifted for the duration of a fork, and the child's addresses are never free. That is cheap, since
 * the kernel copies no page tables for a shared mapping. The flag stays for children that run no handlers.
 */
#include "link/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DEFAULT_MAX_MAP_COUNT = 65530 };

struct mapping {
    char *start, *end;
};

/*
 * The mutex protects the variables below. fork takes it too, so that no child sees a mapping that is half made. It is
 * global because a fork affects every context. No other lock of mcax's is taken while it is held.
 */
static pthread_mutex_t fork_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct mapping *mappings; /* by falling address, which is the order in which the kernel usually gives them */
static size_t count, capacity;

static size_t whole_pages(size_t size)
{
    return size + -size % (size_t)getpagesize();
}

/* ---- Forks ---- */

static void block_forks(void)
{
    pthread_mutex_lock(&fork_mutex);
}

static void allow_forks(void)
{
    pthread_mutex_unlock(&fork_mutex);
}

/* Visits adjacent mappings as one range, to save system calls. */
static void visit_ranges(void (*visit)(char *start, size_t size))
{
    for (size_t i = 0; i < count; i++) {
        const char *end = mappings[i].end;
        while (i + 1 < count && mappings[i + 1].end == mappings[i].start)
            i++;
        visit(mappings[i].start, (size_t)(end - mappings[i].start));
    }
}

static void pass_to_children(char *start, size_t size)
{
    madvise(start, size, MADV_DOFORK);
}

static void keep_from_children(char *start, size_t size)
{
    madvise(start, size, MADV_DONTFORK);
}

/*
 * UCX and MPI patch mmap, with hooks whose locks a thread of the parent may have held. So this makes the system call
 * itself. That fails in a process that is at vm.max_map_count, where mprotect still works.
 */
static void make_inaccessible(char *start, size_t size)
{
    const long flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (syscall(SYS_mmap, start, size, (long)PROT_NONE, flags, -1L, 0L) == -1)
        mprotect(start, size, PROT_NONE);
}

static void before_fork(void)
{
    block_forks();
    visit_ranges(pass_to_children);
}

static void after_fork_in_parent(void)
{
    visit_ranges(keep_from_children);
    allow_forks();
}

static void after_fork_in_child(void)
{
    visit_ranges(make_inaccessible);
    count = 0;
    allow_forks();
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* ---- The record; the caller holds the mutex ---- */

/* The index of the first mapping that starts at or below `address`, or `count`. */
static size_t index_of(const void *address)
{
    size_t low = 0, high = count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if ((uintptr_t)mappings[middle].start > (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool record(char *base, size_t size)
{
    if (count == capacity) {
        const size_t wanted = capacity > 0 ? 2 * capacity : 16;
        struct mapping *grown = reallocarray(mappings, wanted, sizeof *grown);
        if (!grown)
            return false;
        mappings = grown;
        capacity = wanted;
    }
    const size_t index = index_of(base);
    memmove(&mappings[index + 1], &mappings[index], (count++ - index) * sizeof *mappings);
    mappings[index] = (struct mapping){base, base + whole_pages(size)};
    return true;
}

static void forget(const void *base)
{
    const size_t index = index_of(base);
    if (index == count || mappings[index].start != base)
        return;
    memmove(&mappings[index], &mappings[index + 1], (--count - index) * sizeof *mappings);
    if (count == 0) {
        free(mappings);
        mappings = NULL;
        capacity = 0;
    }
}

/* ---- Limits ---- */

/* The number that a file in /proc begins with. This does without stdio, since malloc may be failing. */
static uint64_t read_number(const char *path, uint64_t if_unreadable)
{
    char text[32] = "";
    const int fd = MCAX_NEW_FD(open(path, O_RDONLY | O_CLOEXEC));
    if (fd < 0)
        return if_unreadable;
    const bool has_text = read(fd, text, sizeof text - 1) > 0;
    close(fd);
    return has_text ? strtoull(text, NULL, 10) : if_unreadable;
}

static uint64_t read_max_count(void)
{
    return read_number("/proc/sys/vm/max_map_count", DEFAULT_MAX_MAP_COUNT);
}

static uint64_t soft_limit(int resource)
{
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur : UINT64_MAX;
}

uint64_t mapping_max_file_size(void)
{
    return soft_limit(RLIMIT_FSIZE);
}

size_t mapping_count(void)
{
    block_forks();
    const size_t result = count;
    allow_forks();
    return result;
}

/* The limit is read again before each refusal, so that raising it helps a process that is running. */
mcax_status_t mapping_check_share(enum mapping_share share)
{
    static _Atomic uint64_t known_max_count;
    const uint64_t used = mapping_count();
    uint64_t max_count = known_max_count;
    if (used >= max_count * share / 4)
        known_max_count = max_count = read_max_count();
    if (used < max_count * share / 4)
        return MCAX_OK;
    return mcax_fail(MCAX_NO_RESOURCE,
                     "mcax has %" PRIu64 " mappings, and leaves the rest of vm.max_map_count, which is %" PRIu64
                     ", to the program; use fewer and larger blocks, or raise that sysctl",
                     used, max_count);
}

static size_t alignment_slack(size_t size)
{
    return size >= HUGE_PAGE_SIZE ? HUGE_PAGE_SIZE : 0;
}

static bool exceeds_address_space(size_t size)
{
    const uint64_t limit = soft_limit(RLIMIT_AS), page = (uint64_t)getpagesize();
    if (limit == UINT64_MAX)
        return false;
    const uint64_t used = read_number("/proc/self/statm", limit / page) * page;
    return used > limit || whole_pages(size) + alignment_slack(size) > limit - used;
}

/* Sets mcax_last_error to the limit behind errno, which it preserves. mmap gives ENOMEM for two different limits. */
static void explain_failure(size_t size)
{
    const int error = errno;
    if (error == EAGAIN && soft_limit(RLIMIT_MEMLOCK) != UINT64_MAX)
        mcax_fail(MCAX_NO_RESOURCE,
                  "cannot map %zu bytes of shared memory: after mlockall, every mapping counts against `ulimit -l`, "
                  "which is %" PRIu64 " KiB; raise it",
                  size, soft_limit(RLIMIT_MEMLOCK) >> 10);
    else if (error == ENOMEM && exceeds_address_space(size))
        mcax_fail(MCAX_NO_RESOURCE,
                  "cannot map %zu bytes of shared memory within `ulimit -v`, which is %" PRIu64 " KiB; raise it", size,
                  soft_limit(RLIMIT_AS) >> 10);
    else if (error == ENOMEM)
        mcax_fail(MCAX_NO_RESOURCE,
                  "cannot map %zu bytes of shared memory: the process has reached vm.max_map_count, which is %" PRIu64
                  ", or no memory is left",
                  size, read_max_count());
    else
        mcax_fail_errno("cannot map %zu bytes of shared memory", size);
    errno = error;
}

/* ---- Mapping and unmapping ---- */

/*
 * The kernel can use huge pages only where the address and the file offset are equal modulo HUGE_PAGE_SIZE. So this
 * reserves a larger area, maps the file at a suitable address inside it, and unmaps the rest.
 */
static void *map_huge_page_aligned(int fd, uint64_t offset, size_t size)
{
    const size_t slack = alignment_slack(size);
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
    size_t end = head + whole_pages(size);
    if (end < size + slack)
        munmap(area + end, size + slack - end);
    return base;
}

enum { IS_RECORDED = 1, IS_DUMPED = 2 };

static void *map(int fd, uint64_t offset, size_t size, unsigned traits)
{
    block_forks();
    void *base = map_huge_page_aligned(fd, offset, size);
    const bool is_ready = base != MAP_FAILED && madvise(base, size, MADV_DONTFORK) == 0 &&
                          (traits & IS_DUMPED || madvise(base, size, MADV_DONTDUMP) == 0) &&
                          (!(traits & IS_RECORDED) || record(base, size));
    if (!is_ready && base != MAP_FAILED)
        munmap(base, size);
    allow_forks();
    if (is_ready)
        return base;
    explain_failure(size);
    return NULL;
}

/* Its callers unmap with munmap. A record would outlive the mapping, and a child would lose what came to lie there. */
void *mcax_map_shared(int fd, uint64_t offset, size_t size)
{
    return map(fd, offset, size, 0);
}

void *mcax_btl_map_file(int fd, uint64_t offset, size_t size)
{
    return map(fd, offset, size, IS_RECORDED);
}

void *mapping_create_dumpable(int fd, uint64_t offset, size_t size)
{
    return map(fd, offset, size, IS_RECORDED | IS_DUMPED);
}

/* munmap can be slow, so it runs without the mutex. A child that is forked meanwhile already gets the hole. */
void mcax_btl_unmap_file(void *base, size_t size)
{
    if (!base)
        return;
    block_forks();
    forget(base);
    allow_forks();
    munmap(base, size);
}
