/* Creating, finding, naming and freeing peers. */
#include "core/peer/peer.h"

#include "core/peer/state.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define FIRST_RETRY_DELAY (500 * MICROSECOND)
#define LONGEST_RETRY_DELAY (50 * MILLISECOND)

struct peer *peer_create(mcax_t *mcax, uint64_t context)
{
    struct peers *peers = peers_of(mcax);
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    peer->handle.deferred.run = peer_advance;
    peer->mcax = mcax;
    peer->context = context;
    peer->is_self = context == mcax->address.context;
    peer->references = 1;
    peer->life.theirs = -1;
    peer->rank = NO_RANK;

    peer->id = table_add(&peers->by_id, peer);
    if (peer->id == 0)
        goto free_block;
    HASH_ADD(hh, peers->by_context, context, sizeof context, peer);
    if (!HASH_WAS_ADDED(peer))
        goto remove_id;
    snprintf(peer->name.text, sizeof peer->name.text, "id %" PRIu64, peer->id);
    peers->not_gone++;
    return peer;

remove_id:
    table_remove(&peers->by_id, peer->id);
free_block:
    free(peer);
    return NULL;
}

/* Takes over the peer's reason. */
static void remember_loss(struct peer *peer)
{
    struct peers *peers = peers_of(peer->mcax);
    struct loss *loss = &peers->recent_losses[peers->loss_count++ % RECENT_LOSSES];
    free(loss->reason);
    *loss = (struct loss){peer->id, peer->teardown.reason};
    peer->teardown.reason = NULL;
}

static void free_peer(void *item)
{
    struct peer *peer = item;
    progress_unschedule(&peer->handle.deferred);
    traffic_retire(peer);
    table_remove(&peers_of(peer->mcax)->by_id, peer->id);
    if (peer->is_announced)
        remember_loss(peer);
    free(peer->teardown.reason);
    free(peer->teardown.their_reason);
    free(peer);
}

void peer_release(struct peer *peer)
{
    if (--peer->references == 0)
        free_peer(peer);
}

void peers_destroy(mcax_t *mcax)
{
    table_destroy(&peers_of(mcax)->by_id, free_peer);
    traffic_destroy_past(mcax);
    for (size_t i = 0; i < RECENT_LOSSES; i++)
        free(peers_of(mcax)->recent_losses[i].reason);
}

struct peer *peer_find_by_context(const mcax_t *mcax, uint64_t context)
{
    struct peer *peer;
    HASH_FIND(hh, peers_of(mcax)->by_context, &context, sizeof context, peer);
    return peer;
}

void peer_unlist(struct peer *peer)
{
    struct peers *peers = peers_of(peer->mcax);
    peers->recent_id = 0;
    peers->recent = NULL;
    HASH_DEL(peers->by_context, peer);
}

static mcax_status_t explain_lookup(const mcax_t *mcax, mcax_peer_t id)
{
    const struct peer *peer = peer_find_any(mcax, id);
    if (peer && peer->is_announced)
        return mcax_fail(MCAX_PEER_LOST, "%s", peer_reason(peer));
    for (const struct loss *loss = peers_of(mcax)->recent_losses; loss < peers_of(mcax)->recent_losses + RECENT_LOSSES;
         loss++)
        if (loss->id == id && loss->reason)
            return mcax_fail(MCAX_PEER_LOST, "%s; connect again for a new id", loss->reason);
    if (!peer && table_has_given(&peers_of(mcax)->by_id, id))
        return mcax_fail(MCAX_PEER_LOST, "the connection to the peer %" PRIu64 " has ended; connect again for a new id",
                         id);
    return mcax_fail(MCAX_INVALID,
                     "%" PRIu64 " is not a peer of this context; use an id from mcax_connect or a message", id);
}

mcax_status_t peer_fail_lookup(const mcax_t *mcax, mcax_peer_t id)
{
    const mcax_status_t status = explain_lookup(mcax, id);
    return mca_error_concerns(status == MCAX_PEER_LOST ? id : MCAX_ANY_PEER, status);
}

mcax_status_t peer_fail_call(const struct peer *peer, mcax_status_t status)
{
    return mca_error_concerns(peer->id, mcax_fail(status, "%s", peer_reason(peer)));
}

void peer_name_by_address(struct peer *peer, const struct address *address)
{
    if (address->host_count > 0 || *address->host_name)
        snprintf(peer->name.text, sizeof peer->name.text, "id %" PRIu64 " at %.190s", peer->id,
                 locator_text_of_address(address).text);
    else
        snprintf(peer->name.text, sizeof peer->name.text, "id %" PRIu64 " at a Unix socket", peer->id);
}

/*
 * An operator needs a pid that works where it is used. The peer's own works on its host or in its container. The
 * kernel's, which only a Unix socket tells, works in this process's PID namespace.
 */
void peer_set_identity(struct peer *peer, const char *host_name, int pid, int rank)
{
    memcpy(peer->host_name, host_name, sizeof peer->host_name - 1);
    peer->pid = pid > 0 ? pid : 0;
    peer->rank = rank >= 0 ? rank : NO_RANK;

    const struct printable_host host = identity_printable_host(peer->host_name);
    char *text = peer->name.text;
    const size_t size = sizeof peer->name.text;
    int length;
    if (!peer->info.is_local)
        length = snprintf(text, size, "pid %d on %s at %s", peer->pid, host.text, peer->host.text);
    else if (peer->info.pid == 0)
        length = snprintf(text, size, "pid %d on %s, in another PID namespace", peer->pid, host.text);
    else if (peer->info.pid != peer->pid)
        length = snprintf(text, size, "pid %d on %s, which is pid %d in its own PID namespace", peer->info.pid,
                          host.text, peer->pid);
    else
        length = snprintf(text, size, "pid %d on %s", peer->pid, host.text);
    if (peer->rank != NO_RANK)
        snprintf(text + length, size - (size_t)length, ", rank %d", peer->rank);
}

const char *peer_reason(const struct peer *peer)
{
    return peer->teardown.reason ? peer->teardown.reason : "the connection to the peer is lost";
}

void op_fail_peer_lost(struct op *op)
{
    op_fail(op, op->peer->teardown.status, "%s", peer_reason(op->peer));
}

void peer_abandon_ops(struct peer *peer)
{
    struct op *op, *next;
    DL_FOREACH_SAFE2(peer->ops, op, next, peer_next)
        op->type->abandon(op);
}

void peer_retry_later(struct peer *peer, loop_fn *fire)
{
    int64_t delay = peer->retry_delay ? 2 * peer->retry_delay : FIRST_RETRY_DELAY;
    peer->retry_delay = delay < LONGEST_RETRY_DELAY ? delay : LONGEST_RETRY_DELAY;
    peer->retry.fire = fire;
    peer->retry.arg = peer;
    timer_set(progress_loop(peer->mcax), &peer->retry, peer->retry_delay);
}

const char *mcax_peer_transport(mcax_t *mcax, mcax_peer_t peer)
{
    if (!mcax)
        return NULL;
    struct thread *thread = progress_enter(mcax);
    const struct peer *found = peer_find(mcax, peer);
    const char *name = !found ? NULL : found->was_ready ? found->transport.btl->name : "";
    progress_leave(mcax, thread, MCAX_OK);
    return name;
}
