/*
 * An operation is anything that the core cannot finish at once: a send, a receive, a put, a reply that waits for room.
 * The application's operations belong to a completion, and the core's internal ones to none.
 *
 * Operations come from a pool and never move. Packets name one by its id: an index into the pool, and a generation
 * that changes when the operation is freed, so that a late packet finds nothing.
 */
#ifndef CORE_PROGRESS_OP_H
#define CORE_PROGRESS_OP_H

#include "core/dispatch.h"
#include "core/progress/coarse_clock.h"
#include "core/progress/completion.h"

/* The application may use half of the indexes. The other half is kept for internal operations, such as replies. */
enum { OP_INDEX_BITS = 22, OP_SLAB_SIZE = 128, MAX_OPERATIONS = 1 << (OP_INDEX_BITS - 1) };

struct op;
typedef void op_fn(struct op *op);

/* An operation in an operator's terms, for messages and reports. Its texts are string constants. */
struct op_description {
    const char *name;        /* a noun, such as "send" */
    const char *awaits;      /* NULL, or what it is waiting for, such as "a matching receive" */
    const struct peer *peer; /* NULL, or the peer that it waits for although it is not one of that peer's */
    uint64_t bytes, tag;
    bool has_tag;
    bool may_wait_long; /* warn_after passes it over: it listens to every peer, or its region is logged instead */
};

/* How lower folders act on one protocol's operations. An operation keeps its type for life. Any hook may be NULL. */
struct op_type {
    const char *name; /* NULL for the core's plumbing, which reports leave out */
    /* Adds to a description that has that name, and may replace it. Only for an operation that has not finished. */
    void (*describe)(const struct op *op, struct op_description *description);

    /* These three may finish the operation now or leave it to finish later, but must not finish any other. */
    op_fn *cancel;  /* for mcax_cancel, and for mcax_abort if the next is NULL */
    op_fn *abort;   /* for mcax_abort. What the peer has yet to answer is finished in the background; see op_disown */
    op_fn *abandon; /* its peer is lost. If it stays, this is called again when the peer is gone, and must finish it */

    op_fn *recall; /* after `abort`, if it is pinned: asks the btl to let go of its buffer at once */
    /* Frees `gpu` and ends `has_hold`, once its buffer is no longer in use. It may be inside a btl's call. */
    op_fn *release;
    op_fn *on_oldest; /* every earlier operation on its completion has finished. It may be inside a btl's call */
    /* Whether `op` must not overtake `earlier`, which has the same type and waits for a CUDA stream. */
    bool (*follows)(const struct op *op, const struct op *earlier);
    bool is_one_sided;
    bool is_part_of_relay; /* its copies are counted with the relayed transfer, and not as zero-copy */
};

struct op {
    const struct op_type *type; /* NULL while it is free */
    mcax_t *mcax;
    uint32_t id;
    bool is_finished;        /* it only waits for `pins` to reach 0 */
    bool is_long;            /* see op_note_long */
    bool is_disown_pending;  /* it leaves its completion once `pins` reaches 0; see op_disown */
    bool is_aborted;         /* mcax_abort has reached it */
    bool has_hold;           /* it keeps a region registered, and so needs `release` even without `gpu` */
    uint64_t serial;         /* the order of its start, among the application's operations */
    mcax_completion_t *done; /* NULL for an internal operation */
    struct op *done_prev, *done_next;
    int64_t started_at; /* by the coarse clock */
    /* Each equals `serial` once that has been counted or logged. So neither has to be cleared between uses. */
    uint64_t failed_serial, overdue_serial;

    struct op **queue, *prev, *next; /* the one queue that it waits in, or NULL */
    op_fn *resume;                   /* continues it when it leaves the `ready` queue, or a queue that feeds that */

    char *data; /* its local buffer */
    uint64_t size;
    size_t pins; /* packets and staged copies that still use `data`. It does not complete while there are any */
    void *owned; /* NULL, or memory from malloc that is freed with it */

    /* peer/ owns these. */
    struct peer *peer;
    struct op **peer_list, *peer_prev, *peer_next; /* `peer_list` is NULL unless its type has `abandon` */
    bool (*emit)(struct op *op);                   /* see send_queue.h */
    unsigned lane;                                 /* of the thread that started it; 0 for an internal operation */
    uint32_t uncounted;                            /* of a one-sided operation; see traffic_count_piece */
    bool keeps_turn;

    /* mem/ owns these. */
    bool is_windowed;            /* its packets carry bytes for the peer's GPU memory; see gpu_staging.h */
    bool is_guarded;             /* its host memory may fault, so its packets are copied through guard.h */
    uint8_t fault;               /* enum fault: the first that such a copy has met in this process */
    uint8_t gpu_pins;            /* how many of `pins` are for staged copies, and not for the btl */
    struct gpu_buffer *gpu;      /* NULL unless `data` is GPU memory */
    struct transfer *transfer;   /* NULL unless a zero-copy transfer is moving its bytes */
    struct gpu_channel *channel; /* set only between stream_wait_holds_copy and the start of that copy */

    /* Its protocol owns this, and reaches it through DEFINE_OP_STATE. It is not cleared between uses. */
    _Alignas(uint64_t) char state[112];
};

/* Defines the function `name`, which gives an operation's state as a pointer to `type`. */
#define DEFINE_OP_STATE(name, type) DEFINE_PART(name, type, struct op, state)

bool op_pool_grow(mcax_t *mcax);
void op_pool_destroy(mcax_t *mcax);

/* How many operations the pool has, free or not. That never falls. */
static inline size_t op_pool_size(const mcax_t *mcax)
{
    return progress_of(mcax)->op_slab_count * OP_SLAB_SIZE;
}

static inline struct op *op_pool_at(const mcax_t *mcax, size_t index)
{
    return &progress_of(mcax)->op_slabs[index / OP_SLAB_SIZE][index % OP_SLAB_SIZE];
}

/* An internal operation with no peer, or NULL when out of memory. */
static inline struct op *op_create(mcax_t *mcax, const struct op_type *type)
{
    struct progress *progress = progress_of(mcax);
    if (unlikely(!progress->free_ops) && !op_pool_grow(mcax))
        return NULL;
    struct op *op = progress->free_ops;
    progress->free_ops = op->next;
    op->type = type;
    op->done = NULL;
    op->peer = NULL;
    op->lane = 0;
    op->is_aborted = false;
    op->started_at = coarse_clock_now(mcax);
    return op;
}

/* The unfinished operation with this id and type, or NULL. The id may come from a peer. */
struct op *op_find(mcax_t *mcax, uint32_t id, const struct op_type *type);

struct op_description op_describe(const struct op *op);

static inline const char *op_name(const struct op *op)
{
    return op_describe(op).name;
}

/* Its peer, for errors. One that has finished and waits only for the GPU has none, since its peer may be freed. */
struct peer_label op_peer_label(const struct op *op);

/* The peer that it waits for, given its description. */
static inline struct peer_label op_awaited_peer(const struct op *op, const struct op_description *description)
{
    return description->peer ? dispatch_peer_label(description->peer) : op_peer_label(op);
}

static inline void op_dequeue(struct op *op)
{
    if (op->queue)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(*op->queue, op);
    op->queue = NULL;
}

/* Moves the operation to the end of `queue`, from whichever queue it was in. */
static inline void op_enqueue(struct op **queue, struct op *op)
{
    op_dequeue(op);
    op->queue = queue;
    DL_APPEND(*queue, op);
}

/* Has `resume` called outside any btl's call, before the lock is released. */
static inline void op_defer(struct op *op, op_fn *resume)
{
    op->resume = resume;
    op_enqueue(&progress_of(op->mcax)->ready, op);
}

/* An operation on more bytes than this does not finish in a poll or two. */
enum { LONG_OP_BYTES = 64 << 10 };

/*
 * An operation that takes many polls has begun or advanced. Until it finishes, any packet wakes the progress thread,
 * so that it moves at full speed whether or not the application looks.
 */
static inline void op_note_long(struct op *op)
{
    progress_of(op->mcax)->long_ops += !op->is_long;
    op->is_long = true;
    progress_note_bulk(op->mcax);
}

/* These three end the operation, and the caller must not use it again. They are safe inside a btl's call. */
void op_finish(struct op *op);
void op_fail(struct op *op, mcax_status_t status, const char *format, ...) MCAX_PRINTF(3, 4) __attribute__((cold));
void op_fail_cancelled(struct op *op);

/* Fails the operation's completion, if it has one, but lets the operation go on until op_finish. */
void op_record_failure(struct op *op, mcax_status_t status, const char *error) __attribute__((cold));

#define ABORTED_ERROR "mcax_abort stopped the operation; any of its bytes may have moved"

/*
 * Gives the buffer back to the application while the peer still owes answers. The operation leaves its completion, as
 * soon as nothing pins it, and goes on as an internal one. So its id stays taken until the last packet that
 * names it has come. From this call on, its protocol must not touch the buffer.
 */
void op_disown(struct op *op);

/*
 * Creates an operation that does part of `op`'s work. It has the same completion, and the same place in that one's
 * order. NULL when out of memory.
 */
struct op *op_create_sibling(struct op *op, const struct op_type *type);
/* Siblings have the same serial, and lie side by side in their completion's list. This may be `op` itself. */
struct op *op_first_sibling(struct op *op);

/* The btl has finished with one packet that lies in its buffer, or a staged copy has ended. */
void op_unpin(struct op *op);

#endif
