/* Names between machines: through a virtual IP address that hides one owner or several, and across a restart. */
#include "names.h"

#define SERVICE "10.96.0.10:80"
enum { PORT = 7077, PODS = 3 };

static void run_pod(struct side *side)
{
    enter_far_namespace(side);
    open_with_secret(side, SECRET, text_of("link_port=%d", PORT).text);
    name_new_region(side, "data", LARGE + side->number, side->number);
    channel_barrier(side);
    while (channel_recv(side)) {
        close_context(side);
        open_with_secret(side, SECRET, text_of("link_port=%d", PORT).text);
        name_new_region(side, "data", LARGE, PODS);
        channel_barrier(side);
    }
}

/* Each new connection to SERVICE goes to the next pod in turn, and the pods' own addresses cannot be dialled. */
static void start_service(struct side *lead, struct side *pods, unsigned count)
{
    create_network(1);
    open_with_secret(lead, SECRET, NULL);
    for (unsigned i = 0; i < count; i++) {
        pods[i] = start_far_peer(lead, i, 0, 1);
        channel_barrier(&pods[i]);
    }
    run_shell("ip route add 10.96.0.0/12 dev near0 && nft 'add table ip t; "
              "add chain ip t hide { type filter hook output priority -150; }; "
              "add rule ip t hide ip daddr 10.77.0.0/24 drop; "
              "add chain ip t nat { type nat hook output priority -100; }; "
              "add rule ip t nat ip daddr 10.96.0.10 tcp dport 80 dnat to numgen inc mod %u map "
              "{ 0 : 10.77.0.2, 1 : 10.77.0.3, 2 : 10.77.0.4 } : %d' && ip -6 route flush dev near0",
              count, PORT);
}

static void stop_pods(struct side *pods, unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        channel_send(&pods[i], false);
        dismiss_peer(&pods[i]);
    }
}

static void restart_behind_service(struct side *side)
{
    struct side pod;
    mcax_peer_t before = 0, after = 0;
    start_service(side, &pod, 1);
    OK(mcax_connect(side->mcax, SERVICE, &before, NULL));
    EXPECT_TEXT("tcp", mcax_peer_transport(side->mcax, before));
    expect_region(side, SERVICE "/data", 0);

    channel_send(&pod, true);
    channel_barrier(&pod);
    expect_region(side, SERVICE "/data", PODS);
    OK(mcax_connect(side->mcax, SERVICE, &after, NULL));
    EXPECT(after != before);

    stop_pods(&pod, 1);
    close_context(side);
}

static void attach_through_balancer(struct side *side)
{
    struct side pods[PODS];
    start_service(side, pods, PODS);
    for (unsigned round = 0; round < rounds(PODS); round++) {
        mcax_remote_t *remote = NULL;
        OK(mcax_attach(side->mcax, SERVICE "/data", &remote, NULL));
        expect_contents(side, remote, mcax_remote_size(remote) - LARGE);
        OK(mcax_disconnect(side->mcax, mcax_remote_owner(remote)));
        mcax_detach(remote);
    }
    stop_pods(pods, PODS);
}

/* `kubectl port-forward` and `ssh -L` dial loopback. */
static void reach_own_machine(struct side *side)
{
    create_network(1);
    open_with_secret(side, SECRET, text_of("link_port=%d", PORT).text);
    name_new_region(side, "a", SMALL, 1);
    struct side caller = new_side(SECRET, NULL);
    static const char *const hosts[] = {"10.77.0.1", "[fd77::1]", "localhost", "127.0.0.1", "[::1]"};
    for (size_t i = 0; i < COUNT_OF(hosts); i++)
        expect_region(&caller, text_of("%s:%d/a", hosts[i], PORT).text, 1);
    EXPECT_TEXT("10.77.0.1:7077", mcax_host_port(side->mcax));
    EXPECT_FAILURE(MCAX_UNREACHABLE, "10.77.0.1: Connection refused", try_connect(&caller, "10.77.0.1:7078"));
    EXPECT_FAILURE(MCAX_UNREACHABLE, "Network is unreachable", try_connect(&caller, "10.78.0.1:7077"));

    setenv("MCAX_BTL", "smcuda", 1);
    struct side local = new_side(SECRET, "link_port=7078");
    OK(try_connect(&caller, "localhost:7078"));
    close_context(&local);
    local = new_side(SECRET, NULL);
    EXPECT(mcax_port(local.mcax) == 0 && !*mcax_host_port(local.mcax));
    close_context(&local);
    close_context(&caller);
}

const struct test_case route_cases[] = {
    {"name_works_through_nat_and_a_restart", "A virtual IP address and port are enough, also after the owner restarts",
     restart_behind_service, run_pod, BARE},
    {"name_works_through_a_load_balancer", "The link and the data sockets find the owner that answered the look-up",
     attach_through_balancer, run_pod, BARE},
    {"own_machine_answers_at_every_address", "With default interfaces, a context answers on loopback too",
     reach_own_machine, NULL, BARE},
    {0},
};
