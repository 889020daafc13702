/*
 * Accepts incoming connections on a context's Unix and TCP sockets, and keeps each until its first frame, the hello,
 * has arrived. Until then the other end is unauthenticated, so the number of such connections, the time that each may
 * take and the size of that frame are all limited. The caller holds the context's lock.
 */
#ifndef LINK_LISTENER_H
#define LINK_LISTENER_H

#include "link/address.h"
#include "link/link.h"
#include "link/tcp.h"

/*
 * Receives an incoming connection with its first frame. It takes ownership of the link, and must either destroy it or
 * set link->on_event. The frame is valid only during the call.
 */
typedef void hello_fn(void *arg, struct link *link, struct frame *first);

struct listener {
    struct loop *loop;
    const struct address *address; /* names the Unix socket */
    int64_t hello_timeout;         /* how long a connection may take to send its first frame, in nanoseconds */
    hello_fn *on_hello;
    loop_fn *on_exhausted; /* called while connections wait that cannot be accepted for lack of descriptors */
    void *arg;

    /* The caller of listener_open fills in the fields above, and leaves these zeroed. */
    struct private_fd socket;
    struct listening_port *ports;
    struct timer pause;             /* resumes accepting after a shortage of descriptors or memory */
    struct incoming *incoming_list; /* connections that await their first frame, oldest first */
    size_t incoming_count;
};

/* Listens on the Unix socket. */
mcax_status_t listener_open(struct listener *listener);
/*
 * Listens on a TCP port as well, until listener_close. `purpose` is any pointer that tells this port from the others.
 * If a port is open for that purpose already, it is returned and the plan is ignored.
 */
mcax_status_t listener_add_port(struct listener *listener, const void *purpose, const struct tcp_plan *plan,
                                const struct tcp_port **port);
/* NULL if there is none for this purpose. */
const struct tcp_port *listener_find_port(const struct listener *listener, const void *purpose);
/*
 * Takes a link back from a hello_fn, to wait for one more frame under the same limits. Returns false when out of
 * memory, and then the caller keeps the link.
 */
bool listener_keep(struct listener *listener, struct link *link);
/* Does nothing if the listener is already closed. */
void listener_close(struct listener *listener);

#endif
