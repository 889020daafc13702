/* The example btl with one fault, which MCAX_TEST_FAULT names, for `mcax verify` to find. */
#define mcax_btl_tcp_component sound_component
#include "../../contrib/btl-tcp/tcp.c" /* NOLINT(bugprone-suspicious-include): it wraps the static functions */
#undef mcax_btl_tcp_component

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

enum { EVERY = 50, LATE_WRITES = 300, LATE_BYTES = 8 };

static bool is_fault(const char *name)
{
    const char *fault = getenv("MCAX_TEST_FAULT");
    return fault && strcmp(fault, name) == 0;
}

static mcax_status_t faulty_send(void *opaque, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                 size_t size)
{
    static unsigned packets;
    struct endpoint *endpoint = opaque;
    if (size == 0 || endpoint->state != OPEN || ++packets % EVERY != 0)
        return tcp_send(endpoint, lane, header, data, size);
    if (is_fault("drop"))
        return MCAX_OK;
    if (is_fault("corrupt")) {
        char changed[MAX_DATA];
        memcpy(changed, data, size);
        changed[size / 2] ^= 1;
        return tcp_send(endpoint, lane, header, changed, size);
    }
    return tcp_send(endpoint, lane, header, data, size);
}

/* Of two whole packets that arrive together, the second is delivered first. */
static bool faulty_progress(void *module)
{
    struct epoll_event event;
    if (!is_fault("reorder") || epoll_wait(((struct module *)module)->epoll_fd, &event, 1, 0) != 1)
        return tcp_progress(module);
    struct endpoint *endpoint = event.data.ptr;
    struct buffer *in = &endpoint->in;
    if (endpoint->state != OPEN || event.events != EPOLLIN || !fill(endpoint))
        return tcp_progress(module);
    struct frame first = {0}, second = {0};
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

/* Once the first packets have passed, its descriptor never turns readable. */
static mcax_status_t faulty_arm(void *module, mcax_btl_wake_t wake, int *fd)
{
    static int silent = -1;
    if (!is_fault("sleep"))
        return tcp_arm(module, wake, fd);
    silent = silent < 0 ? eventfd(0, EFD_CLOEXEC) : silent;
    *fd = silent;
    return ((struct module *)module)->counters[COUNT_PACKETS] < 3 ? MCAX_BUSY : MCAX_OK;
}

/* ---- Writing after the disconnect ---- */

static struct target {
    int pid;
    void *address;
} latest;

static mcax_status_t faulty_expose(void *endpoint, const mcax_btl_memory_t *memory, void *ticket, size_t *ticket_size,
                                   void **exposure)
{
    (void)endpoint, (void)exposure;
    *ticket_size = sizeof latest;
    memcpy(ticket, &(struct target){getpid(), memory->base}, sizeof latest);
    return is_fault("late") && !memory->is_message && memory->size >= LATE_BYTES ? MCAX_OK : MCAX_UNSUPPORTED;
}

static mcax_status_t faulty_attach(void *endpoint, const void *ticket, size_t ticket_size, size_t size,
                                   mcax_btl_attachment_t *attachment)
{
    (void)endpoint, (void)ticket_size, (void)size;
    memcpy(&latest, ticket, sizeof latest);
    attachment->method = "direct";
    return MCAX_OK;
}

static void *write_late(void *unused)
{
    const struct target target = latest;
    for (int i = 0; i < LATE_WRITES && usleep(1000) == 0; i++)
        process_vm_writev(target.pid, &(struct iovec){"too late", LATE_BYTES}, 1,
                          &(struct iovec){target.address, LATE_BYTES}, 1, 0);
    return unused;
}

static void faulty_disconnect(void *endpoint)
{
    pthread_t thread;
    if (latest.pid != 0 && pthread_create(&thread, NULL, write_late, NULL) == 0)
        pthread_detach(thread);
    tcp_disconnect(endpoint);
}

static const mcax_btl_ops_t faulty_ops = {.size = sizeof faulty_ops,
                                          .connect = tcp_connect,
                                          .disconnect = faulty_disconnect,
                                          .send = faulty_send,
                                          .progress = faulty_progress,
                                          .arm = faulty_arm,
                                          .expose = faulty_expose,
                                          .attach = faulty_attach};

MCAX_EXPORT const mcax_component_t mcax_btl_faulty_component = {
    MCAX_BTL_COMPONENT("faulty"), .ops = &faulty_ops, .params = params,   .config_size = sizeof(struct config),
    .counters = counters,         .open = tcp_open,   .close = tcp_close,
};
