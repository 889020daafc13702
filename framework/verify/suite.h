/*
 * The interface between the suite of cases and a program that runs it, such as `mcax verify` or the Check runner.
 *
 * A case (struct test_case) tests one guarantee of mcax.h. A configuration selects a btl (a transport plugin) and a
 * kind of memory. The program defines a list of each, and calls case_run() for every pair that applies.
 *
 * The calling process is the supervisor. It starts the case's first process, the lead, which starts the peers and may
 * stop or kill them. harness.h has the functions that cases are written with. The suite uses no test framework, and
 * only the installed headers of the library.
 */
#ifndef VERIFY_SUITE_H
#define VERIFY_SUITE_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_SETTINGS = 3 };

struct memory_kind;
struct side;
struct test_case;

/*
 * A btl, its settings and a kind of memory, which together select one data path. To run every case on a new transport
 * or path, add a configuration.
 */
struct configuration {
    const char *name;
    const char *settings[MAX_SETTINGS]; /* "name=value", passed to mcax_open */
    const char *variable;               /* NULL, or a "NAME=value" to put in each process's environment */
    const struct memory_kind *memory;
    const char *transport;        /* what mcax_peer_transport must return; NULL accepts any */
    const char *path;             /* what mcax_remote_path must return; NULL accepts any */
    const char *path_without_cma; /* replaces `path` where process_vm_readv is forbidden; may be NULL */
    bool is_self;                 /* the peer is a thread in the lead's process, and shares its context */
    bool fails_mid_transfer_kill; /* the path is known to fail KILLS_MID_TRANSFER cases, which are skipped */
    /* Outside a full run, the test programs run each case in only one of a btl's configurations that have this set. */
    bool takes_turns;
    bool is_full_only; /* the test programs run it only in a full run, or if it is named */
    /* NULL, or the tables of cases that do not apply to it, ending with NULL. */
    const struct test_case *const *skipped_tables;
};

enum case_flag {
    THREADED = 1 << 0,           /* tests concurrent calls, so it also runs under ThreadSanitizer */
    SELF = 1 << 1,               /* also runs in is_self configurations */
    ONCE_PER_BTL = 1 << 2,       /* independent of the data path: runs only in each btl's first configuration */
    GIGABYTES = 1 << 3,          /* uses the sizes past 2 and 4 GiB, and runs only under MCAX_TEST_FULL=1 */
    UNCONNECTED = 1 << 4,        /* the sides start with each other's address, but are not connected */
    BARE = 1 << 5,               /* the harness opens no context and starts no peer; the case does both */
    NO_GPU_INIT = 1 << 6,        /* the harness does not initialise the GPU driver before the case */
    KILLS_MID_TRANSFER = 1 << 7, /* a peer is killed or disconnected in the middle of a transfer */
    FULL_ONLY = 1 << 8,          /* is slow or measures time, and so runs only under MCAX_TEST_FULL=1 */
    FIRST_ONLY = 1 << 9,         /* runs only in the program's first configuration */
    FAR_PEERS = 1 << 10,         /* the control link is TCP, so mcax takes the peers for other machines */
    ONE_MACHINE = 1 << 11,       /* the sides share pids, files or a clock, so `mcax verify --remote` leaves it out */
};

/*
 * One test case. `lead` and `peer` run at the same time, each in its own process. Unless a flag says otherwise, the
 * harness first opens a context in each process and connects the two. `name` selects the case on the command line, and
 * `description` states the guarantee that it tests, and is printed with its result.
 */
struct test_case {
    const char *name;
    const char *description;
    void (*lead)(struct side *side);
    void (*peer)(struct side *side);    /* NULL if the case needs no peer */
    unsigned flags;                     /* of enum case_flag */
    unsigned variant;                   /* a parameter for functions that several cases share */
    const char *settings[MAX_SETTINGS]; /* passed to mcax_open after the configuration's */
};

/*
 * The program defines these two. `configurations` and each table of cases end with a zeroed row, and `case_tables` ends
 * with NULL.
 */
extern struct configuration configurations[];
extern const struct test_case *const case_tables[];
/* Only in programs that link cases/all.c: the name of each of those tables, for `mcax verify --group`. */
extern const char *const group_names[];

/* These two count through all configurations and all cases, and return NULL past the last one. */
const struct configuration *configuration_at(size_t index);
const struct test_case *case_at(size_t index);
bool is_first_of_transport(const struct configuration *configuration);
/* Whether the case's flags let it run in this configuration. */
bool case_applies(const struct test_case *test_case, const struct configuration *configuration);

enum case_result { PASSED, FAILED, SKIPPED };

/*
 * Runs one case, and kills any of its processes that remain. Sets *transcript to what they wrote to stderr; the caller
 * frees it. Not thread-safe.
 */
enum case_result case_run(const struct test_case *test_case, const struct configuration *configuration,
                          char **transcript);

/*
 * Call this first in main. The supervisor starts a case's processes by executing this program again with --role. In
 * such a process, this function runs the lead or the peer and exits; otherwise it returns at once. `extra` is NULL, or
 * one more case that is in no table.
 */
void play_role_if_asked(int argc, char **argv, const struct test_case *extra);

#endif
