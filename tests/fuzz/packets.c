/* Packets from a connected peer. */
#include "victim.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct victim victim;
    victim_open(&victim);
    victim_take_packets(&victim, data, size);
    victim_close(&victim);
    return 0;
}
