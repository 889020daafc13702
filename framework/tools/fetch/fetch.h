/* The parts of `mcax fetch`. A function that returns an int gives an exit status, having reported any failure. */
#ifndef MCAX_FETCH_H
#define MCAX_FETCH_H

#include "../file_protocol.h"

#include <limits.h>
#include <mcax.h>
#include <stdbool.h>
#include <sys/stat.h>

/* ---- output.c: a file that appears whole or not at all. A process has one. ---- */

struct output {
    const char *name; /* as the user gave it */
    int fd;
    bool is_stream;      /* a device, a pipe or standard output: written in place */
    char path[PATH_MAX]; /* `name`, past any symbolic links */
    bool has_older;
    struct stat older;
};

int output_open(const char *name, struct output *output);
/* Finds a full disk before any byte moves, where the file system can tell. */
int output_reserve(const struct output *output, uint64_t size);
/* Returns 0 or an errno, and reports nothing. */
int output_append(const struct output *output, const char *data, size_t size);
/* Gives the file its name. A new file gets `permissions`, less the umask; a replaced one keeps its own. */
int output_commit(const struct output *output, mode_t permissions);
/* Discards what was not committed. */
void output_close(const struct output *output);

/* ---- copy.c ---- */

/* At most one of the two is set. */
struct copy_failure {
    int write_errno;
    char transfer_error[512];
};

enum { COPY_WINDOW = 2 << 20 };

/*
 * Appends the region's first `size` bytes to `output`, by way of `on_gpu` unless that is NULL. It reports nothing: the
 * caller may know a better cause.
 */
bool copy_region(mcax_t *mcax, mcax_remote_t *remote, uint64_t size, char *on_gpu, const struct output *output,
                 struct copy_failure *failure);

/* ---- progress.c: a bar on stderr, if that is a terminal ---- */

struct progress {
    bool is_shown;
    uint64_t total;
    double began, drawn;
};

void progress_begin(struct progress *progress, uint64_t total);
void progress_update(struct progress *progress, uint64_t done);
/* Erases the bar. */
void progress_end(const struct progress *progress);

#endif
