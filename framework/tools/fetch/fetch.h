/* The parts of `mcax fetch`. A function that returns an int gives an exit status, having reported any failure. */
#ifndef MCAX_FETCH_H
#define MCAX_FETCH_H

#include "../file_protocol.h"

#include <limits.h>
#include <mcax.h>
#include <stdbool.h>
#include <sys/stat.h>

/* ---- output.c: the output file, which appears complete or not at all. A process may open only one. ---- */

struct output {
    const char *name; /* as the user gave it */
    int fd;
    bool is_in_place;    /* a device, a pipe or standard output: written in place */
    char path[PATH_MAX]; /* `name`, with symbolic links resolved */
    bool has_existing;   /* `name` existed at output_open, and `existing` describes it */
    struct stat existing;
};

int output_open(const char *name, struct output *output);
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

/* ---- copy.c ---- */

/* At most one of the two is set. */
struct copy_failure {
    int write_errno;
    char transfer_error[512];
};

/* How many bytes copy_region has in flight at most, and so the size of its `gpu_buffer`. */
enum { COPY_WINDOW = 2 << 20 };

/*
 * Appends the region's first `size` bytes to `output`, through `gpu_buffer` unless that is NULL. On failure it fills
 * `failure` and returns false. It prints nothing, since the caller may find a more exact cause.
 */
bool copy_region(mcax_t *mcax, mcax_remote_t *remote, uint64_t size, char *gpu_buffer, const struct output *output,
                 struct copy_failure *failure);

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
