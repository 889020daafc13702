/* Life tokens; life.h explains how they work. */
#include "link/life.h"

#include "link/fork.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { TOKEN_SIZE = 1 }; /* the mapping is never accessed, so the file can stay empty */

mcax_status_t life_token_create(struct life *life, int *fd)
{
    life_release(life);
    *fd = MCAX_NEW_FD(memfd_create("mcax-life", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (*fd < 0)
        return mcax_fail_errno("cannot create the shared memory for a connection's life token");
    life->ours = mcax_map_shared(*fd, 0, TOKEN_SIZE);
    if (life->ours)
        return MCAX_OK;

    mcax_status_t status = mcax_fail(MCAX_NO_RESOURCE, "for a connection's life token, mcax %s", mcax_last_error());
    close(*fd);
    return status;
}

void life_release(struct life *life)
{
    if (life->ours)
        munmap(life->ours, TOKEN_SIZE);
    life->ours = NULL;
}

bool life_token_is_held(const struct life *life)
{
    return life->theirs >= 0 && fcntl(life->theirs, F_ADD_SEALS, F_SEAL_WRITE) < 0 && errno == EBUSY;
}

bool process_has_exited(int pid)
{
    if (pid == 0)
        return false;
    struct pollfd process = {MCAX_NEW_FD((int)syscall(SYS_pidfd_open, pid, 0)), POLLIN, 0};
    if (process.fd < 0)
        return kill(pid, 0) < 0 && errno == ESRCH;
    bool has_exited = poll(&process, 1, 0) > 0;
    close(process.fd);
    return has_exited;
}

void life_ignore_theirs(struct life *life)
{
    if (life->theirs >= 0)
        close(life->theirs);
    life->theirs = -1;
}

void life_close(struct life *life)
{
    life_release(life);
    life_ignore_theirs(life);
}
