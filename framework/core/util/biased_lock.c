/* The slow paths of the biased lock: granting the bias, and revoking it. */
#include "core/util/biased_lock.h"

/* This many lock operations on the mutex cost about as much as revoking the bias once. */
enum { STREAK_FOR_BIAS = 128 };
enum { MAX_OVERTAKINGS = 64 };

void lock_init(struct lock *lock)
{
    *lock = (struct lock){.has_membarrier = threads_enable_membarrier(),
                          .mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                          .turnstile = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
}

void lock_destroy(struct lock *lock)
{
    pthread_mutex_destroy(&lock->mutex);
    pthread_mutex_destroy(&lock->turnstile);
}

/* After the membarrier, either that thread sees that its bias is gone, or we see that it holds the lock and wait. */
static void revoke_bias(struct lock *lock, struct thread *biased_to)
{
    atomic_store(&lock->biased_to, NULL);
    threads_membarrier();
    hazard_await_release(&biased_to->held_by_bias, lock);
}

static void take_mutex(struct lock *lock)
{
    unsigned overtakings = atomic_load_explicit(&lock->overtakings, memory_order_relaxed);
    if (overtakings < MAX_OVERTAKINGS && pthread_mutex_trylock(&lock->mutex) == 0) {
        if (lock_is_contended(lock))
            atomic_fetch_add_explicit(&lock->overtakings, 1, memory_order_relaxed);
        return;
    }
    atomic_fetch_add_explicit(&lock->contenders, 1, memory_order_relaxed);
    pthread_mutex_lock(&lock->turnstile);
    pthread_mutex_lock(&lock->mutex);
    atomic_fetch_sub_explicit(&lock->contenders, 1, memory_order_relaxed);
    atomic_store_explicit(&lock->overtakings, 0, memory_order_relaxed);
    pthread_mutex_unlock(&lock->turnstile);
}

void lock_take_slowly(struct lock *lock, struct thread *thread)
{
    atomic_store_explicit(&thread->held_by_bias, NULL, memory_order_release);
    take_mutex(lock);
    struct thread *biased_to = atomic_load_explicit(&lock->biased_to, memory_order_acquire);
    if (biased_to)
        revoke_bias(lock, biased_to);

    lock->streak = lock->last_holder == thread ? lock->streak + 1 : 0;
    lock->last_holder = thread;
    if (lock->streak >= STREAK_FOR_BIAS && lock->has_membarrier && !lock_is_contended(lock)) {
        lock->streak = 0;
        atomic_store_explicit(&thread->held_by_bias, lock, memory_order_relaxed);
        atomic_store_explicit(&lock->biased_to, thread, memory_order_relaxed);
        pthread_mutex_unlock(&lock->mutex);
    } else {
        thread->holds_mutex = true;
    }
}

void lock_release_and_unbias(struct lock *lock, struct thread *thread)
{
    /* No other thread can gain the bias while this one holds the lock, so a plain store cannot undo a new bias. */
    if (atomic_load_explicit(&thread->held_by_bias, memory_order_relaxed))
        atomic_store_explicit(&lock->biased_to, NULL, memory_order_release);
    lock_release(lock, thread);
}

/* It blocks instead of calling sched_yield, which could give a time slice to a thread that has no part in this. */
void lock_yield_to_contenders(struct lock *lock)
{
    pthread_mutex_lock(&lock->turnstile);
    pthread_mutex_unlock(&lock->turnstile);
}
