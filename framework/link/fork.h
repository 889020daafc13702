/*
 * Descriptors that a forked child does not inherit. Peers detect a process's death when its sockets close, so a child
 * that kept them would make a dead parent look alive. Any thread may call these.
 */
#ifndef LINK_FORK_H
#define LINK_FORK_H

#include <mcax/btl.h>

/* A descriptor that is closed in every forked child. It is in a global list while open, so it must not be moved. */
struct private_fd {
    int fd; /* -1 when closed */
    struct private_fd *prev, *next;
};

/*
 * Call this just before creating the descriptor. It blocks fork in other threads until private_fd_adopt, so that no
 * child can inherit the descriptor before it is in the list. It also holds a guard of mcax_guard_stdio until then.
 */
void private_fd_prepare(void);
/* `fd` is the result of the call that created the descriptor. Returns whether it is valid, and preserves errno. */
bool private_fd_adopt(struct private_fd *file, int fd);
/* Hands an open descriptor over to `to`, and leaves `from` closed. */
void private_fd_move(struct private_fd *to, struct private_fd *from);
/* Does nothing if the descriptor is already closed. Preserves errno. */
void private_fd_close(struct private_fd *file);

/*
 * Takes the place of private_fd_adopt for a descriptor that is passed around as a number. It accepts -1, and returns
 * the number as mcax_unguard_stdio does. Close the descriptor with mcax_btl_close_private, or unmark it first.
 */
int private_fd_mark(int fd);
void private_fd_unmark(int fd);

#endif
