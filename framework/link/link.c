/* Sends and receives the control link's frames, and passes descriptors with SCM_RIGHTS. */
#include "link/link.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <utlist.h>

_Static_assert(sizeof(struct frame_header) == 4, "the frame header must be the same in every wire version");

/* A queued frame, of which `sent` bytes have been written. Its descriptor is sent with its first byte. */
struct queued_frame {
    struct queued_frame *prev, *next;
    int fd;
    size_t size, sent;
    char bytes[];
};

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

static void close_if_open(int *fd)
{
    mcax_btl_close_private(*fd);
    *fd = -1;
}

static ssize_t send_bytes(int socket, const char *bytes, size_t size, int fd)
{
    union control control = {.space = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, size}, .msg_iovlen = 1};
    if (fd >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof fd);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* Returns whether the frame is finished: sent completely, or dropped because the socket has failed. */
static bool write_queued_frame(struct link *link, struct queued_frame *output, int fd)
{
    ssize_t sent = send_bytes(link->socket.fd, output->bytes + output->sent, output->size - output->sent, fd);
    /* Too many descriptors are in flight. Send the frame without this one; the receiver reports that it is missing. */
    if (sent < 0 && errno == ETOOMANYREFS)
        sent = send_bytes(link->socket.fd, output->bytes, output->size, -1);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM))
        return false;
    if (sent < 0) {
        link->error = link->error ? link->error : errno;
        return true;
    }
    close_if_open(&output->fd);
    output->sent += (size_t)sent;
    return output->sent == output->size;
}

static void dequeue_frame(struct link *link)
{
    struct queued_frame *output = link->output;
    DL_DELETE(link->output, output);
    close_if_open(&output->fd);
    free(output);
}

static void link_socket_ready(void *arg)
{
    struct link *link = arg;
    while (link->output && write_queued_frame(link, link->output, link->output->fd)) {
        dequeue_frame(link);
        if (!link->output)
            loop_change(link->loop, link->socket.fd, EPOLLIN);
    }
    link->on_event.ready(link->on_event.arg);
}

struct link *link_create(struct loop *loop)
{
    struct link *link = malloc(sizeof *link);
    if (link)
        *link = (struct link){.socket.fd = -1, .loop = loop, .max_frame_size = MAX_FRAME_SIZE, .fd = -1};
    return link;
}

mcax_status_t link_start(struct link *link, struct watch on_event)
{
    mcax_status_t status = loop_watch(link->loop, link->socket.fd, EPOLLIN, (struct watch){link_socket_ready, link});
    if (status == MCAX_OK)
        link->on_event = on_event;
    return status;
}

void link_destroy(struct link *link)
{
    if (!link)
        return;
    if (link->on_event.ready)
        loop_unwatch(link->loop, link->socket.fd);
    private_fd_close(&link->socket);
    while (link->output)
        dequeue_frame(link);
    close_if_open(&link->fd);
    free(link->body);
    free(link);
}

void link_give_up_socket(struct link *link, struct private_fd *socket)
{
    loop_unwatch(link->loop, link->socket.fd);
    link->on_event.ready = NULL;
    private_fd_move(socket, &link->socket);
    link_destroy(link);
}

mcax_status_t link_send(struct link *link, const struct frame *frame)
{
    const struct frame_header header = {frame->type, frame->argument, frame->size};
    struct queued_frame *output = malloc(sizeof *output + sizeof header + frame->size);
    if (!output)
        return mcax_fail_errno("cannot queue a control frame");
    *output = (struct queued_frame){.fd = -1, .size = sizeof header + frame->size};
    memcpy(output->bytes, &header, sizeof header);
    if (frame->size > 0)
        memcpy(output->bytes + sizeof header, frame->body, frame->size);

    mcax_status_t status = MCAX_OK;
    if (!link->output && write_queued_frame(link, output, frame->fd))
        goto free_output;
    if (frame->fd >= 0 && output->sent == 0) {
        output->fd = mcax_btl_dup_private(frame->fd);
        if (output->fd < 0) {
            status = mcax_fail_errno("cannot queue a descriptor for a peer");
            goto free_output;
        }
    }
    if (!link->output)
        loop_change(link->loop, link->socket.fd, EPOLLIN | EPOLLOUT);
    DL_APPEND(link->output, output);
    return MCAX_OK;

free_output:
    free(output);
    return status;
}

/* A frame has at most one descriptor, but the control buffer's padding can admit a second. Any extra is closed. */
static void keep_first_fd(struct link *link, const struct cmsghdr *control)
{
    for (size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= control->cmsg_len; i++) {
        int fd;
        memcpy(&fd, CMSG_DATA(control) + i * sizeof fd, sizeof fd);
        if (link->fd < 0)
            link->fd = fd;
        else
            close(fd);
    }
}

/* Never reads past the end of the current frame, so that a descriptor that arrives belongs to this frame. */
static mcax_status_t read_bytes(struct link *link, void *bytes, size_t size)
{
    union control control;
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    private_fd_prepare();
    const ssize_t got = recvmsg(link->socket.fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    const struct cmsghdr *first = got > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (first && first->cmsg_level == SOL_SOCKET && first->cmsg_type == SCM_RIGHTS)
        keep_first_fd(link, first);
    link->fd = private_fd_mark(link->fd);

    if (got < 0 && (errno == EAGAIN || errno == EINTR || errno == ENOMEM))
        return MCAX_BUSY;
    if (got < 0 && link->error == 0)
        link->error = errno;
    if (got <= 0)
        return MCAX_PEER_LOST;
    link->received += (size_t)got;
    return (size_t)got == size ? MCAX_OK : MCAX_BUSY;
}

mcax_status_t link_receive(struct link *link, struct frame *frame)
{
    const struct frame_header *header = &link->header;
    mcax_status_t status = MCAX_OK;
    if (link->received < sizeof *header)
        status = read_bytes(link, (char *)&link->header + link->received, sizeof *header - link->received);
    if (status == MCAX_OK && header->size > link->max_frame_size)
        return MCAX_PEER_LOST;
    if (status == MCAX_OK && header->size > 0) {
        if (!link->body)
            link->body = malloc(header->size);
        size_t filled = link->received - sizeof *header;
        status = link->body ? read_bytes(link, link->body + filled, header->size - filled) : MCAX_PEER_LOST;
    }
    if (status != MCAX_OK)
        return status;

    *frame = (struct frame){header->type, header->argument, header->size, link->body, link->fd};
    link->received = 0;
    link->body = NULL;
    link->fd = -1;
    return MCAX_OK;
}

int frame_take_fd(struct frame *frame)
{
    const int fd = frame->fd;
    private_fd_unmark(fd);
    frame->fd = -1;
    return fd;
}

void frame_release(struct frame *frame)
{
    close_if_open(&frame->fd);
    free((void *)frame->body);
}
