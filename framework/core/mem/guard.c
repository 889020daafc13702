/* Having the kernel copy and touch this process's own memory, and finding out why it could not. */
#include "core/mem/guard.h"

#include "core/mem/mem.h"
#include "core/util/memcheck.h"
#include "core/util/word.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* ---- Errors ---- */

#define FILE_CAUSE "its file has shrunk to a smaller size, or the file's disk is full"
#define FILE_REMEDY "reserve the file's space with fallocate, and not truncate it while it is in use"
#define ERRORS_IN(place, who)                                                                                      \
    {                                                                                                              \
        [FAULT_UNMAPPED] = "part of " place " is not mapped; " who " must keep it mapped while it is in use",      \
        [FAULT_UNREADABLE] = "part of " place " cannot be read; " who " must map it with PROT_READ",               \
        [FAULT_READ_ONLY] = "part of " place " is read-only or inaccessible; " who " must map it with PROT_WRITE", \
        [FAULT_IN_FILE] = "part of " place " is missing, because " FILE_CAUSE "; " who " must " FILE_REMEDY,       \
        [FAULT_UNKNOWN] = "part of " place " is read-only or inaccessible, or " FILE_CAUSE "; " who                \
                          " must map it with the rights that are used, " FILE_REMEDY,                              \
    }

const char *fault_error(enum fault fault, bool is_local)
{
    static const char *const errors[2][FAULTS] = {ERRORS_IN("the region's memory", "its owner"),
                                                  ERRORS_IN("the local buffer", "the caller")};
    return errors[is_local][fault];
}

void guard_log_fallback(struct peer *peer)
{
    if (!mem_of(peer->mcax)->has_warned_of_fallback)
        mcax_log(peer->mcax->instance, MCAX_LOG_WARNING,
                 "%s: some of this peer's memory is copied through packets, which is slower, because " UNPINNABLE_REASON
                 "; for a direct transfer, use ordinary memory or mcax_alloc",
                 peer_name(peer).text);
    mem_of(peer->mcax)->has_warned_of_fallback = true;
}

/* ---- Touching ---- */

static char *page_of(const void *address)
{
    return (char *)((uintptr_t)address & -(uintptr_t)getpagesize());
}

/*
 * Futex calls are the one way that every kernel has to access a word of any kind of memory. One compares the word, and
 * the other atomically ORs it with 0. Both are told to wake nobody.
 */
bool guard_can_touch(void *address, bool is_write)
{
    uint32_t unused = 0, *word = (uint32_t *)((uintptr_t)address & -sizeof *word);
    const long result = is_write ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0L, 0L, word,
                                           (long)FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0x5a5))
                                 : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0L, 0L, &unused, 0L);
    return result >= 0 || errno != EFAULT;
}

static int populate(void *base, size_t size, bool is_write)
{
    char *start = page_of(base);
    const int advice = is_write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    return madvise(start, (size_t)((char *)base - start) + size, advice) == 0 ? 0 : errno;
}

/* EINVAL means that the mapping lacks the right, or else that the kernel lacks the advice, as an empty range shows. */
static __attribute__((cold)) enum fault find_cause(void *address, bool is_write)
{
    if (msync(page_of(address), 1, MS_ASYNC) != 0 && errno == ENOMEM)
        return FAULT_UNMAPPED;
    const int error = populate(address, 1, is_write);
    if (error == EINVAL && populate(NULL, 0, is_write) == 0)
        return is_write ? FAULT_READ_ONLY : FAULT_UNREADABLE;
    return error == EFAULT || error == 0 ? FAULT_IN_FILE : FAULT_UNKNOWN;
}

enum fault guard_check_word(void *address, bool is_write)
{
    return guard_can_touch(address, is_write) ? FAULT_NONE : find_cause(address, is_write);
}

/* ---- Copying ---- */

/*
 * Tests each page, and then copies it, unless `plain` is NULL. A page that goes missing between the two still raises a
 * signal.
 */
static enum fault copy_by_pages(char *guarded, char *plain, size_t size, bool is_write)
{
    for (size_t at = 0, part; at < size; at += part) {
        part = smaller(size - at, (size_t)(page_of(guarded + at) + getpagesize() - (guarded + at)));
        const enum fault fault = guard_check_word(guarded + at, is_write);
        if (fault != FAULT_NONE)
            return fault;
        if (plain && is_write)
            region_store(guarded + at, plain + at, part);
        else if (plain)
            region_load(plain + at, guarded + at, part);
    }
    return FAULT_NONE;
}

/* EINVAL may mean only that the advice does not suit this kernel or this kind of memory. */
bool guard_populate(const struct iovec *blocks, size_t count)
{
    for (const struct iovec *block = blocks; block < blocks + count; block++) {
        const int error = populate(block->iov_base, block->iov_len, false);
        if (error != 0 && (error != EINVAL || copy_by_pages(block->iov_base, NULL, block->iov_len, false)))
            return false;
    }
    return true;
}

/* If every page is there now, a file has shrunk and grown again. */
enum fault guard_find_fault(const struct iovec *blocks, size_t count, size_t copied, bool is_write)
{
    for (const struct iovec *block = blocks; block < blocks + count; block++) {
        const size_t skipped = smaller(copied, block->iov_len);
        const enum fault fault =
            copy_by_pages((char *)block->iov_base + skipped, NULL, block->iov_len - skipped, is_write);
        if (fault != FAULT_NONE)
            return fault;
        copied -= skipped;
    }
    return FAULT_IN_FILE;
}

enum { BLOCKS_AT_ONCE = 128 };

/*
 * Copies between the blocks and `size` bytes at `plain`. The kernel must pin the remote side of process_vm_readv, but
 * reaches the local side as the process itself would. So the guarded memory is the local side, and may be of any kind.
 * Where a seccomp filter forbids that call, the blocks are copied page by page.
 */
static enum fault copy_blocks(const struct iovec *blocks, size_t count, char *plain, size_t size, bool is_write)
{
    const struct iovec whole = {plain, size};
    const ssize_t copied = (is_write ? process_vm_readv : process_vm_writev)(getpid(), blocks, count, &whole, 1, 0);
    if (unlikely(is_under_valgrind) && !is_write && copied > 0)
        memcheck_define(plain, (size_t)copied); /* memcheck takes the remote side for another process's memory */
    if (copied == (ssize_t)size)
        return FAULT_NONE;
    if (copied >= 0 || errno == EFAULT)
        return guard_find_fault(blocks, count, copied > 0 ? (size_t)copied : 0, is_write);
    enum fault fault = FAULT_NONE;
    for (size_t i = 0; i < count && fault == FAULT_NONE; plain += blocks[i++].iov_len)
        fault = copy_by_pages(blocks[i].iov_base, plain, blocks[i].iov_len, is_write);
    return fault;
}

/* Such a block must be loaded or stored atomically, which the kernel's copy does not promise. */
static bool is_word(struct iovec block)
{
    return (block.iov_len == 4 || block.iov_len == 8) && (uintptr_t)block.iov_base % block.iov_len == 0;
}

/* `*tested` is the page of the previous word, so that a list of words costs a system call only for each page. */
static enum fault copy_word(struct iovec word, char *plain, const char **tested, bool is_write)
{
    const char *page = page_of(word.iov_base);
    const enum fault fault = page && page == *tested ? FAULT_NONE : guard_check_word(word.iov_base, is_write);
    *tested = page;
    if (fault == FAULT_NONE && is_write)
        region_store(word.iov_base, plain, word.iov_len);
    else if (fault == FAULT_NONE)
        region_load(plain, word.iov_base, word.iov_len);
    return fault;
}

static enum fault copy_spans(struct cursor *cursor, struct side side, char *plain, size_t size, bool is_write)
{
    enum fault fault = FAULT_NONE;
    const char *tested = NULL;
    while (size > 0 && fault == FAULT_NONE) {
        struct iovec blocks[BLOCKS_AT_ONCE];
        size_t count = 0, bytes = 0;
        do {
            blocks[count] = (struct iovec){cursor_address(cursor, side), smaller(cursor_left_in_span(cursor), size)};
            if (count > 0 && is_word(blocks[count]))
                break;
            cursor_step(cursor, blocks[count].iov_len);
            bytes += blocks[count].iov_len;
            size -= blocks[count++].iov_len;
        } while (size > 0 && count < BLOCKS_AT_ONCE && !is_word(*blocks));
        fault = is_word(*blocks) ? copy_word(*blocks, plain, &tested, is_write)
                                 : copy_blocks(blocks, count, plain, bytes, is_write);
        plain += bytes;
    }
    cursor_skip(cursor, size);
    return fault;
}

enum fault guard_gather(struct cursor *cursor, struct side from, char *to, size_t size)
{
    return copy_spans(cursor, from, to, size, false);
}

enum fault guard_scatter(struct cursor *cursor, struct side to, const char *from, size_t size)
{
    return copy_spans(cursor, to, (char *)from, size, true);
}

enum fault guard_store(void *target, const void *data, size_t size)
{
    const mcax_span_t span = {.size = size};
    return guard_scatter(&(struct cursor){&span, &span + 1, 0}, (struct side){.base = target}, data, size);
}
