#include "core/lock.h"

#include <sched.h>

/* By now the mutex has cost about what a revocation will. */
enum { STREAK_FOR_BIAS = 512 };
enum { SPINS_FOR_CONTENDER = 32 };

void lock_init(struct lock *lock)
{
    *lock = (struct lock){.has_barrier = threads_enable_barrier(), .mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
}

void lock_destroy(struct lock *lock)
{
    pthread_mutex_destroy(&lock->mutex);
}

/* After the barrier, either the favourite has seen that it is one no more, or we see that it is inside. */
static void revoke_bias(struct lock *lock, struct thread *favourite)
{
    atomic_store(&lock->favourite, NULL);
    threads_barrier();
    thread_await_release(&favourite->inside, lock);
}

void lock_take_slowly(struct lock *lock, struct thread *thread)
{
    atomic_store_explicit(&thread->inside, NULL, memory_order_release);
    if (pthread_mutex_trylock(&lock->mutex) != 0) {
        atomic_fetch_add_explicit(&lock->contenders, 1, memory_order_relaxed);
        pthread_mutex_lock(&lock->mutex);
        atomic_fetch_sub_explicit(&lock->contenders, 1, memory_order_relaxed);
    }
    struct thread *favourite = atomic_load_explicit(&lock->favourite, memory_order_acquire);
    if (favourite)
        revoke_bias(lock, favourite);

    lock->streak = lock->latest == thread ? lock->streak + 1 : 0;
    lock->latest = thread;
    if (lock->streak >= STREAK_FOR_BIAS && lock->has_barrier && !lock_is_wanted(lock)) {
        lock->streak = 0;
        atomic_store_explicit(&thread->inside, lock, memory_order_relaxed);
        atomic_store_explicit(&lock->favourite, thread, memory_order_relaxed);
        pthread_mutex_unlock(&lock->mutex);
    }
}

void lock_release_with_bias(struct lock *lock, struct thread *thread)
{
    /* Nobody else can become the favourite while we are inside. */
    if (atomic_load_explicit(&thread->inside, memory_order_relaxed))
        atomic_store_explicit(&lock->favourite, NULL, memory_order_release);
    lock_release(lock, thread);
}

void lock_stand_back(struct lock *lock)
{
    for (unsigned spins = 0; spins < SPINS_FOR_CONTENDER && lock_is_wanted(lock); spins++)
        cpu_relax();
    if (lock_is_wanted(lock))
        sched_yield();
}
