/*
 * The accelerator framework: the one component that knows GPU memory. The core asks it what each pointer is, and makes
 * every copy that touches such memory through it.
 *
 * Threads   Any thread may call any operation, several at once, with or without a current GPU context, which is the
 *           same afterwards. An event is used by one thread at a time.
 * Start     Only `allocate` may start the GPU's driver. Until someone has, every pointer is host memory.
 * Errors    Return mcax_fail(...): the sentence reaches the user.
 */
#ifndef MCAX_ACCELERATOR_H
#define MCAX_ACCELERATOR_H

#include <mcax/component.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCAX_ACCELERATOR_ABI 1
#define MCAX_ACCELERATOR_COMPONENT(name) MCAX_COMPONENT("accelerator", MCAX_ACCELERATOR_ABI, name)

/* Where copies run, in the order of their start. It lives as long as the module. */
typedef struct mcax_gpu_queue mcax_gpu_queue_t;
/* The end of some work. It lives until `poll` or `wait` has given its result. */
typedef struct mcax_gpu_event mcax_gpu_event_t;

typedef struct {
    uint8_t bytes[16];
} mcax_gpu_uuid_t;

typedef struct {
    uint8_t bytes[64];
} mcax_gpu_handle_t;

/* One allocation. */
typedef struct {
    mcax_gpu_queue_t *queue; /* NULL for host memory */
    char *base;
    size_t size;
    uint64_t id; /* never 0, and never another's in this process */
    mcax_gpu_uuid_t device;
    const char *unshareable; /* NULL, or a constant that says why no other process can open it */
} mcax_gpu_memory_t;

/* A span's bytes lie at `local` + span.local and at `remote` + span.remote, in sums that may wrap. No span is empty. */
typedef struct {
    char *local, *remote;
    mcax_gpu_queue_t *local_queue, *remote_queue; /* of that memory; NULL for the host's */
    const mcax_span_t *spans;
    size_t count;
    bool is_put;   /* from local to remote */
    bool is_plain; /* make one call of the driver for each span */
} mcax_gpu_copy_t;

/* All are required. */
typedef struct {
    uint32_t size;

    /* Describes the allocation that holds `pointer`; for host memory it only clears `queue`. Must be quick. */
    mcax_status_t (*classify)(void *module, const void *pointer, mcax_gpu_memory_t *memory);

    /*
     * Starts a copy on `remote_queue`, or else on `local_queue`. The spans may be reused on return. It may block where
     * the host's side is not pinned. After a failure nothing is under way.
     */
    mcax_status_t (*copy)(void *module, const mcax_gpu_copy_t *copy, mcax_gpu_event_t **event);
    /* An event for the work now queued on one of the application's streams. It does not block. */
    mcax_status_t (*mark)(void *module, void *stream, mcax_gpu_event_t **event);
    /* MCAX_BUSY: not yet. Any other result frees the event, and means that its copy touches nothing any more. */
    mcax_status_t (*poll)(void *module, mcax_gpu_event_t *event);
    mcax_status_t (*wait)(void *module, mcax_gpu_event_t *event);
    /* Frees an event from `mark` that nobody waits for any more. */
    void (*discard)(void *module, mcax_gpu_event_t *event);

    /* Makes whole pages of the host's fast for every queue. They still work if this fails. */
    mcax_status_t (*pin)(void *module, mcax_gpu_queue_t *queue, void *base, size_t size);
    void (*unpin)(void *module, mcax_gpu_queue_t *queue, void *base);

    /* A handle to the whole allocation, for other processes on this machine. */
    mcax_status_t (*share)(void *module, const mcax_gpu_memory_t *memory, mcax_gpu_handle_t *handle);
    /* The queue that is to open memory on `device`, and the device that it runs on. Fails where there is none. */
    mcax_status_t (*queue_for)(void *module, const mcax_gpu_uuid_t *device, mcax_gpu_queue_t **queue,
                               mcax_gpu_uuid_t *own_device);
    /* MCAX_BUSY: something that is open already is in the way, or has taken the room. */
    mcax_status_t (*open)(void *module, mcax_gpu_queue_t *queue, const mcax_gpu_handle_t *handle, char **base);
    /* No copy is under way on it. */
    void (*close)(void *module, mcax_gpu_queue_t *queue, char *base);

    /* For mcax_gpu_alloc and mcax_gpu_free. */
    mcax_status_t (*allocate)(void *module, size_t size, void **memory);
    mcax_status_t (*deallocate)(void *module, void *memory);
} mcax_accelerator_ops_t;

/* ---- GPU memory for tools and tests, which then need no vendor's headers. Applications bring their own ---- */

/* Starts the driver, and allocates on its first GPU. MCAX_UNSUPPORTED where there is none. */
mcax_status_t mcax_gpu_alloc(mcax_t *mcax, size_t size, void **memory);
/* Accepts NULL. */
mcax_status_t mcax_gpu_free(mcax_t *mcax, void *memory);
/* Copies from `from` + span.remote to `to` + span.local, with one plain call of the driver for each span, and waits. */
mcax_status_t mcax_gpu_copy(mcax_t *mcax, void *to, const void *from, const mcax_span_t *spans, size_t count);

#ifdef __cplusplus
}
#endif

#endif
