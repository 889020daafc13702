/*
 * Proof that a local peer can no longer touch our memory, which a hang-up is not.
 *
 * Each side of a connection maps a small file for writing and hands it to the other. The kernel refuses to seal that
 * file against writes until the mapping is gone: the peer has let go, exited or called exec. Unlike a pid or a pidfd,
 * this works across PID namespaces, sees exec, and cannot be mistaken for a later process.
 */
#ifndef LINK_LIFE_H
#define LINK_LIFE_H

#include <mcax/component.h>

struct life {
    void *ours; /* NULL once released */
    int theirs; /* -1 until it arrives */
};

/* Replaces our token. The caller sends *fd and closes it. */
mcax_status_t life_offer(struct life *life, int *fd);
/* Promises that this process will not touch the peer's memory again. */
void life_release(struct life *life);
/* Any thread may ask. */
bool life_goes_on(const struct life *life);
/* Whether every thread of a process has ended and closed its files. False where that cannot be told. */
bool life_has_exited(int pid);
void life_close(struct life *life);

#endif
