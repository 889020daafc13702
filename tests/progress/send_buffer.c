/* The shared buffer that smcuda sends through: what it costs while it is new, and its choice of stores. */
#include "observe.h"
#include "shared_steps.h"

enum { ROUND_TRIPS = 512 };

/* A buffer that is walked through from end to end costs two faults for each round trip. */
static void count_faults_of_first_messages(struct side *side)
{
    int64_t faults = -own_page_faults();
    play_ping_pong(side, 4 * KIB, ROUND_TRIPS);
    faults += own_page_faults();
    EXPECT_BELOW(512 * KIB, counter_of(side, "btl_smcuda_buffer_bytes"));
#ifdef __SANITIZE_THREAD__
    faults = 0; /* nearly all are for ThreadSanitizer's own memory */
#endif
    EXPECT_BELOW(ROUND_TRIPS / 2, faults);
}

static void count_faults_again_after_pause(struct side *side)
{
    count_faults_of_first_messages(side);
    EXPECT_SOON(counter_of(side, "btl_smcuda_buffer_bytes") == 0);
    channel_barrier(side);
    count_faults_of_first_messages(side);
}

/* No counter shows the kind of store. There are enough packets for a tuned sender to try both kinds. */
static void exchange_many_packets(struct side *side)
{
    for (unsigned i = 0; i < rounds(12); i++)
        exchange_messages(side, MIB + i);
}

const struct test_case send_buffer_cases[] = {
    {"first_messages_take_few_faults", "The first few hundred messages to a peer reuse a few pages.",
     count_faults_of_first_messages, count_faults_of_first_messages, FIRST_ONLY},
    {"messages_after_pause_take_few_faults", "The first messages after a long pause reuse a few pages.",
     count_faults_again_after_pause, count_faults_again_after_pause, FIRST_ONLY | FULL_ONLY},
    {"untuned_stores_deliver", "With btl_smcuda_tune_stores=false, long messages arrive intact.", exchange_many_packets,
     exchange_many_packets, FIRST_ONLY, .settings = {"btl_smcuda_tune_stores=false"}},
    {0},
};
