/*
 * smcuda's inline receive (the btl operation `take`) must accept only a packet that is a whole message.
 *
 * The core writes the sending thread's lane into the first header word of a fragmented eager message, so the first
 * word alone would keep such a packet from matching. This test removes that protection: it registers a copy of the real
 * plugin whose `send` clears the lane, which leaves the third header word, the message's size, as the only difference.
 */
#include "wrap.h"

#include <linux/membarrier.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The types of an eager message's first and later packets, in the low byte of the first header word. */
enum { EAGER_FIRST = 1, EAGER_NEXT = 2 };
/* With btl_smcuda_piece_size=1k, a small message is one packet and a fragmented one is three. */
enum { SMALL_SIZE = 8, FRAGMENTED_SIZE = 3 << 10, TAG = 7 };
enum { ROUNDS_WANTED = 20, MAX_ROUNDS = 5000, EXIT_SKIPPED = 77 };

/* ---- The wrapped plugin ---- */

static atomic_uint first_fragments_sent, inline_attempts, inline_receives;

static mcax_status_t send_without_lane(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                       size_t size)
{
    mcax_btl_header_t changed = *header;
    uint8_t type = (uint8_t)header->words[0];
    if (type == EAGER_FIRST || type == EAGER_NEXT)
        changed.words[0] &= UINT32_MAX;
    first_fragments_sent += type == EAGER_FIRST && header->words[2] > size;
    return real_ops->send(endpoint, lane, &changed, data, size);
}

static ptrdiff_t count_recv_inline(void *endpoint, uint64_t first, uint64_t second, void *data, size_t capacity)
{
    ptrdiff_t size = real_ops->take(endpoint, first, second, data, capacity);
    inline_attempts++;
    inline_receives += size >= 0;
    return size;
}

static void add_wrapped_smcuda(void)
{
    mcax_btl_ops_t *ops = wrap_smcuda();
    ops->send = send_without_lane;
    ops->take = count_recv_inline;
}

/* ---- The test ---- */

static void expect_message(mcax_t *receiver, mcax_peer_t from, const char *expected, size_t size)
{
    char buffer[FRAGMENTED_SIZE] = {0};
    mcax_message_t message;
    OK(mcax_recv(receiver, from, TAG, buffer, sizeof buffer, &message, NULL));
    ck_assert_uint_eq(message.size, size);
    ck_assert_msg(memcmp(buffer, expected, size) == 0, "a message of %zu bytes arrived with other contents", size);
}

/*
 * Each round writes a small, a fragmented and a small message into the ring, and only then receives them. The first
 * rounds get the ring promoted to the polled set. A round counts once the core tried the inline receive for all three
 * messages and got the two small ones: the ring was then in the polled set, with the first fragment at its head.
 */
START_TEST(fragmented_message_is_not_received_inline)
{
    add_wrapped_smcuda();
    mcax_t *sender, *receiver;
    OK(mcax_open((const char *[]){"btl=smcuda", "btl_smcuda_piece_size=1k", "btl_smcuda_eager_limit=64k", NULL},
                 &sender));
    /* The long lease keeps the receiver's progress thread from draining or demoting the ring. */
    OK(mcax_open((const char *[]){"btl=smcuda", "progress_lease=1s", NULL}, &receiver));
    mcax_peer_t to, from;
    mcax_completion_t *sent;
    OK(mcax_connect(sender, mcax_address(receiver), &to, NULL));
    OK(mcax_connect(receiver, mcax_address(sender), &from, NULL));
    OK(mcax_completion_create(sender, &sent));

    static const size_t sizes[] = {SMALL_SIZE, FRAGMENTED_SIZE, SMALL_SIZE};
    const size_t count = sizeof sizes / sizeof *sizes;
    unsigned counted_rounds = 0;
    for (size_t round = 0; round < MAX_ROUNDS && counted_rounds < ROUNDS_WANTED; round++) {
        char data[FRAGMENTED_SIZE];
        for (size_t i = 0; i < sizeof data; i++)
            data[i] = (char)((round + i) % 127 + 1);
        first_fragments_sent = inline_attempts = inline_receives = 0;

        for (size_t i = 0; i < count; i++)
            OK(mcax_send(sender, to, TAG, data, sizes[i], sent));
        for (size_t i = 0; i < count; i++)
            expect_message(receiver, from, data, sizes[i]);
        OK(mcax_wait(sent, MCAX_FOREVER));
        counted_rounds += first_fragments_sent == 1 && inline_attempts == 3 && inline_receives == 2;
    }
    ck_assert_uint_eq(counted_rounds, ROUNDS_WANTED);

    OK(mcax_completion_destroy(sent));
    OK(mcax_close(sender, MCAX_FOREVER));
    OK(mcax_close(receiver, MCAX_FOREVER));
}
END_TEST

int main(void)
{
    long commands = syscall(SYS_membarrier, MEMBARRIER_CMD_QUERY, 0, 0);
    if (commands < 0 || !(commands & MEMBARRIER_CMD_GLOBAL_EXPEDITED)) {
        puts("skipped: without membarrier, smcuda has no polled set and never receives inline");
        return EXIT_SKIPPED;
    }
    return run_test("recv_inline", fragmented_message_is_not_received_inline);
}
