/* A context with a peer and work of every kind under way, for the fuzzers of frames and packets. */
#ifndef FUZZ_VICTIM_H
#define FUZZ_VICTIM_H

#include "core/peer/peer.h"

/* Every buffer and every region has VICTIM_SIZE bytes. A region of ranges has two, of half that size. */
enum { VICTIM_SIZE = 3000, VICTIM_BLOCKS = 16 };
enum victim_region { FLAT, RANGES, REGION_KINDS };

/* The unfinished operations that the peer's packets can name. */
enum victim_op {
    SEND,        /* a rendezvous of VICTIM_SIZE bytes, with the tag 0 */
    RECV,        /* posted, with that tag too */
    GET,         /* two spans of 100 bytes */
    ATOMIC,      /* with an output */
    READ_RUN,    /* 120 bytes of a batch */
    WRITE_RUN,   /* all of its bytes have been sent */
    SIGNAL,      /* likewise */
    ABORTED_GET, /* of 100 bytes; it waits for the answer to its PACKET_WITHDRAW */
    VICTIM_OPS
};

/* All the ids are the same in every victim. */
struct victim {
    mcax_t *mcax;
    mcax_peer_t peer;
    int link; /* the peer's end of the control link. The peer's context is closed, so only the fuzzer speaks for it */

    uint64_t regions[REGION_KINDS], grants[REGION_KINDS]; /* the victim's own, which the peer has attached */
    uint64_t remotes[REGION_KINDS];                       /* of the peer's regions */
    uint64_t late_remotes[REGION_KINDS];                  /* likewise, but they await the FRAME_ATTACHED */
    uint32_t ops[VICTIM_OPS];

    size_t block_count;
    void *blocks[VICTIM_BLOCKS]; /* each buffer and range is allocated alone, so that AddressSanitizer guards it */
};

void victim_open(struct victim *victim);
void victim_close(struct victim *victim);

/*
 * These deliver a fuzzer's input, and return whether the victim has kept the connection. Each packet is a byte that
 * gives the length of its data, its header, and that data. Frames are as on the link. If the first is an offer of a
 * data socket, the victim plays the side that has dialled the link.
 */
bool victim_take_packets(const struct victim *victim, const uint8_t *data, size_t size);
bool victim_take_frames(const struct victim *victim, const uint8_t *data, size_t size);

/* If the first frame is a FRAME_DORMANCY, these bits of its argument describe the file that comes with it. */
enum { FILE_IS_SENT = 1, FILE_IS_SHORT = 2, FILE_IS_UNSEALED = 4 };

#endif
