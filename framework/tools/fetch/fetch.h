/* The parts of `mcax fetch`. A function that returns an int gives an exit status, having reported any failure. */
#ifndef MCAX_FETCH_H
#define MCAX_FETCH_H

#include "../file_protocol.h"
#include "../listing.h"

#include <limits.h>
#include <mcax.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/types.h>

/* ---- output.c: the output file, which appears complete or not at all. A process may open only one. ---- */

struct output {
    const char *name; /* as the user gave it */
    int fd;
    bool is_in_place;    /* a device, a pipe or standard output: written in place */
    char path[PATH_MAX]; /* `name`, with symbolic links resolved */
    bool has_existing;   /* `name` existed at output_open, and `existing` describes it */
    struct stat existing;
    bool must_be_folder; /* `name` ends with a slash */
};

int output_open(const char *name, struct output *output);
/*
 * Gives up the file, because a folder is being served. It fails if something exists at the output's path. Otherwise it
 * gives a hidden path beside that, at which nothing exists.
 */
int output_switch_to_folder(struct output *output, const char **hidden);
/* Preallocates `size` bytes where the file system can, so that a full disk is reported before the copy starts. */
int output_reserve(const struct output *output, uint64_t size);
/* Returns 0 or an errno, and reports nothing. */
int output_append(const struct output *output, const char *data, size_t size);
/*
 * Links the finished file into place. A new file gets `permissions`, less the umask; one that replaces an existing file
 * takes that file's owner and mode.
 */
int output_commit(const struct output *output, mode_t permissions);
/* Closes the file, and removes it unless it was committed. */
void output_close(const struct output *output);

/* ---- tree.c: the output folder, which appears complete or not at all. A process may make only one. ---- */

struct tree {
    const struct listing *listing; /* which listing_check has accepted */
    const struct output *output;
    const char *hidden_path; /* where the tree is built */
    int fd;
    bool is_hidden; /* the tree exists at `hidden_path` */
    pid_t janitor;
    int janitor_pipe;
};

/* A file that is written in several chunks, by any thread. tree_begin creates these, and tree_create_file the rest. */
static inline bool entry_is_large(const struct listing_entry *entry)
{
    return entry->size > MAX_RUN_SIZE;
}

/*
 * Makes every folder and every large file. It clears the process's umask, so that each entry is created with its own
 * permissions and needs no further system call. The caller calls tree_close whatever the result.
 */
int tree_begin(const struct listing *listing, struct output *output, struct tree *tree);
/* Any thread may call these two. Each returns 0 or an errno, and reports nothing. */
int tree_create_file(const struct tree *tree, uint32_t entry, const char *data);
int tree_write_chunk(const struct tree *tree, uint32_t entry, uint64_t offset, const char *data, size_t size);
int tree_report_failure(const struct tree *tree, uint32_t entry, int error);
/* Makes the links, sets the last permissions, and renames the tree into place. */
int tree_commit(struct tree *tree);
/* Removes the tree unless it was committed. If the process was interrupted meanwhile, it now dies by that signal. */
void tree_close(struct tree *tree);
/* Whether a fatal signal has come since tree_begin. The caller should then get to tree_close soon, and print nothing.
 */
bool tree_is_interrupted(void);

/* How long a wait may last before it looks at tree_is_interrupted. */
enum { INTERRUPT_CHECK_MS = 50 };

/* ---- copy.c: the contents of a single file ---- */

/* At most one of `write_errno` and `transfer_error` is set. */
struct copy_failure {
    int write_errno;
    uint32_t entry; /* the file of a folder that could not be written */
    char transfer_error[512];
};

/* How many bytes copy_region has in flight at most, and the size of a `gpu_buffer`, which copy_folder needs more of. */
enum { COPY_WINDOW = 2 << 20, GPU_BUFFER_SIZE = MAX_COPIERS * MAX_RUN_SIZE };
/* After each so many bytes of a mapped file, the fetch sends TAG_RANGE_READ. */
enum { RELEASE_SIZE = 16 << 20 };

/*
 * Appends the region's first `size` bytes to `output`, through `gpu_buffer` unless that is NULL. On failure it fills
 * `failure` and returns false. It prints nothing, since the caller may find a more exact cause.
 */
bool copy_region(mcax_t *mcax, mcax_remote_t *remote, uint64_t size, char *gpu_buffer, const struct output *output,
                 struct copy_failure *failure);

/* ---- copy_folder.c: the contents of a folder's files ---- */

struct folder_copy;

/*
 * As copy_region, for every file of the tree. After a failure or an interrupt it does not wait for the server, and may
 * leave operations unfinished. Their buffers are in *result, which the caller frees once the context is closed.
 */
bool copy_folder(mcax_t *mcax, mcax_remote_t *remote, char *gpu_buffer, const struct tree *tree,
                 struct folder_copy **result, struct copy_failure *failure);
void folder_copy_free(struct folder_copy *copy);

/* ---- progress.c: a bar on stderr, if that is a terminal ---- */

struct progress {
    bool is_shown;
    uint64_t total;
    double began, last_drawn;
};

void progress_begin(struct progress *progress, uint64_t total);
void progress_update(struct progress *progress, uint64_t done);
/* Erases the bar. */
void progress_end(const struct progress *progress);

#endif
