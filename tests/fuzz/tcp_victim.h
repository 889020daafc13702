/* A victim whose peer is reached through the tcp btl, on sockets whose other ends the fuzzer writes to. */
#ifndef FUZZ_TCP_VICTIM_H
#define FUZZ_TCP_VICTIM_H

#include "victim.h"

/*
 * The input is a list of writes. Each is a struct stream_write and then `size` bytes, which are written `repeats` times
 * more. Writes to the socket past the last are blobs, and an empty write ends its socket. Returns whether the victim
 * has kept the connection.
 */
enum { VICTIM_SOCKETS = 3 };
struct stream_write {
    uint8_t socket, size, repeats;
};
bool victim_take_stream(const struct victim *victim, const uint8_t *data, size_t size);

/*
 * Turns an input of victim_take_packets into one of victim_take_stream, in which each packet that has data comes in a
 * frame of this kind, of the btl's three. Returns its size, which is at most four times the other's.
 */
enum { FRAME_KINDS = 3 };
size_t stream_of_packets(unsigned kind, const uint8_t *packets, size_t size, uint8_t *stream);

#endif
