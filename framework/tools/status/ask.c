/* Finds this user's contexts, and asks them all before it waits for any, so that silent ones share one deadline. */
#include "status.h"

#include "../../core/report/status_protocol.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 10, PAUSE_SECONDS = 2, LISTENING_FLAG = 0x10000 };

/* The name of the socket on a line of /proc/net/unix, if that is a context's listening socket; or NULL. */
static const char *listener_on_line(char *line)
{
    enum { FLAGS_FIELD = 3, PATH_FIELD = 7 };
    char *fields[PATH_FIELD + 1], *rest = NULL;
    for (size_t i = 0; i <= PATH_FIELD; i++) {
        fields[i] = strtok_r(i == 0 ? line : NULL, " \n", &rest);
        if (!fields[i])
            return NULL;
    }
    static const char prefix[] = "@" STATUS_SOCKET_PREFIX;
    const bool is_listening = strtoul(fields[FLAGS_FIELD], NULL, 16) & LISTENING_FLAG;
    return is_listening && strncmp(fields[PATH_FIELD], prefix, sizeof prefix - 1) == 0 ? fields[PATH_FIELD] + 1 : NULL;
}

static void set_program(struct answer *answer, const char *name)
{
    snprintf(answer->program, sizeof answer->program, "%.*s", (int)strcspn(name, "\n"), name);
    for (char *at = answer->program; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
}

/*
 * A socket keeps the user that it was made by, so one that has dropped its privileges since is found only in /proc. A
 * stopped process will not answer, and waiting for it would only delay the others' lines.
 */
static void look_at_process(struct answer *answer, uid_t *user)
{
    char path[32], line[256];
    snprintf(path, sizeof path, "/proc/%d/status", answer->pid);
    FILE *status = fopen(path, "re");
    if (!status)
        return;
    while (fgets(line, sizeof line, status)) {
        if (strncmp(line, "Name:\t", strlen("Name:\t")) == 0)
            set_program(answer, line + strlen("Name:\t"));
        if (strncmp(line, "State:\tT", strlen("State:\tT")) == 0) /* not "t", which under strace passes at once */
            answer->is_stopped = true;
        if (strncmp(line, "Uid:\t", strlen("Uid:\t")) == 0) /* the real one, and then the effective one */
            *user = (uid_t)strtoul(strchrnul(line + strlen("Uid:\t"), '\t'), NULL, 10);
    }
    fclose(status);
    if (answer->is_stopped)
        answer->silence = "is stopped, and cannot answer";
}

/* Returns false unless the context is still there, and is this user's. */
static bool dial(const char *name, struct answer *answer)
{
    const int fd = answer->fd;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const size_t length = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, name, length);
    struct ucred owner;
    const bool is_connected =
        connect(fd, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0;
    if (!is_connected && errno == EAGAIN)
        tool_say("a context is left out, since it takes no more callers; its process has been stopped for long");
    if (!is_connected || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner}) < 0)
        return false;
    answer->pid = owner.pid;
    uid_t user = owner.uid;
    look_at_process(answer, &user);
    /* Any user can hand a socket to a child and then execute a set-user-ID program, so the socket's user counts too. */
    return user == geteuid() && (owner.uid == user || owner.uid == 0);
}

static int ask_one(const char *name, pid_t wanted, const char *request, struct answers *answers)
{
    struct answer *list = reallocarray(answers->list, answers->count + 1, sizeof *list);
    if (!list)
        return tool_fail("out of memory");
    answers->list = list;
    struct answer fresh = {.fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
    if (fresh.fd < 0)
        return tool_fail("cannot create a socket for context number %zu: %m; raise `ulimit -n`, or name a PID",
                         answers->count + 1);
    if (dial(name, &fresh) && (wanted == 0 || fresh.pid == wanted) &&
        send(fresh.fd, request, strlen(request), MSG_NOSIGNAL) >= 0)
        list[answers->count++] = fresh;
    else
        close(fresh.fd);
    return TOOL_OK;
}

/*
 * Copies what comes until the context hangs up. Returns false at the deadline. A silent context may have used that up,
 * while this one waited for room in its socket. So an answer that has begun goes on as long as it does not pause.
 */
static bool receive_until_hang_up(int fd, FILE *into, double deadline)
{
    for (char bytes[1 << 16];;) {
        const double left = deadline - tool_now();
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, left > 0 ? (int)(left * 1000) : 0) == 0)
            return false;
        const ssize_t size = read(fd, bytes, sizeof bytes);
        if (size == 0 || (size < 0 && errno != EAGAIN))
            return true;
        fwrite(bytes, 1, size > 0 ? (size_t)size : 0, into);
        if (size > 0 && deadline < tool_now() + PAUSE_SECONDS)
            deadline = tool_now() + PAUSE_SECONDS;
    }
}

static int receive_answer(struct answer *answer, double deadline)
{
    if (answer->silence)
        return TOOL_OK;
    size_t size;
    FILE *into = open_memstream(&answer->text, &size);
    const bool is_in_time = into && receive_until_hang_up(answer->fd, into, deadline);
    if (!into || fclose(into) != 0)
        return tool_fail("out of memory");
    if (size > 0 && answer->text[size - 1] == '\0')
        return TOOL_OK;
    answer->silence = is_in_time ? "hung up without an answer; it is closing, or short of memory or threads"
                                 : "does not answer; it is frozen or in a debugger, or has no descriptor left";
    free(answer->text);
    answer->text = NULL;
    return TOOL_OK;
}

static int compare_pids(const void *one, const void *other)
{
    return ((const struct answer *)one)->pid - ((const struct answer *)other)->pid;
}

/* The whole table is read first, since each connection changes it, and the kernel would then skip or repeat lines. */
static char *read_socket_table(void)
{
    char *text = NULL;
    FILE *table = fopen("/proc/net/unix", "re");
    if (!table)
        return NULL;
    const bool is_read = getdelim(&text, &(size_t){0}, '\0', table) >= 0;
    fclose(table);
    if (is_read)
        return text;
    free(text);
    return NULL;
}

int ask_contexts(pid_t pid, const char *request, struct answers *answers)
{
    *answers = (struct answers){0};
    char *table = read_socket_table();
    if (!table)
        return tool_fail("cannot read /proc/net/unix, in which contexts are found: %m");
    int result = TOOL_OK;
    for (char *rest = table; rest && result == TOOL_OK;) {
        const char *name = listener_on_line(strsep(&rest, "\n"));
        result = name ? ask_one(name, pid, request, answers) : TOOL_OK;
    }
    free(table);

    if (answers->count > 1)
        qsort(answers->list, answers->count, sizeof *answers->list, compare_pids);
    const double deadline = tool_now() + PATIENCE_SECONDS;
    for (size_t i = 0; i < answers->count && result == TOOL_OK; i++)
        result = receive_answer(&answers->list[i], deadline);
    return result;
}

void free_answers(struct answers *answers)
{
    for (size_t i = 0; i < answers->count; i++) {
        close(answers->list[i].fd);
        free(answers->list[i].text);
    }
    free(answers->list);
}
