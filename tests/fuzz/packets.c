/* Packets from a connected peer. Each is a length, a header and that much data. */
#include "victim.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct victim victim = victim_open();
    struct thread *thread = engine_enter(victim.mcax);
    struct peer *peer = table_find(&victim.mcax->peers, victim.peer);
    for (mcax_btl_header_t header; size > sizeof header && peer->takes_packets; engine_settle(victim.mcax)) {
        size_t length = smaller(*data, size - 1 - sizeof header);
        char *exact = memcpy(malloc(length + 1), data + sizeof header, length + 1);
        memcpy(&header, data + 1, sizeof header);
        mcax_btl_deliver(peer_to_btl(peer), &header, exact + 1, length);
        free(exact);
        data += 1 + sizeof header + length;
        size -= 1 + sizeof header + length;
    }
    engine_leave(victim.mcax, thread);
    victim_close(victim);
    return 0;
}
