/*
 * The parts of `mcax bench`. Both processes run the same code over the same cases: the leader keeps the time
 * and prints, and the follower answers messages and owns the regions. Any failure ends the process.
 */
#ifndef MCAX_BENCH_H
#define MCAX_BENCH_H

#include <mcax.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/types.h>

enum { TAG_CONTROL, TAG_DATA };

struct bench {
    bool is_quick, is_tsv, is_gpu, is_leader, is_launched;
    mcax_t *mcax;
    mcax_peer_t peer;
    mcax_completion_t *done;
    pid_t follower;
    int cores[CPU_SETSIZE]; /* those allowed: the leader's first, the follower's last */
    unsigned core_count;
    const char *group; /* now running */
    const char *const *settings;
};

/* ---- pair.c: the two processes ---- */

/* The leader starts this program again with the same arguments and settings, and `--follower`. */
void pair_start(struct bench *bench, int argc, char **argv, const char *const *settings);
/* Returns an exit status. */
int pair_stop(struct bench *bench);
/* Returns once the other process has called it too. */
void pair_meet(const struct bench *bench);
/* Pins the calling thread to the core at `index` in `cores`, wrapping round. */
void pair_pin(const struct bench *bench, unsigned index);

__attribute__((format(printf, 1, 2))) _Noreturn void bench_abort(const char *format, ...);
void bench_must(mcax_status_t status);
/* Zeroed. */
void *bench_calloc(size_t count, size_t size);

/* ---- buffer.c: the only code that touches the bytes ---- */

enum memory_kind { MEMORY_MALLOC, MEMORY_MCAX_ALLOC, MEMORY_GPU };

struct buffer {
    enum memory_kind kind;
    char *bytes;
    mcax_t *mcax;
};

/* The kinds that this run measures are these and those between. */
static inline enum memory_kind first_kind(const struct bench *bench)
{
    return bench->is_gpu ? MEMORY_GPU : MEMORY_MALLOC;
}

static inline enum memory_kind last_kind(const struct bench *bench)
{
    return bench->is_gpu ? MEMORY_GPU : MEMORY_MCAX_ALLOC;
}

const char *buffer_kind_name(enum memory_kind kind);
/* Every 8-byte word of a new buffer tells its own offset. Offsets and sizes are multiples of 8. */
struct buffer buffer_create(const struct bench *bench, enum memory_kind kind, size_t size);
void buffer_destroy(struct buffer buffer);
void buffer_clear(struct buffer buffer, size_t offset, size_t size);
/* Whether these bytes are those that a new buffer has at `origin`. */
bool buffer_came_from(struct buffer buffer, size_t offset, size_t size, size_t origin);

/* ---- measure.c: one case, from set-up to its row ---- */

enum flow { TO_FOLLOWER, TO_LEADER, THERE_AND_BACK };

struct bench_case {
    const char *operation;
    enum flow flow;
    bool is_one_sided; /* the follower registers its buffer and only waits */
    bool is_baseline;  /* both buffers are the leader's, and the follower only waits */
    size_t count;      /* 0, or how many regions, spans, tags or idle peers there are */
    size_t heap_each;  /* the bytes that each of those takes */
    enum memory_kind memory;
    size_t size;              /* of one operation: a message, a put, a page */
    size_t operations;        /* in one round */
    unsigned threads;         /* in the leader; 0 means 1 */
    size_t buffer_size;       /* 0 means size * operations */
    const mcax_span_t *spans; /* one for each operation; NULL where a round moves the whole buffer */
    void (*run)(const struct bench *bench, const struct bench_case *self, uint64_t rounds);

    /* Set for `run`. A process has a source if bytes start there, and a target if they land there. */
    struct buffer source, target;
    mcax_remote_t *remote;
};

void bench_measure(const struct bench *bench, struct bench_case self);
/* Sorts them. */
double bench_median(double *seconds, size_t count);
/* The follower's half gives the region, and the leader's the remote. */
mcax_region_t *bench_offer(const struct bench *bench, void *memory, size_t size);
mcax_remote_t *bench_attach(const struct bench *bench);

/* ---- report.c ---- */

void report_heading(const struct bench *bench);
void report_row(const struct bench *bench, const struct bench_case *self, const char *path,
                double seconds_per_operation);

/* ---- costs.c and scale.c: groups that keep their own time ---- */

void measure_costs(const struct bench *bench);
void measure_scale(const struct bench *bench);

/* ---- cases.c ---- */

/* With `idle_peers` that are connected to the leader already. */
void measure_ping_pong(const struct bench *bench, size_t size, size_t idle_peers);

struct bench_group {
    const char *name, *summary;
    void (*run)(const struct bench *bench);
};

/* Ends with a NULL name. */
extern const struct bench_group bench_groups[];

#endif
