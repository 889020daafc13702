/* Operations, the completions that count them, and the frame of every call that starts one. */
#ifndef CORE_OP_H
#define CORE_OP_H

#include "core/cursor.h"
#include "core/engine.h"
#include "link/address.h"

/* An id is an index and a generation. Half of the indexes are kept for the answers that peers are owed. */
enum { OP_INDEX_BITS = 22, OP_SLAB_SIZE = 128, MAX_OPERATIONS = 1 << (OP_INDEX_BITS - 1) };

struct op;
typedef void op_fn(struct op *op);

/* Either may be NULL, and either may leave the operation to finish later. Neither finishes any other. */
struct op_type {
    op_fn *cancel;
    op_fn *abandon; /* its peer is lost; called again once that peer is quiet. NULL keeps it off the peer's list */
    /* NULL, or whether `op` must not overtake `earlier`, which is of the same type and is held behind a gate. */
    bool (*follows)(const struct op *op, const struct op *earlier);
};

struct attach_state {
    mcax_remote_t *remote, **result;
    uint64_t region, secret;
};

struct send_state {
    uint64_t tag;
    enum { SEND_NEW, SEND_EAGER, SEND_OFFERED, SEND_WITHDRAWN, SEND_PULLED, SEND_ANSWERED } stage;
    uint32_t receive;
    bool is_exposed, is_attended;
    int8_t status; /* once it is answered, or has failed */
    void *exposure;
};

struct recv_state {
    struct channel *channel;
    mcax_message_t *result;
    struct message *message; /* the one that it fills, for the core's own; else the one that it waits for */
    struct op *prev, *next;  /* among the channel's matched receives */
    uint64_t sent_size;
    uint32_t sender; /* the sender's operation, or an eager message's lane */
    bool is_matched, is_pulling, is_filled;
    uint8_t offer; /* its flags */
};

struct access_state {
    mcax_remote_t *remote;
    const mcax_span_t *spans; /* NULL for an atomic */
    struct cursor next;       /* to send */
    union {
        mcax_span_t only_span;
        struct atomic atomic;
    };
    uint32_t answers_due;
    int8_t status;
    bool is_put, has_begun;
};

struct serve_state {
    uint64_t hold;
    uint32_t get;
    uint64_t index; /* of the span at `next`, in the get's whole list */
    struct cursor next;
    mcax_span_t only_span;
};

struct gate_state {
    struct gpu_watch watch;
    bool is_cancelled;
};

/* A receive that is held behind a gate. */
struct held_recv_state {
    mcax_peer_t from;
    uint64_t tag;
    mcax_message_t *result;
    bool is_probed;
};

struct op {
    const struct op_type *type; /* NULL while it is free */
    mcax_t *mcax;
    uint32_t id;
    unsigned lane;
    uint64_t serial;
    struct peer *peer;
    mcax_completion_t *done; /* NULL for the core's own */

    struct op **queue, *prev, *next; /* it waits in one queue at most */
    struct op *done_prev, *done_next, *peer_prev, *peer_next;
    union {
        op_fn *resume;               /* in the context's `ready` queue */
        bool (*emit)(struct op *op); /* in an outbox: sends one packet, or returns false */
    };

    char *data;
    uint64_t size, moved;
    size_t loans;           /* packets whose bytes the btl still reads from `data`; it cannot end before they return */
    void *owned;            /* freed with it */
    struct gpu_buffer *gpu; /* NULL where its buffer is the host's; destroyed with it */
    struct transfer *transfer; /* while a btl or a task is moving its bytes */

    union {
        struct packet packet;
        uint8_t frame_type;
        mcax_peer_t *connect;
        struct attach_state attach;
        struct send_state send;
        struct recv_state recv;
        struct access_state access;
        struct serve_state serve;
        struct gate_state gate;
        struct held_recv_state held_recv;
    };
};

struct mcax_completion {
    mcax_t *mcax;
    struct op *ops;         /* in the order of their start */
    atomic_bool is_busy;    /* cleared last, so that mcax_wait can read the result without the lock */
    bool is_shared;         /* the application's, not one call's */
    _Atomic unsigned gates; /* among `ops`; its own thread reads this without the lock */
    uint64_t broken_gate;   /* 0, or the serial of one that failed or was cancelled; it counts in `gates` too */
    mcax_status_t status;
    char *error;
    uint64_t first_failed; /* the lowest serial among the failures, if there is one */
    struct mcax_completion *prev, *next;
};

/* ---- Operations ---- */

bool op_pool_grow(mcax_t *mcax);
void op_pool_destroy(mcax_t *mcax);
void op_join_peer(struct op *op);

/* One of the core's own; NULL when out of memory. The union is the caller's to set. */
static inline struct op *op_create(mcax_t *mcax, const struct op_type *type, struct peer *peer)
{
    if (unlikely(!mcax->free_ops) && !op_pool_grow(mcax))
        return NULL;
    struct op *op = mcax->free_ops;
    mcax->free_ops = op->next;
    op->type = type;
    op->peer = peer;
    op->done = NULL;
    op->lane = 0;
    op->moved = 0;
    if (type->abandon)
        op_join_peer(op);
    return op;
}

/* The operation that a packet names, or NULL if there is none such. */
struct op *op_find(struct peer *peer, uint32_t id, const struct op_type *type);

static inline void op_dequeue(struct op *op)
{
    if (op->queue)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(*op->queue, op);
    op->queue = NULL;
}

static inline void op_enqueue(struct op **queue, struct op *op)
{
    op_dequeue(op);
    op->queue = queue;
    DL_APPEND(*queue, op);
}

/* Continues outside the btl's call, before the lock is released. */
static inline void op_soon(struct op *op, op_fn *resume)
{
    op->resume = resume;
    op_enqueue(&op->mcax->ready, op);
}

/* These free the operation. They call no btl, and leave this thread's mcax_last_error alone. */
void op_succeed(struct op *op);
void op_fail(struct op *op, mcax_status_t status, const char *format, ...) MCAX_PRINTF(3, 4) __attribute__((cold));
void op_fail_cancelled(struct op *op);
void op_fail_lost(struct op *op);
/* It goes on, but will end as a failure. */
void op_spoil(struct op *op, mcax_status_t status, const char *reason) __attribute__((cold));

/* The operation is now the oldest on its completion, and that is all that a notification waits for. */
extern const struct op_type notify_type;
void notify_release(struct op *op);

/* ---- Completions ---- */

/* Owns `error`, which may be NULL. */
void completion_record(mcax_completion_t *done, uint64_t serial, mcax_status_t status, char *error);
/* Waits under the lock, and takes the result. */
mcax_status_t completion_wait(mcax_completion_t *done, struct thread *thread, int64_t deadline, bool is_for_link);
void completions_destroy(mcax_t *mcax);

/* ---- Calls ---- */

/* Without the lock: a call that fails with mcax_last_error fails its `done` too. Returns `status`. */
mcax_status_t call_refuse(mcax_completion_t *done, mcax_status_t status) __attribute__((cold));
mcax_status_t call_refuse_completion(mcax_completion_t *done) __attribute__((cold));

static inline bool call_may_use(const mcax_t *mcax, const struct thread *thread, const mcax_completion_t *done)
{
    return done ? done->mcax == mcax : thread->callback_depth == 0;
}

struct call {
    mcax_t *mcax;
    struct thread *thread;
    mcax_completion_t *done, own;
    bool is_for_link;
};

/* The caller holds the lock, and call_may_use has agreed. */
static inline void call_begin(struct call *call, mcax_t *mcax, struct thread *thread, mcax_completion_t *done)
{
    call->mcax = mcax;
    call->thread = thread;
    call->done = done ? done : &call->own;
    call->is_for_link = false;
    if (!done)
        call->own = (mcax_completion_t){.mcax = mcax};
}

void call_explain_shortage(const mcax_t *mcax) __attribute__((cold));

/* The call's operation; NULL stands for MCAX_NO_RESOURCE. Nothing that the call does later may fail it. */
static inline struct op *call_start(struct call *call, const struct op_type *type, struct peer *peer)
{
    mcax_t *mcax = call->mcax;
    struct op *op = mcax->unfinished < (size_t)mcax->config.max_operations ? op_create(mcax, type, peer) : NULL;
    if (unlikely(!op)) {
        call_explain_shortage(mcax);
        return NULL;
    }
    mcax->unfinished++;
    op->serial = ++mcax->serial;
    op->lane = call->thread->lane;
    op->done = call->done;
    DL_APPEND2(call->done->ops, op, done_prev, done_next);
    atomic_store_explicit(&call->done->is_busy, true, memory_order_relaxed);
    return op;
}

/* Waits if the caller gave no completion, and releases the lock. */
static inline mcax_status_t call_end(struct call *call, mcax_status_t status)
{
    bool is_blocking = call->done == &call->own;
    if (is_blocking && likely(status == MCAX_OK))
        status = completion_wait(&call->own, call->thread, NEVER, call->is_for_link);
    engine_leave(call->mcax, call->thread);
    return likely(status == MCAX_OK) || is_blocking ? status : call_refuse(call->done, status);
}

#endif
