/* Tests, by the kernel's own counts, that the adapter moves the bytes, and of what a peer leaves in it. */
#include "../cluster/ucx_shim.h"
#include "broken_verbs.h"
#include "verbs.h"

enum { TAG = 1, THREADS = 3, MTU = 4096, SLICE_SIZE = 64 << 10 };

/* ---- The data path ---- */

static void transfer_past_stopped_owner(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    read_and_write(side, remote);
    uint64_t packets = device_counter(0, "sent_pkts");
    struct buffer *local = buffer_new(side, LARGE, BLANK);
    stop_peer(side);
    OK(mcax_get(remote, 0, local->data, LARGE, side->done));
    OK(await(side->done));
    EXPECT(has_pattern(local, TARGET_SEED));
    OK(mcax_put(remote, 0, local->data, LARGE, side->done));
    OK(await(side->done));
    resume_peer(side);
    EXPECT(device_counter(0, "sent_pkts") - packets >= 2 * LARGE / MTU);

    kill_peer(side);
    await_loss(side);
    EXPECT_ERROR(side, MCAX_PEER_LOST, mcax_get(remote, 0, local->data, LARGE, NULL));
    set_failure_note("the error is: %s", mcax_last_error());
    EXPECT(strstr(mcax_last_error(), "127.0.0.1") || strstr(mcax_last_error(), "::1"));
}

/* ---- Waking ---- */

/* Many, since a round shows nothing if an earlier sleep has left the completion queue armed. */
enum { LATE_ROUNDS = 8 };

/* The argument is a ucp_worker_h, and the result a ucs_status_t. */
static signed char (*real_arm)(void *worker);
static struct side *_Atomic sender_to_prompt;

/* Completions arrive during the pause, which comes after the btl's last poll. Arming raises no event for those. */
static signed char arm_late(void *worker)
{
    struct side *sender = atomic_exchange(&sender_to_prompt, NULL);
    if (sender)
        channel_barrier(sender);
    sleep_ms(MOMENT_MS);
    return real_arm(worker);
}

/* A btl that slept past such a packet would find it by its timer, and conclude that the adapter raises no events. */
static void wait_with_late_arming(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_new(side, SLICE_SIZE, BLANK);
    OK(mcax_get(remote, 0, local->data, SLICE_SIZE, NULL));
    real_arm = (__typeof__(real_arm))shim_ucx_call("ucp_worker_arm", (void *)arm_late);
    for (unsigned round = 0; round < 2 * LATE_ROUNDS; round++) {
        set_failure_note("round %u", round);
        if (round < LATE_ROUNDS) {
            start_recv(side, TAG, SMALL);
            sender_to_prompt = side;
        } else {
            OK(mcax_get(remote, 0, local->data, SLICE_SIZE, side->done));
        }
        OK(await(side->done));
    }
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, 10 * MOMENT_MS));
    EXPECT_EQUAL(0, counter_of(side, "btl_ucx_timed_polls"));
}

static void send_when_prompted(struct side *side)
{
    publish_new_region(side, SLICE_SIZE, READ_WRITE);
    for (unsigned round = 0; round < LATE_ROUNDS; round++) {
        channel_barrier(side);
        send_pattern(side, TAG, SMALL, round);
    }
}

/* ---- Queue pairs ---- */

static mcax_remote_t *shared_remote;
static pthread_barrier_t all_have_workers;

static void get_and_meet(struct side *side)
{
    struct buffer *local = buffer_new(side, SLICE_SIZE, BLANK);
    OK(mcax_get(shared_remote, 0, local->data, SLICE_SIZE, NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    pthread_barrier_wait(&all_have_workers);
}

/* Peer 0 has one thread. It stays, so that the owner keeps what all peers share. */
static void get_from_threads(struct side *side)
{
    unsigned count = side->number == 0 ? 1 : THREADS;
    shared_remote = attach_published(side);
    pthread_barrier_init(&all_have_workers, NULL, count);
    in_threads(side, count, get_and_meet);
    publish_new_region(side, SMALL, READ_WRITE);
    channel_barrier(side);
}

/*
 * In turn, the peers are killed, close their context, or are disconnected and live on. The adapter reports each drained
 * queue pair only when the owner has gone back to sleep.
 */
static void outlive_threaded_peers(struct side *side)
{
    struct published_region published = publish_new_region(side, SLICE_SIZE, READ_WRITE);
    read_and_write(side, attach_published(side));
    channel_barrier(side);
    size_t before = count_verbs_objects("qp");
    delay_async_events();
    for (unsigned number = 1; number <= (is_full_run() ? 9 : 1); number++) {
        struct side peer = start_peer(side, number);
        channel_send_text(&peer, mcax_region_key(published.region));
        read_and_write(&peer, attach_published(&peer));
        channel_barrier(&peer);
        EXPECT(count_verbs_objects("qp") >= before + THREADS);
        if (number % 3 == 1)
            kill_peer(&peer);
        else if (number % 3 == 2)
            dismiss_peer(&peer);
        else
            OK(mcax_disconnect(side->mcax, peer.peer));
        await_loss(&peer);
        for (int64_t give_up = now_ms() + patience_ms(); count_verbs_objects("qp") > before && now_ms() < give_up;)
            sleep_ms(MOMENT_MS);
        set_failure_note("peer %u", number);
        EXPECT_BELOW(before + 1, count_verbs_objects("qp"));
        if (peer.pid)
            dismiss_peer(&peer);
    }
}

const struct test_case adapter_cases[] = {
    {"adapter_serves_stopped_owner", "Puts and gets go through the adapter, and need nothing of a far owner's CPU.",
     transfer_past_stopped_owner, own_region, FAR_PEERS},
    {"completion_before_arming_is_seen",
     "What completes between a waiter's last poll and its sleep still ends the wait.", wait_with_late_arming,
     send_when_prompted, .settings = {"spin_time=0"}},
    {"lost_peer_leaves_no_queue_pair", "The owner destroys the queue pairs to all of a lost peer's threads.",
     outlive_threaded_peers, get_from_threads},
    {0},
};
