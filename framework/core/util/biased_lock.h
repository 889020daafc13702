/*
 * A biased lock. It is an ordinary mutex until one thread has taken it many times in a row. From then on that thread
 * locks and unlocks with plain loads and stores, and no atomic instruction. Any other thread takes the mutex and
 * revokes the bias with membarrier, which supplies the fence that the fast path leaves out.
 *
 * Threads that find the mutex taken queue at a second one, the turnstile, and only the first of them waits for the
 * mutex itself. A running thread may overtake the queue, which saves a context switch, but only so many times for each
 * thread that gets through. So no thread starves.
 *
 * A thread holds at most one such lock at a time. tests/models/lock.pml is the model of this protocol.
 */
#ifndef CORE_UTIL_BIASED_LOCK_H
#define CORE_UTIL_BIASED_LOCK_H

#include "core/util/thread.h"

#include <pthread.h>

struct lock {
    _Atomic(struct thread *) biased_to;
    _Atomic unsigned contenders;  /* threads in the queue */
    _Atomic unsigned overtakings; /* since a thread last came out of the queue */
    bool has_membarrier;          /* without that system call the lock is never biased */

    pthread_mutex_t mutex, turnstile;
    const struct thread *last_holder; /* the mutex guards these two */
    unsigned streak;                  /* how often in a row `last_holder` has taken it */
};

void lock_init(struct lock *lock);
void lock_destroy(struct lock *lock);
void lock_take_slowly(struct lock *lock, struct thread *thread);

static inline void lock_take(struct lock *lock, struct thread *thread)
{
    atomic_store_explicit(&thread->held_by_bias, lock, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst); /* pairs with the membarrier in revoke_bias */
    if (unlikely(atomic_load_explicit(&lock->biased_to, memory_order_acquire) != thread))
        lock_take_slowly(lock, thread);
}

static inline void lock_release(struct lock *lock, struct thread *thread)
{
    if (likely(atomic_load_explicit(&thread->held_by_bias, memory_order_relaxed))) {
        atomic_store_explicit(&thread->held_by_bias, NULL, memory_order_release);
    } else {
        thread->holds_mutex = false;
        pthread_mutex_unlock(&lock->mutex);
    }
}

/* For a thread that is about to sleep. It gives up its bias, so that the next thread need not revoke it. */
void lock_release_and_unbias(struct lock *lock, struct thread *thread);

/* A polling loop calls this between release and take. It returns once a waiting thread has had the lock. */
void lock_yield_to_contenders(struct lock *lock);

static inline bool lock_is_contended(struct lock *lock)
{
    return atomic_load_explicit(&lock->contenders, memory_order_relaxed) != 0;
}

/* While this is true, no other thread waits for the lock: the first to want it clears the bias. */
static inline bool lock_is_biased_to(struct lock *lock, const struct thread *thread)
{
    return atomic_load_explicit(&lock->biased_to, memory_order_relaxed) == thread;
}

#endif
