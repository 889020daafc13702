/* A grant's tree of faulted puts. */
#include "core/rma/target_guard.h"

#include "core/peer/state.h"

#include <search.h>
#include <stdlib.h>

struct faulted_put {
    uint32_t request;
    enum fault fault;
};

static int compare_requests(const void *one, const void *other)
{
    const struct faulted_put *a = one, *b = other;
    return (a->request > b->request) - (a->request < b->request);
}

void faulted_puts_add(struct grant *grant, uint32_t request, enum fault fault)
{
    struct faulted_put *put = malloc(sizeof *put);
    if (put)
        *put = (struct faulted_put){request, fault};
    struct faulted_put **found =
        put ? (struct faulted_put **)tsearch(put, &grant->faulted_puts, compare_requests) : NULL;
    if (!found || *found != put)
        free(put);
    if (!found) {
        grant->has_failed = true; /* so that the put is not confirmed before the peer has been dropped */
        peer_fail_no_memory(grant->peer);
    }
}

void target_on_place_fault(struct packet packet, const mcax_btl_pieces_t *rest)
{
    faulted_puts_add((struct grant *)rest->owner, packet.op, guard_find_fault(rest->pieces, rest->count, 0, true));
}

enum fault faulted_puts_remove(struct grant *grant, uint32_t request)
{
    const struct faulted_put wanted = {.request = request};
    struct faulted_put **found = (struct faulted_put **)tfind(&wanted, &grant->faulted_puts, compare_requests);
    if (!found)
        return FAULT_NONE;
    struct faulted_put *put = *found;
    const enum fault fault = put->fault;
    tdelete(&wanted, &grant->faulted_puts, compare_requests);
    free(put);
    return fault;
}

void faulted_puts_destroy(struct grant *grant)
{
    tdestroy(grant->faulted_puts, free);
}
