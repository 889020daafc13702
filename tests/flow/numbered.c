/* Implements numbered.h. */
#include "numbered.h"

static uint64_t words[NUMBERS + MAX_NUMBERED / 8];

static __attribute__((constructor)) void count_up_words(void)
{
    for (size_t i = 0; i < COUNT_OF(words); i++)
        words[i] = i;
}

const void *numbered_bytes(size_t number)
{
    return &words[number % NUMBERS];
}

bool is_numbered(const void *data, size_t size, size_t number)
{
    return memcmp(data, numbered_bytes(number), size) == 0;
}

void send_numbered(struct side *side, uint64_t tag, size_t size, size_t number, mcax_completion_t *done)
{
    OK(mcax_send(side->mcax, side->peer, tag, numbered_bytes(number), size, done));
}

void recv_numbered(struct side *side, uint64_t tag, size_t size, size_t number)
{
    static _Thread_local uint64_t data[MAX_NUMBERED / 8];
    mcax_message_t message;
    OK(mcax_recv(side->mcax, side->peer, tag, data, sizeof data, &message, NULL));
    EXPECT_EQUAL(number % NUMBERS, data[0]);
    EXPECT_EQUAL(size, message.size);
    EXPECT(is_numbered(data, size, number));
}

void send_units(struct side *side, uint64_t tag, size_t first, size_t count)
{
    for (size_t i = first; i < first + count; i++)
        send_numbered(side, tag, UNIT, i, NULL);
}

void recv_units(struct side *side, uint64_t tag, size_t first, size_t count)
{
    for (size_t i = first; i < first + count; i++)
        recv_numbered(side, tag, UNIT, i);
}

uint64_t polled_counter(const struct side *side, const char *name)
{
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, 0));
    return counter_of(side, name);
}
