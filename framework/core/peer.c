#include "core/peer.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define FIRST_RETRY_DELAY (500 * MICROSECOND)
#define LONGEST_RETRY_DELAY (50 * MILLISECOND)

struct peer *peer_create(mcax_t *mcax, uint64_t context)
{
    struct peer *peer = malloc(sizeof *peer);
    if (!peer)
        return NULL;
    *peer = (struct peer){.mcax = mcax, .context = context, .references = 1, .life.theirs = -1};
    peer->is_self = context == mcax->address.context;
    peer->id = table_add(&mcax->peers, peer);
    if (peer->id == 0)
        goto free_peer;
    HASH_ADD(hh, mcax->peers_by_context, context, sizeof context, peer);
    if (!HASH_WAS_ADDED(peer))
        goto remove_id;
    mcax->connections++;
    return peer;

remove_id:
    table_remove(&mcax->peers, peer->id);
free_peer:
    free(peer);
    return NULL;
}

static void move_to(struct peer *peer, struct peer **list)
{
    if (peer->list == list)
        return;
    if (peer->list)
        DL_DELETE(*peer->list, peer);
    peer->list = list;
    if (list)
        DL_APPEND(*list, peer);
}

void peer_destroy(void *item)
{
    struct peer *peer = item;
    move_to(peer, NULL);
    table_remove(&peer->mcax->peers, peer->id);
    free(peer->reason);
    free(peer);
}

void peer_release(struct peer *peer)
{
    if (--peer->references == 0)
        peer_destroy(peer);
}

const char *peer_reason(const struct peer *peer)
{
    return peer->reason ? peer->reason : "the connection to the peer is lost";
}

struct peer_name peer_name(const struct peer *peer)
{
    struct peer_name name;
    if (peer->info.pid != 0)
        snprintf(name.text, sizeof name.text, "pid %d", peer->info.pid);
    else
        snprintf(name.text, sizeof name.text, "peer %" PRIu64 " at %s", peer->id,
                 peer->info.is_local ? "this machine" : peer->host.text);
    return name;
}

mcax_status_t peer_explain(const mcax_t *mcax, mcax_peer_t id)
{
    const struct peer *peer = table_find(&mcax->peers, id);
    if (peer && peer->was_ready)
        return mcax_fail(MCAX_PEER_LOST, "%s", peer_reason(peer));
    if (!peer && table_has_given(&mcax->peers, id))
        return mcax_fail(MCAX_PEER_LOST, "the peer has closed, disconnected or died; connect again for a new id");
    return mcax_fail(MCAX_INVALID,
                     "%" PRIu64 " is not a peer of this context; use an id from mcax_connect or a message", id);
}

void peer_touch(struct peer *peer)
{
    move_to(peer, &peer->mcax->unsettled);
}

void peer_stall(struct peer *peer)
{
    if (!peer->list)
        move_to(peer, &peer->mcax->stalled);
    engine_need_driver(peer->mcax);
}

void peer_fail(struct peer *peer, mcax_status_t status, const char *format, ...)
{
    peer->takes_packets = false;
    peer_touch(peer);
    if (peer->failure != MCAX_OK)
        return;
    peer->failure = status;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&peer->reason, format, arguments) < 0)
        peer->reason = NULL;
    va_end(arguments);
}

void peer_fail_memory(struct peer *peer)
{
    peer_fail(peer, MCAX_NO_RESOURCE,
              "this process had no memory left for a peer's traffic, and dropped the connection");
}

void peer_fail_protocol(struct peer *peer)
{
    peer_fail(peer, MCAX_UNREACHABLE, "the peer's traffic made no sense, so the connection was dropped");
}

static bool settle_ready(struct peer *peer)
{
    if (likely(!peer->heard_goodbye && (peer->link || peer->is_self)))
        return outbox_flush(peer);

    peer_drain(peer);
    bool has_all = peer->heard_goodbye && peer->packets_received >= peer->packets_promised;
    if (!has_all && peer->link && peer->failure == MCAX_OK) { /* the goodbye has overtaken the last packets */
        peer_stall(peer);
        return false;
    }
    if (peer->heard_goodbye)
        peer_fail(peer, MCAX_PEER_LOST, "the peer has closed or disconnected");
    else
        peer_fail(peer, MCAX_PEER_LOST, "the peer's process (%s) has died, or exited without mcax_close",
                  peer_name(peer).text);
    peer_lose(peer, !has_all);
    return true;
}

bool peer_settle(struct peer *peer)
{
    move_to(peer, NULL);
    if (likely(peer->state == PEER_READY && peer->failure == MCAX_OK))
        return settle_ready(peer);
    if (peer->state == PEER_LEAVING) {
        if (peer->is_btl_broken) /* the other side would wait for packets that will never come */
            control_drop_link(peer);
        bool has_sent = peer->link && !peer->heard_goodbye && outbox_flush(peer);
        leave_settle(peer);
        return has_sent;
    }
    if (peer->state == PEER_GONE)
        return false;
    if (peer->failure != MCAX_OK)
        peer_lose(peer, true);
    else
        handshake_settle(peer);
    return true;
}

void peer_retry_later(struct peer *peer, loop_fn *fire)
{
    int64_t delay = peer->retry_delay ? 2 * peer->retry_delay : FIRST_RETRY_DELAY;
    peer->retry_delay = delay < LONGEST_RETRY_DELAY ? delay : LONGEST_RETRY_DELAY;
    peer->retry.fire = fire;
    peer->retry.arg = peer;
    timer_set(&peer->mcax->loop, &peer->retry, peer->retry_delay);
}

void peer_drop_endpoint(struct peer *peer)
{
    struct btl *btl = peer->btl;
    if (!btl)
        return;
    btl->ops->disconnect(peer->connection.endpoint);
    timer_clear(&peer->mcax->loop, &peer->tidy);
    free(peer->blob);
    peer->blob = NULL;
    btl->endpoints--;
    peer->btl = NULL;
}

const char *mcax_peer_transport(mcax_t *mcax, mcax_peer_t peer)
{
    if (!mcax)
        return NULL;
    struct thread *thread = engine_enter(mcax);
    const struct peer *found = peer_find(mcax, peer);
    const char *name = found ? found->btl->name : NULL;
    engine_leave(mcax, thread);
    return name;
}

/* ---- mcax_connect ---- */

static void connected(struct op *op)
{
    *op->connect = op->peer->id;
    op_succeed(op);
}

static const struct op_type connect_type = {.cancel = handshake_cancel, .abandon = op_fail_lost};

mcax_status_t mcax_connect(mcax_t *mcax, const char *address, mcax_peer_t *peer, mcax_completion_t *done)
{
    if (!mcax || !peer)
        return call_refuse(done, fail_null(mcax ? "peer" : "mcax"));
    if (!call_may_use(mcax, thread_self(), done))
        return call_refuse_completion(done);
    struct address parsed;
    mcax_status_t status = address_parse(address, &parsed);
    if (status != MCAX_OK)
        return call_refuse(done, status);

    struct call call;
    call_begin(&call, mcax, engine_enter(mcax), done);
    call.is_for_link = true;
    struct peer *found;
    status = handshake_reach(mcax, &parsed, &found);
    if (status != MCAX_OK)
        return call_end(&call, status);
    struct op *op = call_start(&call, &connect_type, found);
    if (!op)
        return call_end(&call, MCAX_NO_RESOURCE);
    op->connect = peer;
    handshake_await(op, connected);
    return call_end(&call, MCAX_OK);
}
