/* Descriptors and mappings that a forked child must not keep, or its dead parent would look alive. */
#ifndef LINK_FORK_H
#define LINK_FORK_H

#include <mcax/btl.h>

/* Stays at one address while it is open. */
struct private_fd {
    int fd; /* -1 when closed */
    struct private_fd *prev, *next;
};

/* Keeps other threads from forking until private_fd_adopt, so that no child sees the descriptor made in between. */
void private_fd_prepare(void);
/* Takes the result of the call that made the descriptor. Returns whether that succeeded, and keeps errno. */
bool private_fd_adopt(struct private_fd *file, int fd);
/* Does nothing if it is closed. */
void private_fd_close(struct private_fd *file);

/* mcax_map_shared keeps addresses and offsets congruent modulo this. */
enum { HUGE_PAGE_SIZE = 2 << 20 };

#endif
