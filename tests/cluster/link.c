/* Tests of the control link over TCP: reaching a peer, choosing where to listen, and unauthenticated connections. */
#include "cluster.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

enum { PORT = 7077, ADDS = 2000, NEIGHBOUR = 0, FAR = 1 };

/* ---- One peer on this machine (the neighbour) and one on another (the far peer) ---- */

static bool has_loaded_ucx(void)
{
    char line[512];
    bool is_found = false;
    FILE *maps = fopen("/proc/self/maps", "re");
    EXPECT(maps);
    while (fgets(line, sizeof line, maps))
        is_found = is_found || strstr(line, "libucp");
    fclose(maps);
    return is_found;
}

/*
 * Copies the first bytes of the functions that UCX's memory hooks would patch. mcax must keep the hooks off, because
 * patching brk while other threads run can corrupt their heap.
 */
static void read_libc_code(char code[3][16])
{
    static const char *const names[] = {"brk", "mmap", "munmap"};
    void *libc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
    for (size_t i = 0; i < 3; i++)
        memcpy(code[i], dlsym(libc, names[i]), sizeof code[i]);
    dlclose(libc);
}

static void share_word_with_both(struct side *side)
{
    create_network(1);
    open_with_defaults(side, NULL);
    struct side neighbour = start_peer(side, NEIGHBOUR), far = start_far_peer(side, FAR, 0, 1);
    connect_expecting(&neighbour, "smcuda");
    EXPECT(!has_loaded_ucx());
    char before[3][16], after[3][16];
    read_libc_code(before);
    connect_sides(&far);
    read_libc_code(after);
    EXPECT_EQUAL(strcmp(this_configuration->transport, "ucx") == 0, has_loaded_ucx());
    EXPECT(memcmp(before, after, sizeof before) == 0 && !getenv("UCX_MEM_EVENTS") && !getenv("UCX_MEMTYPE_CACHE"));

    _Atomic uint64_t *word = library_memory.allocate(side->mcax, sizeof *word);
    channel_send_text(&neighbour, mcax_region_key(publish_region(&far, (void *)word, sizeof *word, READ_WRITE)));
    own_region(&far);
    channel_barrier(&far); /* the owner makes no call from here on */
    channel_barrier(&neighbour);
    channel_barrier(&far);
    channel_barrier(&neighbour);
    EXPECT_EQUAL(2 * ADDS, *word);
    dismiss_peer(&neighbour);
    dismiss_peer(&far);
}

static void add_to_word(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    if (side->number == FAR)
        enter_far_namespace(side);
    open_with_defaults(side, NULL);
    connect_expecting(side, side->number == FAR ? this_configuration->transport : "smcuda");
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT_TEXT(side->number == FAR ? this_configuration->path : "smcuda:mapped", mcax_remote_path(remote));
    mcax_remote_t *large = side->number == FAR ? attach_published(side) : NULL;
    channel_barrier(side);
    for (int i = 0; i < ADDS; i++) {
        OK(mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, NULL));
        if (!large && i % 20 == 0)
            sleep_ms(0); /* slows the neighbour, so that the two peers' additions overlap */
    }
    if (large)
        read_and_write(side, large);
    channel_barrier(side);
}

/* ---- Interfaces ---- */

enum { FIRST_DROPPED, ONLY_IPV6, AT_ONCE };

static void reach_far_peer(struct side *side)
{
    create_network(2);
    open_with_defaults(side, NULL);
    *side = start_far_peer(side, 0, 0, 2);
    if (this_case->variant == FIRST_DROPPED)
        run_shell(
            "nft 'add table inet t; add chain inet t c { type filter hook output priority 0; }; add rule inet t c "
            "ip daddr != 10.77.1.2 tcp dport %d drop; add rule inet t c ip6 daddr ::/0 tcp dport %d drop'",
            PORT, PORT);
    if (this_case->variant == AT_ONCE) {
        exchange_addresses(side);
        OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    } else {
        connect_sides(side);
    }
    exchange_messages(side, LARGE);
    EXPECT_EQUAL(1, counter_of(side, "peers"));
}

static void accept_far_peer(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, this_case->variant == ONLY_IPV6 ? "link_interfaces=fd77::/16" : "link_port=7077");
    if (this_case->variant == AT_ONCE) {
        exchange_addresses(side);
        OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    } else {
        connect_sides(side);
    }
    exchange_messages(side, LARGE);
}

/* Returns a socket that is connected to PORT on `host`, or -1 if the connection is refused. */
static int connect_raw_socket(const char *host)
{
    struct sockaddr_in name = {AF_INET, htons(PORT)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    EXPECT(fd >= 0 && inet_pton(AF_INET, host, &name.sin_addr) == 1);
    if (connect(fd, (struct sockaddr *)&name, sizeof name) == 0)
        return fd;
    EXPECT_EQUAL(ECONNREFUSED, errno);
    close(fd);
    return -1;
}

static void listen_where_told(struct side *side)
{
    static const char *const hosts[] = {"10.77.0.1", "10.77.1.1", "127.0.0.1"};
    static const struct {
        const char *setting;
        unsigned listening; /* a bit for each host */
    } choices[] = {
        {"verbose=0", 3},
        {"link_interfaces=near1", 2},
        {"link_interfaces=^near1", 1},
        {"link_interfaces= lo , 10.77.0.0/24", 5},
        {"link_interfaces=^10.77.0.0/23", 0},
        {"link_interfaces=10.77.1.1", 2},
        {"btl=smcuda", 0},
    };
    create_network(2);
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        set_failure_note("%s", choices[i].setting);
        OK(mcax_open((const char *[]){"link_port=7077", choices[i].setting, NULL}, &side->mcax));
        for (size_t host = 0; host < COUNT_OF(hosts); host++) {
            int fd = connect_raw_socket(hosts[host]);
            EXPECT_EQUAL(choices[i].listening >> host & 1, fd >= 0 && close(fd) == 0);
        }
        close_context(side);
    }

    mcax_t *other = NULL;
    open_with_defaults(side, "link_port=7077");
    EXPECT_ERROR(side, MCAX_SYSTEM, mcax_open((const char *[]){"link_port=7077", NULL}, &other));
    EXPECT(strstr(mcax_last_error(), "7077"));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_open((const char *[]){"link_interfaces=eth9", NULL}, &other));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_open((const char *[]){"link_interfaces=10.77.0.0/33", NULL}, &other));
}

/* ---- Unauthenticated connections ---- */

enum { BAD_CONNECTIONS = 1000 };

static void serve_amid_bad_connections(struct side *side)
{
    create_network(1);
    open_with_defaults(side, "link_port=7077");
    struct side flooder = start_far_peer(side, 0, 0, 1), newcomer = start_far_peer(side, 1, 0, 1);
    connect_sides(&flooder);
    exchange_messages(&flooder, SMALL);
    int64_t before = process_status("VmData");
    channel_barrier(&flooder);
    channel_barrier(&flooder);
    exchange_messages(&flooder, SMALL);
#ifndef __SANITIZE_ADDRESS__ /* AddressSanitizer holds on to freed memory */
    EXPECT_BELOW(before + 20 * KIB, process_status("VmData"));
#endif
    (void)before;
    channel_send_text(&newcomer, mcax_address(side->mcax));
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, NULL, 0, NULL, NULL));
    EXPECT_EQUAL(2, counter_of(side, "peers"));
    dismiss_peer(&newcomer);
    dismiss_peer(&flooder);
}

/*
 * Sends a hello with this wire version and no valid secret, and checks the reason in the refusal. A frame's header is a
 * type, an argument and a 16-bit size, and a hello's body begins with the wire version.
 */
static void expect_refusal(uint8_t version, const char *reason)
{
    unsigned char hello[4 + 56] = {1, 0, 56, 0, version};
    char answer[512] = "";
    int fd = connect_raw_socket("10.77.0.1");
    EXPECT(write(fd, hello, sizeof hello) == sizeof hello && recv(fd, answer, sizeof answer - 1, MSG_WAITALL) > 4);
    EXPECT(strstr(answer + 4, reason));
    close(fd);
}

static void make_bad_connections(struct side *side)
{
    enter_far_namespace(side);
    open_with_defaults(side, NULL);
    if (side->number == 1) {
        channel_recv_text(side, side->address);
        OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
        OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
        return;
    }
    struct rlimit limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0);
    connect_sides(side);
    exchange_messages(side, SMALL);
    channel_barrier(side);
    const struct buffer *junk = buffer_new(side, 100 * KIB, 1);
    for (size_t i = 0; i < BAD_CONNECTIONS; i++) {
        int fd = connect_raw_socket("10.77.0.1");
        if (i % 4 == 0)
            send(fd, junk->data + i, 90 * KIB, MSG_NOSIGNAL | MSG_DONTWAIT);
        else if (i % 4 == 1) /* the largest frame, never finished */
            send(fd, "\x01\x00\xff\xff-", 5, MSG_NOSIGNAL);
        else if (i % 4 == 2)
            expect_refusal(2, "another context now listens there");
    }
    expect_refusal(1, "it has wire version 2, and the caller has wire version 1");
    channel_barrier(side);
    exchange_messages(side, SMALL);
}

const struct test_case link_cases[] = {
    {"neighbour_and_far_peer_add_up",
     "A local peer uses smcuda and a far one the network. Their atomic adds to one word all count, while its owner "
     "makes no call.",
     share_word_with_both, add_to_word, BARE},
    {"dead_interface_does_not_delay_connect",
     "A peer's IP addresses are tried in parallel, so one that drops packets causes no delay.", reach_far_peer,
     accept_far_peer, BARE | FIRST_ONLY, FIRST_DROPPED},
    {"link_works_over_ipv6", "A peer that listens only on IPv6 is reached.", reach_far_peer, accept_far_peer, BARE,
     ONLY_IPV6},
    {"simultaneous_connects_make_one_connection",
     "Peers that connect to each other at once, over several interfaces, get one connection.", reach_far_peer,
     accept_far_peer, BARE, AT_ONCE},
    {"parameters_choose_where_to_listen",
     "link_interfaces and link_port are obeyed, and TCP listens only for a btl that can use it.", listen_where_told,
     .flags = BARE | FIRST_ONLY},
    {"unauthenticated_connections_are_harmless",
     "Junk, silence and wrong secrets on 1,000 connections take bounded memory and do not disturb real peers.",
     serve_amid_bad_connections, make_bad_connections, BARE | FIRST_ONLY},
    {0},
};
