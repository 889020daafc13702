/*
 * The only calls from a lower folder to a higher one. peer/ carries packets and frames, but knows no protocol, and
 * msg/ and rma/ do not know each other. dispatch.c knows them all. Every function here needs the lock.
 */
#ifndef CORE_DISPATCH_H
#define CORE_DISPATCH_H

#include <mcax/btl.h>

struct frame;
struct gpu_mappings;
struct packet;
struct peer;
struct placement;

/*
 * Both pass what a connected peer has sent to its handler. They return false if it breaks the protocol, and the caller
 * then drops the peer. dispatch_packet runs inside a btl's call, so no packet handler may call the btl.
 */
bool dispatch_packet(struct peer *peer, const struct packet *packet, const void *data, size_t size);
bool dispatch_frame(struct peer *peer, const struct frame *frame);

/*
 * Says where a packet's bytes belong, before they have arrived. Returns false if they have to pass through a buffer, or
 * if the packet is in any way wrong, which its handler then finds. It runs inside a btl's call too.
 */
bool dispatch_place(struct peer *peer, struct packet packet, struct placement *placement);
/* The btl could not write to the region in which such a packet was placed; see mcax_btl_note_place_fault. */
void dispatch_place_fault(struct packet packet, const mcax_btl_pieces_t *rest);

/* Its link may have sent all the frames that were queued. */
void dispatch_link_drained(struct peer *peer);

/* The peer has entered PEER_CLOSING: fails all that can be failed at once. `has_gaps`: some of its packets are lost. */
void dispatch_peer_lost(struct peer *peer, bool has_gaps);
/* The peer has entered PEER_GONE: frees what had to wait until it could no longer touch our memory. */
void dispatch_peer_gone(struct peer *peer);

/* What holds up a lost peer's teardown, besides its operations and tasks. */
struct peer_usage {
    bool has_transfers; /* this process still touches the peer's memory */
    bool has_grants;    /* the peer can still touch our regions */
};
struct peer_usage dispatch_peer_usage(const struct peer *peer);

/* How an error refers to a peer. The name is printable, and lives as long as the peer. NULL gives MCAX_ANY_PEER. */
struct peer_label {
    mcax_peer_t id;
    const char *name;
};
struct peer_label dispatch_peer_label(const struct peer *peer);
/* An operation with this peer has failed. The id may be MCAX_ANY_PEER. */
void dispatch_count_failure(mcax_t *mcax, mcax_peer_t id);
/* The coarse clock was stopped, and runs again from `now`. */
void dispatch_clock_started(mcax_t *mcax, int64_t now);

/* The key of the region that has this name, or NULL. `name` need not be terminated. */
const char *dispatch_key_of_name(mcax_t *mcax, const char *name, size_t length);

/* The peer may import this GPU allocation, and keep it open for a while. Returns false when out of memory. */
bool dispatch_gpu_exported(struct peer *peer, const mcax_gpu_memory_t *memory);
/* The VMM memory at `address` is no longer what the region with these mappings was registered with. Revokes that. */
void dispatch_mapping_changed(struct gpu_mappings *set, uintptr_t address);

#endif
