/* Data sockets on the side that listens: makes offers, and matches incoming connections to them. */
#include "core/peer/control.h"
#include "core/peer/data_socket.h"
#include "core/peer/handshake.h"
#include "core/peer/listen.h"
#include "core/peer/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* An offer has no deadline of its own: the side that dials has one, and reports its failure over the link. */
struct offer {
    struct data_socket *socket;
    struct socket_offer sent;
    size_t target_count; /* 0 until it has been sent */
    struct timer retry;
    struct offer *prev, *next;
};

static void add_target(struct offer *offer, struct host host, uint16_t port)
{
    for (const struct host_port *added = offer->sent.targets; added < offer->sent.targets + offer->target_count;
         added++)
        if (added->port == port && memcmp(&added->host, &host, sizeof host) == 0)
            return;
    struct host_port *target = &offer->sent.targets[offer->target_count++];
    target->host = host; /* field by field, so that the padding stays zero */
    target->port = port;
}

static void add_hosts_of(struct offer *offer, const struct tcp_port *port)
{
    for (size_t i = 0; port && i < port->chosen_count; i++)
        add_target(offer, port->hosts[i], port->number);
}

/*
 * An abstract Unix socket proves that the peer shares our loopback interface. A socket in a folder does not, since the
 * peer may be in another container, so then the link's hosts are offered too.
 */
static mcax_status_t choose_local_targets(struct offer *offer, mcax_t *mcax)
{
    const struct tcp_port *loopback;
    mcax_status_t status = listen_on_loopback(mcax, &loopback);
    if (status == MCAX_OK)
        add_target(offer, LOOPBACK_HOST, loopback->number);
    if (*mcax->address.socket_dir)
        add_hosts_of(offer, listen_link_port(mcax));
    return offer->target_count > 0 ? MCAX_OK : status;
}

/* No call of this process waits for an incoming peer, so only the log can tell of the latest mcax_fail. */
static mcax_status_t warn_of_data_port(mcax_t *mcax, mcax_status_t status)
{
    struct peers *peers = peers_of(mcax);
    if (status != MCAX_CANCELLED && !peers->has_warned_of_data_port) {
        peers->has_warned_of_data_port = true;
        mcax_log(mcax->instance, MCAX_LOG_WARNING, "peers cannot open data sockets to this process: %s",
                 mcax_last_error());
    }
    return status;
}

static mcax_status_t choose_targets(struct offer *offer)
{
    const struct peer *peer = offer->socket->peer;
    const mcax_btl_listen_t *where = peer->data_sockets->apart;
    const struct tcp_port *apart = NULL;
    mcax_status_t status = where ? listen_apart(peer->mcax, where, &apart) : MCAX_OK;
    if (status != MCAX_OK)
        return warn_of_data_port(peer->mcax, status);
    if (!peer->link->is_tcp && (!apart || apart->host_count == 0))
        return choose_local_targets(offer, peer->mcax);
    if (apart && apart->host_count == 0)
        return warn_of_data_port(
            peer->mcax, mcax_fail(MCAX_UNREACHABLE, "no interface is left for data sockets (see %s)", where->settings));

    /* The host that the peer has dialled for the link is known to work, even through NAT. */
    const struct host own_host = peer->link->is_tcp ? tcp_local_host(peer->link->socket.fd) : (struct host){0};
    if (!apart || tcp_port_has_host(apart, &own_host))
        add_target(offer, (struct host){0}, apart ? apart->number : 0);
    else
        add_hosts_of(offer, apart);
    return MCAX_OK;
}

static mcax_status_t send_offer(struct offer *offer)
{
    struct peer *peer = offer->socket->peer;
    struct socket_offer *sent = &offer->sent;
    sent->notice.index = sent->hello.index = data_socket_index(offer->socket);
    sent->hello.peer = peer->id;
    if (getentropy(sent->hello.token, sizeof sent->hello.token) < 0 ||
        getentropy(sent->welcome_token, sizeof sent->welcome_token) < 0)
        return mcax_fail_errno("cannot make the tokens for a data socket");
    mcax_status_t status = choose_targets(offer);
    if (status == MCAX_OK)
        control_send(peer, FRAME_SOCKET_OFFER, sent,
                     offsetof(struct socket_offer, targets) + offer->target_count * sizeof *sent->targets);
    return status;
}

static void send_offer_or_fail(void *arg)
{
    struct offer *offer = arg;
    if (offer->socket->peer->link && send_offer(offer) != MCAX_OK)
        data_socket_fail(offer->socket);
}

void offer_begin(struct data_socket *socket)
{
    mcax_t *mcax = socket->peer->mcax;
    struct offer *offer = socket->offer = calloc(1, sizeof *offer);
    if (!offer) {
        peer_fail_no_memory(socket->peer);
        return;
    }
    offer->socket = socket;
    offer->retry = (struct timer){.fire = send_offer_or_fail, .arg = offer};
    DL_APPEND(peers_of(mcax)->offers, offer);
    /* A btl cannot be told of a failure inside its own call, so the progress thread tries again and tells it. */
    if (send_offer(offer) != MCAX_OK)
        timer_set(progress_loop(mcax), &offer->retry, 0);
}

void offer_end(struct data_socket *socket)
{
    if (!socket->offer)
        return;
    timer_clear(progress_loop(socket->peer->mcax), &socket->offer->retry);
    DL_DELETE(peers_of(socket->peer->mcax)->offers, socket->offer);
    free(socket->offer);
    socket->offer = NULL;
}

void offer_report(const struct data_socket *socket)
{
    static const char reason[] = "the peer's connection has not arrived";
    const struct tcp_port *link_port = listen_link_port(socket->peer->mcax);
    const uint16_t port = socket->offer->sent.targets[0].port;
    char where[16];
    snprintf(where, sizeof where, "port %u", port == 0 && link_port ? link_port->number : port);
    handshake_report(socket->peer, "data socket", where, reason, sizeof reason);
}

/* The socket whose offer this hello answers, or NULL. */
static struct data_socket *find_offered(const mcax_t *mcax, const struct frame *first)
{
    const struct socket_hello *hello = first->body;
    const struct peer *peer = first->size == sizeof *hello ? peer_find_any(mcax, hello->peer) : NULL;
    if (!peer || !peer->data_sockets || hello->index >= MCAX_BTL_MAX_SOCKETS)
        return NULL;
    struct data_socket *socket = &peer->data_sockets->by_index[hello->index];
    const struct offer *offer = socket->offer;
    return offer && offer->target_count > 0 && is_same_token(hello->token, offer->sent.hello.token) ? socket : NULL;
}

void offer_on_hello(void *arg, struct link *link, struct frame *first)
{
    static const char refusal[] = "the context that listens there has not asked for this connection";
    mcax_t *mcax = arg;
    struct data_socket *socket = find_offered(mcax, first);
    if (!socket || !link->is_tcp) {
        link_send(link, &(struct frame){FRAME_REFUSAL, 0, sizeof refusal - 1, refusal, -1});
        link_destroy(link);
        return;
    }
    const struct socket_offer *sent = &socket->offer->sent;
    const struct frame welcome = {FRAME_SOCKET_WELCOME, 0, sizeof sent->welcome_token, sent->welcome_token, -1};
    if (link_send(link, &welcome) == MCAX_OK && link_is_drained(link) && link->error == 0)
        data_socket_hand_over(socket, link);
    else /* the offer stands, and the peer dials again */
        link_destroy(link);
    progress_run_deferred(mcax);
}

/*
 * Peers that wait for their data sockets could hold every descriptor between them, until connect_timeout. Failing the
 * latest offer tells that peer the cause, and its link's descriptor then lets another go on.
 */
void offers_on_exhausted(void *arg)
{
    mcax_t *mcax = arg;
    if (!peers_of(mcax)->offers)
        return;
    mcax_fail(MCAX_NO_RESOURCE, "no descriptor or memory is left to accept a data socket; raise `ulimit -n`");
    data_socket_fail(peers_of(mcax)->offers->prev->socket);
    progress_run_deferred(mcax);
}
