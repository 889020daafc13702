/* Every change of a peer's state, and the work that each state does when the peer is scheduled. */
#include "core/peer/state.h"

#include "core/dispatch.h"
#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/peer/handshake.h"
#include "core/peer/heartbeat.h"
#include "core/peer/send_queue.h"
#include "core/peer/teardown.h"
#include "mca/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Connecting ---- */

bool peer_start_selecting(struct peer *peer)
{
    if (peer->state != PEER_DIALING)
        return false;
    peer->state = PEER_SELECTING;
    peer_schedule(peer);
    return true;
}

void peer_restart_dialing(struct peer *peer)
{
    if (peer->state == PEER_SELECTING)
        peer->state = PEER_DIALING;
}

void peer_become_ready(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    peer->state = PEER_READY;
    peer->was_ready = peer->is_announced = true;
    if (peer->sendq.ordered) /* messages to a peer that was announced early */
        peer_schedule(peer);
    btl_prepare_fast_path(peer);
    if (peer->transport.connection.is_packets_only)
        life_ignore_theirs(&peer->life);
    fallback_warn(peer);
    handshake_end(peer);
    context_count(mcax, COUNT_PEERS, 1);
    progress_need_polling(mcax);
    mcax_log(mcax->instance, MCAX_LOG_INFO, "connected to %s through %s", peer_name(peer).text,
             peer->transport.btl->name);
}

/* ---- Losing the peer ---- */

void peer_on_close(struct peer *peer, uint64_t packets_sent)
{
    heartbeat_expect_packets(peer, packets_sent);
    peer->teardown.has_received_close = true;
    if (peer->state == PEER_READY)
        peer->state = PEER_DRAINING;
    peer_schedule(peer);
}

void peer_on_link_down(struct peer *peer)
{
    if (peer->state < PEER_READY)
        handshake_on_link_down(peer);
    else if (peer->state == PEER_READY)
        peer->state = PEER_DRAINING;
    peer_schedule(peer);
}

/* Every reason names the peer: one that does not gets a sentence more. */
static MCAX_PRINTF(2, 0) void set_reason(struct peer *peer, const char *format, va_list arguments)
{
    char reason[TEXT_MAX_LINE - sizeof peer->name - 32];
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    const bool is_named = strstr(reason, peer->name.text) != NULL;
    free(peer->teardown.reason);
    if (asprintf(&peer->teardown.reason, "%s%s%s", reason, is_named ? "" : ". The peer is ",
                 is_named ? "" : peer->name.text) < 0)
        peer->teardown.reason = NULL;
}

static MCAX_PRINTF(2, 3) void replace_reason(struct peer *peer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    set_reason(peer, format, arguments);
    va_end(arguments);
}

void peer_fail(struct peer *peer, mcax_status_t status, const char *format, ...)
{
    peer_schedule(peer);
    if (peer->state >= PEER_FAILED)
        return;
    peer->state = PEER_FAILED;
    peer->teardown.status = peer->was_ready ? MCAX_PEER_LOST : status;
    va_list arguments;
    va_start(arguments, format);
    set_reason(peer, format, arguments);
    va_end(arguments);
}

void peer_fail_no_memory(struct peer *peer)
{
    peer_fail(peer, MCAX_NO_RESOURCE,
              "this process had no memory left for the traffic of a peer (%s), and dropped the connection",
              peer_name(peer).text);
}

void peer_fail_protocol(struct peer *peer)
{
    peer_fail(peer, MCAX_UNREACHABLE,
              "the peer (%s) sent a packet or a frame that breaks the protocol, so the connection was dropped",
              peer_name(peer).text);
}

/* FAILED to CLOSING. `has_gaps`: packets that the peer had sent may never have arrived. */
static void lose_peer(struct peer *peer, bool has_gaps)
{
    mcax_t *mcax = peer->mcax;
    peer->state = PEER_CLOSING;
    peer_unlist(peer);
    tasks_abort(mcax, &peer->handle);
    dispatch_peer_lost(peer, has_gaps);
    handshake_end(peer);
    peer_schedule(peer);

    mcax_log(mcax->instance, MCAX_LOG_INFO, "%s", peer_reason(peer));
    if (peer->was_ready) {
        context_count(mcax, COUNT_PEERS, -1);
        context_count(mcax, COUNT_PEERS_LOST, 1);
    } else {
        control_drop_link(peer);
    }
    if (peer->is_announced) {
        progress_wake_waiters(mcax);
        progress_signal_eventfd(mcax);
    }
}

void peer_disconnect(struct peer *peer, const char *reason)
{
    if (peer->was_ready)
        teardown_drain(peer);
    bool had_failed = peer->state == PEER_FAILED;
    peer->teardown.is_orderly = peer->was_ready && !had_failed;
    peer_fail(peer, peer->mcax->is_closing ? MCAX_CANCELLED : MCAX_PEER_LOST, "%s", reason);
    lose_peer(peer, had_failed);
}

/* A CLOSE travels on the link, and so can overtake the last packets. It says how many to wait for. */
static bool has_all_packets(const struct peer *peer)
{
    return peer_has_closed(peer) && peer->transport.packets_received >= peer->teardown.packets_announced;
}

/* To CLOSING, because the peer has ended the connection. Only the end of a Unix socket proves a death. */
static void lose_departed_peer(struct peer *peer)
{
    const struct teardown *teardown = &peer->teardown;
    peer->teardown.status = MCAX_PEER_LOST;
    if (teardown->their_reason)
        replace_reason(peer,
                       "the peer (%s) was alive, but has dropped the connection. Its own error, in which \"the peer\" "
                       "is this process: %s",
                       peer_name(peer).text, teardown->their_reason);
    else if (peer_has_closed(peer))
        replace_reason(peer, "the peer (%s) has closed or disconnected", peer_name(peer).text);
    else if (peer->info.is_local)
        replace_reason(peer, "the peer's process (%s) has died, or exited without mcax_close", peer_name(peer).text);
    else
        replace_reason(peer,
                       "the connection to the peer (%s) has ended (%s): its process may have died or exited without "
                       "mcax_close, or the network may have cut the connection",
                       peer_name(peer).text,
                       teardown->link_error ? strerrordesc_np(teardown->link_error) : "closed by the other end");
    lose_peer(peer, !has_all_packets(peer));
}

static bool advance_draining(struct peer *peer)
{
    bool may_have_more = teardown_drain(peer);
    if (peer->state != PEER_DRAINING) /* it has failed meanwhile, and is scheduled again */
        return true;
    if (!has_all_packets(peer) && (peer->link || may_have_more)) {
        peer_block(peer);
        progress_need_polling(peer->mcax);
        return may_have_more;
    }
    lose_departed_peer(peer);
    return true;
}

/* A btl's connection also breaks when the peer ends it or dies, and the btl may see that first. The link knows more. */
static void advance_failed(struct peer *peer)
{
    const bool is_btl_failure = peer->was_ready && peer->transport.has_failed && !peer->teardown.has_sent_reason;
    if (is_btl_failure)
        control_receive_last_words(peer);
    if (is_btl_failure && (peer->teardown.their_reason || has_all_packets(peer) || !peer->link)) {
        lose_departed_peer(peer);
        return;
    }
    control_send_reason(peer);
    lose_peer(peer, true);
}

/* From CLOSING to GONE, as far as is safe now. teardown.h explains the conditions. */
static void advance_teardown(struct peer *peer)
{
    bool is_quiesced = teardown_is_peer_quiesced(peer);

    /*
     * Abort transfers only if the link is down. A live peer may reuse its memory once it receives our CLOSE, so they
     * must finish in order first.
     */
    if (peer->state == PEER_CLOSING && is_quiesced && !peer->link && dispatch_peer_usage(peer).has_transfers) {
        peer->state = PEER_ABORTING;
        btl_abort_transfers(peer);
    }
    if (peer->handle.tasks > 0 || dispatch_peer_usage(peer).has_transfers)
        return;
    if (!peer->teardown.has_evicted)
        btl_evict(peer, 0, UINT64_MAX);
    peer->teardown.has_evicted = true;
    if (peer->transport.ordered_jobs > 0)
        return;

    bool has_replies_to_send = peer->sendq.ordered && peer_can_send(peer);
    if (peer->state < PEER_CLOSE_SENT && !has_replies_to_send) {
        peer->state = PEER_CLOSE_SENT;
        teardown_send_close(peer);
    }
    const bool may_close = (is_quiesced || peer->teardown.is_cut_off) && (!peer->link || link_is_drained(peer->link));
    if (peer->state == PEER_CLOSE_SENT && may_close && teardown_close_endpoint(peer) && is_quiesced) {
        peer->state = PEER_GONE;
        teardown_finish(peer);
    }
}

bool peer_advance(struct deferred *deferred)
{
    struct peer *peer = container_of(deferred, struct peer, handle.deferred);
    switch (peer->state) {
    case PEER_DIALING: /* frames and timers drive this state */
        return true;
    case PEER_SELECTING:
        select_btl_advance(peer);
        return true;
    case PEER_READY:
        return sendq_flush(peer);
    case PEER_DRAINING:
        return advance_draining(peer);
    case PEER_FAILED:
        advance_failed(peer);
        return true;
    case PEER_CLOSING:
    case PEER_ABORTING:
    case PEER_CLOSE_SENT: {
        /* After a CLOSE, the peer would wait for packets that will never come. */
        if (peer->transport.has_failed || peer->teardown.is_cut_off)
            control_cut_link(peer);
        bool has_sent = peer_can_send(peer) && sendq_flush(peer);
        advance_teardown(peer);
        return has_sent;
    }
    case PEER_GONE:
        break;
    }
    return false;
}
