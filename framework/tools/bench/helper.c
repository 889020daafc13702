/*
 * Starts and ends helpers, the further processes that the group "crowded" needs. A helper is this program run again
 * with `--helper`, because a forked child could not use every transport. Its standard input is a Unix socket to the
 * leader, on which it first reads its role.
 */
#include "../tool.h"
#include "bench.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

void socket_write(int socket, const void *data, size_t size)
{
    for (size_t at = 0; at < size;) {
        ssize_t part = send(socket, (const char *)data + at, size - at, MSG_NOSIGNAL);
        if (part < 0 && errno != EINTR)
            bench_abort("cannot write to a helper's socket: %m");
        at += part > 0 ? (size_t)part : 0;
    }
}

bool socket_read_or_end(int socket, void *data, size_t size)
{
    for (size_t at = 0; at < size;) {
        ssize_t part = read(socket, (char *)data + at, size - at);
        if (part == 0 || (part < 0 && errno != EINTR))
            return false;
        at += part > 0 ? (size_t)part : 0;
    }
    return true;
}

void socket_read(int socket, void *data, size_t size)
{
    if (!socket_read_or_end(socket, data, size))
        bench_abort("a helper process has died");
}

/* A receive from any peer would wait for a dead sender for ever, and a dead computing process would go unnoticed. */
static void fail_on_child_death(int signal_number)
{
    static const char message[] = "mcax bench: a helper process or the second process has died\n";
    (void)signal_number;
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(TOOL_FAILED);
}

struct helper helper_start(const struct bench *bench, enum helper_role role, cpu_set_t cores)
{
    int sockets[2];
    pid_t leader = getpid();
    char **arguments = pair_command_line(bench->settings, "--helper", 1, (char *[]){"bench"});

    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = fail_on_child_death, .sa_flags = SA_NOCLDSTOP}, NULL);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) < 0)
        bench_abort("cannot make a socket: %m");
    struct helper helper = {.pid = fork(), .socket = sockets[0], .role = role};
    if (helper.pid < 0)
        bench_abort("cannot start a helper process: %m");
    if (helper.pid == 0) {
        /* The leader has other threads, so the child makes only system calls. */
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == leader && dup2(sockets[1], STDIN_FILENO) >= 0 &&
            sched_setaffinity(0, sizeof cores, &cores) == 0)
            execv("/proc/self/exe", arguments);
        _exit(TOOL_FAILED);
    }
    close(sockets[1]);
    pair_free_command_line(arguments);

    socket_write(helper.socket, &role, sizeof role);
    socket_read(helper.socket, &(char){0}, 1);
    return helper;
}

void helpers_stop(const struct helper *helpers, size_t count)
{
    signal(SIGCHLD, SIG_DFL);
    for (size_t i = 0; i < count; i++) {
        if (helpers[i].role == HELPER_COMPUTE)
            kill(helpers[i].pid, SIGKILL);
        close(helpers[i].socket);
    }
    for (size_t i = 0; i < count; i++) {
        int status;
        if (waitpid(helpers[i].pid, &status, 0) < 0 || (helpers[i].role != HELPER_COMPUTE && status != 0))
            bench_abort("a helper process has failed");
    }
}

int helper_main(const char *const *settings)
{
    enum helper_role role;
    if (!socket_read_or_end(STDIN_FILENO, &role, sizeof role))
        return TOOL_FAILED;
    socket_write(STDIN_FILENO, "", 1);

    if (role == HELPER_ECHO)
        crowded_echo(STDIN_FILENO);
    else if (role == HELPER_SEND)
        fan_in_send(STDIN_FILENO, settings);
    for (volatile uint64_t sum = 0; role == HELPER_COMPUTE;)
        sum = sum + 1;
    return TOOL_OK;
}
