/* The state of a peer's data sockets, from the request until the btl is disconnected. */
#include "core/peer/data_socket.h"

#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/peer/handshake.h"
#include "core/peer/state.h"

#include <stdlib.h>

/* Creates them on first use. When out of memory, fails the peer and returns NULL. */
static struct data_sockets *sockets_of(struct peer *peer)
{
    if (peer->data_sockets)
        return peer->data_sockets;
    peer->data_sockets = calloc(1, sizeof *peer->data_sockets);
    if (!peer->data_sockets) {
        peer_fail_no_memory(peer);
        return NULL;
    }
    for (size_t i = 0; i < MCAX_BTL_MAX_SOCKETS; i++)
        peer->data_sockets->by_index[i] = (struct data_socket){peer, .file.fd = -1};
    return peer->data_sockets;
}

void mcax_btl_listen_apart(mcax_btl_peer_t *peer, const mcax_btl_listen_t *where)
{
    struct data_sockets *sockets = sockets_of(peer_of_handle(peer));
    if (sockets)
        sockets->apart = where;
}

static void request(struct data_socket *socket)
{
    struct peer *peer = socket->peer;
    if (socket->is_requested || socket->is_settled || !peer->link)
        return;
    socket->is_requested = true;
    if (peer->link->is_accepted)
        offer_begin(socket);
    else
        control_send(peer, FRAME_SOCKET_REQUEST, &(struct socket_notice){data_socket_index(socket)},
                     sizeof(struct socket_notice));
}

void mcax_btl_request_socket(mcax_btl_peer_t *peer, unsigned index)
{
    struct data_sockets *sockets = sockets_of(peer_of_handle(peer));
    if (index >= MCAX_BTL_MAX_SOCKETS)
        btl_fail_connection(peer_of_handle(peer), "it asked for a data socket past MCAX_BTL_MAX_SOCKETS");
    else if (sockets)
        request(&sockets->by_index[index]);
}

static void end_wire_up(struct data_socket *socket)
{
    socket->is_settled = true;
    offer_end(socket);
    socket_dial_end(socket);
}

static void settle(struct data_socket *socket)
{
    end_wire_up(socket);
    btl_take_socket(socket->peer, data_socket_index(socket), socket->file.fd);
}

void data_socket_hand_over(struct data_socket *socket, struct link *link)
{
    link_give_up_socket(link, &socket->file);
    if (!socket->peer->info.is_local) /* heartbeats keep only the link's own flow alive */
        tcp_keep_alive(socket->file.fd, socket->peer->liveness.interval / SECOND);
    settle(socket);
}

static bool is_ending(const struct peer *peer)
{
    return peer->state > PEER_READY;
}

void data_socket_fail(struct data_socket *socket)
{
    if (is_ending(socket->peer)) {
        end_wire_up(socket);
        return;
    }
    struct {
        struct socket_notice notice;
        char error[2 * MAX_WIRE_ERROR];
    } failure = {{data_socket_index(socket)}, ""};
    const mcax_status_t status = mca_error_status();
    const size_t length = strnlen(mcax_last_error(), sizeof failure.error - 1);
    memcpy(failure.error, mcax_last_error(), length);
    control_send(socket->peer, FRAME_SOCKET_FAILURE, &failure, sizeof failure.notice + length);
    if (socket->dial && socket->peer->was_ready) {
        socket_dial_end(socket);
        socket->awaits_echo = true;
        return;
    }
    mcax_fail(status, "%s", failure.error); /* again, in case the send has failed too */
    settle(socket);
}

static void on_failure_frame(struct data_socket *socket, const struct frame *frame)
{
    struct peer *peer = socket->peer;
    if (is_ending(peer)) {
        end_wire_up(socket);
        return;
    }
    if (peer->link->is_accepted)
        control_send(peer, FRAME_SOCKET_FAILURE, frame->body, frame->size);
    if (socket->is_settled)
        return;
    mcax_fail(MCAX_UNREACHABLE, "%s%.*s",
              socket->awaits_echo ? "" : "the other side reports: ", (int)(frame->size - sizeof(struct socket_notice)),
              (const char *)frame->body + sizeof(struct socket_notice));
    settle(socket);
}

bool data_socket_on_frame(struct peer *peer, const struct frame *frame)
{
    const struct socket_notice *notice = frame->body;
    if (frame->size < sizeof *notice || notice->index >= MCAX_BTL_MAX_SOCKETS || !peer->link)
        return false;
    struct data_sockets *sockets = sockets_of(peer);
    struct data_socket *socket = sockets ? &sockets->by_index[notice->index] : NULL;
    if (socket && frame->type == FRAME_SOCKET_FAILURE) {
        on_failure_frame(socket, frame);
        return true;
    }
    if (!socket || socket->is_settled)
        return true;

    if (!peer->transport.btl->ops->take_socket) {
        mcax_fail(MCAX_UNREACHABLE,
                  "only one side's btl %s uses data sockets, so these are two plugins with one name; see "
                  "component_path on each side",
                  peer->transport.btl->name);
        data_socket_fail(socket);
        return true;
    }
    if (frame->type == FRAME_SOCKET_OFFER)
        return !peer->link->is_accepted && !socket->dial && socket_dial_begin(socket, frame);
    if (!peer->link->is_accepted)
        return false;
    request(socket);
    return true;
}

void data_sockets_close(struct peer *peer)
{
    for (size_t i = 0; peer->data_sockets && i < MCAX_BTL_MAX_SOCKETS; i++) {
        end_wire_up(&peer->data_sockets->by_index[i]);
        private_fd_close(&peer->data_sockets->by_index[i].file);
    }
    free(peer->data_sockets);
    peer->data_sockets = NULL;
}

void data_sockets_report(struct peer *peer)
{
    for (size_t i = 0; peer->data_sockets && i < MCAX_BTL_MAX_SOCKETS; i++) {
        const struct data_socket *socket = &peer->data_sockets->by_index[i];
        if (socket->offer)
            offer_report(socket);
        else if (socket->dial)
            socket_dial_report(socket);
    }
}
