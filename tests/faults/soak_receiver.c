/* The threads of the soak test that check what arrives: numbered messages, expendable messages and signals. */
#include "soak.h"

enum { KNOWN_PEERS = 256 };

/* The number that the next message on this connection must have. A new connection replaces the least recently used. */
static uint64_t next_sequence_number(const mcax_message_t *message)
{
    static _Thread_local struct sequence {
        mcax_peer_t from;
        uint64_t received;
        int64_t used;
    } sequences[KNOWN_PEERS];
    struct sequence *sequence = sequences, *oldest = NULL;
    for (; sequence < sequences + KNOWN_PEERS && sequence->from != message->from; sequence++)
        if (!oldest || sequence->used < oldest->used)
            oldest = sequence;
    if (sequence == sequences + KNOWN_PEERS)
        *(sequence = oldest) = (struct sequence){.from = message->from};
    sequence->used = now_ms();
    return sequence->received++;
}

static void check_message(void *arg, const mcax_message_t *message, const void *data)
{
    (void)arg;
    EXPECT(data && host_has_pattern(data, message->size, next_sequence_number(message)));
}

/*
 * Thread 0 gets its messages through a callback. The other thread uses mcax_recv, after a probe about half of the time.
 */
static void receive_numbered(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LONGEST, BLANK);
    if (side->thread == 0)
        OK(mcax_on_message(side->mcax, 0, check_message, NULL));
    while (side->thread == 0 && shared->phase != OVER)
        EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_progress_some(side->mcax, 3, 20));
    for (mcax_message_t message; shared->phase != OVER;) {
        if (shared->tallies[OPERATIONS] % 2 &&
            EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_probe(side->mcax, MCAX_ANY_PEER, side->thread, NULL, 20)) !=
                MCAX_OK)
            continue;
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, side->thread, buffer->data, LONGEST, &message, side->done));
        mcax_status_t status = mcax_wait(side->done, 20);
        if (status == MCAX_TIMEOUT && OK(mcax_cancel(side->done)) == MCAX_OK)
            status = await(side->done);
        if (status != MCAX_CANCELLED && EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, status) == MCAX_OK)
            EXPECT(part_has_pattern(buffer, 0, message.size, next_sequence_number(&message), 0));
    }
}

/* Discards some, aborts the receives of others, and checks those that arrive whole. */
static void receive_expendable(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LONGEST, BLANK);
    for (uint64_t random = shared->seed + side->number; shared->phase != OVER;) {
        mcax_message_t message;
        mcax_status_t status = mcax_probe_masked(side->mcax, MCAX_ANY_PEER, EXPENDABLE, EXPENDABLE, &message, 20);
        if (EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, status) != MCAX_OK)
            continue;
        uint64_t choice = random_below(&random, 4);
        if (choice == 0) {
            OK(mcax_discard(side->mcax, MCAX_ANY_PEER, EXPENDABLE, EXPENDABLE, NULL));
            continue;
        }
        /* The sender may have withdrawn the message since the probe, so even a patient receive ends in an abort. */
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, message.tag, buffer->data, LONGEST, &message, side->done));
        status = mcax_wait(side->done, choice == 1 ? 0 : 5);
        if (status == MCAX_TIMEOUT)
            status = abort_and_wait(side->done);
        if (status != MCAX_CANCELLED && EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, status) == MCAX_OK)
            EXPECT(part_has_pattern(buffer, 0, message.size, message.size, 0));
    }
}

/* Waits briefly for each slice's signal in turn. An inbox that has been checked is free again. */
static void empty_inboxes(void)
{
    for (size_t slice = 0; shared->phase != OVER; slice = (slice + 1) % SLICES) {
        uint64_t signal = 0, offset = offsetof(struct words, signals) + 8 * slice;
        if (EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait_signal(words_region, offset, &signal, 2)) != MCAX_OK)
            continue;
        EXPECT((uint32_t)signal <= INBOX_SIZE &&
               host_has_pattern(words->inboxes[slice], (uint32_t)signal, signal >> 32));
        words->signals[slice] = 0;
        shared->tallies[SIGNALS]++;
    }
}

void run_receiver(struct side *side)
{
    set_failure_note("seed %llu, process %u", (unsigned long long)shared->seed, side->number % PROCESSES);
    if (side->thread < THREADS)
        receive_numbered(side);
    else if (side->thread == THREADS)
        receive_expendable(side);
    else
        empty_inboxes();
}
