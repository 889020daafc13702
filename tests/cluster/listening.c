/* Tests of the listener: its parameters, strangers on its port, and many peers at once. */
#include "core/peer/wire.h"
#include "link/link.h"
#include "messages.h"
#include "scene.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

/* ---- Parameters ---- */

static mcax_t *open_with(const char *one, const char *other)
{
    mcax_t *mcax = NULL;
    set_failure_note("%s", one);
    OK(mcax_open((const char *[]){one, other, NULL}, &mcax));
    return mcax;
}

static void expect_open_to_fail(mcax_status_t status, const char *one, const char *other, const char *part)
{
    mcax_t *mcax = NULL;
    set_failure_note("%s", one);
    EXPECT_STATUS(status, mcax_open((const char *[]){one, other, NULL}, &mcax));
    expect_in_error(part);
}

static void take_ports_from_range(struct side *side)
{
    static const struct {
        const char *setting, *shown;
        int port;
    } values[] = {
        {"link_port=7000-7003", "7000-7003", 7000},
        {"link_port= 7000 - 7003 ", "7000-7003", 7001},
        {"link_port=7000:7003", "7000-7003", 7002},
        {"link_port=7000..7003", "7000-7003", 7003},
        {"link_port=0x1b5c", "7004", 7004},
        {"link_port=7k", "7168", 7168},
        {"link_port=65535-65535", "65535", UINT16_MAX},
    };
    mcax_t *contexts[COUNT_OF(values)];
    (void)side;
    create_network(1);
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        const char *shown = NULL;
        contexts[i] = open_with(values[i].setting, NULL);
        EXPECT_EQUAL(values[i].port, mcax_port(contexts[i]));
        OK(mcax_get_param(contexts[i], "link_port", &shown));
        EXPECT_TEXT(values[i].shown, shown);
    }
    expect_open_to_fail(MCAX_SYSTEM, "link_port=7000-7003", NULL, "from 7000 to 7003");
    expect_open_to_fail(MCAX_SYSTEM, "link_port=7004", NULL, "7004");
    expect_open_to_fail(MCAX_INVALID, "link_port=7003-7000", NULL, "ends before it begins");
    expect_open_to_fail(MCAX_SYSTEM, "link_port=7004", NULL, "or 0 for any port");
    expect_open_to_fail(MCAX_INVALID, "link_port=7000,7001", NULL, "not a number or a range");
    expect_open_to_fail(MCAX_INVALID, "link_port=node1:7000", NULL, "not a number or a range");
    expect_open_to_fail(MCAX_INVALID, "link_port=7005", "link_advertise=17000", "must be HOST or HOST:PORT");
    expect_open_to_fail(MCAX_INVALID, "link_port=7005", "link_advertise=10.0.0.300:17000", "must be HOST or HOST:PORT");
    expect_open_to_fail(MCAX_INVALID, "link_port=7000-70000", NULL, "65535");
    expect_open_to_fail(MCAX_INVALID, "link_port=7000-", NULL, "link_port");
    expect_open_to_fail(MCAX_INVALID, "link_port=-1", NULL, "link_port");
    expect_open_to_fail(MCAX_INVALID, "link_port=0-100", NULL, "link_port");
    for (size_t i = 0; i < COUNT_OF(values); i++)
        OK(mcax_close(contexts[i], patience_ms()));
}

/* The far peer has no route to any of these, and its error says what it has tried. */
static void advertise(struct side *side)
{
    static const char *const values[][2] = {
        {"link_advertise=10.1.1.1", "10.1.1.1, port 7001"},
        {"link_advertise= tcp://10.1.1.1:17000/ ", "10.1.1.1, port 17001"},
        {"link_advertise=fd01::1", "fd01::1, port 7001"},
        {"link_advertise=10.1.1.1, [fd01::1]:80", "10.1.1.1, port 81: Network is unreachable; fd01::1, port 81"},
    };
    create_network(1);
    open_with_defaults(side, "link_port=7000");
    *side = start_far_peer(side, 0, 0, 1);
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        mcax_t *mcax = open_with(values[i][0], "link_port=7000-7009");
        channel_send_text(side, values[i][1]);
        channel_send_text(side, mcax_address(mcax));
        channel_barrier(side);
        OK(mcax_close(mcax, patience_ms()));
    }
    channel_send_text(side, "");
    expect_open_to_fail(MCAX_INVALID, "link_advertise=0.0.0.0", NULL, "nobody can dial");
    expect_open_to_fail(MCAX_INVALID, "link_advertise=node:80", NULL, "link_port is 0");
    expect_open_to_fail(MCAX_INVALID, "link_advertise=node:http", NULL, "HOST:PORT");
    expect_open_to_fail(MCAX_INVALID, "link_advertise=10.1.1.1,node", NULL, "one host name");
    expect_open_to_fail(MCAX_INVALID, "link_advertise=10.1.1.1:1,10.1.1.2:2", NULL, "the same port");
    expect_open_to_fail(MCAX_INVALID, "link_advertise=node:65535", "link_port=7000-7009", "past 65535");
}

static void dial_advertised(struct side *side)
{
    char expected[MAX_TEXT];
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    for (channel_recv_text(side, expected); *expected; channel_recv_text(side, expected)) {
        channel_recv_text(side, side->address);
        EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
        expect_in_error(expected);
        channel_barrier(side);
    }
}

static void leave_tcp_out(struct side *side)
{
    create_network(1);
    mcax_t *holder = open_with("link_port=7000", NULL);
    expect_open_to_fail(MCAX_SYSTEM, "btl=smcuda,tcp", "link_port=7000", "7000");
    begin_log_capture();
    side->mcax = open_with("btl=^ucx", "link_port=7000");
    expect_log("the btl tcp is left out");
    for (size_t i = 0; mcax_component_info(side->mcax, i); i++) {
        const mcax_component_info_t *info = mcax_component_info(side->mcax, i);
        EXPECT(strcmp(info->name, "tcp") != 0 || info->unused_because);
    }

    mcax_t *only_tcp = open_with("btl=tcp", NULL);
    EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, mcax_address(only_tcp), &side->peer, NULL));
    OK(mcax_connect(side->mcax, mcax_address(holder), &side->peer, NULL));
    EXPECT_TEXT("smcuda", mcax_peer_transport(side->mcax, side->peer));
    OK(mcax_close(only_tcp, patience_ms()));
    OK(mcax_close(holder, patience_ms()));
}

static void ask_for_missing_mptcp(struct side *side)
{
    (void)side;
    create_network(1);
    run_shell("echo 0 >/proc/sys/net/mptcp/enabled");
    expect_open_to_fail(MCAX_UNSUPPORTED, "link_multipath=true", NULL, "net.mptcp.enabled");
}

/* ---- Strangers ---- */

/* Sends this much of a first frame to the lead's own port. Returns the type of the answer, or 0 after a hang-up. */
static uint8_t answer_to(const struct socket_hello *hello, uint16_t claimed_size, size_t size)
{
    struct sockaddr_in name = {AF_INET, htons(7000)};
    const struct frame_header header = {FRAME_SOCKET_HELLO, 0, claimed_size};
    uint8_t answer[256] = {0};
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    EXPECT(inet_pton(AF_INET, "10.77.0.1", &name.sin_addr) == 1 &&
           connect(fd, (struct sockaddr *)&name, sizeof name) == 0);
    EXPECT(writev(fd, (struct iovec[]){{(void *)&header, sizeof header}, {(void *)hello, size}}, 2) > 0);
    EXPECT(recv(fd, answer, sizeof answer, MSG_WAITALL) < (ssize_t)sizeof answer && close(fd) == 0);
    return answer[0];
}

/* A firewall keeps the peer's own dials out, so the offers for its stripes stay open. */
static void forge_data_sockets(struct side *side)
{
    create_network(1);
    open_with_defaults(side, "link_port=7000");
    *side = start_far_peer(side, 0, 0, 1);
    channel_send_text(side, mcax_address(side->mcax));
    mcax_message_t hello;
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, &hello, NULL));
    side->peer = hello.from;
    run_shell(NFT RULE("in", "iifname near0 tcp flags syn drop") "'");
    channel_barrier(side);
    exchange_messages(side, LARGE);

    const struct resource_usage before = count_resources();
    for (uint64_t index = 0; index <= MCAX_BTL_MAX_SOCKETS; index++) {
        const struct socket_hello forged = {side->peer, index, {0, 0}};
        EXPECT_EQUAL(FRAME_REFUSAL, answer_to(&forged, sizeof forged, sizeof forged));
        EXPECT_EQUAL(FRAME_REFUSAL, answer_to(&forged, (uint16_t)index, index));
    }
    EXPECT_EQUAL(0, answer_to(NULL, MAX_FRAME_SIZE, 0));
    expect_no_more_than(before);
    EXPECT_EQUAL(1, counter_of(side, "btl_tcp_sockets"));
    exchange_messages(side, LARGE);
}

static void dial_and_exchange(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    channel_recv_text(side, side->address);
    OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    channel_barrier(side);
    exchange_messages(side, LARGE);
    exchange_messages(side, LARGE);
}

/* ---- Stripes that cannot be opened ---- */

/* The peer is stopped until the port has closed, and the slow network then keeps it connected while it dials. */
static void close_after_offering_stripes(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    channel_send_text(side, mcax_address(side->mcax));
    channel_barrier(side);
    mcax_remote_t *remote = attach_published(side);
    run_shell("tc qdisc add dev near0 root tbf rate 20mbit burst 16k latency 10ms");
    begin_log_capture();
    stop_peer(side);
    OK(mcax_put(remote, 0, buffer_new(side, 256 * KIB, 1)->data, 256 * KIB, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_shutdown(side->mcax, 0));
    resume_peer(side);
    OK(mcax_shutdown(side->mcax, patience_ms()));
    expect_log(NULL);
}

static void dial_closed_port(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    begin_log_capture();
    channel_recv_text(side, side->address);
    OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    channel_barrier(side);
    own_region(side);
    await_loss(side);
    EXPECT_SOON(counter_of(side, "btl_tcp_sockets") == 0);
    expect_log(NULL);
}

/* Both sides call this. */
static void expect_warning_of_stripes(struct side *side)
{
    begin_log_capture();
    channel_barrier(side);
    exchange_messages(side, LARGE);
    EXPECT_SOON(lseek(STDERR_FILENO, 0, SEEK_CUR) > 0);
    expect_log("a firewall must admit");
    channel_barrier(side);
}

static void refuse_stripes(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    channel_send_text(side, mcax_address(side->mcax));
    mcax_message_t hello;
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, &hello, NULL));
    side->peer = hello.from;
    run_shell(NFT RULE("in", "iifname near0 tcp flags syn reject with tcp reset") "'");
    expect_warning_of_stripes(side);
}

static void dial_refused_stripes(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    channel_recv_text(side, side->address);
    OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
    expect_warning_of_stripes(side);
}

/* ---- Crowds ---- */

static void limit_descriptors(rlim_t count)
{
    struct rlimit limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = count < limit.rlim_max ? count : limit.rlim_max;
    EXPECT(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

/* The listener has descriptors for the crowd, but takes only a part of it unauthenticated at one time. */
static void serve_crowd(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, "link_interfaces=10.77.0.2");
    limit_descriptors(3 * rounds(100));
    channel_send_text(side, mcax_address(side->mcax));
    channel_barrier(side);
    EXPECT_SOON(counter_of(side, "peers") == rounds(100));
    EXPECT_EQUAL(rounds(100), counter_of(side, "btl_tcp_sockets"));
}

/* The listener is stopped while they dial, so that they all arrive at once. */
static void connect_as_crowd(struct side *side)
{
    const size_t count = rounds(100);
    struct side *crowd = calloc(count, sizeof *crowd);
    create_network(1);
    limit_descriptors(RLIM_INFINITY);
    *side = start_far_peer(side, 0, 0, 1);
    channel_recv_text(side, side->address);
    stop_peer(side);
    for (struct side *member = crowd; member < crowd + count; member++) {
        open_with_defaults(member, "btl=tcp");
        OK(mcax_connect(member->mcax, side->address, &member->peer, member->done));
    }
    resume_peer(side);
    for (struct side *member = crowd; member < crowd + count; member++)
        OK(await(member->done));
    channel_barrier(side);
    dismiss_peer(side);
    for (struct side *member = crowd; member < crowd + count; member++)
        close_context(member);
    free(crowd);
}

static void connect_to_full_process(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 1);
    exchange_addresses(side);
    EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    expect_in_error("ulimit -n");
    expect_in_error("!connect_timeout");
    channel_barrier(side);
    channel_barrier(side);
    connect_sides(side);
    exchange_messages(side, SMALL);
}

static void keep_one_descriptor_free(struct side *side)
{
    enter_far_namespace(side);
    OK(mcax_open((const char *[]){"btl=tcp", "link_interfaces=10.77.0.2", NULL}, &side->mcax));
    side->done = new_completion(side);
    const int lowest_free = dup(STDERR_FILENO);
    EXPECT(close(lowest_free) == 0);
    limit_descriptors((rlim_t)lowest_free + 1);
    exchange_addresses(side);
    channel_barrier(side);
    limit_descriptors(RLIM_INFINITY);
    channel_barrier(side);
    connect_sides(side);
    exchange_messages(side, SMALL);
}

/* ---- Mistakes that only a message can reveal ---- */

static void check_interface_lists(struct side *side)
{
    static const char *const values[][2] = {
        {"link_interfaces=lo,near0", NULL},
        {"link_interfaces=^near1,near12,docker0,l0", NULL},
        {"link_interfaces=^naer0",
         "link_interfaces leaves out \"naer0\", which is no interface of this machine; the nearest is near0"},
        {"link_interfaces=^near", "the nearest is near0"},
        {"link_interfaces=near0,10.99.0.0/16", NULL},
        {"link_interfaces=near0,naer1", "no interface \"naer1\""},
        {"btl_tcp_if_include=near0,naer1", "no interface \"naer1\" (see btl_tcp_if_include)"},
        {"btl_tcp_if_include=naer0", "no interface that is up matches \"naer0\" (see btl_tcp_if_include)"},
        {"btl_tcp_if_exclude=naer0", "btl_tcp_if_exclude leaves out \"naer0\""},
        {"btl_tcp_if_exclude=naer0,near0", NULL},
        {"btl_tcp_if_exclude=naer0,10.77.0.0/24", NULL},
    };
    (void)side;
    create_network(1);
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        begin_log_capture();
        mcax_t *mcax = open_with(values[i][0], "link_port=7000");
        expect_log(values[i][1]);
        EXPECT_TEXT("10.77.0.1:7000", mcax_host_port(mcax));
        OK(mcax_close(mcax, patience_ms()));
    }
}

/* The peer connects twice to each of two contexts, and then finds a third on the port of the second. */
static void listen_amiss(struct side *side)
{
    static const char *const mistakes[][2] = {
        {"btl_tcp_if_include=naer0", "no interface that is up matches \"naer0\""},
        {"btl_tcp_port_min_v4=7000", "cannot listen on TCP port 7000"},
    };
    create_network(1);
    *side = start_far_peer(side, 0, 0, 1);
    mcax_t *mcax = NULL;
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        OK(mcax_open((const char *[]){"btl=tcp", "link_port=7000", "btl_tcp_port_range_v4=1", mistakes[i][0], NULL},
                     &mcax));
        begin_log_capture();
        channel_send_text(side, mcax_address(mcax));
        channel_barrier(side);
        expect_log(mistakes[i][1]);
        OK(mcax_close(mcax, patience_ms()));
    }
    open_with_defaults(side, "link_port=7000");
    channel_barrier(side);
    channel_barrier(side);
}

static void dial_amiss(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    for (int mistake = 0; mistake < 2; mistake++) {
        channel_recv_text(side, side->address);
        for (int i = 0; i < 2; i++)
            EXPECT_STATUS(MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
        channel_barrier(side);
    }
    channel_barrier(side);
    EXPECT_STATUS(MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    const char *cause = strstr(mcax_last_error(), "another context now listens there");
    EXPECT(cause && !strstr(cause + 1, "another context"));
    expect_in_error("!firewall");
    channel_barrier(side);
}

/* ---- A hang-up beside a silent address ---- */

#define RESET_FIRST_HELLO(interface) \
    RULE("in", "iifname " interface " tcp flags & psh == psh numgen inc mod 1000000 0 reject with tcp reset")

/* The link and the data each have an IPv6 address that is silent, and an IPv4 address that hangs up once. */
static void hang_up_once(struct side *side)
{
    create_network(2);
    OK(mcax_open((const char *[]){"btl=tcp", "link_interfaces=near0", "btl_tcp_if_include=near1", NULL}, &side->mcax));
    *side = start_far_peer(side, 0, 0, 2);
    run_shell(NFT RULE("in", "meta nfproto ipv6 meta l4proto tcp drop") RESET_FIRST_HELLO("near0")
                  RESET_FIRST_HELLO("near1") "'");
    channel_send_text(side, mcax_address(side->mcax));
    channel_barrier(side);
}

static void dial_again(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, "connect_timeout=10s");
    channel_recv_text(side, side->address);
    OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    channel_barrier(side);
}

/* ---- No route to the data's listener ---- */

static void listen_out_of_reach(struct side *side)
{
    create_network(2);
    OK(mcax_open((const char *[]){"btl=tcp", "link_interfaces=near0", "btl_tcp_if_include=near1", NULL}, &side->mcax));
    *side = start_far_peer(side, 0, 0, 1);
    channel_send_text(side, mcax_address(side->mcax));
    channel_barrier(side);
}

static void dial_without_route(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    channel_recv_text(side, side->address);
    EXPECT_STATUS(MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    expect_in_error("add a route");
    expect_in_error("!firewall");
    channel_barrier(side);
}

const struct test_case listening_cases[] = {
    {"hang_up_is_redialled",
     "A link or a data socket that is hung up on is dialled again, though another address is silent.", hang_up_once,
     dial_again, BARE},
    {"missing_route_is_named", "A data socket with no route blames no firewall.", listen_out_of_reach,
     dial_without_route, BARE},
    {"absent_interface_warns", "A misspelt interface warns at the open, and mcax_host_port avoids loopback.",
     check_interface_lists, .flags = BARE},
    {"failure_to_listen_warns", "An owner that cannot listen for data warns once. A stale address gets one cause.",
     listen_amiss, dial_amiss, BARE},
    {"link_port_takes_range", "Each context takes the first free port of link_port's range, however that is written.",
     take_ports_from_range, .flags = BARE},
    {"link_advertise_is_dialled", "Peers dial what link_advertise says, and its port follows link_port's range.",
     advertise, dial_advertised, BARE},
    {"unasked_tcp_is_left_out", "Under btl=^ucx, a failure to listen warns and leaves tcp out.", leave_tcp_out,
     .flags = BARE},
    {"missing_mptcp_is_named", "link_multipath fails, and says why, where MPTCP is turned off.", ask_for_missing_mptcp,
     .flags = BARE},
    {"forged_data_socket_is_refused",
     "A stranger cannot take a peer's data socket, and transfers do not wait for stripes that cannot be opened.",
     forge_data_sockets, dial_and_exchange, BARE},
    {"closing_listener_is_no_firewall", "Nobody warns of stripes that fail because their listener is closing.",
     close_after_offering_stripes, dial_closed_port, BARE},
    {"refused_stripes_warn", "Both sides warn of stripes that a firewall refuses, and go on without them.",
     refuse_stripes, dial_refused_stripes, BARE},
    {"crowd_connects_at_once", "Peers that all dial at one moment all connect.", connect_as_crowd, serve_crowd, BARE},
    {"no_descriptor_for_data_socket", "A listener with no descriptor left for a data socket says so at once.",
     connect_to_full_process, keep_one_descriptor_free, BARE},
    {0},
};
