/*
 * One end of a run: the pieces whose bytes it sends or stores, in order. The initiator uses their local offsets, and
 * the target their remote ones. They may lie in many extents, of host and GPU memory.
 */
#ifndef CORE_RMA_PIECES_H
#define CORE_RMA_PIECES_H

#include "core/mem/payload.h"
#include "core/rma/layout.h"
#include "core/rma/pattern.h"

/* One block from malloc, which an operation keeps as `owned`. */
struct pieces {
    struct walker walker;
    uint64_t length, left; /* in bytes: of the run, and of what the walker has yet to pass */
    bool is_remote;
    bool guards_all;        /* and not only the region's guarded extents. It is false after pieces_select */
    struct layout layout;   /* a copy. It may be used only while its region is known to be registered */
    struct payload payload; /* at the sending end: the pieces that have been expanded, and not yet sent */
    mcax_span_t spans[];    /* the pattern's, and at the sending end, room for those pieces */
};

/*
 * Copies the pattern, with `spans`, which need not be aligned, as its list. The copy is in `walker.pattern`, to be
 * checked before pieces_select. NULL when out of memory.
 */
struct pieces *pieces_create(const struct pattern *pattern, const void *spans, bool is_sender);
void pieces_select(struct pieces *pieces, const struct layout *layout, bool is_remote, uint64_t start, uint64_t length);

/*
 * Whether their operation should keep its turn in the send queue. If hundreds of short runs took turns packet by
 * packet, each one's lists would leave the cache between its packets.
 */
static inline bool pieces_go_in_one_turn(const struct pieces *pieces)
{
    return pieces->length <= 256 << 10;
}

/*
 * Sends the next packet of the operation's own pieces, with `detail` saying whether it is the last. Returns MCAX_OK and
 * sets *is_last, or MCAX_BUSY if the btl has no room, or a failure as payload_peek does. `owner` is as in struct
 * fragment.
 */
mcax_status_t pieces_send(struct op *op, const void *owner, enum packet_type type, uint32_t id, bool *is_last);

/*
 * Stores the next bytes of the operation's own pieces, or passes over them if `data` is NULL; see struct sink for
 * `writer`. Returns false if the pieces end first. A fault in guarded memory sets `op->fault`.
 */
bool pieces_store(struct op *op, struct staging_writer *writer, const char *data, size_t size);
/* Lists where pieces_store would write the placement's bytes. Returns false unless all of that is host memory. */
bool pieces_place(const struct pieces *pieces, struct placement *placement);

#endif
