/* A remote's creation, what it reports, and its end: by being detached, revoked or lost. */
#include "core/rma/remote.h"

#include "core/mem/gpu.h"
#include "core/mem/gpu_import.h"
#include "core/mem/gpu_relay.h"
#include "core/peer/control.h"
#include "core/rma/batch.h"
#include "core/rma/dormancy.h"
#include "core/rma/path.h"
#include "core/rma/remote_import.h"
#include "core/rma/request.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

mcax_remote_t *remote_create(mcax_t *mcax, const struct key *key)
{
    struct table *remotes = &rma_of(mcax)->remotes;
    const bool is_past_limit = remotes->count >= (size_t)mcax->config.max_regions;
    mcax_remote_t *remote = is_past_limit ? NULL : aligned_alloc(CACHE_LINE, sizeof *remote);
    const uint64_t id = remote ? table_add(remotes, remote) : 0;
    if (id == 0) {
        free(remote);
        mcax_fail(MCAX_NO_RESOURCE, "no room is left for another remote; detach some%s",
                  is_past_limit ? ", or raise max_regions" : "");
        return NULL;
    }
    *remote = (mcax_remote_t){.mcax = mcax,
                              .shape = key->shape,
                              .has_membarrier = mcax->lock.has_membarrier,
                              .has_accelerator = gpu_ops(mcax) != NULL,
                              .path_name = "",
                              .owner = MCAX_ANY_PEER,
                              .owner_context = key->owner.context,
                              .ranges = &remote->only_range,
                              .kinds = &remote->only_kind,
                              .id = id,
                              .relay = relay_attachment(&remote->grant),
                              .region = key->region,
                              .secret = key->secret};
    for (enum word_use use = 0; use < WORD_USES; use++)
        remote->inline_words[use] = rma_count_inline_words(remote, use);
    context_count(mcax, COUNT_REMOTES, 1);
    return remote;
}

void remote_destroy(void *item)
{
    mcax_remote_t *remote = item;
    context_count(remote->mcax, COUNT_REMOTES, -1);
    table_remove(&rma_of(remote->mcax)->remotes, remote->id);
    if (remote->peer) {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(peer_rma(remote->peer)->remotes, remote);
        peer_release(remote->peer);
    }
    remote_imports_destroy(remote);
    if (remote->ranges != &remote->only_range)
        free(remote->ranges);
    if (remote->kinds != &remote->only_kind)
        free(remote->kinds);
    free(remote->layout.list);
    free(remote->address);
    free(remote->error);
    free(remote->reason);
    free(remote);
}

static void return_grant(mcax_remote_t *remote)
{
    dormancy_forget(remote);
    for (const struct remote_range *range = remote->ranges; range < remote->ranges + remote->layout.count; range++)
        if (range->has_attachment)
            btl_detach(remote->peer, &range->attachment);
    if (remote->imports) {
        remote_imports_detach(remote);
        gpu_import_confirm_closes(remote->peer, FRAME_DETACH, remote->grant);
    } else if (!peer_is_lost(remote->peer)) {
        control_send(remote->peer, FRAME_DETACH, &remote->grant, sizeof remote->grant);
    }
    remote->has_grant = false;
}

/* Operations in packets do not delay the FRAME_DETACH after a revocation: the target refuses those by itself. */
void remote_release_unused(mcax_remote_t *remote)
{
    bool is_unused = remote->is_detached && remote->ops == 0;
    if (remote->has_grant && (is_unused || (remote->status != MCAX_OK && remote->transfers == 0 && !remote->parts)))
        return_grant(remote);
    if (is_unused)
        remote_destroy(remote);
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

/* ---- What it reports ---- */

const char *remote_error(const mcax_remote_t *remote, mcax_status_t status)
{
    if (remote->error && status == remote->status)
        return remote->error;
    if (peer_is_lost(remote->peer) && status == remote->peer->teardown.status)
        return peer_reason(remote->peer);
    switch (status) {
    case MCAX_REVOKED:
        return REVOKED_ERROR;
    case MCAX_SYSTEM:
        return "the owner's GPU failed to copy the bytes; its log says why. Attach again before another put";
    case MCAX_CANCELLED:
        return "mcax_cancel withdrew the operation";
    default:
        return mcax_status_name(status);
    }
}

static const struct remote_range *most_typical_range(const mcax_remote_t *remote)
{
    const struct range_kind *largest = remote->kinds;
    for (const struct range_kind *kind = remote->kinds; kind < remote->kinds + remote->kind_count; kind++)
        if (kind->bytes > largest->bytes)
            largest = kind;
    return largest->example;
}

static void update_path_name(mcax_remote_t *remote)
{
    const enum path path =
        remote->has_unreachable_gpu ? PATH_STAGED : rma_reported_path(remote, most_typical_range(remote));
    const char *previous = remote->path_name;
    remote->path_name = path == PATH_GPU_RELAY ? remote->relay_name
                        : path & PATHS_ZCOPY   ? remote->direct_name
                                               : remote->packets_name;
    if (*previous && remote->path_name != previous)
        mcax_log(remote->mcax->instance, MCAX_LOG_INFO, "the path to a region of a peer (%s) changes from %s to %s",
                 remote->peer->name.text, previous, remote->path_name);
}

void remote_name_paths(mcax_remote_t *remote)
{
    const struct remote_range *range = most_typical_range(remote);
    const char *btl = remote->peer->transport.btl->name;
    (void)snprintf(remote->packets_name, MAX_PATH_NAME, "%s:%s", btl,
                   range->gpu == REGION_ON_HOST ? btl_packet_method(remote->peer->transport.btl) : "staged");
    if (range->may_relay)
        (void)snprintf(remote->relay_name, MAX_PATH_NAME, "%s:gpu_staged", btl);
    if (range->has_attachment)
        (void)snprintf(remote->direct_name, MAX_PATH_NAME, "%s:%s", btl, range->attachment.method);
    update_path_name(remote);
}

/* The text may come from the target, and may end up on a terminal. */
void remote_keep_reason(mcax_remote_t *remote, const char *text)
{
    char *copy = !remote->reason && *text ? strdup(text) : NULL;
    if (!copy)
        return;
    for (char *at = copy; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
    remote->reason = copy;
    mcax_log(remote->mcax->instance, MCAX_LOG_INFO, "%s: a region cannot be reached directly: %s",
             peer_name(remote->peer).text, copy);
}

void remote_note_unreachable_gpu(mcax_remote_t *remote, const char *reason)
{
    const bool may_stage = !remote->mcax->config.require_direct && remote->shape.gpu != REGION_ON_GPU_DIRECT_ONLY;
    if (may_stage && !remote->has_unreachable_gpu && !remote->reason)
        gpu_log_staging(remote->peer, reason);
    remote->has_unreachable_gpu = true;
    remote_keep_reason(remote, reason);
    update_path_name(remote);
}

void remote_exclude_path(mcax_remote_t *remote, enum path path)
{
    remote->excluded_paths |= path;
    if (remote->status == MCAX_OK)
        update_path_name(remote);
}

static bool has_failed_relay(const mcax_remote_t *remote)
{
    return remote->path_name == remote->relay_name && relay_has_declined(remote->peer);
}

const char *mcax_remote_path(const mcax_remote_t *remote)
{
    if (!remote)
        return NULL;
    return has_failed_relay(remote) ? remote->packets_name : remote->path_name;
}

const char *mcax_remote_path_reason(const mcax_remote_t *remote)
{
    if (!remote)
        return NULL;
    if (has_failed_relay(remote)) /* its cause can change, and this text must last as long as the remote */
        return "the region cannot be imported, and the relay has failed, so the bytes go through the host. The log "
               "says why; set verbose=1 to see every such failure";
    const char *reason = remote->reason;
    return reason ? reason : "";
}

size_t mcax_remote_size(const mcax_remote_t *remote)
{
    return remote ? remote->shape.size : 0;
}

size_t mcax_remote_range_count(const mcax_remote_t *remote)
{
    return remote ? remote->shape.range_count : 0;
}

size_t mcax_remote_range_size(const mcax_remote_t *remote)
{
    const bool is_uniform = remote && (remote->shape.flags & SHAPE_IS_UNIFORM) && remote->shape.range_count > 0;
    return is_uniform ? remote->shape.size / remote->shape.range_count : 0;
}

/* ---- Revocation and loss ---- */

void remote_set_visible(mcax_remote_t *remote, bool is_visible)
{
    if (!remote->is_mapped)
        return;
    remote->is_visible = is_visible;
    if (remote_is_flat(remote))
        remote->mapped = is_visible ? layout_extents(&remote->layout)->base : NULL;
}

void remotes_fence_inline_copies(const mcax_t *mcax)
{
    if (mcax->lock.has_membarrier)
        threads_membarrier();
}

/* Whether an inline copy may be under way. A remote that is dozing has been hidden, but with no fence. */
static bool may_be_copied_inline(const mcax_remote_t *remote)
{
    return remote->is_mapped && remote->status == MCAX_OK && remote->sleep != REMOTE_DORMANT;
}

/* The remote is hidden and fenced. The target is told when the last transfer has stopped, which may be at once. */
static void end_access(mcax_remote_t *remote, mcax_status_t status)
{
    if (remote->status != MCAX_OK)
        return;
    if (may_be_copied_inline(remote))
        threads_await_mapping_release(remote);
    remote->status = status;
    dormancy_forget(remote);
    remote_imports_stop(remote);
    while (remote->waiting)
        op_defer(remote->waiting, remote->waiting->resume);
    if (remote->transfers > 0 && !peer_is_lost(remote->peer)) /* a loss has halted all of them at once */
        requests_halt_transfers(remote);
    batches_halt(remote);
    remote_release_unused(remote);
}

void remote_invalidate(mcax_remote_t *remote, mcax_status_t status)
{
    remote_set_visible(remote, false);
    if (may_be_copied_inline(remote))
        remotes_fence_inline_copies(remote->mcax);
    end_access(remote, status);
}

void remote_fail(mcax_remote_t *remote, mcax_status_t status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&remote->error, format, arguments) < 0)
        remote->error = NULL;
    va_end(arguments);
    remote_invalidate(remote, status);
}

/* The remote may be unknown, if our FRAME_DETACH has crossed this frame. */
bool remote_on_revoke(struct peer *peer, const struct frame *frame)
{
    uint64_t id;
    if (!frame_read_word(frame, &id))
        return false;
    mcax_remote_t *remote = table_find(&rma_of(peer->mcax)->remotes, id);
    if (remote && remote->peer == peer && remote->stage >= ATTACH_IMPORTING)
        remote_invalidate(remote, MCAX_REVOKED);
    return true;
}

void remotes_on_peer_lost(struct peer *peer)
{
    mcax_remote_t *remote, *next;
    bool needs_fence = false;
    DL_FOREACH(peer_rma(peer)->remotes, remote) {
        remote_set_visible(remote, false);
        needs_fence |= may_be_copied_inline(remote);
    }
    if (needs_fence)
        remotes_fence_inline_copies(peer->mcax);
    DL_FOREACH_SAFE(peer_rma(peer)->remotes, remote, next)
        end_access(remote, peer->teardown.status);
}
