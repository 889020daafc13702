/*
 * A snapshot is a copy of all that a report shows. It points to nothing in the context but constant strings, so it is
 * read without the lock. It holds no secret: neither an address nor a key.
 *
 * It is taken in short slices, between which traffic goes on. So its parts are not of one instant. Ages are in
 * nanoseconds, and may be too high by a tick of the coarse clock.
 */
#ifndef CORE_REPORT_SNAPSHOT_H
#define CORE_REPORT_SNAPSHOT_H

#include "core/peer/peer.h"
#include "mca/arena.h"

#define NO_REPORT_ERROR "no memory is left for a report"

/* What is past these limits is still counted, but not listed. */
enum {
    MAX_LISTED_OPERATIONS = 32,
    MAX_LISTED_TAGS = 32,
    MAX_LISTED_REGIONS = 10000,
    MAX_LISTED_HOLDERS = 256,     /* of one region */
    MAX_LISTED_REMOTE_GROUPS = 8, /* of one peer */
};

/* Operations or messages that are waiting. */
struct backlog {
    uint64_t count, bytes;
    int64_t greatest_age;
};

struct path_entry {
    const char *name; /* such as "smcuda:cma" */
    struct tally tallies[ACTIVITIES];
    struct path_entry *next;
};

/* A peer's remotes for which mcax_remote_path and mcax_remote_path_reason give the same. */
struct remote_group {
    const char *path, *reason;
    size_t count;
    struct remote_group *next;
};

struct peer_entry {
    mcax_peer_t id;
    const char *name;              /* as in messages */
    const char *host, *ip_address; /* the first is any bytes. Either may be "" */
    const char *transport, *state; /* the first may be "" */
    const char *reason;            /* why it is lost, or "" */
    int pid, rank;                 /* 0 and NO_RANK if they are not known */
    int visible_pid;               /* in this PID namespace; 0 if it has none, or the peer is lost */
    enum { PROCESS_UNKNOWN, PROCESS_RUNS, PROCESS_STOPPED } process; /* see snapshot_find_stopped_peers */
    uint64_t failures;
    struct backlog unfinished, queued;
    struct path_entry *paths;
    struct remote_group *remotes;
    bool is_freed; /* since it was copied, so its counts are among those of past peers */
    struct peer_entry *prev, *next;
};

struct op_entry {
    struct op_description description;
    const struct peer_entry *peer; /* NULL if it has none */
    int64_t age;
};

struct tag_entry {
    const struct peer_entry *peer;
    uint64_t tag;
    struct backlog queued;
};

struct holder_entry {
    const struct peer_entry *peer;
    struct holder_entry *next;
};

struct region_entry {
    uint64_t id, size;
    const char *name; /* its first, or "" */
    unsigned access;
    bool has_gpu;
    size_t attaches;
    struct holder_entry *holders; /* of a revoked region, those that have yet to confirm */
    bool is_revoked;
    const char *awaits; /* NULL unless its revocation is unconfirmed */
    int64_t age;        /* of that revocation */
    struct region_entry *prev, *next;
};

struct counter_entry {
    const char *name;
    uint64_t value;
    struct counter_entry *next;
};

struct snapshot {
    const mcax_t *mcax; /* for its constant fields */
    int64_t taken_at;
    struct arena arena;

    struct peer_entry *peers, **peer_slots; /* the second is indexed like the context's table, and has gaps */
    size_t peer_count, peer_slot_count;
    const char *losses[RECENT_LOSSES]; /* why the latest peers that have been freed were lost, newest first */
    size_t loss_count;

    /* Of the whole context, including the peers that have been freed. */
    struct path_entry *paths;
    uint64_t failures;
    struct backlog unfinished, queued;

    struct op_entry ops[MAX_LISTED_OPERATIONS]; /* the oldest, oldest first */
    size_t op_count;
    struct tag_entry tags[MAX_LISTED_TAGS]; /* likewise */
    size_t tag_count;

    struct region_entry *regions; /* the unconfirmed revocations come first */
    size_t region_count, listed_regions, unconfirmed_count;

    struct counter_entry *counters;
    size_t slices;
    int64_t longest_slice; /* for which the lock was held */
};

/* Call without the lock. Returns NULL, with the error message set, when out of memory. */
struct snapshot *snapshot_take(mcax_t *mcax);
/* Sets each peer's `process`. Call without the lock, since it reads a file of /proc for each peer on this machine. */
void snapshot_find_stopped_peers(struct snapshot *snapshot);
/* Accepts NULL. */
void snapshot_free(struct snapshot *snapshot);

/* NULL if that peer is not in it. */
struct peer_entry *snapshot_find_peer(const struct snapshot *snapshot, mcax_peer_t id);
/* NULL if the list has no path of that name. */
struct path_entry *snapshot_find_path(struct path_entry *list, const char *name);

#endif
