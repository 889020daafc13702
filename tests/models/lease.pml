/*
 * A model of who polls and who sleeps, as in framework/core/progress: lease.c, progress_thread.c, wait.c, arm.c and
 * task.c. Each inline has the name of the C function that it stands for.
 *
 * Application threads make any calls in any order, and a peer sends packets at any time, both for ever. The context is
 * at rest when nothing would move without a further call, packet or deadline. The model asserts that:
 *   1.  At rest nothing is owed. No sleeper's packet, urgent request or posted work is waiting, and neither is any
 *       packet while the event loop is armed.
 *   2.  No call returns under a full-length lease while work is left, or while others depend on the polling.
 *   3.  Left alone, the progress thread comes to rest within a few rounds. This is checked with one thread only.
 *   4.  The btl's descriptor has one watcher at a time.
 *
 * There is one btl, whose operations are atomic here; wake.pml looks inside them. Time is not counted, so a lease may
 * end at any moment. A lease that has been cut short counts as a short one. The counters `short_leases` and
 * `uncut_leases` are left out, except for the first lease after a handover, since they only make leases shorter.
 *
 * The whole is too large to search, so these flags choose a scenario:
 *   THREADS=n        how many application threads make blocking waits. The next flags concern the first of them
 *   NEVER_WAITS      it makes no blocking wait after all
 *   LOOKS            it waits with a timeout of 0
 *   EVENT_LOOP       it calls mcax_arm
 *   INLINE_RECEIVES  it receives without a wait, as recv_blocking in framework/core/msg/recv.c does
 *   NOTIFICATIONS    it posts an operation that a packet which is not urgent will finish
 *   BLOCKED_SENDS    it posts a send for which the btl has no room
 *   TASKS            it posts a task
 *   REQUESTS         the peer also sends urgent requests
 *
 * Each flag that begins with NO_ removes one rule from the protocol, and an assertion must then fail.
 */
#ifdef NEVER_WAITS
#define FIRST_WAITER 1
#else
#define FIRST_WAITER 0
#endif
#define NOBODY 2
#define HANDOVERS_PER_ADVANCE 2
#define MOST_ROUNDS 4

mtype = {
    POLLING, PARKED, LEASED, STANDBY,  /* the progress thread's duty */
    OVER, SHORT, FULL,                 /* the lease */
    BY_NOBODY, BY_LOOP, BY_WAITER,     /* who watches the btl's descriptor */
    DISARMED, FOR_URGENT, FOR_ALL,     /* what makes that descriptor readable */
    EVENT_NONE, EVENT_ARMED, EVENT_HAPPENED
};

/* The btl. Each thread waits for packets of its own, which are not urgent. */
bool has_packet[2], has_request, has_room, wants_room, btl_fd;
mtype armed = FOR_URGENT;

/* The kernel's side of the loop: whether epoll reports the btl's descriptor, the loop's eventfd, and the alarm. */
bool is_in_epoll = true, wake_fd, is_alarm_set;

/* struct progress. */
mtype duty = PARKED, lease = OVER, watched_by = BY_LOOP, event = EVENT_NONE;
bool locked, is_wake_pending, is_handover_pending, is_handing_over, needs_poll;
bool blocked, wake_for_all, tasks, running_tasks, is_sleeper[2], watcher_fd;
byte awake_waiters, handovers, watcher = NOBODY;

/* Whether each thread is in a blocking wait, and whether what it waits for has happened. */
bool is_waiting[2], is_over[2];

/* These serve only the assertions. */
bool is_busy[2];      /* the thread is in a call, and not asleep in the kernel */
bool is_in_sleep[2];  /* the thread is in ppoll or on its futex */
bool is_loop_asleep;  /* the progress thread is in epoll_wait with no timeout */
bool is_unpolled;     /* nobody has polled since a post asked for that */
bool was_event_stale; /* see loop_dispatch */
byte rounds;          /* of the progress thread, since anything else moved */

#define HAS_SLEEPERS (is_sleeper[0] || is_sleeper[1])
#define BTL_HAS_WORK (has_packet[0] || has_packet[1] || has_request || has_room)
#define HAS_WORK_LEFT (needs_poll || tasks || (handovers > 0 && blocked))
#define LOOP_HAS_EVENT (wake_fd || (is_in_epoll && btl_fd))
#define HAS_ALARM_RUNG (is_alarm_set && lease == OVER)
#define IS_WOKEN(i) (watcher == i -> (watcher_fd || btl_fd) : !is_sleeper[i])

/* ---- lease.c ---- */

inline grant_lease(length)
{
    duty = LEASED; lease = length; is_alarm_set = true
}

inline cancel_alarm()
{
    if
    :: duty == LEASED -> lease = OVER; is_alarm_set = false
    :: else
    fi
}

inline wake_progress_thread()
{
    duty = POLLING; lease = OVER; wake_fd = true
}

#ifdef NO_SHORT_LEASE_FOR_OTHERS
#define OTHERS_DEPEND false
#else
#define OTHERS_DEPEND (HAS_SLEEPERS || event == EVENT_ARMED)
#endif

inline extend_lease(must_be_short)
{
    grant_lease((must_be_short || is_handing_over || OTHERS_DEPEND -> SHORT : FULL));
    is_handing_over = false
}

inline lease_renew()
{
    if
    :: duty != STANDBY -> extend_lease(false)
    :: else
    fi
}

/* Only some polls renew the lease. */
inline lease_count_poll()
{
    if
    :: !tasks && !running_tasks -> lease_renew()
    :: skip
    fi
}

inline lease_renew_in_passing()
{
    if
#ifdef NO_CARE_IN_PASSING
    :: lease_renew()
#else
    :: !HAS_WORK_LEFT && !running_tasks -> lease_renew()
#endif
    :: skip
    fi
}

inline lease_renew_for_look()
{
    if
    :: awake_waiters == 0 ->
#ifdef NO_SHORT_LEASE_FOR_LOOK
        extend_lease(false);
#else
        extend_lease(HAS_WORK_LEFT);
#endif
        needs_poll = false; is_handover_pending = false
    :: else
    fi
}

inline cut_lease_short()
{
    if
    :: duty == POLLING
#ifdef NO_CUT
    :: duty == LEASED && lease == FULL
#endif
    :: else ->
        if
        :: duty == LEASED && lease == OVER -> wake_progress_thread()
        :: else -> grant_lease(SHORT)
        fi;
        is_handing_over = true
    fi
}

inline lease_hand_over()
{
    if
    :: HAS_WORK_LEFT ->
        handovers = handovers - (handovers > 0 && duty != POLLING);
        cut_lease_short()
    :: else ->
        handovers = 0;
        if
#ifndef NO_LEASE_AFTER_STANDBY
        :: duty == STANDBY -> extend_lease(false)
#endif
        :: duty == LEASED && HAS_SLEEPERS -> extend_lease(false)
        :: else
        fi
    fi;
    needs_poll = false; is_handover_pending = false
}

inline lease_suspend()
{
    cancel_alarm();
    duty = (duty == POLLING -> POLLING : STANDBY)
}

inline lease_on_wait_end()
{
    is_handover_pending = is_handover_pending || duty == STANDBY || handovers > 0 || HAS_SLEEPERS || tasks
}

/* ---- progress.h and progress.c ---- */

inline progress_need_polling()
{
    needs_poll = true; is_handover_pending = true;
    duty = (duty == PARKED -> STANDBY : duty)
}

inline progress_note_bulk()
{
    handovers = HANDOVERS_PER_ADVANCE; is_handover_pending = true
}

/*
 * Ends thread i's wait, if it is in one; a wait that began later would return at once. Posted work ends thread 0's
 * wait. An armed event loop is told through its descriptor.
 */
inline op_finish(i)
{
    is_over[i] = is_waiting[i];
    is_wake_pending = is_wake_pending || HAS_SLEEPERS;
#ifdef EVENT_LOOP
    event = EVENT_HAPPENED
#endif
}

/* A btl may stop after any packet. */
inline progress_poll()
{
    is_unpolled = false;
    do
    :: has_packet[0] -> has_packet[0] = false; wake_for_all = false; op_finish(0); has_moved = true
    :: has_packet[1] -> has_packet[1] = false; op_finish(1); has_moved = true
    :: has_request -> has_request = false; has_moved = true
    :: has_moved || !(has_packet[0] || has_packet[1] || has_request) -> break
    od;
#ifdef BLOCKED_SENDS
    if
    :: has_room -> has_room = false; has_moved = true; progress_note_bulk()
    :: has_room -> has_room = false; has_moved = true; blocked = false; op_finish(0)
    :: else
    fi
#endif
}

inline remove_sleeper(i)
{
    is_sleeper[i] = false; awake_waiters++
}

inline wake_if_finished(i)
{
    if
    :: is_wake_pending && is_sleeper[i] && is_over[i] -> remove_sleeper(i); must_write = must_write || watcher == i
    :: else
    fi
}

/* The watcher's eventfd is written after the lock has been released, so the caller goes on to wakeup_send. */
inline progress_unlock()
{
    wake_if_finished(0);
    wake_if_finished(1);
    is_wake_pending = false;
    if
    :: is_handover_pending && awake_waiters == 0 -> lease_hand_over()
    :: else
    fi;
    locked = false
}

/* Any time may pass before the write, so it is a step of its own, outside the caller's atomic sequence. */
inline wakeup_send()
{
    watcher_fd = watcher_fd || must_write; must_write = false
}

/* ---- arm.c ---- */

#ifdef NO_WAKE_FOR_ALL
#define NEEDS_ALL false
#else
#define NEEDS_ALL (HAS_SLEEPERS || blocked || wake_for_all || event == EVENT_ARMED)
#endif

/* Arming clears the descriptor, even if it then finds work. */
inline pollers_arm(wake)
{
    btl_fd = false;
    armed = (NEEDS_ALL -> FOR_ALL : wake);
    wants_room = wants_room || blocked;
    if
    :: BTL_HAS_WORK -> progress_need_polling()
    :: else -> needs_poll = false; is_handover_pending = false; handovers = 0
    fi
}

inline pollers_watch_in_loop()
{
    if
    :: watched_by == BY_NOBODY -> watched_by = BY_LOOP; is_in_epoll = true; was_event_stale = false
    :: else
    fi
}

/* It has succeeded if the btl has no work. */
inline progress_thread_park()
{
    pollers_arm(FOR_URGENT);
    if
    :: BTL_HAS_WORK
    :: else ->
        pollers_watch_in_loop();
        duty = (watcher != NOBODY -> STANDBY : PARKED)
    fi
}

inline lease_end()
{
    if
    :: duty == POLLING
    :: duty != POLLING && awake_waiters > 0 -> lease_suspend()
    :: else ->
        cancel_alarm();
        if
        :: has_moved || tasks -> wake_progress_thread()
        :: else ->
            progress_thread_park();
            if
            :: BTL_HAS_WORK -> wake_progress_thread()
            :: else
            fi
        fi
    fi
}

/* ---- task.c ---- */

/* The first half of task_run_slice. The caller then releases the lock, and takes it again for the second half. */
inline begin_slice()
{
    tasks = false; running_tasks = true
}

inline end_slice()
{
    running_tasks = false; rounds = 0;
    if
    :: tasks = true; progress_note_bulk()
    :: op_finish(0)
    fi
}

/* ---- The application ---- */

/* Property 2. While a watcher sleeps, it polls for the other sleepers and for the event loop. */
#define NEEDS_SHORT_LEASE (tasks || is_unpolled || (blocked && handovers > 0) || \
                           (watcher == NOBODY && (HAS_SLEEPERS || event == EVENT_ARMED)))

inline end_wait()
{
    d_step { awake_waiters--; lease_on_wait_end(); is_waiting[me] = false; is_over[me] = false; next = CALL }
}

inline sleep_until_woken()
{
    if
    :: awake_waiters == 1 -> pollers_arm(FOR_ALL)
    :: else
    fi;
    if
    :: (awake_waiters == 1 && BTL_HAS_WORK) || is_wake_pending || tasks
    :: else ->
        if
        :: awake_waiters == 1 && watcher == NOBODY ->
#ifndef NO_UNWATCH
            is_in_epoll = is_in_epoll && watched_by != BY_LOOP;
#endif
            assert(!is_in_epoll || was_event_stale); /* property 4 */
            watched_by = BY_WAITER; watcher = me;
            duty = (duty == PARKED -> STANDBY : duty)
        :: awake_waiters == 1 && watcher != NOBODY -> pollers_watch_in_loop()
        :: else
        fi;
        is_sleeper[me] = true; awake_waiters--; is_in_sleep[me] = true
    fi
}

/*
 * A thread is a state machine, in which `next` says how its call goes on. Each step is atomic. Between a poll and what
 * follows from it the thread keeps the lock, but packets may arrive, and the lease may end.
 */
mtype = { CALL, WAIT_POLL, WAIT_BACK_OFF, WAIT_SLEEP, WAIT_WOKEN, WAIT_SLICE, LOOK_SLICE, ARM };

active [THREADS] proctype application()
{
    byte me = _pid;
    mtype next = CALL;
    bool has_moved, must_write, must_unlock;
    do
    :: atomic { must_write -> wakeup_send(); is_busy[me] = next != CALL }
    :: atomic {
        !must_write && (!locked || next == WAIT_BACK_OFF || next == ARM || next == WAIT_SLEEP) ->
        rounds = 0;
        must_unlock = true;
        if
        /* progress_wait. */
        :: (next == CALL && me >= FIRST_WAITER) || next == WAIT_POLL ->
            awake_waiters = awake_waiters + (next == CALL); is_waiting[me] = true;
            lease_count_poll();
            needs_poll = false;
            progress_poll();
            next = WAIT_BACK_OFF; must_unlock = false; locked = true
        :: next == WAIT_BACK_OFF ->
            if
            :: is_over[me] || !tasks -> end_wait() /* over, or timed out */
            :: !is_over[me] && tasks -> lease_renew(); begin_slice(); next = WAIT_SLICE
            :: !is_over[me] && !tasks -> next = WAIT_POLL
            :: !is_over[me] && !tasks && !has_moved ->
                if
                :: lease_suspend()
                :: skip
                fi;
#ifndef NO_LEASE_BEFORE_SLEEP
                lease_renew();
#endif
                next = WAIT_POLL;
                if
                :: skip /* it spins or yields */
                :: d_step { sleep_until_woken() };
                    if
                    :: is_in_sleep[me] -> next = WAIT_SLEEP; must_unlock = false; locked = false
                    :: else
                    fi
                fi
            fi;
            has_moved = false
        /* A deadline may end a sleep at any time, so this step is always possible. IS_AT_REST does not count on it. */
        :: next == WAIT_SLEEP ->
            watcher_fd = watcher_fd && watcher != me;
            is_in_sleep[me] = false; next = WAIT_WOKEN; must_unlock = false
        :: next == WAIT_WOKEN || next == WAIT_SLICE ->
            if
            :: next == WAIT_SLICE -> end_slice()
            :: else ->
                if
                :: watcher == me -> watcher = NOBODY; watched_by = BY_NOBODY
                :: else
                fi;
                if
                :: is_sleeper[me] -> remove_sleeper(me)
                :: else
                fi;
                lease_renew()
            fi;
            if
            :: is_over[me] || next == WAIT_SLICE -> end_wait()
            :: !is_over[me] -> next = WAIT_POLL
            fi

#ifdef LOOKS
        :: next == CALL && me == 0 ->
            progress_poll();
            has_moved = false;
            if
            :: lease_renew_for_look() /* the thread has been looking in a tight loop */
            :: skip
            fi;
            if
            :: tasks -> begin_slice(); next = LOOK_SLICE
            :: skip
            fi
        :: next == LOOK_SLICE ->
            end_slice();
            if
            :: lease_renew_for_look()
            :: skip
            fi;
            next = CALL
#endif

#ifdef EVENT_LOOP
        /* mcax_arm. A thread that then sleeps on the descriptor is one that makes no further call. */
        :: next == CALL && me == 0 -> progress_poll(); next = ARM; must_unlock = false; locked = true
        :: next == ARM ->
            if
            :: event == EVENT_HAPPENED -> event = EVENT_NONE
            :: else ->
                event = EVENT_ARMED;
#ifndef NO_LEASE_END
                d_step { lease_end() }
#endif
            fi;
            has_moved = false; next = CALL
#endif

#ifdef INLINE_RECEIVES
        :: next == CALL && me == 0 -> lease_renew_in_passing(); progress_poll(); has_moved = false
#endif

        /* Posts. */
#ifdef NOTIFICATIONS
        :: next == CALL && me == 0 && !wake_for_all -> wake_for_all = true; is_unpolled = true; progress_need_polling()
#endif
#ifdef BLOCKED_SENDS
        :: next == CALL && me == 0 && !blocked -> blocked = true; progress_note_bulk()
#endif
#ifdef TASKS
        :: next == CALL && me == 0 && !tasks && !running_tasks -> tasks = true; progress_note_bulk()
#endif
        fi;

        if
        :: must_unlock ->
            d_step { progress_unlock() };
            assert(next != CALL || awake_waiters > 0 || duty != LEASED || lease != FULL || !NEEDS_SHORT_LEASE)
        :: else
        fi;
        must_unlock = false;
        is_busy[me] = must_write || (next != CALL && next != WAIT_SLEEP)
    }
    od
}

/* ---- progress_thread.c ---- */

/* epoll_wait. It consumes the alarm, which is edge-triggered, and the one event for which the btl is watched. */
inline loop_sleep()
{
    has_btl_event = is_in_epoll && btl_fd;
    has_wake_event = wake_fd;
#ifndef NO_ONE_SHOT
    is_in_epoll = is_in_epoll && !btl_fd;
#endif
    is_alarm_set = is_alarm_set && lease != OVER
}

/*
 * While the progress thread waits for the lock with an event in hand, a waiter may take over the descriptor, and
 * mcax_arm may give it back to the loop. The old event then marks it as unwatched although epoll watches it. That costs
 * at most one needless wake-up, and is the one exception to property 4.
 */
inline loop_dispatch()
{
    if
    :: has_btl_event && watched_by == BY_LOOP -> watched_by = BY_NOBODY; was_event_stale = is_in_epoll
    :: else
    fi;
    wake_fd = wake_fd && !has_wake_event;
    has_btl_event = false; has_wake_event = false
}

mtype = { SLEEP, NAP, CHECK_LEASE, CHECK_WAITERS, CHECK_LOOP, ROUND, ROUND_END, SLICE };

active proctype progress_thread()
{
    mtype next = SLEEP;
    bool has_moved, must_write, has_btl_event, has_wake_event;
    is_loop_asleep = true;
    do
    :: atomic { must_write -> wakeup_send(); is_loop_asleep = next == SLEEP }
    :: atomic {
        !must_write && (next == SLEEP -> LOOP_HAS_EVENT || HAS_ALARM_RUNG : true) &&
            (next == ROUND || next == SLICE -> !locked : true) ->
        if
        /* sleep_until_needed, which holds no lock. NAP is the sleep with a timeout. */
        :: next == SLEEP || next == NAP -> loop_sleep(); next = (has_btl_event || has_wake_event -> ROUND : CHECK_LEASE)
        :: next == CHECK_LEASE -> next = (lease != OVER -> SLEEP : CHECK_WAITERS)
#ifdef NO_NAP
        :: next == CHECK_WAITERS -> next = (awake_waiters > 0 -> SLEEP : ROUND)
#else
        :: next == CHECK_WAITERS -> next = (awake_waiters > 0 -> NAP : ROUND)
#endif
        :: next == CHECK_LOOP -> loop_sleep(); next = ROUND
        :: next == CHECK_LOOP -> next = ROUND

        /* run_round. */
        :: next == ROUND ->
            locked = true;
#if THREADS == 1
            rounds++;
            assert(rounds <= MOST_ROUNDS); /* property 3 */
#endif
            if
            :: duty != LEASED || lease == OVER -> duty = POLLING; is_handing_over = false
            :: else
            fi;
            loop_dispatch();
            progress_poll();
            rounds = (has_moved -> 0 : rounds);
            next = ROUND_END
        :: next == ROUND_END || next == SLICE ->
            if
            :: next == SLICE -> end_slice(); next = CHECK_LOOP
            :: else ->
                duty = (duty == POLLING && awake_waiters > 0 -> STANDBY : duty);
                if
                :: duty != POLLING -> next = SLEEP
                :: duty == POLLING && tasks -> begin_slice(); next = SLICE
                :: duty == POLLING && !tasks && has_moved -> next = CHECK_LOOP
                :: duty == POLLING && !tasks && has_moved -> grant_lease(SHORT); next = SLEEP /* lease_to_nobody, a round early */
                :: else -> d_step { progress_thread_park() }; next = (BTL_HAS_WORK -> CHECK_LOOP : SLEEP)
                fi
            fi;
            has_moved = false;
            d_step { progress_unlock() }
        fi;
        is_loop_asleep = next == SLEEP && !must_write
    }
    od
}

/* ---- The peer, the clock, and property 1 ---- */

inline ring_doorbell(is_urgent)
{
    rounds = 0;
    if
    :: armed == FOR_ALL || (armed == FOR_URGENT && is_urgent) -> btl_fd = true; armed = DISARMED
    :: else
    fi
}

#define IS_STILL(i) (!is_busy[i] && !(is_in_sleep[i] && IS_WOKEN(i)))
#define IS_AT_REST (is_loop_asleep && !LOOP_HAS_EVENT && !is_alarm_set && IS_STILL(0) && IS_STILL(1))
#define IS_FORGOTTEN(i) (is_in_sleep[i] && (has_packet[i] || is_over[i]))

active proctype world()
{
    do
#if FIRST_WAITER == 0 || defined(NOTIFICATIONS)
    :: d_step { !has_packet[0] -> has_packet[0] = true; ring_doorbell(false) }
#endif
#if THREADS > 1
    :: d_step { !has_packet[1] -> has_packet[1] = true; ring_doorbell(false) }
#endif
#ifdef REQUESTS
    :: d_step { !has_request -> has_request = true; ring_doorbell(true) }
#endif
    :: d_step {
        blocked && !has_room -> has_room = true;
        if
        :: wants_room -> wants_room = false; ring_doorbell(true)
        :: else
        fi
    }
    :: d_step { lease != OVER -> lease = OVER }
    :: d_step {
        IS_AT_REST ->
        assert(!IS_FORGOTTEN(0) && !IS_FORGOTTEN(1));
        assert(!has_request);
        assert(!tasks && !has_room && !(wake_for_all && has_packet[0]));
        assert(event != EVENT_ARMED || !BTL_HAS_WORK)
    }
    od
}
