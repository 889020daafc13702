/* The recipes of docs/clusters.md. The settings here are the ones that it gives. */
#include "scene.h"

#define ONLY_FORWARDED RULE("through", "ct status dnat accept") RULE("through", "drop")

/* The router is Docker's host: it publishes one port, masquerades, and forwards nothing else to its containers. */
#define DOCKER_HOST(published, port)                                                            \
    NFT RULE("before", "ip daddr 10.77.1.1 tcp dport " published " dnat ip to 10.77.0.2:" port) \
        RULE("after", "oifname near0 masquerade") ONLY_FORWARDED "'"

/* The router is kube-proxy, and 10.96.0.10 the Service's address. */
#define SERVICE NFT RULE("before", "ip daddr 10.96.0.10 tcp dport 7000 dnat ip to 10.77.0.2") "'"
#define POD(router) "ip route add default via " router
#define CLUSTER_DNS "echo '10.96.0.10 weights.default.svc' >hosts && mount --bind hosts /etc/hosts"
/* The owner admits one port and may dial nobody. The reader admits nothing, and may dial only that port. */
#define OWNERS_POLICY                                                      \
    NFT RULE("in", "meta l4proto tcp ct state new tcp dport != 7000 drop") \
        RULE("out", "meta l4proto tcp ct state new drop") "'"
#define READERS_POLICY \
    NFT RULE("in", "meta l4proto tcp ct state new drop") RULE("out", "ct state new tcp dport != 7000 drop") "'"

#define MPTCP_LIMITS "echo 1 >/proc/sys/net/mptcp/enabled && ip mptcp limits set subflows 2 add_addr_accepted 2"
#define MPTCP_ENDPOINTS \
    "ip mptcp endpoint add 10.77.0.2 dev far0 signal && ip mptcp endpoint add 10.77.1.2 dev far1 signal"
#define CAP_BOTH_LINKS "for i in 0 1; do tc qdisc add dev far$i root tbf rate 400mbit burst 128k latency 20ms; done"

enum {
    ONE_BRIDGE,
    PUBLISHED_PORT,
    PUBLISHED_PORT_BY_NAME,
    SERVICE_BY_NAME,
    SERVICE_IN_KEY,
    NETWORK_POLICY,
    SHARED_VOLUME,
    SEPARATE_DATA_NETWORK,
    EXCLUDED_INTERFACE,
    MULTIPATH,
};

static const struct scene scenes[] = {
    [ONE_BRIDGE] = {.transport = "tcp"},
    [PUBLISHED_PORT] = {.router = DOCKER_HOST("17000", "7000"),
                        .owner = {.settings = {"link_port=7000", "link_advertise=10.77.1.1:17000"}},
                        .reader = {1},
                        .transport = "tcp"},
    [PUBLISHED_PORT_BY_NAME] = {.router = DOCKER_HOST("17000", "7000"),
                                .owner = {.settings = {"link_port=7000", "secret_file=secret"}},
                                .reader = {1, .settings = {"secret_file=secret"}},
                                .name = "10.77.1.1:17000/region",
                                .transport = "tcp"},
    [SERVICE_BY_NAME] = {.router = SERVICE,
                         .owner = {.setup = POD("10.77.0.1") " && " OWNERS_POLICY,
                                   .settings = {"link_port=7000", "secret_file=secret"}},
                         .reader = {1, .setup = POD("10.77.1.1") " && " CLUSTER_DNS,
                                    .settings = {"secret_file=secret"}},
                         .name = "weights.default.svc:7000/region",
                         .transport = "tcp"},
    [SERVICE_IN_KEY] = {.router = SERVICE " && " NFT ONLY_FORWARDED "'",
                        .owner = {.setup = POD("10.77.0.1"),
                                  .settings = {"link_port=7000", "link_advertise=weights.default.svc"}},
                        .reader = {1, .setup = POD("10.77.1.1") " && " CLUSTER_DNS},
                        .transport = "tcp"},
    [NETWORK_POLICY] = {.owner = {.setup = POD("10.77.0.1") " && " OWNERS_POLICY, .settings = {"link_port=7000"}},
                        .reader = {1, .setup = POD("10.77.1.1") " && " READERS_POLICY},
                        .transport = "tcp"},
    [SHARED_VOLUME] = {.owner = {.settings = {"link_socket_dir=."}}, .reader = {1}, .transport = "smcuda"},
    [SEPARATE_DATA_NETWORK] = {.owner = {0, 2, .settings = {"link_interfaces=far0", "btl_tcp_if_include=far1"},
                                         .check = HAS_CARRIED_NO_BULK("far0") " && " HAS_CARRIED_BULK("far1")},
                               .reader = {0, 2, .settings = {"link_interfaces=far0", "btl_tcp_if_include=far1"}},
                               .transport = "tcp"},
    [EXCLUDED_INTERFACE] = {.owner = {0, 2, NFT RULE("in", "ct state new tcp dport != { 7000, 7100 } drop") "'",
                                      .settings = {"link_interfaces=far1", "link_port=7000",
                                                   "btl_tcp_if_exclude=lo,far1", "btl_tcp_port_min_v4=7100"},
                                      .check = HAS_CARRIED_BULK("far0") " && " HAS_CARRIED_NO_BULK("far1")},
                            .reader = {0, 2},
                            .transport = "tcp"},
    [MULTIPATH] = {.owner = {0, 2, MPTCP_LIMITS " && " MPTCP_ENDPOINTS " && " CAP_BOTH_LINKS,
                             .settings = {"link_multipath=true", "link_interfaces=10.77.0.0/16"},
                             .check = HAS_CARRIED_BULK("far0") " && " HAS_CARRIED_BULK("far1")},
                   .reader = {0, 2, MPTCP_LIMITS, .settings = {"link_multipath=true"}},
                   .transport = "tcp"},
};

static void direct(struct side *side)
{
    scene_direct(side, &scenes[this_case->variant]);
}

static void play(struct side *side)
{
    scene_play(side, &scenes[this_case->variant]);
}

const struct test_case recipe_cases[] = {
    {"docker_one_bridge", "Containers on one bridge need no setting.", direct, play, BARE, ONE_BRIDGE},
    {"docker_published_port", "With link_advertise, a key leads through one published port.", direct, play, BARE,
     PUBLISHED_PORT},
    {"docker_published_port_by_name", "With secret_file, so does a name.", direct, play, BARE, PUBLISHED_PORT_BY_NAME},
    {"kubernetes_service", "A region is reached by its name, through a Service.", direct, play, BARE, SERVICE_BY_NAME},
    {"kubernetes_service_in_key", "With link_advertise, a key leads through a Service.", direct, play, BARE,
     SERVICE_IN_KEY},
    {"kubernetes_network_policy", "One port, open in one direction, is enough.", direct, play, BARE, NETWORK_POLICY},
    {"kubernetes_shared_volume", "Pods that share only a volume use shared memory.", direct, play, BARE, SHARED_VOLUME},
    {"separate_data_network", "btl_tcp_if_include moves the data, and only the data.", direct, play, BARE,
     SEPARATE_DATA_NETWORK},
    {"excluded_interface_and_own_port", "btl_tcp_if_exclude and the port range are obeyed.", direct, play, BARE,
     EXCLUDED_INTERFACE},
    {"two_interfaces_at_once", "With link_multipath, both interfaces carry data.", direct, play, BARE, MULTIPATH},
    {0},
};
