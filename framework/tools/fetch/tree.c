/*
 * The output folder of `mcax fetch`. It is built under a hidden name beside the output, closed to other users, and is
 * renamed into place once it is complete.
 *
 * No path can lead outside it. listing_check has found that each consists of plain names, and that all but the last are
 * folders of the listing. Those are all made first, nothing is made over something that exists, and links are made
 * last. So this also holds on a file system that takes two different names for the same, as by ignoring case.
 *
 * The kernel has no unnamed folders that would vanish with the process. So a child process, the janitor, waits for this
 * one to end, and removes the hidden tree if that is still there, as it is after SIGKILL or a crash.
 */
#include "../tool.h"
#include "fetch.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const int fatal_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
static atomic_int caught_signal;

static void note_signal(int number)
{
    caught_signal = number;
}

bool tree_is_interrupted(void)
{
    return caught_signal != 0;
}

static void handle_fatal_signals(void (*handler)(int))
{
    const struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    struct sigaction old;
    for (size_t i = 0; i < sizeof fatal_signals / sizeof *fatal_signals; i++)
        if (sigaction(fatal_signals[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            sigaction(fatal_signals[i], &action, NULL);
}

/* Removes what exists of the listing's entries, children first. It is async-signal-safe, for the janitor. */
static bool remove_tree(const struct tree *tree)
{
    const struct listing *listing = tree->listing;
    char buffer[PATH_MAX];
    const int fd = open(tree->hidden_path, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT;

    for (uint32_t i = 1; i < listing->entry_count; i++)
        if (listing->entries[i].kind == ENTRY_FOLDER && (listing->entries[i].permissions & S_IRWXU) != S_IRWXU)
            fchmodat(fd, listing_path(listing, i, buffer), S_IRWXU, 0);
    for (uint32_t i = listing->entry_count - 1; i > 0; i--)
        unlinkat(fd, listing_path(listing, i, buffer), listing->entries[i].kind == ENTRY_FOLDER ? AT_REMOVEDIR : 0);
    close(fd);
    return rmdir(tree->hidden_path) == 0;
}

/* The pipe reaches its end once every thread of the parent has stopped, so nothing is added to the tree after that. */
_Noreturn static void run_janitor(const struct tree *tree, int parent_pipe)
{
    dup2(parent_pipe, STDIN_FILENO);
    closefrom(STDIN_FILENO + 1);
    _exit(read(STDIN_FILENO, &(char){0}, 1) == 0 && remove_tree(tree) ? TOOL_OK : TOOL_FAILED);
}

/* The janitor blocks every signal and has its own process group, so that what kills the fetch's job spares it. */
static bool start_janitor(struct tree *tree)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return false;

    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    tree->janitor = fork();
    if (tree->janitor == 0)
        run_janitor(tree, ends[0]);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    tree->janitor_pipe = ends[1];
    close(ends[0]);
    return tree->janitor > 0 && setpgid(tree->janitor, tree->janitor) == 0;
}

int tree_report_failure(const struct tree *tree, uint32_t entry, int error)
{
    char buffer[PATH_MAX];
    if (entry == 0)
        return tool_fail("cannot write '%s': %s", tree->output->name, strerror(error));
    return tool_fail("cannot write '%s%s%s': %s", tree->output->name, tree->output->must_be_folder ? "" : "/",
                     listing_path(tree->listing, entry, buffer), strerror(error));
}

/* The peer's set-user-ID, set-group-ID and sticky bits are never applied. */
static mode_t permissions_of(const struct tree *tree, uint32_t index)
{
    return tree->listing->entries[index].permissions & ACCESSPERMS;
}

/* What the owner needs while the tree is being filled. restrict_entry takes away those that the entry is not to have.
 */
static mode_t working_permissions(const struct listing_entry *entry)
{
    return entry->kind == ENTRY_FOLDER ? S_IRWXU : entry_is_large(entry) ? S_IRUSR | S_IWUSR : 0;
}

static int open_file(const struct tree *tree, uint32_t index, int flags)
{
    char buffer[PATH_MAX];
    return openat(tree->fd, listing_path(tree->listing, index, buffer), flags | O_WRONLY | O_NOFOLLOW | O_CLOEXEC,
                  permissions_of(tree, index) | working_permissions(&tree->listing->entries[index]));
}

/* A network file system may report a failed write only when the file is closed. */
static int write_and_close(int fd, uint64_t offset, const char *data, size_t size)
{
    if (fd < 0)
        return errno;
    int error = 0;
    for (size_t done = 0; done < size && error == 0;) {
        const ssize_t written = TEMP_FAILURE_RETRY(pwrite(fd, data + done, size - done, (off_t)(offset + done)));
        if (written < 0)
            error = errno;
        else
            done += (size_t)written;
    }
    return close(fd) < 0 && error == 0 ? errno : error;
}

int tree_create_file(const struct tree *tree, uint32_t entry, const char *data)
{
    return write_and_close(open_file(tree, entry, O_CREAT | O_EXCL), 0, data, tree->listing->entries[entry].size);
}

int tree_write_chunk(const struct tree *tree, uint32_t entry, uint64_t offset, const char *data, size_t size)
{
    return write_and_close(open_file(tree, entry, 0), offset, data, size);
}

/* This and the other steps that for_each_entry runs return 0 or an errno. */
static int prepare_entry(const struct tree *tree, uint32_t index)
{
    const struct listing_entry *entry = &tree->listing->entries[index];
    char buffer[PATH_MAX];
    if (entry->kind == ENTRY_FOLDER) {
        const char *path = listing_path(tree->listing, index, buffer);
        return mkdirat(tree->fd, path, permissions_of(tree, index) | S_IRWXU) < 0 ? errno : 0;
    }
    if (!entry_is_large(entry))
        return 0;

    /* Preallocating makes the writes cheaper, and shows a full disk before the copy starts. */
    const int fd = open_file(tree, index, O_CREAT | O_EXCL);
    if (fd < 0)
        return errno;
    const int error = fallocate(fd, 0, 0, (off_t)entry->size) < 0 ? errno : 0;
    close(fd);
    return error == ENOSPC || error == EDQUOT || error == EFBIG ? error : 0;
}

static int make_hard_link(const struct tree *tree, uint32_t index)
{
    const struct listing *listing = tree->listing;
    char buffer[PATH_MAX], target[PATH_MAX];
    if (listing->entries[index].kind != ENTRY_HARD_LINK)
        return 0;
    const char *existing = listing_path(listing, listing->entries[index].target, target);
    return linkat(tree->fd, existing, tree->fd, listing_path(listing, index, buffer), 0) < 0 ? errno : 0;
}

static int make_symlink(const struct tree *tree, uint32_t index)
{
    const struct listing *listing = tree->listing;
    char buffer[PATH_MAX];
    if (listing->entries[index].kind != ENTRY_SYMLINK)
        return 0;
    const char *target = listing->text + listing->entries[index].target;
    return symlinkat(target, tree->fd, listing_path(listing, index, buffer)) < 0 ? errno : 0;
}

/* Errors are ignored, as for a single file: some file systems have no modes. */
static void restrict_entry(const struct tree *tree, uint32_t index)
{
    const mode_t unwanted = working_permissions(&tree->listing->entries[index]) & ~permissions_of(tree, index);
    char buffer[PATH_MAX];
    struct stat status;
    if (!unwanted)
        return;
    const char *path = listing_path(tree->listing, index, buffer);
    if (fstatat(tree->fd, path, &status, AT_SYMLINK_NOFOLLOW) == 0)
        fchmodat(tree->fd, path, status.st_mode & ALLPERMS & ~unwanted, 0);
}

/* Runs `step` for every entry below the top. */
static int for_each_entry(const struct tree *tree, int (*step)(const struct tree *, uint32_t))
{
    for (uint32_t i = 1; i < tree->listing->entry_count && !tree_is_interrupted(); i++) {
        const int error = step(tree, i);
        if (error != 0)
            return tree_report_failure(tree, i, error);
    }
    return tree_is_interrupted() ? TOOL_FAILED : TOOL_OK;
}

int tree_begin(const struct listing *listing, struct output *output, struct tree *tree)
{
    *tree = (struct tree){.listing = listing, .output = output, .fd = -1, .janitor_pipe = -1};
    umask(0);
    if (output_switch_to_folder(output, &tree->hidden_path) != TOOL_OK)
        return TOOL_FAILED;
    if (!start_janitor(tree))
        return tool_fail("cannot start the process that cleans up after a killed fetch: %m");
    handle_fatal_signals(note_signal);

    tree->is_hidden = mkdir(tree->hidden_path, S_IRWXU) == 0;
    if (!tree->is_hidden || (tree->fd = open(tree->hidden_path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)) < 0)
        return tree_report_failure(tree, 0, errno);
    return for_each_entry(tree, prepare_entry);
}

/* NFS has no RENAME_NOREPLACE. A plain rename of a folder can replace nothing but an empty folder. */
static bool rename_into_place(const struct tree *tree)
{
    if (renameat2(AT_FDCWD, tree->hidden_path, AT_FDCWD, tree->output->path, RENAME_NOREPLACE) == 0)
        return true;
    return errno == EINVAL && rename(tree->hidden_path, tree->output->path) == 0;
}

int tree_commit(struct tree *tree)
{
    if (for_each_entry(tree, make_hard_link) != TOOL_OK || for_each_entry(tree, make_symlink) != TOOL_OK)
        return TOOL_FAILED;
    /* Children first, since a folder may be about to lose its search permission. */
    for (uint32_t i = tree->listing->entry_count - 1; i > 0; i--)
        restrict_entry(tree, i);

    if (!rename_into_place(tree))
        return tree_report_failure(tree, 0, errno);
    tree->is_hidden = false;

    /*
     * The top opens to other users only now, when the tree can no longer have to be removed. Otherwise they could swap
     * a writable folder in it for a link, and lead remove_tree outside. A set-group-ID bit here is inherited from the
     * output's parent, and stays.
     */
    struct stat top;
    if (fstat(tree->fd, &top) == 0)
        fchmod(tree->fd, (top.st_mode & S_ISGID) | permissions_of(tree, 0));
    return TOOL_OK;
}

void tree_close(struct tree *tree)
{
    if (tree->fd >= 0)
        close(tree->fd);
    if (tree->is_hidden && !remove_tree(tree))
        tool_say("cannot remove the unfinished copy '%s': %m", tree->hidden_path);
    if (tree->janitor_pipe >= 0)
        close(tree->janitor_pipe);
    if (tree->janitor > 0)
        waitpid(tree->janitor, NULL, 0);

    handle_fatal_signals(SIG_DFL);
    if (tree_is_interrupted())
        raise(caught_signal);
}
