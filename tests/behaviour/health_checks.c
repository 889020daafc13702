/* Connections from things that are not peers, such as a load balancer's health checks, to each port of a context. */
#include "verify/harness.h"

#include <errno.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_FD = 1024, MAX_PORTS = 16 };
/* A little more than the time for which the core goes on polling a btl that has no peer. */
enum { AFTERPOLL_MS = 2200 };

struct ports {
    size_t count;
    struct sockaddr_in of[MAX_PORTS];
};

/* The tests' settings keep every port on loopback. */
static struct ports own_ports(void)
{
    struct ports ports = {0};
    for (int fd = 0; fd < MAX_FD; fd++) {
        int is_listening = 0;
        struct sockaddr_in name = {0};
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &(socklen_t){sizeof is_listening}) < 0 ||
            !is_listening || getsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}) < 0 ||
            name.sin_family != AF_INET)
            continue;
        EXPECT(ports.count < MAX_PORTS && name.sin_addr.s_addr == htonl(INADDR_LOOPBACK));
        ports.of[ports.count++] = name;
    }
    return ports;
}

static int connect_and_send(const struct sockaddr_in *port, const char *text)
{
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    set_failure_note("port %u", ntohs(port->sin_port));
    EXPECT(fd >= 0 && connect(fd, (const struct sockaddr *)port, sizeof *port) == 0);
    EXPECT(send(fd, text, strlen(text), MSG_NOSIGNAL) == (ssize_t)strlen(text));
    return fd;
}

/* The last connection waits for the other end's close, which shows that those before it were accepted too. */
static void check_port(const struct sockaddr_in *port)
{
    static const char *const requests[] = {"", "\n", "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"};
    for (size_t i = 0; i < COUNT_OF(requests) * rounds(8); i++) {
        const int fd = connect_and_send(port, requests[i % COUNT_OF(requests)]);
        const struct linger ends_with_reset = {.l_onoff = i % 2 == 0};
        EXPECT(setsockopt(fd, SOL_SOCKET, SO_LINGER, &ends_with_reset, sizeof ends_with_reset) == 0 && close(fd) == 0);
    }
    const int fd = connect_and_send(port, "");
    EXPECT(shutdown(fd, SHUT_WR) == 0);
    EXPECT_SOON(recv(fd, &(char){0}, 1, MSG_DONTWAIT) == 0 || errno == ECONNRESET);
    EXPECT(close(fd) == 0);
}

static void check_all_ports(size_t at_least)
{
    const struct resource_usage before = count_resources();
    const struct ports ports = own_ports();
    EXPECT(ports.count >= at_least);
    for (size_t i = 0; i < ports.count; i++)
        check_port(&ports.of[i]);
    expect_no_more_than(before);
    EXPECT_EQUAL(ports.count, own_ports().count);
}

static bool sleeps_throughout(struct side *side, int duration_ms)
{
    const uint64_t before = counter_of(side, "progress_wakeups");
    sleep_ms(duration_ms);
    return counter_of(side, "progress_wakeups") == before;
}

static void use_peer(struct side *side)
{
    read_and_write(side, attach_on_any_path(side));
    exchange_messages(side, LARGE);
}

/* Beside the link's port, each of UCX's workers has one, and so has tcp's data on the side that was dialled. */
static void serve(struct side *side)
{
    publish_new_region(side, MIB, READ_WRITE);
    exchange_messages(side, LARGE);
    check_all_ports(2);
    channel_barrier(side);
}

static void check_with_and_without_peer(struct side *side)
{
    const bool has_own_ports = strcmp(this_configuration->transport, "ucx") == 0;
    use_peer(side);
    check_all_ports(has_own_ports ? 2 : 1);
    channel_barrier(side);
    dismiss_peer(side);
    await_loss(side);

    sleep_ms(has_own_ports ? AFTERPOLL_MS : 0);
    check_all_ports(has_own_ports ? 2 : 1);
    EXPECT_SOON(sleeps_throughout(side, has_own_ports ? AFTERPOLL_MS : MOMENT_MS));

    *side = start_peer(side, 1);
    use_peer(side);
    channel_barrier(side);
}

/* Connections arrive while no descriptor is left to accept them with, as at the height of a scan. */
static void check_without_descriptors(struct side *side)
{
    const struct ports ports = own_ports();
    int fds[MAX_PORTS];
    for (size_t i = 0; i < ports.count; i++)
        fds[i] = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct rlimit usual;
    EXPECT(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    EXPECT(setrlimit(RLIMIT_NOFILE, &(struct rlimit){STDERR_FILENO + 1, usual.rlim_max}) == 0);
    for (size_t i = 0; i < ports.count; i++)
        EXPECT(connect(fds[i], (const struct sockaddr *)&ports.of[i], sizeof ports.of[i]) == 0 && close(fds[i]) == 0);
    sleep_ms(3 * MOMENT_MS);
    EXPECT(setrlimit(RLIMIT_NOFILE, &usual) == 0);

    check_all_ports(ports.count);
    channel_barrier(side);
    use_peer(side);
    channel_barrier(side);
}

static void serve_later(struct side *side)
{
    channel_barrier(side);
    publish_new_region(side, MIB, READ_WRITE);
    exchange_messages(side, LARGE);
    channel_barrier(side);
}

const struct test_case health_check_cases[] = {
    {"health_checks_leave_nothing",
     "Connecting to any port and hanging up leaves no descriptor and no wake-ups, whether or not a peer is connected.",
     check_with_and_without_peer, serve},
    {"ports_outlast_a_shortage", "Connections that come while descriptors have run out close no port.",
     check_without_descriptors, serve_later},
    {0},
};
