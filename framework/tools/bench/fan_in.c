/*
 * The last case of the group "crowded": many helpers send small messages to the leader as fast as they can, first
 * through mcax and then through a Unix socket each. No process is pinned. The senders stop at a set time, and the
 * receiver's time runs until it has taken their last message, so a backlog gains nothing.
 */
#include "../tool.h"
#include "bench.h"

#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { QUICK_SENDERS = 4, FULL_SENDERS = 64, QUICK_MS = 30, FULL_MS = 1500 };
/* The senders start together after this delay, so that the first do not keep the leader from instructing the rest. */
enum { START_DELAY_MS = 20 };
enum { MESSAGES_PER_CLOCK_READ = 16 };

/* From the leader to a sender. The times are those of tool_now. */
struct order {
    double from, until;
    uint32_t sender, is_by_socket;
};

struct message {
    uint32_t sequence;
    uint16_t sender;
    uint16_t mark; /* one of the two below, which have no zero byte so that a lost byte shows */
};
enum { MARK_MORE = 0x4d4d, MARK_LAST = 0x4c4c };

struct receiver {
    mcax_t *mcax;
    struct helper senders[FULL_SENDERS];
    size_t sender_count;
    double duration;

    /* The state of one run. */
    uint32_t next_sequence[FULL_SENDERS];
    size_t unfinished_senders;
    uint64_t messages;
};

/* ---- A sender ---- */

static void send_until_deadline(mcax_t *mcax, mcax_peer_t receiver, int socket, struct order order)
{
    struct message message = {.sender = (uint16_t)order.sender, .mark = MARK_MORE};
    bench_sleep_until(order.from);
    for (; message.mark == MARK_MORE; message.sequence++) {
        if (message.sequence % MESSAGES_PER_CLOCK_READ == 0 && tool_now() >= order.until)
            message.mark = MARK_LAST;
        if (order.is_by_socket)
            socket_write(socket, &message, sizeof message);
        else
            bench_check(mcax_send(mcax, receiver, TAG_DATA, &message, sizeof message, NULL));
    }
}

void fan_in_send(int socket, const char *const *settings)
{
    mcax_t *mcax;
    mcax_peer_t receiver;
    size_t length;

    socket_read(socket, &length, sizeof length);
    char *address = bench_calloc(length + 1, 1);
    socket_read(socket, address, length);
    bench_check(mcax_open(settings, &mcax));
    bench_check(mcax_connect(mcax, address, &receiver, NULL));
    bench_check(mcax_send(mcax, receiver, TAG_CONTROL, "", 0, NULL));
    free(address);

    for (struct order order; socket_read_or_end(socket, &order, sizeof order);)
        send_until_deadline(mcax, receiver, socket, order);
    tool_close(mcax, TOOL_OK);
}

/* ---- The receiver's resident memory ---- */

/* Returns a field of /proc/self/status that counts KiB, in bytes. */
static size_t status_bytes(const char *field)
{
    size_t bytes = 0;
    FILE *file = fopen("/proc/self/status", "re");
    if (!file)
        bench_abort("cannot read /proc/self/status: %m");
    for (char line[256]; fgets(line, sizeof line, file);)
        if (strncmp(line, field, strlen(field)) == 0)
            bytes = strtoul(line + strlen(field), NULL, 10) << 10;
    fclose(file);
    return bytes;
}

/* Makes the kernel forget the peak so far. Returns false if it refuses, as some sandboxes do. */
static bool reset_resident_peak(void)
{
    int fd = open("/proc/self/clear_refs", O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool is_reset = write(fd, "5", 1) == 1;
    close(fd);
    return is_reset;
}

/* ---- The receiver ---- */

/* Returns the time at which the senders begin. */
static double start_run(struct receiver *receiver, bool is_by_socket)
{
    double from = tool_now() + START_DELAY_MS * 1e-3;
    memset(receiver->next_sequence, 0, sizeof receiver->next_sequence);
    receiver->unfinished_senders = receiver->sender_count;
    receiver->messages = 0;
    for (uint32_t i = 0; i < receiver->sender_count; i++)
        socket_write(receiver->senders[i].socket, &(struct order){from, from + receiver->duration, i, is_by_socket},
                     sizeof(struct order));
    return from;
}

static void count_message(struct receiver *receiver, struct message message)
{
    if ((message.mark != MARK_MORE && message.mark != MARK_LAST) || message.sender >= receiver->sender_count ||
        message.sequence != receiver->next_sequence[message.sender]++)
        bench_abort("wrong data in crowded, in a message from one of %zu senders", receiver->sender_count);
    receiver->unfinished_senders -= message.mark == MARK_LAST;
    receiver->messages++;
}

/* This and the next return the seconds for one message. */
static double receive_by_mcax(struct receiver *receiver)
{
    double began = start_run(receiver, false);
    while (receiver->unfinished_senders > 0) {
        struct message message = {0};
        bench_check(mcax_recv(receiver->mcax, MCAX_ANY_PEER, TAG_DATA, &message, sizeof message, NULL, NULL));
        count_message(receiver, message);
    }
    return (tool_now() - began) / (double)receiver->messages;
}

static double receive_by_sockets(struct receiver *receiver)
{
    struct epoll_event events[FULL_SENDERS];
    int epoll = epoll_create1(EPOLL_CLOEXEC);
    for (size_t i = 0; i < receiver->sender_count; i++) {
        int socket = receiver->senders[i].socket;
        if (epoll < 0 || epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &(struct epoll_event){EPOLLIN, {.fd = socket}}) < 0)
            bench_abort("cannot watch the senders' sockets: %m");
    }

    double began = start_run(receiver, true);
    while (receiver->unfinished_senders > 0) {
        int ready = epoll_wait(epoll, events, FULL_SENDERS, -1);
        if (ready < 0 && errno != EINTR)
            bench_abort("cannot wait for the senders' sockets: %m");
        for (int i = 0; i < ready; i++) {
            struct message message;
            socket_read(events[i].data.fd, &message, sizeof message);
            count_message(receiver, message);
        }
    }
    double seconds = tool_now() - began;
    close(epoll);
    return seconds / (double)receiver->messages;
}

/* Returns the peer id of the last sender. */
static mcax_peer_t start_senders(const struct bench *bench, struct receiver *receiver)
{
    const char *address = mcax_address(receiver->mcax);
    size_t length = strlen(address);
    mcax_message_t hello = {0};

    for (size_t i = 0; i < receiver->sender_count; i++) {
        receiver->senders[i] = helper_start(bench, HELPER_SEND, pair_all_cores(bench));
        socket_write(receiver->senders[i].socket, &length, sizeof length);
        socket_write(receiver->senders[i].socket, address, length);
    }
    for (size_t i = 0; i < receiver->sender_count; i++)
        bench_check(mcax_recv(receiver->mcax, MCAX_ANY_PEER, TAG_CONTROL, &(char){0}, 0, &hello, NULL));
    return hello.from;
}

void measure_fan_in(const struct bench *bench)
{
    struct receiver receiver = {.sender_count = bench->is_quick ? QUICK_SENDERS : FULL_SENDERS,
                                .duration = (bench->is_quick ? QUICK_MS : FULL_MS) * 1e-3};
    struct bench_case row = {.variant = "fan_in", .size = sizeof(struct message), .count = receiver.sender_count};

    /* With a new context and a trimmed heap, memory that earlier cases have left resident cannot hide any growth. */
    bench_check(mcax_open(bench->settings, &receiver.mcax));
    mcax_peer_t sender = start_senders(bench, &receiver);
    malloc_trim(0);
    const char *peak_field = reset_resident_peak() ? "VmHWM:" : "VmRSS:";
    size_t before = status_bytes("VmRSS:");

    double by_mcax = receive_by_mcax(&receiver);
    size_t peak = status_bytes(peak_field);
    row.resident_growth = peak > before ? peak - before : 0;
    double by_sockets = receive_by_sockets(&receiver);

    const char *transport = mcax_peer_transport(receiver.mcax, sender);
    if (!transport)
        bench_abort("lost the connection to a helper process");
    report_beside_socket(bench, row, transport, by_mcax, by_sockets);
    helpers_stop(receiver.senders, receiver.sender_count);
    bench_check(mcax_close(receiver.mcax, MCAX_FOREVER));
}
