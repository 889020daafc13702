/* Connecting and attaching by name on one machine, the life of a region's name, and the syntax. */
#include "names.h"

static void reach_by_name(struct side *side)
{
    char address[MAX_TEXT];
    open_with_secret(side, SECRET, NULL);
    *side = start_peer(side, 0);
    const int port = (int)channel_recv(side);
    channel_recv_text(side, address);

    mcax_remote_t *remote = NULL;
    mcax_peer_t by_address = 0;
    OK(mcax_connect(side->mcax, text_of("127.0.0.1:%d", port).text, &side->peer, side->done));
    OK(mcax_attach(side->mcax, text_of("127.0.0.1:%d/weights", port).text, &remote, side->done));
    OK(await(side->done));
    OK(mcax_connect(side->mcax, address, &by_address, NULL));
    EXPECT(side->peer == by_address && side->peer == mcax_remote_owner(remote));
    EXPECT_TEXT("smcuda", mcax_peer_transport(side->mcax, side->peer));
    expect_contents(side, remote, 1);
    send_pattern(side, TAG, SMALL, 2);
    channel_barrier(side);
}

static void own_named_region(struct side *side)
{
    open_with_secret(side, SECRET, NULL);
    name_new_region(side, "weights", LARGE, 1);
    channel_send(side, (uint64_t)mcax_port(side->mcax));
    channel_send_text(side, mcax_address(side->mcax));
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, (char[SMALL]){0}, SMALL, NULL, NULL));
    channel_barrier(side);
    EXPECT_EQUAL(2, counter_of(side, "lookups_answered"));
    EXPECT_EQUAL(1, counter_of(side, "peers"));
    expect_region(side, loopback_name(side, "/weights").text, 1);
}

static void move_and_lose_names(struct side *side)
{
    open_with_secret(side, SECRET, NULL);
    struct side owner = new_side(SECRET, NULL);
    const struct text latest = loopback_name(&owner, "/latest"), step = loopback_name(&owner, "/model/step 2");
    EXPECT_FAILURE(MCAX_REVOKED, "/latest: the owner has no region of that name", try_attach(side, latest.text));

    mcax_region_t *first = name_new_region(&owner, "latest", SMALL, 1);
    mcax_remote_t *attached = NULL;
    OK(mcax_attach(side->mcax, latest.text, &attached, NULL));
    mcax_region_t *second = name_new_region(&owner, "latest", 2 * SMALL, 2);
    OK(mcax_region_name(second, " model/step 2\n"));
    OK(mcax_region_name(second, "latest"));
    expect_contents(side, attached, 1);
    mcax_detach(attached);
    OK(mcax_deregister(first, patience_ms()));
    expect_region(side, latest.text, 2);
    expect_region(side, step.text, 2);
    EXPECT_STATUS(MCAX_REVOKED, try_attach(side, loopback_name(&owner, "/Latest").text));

    OK(mcax_region_name(second, NULL));
    EXPECT_STATUS(MCAX_REVOKED, try_attach(side, step.text));
    OK(mcax_region_name(second, "latest"));
    OK(mcax_revoke(second, NULL));
    EXPECT_FAILURE(MCAX_REVOKED, "no region of that name", try_attach(side, latest.text));
    EXPECT_FAILURE(MCAX_REVOKED, "revoked", mcax_region_name(second, "latest"));
    name_new_region(&owner, "left at the close", SMALL, 3);
    close_context(&owner);
}

/* Each new region takes the name before the old one is deregistered, so the name always has a region. */
static void publish_or_attach(struct side *side)
{
    if (side->thread > 0) {
        for (unsigned round = 0; round < rounds(100); round++)
            OK(try_attach(side, side->address));
        return;
    }
    static char memory[SMALL];
    mcax_region_t *old = NULL, *fresh = NULL;
    while (counter_of(side, "lookups_answered") < 3 * (uint64_t)rounds(100)) {
        OK(mcax_register(side->mcax, memory, sizeof memory, MCAX_READ, &fresh));
        OK(mcax_region_name(fresh, "latest"));
        if (old)
            OK(mcax_deregister(old, patience_ms()));
        old = fresh;
        sleep_ms(1);
    }
}

static void attach_while_name_moves(struct side *side)
{
    open_with_secret(side, SECRET, NULL);
    name_new_region(side, "latest", SMALL, 1);
    memcpy(side->address, loopback_name(side, "/latest").text, sizeof(struct text));
    in_threads(side, 4, publish_or_attach);
}

static void type_as_people_do(struct side *side)
{
    static const char *const forms[][2] = {
        {" 127.0.0.1:", "/a\r\n"},
        {"tcp://127.0.0.1:", "/a"},
        {"TCP://LocalHost:", "/a"},
        {"[::1]:", "/a"},
        {"[0:0:0:0:0:0:0:1]:", "/a"},
        {"[127.0.0.1]:", "/a"},
        {"localhost: ", " / a"},
        {"\xef\xbb\xbf"
         "127.0.0.1:",
         "/a\xc2\xa0"},
    };
    create_network(0);
    open_with_secret(side, SECRET, "link_interfaces=lo");
    name_new_region(side, "a", SMALL, 1);
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        expect_region(side, text_of("%s%d%s", forms[i][0], mcax_port(side->mcax), forms[i][1]).text, 1);
    OK(try_connect(side, loopback_name(side, "/").text));

    char longest[256] = "";
    memset(longest, 'a', sizeof longest - 1);
    name_new_region(side, longest, SMALL, 2);
    expect_region(side, loopback_name(side, text_of("/%s", longest).text).text, 2);
}

static void refuse_malformed_names(struct side *side)
{
    static const char *const mistakes[][2] = {
        {":7000", "has no host"},
        {"node1:", "has no port"},
        {"[::1]", "has no port"},
        {"node1:0", "from 1 to 65535"},
        {"node1:65536", "from 1 to 65535"},
        {"node1:http", "from 1 to 65535"},
        {"node1:4294974296", "from 1 to"},
        {"::1:7000", "needs brackets"},
        {"[::1:7000", "no closing bracket"},
        {"[node1]:7000", "no IPv6 address"},
        {"[fe80::1%lo]:7000", "link-local"},
        {"http://node1:7000", "scheme"},
        {"node 1:7000", "a character other"},
        {"%s%n:7000", "\"%s%n:7000\""},
        {"node1:7000/a", "names a region"},
        {"node1", "HOST:PORT"},
        {"node1", "the port is missing"},
        {"10.0.1:7000", "not four numbers"},
        {"10.0.0.300:7000", "not four numbers"},
        {"0x7f.1:7000", "not four numbers"},
    };
    open_with_secret(side, SECRET, NULL);
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        set_failure_note("%s", mistakes[i][0]);
        EXPECT_FAILURE(MCAX_INVALID, mistakes[i][1], try_connect(side, mistakes[i][0]));
    }
    EXPECT_FAILURE(MCAX_INVALID, "node1:7000/NAME", try_attach(side, "node1:7000"));
    EXPECT_FAILURE(MCAX_INVALID, "HOST:PORT/NAME", try_attach(side, "node1/a"));
    EXPECT_FAILURE(MCAX_INVALID, "the port is missing", try_attach(side, "node1/a"));
    mcax_remote_t *remote = NULL;
    EXPECT_FAILURE(MCAX_INVALID, "to mcax_attach,", mcax_attach_later(side->mcax, "node1:7000/a", &remote));

    mcax_region_t *region = name_new_region(side, "a", SMALL, 1);
    EXPECT_FAILURE(MCAX_INVALID, "region", mcax_region_name(NULL, "a"));
    EXPECT_FAILURE(MCAX_INVALID, "is empty", mcax_region_name(region, " "));
    EXPECT_FAILURE(MCAX_INVALID, "control character", mcax_region_name(region, "a\nb"));
    EXPECT_FAILURE(MCAX_INVALID, "255 at most", mcax_region_name(region, text_of("%0256d", 0).text));

    /* A key that was pasted with its label has a colon too, and the error must not repeat it. */
    const char *key = mcax_region_key(region);
    EXPECT_FAILURE(MCAX_INVALID, "damaged", try_attach(side, text_of("key: %s", key).text));
    EXPECT(!strstr(mcax_last_error(), text_of("%.30s", key).text));
    for (int i = 0; key[i]; i++)
        EXPECT_FAILURE(MCAX_INVALID, "damaged", try_attach(side, text_of("%.*s:%s", i, key, key + i + 1).text));
}

const struct test_case naming_cases[] = {
    {"name_reaches_the_same_peer_as_its_address", "A peer on this machine that is reached by name uses shared memory",
     reach_by_name, own_named_region, BARE},
    {"name_moves_and_ends_with_its_region", "A name moves to a later region, and is lost with the revocation",
     move_and_lose_names, NULL, BARE},
    {"attach_never_misses_a_moving_name", "An attach succeeds while the owner keeps replacing the named region",
     attach_while_name_moves, NULL, BARE | THREADED},
    {"names_are_read_as_people_type_them", "White space, letter case, brackets and tcp:// make no difference",
     type_as_people_do, NULL, BARE},
    {"malformed_names_are_explained", "A malformed name gives MCAX_INVALID, and says what is wrong with it",
     refuse_malformed_names, NULL, BARE},
    {0},
};
