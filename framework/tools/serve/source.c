/*
 * The served file or folder. A single file, and the large files of a folder, are mapped so that fetches read them
 * straight from the page cache. No file of a folder stays open, so their number is not limited by descriptors.
 */
#include "../tool.h"
#include "serve.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

/* O_NONBLOCK, or opening a FIFO would wait for a writer. */
enum { OPEN_FLAGS = O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC };

static const struct source *mapped_source;
static const struct part *_Atomic faulted_part;

/*
 * The SIGBUS handler. Reading a page past the end of a truncated file, or one that the disk cannot read, raises SIGBUS
 * in whichever thread is copying. The library guards most of its reads of a region, but not the load into GPU memory,
 * nor the cases that docs/limits.md lists under "Memory that can fault". The handler maps zero pages over the whole
 * file so that the copy can finish. source_has_changed then returns true, and the fetch discards what it has read.
 */
static void replace_with_zeros(int number, siginfo_t *fault, void *context)
{
    (void)context;
    for (size_t i = mapped_source->first_mapping; i < mapped_source->part_count; i++) {
        const struct part *part = &mapped_source->parts[i];
        if ((uintptr_t)fault->si_addr - (uintptr_t)part->memory >= part->size)
            continue;
        faulted_part = part;
        if (mmap(part->memory, part->size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
            return;
    }
    signal(number, SIG_DFL);
    raise(number);
}

static void add_part(struct source *source, void *memory, size_t size, uint32_t entry)
{
    source->parts[source->part_count++] = (struct part){memory, size, source->region_size, entry};
    source->region_size += size;
}

static bool is_same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* Whether `now` describes the file that was listed, unchanged. Its path may since have come to lead anywhere. */
static bool is_as_listed(const struct source *source, uint32_t entry, const struct stat *now)
{
    const struct identity *listed = &source->identities[entry];
    return now->st_dev == listed->device && now->st_ino == listed->inode &&
           (uint64_t)now->st_size == source->listing.entries[entry].size &&
           is_same_time(now->st_mtim, listed->modified);
}

static int open_entry(const struct source *source, uint32_t entry)
{
    char buffer[PATH_MAX];
    return openat(source->fd, listing_path(&source->listing, entry, buffer), OPEN_FLAGS);
}

/* A file that is not mapped here, for whatever reason, is read in runs, and any error shows then. */
static void map_entry(struct source *source, uint32_t index)
{
    struct listing_entry *entry = &source->listing.entries[index];
    struct stat now;
    const int fd = open_entry(source, index);
    if (fd < 0)
        return;
    if (fstat(fd, &now) == 0 && is_as_listed(source, index, &now)) {
        void *memory = mmap(NULL, entry->size, PROT_READ, MAP_SHARED, fd, 0);
        if (memory != MAP_FAILED) {
            add_part(source, memory, entry->size, index);
            entry->kind = ENTRY_MAPPED_FILE;
        }
    }
    close(fd);
}

static int map_folder(struct source *source, enum outside_links outside_links)
{
    const struct listing *listing = &source->listing;
    if (scan_folder(source, outside_links) != TOOL_OK)
        return TOOL_FAILED;

    add_part(source, listing->entries, listing->entry_count * sizeof *listing->entries, 0);
    add_part(source, listing->text, listing->text_size, 0);
    source->first_mapping = source->part_count;
    for (uint32_t i = 0; i < listing->entry_count && source->part_count < MAX_PARTS; i++)
        if (listing->entries[i].size > MAX_RUN_SIZE)
            map_entry(source, i);
    return TOOL_OK;
}

static int map_file(struct source *source)
{
    /* Files in /proc look regular and empty, yet have contents. */
    bool is_empty = source->opened.st_size == 0;
    if (!S_ISREG(source->opened.st_mode) || (is_empty && pread(source->fd, &(char){0}, 1, 0) != 0))
        return tool_fail("'%s' is not a regular file; save its contents in one, and serve that", source->name);

    const size_t size = is_empty ? 1 : (size_t)source->opened.st_size;
    void *memory = is_empty ? mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                            : mmap(NULL, size, PROT_READ, MAP_SHARED, source->fd, 0);
    if (memory == MAP_FAILED)
        return tool_fail("cannot map '%s' (%s) into memory: %m", source->name,
                         tool_size_text((double)source->opened.st_size).text);
    add_part(source, memory, size, 0);
    return TOOL_OK;
}

int source_open(const char *name, enum outside_links outside_links, struct source *source)
{
    *source = (struct source){.name = name, .fd = open(name, OPEN_FLAGS)};
    if (source->fd < 0)
        return tool_fail("cannot open '%s': %m", name);
    if (fstat(source->fd, &source->opened) < 0)
        return tool_fail("cannot examine '%s': %m", name);
    source->parts = malloc(MAX_PARTS * sizeof *source->parts);
    if (!source->parts)
        return tool_fail("out of memory");
    if ((S_ISDIR(source->opened.st_mode) ? map_folder(source, outside_links) : map_file(source)) != TOOL_OK)
        return TOOL_FAILED;

    mapped_source = source;
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = replace_with_zeros, .sa_flags = SA_SIGINFO}, NULL);
    return TOOL_OK;
}

void source_close(struct source *source)
{
    signal(SIGBUS, SIG_DFL);
    mapped_source = NULL;
    for (size_t i = source->first_mapping; i < source->part_count; i++)
        munmap(source->parts[i].memory, source->parts[i].size);
    free(source->parts);
    free(source->identities);
    listing_free(&source->listing);
    if (source->fd >= 0)
        close(source->fd);
}

static bool is_mapping_valid(const struct source *source, const struct part *part)
{
    char buffer[PATH_MAX];
    struct stat now;
    if (part == faulted_part)
        return false;
    if (S_ISDIR(source->opened.st_mode))
        return fstatat(source->fd, listing_path(&source->listing, part->entry, buffer), &now, 0) == 0 &&
               is_as_listed(source, part->entry, &now);
    return fstat(source->fd, &now) == 0 && now.st_size == source->opened.st_size &&
           is_same_time(now.st_mtim, source->opened.st_mtim);
}

bool source_has_changed(struct source *source)
{
    for (size_t i = source->first_mapping; !source->changed && i < source->part_count; i++)
        if (!is_mapping_valid(source, &source->parts[i]))
            source->changed = MAX(source->parts[i].entry, 1);
    return source->changed != 0;
}

int source_report_change(const struct source *source)
{
    char buffer[PATH_MAX];
    const bool is_folder = S_ISDIR(source->opened.st_mode);
    return tool_fail("'%s%s%s' changed, or could not be read, while it was being served; serve it again", source->name,
                     is_folder ? "/" : "", is_folder ? listing_path(&source->listing, source->changed, buffer) : "");
}

void source_release(const struct source *source, struct file_range range)
{
    for (size_t i = source->first_mapping; i < source->part_count; i++) {
        const struct part *part = &source->parts[i];
        const uint64_t at = range.offset - part->offset;
        if (at < part->size && range.size <= part->size - at)
            madvise(part->memory + at, range.size, MADV_DONTNEED);
    }
}

/* The file is examined after it is read, so the bytes are those of the version that was listed. */
static bool read_entry(const struct source *source, uint32_t entry, uint64_t offset, size_t size, char *buffer)
{
    const int fd = open_entry(source, entry);
    if (fd < 0)
        return false;
    size_t done = 0;
    for (ssize_t length = 1; done < size && length > 0; done += (size_t)MAX(length, 0))
        length = TEMP_FAILURE_RETRY(pread(fd, buffer + done, size - done, (off_t)(offset + done)));

    struct stat now;
    const bool is_valid = done == size && fstat(fd, &now) == 0 && is_as_listed(source, entry, &now);
    close(fd);
    return is_valid;
}

bool source_read_run(struct source *source, struct run_request request, char *buffer)
{
    for (uint32_t i = request.entry; request.size > 0 && i < source->listing.entry_count; i++) {
        const struct listing_entry *entry = &source->listing.entries[i];
        if (entry->kind != ENTRY_FILE || entry->size == 0)
            continue;
        if (request.offset >= entry->size)
            return false;

        const size_t size = MIN(request.size, entry->size - request.offset);
        if (!read_entry(source, i, request.offset, size, buffer)) {
            source->changed = i;
            return false;
        }
        buffer += size;
        request.size -= size;
        request.offset = 0;
    }
    return request.size == 0;
}
