/* The three ways to ask the kernel what is mapped at an address. */
#include "core/mem/host_kind.h"

#include "core/mem/guard.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <mcax/component.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAPS_PATH "/proc/self/maps"

/* Stands for the mapping behind the last one. */
static const struct host_mapping no_mapping = {UINTPTR_MAX, UINTPTR_MAX, .access = 0};

static bool has_prefix(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

/*
 * Shared anonymous memory, System V segments and anonymous huge pages are files to the kernel, under these names. None
 * of them can shrink, or has a disk.
 */
static bool is_anonymous_file(const char *name)
{
    return has_prefix(name, "/dev/zero") || has_prefix(name, "[anon_shmem:") || has_prefix(name, "/SYSV") ||
           has_prefix(name, "/anon_hugepage");
}

static bool is_anonymous(uint64_t inode, const char *name)
{
    return inode == 0 || is_anonymous_file(name);
}

/* ---- PROCMAP_QUERY. The headers of most distributions are older than it ---- */

struct maps_query {
    uint64_t size, flags, address;
    uint64_t start, end, permissions, page_size, offset, inode;
    uint32_t device_major, device_minor, name_size, build_id_size;
    uint64_t name, build_id;
};
#define MAPS_QUERY _IOWR('f', 17, struct maps_query)
enum { QUERY_READABLE = 0x1, QUERY_WRITABLE = 0x2, QUERY_COVERING_OR_NEXT = 0x10 };

static bool query_mapping(int maps, uintptr_t address, struct host_mapping *mapping)
{
    char name[PATH_MAX];
    memset(name, 0, 32); /* Valgrind does not know that the kernel writes the part that is compared */
    struct maps_query query = {sizeof query, QUERY_COVERING_OR_NEXT, address, .name_size = sizeof name,
                               .name = (uintptr_t)name};
    if (ioctl(maps, MAPS_QUERY, &query) != 0) {
        *mapping = no_mapping;
        return errno == ENOENT;
    }
    const unsigned access =
        (query.permissions & QUERY_READABLE ? MCAX_READ : 0) | (query.permissions & QUERY_WRITABLE ? MCAX_WRITE : 0);
    *mapping = (struct host_mapping){query.start, query.end, access, is_anonymous(query.inode, name)};
    return true;
}

static bool open_private(struct private_fd *file, const char *path)
{
    private_fd_prepare();
    return private_fd_adopt(file, open(path, O_RDONLY | O_CLOEXEC));
}

void host_kinds_open(mcax_t *mcax)
{
    struct host_kinds *kinds = &mem_of(mcax)->host_kinds;
    kinds->can_query =
        open_private(&kinds->file, MAPS_PATH) && query_mapping(kinds->file.fd, 0, &(struct host_mapping){0});
    if (kinds->can_query)
        return;
    private_fd_close(&kinds->file);
    open_private(&kinds->file, "/proc/self/pagemap");
}

void host_kinds_close(mcax_t *mcax)
{
    private_fd_close(&mem_of(mcax)->host_kinds.file);
}

/* ---- Sampling a mapping, on an older kernel ---- */

/*
 * Whether these pages lie in one mapping, and that is not a device's. mremap checks just that before it tries to grow a
 * mapping, and gives EFAULT otherwise. It is asked to grow this one in place over the top of the main thread's stack,
 * where the auxiliary vector is. That cannot succeed, so nothing changes. The system call is made directly, since
 * libraries such as UCX hook the function and take each call for a change.
 */
static bool is_one_mapping(uintptr_t start, uintptr_t end)
{
    const uintptr_t stack_top = getauxval(AT_RANDOM);
    return end <= stack_top && syscall(SYS_mremap, start, end - start, stack_top + 1 - start, 0) < 0 &&
           (errno == ENOMEM || errno == EAGAIN);
}

/* Where the mapping at `start` ends, by bisection, but `end` at most. It is `start` if there is no such mapping. */
static uintptr_t find_end_of_mapping(uintptr_t start, uintptr_t end, uintptr_t page_size)
{
    if (is_one_mapping(start, end))
        return end;
    uintptr_t inside = start;
    while (end - inside > page_size) {
        const uintptr_t middle = inside + (end - inside) / page_size / 2 * page_size;
        *(is_one_mapping(start, middle) ? &inside : &end) = middle;
    }
    return inside;
}

/* Widens a part of a mapping to the whole. The steps double until one passes the mapping's edge, and then halve. */
static void widen_to_edge(struct host_mapping *mapping, bool is_upwards, uintptr_t page_size)
{
    bool has_passed_edge = false;
    for (uintptr_t step = page_size; step >= page_size; step = has_passed_edge ? step / 2 : step * 2) {
        const uintptr_t start = mapping->start - (is_upwards ? 0 : step), end = mapping->end + (is_upwards ? step : 0);
        if (start <= mapping->start && is_one_mapping(start, end)) {
            mapping->start = start;
            mapping->end = end;
        } else {
            has_passed_edge = true;
        }
    }
}

/*
 * An old size of 0 asks mremap for a second view of a mapping. For a private one that is invalid, which the kernel logs
 * once. For a shared one it fails only for lack of room, since the view may not move.
 */
static bool is_shared(uintptr_t start, uintptr_t page_size)
{
    return syscall(SYS_mremap, start, 0L, page_size, 0L) < 0 && errno == ENOMEM;
}

/*
 * For shared memory or a file. /proc/self/map_files has its name, under the mapping's exact bounds. Returns false if
 * that is not there, or if testing the right to write would dirty a page that has a disk, or make a private copy of
 * one.
 */
static bool identify_file(struct host_mapping *mapping, uintptr_t page_size)
{
    char path[64], name[32] = "";
    widen_to_edge(mapping, false, page_size);
    widen_to_edge(mapping, true, page_size);
    (void)snprintf(path, sizeof path, "/proc/self/map_files/%" PRIxPTR "-%" PRIxPTR, mapping->start, mapping->end);
    if (readlink(path, name, sizeof name - 1) < 0)
        return false;
    mapping->is_anonymous = is_anonymous_file(name);
    return !(mapping->access & MCAX_WRITE) || mapping->is_anonymous ||
           ((has_prefix(name, "/memfd:") || has_prefix(name, "/dev/shm/")) && is_shared(mapping->start, page_size));
}

/*
 * Tells the kind of a mapping from its page at `address`, and returns whether it has the rights that are asked for. The
 * page is read first, since pagemap describes only those that are present.
 */
static bool sample_page(int pagemap, uintptr_t address, struct host_mapping *mapping, uintptr_t page_size)
{
    const uint64_t is_present = (uint64_t)1 << 63, is_file_or_shared = (uint64_t)1 << 61;
    uint64_t entry;
    return guard_can_touch((void *)address, false) &&
           pread(pagemap, &entry, sizeof entry, (off_t)(address / page_size * sizeof entry)) == sizeof entry &&
           (entry & is_present) && (!(entry & is_file_or_shared) || identify_file(mapping, page_size)) &&
           (!(mapping->access & MCAX_WRITE) || guard_can_touch((void *)address, true));
}

/*
 * Finds the mapping at `address`, or as much of it as lies before `end`, if it has these rights. `known` is
 * empty, or was found so before. If the two lie in one mapping, a single call shows that, and no page is touched.
 */
static bool sample_mapping(int pagemap, uintptr_t address, uintptr_t end, unsigned access, struct host_mapping known,
                           struct host_mapping *mapping)
{
    const uintptr_t page_size = (uintptr_t)getpagesize(), start = address / page_size * page_size;
    if (pagemap < 0 || end > UINTPTR_MAX - page_size)
        return false;
    end = (end + page_size - 1) / page_size * page_size;
    *mapping = (struct host_mapping){smaller(start, known.start), larger(end, known.end), access, known.is_anonymous};
    if (known.end > 0 && is_one_mapping(mapping->start, mapping->end))
        return true;
    end = find_end_of_mapping(start, end, page_size);
    *mapping = (struct host_mapping){start, end, access, .is_anonymous = true};
    return end > start && sample_page(pagemap, address, mapping, page_size);
}

/* ---- Reading /proc/self/maps ---- */

/* A line has the range, the permissions, an offset, a device, an inode and a name. */
static struct host_mapping parse_line(char *line)
{
    struct host_mapping mapping = {.start = strtoul(line, &line, 16)};
    mapping.end = strtoul(line + 1, &line, 16);
    mapping.access = (line[1] == 'r' ? MCAX_READ : 0) | (line[2] == 'w' ? MCAX_WRITE : 0);
    for (int field = 0; field < 3; field++)
        line = strchrnul(line + 1, ' ');
    const uint64_t inode = strtoull(line, &line, 10);
    mapping.is_anonymous = is_anonymous(inode, line + strspn(line, " "));
    return mapping;
}

static bool list_next_mapping(struct host_probe *probe)
{
    if (probe->count == probe->capacity) {
        const size_t capacity = larger(2 * probe->capacity, 256);
        struct host_mapping *listed = reallocarray(probe->listed, capacity, sizeof *listed);
        if (!listed)
            return false;
        probe->listed = listed;
        probe->capacity = capacity;
    }
    char line[256];
    const bool has_line = fgets(line, sizeof line, probe->maps) != NULL;
    if (has_line)
        probe->listed[probe->count++] = parse_line(line);
    else if (feof(probe->maps))
        probe->listed[probe->count++] = no_mapping;
    while (has_line && !strchr(line, '\n') && fgets(line, sizeof line, probe->maps)) /* the rest of a long name */
        continue;
    return !ferror(probe->maps);
}

static bool read_mapping(struct host_probe *probe, uintptr_t address, struct host_mapping *mapping)
{
    if (!probe->maps) {
        mcax_guard_stdio();
        probe->maps = fopen(MAPS_PATH, "re");
        mcax_unguard_stdio(-1);
    }
    if (!probe->maps)
        return false;
    while (probe->count == 0 || probe->listed[probe->count - 1].end <= address)
        if (!list_next_mapping(probe))
            return false;
    size_t low = 0, high = probe->count - 1;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (address < probe->listed[middle].end)
            high = middle;
        else
            low = middle + 1;
    }
    *mapping = probe->listed[low];
    return true;
}

/* ---- Probing ---- */

/* Sets `latest` to the mapping at `address`, or else to the next one. Returns false if the kernel does not tell. */
static bool find_mapping(struct host_probe *probe, uintptr_t address, uintptr_t end, unsigned access)
{
    const struct host_kinds *kinds = &mem_of(probe->mcax)->host_kinds;
    struct host_mapping found;
    if (address >= probe->latest.start && address < probe->latest.end)
        return true;
    const bool is_found =
        kinds->can_query ? query_mapping(kinds->file.fd, address, &found)
                         : !probe->maps && sample_mapping(kinds->file.fd, address, end, access, probe->latest, &found);
    if (!is_found && !read_mapping(probe, address, &found))
        return false;
    probe->latest = found;
    return true;
}

enum host_kind host_probe_range(struct host_probe *probe, const void *base, size_t size, unsigned access)
{
    enum host_kind kind = HOST_ORDINARY;
    for (uintptr_t at = (uintptr_t)base, end = at + size; at < end; at = probe->latest.end) {
        if (!find_mapping(probe, at, end, access))
            return HOST_FALLIBLE;
        if (probe->latest.start > at || (probe->latest.access & access) != access)
            return HOST_RESTRICTED;
        if (!probe->latest.is_anonymous)
            kind = HOST_FALLIBLE;
    }
    return kind;
}

void host_probe_end(struct host_probe *probe)
{
    if (probe->maps)
        (void)fclose(probe->maps);
    free(probe->listed);
}
