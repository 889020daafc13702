/*
 * The btl framework: transports that carry packets, and optionally whole transfers, to a peer.
 *
 * The core owns matching, retries, fragmentation, rendezvous, flow control, bounds, rights, revocation and atomics,
 * and does over packets whatever a btl lacks or declines. So five operations make a complete transport.
 *
 * Threads   The core calls every operation with the context's lock held, from any thread, and a btl calls the
 *           mcax_btl_* functions only from inside an operation. It needs no lock or thread of its own and must not
 *           block. Long work goes into a task, which runs without the lock.
 * Re-entry  No mcax_btl_* function calls back into the btl.
 * Errors    Return mcax_fail(...): the sentence reaches the user.
 */
#ifndef MCAX_BTL_H
#define MCAX_BTL_H

#include <mcax/accelerator.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCAX_BTL_ABI 1
#define MCAX_BTL_COMPONENT(name) MCAX_COMPONENT("btl", MCAX_BTL_ABI, name)

/* The core's side of a connection. It lives from `connect` until `disconnect` returns. */
typedef struct mcax_btl_peer mcax_btl_peer_t;

/* What the core knows of a peer. It owns this struct, which lives as long as the peer and may grow at its end. */
typedef struct {
    bool is_local;  /* on this machine, and so able to receive descriptors */
    bool is_leader; /* true on exactly one side, to break ties */
    int pid;        /* 0 for a peer on another machine or in another PID namespace */
    const char *host,
        *own_host; /* the two ends of the control link, as numeric IP addresses; loopback on one machine */
} mcax_btl_peer_info_t;

/* What `connect` makes. The core owns this struct too. */
typedef struct {
    void *endpoint;        /* the btl's side, which the operations below receive */
    size_t max_send_size;  /* the most data in one packet; at least MCAX_BTL_MIN_SEND_SIZE */
    size_t eager_limit;    /* messages up to this size leave before the receiver asks for them */
    bool takes_gpu_memory; /* in `expose` and `transfer`. Otherwise the core stages it through packets */
    size_t lend_threshold; /* the fewest bytes that are worth `lend` */
} mcax_btl_connection_t;

/* Carried unchanged in front of each packet's data. The first word is never 0. */
typedef struct {
    uint64_t words[3];
} mcax_btl_header_t;

enum { MCAX_BTL_MIN_SEND_SIZE = 1024, MCAX_BTL_MAX_TICKET = 1000, MCAX_BTL_MAX_BLOB = 60000 };
enum { MCAX_BTL_NO_PACKET = -1, MCAX_BTL_OTHER_PACKET = -2 };

/* A packet that is not urgent can wait until the application looks for it. A btl may treat all as urgent. */
static inline bool mcax_btl_is_urgent(const mcax_btl_header_t *header)
{
    return (header->words[0] & 0x80) != 0;
}

typedef enum { MCAX_WAKE_FOR_URGENT = 1, MCAX_WAKE_FOR_ALL = 2 } mcax_btl_wake_t;

/* One block from mcax_alloc: `size` bytes at `offset` in a sealed file. An id is never used for another. */
typedef struct {
    uint64_t id, offset, size;
    void *base;
    int fd;
} mcax_segment_t;

/* Maps part of a file for reading and writing, where huge pages can back it. No child inherits it. NULL with errno set.
 */
void *mcax_map_shared(int fd, uint64_t offset, size_t size);

/* Memory that a peer is to reach directly. */
typedef struct {
    void *base;
    size_t size;
    const mcax_segment_t *segment; /* NULL unless one holds all of it */
    bool is_message;               /* it will be read once, so set-up must pay for itself at once */
    const mcax_gpu_memory_t *gpu;  /* NULL for host memory; lent for the call */
    bool is_attended;              /* its sender waits for it on a core of its own, and so can copy too */
} mcax_btl_memory_t;

/* What `attach` makes. */
typedef struct {
    void *handle;          /* the btl's, for `transfer` and `detach` */
    void *mapped;          /* NULL, or where any thread of this process can load and store the memory */
    const char *method;    /* the second half of mcax_remote_path; a string constant */
    mcax_gpu_queue_t *gpu; /* not NULL where `mapped` is GPU memory, which the core then copies on this queue */
    /* NULL, or a flag that anyone may change. While it is set, a host block of at most `packet_limit` goes in packets.
     */
    const bool *prefers_packets;
    size_t packet_limit;
} mcax_btl_attachment_t;

/* The core owns it, and keeps it and the spans until it is complete. Bounds and rights are already checked. */
typedef struct {
    bool is_put;
    char *base;               /* what each span's `local` counts from */
    const mcax_span_t *spans; /* none is empty, and neighbours are merged */
    size_t count;
    uint64_t bytes;
    unsigned lane;
    mcax_gpu_queue_t *gpu; /* of the local buffer; NULL for host memory */
} mcax_transfer_t;

typedef struct {
    uint32_t size;

    /* ---- Required ---- */

    /*
     * Both sides call this at once. MCAX_OK: packets may flow. MCAX_BUSY: mcax_btl_connected or mcax_btl_failed will
     * follow. Any other status declines this peer, leaves nothing to disconnect, and lets the next btl try.
     */
    mcax_status_t (*connect)(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                             mcax_btl_connection_t *connection);
    /* Frees the endpoint; afterwards nothing lands. No transfer, task, attachment or exposure is left. */
    void (*disconnect)(void *endpoint);
    /*
     * MCAX_OK: the packet is copied, and will arrive after the earlier ones of its lane with no help but `progress`.
     * MCAX_BUSY: no room; nothing was taken, and the core will try again. Any other status loses the peer.
     * Lanes are small numbers: one for each live thread, and 0 for the core's own answers.
     * A btl that keeps all packets in order can ignore them.
     */
    mcax_status_t (*send)(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                          size_t size);
    /* Delivers what has arrived, or a fair part of it. Returns whether anything happened. */
    bool (*progress)(void *module);
    /*
     * Nobody is going to call `progress`. MCAX_OK: *fd, which is the same every time, will turn readable when there
     * is a packet that `wake` names, room after a refused send, or anything else to do. MCAX_BUSY: there already is.
     */
    mcax_status_t (*arm)(void *module, mcax_btl_wake_t wake, int *fd);

    /* ---- Optional ---- */

    /* Receives what the other side gave to mcax_btl_send_blob. `fd` is -1, or lent for the call. */
    void (*blob)(void *endpoint, const void *data, size_t size, int fd);
    /*
     * Where the next `send` of `size` bytes would copy them, or NULL if it would refuse. The core may then assemble
     * them there, and pass that place as `data`. It commits to nothing.
     */
    void *(*reserve)(void *endpoint, unsigned lane, size_t size);
    /*
     * A `send` of at least `lend_threshold` bytes that need not copy them: they stay as they are until mcax_btl_return
     * gets `loan`, during this call or at the latest during `disconnect`. Only MCAX_OK takes the loan.
     */
    mcax_status_t (*lend)(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size,
                          void *loan);
    /* A hint: application threads have begun, or ceased, to call `progress` in a tight loop. */
    void (*attend)(void *module, bool is_polling);
    /* Follows mcax_btl_tidy_later: gives back what has lain idle. Returns whether to be called again, as late. */
    bool (*tidy)(void *endpoint);

    /*
     * The owner's side: writes a ticket, of at most MCAX_BTL_MAX_TICKET bytes, for the peer's `attach`. Any failure
     * leaves the memory to packets; for GPU memory, say why. From now until `unexpose`, the core assumes that the peer
     * can touch it.
     */
    mcax_status_t (*expose)(void *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                            void **exposure);
    /* The peer has let go, or is gone. Called only where `expose` set *exposure. */
    void (*unexpose)(void *endpoint, void *exposure);
    /* mcax_free is about to release this segment. */
    void (*forget)(void *module, const mcax_segment_t *segment);

    /* The holder's side, for `size` bytes. Any failure leaves the memory to packets. */
    mcax_status_t (*attach)(void *endpoint, const void *ticket, size_t ticket_size, size_t size,
                            mcax_btl_attachment_t *attachment);
    /* No transfer is left, and nobody uses `mapped`. */
    void (*detach)(void *endpoint, void *handle);
    /* The owner is about to free this range of its GPU memory: keep nothing of it open past the last `detach`. */
    void (*evict)(void *endpoint, uint64_t address, uint64_t size);
    /*
     * MCAX_BUSY: mcax_btl_complete will follow. MCAX_UNSUPPORTED, here or there, declines: the core moves all of it,
     * through `mapped` or in packets. MCAX_UNREACHABLE declines later ones too. Anything else is the result.
     */
    mcax_status_t (*transfer)(void *endpoint, void *handle, mcax_transfer_t *transfer);
    /* The peer has hung up, and will touch nothing of ours again: complete the transfers that wait for it. */
    void (*abandon)(void *endpoint);
    /* The second half of mcax_remote_path where packets carry the bytes; "messages" if NULL. */
    const char *packet_method;
    /* It can reach other machines, so the context listens on TCP. */
    bool uses_network;

    /*
     * A short cut, for a btl that sees a packet with a load or two. If the endpoint's next packet has come, begins with
     * these two words and fits, copies its data and gives its size instead of delivering it. Else it gives
     * MCAX_BTL_NO_PACKET if asking again may help, or MCAX_BTL_OTHER_PACKET.
     */
    ptrdiff_t (*take)(void *endpoint, uint64_t first, uint64_t second, void *data, size_t capacity);
} mcax_btl_ops_t;

/* ---- What the core does for a btl ---- */

void mcax_btl_connected(mcax_btl_peer_t *peer);
/* Declines or loses the peer, with mcax_last_error as the reason. `disconnect` follows later. */
void mcax_btl_failed(mcax_btl_peer_t *peer);

/*
 * `data` is lent for the call and need not be aligned. Returns true once the polling thread has what it waits
 * for: `progress` may then leave the rest for its next call.
 */
bool mcax_btl_deliver(mcax_btl_peer_t *peer, const mcax_btl_header_t *header, const void *data, size_t size);

void mcax_btl_return(void *loan);
/* Nothing, in any process, will touch the local buffer again. A failure's reason is in mcax_last_error. */
void mcax_btl_complete(mcax_transfer_t *transfer, mcax_status_t status);
/*
 * Call before each part of a transfer, from a task too. False: it was cancelled, revoked or lost, so begin no more
 * and complete it with MCAX_CANCELLED. The first call marks it as moving.
 */
bool mcax_btl_proceed(mcax_transfer_t *transfer);

/* Sends at most MCAX_BTL_MAX_BLOB bytes, and a copy of `fd` unless it is -1, over the control link, in order. */
mcax_status_t mcax_btl_send_blob(mcax_btl_peer_t *peer, const void *data, size_t size, int fd);

/*
 * For a btl with no `blob` operation: copies out the latest blob, once, and returns its size; or returns 0. `progress`
 * is called after one arrives. What does not fit is lost, as is a descriptor.
 */
size_t mcax_btl_take_blob(mcax_btl_peer_t *peer, void *data, size_t capacity);
/* Work has come up that the descriptor from the latest `arm` may not show. */
void mcax_btl_need_progress(mcax_btl_peer_t *peer);
/* Has `tidy` called in about a second, unless that is arranged already. */
void mcax_btl_tidy_later(mcax_btl_peer_t *peer);

/* Whether some thread has this lane now. After its exit, what it had started may still be sent there. */
bool mcax_btl_lane_is_live(unsigned lane);
/* Whether a local peer can still touch our memory, and so `pid` still means it. A task may call this. */
bool mcax_btl_peer_lives(const mcax_btl_peer_t *peer);

/* Work that is too long to do under the lock. The btl owns the struct, and keeps it until `finish`. */
typedef struct mcax_task {
    /* Without the lock, in one thread at a time: does some tens of microseconds of it. Returns whether more is left. */
    bool (*run)(struct mcax_task *task);
    /* With the lock, once: after the last `run`, or early because the peer is lost. */
    void (*finish)(struct mcax_task *task);
    bool is_favour; /* run it only in an application thread that is waiting anyway */

    mcax_btl_peer_t *peer; /* from here on, the core's */
    struct mcax_task *prev, *next;
} mcax_task_t;

/* Only once packets flow. */
void mcax_btl_defer(mcax_btl_peer_t *peer, mcax_task_t *task);

/* ---- Large copies; any thread ---- */

typedef struct {
    size_t private_size, share; /* of one core's own cache, and of the last one */
} mcax_caches_t;

mcax_caches_t mcax_caches(void);
/* A memcpy that bypasses the caches where it can. `next` is NULL, or where reading will go on; it need not be mapped.
 */
void mcax_stream(void *to, const void *from, size_t size, const void *next);
/* Other cores see a streamed byte only after this. */
void mcax_stream_end(void);

#ifdef __cplusplus
}
#endif

#endif
