/* The list of a peer's unfinished writes to GPU regions, and of the requests that wait for them. */
#include "core/rma/target_gpu.h"

#include "core/peer/state.h"

#include <stdlib.h>

/* Some writes through one grant, and then at most one request. */
struct staged_put {
    struct staging_writer writer;
    mcax_region_t *region;       /* held, or NULL once the writes have ended */
    struct confirmation request; /* until `has_request`, only its grant is set */
    bool has_request;
    struct staged_put *prev, *next;
};

/* The grant may have ended meanwhile. Every request that names it is then refused anyway. */
static void end_writes(struct staged_put *put)
{
    struct grant *grant = grant_for_request(put->writer.peer, put->request.grant);
    if (grant)
        grant->has_failed |= put->writer.has_failed;
    region_release(put->region);
    put->region = NULL;
}

/* Answers the requests at the front of the list, up to the first unfinished write. */
static void confirm_oldest(struct peer *peer)
{
    struct staged_put **list = &peer_rma(peer)->staged_puts;
    for (struct staged_put *put; (put = *list) != NULL && put->writer.shares == 0;) {
        DL_DELETE(*list, put);
        if (put->has_request && !peer_is_lost(peer) && !target_confirm(peer, &put->request))
            peer_fail_protocol(peer);
        free(put);
    }
}

static void on_written(struct staging_writer *writer)
{
    struct peer *peer = writer->peer;
    end_writes(container_of(writer, struct staged_put, writer));
    confirm_oldest(peer);
    progress_wake_waiters(peer->mcax); /* a signal may have changed the word that one waits for */
}

/* The newest entry, if more can be added to it for this grant, and otherwise a new one. NULL if the peer has failed. */
static struct staged_put *open_entry(struct peer *peer, uint64_t grant)
{
    struct staged_put **list = &peer_rma(peer)->staged_puts;
    if (*list && !(*list)->prev->has_request && (*list)->prev->request.grant == grant)
        return (*list)->prev;
    struct staged_put *put = malloc(sizeof *put);
    if (!put) {
        peer_fail_no_memory(peer);
        return NULL;
    }
    *put = (struct staged_put){.writer = {.peer = peer, .on_idle = on_written}, .request = {.grant = grant}};
    DL_APPEND(*list, put);
    return put;
}

struct staging_writer *staged_puts_begin(struct grant *grant)
{
    struct staged_put *put = open_entry(grant->peer, grant->id);
    if (!put)
        return NULL;
    if (!put->region)
        region_hold(put->region = grant->region);
    return &put->writer;
}

void staged_puts_end(struct staging_writer *writer)
{
    if (writer->shares > 0)
        return;
    struct peer *peer = writer->peer;
    end_writes(container_of(writer, struct staged_put, writer));
    confirm_oldest(peer);
}

/* A live grant's region tells at once whether it can have any. So puts to host memory never search the list. */
static bool may_have_writes(struct peer *peer, uint64_t id)
{
    const struct grant *grant = grant_for_request(peer, id);
    if (grant)
        return grant->region->layout.has_gpu;
    const struct staged_put *put;
    DL_SEARCH_SCALAR(peer_rma(peer)->staged_puts, put, request.grant, id);
    return put != NULL;
}

bool staged_puts_defer(struct peer *peer, const struct confirmation *request)
{
    if (!peer_rma(peer)->staged_puts || !may_have_writes(peer, request->grant))
        return false;
    struct staged_put *put = open_entry(peer, request->grant);
    if (put) {
        put->request = *request;
        put->has_request = true;
    }
    return true;
}
