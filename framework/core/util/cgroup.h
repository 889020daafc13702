/* The limits of this process's memory cgroup, of version 1 or 2, and of the cgroups above it. */
#ifndef CORE_UTIL_CGROUP_H
#define CORE_UTIL_CGROUP_H

#include <linux/limits.h>
#include <stdint.h>

/* The cgroup that has the least room. */
struct cgroup_room {
    /* What can still be charged to it, counting swap and the caches that the kernel would drop first. */
    uint64_t bytes;
    uint64_t limit;
    const char *limit_name; /* the file that sets the limit */
    char folder[PATH_MAX];
};

/*
 * Reads several files, so do not call it with the context's lock. If there is no limit, or none can be read, it sets
 * `bytes` to UINT64_MAX and nothing else.
 */
void cgroup_find_room(struct cgroup_room *room);

#endif
