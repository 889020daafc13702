/*
 * What `mcax serve` and `mcax fetch` say to each other. The bytes need no message: the key is that of a
 * read-only region which holds the file. A fetch asks for the file's state before its first get and after
 * its last, and the server answers each time.
 */
#ifndef MCAX_FILE_PROTOCOL_H
#define MCAX_FILE_PROTOCOL_H

#include <stdint.h>

enum transfer_tag {
    TAG_ASK_STATE = 0x6d636178, /* to the server, empty */
    TAG_STATE,                  /* to the fetch: struct file_state */
    TAG_RANGE_READ,             /* to the server: struct file_range, which it need not keep in memory */
    TAG_FINISHED                /* to the server, empty: the copy is in place */
};

struct file_state {
    uint64_t size; /* not the region's, which is never empty */
    uint32_t permissions;
    uint32_t changed; /* since the key was printed, so that what was read cannot be trusted */
};

struct file_range {
    uint64_t offset, size;
};

#endif
