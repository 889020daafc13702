/* The parts of `mcax serve`. */
#ifndef MCAX_SERVE_H
#define MCAX_SERVE_H

#include "../file_protocol.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>

/* ---- source.c: the file, as memory. A process has one. ---- */

struct source {
    const char *name;
    int fd;
    struct stat opened;
    char *memory;
    size_t memory_size; /* at least 1 */
};

/* Returns an exit status, having reported any failure. */
int source_open(const char *name, struct source *source);
void source_close(struct source *source);
bool source_has_changed(const struct source *source);
/* Keeps the server small: the range leaves its resident set, and comes back if it is read again. */
void source_release(const struct source *source, struct file_range range);

/* ---- reader.c: whoever reads the key from standard output ---- */

/* A server waits for ever only while a fetch may yet come. In a pipeline, its reader's fate tells. */
struct reader {
    bool is_piped;
    bool may_be_a_fetch; /* it was still there when a fetch began */
    size_t bytes_sent;
    double idle_since, last_nudge;
};

/* Prints the key. Returns an exit status, having reported any failure. */
int reader_give_key(struct reader *reader, const char *key);
bool reader_left_key_unread(const struct reader *reader);
void reader_note_fetch_began(struct reader *reader);
void reader_note_fetch_ended(struct reader *reader);
/* Call it often while no fetch is running. */
bool reader_has_given_up(struct reader *reader);

#endif
