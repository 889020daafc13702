/* What two smcuda modules share: memory, blobs and tickets. */
#ifndef SMCUDA_LAYOUT_H
#define SMCUDA_LAYOUT_H

#include <mcax/btl.h>
#include <stdatomic.h>

enum { LAYOUT_VERSION = 1 };

/* Processors fetch cache lines in pairs, so what different sides write lies this far apart. */
enum { LINE = 64, APART = 2 * LINE, MAX_PAGE_SIZE = 64 << 10 };

/* ---- One for each module, mapped by all its peers ---- */

enum { BELL_GROUPS = 64, GROUP_WORDS = 8, MAX_ENDPOINTS = BELL_GROUPS * GROUP_WORDS * 64 };
enum { WAKE_LEVEL_BITS = 2, WAKE_LEVEL_MASK = (1 << WAKE_LEVEL_BITS) - 1 };

struct doorbell {
    _Alignas(APART) _Atomic uint64_t groups; /* a bit for each group of `words` that may have one set */
    _Atomic uint64_t armed;                  /* 0, or a count of armings above a mcax_btl_wake_t */
    _Alignas(APART) atomic_bool is_polling;
    _Alignas(APART) _Atomic uint64_t words[BELL_GROUPS * GROUP_WORDS]; /* a bit for each endpoint that wants a visit */
};

/* ---- One for each direction of each pair, made by the side that receives ---- */

enum { SLOTS = 256, SLOTS_OFFSET = 512, INLINE_SIZE = 32, MAX_BULK_SIZE = 4 << 20, MAX_PIECE_SIZE = 64 << 10 };

struct slot {
    _Alignas(LINE) _Atomic uint32_t sequence; /* written last */
    uint32_t size;
    mcax_btl_header_t header;
    union {
        char bytes[INLINE_SIZE];
        uint32_t bulk_offset;
    };
};

/* A place in a list of spans. A chunk lies between two, and touches at most CHUNK_SPANS spans. */
struct mark {
    uint64_t index, offset;
};

enum { CHUNK_SPANS = 256 };

/*
 * The sender's transfer, of which the receiver may take chunks. The addresses are the sender's, but for `memory`. They
 * hold from a successful claim until that is counted in `helped`.
 */
struct job {
    _Atomic uint64_t claim; /* the count of chunks above the next one's index; 0 when there is no job */
    _Atomic uint32_t helped;
    _Atomic uint32_t failed; /* 0, or 1 plus the index of a chunk that the receiver could not move */
    uint64_t marks, spans, base, memory;
    bool is_put;
};

struct mailbox {
    _Alignas(APART) atomic_bool is_hot; /* the receiver polls these slots, so the doorbell is not needed */
    atomic_bool can_cma;                /* the receiver can reach the sender's memory */
    _Alignas(APART) _Atomic uint32_t consumed;
    _Alignas(APART) atomic_bool wants_room; /* the sender sleeps until `consumed` moves */
    _Alignas(APART) struct job job;
    _Alignas(APART) struct slot slots[SLOTS];
    char padding[MAX_PAGE_SIZE - SLOTS_OFFSET - SLOTS * LINE]; /* not _Alignas, which mmap would not honour */
    char bulk[MAX_BULK_SIZE];                                  /* resident only as far as the sender uses it */
};

/* ---- Blobs ---- */

enum blob_type {
    BLOB_DOORBELL = 1, /* with its file */
    BLOB_WAKER,        /* with an eventfd */
    BLOB_MAILBOX,      /* with its file; the last of the three that connect */
    BLOB_SEGMENT,      /* with its file */
    BLOB_FORGET,
};

struct blob {
    uint32_t version, type;
    union {
        struct {
            uint64_t cookie, cookie_address; /* to read back, as a test of CMA */
            uint32_t index;                  /* of our bit in its doorbell */
            bool has_barrier, allows_cma;
        } mailbox;
        struct {
            uint64_t id, offset, size;
        } segment;
    };
};

struct ticket {
    uint64_t address;
    uint64_t segment, offset; /* `segment` is 0 for memory that cannot be mapped */
};

/* Its size tells it from the other. */
struct gpu_ticket {
    uint64_t address;
    uint64_t base, size, id; /* of the allocation */
    mcax_gpu_uuid_t device;
    mcax_gpu_handle_t handle;
    uint64_t allows_same_gpu;
};

_Static_assert(sizeof(struct slot) == LINE && offsetof(struct mailbox, slots) == SLOTS_OFFSET &&
                   offsetof(struct mailbox, bulk) == MAX_PAGE_SIZE && sizeof(struct blob) == 32 &&
                   sizeof(struct ticket) == 24 && sizeof(struct gpu_ticket) == 120 && sizeof(struct doorbell) == 4352,
               "a change here needs a new LAYOUT_VERSION");

#endif
