/*
 * The Unix sockets for control links on one machine. They are in the abstract namespace, or files in link_socket_dir.
 * Whoever may enter that folder may connect. All are non-blocking, and no forked child inherits one.
 */
#ifndef LINK_SOCKET_H
#define LINK_SOCKET_H

#include "link/address.h"
#include "link/fork.h"

mcax_status_t socket_listen(const struct address *address, struct private_fd *socket);
void socket_stop_listening(const struct address *address, struct private_fd *socket);

/*
 * Connects to the context at `address`, and stores the pid of its process. If that context listens in a folder, this
 * tries `own_dir` first, because two containers may mount the same folder at different paths.
 *
 * Returns 0 or an errno: EAGAIN while the listener's backlog is full, and EPERM if an abstract socket belongs to
 * another user.
 */
int socket_dial(const struct address *address, const char *own_dir, struct private_fd *socket, int *pid);
/* After EPERM or EACCES from socket_dial: what stands in the way, and the cure. */
struct socket_denial {
    char text[MAX_SOCKET_DIR + 320];
};
struct socket_denial socket_explain_denial(const struct address *address, const char *own_dir);

/* Returns 0 or an errno. EPERM: another user connected to an abstract socket, and that connection has been closed. */
int socket_accept(const struct address *address, int listener, struct private_fd *socket, int *pid);

#endif
