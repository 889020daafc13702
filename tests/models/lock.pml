/*
 * A model of the biased lock in framework/core/util/biased_lock.c. It asserts that at most one thread has the lock,
 * and that the first thread in the queue is overtaken only so many times. Spin also checks that there is no deadlock.
 *
 * The thread that has the bias locks by setting its `held_by_bias` flag with a plain store, which may wait in its
 * processor's store buffer for any time. Another thread revokes the bias under the mutex, and issues a membarrier
 * before it reads that flag. A thread that accesses a remote's mapping without the lock follows the same protocol
 * against a revocation.
 *
 * Neither mutex is fair here. So the model shows that some thread gets through the queue, and not in which order.
 *
 * Threads lock for ever, and may stop whenever they do not hold the lock. Each flag that begins with NO_ removes one
 * rule from the protocol, and the search must then fail.
 */
#define THREADS 3
#define NOBODY THREADS
#define MAX_OVERTAKINGS 1

byte biased_to = NOBODY, contenders, overtakings;
/* `held_by_bias` is each thread's flag as that thread sees it; `visible` is the same flag as the others see it. */
bool mutex, turnstile, held_by_bias[THREADS], visible[THREADS];

/* These serve only the assertions. */
byte lock_owners, times_overtaken;
bool is_first_waiting; /* a thread has passed the turnstile, and waits for the mutex */

/* Locking a mutex drains the thread's store buffer. */
inline lock_mutex(m)
{
    !m -> m = true; visible[_pid] = held_by_bias[_pid]
}

/*
 * Other threads may have read `overtakings` just before it reached the limit, so each of them can overtake once more.
 * The count is exact otherwise, since it is written only under the mutex.
 */
inline take_mutex()
{
#ifdef NO_LIMIT
    may_overtake = true;
#else
    may_overtake = overtakings < MAX_OVERTAKINGS;
#endif
    if
    :: atomic {
            may_overtake && !mutex -> lock_mutex(mutex); may_overtake = false;
            times_overtaken = times_overtaken + is_first_waiting;
            assert(times_overtaken <= MAX_OVERTAKINGS + THREADS - 2)
        };
        overtakings = overtakings + (contenders > 0 && overtakings < MAX_OVERTAKINGS)
    :: atomic { !may_overtake || mutex -> may_overtake = false; contenders++; visible[_pid] = held_by_bias[_pid] };
        atomic { lock_mutex(turnstile); is_first_waiting = true };
        atomic { lock_mutex(mutex); is_first_waiting = false; times_overtaken = 0 };
        atomic { contenders--; overtakings = 0 };
        turnstile = false
    fi
}

active [THREADS] proctype thread()
{
    byte other;
    bool may_overtake;
    do
    :: break
    :: held_by_bias[_pid] = true;
        if
        :: biased_to == _pid
        :: else ->
#ifndef NO_CLEARING
            held_by_bias[_pid] = false;
#endif
            take_mutex();
            other = biased_to;
            if
            :: other != NOBODY ->
                biased_to = NOBODY;
#ifndef NO_BARRIER
                d_step { visible[0] = held_by_bias[0]; visible[1] = held_by_bias[1]; visible[2] = held_by_bias[2] };
#endif
                atomic { !visible[other] -> other = 0 }
            :: atomic { other == NOBODY -> other = 0 }
            fi;
            if
            /* The thread either gets the bias and releases the mutex, or keeps the mutex. */
            :: contenders == 0 ->
                atomic { held_by_bias[_pid] = true; visible[_pid] = true; biased_to = _pid };
                mutex = false
            :: skip
            fi
        fi;

        atomic { lock_owners++; assert(lock_owners == 1) };
        lock_owners--;

        if
        :: held_by_bias[_pid] ->
            if
            :: biased_to = NOBODY /* a thread that is about to sleep gives up the bias */
            :: skip
            fi;
            held_by_bias[_pid] = false
        :: else -> mutex = false
        fi

    /* lock_yield_to_contenders. */
    :: contenders > 0 -> atomic { lock_mutex(turnstile) }; turnstile = false
    od
}

/* Makes each thread's buffered store visible, at an arbitrary time. */
active proctype store_buffers()
{
end: do
    :: atomic { visible[0] != held_by_bias[0] -> visible[0] = held_by_bias[0] }
    :: atomic { visible[1] != held_by_bias[1] -> visible[1] = held_by_bias[1] }
    :: atomic { visible[2] != held_by_bias[2] -> visible[2] = held_by_bias[2] }
    od
}
