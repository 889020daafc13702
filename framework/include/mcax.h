/*
 * mcax moves host and GPU memory between processes: tagged messages, one-sided puts and gets, and atomics.
 *
 * Rules that hold for every function:
 *   Results     A function returns MCAX_OK or a negative mcax_status_t, of which later releases may add more.
 *               mcax_last_error() gives the cause. The library never exits, aborts on bad input, prints to stdout or
 *               installs a signal handler.
 *   Threads     Any thread may call any function. There are no workers or endpoints to manage. An object must not be in
 *               use by another thread while it is destroyed.
 *   Buffers     A data pointer may be host or GPU memory, registered or not. No GPU work may be pending on a buffer at
 *               the call, unless mcax_after_stream orders the operation after that work. Once the operation is
 *               complete, every CUDA stream sees its bytes.
 *   Completion  A function that takes `done` starts an operation, which then finishes with no further call, even if the
 *               thread exits. Its buffers and outputs belong to the library until mcax_wait(done) returns anything but
 *               MCAX_TIMEOUT. After that no process accesses them, even after a failure. A failed transfer may have
 *               moved any of its bytes. With done == NULL the call itself waits. A call that returns an error has
 *               started nothing, and mcax_wait(done) reports the error too.
 *   Timeouts    They are in milliseconds; 0 polls once, and MCAX_FOREVER has no limit. mcax never times out a peer that
 *               it reaches through a Unix socket, as is usual on one machine. If that peer is stopped, as in a
 *               debugger, the operations and deregistrations that need it wait until it resumes or dies.
 *   Strings     Input strings are copied. A returned string lives as long as the object that it describes. White space
 *               around an address or key is ignored; any other change gives MCAX_INVALID.
 *   Fork        A child must not use or close its parent's context, and faults if it touches mcax_alloc memory. It may
 *               open a context of its own. A component that cannot survive a fork (UCX or CUDA, once the parent has
 *               started it) is left out of that context, and says so as its reason.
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
    MCAX_DENIED = -7,      /* the access is outside the region, or its rights do not allow it */
    MCAX_TRUNCATED = -8,   /* the message was longer than the buffer, which holds its start */
    MCAX_CANCELLED = -9,   /* withdrawn by mcax_cancel or mcax_abort, or by closing the context */
    MCAX_BUSY = -10,       /* still in use */
    MCAX_UNSUPPORTED = -11,
    MCAX_SYSTEM = -12 /* the OS, the CUDA driver or UCX failed */
} mcax_status_t;

#define MCAX_FOREVER (-1)

/* Gives the version of the library that is loaded. Returns a constant string, such as "0.1.0". */
const char *mcax_version(void);
/* Gives the name of a status. Returns a constant string, such as "MCAX_TIMEOUT", and never NULL. */
const char *mcax_status_name(mcax_status_t status);
/*
 * Gives the error message of this thread's latest failed call: what went wrong, and what to change. Returns a string
 * that is never NULL, and stays valid until the thread's next failed call.
 */
const char *mcax_last_error(void);

/* ---- Contexts ---- */

/* A context owns its peers, its regions and a progress thread. One for each process is enough. */
typedef struct mcax mcax_t;

/*
 * Opens a context. It reads the parameters, and loads and selects the components. End the context with mcax_close.
 * `settings` is NULL, or a NULL-terminated list of "name=value" parameters, which override the environment.
 */
mcax_status_t mcax_open(const char *const *settings, mcax_t **mcax);

/*
 * Takes one line of the log, as stderr would show it but with no newline; `line` is valid only during the call. `level`
 * is 0 for a warning, and otherwise the lowest value of the parameter `verbose` that logs the line.
 *
 * It may run in any thread, the library's included, but in one at a time for each context. It may run with the
 * context's lock held, so it must be brief, must not call mcax, and must not wait for anything that a caller of mcax
 * may hold, such as an interpreter's lock.
 */
typedef void mcax_log_fn(void *arg, int level, const char *line);
/*
 * Sends this context's log to a callback instead of stderr. NULL restores stderr. Once this call, or mcax_close with
 * MCAX_OK, has returned, the previous callback is not running and is never called again. Nor is it called in a forked
 * child. UCX has one log for the whole process, whose lines go to the oldest open context that uses UCX.
 */
mcax_status_t mcax_on_log(mcax_t *mcax, mcax_log_fn *callback, void *arg);
/* Opens a context as mcax_open does, with the log's callback in place, so that it gets the warnings of the open too. */
mcax_status_t mcax_open_with_log(const char *const *settings, mcax_log_fn *callback, void *arg, mcax_t **mcax);

/* Receives the error that one setting would have given mcax_open. The text is valid only during the call. */
typedef void mcax_bad_setting_fn(void *arg, const char *error);
/*
 * Opens a context in spite of bad settings, for tools that look for them, as `mcax info` does. A bad value gives way to
 * the default, and a bad line or file, or a component that rejects its settings, is skipped. Before this call returns,
 * it passes each such error to `callback`, even if it then fails for another reason.
 */
mcax_status_t mcax_open_lenient(const char *const *settings, mcax_bad_setting_fn *callback, void *arg, mcax_t **mcax);

/*
 * Closes a context. It cancels unfinished operations, delivers completed sends, revokes every region, and frees the
 * context with every object made from it. MCAX_TIMEOUT means that some peer has not confirmed the close and may still
 * access memory: keep every buffer, and call it again or exit. `mcax` may be NULL.
 *
 * Completed sends are lost if the peer or the network fails first. That does not fail the call; if a peer times out
 * meanwhile, a warning is logged. The same holds for mcax_disconnect. Only a reply proves that a message has arrived.
 *
 * Over RDMA this call and mcax_shutdown, like mcax_deregister, may take up to a second past the timeout to unpin
 * memory.
 */
mcax_status_t mcax_close(mcax_t *mcax, int timeout_ms);
/*
 * Ends a context's work without freeing it. It does all that mcax_close does except free anything, for languages that
 * destroy objects in any order. Every object and all mcax_alloc memory stay valid until mcax_close. Every wait returns,
 * and no new operation starts. After MCAX_OK, neither the library nor any peer accesses the application's buffers.
 */
mcax_status_t mcax_shutdown(mcax_t *mcax, int timeout_ms);
/* Gives a parameter's value in effect, or a counter's current value. `name` is one that `mcax info` lists. */
mcax_status_t mcax_get_param(mcax_t *mcax, const char *name, const char **value);
mcax_status_t mcax_get_counter(mcax_t *mcax, const char *name, uint64_t *value);

/* The library owns this struct and may add fields at its end. */
typedef struct {
    const char *framework, *name, *version, *file;
    int priority;
    const char *unused_because; /* why the component is not used; NULL if it is selected */
    const char *remark;         /* how a selected component can run here, such as "by RDMA on mlx5_0:1"; or NULL */
} mcax_component_info_t;

/*
 * Lists the components that were found, each framework's by falling priority. Returns the component at `index`, which
 * counts from 0, or NULL past the last.
 */
const mcax_component_info_t *mcax_component_info(mcax_t *mcax, size_t index);

/*
 * The library owns the next two structs as well. `component` is NULL for a parameter or counter that belongs to a whole
 * framework or to the core.
 */
typedef struct {
    const char *name, *framework, *component;
    const char *type, *allowed, *default_text, *help;
    const char *value, *source;
    int level; /* who needs it: from 1, for every user, to 9, for developers */
} mcax_param_info_t;

typedef struct {
    const char *name, *framework, *component, *help;
} mcax_counter_info_t;

/*
 * Lists the parameters, the counters, or the parameter files that were read. Returns the one at `index`, which counts
 * from 0, or NULL past the last.
 */
const mcax_param_info_t *mcax_param_info(mcax_t *mcax, size_t index);
const mcax_counter_info_t *mcax_counter_info(mcax_t *mcax, size_t index);
const char *mcax_param_file(mcax_t *mcax, size_t index);

/*
 * Describes the context's state now, as "json", "prometheus" or "text". Free *text with free(). It holds no secret.
 *
 * For each peer it has the host and pid, the transport, the operations and bytes by the path that they really took, the
 * failures, and the number and greatest age of the unfinished operations and queued messages. For each region it has
 * the size and the holders, which for a revoked one are those that have yet to confirm. Other threads' traffic goes on
 * meanwhile. `mcax status` shows the same from outside the process.
 */
mcax_status_t mcax_report(mcax_t *mcax, const char *format, char **text);

typedef struct mcax_sliced_wait mcax_sliced_wait_t;
/*
 * Makes several timeouts one wait, in reports and for warn_after. It is for a thread that cuts a long probe or signal
 * wait into short calls, as to handle signals. The next such call that blocks in this thread, and all its repetitions,
 * count as one wait that began `waited_ms` ago. It stays listed between them. So call this after the first timeout.
 */
mcax_status_t mcax_sliced_wait_begin(mcax_t *mcax, int waited_ms, mcax_sliced_wait_t **wait);
/* Ends a sliced wait, and frees it. Accepts NULL. mcax_close frees those that are left. */
void mcax_sliced_wait_end(mcax_sliced_wait_t *wait);

/* ---- Completions ---- */

/*
 * A completion tracks any number of unfinished operations, and can be reused. Only one thread at a time may use it, but
 * that need not always be the same thread.
 */
typedef struct mcax_completion mcax_completion_t;

/* Makes a completion, with no operation on it. Free it with mcax_completion_destroy, or leave it to mcax_close. */
mcax_status_t mcax_completion_create(mcax_t *mcax, mcax_completion_t **done);
/* Frees a completion. `done` may be NULL. Returns MCAX_BUSY while an operation on it is unfinished. */
mcax_status_t mcax_completion_destroy(mcax_completion_t *done);
/*
 * Waits until every operation on `done` has finished, and returns the first error among them. That clears the error, so
 * the next wait does not report it again. The thread spins briefly, and then sleeps.
 */
mcax_status_t mcax_wait(mcax_completion_t *done, int timeout_ms);
/*
 * Withdraws the operations on `done` that can still be withdrawn: unmatched receives and sends, unfinished connects and
 * attaches, unsent notifications, and any other operation that has not begun to move data. The rest finish normally.
 * Call mcax_wait afterwards: it returns MCAX_CANCELLED if anything was withdrawn.
 */
mcax_status_t mcax_cancel(mcax_completion_t *done);
/*
 * Withdraws or stops the operations on a completion. It does what mcax_cancel does, and what is moving stops at its
 * next chunk; any of its bytes may have moved. Call mcax_wait afterwards. That wait needs no answer from the peer,
 * unless the buffer is exposed to it (a large send that the receiver may read directly) or the btl still holds it (a
 * zero-copy send, a posted RDMA request); mcax_disconnect ends the second kind. The peer stays connected.
 *
 * An aborted put or atomic may still reach the remote; only the owner's mcax_deregister stops that. A receive that is
 * aborted in mid-message loses that message, and its send gives MCAX_CANCELLED unless it has completed. A send that is
 * aborted in mid-message is either received whole, or the receive that has matched it gives MCAX_CANCELLED.
 */
mcax_status_t mcax_abort(mcax_completion_t *done);
/*
 * Stops the one-sided operations on a completion. It is mcax_abort for the puts, gets and atomics on `done`, and
 * mcax_cancel for the rest, so that no message is lost.
 */
mcax_status_t mcax_abort_one_sided(mcax_completion_t *done);
/*
 * Orders later operations after a CUDA stream. Those on `done` begin only after the work now queued on this CUstream
 * has finished. It does not block. After several calls, operations wait for all of those streams. A NULL `cuda_stream`
 * is the legacy default stream of the caller's current CUDA context. If the call fails, no operation begins on `done`
 * until mcax_wait has reported that.
 *
 * A direct GPU copy may be queued behind the stream at once. Nothing withdraws it then, so mcax_cancel, mcax_abort,
 * mcax_close and the owner's mcax_deregister take effect only after the stream. wait_on_gpu=false prevents that.
 */
mcax_status_t mcax_after_stream(mcax_completion_t *done, void *cuda_stream);
/*
 * Orders later operations after a stream of a given GPU. It is mcax_after_stream, for a stream of the GPU that holds
 * `gpu_memory`. A NULL `cuda_stream` is that GPU's legacy default stream, whatever the caller's current CUDA context,
 * and even if it has none.
 */
mcax_status_t mcax_after_stream_of(mcax_completion_t *done, void *cuda_stream, const void *gpu_memory);
/*
 * Checks that a pointer is GPU memory. It is for a caller that knows `memory` to be on a device. Returns
 * MCAX_UNSUPPORTED, with the reason, unless an accelerator recognises it as GPU memory. Any other call would take it
 * for host memory, and the process would crash. An address that the driver has reserved, and at which nothing is
 * mapped, gives MCAX_INVALID here as in every call.
 */
mcax_status_t mcax_check_gpu_memory(mcax_t *mcax, const void *memory);

/*
 * Makes every peer close this process's idle GPU allocations: those that it keeps open after a message. It completes
 * when all have done so or are lost. Freeing such an allocation then releases its memory. One that a peer has attached,
 * or is still copying, stays open until that ends.
 */
mcax_status_t mcax_evict_gpu_imports(mcax_t *mcax, mcax_completion_t *done);

/* ---- Completion queues: which of many completions has finished, in constant time for each ---- */

typedef struct mcax_queue mcax_queue_t;

/* Makes an empty completion queue. Add completions with mcax_queue_watch, and learn of them with mcax_queue_take. */
mcax_status_t mcax_queue_create(mcax_t *mcax, mcax_queue_t **queue);
/* Frees a completion queue, and forgets its watches and its cookies. `queue` may be NULL. */
void mcax_queue_destroy(mcax_queue_t *queue);
/*
 * Has a queue report when a completion has finished. Call it after starting the work. Once nothing on `done` is
 * unfinished, whether it succeeded or failed, `cookie` is queued, once; mcax_wait(done, 0) then gives the result. A
 * completion has one watch at a time, so this returns MCAX_BUSY until the previous cookie has been taken. Destroying
 * the completion drops its watch, and its cookie if that has not been taken.
 */
mcax_status_t mcax_queue_watch(mcax_queue_t *queue, mcax_completion_t *done, void *cookie);
/*
 * Takes the cookies of finished completions. It takes from 1 to `capacity` cookies, oldest first, or returns
 * MCAX_TIMEOUT with *count 0. A new cookie turns mcax_arm's descriptor readable, and mcax_arm returns MCAX_BUSY while
 * any is queued.
 */
mcax_status_t mcax_queue_take(mcax_queue_t *queue, void **cookies, size_t capacity, size_t *count, int timeout_ms);

/* ---- Peers ---- */

/*
 * Identifies one connection, whichever side made it. Connecting again gives the same id while the connection lasts, and
 * a new id after the peer is lost, that is, has closed, disconnected or died. An id is never reused.
 */
typedef uint64_t mcax_peer_t;
#define MCAX_ANY_PEER ((mcax_peer_t)0)

/*
 * Gives the peer that this thread's latest failed call concerned. After a wait has timed out, that is the peer of the
 * oldest unfinished operation. After a deregistration or a close has, it is the first that the message names. Returns
 * the peer's id, or MCAX_ANY_PEER if there is none.
 */
mcax_peer_t mcax_last_error_peer(void);

/*
 * Gives the context's address. Returns printable ASCII without spaces, to pass to peers by any means. It contains a
 * secret, so treat it as a password.
 */
const char *mcax_address(mcax_t *mcax);
/* Gives the TCP port on which the context listens. Returns the one that link_port has chosen, or 0 for none. */
int mcax_port(mcax_t *mcax);
/*
 * Gives a "HOST:PORT" that leads to the context. Returns that of link_advertise, or else its first IP address, or "" if
 * the context listens on no port. Unlike the address, it holds no secret.
 */
const char *mcax_host_port(mcax_t *mcax);
/*
 * Connects to another context by its address, and gives its id in *peer. One side connects; the other needs no call. A
 * context may connect to itself.
 *
 * Where the parameter `secret_file` gives both sides one secret, `address` may also be "HOST:PORT" or "[IPv6]:PORT".
 * The secret itself never crosses the network. If the peer has another secret or none, the result is MCAX_DENIED.
 */
mcax_status_t mcax_connect(mcax_t *mcax, const char *address, mcax_peer_t *peer, mcax_completion_t *done);
/*
 * Ends the connection to a peer. It does not wait. Completed sends are still delivered; every other operation with this
 * peer fails, in every thread. But if the btl still holds the buffer of an aborted operation half a second later, the
 * connection is cut, and the sends that the peer has not taken by then are lost.
 *
 * The side that disconnects drops what is still on its way to it, even if those sends have completed at the peer. The
 * same holds for mcax_close. So where both sides send, each should receive the other's last message first.
 */
mcax_status_t mcax_disconnect(mcax_t *mcax, mcax_peer_t peer);
/*
 * Names the transport (btl) that carries messages to a peer. Returns its name, "" while the peer connects, and NULL
 * once it is lost.
 */
const char *mcax_peer_transport(mcax_t *mcax, mcax_peer_t peer);

/* mcax_progress calls this once for each lost peer, after the callback for that peer's last message. */
typedef void mcax_peer_lost_fn(void *arg, mcax_peer_t peer);
/* Sets the callback for lost peers, which mcax_progress runs with `arg`. A NULL callback removes it. */
mcax_status_t mcax_on_peer_lost(mcax_t *mcax, mcax_peer_lost_fn *callback, void *arg);

/*
 * Joins a job of mpirun, srun or another PMIx launcher. It waits until every process has joined, and gives this one's
 * rank and the job's size. After MCAX_TIMEOUT, another call continues the wait.
 */
mcax_status_t mcax_join(mcax_t *mcax, uint32_t *rank, uint32_t *size, int timeout_ms);
/* Connects to the process that has this rank. It is mcax_connect for a context that has called mcax_join. */
mcax_status_t mcax_connect_rank(mcax_t *mcax, uint32_t rank, mcax_peer_t *peer, mcax_completion_t *done);

/* ---- Messages, of any size. Those from one thread to one peer with one tag arrive in order ---- */

/*
 * Describes a message. The application may use every tag but UINT64_MAX. There is no order between tags, and messages
 * that nobody receives never delay those of another tag.
 */
typedef struct {
    mcax_peer_t from;
    size_t size; /* the size that was sent, even if the receive truncated it */
    uint64_t tag;
} mcax_message_t;

/*
 * Sends a tagged message to a peer. A send is complete when `data` may be reused. Whatever its size, that may be only
 * once the peer has posted the matching receive.
 */
mcax_status_t mcax_send(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                        mcax_completion_t *done);
/*
 * Receives a tagged message. It takes the next with this tag from `from`, and describes it in `message`, which may be
 * NULL.
 *
 * Messages that arrived before their sender was lost can still be received, as far as `leftover_budget` keeps them. If
 * the sender died, the last messages of each tag may be missing, but there is no gap before a message that is received.
 * The loss of a peer fails a receive from MCAX_ANY_PEER only if that receive had already matched one of that peer's
 * messages; otherwise it keeps waiting.
 */
mcax_status_t mcax_recv(mcax_t *mcax, mcax_peer_t from, uint64_t tag, void *data, size_t capacity,
                        mcax_message_t *message, mcax_completion_t *done);
/*
 * Waits for a message that mcax_recv would match, and describes it without receiving it. The message is not reserved,
 * so another thread may receive it first.
 */
mcax_status_t mcax_probe(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_message_t *message, int timeout_ms);
/*
 * Starts a wait for a message. It is mcax_probe as an operation, for event loops. It finishes once such a message is
 * queued, and can be cancelled.
 */
mcax_status_t mcax_probe_later(mcax_t *mcax, mcax_peer_t from, uint64_t tag, mcax_message_t *message,
                               mcax_completion_t *done);
/*
 * Waits for a message whose tag matches in part. It is mcax_probe, for the earliest queued message whose tag equals
 * `tag` in the bits that `mask` has set.
 */
mcax_status_t mcax_probe_masked(mcax_t *mcax, mcax_peer_t from, uint64_t tag, uint64_t mask, mcax_message_t *message,
                                int timeout_ms);
/*
 * Drops queued messages by their tags. It drops every message that is queued now and whose tag equals `tag` in the bits
 * that `mask` has set, and frees its part of `eager_budget`. Their sends succeed. `count` receives their number, and
 * may be NULL. Neither this nor mcax_probe_masked sees the messages that go to a callback.
 */
mcax_status_t mcax_discard(mcax_t *mcax, mcax_peer_t from, uint64_t tag, uint64_t mask, size_t *count);
/*
 * Receives the message that mcax_probe described. `data` has `probed->size` bytes. Returns MCAX_BUSY if the next
 * message of that peer and tag is missing or has another size, as when another thread took it: probe again.
 */
mcax_status_t mcax_recv_probed(mcax_t *mcax, const mcax_message_t *probed, void *data, mcax_completion_t *done);
/*
 * Sends a message after earlier operations, for example to tell a region's owner that a put has finished. It copies
 * `data` at once. It sends the copy when every operation that was started on `done` before it, since mcax_wait last
 * returned a result, has succeeded. If any of them fails, the message is never sent. Among the messages of its tag, it
 * is ordered by the time at which it is sent, not by the time of this call.
 */
mcax_status_t mcax_notify(mcax_t *mcax, mcax_peer_t to, uint64_t tag, const void *data, size_t size,
                          mcax_completion_t *done);

/*
 * Active messages: messages with this tag, including those that have already arrived, go to the callback instead of
 * mcax_recv. A NULL callback undoes that. `data` is host memory, and is valid only during the callback. For a message
 * larger than `max_callback_size`, `data` is NULL and the message waits for mcax_recv.
 */
typedef void mcax_message_fn(void *arg, const mcax_message_t *message, const void *data);
/* Sets the callback for the messages of one tag, which mcax_progress runs with `arg`. A NULL callback removes it. */
mcax_status_t mcax_on_message(mcax_t *mcax, uint64_t tag, mcax_message_fn *callback, void *arg);

/*
 * Runs the pending callbacks, first waiting for one if there is none. Returns MCAX_TIMEOUT if none ran. Callbacks run
 * only inside this function, one at a time for each context. A callback cannot block: inside it, every timeout counts
 * as 0, and done == NULL gives MCAX_INVALID.
 */
mcax_status_t mcax_progress(mcax_t *mcax, int timeout_ms);
/*
 * Runs a limited number of pending callbacks. It is mcax_progress, but runs `limit` callbacks at most. While it has
 * left some due, mcax_arm returns MCAX_BUSY.
 */
mcax_status_t mcax_progress_some(mcax_t *mcax, size_t limit, int timeout_ms);
/*
 * Arms a descriptor for an event loop, of which a context supports one. *fd is set whatever the result, and never
 * changes; poll it, but do not read or close it. After MCAX_OK it turns readable at the next event: a message, a
 * completion, a confirmed revocation or a lost peer. MCAX_BUSY means that an event has happened since the previous
 * call, or that cookies or callbacks are left: check for work, and then arm again.
 */
mcax_status_t mcax_arm(mcax_t *mcax, int *fd);

/* ---- Regions: memory that peers read and write while its owner makes no call ---- */

typedef struct mcax_region mcax_region_t;
enum { MCAX_READ = 1, MCAX_WRITE = 2 };

/*
 * Allocates zeroed host memory that peers on this machine can map. It is the fastest kind to register or send. Returns
 * MCAX_NO_RESOURCE, and changes nothing, if the block would exceed a limit of the process or of its memory cgroup.
 */
mcax_status_t mcax_alloc(mcax_t *mcax, size_t size, void **memory);
/*
 * Frees a block from mcax_alloc. Returns MCAX_BUSY while a region covers any part of the block. Over RDMA it waits
 * until the block has been unpinned. So it does after a GPU has copied to or from the block, and that may wait for the
 * GPU. `memory` may be NULL.
 */
mcax_status_t mcax_free(mcax_t *mcax, void *memory);

/*
 * Makes a region of memory that peers can access. `access` holds their rights: MCAX_READ, MCAX_WRITE or both. Peers
 * attach by mcax_region_key, and mcax_deregister ends the region. It is cheap enough to do for each request. Regions
 * may overlap. Memory that starts in a block from mcax_alloc must end in that block.
 *
 * A peer's access that the mapping itself does not allow gives that peer MCAX_SYSTEM. Do not unmap the memory or change
 * its protection while it is registered.
 */
mcax_status_t mcax_register(mcax_t *mcax, void *memory, size_t size, unsigned access, mcax_region_t **region);

typedef struct {
    void *memory;
    size_t size;
} mcax_range_t;

/*
 * Makes one region of many ranges, such as all of a model's tensors: one key, one attach and one revocation. Offsets in
 * the region run through the ranges in order, with no gaps, so every call on a remote works on it, and a block may
 * cross from one range into the next. Ranges may be empty, may overlap, and may mix host and GPU memory. An atomic's
 * word must lie in one host range and be aligned there, else MCAX_INVALID.
 *
 * With `access` 0 no peer can attach (MCAX_DENIED); the region then serves only as the local side of a batch.
 */
mcax_status_t mcax_register_ranges(mcax_t *mcax, const mcax_range_t *ranges, size_t count, unsigned access,
                                   mcax_region_t **region);
/*
 * Gives the region's key. Returns printable ASCII without spaces, which is all that a peer needs for mcax_attach. It
 * contains the context's address, so treat it as a password too.
 */
const char *mcax_region_key(const mcax_region_t *region);
/*
 * Gives the region a name of up to 255 bytes, by which peers that share this context's `secret_file` attach it as
 * "HOST:PORT/NAME". Naming a second region alike moves the name to it; remotes that are attached keep the first. A
 * region may have several names. It loses them all when it is revoked, or when `name` is NULL.
 */
mcax_status_t mcax_region_name(mcax_region_t *region, const char *name);
/*
 * Revokes a region's key, and frees the region. After MCAX_OK no peer reads or writes another byte through it, and
 * `region` is freed. MCAX_TIMEOUT means that some peer has not confirmed the revocation yet, that a batch still uses
 * the region as its local side, or that the GPU is still copying a peer's staged put or get: keep the memory, and call
 * again. A peer on this machine that has not used a region of host memory for two seconds need not confirm, so it may
 * be stopped.
 *
 * Over RDMA it also unpins the memory, and first waits for the puts and gets whose buffers lie in it. Once no peer is
 * left to confirm, it allows a second for that, whatever the timeout.
 *
 * One setting for tests breaks this promise: with btl_ucx_rma=native over TCP, a lost peer's put can still arrive.
 */
mcax_status_t mcax_deregister(mcax_region_t *region, int timeout_ms);
/*
 * Starts to revoke a region. It is the wait of mcax_deregister as an operation, for event loops. It revokes the key,
 * and finishes once mcax_deregister, which must still be called, would return at once. Cancelling it ends the wait, not
 * the revocation.
 */
mcax_status_t mcax_revoke(mcax_region_t *region, mcax_completion_t *done);

/* ---- One-sided operations. Unfinished ones have no order; each is complete once its bytes are in place ---- */

/* A remote is this process's handle to a peer's region, like an unpacked rkey. */
typedef struct mcax_remote mcax_remote_t;

/*
 * Makes a remote from a region's key, first connecting to the owner if need be. All threads may share one remote.
 * `key` may also be "HOST:PORT/NAME"; see mcax_connect and mcax_region_name. An unknown name gives MCAX_REVOKED.
 */
mcax_status_t mcax_attach(mcax_t *mcax, const char *key, mcax_remote_t **remote, mcax_completion_t *done);
/*
 * Makes a remote without waiting for its owner. It checks the key and returns at once. Operations on the remote wait
 * for the attach, and fail with it if it fails. The key carries the size and the rights, so operations are checked at
 * the call. The path is "" until the attach ends. A remote whose attach has failed stays failed; to try again, make
 * another. "HOST:PORT/NAME" tells neither the size nor the rights, so it gives MCAX_INVALID here.
 *
 * Nothing is sent before the first operation or mcax_remote_owner. That gives the peer's id at once, and messages may
 * be sent to and received from it while the connection is being made.
 */
mcax_status_t mcax_attach_later(mcax_t *mcax, const char *key, mcax_remote_t **remote);
/* Releases a remote. Unfinished operations on it still complete. `remote` may be NULL. */
void mcax_detach(mcax_remote_t *remote);
/*
 * Gives the peer that owns a remote's region. Returns its id, or MCAX_ANY_PEER and an error if the call has to start
 * the attach, and the context is closing or out of memory.
 */
mcax_peer_t mcax_remote_owner(const mcax_remote_t *remote);
/* Gives the size of a remote's region. Returns the bytes of all of its ranges together. */
size_t mcax_remote_size(const mcax_remote_t *remote);
/*
 * Gives the number or the size of a remote's ranges. The key has both. Returns how many ranges the owner registered, or
 * the size that all of them have, which is 0 if they differ.
 */
size_t mcax_remote_range_count(const mcax_remote_t *remote);
size_t mcax_remote_range_size(const mcax_remote_t *remote);
/*
 * Tells how a remote's bytes travel. Returns "component:method", such as "smcuda:mapped", "smcuda:cuda_ipc" or
 * "ucx:messages". Where the ranges of a region differ in that, it is the path that most of the region's bytes take.
 */
const char *mcax_remote_path(const mcax_remote_t *remote);
/*
 * Tells why a remote has a slower path: why some of the region is not reached by RDMA, or is GPU memory that has to be
 * staged. Returns the words of the side that found the obstacle, or "" if there is none, or if the transport has no
 * such path. The text lasts as long as the remote.
 */
const char *mcax_remote_path_reason(const mcax_remote_t *remote);

/*
 * Writes bytes to a peer's region. It copies `size` bytes from `data` to `offset` in the region, which needs
 * MCAX_WRITE. The owner makes no call and is not told; mcax_notify and mcax_put_signal tell it. Returns MCAX_DENIED for
 * an access outside the region or its rights, and MCAX_REVOKED once the owner has deregistered it.
 */
mcax_status_t mcax_put(mcax_remote_t *remote, uint64_t offset, const void *data, size_t size, mcax_completion_t *done);
/*
 * Reads bytes from a peer's region. It copies `size` bytes from `offset` in the region, which needs MCAX_READ, to
 * `data`. The owner makes no call. Returns MCAX_DENIED for an access outside the region or its rights, and MCAX_REVOKED
 * once the owner has deregistered it.
 */
mcax_status_t mcax_get(mcax_remote_t *remote, uint64_t offset, void *data, size_t size, mcax_completion_t *done);

/*
 * One block of a vectored put or get. `local` is an offset from `base`, and `remote` an offset into the region. The
 * local blocks of one call must all lie in one allocation, and are copied in no particular order. One invalid span
 * fails the whole call before any byte moves. The array of spans may be reused as soon as the call returns.
 */
typedef struct {
    uint64_t local, remote, size;
} mcax_span_t;

/* Writes or reads many blocks of a peer's region. It is mcax_put or mcax_get for each of `count` spans. */
mcax_status_t mcax_putv(mcax_remote_t *remote, const void *base, const mcax_span_t *spans, size_t count,
                        mcax_completion_t *done);
mcax_status_t mcax_getv(mcax_remote_t *remote, void *base, const mcax_span_t *spans, size_t count,
                        mcax_completion_t *done);

/* Repeats `count` times. Each repeat lies `local` bytes further on in the local region, and `remote` in the remote. */
typedef struct {
    uint64_t count, local, remote;
} mcax_stride_t;

enum { MCAX_MAX_STRIDES = 4 };

/*
 * A batch: every span is repeated by every combination of the strides. So a request's blocks in a KV cache are one span
 * each, a first stride steps through the layers, and a second through the tokens where the reader wants only some of
 * the heads. A stride whose count is 0 leaves nothing to move.
 */
typedef struct {
    mcax_region_t *local; /* each span's `local` is an offset in it. Its rights do not matter */
    mcax_remote_t *remote;
    const mcax_span_t *spans;
    size_t span_count;
    const mcax_stride_t *strides; /* NULL for none */
    size_t stride_count;
} mcax_batch_t;

/*
 * Reads or writes batches of strided blocks. All of them are checked before any byte moves: one that leaves its remote
 * gives MCAX_DENIED, and one that leaves its local region, or whose strides overflow, MCAX_INVALID. The lists may be
 * reused on return. Memory, time to start and bytes of description on the wire grow with the spans given, not with
 * their repeats. The remotes may have different owners. Deregistering a local region waits for the operations that use
 * it.
 */
mcax_status_t mcax_read(const mcax_batch_t *batches, size_t count, mcax_completion_t *done);
mcax_status_t mcax_write(const mcax_batch_t *batches, size_t count, mcax_completion_t *done);

/* What an atomic does to its word. MCAX_SWAP replaces it. */
typedef enum { MCAX_ADD, MCAX_AND, MCAX_OR, MCAX_XOR, MCAX_SWAP } mcax_atomic_op_t;

/*
 * Updates a word of a peer's region atomically. It applies `op` with `value` to the word at `offset`. The word is
 * aligned host memory, its `width` is 4 or 8, and the region has both MCAX_READ and MCAX_WRITE. `old` receives the
 * word's previous value, and may be NULL.
 *
 * Atomics are sequentially consistent with every peer's atomics, whatever its transport, and with the owner's C11
 * atomics.
 */
mcax_status_t mcax_atomic(mcax_remote_t *remote, uint64_t offset, size_t width, mcax_atomic_op_t op, uint64_t value,
                          uint64_t *old, mcax_completion_t *done);
/*
 * Replaces a word of a peer's region if it has the expected value. The rules of mcax_atomic hold. `old` receives the
 * word's previous value, so the word became `value` if that equals `expected`.
 */
mcax_status_t mcax_compare_swap(mcax_remote_t *remote, uint64_t offset, size_t width, uint64_t expected, uint64_t value,
                                uint64_t *old, mcax_completion_t *done);

/*
 * Writes bytes to a peer's region, and then signals. It is a put, and then an atomic on the 8-byte word at
 * `signal_offset`, which nobody sees before all the bytes. It takes one trip wherever the owner's side applies both.
 * The region needs both rights, and the bytes must not cover the word.
 */
mcax_status_t mcax_put_signal(mcax_remote_t *remote, uint64_t offset, const void *data, size_t size,
                              uint64_t signal_offset, mcax_atomic_op_t op, uint64_t value, mcax_completion_t *done);
/*
 * Waits for a word of a region to change. The owner waits until its 8-byte word at `offset` differs from *value, and
 * gets the new value there. It spins briefly and then sleeps. mcax_put_signal wakes it at once; any other change to the
 * word is seen within a millisecond or two. Another thread may deregister the region meanwhile, and the wait then gives
 * MCAX_REVOKED.
 */
mcax_status_t mcax_wait_signal(mcax_region_t *region, uint64_t offset, uint64_t *value, int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif
