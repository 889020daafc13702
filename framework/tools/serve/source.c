/* The served file, mapped so that fetches read it straight from the page cache. */
#include "../tool.h"
#include "serve.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

static const struct source *mapped_source;
static atomic_bool faulted;

/*
 * The SIGBUS handler. Reading a page past the end of a truncated file, or one that the disk cannot read, raises SIGBUS
 * in whichever thread is copying. The handler maps zero pages over the whole file so that the copy can finish.
 * source_has_changed then returns true, and the fetch discards what it has read.
 */
static void replace_with_zeros(int number, siginfo_t *fault, void *context)
{
    (void)context;
    faulted = true;
    if ((uintptr_t)fault->si_addr - (uintptr_t)mapped_source->memory >= mapped_source->memory_size ||
        mmap(mapped_source->memory, mapped_source->memory_size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1,
             0) == MAP_FAILED) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

static int map_file(struct source *source)
{
    if (fstat(source->fd, &source->opened) < 0)
        return tool_fail("cannot examine '%s': %m", source->name);
    if (S_ISDIR(source->opened.st_mode))
        return tool_fail("'%s' is a directory; pack it into one file, with tar for example", source->name);

    /* Files in /proc look regular and empty, yet have contents. */
    bool is_empty = source->opened.st_size == 0;
    if (!S_ISREG(source->opened.st_mode) || (is_empty && pread(source->fd, &(char){0}, 1, 0) != 0))
        return tool_fail("'%s' is not a regular file; save its contents in one, and serve that", source->name);

    source->memory_size = is_empty ? 1 : (size_t)source->opened.st_size;
    source->memory = is_empty ? mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                              : mmap(NULL, source->memory_size, PROT_READ, MAP_SHARED, source->fd, 0);
    if (source->memory == MAP_FAILED)
        return tool_fail("cannot map '%s' (%s) into memory: %m", source->name,
                         tool_size_text((double)source->opened.st_size).text);
    return TOOL_OK;
}

int source_open(const char *name, struct source *source)
{
    source->name = name;
    /* O_NONBLOCK, or opening a FIFO would wait for a writer. */
    source->fd = open(name, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (source->fd < 0)
        return tool_fail("cannot open '%s': %m", name);
    if (map_file(source) != TOOL_OK) {
        close(source->fd);
        return TOOL_FAILED;
    }
    mapped_source = source;
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = replace_with_zeros, .sa_flags = SA_SIGINFO}, NULL);
    return TOOL_OK;
}

void source_close(struct source *source)
{
    signal(SIGBUS, SIG_DFL);
    mapped_source = NULL;
    munmap(source->memory, source->memory_size);
    close(source->fd);
}

bool source_has_changed(const struct source *source)
{
    struct stat now;
    return faulted || fstat(source->fd, &now) < 0 || now.st_size != source->opened.st_size ||
           now.st_mtim.tv_sec != source->opened.st_mtim.tv_sec || now.st_mtim.tv_nsec != source->opened.st_mtim.tv_nsec;
}

void source_release(const struct source *source, struct file_range range)
{
    if (range.offset <= source->memory_size && range.size <= source->memory_size - range.offset)
        madvise(source->memory + range.offset, range.size, MADV_DONTNEED);
}
