/* A handshake's life: its deadline, its report of failures, and which half a frame goes to. */
#include "core/peer/handshake.h"

#include "core/peer/state.h"

#include <stdio.h>
#include <stdlib.h>

static void on_connect_timeout(void *arg)
{
    struct peer *peer = arg;
    struct handshake *handshake = peer->handshake;
    const int64_t timeout = peer->mcax->config.connect_timeout;
    const int64_t lateness = handshake->due_at ? clock_now() - handshake->due_at : 0;
    handshake->due_at = 0;
    if (lateness > LONGEST_LATENESS)
        timer_set(progress_loop(peer->mcax), &handshake->deadline, (int64_t)smaller(lateness, timeout));
    else if (peer->state == PEER_SELECTING)
        select_btl_on_timeout(peer, (double)timeout / (double)SECOND);
    else
        dial_on_timeout(peer, (double)timeout / (double)SECOND);
}

struct peer *handshake_begin(mcax_t *mcax, uint64_t context)
{
    struct handshake *handshake = calloc(1, sizeof *handshake);
    struct peer *peer = handshake ? peer_create(mcax, context) : NULL;
    if (!peer) {
        free(handshake);
        return NULL;
    }
    peer->handshake = handshake;
    handshake->deadline = (struct timer){.fire = on_connect_timeout, .arg = peer};
    timer_set(progress_loop(mcax), &handshake->deadline, mcax->config.connect_timeout);
    handshake->due_at = handshake->deadline.when;
    return peer;
}

void handshake_end(struct peer *peer)
{
    struct handshake *handshake = peer->handshake;
    if (!handshake)
        return;
    while (handshake->waiting)
        op_defer(handshake->waiting, handshake->waiting->resume);
    dial_end_attempts(peer);
    timer_clear(progress_loop(peer->mcax), &handshake->deadline);
    timer_clear(progress_loop(peer->mcax), &handshake->patience);
    timer_clear(progress_loop(peer->mcax), &peer->retry);
    peer->retry_delay = 0;
    peer->handshake = NULL;
    free(handshake);
}

void handshake_report(struct peer *peer, const char *name, const char *where, const char *reason, size_t length)
{
    char *text = peer->handshake->report;
    size_t used = strlen(text);
    (void)snprintf(text + used, MAX_REPORT - used, "; %.*s, %s: %.*s", MAX_BTL_NAME, name, where,
                   (int)smaller(length, MAX_WIRE_ERROR), reason);
}

void handshake_report_host(struct peer *peer, const struct host_port *target, const char *reason, size_t length)
{
    char port[16];
    snprintf(port, sizeof port, "port %u", target->port);
    handshake_report(peer, host_text(&target->host).text, port, reason, length);
}

void handshake_on_frame(struct peer *peer, struct frame *frame)
{
    if (peer->state == PEER_SELECTING && frame->type == FRAME_BTL_RESULT && frame->argument == peer->btl_index)
        select_btl_on_their_result(peer, frame);
    else if (peer->state != PEER_DIALING || !dial_on_answer(peer, frame))
        peer_fail_protocol(peer);
}

void handshake_on_link_down(struct peer *peer)
{
    /*
     * The link may have been a dial of the peer's that crossed ours, and that the peer had already given up. If a call
     * here still waits for the peer, that is no failure: dial again.
     */
    const struct handshake *handshake = peer->handshake;
    if (peer->state == PEER_SELECTING && (handshake->waiting || peer->is_announced) && handshake->is_incoming) {
        select_btl_reset(peer);
        peer_restart_dialing(peer);
    }
    if (peer->state == PEER_DIALING) {
        free(peer->teardown.their_reason);
        peer->teardown.their_reason = NULL;
        peer_retry_later(peer, dial_peer);
    } else if (peer->teardown.their_reason) {
        peer_fail(peer, MCAX_UNREACHABLE,
                  "the peer (%s) was alive, but has given up connecting. Its own error, in which \"the peer\" is this "
                  "process: %s",
                  peer_name(peer).text, peer->teardown.their_reason);
    } else {
        peer_fail(peer, MCAX_UNREACHABLE, "the peer (%s) hung up while connecting: it may have closed or died%s",
                  peer_name(peer).text, handshake->report);
    }
}
