/* Setting the victim up, and delivering inputs to it. */
#include "victim.h"

#include "core/peer/control.h"
#include "core/peer/state.h"
#include "core/rma/grant.h"
#include "core/rma/remote.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static void must(mcax_status_t status)
{
    if (status != MCAX_OK)
        abort();
}

/* A btl that connects, and then loses every packet. */
static mcax_status_t lossy_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                   mcax_btl_connection_t *connection)
{
    (void)module, (void)info;
    *connection =
        (mcax_btl_connection_t){.endpoint = peer, .max_send_size = MCAX_BTL_MIN_SEND_SIZE, .eager_limit = 2000};
    return MCAX_OK;
}

static void lossy_disconnect(void *endpoint)
{
    (void)endpoint;
}

static mcax_status_t lossy_send(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                size_t size)
{
    (void)endpoint, (void)lane, (void)header, (void)data, (void)size;
    return MCAX_OK;
}

static bool lossy_progress(void *module)
{
    (void)module;
    return false;
}

static mcax_status_t lossy_arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    static int silent = -1;
    (void)module, (void)wake;
    *fd = silent = silent < 0 ? epoll_create1(0) : silent;
    return MCAX_OK;
}

static void lossy_take_socket(void *endpoint, unsigned index, int fd)
{
    (void)endpoint, (void)index, (void)fd;
}

/* The fuzzers are linked with --wrap=tcp_dial, so that a victim never dials the addresses that an input makes up. */
static bool is_offline;
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__typeof__(tcp_dial) __real_tcp_dial, __wrap_tcp_dial;
int __wrap_tcp_dial(const struct host *host, uint16_t port, bool is_multipath, struct private_fd *socket)
{
    return is_offline ? ENETUNREACH : __real_tcp_dial(host, port, is_multipath, socket);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static mcax_t *open_with_lossy_btl(void)
{
    static const mcax_btl_ops_t ops = {.size = sizeof ops,
                                       lossy_connect,
                                       lossy_disconnect,
                                       lossy_send,
                                       lossy_progress,
                                       lossy_arm,
                                       .take_socket = lossy_take_socket};
    static const mcax_component_t lossy = {MCAX_BTL_COMPONENT("lossy"), .priority = 100, .ops = &ops};
    mcax_t *mcax;
    must(mcax_add_component(&lossy));
    must(mcax_open((const char *[]){"btl=lossy,tcp", "link_interfaces=lo", "verbose=-1", NULL}, &mcax));
    return mcax;
}

/* ---- Opening and closing ---- */

static void *new_block(struct victim *victim, size_t size)
{
    return victim->blocks[victim->block_count++] = calloc(1, size);
}

static mcax_region_t *new_region(struct victim *victim, mcax_t *mcax, enum victim_region kind)
{
    const size_t count = kind == FLAT ? 1 : 2;
    mcax_range_t ranges[2];
    mcax_region_t *region;
    for (size_t i = 0; i < count; i++)
        ranges[i] = (mcax_range_t){new_block(victim, VICTIM_SIZE / count), VICTIM_SIZE / count};
    must(mcax_register_ranges(mcax, ranges, count, MCAX_READ | MCAX_WRITE, &region));
    return region;
}

/* Closes the other context without a word to the victim, and returns its end of the link. */
static int take_over_link(mcax_t *other, mcax_peer_t victim)
{
    struct thread *thread = progress_enter(other);
    struct peer *peer = peer_find_any(other, victim);
    int link = dup(peer->link->socket.fd);
    control_drop_link(peer);
    peer_on_link_down(peer);
    progress_leave(other, thread, MCAX_OK);
    must(mcax_close(other, 10000));
    return link;
}

/* The id of the operation that was started last. Of a batch, that is its only run. */
static uint32_t newest_op(const mcax_completion_t *done, mcax_status_t started)
{
    must(started);
    struct thread *thread = progress_enter(done->mcax);
    uint32_t id = done->ops->done_prev->id;
    progress_leave(done->mcax, thread, MCAX_OK);
    return id;
}

static void start_work(struct victim *victim, mcax_remote_t *const *remotes, mcax_remote_t *const *late_remotes)
{
    mcax_t *mcax = victim->mcax;
    mcax_completion_t *done, *aborted;
    char *source = new_block(victim, VICTIM_SIZE);
    const mcax_span_t spans[] = {{0, 0, 100}, {VICTIM_SIZE - 100, 200, 100}};
    const mcax_span_t repeated = {VICTIM_SIZE / 2 - 30, VICTIM_SIZE / 2 - 50, 40};
    const mcax_stride_t stride = {3, VICTIM_SIZE / 4 - 5, 100};
    mcax_batch_t batch = {new_region(victim, mcax, RANGES), remotes[RANGES], &repeated, 1, &stride, 1};
    must(mcax_completion_create(mcax, &done));
    must(mcax_completion_create(mcax, &aborted));

    uint32_t *ops = victim->ops;
    ops[RECV] =
        newest_op(done, mcax_recv(mcax, victim->peer, 0, new_block(victim, VICTIM_SIZE), VICTIM_SIZE, NULL, done));
    must(mcax_probe_later(mcax, victim->peer, 1, NULL, done));
    ops[SEND] = newest_op(done, mcax_send(mcax, victim->peer, 0, source, VICTIM_SIZE, done));
    ops[GET] = newest_op(done, mcax_getv(remotes[FLAT], new_block(victim, VICTIM_SIZE), spans, 2, done));
    ops[ATOMIC] = newest_op(done, mcax_atomic(remotes[FLAT], 0, 8, MCAX_ADD, 1, new_block(victim, 8), done));
    ops[READ_RUN] = newest_op(done, mcax_read(&batch, 1, done));
    ops[WRITE_RUN] = newest_op(done, mcax_write(&batch, 1, done));
    ops[SIGNAL] = newest_op(done, mcax_put_signal(remotes[RANGES], 8, source, 2000, 0, MCAX_ADD, 1, done));
    for (enum victim_region kind = FLAT; kind < REGION_KINDS; kind++) {
        batch.remote = late_remotes[kind];
        must(mcax_read(&batch, 1, done));
        must(mcax_put_signal(batch.remote, 8, source, 2000, 0, MCAX_ADD, 1, done));
    }

    /* The buffer is freed, so a byte that still lands in it is reported. */
    char *given_back = malloc(100);
    ops[ABORTED_GET] = newest_op(aborted, mcax_get(remotes[FLAT], 0, given_back, 100, aborted));
    must(mcax_abort(aborted));
    if (mcax_wait(aborted, 0) != MCAX_CANCELLED)
        abort();
    free(given_back);
}

void victim_open(struct victim *victim)
{
    is_offline = true;
    *victim = (struct victim){.mcax = open_with_lossy_btl()};
    mcax_t *other = open_with_lossy_btl();
    mcax_remote_t *remotes[REGION_KINDS], *late_remotes[REGION_KINDS], *attached_by_other;
    for (enum victim_region kind = FLAT; kind < REGION_KINDS; kind++) {
        const mcax_region_t *ours = new_region(victim, victim->mcax, kind), *theirs = new_region(victim, other, kind);
        must(mcax_attach(other, mcax_region_key(ours), &attached_by_other, NULL));
        must(mcax_attach(victim->mcax, mcax_region_key(theirs), &remotes[kind], NULL));
        must(mcax_attach_later(victim->mcax, mcax_region_key(theirs), &late_remotes[kind]));
        victim->regions[kind] = ours->id;
        victim->grants[kind] = attached_by_other->grant;
        victim->remotes[kind] = remotes[kind]->id;
        victim->late_remotes[kind] = late_remotes[kind]->id;
    }
    victim->peer = mcax_remote_owner(remotes[FLAT]);
    victim->link = take_over_link(other, mcax_remote_owner(attached_by_other));
    start_work(victim, remotes, late_remotes);
}

/* A CLOSE would make the victim wait for the packets that the btl dropped, so the peer only hangs up. */
void victim_close(struct victim *victim)
{
    close(victim->link);
    must(mcax_close(victim->mcax, 10000));
    for (size_t i = 0; i < victim->block_count; i++)
        free(victim->blocks[i]);
}

/* ---- Delivering ---- */

bool victim_take_packets(const struct victim *victim, const uint8_t *data, size_t size)
{
    struct thread *thread = progress_enter(victim->mcax);
    struct peer *peer = peer_find_any(victim->mcax, victim->peer);
    for (mcax_btl_header_t header; size > sizeof header && peer_can_receive(peer); progress_run_deferred(peer->mcax)) {
        size_t length = smaller(*data, size - 1 - sizeof header);
        char *exact = memcpy(malloc(length + 1), data + sizeof header, length + 1);
        memcpy(&header, data + 1, sizeof header);
        mcax_btl_deliver(&peer->handle, &header, exact + 1, length);
        free(exact);
        data += 1 + sizeof header + length;
        size -= 1 + sizeof header + length;
    }
    const bool is_connected = peer->state == PEER_READY;
    progress_leave(victim->mcax, thread, MCAX_OK);
    return is_connected;
}

static void send_with_file(int link, const uint8_t *data, size_t size, unsigned traits)
{
    int file = memfd_create("dormancy", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (ftruncate(file, traits & FILE_IS_SHORT ? 1 : 1 << 20) != 0 ||
        fcntl(file, F_ADD_SEALS, traits & FILE_IS_UNSEALED ? 0 : F_SEAL_SHRINK) != 0)
        abort();
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof file)];
    } control = {{CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &file, sizeof file);
    sendmsg(link, &(struct msghdr){NULL, 0, &(struct iovec){(void *)data, size}, 1, &control, sizeof control, 0},
            MSG_NOSIGNAL);
    close(file);
}

/* The lock is taken first, so that this thread receives the frames, and not the progress thread. */
bool victim_take_frames(const struct victim *victim, const uint8_t *data, size_t size)
{
    struct thread *thread = progress_enter(victim->mcax);
    struct peer *peer = peer_find_any(victim->mcax, victim->peer);
    peer->link->is_accepted = size == 0 || data[0] != FRAME_SOCKET_OFFER;
    if (size >= 2 && data[0] == FRAME_DORMANCY && (data[1] & FILE_IS_SENT))
        send_with_file(victim->link, data, size, data[1]);
    else
        send(victim->link, data, size, MSG_NOSIGNAL);
    control_receive(peer);
    const bool is_connected = peer->state == PEER_READY;
    progress_leave(victim->mcax, thread, MCAX_OK);
    return is_connected;
}
