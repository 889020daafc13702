/* The steps of a connection's end, and mcax_disconnect. */
#include "core/peer/teardown.h"

#include "core/dispatch.h"
#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/peer/listen.h"
#include "core/peer/roll.h"
#include "core/peer/state.h"
#include "core/progress/wait.h"

#include <errno.h>

/*
 * One poll may deliver only part of what has arrived, and other peers can keep a btl busy for ever. So draining is over
 * once this many polls in a row have brought nothing from the peer. One call gives up sooner on a peer that keeps
 * sending, since it holds the lock; that many polls empty any ring of smcuda's.
 */
enum { MAX_POLLS_WITHOUT_PACKET = 64, MAX_POLLS_WITH_PACKETS = 32 };

/*
 * How long to allow for the exit of a process whose end cannot be seen: it called exec, or has another PID namespace.
 */
#define LONGEST_EXIT (2 * SECOND)

/* A peer that runs takes what the btl holds for it well within this time, and then the connection ends in order. */
#define PATIENCE_AFTER_ABORT (500 * MILLISECOND)

bool teardown_drain(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    const mcax_completion_t *awaited = completion_swap_awaited(mcax, NULL); /* or the btl would stop early */
    int fruitful = 0;
    for (int in_vain = 0; !peer->is_self && in_vain < MAX_POLLS_WITHOUT_PACKET && fruitful < MAX_POLLS_WITH_PACKETS;) {
        uint64_t before = peer->transport.packets_received;
        if (!btl_poll(peer))
            break;
        bool has_received = peer->transport.packets_received != before;
        fruitful += has_received;
        in_vain = has_received ? 0 : in_vain + 1;
    }
    completion_swap_awaited(mcax, awaited);
    progress_run_ready(mcax);
    return fruitful == MAX_POLLS_WITH_PACKETS;
}

static void schedule_again(void *peer)
{
    peer_schedule(peer);
}

/*
 * The life token of a dying process ends when its memory is unmapped. The GPU driver stops that process's copies only
 * later, when its files are closed.
 */
static bool may_still_copy_on_gpu(struct peer *peer)
{
    if (!peer->transport.has_exported_gpu)
        return false;
    if (peer->teardown.token_ended_at == 0)
        peer->teardown.token_ended_at = clock_now();
    return clock_now() - peer->teardown.token_ended_at < LONGEST_EXIT && !process_has_exited(peer->info.pid);
}

bool teardown_is_peer_quiesced(struct peer *peer)
{
    if (peer->teardown.has_received_close || peer->is_self)
        return true;
    if (peer->link)
        return false;
    struct peer_usage usage = dispatch_peer_usage(peer);
    bool can_reach_our_memory = peer->ops || usage.has_grants || usage.has_transfers;
    if (!can_reach_our_memory || (!life_token_is_held(&peer->life) && !may_still_copy_on_gpu(peer)))
        return true;
    if (peer->retry.when == 0)
        peer_retry_later(peer, schedule_again);
    return false;
}

void teardown_send_close(struct peer *peer)
{
    life_release(&peer->life);
    if (peer->link)
        control_send(peer, FRAME_CLOSE, &peer->transport.packets_sent, sizeof peer->transport.packets_sent);
}

bool teardown_close_endpoint(struct peer *peer)
{
    if (btl_close(peer))
        return true;
    if (peer->retry.when == 0)
        peer_retry_later(peer, schedule_again);
    return false;
}

/*
 * Only the peer's CLOSE confirms that it has taken our packets. No call can fail for their loss, since the sends have
 * completed. A plain hang-up or reset is not reported, since that is how a peer's exit looks.
 */
static void warn_of_unconfirmed_sends(const struct peer *peer)
{
    const struct teardown *teardown = &peer->teardown;
    if (!teardown->is_orderly || peer->transport.packets_sent == 0 || peer_has_closed(peer) ||
        peer->liveness.is_peer_closing)
        return;
    const int error = teardown->link_error;
    const char *cause = teardown->has_timed_out ? "it did not confirm the close within peer_timeout"
                        : teardown->their_reason
                            ? "it has dropped the connection. Its own error, in which \"the peer\" is this process: "
                        : error != 0 && error != ECONNRESET && error != EPIPE ? strerrordesc_np(error)
                                                                              : NULL;
    if (cause)
        mcax_log(peer->mcax->instance, MCAX_LOG_WARNING, "the last messages to a peer (%s) may not have arrived: %s%s",
                 peer_name(peer).text, cause,
                 !teardown->has_timed_out && teardown->their_reason ? teardown->their_reason : "");
}

void teardown_finish(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    warn_of_unconfirmed_sends(peer);
    dispatch_peer_gone(peer);
    btl_disconnect(peer);
    control_drop_link(peer);
    life_close(&peer->life);
    timer_clear(progress_loop(mcax), &peer->retry);
    timer_clear(progress_loop(mcax), &peer->teardown.patience);
    peers_of(mcax)->not_gone--;
    progress_wake_waiters(mcax);
    peer_release(peer);
}

void teardown_begin_all(mcax_t *mcax)
{
    listen_end(mcax);
    while (peers_of(mcax)->by_context)
        peer_disconnect(peers_of(mcax)->by_context, "the context is being closed");
}

static bool are_all_gone(void *mcax)
{
    return peers_of(mcax)->not_gone == 0;
}

mcax_status_t teardown_await_all(mcax_t *mcax, struct thread *thread, int64_t deadline)
{
    if (progress_wait(mcax, thread, &(struct wait){are_all_gone, mcax, deadline, .is_for_link = true}))
        return MCAX_OK;

    const struct table *table = &peers_of(mcax)->by_id;
    struct roll roll;
    roll_begin(&roll, mcax);
    for (size_t i = 0; i < table->used; i++) {
        struct peer *peer = table->slots[i].item;
        if (peer && peer->state != PEER_GONE)
            roll_add(&roll, peer);
    }
    mcax_fail(MCAX_TIMEOUT,
              "%s not yet confirmed the close, and may still use this process's memory; keep every "
              "buffer, and call again or exit",
              roll_subject(&roll).text);
    return mca_error_concerns(roll.first, MCAX_TIMEOUT);
}

/* ---- mcax_disconnect ---- */

static void check_held_buffers(void *arg);

static void start_patience(struct peer *peer)
{
    struct timer *timer = &peer->teardown.patience;
    if (timer->when != 0 || peer->state == PEER_GONE)
        return;
    *timer = (struct timer){.fire = check_held_buffers, .arg = peer};
    timer_set(progress_loop(peer->mcax), timer, PATIENCE_AFTER_ABORT);
}

/*
 * An orderly close waits for the peer, and so would an aborted operation whose buffer the btl still holds. So the
 * connection is cut instead, as if the network had failed. Messages that were queued behind that buffer are lost.
 */
static void check_held_buffers(void *arg)
{
    struct peer *peer = arg;
    bool is_any_held = false;
    for (const mcax_completion_t *done = progress_of(peer->mcax)->completions; done; done = done->next) {
        for (const struct op *op = done->ops; op; op = op->done_next) {
            const bool is_held = op->peer == peer && (op->pins > op->gpu_pins || op->transfer);
            is_any_held |= is_held;
            peer->teardown.is_cut_off |= is_held && op->is_aborted;
        }
    }
    if (peer->teardown.is_cut_off)
        peer_schedule(peer);
    else if (is_any_held) /* it may yet be aborted */
        start_patience(peer);
}

mcax_status_t mcax_disconnect(mcax_t *mcax, mcax_peer_t peer)
{
    if (!mcax)
        return fail_null("mcax");
    struct thread *thread = progress_enter(mcax);
    struct peer *found = peer_find_any(mcax, peer);
    if (found && peer_is_connected(found))
        peer_disconnect(found, "this process has disconnected from the peer");
    if (found && peer_is_lost(found))
        start_patience(found);
    const bool is_valid = table_has_given(&peers_of(mcax)->by_id, peer);
    return progress_leave(mcax, thread, is_valid ? MCAX_OK : peer_fail_lookup(mcax, peer));
}
