/*
 * A model of the biased lock in framework/core/util/biased_lock.c. It asserts that at most one thread has the lock.
 *
 * The thread that has the bias locks by setting its `held_by_bias` flag with a plain store, which may wait in its
 * processor's store buffer for any time. Another thread revokes the bias under the mutex, and issues a membarrier
 * before it reads that flag. With -DNO_BARRIER the assertion must fail. A thread that accesses a remote's mapping
 * without the lock follows the same protocol against a revocation.
 */
#define THREADS 3
#define ROUNDS 2
#define NOBODY THREADS

byte biased_to = NOBODY, lock_owners;
/* `held_by_bias` is each thread's flag as that thread sees it; `visible` is the same flag as the others see it. */
bool mutex, held_by_bias[THREADS], visible[THREADS];

active [THREADS] proctype thread()
{
    byte round, other, i;
    do
    :: round == ROUNDS -> break
    :: else ->
        round++;
        held_by_bias[_pid] = true;
        if
        :: biased_to == _pid
        :: else ->
            held_by_bias[_pid] = false;
            atomic { !mutex -> mutex = true; visible[_pid] = false };
            other = biased_to;
            if
            :: other != NOBODY ->
                biased_to = NOBODY;
#ifndef NO_BARRIER
                for (i : 0 .. THREADS - 1) { visible[i] = held_by_bias[i] };
#endif
                !visible[other]
            :: else
            fi;
            if
            /* The thread either gets the bias and releases the mutex, or keeps the mutex. */
            :: held_by_bias[_pid] = true; atomic { visible[_pid] = true; biased_to = _pid }; mutex = false
            :: skip
            fi
        fi;

        lock_owners++;
        assert(lock_owners == 1);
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
