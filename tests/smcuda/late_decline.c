/*
 * A btl may decline a transfer after it has moved some of its bytes, and the core then starts over on another path.
 * mcax_cancel must not withdraw such a transfer: MCAX_CANCELLED would tell the application that nothing was written.
 */
#include "wrap.h"

#include <string.h>

enum { SIZE = 256 << 10, ROUNDS = 200 };

static unsigned declines;

static mcax_status_t decline_after_starting(void *endpoint, void *handle, mcax_transfer_t *transfer)
{
    (void)endpoint, (void)handle;
    declines += mcax_btl_proceed(transfer);
    return MCAX_UNSUPPORTED;
}

START_TEST(transfer_that_has_begun_is_not_cancelled)
{
    static char data[SIZE];
    const char *settings[] = {"btl=smcuda", NULL};
    wrap_smcuda()->transfer = decline_after_starting;
    mcax_t *initiator, *target;
    void *pool;
    mcax_region_t *region;
    mcax_remote_t *remote;
    mcax_completion_t *done;
    OK(mcax_open(settings, &initiator));
    OK(mcax_open(settings, &target));
    OK(mcax_alloc(target, SIZE, &pool));
    OK(mcax_register(target, pool, SIZE, MCAX_WRITE, &region));
    OK(mcax_attach(initiator, mcax_region_key(region), &remote, NULL));
    ck_assert_str_eq(mcax_remote_path(remote), "smcuda:mapped");
    OK(mcax_completion_create(initiator, &done));

    for (int round = 1; round <= ROUNDS; round++) {
        memset(data, round, SIZE);
        OK(mcax_put(remote, 0, data, SIZE, done));
        OK(mcax_cancel(done));
        OK(mcax_wait(done, MCAX_FOREVER));
        ck_assert(memcmp(pool, data, SIZE) == 0);
    }
    ck_assert_uint_eq(declines, ROUNDS);

    OK(mcax_close(initiator, MCAX_FOREVER));
    OK(mcax_close(target, MCAX_FOREVER));
}
END_TEST

int main(void)
{
    return run_test("late_decline", transfer_that_has_begun_is_not_cancelled);
}
