/* Bytes on the control link: from a process that has not proved the secret, and from a connected peer. */
#include "link/socket.h"
#include "victim.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct victim victim;
    victim_open(&victim);
    struct private_fd outsider;
    if (socket_dial(&victim.mcax->address, "", &outsider, &(int){0}) != 0)
        abort();
    send(outsider.fd, data, size, MSG_NOSIGNAL);
    shutdown(outsider.fd, SHUT_WR);
    poll(&(struct pollfd){.fd = outsider.fd, .events = POLLIN}, 1, 10000);
    private_fd_close(&outsider);

    victim_take_frames(&victim, data, size);
    victim_close(&victim);
    return 0;
}
