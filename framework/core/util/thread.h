/*
 * One record for each thread that has called mcax. Records are never freed, so any thread may read another's atomic
 * fields without a lock. The record of a thread that exits, and so its lane, goes to a later thread.
 */
#ifndef CORE_UTIL_THREAD_H
#define CORE_UTIL_THREAD_H

#include "core/util/backoff.h"

#include <pthread.h>

enum { CACHED_HOST_RANGES = 4 };

/* Addresses that a thread knows to be host memory; see mem/known_memory.h. */
struct host_cache {
    struct host_range {
        uintptr_t start, size;
    } stack, ranges[CACHED_HOST_RANGES];
    uint64_t epoch; /* of `ranges` */
    bool has_sought_stack;
};

/*
 * The thread that a record now belongs to, if any. The progress thread and the helper threads are the library's. They
 * start no operation, so the lane in their record stays unused.
 */
enum thread_kind { THREAD_NONE, THREAD_OF_APPLICATION, THREAD_OF_LIBRARY };

struct thread {
    /*
     * Two hazard pointers. The thread sets them with plain stores and no fence, so another thread must call
     * threads_membarrier before it trusts what it reads here.
     */
    _Alignas(CACHE_LINE) _Atomic(const void *) held_by_bias; /* the biased lock that it holds without the mutex */
    _Atomic(const void *) mapping_in_use;                    /* the remote whose mapping it uses without the lock */

    _Atomic uint32_t is_asleep; /* a futex */
    _Atomic enum thread_kind kind;

    /* Only the thread itself uses the rest. */
    unsigned lane; /* its number, from 1. A btl keeps the packets of one lane in order */
    unsigned callback_depth;
    bool holds_mutex;        /* of a biased lock; only for mcax_thread_may_block */
    bool is_progress_thread; /* likewise */
    struct host_cache host_cache;
    struct backoff backoff;
    bool has_slept_long;              /* its latest sleep outlasted a lease */
    int64_t looking_since, looked_at; /* the start and the end so far of a run of looks; see wait.c */
    int64_t overdue_wait_ended_at;    /* of its latest call that warn_after has logged, or 0; see listed_wait.c */
};

/* NULL until the thread's first thread_self. */
extern _Thread_local struct thread *this_thread;
struct thread *thread_register(enum thread_kind kind);

static inline struct thread *thread_self(void)
{
    return likely(this_thread) ? this_thread : thread_register(THREAD_OF_APPLICATION);
}

/*
 * Returns whether threads_membarrier is available. The first call is slow if the process already has several threads.
 */
bool threads_enable_membarrier(void);
/* Acts as a full fence in every thread of this process. */
void threads_membarrier(void);
/* Waits until another thread's hazard pointer no longer points to `object`. Threads hold those only briefly. */
void hazard_await_release(_Atomic(const void *) *hazard, const void *object);
/* Waits until no thread's `mapping_in_use` points to `object`. */
void threads_await_mapping_release(const void *object);
/* Whether that would have to wait. */
bool threads_use_mapping(const void *object);

/*
 * Starts one of the library's own threads, which takes none of the application's signals. Sets errno if it fails.
 * `run` must begin with thread_register(THREAD_OF_LIBRARY).
 */
bool thread_spawn(pthread_t *id, void *(*run)(void *), void *arg);

/* Sleeps until `is_asleep` is cleared or `deadline` has passed. */
void thread_sleep(struct thread *thread, int64_t deadline);
/* Wakes a thread whose `is_asleep` the caller has cleared. */
void thread_wake(struct thread *thread);

#endif
