/*
 * What has moved between this context and one peer, by the path that it really took.
 *
 * Most counts change under the lock, by plain additions. A put, get or atomic on mapped memory takes no lock, so it
 * counts in a cache line that belongs to its thread's lane, and a reader adds those up. Neither way needs a locked
 * instruction.
 */
#ifndef CORE_PEER_TRAFFIC_H
#define CORE_PEER_TRAFFIC_H

#include "core/progress/op.h"

/* The owner of a region can count only what it serves in packets. It does not see direct puts and gets. */
enum activity {
    ACTIVITY_GET,
    ACTIVITY_PUT,
    ACTIVITY_ATOMIC, /* it counts no bytes */
    ACTIVITY_SEND,
    ACTIVITY_RECEIVE,
    ACTIVITY_SERVED_GET,
    ACTIVITY_SERVED_PUT,
    ACTIVITIES
};

struct tally {
    uint64_t operations, bytes;
};

static inline bool tally_is_empty(struct tally tally)
{
    return tally.operations == 0 && tally.bytes == 0;
}

/* What follows the colon in a path's name, such as "cma". It is padded with zeroes, and fits a packet's header. */
struct method {
    char text[2 * sizeof(uint64_t)];
};

/*
 * The first lanes have a tally each, which only their thread writes. The threads of higher lanes share a few more, and
 * do need locked instructions.
 */
enum { PRIVATE_LANES = 64, SHARED_LANES = 16 };

struct lane_tally {
    _Alignas(CACHE_LINE) uint64_t words[ACTIVITY_ATOMIC + 1]; /* operations on one word, which need only one addition */
    struct tally blocks[ACTIVITY_PUT + 1];
};

struct path_traffic {
    struct tally tallies[ACTIVITIES];
    const struct btl *btl;    /* NULL until the peer has one */
    struct method method;     /* "" for the btl's packets */
    const char *constant;     /* NULL, or a string constant that equals `method`, which saves comparing the texts */
    struct lane_tally *lanes; /* NULL until a remote is mapped on this path */
    struct path_traffic *next;
};

struct peer;

/* ---- Finding a peer's path. When memory or the limit on paths has run out, the bytes count as packets ---- */

struct path_traffic *traffic_by_constant(struct peer *peer, const char *method);
/* The method may come from the peer. */
struct path_traffic *traffic_by_method(struct peer *peer, struct method method);
/* The path of bytes that go in packets. */
struct path_traffic *traffic_in_packets(struct peer *peer, bool is_staged);
/* The tallies for a mapped remote. They last as long as the peer. NULL when out of memory. */
struct lane_tally *traffic_open_lanes(struct peer *peer, const char *method);

/* ---- Counting ---- */

static inline void traffic_count(struct path_traffic *path, enum activity activity, uint64_t operations, uint64_t bytes)
{
    path->tallies[activity].operations += operations;
    path->tallies[activity].bytes += bytes;
}

/* For an operation that may move its bytes in several pieces. The operation itself counts with the first of them. */
static inline void traffic_count_piece(struct path_traffic *path, enum activity activity, struct op *op, uint64_t bytes)
{
    traffic_count(path, activity, op->uncounted, bytes);
    op->uncounted = 0;
}

/* These two need no lock. */
static inline void traffic_count_word(struct lane_tally *lanes, unsigned lane, enum activity activity)
{
    if (likely(lane < PRIVATE_LANES))
        mcax_count_locked(&lanes[lane].words[activity], 1);
    else
        mcax_count(&lanes[PRIVATE_LANES + lane % SHARED_LANES].words[activity], 1);
}

static inline void traffic_count_block(struct lane_tally *lanes, unsigned lane, bool is_put, uint64_t bytes)
{
    const enum activity activity = is_put ? ACTIVITY_PUT : ACTIVITY_GET;
    if (likely(lane < PRIVATE_LANES)) {
        mcax_count_locked(&lanes[lane].blocks[activity].operations, 1);
        mcax_count_locked(&lanes[lane].blocks[activity].bytes, (int64_t)bytes);
    } else {
        struct tally *shared = &lanes[PRIVATE_LANES + lane % SHARED_LANES].blocks[activity];
        mcax_count(&shared->operations, 1);
        mcax_count(&shared->bytes, (int64_t)bytes);
    }
}

/* ---- Reading ---- */

/* Adds the path's counts, with those of its lanes, to `sums`. */
void traffic_add_up(const struct path_traffic *path, struct tally sums[ACTIVITIES]);

/* The peer is about to be freed. Its counts move to the context's `past_traffic`, so that no total ever falls. */
void traffic_retire(struct peer *peer);
void traffic_destroy_past(mcax_t *mcax);

#endif
