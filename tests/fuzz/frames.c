/* Bytes on the control link: from a stranger, and from a connected peer. */
#include "link/socket.h"
#include "victim.h"

#include <poll.h>
#include <sys/socket.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct victim victim = victim_open();
    struct private_fd stranger;
    if (socket_dial(&victim.mcax->address, "", &stranger, &(int){0}) != 0)
        abort();
    send(stranger.fd, data, size, MSG_NOSIGNAL);
    shutdown(stranger.fd, SHUT_WR);
    poll(&(struct pollfd){.fd = stranger.fd, .events = POLLIN}, 1, 10000);
    private_fd_close(&stranger);

    struct thread *thread = engine_enter(victim.other);
    const struct peer *peer = table_find(&victim.other->peers, victim.from_other);
    send(peer->link->socket.fd, data, size, MSG_NOSIGNAL);
    engine_leave(victim.other, thread);
    thread = engine_enter(victim.mcax);
    control_listen(table_find(&victim.mcax->peers, victim.peer));
    engine_leave(victim.mcax, thread);
    victim_close(victim);
    return 0;
}
