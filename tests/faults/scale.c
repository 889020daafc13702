/* Scale: many peers at once, many that come and go over a server's life, and many ranges and remotes. */
#include "verify/harness.h"

#include <malloc.h>
#include <sys/resource.h>

enum { TAG = 1, UNWANTED_TAG = 2, LAST_TAG = 3, WARM_UP_CLIENTS = 100, IDLE_PEERS = 256, MAX_PROCESSES = 64 };

static int64_t heap_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
}

/* ---- Clients that come and go ---- */

/*
 * Every second client is killed: most after their work, and some at an arbitrary point in it. A client that gets far
 * enough leaves an unexpected message that the server does not receive.
 */
static void serve_one_client(struct side *side, const char *key, unsigned number)
{
    struct side client = start_peer(side, number);
    channel_send_text(&client, key);
    if (number % 8 != 1)
        channel_recv(&client);
    else
        sleep_ms((int)(number / 8 % 8));
    if (number % 2)
        kill_peer(&client);
    else
        dismiss_peer(&client);
}

static void serve_clients(struct side *side)
{
    mcax_region_t *region = NULL;
    open_context(side, NULL);
    OK(mcax_register(side->mcax, library_memory.allocate(side->mcax, MIB), MIB, READ_WRITE, &region));
    struct resource_usage baseline = {0};
    int64_t heap = 0;
    for (unsigned number = 0, total = is_full_run() ? 10000 : 2 * WARM_UP_CLIENTS; number < total; number++) {
        serve_one_client(side, mcax_region_key(region), number);
        if (number + 1 != WARM_UP_CLIENTS)
            continue;
        EXPECT_SOON(counter_of(side, "peers") == 0);
        sleep_ms(200);
        baseline = count_resources();
        heap = heap_bytes();
    }
    expect_no_more_than(baseline);
    EXPECT_SOON(heap_bytes() < heap + (is_full_run() ? 256 : 48) * (int64_t)KIB);
    EXPECT(counter_of(side, "dropped_messages") > WARM_UP_CLIENTS);
    EXPECT_BELOW(WARM_UP_CLIENTS / 2, counter_of(side, "queued_messages"));
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, UNWANTED_TAG, buffer_new(side, 4 * KIB, BLANK)->data, 4 * KIB, NULL, NULL));
}

static void run_client(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    open_context(side, NULL);
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    const struct buffer *buffer = buffer_new(side, 100 * KIB, 1);
    OK(mcax_send(side->mcax, mcax_remote_owner(remote), UNWANTED_TAG, buffer->data, 4 * KIB, NULL));
    OK(mcax_put(remote, 0, buffer->data, buffer->size, NULL));
    channel_send(side, 0);
}

/*
 * Peers 0 and 1 close cleanly, and DEAD more are killed. leftover_budget has room for the messages of the first two,
 * but not for all of the others' as well.
 */
enum { SENT_BEFORE_CLOSING = 2000, DEAD = 6 };

static void receive_from_lost_peers(struct side *side)
{
    open_context(side, NULL);
    for (unsigned number = 0; number < 2 + DEAD; number++) {
        struct side worker = start_peer(side, number);
        connect_sides(&worker);
        channel_recv(&worker);
        if (number < 2) {
            dismiss_peer(&worker);
        } else {
            await_arrival(&worker, LAST_TAG);
            kill_peer(&worker);
        }
        EXPECT_SOON(counter_of(side, "peers") == 0);
    }
    EXPECT_SOON(counter_of(side, "dropped_messages") > 0);
    for (unsigned i = 0; i < 2 * SENT_BEFORE_CLOSING; i++)
        OK(final_status(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, NULL, side->done), side->done));
}

static void send_before_loss(struct side *side)
{
    open_context(side, NULL);
    connect_sides(side);
    for (unsigned i = 0; i < (side->number < 2 ? SENT_BEFORE_CLOSING : 10); i++)
        send_pattern(side, side->number < 2 ? TAG : UNWANTED_TAG, side->number < 2 ? 0 : 7 * KIB, 1);
    OK(mcax_send(side->mcax, side->peer, LAST_TAG, NULL, 0, NULL));
    channel_send(side, 0);
}

/* ---- Idle peers ---- */

static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0);
}

/* Each peer may cost three descriptors in the library, and one more for the harness's channel. */
static void keep_idle_peers(struct side *side)
{
    static struct side peers[IDLE_PEERS];
    const unsigned count = is_full_run() ? IDLE_PEERS : IDLE_PEERS / 8;
    raise_descriptor_limit();
    exchange_messages(side, SMALL);
    int64_t resident = process_status("VmRSS");
    size_t descriptors = count_resources().descriptors;
    for (unsigned i = 0; i < count; i++) {
        peers[i] = start_peer(side, i + 1);
        exchange_messages(&peers[i], SMALL);
    }
    EXPECT_SOON(count_resources().descriptors <= descriptors + count * (3 + 1));
    EXPECT_BELOW(resident + count * 128, process_status("VmRSS"));
    for (unsigned i = 0; i < count; i++)
        dismiss_peer(&peers[i]);
}

static void exchange_once(struct side *side)
{
    exchange_messages(side, SMALL);
}

/* ---- All to all ---- */

static unsigned process_count(void)
{
    return is_full_run() ? MAX_PROCESSES : MAX_PROCESSES / 4;
}

/* The lead only starts the processes, and gives each one the addresses of all. */
static void distribute_addresses(struct side *side)
{
    static struct side processes[MAX_PROCESSES];
    static char addresses[MAX_PROCESSES][MAX_TEXT];
    for (unsigned i = 0; i < process_count(); i++) {
        processes[i] = start_peer(side, i);
        channel_recv_text(&processes[i], addresses[i]);
    }
    for (unsigned i = 0; i < process_count() * process_count(); i++)
        channel_send_text(&processes[i % process_count()], addresses[i / process_count()]);
    for (unsigned i = 0; i < process_count(); i++)
        channel_recv(&processes[i]);
    for (unsigned i = 0; i < process_count(); i++)
        dismiss_peer(&processes[i]);
}

static void exchange_with_everyone(struct side *side)
{
    mcax_peer_t peers[MAX_PROCESSES];
    struct buffer *received[MAX_PROCESSES] = {0};
    open_context(side, NULL);
    channel_send_text(side, mcax_address(side->mcax));
    for (unsigned i = 0; i < process_count(); i++) {
        channel_recv_text(side, side->address);
        OK(mcax_connect(side->mcax, side->address, &peers[i], side->done));
    }
    OK(await(side->done));
    for (unsigned i = 0; i < process_count(); i++) {
        side->peer = peers[i];
        start_send(side, TAG, 20 * KIB, side->number * MAX_PROCESSES + i);
        received[i] = start_recv(side, TAG, 20 * KIB);
    }
    OK(await(side->done));
    for (unsigned i = 0; i < process_count(); i++)
        EXPECT(has_pattern(received[i], i * MAX_PROCESSES + side->number));
    channel_send(side, 0);
}

/* ---- Many ranges, and many remotes ---- */

enum { BLOCKS = 1500, BLOCK_SIZE = 4096, REMOTES = 50000 };

/* Each block's descriptor crosses the link. The initiator is stopped, so the link usually fills up in mid-reply. */
static void own_many_blocks(struct side *side)
{
    static mcax_range_t blocks[BLOCKS];
    for (int is_revoked = 0; is_revoked < 2; is_revoked++) {
        mcax_region_t *region = NULL;
        for (size_t i = 0; i < BLOCKS; i++)
            blocks[i] = (mcax_range_t){library_memory.allocate(side->mcax, BLOCK_SIZE), BLOCK_SIZE};
        OK(mcax_register_ranges(side->mcax, blocks, BLOCKS, MCAX_READ, &region));
        const size_t descriptors = count_resources().descriptors;
        channel_send_text(side, mcax_region_key(region));
        channel_recv(side);
        stop_peer(side);
        sleep_ms(MOMENT_MS);
        EXPECT_BELOW(descriptors + 8, count_resources().descriptors);
        if (is_revoked)
            OK(mcax_revoke(region, side->done));
        resume_peer(side);
        OK(await(side->done));
        channel_barrier(side);
        OK(mcax_deregister(region, patience_ms()));
    }
}

static void attach_many_blocks(struct side *side)
{
    for (int is_revoked = 0; is_revoked < 2; is_revoked++) {
        char key[MAX_TEXT], byte;
        mcax_remote_t *remote = NULL;
        channel_recv_text(side, key);
        OK(mcax_attach(side->mcax, key, &remote, side->done));
        channel_send(side, 0);
        if (EXPECT_EITHER(MCAX_OK, is_revoked ? MCAX_REVOKED : MCAX_OK, await(side->done)) == MCAX_OK)
            EXPECT_EITHER(MCAX_OK, is_revoked ? MCAX_REVOKED : MCAX_OK,
                          mcax_get(remote, BLOCKS * BLOCK_SIZE - 1, &byte, 1, NULL));
        if (!is_revoked && strcmp(this_configuration->transport, "smcuda") == 0)
            EXPECT_EQUAL(BLOCKS, counter_of(side, "btl_smcuda_mappings"));
        channel_barrier(side);
        mcax_detach(remote);
    }
    EXPECT_EQUAL(0, counter_of(side, "remotes"));
}

/* If each remote had to search all the batches, this would take minutes. */
static void lose_owner_of_many_remotes(struct side *side)
{
    char key[MAX_TEXT];
    struct range_set local = range_set_new(side, &(size_t){SMALL}, 1, ONE_KIND, BLANK, 0);
    channel_recv_text(side, key);
    stop_peer(side);
    for (size_t i = 0; i < REMOTES; i++) {
        mcax_remote_t *remote = NULL;
        OK(mcax_attach_later(side->mcax, key, &remote));
        OK(mcax_read(&(mcax_batch_t){local.region, remote, &(mcax_span_t){0, 0, SMALL}, 1}, 1, side->done));
        mcax_detach(remote);
    }
    const int64_t killed_at = now_ms();
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    EXPECT_EQUAL(0, counter_of(side, "remotes"));
    EXPECT_BELOW(patience_ms(), now_ms() - killed_at);
    range_set_free(&local);
}

const struct test_case scale_cases[] = {
    {"attach_reply_keeps_pace_with_the_link",
     "A region of many mcax_alloc blocks is mapped whole with a few descriptors, and can be revoked in mid-attach.",
     own_many_blocks, attach_many_blocks},
    {"loss_takes_linear_time", "Losing a peer with 50,000 remotes, each with a batch, does not stall the context.",
     lose_owner_of_many_remotes, own_region},
    {"server_outlives_its_clients",
     "After any number of clients, half of them killed, a server uses no more resources than after the first hundred.",
     serve_clients, run_client, BARE, .settings = {"leftover_budget=128k", "verbose=-1"}},
    {"messages_of_the_dead_go_first",
     "Past leftover_budget, messages from crashed peers are dropped before those from peers that closed.",
     receive_from_lost_peers, send_before_loss, BARE, .settings = {"leftover_budget=700k", "verbose=-1"}},
    {"idle_peers_cost_little", "An idle peer costs at most 128 KiB of resident memory and three descriptors.",
     keep_idle_peers, exchange_once},
    {"all_connect_to_all", "Far more processes than cores finish an all-to-all exchange.", distribute_addresses,
     exchange_with_everyone, BARE},
    {0},
};
