/*
 * A model of sleeping and waking, as in components/smcuda/doorbell.c, framework/core/progress/wait.c and
 * framework/core/progress/progress_thread.c.
 *
 * A sender's plain stores may wait in its processor's store buffer for any time. So it can see that its ring is in the
 * polled set, and skip the doorbell, while the receiver cannot see the packet yet. A lost wake-up leaves the waiter
 * asleep for ever, which Spin reports as an invalid end state. With -DNO_BARRIER that must happen.
 */
#define PACKETS 3

/* Packets that the sender has written, that other processors can see, and that the application has received. */
byte written, visible, delivered;
byte armings; /* counts the armings, so that a sender that is late to disarm cannot clear a newer one */
bool is_polled, doorbell_bit, armed, eventfd, is_asleep, locked;

#define LOCK atomic { !locked -> locked = true }
#define UNLOCK locked = false

/* Makes the sender's buffered packets visible, at an arbitrary time. */
active proctype store_buffer()
{
end: do
    :: atomic { visible < written -> visible++ }
    od
}

active proctype sender()
{
    byte seen;
    do
    :: written == PACKETS -> break
    :: else ->
        written++;
        if
        :: is_polled
        :: else ->
            atomic { visible = written; doorbell_bit = true }; /* an atomic OR, which drains the store buffer */
            if
            :: atomic { armed -> seen = armings }; eventfd = true; atomic { armed = armed && seen != armings }
            :: else
            fi
        fi
    od
}

/* smcuda_progress. Promoting the ring first writes the eventfd, so that the woken thread arms again and demotes it. */
inline poll()
{
    if
    :: is_polled -> delivered = visible
    :: else
    fi;
    if
    :: doorbell_bit ->
        doorbell_bit = false;
        delivered = visible;
        if
        :: !is_polled ->
            if
            :: armed -> eventfd = true; armed = false
            :: else
            fi;
            is_polled = true
        :: skip
        fi
    :: else
    fi
}

/* smcuda_arm. The membarrier after the demotion makes every written packet visible. */
inline arm(is_busy)
{
    eventfd = false;
    atomic { armed = true; armings++ };
    if
    :: is_polled ->
        is_polled = false;
#ifndef NO_BARRIER
        visible = written;
#endif
        if
        :: visible > delivered -> doorbell_bit = true
        :: else
        fi
    :: else
    fi;
    is_busy = doorbell_bit
}

/* The progress thread has armed the btl and sleeps; another thread has woken it directly. */
bool is_parked = true, kicked;

/*
 * Arming clears the eventfd. An attempt that finds work may thus have consumed the wake-up that was meant for the
 * progress thread, so that thread is woken directly.
 */
inline wake_progress_thread()
{
    if
    :: is_parked -> is_parked = false; kicked = true
    :: else
    fi
}

/* An application thread that waits for all the packets. */
active proctype waiter()
{
    bool is_busy;
    LOCK;
    do
    :: delivered == PACKETS -> break
    :: else ->
        poll();
        if
        :: delivered == PACKETS
        :: else ->
            arm(is_busy);
            if
            :: is_busy -> wake_progress_thread(); UNLOCK; LOCK
            :: else -> is_asleep = true; UNLOCK; !is_asleep; LOCK
            fi
        fi
    od;
    UNLOCK
}

active proctype progress_thread()
{
    bool is_busy;
end: do
    :: eventfd || kicked || is_busy ->
        LOCK;
        kicked = false;
        is_parked = false;
        poll();
        arm(is_busy);
        is_parked = !is_busy;
        is_asleep = is_asleep && delivered < PACKETS;
        UNLOCK
    od
}
