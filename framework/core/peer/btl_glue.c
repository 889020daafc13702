/* Calls into the btls, and the mcax_btl_* functions that they call back. Those on transfers are in mem/zcopy.c. */
#include "core/peer/btl_glue.h"

#include "core/dispatch.h"
#include "core/peer/data_socket.h"
#include "core/peer/handshake.h"
#include "core/peer/state.h"
#include "core/progress/arm.h"
#include "core/progress/job.h"

#include <stdlib.h>

/* ---- The context's btls ---- */

_Static_assert(MAX_BTLS + 2 <= MAX_POLLERS, "each btl is a poller, and so are the accelerator and the signals");

static bool arm_btl(struct poller *poller, mcax_btl_wake_t wake)
{
    const struct btl *btl = container_of(poller, struct btl, poller);
    int fd;
    if (btl->ops->arm(btl->module, wake, &fd) != MCAX_OK)
        return false;
    poller->fd = fd;
    return true;
}

static bool flush_btls(struct deferred *deferred)
{
    const struct peers *peers = container_of(deferred, struct peers, flush);
    mcax_t *mcax = container_of(peers, mcax_t, peers);
    if (progress_hold_back(mcax, deferred))
        return false;
    for (const struct btl *btl = peers->btls; btl < peers->btls + peers->btl_count; btl++)
        if (btl->ops->flush)
            btl->ops->flush(btl->module);
    progress_note_sent(mcax);
    return false;
}

mcax_status_t btls_open(mcax_t *mcax)
{
    struct peers *peers = peers_of(mcax);
    peers->flush.run = flush_btls;
    peers->self_btl = (struct btl){.mcax = mcax, .ops = &self_btl_ops, .name = "self"}; /* it needs no polling */
    for (const mcax_instance_t *found; (found = mca_selected(mcax->mca, "btl", peers->btl_count)) != NULL;) {
        if (peers->btl_count == MAX_BTLS)
            return mcax_fail(MCAX_NO_RESOURCE, "more than %d btls can run; choose among them with the parameter btl",
                             MAX_BTLS);
        const mcax_btl_ops_t *ops = found->ops;
        struct btl *btl = &peers->btls[peers->btl_count++];
        *btl = (struct btl){
            .poller = {.poll = ops->progress,
                       .arg = found->module,
                       .drive = ops->drive,
                       .arm = arm_btl,
                       .set_presence = {[PRESENCE_POLLING] = ops->attend, [PRESENCE_WAITING] = ops->set_waiting},
                       .is_waking_peer = ops->is_waking_peer},
            .mcax = mcax,
            .ops = ops,
            .module = found->module,
            .name = found->info.name,
            .priority = found->info.priority};
        progress_add_poller(mcax, &btl->poller);
    }
    return MCAX_OK;
}

bool btls_use_network(const mcax_t *mcax)
{
    for (size_t i = 0; i < peers_of(mcax)->btl_count; i++)
        if (peers_of(mcax)->btls[i].ops->uses_network)
            return true;
    return false;
}

void btls_segment_freed(mcax_t *mcax, const mcax_segment_t *segment)
{
    for (const struct btl *btl = peers_of(mcax)->btls; btl < peers_of(mcax)->btls + peers_of(mcax)->btl_count; btl++)
        if (btl->ops->forget)
            btl->ops->forget(btl->module, segment);
}

/* ---- A peer's endpoint ---- */

static const mcax_btl_ops_t *ops_of(const struct peer *peer)
{
    return peer->transport.btl->ops;
}

static void *endpoint_of(const struct peer *peer)
{
    return peer->transport.connection.endpoint;
}

/* A btl may open descriptors in any call of its wire-up, such as an accept in `progress`, so the guard spans it. */
static void guard_wire_up(struct transport *transport, bool is_guarded)
{
    if (is_guarded && !transport->guards_stdio)
        mcax_guard_stdio();
    else if (!is_guarded && transport->guards_stdio)
        mcax_unguard_stdio(-1);
    transport->guards_stdio = is_guarded;
}

mcax_status_t btl_connect(struct peer *peer, struct btl *btl)
{
    guard_wire_up(&peer->transport, true);
    peer->transport.connection = (mcax_btl_connection_t){0};
    mcax_status_t status = btl->ops->connect(btl->module, &peer->handle, &peer->info, &peer->transport.connection);
    if (status != MCAX_OK && status != MCAX_BUSY) {
        guard_wire_up(&peer->transport, false);
        data_sockets_close(peer);
        return status;
    }
    peer->transport.btl = btl;
    btl->endpoints++;
    btl->poller.is_active = true;
    progress_need_polling(peer->mcax);
    return status;
}

void btl_prepare_fast_path(struct peer *peer)
{
    struct transport *transport = &peer->transport;
    peer->traffic.btl = transport->btl;
    guard_wire_up(transport, false);
    transport->send = ops_of(peer)->send;
    transport->recv_inline = ops_of(peer)->take;
    transport->largest_copied = transport->connection.max_send_size;
    if (ops_of(peer)->lend && transport->connection.lend_threshold > 0)
        transport->largest_copied = smaller(transport->largest_copied, transport->connection.lend_threshold - 1);
}

bool btl_close(struct peer *peer)
{
    return !peer->transport.btl || !ops_of(peer)->close_endpoint || ops_of(peer)->close_endpoint(endpoint_of(peer));
}

static void end_afterpoll(void *arg);

static void begin_afterpoll(struct poller *poller)
{
    struct btl *btl = container_of(poller, struct btl, poller);
    poller->is_active = true;
    btl->afterpoll.fire = end_afterpoll;
    btl->afterpoll.arg = btl;
    timer_set(progress_loop(btl->mcax), &btl->afterpoll, 2 * SECOND);
    progress_need_polling(btl->mcax);
}

/* A job that is still starting the btl may open ports, and give it a descriptor that it does not have yet. */
static void end_afterpoll(void *arg)
{
    struct btl *btl = arg;
    if (btl->endpoints == 0 && (progress_of(btl->mcax)->host_jobs.unfinished > 0 ||
                                !poller_deactivate_until_event(btl->mcax, &btl->poller, begin_afterpoll)))
        begin_afterpoll(&btl->poller);
}

/*
 * A btl whose close takes polls may need some more when the peer's end follows, as UCX does to close a socket on which
 * that peer has sent. So it stays active for a while after its last endpoint. It may also keep ports open, where anyone
 * can connect and hang up. So every later event on its descriptor makes it active for that while again.
 */
static void drop_endpoint(struct btl *btl)
{
    if (--btl->endpoints > 0)
        return;
    btl->poller.is_active = false;
    if (btl->ops->close_endpoint)
        begin_afterpoll(&btl->poller);
}

void btl_disconnect(struct peer *peer)
{
    struct transport *transport = &peer->transport;
    struct btl *btl = transport->btl;
    if (!btl)
        return;
    btl->ops->disconnect(endpoint_of(peer));
    guard_wire_up(transport, false);
    data_sockets_close(peer);
    timer_clear(progress_loop(peer->mcax), &transport->trim_timer);
    free(transport->blob);
    transport->blob = NULL;
    drop_endpoint(btl);
    transport->btl = NULL;
}

bool btl_poll(struct peer *peer)
{
    return ops_of(peer)->progress(peer->transport.btl->module);
}

void btl_fail_connection(struct peer *peer, const char *error)
{
    peer->transport.has_failed = true;
    peer_fail(peer, MCAX_UNREACHABLE, "the transport to the peer (%s) has failed: %s", peer_name(peer).text, error);
}

void mcax_btl_connected(mcax_btl_peer_t *peer)
{
    if (select_btl_awaits_result(peer_of_handle(peer)))
        select_btl_on_own_result(peer_of_handle(peer), MCAX_OK, NULL);
}

/* btl.h has the btl report the status and the message through mcax_fail. From here on they travel as arguments. */
void mcax_btl_failed(mcax_btl_peer_t *peer)
{
    mcax_status_t status = mca_error_status() == MCAX_NO_RESOURCE ? MCAX_NO_RESOURCE : MCAX_UNREACHABLE;
    if (select_btl_awaits_result(peer_of_handle(peer)))
        select_btl_on_own_result(peer_of_handle(peer), status, mcax_last_error());
    else
        btl_fail_connection(peer_of_handle(peer), mcax_last_error());
}

bool mcax_btl_peer_lives(const mcax_btl_peer_t *peer)
{
    return life_token_is_held(&peer_of_handle(peer)->life);
}

void mcax_btl_need_progress(mcax_btl_peer_t *peer)
{
    progress_need_polling(peer_of_handle(peer)->mcax);
}

void mcax_btl_defer(mcax_btl_peer_t *peer, mcax_task_t *task)
{
    task_submit(peer_of_handle(peer)->mcax, peer, task);
}

mcax_status_t mcax_btl_offload(mcax_btl_peer_t *peer, mcax_job_t *job)
{
    return job_submit(peer_of_handle(peer)->mcax, job);
}

static void trim_idle(void *arg)
{
    struct peer *peer = arg;
    if (ops_of(peer)->tidy && ops_of(peer)->tidy(endpoint_of(peer)))
        mcax_btl_tidy_later(&peer->handle);
}

void mcax_btl_tidy_later(mcax_btl_peer_t *peer)
{
    struct timer *timer = &peer_of_handle(peer)->transport.trim_timer;
    if (timer->when != 0)
        return;
    *timer = (struct timer){.fire = trim_idle, .arg = peer_of_handle(peer)};
    timer_set(progress_loop(peer_of_handle(peer)->mcax), timer, SECOND);
}

/* ---- Blobs: what the two sides of a btl tell each other over the link ---- */

mcax_status_t mcax_btl_send_blob(mcax_btl_peer_t *peer, const void *data, size_t size, int fd)
{
    const struct peer *to = peer_of_handle(peer);
    if (size > MCAX_BTL_MAX_BLOB)
        return mcax_fail(MCAX_INVALID, "a blob of %zu bytes is over MCAX_BTL_MAX_BLOB; send it in parts", size);
    const struct frame frame = {FRAME_BLOB, to->btl_index, (uint16_t)size, data, fd};
    return to->link ? link_send(to->link, &frame) : MCAX_OK;
}

void btl_deliver_blob(struct peer *peer, struct frame *frame)
{
    if (ops_of(peer)->blob) {
        ops_of(peer)->blob(endpoint_of(peer), frame->body, frame->size, frame->fd);
        return;
    }
    free(peer->transport.blob);
    peer->transport.blob = (void *)frame->body;
    peer->transport.blob_size = frame->size;
    frame->body = NULL;
}

size_t mcax_btl_take_blob(mcax_btl_peer_t *peer, void *data, size_t capacity)
{
    struct transport *transport = &peer_of_handle(peer)->transport;
    size_t size = transport->blob ? transport->blob_size : 0;
    copy_bytes(data, transport->blob, smaller(size, capacity));
    free(transport->blob);
    transport->blob = NULL;
    return size;
}

void btl_take_socket(struct peer *peer, unsigned index, int fd)
{
    if (ops_of(peer)->take_socket)
        ops_of(peer)->take_socket(endpoint_of(peer), index, fd);
    progress_need_polling(peer->mcax);
}

/* ---- Packets ---- */

static void unpin_placed(struct peer *peer)
{
    struct op *op = peer->transport.placed_op;
    peer->transport.placed_op = NULL;
    op_unpin(op);
}

bool mcax_btl_deliver(mcax_btl_peer_t *peer, const mcax_btl_header_t *header, const void *data, size_t size)
{
    struct peer *from = peer_of_handle(peer);
    if (unlikely(from->transport.placed_op))
        unpin_placed(from);
    if (unlikely(!peer_can_receive(from)) && !select_btl_on_early_packet(from))
        return false;
    from->transport.packets_received++;

    const struct packet packet = packet_decode(header);
    if (unlikely(!dispatch_packet(from, &packet, data, size)))
        peer_fail_protocol(from);
    return completion_awaited_is_finished(from->mcax);
}

bool mcax_btl_note_arrival(mcax_btl_peer_t *peer)
{
    struct peer *from = peer_of_handle(peer);
    from->transport.has_arrival = true;
    return from->was_ready || select_btl_on_early_packet(from);
}

void mcax_btl_need_flush(mcax_btl_peer_t *peer)
{
    mcax_t *mcax = peer_of_handle(peer)->mcax;
    progress_schedule(mcax, &peers_of(mcax)->flush);
}

bool btl_send_zcopy(struct op *op, struct packet packet, const void *data, size_t size)
{
    struct peer *peer = op->peer;
    if (!ops_of(peer)->lend || size < peer->transport.connection.lend_threshold)
        return btl_send(peer, op->lane, packet, data, size);
    mcax_btl_header_t header = packet_encode(packet);
    op->pins++; /* first, because the send may complete during the call */
    bool is_sent = btl_count_sent(peer, ops_of(peer)->lend(endpoint_of(peer), op->lane, &header, data, size, op));
    op->pins -= !is_sent;
    return is_sent;
}

void mcax_btl_return(void *loan) /* the operation that btl_send_zcopy has pinned */
{
    op_unpin(loan);
}

void mcax_btl_return_unsent(void *loan)
{
    struct op *op = loan;
    op_record_failure(op, MCAX_PEER_LOST,
                      op->peer->state >= PEER_FAILED ? peer_reason(op->peer) : "the connection to the peer has failed");
    op_unpin(op);
}

char *btl_reserve(struct peer *peer, unsigned lane, size_t size)
{
    return ops_of(peer)->reserve ? ops_of(peer)->reserve(endpoint_of(peer), lane, size) : peers_of(peer->mcax)->scratch;
}

/* ---- Packets in pieces ---- */

mcax_status_t btl_can_gather(struct peer *peer, size_t *most)
{
    return ops_of(peer)->can_gather(endpoint_of(peer), most);
}

bool btl_gather(struct op *op, struct packet packet, const mcax_btl_pieces_t *data)
{
    struct peer *peer = op->peer;
    const mcax_btl_header_t header = packet_encode(packet);
    const bool is_loan = data->owner == op;
    op->pins += is_loan;
    const bool is_sent =
        btl_count_sent(peer, ops_of(peer)->gather(endpoint_of(peer), op->lane, &header, data, is_loan ? op : NULL));
    op->pins -= is_loan && !is_sent;
    return is_sent;
}

bool mcax_btl_place(mcax_btl_peer_t *peer, const mcax_btl_header_t *header, mcax_btl_pieces_t *data)
{
    struct peer *from = peer_of_handle(peer);
    struct placement placement = {data, .capacity = data->count};
    data->count = 0;
    if (!peer_can_receive(from) || !dispatch_place(from, packet_decode(header), &placement))
        return false;
    from->transport.placed_op = placement.op;
    if (placement.op) {
        placement.op->pins++;
        data->owner = placement.op;
    }
    return true;
}

bool mcax_btl_note_place_fault(mcax_btl_peer_t *peer, const mcax_btl_header_t *header, const mcax_btl_pieces_t *rest)
{
    if (peer_of_handle(peer)->transport.placed_op)
        return false;
    dispatch_place_fault(packet_decode(header), rest);
    return true;
}

void btl_recall(struct peer *peer, const void *owner)
{
    if (!peer->transport.btl || !ops_of(peer)->recall)
        return;
    const bool is_over = peer_is_lost(peer) && (!peer->link || peer->transport.has_failed || peer_has_closed(peer));
    ops_of(peer)->recall(endpoint_of(peer), owner, is_over);
    if (peer->transport.placed_op && (!owner || owner == peer->transport.placed_op))
        unpin_placed(peer);
}

void btl_recall_op(struct op *op)
{
    btl_recall(op->peer, op);
}

/* ---- Direct access to memory ---- */

bool btl_pack_rkey(struct peer *peer, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size, void **exposure,
                   struct reason *why_not)
{
    *rkey_size = 0;
    *exposure = NULL;
    if (!btl_may_expose(peer, memory->size, memory->gpu != NULL)) {
        const char *cause = peer->transport.connection.why_no_gpu_memory;
        reason_set(why_not, "the btl %s carries only host memory here%s%s", peer->transport.btl->name,
                   cause ? ", because " : "", cause ? cause : "");
        return false;
    }
    if (ops_of(peer)->expose(endpoint_of(peer), memory, rkey, rkey_size, exposure) != MCAX_OK) {
        reason_set(why_not, "%s", mcax_last_error());
        *rkey_size = 0;
        *exposure = NULL;
        return false;
    }
    peer->transport.has_exported_gpu |= memory->gpu != NULL;
    return true;
}

void btl_unexpose(struct peer *peer, void *exposure)
{
    if (exposure)
        ops_of(peer)->unexpose(endpoint_of(peer), exposure);
}

bool btl_unpack_rkey(struct peer *peer, const void *rkey, size_t rkey_size, size_t size,
                     mcax_btl_attachment_t *attachment, struct reason *why_not)
{
    *attachment = (mcax_btl_attachment_t){0};
    if (!ops_of(peer)->attach) {
        reason_set(why_not, "the btl %s cannot reach a peer's memory directly", peer->transport.btl->name);
        return false;
    }
    if (ops_of(peer)->attach(endpoint_of(peer), rkey, rkey_size, size, attachment) != MCAX_OK) {
        reason_set(why_not, "%s", mcax_last_error());
        return false;
    }
    return true;
}

mcax_status_t btl_import_gpu(struct peer *peer, mcax_btl_import_t *import)
{
    if (btl_has_import_gpu(peer))
        return ops_of(peer)->import_gpu(endpoint_of(peer), import);
    struct reason why_not;
    if (btl_unpack_rkey(peer, import->ticket, import->ticket_size, import->size, &import->attachment, &why_not))
        return MCAX_OK;
    return mcax_fail(MCAX_UNSUPPORTED, "%s", why_not.text);
}

void btl_cancel_import(struct peer *peer, mcax_btl_import_t *import)
{
    if (ops_of(peer)->cancel_import)
        ops_of(peer)->cancel_import(endpoint_of(peer), import);
}

void btl_detach(struct peer *peer, const mcax_btl_attachment_t *attachment)
{
    if (ops_of(peer)->detach)
        ops_of(peer)->detach(endpoint_of(peer), attachment->handle);
}

void btl_evict(struct peer *peer, uint64_t address, uint64_t size)
{
    if (peer->transport.btl && ops_of(peer)->evict)
        ops_of(peer)->evict(endpoint_of(peer), address, size);
}

static mcax_status_t note_queued(const struct peer *peer, mcax_status_t status)
{
    if (status == MCAX_BUSY && ops_of(peer)->drive)
        progress_need_drive(peer->mcax);
    return status;
}

mcax_status_t btl_transfer(struct peer *peer, const mcax_btl_attachment_t *attachment, mcax_transfer_t *transfer)
{
    return note_queued(peer, ops_of(peer)->transfer(endpoint_of(peer), attachment->handle, transfer));
}

mcax_status_t btl_transfer_ranges(struct peer *peer, const mcax_btl_attachment_t *const *attachments,
                                  mcax_transfer_t *transfer)
{
    return note_queued(peer, ops_of(peer)->transfer_ranges(endpoint_of(peer), attachments, transfer));
}

void btl_wake_peer(struct peer *peer, unsigned lane)
{
    if (peer->state != PEER_READY)
        return;
    if (peer->is_self)
        progress_wake_waiters(peer->mcax);
    else if (ops_of(peer)->wake_peer)
        ops_of(peer)->wake_peer(endpoint_of(peer));
    else /* if the btl has no room, the packets that fill it wake the peer */
        btl_send(peer, lane, (struct packet){.type = PACKET_WAKE}, NULL, 0);
}

void btl_withdraw(struct peer *peer, mcax_transfer_t *transfer)
{
    if (transfer->btl_state && ops_of(peer)->withdraw)
        ops_of(peer)->withdraw(endpoint_of(peer), transfer);
}

void btl_abort_transfers(struct peer *peer)
{
    if (ops_of(peer)->abandon)
        ops_of(peer)->abandon(endpoint_of(peer));
}

const char *btl_packet_method(const struct btl *btl)
{
    return btl->ops->packet_method ? btl->ops->packet_method : "messages";
}
