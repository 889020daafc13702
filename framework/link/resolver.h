/*
 * Turns host names into IP addresses without blocking the caller. getaddrinfo cannot be interrupted, so each call of it
 * runs in a detached thread that touches nothing of the context, and reports through an eventfd in the loop. Nobody
 * ever waits for such a thread: a request can be cancelled, and the context closed, while the name server is silent.
 *
 * The caller holds the context's lock, and callbacks run under it, from loop_dispatch.
 */
#ifndef LINK_RESOLVER_H
#define LINK_RESOLVER_H

#include "link/address.h"
#include "link/loop.h"

/* It starts as zeroes. */
struct resolver {
    struct query *queries; /* oldest first, one for each name */
    size_t thread_count;   /* how many of them have a thread. The others wait for their turn */
};

struct resolution {
    mcax_status_t status; /* MCAX_UNREACHABLE: the name has no address. MCAX_NO_RESOURCE: it could not be looked up */
    char error[160];      /* after a failure, its cause, without the name */
    size_t host_count;    /* at least 1 after MCAX_OK */
    struct host hosts[MAX_HOSTS];
};

/* The caller fills in the first two fields, and must not move or free the request until it has ended. */
struct resolver_request {
    /* Ends the request. `resolution` is valid only during the call. */
    void (*on_resolved)(void *arg, const struct resolution *resolution);
    void *arg;

    struct query *query; /* NULL unless the request is under way */
    struct resolver_request *prev, *next;
};

/* Never calls back before it returns. It fails only for lack of memory, descriptors or threads. */
mcax_status_t resolver_start(struct resolver *resolver, struct loop *loop, const char *name,
                             struct resolver_request *request);
/* Ends the request without a callback. Does nothing unless it is under way. */
void resolver_cancel(struct resolver_request *request);
/* Cancels every request. Call it before the loop is closed. */
void resolver_close(struct resolver *resolver);

#endif
