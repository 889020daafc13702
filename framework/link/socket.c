/* Names, creates and connects Unix sockets, and checks the user at the other end. */
#include "link/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { SOCKET_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC };

struct socket_name {
    struct sockaddr_un address;
    socklen_t length;
};

/* With an empty `dir`, the name begins with a NUL byte, which puts it in the abstract namespace. */
static struct socket_name socket_name_in(const char *dir, uint64_t context)
{
    struct socket_name name = {.address.sun_family = AF_UNIX};
    int length = snprintf(name.address.sun_path, sizeof name.address.sun_path, "%.*s%cmcax-%016" PRIx64, MAX_SOCKET_DIR,
                          dir, *dir ? '/' : '\0', context);
    name.length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + (size_t)length);
    return name;
}

static bool create_unix_socket(struct private_fd *file)
{
    private_fd_prepare();
    return private_fd_adopt(file, socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0));
}

/*
 * Gets the other end's pid and checks its user. Returns 0 or an errno. A socket in a folder is protected by that
 * folder's permissions. An abstract socket has none, so both ends must belong to the same user, or one of them to root.
 */
static int check_credentials(const char *dir, int fd, int *pid)
{
    struct ucred peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
        return errno;
    *pid = peer.pid;
    uid_t user = geteuid();
    return *dir || peer.uid == user || peer.uid == 0 || user == 0 ? 0 : EPERM;
}

/*
 * bind gives the file a mode by the umask, which usually shuts other users out of a folder that was made for sharing.
 * Those users may be able to put something else in the socket's place, so the mode is changed through a descriptor that
 * has been checked. A failure is left for socket_explain_denial, since the socket still serves this user.
 */
static void admit_all_users(const char *path)
{
    struct stat status;
    char checked[32];
    const int fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return;
    snprintf(checked, sizeof checked, "/proc/thread-self/fd/%d", fd);
    if (fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) && status.st_uid == geteuid() && status.st_nlink == 1)
        (void)chmod(checked, 0666);
    close(fd);
}

mcax_status_t socket_listen(const struct address *address, struct private_fd *socket)
{
    struct socket_name name = socket_name_in(address->socket_dir, address->context);
    if (!create_unix_socket(socket))
        return mcax_fail_errno("cannot create a Unix socket");
    if (bind(socket->fd, (struct sockaddr *)&name.address, name.length) == 0 && listen(socket->fd, SOMAXCONN) == 0) {
        if (*address->socket_dir)
            admit_all_users(name.address.sun_path);
        return MCAX_OK;
    }

    mcax_status_t status = *address->socket_dir
                               ? mcax_fail_errno("link_socket_dir must name a folder that can hold a socket, but "
                                                 "%s cannot",
                                                 address->socket_dir)
                               : mcax_fail_errno("cannot listen on an abstract Unix socket (link_socket_dir names a "
                                                 "folder to use instead)");
    socket_stop_listening(address, socket);
    return status;
}

void socket_stop_listening(const struct address *address, struct private_fd *socket)
{
    struct socket_name name = socket_name_in(address->socket_dir, address->context);
    if (*address->socket_dir)
        unlink(name.address.sun_path);
    private_fd_close(socket);
}

static int dial_in(const char *dir, uint64_t context, struct private_fd *socket, int *pid)
{
    struct socket_name name = socket_name_in(dir, context);
    if (!create_unix_socket(socket))
        return errno;
    int error = connect(socket->fd, (struct sockaddr *)&name.address, name.length) < 0 ? errno : 0;
    if (error == 0)
        error = check_credentials(dir, socket->fd, pid);
    if (error != 0)
        private_fd_close(socket);
    return error;
}

int socket_dial(const struct address *address, const char *own_dir, struct private_fd *socket, int *pid)
{
    int error = ENOENT;
    if (*address->socket_dir && *own_dir)
        error = dial_in(own_dir, address->context, socket, pid);
    return error == ENOENT ? dial_in(address->socket_dir, address->context, socket, pid) : error;
}

struct socket_denial socket_explain_denial(const struct address *address, const char *own_dir)
{
    struct socket_denial denial = {"the peer is on this machine, but belongs to another user; set link_socket_dir on "
                                   "both sides to a folder that both may use"};
    if (!*address->socket_dir)
        return denial;

    struct stat status;
    const bool is_in_own_dir =
        *own_dir && (stat(socket_name_in(own_dir, address->context).address.sun_path, &status) == 0 || errno != ENOENT);
    const char *dir = is_in_own_dir ? own_dir : address->socket_dir;
    char detail[80] = "";
    const bool is_visible = stat(socket_name_in(dir, address->context).address.sun_path, &status) == 0;
    if (is_visible || stat(dir, &status) == 0)
        snprintf(detail, sizeof detail, ", which has mode %04o, owner %u and group %u", status.st_mode & ALLPERMS,
                 status.st_uid, status.st_gid);
    snprintf(denial.text, sizeof denial.text,
             is_visible ? "user %u may enter the peer's link_socket_dir, %.*s, but has no permission to use the socket "
                          "there%s; the "
                          "socket must be writable, and no security module may forbid it"
                        : "user %u has no permission to enter the peer's link_socket_dir, %.*s%s; give both users "
                          "search permission on that folder and on those above it",
             geteuid(), MAX_SOCKET_DIR, dir, detail);
    return denial;
}

int socket_accept(const struct address *address, int listener, struct private_fd *socket, int *pid)
{
    private_fd_prepare();
    if (!private_fd_adopt(socket, accept4(listener, NULL, NULL, SOCKET_FLAGS)))
        return errno;
    int error = check_credentials(address->socket_dir, socket->fd, pid);
    if (error != 0)
        private_fd_close(socket);
    return error;
}
