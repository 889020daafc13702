/*
 * A model of one smcuda ring, and of how its two ends sleep and wake, as in components/smcuda/doorbell.c and ring.c.
 * It asserts that once nothing moves any more, the sender has sent every packet, and the receiver has received every
 * packet that it asked to be woken for. lease.pml has the core's side: which thread polls, arms and sleeps.
 *
 * A plain store may wait in its processor's store buffer for any time. So the sender can see that its ring is in the
 * polled set, and skip the doorbell, while the receiver cannot see the packet yet. In the same way the receiver can
 * miss `wants_room` while the sender cannot see `consumed` yet. An atomic operation drains the buffer of its own
 * processor, and a membarrier drains both. Stores become visible in order, as on x86-64.
 *
 * Each flag that begins with NO_ removes one rule from the protocol, and an assertion must then fail.
 */
#define PACKETS 4
#define SLOTS 2

#define DISARMED 0
#define FOR_URGENT 1
#define FOR_ALL 2
#define SENDER 0
#define RECEIVER 1

/* Each counter as its writer sees it, and as the other process sees it. */
byte sent, visible_sent, consumed, visible_consumed;
bool is_polled, wants_room;

/*
 * Each process has a doorbell. The real `armed` word also counts the armings, so that a late disarming cannot clear a
 * newer one. Here `is_same_arming` says that there has been no arming since the other process read the word.
 */
bool doorbell_bit[2], eventfd[2], is_same_arming[2];
byte armed[2];

byte last_urgent; /* the number of the latest urgent packet */
byte sleep_level; /* what the receiver has asked to be woken for */
bool has_sender_ended;

active proctype store_buffers()
{
end: do
    :: d_step { visible_sent < sent -> visible_sent++ }
    :: d_step { visible_consumed < consumed -> visible_consumed++ }
    od
}

inline membarrier()
{
    d_step { visible_sent = sent; visible_consumed = consumed }
}

inline wake_if_armed(who, needed)
{
    if
    :: atomic { armed[who] >= needed -> is_same_arming[who] = true };
        eventfd[who] = true;
#ifdef NO_ARMING_COUNT
        armed[who] = DISARMED
#else
        atomic { armed[who] = (is_same_arming[who] -> DISARMED : armed[who]); is_same_arming[who] = false }
#endif
    :: armed[who] < needed
    fi
}

/* How smcuda_arm begins. */
inline arm_doorbell(who, level)
{
    eventfd[who] = false;
    atomic { armed[who] = level; is_same_arming[who] = false }
}

/* ---- The sender ---- */

inline notify_receiver(needed)
{
    atomic { visible_sent = sent; doorbell_bit[RECEIVER] = true };
    wake_if_armed(RECEIVER, needed)
}

active proctype sender()
{
    byte known_consumed;
    bool is_blocked, is_urgent, was_wanted;
    do
    :: sent == PACKETS -> break
    :: sent > 0 && !is_blocked -> break /* so that a later packet cannot make up for a lost wake-up */

    /* publish_slot. */
    :: sent < PACKETS && sent - known_consumed < SLOTS ->
        atomic {
            sent++;
            if
            :: is_urgent = true; last_urgent = sent
            :: is_urgent = false
            fi
        };
        if
        :: is_polled
        :: else -> notify_receiver((is_urgent -> FOR_URGENT : FOR_ALL))
        fi;
        is_urgent = false

    /* smcuda_progress, and then find_room. */
    :: sent < PACKETS && sent - known_consumed == SLOTS ->
        doorbell_bit[SENDER] = false;
        if
        :: atomic { visible_consumed != known_consumed -> known_consumed = visible_consumed; is_blocked = false }
        :: atomic { visible_consumed == known_consumed && !is_blocked -> is_blocked = true };
#ifndef NO_WAKE_WHEN_FULL
            if
            :: is_polled
            :: else -> notify_receiver(FOR_URGENT)
            fi
#endif

        /* smcuda_arm, and the sleep. Room must wake the sender at either level, so the model uses the lower one. */
        :: visible_consumed == known_consumed && is_blocked ->
            arm_doorbell(SENDER, FOR_URGENT);
            atomic { visible_sent = sent; was_wanted = wants_room; wants_room = true };
            if
#ifndef NO_BARRIER_FOR_ROOM
            :: !was_wanted && is_polled -> membarrier()
#endif
            :: else
            fi;
            was_wanted = false;
            if
            :: doorbell_bit[SENDER]
            :: else ->
                if
                :: visible_consumed != known_consumed -> is_blocked = false
                :: else -> eventfd[SENDER]
                fi
            fi
        fi
    od;
    has_sender_ended = true
}

/* ---- The receiver ---- */

/* It may stop after any packet. smcuda_recv_inline does the same for one packet of a polled ring. */
inline ring_drain()
{
    do
    :: atomic { consumed < visible_sent -> consumed++; has_received = true }
    :: has_received || consumed == visible_sent -> break
    od;
#ifndef NO_FENCE_FOR_ROOM
    atomic { visible_consumed = (is_polled -> visible_consumed : consumed) };
#endif
    if
    :: wants_room ->
        atomic { visible_consumed = consumed; wants_room = false };
        doorbell_bit[SENDER] = true;
        wake_if_armed(SENDER, FOR_URGENT)
    :: else
    fi
}

inline set_bit_if_ring_has_packet()
{
    if
    :: consumed < visible_sent -> atomic { visible_consumed = consumed; doorbell_bit[RECEIVER] = true }
    :: else
    fi
}

inline demote_rings()
{
    atomic { visible_consumed = consumed; is_polled = false };
#ifndef NO_BARRIER_FOR_PACKETS
    membarrier();
#endif
    set_bit_if_ring_has_packet()
}

inline smcuda_progress()
{
    if
    :: is_polled && consumed < visible_sent -> ring_drain(); has_received = false
    :: else
    fi;
    if
    :: doorbell_bit[RECEIVER] ->
        atomic { visible_consumed = consumed; doorbell_bit[RECEIVER] = false };
        if
        :: is_polled
        :: else ->
            ring_drain();
            if
            :: has_received -> /* the ring is promoted */
#ifndef NO_WAKE_AT_PROMOTION
                /* Only the sender's disarming can race with this one, and either leaves the eventfd written. */
                atomic { eventfd[RECEIVER] = eventfd[RECEIVER] || armed[RECEIVER]; armed[RECEIVER] = DISARMED };
#endif
                atomic { visible_consumed = consumed; is_polled = true }
            :: set_bit_if_ring_has_packet()
            fi;
            has_received = false
        fi
    :: else
    fi
}

/*
 * The receiver's threads take turns under the context's lock, so one process stands for them all. While one sleeps on
 * the eventfd, another may poll, and leave again without arming.
 */
active proctype receiver()
{
    bool has_received, may_look = true;
    do
    :: sleep_level == DISARMED || may_look -> smcuda_progress()
    :: sleep_level == DISARMED && is_polled -> demote_rings() /* the ring has been idle */

    /* smcuda_arm. */
    :: sleep_level == DISARMED ->
        if
        :: sleep_level = FOR_URGENT
        :: sleep_level = FOR_ALL
        fi;
        arm_doorbell(RECEIVER, sleep_level);
        atomic { visible_consumed = consumed };
        if
        :: is_polled -> demote_rings()
        :: else
        fi;
#ifndef NO_CHECK_AFTER_ARMING
        sleep_level = (doorbell_bit[RECEIVER] -> DISARMED : sleep_level)
#endif
    :: atomic { sleep_level != DISARMED && eventfd[RECEIVER] -> sleep_level = DISARMED }
    :: sleep_level != DISARMED && may_look -> may_look = false
    :: timeout ->
        assert(has_sender_ended);
        assert(consumed >= (sleep_level == FOR_ALL -> sent : last_urgent));
        break
    od
}
