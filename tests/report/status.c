/* The command `mcax status`, against live processes, and the socket on which a context answers it. */
#include "verify/harness.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TAG = 5, NOBODY = 65534 };

/* What the latest run of the command wrote to both streams. */
static char output[1 << 16];

/* Returns the exit status. `format` gives the arguments, and may go on with a pipeline. */
static __attribute__((format(printf, 1, 2))) int run_status(const char *format, ...)
{
    char arguments[MAX_TEXT], command[2 * MAX_TEXT];
    va_list list;
    va_start(list, format);
    vsnprintf(arguments, sizeof arguments, format, list);
    va_end(list);
    snprintf(command, sizeof command, "exec 2>&1; \"$MCAX_TEST_BUILDDIR/framework/tools/mcax\" status %s", arguments);
    FILE *pipe = popen(command, "re"); /* NOLINT(cert-env33-c): the command is tested as a shell runs it */
    EXPECT(pipe);
    output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
    set_failure_note("after `mcax status %s` printed:\n%.1500s", arguments, output);
    return WEXITSTATUS(pclose(pipe));
}

static __attribute__((format(printf, 1, 2))) size_t count_printed(const char *format, ...)
{
    char part[MAX_TEXT];
    va_list list;
    va_start(list, format);
    vsnprintf(part, sizeof part, format, list);
    va_end(list);
    size_t count = 0;
    for (const char *at = output; (at = strstr(at, part)) != NULL; at++)
        count++;
    return count;
}

/* In a network namespace of the case's own, the command finds no other test's contexts. */
static void open_apart(struct side *side)
{
    if (is_lead(side) && unshare(CLONE_NEWNET) != 0)
        skip_case("it needs root, for a network namespace");
    open_and_connect(side, NULL);
}

/* ---- What it shows ---- */

static void read_for_ever(struct side *side)
{
    open_apart(side);
    mcax_remote_t *remote = attach_published(side);
    const struct buffer *buffer = buffer_new(side, LARGE, BLANK);
    OK(mcax_get(remote, 0, buffer->data, LARGE, NULL));
    channel_send(side, 0);
    while (mcax_get(remote, 0, buffer->data, LARGE, NULL) == MCAX_OK)
        continue;
}

static void name_stopped_reader(struct side *side)
{
    char reader[128], host[65] = "";
    open_apart(side);
    EXPECT(gethostname(host, sizeof host - 1) == 0);
    snprintf(reader, sizeof reader, "pid %d on %s", side->pid, host);
    const struct published_region published = publish_new_region(side, LARGE, MCAX_READ);
    channel_recv(side);
    EXPECT_EQUAL(0, run_status("%d", side->pid));
    EXPECT_EQUAL(1, count_printed("smcuda:mapped      get "));
    EXPECT(count_printed("B/s\n") > 0);
    EXPECT_EQUAL(0, count_printed("stopped"));
    EXPECT_EQUAL(0, run_status("--json %d", getpid()));
    EXPECT_EQUAL(
        1, count_printed("\"ip_address\":null,\"transport\":\"smcuda\",\"state\":\"connected\",\"stopped\":false"));
    stop_peer(side);
    EXPECT_EQUAL(0, run_status("%d", getpid()));
    EXPECT_EQUAL(1,
                 count_printed("  peer %llu, %s: connected but stopped, by", (unsigned long long)side->peer, reader));

    EXPECT_STATUS(MCAX_TIMEOUT, mcax_deregister(published.region, MOMENT_MS));
    EXPECT(strstr(mcax_last_error(), reader));
    EXPECT_EQUAL(0, run_status("%d | grep -A2 '^Unconfirmed revocations (1)'", getpid()));
    EXPECT_EQUAL(1, count_printed("%s\n", reader));
    EXPECT_EQUAL(0, run_status("--json %d", getpid()));
    EXPECT_EQUAL(1, count_printed("\"state\":\"revoking\""));
    EXPECT_EQUAL(1, count_printed("\"stopped\":true"));
    EXPECT_EQUAL(1, count_printed("\"host\":\"%s\",\"pid\":%d}]", host, side->pid));
    EXPECT(metric_of(side, "mcax_unconfirmed_revocation_seconds", "peer_pid=\"%d\"", side->pid) >= MOMENT_MS - 1);

    EXPECT_EQUAL(1, run_status("%s", ""));
    EXPECT_EQUAL(1, count_printed("process %d is stopped", side->pid));
    EXPECT_EQUAL(
        1, count_printed(" %d      -          -          -        -       -        -  report (stopped)\n", side->pid));
    EXPECT_EQUAL(1, count_printed(" %d      1 ", getpid()));
    resume_peer(side);
    OK(mcax_deregister(published.region, patience_ms()));
}

static void block_in_receive(struct side *side)
{
    mcax_t *second = NULL;
    open_apart(side);
    OK(mcax_open((const char *[]){"btl=smcuda", NULL}, &second));
    publish_new_region(side, SMALL, MCAX_READ);
    recv_pattern(side, TAG, SMALL, 0);
    OK(mcax_close(second, patience_ms()));
}

/* Any 16 letters of an address or key that stood in a report could be part of the secret. */
static void expect_no_part_of(const char *secret)
{
    for (const char *part = secret; strlen(part) >= 16; part++)
        EXPECT_EQUAL(0, count_printed("%.16s", part));
}

static void ask_blocked_process(struct side *side)
{
    char key[MAX_TEXT];
    open_apart(side);
    channel_recv_text(side, key);
    EXPECT_SOON(run_status("%d --json", side->pid) == 0 && count_printed("\"kind\":\"receive\"") == 1);
    EXPECT_EQUAL(2, count_printed("}\n"));
    expect_no_part_of(key);
    expect_no_part_of(side->address);

    EXPECT_EQUAL(0, run_status("' %d '", side->pid));
    EXPECT_EQUAL(1, count_printed("receive of 24 bytes, tag 5, with pid %d on ", getpid()));
    expect_no_part_of(key);

    EXPECT_EQUAL(0, run_status("--prometheus"));
    EXPECT_EQUAL(1, count_printed("# TYPE mcax_context_info gauge\nmcax_context_info{"));
    EXPECT_EQUAL(3, count_printed("\nmcax_context_info{"));
    EXPECT_EQUAL(1, count_printed("# TYPE mcax_counter "));
    EXPECT_EQUAL(3, count_printed("name=\"peers_lost\"} 0\n"));
    EXPECT_EQUAL(0, count_printed("\n\n"));
    expect_no_part_of(key);

    EXPECT_EQUAL(0, run_status("%s", ""));
    EXPECT_EQUAL(2, count_printed(" %d ", side->pid));
    EXPECT_EQUAL(4, count_printed("\n"));
    send_pattern(side, TAG, SMALL, 0);
}

static void watch_until_exit(struct side *side)
{
    open_apart(side);
    const int pid = side->pid;
    EXPECT_EQUAL(0,
                 run_status("--watch --json %d | { read -r a; read -r b; echo \"$a$b\"; kill -9 %d; cat; }", pid, pid));
    EXPECT(count_printed("\"pid\":%d,\"rank\"", pid) >= 2);
    kill_peer(side);
    EXPECT_EQUAL(1, run_status("%d", pid));
    EXPECT_EQUAL(1, count_printed("No such process"));
}

static void refuse_bad_usage(struct side *side)
{
    (void)side;
    const char *const usages[] = {"12x", "0", "-- -1", "1 2", "--json --prometheus", "99999999999"};
    for (size_t i = 0; i < COUNT_OF(usages); i++)
        EXPECT_EQUAL(2, run_status("%s", usages[i]));
}

/* Returns a socket with a context's kind of name, which does not listen yet. */
static int bind_false_status_socket(void)
{
    const struct sockaddr_un address = {AF_UNIX, "\0mcax-status-0"};
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    EXPECT(bind(fd, (const struct sockaddr *)&address, length) == 0);
    return fd;
}

/* The peer's report is several times what a socket holds. */
static void own_many_regions(struct side *side)
{
    static char bytes[10000];
    mcax_region_t *region;
    open_context(side, NULL);
    for (size_t i = 0; i < sizeof bytes; i++)
        OK(mcax_register(side->mcax, &bytes[i], 1, MCAX_READ, &region));
    channel_barrier(side);
    channel_barrier(side);
}

/* The command reads the answers by rising pid, so it waits for this process first. */
static void outlast_silent_context(struct side *lead)
{
    if (unshare(CLONE_NEWNET) != 0)
        skip_case("it needs root, for a network namespace");
    struct side side = start_peer(lead, 0);
    const int fd = bind_false_status_socket();
    EXPECT(listen(fd, 1) == 0);
    channel_barrier(&side);
    run_status("--json | cut -c1-200");
    EXPECT_EQUAL(1, count_printed("does not answer"));
    EXPECT_EQUAL(1, count_printed("\"pid\":%d,", side.pid));
    channel_barrier(&side);
    dismiss_peer(&side);
    close(fd);
}

/* ---- Who may ask ---- */

/* Connects to the only status socket in this network namespace. */
static int dial_status_socket(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    FILE *table = fopen("/proc/net/unix", "re");
    EXPECT(table);
    for (char line[512], *name; fgets(line, sizeof line, table);)
        if ((name = strstr(line, "@mcax-status-")) != NULL)
            memcpy(address.sun_path + 1, name + 1, strcspn(name + 1, "\n"));
    fclose(table);
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    EXPECT(connect(fd, (struct sockaddr *)&address, length) == 0);
    return fd;
}

static bool is_answered(int fd)
{
    send(fd, "json\n", strlen("json\n"), MSG_NOSIGNAL);
    const bool has_text = recv(fd, output, sizeof output, MSG_WAITALL) > 0;
    close(fd);
    return has_text;
}

static void open_alone(struct side *side)
{
    if (unshare(CLONE_NEWNET) != 0)
        skip_case("it needs root, for a network namespace and another user");
    open_context(side, NULL);
}

static void refuse_other_users(struct side *side)
{
    open_alone(side);
    EXPECT(is_answered(dial_status_socket()));
    const pid_t child = fork();
    if (child == 0)
        _exit(setuid(NOBODY) != 0 || is_answered(dial_status_socket()));
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);

    /* Now the context is another user's. The shell gives the command this process's real user, which is still root. */
    EXPECT(seteuid(NOBODY) == 0);
    EXPECT(is_answered(dial_status_socket()));
    EXPECT_EQUAL(0, run_status("%s", ""));
    EXPECT_EQUAL(1, count_printed("\n"));
    EXPECT_EQUAL(1, run_status("--json %d", getpid()));
    EXPECT_EQUAL(1, count_printed("no open context that this user can ask"));
    EXPECT(seteuid(0) == 0);
}

/*
 * A process can come to run as this user while another user keeps its socket, as when it forks and then executes a
 * set-user-ID program. The command must not show what comes from such a socket.
 */
static void ignore_other_users_socket(struct side *side)
{
    if (unshare(CLONE_NEWNET) != 0)
        skip_case("it needs root, for a network namespace and another user");
    (void)side;
    const int fd = bind_false_status_socket();
    EXPECT(seteuid(NOBODY) == 0 && listen(fd, 1) == 0 && seteuid(0) == 0);
    EXPECT_EQUAL(0, run_status("%s", ""));
    EXPECT_EQUAL(1, count_printed("\n"));
    close(fd);
}

static void close_under_silent_caller(struct side *side)
{
    open_alone(side);
    const struct resource_usage idle = count_resources();
    for (unsigned i = 0; i < rounds(20); i++)
        close(dial_status_socket());
    EXPECT(is_answered(dial_status_socket()));
    expect_no_more_than(idle);

    const int fd = dial_status_socket();
    EXPECT_SOON(count_resources().threads > idle.threads);
    OK(mcax_shutdown(side->mcax, 0));
    close_context(side);
    EXPECT_EQUAL(0, recv(fd, output, sizeof output, MSG_DONTWAIT));
    close(fd);
}

const struct test_case status_cases[] = {
    {"status_names_a_stopped_reader", "The status and the deregistration's error name a reader that is stopped.",
     name_stopped_reader, read_for_ever, BARE},
    {"status_of_a_blocked_process", "Each view works while the application is blocked, and shows no secret.",
     ask_blocked_process, block_in_receive, BARE | THREADED},
    {"status_watches_until_exit", "--watch repeats, and ends when the process does.", watch_until_exit, open_apart,
     BARE},
    {"status_refuses_bad_usage", "Bad arguments give exit status 2.", refuse_bad_usage, NULL, BARE},
    {"status_is_for_the_own_user", "Another user gets nothing, and its list leaves the context out.",
     refuse_other_users, NULL, BARE},
    {"status_ignores_other_users_socket", "The command does not ask a socket that another user has made.",
     ignore_other_users_socket, NULL, BARE},
    {"status_outlasts_a_silent_context", "A context that never answers does not cut another's long answer short.",
     outlast_silent_context, own_many_regions, BARE | FULL_ONLY},
    {"status_callers_cost_nothing", "Callers leave nothing behind, and a silent one does not hold up the close.",
     close_under_silent_caller, NULL, BARE | THREADED},
    {0},
};
