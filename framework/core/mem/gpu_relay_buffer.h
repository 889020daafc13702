/*
 * A relay buffer; see gpu_relay.h. There is one for each peer and local queue in use, so a peer never sees another's
 * bytes, and a stopped peer holds up no other. Only this folder includes this header.
 */
#ifndef CORE_MEM_GPU_RELAY_BUFFER_H
#define CORE_MEM_GPU_RELAY_BUFFER_H

#include "core/mem/gpu_relay.h"

enum { MIN_RELAY_BUFFER = 64 << 10 };

enum relay_buffer_stage {
    BUFFER_ALLOCATING, /* its job has the fields from `base` to `reason`, but for this one */
    BUFFER_READY,
    BUFFER_FAILED,   /* it declines transfers for a second or two, and then makes way for a new attempt */
    BUFFER_EVICTING, /* it is idle, and is freed when the peer has closed its import */
};

struct relay_buffer {
    mcax_t *mcax;
    mcax_gpu_queue_t *queue;
    size_t size;
    char *base;   /* NULL unless it is allocated */
    void *handle; /* the accelerator's */
    mcax_gpu_memory_t memory;
    enum relay_buffer_stage stage;
    mcax_status_t status; /* of the failure */
    struct reason reason;

    /* An internal operation, which makes the peer's teardown wait until the peer has quiesced. NULL after that. */
    struct op *op;
    op_fn *on_allocated; /* is deferred on `op` when the stage has left BUFFER_ALLOCATING */
    bool is_exposed;
    void *exposure;
    size_t rkey_size;
    char rkey[MCAX_BTL_MAX_TICKET];

    size_t users;   /* transfers and slices. It is idle if there are none */
    bool is_recent; /* it has had a user since the timer last fired */
    struct timer timer;
    mcax_job_t job;
    struct relay_buffer *prev, *next; /* in its peer's list, until it is being evicted */

    /* gpu_relay.c */
    uint64_t busy_units;   /* a bit for each */
    size_t stray_puts;     /* slices of halted puts that the owner has yet to answer */
    struct relay *waiting; /* the transfers that have bytes left for further slices, in order */
};
DEFINE_OP_STATE(relay_buffer_of, struct relay_buffer *);

/* Finds the buffer or starts to allocate it, and counts a user. NULL, with the error message set, on failure. */
struct relay_buffer *relay_buffer_acquire(struct peer *peer, mcax_gpu_queue_t *queue, op_fn *on_allocated);
/* The peer cannot import the buffer. */
void relay_buffer_fail(struct relay_buffer *buffer, mcax_status_t status, const char *reason);
/* The most spans that fit into one request, beside the buffer's rkey. */
size_t relay_buffer_max_spans(const struct relay_buffer *buffer);

#endif
