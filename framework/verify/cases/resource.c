/* Resources: idle CPU time, leaked files, descriptors and mappings, and what happens when a resource runs out. */
#include "../harness.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { TAG = 1, LAST_TAG, MAX_FD = 1024 };

/* Both sides call this. It leaves the region and the remote for mcax_close to clean up. */
static void make_traffic(struct side *side)
{
    exchange_messages(side, SMALL);
    exchange_messages(side, MIB);
    publish_new_region(side, MIB, READ_WRITE);
    read_and_write(side, attach_published(side));
    channel_barrier(side);
}

/* ---- CPU time ---- */

enum { IDLE_MS = 2000, IDLE_PERCENT = 2, MANY_PEERS = 15 };

static int64_t cpu_microseconds(void)
{
    struct timespec used;
    EXPECT(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) == 0);
    return (int64_t)used.tv_sec * 1000000 + used.tv_nsec / 1000;
}

/*
 * The lead waits in mcax_recv while the peer sleeps outside the library. Each measures its own process's CPU time, so
 * other load on the machine does not matter.
 */
static void measure_idle_cpu(struct side *side)
{
    make_traffic(side);
    int64_t before = cpu_microseconds();
    if (side->pid) {
        recv_pattern(side, TAG, SMALL, 1);
    } else {
        sleep_ms(IDLE_MS);
        send_pattern(side, TAG, SMALL, 1);
    }
    EXPECT_BELOW(IDLE_MS * 1000 / 100 * IDLE_PERCENT, cpu_microseconds() - before);
}

/* On a crowded machine each sleep can cost a time slice. A small message should need one at most, and no rendezvous. */
static void expect_few_waits(const struct side *side, uint64_t sleeps_before, unsigned received)
{
    EXPECT_BELOW(2 * received, counter_of(side, "sleeps") - sleeps_before);
    EXPECT_EQUAL(0, counter_of(side, "offered_messages"));
}

static void ping_many_peers(struct side *side)
{
    struct side peers[MANY_PEERS] = {*side};
    for (unsigned i = 1; i < MANY_PEERS; i++)
        peers[i] = start_peer(side, i);
    const uint64_t sleeps = counter_of(side, "sleeps");
    for (unsigned round = 0; round < rounds(40); round++) {
        for (unsigned i = 0; i < MANY_PEERS; i++)
            send_pattern(&peers[i], TAG, SMALL, round * MANY_PEERS + i);
        for (unsigned i = 0; i < MANY_PEERS; i++)
            recv_pattern(&peers[i], TAG, SMALL, round * MANY_PEERS + i);
    }
    expect_few_waits(side, sleeps, rounds(40) * MANY_PEERS);
    for (unsigned i = 1; i < MANY_PEERS; i++)
        dismiss_peer(&peers[i]);
}

static void echo_pings(struct side *side)
{
    const uint64_t sleeps = counter_of(side, "sleeps");
    for (unsigned round = 0; round < rounds(40); round++) {
        recv_pattern(side, TAG, SMALL, round * MANY_PEERS + side->number);
        send_pattern(side, TAG, SMALL, round * MANY_PEERS + side->number);
    }
    expect_few_waits(side, sleeps, rounds(40));
}

/* ---- Resident memory ---- */

static int64_t resident_bytes(void)
{
    char line[128], *rest;
    FILE *statm = fopen("/proc/self/statm", "re");
    EXPECT(statm && fgets(line, sizeof line, statm) && fclose(statm) == 0);
    EXPECT(strtoll(line, &rest, 10) > 0);
    return strtoll(rest, NULL, 10) * getpagesize();
}

/* ---- Files left after a kill ---- */

/* Sends the lead the path that `fd` refers to and, for a Unix socket, the path that it is bound to. */
static void send_paths_of(struct side *side, int fd)
{
    char link[32], target[MAX_TEXT] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    EXPECT(readlink(link, target, sizeof target - 1) > 0);
    channel_send_text(side, target);

    struct sockaddr_un bound = {0};
    socklen_t size = sizeof bound - 1;
    if (getsockname(fd, (struct sockaddr *)&bound, &size) == 0 && bound.sun_family == AF_UNIX && bound.sun_path[0])
        channel_send_text(side, bound.sun_path);
}

/*
 * Sends the lead the path of every file that the library has opened, bound or mapped, then an empty string. The lead
 * checks only those paths, so other programs' files in /tmp and /dev/shm do not matter.
 */
static void list_own_files(struct side *side)
{
    bool was_open[MAX_FD];
    for (int fd = 0; fd < MAX_FD; fd++)
        was_open[fd] = fcntl(fd, F_GETFD) >= 0;
    open_context(side, NULL);
    connect_sides(side);
    make_traffic(side);

    for (int fd = STDERR_FILENO + 1; fd < MAX_FD; fd++)
        if (!was_open[fd] && fcntl(fd, F_GETFD) >= 0)
            send_paths_of(side, fd);
    count_shared_mappings(side);
    channel_send_text(side, "");
}

static void look_for_leftover_files(struct side *side)
{
    static char names[128][MAX_TEXT];
    char private_tmp[] = "/tmp/mcax-behaviour-XXXXXX";
    EXPECT(mkdtemp(private_tmp) && setenv("TMPDIR", private_tmp, 1) == 0);
    open_context(side, NULL);
    *side = start_peer(side, 0);
    connect_sides(side);
    make_traffic(side);

    size_t count = 0;
    for (channel_recv_text(side, names[0]); *names[count]; channel_recv_text(side, names[count]))
        EXPECT(++count < COUNT_OF(names));
    EXPECT(count > 0);
    kill_peer(side);
    EXPECT(rmdir(private_tmp) == 0);
    for (size_t i = 0; i < count; i++) {
        set_failure_note("%.100s", names[i]);
        if (strstr(names[i], "/dev/shm/") == names[i] || strstr(names[i], "/tmp/") == names[i])
            EXPECT(access(names[i], F_OK) != 0);
    }
}

/* ---- Leaks ---- */

/* The first round sets the baseline, since it loads libraries that stay loaded. */
static void open_use_and_close(struct side *side)
{
    struct resource_usage first = {0};
    if (side->channel < 0)
        *side = start_peer(side, 0);
    for (unsigned round = 0; round < rounds(3); round++) {
        set_failure_note("round %u", round);
        open_context(side, NULL);
        connect_sides(side);
        make_traffic(side);
        close_context(side);
        free_gpu_buffers(); /* an accelerator may hold a descriptor or a mapping for each */
        if (round == 0)
            first = count_resources();
        expect_no_more_than(first);
    }
}

static void serve_one_client(struct side *side, unsigned number)
{
    struct side client = start_peer(side, number);
    mcax_remote_t *remote = attach_published(&client);
    read_and_write(&client, remote);
    exchange_messages(&client, MIB);
    if (number % 2)
        kill_peer(&client);
    else
        dismiss_peer(&client);
    await_loss(&client);
    mcax_detach(remote);
}

/*
 * Peer 0 stays connected, so the baseline includes the resources that all peers share. Its remote does not stay, since
 * that would go dormant after some seconds, which takes a mapping.
 */
static void serve_clients_in_turn(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    read_and_write(side, remote);
    mcax_detach(remote);
    exchange_messages(side, MIB);
    struct resource_usage before = count_resources();
    for (unsigned number = 1; number <= rounds(4); number++) {
        set_failure_note("client %u", number);
        serve_one_client(side, number);
        expect_no_more_than(before);
    }
}

static void act_as_client(struct side *side)
{
    publish_new_region(side, MIB, READ_WRITE);
    exchange_messages(side, MIB);
}

/* ---- Running out ---- */

/* Sets the soft limit on descriptors, and returns the previous one. */
static rlim_t limit_descriptors(rlim_t count)
{
    struct rlimit limit;
    EXPECT(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    EXPECT(setrlimit(RLIMIT_NOFILE, &(struct rlimit){count, limit.rlim_max}) == 0);
    return limit.rlim_cur;
}

static rlim_t lowest_free_descriptor(void)
{
    int fd = fcntl(fileno(stderr), F_DUPFD, STDERR_FILENO + 1);
    EXPECT(fd >= 0 && close(fd) == 0);
    return (rlim_t)fd;
}

/* Allows one more descriptor on each attempt, so that each step of a connect that needs one fails in turn. */
static void connect_with_few_descriptors(struct side *side)
{
    mcax_status_t status = MCAX_NO_RESOURCE;
    struct resource_usage before = count_resources();
    for (rlim_t first = lowest_free_descriptor(), spare = 0; status != MCAX_OK; spare++) {
        set_failure_note("%u spare descriptors", (unsigned)spare);
        expect_no_more_than(before);
        rlim_t usual = limit_descriptors(first + spare);
        status = mcax_connect(side->mcax, side->address, &side->peer, NULL);
        limit_descriptors(usual);
        EXPECT(spare > 0 || status != MCAX_OK);
        EXPECT_EITHER(MCAX_OK, MCAX_NO_RESOURCE, status);
    }
    channel_barrier(side);
    connect_sides(side);
    make_traffic(side);
}

static void await_connection(struct side *side)
{
    channel_barrier(side);
    connect_sides(side);
    make_traffic(side);
}

static void allocate_too_much(struct side *side)
{
    void *memory = NULL;
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_alloc(side->mcax, SIZE_MAX / 4, &memory));
    EXPECT_EITHER(MCAX_NO_RESOURCE, MCAX_INVALID, mcax_alloc(side->mcax, SIZE_MAX, &memory));
    OK(mcax_alloc(side->mcax, MIB, &memory));
}

enum { OPERATION_LIMIT = 16 };

/*
 * Reaches max_operations with sends that are never received. Once their peer is killed, the whole limit is free again.
 */
static void fill_limit_then_kill_peer(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, LARGE, 1);
    for (unsigned i = 0; i < OPERATION_LIMIT; i++)
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, LARGE, side->done));
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_send(side->mcax, side->peer, TAG, buffer->data, LARGE, NULL));
    EXPECT(strstr(mcax_last_error(), "max_operations"));
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    mcax_detach(remote);

    *side = start_peer(side, 1);
    read_and_write(side, attach_published(side));
    for (unsigned i = 0; i < OPERATION_LIMIT; i++)
        start_recv(side, TAG, SMALL);
}

/* The variant is the size of one message. The flood is 64 MiB, which is 64 times these cases' eager_budget. */
static size_t flood_count(void)
{
    return 64 * MIB / this_case->variant;
}

static void send_flood(struct side *side)
{
    struct buffer *buffer = buffer_new(side, this_case->variant, 1);
    channel_barrier(side);
    for (size_t i = 0; i < flood_count(); i++)
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, buffer->size, side->done));
    send_pattern(side, LAST_TAG, 0, 0);
    channel_send(side, counter_of(side, "offered_messages"));
    OK(await(side->done));
}

static void receive_flood_late(struct side *side)
{
    struct buffer *buffer = buffer_new(side, this_case->variant, BLANK);
    int64_t before = resident_bytes();
    channel_barrier(side);
    recv_pattern(side, LAST_TAG, 0, 0);
    EXPECT_BELOW(16 * MIB, resident_bytes() - before);
    const uint64_t offered = channel_recv(side);
    for (size_t i = 0; i < flood_count(); i++) {
        expect_few_round_trips(side, i, flood_count(), offered);
        fill_part(buffer, 0, SMALL, BLANK);
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, buffer->size, NULL, NULL));
        EXPECT(part_has_pattern(buffer, 0, SMALL, 1, 0));
    }
}

const struct test_case resource_cases[] = {
    {"waiting_costs_no_cpu", "A process that waits two seconds, in mcax_recv or elsewhere, uses under 2% of a core.",
     measure_idle_cpu, measure_idle_cpu, ONCE_PER_BTL},
    {"more_processes_than_cores", "Sixteen processes keep going, however few the cores, and sleep little.",
     ping_many_peers, echo_pings, ONCE_PER_BTL},
    {"kill_leaves_no_file", "Nothing is left in /dev/shm or /tmp after kill -9.", look_for_leftover_files,
     list_own_files, BARE},
    {"close_gives_everything_back", "mcax_close releases every descriptor, mapping and thread.", open_use_and_close,
     open_use_and_close, BARE},
    {"lost_peer_gives_everything_back", "A peer that closes or dies leaves no descriptor or mapping behind.",
     serve_clients_in_turn, act_as_client},
    {"connect_runs_out_of_descriptors", "A connect without descriptors gives MCAX_NO_RESOURCE, and leaks nothing.",
     connect_with_few_descriptors, await_connection, ONCE_PER_BTL | UNCONNECTED},
    {"alloc_runs_out_of_memory", "An allocation that is too large gives MCAX_NO_RESOURCE, and a later one still works.",
     allocate_too_much, .flags = ONCE_PER_BTL},
    {"lost_peer_frees_its_operations", "Sends count towards max_operations, until their peer is lost.",
     fill_limit_then_kill_peer, own_region, ONCE_PER_BTL, .settings = {"max_operations=16"}},
    {"fast_sender_of_small_messages_is_bounded",
     "A sender of small messages that is far ahead does not fill the receiver's memory.",
     receive_flood_late,
     send_flood,
     ONCE_PER_BTL,
     4000,
     {"eager_budget=1m"}},
    {"fast_sender_of_large_messages_is_bounded",
     "A sender of multi-packet messages that is far ahead does not fill the receiver's memory.",
     receive_flood_late,
     send_flood,
     0,
     60000,
     {"eager_budget=1m"}},
    {0},
};
