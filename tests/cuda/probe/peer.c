#include "probe.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* A peer is a fork, so a function's address means the same on both sides. */
struct request {
    errand_t *errand;
    struct note note;
};

struct peer peer_fork(void)
{
    int ends[2];
    MUST_HOLD(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid_t pid = fork();
    MUST_HOLD(pid >= 0);
    close(ends[pid ? 1 : 0]);
    if (pid)
        return (struct peer){pid, ends[0]};

    struct request request;
    while (recv(ends[1], &request, sizeof request, 0) == sizeof request) {
        request.errand(&request.note);
        send(ends[1], &request.note, sizeof request.note, MSG_NOSIGNAL);
    }
    _exit(EXIT_SUCCESS);
}

void peer_begin(struct peer peer, errand_t *errand, struct note note)
{
    struct request request = {errand, note};
    MUST_HOLD(send(peer.socket, &request, sizeof request, MSG_NOSIGNAL) == sizeof request);
}

struct note peer_end(struct peer peer)
{
    struct note note;
    if (recv(peer.socket, &note, sizeof note, 0) == sizeof note)
        return note;
    int status = 0;
    waitpid(peer.pid, &status, 0);
    if (WIFSIGNALED(status))
        give_up("the peer ended: %s", strsignal(WTERMSIG(status)));
    _exit(EXIT_FAILURE); /* the peer has said why */
}

struct note peer_run(struct peer peer, errand_t *errand, struct note note)
{
    peer_begin(peer, errand, note);
    return peer_end(peer);
}

void peer_kill(struct peer peer)
{
    MUST_HOLD(kill(peer.pid, SIGKILL) == 0);
    MUST_HOLD(waitpid(peer.pid, NULL, 0) == peer.pid);
}

void errand_start(struct note *note)
{
    (void)note;
    gpu_start();
}

void errand_export(struct note *note)
{
    note->pointer = new_device_memory(note->size, note->value);
    MUST(cu.IpcGetMemHandle(&note->handle, note->pointer));
}

void errand_free(struct note *note)
{
    note->result = cu.MemFree(note->pointer);
}

void errand_read(struct note *note)
{
    note->value = byte_at(note->pointer);
}

struct peer start_with_peer(void)
{
    struct peer peer = peer_fork();
    peer_begin(peer, errand_start, (struct note){0});
    gpu_start();
    peer_end(peer);
    return peer;
}

struct note peer_export(struct peer peer, size_t size, int byte)
{
    return peer_run(peer, errand_export, (struct note){.size = size, .value = byte});
}
