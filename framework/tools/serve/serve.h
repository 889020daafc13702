/* The parts of `mcax serve`. */
#ifndef MCAX_SERVE_H
#define MCAX_SERVE_H

#include "../file_protocol.h"
#include "../listing.h"

#include <mcax.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/types.h>

/* What to do with a symbolic link that leads out of the served folder. */
enum outside_links { OUTSIDE_REFUSE, OUTSIDE_FOLLOW, OUTSIDE_SKIP };

/* What tells a file from another, and from its own later versions. The size is in its entry. */
struct identity {
    dev_t device;
    ino_t inode;
    struct timespec modified;
};

/* ---- source.c: the served file or folder, and its mappings. A process may open only one. ---- */

/* Far fewer than the kernel's limit on mappings. A folder's further large files are read in runs, like small ones. */
enum { MAX_PARTS = 4096 };

/* One range of the region. */
struct part {
    char *memory;
    size_t size;
    uint64_t offset; /* in the region */
    uint32_t entry;  /* the file of a folder that is mapped here */
};

struct source {
    const char *name;
    int fd;
    struct stat opened; /* as it was at source_open */

    /* These are empty for a single file. Both arrays have the same indexes. */
    struct listing listing;
    struct identity *identities;

    struct part *parts; /* a folder's first two are its listing, and the rest are mappings */
    size_t part_count, first_mapping;
    uint64_t region_size;
    uint32_t changed; /* as in struct file_state; it never returns to 0 */
};

/* Returns an exit status, having reported any failure. The caller calls source_close in either case. */
int source_open(const char *name, enum outside_links outside_links, struct source *source);
void source_close(struct source *source);
/*
 * Whether a mapped file's size or modification time has changed since source_open, or one of its pages could not be
 * read, or source_read_run has failed.
 */
bool source_has_changed(struct source *source);
/* Reports which file has changed, and returns TOOL_FAILED. */
int source_report_change(const struct source *source);
/* Drops the range from this process's resident set. Its pages are faulted in again if another fetch reads them. */
void source_release(const struct source *source, struct file_range range);
/* Returns false if the folder has no such run, or if one of its files has changed or cannot be read. */
bool source_read_run(struct source *source, struct run_request request, char *buffer);

/* ---- scan.c ---- */

/* Fills in the listing and the identities of the open folder. Returns an exit status, having reported any failure. */
int scan_folder(struct source *source, enum outside_links outside_links);

/* ---- links.c: where a symbolic link leads ---- */

enum link_end { LINK_DANGLES, LINK_INSIDE, LINK_TO_BLOB, LINK_OUTSIDE };

/*
 * Resolves the link at `path` in the folder whose canonical path is `top`. For LINK_INSIDE, `target` becomes a relative
 * target that leads to the same place and that link_stays_inside accepts. LINK_TO_BLOB means that `top` is in a
 * snapshot of a Hugging Face cache, and the link leads to that cache's store of file contents. LINK_DANGLES sets errno.
 */
enum link_end resolve_link(const char *top, const char *path, char target[PATH_MAX]);

/* ---- runs.c: the answers to TAG_ASK_RUN ---- */

/* A list of buffers, each of which is reused once its send has completed. */
struct run_buffer;

/* Reads the run and starts to send it. It disconnects a peer that it cannot answer, which would else wait for ever. */
void runs_answer(struct run_buffer **buffers, mcax_t *mcax, mcax_peer_t peer, struct source *source,
                 struct run_request request);
/* Call it after the context is closed, since unfinished sends read the buffers. */
void runs_free(struct run_buffer *buffers);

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
