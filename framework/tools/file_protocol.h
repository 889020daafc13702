/*
 * The messages between `mcax serve` and `mcax fetch`. The file's contents are not among them: the server registers the
 * file as a read-only region, and the fetch reads it with gets. The fetch asks for the file's state before its first
 * get and after its last, and so learns whether the file changed in between.
 */
#ifndef MCAX_FILE_PROTOCOL_H
#define MCAX_FILE_PROTOCOL_H

#include <stdint.h>

enum transfer_tag {
    TAG_ASK_STATE = 0x6d636178, /* to the server, empty */
    TAG_STATE,                  /* to the fetch: struct file_state */
    TAG_RANGE_READ,             /* to the server: a struct file_range that it may drop from its resident set */
    TAG_FINISHED,               /* to the server, empty: the copy is in place */
    TAG_ASK_AGAIN /* like TAG_ASK_STATE, from a fetch that has lost its connection and will copy no more */
};

struct file_state {
    uint64_t size; /* of the file; the region is 1 byte long for an empty file */
    uint32_t permissions;
    uint32_t changed; /* nonzero if the file has changed since it was opened, so that the copy is invalid */
};

struct file_range {
    uint64_t offset, size;
};

#endif
