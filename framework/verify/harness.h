/* What a case is written with. A failed expectation reports itself on stderr and ends its process. */
#ifndef BEHAVIOUR_HARNESS_H
#define BEHAVIOUR_HARNESS_H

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

/* The first is sent at once by any transport. The second is past every threshold, and past eager_budget. */
#define SMALL ((size_t)24)
#define LARGE (5 * MIB + 3)

/* ---- Expectations (expect.c) ---- */

#define TEXT_OF(token) #token
#define PLACE_AT(line) __FILE__ ":" TEXT_OF(line)
/* Marked before the call, so that a thread that hangs can say where. */
#define AT_THIS_LINE(expression) (mark_place(PLACE_AT(__LINE__)), (expression))

#define EXPECT(condition) (AT_THIS_LINE(condition) ? (void)0 : fail_at(PLACE_AT(__LINE__), "expected %s", #condition))
#define EXPECT_EQUAL(expected, actual) \
    expect_equal(PLACE_AT(__LINE__), #actual, (uint64_t)(expected), AT_THIS_LINE((uint64_t)(actual)))
#define EXPECT_BELOW(limit, actual) \
    expect_below(PLACE_AT(__LINE__), #actual, (int64_t)(limit), AT_THIS_LINE((int64_t)(actual)))
#define EXPECT_TEXT(expected, actual) expect_text(PLACE_AT(__LINE__), #actual, expected, AT_THIS_LINE(actual))
/* Gives the status. */
#define EXPECT_EITHER(one, other, call) expect_status(PLACE_AT(__LINE__), #call, one, other, AT_THIS_LINE(call))
#define EXPECT_STATUS(status, call) expect_status(PLACE_AT(__LINE__), #call, status, status, AT_THIS_LINE(call))
#define OK(call) expect_status(PLACE_AT(__LINE__), #call, MCAX_OK, MCAX_OK, AT_THIS_LINE(call))
/* The call must also leave a sentence of its own in mcax_last_error. */
#define EXPECT_REFUSAL(side, status, call) \
    (plant_stale_error((side)->mcax), EXPECT_STATUS(status, call), expect_new_error(PLACE_AT(__LINE__), #call))

void mark_place(const char *place);
_Noreturn void fail_at(const char *place, const char *format, ...) __attribute__((format(printf, 2, 3)));
void expect_equal(const char *place, const char *what, uint64_t expected, uint64_t actual);
void expect_below(const char *place, const char *what, int64_t limit, int64_t actual);
void expect_text(const char *place, const char *what, const char *expected, const char *actual);
mcax_status_t expect_status(const char *place, const char *call, mcax_status_t one, mcax_status_t other,
                            mcax_status_t actual);
void plant_stale_error(mcax_t *mcax);
void expect_new_error(const char *place, const char *call);

/* What this thread is at, such as the size in a loop. A failure quotes the latest. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* For the lead, on a machine that cannot stage the case. */
_Noreturn void skip_case(const char *reason);

/* ---- The run (plan.c, supervisor.c) ---- */

extern const struct configuration *this_configuration;
extern const struct behaviour *this_case;

bool is_full_run(void);
/* A number of rounds: `reduced`, or ten times that in a full run. */
unsigned rounds(unsigned reduced);

/* ---- Time (expect.c) ---- */

/* Long enough that what should not happen would have had its chance. */
enum { MOMENT_MS = 30 };

/* A timeout that only a fault can reach. */
int patience_ms(void);
/* The same clock in every process. */
int64_t now_ms(void);
void sleep_ms(int duration);

/* For a state that must come about soon, but that nothing announces. */
#define EXPECT_SOON(condition)                                                              \
    for (int64_t give_up = now_ms() + patience_ms(); !AT_THIS_LINE(condition); sleep_ms(1)) \
    (now_ms() < give_up ? (void)0 : fail_at(PLACE_AT(__LINE__), "waited in vain for %s", #condition))

/* ---- Sides (side.c) ---- */

enum { MAX_TEXT = 2048 };

/* One end of a pair. A lead with several peers has one for each. */
struct side {
    mcax_t *mcax;
    mcax_completion_t *done;          /* for the case to use */
    const struct memory_kind *memory; /* what buffer_new allocates */
    mcax_peer_t peer;                 /* the other side, once connected */
    char address[MAX_TEXT];           /* the other side's */
    unsigned number;                  /* the pair's, from 0 */
    unsigned thread;                  /* from 0, in start_threads */
    int channel;                      /* to the other side, around the library */
    pid_t pid;                        /* the peer's process, for the lead; 0 once it has ended */
};

/* With the configuration's settings, the case's, and `extra_setting` unless it is NULL. */
void open_context(struct side *side, const char *extra_setting);
void close_context(struct side *side);
/* Both sides call these. The lead alone connects, and the peer learns the id from a first message. */
void exchange_addresses(struct side *side);
void connect_sides(struct side *side);

/* Starts one more process in the case's peer function, and gives the lead's side of that pair. */
struct side start_peer(const struct side *lead, unsigned number);
/* Waits for the peer function to return, then for the process to close its context and end well. */
void dismiss_peer(struct side *side);
/* Each returns once the signal has taken effect. */
void kill_peer(struct side *side);
void stop_peer(struct side *side);
void resume_peer(struct side *side);

/* The channel. None of these calls the library. */
void tell(struct side *side, uint64_t value);
uint64_t hear(struct side *side);
void tell_text(struct side *side, const char *text);
void hear_text(struct side *side, char text[MAX_TEXT]);
bool has_news(struct side *side);
/* Returns once the other side has called it too. */
void meet(struct side *side);

/* A peer function for a process that only has to exist. */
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
void in_threads(const struct side *side, unsigned count, void (*function)(struct side *));

/* ---- Buffers (buffer.c) ---- */

/* Cases never touch a buffer's bytes themselves, so a kind need not be addressable by the CPU. */
struct memory_kind {
    void *(*allocate)(mcax_t *mcax, size_t size);
    void (*release)(mcax_t *mcax, void *memory);
    void *(*copy)(void *to, const void *from, size_t size); /* between this kind and the host, either way */
};

extern const struct memory_kind heap_memory, library_memory, gpu_memory;
/* Starts the driver, as an application that has GPU memory would have. */
void start_gpu(void);

/* `size` bytes, aligned as malloc's are, with guard bytes on both sides. */
struct buffer {
    char *data;
    size_t size;
    const struct memory_kind *kind;
    mcax_t *mcax;
    struct buffer *prev, *next;
};

/* A seed names an endless pattern of bytes. Any number is one; these have a fixed use. */
enum { BLANK = 1000000000, GUARD, OWNERS, HOLDERS };

/* A buffer that the case does not free lasts until its process ends or, if from the library, its context does. */
struct buffer *buffer_new(const struct side *side, size_t size, uint64_t seed);
void buffer_free(struct buffer *buffer);
void fill(struct buffer *buffer, uint64_t seed);
void fill_part(struct buffer *buffer, size_t offset, size_t size, uint64_t seed);

/* Each describes the first wrong byte on stderr. The first two also look at the guards. */
bool holds(const struct buffer *buffer, uint64_t seed);
/* These bytes hold the pattern from `position` on. */
bool part_holds(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed, uint64_t position);
bool host_holds(const void *data, size_t size, uint64_t seed);

/* ---- Steps that many cases take (steps.c) ---- */

/* Both sides of every power of two up to 4 MiB, then a large one; or, in a GIGABYTES case, past 2 and 4 GiB. */
size_t size_count(void);
size_t size_at(size_t index);
/* Tiny to medium sizes, in an order that keeps changing protocol. */
size_t mixed_size(size_t index);

mcax_completion_t *new_completion(const struct side *side);
mcax_status_t await(mcax_completion_t *done);
/* The result of an operation that may fail either as it starts or later. */
mcax_status_t outcome(mcax_status_t started, mcax_completion_t *done);

/* These two start an operation on side->done, with a new buffer. */
struct buffer *start_send(struct side *side, uint64_t tag, size_t size, uint64_t seed);
struct buffer *start_recv(struct side *side, uint64_t tag, size_t capacity);
/* These two wait, and the second checks all that it gets. */
void send_pattern(struct side *side, uint64_t tag, size_t size, uint64_t seed);
void recv_pattern(struct side *side, uint64_t tag, size_t size, uint64_t seed);
void await_arrival(struct side *side, uint64_t tag);
bool nothing_arrives(struct side *side, uint64_t tag);
void await_loss(struct side *side);
/* Both sides call it: a message goes each way. */
void exchange_messages(struct side *side, size_t size);

struct offer {
    struct buffer *buffer;
    mcax_region_t *region;
};

enum { READ_WRITE = MCAX_READ | MCAX_WRITE };

/* Registers the bytes and tells the key. */
mcax_region_t *share(struct side *side, void *memory, size_t size, unsigned access);
/* Shares a new buffer, filled with OWNERS. */
struct offer offer_region(struct side *side, size_t size, unsigned access);
/* The configuration's, or its stand-in where this process may not read the other side's memory. */
const char *expected_path(const struct side *side);
/* Hears a key, attaches, and checks the path. */
mcax_remote_t *attach_offer(struct side *side);
/* Reads OWNERS from all of it, writes HOLDERS, reads that back, and puts OWNERS back. */
void read_and_write(struct side *side, mcax_remote_t *remote);
/* A peer function: offers a LARGE region, and makes no further call. */
void own_region(struct side *side);

bool is_lead(const struct side *side);
/* For both sides of a BARE case. */
void open_and_connect(struct side *side, const char *extra_setting);
uint64_t counter_of(const struct side *side, const char *name);
bool is_one_word(const char *text);
/* A number from /proc/self/status, such as "VmRSS" (in KiB) or "Threads". */
int64_t process_status(const char *field);

/* ---- holdings.c ---- */

struct holdings {
    size_t descriptors, mappings, threads;
};

struct holdings holdings(void);
void expect_no_more_than(struct holdings before);
/* Tells each one's file to `listener`, unless that is NULL. Private mappings are mostly the allocator's. */
size_t count_shared_mappings(struct side *listener);

#endif
