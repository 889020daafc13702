/* Reads this process's mappings, and its count of pinned memory. */
#include "pinning.h"

#include "log.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* Less than this is not worth a look. It is often a variable of the program's, and those are in a private mapping. */
enum { MIN_COPY_TO_AVOID = 256 << 10 };

/* In an entry of /proc/self/pagemap: the page belongs to a file, or to shared memory. */
#define PAGE_IS_FILES ((uint64_t)1 << 61)

/* What some of the mappings in a range are. */
struct kinds {
    bool read_only, private_file, shared_file;
};

/* A line of /proc/self/maps has the range, the permissions, an offset, a device, an inode and a path. */
static struct kinds find_kinds(uintptr_t start, uintptr_t end)
{
    struct kinds kinds = {0};
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL;
    for (size_t capacity = 0; maps && getline(&line, &capacity, maps) > 0;) {
        char *rest;
        const uintptr_t low = strtoul(line, &rest, 16), high = strtoul(rest + 1, &rest, 16);
        if (low >= end)
            break;
        if (high <= start)
            continue;
        const char *permissions = rest + 1;
        const bool is_file = strchr(rest, '/') && !strstr(rest, " (deleted)"); /* shared memory has no name left */
        kinds.read_only |= permissions[1] != 'w';
        kinds.private_file |= strchr(rest, '/') && permissions[3] == 'p';
        kinds.shared_file |= is_file && permissions[3] == 's' && !strstr(rest, " /dev/shm/");
    }
    free(line);
    if (maps)
        fclose(maps);
    return kinds;
}

/* Faults the page in, which fails harmlessly if it is not mapped. */
static bool is_page_of_file(uintptr_t address)
{
    const uintptr_t page_size = (uintptr_t)getpagesize(), page = address / page_size;
    madvise((void *)(page * page_size), page_size, MADV_POPULATE_READ);
    const int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    uint64_t entry;
    const bool has_entry = pread(fd, &entry, sizeof entry, (off_t)(page * sizeof entry)) == sizeof entry;
    close(fd);
    return has_entry && (entry & PAGE_IS_FILES);
}

/* The page in the middle stands for all. Reading the mappings costs more than many registrations, so it comes last. */
bool pinning_would_copy_file(const void *base, size_t size)
{
    const uintptr_t middle = (uintptr_t)base + size / 2;
    if (size < MIN_COPY_TO_AVOID || !is_page_of_file(middle))
        return false;
    const struct kinds kinds = find_kinds(middle, middle + 1);
    return kinds.private_file && !kinds.read_only;
}

/* A number in /proc/self/status, or 0. `field` includes its colon. */
static uint64_t read_status(const char *field, int base)
{
    uint64_t value = 0;
    FILE *status = fopen("/proc/self/status", "re");
    for (char line[256]; status && fgets(line, sizeof line, status);)
        if (strncmp(line, field, strlen(field)) == 0)
            value = strtoull(line + strlen(field), NULL, base);
    if (status)
        fclose(status);
    return value;
}

/* The limit does not bind a process that has CAP_IPC_LOCK. */
static mcax_status_t check_limit(size_t size)
{
    struct rlimit limit;
    const uint64_t pinned = read_status("VmPin:", 10), wanted = size / 1024 + 2 * (size_t)getpagesize() / 1024;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || pinned + wanted <= limit.rlim_cur / 1024 ||
        (read_status("CapEff:", 16) & CAP_TO_MASK(CAP_IPC_LOCK)))
        return MCAX_OK;
    return mcax_fail(MCAX_NO_RESOURCE,
                     "registering %zu KiB more would exceed `ulimit -l`, which is %" PRIu64 " KiB, since %" PRIu64
                     " KiB are pinned already; raise that limit",
                     size / 1024, (uint64_t)limit.rlim_cur / 1024, pinned);
}

mcax_status_t pinning_explain_failure(const void *base, size_t size, const char *ucx_error)
{
    const struct kinds kinds = find_kinds((uintptr_t)base, (uintptr_t)base + size);
    if (kinds.read_only)
        return mcax_fail(MCAX_UNSUPPORTED, "the memory is read-only, and UCX registers memory only for writing; for "
                                           "RDMA, the bytes must be in writable memory");
    if (check_limit(size) != MCAX_OK)
        return MCAX_NO_RESOURCE;
    if (kinds.shared_file)
        return mcax_fail(MCAX_UNSUPPORTED, "the memory is a shared mapping of a file, which the kernel does not let an "
                                           "adapter pin for writing; for RDMA, read the file into ordinary memory");
    return mcax_fail(MCAX_NO_RESOURCE, "UCX cannot register the memory: %s%s", ucx_error, log_hint());
}
