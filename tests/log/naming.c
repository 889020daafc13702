/* Timeouts and losses name their peer, in the message and through mcax_last_error_peer. */
#include "lines.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* It fills the field of the hello, and tries to pass for the end of a name and for a terminal's escape. */
#define HOSTILE_NAME "n);%s\033[2J\xc3xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx"
#define HOSTILE_NAME_SHOWN "n\\x29\\x3b\\x25s\\x1b\\x5b2J\\xc3xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx..."
_Static_assert(sizeof HOSTILE_NAME == 65, "as long as a host name can be");

#define EXPECT_NAMED(status, call, peer, name) \
    (EXPECT_STATUS(status, call), EXPECT_PART(name, mcax_last_error()), EXPECT_EQUAL(peer, mcax_last_error_peer()))

static void fail_with_no_peer(void)
{
    EXPECT_STATUS(MCAX_INVALID, mcax_wait(NULL, 0));
    EXPECT_EQUAL(MCAX_ANY_PEER, mcax_last_error_peer());
}

/* ---- Waits and losses ---- */

enum { LOCAL, FAR };

static void be_hostile(struct side *side)
{
    rename_host(HOSTILE_NAME);
    setenv("RANK", "7", 1);
    open_collecting(side, NULL);
    connect_sides(side);
    own_region(side);
}

static void expect_waits_to_name(struct side *side, const char *name)
{
    mcax_queue_t *queue;
    OK(mcax_queue_create(side->mcax, &queue));
    OK(mcax_queue_watch(queue, side->done, NULL));
    for (int timeout = 0; timeout <= 1; timeout++) {
        EXPECT_NAMED(MCAX_TIMEOUT, mcax_wait(side->done, timeout), side->peer, text_of("receive with a peer %s", name));
        fail_with_no_peer();
        EXPECT_NAMED(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, TAG, NULL, timeout), side->peer, name);
        EXPECT_NAMED(MCAX_TIMEOUT, mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, NULL, timeout), MCAX_ANY_PEER, "yet");
        EXPECT_NAMED(MCAX_TIMEOUT, mcax_queue_take(queue, &(void *){0}, 1, &(size_t){0}, timeout), side->peer, name);
    }
    mcax_queue_destroy(queue);
}

static void wait_for_and_lose(struct side *lead)
{
    const bool is_far = this_case->variant == FAR;
    if (is_far) {
        create_network(1);
        setenv("MCAX_LINK_INTERFACES", "10.77.0.0/24", 1);
    }
    open_collecting(lead, NULL);
    struct side side = is_far ? start_far_peer(lead, 0, 0, 1) : start_peer(lead, 0);
    connect_sides(&side);
    mcax_remote_t *remote = attach_on_any_path(&side);
    char name[MAX_TEXT], word[8];
    snprintf(name, sizeof name, "(pid %d on %s%s, rank 7)", side.pid, HOSTILE_NAME_SHOWN,
             is_far ? " at 10.77.0.2" : "");

    start_recv(&side, TAG, SMALL);
    expect_waits_to_name(&side, name);

    kill_peer(&side);
    fail_with_no_peer();
    EXPECT_NAMED(MCAX_PEER_LOST, await(side.done), side.peer, name);
    fail_with_no_peer();
    EXPECT_NAMED(MCAX_PEER_LOST, mcax_get(remote, 0, word, sizeof word, NULL), side.peer, name);
    mcax_detach(remote);
    fail_with_no_peer();
    EXPECT_NAMED(MCAX_PEER_LOST, mcax_send(side.mcax, side.peer, TAG, word, sizeof word, side.done), side.peer, name);
    fail_with_no_peer();
    EXPECT_NAMED(MCAX_PEER_LOST, await(side.done), side.peer, name);
}

static void be_hostile_on_ipv4(struct side *side)
{
    enter_far_namespace(side);
    setenv("MCAX_LINK_INTERFACES", "10.77.0.0/24", 1);
    be_hostile(side);
}

static void disconnect_and_ask(struct side *side)
{
    const char *name = text_of("pid %d on %s", side->pid, own_host_name());
    start_recv(side, TAG, SMALL);
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_NAMED(MCAX_PEER_LOST, await(side->done), side->peer, name);
}

static void dial_closed_context(struct side *side)
{
    char address[MAX_TEXT];
    open_collecting(side, NULL);
    snprintf(address, sizeof address, "%s", mcax_address(side->mcax));
    const char *name = text_of(" at %s", mcax_host_port(side->mcax));
    struct side other = {0};
    open_collecting(&other, "connect_timeout=5s");
    close_context(side);
    EXPECT_STATUS(MCAX_UNREACHABLE, mcax_connect(other.mcax, address, &other.peer, NULL));
    EXPECT_PART(name, mcax_last_error());
    close_context(&other);
}

/* ---- Holders ---- */

enum { READERS = 5 };

/* It attaches twice, and must still be counted once. */
static void read_until_revoked(struct side *side)
{
    mcax_remote_t *remotes[] = {attach_on_any_path(side), attach_on_any_path(side)};
    char word[8];
    channel_barrier(side);
    while (mcax_get(remotes[0], 0, word, sizeof word, NULL) == MCAX_OK &&
           mcax_get(remotes[1], 0, word, sizeof word, NULL) == MCAX_OK)
        sleep_ms(1);
}

static void stop_reader(struct side *side, const mcax_region_t *region)
{
    channel_send_text(side, mcax_region_key(region));
    channel_send_text(side, mcax_region_key(region));
    channel_barrier(side);
    stop_peer(side);
}

static void name_holders(struct side *side)
{
    struct side readers[READERS] = {*side};
    mcax_region_t *region;
    OK(mcax_register(side->mcax, buffer_of(side, &library_memory, MIB, BLANK)->data, MIB, MCAX_READ, &region));
    for (unsigned i = 1; i < READERS; i++)
        readers[i] = start_peer(side, i);
    for (unsigned i = 0; i < READERS; i++)
        stop_reader(&readers[i], region);

    const char *host = own_host_name();
    char all[MAX_TEXT], last[MAX_TEXT];
    snprintf(all, sizeof all, "5 peers (pid %d on %s and pid %d on %s and pid %d on %s and 2 more) have not",
             readers[0].pid, host, readers[1].pid, host, readers[2].pid, host);
    snprintf(last, sizeof last, "a peer (pid %d on %s)", readers[READERS - 1].pid, host);
    EXPECT_NAMED(MCAX_TIMEOUT, mcax_deregister(region, 1), side->peer, all);

    const mcax_peer_t holder = readers[READERS - 1].peer;
    for (unsigned i = 1; i < READERS - 1; i++)
        kill_peer(&readers[i]);
    resume_peer(side);
    EXPECT_SOON(mcax_deregister(region, 0) == MCAX_TIMEOUT && strncmp(mcax_last_error(), last, strlen(last)) == 0);
    EXPECT_EQUAL(holder, mcax_last_error_peer());
    OK(mcax_revoke(region, side->done));
    fail_with_no_peer();
    EXPECT_NAMED(MCAX_TIMEOUT, mcax_wait(side->done, 1), holder, text_of("revocation with %s", last));

    EXPECT_SOON(mcax_shutdown(side->mcax, 1) == MCAX_TIMEOUT && strncmp(mcax_last_error(), last, strlen(last)) == 0);
    EXPECT_EQUAL(holder, mcax_last_error_peer());
    kill_peer(&readers[READERS - 1]);
}

static void name_peer_of_batch(struct side *side)
{
    mcax_batch_t batch = {.remote = attach_on_any_path(side), .spans = &(mcax_span_t){0, 0, LARGE}, .span_count = 1};
    OK(mcax_register(side->mcax, buffer_new(side, LARGE, BLANK)->data, LARGE, MCAX_READ, &batch.local));
    stop_peer(side);
    OK(mcax_read(&batch, 1, side->done));
    EXPECT_NAMED(MCAX_TIMEOUT, mcax_deregister(batch.local, 1), side->peer,
                 text_of("local side, and a peer (pid %d on %s) has", side->pid, own_host_name()));
    resume_peer(side);
    OK(await(side->done));
    OK(mcax_deregister(batch.local, patience_ms()));
}

/* ---- Peers that cannot be reached ---- */

static void offer_only_tcp(struct side *side)
{
    open_collecting(side, "btl=tcp");
    exchange_addresses(side);
    channel_barrier(side);
}

static void share_no_btl(struct side *lead)
{
    open_collecting(lead, "btl=smcuda");
    struct side side = start_peer(lead, 0);
    exchange_addresses(&side);
    EXPECT_STATUS(MCAX_UNREACHABLE, mcax_connect(side.mcax, side.address, &side.peer, NULL));
    EXPECT_PART(text_of("no transport reaches the peer (pid %d on %s)", side.pid, own_host_name()), mcax_last_error());
    EXPECT_PART("; tcp, here: excluded by btl = \"smcuda\"", mcax_last_error());
    EXPECT_PART("; smcuda, there: excluded by btl = \"tcp\"", mcax_last_error());
    channel_barrier(&side);
    dismiss_peer(&side);
}

/* Until a peer answers, it is named by the host in its address, which may come from anyone. */
static void refuse_hostile_address(struct side *side)
{
    enum { FIXED_LENGTH = 57, CONTEXT_DIGIT = 9 };
    char address[MAX_TEXT];
    EXPECT(unshare(CLONE_NEWNET | (geteuid() == 0 ? 0 : CLONE_NEWUSER)) == 0); /* no name server can be reached */
    open_collecting(side, "btl=smcuda");

    /* Another context, on port 1 of the host "a", an escape and "b". */
    const size_t length =
        (size_t)snprintf(address, sizeof address, "%.*sff000103611b62", FIXED_LENGTH, mcax_address(side->mcax));
    address[CONTEXT_DIGIT] = address[CONTEXT_DIGIT] == '1' ? '2' : '1';
    snprintf(address + length, sizeof address - length, "%016" PRIx64, (uint64_t)XXH3_64bits(address, length));
    EXPECT_STATUS(MCAX_INVALID, mcax_connect(side->mcax, address, &(mcax_peer_t){0}, NULL));
    EXPECT(!strstr(mcax_last_error(), "damaged"));
}

const struct test_case naming_cases[] = {
    {"waits_and_losses_name_local_peer",
     "Each timeout and loss gives the peer's id, pid, rank and host, whose name cannot pass for anything else.",
     wait_for_and_lose, be_hostile, BARE, LOCAL},
    {"waits_and_losses_name_far_peer", "A peer on another machine is named by its IP address too.", wait_for_and_lose,
     be_hostile_on_ipv4, BARE, FAR},
    {"disconnect_names_peer", "An operation that a disconnect fails names the peer.", disconnect_and_ask, stand_by,
     .flags = 0},
    {"silent_peer_is_named_by_address", "A peer that has never answered is named by its host and port.",
     dial_closed_context, NULL, BARE},
    {"stopped_readers_are_named",
     "A deregistration, a revocation and a close name the first readers that hold them up, and count the rest.",
     name_holders, read_until_revoked, .flags = 0},
    {"peer_of_local_batch_is_named", "A deregistration that waits for a batch names that batch's peer.",
     name_peer_of_batch, own_region, .settings = {"btl=tcp"}},
    {"unreachable_peer_explains_each_btl", "With no btl in common, the error says why each side leaves out each one.",
     share_no_btl, offer_only_tcp, BARE},
    {"hostile_address_is_refused", "An address whose host name has a terminal's escape is refused.",
     refuse_hostile_address, NULL, BARE},
    {0},
};
