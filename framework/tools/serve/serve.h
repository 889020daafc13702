/* The parts of `mcax serve`. */
#ifndef MCAX_SERVE_H
#define MCAX_SERVE_H

#include "../file_protocol.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>

/* ---- source.c: the served file, mapped into memory. A process may open only one. ---- */

struct source {
    const char *name;
    int fd;
    struct stat opened; /* as it was at source_open */
    char *memory;
    size_t memory_size; /* at least 1, even for an empty file */
};

/* Returns an exit status, having reported any failure. */
int source_open(const char *name, struct source *source);
void source_close(struct source *source);
/* Whether the file's size or modification time has changed since source_open, or a page could not be read. */
bool source_has_changed(const struct source *source);
/* Drops the range from this process's resident set. Its pages are faulted in again if another fetch reads them. */
void source_release(const struct source *source, struct file_range range);

/* ---- reader.c: the program that reads the key from our standard output ---- */

/*
 * The server should keep waiting only while a fetch can still come. In a pipeline, it judges that by whether the reader
 * still has the pipe open.
 */
struct reader {
    bool is_piped;
    bool may_be_a_fetch; /* the reader still had the pipe open when a fetch began, so it may have been that fetch */
    size_t bytes_sent;
    double idle_since, last_probe;
};

/* Prints the key. Returns an exit status, having reported any failure. */
int reader_write_key(struct reader *reader, const char *key);
/* Whether the reader has closed the pipe without reading any of the key. */
bool reader_left_key_unread(const struct reader *reader);
void reader_on_fetch_begin(struct reader *reader);
void reader_on_fetch_end(struct reader *reader);
/*
 * Whether the reader has closed the pipe and no fetch is to be expected any more. Call it regularly while no fetch is
 * running, since it also probes the pipe.
 */
bool reader_has_given_up(struct reader *reader);

#endif
