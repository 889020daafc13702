/*
 * From an address to a link. The side that dials sends a hello, which proves that it knows the listener's secret, and
 * the listener answers with a welcome. The Unix socket is tried first. If nobody is there, every host in the address is
 * dialled at once, because any of them may be unreachable from here, or lead to some other program.
 */
#include "core/peer/control.h"
#include "core/peer/handshake.h"
#include "core/peer/hello.h"
#include "core/peer/state.h"
#include "link/socket.h"
#include "link/tcp.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

/* `listener` is the address of whichever side listens. Over a Unix socket the frame also carries our life token. */
static mcax_status_t send_hello(struct peer *peer, struct link *link, enum frame_type type,
                                const struct address *listener)
{
    union hello_buffer hello;
    const size_t size = hello_write(&hello, peer, listener);
    struct frame frame = {.type = type, .size = (uint16_t)size, .body = &hello, .fd = -1};
    if (link->is_tcp)
        return link_send(link, &frame);
    mcax_status_t status = life_token_create(&peer->life, &frame.fd);
    if (status != MCAX_OK)
        return status;
    status = link_send(link, &frame);
    close(frame.fd);
    return status;
}

static bool is_welcome(const struct peer *peer, const struct frame *frame)
{
    return frame->type == FRAME_WELCOME && hello_is_valid(peer->mcax, frame, &peer->handshake->address);
}

bool dial_on_answer(struct peer *peer, struct frame *frame)
{
    if (frame->type == FRAME_REFUSAL && frame->size > 0)
        peer_fail(peer, MCAX_UNREACHABLE, "the peer refused to connect: %.*s",
                  (int)smaller(frame->size, MAX_WIRE_ERROR), (const char *)frame->body);
    else if (is_welcome(peer, frame))
        select_btl_begin(peer, frame);
    else
        return false;
    return true;
}

/* ---- Dialling ---- */

void dial_end_attempts(struct peer *peer)
{
    resolver_cancel(&peer->handshake->resolving);
    for (struct tcp_attempt *attempt = peer->handshake->attempts; attempt < peer->handshake->attempts + MAX_HOSTS;
         attempt++) {
        link_destroy(attempt->link);
        attempt->link = NULL;
    }
}

static void give_up_attempt(struct tcp_attempt *attempt, const char *reason, size_t length)
{
    handshake_report_host(attempt->peer, &attempt->target, reason, length);
    struct handshake *handshake = attempt->peer->handshake;
    if (handshake->first_report_length == 0)
        handshake->first_report_length = strlen(handshake->report);
    link_destroy(attempt->link);
    attempt->link = NULL;
}

static bool has_only_loopback(const struct address *address)
{
    for (const struct host *host = address->hosts; host < address->hosts + address->host_count; host++)
        if (memcmp(host, &LOOPBACK_HOST, sizeof *host) != 0 && memcmp(host, &LOOPBACK_HOST_V6, sizeof *host) != 0)
            return false;
    return address->host_count > 0;
}

static const char *advice_on_hosts(const struct address *address)
{
    return address->host_count == MAX_HOSTS
               ? ". The address is full, so it may lack the right one; see the peer's link_interfaces"
           : address->is_redirected || has_only_loopback(address)
               ? ""
               : ". Behind NAT, the peer's link_advertise must give the forwarded host and port";
}

void dial_on_timeout(struct peer *peer, double seconds)
{
    struct handshake *handshake = peer->handshake;
    bool is_any_silent = false, is_any_connected = false;
    for (const struct tcp_attempt *attempt = handshake->attempts; attempt < handshake->attempts + MAX_HOSTS;
         attempt++) {
        if (!attempt->link)
            continue;
        const bool is_connected = link_is_drained(attempt->link); /* the hello has been written */
        is_any_silent |= !is_connected;
        is_any_connected |= is_connected;
        handshake_report_host(peer, &attempt->target, is_connected ? "connected, but not welcomed" : "no answer",
                              MAX_WIRE_ERROR);
    }
    if (handshake->resolving.query)
        peer_fail(peer, MCAX_UNREACHABLE,
                  "the name %s, which the peer gives as its link_advertise, was not resolved within connect_timeout "
                  "(%g s)",
                  handshake->address.host_name, seconds);
    else if (is_any_silent && !is_any_connected)
        peer_fail(peer, MCAX_UNREACHABLE,
                  "the peer did not answer within connect_timeout (%g s): a firewall may drop its port, or its machine "
                  "or the network may be down%s%s",
                  seconds, handshake->report, advice_on_hosts(&handshake->address));
    else
        peer_fail(peer, MCAX_UNREACHABLE,
                  "the peer did not finish connecting within connect_timeout (%g s); it may be stopped or overloaded%s",
                  seconds, handshake->report);
}

static void begin_round(void *arg);

/*
 * A listener hangs up without a word when two dials cross, or when it is overloaded. That is worth another round, which
 * must not wait for hosts that may stay silent.
 */
static void check_attempts_left(struct peer *peer)
{
    const struct handshake *handshake = peer->handshake;
    bool is_any_left = false, are_all_refused = true;
    for (size_t i = 0; i < handshake->attempt_count; i++) {
        is_any_left |= handshake->attempts[i].link != NULL;
        are_all_refused &= handshake->attempts[i].was_refused;
    }
    if (handshake->was_hung_up_on)
        peer_retry_later(peer, is_any_left ? begin_round : dial_peer);
    else if (is_any_left)
        return;
    else if (handshake->unix_error == EPERM || handshake->unix_error == EACCES)
        peer_fail(peer, MCAX_UNREACHABLE, "%s. The peer cannot be reached by TCP either%s",
                  socket_explain_denial(&handshake->address, peer->mcax->address.socket_dir).text, handshake->report);
    else if (are_all_refused)
        peer_fail(peer, MCAX_UNREACHABLE, "the connection was refused%.*s", (int)handshake->first_report_length,
                  handshake->report);
    else
        peer_fail(
            peer, MCAX_UNREACHABLE,
            "cannot connect to any host in the peer's address: its context may have closed or died, or a firewall "
            "may block the port%s%s",
            handshake->report, advice_on_hosts(&handshake->address));
}

static void adopt_attempt(struct tcp_attempt *attempt, struct frame *welcome)
{
    struct peer *peer = attempt->peer;
    peer->link = attempt->link;
    peer->link->on_event = (struct watch){control_receive, peer};
    attempt->link = NULL;
    dial_end_attempts(peer);
    timer_clear(progress_loop(peer->mcax), &peer->retry);
    *peer->handshake->report = '\0';
    select_btl_begin(peer, welcome);
}

static void on_attempt_readable(void *arg)
{
    struct tcp_attempt *attempt = arg;
    struct peer *peer = attempt->peer;
    struct frame frame = {.fd = -1};
    mcax_status_t status = link_receive(attempt->link, &frame);
    if (status == MCAX_BUSY)
        return;
    int error = attempt->link->error;
    if (status == MCAX_OK && is_welcome(peer, &frame)) {
        adopt_attempt(attempt, &frame);
    } else {
        const char *reason = status == MCAX_OK ? "another program listens there"
                             : error           ? strerrordesc_np(error)
                                               : "it hung up";
        bool is_refusal = status == MCAX_OK && frame.type == FRAME_REFUSAL && frame.size > 0;
        peer->handshake->was_hung_up_on |= status != MCAX_OK && (error == 0 || error == ECONNRESET || error == EPIPE);
        peer->handshake->was_hung_up_on |= is_refusal && peer->handshake->address.is_redirected;
        attempt->was_refused = is_refusal;
        give_up_attempt(attempt, is_refusal ? frame.body : reason, is_refusal ? frame.size : strlen(reason));
        check_attempts_left(peer);
    }
    frame_release(&frame);
    progress_run_deferred(peer->mcax);
}

/* Fails only if this process lacks memory or descriptors. An unreachable host just ends the attempt. */
static mcax_status_t begin_attempt(struct tcp_attempt *attempt)
{
    struct peer *peer = attempt->peer;
    const struct address *address = &peer->handshake->address;
    attempt->link = link_create(progress_loop(peer->mcax));
    errno = attempt->link ? tcp_dial(&attempt->target.host, attempt->target.port, peer->mcax->config.link_multipath,
                                     &attempt->link->socket)
                          : ENOMEM;
    if (!attempt->link || errno == ENOMEM || errno == ENOBUFS || errno == EMFILE || errno == ENFILE)
        return mcax_fail_errno("cannot connect to the peer");
    if (errno != 0) {
        give_up_attempt(attempt, tcp_describe_dial_error(errno), MAX_WIRE_ERROR);
        return MCAX_OK;
    }
    attempt->link->is_tcp = true;
    attempt->link->dialled = attempt->target;
    mcax_status_t status = link_start(attempt->link, (struct watch){on_attempt_readable, attempt});
    return status == MCAX_OK ? send_hello(peer, attempt->link, FRAME_HELLO, address) : status;
}

/* Dials each host that has no attempt under way. */
static void begin_round(void *arg)
{
    struct peer *peer = arg;
    struct handshake *handshake = peer->handshake;
    handshake->was_hung_up_on = false;
    handshake->first_report_length = 0;
    *handshake->report = '\0';
    for (size_t i = 0; i < handshake->attempt_count; i++) {
        struct tcp_attempt *attempt = &handshake->attempts[i];
        attempt->was_refused = false;
        mcax_status_t status = attempt->link ? MCAX_OK : begin_attempt(attempt);
        if (status != MCAX_OK) {
            peer_fail(peer, status, "%s", mcax_last_error());
            return;
        }
    }
    check_attempts_left(peer);
}

static void dial_hosts(struct peer *peer, const struct host *hosts, size_t count)
{
    struct handshake *handshake = peer->handshake;
    handshake->attempt_count = count;
    for (size_t i = 0; i < count; i++)
        handshake->attempts[i] = (struct tcp_attempt){peer, .target = {hosts[i], handshake->address.port}};
    begin_round(peer);
}

static void on_resolved(void *arg, const struct resolution *resolution)
{
    struct peer *peer = arg;
    if (resolution->status == MCAX_OK)
        dial_hosts(peer, resolution->hosts, resolution->host_count);
    else
        peer_fail(peer, resolution->status, "cannot resolve %s, which the peer gives as its link_advertise: %s",
                  peer->handshake->address.host_name, resolution->error);
}

static void dial_over_tcp(struct peer *peer)
{
    struct handshake *handshake = peer->handshake;
    if (handshake->address.host_count > 0) {
        dial_hosts(peer, handshake->address.hosts, handshake->address.host_count);
        return;
    }
    handshake->resolving = (struct resolver_request){on_resolved, .arg = peer};
    mcax_status_t status = resolver_start(&peers_of(peer->mcax)->resolver, progress_loop(peer->mcax),
                                          handshake->address.host_name, &handshake->resolving);
    if (status != MCAX_OK)
        peer_fail(peer, status, "%s", mcax_last_error());
}

void dial_peer(void *arg)
{
    struct peer *peer = arg;
    mcax_t *mcax = peer->mcax;
    const struct address *address = &peer->handshake->address;
    peer->link = link_create(progress_loop(mcax));
    int error =
        peer->link ? socket_dial(address, mcax->address.socket_dir, &peer->link->socket, &peer->link->pid) : ENOMEM;
    if (error == EAGAIN || error == EINTR) {
        control_drop_link(peer);
        peer_retry_later(peer, dial_peer);
    } else if ((error == ECONNREFUSED || error == ENOENT || error == EPERM || error == EACCES) &&
               (address->host_count > 0 || *address->host_name)) {
        control_drop_link(peer);
        peer->handshake->unix_error = error;
        dial_over_tcp(peer);
    } else if (error == ECONNREFUSED || error == ENOENT) {
        peer_fail(peer, MCAX_UNREACHABLE,
                  "nobody listens at that address: its context has closed or died, or is on another machine and has no "
                  "btl that uses the network; containers that share only a volume need link_socket_dir");
    } else if (error == EPERM || error == EACCES) {
        peer_fail(peer, MCAX_UNREACHABLE, "%s", socket_explain_denial(address, mcax->address.socket_dir).text);
    } else {
        errno = error;
        mcax_status_t status = error != 0 ? mcax_fail_errno("cannot connect to the peer")
                                          : link_start(peer->link, (struct watch){control_receive, peer});
        if (error == 0 && status == MCAX_OK)
            status = send_hello(peer, peer->link, FRAME_HELLO, address);
        if (status != MCAX_OK)
            peer_fail(peer, status, "%s", mcax_last_error());
    }
}

/* ---- Answering ---- */

static void refuse_incoming(struct link *link, const char *error)
{
    link_send(link, &(struct frame){FRAME_REFUSAL, 0, (uint16_t)strnlen(error, MAX_WIRE_ERROR), error, -1});
    link_destroy(link);
}

/* A peer of another wire version learns why it is refused. One with a wrong id or secret learns nothing about ours. */
static void refuse_bad_hello(struct link *link, const struct frame *first)
{
    uint32_t version = WIRE_VERSION;
    if (first->type == FRAME_HELLO && first->size >= sizeof version)
        memcpy(&version, first->body, sizeof version);
    char error[MAX_WIRE_ERROR] =
        "another context now listens there; the one that made this address has closed, exited or restarted";
    if (version != WIRE_VERSION)
        (void)snprintf(error, sizeof error,
                       "it has wire version %d, and the caller has wire version %u; install the same release of mcax "
                       "on both sides",
                       WIRE_VERSION, version);
    refuse_incoming(link, error);
}

void dial_on_incoming(void *arg, struct link *link, struct frame *first)
{
    mcax_t *mcax = arg;
    if (first->type != FRAME_HELLO || !hello_is_valid(mcax, first, &mcax->address)) {
        refuse_bad_hello(link, first);
        return;
    }
    if (first->fd < 0 && !link->is_tcp) {
        refuse_incoming(link, "it has no descriptor left; raise its `ulimit -n`");
        return;
    }

    /*
     * When two contexts dial each other at once, the dial of the one with the lower id survives. We hang up on the
     * other instead of refusing it, because it may also be a new dial that follows a CLOSE which we have not read yet.
     * After a hang-up the other side dials again if it still needs to.
     */
    uint64_t context = ((const struct hello *)first->body)->from;
    struct peer *peer = peer_find_by_context(mcax, context);
    if (peer && (peer->state != PEER_DIALING || mcax->address.context < context)) {
        link_destroy(link);
        return;
    }
    if (!peer)
        peer = handshake_begin(mcax, context);
    if (!peer) {
        refuse_incoming(link, "it has no memory left");
        return;
    }

    control_drop_link(peer);
    dial_end_attempts(peer);
    timer_clear(progress_loop(mcax), &peer->retry);
    link->on_event = (struct watch){control_receive, peer};
    peer->link = link;
    peer->handshake->is_incoming = true;
    mcax_status_t status = send_hello(peer, link, FRAME_WELCOME, &mcax->address);
    if (status == MCAX_OK) {
        select_btl_begin(peer, first);
    } else {
        peer_fail(peer, status, "%s", mcax_last_error());
        peer->link = NULL;
        refuse_incoming(link, mcax_last_error());
    }
    progress_run_deferred(mcax);
}
