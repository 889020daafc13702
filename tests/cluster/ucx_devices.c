/* Tests of the interface and the address family that UCX uses, and of the errors when it cannot connect. */
#include "cluster.h"

#include <stdio.h>
#include <unistd.h>

/* Adds a rule to this namespace's firewall, for the packets that it sends. */
static void filter_output(const char *rule)
{
    run_shell(
        "nft 'add table inet t; add chain inet t o { type filter hook output priority 0; }; add rule inet t o %s'",
        rule);
}

static void connect_and_exchange(struct side *side)
{
    connect_sides(side);
    exchange_messages(side, LARGE);
}

static void expect_refusal(struct side *side, mcax_status_t status, const char *text)
{
    EXPECT_ERROR(side, status, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    set_failure_note("the error is: %s", mcax_last_error());
    EXPECT(strstr(mcax_last_error(), text) && !strstr(mcax_last_error(), "died"));
}

/* ---- Following the control link ---- */

/* The variant is the subnet that the link takes. The other one looks just as good to UCX, but passes nothing. */
static void reach_by_one_subnet(struct side *side)
{
    create_network(2);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 2);
    run_shell("ip link set port%u nomaster", 1 - this_case->variant);
    connect_and_exchange(side);
}

static void accept_far_peer(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    connect_and_exchange(side);
}

static void reach_far_peer(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    connect_and_exchange(side);
}

static void accept_without_ipv4(struct side *side)
{
    enter_far_namespace(side);
    run_shell("ip -4 address flush dev far0");
    open_with_defaults(side, NULL);
    connect_and_exchange(side);
}

static void reach_from_bridge(struct side *side)
{
    create_network(1);
    run_shell("ip address flush dev near0 && ip address add 10.77.0.1/24 dev hub0");
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    connect_and_exchange(side);
}

static void reach_peers_on_two_subnets(struct side *side)
{
    create_network(2);
    open_with_defaults(side, NULL);
    struct side peers[3];
    for (unsigned i = 0; i < COUNT_OF(peers); i++) {
        peers[i] = start_far_peer(side, i, i % 2, 1);
        connect_sides(&peers[i]);
    }
    EXPECT_EQUAL(4, counter_of(side, "btl_ucx_workers_made")); /* each pool's published worker and TCP sender */
    for (unsigned i = 0; i < COUNT_OF(peers); i++) {
        exchange_messages(&peers[i], LARGE);
        dismiss_peer(&peers[i]);
    }
}

/* near0 gets its carrier only after UCX has started for peer 0, which is on this machine and stays connected. */
static void reach_far_peer_after_carrier(struct side *side)
{
    create_network(1);
    run_shell("ip link set port0 down && while ip link show near0 | grep -q 'state UP'; do sleep 0.01; done");
    setenv("UCX_NET_DEVICES", "lo,near0", 1);
    open_with_defaults(side, NULL);
    struct side neighbour = start_peer(side, 0);
    connect_sides(&neighbour);
    run_shell("ip link set port0 up && until ip link show near0 | grep -q 'state UP'; do sleep 0.01; done");
    struct side far = start_far_peer(side, 1, 0, 1);
    connect_and_exchange(&far);
    exchange_messages(&neighbour, LARGE);
    dismiss_peer(&neighbour);
    dismiss_peer(&far);
}

static void accept_near_or_far(struct side *side)
{
    if (side->number > 0)
        enter_far_namespace(side);
    open_with_defaults(side, NULL);
    connect_and_exchange(side);
}

/* ---- The user's settings ---- */

enum { IN_VARIABLE, IN_FILE };

static void name_device(const char *device)
{
    if (this_case->variant == IN_VARIABLE) {
        setenv("UCX_NET_DEVICES", device, 1);
        return;
    }
    /* This process has a mount namespace of its own. */
    run_shell("mount -t tmpfs none /mnt && echo UCX_NET_DEVICES=%s >/mnt/ucx.conf", device);
    setenv("UCX_CONFIG_DIR", "/mnt", 1);
}

/* Subnet 0 passes only the control link. */
static void reach_by_named_device(struct side *side)
{
    create_network(2);
    name_device("near1");
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 2);
    filter_output("oifname near0 tcp dport != 7077 drop");
    connect_and_exchange(side);
}

static void accept_on_named_device(struct side *side)
{
    enter_far_namespace(side);
    name_device("far1");
    setenv("MCAX_LINK_PORT", "7077", 1);
    open_with_defaults(side, "link_interfaces=far0");
    connect_and_exchange(side);
}

/* ---- Refusals ---- */

static void accept_after_refusal(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, "link_port=7077");
    exchange_addresses(side);
    connect_and_exchange(side);
}

static void reach_with_many_interfaces(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    run_shell("for i in $(seq 65); do echo link add a$i up type veth peer name b$i; echo link set b$i up; "
              "echo address add 10.78.$i.1/32 dev a$i; echo address add 10.78.$i.2/32 dev b$i; done | ip -batch -");
    run_shell("until [ $(ip link show | grep -c ': [ab][0-9].*state UP') = 130 ]; do sleep 0.01; done");
    exchange_addresses(side);
    setenv("UCX_NET_DEVICES", "all", 1);
    expect_refusal(side, MCAX_NO_RESOURCE, "name fewer in UCX_NET_DEVICES");
    unsetenv("UCX_NET_DEVICES");
    connect_and_exchange(side);
}

/* Such are the host's ends of its containers' interfaces. */
static void reach_among_unaddressed_interfaces(struct side *side)
{
    create_network(1);
    setenv("UCX_NET_DEVICES", "all", 1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    run_shell("for i in $(seq 65); do echo link add a$i up type veth peer name b$i; echo link set b$i up; done | "
              "ip -batch -");
    run_shell("until [ $(ip -6 -o address show scope link | grep -c ': [ab][0-9]') = 130 ]; do sleep 0.01; done");
    connect_and_exchange(side);
}

static void reach_before_carrier(struct side *side)
{
    create_network(1);
    run_shell("ip link add data up type veth peer name plug && ip address add 10.78.0.1/24 dev data");
    setenv("UCX_NET_DEVICES", "data", 1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    exchange_addresses(side);
    expect_refusal(side, MCAX_NO_RESOURCE, "data is down or has no carrier");
    unsetenv("UCX_NET_DEVICES");
    connect_and_exchange(side);
}

enum { REJECTS, DROPS };

static void reach_through_firewall(struct side *side)
{
    bool drops = this_case->variant == DROPS;
    create_network(1);
    open_with_defaults(side, drops ? "connect_timeout=1s" : NULL);
    *side = start_far_peer(side, 0, 0, 1);
    exchange_addresses(side);
    filter_output(drops ? "tcp dport != 7077 drop" : "tcp flags == syn tcp dport != 7077 reject with tcp reset");
    expect_refusal(side, MCAX_UNREACHABLE, "UCX must dial both ways");
    EXPECT(drops || strstr(mcax_last_error(), "the peer is alive"));
}

static void wait_behind_firewall(struct side *side)
{
    enter_far_namespace(side);
    if (this_case->variant == REJECTS)
        filter_output("tcp flags == syn reject with tcp reset");
    open_with_defaults(side, "link_port=7077");
    exchange_addresses(side);
}

static void reach_with_wrong_family(struct side *side)
{
    create_network(1);
    setenv("UCX_TCP_AF_PRIO", "inet6", 1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    exchange_addresses(side);
    expect_refusal(side, MCAX_UNREACHABLE, "UCX_TCP_AF_PRIO");
    EXPECT(strstr(mcax_last_error(), "the peer is alive"));
}

static void wait_with_ipv4(struct side *side)
{
    enter_far_namespace(side);
    unsetenv("UCX_TCP_AF_PRIO");
    open_with_defaults(side, "link_interfaces=10.77.0.0/24");
    exchange_addresses(side);
}

const struct test_case device_cases[] = {
    {"ucx_follows_link_to_first_subnet", "Of two interfaces, UCX takes the first if the control link has.",
     reach_by_one_subnet, accept_far_peer, BARE, 0},
    {"ucx_follows_link_to_second_subnet", "Of two interfaces, UCX takes the second if the control link has.",
     reach_by_one_subnet, accept_far_peer, BARE, 1},
    {"ucx_follows_link_to_ipv6", "A machine with both address families reaches one that has only IPv6.", reach_far_peer,
     accept_without_ipv4, BARE},
    {"ucx_follows_link_to_bridge", "UCX uses a bridge if the control link does.", reach_from_bridge, accept_far_peer,
     BARE},
    {"ucx_serves_two_subnets_at_once", "Peers on different interfaces are served together, by one pool for each.",
     reach_peers_on_two_subnets, accept_far_peer, BARE},
    {"ucx_uses_device_that_comes_up_later", "A named device that had no carrier when UCX started serves later peers.",
     reach_far_peer_after_carrier, accept_near_or_far, BARE},
    {"ucx_obeys_devices_in_variable", "UCX_NET_DEVICES can put the data on another network than the control link.",
     reach_by_named_device, accept_on_named_device, BARE, IN_VARIABLE},
    {"ucx_obeys_devices_in_file", "UCX_NET_DEVICES counts in ucx.conf as it does in the environment.",
     reach_by_named_device, accept_on_named_device, BARE, IN_FILE},
    {"ucx_declines_too_many_devices",
     "A machine with 130 interfaces connects by default, and gets MCAX_NO_RESOURCE if UCX is told to use them all.",
     reach_with_many_interfaces, accept_after_refusal, BARE},
    {"ucx_ignores_link_local_interfaces",
     "Interfaces that have only a link-local address do not count against UCX's limit, since UCX does not use them.",
     reach_among_unaddressed_interfaces, accept_far_peer, BARE},
    {"ucx_declines_device_without_carrier", "If UCX's only device has no carrier, the error says so.",
     reach_before_carrier, accept_after_refusal, BARE},
    {"ucx_explains_rejected_connections",
     "If a firewall rejects UCX's connections, the error says that the peer is alive, and what UCX needs.",
     reach_through_firewall, wait_behind_firewall, BARE, REJECTS},
    {"ucx_explains_dropped_connections", "If a firewall drops UCX's connections, the timeout says what UCX needs.",
     reach_through_firewall, wait_behind_firewall, BARE, DROPS},
    {"ucx_explains_wrong_address_family", "UCX_TCP_AF_PRIO is obeyed, and the error names it if the sides differ.",
     reach_with_wrong_family, wait_with_ipv4, BARE},
    {0},
};
