/*
 * A model of dormant remotes, as in framework/core/rma/dormancy.c. A holder that has left a remote idle writes the id
 * of its grant into a word that it shares with the region's owner. Whichever side then clears that word with a
 * compare-and-swap has won: the holder may use the remote again, or the owner has its confirmation.
 *
 * It asserts that no access follows a deregistration that has succeeded, and that an operation fails only if its region
 * has been revoked. It also asserts that a call of mcax_deregister that finds the holder dormant succeeds with no
 * further step of the holder, which may therefore be stopped.
 *
 * The holder has two remotes, whose grants collide on one word. The owner deregisters the region of the first. The
 * second is a remote of another region, or with ONE_REGION of the same. A hazard pointer is published by a plain store,
 * which may wait in its processor's store buffer for any time. The timer may tick at any time.
 *
 * Each flag that begins with NO_ removes one rule from the protocol, and an assertion must then fail.
 */
#define REMOTES 2

#ifdef ONE_REGION
#define IS_OF_REGION(r) true
#else
#define IS_OF_REGION(r) (r == 0)
#endif

#ifdef NO_GRANT_IDS
#define ID(r) (IS_OF_REGION(r) -> 1 : 2)
#else
#define ID(r) (r + 1)
#endif

mtype = { AWAKE, DOZING, DORMANT, ENDED, REVOKE, DETACH, MEMFD };

/* What the two processes share: the word, and the link. */
byte word;
chan to_holder = [REMOTES] of { mtype, byte };
chan to_owner = [REMOTES + 1] of { mtype, byte };

/* The holder. A remote's mapping is visible to inline copies only while it is AWAKE. */
mtype state[REMOTES] = AWAKE;
bool is_moving[REMOTES], has_confirmed[REMOTES], has_sent_memfd;
/* Whether a hazard pointer names the first remote, as its own thread sees it, and as the others do. */
bool hazard, visible_hazard;

/* The owner. */
bool has_grant[REMOTES] = true;
bool has_memfd, is_revoked;

/* These serve only the assertions. */
bool is_too_late, has_failed_wrongly, is_held_up;
bool was_idle_at_call; /* at the latest call of mcax_deregister, and the holder has not touched a remote since */

/* Once this holds, mcax_deregister returns MCAX_OK. */
#define IS_DEREGISTERED (is_revoked && !has_grant[0] && !(IS_OF_REGION(1) && has_grant[1]))
#define IS_IDLE(r) (!IS_OF_REGION(r) || state[r] == DORMANT || has_confirmed[r])
#define IS_IN_HAZARD(r) (r == 0 && visible_hazard)

/* ---- The holder, without its lock ---- */

inline access(r)
{
    is_too_late = IS_OF_REGION(r) && IS_DEREGISTERED;
    assert(!is_too_late)
}

active proctype inline_copies()
{
    do
    :: hazard = true;
        if
        :: state[0] == AWAKE -> d_step { access(0); hazard = false }
        :: d_step { state[0] != AWAKE -> hazard = false }
        fi
    od
}

active proctype store_buffer()
{
    do
    :: d_step { visible_hazard != hazard -> visible_hazard = hazard }
    od
}

/* ---- The holder, under its lock ---- */

inline membarrier()
{
    visible_hazard = hazard
}

inline confirm_if_unused(r)
{
    d_step {
        if
        :: state[r] == ENDED && !is_moving[r] && !has_confirmed[r] -> to_owner ! DETACH, r; has_confirmed[r] = true
        :: else
        fi
    }
}

/* For a revocation or a detach. By now the owner may have cleared the word, and the other remote have taken it. */
inline end_remote(r)
{
    if
    :: d_step {
            state[r] == DORMANT -> state[r] = ENDED; was_idle_at_call = false;
#ifdef NO_COMPARE_AT_END
            word = 0
#else
            word = (word == ID(r) -> 0 : word)
#endif
        }
#ifdef NO_BARRIER_FOR_DOZING
    :: d_step { state[r] == DOZING -> state[r] = ENDED }; !IS_IN_HAZARD(r)
#endif
    :: d_step { state[r] == AWAKE || state[r] == DOZING -> state[r] = ENDED }; membarrier(); !IS_IN_HAZARD(r)
    :: state[r] == ENDED
    fi;
    confirm_if_unused(r)
}

inline clear_word_and_wake(r)
{
    word = 0; state[r] = AWAKE; was_idle_at_call = false
}

inline start_transfer(r)
{
    if
    :: d_step { state[r] == AWAKE -> is_moving[r] = true }
#ifdef NO_WAKING_FROM_DOZE
    :: d_step { state[r] == DOZING -> is_moving[r] = true }
#else
    :: d_step { state[r] == DOZING -> state[r] = AWAKE; is_moving[r] = true }
#endif
#ifdef NO_SWAP_AT_WAKING
    :: state[r] == DORMANT && word == ID(r) -> d_step { clear_word_and_wake(r); is_moving[r] = true }
#else
    :: d_step { state[r] == DORMANT && word == ID(r) -> clear_word_and_wake(r); is_moving[r] = true }
#endif
    :: d_step {
            state[r] == DORMANT && word != ID(r) -> state[r] = ENDED; was_idle_at_call = false;
            has_failed_wrongly = !(IS_OF_REGION(r) && is_revoked); assert(!has_failed_wrongly)
        };
        confirm_if_unused(r)
    fi
}

/* A transfer copies without the lock, at any time until it ends here. */
inline end_transfer(r)
{
    d_step { is_moving[r] -> access(r); is_moving[r] = false };
    confirm_if_unused(r)
}

inline first_tick(r)
{
#ifdef NO_TRANSFER_CHECK
    d_step { state[r] == AWAKE -> state[r] = DOZING }
#else
    d_step { state[r] == AWAKE && !is_moving[r] -> state[r] = DOZING }
#endif
}

inline second_tick(r)
{
    state[r] == DOZING;
#ifndef NO_BARRIER
    membarrier();
#endif
    if
#ifndef NO_HAZARD_CHECK
    :: IS_IN_HAZARD(r)
#endif
    :: else ->
        d_step {
            if
            :: !has_sent_memfd -> to_owner ! MEMFD, 0; has_sent_memfd = true
            :: else
            fi
        };
        if
        :: d_step { word == 0 -> word = ID(r); state[r] = DORMANT }
#ifdef NO_COMPARE_AT_TICK
        :: d_step { word != 0 -> word = ID(r); state[r] = DORMANT }
#else
        :: word != 0 /* the other remote has the word, so this one goes on dozing */
#endif
        fi
    fi
}

/* The lock lets one thread at a time do any of these, so one process models them all. */
inline work_on(r)
{
    if
    :: start_transfer(r)
    :: end_transfer(r)
    :: first_tick(r)
    :: second_tick(r)
    :: end_remote(r) /* mcax_detach */
    :: to_holder ? REVOKE, r -> end_remote(r)
    fi
}

active proctype holder()
{
    do
    :: work_on(0)
    :: work_on(1)
    od
}

/* ---- The owner, all under its lock ---- */

#define MAY_CLAIM(r) (is_revoked && has_memfd && IS_OF_REGION(r) && has_grant[r] && word == ID(r))

inline claim(r)
{
    if
#ifdef NO_SWAP_AT_CLAIM
    :: MAY_CLAIM(r) -> d_step { word = 0; has_grant[r] = false }
#else
    :: d_step { MAY_CLAIM(r) -> word = 0; has_grant[r] = false }
#endif
    :: !MAY_CLAIM(r)
    fi
}

inline revoke(r)
{
    if
    :: IS_OF_REGION(r) && has_grant[r] -> to_holder ! REVOKE, r
    :: else
    fi
}

active proctype owner()
{
    byte r;
    do
    /* The first call of mcax_deregister, and each later one. */
    :: d_step { !is_revoked -> was_idle_at_call = IS_IDLE(0) && IS_IDLE(1); is_revoked = true; revoke(0); revoke(1) };
        claim(0); claim(1)
    :: d_step { is_revoked && !IS_DEREGISTERED -> was_idle_at_call = IS_IDLE(0) && IS_IDLE(1) };
#ifndef NO_CLAIM_AT_RETRY
        claim(0); claim(1)
#endif
    :: d_step { to_owner ? DETACH, r -> has_grant[r] = false; r = 0 }
    :: d_step { to_owner ? MEMFD, _ -> has_memfd = true };
#ifndef NO_CLAIM_AT_MEMFD
        claim(0); claim(1)
#endif
    /* The call has handled all that the holder had sent, and would now have to wait for more. */
    :: d_step { was_idle_at_call && empty(to_owner) -> is_held_up = !IS_DEREGISTERED; assert(!is_held_up) }
    od
}
