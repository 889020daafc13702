/* Exposing a buffer may register it. So a message whose announcement finds no room keeps its exposure for the retry. */
#include "wrap.h"

#include <string.h>

enum { SIZE = 1 << 20, TAG = 1, REFUSALS = 5 };

static unsigned exposed, unexposed, refusals_left;

static mcax_status_t count_expose(void *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                                  void **exposure)
{
    const mcax_status_t status = real_ops->expose(endpoint, memory, ticket, ticket_size, exposure);
    ck_assert_ptr_null(*exposure);
    *exposure = &exposed;
    exposed++;
    return status;
}

static void count_unexpose(void *endpoint, void *exposure)
{
    (void)endpoint, (void)exposure;
    unexposed++;
}

/* An announcement is the only urgent packet here that has data. */
static mcax_status_t refuse_announcements(void *endpoint, unsigned lane, const mcax_btl_header_t *header,
                                          const void *data, size_t size)
{
    if (!mcax_btl_is_urgent(header) || size == 0 || refusals_left == 0)
        return real_ops->send(endpoint, lane, header, data, size);
    refusals_left--;
    return MCAX_BUSY;
}

START_TEST(retried_message_is_exposed_once)
{
    static char received[SIZE];
    const char *settings[] = {"btl=smcuda", NULL};
    mcax_btl_ops_t *ops = wrap_smcuda();
    ops->expose = count_expose;
    ops->unexpose = count_unexpose;
    ops->send = refuse_announcements;
    mcax_t *sender, *receiver;
    mcax_peer_t peer;
    mcax_completion_t *sent, *done;
    void *data;
    OK(mcax_open(settings, &sender));
    OK(mcax_open(settings, &receiver));
    OK(mcax_connect(sender, mcax_address(receiver), &peer, NULL));
    OK(mcax_completion_create(sender, &sent));
    OK(mcax_completion_create(receiver, &done));
    OK(mcax_alloc(sender, SIZE, &data));
    memset(data, 7, SIZE);

    refusals_left = REFUSALS;
    OK(mcax_recv(receiver, MCAX_ANY_PEER, TAG, received, SIZE, NULL, done));
    OK(mcax_send(sender, peer, TAG, data, SIZE, sent));
    while (mcax_wait(sent, 0) == MCAX_TIMEOUT)
        ;
    OK(mcax_wait(done, MCAX_FOREVER));
    ck_assert(memcmp(received, data, SIZE) == 0);
    ck_assert_uint_eq(refusals_left, 0);
    ck_assert_uint_eq(exposed, 1);
    ck_assert_uint_eq(unexposed, 1);

    refusals_left = -1U;
    OK(mcax_send(sender, peer, TAG, data, SIZE, sent));
    OK(mcax_cancel(sent));
    ck_assert_int_eq(mcax_wait(sent, MCAX_FOREVER), MCAX_CANCELLED);
    ck_assert_uint_eq(exposed, 2);
    ck_assert_uint_eq(unexposed, 2);

    OK(mcax_close(sender, MCAX_FOREVER));
    OK(mcax_close(receiver, MCAX_FOREVER));
}
END_TEST

int main(void)
{
    return run_test("retried_rts", retried_message_is_exposed_once);
}
