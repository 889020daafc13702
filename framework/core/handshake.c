/*
 * From a link to a ready peer. Both sides rank the btls that they share, in the same order, and try one after another
 * until each has sent a good verdict on the same one.
 */
#include "core/handshake.h"

#include "mca/error.h"

#include <stdio.h>
#include <stdlib.h>

void handshake_report(struct peer *peer, const char *name, const char *where, const char *reason, size_t length)
{
    char *text = peer->handshake->report;
    size_t used = strlen(text);
    (void)snprintf(text + used, MAX_REPORT - used, "; %.*s, %s: %.*s", MAX_BTL_NAME, name, where,
                   (int)smaller(length, MAX_SENTENCE), reason);
}

static void time_out(void *arg)
{
    struct peer *peer = arg;
    peer_fail(peer, MCAX_UNREACHABLE,
              "the peer did not finish connecting within connect_timeout (%g s); it may be stopped or overloaded%s",
              (double)peer->mcax->config.connect_timeout / (double)SECOND, peer->handshake->report);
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
    handshake->deadline = (struct timer){.fire = time_out, .arg = peer};
    timer_set(&mcax->loop, &handshake->deadline, mcax->config.connect_timeout);
    return peer;
}

void handshake_end(struct peer *peer)
{
    struct handshake *handshake = peer->handshake;
    if (!handshake)
        return;
    while (handshake->waiting)
        op_enqueue(&peer->mcax->ready, handshake->waiting);
    greeting_end_attempts(peer);
    timer_clear(&peer->mcax->loop, &handshake->deadline);
    timer_clear(&peer->mcax->loop, &peer->retry);
    peer->retry_delay = 0;
    peer->handshake = NULL;
    free(handshake);
}

static void become_ready(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    peer->state = PEER_READY;
    peer->was_ready = true;
    peer->send = peer->btl->ops->send;
    peer->take = peer->btl->ops->take;
    peer->largest_copied = peer->connection.max_send_size;
    if (peer->btl->ops->lend && peer->connection.lend_threshold > 0)
        peer->largest_copied = smaller(peer->largest_copied, peer->connection.lend_threshold - 1);
    peer->takes_packets = true;
    handshake_end(peer);
    context_count(mcax, COUNT_PEERS, 1);
    engine_need_driver(mcax);
    mcax_log(mcax->instance, MCAX_LOG_INFO, "connected to %s through %s", peer_name(peer).text, peer->btl->name);
}

/* ---- Choosing a btl ---- */

static int by_falling_priority(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    return a->priority != b->priority ? (a->priority < b->priority ? 1 : -1) : strcmp(a->btl->name, b->btl->name);
}

static void rank_candidates(struct peer *peer, const struct hello *hello)
{
    static const char absent[] = "not selected, or unable to run";
    struct handshake *handshake = peer->handshake;
    bool is_shared[MAX_BTLS] = {false};
    for (struct btl *btl = peer->mcax->btls; btl < peer->mcax->btls + peer->mcax->btl_count; btl++) {
        size_t i = 0;
        while (i < hello->btl_count && strncmp(hello->btls[i].name, btl->name, MAX_BTL_NAME) != 0)
            i++;
        if (i == hello->btl_count) {
            handshake_report(peer, btl->name, "there", absent, sizeof absent);
            continue;
        }
        is_shared[i] = true;
        handshake->candidates[handshake->candidate_count++] =
            (struct candidate){btl, (int64_t)btl->priority + hello->btls[i].priority};
    }
    for (size_t i = 0; i < hello->btl_count; i++)
        if (!is_shared[i])
            handshake_report(peer, hello->btls[i].name, "here", absent, sizeof absent);
    qsort(handshake->candidates, handshake->candidate_count, sizeof *handshake->candidates, by_falling_priority);
}

void handshake_choose(struct peer *peer, struct frame *frame)
{
    const struct hello *hello = frame->body;
    if (frame->fd < 0 && !peer->link->is_tcp) {
        peer_fail(peer, MCAX_NO_RESOURCE, "no descriptor is left for another peer; raise `ulimit -n`");
        return;
    }
    peer->life.theirs = frame->fd;
    frame->fd = -1;
    peer->info = (mcax_btl_peer_info_t){!peer->link->is_tcp, peer->mcax->address.context < peer->context,
                                        peer->link->pid, peer->host.text, peer->own_host.text};
    peer->host = peer->own_host = (struct host_text){"127.0.0.1"};
    if (peer->link->is_tcp)
        tcp_ends(peer->link->socket.fd, &peer->own_host, &peer->host);
    peer->credit = hello->eager_budget;
    peer->state = PEER_CHOOSING;
    if (peer->link->is_tcp)
        control_start_heartbeat(peer, hello->peer_timeout);
    rank_candidates(peer, hello);
    peer_touch(peer);
}

static const char *candidate_name(const struct peer *peer)
{
    return peer->handshake->candidates[peer->btl_rank].btl->name;
}

void handshake_judge(struct peer *peer, const char *refusal)
{
    struct handshake *handshake = peer->handshake;
    if (!handshake || handshake->ours != UNKNOWN) {
        peer->is_btl_broken |= refusal != NULL;
        if (refusal)
            peer_fail(peer, MCAX_UNREACHABLE, "the transport to the peer has failed: %s", refusal);
        return;
    }
    if (!refusal && peer->connection.max_send_size < MCAX_BTL_MIN_SEND_SIZE)
        refusal = "its max_send_size is below MCAX_BTL_MIN_SEND_SIZE";
    if (refusal && !*refusal)
        refusal = "it gave no reason";

    size_t length = refusal ? strnlen(refusal, MAX_SENTENCE) : 0;
    if (refusal && handshake->theirs != BAD)
        handshake_report(peer, candidate_name(peer), "here", refusal, length);
    handshake->ours = refusal ? BAD : GOOD;
    control_send(peer, FRAME_VERDICT, refusal, length);
    peer_touch(peer);
}

void handshake_decline(struct peer *peer)
{
    if (peer->handshake && mca_error_status() == MCAX_NO_RESOURCE)
        peer->handshake->lacks_resource = true;
    handshake_judge(peer, mcax_last_error());
}

bool handshake_infer(struct peer *peer)
{
    if (peer->state != PEER_CHOOSING || peer->handshake->ours != GOOD || peer->failure != MCAX_OK)
        return false;
    become_ready(peer);
    return true;
}

static void try_candidate(struct peer *peer)
{
    struct btl *btl = peer->handshake->candidates[peer->btl_rank].btl;
    peer->handshake->has_begun = true;
    peer->connection = (mcax_btl_connection_t){0};
    mcax_status_t status = btl->ops->connect(btl->module, peer_to_btl(peer), &peer->info, &peer->connection);
    if (status == MCAX_OK || status == MCAX_BUSY) {
        peer->btl = btl;
        btl->endpoints++;
        engine_need_driver(peer->mcax);
    }
    if (status == MCAX_OK)
        handshake_judge(peer, NULL);
    else if (status != MCAX_BUSY)
        handshake_decline(peer);
}

void handshake_settle(struct peer *peer)
{
    struct handshake *handshake = peer->handshake;
    if (peer->state != PEER_CHOOSING)
        return;
    if (peer->btl_rank == handshake->candidate_count) {
        peer_fail(peer, handshake->lacks_resource ? MCAX_NO_RESOURCE : MCAX_UNREACHABLE,
                  "no transport reaches the peer (`mcax info` on each side shows what can run)%s", handshake->report);
    } else if (!handshake->has_begun) {
        try_candidate(peer);
    } else if (handshake->ours == UNKNOWN && handshake->theirs == BAD) {
        handshake_judge(peer, "the other side declined");
    } else if (handshake->ours == GOOD && handshake->theirs == GOOD) {
        become_ready(peer);
    } else if (handshake->ours != UNKNOWN && handshake->theirs != UNKNOWN) {
        peer_drop_endpoint(peer);
        handshake->has_begun = false;
        handshake->ours = handshake->theirs = UNKNOWN;
        peer->btl_rank++;
        peer_touch(peer);
    }
}

void handshake_hear(struct peer *peer, struct frame *frame)
{
    struct handshake *handshake = peer->handshake;
    if (peer->state == PEER_DIALING) {
        if (!greeting_hear(peer, frame))
            peer_fail_protocol(peer);
    } else if (peer->state == PEER_CHOOSING && frame->type == FRAME_VERDICT && frame->argument == peer->btl_rank) {
        if (frame->size > 0 && handshake->ours != BAD)
            handshake_report(peer, candidate_name(peer), "there", frame->body, frame->size);
        handshake->theirs = frame->size > 0 ? BAD : GOOD;
        peer_touch(peer);
    } else {
        peer_fail_protocol(peer);
    }
}

/* The link may have been a dial that the other side gave up, and that crossed ours. */
static void start_over(struct peer *peer)
{
    struct handshake *handshake = peer->handshake;
    peer_drop_endpoint(peer);
    life_close(&peer->life);
    peer->state = PEER_DIALING;
    peer->btl_rank = 0;
    handshake->candidate_count = 0;
    handshake->is_accepted = handshake->has_begun = false;
    handshake->ours = handshake->theirs = UNKNOWN;
    *handshake->report = '\0';
}

void handshake_hung_up(struct peer *peer)
{
    const struct handshake *handshake = peer->handshake;
    if (peer->state == PEER_CHOOSING && handshake->waiting && handshake->is_accepted && peer->failure == MCAX_OK)
        start_over(peer);
    if (peer->state == PEER_DIALING)
        peer_retry_later(peer, greeting_dial);
    else
        peer_fail(peer, MCAX_UNREACHABLE, "the peer closed or died while connecting%s", handshake->report);
}

/* ---- For connects and attaches ---- */

static void reach_self(struct peer *peer)
{
    peer->btl = &peer->mcax->self_btl;
    peer->btl->endpoints++;
    peer->info = (mcax_btl_peer_info_t){.is_local = true, .is_leader = true, .pid = peer->mcax->pid};
    peer->credit = peer->mcax->config.eager_budget;
    peer->btl->ops->connect(NULL, peer_to_btl(peer), &peer->info, &peer->connection);
    become_ready(peer);
}

mcax_status_t handshake_reach(mcax_t *mcax, const struct address *address, struct peer **peer)
{
    if (mcax->is_closing)
        return fail_closing();
    HASH_FIND(hh, mcax->peers_by_context, &address->context, sizeof address->context, *peer);
    if (*peer && (*peer)->handshake)
        (*peer)->handshake->address = *address;
    if (*peer)
        return MCAX_OK;

    *peer = handshake_begin(mcax, address->context);
    if (!*peer)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another peer");
    (*peer)->handshake->address = *address;
    if ((*peer)->is_self)
        reach_self(*peer);
    else
        greeting_dial(*peer);
    return (*peer)->failure == MCAX_OK ? MCAX_OK : mcax_fail((*peer)->failure, "%s", peer_reason(*peer));
}

void handshake_await(struct op *op, op_fn *resume)
{
    op->resume = resume;
    op_enqueue(op->peer->handshake ? &op->peer->handshake->waiting : &op->mcax->ready, op);
}

void handshake_cancel(struct op *op)
{
    struct peer *peer = op->peer;
    op_fail_cancelled(op);
    if (peer->state == PEER_DIALING && !peer->ops)
        peer_fail(peer, MCAX_CANCELLED, "the connect was cancelled");
}
