/* The records of threads, and the system calls that fence, put to sleep and wake them. */
#include "core/util/thread.h"

#include "link/loop.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/membarrier.h>
#include <mcax/btl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { BLOCK_THREADS = 64, SPINS_BEFORE_YIELD = 100 };

struct block {
    struct thread threads[BLOCK_THREADS];
    _Atomic(struct block *) next;
};

/* These are global because threads belong to the process, not to a context. */
_Thread_local struct thread *this_thread;
static struct block first_block;
static pthread_key_t exit_key;

static void release_record(void *record)
{
    struct thread *thread = record;
    this_thread = NULL;
    atomic_store(&thread->kind, THREAD_NONE);
}

__attribute__((constructor)) static void create_exit_key(void)
{
    pthread_key_create(&exit_key, release_record);
}

/* When out of memory this returns `block` itself. The caller then retries until memory or a record becomes free. */
static struct block *block_after(struct block *block)
{
    struct block *next = atomic_load(&block->next);
    if (next)
        return next;
    struct block *fresh = aligned_alloc(CACHE_LINE, sizeof *fresh);
    if (!fresh) {
        sched_yield();
        return block;
    }
    memset(fresh, 0, sizeof *fresh);
    if (atomic_compare_exchange_strong(&block->next, &next, fresh))
        return fresh;
    free(fresh);
    return next;
}

struct thread *thread_register(enum thread_kind kind)
{
    struct block *block = &first_block;
    for (unsigned first_lane = 1;;) {
        for (unsigned i = 0; i < BLOCK_THREADS; i++) {
            struct thread *thread = &block->threads[i];
            enum thread_kind found = atomic_load(&thread->kind);
            if (found != THREAD_NONE || !atomic_compare_exchange_strong(&thread->kind, &found, kind))
                continue;
            thread->lane = first_lane + i;
            thread->callback_depth = 0;
            thread->holds_mutex = thread->is_progress_thread = false;
            thread->host_cache = (struct host_cache){0};
            thread->backoff = (struct backoff){0};
            pthread_setspecific(exit_key, thread);
            this_thread = thread;
            return thread;
        }
        struct block *next = block_after(block);
        first_lane += next != block ? BLOCK_THREADS : 0;
        block = next;
    }
}

unsigned mcax_btl_own_lane(void)
{
    const struct thread *thread = thread_self();
    return atomic_load_explicit(&thread->kind, memory_order_relaxed) == THREAD_OF_APPLICATION ? thread->lane : UINT_MAX;
}

/* A library thread that takes over an exited thread's record leaves its lane dead, so btls can free its resources. */
bool mcax_btl_lane_is_live(unsigned lane)
{
    const struct block *block = &first_block;
    for (; block && lane > BLOCK_THREADS; lane -= BLOCK_THREADS)
        block = atomic_load(&block->next);
    return lane == 0 || (block && atomic_load(&block->threads[lane - 1].kind) == THREAD_OF_APPLICATION);
}

bool threads_enable_membarrier(void)
{
    return syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

void threads_membarrier(void)
{
    /*
     * A seccomp filter that was installed after mcax_open may forbid the call. Then wait instead: no store stays in a
     * processor's store buffer for a millisecond.
     */
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) < 0)
        for (int64_t end = clock_now() + MILLISECOND; clock_now() < end;)
            sched_yield();
}

void hazard_await_release(_Atomic(const void *) *hazard, const void *object)
{
    for (unsigned spins = 0; atomic_load(hazard) == object; spins++) {
        if (spins < SPINS_BEFORE_YIELD)
            cpu_relax();
        else /* sched_yield would not let a thread of lower priority run */
            nanosleep(&(struct timespec){.tv_nsec = MICROSECOND}, NULL);
    }
}

void threads_await_mapping_release(const void *object)
{
    for (struct block *block = &first_block; block; block = atomic_load(&block->next))
        for (unsigned i = 0; i < BLOCK_THREADS; i++)
            hazard_await_release(&block->threads[i].mapping_in_use, object);
}

bool threads_use_mapping(const void *object)
{
    for (struct block *block = &first_block; block; block = atomic_load(&block->next))
        for (unsigned i = 0; i < BLOCK_THREADS; i++)
            if (atomic_load(&block->threads[i].mapping_in_use) == object)
                return true;
    return false;
}

void thread_sleep(struct thread *thread, int64_t deadline)
{
    struct timespec until = timespec_of(deadline);
    while (atomic_load(&thread->is_asleep))
        if (syscall(SYS_futex, &thread->is_asleep, FUTEX_WAIT_BITSET_PRIVATE, 1, deadline == INT64_MAX ? NULL : &until,
                    NULL, FUTEX_BITSET_MATCH_ANY) < 0 &&
            errno == ETIMEDOUT)
            return;
}

void thread_wake(struct thread *thread)
{
    syscall(SYS_futex, &thread->is_asleep, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/*
 * The thread blocks every signal but the two that its own faults raise, as on a mapped file that has shrunk. If those
 * were blocked, the kernel would kill the process without running the application's handler.
 */
bool thread_spawn(pthread_t *id, void *(*run)(void *), void *arg)
{
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const int error = pthread_create(id, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error != 0)
        errno = error == EAGAIN ? ENOMEM : error;
    return error == 0;
}
