/*
 * mcax moves host and GPU memory between processes: messages, one-sided reads and writes, atomics.
 *
 * Rules that hold for every function:
 *   Results     MCAX_OK or a negative mcax_status_t (more may appear); mcax_last_error() gives the cause.
 *               Nothing here exits, aborts on bad input, prints to stdout or installs a signal handler.
 *   Threads     Any thread may call any function. There are no workers or endpoints to manage.
 *               An object must not be in use by another thread while it is destroyed.
 *   Buffers     A data pointer may be host or GPU memory, registered or not. GPU memory must be idle at
 *               the call, unless mcax_after_stream covers it; on completion every stream sees the bytes.
 *   Completion  A function that takes `done` starts its work, which then finishes with no further call,
 *               even if the thread exits. Its buffers and outputs belong to the library until
 *               mcax_wait(done) returns anything but MCAX_TIMEOUT; after that nobody touches them, even
 *               on failure. A failed transfer may have moved any of its bytes. With done == NULL the call
 *               itself waits. A call that returns an error has started nothing, and fails its `done` too.
 *   Timeouts    In milliseconds; 0 looks once, MCAX_FOREVER has no limit. A stopped peer on this machine
 *               is slow, not lost: it can hold up a completion or a deregistration until it resumes or dies.
 *   Strings     Inputs are copied. A returned string lives as long as the object that it describes.
 *               White space around an address or key is ignored; any other change gives MCAX_INVALID.
 *   Fork        A child must not use or close its parent's context, and does not inherit mcax_alloc
 *               memory. It may open a context of its own, in which a component that cannot survive a fork
 *               (UCX or CUDA, once the parent has started it) declines with that reason.
 */
#ifndef MCAX_H
#define MCAX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    MCAX_OK = 0,
    MCAX_TIMEOUT = -1,     /* not finished yet; the call may be repeated */
    MCAX_INVALID = -2,     /* bad argument, setting, address or key */
    MCAX_NO_RESOURCE = -3, /* out of memory or descriptors, or past a documented limit */
    MCAX_UNREACHABLE = -4, /* no selected transport could connect */
    MCAX_PEER_LOST = -5,   /* the peer closed, disconnected or died */
    MCAX_REVOKED = -6,     /* the owner deregistered the region */
    MCAX_DENIED = -7,      /* outside the region, or against its access rights */
    MCAX_TRUNCATED = -8,   /* the message was longer than the buffer, which holds its start */
    MCAX_CANCELLED = -9,
    MCAX_BUSY = -10, /* still in use */
    MCAX_UNSUPPORTED = -11,
    MCAX_SYSTEM = -12 /* the OS, the CUDA driver or UCX failed */
} mcax_status_t;

#define MCAX_FOREVER (-1)

const char *mcax_version(void);
const char *mcax_status_name(mcax_status_t status);
/* Why this thread's latest failed call failed, and what to change. Never NULL; valid until its next failure. */
const char *mcax_last_error(void);

/* ---- Contexts ---- */

typedef struct mcax mcax_t;

/* `settings` is NULL, or a NULL-terminated list of "name=value" that outranks the environment. */
mcax_status_t mcax_open(const char *const *settings, mcax_t **mcax);
/*
 * Cancels unfinished operations, delivers completed sends, revokes every region and frees all that came
 * from this context. After MCAX_TIMEOUT keep every buffer, and call it again or exit. Accepts NULL.
 */
mcax_status_t mcax_close(mcax_t *mcax, int timeout_ms);
/*
 * All of mcax_close but the freeing, for languages whose objects die in any order. Every object and all mcax_alloc
 * memory stay valid, every wait ends, nothing new begins, and after MCAX_OK the library has let go of every buffer.
 */
mcax_status_t mcax_shutdown(mcax_t *mcax, int timeout_ms);
/* A parameter's value in effect, and a counter's count, by the names that `mcax info` lists. */
mcax_status_t mcax_get_param(mcax_t *mcax, const char *name, const char **value);
mcax_status_t mcax_get_counter(mcax_t *mcax, const char *name, uint64_t *value);

/* The library owns this struct and may add fields at its end. */
typedef struct {
    const char *framework, *name, *version, *file;
    int priority;
    const char *unused_because; /* NULL where the component is selected */
} mcax_component_info_t;

/* Every component found, each framework's by falling priority; NULL past the last. */
const mcax_component_info_t *mcax_component_info(mcax_t *mcax, size_t index);

/* The library owns these two as well. `component` is NULL for what belongs to a whole framework or to the core. */
typedef struct {
    const char *name, *framework, *component;
    const char *type, *allowed, *default_text, *help;
    const char *value, *source;
    int level; /* from 1, which every user meets, to 9 */
} mcax_param_info_t;

typedef struct {
    const char *name, *framework, *component, *help;
} mcax_counter_info_t;

/* Every parameter, every counter, and the path of every parameter file that was read; NULL past the last. */
const mcax_param_info_t *mcax_param_info(mcax_t *mcax, size_t index);
const mcax_counter_info_t *mcax_counter_info(mcax_t *mcax, size_t index);
const char *mcax_param_file(mcax_t *mcax, size_t index);

/* ---- Completions ---- */

/* Counts any number of unfinished operations. Reusable. One thread at a time, but not always the same. */
typedef struct mcax_completion mcax_completion_t;

mcax_status_t mcax_completion_create(mcax_t *mcax, mcax_completion_t **done);
/* MCAX_BUSY while an operation on it is unfinished. Accepts NULL. */
mcax_status_t mcax_completion_destroy(mcax_completion_t *done);
/* Waits for all of them, then returns the first error among them, once. Spins briefly, then sleeps. */
mcax_status_t mcax_wait(mcax_completion_t *done, int timeout_ms);
/*
 * Withdraws unmatched receives and sends, unfinished connects and attaches, unsent notifications, and what
 * else has not begun to move. Wait afterwards: it gives MCAX_CANCELLED if anything was withdrawn.
 */
mcax_status_t mcax_cancel(mcax_completion_t *done);
/*
 * Later operations on `done` begin only after the work now queued on this CUstream has finished.
 * It does not block, and calls add up. NULL is the legacy stream of the caller's current CUDA context.
 */
mcax_status_t mcax_after_stream(mcax_completion_t *done, void *cuda_stream);

/* ---- Peers ---- */

/* One id for each connection, whichever side made it: connecting again gives the same id while it
 * lives, and a new one after it is lost. An id is never used for another. */
typedef uint64_t mcax_peer_t;
#define MCAX_ANY_PEER ((mcax_peer_t)0)

/* One word of printable ASCII, to hand to peers by any means. It holds a secret: treat it as a password. */
const char *mcax_address(mcax_t *mcax);
/* One side connects; the other needs no call. A context may connect to itself. */
mcax_status_t mcax_connect(mcax_t *mcax, const char *address, mcax_peer_t *peer, mcax_completion_t *done);
/* Does not wait. Completed sends are still delivered; all else with this peer fails, in every thread. */
mcax_status_t mcax_disconnect(mcax_t *mcax, mcax_peer_t peer);
/* The name of the component that carries messages to `peer`, or NULL once it is lost. */
const char *mcax_peer_transport(mcax_t *mcax, mcax_peer_t peer);

/* Called once for each lost peer, after its last message's callback. */
typedef void mcax_peer_lost_fn(void *arg, mcax_peer_t peer);
mcax_status_t mcax_on_peer_lost(mcax_t *mcax, mcax_peer_lost_fn *callback, void *arg);

/* Under mpirun, srun or another PMIx launcher: every process joins, then finds the others by rank. */
mcax_status_t mcax_join(mcax_t *mcax, uint32_t *rank, uint32_t *size, int timeout_ms);
mcax_status_t mcax_connect_rank(mcax_t *mcax, uint32_t rank, mcax_peer_t *peer, mcax_completion_t *done);

/* ---- Messages: any size; those from one thread to one peer with one tag arrive in order ---- */

/* Every tag but UINT64_MAX is the application's. Unreceived messages never hold up another tag. */
typedef struct {
    mcax_peer_t from;
    size_t size; /* as sent */
    uint64_t tag;
} mcax_message_t;

/* Complete when `data` may be reused, which for any size can be as late as the matching receive. */
mcax_status_t mcax_send(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                        mcax_completion_t *done);
/*
 * `message` may be NULL. What a lost peer had delivered is still received, within `leftover_budget`; if it died,
 * each tag's last messages may be missing, never earlier ones. A receive from MCAX_ANY_PEER fails only with the message
 * that it matched.
 */
mcax_status_t mcax_recv(mcax_t *mcax, mcax_peer_t from, uint64_t tag, void *data, size_t capacity,
                        mcax_message_t *message, mcax_completion_t *done);
/* Describes the next such message and leaves it queued, for whichever thread receives first. */
mcax_status_t mcax_probe(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_message_t *message, int timeout_ms);
/* Receives into `probed->size` bytes if the next queued message is as described. MCAX_BUSY if not: probe again. */
mcax_status_t mcax_recv_probed(mcax_t *mcax, const mcax_message_t *probed, void *data, mcax_completion_t *done);
/*
 * Copies `data` now and sends it, taking its place in the order then, once all that was started on `done`
 * since mcax_wait last gave a result has succeeded. If any of that failed, it is never sent.
 */
mcax_status_t mcax_notify(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                          mcax_completion_t *done);

/*
 * Active messages: `tag`, queued messages included, goes to the callback instead of mcax_recv; NULL undoes
 * that. `data` is host memory, lent for the call. For a message over `max_callback_size` it is NULL, and the
 * message stays queued for mcax_recv.
 */
typedef void mcax_message_fn(void *arg, const mcax_message_t *message, const void *data);
mcax_status_t mcax_on_message(mcax_t *mcax, uint64_t tag, mcax_message_fn *callback, void *arg);

/*
 * Runs the callbacks that are due, or waits for one; MCAX_TIMEOUT if none ran. Callbacks run here and nowhere
 * else, one at a time for each context. Inside one, timeouts count as 0 and done == NULL is MCAX_INVALID.
 */
mcax_status_t mcax_progress(mcax_t *mcax, int timeout_ms);
/*
 * For one event loop. *fd is always set and never changes; only poll it. After MCAX_OK it turns readable at the
 * next message, completion, confirmed revocation or lost peer. After MCAX_BUSY one came already: look, and arm again.
 */
mcax_status_t mcax_arm(mcax_t *mcax, int *fd);

/* ---- Regions: memory that peers read and write while its owner makes no call ---- */

typedef struct mcax_region mcax_region_t;
enum { MCAX_READ = 1, MCAX_WRITE = 2 };

/* Zeroed host memory that peers on this machine map directly: the fastest kind to register or send. */
mcax_status_t mcax_alloc(mcax_t *mcax, size_t size, void **memory);
/* MCAX_BUSY while a region covers any of it. Accepts NULL. */
mcax_status_t mcax_free(mcax_t *mcax, void *memory);

/* Cheap enough to do for each request. Regions may overlap. */
mcax_status_t mcax_register(mcax_t *mcax, void *memory, size_t size, unsigned access, mcax_region_t **region);
/* One word of printable ASCII: all that a peer needs for mcax_attach. It holds the address, so it is secret. */
const char *mcax_region_key(const mcax_region_t *region);
/*
 * Revokes the key. After MCAX_OK no peer reads or writes another byte, and `region` is gone.
 * After MCAX_TIMEOUT some peer has not confirmed yet: keep the memory and call again.
 */
mcax_status_t mcax_deregister(mcax_region_t *region, int timeout_ms);

/* ---- One-sided operations: unordered while unfinished; complete once the bytes are in place ---- */

typedef struct mcax_remote mcax_remote_t;

/* Connects to the owner where needed. Every thread may use the one `remote`. */
mcax_status_t mcax_attach(mcax_t *mcax, const char *key, mcax_remote_t **remote, mcax_completion_t *done);
/* Unfinished operations on it still complete. Accepts NULL. */
void mcax_detach(mcax_remote_t *remote);
mcax_peer_t mcax_remote_owner(const mcax_remote_t *remote);
size_t mcax_remote_size(const mcax_remote_t *remote);
/* How the bytes travel, as "component:method", such as "smcuda:mapped", "smcuda:cuda_ipc" or "ucx:messages". */
const char *mcax_remote_path(const mcax_remote_t *remote);

mcax_status_t mcax_put(mcax_remote_t *remote, uint64_t offset, const void *data, size_t size, mcax_completion_t *done);
mcax_status_t mcax_get(mcax_remote_t *remote, uint64_t offset, void *data, size_t size, mcax_completion_t *done);

/* Many blocks in one call, in no order. `local` counts from `base`, within one allocation. One bad span
 * fails the call before any byte moves. The list may be reused on return. */
typedef struct {
    uint64_t local, remote, size;
} mcax_span_t;

mcax_status_t mcax_putv(mcax_remote_t *remote, const void *base, const mcax_span_t *spans, size_t count,
                        mcax_completion_t *done);
mcax_status_t mcax_getv(mcax_remote_t *remote, void *base, const mcax_span_t *spans, size_t count,
                        mcax_completion_t *done);

/* On an aligned 4- or 8-byte word of host memory, with MCAX_READ | MCAX_WRITE. They are sequentially consistent
 * with every peer's, whatever its transport, and with the owner's C11 atomics. `old` may be NULL. */
typedef enum { MCAX_ADD, MCAX_AND, MCAX_OR, MCAX_XOR, MCAX_SWAP } mcax_atomic_op_t;

mcax_status_t mcax_atomic(mcax_remote_t *remote, uint64_t offset, size_t width, mcax_atomic_op_t op, uint64_t value,
                          uint64_t *old, mcax_completion_t *done);
mcax_status_t mcax_compare_swap(mcax_remote_t *remote, uint64_t offset, size_t width, uint64_t expected, uint64_t value,
                                uint64_t *old, mcax_completion_t *done);

#ifdef __cplusplus
}
#endif

#endif
