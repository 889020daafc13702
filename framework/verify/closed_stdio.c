/* Implements closed_stdio.h. */
#include "closed_stdio.h"

#include "harness.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

/* Only a process's first thread changes it, before the case starts any other. */
static enum { UNTOUCHED, CLOSED, KEPT_OPEN } state;

/* glibc lets a program assign to stdout and stderr. */
static FILE *moved(FILE *stream)
{
    FILE *copy = fdopen(fcntl(fileno(stream), F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "a");
    EXPECT(copy && setvbuf(copy, NULL, _IONBF, 0) == 0);
    return copy;
}

void close_stdio(void)
{
    if (state == UNTOUCHED) {
        stdout = moved(stdout);
        stderr = moved(stderr);
    }
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        close(fd);
    state = CLOSED;
}

void close_stdio_if_asked(const char *when)
{
    const char *asked = getenv(STDIO_VARIABLE);
    if (state == UNTOUCHED && asked && strcmp(asked, when) == 0)
        close_stdio();
}

void keep_stdio_open(void)
{
    if (state == CLOSED) {
        EXPECT(dup2(fileno(stdout), STDOUT_FILENO) >= 0 && dup2(fileno(stderr), STDERR_FILENO) >= 0);
        EXPECT(open("/dev/null", O_RDONLY) >= 0);
    }
    state = KEPT_OPEN;
}

void pass_on_stdio(posix_spawn_file_actions_t *files)
{
    if (state != CLOSED)
        return;
    posix_spawn_file_actions_addopen(files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(files, fileno(stdout), STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(files, fileno(stderr), STDERR_FILENO);
}

/* Returns the lowest that is usable, or -1. The placeholders of mcax_guard_stdio are not. */
static int first_usable(void)
{
    struct pollfd streams[] = {{.fd = STDIN_FILENO}, {.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}};
    poll(streams, COUNT_OF(streams), 0);
    for (size_t i = 0; i < COUNT_OF(streams); i++)
        if (!(streams[i].revents & POLLNVAL))
            return streams[i].fd;
    return -1;
}

bool is_stdio_unusable(void)
{
    return first_usable() < 0;
}

void expect_stdio_still_closed(void)
{
    const int fd = state == CLOSED ? first_usable() : -1;
    if (fd < 0)
        return;
    char link[32], target[256] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    fail_at(PLACE_AT(__LINE__), "descriptor %d was closed, and has become %s", fd,
            readlink(link, target, sizeof target - 1) > 0 ? target : "a file for a moment");
}
