/*
 * Sleep and wake, as in components/smcuda/doorbell.c, framework/core/wait.c and service.c. A sender's plain stores wait
 * in its processor's buffer for any time, so it can see a ring hot while the receiver cannot yet see its packet.
 * A lost wake-up is an invalid end state.
 */
#define PACKETS 3

byte written, visible, delivered; /* by the sender; to other processors; to the application */
byte armings; /* so that a late waker does not disarm a newer arming */
bool is_hot, rung, armed, eventfd, is_asleep, locked;

#define LOCK atomic { !locked -> locked = true }
#define UNLOCK locked = false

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
        :: is_hot
        :: else ->
            atomic { visible = written; rung = true }; /* a read-modify-write */
            if
            :: atomic { armed -> seen = armings }; eventfd = true; atomic { armed = armed && seen != armings }
            :: else
            fi
        fi
    od
}

/* A ring is heated only after the eventfd is written, so that someone will arm again. */
inline poll()
{
    if
    :: is_hot -> delivered = visible
    :: else
    fi;
    if
    :: rung ->
        rung = false;
        delivered = visible;
        if
        :: !is_hot ->
            if
            :: armed -> eventfd = true; armed = false
            :: else
            fi;
            is_hot = true
        :: skip
        fi
    :: else
    fi
}

inline arm(is_busy)
{
    eventfd = false;
    atomic { armed = true; armings++ };
    if
    :: is_hot ->
        is_hot = false;
#ifndef NO_BARRIER
        visible = written;
#endif
        if
        :: visible > delivered -> rung = true
        :: else
        fi
    :: else
    fi;
    is_busy = rung
}

bool is_parked = true, kicked;

/* An attempt that fails may have spent the service thread's wake-up. */
inline need_driver()
{
    if
    :: is_parked -> is_parked = false; kicked = true
    :: else
    fi
}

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
            :: is_busy -> need_driver(); UNLOCK; LOCK
            :: else -> is_asleep = true; UNLOCK; !is_asleep; LOCK
            fi
        fi
    od;
    UNLOCK
}

active proctype service_thread()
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
