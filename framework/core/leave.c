/*
 * The end of a connection. The application loses the peer at once. What the peer could be touching stays lent until
 * the peer is quiet: it has said goodbye, or it has hung up and its life token is gone.
 */
#include "core/match.h"
#include "core/peer.h"
#include "core/region.h"
#include "core/remote.h"
#include "core/transfer.h"

/* Other peers can keep a btl busy for ever, and each poll need only deliver a fair part. */
enum { BARREN_POLLS = 64, MAX_DRAIN_POLLS = 1 << 16 };
/* For a process whose end cannot be seen: it has called exec, or is in another PID namespace. */
#define LONGEST_EXIT (2 * SECOND)

void peer_drain(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    const mcax_completion_t *awaited = mcax->awaited;
    mcax->awaited = NULL;
    for (int polls = 0, barren = 0; !peer->is_self && barren < BARREN_POLLS && polls < MAX_DRAIN_POLLS; polls++) {
        uint64_t before = peer->packets_received;
        if (!peer->btl->ops->progress(peer->btl->module))
            break;
        barren = peer->packets_received == before ? barren + 1 : 0;
    }
    mcax->awaited = awaited;
    engine_run_ready(mcax);
}

static void abandon_ops(struct peer *peer)
{
    struct op *op, *next;
    DL_FOREACH_SAFE2(peer->ops, op, next, peer_next)
        op->type->abandon(op);
}

void peer_lose(struct peer *peer, bool has_died)
{
    mcax_t *mcax = peer->mcax;
    peer->state = PEER_LEAVING;
    peer->takes_packets = false;
    mcax->recent_id = 0;
    mcax->recent_peer = NULL;
    HASH_DEL(mcax->peers_by_context, peer);

    transfers_halt(peer, NULL, MCAX_PEER_LOST);
    engine_recall_favours(peer);
    match_abandon(peer, has_died);
    abandon_ops(peer);
    remotes_abandon(peer);
    holds_abandon(peer);
    handshake_end(peer);
    peer_touch(peer);

    mcax_log(mcax->instance, MCAX_LOG_INFO, "%s", peer_reason(peer));
    if (!peer->was_ready) {
        control_drop_link(peer);
        return;
    }
    context_count(mcax, COUNT_PEERS, -1);
    context_count(mcax, COUNT_PEERS_LOST, 1);
    callbacks_owe_loss(peer);
    engine_announce(mcax);
    engine_signal(mcax);
}

static void look_again(void *peer)
{
    peer_touch(peer);
}

/* The driver ends a dying process's copies only as it closes its files, which is after the life token has gone. */
static bool may_still_copy(struct peer *peer)
{
    if (!peer->has_gpu_access)
        return false;
    if (peer->died_at == 0)
        peer->died_at = clock_now();
    return clock_now() - peer->died_at < LONGEST_EXIT && !life_has_exited(peer->info.pid);
}

static bool has_fallen_quiet(struct peer *peer)
{
    if (peer->heard_goodbye || peer->is_self)
        return true;
    if (peer->link)
        return false;
    if ((!peer->ops && !peer->holds && !peer->transfers) || (!life_goes_on(&peer->life) && !may_still_copy(peer)))
        return true;
    if (peer->retry.when == 0)
        peer_retry_later(peer, look_again);
    return false;
}

static void go(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    peer->state = PEER_GONE;
    abandon_ops(peer);
    holds_abandon(peer);
    peer_drop_endpoint(peer);
    control_drop_link(peer);
    life_close(&peer->life);
    timer_clear(&mcax->loop, &peer->retry);
    leftovers_keep(peer);
    mcax->connections--;
    engine_announce(mcax);
    peer_release(peer);
}

void leave_settle(struct peer *peer)
{
    peer->is_quiet = peer->is_quiet || has_fallen_quiet(peer);

    /* One that waits for our goodbye takes it to mean that nothing of ours is on its way, so transfers must end in
     * order. */
    if (peer->is_quiet && !peer->link && peer->transfers && !peer->is_abandoned && peer->btl->ops->abandon) {
        peer->is_abandoned = true;
        peer->btl->ops->abandon(peer->connection.endpoint);
    }
    if (peer->tasks > 0 || peer->transfers)
        return;

    /* Answers still in the outbox can complete operations of the peer's, unless it has given those up already. */
    if (!peer->said_goodbye && (!peer->ordered || !peer->link || peer->heard_goodbye)) {
        peer->said_goodbye = true;
        loans_return(peer);
        life_release(&peer->life);
        if (peer->link)
            control_send(peer, FRAME_GOODBYE, &peer->packets_sent, sizeof peer->packets_sent);
    }
    if (peer->is_quiet && peer->said_goodbye && (!peer->link || link_is_drained(peer->link)))
        go(peer);
}

void peer_disconnect(struct peer *peer, const char *reason)
{
    if (peer->state == PEER_READY)
        peer_drain(peer);
    bool has_failed = peer->failure != MCAX_OK;
    peer_fail(peer, MCAX_CANCELLED, "%s", reason);
    peer_lose(peer, has_failed);
}

mcax_status_t mcax_disconnect(mcax_t *mcax, mcax_peer_t peer)
{
    if (!mcax)
        return fail_null("mcax");
    struct thread *thread = engine_enter(mcax);
    struct peer *found = peer_find(mcax, peer);
    mcax_status_t status = MCAX_OK;
    if (found)
        peer_disconnect(found, "this process has disconnected from the peer");
    else if (!table_has_given(&mcax->peers, peer))
        status = peer_explain(mcax, peer);
    engine_leave(mcax, thread);
    return status;
}
