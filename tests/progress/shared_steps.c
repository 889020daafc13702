/* Steps that several files of this program share. */
#include "shared_steps.h"

#include <poll.h>

void take_lease(struct side *side)
{
    mcax_message_t message;
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, UNUSED_TAG, &message, 1));
}

void await_in_event_loop(struct side *side)
{
    struct pollfd watched = {.events = POLLIN};
    while (EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_wait(side->done, 0)) == MCAX_TIMEOUT)
        if (EXPECT_EITHER(MCAX_OK, MCAX_BUSY, mcax_arm(side->mcax, &watched.fd)) == MCAX_OK)
            EXPECT_EQUAL(1, poll(&watched, 1, patience_ms()));
}

void play_ping_pong(struct side *side, size_t size, unsigned count)
{
    char data[4 * KIB] = {0};
    EXPECT(size <= sizeof data);
    for (unsigned turn = 0; turn < 2 * count; turn++) {
        if (is_lead(side) == (turn % 2 == 0))
            OK(mcax_send(side->mcax, side->peer, TAG, data, size, NULL));
        else
            OK(mcax_recv(side->mcax, side->peer, TAG, data, size, NULL, NULL));
    }
}

bool is_on_smcuda(void)
{
    return strcmp(this_configuration->transport, "smcuda") == 0;
}
