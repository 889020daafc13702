/*
 * Limits and confined environments: each limit gives an error that names it, even with little memory to spare, and
 * smcuda works across a container's namespaces.
 */
#include "verify/harness.h"

#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TAG = 1, LIMIT = 1000 };

/*
 * Lets the address space grow by only `bytes` more, and returns whether that limit is in force. Under a sanitizer it
 * sets none, because the sanitizer's allocator aborts when a mapping is refused.
 */
static bool limit_address_space(size_t bytes)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    return bytes == 0;
#else
    const struct rlimit limit = {(rlim_t)process_status("VmSize") * KIB + bytes, RLIM_INFINITY};
    return EXPECT(setrlimit(RLIMIT_AS, &limit) == 0), true;
#endif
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
        EXPECT(strstr(mcax_last_error(), "67108864 bytes") && strstr(mcax_last_error(), "ulimit -v"));
        if (strcmp(this_configuration->transport, "smcuda") == 0) {
            EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
            EXPECT(strstr(mcax_last_error(), "ulimit -v"));
        }
    }
    limit_address_space(2048 * MIB);
    connect_sides(side);
    exchange_messages(side, LARGE);
}

static void connect_and_exchange(struct side *side)
{
    connect_sides(side);
    exchange_messages(side, LARGE);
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
    {"containers_share_only_a_folder",
     "Two processes use smcuda with no common PID, IPC or network namespace, and no room in /dev/shm.",
     reach_into_container, live_in_container, BARE | FIRST_ONLY},
    {0},
};
