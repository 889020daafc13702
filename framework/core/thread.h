/*
 * What mcax knows of each thread. Records are never freed, so anyone may look at one without a lock; a thread that
 * exits leaves its record to a later one.
 */
#ifndef CORE_THREAD_H
#define CORE_THREAD_H

#include "core/base.h"

struct thread {
    /* Plain stores announce these two. Whoever needs to trust them pays, with threads_barrier. */
    _Alignas(CACHE_LINE) _Atomic(const void *) inside; /* the lock that it holds by bias */
    _Atomic(const void *) touching;                    /* the remote whose mapping it uses without the lock */

    _Atomic uint32_t is_asleep; /* a futex */
    atomic_bool is_taken;

    unsigned lane; /* from here on, the thread's own */
    unsigned callback_depth;
    bool shares_core;
    unsigned yields, yields_to_skip;
    long switches;
};

extern _Thread_local struct thread *this_thread;
struct thread *thread_adopt(void);

static inline struct thread *thread_self(void)
{
    return likely(this_thread) ? this_thread : thread_adopt();
}

/* Returns whether threads_barrier works. It is quick only while the process has one thread, or the second time. */
bool threads_enable_barrier(void);
/* Acts as a full fence in every thread of this process. */
void threads_barrier(void);
/* Waits until `hazard`, which another thread holds briefly, no longer names `object`. */
void thread_await_release(_Atomic(const void *) *hazard, const void *object);
/* The same for every thread's `touching`. */
void threads_await_release(const void *object);

/* Sleeps while `is_asleep` is set, until `deadline` at most. */
void thread_sleep(struct thread *thread, int64_t deadline);
/* After `is_asleep` was cleared. */
void thread_wake(struct thread *thread);
/* Offers the core to whoever else wants it, and learns whether someone does. */
void thread_yield(struct thread *thread);

#endif
