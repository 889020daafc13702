/*
 * The behaviour suite as a program sees it: cases, configurations, and how to run one with the other.
 * Nothing behind this header uses a test framework, or more of the library than its installed headers.
 */
#ifndef BEHAVIOUR_SUITE_H
#define BEHAVIOUR_SUITE_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_SETTINGS = 3 };

struct memory_kind;
struct side;

/* One way for bytes to travel. A new transport or path is a new row, and inherits every case. */
struct configuration {
    const char *name;
    const char *settings[MAX_SETTINGS];
    const char *variable; /* NULL, or "NAME=value" for the environment */
    const struct memory_kind *memory;
    const char *transport;        /* what mcax_peer_transport must give; NULL for anything, as with `path` */
    const char *path;             /* what mcax_remote_path must give */
    const char *path_without_cma; /* the same where the kernel forbids process_vm_readv, if it differs */
    bool is_self;                 /* the peer is a thread that shares the lead's context */
    bool is_fragile;              /* known not to survive KILLS_IN_FLOW, and so never the default */
};

enum case_flag {
    THREADED = 1 << 0,      /* about threads, and worth running under ThreadSanitizer */
    SELF = 1 << 1,          /* also holds for a context that talks to itself */
    ANY_PATH = 1 << 2,      /* the path cannot matter, so each transport's first configuration is enough */
    GIGABYTES = 1 << 3,     /* uses the sizes past 2 and 4 GiB, and runs only under MCAX_TEST_FULL=1 */
    UNCONNECTED = 1 << 4,   /* the sides start with each other's address, but no connection */
    BARE = 1 << 5,          /* the sides start with no context, and the lead starts its own peers */
    COLD = 1 << 6,          /* the GPU's driver is left for the case to start */
    KILLS_IN_FLOW = 1 << 7, /* a peer dies, or is cut off, while it moves bytes */
    FULL_ONLY = 1 << 8,     /* it measures time, and so runs only under MCAX_TEST_FULL=1 */
    FIRST_ONLY = 1 << 9,    /* it is about the catalogue's first configuration */
};

/* The lead and each peer run in a process of their own. Unless a flag says otherwise, one peer is connected. */
struct behaviour {
    const char *name;
    const char *promise;
    void (*lead)(struct side *side);
    void (*peer)(struct side *side); /* NULL where the lead is alone */
    unsigned flags;
    unsigned variant; /* tells apart the rows that share their functions */
    const char *settings[MAX_SETTINGS];
};

/* A program's catalogue: configurations and tables of cases, each ending with an empty row. */
extern struct configuration configurations[];
extern const struct behaviour *const case_tables[];

/* NULL past the last. */
const struct configuration *configuration_at(size_t index);
const struct behaviour *behaviour_at(size_t index);
bool behaviour_applies(const struct behaviour *behaviour, const struct configuration *configuration);

enum verdict { PASSED, FAILED, SKIPPED };

/* Leaves no process behind. *transcript is what the processes wrote to stderr, and is the caller's to free. */
enum verdict behaviour_run(const struct behaviour *behaviour, const struct configuration *configuration,
                           char **transcript);

/* A case's processes are copies of this program. Call this first in main: in such a copy, it does not return.
`extra` is NULL, or a case that is in no table. */
void play_role_if_asked(int argc, char **argv, const struct behaviour *extra);

#endif
