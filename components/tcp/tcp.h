/*
 * The tcp btl carries packets over data sockets, which the core dials and authenticates. wire.h has the protocol.
 *
 * It gives peers no access to memory. Gets and puts are packets too, which the target's core checks, so a revocation
 * needs no answer from anyone. Large packets still need no copy: they are gathered from the application's memory by
 * sendmsg, and scattered into it by recvmsg.
 *
 * Everything runs under the context's lock, but for a connected peer's socket calls on stripes; see struct round.
 */
#ifndef TCP_TCP_H
#define TCP_TCP_H

#include "wire.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utlist.h>

struct config {
    size_t eager_limit, max_send_size, min_piece_size;
    int links, threads;
    const char *if_include, *if_exclude;
    int port_min_v4, port_range_v4;
};

enum {
    COUNT_SOCKETS,
    COUNT_PACKETS,
    COUNT_SEND_CALLS,
    COUNT_STRIPED_BYTES,
    COUNT_GATHERED_BYTES,
    COUNT_PLACED_BYTES,
    COUNT_RECALLED_BYTES,
    COUNT_THREAD_CALLS,
    COUNT_BUFFERS,
    COUNTERS
};

/* The most data that goes on the primary while the peer has stripes. Such a socket call takes some tens of µs. */
enum { MAX_INLINE_SIZE = 128 << 10 };
/* A gathered packet has at most this much for each stripe. */
enum { USUAL_SLICE_SIZE = 1 << 20 };
enum { MAX_PLACED_PIECES = 2 * MCAX_BTL_MAX_PIECES };

/* The bytes from `start` to `end` are in use. */
struct buffer {
    struct buffer *next; /* among the module's spares */
    size_t start, end, capacity;
    char bytes[];
};

/* A data socket. epoll reports it edge-triggered, so each flag stays set until a call has found that it is false. */
struct socket {
    int fd; /* -1 until the core has given it. The core closes it */
    bool can_read, can_write;
    bool is_watched; /* it is in the epoll set */
    bool has_ended;  /* epoll has reported its end or an error, which no further edge will repeat */
    uint32_t stripe; /* its bit in a set of stripes; 0 for the primary */
    struct endpoint *endpoint;
};

/* The part of a large packet that one stripe carries. */
struct slice {
    struct striped_packet *packet;
    struct iovec *pieces; /* what is left of it. A socket call advances these three fields */
    size_t count, left;
    struct slice *prev, *next; /* in its stripe's queue */
};

/* A large packet, going out or coming in. One block from malloc holds it and its lists. */
struct striped_packet {
    mcax_btl_header_t header;
    size_t size;           /* of all its data, with the lead */
    const void *owner;     /* of the application's memory that its pieces lie in; NULL once none does */
    void *loan;            /* NULL if there is none to return */
    struct buffer *buffer; /* NULL, or the memory that its pieces lie in instead */
    bool is_placed;        /* the core has said where it goes, and so needs no data with its delivery */
    size_t slice_count, unfinished;
    struct striped_packet *prev, *next;
    struct slice slices[MAX_STRIPES];
    struct iovec pieces[];
};

struct stripe {
    struct socket socket;
    struct slice *outgoing; /* a queue */
    struct slice *incoming; /* NULL, or its slice of the packet that is being received */
};

/* One sendmsg or recvmsg on a stripe. */
struct socket_call {
    struct stripe *stripe;
    struct slice *slice;
    bool is_send;
    int error; /* 0, an errno, or END_OF_STREAM */
};

enum { END_OF_STREAM = -1 };

/*
 * One socket call for each stripe and direction that is ready. The calls are listed under the context's lock, made by a
 * task without it, and settled under it again. In between, their slices belong to whoever holds `mutex`.
 */
struct round {
    mcax_task_t task;
    pthread_mutex_t mutex;
    bool is_queued, has_run;
    size_t count;
    struct socket_call calls[2 * MAX_STRIPES];
};

/* An endpoint's state for large packets. It is made when the first stripe is asked for. */
struct bulk {
    struct endpoint *endpoint;
    struct stripe stripes[MAX_STRIPES];
    uint32_t own_stripes, their_stripes; /* sets, as in struct greeting */
    bool has_requested;
    bool has_refused;     /* a packet has found no room since the latest round */
    unsigned next_stripe; /* they are used in turn */
    struct striped_packet *outgoing;
    size_t outgoing_bytes;
    struct striped_packet *incoming; /* until it is delivered, no further frame is looked at */
    struct round round;
};

struct endpoint {
    struct module *module;
    mcax_btl_peer_t *peer;
    const char *name; /* the peer's, for the log. The core owns it */
    struct socket primary;
    struct buffer *output, *input; /* of the primary. Each is NULL while it would be empty */
    struct bulk *bulk;
    bool is_greeted, is_connected;
    bool has_failed;   /* the core knows it. Nothing is sent or received any more */
    int pending_error; /* of a failed send or a reset. It is reported once all that has arrived is delivered */

    /* Each `prev` is NULL while the endpoint is not in that list of the module's. */
    struct endpoint *ready_prev, *ready_next, *held_prev, *held_next;
};

/* The threads that share a round's socket calls with the task's own thread. They start when first needed. */
struct thread_pool {
    pthread_mutex_t mutex; /* guards all of this */
    pthread_cond_t has_calls, has_finished;
    struct call_list *lists; /* those with calls that no thread has begun */
    bool must_stop, is_exhausted;
    size_t count, limit;
    cpu_set_t cores; /* those that the context was opened on. The thread that starts the pool may be pinned to one */
    pthread_t threads[2 * MAX_STRIPES];
    uint64_t *counter;
};

struct module {
    mcax_instance_t *instance;
    struct config config; /* the parameters, cut down to what the protocol allows */
    uint64_t *counters;
    mcax_btl_listen_t listen; /* its `settings` is NULL if the data sockets share the control link's port */
    char *excluded;           /* if_exclude, as a list for link_interfaces */

    int epoll_fd;
    size_t endpoint_count;
    struct endpoint *ready; /* those that have work to do, which epoll will not announce again */
    struct endpoint *held;  /* those whose output waits for `flush` */
    size_t held_count;
    struct endpoint *latest; /* NULL, or the one that has last delivered a packet */
    unsigned streak;         /* of its reads that have found something, since the module was last armed */
    unsigned polls;

    struct buffer *spares;
    size_t spare_count;
    size_t outgoing_bytes;   /* in all the endpoints' striped packets */
    struct buffer *reserved; /* what `reserve` has last returned, unless a packet has taken it over */
    struct thread_pool threads;
    bool has_warned_of_stripe, has_warned_of_ucx;
    struct iovec placed_pieces[MAX_PLACED_PIECES]; /* what mcax_btl_place fills */
};

static inline size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline void count(const struct module *module, int counter, int64_t change)
{
    mcax_count_locked(&module->counters[counter], change);
}

/* Whether a socket call that has failed so should simply be made again. */
static inline bool is_transient(int error)
{
    return error == EINTR || error == ENOBUFS || error == ENOMEM;
}

/* glibc's own functions for these calls are cancellation points, and a cancelled thread would keep its locks. */
static inline ssize_t send_pieces(int fd, struct iovec *pieces, size_t piece_count)
{
    return syscall(SYS_sendmsg, fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = piece_count}, MSG_NOSIGNAL);
}

static inline ssize_t receive_pieces(int fd, struct iovec *pieces, size_t piece_count)
{
    return syscall(SYS_recvmsg, fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = piece_count}, 0);
}

static inline ssize_t send_bytes(int fd, const void *bytes, size_t size)
{
    return syscall(SYS_sendto, fd, bytes, size, MSG_NOSIGNAL, NULL, 0);
}

static inline ssize_t receive_bytes(int fd, void *bytes, size_t size)
{
    return syscall(SYS_recvfrom, fd, bytes, size, 0, NULL, NULL);
}

/* ---- buffer.c ---- */

/* An empty buffer with room for `size` bytes at least. If memory is short, this fails the endpoint and returns NULL. */
struct buffer *buffer_take(struct endpoint *endpoint, size_t size);
/* Accepts NULL. */
void buffer_release(struct module *module, struct buffer *buffer);
/* Makes room for `size` more bytes in *buffer, which may be NULL or be replaced. Fails as buffer_take does. */
bool buffer_make_room(struct endpoint *endpoint, struct buffer **buffer, size_t size);
/* Frees the spares beyond this many. */
void buffers_trim(struct module *module, size_t kept);

/* ---- endpoint.c ---- */

mcax_status_t tcp_connect(void *opaque, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                          mcax_btl_connection_t *connection);
void tcp_disconnect(void *opaque);
void tcp_receive_blob(void *opaque, const void *data, size_t size, int fd);
void tcp_take_socket(void *opaque, unsigned index, int fd);
bool tcp_trim_idle(void *opaque);
/* The stripes that both sides have. The first call asks for them, so it returns none. */
uint32_t endpoint_use_stripes(struct endpoint *endpoint);
/* Reports the latest mcax_fail to the core, unless the endpoint has failed already. */
void endpoint_fail(struct endpoint *endpoint);
/* The same, for a socket call that has failed with this errno or END_OF_STREAM. */
void endpoint_fail_call(struct endpoint *endpoint, int error);
void endpoint_fail_protocol(struct endpoint *endpoint);

/* ---- poll.c ---- */

bool tcp_progress(void *opaque);
mcax_status_t tcp_arm(void *opaque, mcax_btl_wake_t wake, int *fd);
/* Starts to use a socket that the core has given. Returns false, after mcax_fail, if epoll cannot watch it. */
bool poll_add_socket(struct socket *socket, int fd);
/* Both do nothing if there is nothing to undo. */
void poll_remove_socket(struct socket *socket);
void poll_forget_endpoint(struct endpoint *endpoint);
/* Puts the endpoint's primary back into the epoll set, if it was left out; see tcp_progress. */
void poll_watch_primary(struct endpoint *endpoint);
/* Goes on with the endpoint's work, for which no edge may be left to come. */
void poll_after_round(struct endpoint *endpoint);
/* Has the next `progress` look at the endpoint. */
void poll_soon(struct endpoint *endpoint);

/* ---- send.c ---- */

mcax_status_t tcp_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data, size_t size);
void *tcp_reserve(void *opaque, unsigned lane, size_t size);
mcax_status_t tcp_can_gather(void *opaque, size_t *most);
mcax_status_t tcp_gather(void *opaque, unsigned lane, const mcax_btl_header_t *header, const mcax_btl_pieces_t *data,
                         void *loan);
void tcp_flush(void *opaque);
/* Writes what the primary takes of the output. Returns whether it took any. */
bool output_write(struct endpoint *endpoint);
void output_drop(struct endpoint *endpoint);

/* ---- receive.c ---- */

static inline bool input_is_open(const struct endpoint *endpoint)
{
    return !endpoint->has_failed && !(endpoint->bulk && endpoint->bulk->incoming);
}

/* Reads the primary once, and delivers the packets that are complete. Returns whether anything has arrived. */
bool input_read(struct endpoint *endpoint);
/* Delivers the striped packet, all of which has arrived, and then those that have waited behind it. */
void input_finish_striped(struct endpoint *endpoint);

/* ---- striped_packet.c ---- */

/*
 * Cuts the pieces into slices, and gives each to its stripe. `data->owner` may be NULL. If memory is short, this fails
 * the endpoint and returns NULL.
 */
struct striped_packet *packet_start(struct endpoint *endpoint, bool is_send, struct striping striping,
                                    const mcax_btl_pieces_t *data);
/* Ends the loan, and frees the packet. Its slices must be finished, or never be looked at again. */
void packet_finish(struct endpoint *endpoint, struct striped_packet *packet);
/* Receiving this slice has given EFAULT. */
void packet_on_fault(struct endpoint *endpoint, const struct slice *slice);
void tcp_recall(void *opaque, const void *owner, bool is_over);

/* ---- round.c ---- */

void round_init(struct round *round);
/* Queues a round if some stripe is ready and none is queued. Returns whether it has. */
bool round_start(struct bulk *bulk);
/* Any thread may call this, for a round whose mutex is held. */
void socket_call_make(struct socket_call *call);

/* ---- thread_pool.c ---- */

/* `threads` counts the caller of thread_pool_run too. `counter` counts the calls that the other threads make. */
void thread_pool_init(struct thread_pool *pool, int threads, uint64_t *counter);
void thread_pool_destroy(struct thread_pool *pool);
/* Makes all of the calls, and returns when they have. Any thread may call it, and several at once. */
void thread_pool_run(struct thread_pool *pool, struct socket_call *calls, size_t call_count);

/* ---- ucx_devices.c ---- */

/* Warns, once for a module, if UCX_NET_DEVICES names an interface and this data socket is on another. */
void warn_of_ucx_devices(struct module *module, int fd);

#endif
