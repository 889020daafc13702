/*
 * The functions and macros that test cases are written with. suite.h explains cases, configurations, the lead and its
 * peers. The functions here check their own results: a failed expectation prints a message to stderr and ends its
 * process, which fails the case.
 */
#ifndef VERIFY_HARNESS_H
#define VERIFY_HARNESS_H

#include "suite.h"

#include <mcax.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/*
 * Message sizes. Every btl sends SMALL eagerly. LARGE is past every size threshold and past eager_budget, so it always
 * takes the rendezvous protocol.
 */
#define SMALL ((size_t)24)
#define LARGE (5 * MIB + 3)

/* ---- Expectations (expect.c) ---- */

#define TEXT_OF(token) #token
#define PLACE_AT(line) __FILE__ ":" TEXT_OF(line)
/* Records a step's text and source line before it evaluates `expression`, so that a thread that hangs can report it. */
#define STEP(text, expression) (mark_step(PLACE_AT(__LINE__), text), (expression))

#define EXPECT(condition) \
    (STEP(#condition, condition) ? (void)0 : fail_at(PLACE_AT(__LINE__), "expected %s", #condition))
#define EXPECT_EQUAL(expected, actual) \
    expect_equal(PLACE_AT(__LINE__), #actual, (uint64_t)(expected), STEP(#actual, (uint64_t)(actual)))
#define EXPECT_BELOW(limit, actual) \
    expect_below(PLACE_AT(__LINE__), #actual, (int64_t)(limit), STEP(#actual, (int64_t)(actual)))
#define EXPECT_TEXT(expected, actual) expect_text(PLACE_AT(__LINE__), #actual, expected, STEP(#actual, actual))
/* These three check the status of a call, and evaluate to that status. */
#define EXPECT_EITHER(one, other, call) expect_status(PLACE_AT(__LINE__), #call, one, other, STEP(#call, call))
#define EXPECT_STATUS(status, call) expect_status(PLACE_AT(__LINE__), #call, status, status, STEP(#call, call))
#define OK(call) expect_status(PLACE_AT(__LINE__), #call, MCAX_OK, MCAX_OK, STEP(#call, call))
/* Like EXPECT_STATUS, and also checks that the call sets a new error message for mcax_last_error. */
#define EXPECT_ERROR(side, status, call) \
    (plant_stale_error((side)->mcax), EXPECT_STATUS(status, call), expect_new_error(PLACE_AT(__LINE__), #call))

/* Used by the macros above. `place` is a "file:line" string literal. */
void mark_step(const char *place, const char *text);
_Noreturn void fail_at(const char *place, const char *format, ...) __attribute__((format(printf, 2, 3)));
void expect_equal(const char *place, const char *what, uint64_t expected, uint64_t actual);
void expect_below(const char *place, const char *what, int64_t limit, int64_t actual);
void expect_text(const char *place, const char *what, const char *expected, const char *actual);
mcax_status_t expect_status(const char *place, const char *call, mcax_status_t one, mcax_status_t other,
                            mcax_status_t actual);
void plant_stale_error(mcax_t *mcax);
void expect_new_error(const char *place, const char *call);

/* Sets the text that this thread's failure messages end with, such as the size that a loop has reached. */
void set_failure_note(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Ends the case as skipped, on a machine that lacks what it needs. Only the lead may call it. */
_Noreturn void skip_case(const char *reason);

/* ---- The run (plan.c, supervisor.c) ---- */

extern const struct configuration *this_configuration;
extern const struct test_case *this_case;

/* Whether MCAX_TEST_FULL=1 is set, as `mcax verify --full` does. */
bool is_full_run(void);
/* Whether the peers are on another machine than the lead, as under `mcax verify --remote`. */
bool is_remote_run(void);
/* A loop count: `reduced` in a normal run, and ten times that in a full run. */
unsigned rounds(unsigned reduced);
/* The N of MCAX_TEST_THINNING, or 1. Slow builds use only every Nth configuration, and inject every Nth fault. */
unsigned thinning(void);
/* The next number below `below` of the pseudo-random sequence whose state is *state. Any value is a valid seed. */
uint64_t random_below(uint64_t *state, uint64_t below);

/* ---- Time (expect.c) ---- */

/* How long a case waits to check that something does not happen. */
enum { MOMENT_MS = 30 };

/* The timeout for waits that should succeed. It is so long that reaching it means a hang. */
int patience_ms(void);
/* CLOCK_MONOTONIC, so times from different processes can be compared. */
int64_t now_ms(void);
void sleep_ms(int duration);

/* Polls every millisecond until `condition` is true, and fails after patience_ms(). */
#define EXPECT_SOON(condition)                                                                  \
    for (int64_t give_up = now_ms() + patience_ms(); !STEP(#condition, condition); sleep_ms(1)) \
    (now_ms() < give_up ? (void)0 : fail_at(PLACE_AT(__LINE__), "timed out waiting for %s", #condition))

/* ---- Sides (side.c) ---- */

enum { MAX_TEXT = 2048 };

/*
 * One process's view of a pair of lead and peer. A lead with several peers has a side for each, and they share its
 * context. Besides mcax, the pair is joined by the channel: a socket that cases use to synchronise and to pass keys
 * without calling the library.
 */
struct side {
    mcax_t *mcax;
    mcax_completion_t *done;          /* a completion for the case to use */
    const struct memory_kind *memory; /* what buffer_new allocates */
    mcax_peer_t peer;                 /* the other side, once connected */
    char address[MAX_TEXT];           /* the other side's address */
    unsigned number;                  /* the peer's number, from 0 */
    unsigned thread;                  /* the thread's index under start_threads(), from 0 */
    int channel;                      /* this side's end of the channel */
    pid_t pid;                        /* in the lead, the peer's process until it is reaped; otherwise 0 */
};

/* Sets side->mcax and side->done. Applies the configuration's settings, the case's, and `extra_setting` if not NULL. */
void open_context(struct side *side, const char *extra_setting);
void close_context(struct side *side);
/* Both sides call this. It sets side->address. */
void exchange_addresses(struct side *side);
/* Both sides call this. The lead connects, and the peer learns the lead's id from a first message. */
void connect_sides(struct side *side);

/* Starts a process that runs the case's peer function, and returns the lead's side of the new pair. */
struct side start_peer(const struct side *lead, unsigned number);
/* Waits for the peer function to return, then for the process to close its context and exit with status 0. */
void dismiss_peer(struct side *side);
/* These send SIGKILL, SIGSTOP and SIGCONT. The first two wait until the peer has died or stopped. */
void kill_peer(struct side *side);
void stop_peer(struct side *side);
void resume_peer(struct side *side);

/* Blocking, ordered sends and receives on the channel. They do not call mcax, so they drive no progress. */
void channel_send(struct side *side, uint64_t value);
uint64_t channel_recv(struct side *side);
void channel_send_text(struct side *side, const char *text);
void channel_recv_text(struct side *side, char text[MAX_TEXT]);
/* Whether a receive on the channel would return at once. */
bool channel_is_readable(struct side *side);
/* A barrier on the channel: returns once the other side has called it too. */
void channel_barrier(struct side *side);

/* A peer function that does nothing. The harness keeps the peer's context open until the lead dismisses it. */
void stand_by(struct side *side);

enum { MAX_THREADS = 8 };

struct threads {
    unsigned count;
    struct worker {
        pthread_t id;
        void (*function)(struct side *side);
        struct side side;
    } workers[MAX_THREADS];
};

/* Each thread gets a copy of `side`, with its own `thread` and `done`. */
void start_threads(struct threads *threads, const struct side *side, unsigned count, void (*function)(struct side *));
void join_threads(struct threads *threads);
/* start_threads(), then join_threads(). */
void in_threads(const struct side *side, unsigned count, void (*function)(struct side *));

/* ---- Buffers (buffer.c) ---- */

/* An allocator for test buffers. The harness reads and writes them through `copy`, so they may be GPU memory. */
struct memory_kind {
    void *(*allocate)(mcax_t *mcax, size_t size);
    void (*release)(mcax_t *mcax, void *memory);
    void *(*copy)(void *to, const void *from, size_t size); /* between this kind and the host, either way */
};

/* Memory from malloc, mcax_alloc and mcax_gpu_alloc. */
extern const struct memory_kind malloc_memory, library_memory, gpu_memory;
/* Initialises the GPU driver, as an application that uses GPU memory would have done before it opens a context. */
void start_gpu(void);
/* Frees every buffer of gpu_memory. No other thread may be running, and no context may still use one of them. */
void free_gpu_buffers(void);
/* The harness calls this last: it frees those buffers, and closes the context that allocated them. */
void stop_gpu(void);

/* `size` bytes, aligned as malloc's are, with guard bytes on both sides. */
struct buffer {
    char *data;
    size_t size;
    const struct memory_kind *kind;
    mcax_t *mcax;
    struct buffer *prev, *next;
};

/*
 * Buffers are filled with pseudo-random patterns, and any number can be a pattern's seed. BLANK marks bytes that no
 * transfer has written yet, and GUARD the guard bytes. TARGET_SEED is the initial content of a region, and
 * INITIATOR_SEED is what an initiator puts there.
 */
enum { BLANK = 1000000000, GUARD, TARGET_SEED, INITIATOR_SEED };

/*
 * Allocates a buffer of the kind side->memory, filled with the pattern `seed`. A case need not free it: it lasts until
 * the case ends or, for mcax_alloc memory, until the context closes.
 */
struct buffer *buffer_new(const struct side *side, size_t size, uint64_t seed);
/* Like buffer_new, but allocates `kind` instead of the side's own kind of memory. */
struct buffer *buffer_of(const struct side *side, const struct memory_kind *kind, size_t size, uint64_t seed);
/* The side's kind of memory, or malloc's if that is GPU memory. Atomics and signals need host memory. */
const struct memory_kind *host_kind(const struct side *side);
void buffer_free(struct buffer *buffer);
void fill(struct buffer *buffer, uint64_t seed);
/* Writes the same bytes to that range as fill() would. */
void fill_part(struct buffer *buffer, size_t offset, size_t size, uint64_t seed);
/* Fills the buffer with the pattern from its byte `position` on. */
void fill_from(struct buffer *buffer, uint64_t seed, uint64_t position);

/*
 * Whether the buffer contains the pattern `seed`, with its guard bytes intact. Prints the first wrong byte to stderr.
 */
bool has_pattern(const struct buffer *buffer, uint64_t seed);
/* Checks only `size` bytes at `offset`, which must match the pattern from its byte `position` on, and the guards. */
bool part_has_pattern(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed, uint64_t position);
/* Checks plain host memory that has no guards, such as the data passed to a callback. */
bool host_has_pattern(const void *data, size_t size, uint64_t seed);
/* Whether each byte is that of one pattern or of the other, as after a transfer that stopped part of the way. */
bool has_either_pattern(const struct buffer *buffer, uint64_t one, uint64_t other);

/* ---- Regions of many ranges (range_set.c) ---- */

/* A region in which each range is a buffer of its own. A pattern runs through the ranges as offsets do. */
struct range_set {
    size_t count, size;
    struct buffer **buffers;
    mcax_region_t *region; /* NULL once the case has deregistered it */
};

/* With MIXED_KINDS, the ranges are in turn of the side's kind of memory, from malloc, and from mcax_alloc. */
enum range_kinds { ONE_KIND, MIXED_KINDS };

/* Allocates ranges of these sizes, fills them with the pattern `seed`, and registers them. */
struct range_set range_set_new(const struct side *side, const size_t *sizes, size_t count, enum range_kinds kinds,
                               uint64_t seed, unsigned access);
/* Registers the ranges again, as a new region. */
void range_set_register(const struct side *side, struct range_set *set, unsigned access);
/* Deregisters the region unless that is NULL, and frees the ranges. */
void range_set_free(struct range_set *set);
void range_set_fill(struct range_set *set, uint64_t seed);
bool range_set_has_pattern(const struct range_set *set, uint64_t seed);
/* Checks the guards, and returns the region's bytes in host memory that the caller frees. */
char *range_set_contents(const struct range_set *set);

/* ---- Steps that many cases share (steps.c) ---- */

/*
 * The sizes that the "every size" cases go through: each power of two up to 4 MiB with its two neighbours, then about
 * 17 MiB. A GIGABYTES case gets two sizes instead, just past 2 GiB and 4 GiB.
 */
size_t size_count(void);
size_t size_at(size_t index);
/* A cycle of sizes from 0 to 300,001 bytes, ordered so that eager and rendezvous messages keep alternating. */
size_t mixed_size(size_t index);

mcax_completion_t *new_completion(const struct side *side);
/* mcax_wait, with the timeout patience_ms(). */
mcax_status_t await(mcax_completion_t *done);
/* mcax_abort, and then await(). */
mcax_status_t abort_and_wait(mcax_completion_t *done);
/*
 * The final status of an operation that may fail at the call or later. `started` is what the call returned. If that is
 * an error, this checks that `done` reports the same one.
 */
mcax_status_t final_status(mcax_status_t started, mcax_completion_t *done);

/* These two start an operation on side->done, and return the new buffer that it uses. */
struct buffer *start_send(struct side *side, uint64_t tag, size_t size, uint64_t seed);
struct buffer *start_recv(struct side *side, uint64_t tag, size_t capacity);
/* A blocking send and receive. The receive checks the message's sender, tag, size and bytes. */
void send_pattern(struct side *side, uint64_t tag, size_t size, uint64_t seed);
void recv_pattern(struct side *side, uint64_t tag, size_t size, uint64_t seed);
/* Waits until a message from the other side is queued, and does not receive it. */
void await_arrival(struct side *side, uint64_t tag);
/* Whether a probe for `tag` from any peer finds nothing within MOMENT_MS. */
bool nothing_arrives(struct side *side, uint64_t tag);
/* Waits until the library reports the other side as lost. */
void await_loss(struct side *side);
/* Both sides call this. Each sends one message and receives the other's. */
void exchange_messages(struct side *side, size_t size);

/* A registered buffer whose key has been sent to the other side. */
struct published_region {
    struct buffer *buffer;
    mcax_region_t *region;
};

enum { READ_WRITE = MCAX_READ | MCAX_WRITE };

/* Registers the memory, and sends the region's key on the channel. */
mcax_region_t *publish_region(struct side *side, void *memory, size_t size, unsigned access);
/* Allocates a buffer filled with TARGET_SEED, and passes it to publish_region(). */
struct published_region publish_new_region(struct side *side, size_t size, unsigned access);
/* The configuration's `path`, or its `path_without_cma` if the kernel denies access to the other side's memory. */
const char *expected_path(const struct side *side);
/* Whether that path has this method, such as "mapped". */
bool has_method(const struct side *side, const char *method);
/* Whether an initiator on that path accesses the target's memory itself. On the others, the target copies each byte. */
bool is_direct(const struct side *side);
/* Receives a key on the channel and attaches it, on whatever path. */
mcax_remote_t *attach_on_any_path(struct side *side);
/* Receives a key on the channel, and passes it to mcax_attach_later. */
mcax_remote_t *attach_published_later(struct side *side);
/* Receives a key on the channel, attaches it, and checks that the remote uses the expected path. */
mcax_remote_t *attach_published(struct side *side);
/* Gets the whole region and checks it for TARGET_SEED, puts INITIATOR_SEED, reads that back, and restores it. */
void read_and_write(struct side *side, mcax_remote_t *remote);
/* The same with strided batches, through a local region of several ranges. */
void read_and_write_batches(struct side *side, mcax_remote_t *remote);
/* A peer function for a passive target: registers a LARGE region, sends its key, and makes no further call. */
void own_region(struct side *side);

/* Calls mcax_arm, and checks that it gives MCAX_OK or MCAX_BUSY, and the same descriptor as before. */
mcax_status_t arm_descriptor(struct side *side);
/* Whether that descriptor turns readable within the timeout. */
bool armed_descriptor_is_readable(int timeout_ms);
/* Arms until no earlier event is pending: mcax_arm succeeds, and the descriptor stays unreadable. */
void arm_until_idle(struct side *side);
/* What an event loop does after it finds no work: it arms, and sleeps in poll unless an event is pending. */
void sleep_until_event(struct side *side);

bool is_lead(const struct side *side);
/* For a BARE case; both sides call it. Opens the context and connects, and in the lead also starts peer 0. */
void open_and_connect(struct side *side, const char *extra_setting);
uint64_t counter_of(const struct side *side, const char *name);
/*
 * For the receiver of `total` small messages, `offered` of which went by rendezvous: checks that few of the first
 * `received` cost a round trip of their own, instead of being prefetched.
 */
void expect_few_round_trips(const struct side *side, size_t received, size_t total, uint64_t offered);
/* Whether `text` is non-empty, printable and free of white space. */
bool is_one_word(const char *text);
/* A number from /proc/self/status, such as "VmRSS" (in KiB) or "Threads". */
int64_t process_status(const char *field);

/* ---- Reports (metrics.c) ---- */

/* The side's mcax_report, which the caller frees. */
char *take_report(const struct side *side, const char *format);
/*
 * Takes a report, and adds up those samples of a Prometheus family whose lines contain the text that `labels_format`
 * gives. Seconds are returned as milliseconds.
 */
uint64_t metric_of(const struct side *side, const char *family, const char *labels_format, ...)
    __attribute__((format(printf, 3, 4)));

/* ---- Leak checks (resource_usage.c) ---- */

/* Counts of this process's open descriptors, writable shared mappings and threads. */
struct resource_usage {
    size_t descriptors, mappings, threads;
};

struct resource_usage count_resources(void);
/* Waits until no count is above its value in `before`, and fails if that does not happen. */
void expect_no_more_than(struct resource_usage before);
/*
 * Counts writable shared mappings. Private ones are ignored, since most are malloc's. If `listener` is not NULL, sends
 * each mapping's file name on that side's channel.
 */
size_t count_shared_mappings(struct side *listener);

#endif
