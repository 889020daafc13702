/*
 * The btl (byte transfer layer) framework: the interface that a transport implements. A btl carries packets to a peer,
 * and may also reach the peer's memory directly.
 *
 * The core does tag matching, retries, fragmentation, rendezvous, flow control, bounds and rights checks, revocation
 * and atomics. Whatever a btl lacks or declines, the core does with packets, so the five required operations make a
 * complete transport.
 *
 *   Threads       The core calls every operation with the context's lock held, from any thread, so a btl needs no lock
 *                 or thread of its own. The exceptions are optional, and say so. An operation must not block; long work
 *                 goes into a task (mcax_task_t) or a job (mcax_job_t), which run without the lock. A btl may call the
 *                 mcax_btl_* functions only from inside an operation or a `finish`, except where a comment allows more.
 *   Re-entry      No mcax_btl_* function calls back into the btl.
 *   Errors        An operation fails with `return mcax_fail(status, ...)`, and that error message reaches the user.
 *
 * The names in this header, in the usual terms:
 *   operation     A function in the btl's table, mcax_btl_ops_t. What an application starts is called a request here.
 *   packet        What one `send` carries: a fixed header and up to `max_send_size` bytes of data.
 *   endpoint      The btl's state for one peer. The module is its state for one context.
 *   control link  The core's own socket to the peer, which exists before any btl connects.
 *   blob          An out-of-band message that a btl sends over the control link, usually for wire-up.
 *   data socket   A further TCP connection to the peer, which the core makes and authenticates at a btl's request.
 *   lane          The small number of the sending thread. Packets of one lane must stay in order. It is not a network
 *                 path, as UCX's lane is.
 *   lend, loan    A zero-copy send, and its completion cookie. mcax_btl_return reports the send completion.
 *   ticket        A packed rkey: the bytes that a peer needs in order to reach some memory directly.
 *   expose        Pack an rkey for one peer. A btl with no `register_memory` also registers the memory there.
 *   attach        Unpack an rkey. `detach` releases the unpacked rkey. mcax_attach is more than this: a round trip
 *                 to the target, after which the core calls `attach`.
 *   transfer      A one-sided put or get (RMA). The initiator starts it, and the target owns the memory. The receiver
 *                 of a rendezvous message is the initiator of a get from the sender's buffer.
 *   attend        Set polling: tells the btl whether application threads are spinning on `progress`.
 *   tidy          Trim idle resources.
 *   take          Inline receive: copies a small message straight from the btl to a blocking receive.
 *   forget        Segment freed.
 *   abandon       Abort transfers, after the peer is lost.
 *   segment       One block of shared memory from mcax_alloc.
 *   favour        An idle-time task, which runs only in an application thread that is waiting anyway.
 *   stream        In mcax_stream, a copy with non-temporal stores. It has nothing to do with CUDA streams.
 */
#ifndef MCAX_BTL_H
#define MCAX_BTL_H

#include <mcax/accelerator.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCAX_BTL_ABI 1
#define MCAX_BTL_COMPONENT(name) MCAX_COMPONENT("btl", MCAX_BTL_ABI, name)

/* The core's handle for one peer. It is valid from the call of `connect` until `disconnect` returns. */
typedef struct mcax_btl_peer mcax_btl_peer_t;

/* Facts about a peer. The core owns this struct, keeps it as long as the peer, and may add fields at its end. */
typedef struct {
    bool is_local;  /* the link is a Unix socket: the peer is on this machine and can receive descriptors */
    bool is_leader; /* true on exactly one side of the connection, for example to choose who listens */
    int pid;        /* the peer's pid; 0 if it is on another machine or in another PID namespace */
    /* The peer's and this side's end of the control link, as numeric IP addresses; loopback for a local peer. */
    const char *host, *own_host;
    /* What the core's messages call the peer, such as "pid 42 on node7", for the btl's own log lines. */
    const char *name;
} mcax_btl_peer_info_t;

/*
 * A protection domain: a set of connections that can all use the same memory registrations; see `register_memory`. The
 * btl owns this struct, and usually embeds it in a larger one.
 */
typedef struct {
    /*
     * The fewest bytes that a transfer or a message must move for its local host memory to get registered. The first
     * applies to a region or a segment, whose registration is kept. The second applies to any other buffer, whose
     * registration serves only once, and so has to cost less than a copy.
     */
    size_t min_size_to_cache, min_size_to_register;
    /* The core counts them here, with the lock held. Until this is 0 the domain must last, even with no endpoint. */
    size_t registrations;
} mcax_btl_domain_t;

/* The result of `connect`. The core owns this struct, and zeroes it before the call. */
typedef struct {
    void *endpoint;        /* the btl's state for this peer, which the operations below receive */
    size_t max_send_size;  /* the most bytes of data in one packet; at least MCAX_BTL_MIN_SEND_SIZE */
    size_t eager_limit;    /* messages up to this size are sent eagerly, and larger ones by rendezvous */
    bool takes_gpu_memory; /* `expose` and `transfer` accept GPU memory; if not, the core stages it on the host */
    size_t lend_threshold; /* the smallest packet data that the core sends with `lend` instead of `send` */
    /* For `gather`: the fewest bytes in the pieces of one packet, and the smallest block that is worth a piece. */
    size_t min_gather_size, min_piece_size;
    /*
     * NULL, or text that lasts as long as the endpoint: what the wire-up needs of the network, and the settings that
     * govern it. The core adds it to the error message if the wire-up times out.
     */
    const char *timeout_advice;
    /* NULL, or the domain in which memory must be registered for `expose` and `transfer`. Final once connected. */
    mcax_btl_domain_t *domain;
    /* NULL, or text that lasts as long as the endpoint: why `takes_gpu_memory` is false, for the staging warning. */
    const char *why_no_gpu_memory;
    /*
     * Set if the peer will never access this process's memory itself. The core then saves the descriptor by which it
     * would watch a local peer's end, and mcax_btl_peer_lives is always false. Final once connected.
     */
    bool is_packets_only;
    /*
     * NULL, or a string constant: why `attach` cannot reach this peer's ordinary host memory although it normally does,
     * and the cure. Leave it NULL if a setting has asked for that. The core warns once, when a large region or message
     * is affected, and clears it. Set it before the connection is reported.
     */
    const char *why_no_direct_access;
} mcax_btl_connection_t;

/* The core's header of a packet, which a btl carries unchanged. The first word is never 0. */
typedef struct {
    uint64_t words[3];
} mcax_btl_header_t;

/* In bytes: the least `max_send_size`, the largest packed rkey, and the largest blob. */
enum { MCAX_BTL_MIN_SEND_SIZE = 1024, MCAX_BTL_MAX_TICKET = 1000, MCAX_BTL_MAX_BLOB = 60000 };
/* What `take` returns when it has received nothing. */
enum { MCAX_BTL_NO_PACKET = -1, MCAX_BTL_OTHER_PACKET = -2 };

/*
 * Tells whether a packet is urgent. Returns true for one whose sender waits for an answer, such as a rendezvous request
 * or a put, so it must wake a receiver that is not polling. Any other packet can wait until the application next calls
 * mcax. A btl may treat every packet as urgent.
 */
static inline bool mcax_btl_is_urgent(const mcax_btl_header_t *header)
{
    return (header->words[0] & 0x80) != 0;
}

/* For `arm`: whether only urgent packets, or all packets, must make the descriptor readable. */
typedef enum { MCAX_WAKE_FOR_URGENT = 1, MCAX_WAKE_FOR_ALL = 2 } mcax_btl_wake_t;

/*
 * A segment: one block from mcax_alloc. It is the `size` bytes at `offset` in the file `fd`, which is sealed against
 * shrinking, and this process has it mapped at `base`. The core owns the descriptor. A context never reuses an id,
 * but a later segment may get the offset of one that was freed, or lie in another file.
 */
typedef struct {
    uint64_t id, offset, size;
    void *base;
    int fd;
} mcax_segment_t;

/*
 * Maps part of a file, shared, for reading and writing, at an address that lets huge pages back it. It is left out of
 * core dumps. A forked child has inaccessible memory in its place. Any thread may call it. Returns the address, or NULL
 * with errno set, and with mcax_last_error naming the limit that was hit.
 */
void *mcax_btl_map_file(int fd, uint64_t offset, size_t size);
/* Unmaps all of a mapping from mcax_btl_map_file, for which munmap must not be used. It accepts NULL. */
void mcax_btl_unmap_file(void *base, size_t size);
/*
 * Maps part of a file as mcax_btl_map_file does, but is undone with munmap. A forked child has a hole in its place,
 * which the child's own mappings may fill. Returns the address, or NULL with errno set.
 */
void *mcax_map_shared(int fd, uint64_t offset, size_t size);
/*
 * Duplicates a descriptor so that no child inherits it, by fork or exec. Any thread may call it. Returns the duplicate,
 * or -1 with errno set.
 */
int mcax_btl_dup_private(int fd);
/* Closes a duplicate from mcax_btl_dup_private, which nothing else may do. It accepts -1. Any thread may call it. */
void mcax_btl_close_private(int fd);

/* Local memory that is registered with a btl, and the btl's own state for it. */
typedef struct {
    void *base;
    size_t size;
    void *handle;
} mcax_btl_registration_t;

/* The memory for `expose` or `register_memory`. This struct is valid only during that call. */
typedef struct {
    void *base;
    size_t size;
    const mcax_segment_t *segment; /* the segment that contains the whole range, or NULL */
    /*
     * True for the buffer of a rendezvous send, false for a region. The peer reads a message only once, so a costly
     * registration does not pay for a small one.
     */
    bool is_message;
    const mcax_gpu_memory_t *gpu; /* the GPU allocation that contains the range; NULL for host memory */
    /* Always false. The path of a message does not depend on whether its call has a completion; see `set_waiting`. */
    bool is_attended;
    /* For `register_memory`: nothing is known to write the memory, so it may well be a mapping of a file. */
    bool is_only_read;
    /* For `expose` on a connection that has a domain: a registration that contains the memory, until `unexpose`. */
    const mcax_btl_registration_t *registration;
} mcax_btl_memory_t;

/* The result of `attach`: an unpacked rkey. The core zeroes this struct before the call. */
typedef struct {
    void *handle; /* the btl's own state, which `transfer` and `detach` receive */
    /*
     * NULL, or an address at which any thread of this process can load and store the memory. The core may then access
     * it directly, without calling `transfer`.
     */
    void *mapped;
    const char *method;    /* a string constant: what follows the colon in mcax_remote_path */
    mcax_gpu_queue_t *gpu; /* set if `mapped` is GPU memory; the core then makes the copies, on this queue */
    /*
     * NULL, or a flag that any thread or process may change at any time. While it is true, the core sends a put or get
     * of at most `packet_limit` bytes from a host buffer in packets, and does not call `transfer`.
     */
    const bool *prefers_packets;
    size_t packet_limit;
} mcax_btl_attachment_t;

/* One call of `import_gpu`. The core owns this struct and the rkey, and keeps both valid until the import has ended. */
typedef struct {
    const void *ticket;
    size_t ticket_size, size; /* as for `attach` */
    /* The memory must be mapped for this queue's GPU, since the copies will run there. If NULL, the btl chooses. */
    mcax_gpu_queue_t *queue;
    mcax_btl_attachment_t attachment; /* the result */
    void *btl_state;                  /* NULL at first. The btl may set it, for `cancel_import` */
} mcax_btl_import_t;

/*
 * One put or get. The core owns this struct and the spans, and keeps both valid until the transfer is complete. It has
 * already checked the bounds and the access rights.
 */
typedef struct {
    bool is_put;
    char *base; /* the local buffer: a span's `local` is an offset from here */
    /* A span's `remote` is an offset into the attached memory. No span is empty, and adjacent ones are merged. */
    const mcax_span_t *spans;
    size_t count;
    uint64_t bytes;        /* the sum of the spans' sizes */
    unsigned lane;         /* of the thread that started the request */
    mcax_gpu_queue_t *gpu; /* the queue of the local buffer if that is GPU memory, else NULL */
    /* Those that the local buffer lies in, if any. They are sorted by address, and do not overlap. */
    const mcax_btl_registration_t *registrations;
    size_t registration_count;
    void *btl_state; /* NULL at first. The btl may set it, for `withdraw` */
} mcax_transfer_t;

/* The most pieces in a packet, the most bytes in its lead, and the most data sockets for one peer. */
enum { MCAX_BTL_MAX_PIECES = 1024, MCAX_BTL_MAX_LEAD = 16 << 10, MCAX_BTL_MAX_SOCKETS = 17 };

/*
 * The data of a packet that is sent from, or received into, the application's memory: `lead_size` bytes of the core's
 * own, followed by the pieces.
 */
typedef struct {
    const void *lead;
    size_t lead_size;
    struct iovec *pieces; /* none is empty */
    size_t count;
    size_t size;       /* the sum of the pieces' sizes */
    const void *owner; /* names the memory that the pieces lie in, for `recall`. Never NULL */
} mcax_btl_pieces_t;

/* Where a context listens for a btl's data sockets, if not beside its control links. */
typedef struct {
    const char *interfaces;     /* as in link_interfaces, or NULL for that parameter's value */
    int first_port, port_count; /* the ports to choose from; 0 and 0 for any */
    const char *settings;       /* the btl's parameters that give these, for error messages */
} mcax_btl_listen_t;

typedef struct {
    uint32_t size; /* sizeof(mcax_btl_ops_t) */

    /* ---- Required ---- */

    /*
     * Creates the endpoint for a peer and fills `connection`. The core calls it on both sides at about the same time.
     * It returns one of:
     *   MCAX_OK    The endpoint can send and receive packets.
     *   MCAX_BUSY  Wire-up continues, and the btl will call mcax_btl_connected or mcax_btl_failed. `connection` must be
     *              filled already.
     *   any other  The btl declines this peer, and the core tries the next btl. `disconnect` is not called. The
     *              status counts as it does for mcax_btl_failed.
     */
    mcax_status_t (*connect)(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                             mcax_btl_connection_t *connection);
    /*
     * Frees the endpoint. After it returns, the btl must deliver no packet from this peer and write no memory for it.
     * The core has first ended every transfer and task, and called every `detach` and `unexpose`.
     */
    void (*disconnect)(void *endpoint);
    /*
     * Sends one packet. It returns one of:
     *   MCAX_OK    The btl has copied the header and the data. The packet will arrive exactly once, after the earlier
     *              packets of its lane, with no further call but `progress`.
     *   MCAX_BUSY  There is no room. The btl has kept nothing, and the core will try again.
     *   any other  The connection has failed, and the core treats the peer as lost.
     *
     * Each live thread has a lane of its own, and lane 0 carries the core's own replies. A btl that keeps all its
     * packets in order can ignore lanes.
     */
    mcax_status_t (*send)(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                          size_t size);
    /*
     * Polls all of the module's endpoints, and passes the packets that have arrived to mcax_btl_deliver. It may stop
     * after a bounded amount, so that other peers and threads get a turn. Returns whether it did any work.
     */
    bool (*progress)(void *module);
    /*
     * Prepares for a time in which no thread calls `progress`, as ucp_worker_arm does. It returns one of:
     *   MCAX_OK    *fd will turn readable when a packet of the kind that `wake` names arrives, when there is room again
     *              after a `send` returned MCAX_BUSY, or when `progress` has any other work. The btl owns the
     *              descriptor, and must give the same one every time, or -1 until it has any.
     *   MCAX_BUSY  There is such work already, so the core calls `progress` instead of sleeping.
     */
    mcax_status_t (*arm)(void *module, mcax_btl_wake_t wake, int *fd);

    /* ---- Optional ---- */

    /*
     * Receives a blob that the peer's btl passed to mcax_btl_send_blob. `data` and `fd` are valid only during the call,
     * so duplicate the descriptor to keep it.
     *
     * `fd` is -1 if the peer sent no descriptor. It is also -1 if the peer sent one that the kernel dropped, because
     * this process has no descriptor left or too many are in flight. So where a blob should have come with a
     * descriptor, report MCAX_NO_RESOURCE and not a protocol error.
     */
    void (*blob)(void *endpoint, const void *data, size_t size, int fd);
    /*
     * Returns the address to which the next `send` of `size` bytes would copy its data, or NULL if that `send` would
     * return MCAX_BUSY. The core may assemble the data there and pass the same address as `data`, which saves a copy.
     * The core need not send anything afterwards.
     */
    void *(*reserve)(void *endpoint, unsigned lane, size_t size);
    /*
     * Zero-copy send, for packets of at least `lend_threshold` bytes. It is like `send`, but the btl may go on reading
     * `data` after it returns; only the header must be copied. After MCAX_OK, the btl must pass `loan` to
     * mcax_btl_return exactly once, when it has finished with `data`. That may be during this call, and must be no
     * later than during `disconnect`. After any other status it must not.
     */
    mcax_status_t (*lend)(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size,
                          void *loan);
    /*
     * Set polling: a hint that application threads have begun, or have all ceased, to call `progress` in a tight loop.
     * A btl can publish this to its peers, since a polling process answers packets quickly.
     */
    void (*attend)(void *module, bool is_polling);
    /*
     * Trim idle resources: frees the endpoint's buffers and cache entries that have not been used lately. The core
     * calls it about a second after mcax_btl_tidy_later. Return true to be called again after another second.
     */
    bool (*tidy)(void *endpoint);

    /*
     * At the target: registers `memory` for access by this peer, and packs its rkey into `ticket`, in at most
     * MCAX_BTL_MAX_TICKET bytes. The core carries those bytes to the peer's `attach`. If there is state to free later,
     * set *exposure, which is NULL on entry.
     *
     * After MCAX_OK the core assumes that the peer can access the memory until the peer confirms that it has stopped,
     * or is dead; a revocation waits for that. After any failure the data travels in packets instead. For GPU memory,
     * fail through mcax_fail, since the user is told why the data is staged through the host.
     */
    mcax_status_t (*expose)(void *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                            void **exposure);
    /* Undoes `expose`, once the peer has stopped using the memory or is gone. Called only if *exposure was set. */
    void (*unexpose)(void *endpoint, void *exposure);
    /* Segment freed: mcax_free is about to unmap this segment, so drop whatever the btl has cached for it. */
    void (*forget)(void *module, const mcax_segment_t *segment);

    /*
     * At the initiator: unpacks an rkey from the peer's `expose`, for memory of `size` bytes, and fills `attachment`.
     * `ticket` is valid only during the call. After any failure the data travels in packets instead.
     */
    mcax_status_t (*attach)(void *endpoint, const void *ticket, size_t ticket_size, size_t size,
                            mcax_btl_attachment_t *attachment);
    /* Releases an unpacked rkey. No transfer on it is outstanding, and no thread uses `mapped` any more. */
    void (*detach)(void *endpoint, void *handle);
    /*
     * The peer is about to free this range of its GPU memory, given in the peer's addresses. Close every cached import
     * that overlaps it: at once if the import is idle, and otherwise at its last `detach`. When a connection ends, the
     * core calls this with a `size` of UINT64_MAX, which it passes at no other time.
     */
    void (*evict)(void *endpoint, uint64_t address, uint64_t size);
    /*
     * Starts a put or get on the memory that `handle` stands for. It returns one of:
     *   MCAX_BUSY         The transfer is under way, and the btl will pass its result to mcax_btl_complete.
     *   MCAX_UNSUPPORTED  The btl declines this transfer. The core then does all of it, by copying through `mapped` or
     *                     else in packets.
     *   MCAX_UNREACHABLE  The btl declines this transfer and later ones on this attachment.
     *   any other         The transfer has finished, with this result.
     *
     * A btl may also decline later, by passing either of those two statuses to mcax_btl_complete.
     */
    mcax_status_t (*transfer)(void *endpoint, void *handle, mcax_transfer_t *transfer);
    /*
     * Abort transfers: the peer is lost and its control link is down, so no answer will come; a local peer has also
     * stopped accessing this process's memory. The call must finish every outstanding transfer of this endpoint with an
     * error, through mcax_btl_complete, without waiting for the peer. A transfer that one of the btl's tasks still has
     * may be finished in that task's `finish`, and one that a device still has in a later `progress`. The core cannot
     * drop the peer, or close the context, while a transfer is outstanding.
     */
    void (*abandon)(void *endpoint);
    /* What follows the colon in mcax_remote_path when the data travels in packets. NULL means "messages". */
    const char *packet_method;
    /* Set if the btl can reach other machines. The context then also listens on TCP for control links. */
    bool uses_network;

    /*
     * Inline receive: a fast path of a blocking mcax_recv, for a btl that can check for a packet with a load or two. It
     * looks at the endpoint's next packet only. That packet matches if all of these hold:
     *   -  header.words[0] equals `first`, and header.words[1] equals `second`;
     *   -  header.words[2] equals the size of the packet's data, which shows that the packet is a whole message and not
     *      the first fragment of a longer one;
     *   -  that size is at most `capacity`.
     *
     * On a match it copies the data to `data`, consumes the packet without calling mcax_btl_deliver, and returns the
     * size. Otherwise it consumes nothing. It returns MCAX_BTL_NO_PACKET if no packet has arrived and the core may
     * usefully ask again, or MCAX_BTL_OTHER_PACKET to make the core post an ordinary receive and call `progress`.
     */
    ptrdiff_t (*take)(void *endpoint, uint64_t first, uint64_t second, void *data, size_t capacity);

    /*
     * Closes the connection without blocking, for a btl whose `disconnect` would otherwise have to wait, as for sends
     * that a network adapter still reads. Returns whether `disconnect` can now free the endpoint at once. Until then
     * the core goes on calling `progress`, and calls this again at intervals of up to 50 ms. The connection is over
     * by the first call: the core sends nothing more, and ignores packets. A failed wire-up goes straight to
     * `disconnect`.
     */
    bool (*close_endpoint)(void *endpoint);
    /*
     * Like `attend`, a hint: some application thread is now blocked in mcax, awake or asleep, with a core to itself; or
     * none is any more. A peer may use such a thread's time for a transfer. An event loop does not count.
     */
    void (*set_waiting)(void *module, bool is_waiting);
    /*
     * Whether a peer that this process has just woken has yet to start running. A waiter keeps spinning meanwhile, so
     * this must turn false within a few milliseconds, whatever the peer does.
     */
    bool (*is_waking_peer)(void *module);
    /*
     * Like `transfer`, for spans that lie in several ranges of the peer's memory. Span i's `remote` is an offset into
     * the memory of `attachments[i]`, and that list lasts as long as the spans do. All the attachments have one
     * `method`, and either all or none are mapped. The local blocks are all host memory or all on one GPU, but may lie
     * in several allocations, of which none is below `base`. MCAX_UNREACHABLE declines later transfers on every one of
     * the attachments. Without this operation, the core calls `transfer` for one pair of ranges after another.
     */
    mcax_status_t (*transfer_ranges)(void *endpoint, const mcax_btl_attachment_t *const *attachments,
                                     mcax_transfer_t *transfer);
    /*
     * Makes the descriptor of the peer's `arm` readable, if that is armed for all packets, as a packet would. The core
     * calls it after it has changed a word of the peer's through `mapped`, with a sequentially consistent atomic. The
     * peer looks at that word after its `arm` has returned. Without this operation, the core sends a packet.
     */
    void (*wake_peer)(void *endpoint);

    /*
     * Receives the data socket that either side has asked for with mcax_btl_request_socket. The core calls it on both
     * sides, at most once for each index. `fd` is connected and non-blocking, has TCP_NODELAY set, and has proved the
     * context's secret; the next byte on it is the first that the peer's btl writes. The core owns the descriptor,
     * keeps it from forked children, and closes it after `disconnect`.
     *
     * If the connection could not be made, `fd` is -1 and mcax_fail has been called, so mcax_btl_failed may follow at
     * once. One side may learn of that failure while the other has been given its end. A failure is not reported
     * once the connection is ending.
     */
    void (*take_socket)(void *endpoint, unsigned index, int fd);
    /*
     * Sends what `send` has held back in order to gather several packets into one system call. The core calls it after
     * mcax_btl_need_flush: before it releases the lock, or a little later while the application posts a burst of work.
     */
    void (*flush)(void *module);
    /*
     * Whether `gather` would take a packet now. MCAX_OK: yes, with up to *most bytes in its pieces. MCAX_BUSY: not
     * until there is room, as for `send`. MCAX_UNSUPPORTED: the core should send ordinary packets for now. A btl that
     * has this operation has the next two as well.
     */
    mcax_status_t (*can_gather)(void *endpoint, size_t *most);
    /*
     * Like `lend`, for a packet whose data lies in many pieces, and may be larger than `max_send_size`. It follows a
     * `can_gather` that returned MCAX_OK. The btl copies the header, the lead and the list, and may go on reading the
     * pieces. If `loan` is NULL there is nothing to return. The peer's btl passes the packet to mcax_btl_place.
     */
    mcax_status_t (*gather)(void *endpoint, unsigned lane, const mcax_btl_header_t *header,
                            const mcax_btl_pieces_t *data, void *loan);
    /*
     * Takes back the memory that `owner` names, or all memory if that is NULL, without waiting for the peer. After the
     * call the btl never touches those pieces again. It copies what it has yet to send from them and returns the
     * loans, and it drops the bytes that it has yet to receive into them. If `is_over`, the peer will take nothing
     * more, so nothing needs copying, and the btl may stop sending and receiving for good.
     */
    void (*recall)(void *endpoint, const void *owner, bool is_over);

    /*
     * Posts and polls transfers WITHOUT the context's lock, for a btl that lets threads do that side by side. Any
     * number of threads call it at once, while others are in the btl's other operations, so it needs locks of its own.
     * Of the mcax_btl_* functions it may call only mcax_btl_proceed; `progress` reports what has ended. Returns whether
     * it did any work.
     *
     * From the first transfer that returns MCAX_BUSY, every thread that polls calls it between its calls of `progress`.
     * So does a call that leaves its transfer to a completion, once, before it returns. `arm` must return MCAX_BUSY
     * while there is work for it, but may pass over what a thread is driving: another `progress` and `arm` will follow.
     */
    bool (*drive)(void *module);

    /*
     * Registers (pins) memory in a domain that some connection has named, and sets *handle. The core calls it from a
     * helper thread WITHOUT the context's lock, so it may block, must call no mcax_btl_* function, and may run beside
     * any other operation, itself included. Only `base`, `size`, `gpu` and `is_only_read` are set. If a request was
     * aborted meanwhile, the memory may have been unmapped.
     *
     * The core keeps the registration for all the domain's peers, and passes it to `expose` and `transfer`. `transfer`
     * must itself copy the host memory that no registration covers. A failure affects no connection: the bytes are
     * copied or go in packets, and the user is shown the error message. After MCAX_NO_RESOURCE the core tries again
     * later. A btl that has this operation has the next too, and its `expose` always fails through mcax_fail.
     */
    mcax_status_t (*register_memory)(mcax_btl_domain_t *domain, const mcax_btl_memory_t *memory, void **handle);
    /*
     * Undoes `register_memory`, likewise without the lock. After it returns, the registration's rkey must reach
     * nothing, since this is what keeps a lost peer out of a deregistered region.
     */
    void (*deregister_memory)(mcax_btl_domain_t *domain, void *handle);

    /*
     * The application has cancelled or aborted a transfer whose `btl_state` is set, so mcax_btl_proceed now returns
     * false for it. This is for a btl whose transfers can queue behind one that waits for the peer: it must then end
     * this one as soon as its own slices have ended. It clears `btl_state` when it completes a transfer.
     */
    void (*withdraw)(void *endpoint, mcax_transfer_t *transfer);

    /*
     * Takes the place of `attach` for GPU memory, whose import can wait for the device, and so belongs in a job. The
     * core may import one rkey several times, once for each GPU that holds a local buffer. After MCAX_BUSY the btl will
     * pass the result to mcax_btl_imported. Any other status is the result itself. `detach` undoes a successful import.
     */
    mcax_status_t (*import_gpu)(void *endpoint, mcax_btl_import_t *import);
    /*
     * An import that is under way is no longer wanted, or the peer is lost. The btl must end it without waiting for the
     * peer, during this call or later, and with any result. Only a btl whose imports need the peer has this operation.
     */
    void (*cancel_import)(void *endpoint, mcax_btl_import_t *import);
} mcax_btl_ops_t;

/* ---- What the core does for a btl ---- */

/* Reports that the wire-up has succeeded, after `connect` returned MCAX_BUSY. */
void mcax_btl_connected(mcax_btl_peer_t *peer);
/*
 * Reports that the wire-up has failed, so that the core tries the next btl, or that an established connection has
 * failed, so that the peer is lost. The core calls `disconnect` later.
 *
 * Call mcax_fail first, in the same thread: this function takes both its error message and its status from the latest
 * mcax_fail. The status matters during wire-up. If no btl connects, the application gets MCAX_NO_RESOURCE if some btl
 * on its side failed with that status, and otherwise MCAX_UNREACHABLE.
 */
void mcax_btl_failed(mcax_btl_peer_t *peer);

/*
 * Passes one received packet to the core. `header` and `data` need be valid only during the call, and `data` need not
 * be aligned. Returns true once the requests that the polling thread waits for are complete; `progress` may then
 * return at once, and leave the remaining packets for its next call.
 */
bool mcax_btl_deliver(mcax_btl_peer_t *peer, const mcax_btl_header_t *header, const void *data, size_t size);

/*
 * Asks where the next packet from this peer belongs, so that the btl can receive it there with no copy. The btl fills
 * in `lead`, `lead_size` and `size`, and points `pieces` at room for `count` of them. After true the core has set the
 * pieces, `count` and `owner`. The btl may write them from any thread, and then calls mcax_btl_deliver with `data` NULL
 * and the size of lead and pieces together, even after `recall`. It delivers no other packet of this peer in between.
 * After false, as for GPU memory, it receives the packet into a buffer of its own and delivers it as any other. Returns
 * whether the core has set the pieces.
 */
bool mcax_btl_place(mcax_btl_peer_t *peer, const mcax_btl_header_t *header, mcax_btl_pieces_t *data);
/*
 * Reports that the kernel could not write to a placed packet's memory. `rest` has the packet's owner, and lists pieces
 * from where the write stopped. Returns whether the core fails just that operation; the btl then discards the bytes
 * that are left, and delivers the packet as usual. After false it must fail the connection.
 */
bool mcax_btl_note_place_fault(mcax_btl_peer_t *peer, const mcax_btl_header_t *header, const mcax_btl_pieces_t *rest);
/*
 * Reports that part of a packet has arrived. A peer whose packets make no headway for peer_timeout is lost, and one
 * large packet can take longer than that on a slow network. Like a whole packet, it shows that the peer has finished
 * its wire-up. Returns false if the wire-up has failed on this side all the same, and the btl must then queue no task.
 */
bool mcax_btl_note_arrival(mcax_btl_peer_t *peer);
/* Asks for a call of the btl's `flush`. It is for `send`, when it holds a packet back. */
void mcax_btl_need_flush(mcax_btl_peer_t *peer);

/* Reports the send completion of `lend` or `gather`: the btl will not read that packet's data again. */
void mcax_btl_return(void *loan);
/*
 * Reports that a lent packet will never be sent. It is mcax_btl_return for a connection that has failed. Its request
 * then fails too.
 */
void mcax_btl_return_unsent(void *loan);
/*
 * Reports the result of a transfer for which `transfer` returned MCAX_BUSY. Call it only when nothing, in any process
 * or device, will access the local buffer again, even after an error. For an error, call mcax_fail first: the error
 * message is taken from mcax_last_error.
 */
void mcax_btl_complete(mcax_transfer_t *transfer, mcax_status_t status);
/*
 * Reports that the kernel could not access some of a transfer's memory, on either side. Call it just before declining
 * the transfer with MCAX_UNSUPPORTED. The core then sends the bytes in packets, and has the kernel copy them in both
 * processes. So memory that is really gone gives an error, and no signal.
 */
void mcax_btl_note_fault(mcax_transfer_t *transfer);
/* Reports the result of an import for which `import_gpu` returned MCAX_BUSY. For an error, call mcax_fail first. */
void mcax_btl_imported(mcax_btl_import_t *import, mcax_status_t status);
/*
 * Asks whether a transfer may go on. Call it before starting each slice of the transfer; a task's `run` may call it
 * too. Returns false if the transfer was cancelled or aborted, its region revoked or its peer lost: start no further
 * slice, and complete it with MCAX_CANCELLED once the slices under way have ended. After the first call that returns
 * true, mcax_cancel no longer withdraws the transfer, but mcax_abort still stops it.
 */
bool mcax_btl_proceed(mcax_transfer_t *transfer);

/*
 * Sends a blob of at most MCAX_BTL_MAX_BLOB bytes to the peer's btl, over the control link. The data is copied. Blobs
 * arrive in order among themselves, but in no order with packets. `fd` is -1, or a descriptor of which a local peer
 * receives a duplicate; the caller keeps its own.
 */
mcax_status_t mcax_btl_send_blob(mcax_btl_peer_t *peer, const void *data, size_t size, int fd);

/*
 * Sets where this context listens for the btl's data sockets, for a btl that does not want them on the control link's
 * own port. Call it in `connect`, before mcax_btl_request_socket. `where` must last as long as the module, and be the
 * same for all of its peers.
 */
void mcax_btl_listen_apart(mcax_btl_peer_t *peer, const mcax_btl_listen_t *where);
/*
 * Logs a warning for each likely mistake in a list of interfaces, such as a name that this machine lacks. The listener
 * of mcax_btl_listen_apart opens only when a peer needs it, so call this in the component's `open` to tell the user
 * early. `setting` is the name of the parameter that the list comes from.
 */
void mcax_btl_check_interfaces(const mcax_instance_t *instance, const char *interfaces, const char *setting);
/*
 * Asks for the data socket with this index, which is below MCAX_BTL_MAX_SOCKETS. Either side may ask, or both, and from
 * `connect` on; a repeated request does nothing. The side that dialled the control link dials the socket too, so it
 * passes wherever that link has passed. `take_socket` follows, but never during this call.
 */
void mcax_btl_request_socket(mcax_btl_peer_t *peer, unsigned index);

/*
 * Polls for a blob, for a btl that has no `blob` operation; the core calls `progress` after one arrives. It copies the
 * latest blob to `data`, and discards it. Returns its full size, or 0 if none is waiting. The core keeps only one blob
 * for each peer. Bytes beyond `capacity` are lost, and so is a descriptor that came with it.
 */
size_t mcax_btl_take_blob(mcax_btl_peer_t *peer, void *data, size_t capacity);
/* Asks for `progress` to be called soon, for new work that the descriptor from the latest `arm` may not signal. */
void mcax_btl_need_progress(mcax_btl_peer_t *peer);
/* Schedules a call of `tidy` for this peer's endpoint in about a second, unless one is scheduled already. */
void mcax_btl_tidy_later(mcax_btl_peer_t *peer);

/*
 * Gives the calling thread's lane. Returns the lane, or UINT_MAX in one of mcax's own threads. It can differ from a
 * transfer's lane: a transfer that had to wait, as for an attach, is started by whichever thread ends that wait.
 */
unsigned mcax_btl_own_lane(void);
/*
 * Tells whether a lane is in use, so that a btl can free per-lane resources. Returns true while a live thread of the
 * application has it. Requests that a thread started may still be sent on its lane after it has exited, and a new
 * thread may get the same number.
 */
bool mcax_btl_lane_is_live(unsigned lane);
/*
 * Tells whether a local peer can still access this process's memory. Returns true until it has finished closing the
 * connection, exited or called exec. Until then, `pid` has not been reused by another process. A task's `run` may call
 * this.
 */
bool mcax_btl_peer_lives(const mcax_btl_peer_t *peer);

/*
 * A task: work that is too long to do under the context's lock, such as a large copy. The btl owns this struct, and
 * keeps it valid from mcax_btl_defer until `finish` is called.
 */
typedef struct mcax_task {
    /*
     * Does one slice of the work, of well under a millisecond, and returns whether more is left. It is called without
     * the lock, by one thread at a time, but not always by the same thread.
     */
    bool (*run)(struct mcax_task *task);
    /*
     * Called once, with the lock, after the last `run`. If the peer is lost, it is called even though work is left, and
     * perhaps before any `run`.
     */
    void (*finish)(struct mcax_task *task);
    /*
     * Makes it an idle-time task: only an application thread that is blocked in mcax runs it, never the progress
     * thread. It may therefore not run at all before the peer is lost.
     */
    bool is_favour;

    mcax_btl_peer_t *peer; /* this field and those below are private to the core */
    struct mcax_task *prev, *next;
} mcax_task_t;

/* Queues a task. Call it only for a peer that is connected, not during wire-up. */
void mcax_btl_defer(mcax_btl_peer_t *peer, mcax_task_t *task);

/*
 * A job: one call that may block for seconds, such as starting a library or pinning memory. Unlike a task it gets a
 * helper thread, so the progress thread goes on serving peers. The btl owns this struct, and keeps it valid from
 * mcax_btl_offload until `finish` is called.
 */
typedef struct mcax_job {
    /* Called once, without the lock. Several jobs may run at the same time, and in any order. */
    void (*run)(struct mcax_job *job);
    /* Called next, in the same thread but with the lock. It may call what an operation may. */
    void (*finish)(struct mcax_job *job);

    struct mcax_job *prev, *next; /* private to the core */
} mcax_job_t;

/*
 * Queues a job. The peer only names the context: it may be in its wire-up, and may be gone when the job ends. The
 * module is closed after its last job. Fails with MCAX_NO_RESOURCE if there is no helper thread, and none can start.
 */
mcax_status_t mcax_btl_offload(mcax_btl_peer_t *peer, mcax_job_t *job);

typedef struct mcax_btl_mapping mcax_btl_mapping_t;

/*
 * Hands the core a mapping of a peer's segment, from mcax_btl_map_file or mcax_map_shared. The core pins it when a GPU
 * first copies to or from it. Returns a handle for mcax_btl_unmap. If memory is short, or the process has too many
 * mappings to keep this one, it returns NULL with mcax_last_error set, and the mapping is then still the btl's.
 */
mcax_btl_mapping_t *mcax_btl_adopt_mapping(mcax_btl_peer_t *peer, void *base, size_t size);
/*
 * Unmaps an adopted mapping. Call it in place of any other way, once no attachment refers to the mapping, and at the
 * latest in `disconnect`. It does not block: a pinned mapping is unpinned and unmapped later, in a job.
 */
void mcax_btl_unmap(mcax_btl_mapping_t *mapping);

/*
 * An ordered job, for opening and closing a peer's GPU memory. A context runs these one at a time, in the order in
 * which they were queued. Until a peer's ordered jobs have finished, the core keeps its endpoint, and does not confirm
 * an earlier `detach` or `evict` of GPU memory to it. The btl keeps this struct valid until `finish` is called.
 */
typedef struct mcax_ordered_job {
    void (*run)(struct mcax_ordered_job *job);    /* without the lock; may be NULL */
    void (*finish)(struct mcax_ordered_job *job); /* next, in the same thread but with the lock */

    mcax_btl_peer_t *peer; /* this field and those below are private to the core */
    struct mcax_ordered_job *prev, *next;
} mcax_ordered_job_t;

/* Queues an ordered job, but not from `disconnect`. If no helper thread can start, the job waits until one can. */
void mcax_btl_offload_ordered(mcax_btl_peer_t *peer, mcax_ordered_job_t *job);

/* ---- Helpers for large copies; any thread may call them ---- */

typedef struct {
    /* In bytes: one core's private (L2) cache, and the part of the shared last-level cache that it can count on. */
    size_t private_size, share;
} mcax_caches_t;

/* Gives the cache sizes of this machine. Returns those that decide when a copy is large enough to bypass them. */
mcax_caches_t mcax_caches(void);
/*
 * Copies memory with non-temporal stores, which bypass the caches, where the processor has them. `next` is NULL, or the
 * address from which the caller will copy next. It is only prefetched, so it need not be mapped.
 */
void mcax_stream(void *to, const void *from, size_t size, const void *next);
/*
 * Fences the stores of mcax_stream. Call it in the same thread, before telling another thread or process of the data.
 */
void mcax_stream_end(void);

#ifdef __cplusplus
}
#endif

#endif
