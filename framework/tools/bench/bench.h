/*
 * The parts of `mcax bench`.
 *
 * Two processes run the same code over the same cases. The leader keeps the time, prints the results and is the
 * initiator of one-sided operations. The follower answers messages and is their target; messages to the user call it
 * "the second process". Any failure ends the process.
 */
#ifndef MCAX_BENCH_H
#define MCAX_BENCH_H

#include <mcax.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/types.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

enum { TAG_CONTROL, TAG_DATA };

struct bench {
    bool is_quick, is_tsv, is_gpu, is_leader;
    bool is_launched; /* the two processes are the ranks of a PMIx launcher, or `remote_command` has started one */
    const char *remote_command; /* in the leader: NULL, or the shell command that runs `mcax` on another machine */
    char **group_names;         /* from the command line; ends with NULL */
    mcax_t *mcax;
    mcax_peer_t peer;
    mcax_completion_t *done;
    pid_t follower;
    /* the cores that the affinity mask allows; the leader uses the first, and the follower the last */
    int cores[CPU_SETSIZE];
    unsigned core_count;
    const char *group; /* the name of the group that is running */
    const char *const *settings;
};

/* ---- pair.c: the two processes ---- */

/*
 * Connects the two processes and pins each to a core. Without a launcher, the leader first starts this program again,
 * with the same arguments and settings plus `--follower`. With a remote command, it passes no settings.
 */
void pair_start(struct bench *bench, int argc, char **argv, const char *const *settings);
/* Closes the context, waits for the follower if this process started it, and returns an exit status. */
int pair_stop(struct bench *bench);
/* Returns once the other process has called it too. */
void pair_barrier(const struct bench *bench);
/* Pins the calling thread to the core at `index` in `cores`, wrapping round. */
void pair_pin(const struct bench *bench, unsigned index);
/* Pins every thread of this process likewise, including the library's. */
void pair_pin_process(const struct bench *bench, unsigned index);
/* Lets every thread of this process use all of `cores`. */
void pair_unpin_process(const struct bench *bench);
/* The index in `cores` of this process's own core. */
unsigned pair_own_core(const struct bench *bench);
/* Affinity masks: of the core at `index` in `cores`, wrapping round, and of all of them. */
cpu_set_t pair_core(const struct bench *bench, unsigned index);
cpu_set_t pair_all_cores(const struct bench *bench);
/* The name of the transport between the two processes. Aborts if the connection is lost. */
const char *pair_transport(const struct bench *bench);
/* The arguments that run this program again with `settings`, and with `option` inserted after the subcommand argv[0].
 */
char **pair_command_line(const char *const *settings, const char *option, int argc, char **argv);
void pair_free_command_line(char **arguments);

/* Prints an error message and exits. */
__attribute__((format(printf, 1, 2))) _Noreturn void bench_abort(const char *format, ...);
/* Calls bench_abort with the library's error message, unless `status` is MCAX_OK. */
void bench_check(mcax_status_t status);
/* calloc that calls bench_abort on failure. */
void *bench_calloc(size_t count, size_t size);
/* Sleeps until tool_now reaches `time`. */
void bench_sleep_until(double time);

/* ---- helper.c: further processes, which the leader starts and which die with it ---- */

enum helper_role { HELPER_COMPUTE, HELPER_ECHO, HELPER_SEND };

struct helper {
    enum helper_role role;
    pid_t pid;
    int socket; /* a blocking Unix socket to the helper */
};

/* Returns once the helper runs, on `cores`. Until helpers_stop, the death of any child process fails the run. */
struct helper helper_start(const struct bench *bench, enum helper_role role, cpu_set_t cores);
/* Ends the helpers and waits for them. Pass all that are running. */
void helpers_stop(const struct helper *helpers, size_t count);
/* What `mcax bench --helper` runs. Returns an exit status. */
int helper_main(const char *const *settings);

/* Each moves exactly `size` bytes. Once the other end has closed, socket_read_or_end returns false and the rest abort.
 */
void socket_write(int socket, const void *data, size_t size);
void socket_read(int socket, void *data, size_t size);
bool socket_read_or_end(int socket, void *data, size_t size);

/* ---- buffer.c: filling and checking the buffers ---- */

enum memory_kind { MEMORY_MALLOC, MEMORY_MCAX_ALLOC, MEMORY_GPU };

struct buffer {
    enum memory_kind kind;
    char *bytes;
    mcax_t *mcax;
};

/* A run measures every kind of memory from first_kind to last_kind, inclusive. */
static inline enum memory_kind first_kind(const struct bench *bench)
{
    return bench->is_gpu ? MEMORY_GPU : MEMORY_MALLOC;
}

static inline enum memory_kind last_kind(const struct bench *bench)
{
    return bench->is_gpu ? MEMORY_GPU : MEMORY_MCAX_ALLOC;
}

const char *buffer_kind_name(enum memory_kind kind);
/*
 * A new buffer holds a pattern in which each 8-byte word is a function of its offset, so that a missing or misplaced
 * word can be detected. All offsets and sizes are multiples of 8.
 */
struct buffer buffer_create(const struct bench *bench, enum memory_kind kind, size_t size);
/* One of several buffers that together hold the pattern. This one has it from `origin` on. */
struct buffer buffer_create_part(const struct bench *bench, enum memory_kind kind, size_t size, size_t origin);
void buffer_destroy(struct buffer buffer);
void buffer_clear(struct buffer buffer, size_t offset, size_t size);
/* Whether the `size` bytes at `offset` equal the pattern that a new buffer has at `origin`. */
bool buffer_has_pattern(struct buffer buffer, size_t offset, size_t size, size_t origin);
/*
 * Shows how far a transfer into a cleared host buffer has come, without calling the library. It reads the last word of
 * each block of `stride` bytes from `offset` on, and returns the offset of the first block in which that word is still
 * zero, or else `end`. Both offsets are multiples of `stride`.
 */
size_t buffer_peek(struct buffer buffer, size_t offset, size_t end, size_t stride);

/* ---- measure.c: one case, from set-up to its row ---- */

enum flow { TO_FOLLOWER, TO_LEADER, ROUND_TRIP };

struct bench_case {
    const char *operation;
    enum flow flow;
    bool is_one_sided;      /* the follower registers its buffer and only waits */
    bool is_baseline;       /* both buffers are the leader's, and the follower only waits */
    size_t count;           /* how many regions, spans, tags or peers the case involves, or 0 */
    size_t heap_bytes_each; /* the heap memory that each of those items takes */
    size_t resident_growth; /* by how many bytes the leader's resident memory grew at its peak, or 0 */
    const char *variant;    /* what sets the case apart from others of its operation and size, or NULL */
    double ratio;           /* its time divided by that of the row that `ratio_to` names, or 0 */
    const char *ratio_to;
    enum memory_kind memory;
    size_t size;              /* of one operation: a message, a put, a page */
    size_t operations;        /* in one round */
    unsigned threads;         /* in the leader; 0 means 1 */
    size_t buffer_size;       /* 0 means size * operations */
    const mcax_span_t *spans; /* one for each operation; NULL where a round moves the whole buffer */
    void (*run)(const struct bench *bench, const struct bench_case *self, uint64_t rounds);

    /*
     * bench_measure sets these before it calls `run`. A process has a source buffer if it provides the bytes, and a
     * destination buffer if it receives them.
     */
    struct buffer source, destination;
    mcax_remote_t *remote;
};

/* Both processes call this with the same case. The leader prints its row. */
void bench_measure(const struct bench *bench, struct bench_case self);
/* Returns the median, and leaves `seconds` sorted. */
double bench_median(double *seconds, size_t count);
/* One process calls the first of these to get a region, while the other calls the second to get its remote. */
mcax_region_t *bench_register_and_send_key(const struct bench *bench, void *memory, size_t size);
mcax_remote_t *bench_recv_key_and_attach(const struct bench *bench);
/* Their parts. The caller frees the key that it has received. */
void bench_send_key(const struct bench *bench, const mcax_region_t *region);
char *bench_recv_key(const struct bench *bench);

/* ---- turns.c: variants of one operation, measured side by side ---- */

/*
 * Takes `rounds` samples of each of `variants` variants, and stores each variant's median in `medians`. `sample` does
 * the operation once in the given variant, which counts from 0, and returns the seconds that it took.
 */
void bench_take_turns(size_t variants, size_t rounds, double (*sample)(void *arg, size_t variant), void *arg,
                      double *medians);

/* ---- report.c ---- */

void report_heading(const struct bench *bench);
void report_row(const struct bench *bench, const struct bench_case *self, const char *path,
                double seconds_per_operation);
/* Prints two rows for one case: that of mcax's messages, with its ratio, and that of a Unix socket. */
void report_beside_socket(const struct bench *bench, struct bench_case self, const char *transport, double mcax_seconds,
                          double socket_seconds);

/* ---- Groups that do their own timing, without bench_measure. Each has a file of its name ---- */

void measure_costs(const struct bench *bench);
void measure_scale(const struct bench *bench);
void measure_layers(const struct bench *bench);
void measure_strides(const struct bench *bench);
void measure_signals(const struct bench *bench);
void measure_crowded(const struct bench *bench);
void measure_posted(const struct bench *bench);
/* Only the leader calls this, as a part of the group "crowded". */
void measure_fan_in(const struct bench *bench);

/* The work of the helpers HELPER_ECHO and HELPER_SEND. Each returns when the leader closes the socket. */
void crowded_echo(int socket);
void fan_in_send(int socket, const char *const *settings);

/* ---- cases.c ---- */

/* Measures latency. `idle_peers` only labels the row: the caller has connected that many to the leader. */
void measure_ping_pong(const struct bench *bench, size_t size, size_t idle_peers);

struct bench_group {
    const char *name, *summary;
    void (*run)(const struct bench *bench);
    bool is_local; /* it needs host memory, and processes that this command has started and may pin */
};

/* Ends with a NULL name. */
extern const struct bench_group bench_groups[];

#endif
