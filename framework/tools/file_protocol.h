/*
 * The messages between `mcax serve` and `mcax fetch`.
 *
 * A single file is registered as a read-only region, which the fetch reads with gets. The fetch asks for the file's
 * state before its first get and after its last, and so learns whether the file changed in between.
 *
 * A folder's region holds the entries of its listing (listing.h), then the listing's text, and then each mapped file in
 * the order of the entries. The other files are too small or too many to be worth a mapping each. The fetch asks for
 * those in runs, and the server reads each run into one message.
 */
#ifndef MCAX_FILE_PROTOCOL_H
#define MCAX_FILE_PROTOCOL_H

#include <stdint.h>

enum transfer_tag {
    TAG_ASK_STATE = 0x6d636178, /* to the server, empty */
    TAG_STATE,                  /* to the fetch: struct file_state */
    TAG_RANGE_READ,             /* to the server: a struct file_range that it may drop from its resident set */
    TAG_FINISHED,               /* to the server, empty: the copy is in place */
    TAG_ASK_AGAIN, /* like TAG_ASK_STATE, from a fetch that has lost its connection and will copy no more */
    TAG_ASK_RUN,   /* to the server: struct run_request */
    TAG_RUN        /* plus the request's `copier`, to the fetch: the bytes, or none if they could not be read */
};

enum {
    MAX_RUN_SIZE = 1 << 20,
    MAX_COPIERS = 8 /* the threads of one fetch, each of which has one request outstanding at most */
};

/* Until its output is complete, a fetch may keep it under this prefix and that many hexadecimal digits. */
#define HIDDEN_PREFIX ".mcax-"
enum { HIDDEN_DIGITS = 16 };

struct file_state {
    uint64_t size; /* of a single file; the region is 1 byte long for an empty one */
    uint32_t permissions;
    uint32_t changed; /* nonzero if a file has changed, so that the copy is invalid. In a folder, its entry's index */
    uint32_t entry_count, text_size; /* of a folder's listing, and 0 for a single file */
};

struct file_range {
    uint64_t offset, size;
};

/* Asks for `size` bytes, from `offset` in the file `entry` on, and on through the entries of ENTRY_FILE that follow. */
struct run_request {
    uint64_t offset, size;
    uint32_t entry, copier;
};

#endif
