/* The probe's peer processes. A peer is a forked child that runs the functions that its parent sends over a socket. */
#include "probe.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* A function pointer can be sent as it is, because a forked child has its parent's address layout. */
struct request {
    rpc_fn *function;
    struct rpc_args args;
};

struct peer peer_fork(void)
{
    int ends[2];
    MUST_BE_TRUE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid_t pid = fork();
    MUST_BE_TRUE(pid >= 0);
    close(ends[pid ? 1 : 0]);
    if (pid)
        return (struct peer){pid, ends[0]};

    struct request request;
    while (recv(ends[1], &request, sizeof request, 0) == sizeof request) {
        request.function(&request.args);
        send(ends[1], &request.args, sizeof request.args, MSG_NOSIGNAL);
    }
    _exit(EXIT_SUCCESS);
}

void peer_call_async(struct peer peer, rpc_fn *function, struct rpc_args args)
{
    struct request request = {function, args};
    MUST_BE_TRUE(send(peer.socket, &request, sizeof request, MSG_NOSIGNAL) == sizeof request);
}

struct rpc_args peer_wait(struct peer peer)
{
    struct rpc_args args;
    if (recv(peer.socket, &args, sizeof args, 0) == sizeof args)
        return args;
    int status = 0;
    waitpid(peer.pid, &status, 0);
    if (WIFSIGNALED(status))
        give_up("the peer ended: %s", strsignal(WTERMSIG(status)));
    _exit(EXIT_FAILURE); /* the peer has printed its own "gave_up" answer */
}

struct rpc_args peer_call(struct peer peer, rpc_fn *function, struct rpc_args args)
{
    peer_call_async(peer, function, args);
    return peer_wait(peer);
}

void peer_kill(struct peer peer)
{
    MUST_BE_TRUE(kill(peer.pid, SIGKILL) == 0);
    MUST_BE_TRUE(waitpid(peer.pid, NULL, 0) == peer.pid);
}

void rpc_start_gpu(struct rpc_args *args)
{
    (void)args;
    gpu_start();
}

void rpc_export(struct rpc_args *args)
{
    args->pointer = new_device_memory(args->size, args->value);
    MUST(cu.IpcGetMemHandle(&args->handle, args->pointer));
}

void rpc_free(struct rpc_args *args)
{
    args->result = cu.MemFree(args->pointer);
}

void rpc_read(struct rpc_args *args)
{
    args->value = byte_at(args->pointer);
}

struct peer start_with_peer(void)
{
    struct peer peer = peer_fork();
    peer_call_async(peer, rpc_start_gpu, (struct rpc_args){0});
    gpu_start();
    peer_wait(peer);
    return peer;
}

struct rpc_args peer_export(struct peer peer, size_t size, int byte)
{
    return peer_call(peer, rpc_export, (struct rpc_args){.size = size, .value = byte});
}
