/* Sends heartbeats, and loses a peer whose link or data has stalled. */
#include "core/peer/heartbeat.h"

#include "core/dispatch.h"
#include "core/peer/control.h"
#include "core/peer/state.h"
#include "core/peer/teardown.h"

enum { HEARTBEATS_PER_TIMEOUT = 4 };

static double timeout_in_seconds(const struct peer *peer)
{
    return (double)peer->mcax->config.peer_timeout / (double)SECOND;
}

/* ---- The data ---- */

/*
 * Once the peer is lost here, packets are no longer counted. A peer that still takes ours has the deadline on them, and
 * cuts the link itself. Nobody has one if both sides are closing, or if a transfer of ours does not end.
 */
static bool awaits_data(const struct peer *peer)
{
    if (peer_is_lost(peer))
        return peer->liveness.is_peer_closing || peer_has_closed(peer) || dispatch_peer_usage(peer).has_transfers;
    return peer_can_receive(peer) && peer->transport.packets_received < peer->teardown.packets_announced;
}

static void update_headway(struct peer *peer, int64_t now)
{
    if (!awaits_data(peer) || peer->transport.has_arrival ||
        peer->transport.packets_received != peer->liveness.packets_seen)
        peer->liveness.headway_at = now;
    peer->transport.has_arrival = false;
    peer->liveness.packets_seen = peer->transport.packets_received;
}

void heartbeat_expect_packets(struct peer *peer, uint64_t packets_sent)
{
    update_headway(peer, peer->liveness.last_frame_at);
    peer->teardown.packets_announced = packets_sent;
}

bool heartbeat_on_frame(struct peer *peer, const struct frame *frame)
{
    const struct heartbeat *heartbeat = frame->body;
    if (frame->size != sizeof *heartbeat)
        return false;
    if (!peer_has_closed(peer))
        heartbeat_expect_packets(peer, heartbeat->packets_sent);
    peer->liveness.is_peer_closing = heartbeat->is_closing != 0;
    return true;
}

static bool is_data_overdue(struct peer *peer, int64_t now)
{
    update_headway(peer, now);
    return now - peer->liveness.headway_at >= peer->mcax->config.peer_timeout;
}

/* If the link has fallen silent too, its own deadline gives the better reason. */
static void check_data(struct peer *peer, int64_t now)
{
    if (!is_data_overdue(peer, now) || now - peer->liveness.last_frame_at > peer->mcax->config.peer_timeout / 2)
        return;
    if (peer_can_receive(peer))
        teardown_drain(peer);
    if (!peer->link || !is_data_overdue(peer, now))
        return;
    peer_fail(peer, MCAX_UNREACHABLE,
              "the data network has failed, although the control link works: nothing that the peer (%s) has sent "
              "through the btl %s has arrived for peer_timeout (%g s); if only large transfers fail, compare the MTUs",
              peer_name(peer).text, peer->transport.btl ? peer->transport.btl->name : "", timeout_in_seconds(peer));
    peer->teardown.has_timed_out = true;
    control_cut_link(peer);
}

/* ---- The link ---- */

static void check_link(struct peer *peer, int64_t now)
{
    if (now - peer->liveness.last_frame_at < peer->mcax->config.peer_timeout)
        return;
    if (peer_can_receive(peer))
        teardown_drain(peer);
    peer_fail(peer, MCAX_UNREACHABLE,
              "the peer (%s) has been silent for peer_timeout (%g s): its machine or the network is down, or its "
              "process is stopped",
              peer_name(peer).text, timeout_in_seconds(peer));
    peer->teardown.has_timed_out = true;
    control_cut_link(peer);
}

/* ---- The timer ---- */

static void set_timer(struct peer *peer, int64_t now)
{
    struct liveness *liveness = &peer->liveness;
    const int64_t until_timeout = peer->mcax->config.peer_timeout - (now - liveness->last_frame_at);
    const int64_t delay = liveness->interval < until_timeout ? liveness->interval : until_timeout;
    liveness->due_at = now + delay;
    timer_set(progress_loop(peer->mcax), &liveness->timer, delay);
}

/*
 * A timer that fires late shows that this process did not run, as when a scheduler suspends a whole job. The peer may
 * have been suspended with it, and resume a moment later.
 */
static void discount_absence(struct liveness *liveness, int64_t now)
{
    const int64_t absence = now - liveness->due_at;
    liveness->last_frame_at = (int64_t)smaller(liveness->last_frame_at + absence, now);
    liveness->headway_at = (int64_t)smaller(liveness->headway_at + absence, now);
}

static void on_timer(void *arg)
{
    struct peer *peer = arg;
    const int64_t now = clock_now();
    discount_absence(&peer->liveness, now);
    peer_retain(peer);
    control_receive(peer);
    if (peer->link)
        check_link(peer, now);
    if (peer->link)
        check_data(peer, now);
    if (peer->link && link_is_drained(peer->link))
        control_send(peer, FRAME_HEARTBEAT, &(struct heartbeat){peer->transport.packets_sent, peer_is_lost(peer)},
                     sizeof(struct heartbeat));
    if (peer->link)
        set_timer(peer, now);
    peer_release(peer);
}

/* The timer follows our own timeout too, since an absence is seen only from the moment at which the timer was due. */
void heartbeat_start(struct peer *peer, int64_t their_timeout)
{
    const int64_t now = clock_now(), own_timeout = peer->mcax->config.peer_timeout;
    const int64_t timeout = (int64_t)smaller(their_timeout > MILLISECOND ? their_timeout : MILLISECOND, own_timeout);
    peer->liveness = (struct liveness){.timer = {.fire = on_timer, .arg = peer},
                                       .interval = timeout / HEARTBEATS_PER_TIMEOUT,
                                       .last_frame_at = now,
                                       .headway_at = now};
    set_timer(peer, now);
}
