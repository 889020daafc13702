/*
 * Holds, with which a test keeps work on the device for as long as it likes. A hold is a command that does not finish
 * until the next cuMockRelease, so whatever is queued behind it stays queued.
 */
#include "mock.h"

static uint64_t releases;     /* a HOLD command has this as its `value`, and finishes once they differ */
static uint64_t holds;        /* since the latest release */
static uint64_t least_copied; /* the size from which copies are held, or 0 */

static void hold_stream(CUstream stream)
{
    stream_add(stream, (struct command){HOLD, .value = releases});
    holds++;
}

void hold_before_copy(CUstream stream, uint64_t bytes)
{
    if (least_copied > 0 && bytes >= least_copied)
        hold_stream(stream);
}

bool hold_has_ended(const struct command *command)
{
    return command->value != releases;
}

uint64_t hold_count(void)
{
    return holds;
}

void holds_await(void)
{
    check_may_block();
    streams_await_spinning();
    while (holds > 0)
        sleep_unlocked();
}

void cuMockHoldStream(void *handle)
{
    CONTROL_CALL;
    CUstream stream = handle;
    if (stream_resolve(&stream) != CUDA_SUCCESS)
        abort();
    hold_stream(stream);
}

void cuMockHoldCopies(uint64_t least_bytes)
{
    CONTROL_CALL;
    least_copied = least_bytes;
}

void cuMockRelease(void)
{
    CONTROL_CALL;
    releases++;
    holds = least_copied = 0;
}
