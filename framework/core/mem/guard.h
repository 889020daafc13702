/*
 * Guarded access to host memory that may fault. The library installs no signal handler, so it has the kernel touch such
 * memory, and gets EFAULT where a load or a store would raise SIGSEGV or SIGBUS. Each function costs a system call.
 *
 * Two things are guarded. One is a region's range that is not ordinary memory; see host_kind.h. The other is both sides
 * of an operation that starts over in packets because the btl's zero-copy transfer has faulted; see `op->is_guarded`.
 */
#ifndef CORE_MEM_GUARD_H
#define CORE_MEM_GUARD_H

#include "core/peer/peer.h"
#include "core/util/span_cursor.h"

/* Why memory cannot be accessed. It travels in PACKET_ACK. */
enum fault {
    FAULT_NONE,
    FAULT_UNMAPPED,
    FAULT_UNREADABLE,
    FAULT_READ_ONLY,
    FAULT_IN_FILE, /* the page is past the end of its file, or the disk has no room for it */
    FAULT_UNKNOWN, /* before Linux 5.14, the kernel does not tell the last three apart */
    FAULTS
};

/* The message, for MCAX_SYSTEM, of a fault in the peer's region, or else in the caller's own buffer. */
const char *fault_error(enum fault fault, bool is_local);

/* Whether the byte can be read, or written. It faults the page in, and changes nothing. */
bool guard_can_touch(void *address, bool is_write);
/* The same with the cause, for a word that is then accessed atomically. */
enum fault guard_check_word(void *address, bool is_write);
/*
 * Faults the blocks' pages in, and returns whether all of them can be read. That may take a disk's time, so call it
 * without the lock.
 */
bool guard_populate(const struct iovec *blocks, size_t count);
/* The cause of an EFAULT that a system call has met in these blocks, after it had copied `copied` bytes of them. */
enum fault guard_find_fault(const struct iovec *blocks, size_t count, size_t copied, bool is_write)
    __attribute__((cold));

/* Like region_store. Any of the bytes may have been written before a fault. */
enum fault guard_store(void *target, const void *data, size_t size);
/* Like cursor_gather and cursor_scatter. The spans must have `size` bytes left, and the cursor passes them all. */
enum fault guard_gather(struct cursor *cursor, struct side from, char *to, size_t size);
enum fault guard_scatter(struct cursor *cursor, struct side to, const char *from, size_t size);

/* For the `detail` of the operation's requests. */
static inline uint16_t guard_flag(const struct op *op)
{
    return op->is_guarded ? WANTS_GUARD : 0;
}

#define UNPINNABLE_REASON \
    "the kernel lets no other process reach that memory, as with memfd_secret or a device's memory"

/* Bytes on which the btl's transfer had faulted have moved in packets. A context warns of that once. */
void guard_log_fallback(struct peer *peer);

#endif
