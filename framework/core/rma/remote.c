/* A remote's life: it is attached in one round trip on the link, and ends by being detached, revoked or lost. */
#include "core/rma/remote.h"

#include "core/mem/gpu.h"
#include "core/peer/connect.h"
#include "core/peer/control.h"
#include "core/rma/path.h"

#include <stdio.h>
#include <stdlib.h>

/* NULL when out of memory. */
static mcax_remote_t *remote_create(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    mcax_remote_t *remote = aligned_alloc(CACHE_LINE, sizeof *remote);
    uint64_t id = remote ? table_add(&rma_of(mcax)->remotes, remote) : 0;
    if (id == 0) {
        free(remote);
        return NULL;
    }
    *remote = (mcax_remote_t){.mcax = mcax,
                              .peer = peer,
                              .has_membarrier = mcax->lock.has_membarrier,
                              .has_accelerator = gpu_ops(mcax) != NULL,
                              .id = id};
    DL_APPEND(peer_rma(peer)->remotes, remote);
    peer_retain(peer);
    context_count(mcax, COUNT_REMOTES, 1);
    return remote;
}

void remote_destroy(void *item)
{
    mcax_remote_t *remote = item;
    context_count(remote->mcax, COUNT_REMOTES, -1);
    table_remove(&rma_of(remote->mcax)->remotes, remote->id);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
    DL_DELETE(peer_rma(remote->peer)->remotes, remote);
    peer_release(remote->peer);
    free(remote);
}

/* Operations in packets do not delay the FRAME_DETACH after a revocation: the target refuses those by itself. */
void remote_release_unused(mcax_remote_t *remote)
{
    bool is_unused = remote->is_detached && remote->ops == 0;
    if (is_unused || (remote->status != MCAX_OK && remote->transfers == 0)) {
        if (remote->has_attachment)
            btl_detach(remote->peer, &remote->attachment);
        if (remote->has_grant && !peer_is_lost(remote->peer))
            control_send(remote->peer, FRAME_DETACH, &remote->grant, sizeof remote->grant);
        remote->has_attachment = remote->has_grant = false;
    }
    if (is_unused)
        remote_destroy(remote);
}

const char *remote_error(const mcax_remote_t *remote, mcax_status_t status)
{
    if (status == MCAX_PEER_LOST)
        return peer_reason(remote->peer);
    if (status == MCAX_REVOKED)
        return "the owner has deregistered the region; ask it for a new key";
    if (status == MCAX_SYSTEM)
        return "the owner's GPU failed to copy the bytes; its log says why. Attach again before another put";
    return status == MCAX_CANCELLED ? "mcax_cancel withdrew the operation" : "the owner refused the operation";
}

/* ---- The reported path ---- */

/* mcax_remote_path names the path that is chosen for a large transfer with a host buffer. Returns that path. */
static enum path update_path_name(mcax_remote_t *remote)
{
    enum path path = rma_choose_path(remote, (struct rma_facts){.bytes = UINT64_MAX, .spans = 1, .has_lock = true});
    remote->path_name = path & PATHS_ZCOPY ? remote->direct_name : remote->packets_name;
    return path;
}

void remote_exclude_path(mcax_remote_t *remote, enum path path)
{
    remote->excluded_paths |= path;
    update_path_name(remote);
}

const char *mcax_remote_path(const mcax_remote_t *remote)
{
    return remote ? remote->path_name : NULL;
}

/* ---- Revocation and loss ---- */

/* The first step in ending all access to the region. Returns whether inline copies could use it until now. */
static bool hide_mapping(mcax_remote_t *remote)
{
    return atomic_exchange(&remote->mapped, NULL) != NULL;
}

/* After this, an inline copy either sees that a hidden mapping is gone, or its hazard pointer is visible. */
static void fence_inline_copies(const mcax_t *mcax)
{
    if (mcax->lock.has_membarrier)
        threads_membarrier();
}

/* The last step. The target is told when the last transfer has stopped, which may be at once. */
static void invalidate_remote(mcax_remote_t *remote, mcax_status_t status)
{
    if (remote->status != MCAX_OK)
        return;
    remote->status = status;
    if (remote->attachment.mapped)
        threads_await_mapping_release(remote);
    if (remote->transfers > 0)
        zcopy_halt(remote->peer, &remote->attachment, status);
    remote_release_unused(remote);
}

/* The remote may be unknown, if our FRAME_DETACH has crossed this frame. */
bool remote_on_revoke(struct peer *peer, const struct frame *frame)
{
    uint64_t id;
    if (!frame_read_word(frame, &id))
        return false;
    mcax_remote_t *remote = table_find(&rma_of(peer->mcax)->remotes, id);
    if (!remote || remote->peer != peer || remote->attaching)
        return true;
    if (hide_mapping(remote))
        fence_inline_copies(peer->mcax);
    invalidate_remote(remote, MCAX_REVOKED);
    return true;
}

void remotes_on_peer_lost(struct peer *peer)
{
    mcax_remote_t *remote, *next;
    bool was_any_mapped = false;
    DL_FOREACH(peer_rma(peer)->remotes, remote)
        was_any_mapped |= hide_mapping(remote);
    if (was_any_mapped)
        fence_inline_copies(peer->mcax);
    DL_FOREACH_SAFE(peer_rma(peer)->remotes, remote, next)
        invalidate_remote(remote, MCAX_PEER_LOST);
}

/* ---- Attaching ---- */

struct attach_state {
    mcax_remote_t *remote, **result;
    uint64_t region, secret;
};
DEFINE_OP_STATE(attach_state, struct attach_state);

static void cancel_attach(struct op *op)
{
    remote_destroy(attach_state(op)->remote);
    connect_cancel(op);
}

static void abandon_attach(struct op *op)
{
    remote_destroy(attach_state(op)->remote);
    op_fail_peer_lost(op);
}

static void send_attach_request(struct op *op)
{
    const struct attach_state *attach = attach_state(op);
    const struct attach_request request = {attach->region, attach->secret, attach->remote->id};
    control_send(op->peer, FRAME_ATTACH, &request, sizeof request);
}

/* For GPU memory that gets no attachment, `why_not` receives the reason: this side's, or the target's. */
static void accept_grant(mcax_remote_t *remote, const struct attach_reply *reply, size_t rkey_size,
                         struct reason *why_not)
{
    struct peer *peer = remote->peer;
    remote->attaching = NULL;
    remote->has_grant = true;
    remote->grant = reply->grant;
    remote->size = reply->size;
    remote->access = reply->access;
    remote->misalignment = reply->misalignment;
    remote->gpu = reply->gpu;
    (void)snprintf(remote->packets_name, MAX_PATH_NAME, "%s:%s", peer->transport.btl->name,
                   remote->gpu == REGION_ON_HOST ? btl_packet_method(peer) : "staged");

    if (!reply->has_rkey) {
        reason_set(why_not, "%.*s", (int)rkey_size, reply->rkey);
        return;
    }
    if (!btl_unpack_rkey(peer, reply->rkey, rkey_size, reply->size, &remote->attachment, why_not))
        return;
    reason_set(why_not, "the btl %s can neither map nor transfer it", peer->transport.btl->name);
    remote->has_attachment = true;
    remote->mapped = remote->attachment.gpu ? NULL : remote->attachment.mapped;
    for (enum word_use use = 0; use < WORD_USES; use++)
        remote->inline_words[use] = rma_count_inline_words(remote, use);
    (void)snprintf(remote->direct_name, MAX_PATH_NAME, "%s:%s", peer->transport.btl->name, remote->attachment.method);
}

static void finish_attach(struct op *op, const struct attach_reply *reply, size_t rkey_size)
{
    mcax_remote_t *remote = attach_state(op)->remote;
    struct reason why_not;
    accept_grant(remote, reply, rkey_size, reply->gpu == REGION_ON_HOST ? NULL : &why_not);
    enum path path = update_path_name(remote);
    if (path == PATH_REFUSED) {
        op_fail(op, MCAX_UNSUPPORTED, "require_direct refuses to stage the region through the host: %s", why_not.text);
        remote->is_detached = true;
        remote_release_unused(remote);
        return;
    }
    if (path == PATH_STAGED)
        gpu_log_staging(remote->peer, why_not.text);
    *attach_state(op)->result = remote;
    op_finish(op);
}

bool remote_on_attached(struct peer *peer, const struct frame *frame)
{
    const struct attach_reply *reply = frame->body;
    if (frame->size < offsetof(struct attach_reply, rkey))
        return false;
    mcax_remote_t *remote = table_find(&rma_of(peer->mcax)->remotes, reply->remote);
    if (!remote || remote->peer != peer || !remote->attaching) { /* the attach was cancelled, so give the grant back */
        control_send(peer, FRAME_DETACH, &reply->grant, sizeof reply->grant);
        return true;
    }

    struct op *op = remote->attaching;
    if (reply->status == MCAX_OK) {
        finish_attach(op, reply, frame->size - offsetof(struct attach_reply, rkey));
        return true;
    }
    if (reply->status == MCAX_REVOKED)
        op_fail(op, MCAX_REVOKED, "%s", remote_error(remote, MCAX_REVOKED));
    else
        op_fail(op, MCAX_NO_RESOURCE, "the region's owner (%s) has no memory left for another attach",
                peer_name(peer).text);
    remote_destroy(remote);
    return true;
}

static mcax_status_t start_attach(struct call *call, const struct key *key, mcax_remote_t **result)
{
    static const struct op_type attach_type = {.cancel = cancel_attach, .abandon = abandon_attach};
    if (rma_of(call->mcax)->remotes.count >= (size_t)call->mcax->config.max_regions)
        return mcax_fail(MCAX_NO_RESOURCE, "no room is left for another remote; detach some, or raise max_regions");
    mcax_status_t status;
    struct peer *peer = connect_find_or_dial(call->mcax, &key->owner, &status);
    if (!peer)
        return status;
    mcax_remote_t *remote = remote_create(peer);
    if (!remote)
        return mcax_fail(MCAX_NO_RESOURCE, "no room is left for another remote; detach some");
    struct op *op = peer_adopt_op(peer, call_start(call, &attach_type));
    if (!op) {
        remote_destroy(remote);
        return MCAX_NO_RESOURCE;
    }
    *attach_state(op) = (struct attach_state){remote, result, key->region, key->secret};
    remote->attaching = op;
    connect_await_ready(op, send_attach_request);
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
    call_begin(&call, mcax, progress_enter(mcax), done);
    call.is_for_link = true;
    return call_end(&call, start_attach(&call, &parsed, remote));
}

void mcax_detach(mcax_remote_t *remote)
{
    if (!remote)
        return;
    mcax_t *mcax = remote->mcax;
    struct thread *thread = progress_enter(mcax);
    remote->is_detached = true;
    remote_release_unused(remote);
    progress_leave(mcax, thread, MCAX_OK);
}

mcax_peer_t mcax_remote_owner(const mcax_remote_t *remote)
{
    return remote ? remote->peer->id : MCAX_ANY_PEER;
}

size_t mcax_remote_size(const mcax_remote_t *remote)
{
    return remote ? remote->size : 0;
}
