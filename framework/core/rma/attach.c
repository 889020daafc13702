/* mcax_attach and mcax_attach_later, and unpacking the ranges that the target sends. */
#include "core/rma/attach.h"

#include "core/mem/gpu.h"
#include "core/mem/gpu_import.h"
#include "core/mem/gpu_relay.h"
#include "core/peer/connect.h"
#include "core/peer/control.h"
#include "core/peer/fallback.h"
#include "core/peer/lookup.h"
#include "core/rma/dormancy.h"
#include "core/rma/path.h"
#include "core/rma/remote_import.h"

#include <inttypes.h>
#include <stdlib.h>

/* ---- The reply ---- */

static void accept_refusal(mcax_remote_t *remote, mcax_status_t status)
{
    if (status == MCAX_REVOKED)
        remote_invalidate(remote, status);
    else if (status == MCAX_DENIED)
        remote_fail(remote, status, NO_RIGHTS_ERROR);
    else
        remote_fail(remote, MCAX_NO_RESOURCE, "the region's owner (%s) has no memory left for another attach",
                    peer_name(remote->peer).text);
}

/* For the first frame of the reply. Returns false when out of memory. */
static bool accept_grant(mcax_remote_t *remote, const struct attach_reply *reply)
{
    remote->has_grant = true;
    remote->grant = reply->grant;
    remote->ranges_due = reply->range_count;
    if (reply->range_count == 1)
        return true;
    remote->ranges = reallocarray(NULL, reply->range_count, sizeof *remote->ranges);
    remote->layout.list = reallocarray(NULL, reply->range_count, sizeof *remote->layout.list);
    remote->kinds = NULL;
    return remote->ranges && remote->layout.list;
}

static bool are_alike(const struct remote_range *a, const struct remote_range *b)
{
    return a->gpu == b->gpu && a->may_relay == b->may_relay && !a->rkey == !b->rkey &&
           a->has_attachment == b->has_attachment && a->attachment.gpu == b->attachment.gpu &&
           a->attachment.method == b->attachment.method && !a->attachment.mapped == !b->attachment.mapped;
}

/* The range's kind, which is new if its `example` is this range. NULL when out of memory. */
static struct range_kind *find_kind(mcax_remote_t *remote, const struct remote_range *range)
{
    for (size_t i = 0; i < remote->kind_count; i++)
        if (are_alike(remote->kinds[i].example, range))
            return &remote->kinds[i];
    struct range_kind *kinds =
        remote->ranges_due == 1 ? remote->kinds : reallocarray(remote->kinds, remote->kind_count + 1, sizeof *kinds);
    if (!kinds)
        return NULL;
    remote->kinds = kinds;
    kinds[remote->kind_count] = (struct range_kind){range, 0};
    return &kinds[remote->kind_count++];
}

/*
 * Records how a range is reached, once that is known. `why_not` is NULL, or explains a range that has no attachment.
 * Returns false if the attach has failed, and then the remote may be gone.
 */
static bool settle_range(mcax_remote_t *remote, size_t index, const mcax_btl_attachment_t *attachment,
                         const char *why_not)
{
    struct remote_range *range = &remote->ranges[index];
    range->has_attachment = attachment != NULL;
    if (attachment) {
        range->attachment = *attachment;
        layout_set_base(&remote->layout, index, attachment->mapped, attachment->gpu);
    } else if (why_not) {
        remote_keep_reason(remote, why_not);
    }
    struct range_kind *kind = find_kind(remote, range);
    if (!kind) {
        remote_fail(remote, MCAX_NO_RESOURCE, "no memory is left for the ranges of a remote");
        return false;
    }
    kind->bytes += extent_size(&layout_extents(&remote->layout)[index]);
    const enum path path = rma_reported_path(remote, range);
    if (kind->example == range && path == PATH_GPU_RELAY)
        relay_log(remote->peer, why_not ? why_not : "", range->rkey != NULL);
    if (kind->example != range || (path != PATH_STAGED && path != PATH_REFUSED))
        return true;

    struct reason cause;
    if (range->has_attachment)
        reason_set(&cause, "the btl %s can neither map nor transfer it", remote->peer->transport.btl->name);
    else
        reason_set(&cause, "%s", why_not ? why_not : "");
    if (path == PATH_STAGED)
        gpu_log_staging(remote->peer, cause.text);
    else
        remote_fail(remote, MCAX_UNSUPPORTED, "require_direct refuses to stage the region: %s", cause.text);
    return path == PATH_STAGED;
}

/* These two return false as settle_range does. */
static bool keep_rkey(mcax_remote_t *remote, size_t index, const struct range_entry *entry)
{
    if (remote_keep_rkey(remote, &remote->ranges[index], entry + 1, entry->rkey_size))
        return true;
    remote_fail(remote, MCAX_NO_RESOURCE, "no memory is left for the ranges of a remote");
    return false;
}

/* A range that has to be imported is settled later. One that `attach` maps on a GPU needs views for the others. */
static bool accept_range(mcax_remote_t *remote, const struct range_entry *entry)
{
    const size_t index = remote->layout.count;
    remote->ranges[index] = (struct remote_range){.gpu = entry->gpu, .misalignment = entry->misalignment};
    remote->ranges[index].may_relay = entry->gpu == REGION_ON_GPU && relay_accepts_offer(remote->peer, entry->relay);
    remote->is_exposed |= entry->has_rkey;
    layout_append(&remote->layout, entry->size, NULL, NULL);
    if (entry->has_rkey && entry->gpu != REGION_ON_HOST && gpu_import_is_needed(remote->peer))
        return keep_rkey(remote, index, entry);

    struct reason text;
    struct reason *why_not = entry->gpu != REGION_ON_HOST || btl_explains_host_memory(remote->peer) ? &text : NULL;
    mcax_btl_attachment_t attachment;
    if (!entry->has_rkey)
        reason_set(why_not, "%.*s", (int)entry->rkey_size, (const char *)(entry + 1));
    if (!entry->has_rkey ||
        !btl_unpack_rkey(remote->peer, entry + 1, entry->rkey_size, entry->size, &attachment, why_not))
        return settle_range(remote, index, NULL, why_not ? why_not->text : NULL);
    remote->ranges[index].has_attachment = true; /* so that a failure from here on detaches it */
    remote->ranges[index].attachment = attachment;
    return (!attachment.gpu || keep_rkey(remote, index, entry)) && settle_range(remote, index, &attachment, NULL);
}

static void log_path(const mcax_remote_t *remote)
{
    mcax_log(remote->mcax->instance, MCAX_LOG_INFO, "attached %" PRIu64 " bytes of a peer (%s) by the path %s",
             remote->shape.size, remote->peer->name.text, remote->path_name);
    for (const struct range_kind *kind = remote->kinds; kind < remote->kinds + remote->kind_count; kind++)
        if (kind->example->gpu == REGION_ON_HOST && !kind->example->has_attachment)
            fallback_note_copy(remote->peer, kind->bytes);
}

static void finish_attach(mcax_remote_t *remote)
{
    remote->stage = ATTACH_DONE;
    remote->owner = remote->peer->id;
    remote->is_mapped = true;
    for (size_t i = 0; i < remote->kind_count; i++) {
        const struct remote_range *range = remote->kinds[i].example;
        remote->is_mapped &= range->attachment.mapped && !range->attachment.gpu && range->gpu == REGION_ON_HOST;
    }
    remote->lanes = remote->is_mapped ? traffic_open_lanes(remote->peer, remote->ranges->attachment.method) : NULL;
    remote->is_mapped = remote->lanes != NULL; /* without them it still works, but never inline */
    remote_name_paths(remote);
    log_path(remote);
    remote_set_visible(remote, true);
    dormancy_watch(remote);
    while (remote->waiting)
        op_defer(remote->waiting, remote->waiting->resume);
}

/* Operations have been checked against the key, so the ranges must add up to what that says. */
static bool is_entry_valid(const mcax_remote_t *remote, const struct range_entry *entry, size_t room)
{
    if (room < sizeof *entry || entry->rkey_size > MCAX_BTL_MAX_TICKET || range_entry_size(entry) > room ||
        remote->layout.count == remote->ranges_due || entry->gpu > REGION_ON_GPU_DIRECT_ONLY)
        return false;
    const uint64_t left = remote->shape.size - remote->layout.size;
    const bool is_last = remote->layout.count + 1 == remote->ranges_due;
    return is_last ? entry->size == left : entry->size > 0 && entry->size < left;
}

static bool accept_ranges(mcax_remote_t *remote, const char *next, const char *end)
{
    do {
        const struct range_entry *entry = (const struct range_entry *)next;
        if (!is_entry_valid(remote, entry, (size_t)(end - next)))
            return false;
        if (!accept_range(remote, entry))
            return true;
        next += range_entry_size(entry);
    } while (next < end);
    if (remote->layout.count < remote->ranges_due)
        return true;
    remote->stage = ATTACH_IMPORTING;
    if (remote->imports)
        remote_import_ranges(remote, settle_range, finish_attach);
    else
        finish_attach(remote);
    return true;
}

static bool is_range_count_valid(const mcax_remote_t *remote, uint32_t count)
{
    return remote_is_flat(remote) ? count == 1 : count > 1 && count <= smaller(remote->shape.range_count, MAX_RANGES);
}

bool attach_on_reply(struct peer *peer, const struct frame *frame)
{
    const struct attach_reply *reply = frame->body;
    if (frame->size < sizeof *reply)
        return false;
    mcax_remote_t *remote = table_find(&rma_of(peer->mcax)->remotes, reply->remote);
    if (!remote || remote->peer != peer || remote->status != MCAX_OK) { /* it was given up, so return the grant */
        control_send(peer, FRAME_DETACH, &reply->grant, sizeof reply->grant);
        return true;
    }
    if (remote->stage != ATTACH_PENDING ||
        (reply->status == MCAX_OK && !is_range_count_valid(remote, reply->range_count)))
        return false;

    if (reply->status != MCAX_OK)
        accept_refusal(remote, reply->status);
    else if (!remote->has_grant && !accept_grant(remote, reply))
        remote_fail(remote, MCAX_NO_RESOURCE, "no memory is left for the ranges of a remote");
    else
        return accept_ranges(remote, (const char *)(reply + 1), (const char *)reply + frame->size);
    return true;
}

/* ---- The request ---- */

static void set_peer(mcax_remote_t *remote, struct peer *peer)
{
    remote->stage = ATTACH_PENDING;
    remote->peer = peer;
    peer_retain(peer);
    DL_APPEND(peer_rma(peer)->remotes, remote);
}

static void send_request(const mcax_remote_t *remote)
{
    const struct attach_request request = {remote->region, remote->secret, remote->shape, remote->id};
    control_send(remote->peer, FRAME_ATTACH, &request, sizeof request);
}

/* ---- mcax_attach. Its operation owns the remote until it succeeds ---- */

struct attach_state {
    mcax_remote_t *remote, **result;
};
DEFINE_OP_STATE(attach_state, struct attach_state);

static void give_up_remote(struct op *op)
{
    op_dequeue(op);
    attach_state(op)->remote->is_detached = true;
    remote_release_unused(attach_state(op)->remote);
}

static void cancel_attach(struct op *op)
{
    give_up_remote(op);
    connect_cancel(op);
}

static void abandon_attach(struct op *op)
{
    give_up_remote(op);
    op_fail_peer_lost(op);
}

/* An attach by name owns a copy of its goal. The name may have moved on since the look-up, so it is looked up again. */
static void report_attach(struct op *op)
{
    mcax_remote_t *remote = attach_state(op)->remote;
    if (remote->stage == ATTACH_DONE) {
        *attach_state(op)->result = remote;
    } else {
        if (remote->status != MCAX_REVOKED || !op->owned || !lookup_repeat(op, op->owned))
            op_record_failure(op, remote->status, remote_error(remote, remote->status));
        give_up_remote(op);
    }
    op_finish(op);
}

static void request_and_await(struct op *op)
{
    send_request(attach_state(op)->remote);
    remote_await_attach(attach_state(op)->remote, op, report_attach);
}

static const struct op_type attach_type = {.name = "attach", .cancel = cancel_attach, .abandon = abandon_attach};

static void begin_attach(struct op *op, mcax_remote_t *remote, mcax_remote_t **result)
{
    set_peer(remote, op->peer);
    *attach_state(op) = (struct attach_state){remote, result};
    connect_await_ready(op, request_and_await);
}

static mcax_status_t attach_after_lookup(struct op *lookup, const struct lookup_goal *goal, const struct key *key)
{
    mcax_remote_t *remote = remote_create(lookup->mcax, key);
    if (!remote)
        return MCAX_NO_RESOURCE;
    struct peer *peer;
    const mcax_status_t status = connect_find_or_dial(lookup->mcax, &key->owner, &peer);
    struct lookup_goal *copy = peer && status == MCAX_OK ? malloc(sizeof *copy) : NULL;
    struct op *op = copy ? peer_adopt_op(peer, op_create_sibling(lookup, &attach_type)) : NULL;
    if (!op) {
        free(copy);
        remote_destroy(remote);
        return status == MCAX_OK ? mcax_fail(MCAX_NO_RESOURCE, "no memory is left to start an attach") : status;
    }
    *copy = *goal;
    op->owned = copy;
    begin_attach(op, remote, goal->result);
    return MCAX_OK;
}

static mcax_status_t start_attach(struct call *call, const struct key *key, mcax_remote_t **result)
{
    mcax_remote_t *remote = remote_create(call->mcax, key);
    if (!remote)
        return MCAX_NO_RESOURCE;
    struct peer *peer;
    const mcax_status_t status = connect_find_or_dial(call->mcax, &key->owner, &peer);
    struct op *op = peer && status == MCAX_OK ? peer_adopt_op(peer, call_start(call, &attach_type)) : NULL;
    if (!op) {
        remote_destroy(remote);
        return status == MCAX_OK ? MCAX_NO_RESOURCE : status;
    }
    begin_attach(op, remote, result);
    return MCAX_OK;
}

mcax_status_t mcax_attach(mcax_t *mcax, const char *key, mcax_remote_t **remote, mcax_completion_t *done)
{
    if (!mcax || !remote)
        return call_refuse(done, fail_null(mcax ? "remote" : "mcax"));
    *remote = NULL;
    if (!call_may_use(mcax, thread_self(), done))
        return call_refuse_completion(done);
    if (locator_is_meant(key))
        return lookup_call(mcax, key, true, attach_after_lookup, remote, done);
    struct key parsed;
    mcax_status_t status = key_parse(key, &parsed);
    if (status != MCAX_OK)
        return call_refuse(done, status);

    struct call call;
    call_begin(&call, mcax, progress_enter(mcax), done);
    call.is_for_link = true;
    return call_end(&call, start_attach(&call, &parsed, remote));
}

/* ---- mcax_attach_later ---- */

mcax_status_t mcax_attach_later(mcax_t *mcax, const char *key, mcax_remote_t **remote)
{
    if (!mcax || !remote)
        return fail_null(mcax ? "remote" : "mcax");
    *remote = NULL;
    if (locator_is_meant(key))
        return mcax_fail(MCAX_INVALID,
                         "mcax_attach_later needs a key, since a name does not tell the region's size and "
                         "rights; pass HOST:PORT/NAME to mcax_attach, with a completion if it must not "
                         "wait");
    struct key parsed;
    mcax_status_t status = key_parse(key, &parsed);
    if (status != MCAX_OK)
        return status;
    struct address *address = malloc(sizeof *address);
    if (!address)
        return mcax_fail_errno("cannot create a remote");
    *address = parsed.owner;

    struct thread *thread = progress_enter(mcax);
    *remote = mcax->is_closing ? NULL : remote_create(mcax, &parsed);
    if (*remote) {
        (*remote)->address = address;
    } else {
        free(address);
        status = mcax->is_closing ? fail_closing() : MCAX_NO_RESOURCE;
    }
    return progress_leave(mcax, thread, status);
}

/* An internal operation waits for the connection. It has the remote's id, since that may be detached meanwhile. */
DEFINE_OP_STATE(awaited_remote, uint64_t);

static void request_if_wanted(struct op *op)
{
    const mcax_remote_t *remote = table_find(&rma_of(op->mcax)->remotes, *awaited_remote(op));
    if (remote)
        send_request(remote);
    op_finish(op);
}

/* A dial that fails at once still gives the remote its peer. That is then lost, which fails the remote. */
static mcax_status_t start_late_attach(mcax_remote_t *remote)
{
    static const struct op_type late_attach_type = {.abandon = op_finish};
    struct peer *peer;
    const mcax_status_t status = connect_find_or_dial(remote->mcax, remote->address, &peer);
    if (!peer)
        return status;
    struct op *op = peer_adopt_op(peer, op_create(remote->mcax, &late_attach_type));
    if (!op)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to start an attach");
    set_peer(remote, peer);
    free(remote->address);
    remote->address = NULL;
    *awaited_remote(op) = remote->id;
    connect_await_ready(op, request_if_wanted);
    return MCAX_OK;
}

mcax_status_t remote_prepare_slowly(mcax_remote_t *remote)
{
    if (remote->stage == ATTACH_UNSTARTED)
        return start_late_attach(remote);
    dormancy_wake(remote);
    if (remote->status == MCAX_OK)
        return MCAX_OK;
    return mca_error_concerns(remote->peer->id, mcax_fail(remote->status, "%s", remote_error(remote, remote->status)));
}

static __attribute__((noinline)) mcax_peer_t announce_owner(mcax_remote_t *remote)
{
    mcax_t *mcax = remote->mcax;
    struct thread *thread = progress_enter(mcax);
    const mcax_status_t status = remote->peer ? MCAX_OK : start_late_attach(remote);
    if (remote->peer) {
        remote->peer->is_announced = true;
        remote->owner = remote->peer->id;
    }
    progress_leave(mcax, thread, status);
    return remote->owner;
}

mcax_peer_t mcax_remote_owner(const mcax_remote_t *remote)
{
    if (!remote)
        return MCAX_ANY_PEER;
    const mcax_peer_t owner = remote->owner;
    return likely(owner != MCAX_ANY_PEER) ? owner : announce_owner((mcax_remote_t *)remote);
}
