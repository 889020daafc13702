/* Networks that are hard to connect across: NAT, firewalls, one address family, and misleading addresses. */
#include "scene.h"

#define VIA(router) "ip route add default via " router
#define WITHOUT(family) "ip " family " address flush dev far0"
#define DOCKER0 "ip link add docker0 up type bridge && ip address add 172.17.0.1/16 dev docker0"
/* The first interface comes first in the kernel's list, so the eight addresses that lead nowhere are put on that. */
#define EIGHT_DEAD_ENDS         \
    WITHOUT("-4")               \
    " && " WITHOUT("-6") " && " \
                         "for i in 1 2 3 4 5 6 7 8; do ip address add 172.20.$i.1/24 dev far0; done"
#define ONLY_PORT_7000                                                 \
    NFT RULE("in", "iifname far0 ct state new tcp dport != 7000 drop") \
        RULE("out", "oifname far0 tcp flags == syn drop") "'"
/* An IPv4 packet with just a data socket's first frame has 88 bytes. */
#define RESET_THREE_DIALS \
    NFT RULE("in", "tcp dport 7000 ip length 88 limit rate 1/hour burst 3 packets counter reject with tcp reset") "'"

enum {
    CLIENT_BEHIND_NAT,
    FORGETFUL_NAT,
    OWNER_BEHIND_NAT,
    BOTH_IPV6_ONLY,
    OWNER_IPV6_ONLY,
    READER_IPV6_ONLY,
    SAME_BRIDGE_ADDRESS,
    NINTH_ADDRESS,
    NINTH_ADDRESS_LOST,
    DIALS_RESET,
    DATA_PORT_DROPPED,
    UNKNOWN_NAME,
    NO_COMMON_LOOPBACK,
    NO_COMMON_NETWORK,
    OTHER_USER,
    ONE_SIDED_INTERFACE,
    UCX_BLOCKED,
    ONLY_UCX_BLOCKED,
};

static const struct scene scenes[] = {
    [CLIENT_BEHIND_NAT] = {.router = NFT RULE("after", "oifname near0 masquerade") "'",
                           .reader = {1, .setup = VIA("10.77.1.1"),
                                      .check = "ss -Htno | grep -q 'keepalive,[0-9.]*m*s'"},
                           .transport = "tcp"},
    [FORGETFUL_NAT] =
        {.router = NFT RULE(
             "after",
             "oifname near0 masquerade") "' && echo 2 >/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established",
         .owner = {.settings = {"peer_timeout=4s"}},
         .reader = {1, .setup = VIA("10.77.1.1")},
         .idle_ms = 4000,
         .transport = "tcp"},
    [OWNER_BEHIND_NAT] = {.router = NFT RULE("through", "drop") "'",
                          .owner = {.settings = {"link_port=7000"}},
                          .reader = {1, .setup = VIA("10.77.1.1"), .settings = {"connect_timeout=200ms"}},
                          .errors = {"10.77.0.2, port 7000: no answer", "link_advertise", "!stopped"}},
    [BOTH_IPV6_ONLY] = {.owner.setup = WITHOUT("-4"), .reader.setup = WITHOUT("-4"), .transport = "tcp"},
    [OWNER_IPV6_ONLY] = {.owner.setup = WITHOUT("-4"), .transport = "tcp"},
    [READER_IPV6_ONLY] = {.reader.setup = WITHOUT("-4"), .transport = "tcp"},
    [SAME_BRIDGE_ADDRESS] = {.owner = {.setup = DOCKER0, .settings = {"link_port=7000"}},
                             .reader = {.setup = DOCKER0, .settings = {"link_port=7000"}},
                             .transport = "tcp"},
    [NINTH_ADDRESS] = {.owner = {0, 2, EIGHT_DEAD_ENDS " && " VIA("10.77.1.1"), .warning = "link_interfaces"},
                       .reader = {1},
                       .transport = "tcp"},
    [NINTH_ADDRESS_LOST] = {.owner = {0, 2, EIGHT_DEAD_ENDS, .warning = "only 8 of this machine's 10"},
                            .reader = {1},
                            .errors = {"172.20.8.1", "link_interfaces"}},
    [DIALS_RESET] = {.owner = {.setup = WITHOUT("-6") " && " RESET_THREE_DIALS,
                               .settings = {"link_port=7000"},
                               .check = "nft list ruleset | grep -q 'counter packets 3'"},
                     .transport = "tcp"},
    [DATA_PORT_DROPPED] = {.owner = {.setup = WITHOUT("-6") " && " ONLY_PORT_7000,
                                     .settings = {"link_port=7000", "btl_tcp_port_min_v4=7100"}},
                           .reader = {.settings = {"connect_timeout=1s"}},
                           .errors = {"the btl tcp did not connect", "10.77.0.2, port 7100: no answer", "!smcuda"}},
    [UNKNOWN_NAME] = {.owner = {.settings = {"link_advertise=nobody.invalid"}},
                      .reader.setup = "echo 'hosts: files' >nsswitch && mount --bind nsswitch /etc/nsswitch.conf",
                      .errors = {"nobody.invalid", "link_advertise"}},
    [NO_COMMON_LOOPBACK] = {.owner = {.settings = {"link_socket_dir=.", "btl=tcp"}}, .transport = "tcp"},
    [NO_COMMON_NETWORK] = {.owner = {.settings = {"link_socket_dir=.", "btl=tcp"}},
                           .reader = {1},
                           .errors = {"127.0.0.1", "link_socket_dir", "!connect_timeout"}},
    [OTHER_USER] = {.owner = {.settings = {"link_socket_dir=."}},
                    .reader = {.warning = "no permission to use the socket there, which has mode 0000"},
                    .is_other_user = true,
                    .transport = "tcp"},
    [ONE_SIDED_INTERFACE] = {.owner = {0, 2, .settings = {"link_interfaces=far0"}},
                             .reader = {0, 2, .settings = {"btl_tcp_if_include=far1"},
                                        .warning = "give it the same btl_tcp_if_include"},
                             .transport = "tcp"},
    [UCX_BLOCKED] = {.owner = {.setup = ONLY_PORT_7000,
                               .settings = {"link_port=7000", "btl_ucx_priority=90"},
                               .warning = "falling back to the btl tcp"},
                     .reader = {.settings = {"btl_ucx_priority=90", "connect_timeout=1500ms"},
                                .warning = "because ucx failed"},
                     .transport = "tcp"},
    [ONLY_UCX_BLOCKED] = {.owner = {.setup = ONLY_PORT_7000, .settings = {"link_port=7000"}},
                          .reader = {.settings = {"btl=^tcp", "connect_timeout=1s"}},
                          .errors = {"the btl ucx did not connect", "UCX_TCP_PORT_RANGE", "!smcuda"}},
};

static void direct(struct side *side)
{
    scene_direct(side, &scenes[this_case->variant]);
}

static void play(struct side *side)
{
    scene_play(side, &scenes[this_case->variant]);
}

const struct test_case topology_cases[] = {
    {"client_behind_nat", "A client behind NAT needs no setting, and no route back to it.", direct, play, BARE,
     CLIENT_BEHIND_NAT},
    {"idle_peer_outlasts_nat", "Idle data sockets are kept alive, through NAT that forgets a flow in two seconds.",
     direct, play, BARE | FULL_ONLY, FORGETFUL_NAT},
    {"silent_address_is_named", "A timeout names the address that never answered, and link_advertise.", direct, play,
     BARE, OWNER_BEHIND_NAT},
    {"both_have_only_ipv6", "Two machines that have only IPv6 need no setting.", direct, play, BARE, BOTH_IPV6_ONLY},
    {"owner_has_only_ipv6", "A dual-stack machine reaches one that has only IPv6.", direct, play, BARE,
     OWNER_IPV6_ONLY},
    {"reader_has_only_ipv6", "A machine that has only IPv6 reaches a dual-stack one.", direct, play, BARE,
     READER_IPV6_ONLY},
    {"same_bridge_address_on_both", "Machines whose docker0 has one address do not dial themselves.", direct, play,
     BARE, SAME_BRIDGE_ADDRESS},
    {"ninth_address_has_default_route", "Of too many IP addresses the default route's is kept, with a warning.", direct,
     play, BARE, NINTH_ADDRESS},
    {"ninth_address_is_left_out", "If the address that works is left out, the error names link_interfaces.", direct,
     play, BARE, NINTH_ADDRESS_LOST},
    {"dropped_dial_is_repeated", "A data socket on which the listener hangs up is dialled again.", direct, play, BARE,
     DIALS_RESET},
    {"silent_data_port_is_named", "A timeout names the btl that waits, and the port that it dials.", direct, play, BARE,
     DATA_PORT_DROPPED},
    {"unknown_advertised_name_is_named", "An advertised name that does not resolve is in the error.", direct, play,
     BARE, UNKNOWN_NAME},
    {"tcp_passes_between_containers", "With a Unix link but two loopbacks, tcp goes by the network.", direct, play,
     BARE, NO_COMMON_LOOPBACK},
    {"tcp_fails_without_network", "With a Unix link and no network, tcp fails at once and says why.", direct, play,
     BARE, NO_COMMON_NETWORK},
    {"fall_to_tcp_for_other_user_warns", "A peer whose Unix socket is barred is reached by tcp, with one warning.",
     direct, play, BARE, OTHER_USER},
    {"interface_of_dialler_alone_warns", "btl_tcp_if_include warns once if only the side that dials has it.", direct,
     play, BARE, ONE_SIDED_INTERFACE},
#ifdef WITH_UCX
    {"blocked_ucx_falls_back_to_tcp", "If ucx comes first and gets no answer, tcp takes over with one warning.", direct,
     play, BARE, UCX_BLOCKED},
    {"blocked_ucx_is_named", "If only ucx may be used and gets no answer, the error names it and its settings.", direct,
     play, BARE, ONLY_UCX_BLOCKED},
#endif
    {0},
};
