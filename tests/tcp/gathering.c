/* Small packets that are sent together share a system call, and none is held back for long. */
#include "verify/harness.h"

#include <signal.h>
#include <sys/wait.h>

enum { TAG = 1, BURST = 64 };

/* Returns how many system calls the burst has taken so far. */
static uint64_t post_burst(struct side *side)
{
    static uint64_t words[BURST];
    const uint64_t before = counter_of(side, "btl_tcp_send_calls");
    for (size_t i = 0; i < BURST; i++) {
        words[i] = i;
        OK(mcax_send(side->mcax, side->peer, TAG, &words[i], sizeof *words, side->done));
    }
    return counter_of(side, "btl_tcp_send_calls") - before;
}

static void receive_burst(struct side *side)
{
    for (uint64_t i = 0, word; i < BURST; i++) {
        OK(mcax_recv(side->mcax, side->peer, TAG, &word, sizeof word, NULL, NULL));
        EXPECT_EQUAL(i, word);
    }
}

/* A burst that the scheduler interrupts takes more calls, so this goes on until one was not. */
static void post_bursts_and_leave(struct side *side)
{
    const int64_t give_up = now_ms() + patience_ms();
    for (bool is_gathered = false; !is_gathered;) {
        EXPECT(now_ms() < give_up);
        is_gathered = post_burst(side) <= BURST / 16;
        channel_recv(side); /* with no call into mcax, so the progress thread has to send the rest */
        channel_send(side, is_gathered);
        OK(await(side->done));
    }
}

static void receive_bursts(struct side *side)
{
    do {
        receive_burst(side);
        channel_send(side, 0);
    } while (!channel_recv(side));
}

/* ---- A send that is reported as complete has left the process ---- */

static void post_burst_and_stop(struct side *side)
{
    for (unsigned round = 0; round < rounds(20); round++) {
        post_burst(side);
        OK(await(side->done));
        raise(SIGSTOP);
    }
}

static void receive_from_stopped(struct side *side)
{
    for (unsigned round = 0; round < rounds(20); round++) {
        receive_burst(side);
        EXPECT(waitid(P_PID, (id_t)side->pid, &(siginfo_t){0}, WSTOPPED) == 0);
        resume_peer(side);
    }
}

/* ---- Blocking sends, and replies ---- */

static void send_one_by_one(struct side *side)
{
    const uint64_t before = counter_of(side, "btl_tcp_send_calls");
    for (uint64_t i = 0; i < BURST; i++) {
        OK(mcax_send(side->mcax, side->peer, TAG, &i, sizeof i, NULL));
        EXPECT(counter_of(side, "btl_tcp_send_calls") > before + i);
    }
}

static void post_gets_to_stopped_owner(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, BURST * SMALL, BLANK);
    channel_barrier(side);
    stop_peer(side);
    for (size_t i = 0; i < BURST; i++)
        OK(mcax_get(remote, i * SMALL, buffer->data + i * SMALL, SMALL, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    resume_peer(side);
    OK(await(side->done));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    channel_barrier(side);
}

static void count_replies(struct side *side)
{
    publish_new_region(side, BURST * SMALL, MCAX_READ);
    const uint64_t calls = counter_of(side, "btl_tcp_send_calls"), packets = counter_of(side, "btl_tcp_packets");
    channel_barrier(side);
    channel_barrier(side);
    EXPECT(counter_of(side, "btl_tcp_packets") - packets >= BURST);
    EXPECT_BELOW(BURST / 8 + 1, counter_of(side, "btl_tcp_send_calls") - calls);
}

const struct test_case gathering_cases[] = {
    {"posted_sends_share_a_system_call",
     "Small messages that are posted together leave together, even if their sender makes no further call.",
     post_bursts_and_leave, receive_bursts, FIRST_ONLY},
    {"completed_sends_have_left", "No message is held back once mcax_wait has reported its send as complete.",
     receive_from_stopped, post_burst_and_stop, FIRST_ONLY},
    {"blocking_sends_leave_at_once", "A blocking send is with the kernel when it returns.", send_one_by_one,
     receive_burst, FIRST_ONLY},
    {"replies_share_a_system_call", "The answers to requests that have arrived together leave together.",
     post_gets_to_stopped_owner, count_replies, FIRST_ONLY},
    {0},
};
