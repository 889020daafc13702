/* What a btl tells the core. Nothing here calls the btl: whatever would is left for engine_settle. */
#include "core/match.h"
#include "core/peer.h"
#include "core/region.h"
#include "core/remote.h"
#include "core/send.h"

/* Returns whether the packet made sense. */
static bool dispatch(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    switch (packet.type) {
    case PACKET_MORE:
        return fetch_on_more(peer, packet, data, size);
    case PACKET_PAYLOAD:
        return fetch_on_payload(peer, packet, data, size);
    case PACKET_FAILED:
        return fetch_on_failed(peer, packet);
    case PACKET_OFFER:
        return recv_on_offer(peer, packet, data, size);
    case PACKET_WITHDRAW:
        return recv_on_withdraw(peer, packet);
    case PACKET_PULL:
        return send_on_pull(peer, packet);
    case PACKET_RECEIVED:
        return send_on_received(peer, packet);
    case PACKET_CREDIT:
        peer->credit += packet.a;
        return true;
    case PACKET_PUT:
        return serve_put(peer, packet, data, size);
    case PACKET_PUTV:
        return serve_putv(peer, packet, data, size);
    case PACKET_GET:
        return serve_get(peer, packet, data, size);
    case PACKET_ATOMIC:
        return serve_atomic(peer, packet, data, size);
    case PACKET_GOT:
        return request_on_got(peer, packet, data, size);
    case PACKET_DONE:
        return request_on_done(peer, packet);
    default:
        return false;
    }
}

bool mcax_btl_deliver(mcax_btl_peer_t *peer, const mcax_btl_header_t *header, const void *data, size_t size)
{
    struct peer *from = peer_from_btl(peer);
    if (unlikely(!from->takes_packets) && !handshake_infer(from))
        return false;
    from->packets_received++;

    struct packet packet = packet_decode(header);
    if (unlikely(!(packet.type == PACKET_EAGER ? recv_on_eager(from, packet, data, size)
                                               : dispatch(from, packet, data, size))))
        peer_fail_protocol(from);
    const mcax_completion_t *awaited = from->mcax->awaited;
    return awaited && !awaited->ops;
}

void mcax_btl_connected(mcax_btl_peer_t *peer)
{
    handshake_judge(peer_from_btl(peer), NULL);
}

void mcax_btl_failed(mcax_btl_peer_t *peer)
{
    handshake_decline(peer_from_btl(peer));
}

bool mcax_btl_peer_lives(const mcax_btl_peer_t *peer)
{
    return life_goes_on(&peer_from_btl(peer)->life);
}

void mcax_btl_need_progress(mcax_btl_peer_t *peer)
{
    engine_need_driver(peer_from_btl(peer)->mcax);
}

void mcax_btl_defer(mcax_btl_peer_t *peer, mcax_task_t *task)
{
    engine_defer(peer_from_btl(peer), task);
}

static void tidy(void *arg)
{
    struct peer *peer = arg;
    if (peer->btl->ops->tidy && peer->btl->ops->tidy(peer->connection.endpoint))
        mcax_btl_tidy_later(arg);
}

void mcax_btl_tidy_later(mcax_btl_peer_t *peer)
{
    struct timer *timer = &peer_from_btl(peer)->tidy;
    if (timer->when != 0)
        return;
    *timer = (struct timer){.fire = tidy, .arg = peer};
    timer_set(&peer_from_btl(peer)->mcax->loop, timer, SECOND);
}
