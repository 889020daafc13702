/*
 * CUDA_DOUBLE_LEAKS=1 makes leaked device memory show. Each allocation of cuMemAlloc then holds a descriptor, as with
 * an accelerator that allocates dma-bufs, and a process that exits with such an allocation fails.
 */
#include "mock.h"

#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* The descriptors stand for no allocation in particular. A forked child has nothing to free. */
static int descriptors[4096];
static size_t count;
static pid_t allocator;

void leaks_note_allocation(void)
{
    if (!env_number("CUDA_DOUBLE_LEAKS", 0))
        return;
    if (count == sizeof descriptors / sizeof *descriptors)
        abort();
    allocator = getpid();
    descriptors[count++] = eventfd(0, EFD_CLOEXEC);
}

void leaks_note_free(void)
{
    if (count > 0)
        close(descriptors[--count]);
}

__attribute__((destructor)) static void report_leaks(void)
{
    if (count == 0 || allocator != getpid())
        return;
    fprintf(stderr, "the mock driver: this process exits with %zu allocations of device memory\n", count);
    _exit(EXIT_FAILURE);
}
