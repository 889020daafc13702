/* Packets from a connected peer. Each is a length, a header and that much data. */
#include "victim.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct victim victim = victim_open();
    struct thread *thread = progress_enter(victim.mcax);
    struct peer *peer = peer_find_any(victim.mcax, victim.peer);
    for (mcax_btl_header_t header; size > sizeof header && peer_can_receive(peer); progress_run_deferred(victim.mcax)) {
        size_t length = smaller(*data, size - 1 - sizeof header);
        char *exact = memcpy(malloc(length + 1), data + sizeof header, length + 1);
        memcpy(&header, data + 1, sizeof header);
        mcax_btl_deliver(&peer->handle, &header, exact + 1, length);
        free(exact);
        data += 1 + sizeof header + length;
        size -= 1 + sizeof header + length;
    }
    progress_leave(victim.mcax, thread, MCAX_OK);
    victim_close(victim);
    return 0;
}
