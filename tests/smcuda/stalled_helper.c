/*
 * An owner that helps with a transfer may be stopped while it holds a chunk. The transfer must then end without it, and
 * the owner must move no byte of it when it resumes.
 *
 * This program defines the two CMA calls itself, so that the owner can stop itself at a chosen point of a chunk.
 */
#include "verify/harness.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE (8 * MIB)
enum { TAG = 1 };

/* A case's variant is one point at which to stop, and any of the flags. */
enum {
    BEFORE_READING_SPANS = 1,
    BEFORE_COPY,
    AFTER_COPY,
    AFTER_FAILED_COPY,
    STOP_POINT = 7,
    PUTS = 1 << 3,
    STOPS_AGAIN = 1 << 4,
    ONLY_THE_THREAD = 1 << 5
};

/* ---- The owner ---- */

static atomic_uint stop_point;

/* Its accesses are relaxed, so that they do not order the helper's copy for ThreadSanitizer. */
static atomic_bool is_thread_paused;

static void stop_if_at(unsigned point)
{
    if (!atomic_compare_exchange_strong_explicit(&stop_point, &point, 0, memory_order_relaxed, memory_order_relaxed))
        return;
    if (!(this_case->variant & ONLY_THE_THREAD)) {
        (void)raise(SIGSTOP);
        return;
    }
    atomic_store_explicit(&is_thread_paused, true, memory_order_relaxed);
    EXPECT_SOON(!atomic_load_explicit(&is_thread_paused, memory_order_relaxed));
}

/* The helper reads a chunk's description in calls of one block, and copies the chunk in a call of several. */
static ssize_t call_cma(const char *name, pid_t pid, const struct iovec *ours, const struct iovec *theirs, size_t count)
{
    __typeof__(process_vm_readv) *call = (__typeof__(process_vm_readv) *)dlsym(RTLD_NEXT, name);
    stop_if_at(count == 1 ? BEFORE_READING_SPANS : BEFORE_COPY);
    /* A call that fails at its second block has the same effect as one that ends after the first. */
    bool fails = count > 1 && stop_point == AFTER_FAILED_COPY;
    ssize_t moved = call(pid, ours, fails ? 1 : count, theirs, count, 0);
    /* A call that fails at the gate moves one byte. A thread that paused there is not stopped, and would be awaited. */
    if (count > 1 && moved > (this_case->variant & ONLY_THE_THREAD ? 1 : 0))
        stop_if_at(fails ? AFTER_FAILED_COPY : AFTER_COPY);
    return moved;
}

#define INTERPOSE(name)                                                                                           \
    __attribute__((visibility("default"))) ssize_t name(pid_t pid, const struct iovec *ours, unsigned long count, \
                                                        const struct iovec *theirs, unsigned long their_count,    \
                                                        unsigned long flags)                                      \
    {                                                                                                             \
        EXPECT(their_count == count && flags == 0);                                                               \
        return call_cma(#name, pid, ours, theirs, count);                                                         \
    }
INTERPOSE(process_vm_readv)  /* NOLINT(readability-inconsistent-declaration-parameter-name) */
INTERPOSE(process_vm_writev) /* NOLINT(readability-inconsistent-declaration-parameter-name) */

/* The thread that receives is the one that helps, so by the time it answers it has done with the stalled chunk. */
static void help_and_stop(struct side *side)
{
    struct buffer *memory = publish_new_region(side, SIZE, READ_WRITE).buffer;
    channel_barrier(side);
    stop_point = this_case->variant & STOP_POINT;
    for (uint64_t seed = 0; OK(mcax_recv(side->mcax, side->peer, TAG, &seed, sizeof seed, NULL, NULL)), seed != 0;) {
        EXPECT(has_pattern(memory, seed));
        if (this_case->variant & STOPS_AGAIN)
            stop_point = this_case->variant & STOP_POINT;
        channel_barrier(side);
    }
}

static void help_until_told(struct side *side)
{
    OK(mcax_recv(side->mcax, side->peer, TAG, &(uint64_t){0}, sizeof(uint64_t), NULL, NULL));
}

/* Says after each get whether the helper has paused in it. Once it has, this thread reuses the memory. */
static void reuse_beside_paused_helper(struct side *side)
{
    struct buffer *memory = publish_new_region(side, SIZE, READ_WRITE).buffer;
    struct threads helper;
    stop_point = this_case->variant & STOP_POINT;
    start_threads(&helper, side, 1, help_until_told);
    channel_barrier(side);
    for (bool is_paused = false; !is_paused; channel_send(side, is_paused)) {
        channel_recv(side);
        is_paused = atomic_load_explicit(&is_thread_paused, memory_order_relaxed);
    }
    fill(memory, BLANK);
    atomic_store_explicit(&is_thread_paused, false, memory_order_relaxed);
    join_threads(&helper);
}

/* ---- The initiator ---- */

/* The kernel checks permission before it checks the address. */
static bool can_use_cma(const struct side *side)
{
    return process_vm_readv(side->pid, &(struct iovec){&(char){0}, 1}, 1, &(struct iovec){NULL, 1}, 1, 0) < 0 &&
           errno == EFAULT;
}

static bool is_stopped(const struct side *side)
{
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)side->pid, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

static uint64_t bytes_copied_here(const struct side *side)
{
    return counter_of(side, "btl_smcuda_cma_bytes") + counter_of(side, "btl_smcuda_mapped_bytes");
}

/* Makes one transfer, and checks what it can. *seed is that of the pattern in the region, and a put changes it. */
static void transfer_once(struct side *side, mcax_remote_t *remote, struct buffer *local, uint64_t *seed)
{
    if (this_case->variant & PUTS) {
        fill(local, ++*seed);
        OK(mcax_put(remote, 0, local->data, SIZE, side->done));
        OK(await(side->done));
        return;
    }
    fill(local, BLANK);
    OK(mcax_get(remote, 0, local->data, SIZE, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(local, *seed));
}

static void tell_owner(struct side *side, uint64_t seed)
{
    OK(mcax_send(side->mcax, side->peer, TAG, &seed, sizeof seed, NULL));
}

static mcax_remote_t *attach_to_helper(struct side *side)
{
    if (!can_use_cma(side))
        skip_case("the kernel refuses CMA, through which the owner helps");
    mcax_remote_t *remote = attach_published(side);
    channel_barrier(side);
    return remote;
}

/* Reuses the buffer, and lets the stopped owner go on. */
static void expect_no_late_byte(struct side *side, struct buffer *local, uint64_t seed)
{
    fill(local, BLANK);
    resume_peer(side);
    tell_owner(side, seed);
    channel_barrier(side);
    EXPECT(has_pattern(local, BLANK));
}

/* The owner helps only if it gets a core before a transfer is over, so both loops may take several. */
static void outlast_stopped_helper(struct side *side)
{
    struct buffer *local = buffer_new(side, SIZE, BLANK);
    mcax_remote_t *remote = attach_to_helper(side);
    uint64_t seed = TARGET_SEED;
    EXPECT_SOON((transfer_once(side, remote, local, &seed), is_stopped(side)));
    EXPECT(counter_of(side, "btl_smcuda_stalled_helpers") > 0);
    transfer_once(side, remote, local, &seed);
    expect_no_late_byte(side, local, seed);

    uint64_t before = 0;
    EXPECT_SOON((before = bytes_copied_here(side), transfer_once(side, remote, local, &seed),
                 bytes_copied_here(side) - before < SIZE));
    tell_owner(side, seed);
    channel_barrier(side);
    tell_owner(side, 0);
}

static void outlast_paused_helper(struct side *side)
{
    struct buffer *local = buffer_new(side, SIZE, BLANK);
    mcax_remote_t *remote = attach_to_helper(side);
    uint64_t seed = TARGET_SEED;
    EXPECT_SOON((transfer_once(side, remote, local, &seed), channel_send(side, 0), channel_recv(side)));
    EXPECT(counter_of(side, "btl_smcuda_stalled_helpers") > 0);
    tell_owner(side, 0);
    EXPECT(has_pattern(local, seed));
}

/* Gets the region, and aborts that if the owner stops meanwhile. Returns whether the abort cut the get short. */
static bool get_until_owner_stops(struct side *side, mcax_remote_t *remote, struct buffer *local)
{
    OK(mcax_get(remote, 0, local->data, SIZE, side->done));
    while (!is_stopped(side))
        if (EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, 0)) == MCAX_OK)
            return false;
    OK(mcax_abort(side->done));
    return EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done)) == MCAX_CANCELLED;
}

/* Returns whether a get was cut short while the owner held one of its chunks. */
static bool abort_once(struct side *side, mcax_remote_t *remote, struct buffer *local)
{
    uint64_t stalls = 0;
    bool was_cut_short = false;
    EXPECT_SOON((stalls = counter_of(side, "btl_smcuda_stalled_helpers"),
                 was_cut_short = get_until_owner_stops(side, remote, local), is_stopped(side)));
    expect_no_late_byte(side, local, TARGET_SEED);
    return was_cut_short && counter_of(side, "btl_smcuda_stalled_helpers") > stalls;
}

static void abort_with_stopped_helper(struct side *side)
{
    struct buffer *local = buffer_new(side, SIZE, BLANK);
    mcax_remote_t *remote = attach_to_helper(side);
    EXPECT_SOON(abort_once(side, remote, local));
    tell_owner(side, 0);
}

/* Each look copies a chunk, so the signal comes at another point of the get in each round. */
static void abort_after_stop_from_outside(struct side *side)
{
    struct buffer *local = buffer_new(side, SIZE, BLANK);
    mcax_remote_t *remote = attach_to_helper(side);
    for (unsigned round = 0; round < rounds(12); round++) {
        OK(mcax_get(remote, 0, local->data, SIZE, side->done));
        for (unsigned look = 0; look < round % 12; look++)
            EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, 0));
        EXPECT(kill(side->pid, SIGSTOP) == 0);
        OK(mcax_abort(side->done));
        EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done));
        expect_no_late_byte(side, local, TARGET_SEED);
    }
    tell_owner(side, 0);
}

#define ABORTED(name, lead, point)                                                                                  \
    {                                                                                                               \
        name, "An aborted get gives its buffer back with its helper stopped, and no byte lands there later.", lead, \
            help_and_stop, THREADED, .variant = (point) | STOPS_AGAIN                                               \
    }

#define STOPPED(name, point)                                                                                      \
    {                                                                                                             \
        name, "A transfer ends whole without its stopped helper, which moves no late byte and then helps again.", \
            outlast_stopped_helper, help_and_stop, THREADED, .variant = (point)                                   \
    }

static const struct test_case cases[] = {
    STOPPED("get_with_helper_stopped_after_claim", BEFORE_READING_SPANS),
    STOPPED("get_with_helper_stopped_before_copy", BEFORE_COPY),
    STOPPED("get_with_helper_stopped_after_copy", AFTER_COPY),
    STOPPED("get_with_helper_stopped_after_failed_copy", AFTER_FAILED_COPY),
    STOPPED("put_with_helper_stopped_before_copy", BEFORE_COPY | PUTS),
    STOPPED("put_with_helper_stopped_after_copy", AFTER_COPY | PUTS),
    {"owner_reuses_memory_beside_paused_helper",
     "Once a get has ended, the owner may write its memory, though the helper has yet to return from its copy.",
     outlast_paused_helper, reuse_beside_paused_helper, THREADED, .variant = AFTER_COPY | ONLY_THE_THREAD},
    ABORTED("abort_with_helper_stopped_before_copy", abort_with_stopped_helper, BEFORE_COPY),
    ABORTED("abort_with_helper_stopped_after_copy", abort_with_stopped_helper, AFTER_COPY),
    ABORTED("abort_with_owner_stopped_at_any_moment", abort_after_stop_from_outside, 0),
    {0},
};

const struct test_case *const case_tables[] = {cases, NULL};

/* An owner that adapts its spinning offers no help on a busy machine. */
#define SETTINGS                            \
    {                                       \
        "btl=smcuda", "adaptive_spin=false" \
    }

struct configuration configurations[] = {
    {"smcuda:cma", SETTINGS, .memory = &malloc_memory, .transport = "smcuda", .path = "smcuda:cma"},
    {"smcuda:mapped", SETTINGS, .memory = &library_memory, .transport = "smcuda", .path = "smcuda:mapped"},
    {0},
};
