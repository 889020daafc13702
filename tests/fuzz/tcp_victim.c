/* Moving a victim's peer to the tcp btl, and writing to its sockets. */
#include "tcp_victim.h"

#include "core/peer/btl_glue.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* The btl's wire.h and the link's link.h each have a struct frame. */
#define frame tcp_frame
#include "../../components/tcp/wire.h"
#undef frame

extern const mcax_component_t mcax_btl_tcp_component;

/* The fuzzer's build gives the btl this function for mcax_btl_request_socket, since the sockets come from here. */
void ignore_socket_request(mcax_btl_peer_t *peer, unsigned index);
void ignore_socket_request(mcax_btl_peer_t *peer, unsigned index)
{
    (void)peer, (void)index;
}

static __attribute__((constructor)) void add_tcp_btl(void)
{
    if (mcax_add_component(&mcax_btl_tcp_component) != MCAX_OK)
        abort();
}

static void switch_to_tcp(struct peer *peer, int sockets[VICTIM_SOCKETS][2])
{
    struct btl *tcp = peers_of(peer->mcax)->btls;
    while (strcmp(tcp->name, "tcp") != 0)
        tcp++;
    btl_disconnect(peer);
    if (btl_connect(peer, tcp) != MCAX_BUSY)
        abort();
    btl_prepare_fast_path(peer);

    void *endpoint = peer->transport.connection.endpoint;
    for (unsigned i = 0; i < VICTIM_SOCKETS; i++) {
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets[i]) != 0)
            abort();
        tcp->ops->take_socket(endpoint, i, sockets[i][0]);
    }
    const struct greeting greeting = {GREETING_MAGIC, TCP_WIRE_VERSION, .stripes = (1 << (VICTIM_SOCKETS - 1)) - 1};
    tcp->ops->blob(endpoint, &greeting, sizeof greeting, -1);
}

static void make_write(struct peer *peer, int sockets[VICTIM_SOCKETS][2], struct stream_write write, const void *bytes)
{
    const unsigned index = write.socket % (VICTIM_SOCKETS + 1);
    if (index == VICTIM_SOCKETS)
        peer->transport.btl->ops->blob(peer->transport.connection.endpoint, bytes, write.size, -1);
    else if (write.size == 0)
        shutdown(sockets[index][1], SHUT_WR);
    for (unsigned i = 0; i <= write.repeats && index < VICTIM_SOCKETS && write.size > 0; i++)
        send(sockets[index][1], bytes, write.size, MSG_NOSIGNAL);
}

/* The sockets must outlast the endpoint, so those of one input are closed by the next. */
bool victim_take_stream(const struct victim *victim, const uint8_t *data, size_t size)
{
    static int sockets[VICTIM_SOCKETS][2];
    for (unsigned i = 0; i < VICTIM_SOCKETS && sockets[i][1] > 0; i++) {
        close(sockets[i][0]);
        close(sockets[i][1]);
    }

    mcax_t *mcax = victim->mcax;
    struct thread *thread = progress_enter(mcax);
    struct peer *peer = peer_find_any(mcax, victim->peer);
    peer_retain(peer);
    switch_to_tcp(peer, sockets);
    for (struct stream_write write; size >= sizeof write && peer->state == PEER_READY;) {
        memcpy(&write, data, sizeof write);
        write.size = (uint8_t)smaller(write.size, size - sizeof write);
        make_write(peer, sockets, write, data + sizeof write);
        data += sizeof write + write.size;
        size -= sizeof write + write.size;
        while (progress_poll(mcax) || task_run_slice(mcax, thread, false))
            continue;
    }
    const bool is_connected = peer->state == PEER_READY;
    peer_release(peer);
    progress_leave(mcax, thread, MCAX_OK);
    return is_connected;
}

/* ---- Seeds ---- */

static uint8_t *add_write(uint8_t *stream, uint8_t socket, const void *bytes, size_t size)
{
    const struct stream_write write = {socket, .size = (uint8_t)size};
    return size > 0 ? mempcpy(mempcpy(stream, &write, sizeof write), bytes, size) : stream;
}

size_t stream_of_packets(unsigned kind, const uint8_t *packets, size_t size, uint8_t *stream)
{
    uint8_t *end = stream;
    for (const uint8_t *at = packets; at < packets + size; at += 1 + sizeof(mcax_btl_header_t) + *at) {
        const uint8_t *data = at + 1 + sizeof(mcax_btl_header_t);
        struct tcp_frame frame = {*at, .kind = FRAME_INLINE};
        memcpy(&frame.header, at + 1, sizeof frame.header);
        const struct packet packet = packet_decode(&frame.header);
        const size_t lead = packet.type == PACKET_PUTV ? packet.b * sizeof(struct putv_entry) : 0;
        if (kind == FRAME_INLINE || *at <= lead) {
            end = add_write(add_write(end, 0, &frame, sizeof frame), 0, data, *at);
            continue;
        }
        const uint8_t stripe = packet.type % 2;
        const struct striping striping = {(uint32_t)(*at - lead), 1U << stripe};
        frame.size = (uint32_t)(sizeof striping + lead);
        frame.kind = kind;
        end =
            add_write(add_write(add_write(end, 0, &frame, sizeof frame), 0, &striping, sizeof striping), 0, data, lead);
        end = add_write(end, 1 + stripe, data + lead, striping.size);
    }
    return (size_t)(end - stream);
}
