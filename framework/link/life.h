/*
 * Life tokens, which prove that a peer on this machine can no longer access our memory. A closed socket does not prove
 * that, since the peer may still be copying.
 *
 * Each side of a connection maps a small memfd, its token, for writing, and sends the descriptor to the other side. The
 * kernel refuses to seal that file against writes until the mapping is gone, which means that the peer has released its
 * token, exited or called exec. Unlike a pid or a pidfd, this works across PID namespaces, detects exec, and cannot be
 * mistaken for a later process.
 */
#ifndef LINK_LIFE_H
#define LINK_LIFE_H

#include <mcax/component.h>

struct life {
    void *ours; /* the mapping of our token; NULL once released */
    int theirs; /* the descriptor of the peer's token; -1 until it arrives */
};

/* Creates our token, releasing any earlier one. The caller sends *fd to the peer and then closes it. */
mcax_status_t life_token_create(struct life *life, int *fd);
/* Unmaps our token, which promises the peer that this process will not access its memory again. */
void life_release(struct life *life);
/* Whether the peer still has its token mapped, and so may still access our memory. Any thread may call this. */
bool life_token_is_held(const struct life *life);
/* Whether every thread of the process has exited and closed its files. False if that cannot be determined. */
bool process_has_exited(int pid);
/* Closes the peer's token, which from now on counts as ended. */
void life_ignore_theirs(struct life *life);
/* Releases our token and closes the peer's. */
void life_close(struct life *life);

#endif
