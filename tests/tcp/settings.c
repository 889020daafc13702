/* The btl's parameters take effect. */
#include "stripes.h"

#include <netinet/in.h>
#include <sys/socket.h>

/* Below the ephemeral ports, so that no other socket of these processes has one of them by chance. */
enum { FIRST_PORT = 21300, PORTS = 200, MAX_FD = 256 };

/* The port has the same place in an IPv4 address. */
static bool is_in_range(const struct sockaddr_in6 *name)
{
    return name->sin6_family != AF_UNIX && ntohs(name->sin6_port) >= FIRST_PORT &&
           ntohs(name->sin6_port) < FIRST_PORT + PORTS;
}

static void count_sockets_in_range(struct side *side)
{
    open_stripes(side);
    size_t count = 0;
    for (int fd = 0; fd < MAX_FD; fd++) {
        struct sockaddr_in6 own = {0}, other = {0};
        count += getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0 &&
                 getpeername(fd, (struct sockaddr *)&other, &(socklen_t){sizeof other}) == 0 &&
                 (is_in_range(&own) || is_in_range(&other));
    }
    EXPECT_EQUAL(1 + DEFAULT_LINKS, count);
    channel_barrier(side);
}

/* One side has the most stripes and the largest packets that there can be, and the other the least. */
static void exchange_with_other_settings(struct side *side)
{
    setenv("MCAX_BTL_TCP_LINKS", is_lead(side) ? "16" : "1", 1);
    open_and_connect(side, is_lead(side) ? "btl_tcp_max_send_size=1m" : "btl_tcp_max_send_size=1k");
    for (size_t i = 0; i < size_count(); i++)
        exchange_messages(side, size_at(i));
    EXPECT_SOON(counter_of(side, "btl_tcp_sockets") == 1 + 16);
    exchange_messages(side, LARGE);
    channel_barrier(side);
}

static void exchange_with_excess(struct side *side)
{
    setenv("MCAX_BTL_TCP_LINKS", "100", 1);
    setenv("MCAX_BTL_TCP_IF_INCLUDE", "lo", 1);
    setenv("MCAX_BTL_TCP_IF_EXCLUDE", "lo", 1);
    open_and_connect(side, "btl_tcp_max_send_size=8m");
    exchange_messages(side, LARGE);
    EXPECT_SOON(counter_of(side, "btl_tcp_sockets") == 1 + 16);
    channel_barrier(side);
}

const struct test_case settings_cases[] = {
    {"port_range_confines_the_data", "Every data connection has one end in Open MPI's range of ports.",
     count_sockets_in_range, count_sockets_in_range, FIRST_ONLY,
     .settings = {"btl_tcp_port_min_v4=21300", "btl_tcp_port_range_v4=200"}},
    {"sides_may_differ_in_settings",
     "Two sides with different numbers of links and packet sizes understand each other.", exchange_with_other_settings,
     exchange_with_other_settings, BARE},
    {"excessive_settings_are_cut_down", "Values that only Open MPI accepts do not keep a context from working.",
     exchange_with_excess, exchange_with_excess, BARE | FIRST_ONLY, .settings = {"verbose=-1"}},
    {0},
};
