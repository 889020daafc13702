/* mcax_connect, and the operations that wait for a handshake. */
#include "core/peer/connect.h"

#include "core/peer/btl_glue.h"
#include "core/peer/handshake.h"
#include "core/peer/lookup.h"
#include "core/peer/state.h"

/* A context needs no handshake with itself. */
static void connect_to_self(struct peer *peer)
{
    mcax_t *mcax = peer->mcax;
    peer->info = (mcax_btl_peer_info_t){.is_local = true, .is_leader = true, .pid = mcax->pid, .name = peer->name.text};
    peer->eager_budget = mcax->config.eager_budget;
    peer_set_identity(peer, mcax->host_name, mcax->pid, mcax->rank);
    btl_connect(peer, &peers_of(mcax)->self_btl);
    peer_become_ready(peer);
}

static mcax_status_t dial_new_peer(mcax_t *mcax, const struct address *address, struct peer **result)
{
    struct peer *peer = *result = handshake_begin(mcax, address->context);
    if (!peer)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for another peer");
    peer->handshake->address = *address;
    peer_name_by_address(peer, address);
    if (peer->is_self)
        connect_to_self(peer);
    else
        dial_peer(peer);
    return peer->state == PEER_FAILED ? peer_fail_call(peer, peer->teardown.status) : MCAX_OK;
}

mcax_status_t connect_find_or_dial(mcax_t *mcax, const struct address *address, struct peer **peer)
{
    *peer = NULL;
    if (mcax->is_closing)
        return fail_closing();
    *peer = peer_find_by_context(mcax, address->context);
    if (!*peer)
        return dial_new_peer(mcax, address, peer);
    if ((*peer)->handshake) /* it may have dialled us; if that link breaks, we need its address to dial back */
        (*peer)->handshake->address = *address;
    return MCAX_OK;
}

void connect_await_ready(struct op *op, op_fn *resume)
{
    if (!op->peer->handshake) {
        op_defer(op, resume);
        return;
    }
    op->resume = resume;
    op_enqueue(&op->peer->handshake->waiting, op);
}

void connect_cancel(struct op *op)
{
    struct peer *peer = op->peer;
    op_fail_cancelled(op);
    if (peer->state == PEER_DIALING && !peer->ops && !peer->is_announced)
        peer_fail(peer, MCAX_CANCELLED, "the connect was cancelled");
}

struct connect_state {
    mcax_peer_t *result;
};
DEFINE_OP_STATE(connect_state, struct connect_state);

static void finish_connect(struct op *op)
{
    *connect_state(op)->result = op->peer->id;
    op_finish(op);
}

static const struct op_type connect_type = {.name = "connect", .cancel = connect_cancel, .abandon = op_fail_peer_lost};

static mcax_status_t connect_after_lookup(struct op *lookup, const struct lookup_goal *goal, const struct key *key)
{
    struct peer *peer;
    const mcax_status_t status = connect_find_or_dial(lookup->mcax, &key->owner, &peer);
    if (!peer || status != MCAX_OK)
        return status;
    struct op *op = peer_adopt_op(peer, op_create_sibling(lookup, &connect_type));
    if (!op)
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left to connect");
    connect_state(op)->result = goal->result;
    connect_await_ready(op, finish_connect);
    return MCAX_OK;
}

mcax_status_t mcax_connect(mcax_t *mcax, const char *address, mcax_peer_t *peer, mcax_completion_t *done)
{
    if (!mcax || !peer)
        return call_refuse(done, fail_null(mcax ? "peer" : "mcax"));
    if (!call_may_use(mcax, thread_self(), done))
        return call_refuse_completion(done);
    if (locator_is_meant(address))
        return lookup_call(mcax, address, false, connect_after_lookup, peer, done);
    struct address parsed;
    mcax_status_t status = address_parse(address, &parsed);
    if (status != MCAX_OK)
        return call_refuse(done, status);

    struct call call;
    call_begin(&call, mcax, progress_enter(mcax), done);
    call.is_for_link = true;
    struct peer *found;
    status = connect_find_or_dial(mcax, &parsed, &found);
    if (!found || status != MCAX_OK)
        return call_end(&call, status);
    struct op *op = peer_adopt_op(found, call_start(&call, &connect_type));
    if (!op)
        return call_end(&call, MCAX_NO_RESOURCE);
    connect_state(op)->result = peer;
    connect_await_ready(op, finish_connect);
    return call_end(&call, MCAX_OK);
}
