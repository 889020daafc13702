/* Data sockets on the side that dials: tries all the targets of an offer at once, and keeps the one that is welcomed.
 */
#include "core/peer/data_socket.h"
#include "core/peer/handshake.h"
#include "core/peer/state.h"
#include "link/interfaces.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define FIRST_REDIAL_DELAY MILLISECOND
#define LONGEST_REDIAL_DELAY (100 * MILLISECOND)

struct socket_dial {
    struct data_socket *socket;
    struct socket_hello hello;
    uint64_t welcome_token[2];
    struct timer deadline, redial;
    int64_t redial_delay;
    bool was_hung_up_on; /* in this round of attempts */
    size_t attempt_count;
    struct socket_attempt {
        struct socket_dial *dial;
        struct host_port target;
        struct link *link;  /* NULL once it has failed */
        const char *result; /* a static text */
    } attempts[];
};

static void end_attempt(struct socket_attempt *attempt, const char *result)
{
    link_destroy(attempt->link);
    attempt->link = NULL;
    attempt->result = result;
}

static void give_up(const struct socket_dial *dial)
{
    char results[2 * MAX_WIRE_ERROR] = "";
    bool lacks_route = true;
    for (size_t i = 0; i < dial->attempt_count; i++)
        lacks_route &= strcmp(dial->attempts[i].result, strerrordesc_np(ENETUNREACH)) == 0;
    for (const struct socket_attempt *attempt = dial->attempts; attempt < dial->attempts + dial->attempt_count;
         attempt++)
        snprintf(results + strlen(results), sizeof results - strlen(results), "%s%s port %u: %s", *results ? ", " : "",
                 host_text(&attempt->target.host).text, attempt->target.port, attempt->result);
    mcax_fail(MCAX_UNREACHABLE, "cannot open a data socket to the peer, which is alive (%s); %s", results,
              dial->socket->peer->info.is_local
                  ? "containers that share only link_socket_dir need the btl smcuda, or a network between them"
              : lacks_route ? "add a route to that network, or change the btl_tcp_if_include of the side that listens"
                            : "a firewall must admit that port, and a load balancer must keep a client on one server");
    data_socket_fail(dial->socket);
}

/* While the peer has a handshake, that one's deadline rules, since it allows for a suspension of this process. */
static void on_deadline(void *arg)
{
    struct socket_dial *dial = arg;
    const struct peer *peer = dial->socket->peer;
    if (peer->handshake)
        timer_set(progress_loop(peer->mcax), &dial->deadline, peer->mcax->config.connect_timeout);
    else
        give_up(dial);
}

/* A listener hangs up without a word when it is overloaded. That is worth another round, which must not wait for
 * targets that may stay silent. */
static void check_attempts_left(struct socket_dial *dial)
{
    if (!dial->was_hung_up_on) {
        for (size_t i = 0; i < dial->attempt_count; i++)
            if (dial->attempts[i].link)
                return;
        give_up(dial);
        return;
    }
    timer_set(progress_loop(dial->socket->peer->mcax), &dial->redial, dial->redial_delay);
    dial->redial_delay = (int64_t)smaller(2 * dial->redial_delay, LONGEST_REDIAL_DELAY);
}

static bool is_welcome(const struct socket_dial *dial, const struct frame *frame)
{
    return frame->type == FRAME_SOCKET_WELCOME && frame->size == sizeof dial->welcome_token &&
           is_same_token(frame->body, dial->welcome_token);
}

/* The link reached the peer at this target. So if another context answers there, a load balancer chose that one. */
static bool may_be_balanced(const struct socket_attempt *attempt)
{
    const struct link *link = attempt->dial->socket->peer->link;
    return link && link->dialled.port == attempt->target.port &&
           memcmp(&link->dialled.host, &attempt->target.host, sizeof attempt->target.host) == 0;
}

/* Warns if only this side has restricted the data's interfaces. That has no effect, since the listener chooses. */
static void check_interface(const struct peer *peer, const struct link *link)
{
    struct peers *peers = peers_of(peer->mcax);
    const mcax_btl_listen_t *where = peer->data_sockets->apart;
    if (!where || !where->interfaces || peer->info.is_local || peers->has_warned_of_interface)
        return;
    const struct host own_host = tcp_local_host(link->socket.fd);
    struct host_list allowed;
    if (memcmp(&own_host, &peers->allowed_host, sizeof own_host) == 0)
        return;
    if (interfaces_choose(where->interfaces, where->settings, &allowed) == MCAX_OK) {
        for (size_t i = 0; i < allowed.count; i++)
            if (memcmp(&own_host, &allowed.hosts[i], sizeof own_host) == 0)
                peers->allowed_host = own_host;
        free(allowed.hosts);
    }
    peers->has_warned_of_interface = memcmp(&own_host, &peers->allowed_host, sizeof own_host) != 0;
    if (peers->has_warned_of_interface)
        mcax_log(peer->mcax->instance, MCAX_LOG_WARNING,
                 "the data for a peer (%s) leaves from %s, which \"%s\" does not allow; the peer chooses where it "
                 "listens, so give it the same %s",
                 peer_name(peer).text, host_text(&own_host).text, where->interfaces, where->settings);
}

static void on_attempt_readable(void *arg)
{
    struct socket_attempt *attempt = arg;
    struct socket_dial *dial = attempt->dial;
    mcax_t *mcax = dial->socket->peer->mcax;
    struct link *link = attempt->link;
    struct frame frame = {.fd = -1};
    const mcax_status_t status = link_receive(link, &frame);
    if (status == MCAX_BUSY)
        return;
    if (status == MCAX_OK && is_welcome(dial, &frame)) {
        attempt->link = NULL;
        check_interface(dial->socket->peer, link);
        data_socket_hand_over(dial->socket, link);
    } else {
        const int error = link->error;
        dial->was_hung_up_on |= status != MCAX_OK && (error == 0 || error == ECONNRESET || error == EPIPE);
        dial->was_hung_up_on |= status == MCAX_OK && frame.type == FRAME_REFUSAL && may_be_balanced(attempt);
        end_attempt(attempt, status != MCAX_OK             ? (error ? strerrordesc_np(error) : "it hung up")
                             : frame.type == FRAME_REFUSAL ? "another context listens there"
                                                           : "another program listens there");
        check_attempts_left(dial);
    }
    frame_release(&frame);
    progress_run_deferred(mcax);
}

/* Fails only if this process lacks memory or descriptors. An unreachable target just ends the attempt. */
static mcax_status_t begin_attempt(struct socket_attempt *attempt)
{
    const struct socket_dial *dial = attempt->dial;
    const struct peer *peer = dial->socket->peer;
    const bool is_multipath = peer->mcax->config.link_multipath && !peer->info.is_local;
    struct link *link = attempt->link = link_create(progress_loop(peer->mcax));
    errno = link ? tcp_dial(&attempt->target.host, attempt->target.port, is_multipath, &link->socket) : ENOMEM;
    if (!link || errno == ENOMEM || errno == ENOBUFS || errno == EMFILE || errno == ENFILE)
        return mcax_fail_errno("cannot open a data socket to the peer");
    if (errno != 0) {
        end_attempt(attempt, tcp_describe_dial_error(errno));
        return MCAX_OK;
    }
    link->is_tcp = true;
    attempt->result = "no answer";
    const struct frame hello = {FRAME_SOCKET_HELLO, 0, sizeof dial->hello, &dial->hello, -1};
    const mcax_status_t status = link_start(link, (struct watch){on_attempt_readable, attempt});
    return status == MCAX_OK ? link_send(link, &hello) : status;
}

static void dial_targets(void *arg)
{
    struct socket_dial *dial = arg;
    dial->was_hung_up_on = false;
    for (size_t i = 0; i < dial->attempt_count; i++) {
        if (!dial->attempts[i].link && begin_attempt(&dial->attempts[i]) != MCAX_OK) {
            data_socket_fail(dial->socket);
            return;
        }
    }
    check_attempts_left(dial);
}

/* Fills in what the offer leaves to the link. Returns whether the target is then complete. */
static bool complete_target(struct host_port *target, const struct link *link)
{
    if (target->host.size != 0 && target->port != 0)
        return target->host.size == sizeof(struct in_addr) || target->host.size == sizeof(struct in6_addr);
    if (target->host.size != 0 || !link->is_tcp)
        return false;
    *target = (struct host_port){link->dialled.host, target->port != 0 ? target->port : link->dialled.port};
    return true;
}

bool socket_dial_begin(struct data_socket *socket, const struct frame *offer)
{
    struct peer *peer = socket->peer;
    struct socket_offer received;
    const size_t fixed_size = offsetof(struct socket_offer, targets);
    if (offer->size <= fixed_size || offer->size > sizeof received ||
        (offer->size - fixed_size) % sizeof *received.targets != 0)
        return false;
    memcpy(&received, offer->body, offer->size);
    const size_t count = (offer->size - fixed_size) / sizeof *received.targets;
    for (size_t i = 0; i < count; i++)
        if (!complete_target(&received.targets[i], peer->link))
            return false;

    struct socket_dial *dial = socket->dial = malloc(sizeof *dial + count * sizeof *dial->attempts);
    if (!dial) {
        peer_fail_no_memory(peer);
        return true;
    }
    socket->is_requested = true;
    *dial = (struct socket_dial){socket,
                                 received.hello,
                                 {received.welcome_token[0], received.welcome_token[1]},
                                 .deadline = {.fire = on_deadline, .arg = dial},
                                 .redial = {.fire = dial_targets, .arg = dial},
                                 .redial_delay = FIRST_REDIAL_DELAY,
                                 .attempt_count = count};
    for (size_t i = 0; i < count; i++)
        dial->attempts[i] = (struct socket_attempt){dial, .target = received.targets[i]};
    timer_set(progress_loop(peer->mcax), &dial->deadline, peer->mcax->config.connect_timeout);
    dial_targets(dial);
    return true;
}

void socket_dial_end(struct data_socket *socket)
{
    struct socket_dial *dial = socket->dial;
    if (!dial)
        return;
    for (size_t i = 0; i < dial->attempt_count; i++)
        link_destroy(dial->attempts[i].link);
    timer_clear(progress_loop(socket->peer->mcax), &dial->deadline);
    timer_clear(progress_loop(socket->peer->mcax), &dial->redial);
    free(dial);
    socket->dial = NULL;
}

void socket_dial_report(const struct data_socket *socket)
{
    for (size_t i = 0; i < socket->dial->attempt_count; i++) {
        const struct socket_attempt *attempt = &socket->dial->attempts[i];
        handshake_report_host(socket->peer, &attempt->target, attempt->result, MAX_WIRE_ERROR);
    }
}
