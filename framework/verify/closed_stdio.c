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

/* In any thread, glibc's malloc may read the first two for a moment. The last is a placeholder that has come since. */
static bool is_harmless(const char *path)
{
    return strcmp(path, "/proc/sys/vm/overcommit_memory") == 0 || strcmp(path, "/sys/devices/system/cpu/online") == 0 ||
           strcmp(path, "/") == 0;
}

/* poll gives POLLNVAL for a closed descriptor, and for a placeholder of mcax_guard_stdio. */
void expect_stdio_still_closed(void)
{
    for (int fd = STDIN_FILENO; state == CLOSED && fd <= STDERR_FILENO; fd++) {
        struct pollfd stream = {.fd = fd};
        char link[32], path[256] = "";
        if (poll(&stream, 1, 0) > 0 && (stream.revents & POLLNVAL))
            continue;
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (readlink(link, path, sizeof path - 1) > 0 && !is_harmless(path))
            fail_at(PLACE_AT(__LINE__), "descriptor %d was closed, and has become %s", fd, path);
    }
}
