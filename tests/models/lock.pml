/*
 * The biased lock of framework/core/lock.c. A thread's `inside` is a plain store, which waits in its processor's buffer
 * for any time. A remote's `touching` and `mapped` follow the same protocol against a revocation.
 */
#define THREADS 3
#define ROUNDS 2
#define NOBODY THREADS

byte favourite = NOBODY, holders;
bool mutex, inside[THREADS], visible[THREADS]; /* as each thread sees its own, and as the others do */

active [THREADS] proctype thread()
{
    byte round, other, i;
    do
    :: round == ROUNDS -> break
    :: else ->
        round++;
        inside[_pid] = true;
        if
        :: favourite == _pid
        :: else ->
            inside[_pid] = false;
            atomic { !mutex -> mutex = true; visible[_pid] = false };
            other = favourite;
            if
            :: other != NOBODY ->
                favourite = NOBODY;
#ifndef NO_BARRIER
                for (i : 0 .. THREADS - 1) { visible[i] = inside[i] };
#endif
                !visible[other]
            :: else
            fi;
            if
            :: inside[_pid] = true; atomic { visible[_pid] = true; favourite = _pid }; mutex = false /* it earns the bias */
            :: skip
            fi
        fi;

        holders++;
        assert(holders == 1);
        holders--;

        if
        :: inside[_pid] ->
            if
            :: favourite = NOBODY /* it is going to sleep */
            :: skip
            fi;
            inside[_pid] = false
        :: else -> mutex = false
        fi
    od
}

active proctype store_buffers()
{
end: do
    :: atomic { visible[0] != inside[0] -> visible[0] = inside[0] }
    :: atomic { visible[1] != inside[1] -> visible[1] = inside[1] }
    :: atomic { visible[2] != inside[2] -> visible[2] = inside[2] }
    od
}
