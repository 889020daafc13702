/*
 * Makes the listing of a folder, breadth first. The listing is its own queue, so one folder is open at a time, however
 * deep the tree is.
 */
#include "../tool.h"
#include "serve.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { MAX_OMISSIONS_NAMED = 10, MAX_REFUSALS_NAMED = 5 };

/* A file with several names, and the entry of the first. */
struct linked_file {
    dev_t device;
    ino_t inode;
    uint32_t entry;
};

struct scan {
    struct source *source;
    enum outside_links outside_links;
    uid_t user;
    char top[PATH_MAX];     /* canonical */
    struct stat streams[2]; /* standard output and standard error */
    size_t entry_capacity, text_capacity;
    bool *is_followed;  /* for each entry: it stands for a link that leads outside */
    void *linked_files; /* a tsearch tree of struct linked_file */
    size_t omissions, blobs, followed;
    size_t refusals; /* links that lead outside, or might. They fail the scan at its end, so that all are counted */

    /* The folder that is being read, and the path from the top of the name that is being examined in it. */
    uint32_t folder;
    int folder_fd;
    size_t depth; /* below the top, or below the nearest folder that a followed link led to */
    char path[PATH_MAX + NAME_MAX + 1];
};

static int fail_at_path(const struct scan *scan, const char *action)
{
    return tool_fail("cannot %s '%s/%s': %m", action, scan->source->name, scan->path);
}

static int leave_out(struct scan *scan, const char *reason)
{
    if (scan->omissions++ < MAX_OMISSIONS_NAMED)
        tool_say("leaving out '%s/%s', which %s", scan->source->name, scan->path, reason);
    return TOOL_OK;
}

static bool grow(void *array_pointer, size_t count, size_t size)
{
    void *array;
    memcpy(&array, array_pointer, sizeof array);
    array = reallocarray(array, count, size);
    if (array)
        memcpy(array_pointer, &array, sizeof array);
    return array != NULL;
}

/* Makes room for one more entry, with `text_size` bytes of text. */
static int make_room(struct scan *scan, size_t text_size)
{
    struct listing *listing = &scan->source->listing;
    if (listing->entry_count == MAX_ENTRIES || listing->text_size + text_size > MAX_LISTING_TEXT)
        return tool_fail("'%s' has more than %d entries, or more than %s of names; serve its parts one by one",
                         scan->source->name, MAX_ENTRIES, tool_size_text(MAX_LISTING_TEXT).text);

    if (listing->entry_count == scan->entry_capacity) {
        scan->entry_capacity = MAX(2 * scan->entry_capacity, 64);
        if (!grow(&listing->entries, scan->entry_capacity, sizeof *listing->entries) ||
            !grow(&scan->source->identities, scan->entry_capacity, sizeof *scan->source->identities) ||
            !grow(&scan->is_followed, scan->entry_capacity, sizeof *scan->is_followed))
            return tool_fail("out of memory");
    }
    if (listing->text_size + text_size > scan->text_capacity) {
        scan->text_capacity = 2 * (listing->text_size + text_size);
        if (!grow(&listing->text, scan->text_capacity, 1))
            return tool_fail("out of memory");
    }
    return TOOL_OK;
}

static uint32_t append_text(struct listing *listing, const char *text)
{
    const uint32_t offset = listing->text_size;
    listing->text_size = (uint32_t)(stpcpy(listing->text + offset, text) + 1 - listing->text);
    return offset;
}

/* Adds an entry to the folder that is being read. `target` is NULL unless it is a symbolic link. */
static int add_entry(struct scan *scan, const char *name, const struct stat *status, const char *target,
                     bool is_followed)
{
    struct listing *listing = &scan->source->listing;
    if (make_room(scan, strlen(name) + 1 + (target ? strlen(target) + 1 : 0)) != TOOL_OK)
        return TOOL_FAILED;

    const uint32_t index = listing->entry_count++;
    struct listing_entry *entry = &listing->entries[index];
    *entry = (struct listing_entry){.size = S_ISREG(status->st_mode) ? (uint64_t)status->st_size : 0,
                                    .parent = scan->folder,
                                    .name = append_text(listing, name),
                                    .permissions = status->st_mode & ACCESSPERMS,
                                    .kind = S_ISDIR(status->st_mode) ? ENTRY_FOLDER : ENTRY_FILE};
    if (target) {
        entry->kind = ENTRY_SYMLINK;
        entry->target = append_text(listing, target);
    }
    scan->source->identities[index] = (struct identity){status->st_dev, status->st_ino, status->st_mtim};
    scan->is_followed[index] = is_followed;
    return TOOL_OK;
}

static int compare_linked_files(const void *left, const void *right)
{
    const struct linked_file *a = left, *b = right;
    if (a->device != b->device)
        return a->device < b->device ? -1 : 1;
    return (a->inode > b->inode) - (a->inode < b->inode);
}

/* Turns the newest entry into a hard link, if an earlier one is the same file. */
static int join_hard_links(struct scan *scan, const struct stat *status)
{
    struct listing *listing = &scan->source->listing;
    struct linked_file *file = malloc(sizeof *file), **first = NULL;
    if (file) {
        *file = (struct linked_file){status->st_dev, status->st_ino, listing->entry_count - 1};
        first = tsearch(file, &scan->linked_files, compare_linked_files);
    }
    if (first && *first == file)
        return TOOL_OK;
    free(file);
    if (!first)
        return tool_fail("out of memory");

    struct listing_entry *entry = &listing->entries[listing->entry_count - 1];
    entry->kind = ENTRY_HARD_LINK;
    entry->size = 0;
    entry->target = (*first)->entry;
    return TOOL_OK;
}

static int add_file(struct scan *scan, const char *name, const struct stat *status, bool is_followed)
{
    /* As after `mcax serve . > key`. The file is about to change, and a copy should not carry the key. */
    for (size_t i = 0; i < sizeof scan->streams / sizeof *scan->streams; i++)
        if (status->st_dev == scan->streams[i].st_dev && status->st_ino == scan->streams[i].st_ino)
            return leave_out(scan, "is this command's own output");

    const bool is_own_and_readable = status->st_uid == scan->user && (status->st_mode & S_IRUSR);
    if (!is_own_and_readable && faccessat(scan->folder_fd, name, R_OK, AT_EACCESS) < 0)
        return fail_at_path(scan, "read");
    if (add_entry(scan, name, status, NULL, is_followed) != TOOL_OK)
        return TOOL_FAILED;
    return status->st_nlink > 1 && !is_followed ? join_hard_links(scan, status) : TOOL_OK;
}

static bool has_identity(const struct scan *scan, uint32_t entry, const struct stat *status)
{
    const struct identity *identity = &scan->source->identities[entry];
    return status->st_dev == identity->device && status->st_ino == identity->inode;
}

static int add_folder(struct scan *scan, const char *name, const struct stat *status, bool is_followed)
{
    for (uint32_t above = scan->folder;; above = scan->source->listing.entries[above].parent) {
        if (has_identity(scan, above, status))
            return tool_fail("'%s/%s' leads back to a folder that contains it, so the copy would have no end; remove "
                             "the link, or use '--outside-links skip'",
                             scan->source->name, scan->path);
        if (above == 0)
            return add_entry(scan, name, status, NULL, is_followed);
    }
}

static int add_contents(struct scan *scan, const char *name, const struct stat *status, bool is_followed)
{
    if (S_ISREG(status->st_mode))
        return add_file(scan, name, status, is_followed);
    if (S_ISDIR(status->st_mode))
        return add_folder(scan, name, status, is_followed);
    return leave_out(scan, "is a socket, a FIFO or a device");
}

/* For a link that dangles, errno says why. */
static int refuse_link(struct scan *scan, enum link_end end, const char *target)
{
    if (scan->refusals++ >= MAX_REFUSALS_NAMED)
        return TOOL_OK;
    if (end == LINK_DANGLES)
        tool_say("cannot follow the link '%s/%s' to '%s', which may be outside the folder: %m", scan->source->name,
                 scan->path, target);
    else
        tool_say("the link '%s/%s' leads outside the folder, to '%s'", scan->source->name, scan->path, target);
    return TOOL_OK;
}

static int report_refusals(const struct scan *scan)
{
    if (scan->refusals > MAX_REFUSALS_NAMED)
        tool_say("and %zu more, %zu such links in all", scan->refusals - MAX_REFUSALS_NAMED, scan->refusals);
    return tool_fail("mend such links, leave them out with '--outside-links skip', or serve what they lead to with "
                     "'--outside-links follow'");
}

static int add_link(struct scan *scan, const char *name, const struct stat *status)
{
    char target[PATH_MAX];
    const ssize_t length = readlinkat(scan->folder_fd, name, target, sizeof target - 1);
    if (length < 0)
        return fail_at_path(scan, "read");
    target[length] = '\0';

    char relative[PATH_MAX];
    if (link_stays_inside(target, scan->depth))
        return add_entry(scan, name, status, target, false);
    const enum link_end end = resolve_link(scan->top, scan->path, relative);
    if (end == LINK_INSIDE)
        return add_entry(scan, name, status, relative, false);

    if (end != LINK_TO_BLOB && scan->outside_links == OUTSIDE_REFUSE)
        return refuse_link(scan, end, target);
    if (end == LINK_DANGLES)
        return leave_out(scan, "is a link that cannot be followed");
    if (scan->outside_links == OUTSIDE_SKIP)
        return leave_out(scan, "is a link that leads outside the folder");

    struct stat followed;
    if (fstatat(scan->folder_fd, name, &followed, 0) < 0)
        return fail_at_path(scan, "examine");
    ++*(end == LINK_TO_BLOB ? &scan->blobs : &scan->followed);
    return add_contents(scan, name, &followed, true);
}

static bool is_unfinished_output(const char *name)
{
    const size_t prefix = strlen(HIDDEN_PREFIX);
    return strncmp(name, HIDDEN_PREFIX, prefix) == 0 && strlen(name) == prefix + HIDDEN_DIGITS &&
           strspn(name + prefix, "0123456789abcdef") == HIDDEN_DIGITS;
}

static int add_name(struct scan *scan, const char *name)
{
    struct stat status;
    if (strlen(scan->path) >= PATH_MAX || strlen(name) > NAME_MAX)
        return tool_fail("'%s' has a path of more than %d bytes, or a name of more than %d; pack the folder with tar, "
                         "and serve that. The path is '%s'",
                         scan->source->name, PATH_MAX - 1, NAME_MAX, scan->path);
    /* It may be gone by now, as the hidden file of a fetch into this folder soon is. */
    if (is_unfinished_output(name))
        return leave_out(scan, "is the unfinished output of a fetch");
    if (fstatat(scan->folder_fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return fail_at_path(scan, "examine");
    return S_ISLNK(status.st_mode) ? add_link(scan, name, &status) : add_contents(scan, name, &status, false);
}

static int is_child(const struct dirent *child)
{
    return strcmp(child->d_name, ".") != 0 && strcmp(child->d_name, "..") != 0;
}

static int compare_names(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

/* On entry, scan->path is the folder's own path. */
static int add_children(struct scan *scan)
{
    struct stat status;
    if (fstat(scan->folder_fd, &status) < 0 || !has_identity(scan, scan->folder, &status))
        return tool_fail("'%s/%s' was replaced while it was being listed; serve it again", scan->source->name,
                         scan->path);
    struct dirent **children;
    const int count = scandirat(scan->folder_fd, ".", &children, is_child, compare_names);
    if (count < 0)
        return fail_at_path(scan, "list");

    char *last_name = scan->folder == 0 ? scan->path : stpcpy(strchr(scan->path, '\0'), "/");
    int result = TOOL_OK;
    for (int i = 0; i < count; i++) {
        if (result == TOOL_OK) {
            snprintf(last_name, NAME_MAX + 1, "%s", children[i]->d_name);
            result = add_name(scan, children[i]->d_name);
        }
        free(children[i]);
    }
    free(children);
    return result;
}

static int read_folder(struct scan *scan, uint32_t folder)
{
    const struct listing *listing = &scan->source->listing;
    char buffer[PATH_MAX];
    snprintf(scan->path, sizeof scan->path, "%s", listing_path(listing, folder, buffer));
    scan->folder = folder;
    scan->depth = 0;
    for (uint32_t above = folder; above != 0 && !scan->is_followed[above]; above = listing->entries[above].parent)
        scan->depth++;

    scan->folder_fd = openat(scan->source->fd, scan->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (scan->folder_fd < 0)
        return fail_at_path(scan, "open");
    const int result = add_children(scan);
    close(scan->folder_fd);
    return result;
}

static void report_totals(const struct scan *scan)
{
    if (scan->omissions > MAX_OMISSIONS_NAMED)
        tool_say("leaving out %zu more, %zu in all", scan->omissions - MAX_OMISSIONS_NAMED, scan->omissions);
    if (scan->blobs > 0)
        tool_say("'%s' is in a Hugging Face cache; its links to the cache's blobs, %zu in all, are served as files",
                 scan->source->name, scan->blobs);
    if (scan->followed > 0)
        tool_say("the links that lead outside '%s', %zu in all, are served as what they lead to", scan->source->name,
                 scan->followed);
}

int scan_folder(struct source *source, enum outside_links outside_links)
{
    struct scan scan = {.source = source, .outside_links = outside_links, .user = geteuid()};
    if (!realpath(source->name, scan.top))
        return tool_fail("cannot examine '%s': %m", source->name);
    fstat(STDOUT_FILENO, &scan.streams[0]);
    fstat(STDERR_FILENO, &scan.streams[1]);

    int result = add_entry(&scan, "", &source->opened, NULL, false);
    for (uint32_t i = 0; result == TOOL_OK && i < source->listing.entry_count; i++)
        if (source->listing.entries[i].kind == ENTRY_FOLDER)
            result = read_folder(&scan, i);
    if (result == TOOL_OK && scan.refusals > 0)
        result = report_refusals(&scan);
    if (result == TOOL_OK)
        report_totals(&scan);
    tdestroy(scan.linked_files, free);
    free(scan.is_followed);
    return result;
}
