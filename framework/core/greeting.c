/*
 * From an address to a link. The dialer's hello proves that it knows the secret, and the welcome answers it. The Unix
 * socket is tried first, and then every host at once: any of them may lead nowhere, or to someone else.
 */
#include "core/handshake.h"

#include "link/socket.h"
#include "link/tcp.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

static mcax_status_t send_hello(struct peer *peer, struct link *link, enum frame_type type,
                                const struct address *listener)
{
    const mcax_t *mcax = peer->mcax;
    struct hello hello = {WIRE_VERSION,
                          (uint32_t)mcax->btl_count,
                          mcax->address.context,
                          peer->context,
                          {listener->secret[0], listener->secret[1]},
                          .eager_budget = mcax->config.eager_budget,
                          .peer_timeout = mcax->config.peer_timeout};
    for (size_t i = 0; i < mcax->btl_count; i++) {
        memcpy(hello.btls[i].name, mcax->btls[i].name, strnlen(mcax->btls[i].name, MAX_BTL_NAME));
        hello.btls[i].priority = mcax->btls[i].priority;
    }
    size_t size = offsetof(struct hello, btls) + mcax->btl_count * sizeof *hello.btls;
    struct frame frame = {.type = type, .size = (uint16_t)size, .body = &hello, .fd = -1};
    if (link->is_tcp)
        return link_send(link, &frame);
    mcax_status_t status = life_offer(&peer->life, &frame.fd);
    if (status != MCAX_OK)
        return status;
    status = link_send(link, &frame);
    close(frame.fd);
    return status;
}

static bool is_hello_to(const mcax_t *mcax, const struct frame *frame, const struct address *listener)
{
    const struct hello *hello = frame->body;
    return frame->size >= offsetof(struct hello, btls) && hello->wire_version == WIRE_VERSION &&
           hello->btl_count <= MAX_BTLS &&
           frame->size == offsetof(struct hello, btls) + hello->btl_count * sizeof *hello->btls &&
           hello->to == mcax->address.context && hello->from != hello->to &&
           ((hello->secret[0] ^ listener->secret[0]) | (hello->secret[1] ^ listener->secret[1])) == 0;
}

static bool is_welcome(const struct peer *peer, const struct frame *frame)
{
    return frame->type == FRAME_WELCOME && is_hello_to(peer->mcax, frame, &peer->handshake->address);
}

bool greeting_hear(struct peer *peer, struct frame *frame)
{
    if (frame->type == FRAME_REFUSAL && frame->size > 0)
        peer_fail(peer, MCAX_UNREACHABLE, "the peer refused to connect: %.*s", (int)smaller(frame->size, MAX_SENTENCE),
                  (const char *)frame->body);
    else if (is_welcome(peer, frame))
        handshake_choose(peer, frame);
    else
        return false;
    return true;
}

/* ---- Dialing ---- */

void greeting_end_attempts(struct peer *peer)
{
    for (struct attempt *attempt = peer->handshake->attempts; attempt < peer->handshake->attempts + MAX_HOSTS;
         attempt++) {
        link_destroy(attempt->link);
        attempt->link = NULL;
    }
}

static void give_up_attempt(struct attempt *attempt, const char *reason, size_t length)
{
    struct handshake *handshake = attempt->peer->handshake;
    char port[16];
    snprintf(port, sizeof port, "port %u", handshake->address.port);
    handshake_report(attempt->peer, host_text(&handshake->address.hosts[attempt - handshake->attempts]).text, port,
                     reason, length);
    link_destroy(attempt->link);
    attempt->link = NULL;
}

static void review_attempts(struct peer *peer)
{
    const struct handshake *handshake = peer->handshake;
    for (size_t i = 0; i < MAX_HOSTS; i++)
        if (handshake->attempts[i].link)
            return;
    if (handshake->was_hung_up_on)
        peer_retry_later(peer, greeting_dial);
    else
        peer_fail(peer, MCAX_UNREACHABLE,
                  "nobody takes a call to that address: its context has closed or died, or a firewall is in the way%s",
                  handshake->report);
}

static void adopt_attempt(struct attempt *attempt, struct frame *welcome)
{
    struct peer *peer = attempt->peer;
    peer->link = attempt->link;
    peer->link->owner = (struct watch){control_listen, peer};
    attempt->link = NULL;
    greeting_end_attempts(peer);
    *peer->handshake->report = '\0';
    handshake_choose(peer, welcome);
}

static void hear_attempt(void *arg)
{
    struct attempt *attempt = arg;
    struct peer *peer = attempt->peer;
    struct frame frame = {.fd = -1};
    mcax_status_t status = link_receive(attempt->link, &frame);
    if (status == MCAX_BUSY)
        return;
    int error = attempt->link->error;
    if (status == MCAX_OK && is_welcome(peer, &frame)) {
        adopt_attempt(attempt, &frame);
    } else {
        const char *reason = status == MCAX_OK ? "what answers is not mcax"
                             : error           ? strerrordesc_np(error)
                                               : "it hung up";
        bool is_refusal = status == MCAX_OK && frame.type == FRAME_REFUSAL && frame.size > 0;
        peer->handshake->was_hung_up_on |= status != MCAX_OK && (error == 0 || error == ECONNRESET || error == EPIPE);
        give_up_attempt(attempt, is_refusal ? frame.body : reason, is_refusal ? frame.size : strlen(reason));
        review_attempts(peer);
    }
    frame_release(&frame);
    engine_settle(peer->mcax);
}

/* Fails only for want of a resource here. */
static mcax_status_t begin_attempt(struct attempt *attempt, const struct host *host)
{
    struct peer *peer = attempt->peer;
    const struct address *address = &peer->handshake->address;
    attempt->link = link_create(&peer->mcax->loop);
    errno = attempt->link ? tcp_dial(host, address->port, &attempt->link->socket) : ENOMEM;
    if (!attempt->link || errno == ENOMEM || errno == ENOBUFS || errno == EMFILE || errno == ENFILE)
        return mcax_fail_errno("cannot connect to the peer");
    if (errno != 0) {
        give_up_attempt(attempt, strerrordesc_np(errno), MAX_SENTENCE);
        return MCAX_OK;
    }
    attempt->link->is_tcp = true;
    mcax_status_t status = link_start(attempt->link, (struct watch){hear_attempt, attempt});
    return status == MCAX_OK ? send_hello(peer, attempt->link, FRAME_HELLO, address) : status;
}

static void dial_hosts(struct peer *peer)
{
    struct handshake *handshake = peer->handshake;
    handshake->was_hung_up_on = false;
    *handshake->report = '\0';
    for (size_t i = 0; i < handshake->address.host_count; i++) {
        handshake->attempts[i].peer = peer;
        mcax_status_t status = begin_attempt(&handshake->attempts[i], &handshake->address.hosts[i]);
        if (status != MCAX_OK) {
            peer_fail(peer, status, "%s", mcax_last_error());
            return;
        }
    }
    review_attempts(peer);
}

void greeting_dial(void *arg)
{
    struct peer *peer = arg;
    mcax_t *mcax = peer->mcax;
    const struct address *address = &peer->handshake->address;
    peer->link = link_create(&mcax->loop);
    int error =
        peer->link ? socket_dial(address, mcax->address.socket_dir, &peer->link->socket, &peer->link->pid) : ENOMEM;
    if (error == EAGAIN || error == EINTR) {
        control_drop_link(peer);
        peer_retry_later(peer, greeting_dial);
    } else if ((error == ECONNREFUSED || error == ENOENT || error == EPERM || error == EACCES) &&
               address->host_count > 0) {
        control_drop_link(peer);
        dial_hosts(peer);
    } else if (error == ECONNREFUSED || error == ENOENT) {
        peer_fail(peer, MCAX_UNREACHABLE,
                  "nobody listens at that address: its context has closed or died, or is on another machine and has no "
                  "network; containers that share only a volume need link_socket_dir");
    } else if (error == EPERM || error == EACCES) {
        peer_fail(peer, MCAX_UNREACHABLE,
                  "the peer belongs to another user; set link_socket_dir on both sides to a folder that both may use");
    } else {
        errno = error;
        mcax_status_t status = error != 0 ? mcax_fail_errno("cannot connect to the peer")
                                          : link_start(peer->link, (struct watch){control_listen, peer});
        if (status == MCAX_OK)
            status = send_hello(peer, peer->link, FRAME_HELLO, address);
        if (status != MCAX_OK)
            peer_fail(peer, status, "%s", mcax_last_error());
    }
}

/* ---- Answering ---- */

static void refuse(struct link *link, const char *sentence)
{
    link_send(link, &(struct frame){FRAME_REFUSAL, 0, (uint16_t)strnlen(sentence, MAX_SENTENCE), sentence, -1});
    link_destroy(link);
}

/* Tells another version why it is refused, and anyone else nothing of use. */
static void refuse_stranger(struct link *link, const struct frame *first)
{
    uint32_t version = WIRE_VERSION;
    if (first->type == FRAME_HELLO && first->size >= sizeof version)
        memcpy(&version, first->body, sizeof version);
    char sentence[MAX_SENTENCE] = "the address is not its own";
    if (version != WIRE_VERSION)
        (void)snprintf(sentence, sizeof sentence, "it has wire version %d, and the caller has wire version %u",
                       WIRE_VERSION, version);
    refuse(link, sentence);
}

void handshake_greet(void *arg, struct link *link, struct frame *first)
{
    mcax_t *mcax = arg;
    if (first->type != FRAME_HELLO || !is_hello_to(mcax, first, &mcax->address)) {
        refuse_stranger(link, first);
        return;
    }
    if (first->fd < 0 && !link->is_tcp) {
        refuse(link, "it has no descriptor left; raise its `ulimit -n`");
        return;
    }

    /*
     * Of two dials that cross, the lower context's survives. The other side is only hung up on, since it may instead
     * be dialing anew after a goodbye that we have not read yet; if it still needs to, it dials again.
     */
    uint64_t context = ((const struct hello *)first->body)->from;
    struct peer *peer;
    HASH_FIND(hh, mcax->peers_by_context, &context, sizeof context, peer);
    if (peer && (peer->state != PEER_DIALING || peer->failure != MCAX_OK || mcax->address.context < context)) {
        link_destroy(link);
        return;
    }
    if (!peer)
        peer = handshake_begin(mcax, context);
    if (!peer) {
        refuse(link, "it has no memory left");
        return;
    }

    control_drop_link(peer);
    greeting_end_attempts(peer);
    timer_clear(&mcax->loop, &peer->retry);
    link->owner = (struct watch){control_listen, peer};
    peer->link = link;
    peer->handshake->is_accepted = true;
    mcax_status_t status = send_hello(peer, link, FRAME_WELCOME, &mcax->address);
    if (status == MCAX_OK) {
        handshake_choose(peer, first);
    } else {
        peer_fail(peer, status, "%s", mcax_last_error());
        peer->link = NULL;
        refuse(link, mcax_last_error());
    }
    engine_settle(mcax);
}
