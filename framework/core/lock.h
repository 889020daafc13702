/*
 * A mutex that becomes biased to a thread that takes it many times in a row. That thread then locks and unlocks with
 * plain loads and stores; another takes the bias away under the mutex, and pays for both with threads_barrier.
 * A thread holds one such lock at a time.
 */
#ifndef CORE_LOCK_H
#define CORE_LOCK_H

#include "core/thread.h"

#include <pthread.h>

struct lock {
    _Atomic(struct thread *) favourite;
    _Atomic unsigned contenders;
    bool has_barrier; /* without it there is no bias */

    pthread_mutex_t mutex;
    const struct thread *latest; /* under the mutex */
    unsigned streak;
};

void lock_init(struct lock *lock);
void lock_destroy(struct lock *lock);
void lock_take_slowly(struct lock *lock, struct thread *thread);

static inline void lock_take(struct lock *lock, struct thread *thread)
{
    atomic_store_explicit(&thread->inside, lock, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst); /* pairs with the barrier in revoke_bias */
    if (unlikely(atomic_load_explicit(&lock->favourite, memory_order_acquire) != thread))
        lock_take_slowly(lock, thread);
}

static inline void lock_release(struct lock *lock, struct thread *thread)
{
    if (likely(atomic_load_explicit(&thread->inside, memory_order_relaxed)))
        atomic_store_explicit(&thread->inside, NULL, memory_order_release);
    else
        pthread_mutex_unlock(&lock->mutex);
}

/* For a thread that is going to sleep: the next to come need not pay for a barrier. */
void lock_release_with_bias(struct lock *lock, struct thread *thread);

/* Between releasing and taking again in a loop: a mutex alone would let the loop starve everyone else. */
void lock_stand_back(struct lock *lock);

static inline bool lock_is_wanted(struct lock *lock)
{
    return atomic_load_explicit(&lock->contenders, memory_order_relaxed) != 0;
}

/* While it does, nobody else is waiting for it. */
static inline bool lock_favours(struct lock *lock, const struct thread *thread)
{
    return atomic_load_explicit(&lock->favourite, memory_order_relaxed) == thread;
}

#endif
