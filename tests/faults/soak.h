/* What the parts of the soak test share. soak.c explains the test and its model. */
#ifndef FAULTS_SOAK_H
#define FAULTS_SOAK_H

#include "verify/harness.h"

/*
 * A replacement process uses other slices than the process that it replaces, whose last puts may still be in flight.
 * That is why there are twice as many slices as threads. An aborted put may land at any time, so each slice has a twin
 * for those, SLICES further on, which nobody checks.
 */
enum { PROCESSES = 4, STEADY = 2, THREADS = 2, SLICES = 2 * PROCESSES * THREADS };
enum { SLICE_SIZE = 300 << 10, INBOX_SIZE = 100 << 10, LONGEST = 2200 << 10 };

/*
 * A thread's numbered messages have its index as their tag. Messages that either side may abort have this bit in
 * theirs, and their size as their pattern's seed.
 */
enum { EXPENDABLE = 1 << 8 };

/*
 * A process's region of host memory, with an entry of each array for each slice. A signal is 0 while its inbox is free,
 * and otherwise holds the seed of the inbox's pattern in its high half, and the pattern's size in its low half.
 */
struct words {
    uint64_t counters[SLICES];
    _Atomic uint64_t signals[SLICES];
    char inboxes[SLICES][INBOX_SIZE];
};

/* Where a process publishes a region's key. It may be killed while writing, but a torn key only gives MCAX_INVALID. */
struct key_slot {
    _Atomic uint64_t version; /* even from just before a revocation until the new key is posted */
    _Atomic char key[320];
};

/* What the test counts, to show that each kind of work has happened. */
enum tally { OPERATIONS, REVOCATIONS, BATCHES, ABORTS, COOKIES, SIGNALS, TALLIES };

/* Mapped by the lead and every peer. `pool` is a process's data region, and `words` its struct words. */
extern struct shared_state {
    uint64_t seed;
    _Atomic enum { RUNNING, FINISHING, OVER } phase;
    _Atomic uint64_t tallies[TALLIES];
    struct {
        struct key_slot pool, words;
        _Atomic int64_t active_at[THREADS];
    } processes[PROCESSES];
} * shared;

/* This process's regions. After the start, only the thread of actor 0 uses `pool`. */
extern struct range_set pool;
extern struct words *words;
extern mcax_region_t *words_region;

void post_key(struct key_slot *slot, const mcax_region_t *region);

/* Thread functions. THREADS threads run the first (soak_actor.c), and RECEIVERS the second (soak_receiver.c). */
enum { RECEIVERS = THREADS + 2 };
void run_actor(struct side *side);
void run_receiver(struct side *side);

#endif
