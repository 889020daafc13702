/*
 * Registrations: memory that is pinned for a network adapter, for a btl that has `register_memory`. Each belongs to one
 * of the btl's protection domains, and serves all the peers in it. Making and destroying one can take seconds, so both
 * run in jobs, and whoever needs a registration that is still pending waits in its queue.
 *
 * This file has the life of a registration. registration_cache.h decides what to register, and keeps the results.
 */
#ifndef CORE_MEM_REGISTRATION_H
#define CORE_MEM_REGISTRATION_H

#include "core/mem/mem.h"

/* Who gets a registration's rkey. Either kind can be the local side of a transfer. */
enum audience {
    FOR_RECEIVERS, /* of messages. A send may wait for its receive for ever, so a deregistration cannot wait for this */
    FOR_HOLDERS,   /* of one region. Destroying the registration is what shuts out a holder that does not answer */
    AUDIENCES
};

/* The core's record of a protection domain. It exists while the domain has registrations. */
struct domain {
    mcax_t *mcax;
    const mcax_btl_ops_t *ops;
    mcax_btl_domain_t *btl;
    struct domain *next;

    /* These describe its cached registrations. */
    struct registration *cached;
    struct range_node *ready[AUDIENCES]; /* by address; only those that have an owner */
    uint64_t pending_bytes;
};

/* A region or a block, which cannot end before its registrations have been destroyed. */
struct registration_owner {
    size_t registrations;
    /* Called when that count has fallen to 0. It may be inside a btl's call. */
    void (*on_released)(mcax_t *mcax, struct registration_owner *owner);
    enum audience audience; /* FOR_HOLDERS if peers can attach it */
    bool is_only_read;      /* by those peers */
};

enum registration_state { REGISTRATION_PENDING, REGISTRATION_READY, REGISTRATION_FAILED };

struct registration {
    /* While it is pending, its job reads the first three fields, and writes the handle and the next two. */
    mcax_btl_registration_t view;
    mcax_gpu_memory_t gpu; /* `queue` is NULL for host memory */
    bool is_only_read;
    mcax_status_t status;
    char *error;
    atomic_bool is_unwanted; /* the last reference has gone, so its job may skip it */

    enum registration_state state;
    int64_t failed_at;
    size_t references;  /* one from the cache, and one from each grant, send or transfer */
    struct op *waiting; /* each is resumed when it is no longer pending */
    struct domain *domain;
    struct registration_owner *owner; /* or NULL */
    mcax_job_t job;                   /* the first registration of a job lends this to all of them */
    struct registration *next_in_job;

    /* registration_cache.c */
    struct registrable *source; /* NULL unless it is cached */
    enum audience audience;
    struct registration *prev, *next, *next_of_source;
    struct range_node node; /* `end` is 0 while it is in no tree */

    bool is_listed; /* cover.c's mark, while that builds one list */
};

static inline bool peer_needs_registrations(const struct peer *peer)
{
    return peer->transport.connection.domain != NULL;
}

/* NULL while the peer's domain has no registration. */
struct domain *domain_find(const struct peer *peer);

/*
 * A pending registration in the peer's domain, with one reference; or NULL when out of memory. Nothing happens before
 * registrations_start.
 */
struct registration *registration_create(struct peer *peer, const mcax_btl_memory_t *memory);
/* Hands all the registrations that have been created since the last call to one job. They may fail at once. */
void registrations_start(mcax_t *mcax);

static inline struct registration *registration_retain(struct registration *registration)
{
    registration->references++;
    return registration;
}

/* Accepts NULL, and is safe inside a btl's call. After the last reference, a job destroys the registration. */
void registration_release(struct registration *registration);

/*
 * If it is pending, returns true and has `resume` called once it is ready or has failed. Moving the operation to
 * another queue, or finishing it, ends the wait. Accepts NULL.
 */
static inline bool registration_await(struct registration *registration, struct op *op, op_fn *resume)
{
    if (!registration || registration->state != REGISTRATION_PENDING)
        return false;
    op->resume = resume;
    op_enqueue(&registration->waiting, op);
    return true;
}

static inline bool registration_is_ready(const struct registration *registration)
{
    return registration && registration->state == REGISTRATION_READY;
}

/* Why a registration has failed. NULL stands for one that could not be created. */
const char *registration_error(const struct registration *registration);

/* Like btl_pack_rkey. Where the peer needs a registration, it fails unless `registration` is ready. */
bool registration_pack_rkey(struct peer *peer, const struct registration *registration, mcax_btl_memory_t memory,
                            void *rkey, size_t *rkey_size, void **exposure, struct reason *why_not);

/*
 * Destroying registrations is this process's own work, and needs no peer. So a call whose deadline has passed, even one
 * with a timeout of 0, allows this much more for it.
 */
#define DEREGISTRATION_GRACE SECOND

#endif
