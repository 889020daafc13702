/*
 * Data sockets: further TCP connections to a peer, which the core makes for a btl.
 *
 * The side that accepted the control link sends an offer over it, which says where to dial and holds two random tokens.
 * The other side dials and sends the first token, and the listener answers with the second. Each side then hands the
 * socket to its btl. The tokens travel only between peers that have proved the secret, and each is good for one socket.
 * So a connection cannot be taken for another peer's, or for that of an earlier connection or of a btl that was given
 * up. Nor can it arrive early, because a side makes offers only once it has called the btl's `connect`.
 *
 * A context that closes or dies stops listening, and to a dial that looks like a firewall. So no btl hears of a failure
 * once its connection is ending. And since the dial may fail before the link tells of that end, the listener echoes
 * each report of a failure, and a ready peer's btl on the side that dials is told only when the echo has come.
 *
 * data_socket.c keeps each socket's state, data_socket_offer.c is the listener's half, and data_socket_dial.c is the
 * other half.
 */
#ifndef CORE_PEER_DATA_SOCKET_H
#define CORE_PEER_DATA_SOCKET_H

#include "core/peer/peer.h"

struct data_socket {
    struct peer *peer;
    struct private_fd file;
    bool is_requested;        /* this side has sent its request or begun its offer, or has received the offer */
    bool awaits_echo;         /* of this side's report that its dial has failed */
    bool is_settled;          /* the btl has been given the socket or the failure, or will be given neither */
    struct offer *offer;      /* on the side that listens, until it is settled */
    struct socket_dial *dial; /* on the side that dials, from the offer until the dial has ended */
};

/* A peer's, from the first request until its btl is disconnected. */
struct data_sockets {
    const mcax_btl_listen_t *apart; /* from mcax_btl_listen_apart, or NULL */
    struct data_socket by_index[MCAX_BTL_MAX_SOCKETS];
};

static inline unsigned data_socket_index(const struct data_socket *socket)
{
    return (unsigned)(socket - socket->peer->data_sockets->by_index);
}

/* Compares in constant time. */
static inline bool is_same_token(const uint64_t a[2], const uint64_t b[2])
{
    return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0;
}

/* ---- data_socket.c ---- */

/* Handles a request, an offer or a failure from the link, for the btl in use. Returns false if it is malformed. */
bool data_socket_on_frame(struct peer *peer, const struct frame *frame);
/* Closes all of the peer's data sockets, and ends the offers and dials. */
void data_sockets_close(struct peer *peer);
/* Adds to the handshake's report what each unsettled socket is waiting for. */
void data_sockets_report(struct peer *peer);

/* These two free the socket's offer or dial. They call the btl, so not from inside a btl's call. */

/* Frees the link, and gives its socket to the btl. */
void data_socket_hand_over(struct data_socket *socket, struct link *link);
/* Reports the failure that the latest mcax_fail describes to the peer and the btl, as explained above. */
void data_socket_fail(struct data_socket *socket);

/* ---- data_socket_offer.c ---- */

/* Safe inside a btl's call. */
void offer_begin(struct data_socket *socket);
void offer_end(struct data_socket *socket);
void offer_report(const struct data_socket *socket);
/* The listener's callbacks, which take the context. */
hello_fn offer_on_hello;
loop_fn offers_on_exhausted;

/* ---- data_socket_dial.c ---- */

/* Returns false if the offer is malformed. */
bool socket_dial_begin(struct data_socket *socket, const struct frame *offer);
void socket_dial_end(struct data_socket *socket);
void socket_dial_report(const struct data_socket *socket);

#endif
