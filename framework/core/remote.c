/* A remote's life: attached in one round trip, then detached, revoked or lost. */
#include "core/remote.h"

#include "core/gpu.h"
#include "core/transfer.h"

#include <stdio.h>
#include <stdlib.h>

static mcax_remote_t *remote_create(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    mcax_remote_t *remote = aligned_alloc(CACHE_LINE, sizeof *remote);
    uint64_t id = remote ? table_add(&mcax->remotes, remote) : 0;
    if (id == 0) {
        free(remote);
        return NULL;
    }
    *remote = (mcax_remote_t){.mcax = mcax,
                              .peer = peer,
                              .has_barrier = mcax->lock.has_barrier,
                              .has_accelerator = mcax->accelerator != NULL,
                              .id = id};
    DL_APPEND(peer->remotes, remote);
    peer->references++;
    context_count(mcax, COUNT_REMOTES, 1);
    return remote;
}

void remote_destroy(void *item)
{
    mcax_remote_t *remote = item;
    context_count(remote->mcax, COUNT_REMOTES, -1);
    table_remove(&remote->mcax->remotes, remote->id);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE(remote->peer->remotes, remote);
    peer_release(remote->peer);
    free(remote);
}

void remote_settle(mcax_remote_t *remote)
{
    bool is_unused = remote->is_detached && remote->ops == 0;
    if (is_unused || (remote->status != MCAX_OK && remote->transfers == 0)) {
        if (remote->is_attached)
            peer_detach(remote->peer, &remote->attachment);
        if (remote->is_held && !peer_is_lost(remote->peer))
            control_send(remote->peer, FRAME_DETACH, &remote->hold, sizeof remote->hold);
        remote->is_attached = remote->is_held = false;
    }
    if (is_unused)
        remote_destroy(remote);
}

const char *remote_reason(const mcax_remote_t *remote, mcax_status_t status)
{
    if (status == MCAX_PEER_LOST)
        return peer_reason(remote->peer);
    if (status == MCAX_REVOKED)
        return "the owner has deregistered the region; ask it for a new key";
    if (status == MCAX_SYSTEM)
        return "the owner's GPU failed to copy the bytes; its log says why. Attach again before another put";
    return status == MCAX_CANCELLED ? "mcax_cancel withdrew the operation" : "the owner refused the operation";
}

/* After the barrier, a thread either sees that the mapping is gone, or is seen to be touching it. */
static void shut_out(mcax_remote_t *remote, mcax_status_t status)
{
    if (remote->status != MCAX_OK)
        return;
    remote->status = status;
    if (atomic_exchange(&remote->mapped, NULL)) {
        if (remote->has_barrier)
            threads_barrier();
        threads_await_release(remote);
    }
    if (remote->transfers > 0)
        transfers_halt(remote->peer, &remote->attachment, status);
    remote_settle(remote);
}

void remote_on_revoke(struct peer *peer, uint64_t id)
{
    mcax_remote_t *remote = table_find(&peer->mcax->remotes, id);
    if (remote && remote->peer == peer && !remote->attaching)
        shut_out(remote, MCAX_REVOKED);
}

void remotes_abandon(struct peer *peer)
{
    mcax_remote_t *remote, *next;
    DL_FOREACH_SAFE(peer->remotes, remote, next)
        shut_out(remote, MCAX_PEER_LOST);
}

/* ---- Attaching ---- */

static void cancel_attach(struct op *op)
{
    remote_destroy(op->attach.remote);
    handshake_cancel(op);
}

static void abandon_attach(struct op *op)
{
    remote_destroy(op->attach.remote);
    op_fail_lost(op);
}

static void ask_owner(struct op *op)
{
    const struct attach_request request = {op->attach.region, op->attach.secret, op->attach.remote->id};
    control_send(op->peer, FRAME_ATTACH, &request, sizeof request);
}

/* With an accelerator, the local end of a put or a get has to be examined first. */
static void count_words(mcax_remote_t *remote)
{
    uint64_t words = remote->mapped && remote->has_barrier && remote->misalignment % 8 == 0 ? remote->size / 8 : 0;
    remote->words[WORD_GET] = remote->access & MCAX_READ && !remote->has_accelerator ? words : 0;
    remote->words[WORD_PUT] = remote->access & MCAX_WRITE && !remote->has_accelerator ? words : 0;
    remote->words[WORD_ATOMIC] = remote->access == (MCAX_READ | MCAX_WRITE) ? words : 0;
}

static void adopt(mcax_remote_t *remote, const struct attach_reply *reply, size_t ticket_size)
{
    const struct btl *btl = remote->peer->btl;
    remote->attaching = NULL;
    remote->is_held = true;
    remote->hold = reply->hold;
    remote->size = reply->size;
    remote->access = reply->access;
    remote->misalignment = reply->misalignment;
    remote->gpu = reply->gpu;
    remote->is_attached =
        reply->is_exposed && peer_attach(remote->peer, reply->ticket, ticket_size, reply->size, &remote->attachment);
    remote->is_direct = remote->is_attached;

    (void)snprintf(remote->packet_path, MAX_PATH, "%s:%s", btl->name,
                   remote->gpu               ? "staged"
                   : btl->ops->packet_method ? btl->ops->packet_method
                                             : "messages");
    remote->path = remote->packet_path;
    if (remote->is_direct) {
        (void)snprintf(remote->direct_path, MAX_PATH, "%s:%s", btl->name, remote->attachment.method);
        remote->path = remote->direct_path;
        remote->mapped = remote->attachment.gpu ? NULL : remote->attachment.mapped;
        count_words(remote);
    }
}

bool remote_may_stage(const mcax_remote_t *remote)
{
    return !remote->mcax->config.require_direct && remote->gpu != REGION_ON_GPU_DIRECT_ONLY;
}

/* Where GPU memory is not attached directly, mcax_last_error says why. */
static void finish_attach(struct op *op, mcax_remote_t *remote)
{
    bool is_staged = remote->gpu && !remote->is_direct;
    if (is_staged && !remote_may_stage(remote)) {
        op_fail(op, MCAX_UNSUPPORTED, "require_direct refuses to stage the region through the host: %s",
                mcax_last_error());
        remote->is_detached = true;
        remote_settle(remote);
        return;
    }
    if (is_staged)
        gpu_log_staging(remote->mcax, remote->peer, mcax_last_error());
    *op->attach.result = remote;
    op_succeed(op);
}

void remote_on_attached(struct peer *peer, const struct attach_reply *reply, size_t ticket_size)
{
    mcax_remote_t *remote = table_find(&peer->mcax->remotes, reply->remote);
    if (!remote || remote->peer != peer || !remote->attaching) { /* it was cancelled */
        control_send(peer, FRAME_DETACH, &reply->hold, sizeof reply->hold);
        return;
    }

    struct op *op = remote->attaching;
    if (reply->status == MCAX_OK) {
        adopt(remote, reply, ticket_size);
        if (!reply->is_exposed && remote->gpu)
            mcax_fail(MCAX_UNSUPPORTED, "%.*s", (int)ticket_size, reply->ticket);
        finish_attach(op, remote);
        return;
    }
    if (reply->status == MCAX_REVOKED)
        op_fail(op, MCAX_REVOKED, "%s", remote_reason(remote, MCAX_REVOKED));
    else
        op_fail(op, MCAX_NO_RESOURCE, "the region's owner has no memory left for another holder");
    remote_destroy(remote);
}

static mcax_status_t start_attach(struct call *call, const struct key *key, mcax_remote_t **result)
{
    static const struct op_type attach_type = {.cancel = cancel_attach, .abandon = abandon_attach};
    if (call->mcax->counters[COUNT_REMOTES] >= (uint64_t)call->mcax->config.max_regions)
        return mcax_fail(MCAX_NO_RESOURCE, "no room is left for another remote; detach some, or raise max_regions");
    struct peer *peer;
    mcax_status_t status = handshake_reach(call->mcax, &key->owner, &peer);
    if (status != MCAX_OK)
        return status;
    mcax_remote_t *remote = remote_create(peer);
    if (!remote)
        return mcax_fail(MCAX_NO_RESOURCE, "no room is left for another remote; detach some");
    struct op *op = call_start(call, &attach_type, peer);
    if (!op) {
        remote_destroy(remote);
        return MCAX_NO_RESOURCE;
    }
    op->attach = (struct attach_state){remote, result, key->region, key->secret};
    remote->attaching = op;
    handshake_await(op, ask_owner);
    return MCAX_OK;
}

mcax_status_t mcax_attach(mcax_t *mcax, const char *key, mcax_remote_t **remote, mcax_completion_t *done)
{
    if (!mcax || !remote)
        return call_refuse(done, fail_null(mcax ? "remote" : "mcax"));
    *remote = NULL;
    if (!call_may_use(mcax, thread_self(), done))
        return call_refuse_completion(done);
    struct key parsed;
    mcax_status_t status = key_parse(key, &parsed);
    if (status != MCAX_OK)
        return call_refuse(done, status);

    struct call call;
    call_begin(&call, mcax, engine_enter(mcax), done);
    call.is_for_link = true;
    return call_end(&call, start_attach(&call, &parsed, remote));
}

void mcax_detach(mcax_remote_t *remote)
{
    if (!remote)
        return;
    mcax_t *mcax = remote->mcax;
    struct thread *thread = engine_enter(mcax);
    remote->is_detached = true;
    remote_settle(remote);
    engine_leave(mcax, thread);
}

mcax_peer_t mcax_remote_owner(const mcax_remote_t *remote)
{
    return remote ? remote->peer->id : MCAX_ANY_PEER;
}

size_t mcax_remote_size(const mcax_remote_t *remote)
{
    return remote ? remote->size : 0;
}

const char *mcax_remote_path(const mcax_remote_t *remote)
{
    return remote ? remote->path : NULL;
}
