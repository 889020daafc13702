/*
 * The accelerator framework: the interface to a GPU's driver. A context selects at most one accelerator. The core asks
 * it whether each pointer is GPU memory, and makes every copy to or from such memory through it.
 *
 *   Threads  Any thread may call any operation, several at once, so an accelerator does its own locking. The thread may
 *            or may not have a current GPU context, and the operation must leave that as it found it. An event is used
 *            by one thread at a time.
 *   Start    Only `allocate` may initialise the GPU's driver. Until it or the application has done so, every pointer is
 *            host memory.
 *   State    Queues and events belong to one module. Allocations belong to the process: memory from one module's
 *            `allocate` may be passed to any other mcax context, as `mcax verify` does, and that context's module must
 *            recognise it. So an accelerator that keeps its own record of allocations and their ids, instead of asking
 *            a driver, must keep it in process-wide state, under a lock of its own.
 *   Errors   An operation fails with `return mcax_fail(status, ...)`, and that error message reaches the user.
 */
#ifndef MCAX_ACCELERATOR_H
#define MCAX_ACCELERATOR_H

#include <mcax/component.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCAX_ACCELERATOR_ABI 1
#define MCAX_ACCELERATOR_COMPONENT(name) MCAX_COMPONENT("accelerator", MCAX_ACCELERATOR_ABI, name)

/*
 * A queue on which copies run in the order in which they were started; in CUDA, a context and a stream in it. The
 * accelerator defines the struct, and keeps each queue valid as long as the module.
 */
typedef struct mcax_gpu_queue mcax_gpu_queue_t;
/*
 * Marks the end of a copy, or of the work on a stream. The accelerator defines the struct. An event is valid until
 * `poll` or `wait` has returned its result, or until `discard`.
 */
typedef struct mcax_gpu_event mcax_gpu_event_t;

/* Identifies a GPU in every process on the machine, whatever its ordinal there. */
typedef struct {
    uint8_t bytes[16];
} mcax_gpu_uuid_t;

/* An IPC handle, with which another process on this machine opens an allocation. */
typedef struct {
    uint8_t bytes[64];
} mcax_gpu_handle_t;

/* One whole GPU allocation. */
typedef struct {
    mcax_gpu_queue_t *queue; /* the queue for copies of this memory; NULL for host memory */
    char *base;
    size_t size;
    uint64_t id; /* never 0, and never reused for another allocation in this process */
    mcax_gpu_uuid_t device;
    const char *unshareable; /* NULL, or a string constant that says why no other process can open it */
} mcax_gpu_memory_t;

/*
 * VMM memory (virtual memory management; in CUDA, cuMemMap) is a reserved range of addresses, at parts of which the
 * application maps, and may later replace, physical memory. An accelerator that has `find_mapping` marks it with this
 * bit in `id`. Its `classify` describes the whole reservation, as unshareable, and fails with MCAX_INVALID if nothing
 * is mapped at the pointer. What the core gives a btl is a run: the adjacent mappings that the bytes touch. A run's
 * `id` is the sum of its mappings' ids, with this bit set.
 */
#define MCAX_GPU_ID_VMM ((uint64_t)1 << 63)

/* The physical memory of one mapping, in a form in which another process on this machine can map it. */
typedef struct {
    uint64_t size, id;        /* of the mapping, as `find_mapping` gives them */
    int fd;                   /* a descriptor, which whoever has this struct must close; or -1 */
    mcax_gpu_handle_t handle; /* stands for the memory if `fd` is -1 */
} mcax_gpu_export_t;

/*
 * A batch of copies. Each span is copied between `local` + span.local and `remote` + span.remote. Add those as unsigned
 * integers, since the sums may wrap around. No span is empty. Each end of a span lies within one allocation, but
 * different spans may lie in different allocations of that side's queue.
 */
typedef struct {
    char *local, *remote;
    mcax_gpu_queue_t *local_queue, *remote_queue; /* the queue of each side's memory; NULL for host memory */
    const mcax_span_t *spans;
    size_t count;
    bool is_put;   /* true copies from local to remote, and false the other way */
    bool is_plain; /* do not batch: make one call of the driver for each span */
} mcax_gpu_copy_t;

/*
 * Each queue has this many channels; in CUDA, streams. Work on one channel runs in the order of its submission, and
 * different channels do not wait for each other. The core chooses the channel, and stages only on the first. Only the
 * last MCAX_GPU_WAITING_CHANNELS `follow` the application's streams. Work there can stay queued for any time, so it
 * must hold nothing that another channel needs.
 */
enum { MCAX_GPU_STAGING_CHANNEL = 0, MCAX_GPU_WAITING_CHANNELS = 2, MCAX_GPU_CHANNELS = 9 };

/* The most spans in one mcax_gpu_work_t that is not staged, and the most bases in its `repeats`. */
enum { MCAX_GPU_MAX_SPANS = 1 << 16, MCAX_GPU_MAX_BASES = 1 << 13 };

typedef struct {
    uint64_t local, remote;
} mcax_gpu_base_t;

/*
 * Repeats every span of a copy, once for each base and each combination of the strides. A base's two numbers are added
 * to the span's addresses, and the sums may wrap around. All the repeats for one base lie within one allocation on each
 * side. There is at least one base, and no stride's count is 0.
 */
typedef struct {
    const mcax_gpu_base_t *bases;
    size_t base_count;
    mcax_stride_t strides[MCAX_MAX_STRIDES];
    size_t stride_count;
} mcax_gpu_repeats_t;

/* A copy for `submit`. The core owns this struct, and may add fields at its end. */
typedef struct {
    mcax_gpu_copy_t copy;
    unsigned channel;
    bool is_host_pinned; /* the side that has no queue lies wholly in memory that `pin` has pinned */
    /*
     * NULL, or how the spans repeat. `submit` may then block, and may refuse with MCAX_UNSUPPORTED before it has queued
     * anything. The core then lists every piece itself.
     */
    const mcax_gpu_repeats_t *repeats;
} mcax_gpu_work_t;

/* Every operation is required, except those that are marked as optional. */
typedef struct {
    uint32_t size; /* sizeof(mcax_accelerator_ops_t) */

    /*
     * Describes the allocation that contains `pointer`. For host memory it sets only `queue`, to NULL. The core calls
     * it for the buffer of every operation, so it must be quick.
     */
    mcax_status_t (*classify)(void *module, const void *pointer, mcax_gpu_memory_t *memory);

    /*
     * Starts a copy on `remote_queue`, or on `local_queue` if that is NULL, and returns an event for its end. The
     * caller may reuse the spans on return. It may block if one side is host memory that is not pinned. If it fails, no
     * part of the copy may still be running.
     */
    mcax_status_t (*copy)(void *module, const mcax_gpu_copy_t *copy, mcax_gpu_event_t **event);
    /* Records an event after the work now queued on one of the application's streams. It does not block. */
    mcax_status_t (*mark)(void *module, void *stream, mcax_gpu_event_t **event);
    /*
     * `poll` tests an event, and returns MCAX_BUSY while its work is unfinished; `wait` blocks until it has finished.
     * Any result but MCAX_BUSY frees the event and means, even if it is an error, that the copy accesses no memory any
     * more.
     */
    mcax_status_t (*poll)(void *module, mcax_gpu_event_t *event);
    mcax_status_t (*wait)(void *module, mcax_gpu_event_t *event);
    /* Frees an event from `mark` whose result is no longer wanted. */
    void (*discard)(void *module, mcax_gpu_event_t *event);

    /*
     * Page-locks whole pages of host memory, so that copies on every queue are fast. If it fails, the core uses the
     * pages unpinned. `unpin` receives the queue and the base that `pin` did.
     */
    mcax_status_t (*pin)(void *module, mcax_gpu_queue_t *queue, void *base, size_t size);
    void (*unpin)(void *module, mcax_gpu_queue_t *queue, void *base);

    /* Exports a whole allocation: makes its IPC handle. */
    mcax_status_t (*share)(void *module, const mcax_gpu_memory_t *memory, mcax_gpu_handle_t *handle);
    /*
     * Chooses the queue in which to open a peer's memory that is on the GPU `device`, and sets *own_device to the GPU
     * that this queue runs on. Fails if there is no such queue, as when the driver is not initialised.
     */
    mcax_status_t (*queue_for)(void *module, const mcax_gpu_uuid_t *device, mcax_gpu_queue_t **queue,
                               mcax_gpu_uuid_t *own_device);
    /*
     * Imports a peer's allocation: opens its IPC handle, and sets *base to its address in this process. MCAX_BUSY means
     * that an earlier import overlaps it or has used up the room, so closing idle imports and retrying may help.
     */
    mcax_status_t (*open)(void *module, mcax_gpu_queue_t *queue, const mcax_gpu_handle_t *handle, char **base);
    /* Closes an import. No copy to or from it is running. */
    void (*close)(void *module, mcax_gpu_queue_t *queue, char *base);

    /* These two implement mcax_gpu_alloc and mcax_gpu_free. */
    mcax_status_t (*allocate)(void *module, size_t size, void **memory);
    mcax_status_t (*deallocate)(void *module, void *memory);

    /* ---- Optional ---- */

    /*
     * Like `mark`, but a `stream` that stands for a default stream, as NULL does, is that of the GPU which `queue` runs
     * on, whatever the thread's current GPU context. Without this operation, mcax_after_stream_of calls `mark`, and
     * refuses a NULL stream.
     */
    mcax_status_t (*mark_on)(void *module, mcax_gpu_queue_t *queue, void *stream, mcax_gpu_event_t **event);

    /*
     * The next six are for VMM memory, and an accelerator has all or none. The last four may block.
     *
     * `find_mapping` describes the one mapping that contains `pointer`, with an `id` that is as good as random and
     * changes when other memory is mapped there. It fails with MCAX_INVALID if there is none, or if the GPU of `queue`
     * cannot access it. `identify_mapping` is a quicker way to the `id` of the mapping that starts at `base`, and gives
     * 0 if nothing is mapped there.
     */
    mcax_status_t (*find_mapping)(void *module, mcax_gpu_queue_t *queue, const void *pointer,
                                  mcax_gpu_memory_t *mapping);
    mcax_status_t (*identify_mapping)(void *module, const void *base, uint64_t *id);
    /* Exports the mapping that starts at `base`. */
    mcax_status_t (*export_mapping)(void *module, mcax_gpu_queue_t *queue, const void *base,
                                    mcax_gpu_export_t *exported);
    /*
     * An import of a peer's run is a reservation of `size` bytes, which is filled from its start. `map_export` maps the
     * next export at `offset`, and if *base is NULL first makes the reservation, which lasts even if it then fails.
     * `allow_access` lets the GPU of `queue` read and write a full one, besides the GPUs that already may. `unmap`
     * unmaps its first `mapped` bytes and frees it; no copy to or from it is running.
     */
    mcax_status_t (*map_export)(void *module, mcax_gpu_queue_t *queue, char **base, size_t size, size_t offset,
                                const mcax_gpu_export_t *exported);
    mcax_status_t (*allow_access)(void *module, mcax_gpu_queue_t *queue, char *base, size_t size);
    void (*unmap)(void *module, mcax_gpu_queue_t *queue, char *base, size_t size, size_t mapped);

    /*
     * Like `copy`, but on one of that queue's channels. If it fails after part of
     * the work is queued, it may return MCAX_OK and leave the failure to the event. It must not block for up to four
     * spans without `repeats`, unless one side is host memory that is not pinned. The core submits all else from a job,
     * and polls earlier events meanwhile. Without this operation, the core calls `copy`.
     */
    mcax_status_t (*submit)(void *module, const mcax_gpu_work_t *work, mcax_gpu_event_t **event);
    /*
     * For an event from `mark` or `mark_on`: sets *queue to the queue of its stream's GPU context, and returns a number
     * that no other stream of that queue has, or ever had. Events with the same queue and number end in order.
     */
    uint64_t (*stream_of)(void *module, const mcax_gpu_event_t *event, mcax_gpu_queue_t **queue);
    /*
     * Makes later work on a channel of that queue wait, on the GPU, for such an event. It does not block, and the wait
     * stays in force if the event is freed. It needs `stream_of` and `submit`. Without it, the core polls the event,
     * and only then starts the copy.
     */
    mcax_status_t (*follow)(void *module, mcax_gpu_event_t *event, unsigned channel);
    /*
     * False once the application has reset the queue's GPU context, which also ends the pins that were made with that
     * queue. It does not block. Without this operation, pins last until `unpin`.
     */
    bool (*is_alive)(void *module, mcax_gpu_queue_t *queue);

    /*
     * These two let the core copy on the local buffer's GPU. `device_of` names the GPU that a queue runs on, and must
     * be quick. `reach` lets `queue` access `size` bytes at `base`, which are this process's own and on the GPU of
     * `holder`, another one. It may block, and fails if copies between the two GPUs would pass through the host.
     */
    mcax_gpu_uuid_t (*device_of)(void *module, const mcax_gpu_queue_t *queue);
    mcax_status_t (*reach)(void *module, mcax_gpu_queue_t *queue, mcax_gpu_queue_t *holder, char *base, size_t size);

    /*
     * Allocates at least `size` bytes on the GPU of `queue`, in a form that every other process on this machine can
     * import, and frees them again by the handle. The core stages a peer's GPU memory that it cannot import through
     * such a buffer, and without these two through the host. Both may block.
     */
    mcax_status_t (*allocate_shareable)(void *module, mcax_gpu_queue_t *queue, size_t size, void **base, void **handle);
    void (*free_shareable)(void *module, void *handle);
} mcax_accelerator_ops_t;

/* Tells whether GPU memory is made of mappings. Returns true if `find_mapping` applies to it. */
static inline bool mcax_gpu_is_vmm(const mcax_accelerator_ops_t *ops, const mcax_gpu_memory_t *memory)
{
    return memory->queue && ops->find_mapping && (memory->id & MCAX_GPU_ID_VMM);
}

/*
 * Tells whether the calling thread may make a driver call that can wait. Returns true if it holds no context's lock,
 * and is no progress thread. It is meant for assertions in an accelerator and in its tests.
 */
bool mcax_thread_may_block(void);

/* ---- GPU memory for tools and tests, so that they need no vendor's headers. Applications allocate their own ---- */

/*
 * Allocates GPU memory. It initialises the driver, and allocates on its first GPU. Returns MCAX_UNSUPPORTED if there is
 * no usable GPU.
 */
mcax_status_t mcax_gpu_alloc(mcax_t *mcax, size_t size, void **memory);
/* Frees memory from mcax_gpu_alloc. `memory` may be NULL. */
mcax_status_t mcax_gpu_free(mcax_t *mcax, void *memory);
/*
 * Copies to or from GPU memory. It copies each span from `from` + span.remote to `to` + span.local, and waits for the
 * end. Either side may be host or GPU memory. It does not batch: each span is one call of the driver.
 */
mcax_status_t mcax_gpu_copy(mcax_t *mcax, void *to, const void *from, const mcax_span_t *spans, size_t count);

#ifdef __cplusplus
}
#endif

#endif
