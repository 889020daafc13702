/* Tests of the ucx btl in a process that is short of address space or threads, and of UCX's descriptors. */
#include "cluster.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { NOBODY = 65534, DESCRIPTORS = 256 };

static void set_soft_limit(int resource, rlim_t value)
{
    struct rlimit limit;
    EXPECT(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    EXPECT(setrlimit(resource, &limit) == 0);
}

static void expect_error_with(const char *text)
{
    set_failure_note("the error is: %s", mcax_last_error());
    EXPECT(strstr(mcax_last_error(), text));
}

/* ---- Threads ---- */

/* The limit on threads does not apply to root. */
static void connect_without_a_thread(struct side *side)
{
    set_soft_limit(RLIMIT_NPROC, 1);
    EXPECT(geteuid() != 0 || setresuid(NOBODY, NOBODY, 0) == 0);
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    expect_error_with("ulimit -u");
    set_soft_limit(RLIMIT_NPROC, RLIM_INFINITY);
    EXPECT(getuid() != NOBODY || setresuid(0, 0, 0) == 0);
    connect_sides(side);
    exchange_messages(side, LARGE);
}

static void connect_and_exchange(struct side *side)
{
    connect_sides(side);
    exchange_messages(side, LARGE);
}

/* ---- Descriptors ---- */

/* Each side's UCX dials the other's, which accepts the connection in its own thread. */
static void check_new_descriptors(struct side *side)
{
    bool was_open[DESCRIPTORS];
    for (int fd = 0; fd < DESCRIPTORS; fd++)
        was_open[fd] = fcntl(fd, F_GETFD) >= 0;
    channel_barrier(side);
    connect_sides(side);
    exchange_messages(side, SMALL);

    int count = 0;
    for (int fd = 0; fd < DESCRIPTORS; fd++) {
        int flags = was_open[fd] ? -1 : fcntl(fd, F_GETFD);
        set_failure_note("descriptor %d", fd);
        EXPECT(flags < 0 || (flags & FD_CLOEXEC));
        count += flags >= 0;
    }
    EXPECT(count >= 10);
    channel_barrier(side);
}

/* ---- Address space. A sanitizer's allocator aborts when a mapping is refused, so its builds leave these out ---- */

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
/* Enough for UCX, and for the stack and the malloc arena of the helper thread that starts it. */
enum { AMPLE_MIB = 360 };

static void leave_address_space(size_t mebibytes)
{
    set_soft_limit(RLIMIT_AS, (rlim_t)process_status("VmSize") * KIB + mebibytes * MIB);
}

/* Each peer has a different amount to spare, from too little for a thread's stack to plenty. */
static void serve_limited_peers(struct side *side)
{
    static const unsigned spares[] = {2, 10, 26, 48, 144, 190, 260, AMPLE_MIB};
    open_context(side, NULL);
    struct buffer *buffer = buffer_new(side, MIB, TARGET_SEED);
    size_t count = is_full_run() ? AMPLE_MIB / 2 : COUNT_OF(spares);
    for (unsigned i = 0; i < count; i++) {
        struct side peer = start_peer(side, is_full_run() ? 2 + 2 * i : spares[i]);
        publish_region(&peer, buffer->data, MIB, READ_WRITE);
        dismiss_peer(&peer);
    }
}

static void attach_with_little_space(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    open_context(side, NULL);
    struct buffer *buffer = buffer_new(side, MIB, BLANK);
    channel_recv_text(side, key);
    set_failure_note("%u MiB to spare", side->number);
    leave_address_space(side->number);
    mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_NO_RESOURCE, mcax_attach(side->mcax, key, &remote, NULL));
    EXPECT(status == MCAX_OK ? side->number > 32 : side->number < AMPLE_MIB);
    if (status != MCAX_OK) {
        expect_error_with("ulimit -v");
        set_soft_limit(RLIMIT_AS, RLIM_INFINITY);
        OK(mcax_attach(side->mcax, key, &remote, NULL));
    }
    OK(mcax_get(remote, 0, buffer->data, MIB, NULL));
    EXPECT(has_pattern(buffer, TARGET_SEED));
    OK(mcax_put(remote, 0, buffer->data, MIB, NULL));
}

static void serve_until_full(struct side *side)
{
    open_context(side, "btl=smcuda,ucx");
    *side = start_peer(side, 0);
    connect_expecting(side, "smcuda");
    leave_address_space(20);
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_EQUAL(0, counter_of(side, "btl_ucx_workers_made"));
    exchange_messages(side, SMALL);
}

static void connect_until_refused(struct side *side)
{
    open_context(side, "btl=smcuda,ucx");
    connect_expecting(side, "smcuda");
    channel_barrier(side);
    mcax_t *others[16];
    size_t count = 0;
    do {
        EXPECT(count < COUNT_OF(others));
        OK(mcax_open((const char *[]){"btl=smcuda,ucx", NULL}, &others[count]));
    } while (mcax_connect(others[count++], side->address, &(mcax_peer_t){0}, NULL) == MCAX_OK);
    expect_error_with("ucx, there: UCX needs");
    while (count > 0)
        OK(mcax_close(others[--count], patience_ms()));
    channel_barrier(side);
    exchange_messages(side, SMALL);
}

static mcax_remote_t *shared_remote;

static void put_and_get(struct side *side)
{
    struct buffer *buffer = buffer_new(side, MIB, TARGET_SEED);
    for (int i = 0; i < 4; i++) {
        OK(mcax_put(shared_remote, 0, buffer->data, MIB, NULL));
        OK(mcax_get(shared_remote, 0, buffer->data, MIB, NULL));
    }
    EXPECT(has_pattern(buffer, TARGET_SEED));
}

static void transfer_from_threads_with_little_space(struct side *side)
{
    char key[MAX_TEXT];
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &shared_remote, NULL));
    put_and_get(side);
    leave_address_space(40);
    in_threads(side, 2, put_and_get);
    EXPECT_EQUAL(3, counter_of(side, "btl_ucx_workers_made")); /* two are for packets */
}

/* UCX's first receive buffers are made so large that they do not fit, although the btl's own checks pass. */
static void connect_without_room_for_buffers(struct side *side)
{
    setenv("UCX_TCP_RX_BUFS_GROW", "320", 1);
    setenv("UCX_TCP_RX_MAX_CHUNK_SIZE", "1G", 1);
    leave_address_space(AMPLE_MIB);
    EXPECT_ERROR(side, MCAX_NO_RESOURCE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    expect_error_with("out of memory for its buffers");
    set_soft_limit(RLIMIT_AS, RLIM_INFINITY);
    connect_and_exchange(side);
}
#endif

const struct test_case resource_limit_cases[] = {
    {"ucx_declines_without_a_thread",
     "A process that can create no thread gets MCAX_NO_RESOURCE, and connects once the limit is lifted.",
     connect_without_a_thread, connect_and_exchange, UNCONNECTED},
    {"ucx_descriptors_close_on_exec", "A program that the application starts inherits none of UCX's descriptors.",
     check_new_descriptors, check_new_descriptors, UNCONNECTED},
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    {"ucx_declines_without_address_space",
     "However little address space is left, a first peer either works or gives MCAX_NO_RESOURCE and the limit's name.",
     serve_limited_peers, attach_with_little_space, BARE},
    {"full_server_refuses_next_peer",
     "When smcuda has no address space for another peer, ucx declines it too, and the server goes on.",
     serve_until_full, connect_until_refused, BARE},
    {"threads_share_a_worker_without_address_space",
     "With too little address space for another worker's buffers, threads share a worker and their transfers finish.",
     transfer_from_threads_with_little_space, own_region, .settings = {"btl_ucx_rma=native"}},
    {"lasting_shortage_of_buffers_is_reported",
     "If UCX cannot allocate its buffers, the connection fails with that cause instead of waiting.",
     connect_without_room_for_buffers, connect_and_exchange, UNCONNECTED},
#endif
    {0},
};
