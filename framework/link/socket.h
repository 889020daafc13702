/* The Unix sockets under links: abstract ones, or files in a folder. None blocks, and no child inherits one. */
#ifndef LINK_SOCKET_H
#define LINK_SOCKET_H

#include "link/address.h"
#include "link/fork.h"

mcax_status_t socket_listen(const struct address *address, struct private_fd *socket);
void socket_stop_listening(const struct address *address, struct private_fd *socket);

/*
 * Also tries `own_dir`, where another container may have mounted the same folder. Returns 0 or an errno: EAGAIN
 * while the listener is crowded, and EPERM if it belongs to a stranger.
 */
int socket_dial(const struct address *address, const char *own_dir, struct private_fd *socket, int *pid);
/* Returns 0 or an errno; EPERM for a stranger, who has been turned away. */
int socket_accept(const struct address *address, int listener, struct private_fd *socket, int *pid);

#endif
