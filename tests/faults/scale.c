/* Many peers, at once and over time. */
#include "verify/harness.h"

#include <malloc.h>
#include <sys/resource.h>

enum { TAG = 1, UNWANTED_TAG = 2, LAST_TAG = 3, SETTLED_AFTER = 100, IDLE_PEERS = 256, EVERYONE = 64 };

static int64_t heap_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
}

/* ---- Clients that come and go ---- */

/* Half are killed, at any stage. Each leaves a message that nobody wants. */
static void host_client(struct side *side, const char *key, unsigned number)
{
    struct side client = start_peer(side, number);
    tell_text(&client, key);
    if (number % 8 != 1)
        hear(&client);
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
    struct holdings settled = {0};
    int64_t heap = 0;
    for (unsigned number = 0, total = is_full_run() ? 10000 : 2 * SETTLED_AFTER; number < total; number++) {
        host_client(side, mcax_region_key(region), number);
        if (number + 1 != SETTLED_AFTER)
            continue;
        EXPECT_SOON(counter_of(side, "peers") == 0);
        sleep_ms(200);
        settled = holdings();
        heap = heap_bytes();
    }
    expect_no_more_than(settled);
    EXPECT_SOON(heap_bytes() < heap + (is_full_run() ? 256 : 48) * (int64_t)KIB);
    EXPECT(counter_of(side, "dropped_messages") > SETTLED_AFTER);
    EXPECT_BELOW(SETTLED_AFTER / 2, counter_of(side, "queued_messages"));
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, UNWANTED_TAG, buffer_new(side, 4 * KIB, BLANK)->data, 4 * KIB, NULL, NULL));
}

static void be_client(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    open_context(side, NULL);
    hear_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    const struct buffer *buffer = buffer_new(side, 100 * KIB, 1);
    OK(mcax_send(side->mcax, mcax_remote_owner(remote), UNWANTED_TAG, buffer->data, 4 * KIB, NULL));
    OK(mcax_put(remote, 0, buffer->data, buffer->size, NULL));
    tell(side, 0);
}

/* The budget holds what the two that close have sent, but not what all the dead ones have. */
enum { SENT_BEFORE_CLOSING = 2000, DEAD = 6 };

static void collect_from_departed(struct side *side)
{
    open_context(side, NULL);
    for (unsigned number = 0; number < 2 + DEAD; number++) {
        struct side worker = start_peer(side, number);
        connect_sides(&worker);
        hear(&worker);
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
        OK(outcome(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, NULL, side->done), side->done));
}

static void send_and_depart(struct side *side)
{
    open_context(side, NULL);
    connect_sides(side);
    for (unsigned i = 0; i < (side->number < 2 ? SENT_BEFORE_CLOSING : 10); i++)
        send_pattern(side, side->number < 2 ? TAG : UNWANTED_TAG, side->number < 2 ? 0 : 7 * KIB, 1);
    OK(mcax_send(side->mcax, side->peer, LAST_TAG, NULL, 0, NULL));
    tell(side, 0);
}

/* ---- Idle peers ---- */

static void allow_descriptors(void)
{
    struct rlimit limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0);
}

/* Each has the suite's own channel too. */
static void keep_idle_peers(struct side *side)
{
    static struct side peers[IDLE_PEERS];
    const unsigned count = is_full_run() ? IDLE_PEERS : IDLE_PEERS / 8;
    allow_descriptors();
    exchange_messages(side, SMALL);
    int64_t resident = process_status("VmRSS");
    size_t descriptors = holdings().descriptors;
    for (unsigned i = 0; i < count; i++) {
        peers[i] = start_peer(side, i + 1);
        exchange_messages(&peers[i], SMALL);
    }
    EXPECT_SOON(holdings().descriptors <= descriptors + count * (3 + 1));
    EXPECT_BELOW(resident + count * 128, process_status("VmRSS"));
    for (unsigned i = 0; i < count; i++)
        dismiss_peer(&peers[i]);
}

static void exchange_once(struct side *side)
{
    exchange_messages(side, SMALL);
}

/* ---- All to all ---- */

static unsigned crowd_size(void)
{
    return is_full_run() ? EVERYONE : EVERYONE / 4;
}

static void gather_crowd(struct side *side)
{
    static struct side crowd[EVERYONE];
    static char addresses[EVERYONE][MAX_TEXT];
    for (unsigned i = 0; i < crowd_size(); i++) {
        crowd[i] = start_peer(side, i);
        hear_text(&crowd[i], addresses[i]);
    }
    for (unsigned i = 0; i < crowd_size() * crowd_size(); i++)
        tell_text(&crowd[i % crowd_size()], addresses[i / crowd_size()]);
    for (unsigned i = 0; i < crowd_size(); i++)
        hear(&crowd[i]);
    for (unsigned i = 0; i < crowd_size(); i++)
        dismiss_peer(&crowd[i]);
}

static void exchange_with_everyone(struct side *side)
{
    mcax_peer_t peers[EVERYONE];
    struct buffer *received[EVERYONE] = {0};
    open_context(side, NULL);
    tell_text(side, mcax_address(side->mcax));
    for (unsigned i = 0; i < crowd_size(); i++) {
        hear_text(side, side->address);
        OK(mcax_connect(side->mcax, side->address, &peers[i], side->done));
    }
    OK(await(side->done));
    for (unsigned i = 0; i < crowd_size(); i++) {
        side->peer = peers[i];
        start_send(side, TAG, 20 * KIB, side->number * EVERYONE + i);
        received[i] = start_recv(side, TAG, 20 * KIB);
    }
    OK(await(side->done));
    for (unsigned i = 0; i < crowd_size(); i++)
        EXPECT(holds(received[i], i * EVERYONE + side->number));
    tell(side, 0);
}

const struct behaviour scale_cases[] = {
    {"server_outlives_its_clients",
     "After any number, half of them killed, it holds what it held after the first hundred.", serve_clients, be_client,
     BARE, .settings = {"leftover_budget=128k", "verbose=-1"}},
    {"messages_of_the_dead_go_first", "Past leftover_budget, those of peers that closed are the last to be dropped.",
     collect_from_departed, send_and_depart, BARE, .settings = {"leftover_budget=700k", "verbose=-1"}},
    {"idle_peers_cost_little", "Each costs at most 128 KiB of resident memory and three descriptors.", keep_idle_peers,
     exchange_once},
    {"all_connect_to_all", "Far more processes than cores finish an exchange.", gather_crowd, exchange_with_everyone,
     BARE},
    {0},
};
