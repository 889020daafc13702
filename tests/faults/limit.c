/*
 * Limits and confined environments: each limit gives an error that names it, even with little memory to spare, and
 * smcuda works across a container's namespaces.
 */
#include "verify/harness.h"

#include <errno.h>
#include <linux/capability.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TAG = 1, LIMIT = 1000 };

/* A sanitizer's allocator aborts when a mapping is refused, so no case may put a limit on mappings under one. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static const bool may_limit_mappings = false;
#else
static const bool may_limit_mappings = true;
#endif

/* Lets the address space grow by only `bytes` more, and returns whether that limit is in force. */
static bool limit_address_space(size_t bytes)
{
    const struct rlimit limit = {(rlim_t)process_status("VmSize") * KIB + bytes, RLIM_INFINITY};
    EXPECT(!may_limit_mappings || setrlimit(RLIMIT_AS, &limit) == 0);
    return may_limit_mappings;
}

/* Checks that the latest error names this limit, and not that one. */
static void expect_limit(const char *named, const char *not_named)
{
    set_failure_note("%s", mcax_last_error());
    EXPECT(strstr(mcax_last_error(), named) && !strstr(mcax_last_error(), not_named));
}

static void exceed_each_limit(struct side *side)
{
    char key[MAX_TEXT], byte;
    mcax_region_t *region = NULL;
    mcax_remote_t *remote = NULL, *last = NULL;
    channel_recv_text(side, key);
    char *huge_key = memset(buffer_new(side, 20 * MIB, BLANK)->data, 'a', 20 * MIB);
    huge_key[20 * MIB - 1] = '\0';
    limit_address_space(16 * MIB);
    EXPECT(setrlimit(RLIMIT_CPU, &(struct rlimit){30, 30}) == 0);

    for (int i = 0; i < LIMIT; i++) {
        OK(mcax_register(side->mcax, &byte, 1, MCAX_READ, &region));
        OK(mcax_attach(side->mcax, key, &last, NULL));
        OK(mcax_recv(side->mcax, side->peer, (uint64_t)i, NULL, 0, NULL,
                     i + 1 < LIMIT ? side->done : new_completion(side)));
    }
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_register(side->mcax, &byte, 1, MCAX_READ, &(mcax_region_t *){0}));
    EXPECT(strstr(mcax_last_error(), "max_regions"));
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT(strstr(mcax_last_error(), "max_regions"));
    OK(mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, side->done));
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_recv(side->mcax, side->peer, TAG, NULL, 0, NULL, NULL));
    EXPECT(strstr(mcax_last_error(), "max_operations"));
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_getv(last, &byte, &(mcax_span_t){0}, ((size_t)1 << 28) + 1, NULL));
    EXPECT(strstr(mcax_last_error(), "268435456"));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_attach(side->mcax, huge_key, &remote, NULL));

    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    OK(mcax_deregister(region, 0));
    mcax_detach(last);
    OK(mcax_register(side->mcax, &byte, 1, MCAX_READ, &region));
    OK(mcax_attach(side->mcax, key, &remote, NULL));
}

static void run_out_of_address_space(struct side *side)
{
    void *memory = NULL;
    if (limit_address_space(2 * MIB)) {
        EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_alloc(side->mcax, 64 * MIB, &memory));
        EXPECT(strstr(mcax_last_error(), "67108864 bytes"));
        expect_limit("ulimit -v", "max_map_count");
        OK(mcax_alloc(side->mcax, 64 * KIB, &memory));
        if (strcmp(this_configuration->transport, "smcuda") == 0) {
            EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
            EXPECT(strstr(mcax_last_error(), "ulimit -v"));
        }
    }
    limit_address_space(2048 * MIB);
    connect_sides(side);
    exchange_messages(side, LARGE);
}

/* CAP_IPC_LOCK lifts the limit. Any thread may map the mailbox, so all must be started without that capability. */
static void run_out_of_locked_memory(struct side *side)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    void *memory = NULL;
    EXPECT(syscall(SYS_capget, &header, sets) == 0);
    sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    EXPECT(syscall(SYS_capset, &header, sets) == 0 && setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){MIB, MIB}) == 0);
    open_context(side, NULL);
    *side = start_peer(side, 0);
    exchange_addresses(side);
    if (may_limit_mappings) {
        EXPECT(mlockall(MCL_FUTURE) == 0);
        EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_alloc(side->mcax, 4 * MIB, &memory));
        expect_limit("ulimit -l", "ulimit -v");
        EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
        expect_limit("ulimit -l", "ulimit -v");
        OK(mcax_alloc(side->mcax, 64 * KIB, &memory));
        OK(mcax_free(side->mcax, memory));
        EXPECT(munlockall() == 0);
    }
    connect_sides(side);
    exchange_messages(side, LARGE);
    dismiss_peer(side);
    close_context(side);
}

/* Mappings with different rights do not merge. Each mprotect makes two more, until the kernel refuses. */
static void run_out_of_mappings(struct side *side)
{
    const size_t page = (size_t)getpagesize(), size = ((size_t)1 << 23) * page;
    void *memory = NULL;
    if (may_limit_mappings) {
        char *area = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        size_t at = page;
        EXPECT(area != MAP_FAILED);
        while (at < size && mprotect(area + at, page, PROT_READ) == 0)
            at += 2 * page;
        if (at >= size)
            skip_case("vm.max_map_count is too high to reach");
        mcax_status_t status = MCAX_OK;
        for (int i = 0; i < 4 && status == MCAX_OK; i++)
            status = mcax_alloc(side->mcax, page, &memory);
        EXPECT(munmap(area, size) == 0);
        EXPECT_STATUS(MCAX_NO_RESOURCE, status);
        expect_limit("vm.max_map_count", "ulimit");
    }
    OK(mcax_alloc(side->mcax, page, &memory));
}

static void open_and_exchange(struct side *side)
{
    open_context(side, NULL);
    exchange_addresses(side);
    connect_sides(side);
    exchange_messages(side, LARGE);
}

static void connect_and_exchange(struct side *side)
{
    connect_sides(side);
    exchange_messages(side, LARGE);
}

/* ---- Local ports ---- */

static void enter_network_namespace(void)
{
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    if (geteuid() != 0)
        skip_case("a network namespace needs root");
    EXPECT(unshare(CLONE_NEWNET) == 0);
    const int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    EXPECT(ioctl(fd, SIOCSIFFLAGS, &loopback) == 0 && close(fd) == 0);
}

/*
 * Moves the namespace's range away from the ports in use, which connections to other places could share, and takes all
 * of the new one. A socket of IPv6 that is bound to no address in particular takes its port for IPv4 too.
 */
static void take_all_ports(void)
{
    const struct sockaddr_in6 any = {.sin6_family = AF_INET6};
    FILE *range = fopen("/proc/sys/net/ipv4/ip_local_port_range", "we");
    EXPECT(range && fputs("2000 2003", range) >= 0 && fclose(range) == 0);
    while (bind(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0), (const struct sockaddr *)&any, sizeof any) == 0)
        continue;
    EXPECT_EQUAL(EADDRINUSE, errno);
}

/* With FAR_PEERS the control link needs a port, and otherwise only the btl. In `fresh`, UCX has yet to start. */
static void run_out_of_ports(struct side *side)
{
    const bool needs_port = this_case->flags & FAR_PEERS || strcmp(this_configuration->transport, "smcuda") != 0;
    enter_network_namespace();
    struct side other = *side, third = *side, fresh = *side;
    open_context(side, NULL);
    open_context(&other, NULL);
    open_context(&third, NULL);
    OK(mcax_connect(side->mcax, mcax_address(other.mcax), &side->peer, NULL));
    OK(mcax_connect(third.mcax, mcax_address(other.mcax), &third.peer, NULL));
    open_context(&fresh, NULL);
    take_all_ports();

    mcax_t *const callers[] = {side->mcax, fresh.mcax};
    for (size_t i = 0; i < COUNT_OF(callers); i++) {
        EXPECT_EQUAL(needs_port, mcax_connect(callers[i], mcax_address(third.mcax), &side->peer, NULL) != MCAX_OK);
        if (needs_port)
            expect_limit("ip_local_port_range", "UCX_NET_DEVICES");
    }
    EXPECT_STATUS(MCAX_NO_RESOURCE, mcax_open((const char *[]){"link_interfaces=lo", "btl=tcp", NULL}, &(mcax_t *){0}));
    expect_limit("ip_local_port_range", "0 for any port");
    close_context(&fresh);
    close_context(&third);
    close_context(&other);
    close_context(side);
}

/* ---- A container ---- */

static void use_both_memories(struct side *side)
{
    exchange_messages(side, LARGE);
    for (int kind = 0; kind < 2; kind++) {
        side->memory = kind ? &library_memory : &malloc_memory;
        own_region(side);
        mcax_remote_t *remote = attach_published(side);
        /* cma needs the target's pid. The host can see the container's processes, but not the other way round. */
        EXPECT_TEXT(kind ? "smcuda:mapped" : is_lead(side) ? "smcuda:cma" : "smcuda:copy", mcax_remote_path(remote));
        read_and_write(side, remote);
    }
    channel_barrier(side);
}

static void reach_into_container(struct side *side)
{
    char setting[] = "link_socket_dir=/tmp/mcax-faults-XXXXXX", *folder = strchr(setting, '=') + 1;
    if (geteuid() != 0)
        skip_case("creating the container's namespaces needs root");
    EXPECT(mkdtemp(folder));
    open_context(side, setting);
    *side = start_peer(side, 0);
    channel_send_text(side, setting);
    connect_sides(side);
    use_both_memories(side);
    dismiss_peer(side);
    close_context(side);
    EXPECT(rmdir(folder) == 0);
}

/*
 * Forks twice: the child creates the namespaces, and the grandchild is the first process in the new PID namespace. It
 * has no network and a /dev/shm of one page, and acts as the peer.
 */
static void live_in_container(struct side *side)
{
    char setting[MAX_TEXT];
    channel_recv_text(side, setting);
    pid_t namespace_owner = fork();
    if (namespace_owner == 0) {
        EXPECT(unshare(CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNET | CLONE_NEWNS) == 0);
        EXPECT(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
               mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=4k") == 0);
        if (fork() == 0) {
            open_context(side, setting);
            connect_sides(side);
            use_both_memories(side);
            close_context(side);
            _exit(EXIT_SUCCESS);
        }
    }
    int status = -1;
    EXPECT(wait(&status) > 0 && status == 0);
    if (namespace_owner == 0)
        _exit(EXIT_SUCCESS);
}

const struct test_case limit_cases[] = {
    {"limits_refuse_clearly",
     "Too many regions, remotes, operations or spans give an error that names the limit; a huge key is invalid.",
     exceed_each_limit, own_region, .settings = {"max_regions=1000", "max_operations=1001"}},
    {"low_address_limit_is_named",
     "Under a low `ulimit -v` the error names the size and the limit, and raising the limit cures it.",
     run_out_of_address_space, connect_and_exchange, UNCONNECTED},
    {"low_lock_limit_is_named", "After mlockall, a mapping that `ulimit -l` refuses gives an error that names it.",
     run_out_of_locked_memory, open_and_exchange, BARE | FIRST_ONLY},
    {"map_count_is_named", "In a process that has reached vm.max_map_count, the error names that limit.",
     run_out_of_mappings, .flags = FIRST_ONLY},
    {"btl_names_exhausted_ports", "If a btl finds no local port, the error names the range of ports.", run_out_of_ports,
     .flags = BARE},
    {"link_names_exhausted_ports", "If the control link finds no local port, the error names the range of ports.",
     run_out_of_ports, .flags = BARE | FAR_PEERS | FIRST_ONLY, .settings = {"btl=tcp"}},
    {"containers_share_only_a_folder",
     "Two processes use smcuda with no common PID, IPC or network namespace, and no room in /dev/shm.",
     reach_into_container, live_in_container, BARE | FIRST_ONLY},
    {0},
};
