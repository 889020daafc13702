/*
 * The example btl (contrib/btl-sockets) with a deliberate bug, to show that `mcax verify` detects it. MCAX_TEST_FAULT
 * selects the bug: drop, corrupt, reorder, sleep, urgent, room, mute, loan or late. Without that variable, the btl is
 * correct.
 */
#define mcax_btl_sockets_component correct_component
/* NOLINTNEXTLINE(bugprone-suspicious-include): it wraps the static functions */
#include "../../contrib/btl-sockets/sockets.c"
#undef mcax_btl_sockets_component

#include <sys/eventfd.h>
#include <sys/uio.h>

enum { FAULT_INTERVAL = 50, LATE_BYTES = 8 };

static bool is_fault(const char *name)
{
    const char *fault = getenv("MCAX_TEST_FAULT");
    return fault && strcmp(fault, name) == 0;
}

/* The endpoint that connected last. "room" needs no other, since its tests have one peer. */
static struct endpoint *latest;

/* "mute": the wire-up never begins. "loan": large packets go to faulty_lend. */
static mcax_status_t faulty_connect(void *module, mcax_btl_peer_t *peer, const mcax_btl_peer_info_t *info,
                                    mcax_btl_connection_t *connection)
{
    const mcax_status_t status = sockets_connect(module, peer, info, connection);
    if (status != MCAX_BUSY)
        return status;
    latest = connection->endpoint;
    connection->lend_threshold = is_fault("loan") ? MAX_DATA / 2 : SIZE_MAX;
    if (is_fault("mute"))
        ((struct module *)module)->uninvited = NULL;
    return status;
}

static void faulty_disconnect(void *endpoint)
{
    if (latest == endpoint)
        latest = NULL;
    sockets_disconnect(endpoint);
}

/* "loan": sends the packet, and never calls mcax_btl_return. */
static mcax_status_t faulty_lend(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                 size_t size, void *loan)
{
    (void)loan;
    return sockets_send(endpoint, lane, header, data, size);
}

/* "room": pending output is sent by the next poll, but does not make the descriptor readable. */
static bool has_unwatched_output(void)
{
    return is_fault("room") && latest && latest->state == OPEN && latest->out.end > 0;
}

/* "drop" and "corrupt": loses, or flips a bit in, one of every FAULT_INTERVAL packets that carry data. */
static mcax_status_t faulty_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                 size_t size)
{
    static unsigned packets;
    struct endpoint *endpoint = opaque;
    if (size == 0 || endpoint->state != OPEN || ++packets % FAULT_INTERVAL != 0)
        return sockets_send(endpoint, lane, header, data, size);
    if (is_fault("drop"))
        return MCAX_OK;
    if (is_fault("corrupt")) {
        char changed[MAX_DATA];
        memcpy(changed, data, size);
        changed[size / 2] ^= 1;
        return sockets_send(endpoint, lane, header, changed, size);
    }
    return sockets_send(endpoint, lane, header, data, size);
}

/* "reorder": when two whole packets arrive together, delivers the second one first. */
static bool faulty_progress(void *module)
{
    struct epoll_event event;
    if (has_unwatched_output())
        flush_output(latest, true);
    if (!is_fault("reorder") || epoll_wait(((struct module *)module)->epoll_fd, &event, 1, 0) != 1)
        return sockets_progress(module);
    struct endpoint *endpoint = event.data.ptr;
    struct buffer *in = &endpoint->in;
    if (endpoint->state != OPEN || event.events != EPOLLIN || !read_socket(endpoint))
        return sockets_progress(module);
    struct packet_prefix first = {0}, second = {0};
    memcpy(&first, in->bytes, sizeof first);
    size_t middle = sizeof first + first.size;
    if (in->end >= sizeof first && in->end >= middle + sizeof second)
        memcpy(&second, in->bytes + middle, sizeof second);
    if (second.size > 0 && in->end >= middle + sizeof second + second.size) {
        mcax_btl_deliver(endpoint->peer, &second.header, in->bytes + middle + sizeof second, second.size);
        mcax_btl_deliver(endpoint->peer, &first.header, in->bytes + sizeof first, first.size);
        in->start = middle + sizeof second + second.size;
    }
    deliver_whole_packets(endpoint);
    return true;
}

/* "urgent": returns a descriptor that passes the module's events on only if it is armed for all packets. */
static mcax_status_t arm_only_for_all(const struct module *module, mcax_btl_wake_t wake, int *fd)
{
    static int outer = -1;
    const int operation = outer < 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
    *fd = outer = outer < 0 ? epoll_create1(EPOLL_CLOEXEC) : outer;
    epoll_ctl(outer, operation, module->epoll_fd,
              &(struct epoll_event){.events = wake == MCAX_WAKE_FOR_ALL ? EPOLLIN : 0});
    return MCAX_OK;
}

/*
 * "sleep": returns a descriptor that never becomes readable. It reports MCAX_BUSY for the first packets, so that the
 * processes can still connect.
 */
static mcax_status_t faulty_arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    static int never_readable = -1;
    if (has_unwatched_output())
        epoll_update(latest, EPOLL_CTL_MOD, latest->fd, EPOLLIN);
    if (is_fault("urgent"))
        return arm_only_for_all(module, wake, fd);
    if (!is_fault("sleep"))
        return sockets_arm(module, wake, fd);
    never_readable = never_readable < 0 ? eventfd(0, EFD_CLOEXEC) : never_readable;
    *fd = never_readable;
    return ((struct module *)module)->counters[COUNT_PACKETS] < 3 ? MCAX_BUSY : MCAX_OK;
}

/* ---- "late": the initiator writes to the target's region after the disconnect ---- */

/* The packed rkey, which tells the initiator where to write. */
static struct target {
    int pid;
    void *address;
} last_attached;

static mcax_status_t faulty_register_and_pack(void *endpoint, const mcax_btl_memory_t *memory, void *rkey,
                                              size_t *rkey_size, void **exposure)
{
    (void)endpoint, (void)exposure;
    *rkey_size = sizeof last_attached;
    memcpy(rkey, &(struct target){getpid(), memory->base}, sizeof last_attached);
    return is_fault("late") && !memory->is_message && memory->size >= LATE_BYTES ? MCAX_OK : MCAX_UNSUPPORTED;
}

static mcax_status_t faulty_unpack(void *endpoint, const void *rkey, size_t rkey_size, size_t size,
                                   mcax_btl_attachment_t *attachment)
{
    (void)endpoint, (void)rkey_size, (void)size;
    memcpy(&last_attached, rkey, sizeof last_attached);
    attachment->method = "direct";
    return MCAX_OK;
}

/* The initiator closes only once the target has reused the region, so no timing decides whether this is seen. */
static void faulty_close(void *module)
{
    if (last_attached.pid != 0)
        process_vm_writev(last_attached.pid, &(struct iovec){"too late", LATE_BYTES}, 1,
                          &(struct iovec){last_attached.address, LATE_BYTES}, 1, 0);
    sockets_close(module);
}

static const mcax_btl_ops_t faulty_ops = {.size = sizeof faulty_ops,
                                          .connect = faulty_connect,
                                          .disconnect = faulty_disconnect,
                                          .send = faulty_send,
                                          .progress = faulty_progress,
                                          .arm = faulty_arm,
                                          .lend = faulty_lend,
                                          .expose = faulty_register_and_pack,
                                          .attach = faulty_unpack};

MCAX_EXPORT const mcax_component_t mcax_btl_faulty_component = {
    MCAX_BTL_COMPONENT("faulty"), .ops = &faulty_ops,   .params = params,      .config_size = sizeof(struct config),
    .counters = counters,         .open = sockets_open, .close = faulty_close,
};
