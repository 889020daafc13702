/* What the tcp btl reads from a peer's data sockets. */
#include "tcp_victim.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct victim victim;
    victim_open(&victim);
    victim_take_stream(&victim, data, size);
    victim_close(&victim);
    return 0;
}
