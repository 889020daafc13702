/*
 * What the kernel has mapped under a range of host memory. A region asks this once, at its registration, to learn
 * whether a peer's access could raise SIGSEGV or SIGBUS in this process. If it could, the range is accessed only
 * through guard.h.
 *
 * The kernel is asked in one of three ways:
 *   - From Linux 6.11, the ioctl PROCMAP_QUERY describes the mapping at an address. That is one call for each mapping.
 *   - An older kernel can still tell most kinds of memory in a few calls, if one page of each mapping is touched. A
 *     range in the same mapping as the previous one needs one call at most.
 *   - Otherwise, as on gVisor, /proc/self/maps is read as far as the range, once for all the ranges of a probe.
 */
#ifndef CORE_MEM_HOST_KIND_H
#define CORE_MEM_HOST_KIND_H

#include "core/mem/mem.h"

#include <stdio.h>

/* A range of several mappings has the highest of their kinds. */
enum host_kind {
    HOST_ORDINARY,   /* anonymous memory that has the rights which were asked for */
    HOST_FALLIBLE,   /* a file or a device, any page of which may turn out to be missing; or the kind is unknown */
    HOST_RESTRICTED, /* some of it is not mapped, or lacks one of those rights */
};

struct host_mapping {
    uintptr_t start, end;
    unsigned access; /* MCAX_READ and MCAX_WRITE */
    bool is_anonymous;
};

/* What one thread has learnt in one call. It starts as zeroes, but for `mcax`. */
struct host_probe {
    const mcax_t *mcax;
    struct host_mapping latest; /* neighbouring ranges usually lie in one mapping */

    /* The lines of /proc/self/maps that have been read so far. */
    FILE *maps;
    struct host_mapping *listed;
    size_t count, capacity;
};

/* These open and close the context's descriptor for the queries. Without it, the slowest way is taken. */
void host_kinds_open(mcax_t *mcax);
void host_kinds_close(mcax_t *mcax);

/* It may be slow, so call it without the lock. `access` is the rights that are needed, and `size` is not 0. */
enum host_kind host_probe_range(struct host_probe *probe, const void *base, size_t size, unsigned access);
void host_probe_end(struct host_probe *probe);

#endif
