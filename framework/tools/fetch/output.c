/*
 * The output file of `mcax fetch`. The copy is written to an unnamed file (O_TMPFILE), which disappears however the
 * process ends, and is linked into place once it is complete. On a file system without O_TMPFILE, such as NFS, a hidden
 * file is used instead. Signal handlers remove it, but SIGKILL leaves it behind.
 */
#include "../tool.h"
#include "fetch.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/*
 * The hidden file's path, which is set before the signal handlers that read it. The file exists while `is_hidden` is
 * true.
 */
static char hidden_path[PATH_MAX];
static bool is_hidden;

static void remove_hidden_and_die(int number)
{
    unlink(hidden_path);
    signal(number, SIG_DFL);
    raise(number);
}

static void remove_hidden_on_signals(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++)
        if (signal(fatal[i], remove_hidden_and_die) == SIG_IGN)
            signal(fatal[i], SIG_IGN);
}

/* Resolves `name` relative to the folder that contains `path`. This and the helpers below set errno when they fail. */
static bool path_beside(const char *path, const char *name, char result[PATH_MAX])
{
    const char *slash = strrchr(path, '/');
    int folder_length = slash && name[0] != '/' ? (int)(slash + 1 - path) : 0;
    errno = ENAMETOOLONG;
    return snprintf(result, PATH_MAX, "%.*s%s", folder_length, path, name) < PATH_MAX;
}

/* Unlike realpath, this also follows a link to a file that does not exist yet. */
static bool follow_links(const char *name, char path[PATH_MAX])
{
    enum { MAX_LINKS = 40 };
    char target[PATH_MAX], next[PATH_MAX];

    if (!path_beside("", name, path))
        return false;
    for (int links = 0; links <= MAX_LINKS; links++) {
        ssize_t length = readlink(path, target, sizeof target - 1);
        if (length < 0)
            return true;
        target[length] = '\0';
        if (!path_beside(path, target, next))
            return false;
        memcpy(path, next, sizeof next);
    }
    errno = ELOOP;
    return false;
}

static int open_beside(const char *path)
{
    uint64_t unique;
    char name[32], folder[PATH_MAX];

    if (getrandom(&unique, sizeof unique, 0) < 0)
        return -1;
    snprintf(name, sizeof name, HIDDEN_PREFIX "%0*" PRIx64, HIDDEN_DIGITS, unique);
    if (!path_beside(path, name, hidden_path) || !path_beside(path, ".", folder))
        return -1;
    remove_hidden_on_signals();

    int fd = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (fd < 0 && errno == EOPNOTSUPP) {
        fd = open(hidden_path, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, S_IRUSR | S_IWUSR);
        is_hidden = fd >= 0;
    }
    return fd;
}

/*
 * Whether `file` is where standard output is redirected, as /dev/stdout is under `>> log`. Replacing that file would
 * lose its contents.
 */
static bool is_redirected_stdout(const struct stat *file)
{
    struct stat out;
    return S_ISREG(file->st_mode) && fstat(STDOUT_FILENO, &out) == 0 && out.st_dev == file->st_dev &&
           out.st_ino == file->st_ino;
}

static int open_for(struct output *output)
{
    bool is_dash = strcmp(output->name, "-") == 0;
    output->has_existing = !is_dash && stat(output->name, &output->existing) == 0;
    if (!is_dash && !output->has_existing && (errno != ENOENT || output->name[0] == '\0'))
        return -1;

    output->is_in_place = true;
    if (is_dash || (output->has_existing && is_redirected_stdout(&output->existing)))
        return fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    if (output->has_existing && !S_ISREG(output->existing.st_mode))
        return open(output->name, O_WRONLY | O_NOCTTY | O_CLOEXEC);

    output->is_in_place = false;
    if (output->has_existing && eaccess(output->name, W_OK) < 0)
        return -1;

    char trimmed[PATH_MAX];
    if (!path_beside("", output->name, trimmed))
        return -1;
    for (size_t length = strlen(trimmed); length > 1 && trimmed[length - 1] == '/'; length--) {
        trimmed[length - 1] = '\0';
        output->must_be_folder = true;
    }
    return follow_links(trimmed, output->path) ? open_beside(output->path) : -1;
}

int output_open(const char *name, struct output *output)
{
    *output = (struct output){.name = name};
    output->fd = open_for(output);
    if (output->fd < 0 && errno == EISDIR)
        return tool_fail("cannot write '%s': %m; a folder is never replaced or added to, so name a new path, such as "
                         "'%s%sNAME'",
                         name, name, name[strlen(name) - 1] == '/' ? "" : "/");
    return output->fd >= 0 ? TOOL_OK : tool_fail("cannot write '%s': %m", name);
}

int output_switch_to_folder(struct output *output, const char **hidden)
{
    if (output->is_in_place)
        return tool_fail("a folder is being served, and cannot be written to a device or a pipe such as '%s'; name a "
                         "path that does not exist yet",
                         output->name);
    if (output->has_existing)
        return tool_fail("a folder is being served, and the file '%s' is in its way; name a path that does not exist "
                         "yet",
                         output->name);
    output_close(output);
    output->fd = -1;
    *hidden = hidden_path;
    return TOOL_OK;
}

int output_reserve(const struct output *output, uint64_t size)
{
    if (output->must_be_folder)
        return tool_fail("a file is being served, but '%s' names a folder; leave out the last '/'", output->name);
    if (output->is_in_place || size == 0 || fallocate(output->fd, 0, 0, (off_t)size) == 0)
        return TOOL_OK;
    if (errno != ENOSPC && errno != EDQUOT && errno != EFBIG)
        return TOOL_OK;
    return tool_fail("cannot write %s to '%s': %m", tool_size_text((double)size).text, output->name);
}

int output_append(const struct output *output, const char *data, size_t size)
{
    while (size > 0) {
        ssize_t written = TEMP_FAILURE_RETRY(write(output->fd, data, size));
        if (written < 0)
            return errno;
        data += written;
        size -= (size_t)written;
    }
    return 0;
}

/* Errors are ignored: only root can change a file's owner, and some file systems have no owners or modes. */
static void set_owner_and_mode(const struct output *output, mode_t permissions)
{
    const struct stat *existing = &output->existing;
    if (output->has_existing) {
        permissions = existing->st_mode;
        /* If the group cannot be kept, do not give its permissions to another group. */
        if (fchown(output->fd, existing->st_uid, existing->st_gid) < 0 &&
            fchown(output->fd, (uid_t)-1, existing->st_gid) < 0)
            permissions &= ~(mode_t)S_IRWXG;
    } else {
        mode_t mask = umask(0);
        umask(mask);
        permissions &= ~mask;
    }
    fchmod(output->fd, permissions & ACCESSPERMS);
}

static bool link_as(int fd, const char *path)
{
    char source[32];
    snprintf(source, sizeof source, "/proc/self/fd/%d", fd);
    return linkat(AT_FDCWD, source, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

static bool put_in_place(const struct output *output)
{
    /* A network file system may report a failed write only when a descriptor is closed. */
    int copy = dup(output->fd);
    if (copy < 0 || close(copy) < 0)
        return false;

    if (!is_hidden) {
        if (link_as(output->fd, output->path))
            return true;
        /* linkat cannot replace a file. Link under the hidden name, and rename that over the existing file. */
        if (errno != EEXIST || !link_as(output->fd, hidden_path))
            return false;
    }
    is_hidden = rename(hidden_path, output->path) < 0;
    return !is_hidden;
}

int output_commit(const struct output *output, mode_t permissions)
{
    if (output->is_in_place)
        return TOOL_OK;
    set_owner_and_mode(output, permissions);
    return put_in_place(output) ? TOOL_OK : tool_fail("cannot write '%s': %m", output->name);
}

void output_close(const struct output *output)
{
    if (output->fd >= 0)
        close(output->fd);
    if (is_hidden)
        unlink(hidden_path);
    is_hidden = false;
}
