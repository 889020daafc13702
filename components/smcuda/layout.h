/* Everything that two smcuda modules exchange: the structs in shared memory, the blobs and the packed rkeys. */
#ifndef SMCUDA_LAYOUT_H
#define SMCUDA_LAYOUT_H

#include <mcax/btl.h>
#include <stdatomic.h>

enum { LAYOUT_VERSION = 3 };

/*
 * Processors prefetch cache lines in pairs. Fields that different processes write are therefore a pair of lines apart,
 * to avoid false sharing.
 */
enum { CACHE_LINE = 64, LINE_PAIR = 2 * CACHE_LINE, MAX_PAGE_SIZE = 64 << 10 };

/* ---- The doorbell: one for each module, mapped by all its peers. See doorbell.c ---- */

enum { DOORBELL_GROUPS = 64, GROUP_WORDS = 8, MAX_ENDPOINTS = DOORBELL_GROUPS * GROUP_WORDS * 64 };
enum { WAKE_LEVEL_BITS = 2, WAKE_LEVEL_MASK = (1 << WAKE_LEVEL_BITS) - 1 };

struct doorbell {
    /* A summary, with a bit for each GROUP_WORDS of `words` in which a bit may be set. */
    _Alignas(LINE_PAIR) _Atomic uint64_t groups;
    /*
     * 0 while the module is not armed. Otherwise the low WAKE_LEVEL_BITS are a mcax_btl_wake_t, and the bits above them
     * count the armings, so that a sender that is late to disarm cannot clear a newer arming.
     */
    _Atomic uint64_t armed;
    _Alignas(LINE_PAIR) atomic_bool is_polling; /* an application thread is spinning on `progress` */
    atomic_bool is_waiting;                     /* one is blocked in mcax, with a core to itself */
    /* A bit for each endpoint, which its peer sets when there is a packet, a job or room to send. */
    _Alignas(LINE_PAIR) _Atomic uint64_t words[DOORBELL_GROUPS * GROUP_WORDS];
};

/* ---- The mailbox: one for each direction of each pair, created by the side that receives ---- */

enum { SLOTS = 256, SLOTS_OFFSET = 512, INLINE_SIZE = 32, MAX_BULK_SIZE = 4 << 20, MAX_PIECE_SIZE = 64 << 10 };

/* One packet in the ring. Data of up to INLINE_SIZE bytes is in the slot, and longer data in the bulk buffer. */
struct slot {
    _Alignas(CACHE_LINE) _Atomic uint32_t sequence; /* the packet's number; stored last, with release order */
    uint32_t size;
    mcax_btl_header_t header;
    union {
        char bytes[INLINE_SIZE];
        uint32_t bulk_offset;
    };
};

/* A position in a transfer: a span's index and an offset into it. A chunk is the part between two positions. */
struct span_position {
    uint64_t index, offset;
};

/* The most spans that one chunk touches. */
enum { CHUNK_SPANS = 256 };

/* What a job is to copy. Every field but the last is an address. */
struct job_work {
    uint64_t boundaries, spans;           /* these two arrays, in the initiator */
    uint64_t initiator_base, target_base; /* what a span's `local` and `remote` are added to, in each process */
    bool is_put;
};

/* How far the kernel has got with the helper's current chunk; see job.c. */
enum copy_state { COPY_NOT_BEGUN, COPY_BEGUN, COPY_ENDED };

/*
 * A job: a large transfer that the mailbox's sender has started (as the initiator), and of which the receiver (the
 * target) may copy some chunks, as a helper.
 *
 * The initiator writes the plain fields before it stores `claim`. The helper may rely on them from a successful claim
 * until it has counted that chunk in `helped`, and on the two arrays for as long as `is_overdue` is not set.
 */
struct job {
    /* The high 32 bits are the number of chunks, and the low 32 the index of the next unclaimed one. 0 is no job. */
    _Atomic uint64_t claim;
    _Atomic uint32_t helped;       /* how many of its claimed chunks the helper has finished with */
    atomic_bool has_failed;        /* the helper has not copied the last of those, and claims no more */
    atomic_bool is_overdue;        /* the initiator has waited long enough, and may take the helper's chunk back */
    _Atomic uint8_t copy_state;    /* written only by the helper, and by the kernel on its behalf */
    uint8_t begun, ended;          /* COPY_BEGUN and COPY_ENDED, for the kernel to copy into `copy_state` */
    _Atomic int32_t helper_thread; /* the kernel's id of the thread that holds the helper's chunk */
    uint64_t mailbox;              /* the address of this mailbox in the initiator */
    struct job_work work;
};

struct mailbox {
    _Alignas(LINE_PAIR) atomic_bool is_polled;     /* the ring is in the polled set, so the sender skips the doorbell */
    atomic_bool can_cma;                           /* the receiver can access the sender's memory with CMA */
    _Alignas(LINE_PAIR) _Atomic uint32_t consumed; /* packets whose slots and bulk data the sender may reuse */
    _Alignas(LINE_PAIR) atomic_bool wants_room;    /* the sender sleeps; notify it when `consumed` advances */
    _Alignas(LINE_PAIR) struct job job;
    _Alignas(LINE_PAIR) struct slot slots[SLOTS];
    /* Aligns `bulk` to a page. _Alignas would claim more alignment for the whole struct than mmap gives. */
    char padding[MAX_PAGE_SIZE - SLOTS_OFFSET - SLOTS * CACHE_LINE];
    char bulk[MAX_BULK_SIZE]; /* takes memory only as far as the sender uses it */
    char gate[MAX_PAGE_SIZE]; /* holds nothing; the sender protects it to shut the helper out; see job.c */
};

/* ---- Blobs: messages over the control link ---- */

enum blob_type {
    BLOB_DOORBELL = 1,  /* carries the doorbell's memfd */
    BLOB_WAKE_FD,       /* carries the eventfd that wakes the blob's sender */
    BLOB_MAILBOX,       /* carries a mailbox's memfd; the last of the three wire-up blobs */
    BLOB_SEGMENT,       /* carries the file of an exported segment */
    BLOB_SEGMENT_FREED, /* the segment with this id has been freed */
    /* These have structs of their own, which begin as struct blob does; see gpu_vmm.h. */
    BLOB_VMM_REQUEST,    /* holder to owner: asks for the next mappings of a run */
    BLOB_VMM_MAPPING,    /* one of them, in order; carries its descriptor if it has one */
    BLOB_VMM_WINDOW_END, /* no more of them will come for that request */
};

struct blob {
    uint32_t version, type;
    union {
        struct {
            uint64_t cookie, cookie_address; /* the peer tests CMA by reading the cookie from this address */
            uint32_t index;                  /* of the bit that the peer is to set in this side's doorbell */
            bool has_barrier, allows_cma;
        } mailbox;
        struct {
            uint64_t id, offset, size;
        } segment;
    };
};

/* The most mappings that one request asks for, and the room for an error message. */
enum { VMM_WINDOW = 16, VMM_MAX_ERROR = 248 };

struct vmm_request {
    uint32_t version, type;
    uint64_t id, offset; /* of the run, and where in it the first mapping starts */
    uint64_t count;
};

struct vmm_mapping {
    uint32_t version, type;
    uint64_t size, id, has_fd;
    mcax_gpu_handle_t handle; /* if it has no descriptor */
};

struct vmm_window_end {
    uint32_t version, type;
    char error[VMM_MAX_ERROR]; /* why there were fewer mappings than requested, if that was for a failure */
};

/* ---- Packed rkeys. The initiator tells the kinds apart by their sizes ---- */

struct host_rkey {
    uint64_t address;         /* in the target */
    uint64_t segment, offset; /* the segment's id, or 0 if the memory is in none; the offset into it */
    uint64_t is_message;
};

struct gpu_rkey {
    uint64_t address;        /* in the target */
    uint64_t base, size, id; /* of the whole allocation that contains it */
    mcax_gpu_uuid_t device;
    mcax_gpu_handle_t handle;
    uint64_t allows_same_gpu; /* the target's btl_smcuda_use_cuda_ipc_same_gpu */
};

struct vmm_rkey {
    uint64_t address; /* in the target */
    struct vmm_range {
        uint64_t base, size;
    } range; /* this field and the next are those of the run that contains it */
    uint64_t id;
    mcax_gpu_uuid_t device;
    uint64_t allows_same_gpu;
};

_Static_assert(sizeof(struct vmm_rkey) == 56 && sizeof(struct vmm_request) == 32 && sizeof(struct vmm_mapping) == 96 &&
                   sizeof(struct vmm_window_end) == 256,
               "a change here needs a new LAYOUT_VERSION");
_Static_assert(sizeof(struct slot) == CACHE_LINE && offsetof(struct mailbox, slots) == SLOTS_OFFSET &&
                   offsetof(struct mailbox, bulk) == MAX_PAGE_SIZE && sizeof(struct blob) == 32 &&
                   sizeof(struct host_rkey) == 32 && sizeof(struct gpu_rkey) == 120 && sizeof(struct doorbell) == 4352,
               "a change here needs a new LAYOUT_VERSION");

#endif
